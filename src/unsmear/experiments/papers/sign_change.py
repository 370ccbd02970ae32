"""Figures 1 and 2 of Adalı, Sönmez and Patel: LRE against MSE, before and after the channel changes sign."""

import numpy as np

from unsmear.channels import FIRChannel
from unsmear.core.arrays import Array
from unsmear.equalizers.lre import LREEqualizer
from unsmear.experiments.papers.links import build_lre_link
from unsmear.experiments.papers.results import (
    Claim,
    ExperimentResult,
    TrialConfig,
    compute_ratio,
    format_values,
    get_paper_verdict,
    get_target_verdict,
)
from unsmear.experiments.papers.scoring import detect_symbols
from unsmear.report.line_charts import Chart, Curve, Panel

SIGN_CHANGE_INDEX = 10_000  # Symbols before the channel changes sign: time to converge, then to measure the BER.
POST_CHANGE_SYMBOL_COUNT = 2000  # Symbols after the change in which errors are counted.
_CONVERGED_INDEX = 5000  # Symbols excluded from the steady-state BER as the learning transient.
_LOSSES = {"LRE": "entropy", "MSE": "mse"}  # The `loss` argument for each curve label.
_SNRS_DB = (4, 8, 12, 16, 20)  # Our choice: the paper states no SNR.
_STEP, _SMALL_STEP = 0.2, 0.05  # Step sizes, also our choice. They trade recovery speed against steady-state BER.
_MAX_EQUAL_BER_RATIO = 1.5  # Our threshold for the claim that LRE and MSE perform equally well.
_COUNT_TOLERANCE_SIGMAS = 3  # Poisson standard deviations of the error counts, allowed in addition to that ratio.
_MIN_ERROR_REDUCTION = 3  # Target: MSE errors / LRE errors after the change.
_RECOVERY_RUN_LENGTH = 20  # Consecutive correct decisions that count as recovery. Random guesses rarely give as many.
_TRIAL_COUNT = 40  # At effort 1. Trades the noise in the medians against run time.
_LEARNING_EDGE_COUNT = 15  # Log-spaced bin edges of the learning curve.
_RECOVERY_BIN_EDGES = np.arange(-100, 801, 10)  # Of the recovery curve, in symbols relative to the change.


def simulate_error_mask(link: FIRChannel, step: float, seeds: list[int]) -> Array:
    """Return whether each on-line decision is an error, with shape (losses, trials, symbols).

    The LRE and MSE networks start from the same weights.
    """
    is_error = np.empty((len(_LOSSES), len(seeds), SIGN_CHANGE_INDEX + POST_CHANGE_SYMBOL_COUNT), bool)
    for trial, seed in enumerate(seeds):
        waveform, tx_symbols = link.simulate(SIGN_CHANGE_INDEX + POST_CHANGE_SYMBOL_COUNT, seed=seed)
        rx_samples = waveform[:: link.sps] * np.repeat([1, -1], [SIGN_CHANGE_INDEX, POST_CHANGE_SYMBOL_COUNT])
        for loss_index, loss in enumerate(_LOSSES.values()):
            network = LREEqualizer("bpsk", taps=3, hidden=8, loss=loss, step=step, delay=0, seed=seed, normalize=False)
            is_error[loss_index, trial] = detect_symbols(network, rx_samples, tx_symbols) != tx_symbols
    return is_error


def compute_median_errors(is_error: Array) -> Array:
    """Return the median error count after the sign change, as [LRE, MSE]."""
    medians: Array = np.median(is_error[..., SIGN_CHANGE_INDEX:].sum(axis=-1), axis=-1)
    return medians


