"""Frequency estimation from a periodogram, with parabolic interpolation between bins."""

import numpy as np
from scipy import fft

from unsmear.core.arrays import Array
from unsmear.dsp.numerics import EPSILON

_ZERO_PADDING_FACTOR = 4  # FFT bins per value, so that a parabola fits the top of the main lobe.


def find_strongest_tone(values: Array, max_frequency: float = 0.5) -> tuple[float, float]:
    """Return the peak frequency within ±`max_frequency` cycles per value, and its power over the periodogram's mean."""
    fft_size = fft.next_fast_len(_ZERO_PADDING_FACTOR * len(values))
    power, frequencies = np.abs(fft.fft(values, fft_size)) ** 2, fft.fftfreq(fft_size)
    peak = int(np.where(np.abs(frequencies) <= max_frequency, power, 0).argmax())
    offset = interpolate_peak(*np.sqrt(power[[peak - 1, peak, (peak + 1) % fft_size]]))
    return float(frequencies[peak] + offset / fft_size), float(power[peak] / (np.vdot(values, values).real + EPSILON))


def interpolate_peak(left: float, center: float, right: float) -> float:
    """Return the vertex of the parabola through three evenly spaced values, as an offset from `center` within ±1."""
    curvature = 2 * center - left - right
    return float(np.clip((right - left) / (2 * curvature), -1, 1)) if curvature else 0.0
