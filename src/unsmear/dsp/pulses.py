"""Raised-cosine (RC) and root-raised-cosine (RRC) pulse shaping."""

import numpy as np

from unsmear.core.arrays import Array

_MIN_ROLLOFF = 1e-12  # Replaces a roll-off of zero as a divisor.
_FFT_SPAN_FACTOR = 64  # FFT length in half spans of the pulse: long, so that its tails barely alias in time.


def compute_raised_cosine_spectrum(frequencies: Array, rolloff: float) -> Array:
    """Return the raised-cosine spectrum with unit peak, at `frequencies` in cycles per symbol."""
    transition_fraction = np.clip((np.abs(frequencies) - (1 - rolloff) / 2) / max(rolloff, _MIN_ROLLOFF), 0, 1)
    spectrum: Array = (1 + np.cos(np.pi * transition_fraction)) / 2
    return spectrum


def design_raised_cosine(sps: int, rolloff: float, half_span: int, is_root: bool = False) -> Array:
    """Return the RC taps, or the RRC taps if `is_root`, for `half_span` symbols on each side of a peak of 1."""
    spectrum = compute_raised_cosine_spectrum(np.fft.fftfreq(_FFT_SPAN_FACTOR * half_span * sps, 1 / sps), rolloff)
    response = np.fft.ifft(np.sqrt(spectrum) if is_root else spectrum).real
    pulse = np.roll(response, half_span * sps)[: 2 * half_span * sps + 1]
    return np.asarray(pulse / pulse.max())
