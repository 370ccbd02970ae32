"""The textbook adaptive filter that the FFE, DFE and Volterra equalizers are compared with."""

import numpy as np


def build_tap_windows(samples, sps, taps, delay):
    """Return one row of samples per symbol, oldest first."""
    padded = np.pad(samples, (taps, (delay + 1) * sps))
    return np.array([padded[(k + delay + 1) * sps :][:taps] for k in range(len(samples) // sps)])


def run_reference_filter(rows, tx_symbols, points, rule, feedback, step=None, forgetting=None, center_tap=None):
    """Return the outputs of the textbook adaptive filter on `rows`. A negative symbol index means unknown."""
    w = np.zeros(rows.shape[1] + feedback, points.dtype)
    if center_tap is not None:
        w[center_tap] = 1
    inverse, feedback_history, outputs = 100 * np.eye(len(w)), np.zeros(feedback), []
    for row, symbol_index in zip(rows, tx_symbols, strict=True):
        x = np.concatenate([row, feedback_history])
        y = w @ x
        d = points[symbol_index if symbol_index >= 0 else np.abs(y - points).argmin()]
        if rule == "cma":
            w = w + step * y * (np.mean(np.abs(points) ** 4) - abs(y) ** 2) * x.conj()
        elif rule == "rde":
            w = w + step * y * (abs(points[np.abs(abs(y) - np.abs(points)).argmin()]) ** 2 - abs(y) ** 2) * x.conj()
        elif rule == "rls":
            gain = inverse @ x.conj() / (forgetting + x @ inverse @ x.conj())
            w, inverse = w + gain * (d - y), (inverse - np.outer(gain, x @ inverse)) / forgetting
        else:
            w = w + step * (d - y) * x.conj() / (np.vdot(x, x).real if rule == "nlms" else 1)
        feedback_history = np.append(feedback_history, d)[1:]
        outputs.append(y)
    return np.array(outputs)


RULES = {"lms": {"step": 0.01}, "nlms": {"step": 0.2}, "rls": {"forgetting": 0.995}}
