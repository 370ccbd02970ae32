"""Blind symbol rate estimation from the cyclostationarity of a capture."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.dsp.numerics import EPSILON
from unsmear.sync.timing_band_edge import BandEdgeTimingEstimator

MAX_SAMPLES = 2**19  # Samples analyzed. Trades sensitivity against FFT time.
_MIN_SYMBOL_COUNT = 1024  # A rate that gives fewer symbols cannot be verified reliably.
_MIN_SPS = 1.1  # Nearer 1, the band edges that carry the clock are aliased.
_GLITCH_THRESHOLD = 16.0  # Standard deviations. Larger samples are zeroed, since they would dominate |samples|².
_MAX_CENTERED_BAUD = 0.4  # Cycles per sample. A narrower signal may be far from DC, so it is centered first.
_DUPLICATE_TOLERANCE = 5e-4  # Relative. Closer candidates are within one clock search's range.
_HARMONIC_TOLERANCE = 2e-3  # Distance of a ratio of rates from an integer: allows for their estimation errors.
_MIN_LINE_STRENGTH = 30.0  # As `ClockLine.strength`. Stricter than timing recovery, since many rates are tested.

_CANDIDATES_PER_SPECTRUM = 4  # Each costs one clock search.
_BAND_LENGTH = 256  # Bins that share a noise floor: many for a stable median, few against spectral slope.
_MIN_PROMINENCE = 20.0  # Over that median. Noise exceeds it once in 2^20 bins.

_WHITENING_BAND_COUNT = 512  # Bands in the PSD estimate. Trades resolution against variance.
_NOISE_FLOOR_QUANTILE = 0.05  # Of the PSD: assumes that this fraction of the band is unoccupied.
_WHITENING_REGULARIZATION = 1e-4  # Of the PSD's peak: bands more than 40 dB below it are not equalized.
_MIN_PSD = 1e-20  # Prevents division by zero.


def estimate_baud(samples: ArrayLike) -> float | None:
    """Return the symbol rate in cycles per sample, or None if no symbol clock is detected, as at 1 sps.

    Spectral lines of |samples|² are the candidates. The band-edge timing estimator verifies each, which rejects plain
    tones. The strongest is chosen, unless it is a harmonic of one with at least half its strength.
    """
    block = validation.validate_samples(samples)[:MAX_SAMPLES]
    if len(block) < _MIN_SYMBOL_COUNT or (block == block[0]).all():
        return None
    block = block / np.abs(block).max()
    block = block - block.mean()
    block = (block / block.std()).astype(np.complex64 if np.iscomplexobj(block) else np.float32)
    block[np.abs(block) > _GLITCH_THRESHOLD] = 0
    centered = block
    if np.iscomplexobj(block):
        centered = block * np.exp(-1j * np.angle(np.vdot(block[:-1], block[1:])) * np.arange(len(block)))
        centered = centered.astype(np.complex64)

    prefiltered = block, np.diff(block), _whiten_spectrum(block)
    lines = {line for variant in prefiltered for line in _find_spectral_lines(variant)}
    strengths: dict[float, float] = {}
    for baud in sorted({*lines, *(1 - line for line in lines)}):  # Above half the sample rate, the line is aliased.
        is_new = not any(abs(baud / other - 1) < _DUPLICATE_TOLERANCE for other in strengths)
        if is_new and _MIN_SYMBOL_COUNT / len(block) <= baud <= 1 / _MIN_SPS:
            strengths.update([_verify_baud(centered if baud < _MAX_CENTERED_BAUD else block, baud)])
    if not any(strengths.values()):
        return None
    best = max(strengths, key=strengths.__getitem__)
    candidates = [baud for baud, strength in strengths.items() if strength > strengths[best] / 2]
    return min(baud for baud in candidates if abs(best / baud - round(best / baud)) < _HARMONIC_TOLERANCE)


def has_clock_line(samples: Array, sps: float) -> bool:
    """Return whether normalized `samples` show a symbol clock at about `sps` samples per symbol."""
    return _verify_baud(samples, 1 / sps)[1] > 0


def _verify_baud(samples: Array, baud: float) -> tuple[float, float]:
    """Return the refined rate of the clock near `baud`, and its strength per symbol, which is zero if there is none."""
    estimator = BandEdgeTimingEstimator.from_sample_count(len(samples), 1 / baud, np.iscomplexobj(samples))
    line = estimator.find_clock_line(lambda count: samples[:count])
    if line is None or line.strength < _MIN_LINE_STRENGTH:
        return baud, 0.0
    symbol_count = line.frame_count * estimator.baud_bins
    return (estimator.baud_bins + line.frequency) / estimator.frame_size, line.strength / symbol_count


def _whiten_spectrum(samples: Array) -> Array:
    """Return `samples` with attenuated band edges amplified, but not the noise outside the band."""
    spectrum = fft.fft(samples)
    starts = np.arange(0, len(samples), max(len(samples) // _WHITENING_BAND_COUNT, 1))
    psd = np.add.reduceat(np.abs(spectrum) ** 2, starts) / np.diff(starts, append=len(samples)) + _MIN_PSD
    noise_floor = np.quantile(psd, _NOISE_FLOOR_QUANTILE)
    gains = np.sqrt(np.maximum(psd - noise_floor, 0)) / (psd + _WHITENING_REGULARIZATION * psd.max())
    whitened = fft.ifft(spectrum * np.interp(np.arange(len(samples)), starts, gains))
    return np.asarray(whitened if np.iscomplexobj(samples) else whitened.real)


def _find_spectral_lines(samples: Array) -> list[float]:
    """Return the frequencies of the most prominent lines in the spectrum of |samples|², at most one per band."""
    power = np.abs(samples) ** 2
    fft_size = 2 * _BAND_LENGTH * (len(power) // _BAND_LENGTH + 1)
    bands = (np.abs(fft.rfft(power - power.mean(), fft_size)[1:]) ** 2).reshape(-1, _BAND_LENGTH)
    peak_powers, peak_bins = bands.max(axis=1), bands.argmax(axis=1)
    prominence = peak_powers / (np.median(bands, axis=1) + EPSILON)
    best = [band for band in np.argsort(-prominence)[:_CANDIDATES_PER_SPECTRUM] if prominence[band] > _MIN_PROMINENCE]
    return [float(band * _BAND_LENGTH + peak_bins[band] + 1) / fft_size for band in best]