def run_experiment(config: TrialConfig) -> ExperimentResult:
    seeds = config.generate_seeds(_TRIAL_COUNT, "sign change")
    is_error, is_error_small_step = (
        np.array([simulate_error_mask(build_lre_link(snr), step, seeds) for snr in _SNRS_DB])
        for step in (_STEP, _SMALL_STEP)
    )
    (lre_errors, mse_errors), (small_step_lre, small_step_mse) = (
        compute_median_errors(is_error[-1]),
        compute_median_errors(is_error_small_step[-1]),
    )
    recovery_time = np.median(
        [
            np.convolve(trial[SIGN_CHANGE_INDEX:], np.ones(_RECOVERY_RUN_LENGTH), "valid").argmin()
            for trial in is_error[-1, 0]
        ]
    )
    claims = [
        _build_steady_state_claim(is_error, _STEP),
        _build_steady_state_claim(is_error_small_step, _SMALL_STEP),
        Claim(
            "Figure 2",
            "LRE follows the change in a few iterations; MSE makes many wrong decisions first",
            f"median errors {lre_errors:g} against {mse_errors:g} at step {_STEP}, and {small_step_lre:g} against "
            f"{small_step_mse:g} at step {_SMALL_STEP}; at step {_STEP} LRE starts {_RECOVERY_RUN_LENGTH} consecutive "
            f"correct decisions after {recovery_time:g} symbols",
            f"{len(seeds)} at each step",
            get_paper_verdict(lre_errors < mse_errors and small_step_lre < small_step_mse),
        ),
        Claim(
            f"Recovery at step {_STEP}",
            f"Ours: at least {_MIN_ERROR_REDUCTION} times fewer errors than MSE",
            f"{compute_ratio(mse_errors, lre_errors):.1f} times fewer",
            f"median of {len(seeds)}",
            get_target_verdict(mse_errors >= _MIN_ERROR_REDUCTION * lre_errors),
        ),
    ]
    method = (
        "Raised-cosine pulses (roll-off 0.35) at 8 samples a bit, 1 + 0.5z⁻⁶ + 0.25z⁻¹⁶, then v + 0.5v³. A 3-8-1 tanh "
        f"network takes one sample a bit, and learns throughout. The sign changes after {SIGN_CHANGE_INDEX:,} "
        f"symbols, and errors are counted in the next {POST_CHANGE_SYMBOL_COUNT:,}, at {_SNRS_DB[-1]} dB. The paper "
        f"gives no step, SNR or roll-off: these are ours. Equally well means within {_MAX_EQUAL_BER_RATIO} times, "
        "plus three standard deviations of the count."
    )
    charts = {
        "lre-figure-1-ber": _build_learning_chart(is_error, _STEP),
        "lre-figure-1-ber-small-step": _build_learning_chart(is_error_small_step, _SMALL_STEP),
        "lre-figure-2-ber-after-sign-change": _build_recovery_chart(is_error, _STEP),
    }
    return ExperimentResult("Adalı, Sönmez and Patel: BER", method, claims, charts)


def _build_steady_state_claim(is_error: Array, step: float) -> Claim:
    error_counts, bit_count = (
        is_error[..., _CONVERGED_INDEX:SIGN_CHANGE_INDEX].sum(axis=(2, 3)).T,
        is_error[0, 0, :, _CONVERGED_INDEX:SIGN_CHANGE_INDEX].size,
    )
    lre_bers, mse_bers = error_counts / bit_count
    return Claim(
        f"Figure 1, step {step}",
        "LRE and MSE do equally well before the change",
        f"at {format_values(_SNRS_DB)} dB the BER is {format_values(lre_bers, '.1e')} for LRE, "
        f"and {format_values(mse_bers, '.1e')} for MSE",
        f"{is_error.shape[2]} of {SIGN_CHANGE_INDEX - _CONVERGED_INDEX:,} bits at each SNR",
        get_paper_verdict(
            np.all(
                error_counts.max(axis=0)
                <= _MAX_EQUAL_BER_RATIO * error_counts.min(axis=0)
                + _COUNT_TOLERANCE_SIGMAS * np.sqrt(error_counts.sum(axis=0))
            )
        ),
    )


def _build_learning_chart(is_error: Array, step: float) -> Chart:
    edges = np.unique(np.geomspace(1, SIGN_CHANGE_INDEX, _LEARNING_EDGE_COUNT).astype(int))
    curves = _build_time_curves(is_error[2], edges, 0)
    return Chart(
        f"Adalı, Sönmez and Patel, figure 1: before the change ({_format_setting(is_error, step)})",
        [
            Panel(f"Learning at {_SNRS_DB[2]} dB", "Symbols", "BER", curves, log_axes="xy"),
            _build_snr_panel(
                f"Symbols {_CONVERGED_INDEX:,} to {SIGN_CHANGE_INDEX:,} (no errors: no point)",
                is_error[..., _CONVERGED_INDEX:SIGN_CHANGE_INDEX],
            ),
        ],
    )


def _build_recovery_chart(is_error: Array, step: float) -> Chart:
    curves = _build_time_curves(is_error[-1], SIGN_CHANGE_INDEX + _RECOVERY_BIN_EDGES, SIGN_CHANGE_INDEX)
    return Chart(
        f"Adalı, Sönmez and Patel, figure 2: the channel changes sign ({_format_setting(is_error, step)})",
        [
            Panel(f"At {_SNRS_DB[-1]} dB", "Symbols since the change", "BER", curves, vertical_line=(0, "sign change")),
            _build_snr_panel(
                f"The {POST_CHANGE_SYMBOL_COUNT:,} symbols after the change", is_error[..., SIGN_CHANGE_INDEX:]
            ),
        ],
    )


def _build_snr_panel(title: str, is_error: Array) -> Panel:
    bers = is_error.mean(axis=(2, 3)).T
    curves = [Curve(name, _SNRS_DB, values) for name, values in zip(_LOSSES, bers, strict=True)]
    return Panel(title, "SNR (dB)", "BER", curves, log_axes="y")


def _build_time_curves(trials: Array, edges: Array, origin: int) -> list[Curve]:
    bers = np.diff(np.cumsum(trials.mean(axis=1), axis=1)[:, edges - 1]) / np.diff(edges)
    times = (edges[1:] + edges[:-1]) / 2 - origin
    return [Curve(name, times, values) for name, values in zip(_LOSSES, bers, strict=True)]


def _format_setting(is_error: Array, step: float) -> str:
    return f"3-8-1, step {step}, mean of {is_error.shape[2]} trials"
