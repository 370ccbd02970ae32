"""Disturbances other than ISI and white noise: narrowband interference, and baseline, gain or phase wander.

Each is estimated from the residuals on both sides of a step, so it needs no state and no absolute phase.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.special import gammainccinv

from unsmear.core.arrays import Array
from unsmear.dsp.numerics import EPSILON
from unsmear.models.least_squares import NestedFit, compute_gram

_MIN_RELATIVE_POWER = 0.004  # Of the noise power. Cancelling less gains no more than its estimation error costs.
_MIN_SIGNAL_POWER = np.float32(1e-12)  # Prevents division by zero.
# The (nearest, farthest) lag in steps of each two-sided moving average. Nearer steps share a step's decision errors.
_LAG_RANGES = ((5, 12), (13, 40), (41, 150))
WANDER_TERM_COUNT = 2 * len(_LAG_RANGES)

_SEGMENT_LENGTH = 4096  # Steps over which a tone's amplitude and phase are assumed constant.
_MIN_SEGMENT_LENGTH = 1024  # Steps. With fewer, the noise floor cannot be estimated, and tones are not searched for.
_MAX_TONE_COUNT = 8  # Bounds the cost per symbol.
_ZERO_PADDING_FACTOR = 4  # FFT bins per step, so that a tone's frequency is within 1/8 cycle per segment.
_MEDIAN_LENGTH, _MEDIAN_STRIDE = 512, 128  # Padded bins in the running median, far wider than a tone; and its hop.
_FALSE_ALARM_PROBABILITY = 1e-4  # Of detecting a tone in noise, over all bins.
_NOISE_FLOOR_MARGIN = 1.2  # On the detection threshold, for the error of the running median.
_MIN_TONE_FREQUENCY = 1 / 256  # Cycles per symbol. The wander terms cancel lower frequencies.
_MAX_TONE_POWER_RATIO = 300  # Below the strongest tone (25 dB). A weaker peak may be its sidelobe.
_MIN_TONE_SEPARATION = 8  # Unpadded bins, which cover the stronger sidelobes.
_PROJECTION_RIDGE = np.float32(8)  # Added to a basis function's energy, which vanishes for a sine at Nyquist.


@dataclass(frozen=True)
class Disturbances:
    """`tone_frequencies` are in cycles per symbol. `wander_weights` apply to the terms of `_compute_wander_terms`.

    `relative_powers` are relative to the signal: each tone's, then the baseline wander's, then the gain wander's.
    """

    tone_frequencies: Array
    wander_weights: Array
    relative_powers: Array

    def __bool__(self) -> bool:
        return bool(len(self.tone_frequencies) or self.wander_weights.any())

    def estimate_waveform(self, residuals: Array, signal: Array) -> Array:
        """Return the disturbance in the (n, d) `residuals`, which are the observations minus the modeled `signal`."""
        waveform = np.zeros_like(residuals)
        for frequency in self.tone_frequencies:
            waveform += _project_on_tone(residuals, frequency)
        if self.wander_weights.any():
            terms = _compute_wander_terms(residuals - waveform, signal, self.wander_weights != 0)
            for weight, term in zip(self.wander_weights, terms, strict=True):
                waveform += float(weight) * term
        return waveform

    def describe(self) -> dict[str, Any]:
        """Return the frequencies and levels, as keys of `Equalizer.describe`."""
        levels = [round(10 * math.log10(power), 1) if power else None for power in self.relative_powers]
        tones = [
            {"frequency": round(float(frequency), 5), "level_db": levels[index]}
            for index, frequency in enumerate(self.tone_frequencies)
        ]
        return {"tones": tones, "baseline_wander_db": levels[-2], "gain_wander_db": levels[-1]}


def fit_disturbances(residuals: Array, signal: Array, is_valid: Array) -> Disturbances:
    """Return the disturbances that are significant enough to cancel. `residuals` are zero where not `is_valid`."""
    frequencies, powers = _find_tones(residuals), []
    for frequency in frequencies:
        tone = _project_on_tone(residuals, frequency)
        residuals = residuals - tone * is_valid[:, None]
        powers.append(np.mean(np.abs(tone) ** 2))
    columns = [*_compute_wander_terms(residuals, signal, np.ones(WANDER_TERM_COUNT, bool)), residuals]
    gram = compute_gram(np.column_stack([column[is_valid].ravel() for column in columns]).astype(complex)).real
    bic_penalty = len(_LAG_RANGES) * math.log(len(is_valid)) / max(is_valid.sum(), 1)
    min_reduction = max(_MIN_RELATIVE_POWER, bic_penalty) * gram[-1, -1]
    baseline_terms, gain_terms = np.arange(WANDER_TERM_COUNT).reshape(2, -1)
    weights, selected = np.zeros(WANDER_TERM_COUNT), []
    for group in (baseline_terms, gain_terms):
        rss = NestedFit(gram, group, WANDER_TERM_COUNT).rss
        selected += list(group) if rss[0] - rss[-1] > min_reduction else []
    weights[selected] = NestedFit(gram, selected, WANDER_TERM_COUNT).solve_weights()
    for group in (baseline_terms, gain_terms):
        powers.append(weights[group] @ gram[np.ix_(group, group)] @ weights[group] / max(residuals[is_valid].size, 1))
    return Disturbances(frequencies, weights, np.array(powers, float) / (signal[is_valid].var() + EPSILON))


def _find_tones(residuals: Array) -> Array:
    """Return the frequencies of the lines in the averaged periodogram, by CFAR detection against its running median."""
    length = min(_SEGMENT_LENGTH, len(residuals))
    if length < _MIN_SEGMENT_LENGTH:
        return np.empty(0)
    segments = residuals[: len(residuals) // length * length].T.reshape(residuals.shape[1], -1, length)
    fft_size = _ZERO_PADDING_FACTOR * length
    psd = (np.abs(fft.fft(segments, fft_size)) ** 2).mean(axis=(0, 1))
    windows = sliding_window_view(np.pad(psd, _MEDIAN_LENGTH // 2, "wrap"), _MEDIAN_LENGTH)[::_MEDIAN_STRIDE]
    medians = np.interp(np.arange(fft_size), _MEDIAN_STRIDE * np.arange(len(windows)), np.median(windows, axis=1))
    count = segments.shape[1]  # A symbol's coordinates may be correlated, so only the segments count as independent.
    noise_floor = medians / (gammainccinv(count, 0.5) / count)
    threshold = noise_floor * _NOISE_FLOOR_MARGIN * gammainccinv(count, _FALSE_ALARM_PROBABILITY / length) / count
    frequencies = fft.fftfreq(fft_size)
    tones: list[float] = []
    excess = np.where(psd > threshold, psd - noise_floor, 0)
    excess[np.abs(frequencies) < _MIN_TONE_FREQUENCY] = 0
    is_real = not np.iscomplexobj(residuals)
    frequencies = np.abs(frequencies) if is_real else frequencies
    min_excess = max(_MIN_RELATIVE_POWER * length * psd.mean() / (1 + is_real), excess.max() / _MAX_TONE_POWER_RATIO)
    while len(tones) < _MAX_TONE_COUNT and excess.max() > min_excess:
        tones.append(frequencies[excess.argmax()])
        excess[np.abs((frequencies - tones[-1] + 0.5) % 1 - 0.5) < _MIN_TONE_SEPARATION / length] = 0
    return np.array(tones)


def _project_on_tone(residuals: Array, frequency: float) -> Array:
    """Return the least-squares fit of a tone at `frequency` to each segment of `residuals`."""
    segments = np.array_split(residuals, -(-len(residuals) // _SEGMENT_LENGTH))
    angles = (frequency * np.arange(len(segments[0])) % 1 * (2 * np.pi)).astype(np.float32)[:, None]
    bases = [np.cos(angles) + 1j * np.sin(angles)] if np.iscomplexobj(residuals) else [np.cos(angles), np.sin(angles)]

    def project_segment(segment: Array, basis: Array) -> Array:
        energy = np.sum(np.abs(basis) ** 2) + _PROJECTION_RIDGE
        return np.asarray(basis * ((segment * basis.conj()).sum(axis=0) / energy))

    return np.concatenate(
        [sum(project_segment(segment, basis[: len(segment)]) for basis in bases) for segment in segments]
    )


def _compute_wander_terms(residuals: Array, signal: Array, is_needed: Array) -> list[Array]:
    """Return the mean of `residuals` over each lag range; then, for each, `signal` times its mean gain error."""
    centered = signal - signal.mean(axis=0)
    gain_errors = residuals * centered.conj() / (np.mean(np.abs(centered) ** 2) + _MIN_SIGNAL_POWER)
    terms, count, max_lag = [], len(residuals), _LAG_RANGES[-1][1]
    for values, factor, mask in zip((residuals, gain_errors), (None, centered), is_needed.reshape(2, -1), strict=True):
        if not mask.any():
            terms += [np.zeros((1, 1), np.float32)] * len(_LAG_RANGES)
            continue
        sums = np.zeros((count + 2 * max_lag + 1, values.shape[1]), values.dtype)
        np.cumsum(values, axis=0, out=sums[max_lag + 1 : max_lag + 1 + count])
        sums[max_lag + 1 + count :] = sums[max_lag + count]
        lags = _LAG_RANGES[0][0] - 1, *(farthest for _, farthest in _LAG_RANGES)
        window_sums = {lag: sums[max_lag + lag + 1 :][:count] - sums[max_lag - lag :][:count] for lag in lags}
        for nearest, farthest in _LAG_RANGES:
            mean = (window_sums[farthest] - window_sums[nearest - 1]) / np.float32(2 * (farthest - nearest + 1))
            terms.append(mean if factor is None else mean * factor)
    return terms
