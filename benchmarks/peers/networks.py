"""The LRE equalizer's network: inference in PyTorch, and online adaptation in plain Numba."""

import numba
import numpy as np
import torch


def run_frozen_network(weights, samples, batch_size):
    """Compute posteriors from `LREEqualizer.weights` and return decisions. Row k's newest sample is k + taps - 1."""
    torch.set_num_threads(1)
    hidden_weights, output_weights = (torch.tensor(layer, dtype=torch.float32) for layer in weights)
    input_weights, rows = hidden_weights[:-1].flip(0), torch.from_numpy(samples).unfold(0, len(hidden_weights) - 1, 1)
    with torch.inference_mode():
        parts = [
            torch.addmm(
                output_weights[-1], torch.addmm(hidden_weights[-1], part, input_weights).tanh_(), output_weights[:-1]
            )
            for part in rows.split(batch_size)
        ]
        return torch.cat([logits.softmax(1).argmax(1) for logits in parts]).numpy()


@numba.njit(fastmath=True)
def run_adaptive_network(hidden_weights, output_weights, samples, tx_symbols, step):
    """Return decisions, with an SGD update after every symbol. An empty `tx_symbols` selects decision-directed mode."""
    hidden_weights, output_weights = hidden_weights.copy(), output_weights.copy()
    tap_count, hidden_count, modulation_order = (
        len(hidden_weights) - 1,
        hidden_weights.shape[1],
        output_weights.shape[1],
    )
    hidden, hidden_error, output = (
        np.empty(hidden_count, np.float32),
        np.empty(hidden_count, np.float32),
        np.empty(modulation_order, np.float32),
    )
    decisions = np.empty(len(samples) - tap_count + 1, np.int32)
    for k in range(len(decisions)):
        for i in range(hidden_count):
            hidden[i] = hidden_weights[tap_count, i]
        for j in range(tap_count):
            for i in range(hidden_count):
                hidden[i] += hidden_weights[j, i] * samples[k + tap_count - 1 - j]
        for i in range(hidden_count):
            hidden[i] = np.tanh(hidden[i])
        for a in range(modulation_order):
            output[a] = output_weights[hidden_count, a]
            for i in range(hidden_count):
                output[a] += hidden[i] * output_weights[i, a]
        decisions[k] = output.argmax()
        max_logit, normalizer = output[decisions[k]], np.float32(0)
        for a in range(modulation_order):
            output[a] = np.exp(output[a] - max_logit)
            normalizer += output[a]
        for a in range(modulation_order):
            output[a] = step * (
                np.float32(a == (tx_symbols[k] if len(tx_symbols) else decisions[k])) - output[a] / normalizer
            )
            output_weights[hidden_count, a] += output[a]
        for i in range(hidden_count):
            hidden_error[i] = 0
            for a in range(modulation_order):
                hidden_error[i] += output_weights[i, a] * output[a]
                output_weights[i, a] += hidden[i] * output[a]
            hidden_error[i] *= np.float32(1) - hidden[i] * hidden[i]
            hidden_weights[tap_count, i] += hidden_error[i]
        for j in range(tap_count):
            for i in range(hidden_count):
                hidden_weights[j, i] += hidden_error[i] * samples[k + tap_count - 1 - j]
    return decisions
