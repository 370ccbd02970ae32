"""Candidate two-pass detectors, which use first-pass decisions to cancel the ISI outside the second pass's trellis.

A filter trades residual ISI against noise enhancement, and cancellation does not. So the second pass observes the raw
samples, or the output of a linear filter that only whitens the noise and moves each symbol's energy earlier.
"""

from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from unsmear.core.threads import map_in_threads
from unsmear.detectors.bcjr import BcjrDetector
from unsmear.detectors.disturbances import fit_disturbances
from unsmear.detectors.isi_cancellation import IsiCanceller, clip_residuals
from unsmear.detectors.two_pass import TwoPassDetector
from unsmear.models.channel_response import apply_channel_response, fit_channel_response, get_response_span
from unsmear.models.patterns import PatternTable
from unsmear.models.regressors import Filter
from unsmear.models.shortening import fit_shortening_filter
from unsmear.models.training_set import TrainingSet

_MIN_SYMBOLS = 256  # With fewer, the channel estimate is too noisy for cancellation.
_MAX_SYMBOLS = 2**18  # Bounds the run time.
_NEGLIGIBLE_ISI = 0.01  # Of the noise power: an SNR loss of 0.04 dB.
_SMALL_PATTERN_COUNT = 64  # Trellis branches of the low-complexity candidate.
_MIN_NOISE_VARIANCE = 1e-12  # Of unit power. Keeps the variance positive for a noiseless channel.


def fit_two_pass_detectors(training: TrainingSet, first_pass: BcjrDetector, memories: range) -> list[TwoPassDetector]:
    """Return the two-pass detectors that have interference to cancel, in order of increasing complexity."""
    training = training.limit_symbol_count(_MAX_SYMBOLS)
    if training.symbol_count < _MIN_SYMBOLS:
        return []
    whitening_filter = fit_shortening_filter(training, range(get_response_span(training)[0] + 1), max_degree=1).filter
    rx_filters = [training.identity_filter] if training.sps <= 2 else []
    if training.sps > 1 or len(whitening_filter.features) > 1:
        rx_filters.append(whitening_filter)
    results = map_in_threads(partial(_fit_second_passes, training, first_pass, memories), rx_filters, training.is_large)
    return sorted(chain(*results), key=lambda detector: detector.multiplication_count)


def _fit_second_passes(
    training: TrainingSet, first_pass: BcjrDetector, memories: range, rx_filter: Filter
) -> list[TwoPassDetector]:
    """Return up to two detectors whose second pass observes the output of `rx_filter`."""
    count, points = len(training.labels), training.constellation.points
    outputs = rx_filter.compute_outputs(training.samples, count)
    missing_fraction = rx_filter.compute_missing_fraction(0, count, len(training.samples))
    mask = training.compute_usable_mask(*get_response_span(training), 0, 0) & (
        True if missing_fraction is None else missing_fraction == 0
    )
    if mask.sum() < _MIN_SYMBOLS / 2:
        return []
    interference = np.zeros_like(outputs)
    for _ in range(2):  # Tones and baseline wander act as noise in the first fit, and may mask its weaker terms.
        response = fit_channel_response(training, outputs - interference, mask)
        signal = apply_channel_response(response, training.tx_symbols, count)
        residuals = clip_residuals(outputs - signal, float((outputs - signal)[mask].var())) * mask[:, None]
        if not (disturbances := fit_disturbances(residuals, signal, mask)):
            break
        interference = disturbances.estimate_waveform(residuals, signal)
    noise_variance = float((outputs - signal - interference)[mask].var()) + _MIN_NOISE_VARIANCE

    detectors = []
    for postcursors, memory, isi_power in _select_windows(response, noise_variance, memories, len(points)):
        if disturbances or isi_power > _NEGLIGIBLE_ISI * noise_variance:
            canceller = IsiCanceller(
                response.advance_output(postcursors), memory, points.astype(signal.dtype), disturbances, noise_variance
            )
            table = PatternTable.create_empty(len(points) ** (memory + 1), outputs.shape[1], np.iscomplexobj(outputs))
            model = replace(first_pass.model, filter=rx_filter.advance_output(postcursors), table=table)
            detectors.append(TwoPassDetector(model, first_pass=first_pass, canceller=canceller).refit_mixture(training))
        elif not detectors:
            break
    return detectors


def _select_windows(
    response: Filter, noise_variance: float, memories: range, modulation_order: int
) -> list[tuple[int, int, float]]:
    """Return the largest useful trellis window and a small one, as (postcursors, memory, ISI power outside it)."""
    lags, powers = response.features.lags, (np.abs(response.weights) ** 2).mean(axis=0)

    def compute_isi_power(postcursors: int, memory: int) -> float:
        return float(powers[(lags.min(axis=1) < -postcursors) | (lags.max(axis=1) > memory - postcursors)].sum())

    windows = [
        min(
            ((postcursors, memory, compute_isi_power(postcursors, memory)) for postcursors in range(memory + 1)),
            key=lambda window: window[2],
        )
        for memory in memories
    ]
    largest = next(window for window in windows if window[2] < windows[-1][2] + _NEGLIGIBLE_ISI * noise_variance)
    small_windows = [
        window
        for window in windows
        if window[1] < largest[1] and modulation_order ** (window[1] + 1) <= max(_SMALL_PATTERN_COUNT, modulation_order)
    ]
    return [largest, *small_windows[-1:]]
