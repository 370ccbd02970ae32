"""A band-edge (Godard) timing error detector in the frequency domain, for non-data-aided timing recovery.

Frequencies one baud apart carry the same symbols, so X(f) conj(X(f - baud)) rotates with the symbol clock, even if the
eye is closed. Each such product is weighted by its measured coherence, which compensates the channel and rejects noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from unsmear.core.arrays import Array
from unsmear.dsp.correlation import compute_detection_threshold
from unsmear.dsp.numerics import EPSILON
from unsmear.dsp.tones import find_strongest_tone

if TYPE_CHECKING:  # `unsmear info` uses this module, and must not wait for Numba.
    from unsmear.dsp.signals import Signal

MAX_PPM = 12_000  # The range of timing recovery: ±1%, with a margin.
_FRAME_LENGTH, _SHORT_FRAME_LENGTH = 128, 32  # Symbols, approximately. Longer frames resolve narrower band edges,
_MIN_LONG_FRAME_COUNT = 16  # but a signal with fewer of them than this uses short frames.
_LENGTH_PENALTY_DIVISOR = 1000  # Makes the frame's length a tie-breaker, after holding a whole number of symbols.
_CFO_MARGIN = 0.1  # Cycles per symbol, by which a CFO may shift a complex signal's band edges.
_MAX_EDGE_HALF_WIDTH = 0.45  # Cycles per symbol: nearly a roll-off of 1, but excluding DC.
_TAPER_DIVISOR = 6  # The Tukey window tapers a sixth of the frame at each end, so that mid-band power does not leak.

_MAX_CYCLES_PER_FRAME = 0.4  # A clock that drifts further within a frame aliases, so it needs short frames.
_MIN_MEASURABLE_DRIFT = 0.25  # Symbols over the measurement. A smaller drift does not disturb a correlation.
_MIN_FRAME_COUNT = 6  # With fewer, the bin powers and the line's frequency cannot be estimated.
_SEARCH_FRAME_COUNTS = (128, 2048)  # A fast search, and a long one if the line is weak.
_CONCLUSIVE_STRENGTH = 1000.0  # A line this strong (30 dB) makes the long search unnecessary.
_ACTIVE_POWER_QUANTILE = 0.75  # Of frame power: the signal's level, despite gaps and glitches.
_MIN_PSD = 1e-6  # For a normalized signal (-60 dB). Keeps empty bins from being amplified without limit.
_MEDIAN_HALF_WIDTH = 7  # Bins on each side in the PSD's running median: wider than a tone's main lobe.
_TONE_RATIO, _TONE_SIGNIFICANCE = 1.5, 6  # A tone exceeds that median by this factor plus so many standard errors.
_EDGE_WIDTHS = (3, 6, 12, 24, 48)  # Bins summed coherently: octave steps, for an unknown roll-off and delay spread.
_FALSE_ALARM_PROBABILITY = 1e-3  # Of detecting a clock in noise, over all frequencies and bins.
_THRESHOLD_FACTOR = 0.6  # On the threshold for real statistics. Complex ones need 0.5; the rest is margin.
_UNSMOOTHED_STRENGTH = 200  # Above this line strength, the coherence is smoothed over proportionally fewer bins.
_SHRINKAGE_FACTOR = 3  # Null variances. A bin with less squared coherence gets zero weight.
_MIN_INCOHERENCE = 0.1  # Floor on 1 - |coherence|², so that no single bin dominates.


@dataclass(frozen=True)
class ClockLine:
    """The clock's spectral line: it rotates the edge products by `frequency` cycles per frame.

    `strength` is the line's power relative to the null hypothesis, over `frame_count` frames.
    """

    frequency: float
    strength: float
    frame_count: int


@dataclass(frozen=True)
class BandEdgeTimingEstimator:
    """Analyzes frames of `frame_size` samples, whose FFT bins `upper_bins` and `lower_bins` are `baud_bins` apart."""

    sps: float
    is_complex: bool
    frame_size: int
    baud_bins: int
    upper_bins: Array
    lower_bins: Array
    taper: Array

    @staticmethod
    def from_sample_count(sample_count: int, sps: float, is_complex: bool) -> BandEdgeTimingEstimator:
        """Return the estimator whose frame length suits a signal of `sample_count` samples."""
        length = _FRAME_LENGTH if sample_count >= _MIN_LONG_FRAME_COUNT * _FRAME_LENGTH * sps else _SHORT_FRAME_LENGTH
        return BandEdgeTimingEstimator.from_frame_length(sps, is_complex, length)

    @staticmethod
    @lru_cache(maxsize=16)
    def from_frame_length(sps: float, is_complex: bool, frame_length: int) -> BandEdgeTimingEstimator:
        """Return the estimator with a fast FFT size that holds nearly whole symbols, within 25% of `frame_length`."""
        sizes = {fft.next_fast_len(round(count * sps)) for count in range(3 * frame_length // 4, 5 * frame_length // 4)}

        def compute_penalty(size: int) -> float:
            return abs(size / sps - round(size / sps)) + abs(size / sps - frame_length) / _LENGTH_PENALTY_DIVISOR

        size = min(sizes, key=compute_penalty)
        baud = round(size / sps)
        half_width = min((sps - 1) / 2 + (_CFO_MARGIN if is_complex and sps > 1 else 0), _MAX_EDGE_HALF_WIDTH) * baud
        # A real signal's spectrum is symmetric, so half of the products suffice.
        upper = np.arange(math.ceil(baud / 2 - half_width), math.ceil(baud / 2 + (half_width if is_complex else 0)))
        lower = (upper - baud) % size if is_complex else baud - upper
        ramp = np.minimum((np.arange(size) + 0.5) / (size / _TAPER_DIVISOR), 1)
        taper = np.sin(np.pi / 2 * np.minimum(ramp, ramp[::-1])) ** 2 / math.sqrt(size)
        return BandEdgeTimingEstimator(sps, is_complex, size, baud, upper, lower, taper.astype(np.float32))

    def compute_spectra(self, samples: Array) -> tuple[Array, Array]:
        """Return the FFT of each complete frame as a row, and each frame's power."""
        frames = samples[: len(samples) // self.frame_size * self.frame_size].reshape(-1, self.frame_size) * self.taper
        components = frames.view(np.float32)
        powers = np.einsum("ij,ij->i", components, components)
        return (fft.fft if self.is_complex else fft.rfft)(frames, overwrite_x=True), powers

    def compute_edge_products(self, spectra: Array) -> Array:
        """Return X(f) conj(X(f - baud)). For a real signal, `lower_bins` holds baud - f, whose X is that conjugate."""
        lower = spectra[:, self.lower_bins]
        products: Array = spectra[:, self.upper_bins] * (lower.conj() if self.is_complex else lower)
        return products

    def find_clock_line(self, read_samples: Callable[[int], Array]) -> ClockLine | None:
        """Return the clock line near the nominal rate, or None. `read_samples(n)` returns the first n samples."""
        line = None
        for frame_count in _SEARCH_FRAME_COUNTS if len(self.upper_bins) else ():
            samples = read_samples(frame_count * self.frame_size)
            line = self._detect_line(samples) if len(samples) >= _MIN_FRAME_COUNT * self.frame_size else None
            if len(samples) < frame_count * self.frame_size or (line and line.strength > _CONCLUSIVE_STRENGTH):
                break
        return line

    def _detect_line(self, samples: Array) -> ClockLine | None:
        spectra, powers = self.compute_spectra(samples)
        frame_power, frame_count = float(np.quantile(powers, _ACTIVE_POWER_QUANTILE)), len(powers)
        if not frame_power:
            return None
        frame_gains = 1 / np.maximum(powers / frame_power, 1)
        psd = frame_gains @ np.abs(spectra) ** 2 / frame_count + _MIN_PSD
        padded = np.pad(psd, _MEDIAN_HALF_WIDTH, "wrap" if self.is_complex else "reflect")
        medians = np.median(sliding_window_view(padded, 2 * _MEDIAN_HALF_WIDTH + 1), axis=1)
        is_tone = psd > medians * (_TONE_RATIO + _TONE_SIGNIFICANCE / math.sqrt(frame_count))
        is_signal = ~(is_tone[self.upper_bins] | is_tone[self.lower_bins])  # Two tones one baud apart mimic a clock.
        scales = np.sqrt(psd[self.upper_bins] * psd[self.lower_bins])
        products = self.compute_edge_products(spectra) * np.outer(frame_gains, is_signal / scales).astype(np.float32)
        # The variance per bin of a sum of products, under the null hypothesis. The taper correlates adjacent bins.
        limited_powers = powers * frame_gains
        null_variance = float(self.frame_size * np.sum(self.taper**4) / np.sum(self.taper**2) ** 2)
        null_variance *= float(frame_count**2 * (limited_powers @ limited_powers) / limited_powers.sum() ** 2)

        nominal = self.frame_size / self.sps - self.baud_bins
        products *= np.exp(-2j * np.pi * nominal * np.arange(frame_count)).astype(np.complex64)[:, None]
        fft_size = fft.next_fast_len(2 * frame_count)
        max_offset = min(MAX_PPM * 1e-6 * self.baud_bins, _MAX_CYCLES_PER_FRAME) + 1 / fft_size
        is_in_range = np.abs(fft.fftfreq(fft_size)) <= max_offset
        sums = np.pad(np.cumsum(fft.fft(products, fft_size, axis=0)[is_in_range], axis=1), ((0, 0), (1, 0)))
        widths = [width for width in _EDGE_WIDTHS if width < len(self.upper_bins)] or [len(self.upper_bins)]
        strengths = {
            width: np.abs(sums[:, width:] - sums[:, :-width]) ** 2 / (width * null_variance) for width in widths
        }
        width = max(widths, key=lambda width: strengths[width].max())
        strength = float(strengths[width].max())
        if strength < compute_detection_threshold(sums.size, _FALSE_ALARM_PROBABILITY) * _THRESHOLD_FACTOR:
            return None
        start_bin = int(strengths[width].max(axis=0).argmax())
        offset = find_strongest_tone(products[:, start_bin : start_bin + width].sum(axis=1), max_offset)[0]
        coherence = np.exp(-2j * np.pi * offset * np.arange(frame_count)) @ products / frame_count
        smoothing_length = max(int(width * min(_UNSMOOTHED_STRENGTH / strength, 1) / 2), 1)
        weights = self._compute_weights(coherence, null_variance / frame_count**2, smoothing_length)
        offset = find_strongest_tone(products @ weights, max_offset)[0]
        return ClockLine(nominal + offset, strength, frame_count)

    @staticmethod
    def _compute_weights(coherence: Array, null_variance: float, smoothing_length: int) -> Array:
        """Return the maximum-likelihood combining weights, with the insignificant ones shrunk to zero."""
        smoothed = np.convolve(coherence, np.ones(smoothing_length) / smoothing_length, "same")
        squares = np.abs(smoothed) ** 2 + EPSILON
        threshold = min(_SHRINKAGE_FACTOR * null_variance / smoothing_length, squares.max() / 2)
        shrinkage = np.maximum(1 - threshold / squares, 0)
        weights: Array = smoothed.conj() * shrinkage / np.maximum(1 - squares, _MIN_INCOHERENCE)
        return weights


def estimate_symbol_period(signal: Signal, sps: float, start: int) -> float | None:
    """Return the samples per symbol of a clock near `sps` from the sample `start`, if it is measurably different."""
    for frame_length in (_FRAME_LENGTH, _SHORT_FRAME_LENGTH) if sps > 1 else ():
        estimator = BandEdgeTimingEstimator.from_frame_length(sps, signal.is_complex, frame_length)
        if line := estimator.find_clock_line(lambda count: signal[start : start + count]):
            period = estimator.frame_size / (estimator.baud_bins + line.frequency)
            drift = abs(sps / period - 1) * line.frame_count * estimator.baud_bins
            return period if drift > _MIN_MEASURABLE_DRIFT else None
    return None
