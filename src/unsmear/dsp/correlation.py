"""Cross-correlation and peak detection, for locating known symbols in received samples."""

import math

import numpy as np
from scipy import fft

from unsmear.core.arrays import Array
from unsmear.dsp.numerics import EPSILON_FLOAT64

_PEAK_HALF_WIDTH = 8  # Lags. Those this close to a peak belong to the same impulse response.
_MIN_RELATIVE_VARIANCE = 1e-6  # Of the maximum. Keeps FFT rounding error from becoming a peak where an input is zero.


def correlate(sequence: Array, template: Array) -> Array:
    """Return c[k] = Σ over n of sequence[k + n] conj(template[n]), for every lag k with full overlap."""
    fft_size = fft.next_fast_len(len(sequence), real=True)
    is_complex = "c" in (sequence.dtype.kind, template.dtype.kind)
    forward, inverse = (fft.fft, fft.ifft) if is_complex else (fft.rfft, fft.irfft)
    circular: Array = inverse(forward(sequence, fft_size) * np.conj(forward(template, fft_size)), fft_size)
    return circular[: len(sequence) - len(template) + 1]


def compute_normalized_correlation(sequence: Array, template: Array) -> Array:
    """Return the correlation of two zero-mean inputs at each lag, in standard deviations of the null hypothesis.

    Its square is at most len(template), and averages 1 if the inputs are independent and one is white.
    """
    sequence, template = (values.astype(np.promote_types(values.dtype, np.float64)) for values in (sequence, template))
    variance = correlate(np.abs(sequence) ** 2, np.abs(template) ** 2)
    min_variance = _MIN_RELATIVE_VARIANCE * variance.max() + EPSILON_FLOAT64
    scores: Array = correlate(sequence, template) / np.sqrt(np.maximum(variance, min_variance))
    return scores


def compute_detection_threshold(hypothesis_count: int, false_alarm_probability: float) -> float:
    """Return the threshold on squared normalized correlation: 2 ln(hypothesis_count / false_alarm_probability)."""
    return 2 * math.log(hypothesis_count / false_alarm_probability)


def find_first_peak(power: Array, start: int = 0) -> int:
    """Return the index of the first peak from `start` on with at least half the maximum `power`; else of the maximum.

    A periodic pattern gives many peaks of about equal height, and the choice among them must not depend on noise.
    """
    candidates = np.flatnonzero(power[start:] >= power.max() / 2)
    coarse_index = start + int(candidates[0]) if len(candidates) else int(power.argmax())
    search_start = max(coarse_index - _PEAK_HALF_WIDTH, 0)
    return search_start + int(power[search_start : coarse_index + _PEAK_HALF_WIDTH + 1].argmax())
