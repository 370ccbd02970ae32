"""Frame synchronization: constant-false-alarm-rate (CFAR) detection of a preamble at any gain, phase and CFO."""

import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d

from unsmear.core.arrays import Array
from unsmear.dsp.correlation import correlate
from unsmear.dsp.numerics import EPSILON_FLOAT64
from unsmear.dsp.signals import Signal, compute_lag_products
from unsmear.sync.band_selection import MAX_CFO

_MAX_TEMPLATE_LENGTH = 512  # Preamble symbols correlated: few enough to assume constant timing and CFO.
_CHUNK_LENGTH = 2**16  # Symbols searched at a time, to bound memory.
_FALSE_ALARM_PROBABILITY = 1e-4  # Of detecting a nonexistent frame, anywhere in the capture.
_CANDIDATE_THRESHOLD = 6.0  # Squared normalized correlation, which e^-6 of noise lags exceed. Trades misses for time.
_MIN_RELATIVE_ENERGY = 1e-10  # Of a chunk's energy: above the rounding error of its cumulative sum.
_CANDIDATE_BATCH_SIZE = 1024  # Candidates per FFT call, to bound memory.
_MIN_ZERO_PADDING = 3  # FFT bins per symbol, which limits the scalloping loss to 0.4 dB.


@dataclass(frozen=True)
class CorrelationPeak:
    """A preamble whose first symbol has its main tap at the sample `cursor`, explaining `power_fraction` there."""

    cursor: int
    power_fraction: float
    is_conjugated: bool


def iter_preambles(signal: Signal, sps: int, preamble: Array) -> Iterator[tuple[list[CorrelationPeak], int]]:
    """Search a normalized `signal` for the points `preamble`, a chunk at a time.

    Yield the new occurrences in order, and the sample before which all are now known. The first chunk that has any
    decides whether the spectrum is inverted.
    """
    template, min_distance = preamble[:_MAX_TEMPLATE_LENGTH], (len(preamble) - 2) * sps
    conjugations, recent, known_stop = [False, True][: 1 + np.iscomplexobj(template)], list[CorrelationPeak](), 0
    for start in itertools.count(0, _CHUNK_LENGTH * sps):
        stop = signal.count_samples(start + _CHUNK_LENGTH * sps + 1)
        is_last = stop <= start + _CHUNK_LENGTH * sps
        samples = signal.read(start, stop - (not is_last) + len(template) * sps)
        # Under the null hypothesis the power fraction has a beta distribution. Real symbols have half the dimensions.
        hypothesis_count = min(sps, 2) * len(signal) * (1 + np.iscomplexobj(template))
        hypothesis_count *= len(template) if signal.is_complex else 1
        exponent = (1 if np.iscomplexobj(template) else 2) / (len(template) - 2)
        threshold = 1 - (_FALSE_ALARM_PROBABILITY / hypothesis_count) ** exponent
        groups = [_find_peaks(samples, start, sps, template, threshold, each) for each in conjugations]
        if peaks := max(groups, key=lambda group: sum(peak.power_fraction**2 for peak in group)):
            conjugations = [peaks[0].is_conjugated]
        recent = _suppress_non_maxima(recent + peaks, min_distance)
        # A peak is final once no stronger one can follow within the preamble's length.
        previous_stop, known_stop = known_stop, sys.maxsize if is_last else stop - min_distance
        max_cursor = signal.count_samples(stop + len(preamble) * sps) - (len(preamble) - 1) * sps
        yield [peak for peak in recent if previous_stop <= peak.cursor < min(known_stop, max_cursor)], known_stop
        if is_last:
            return
        recent = [peak for peak in recent if peak.cursor > known_stop - min_distance]


def _find_peaks(
    samples: Array, start: int, sps: int, template: Array, threshold: float, is_conjugated: bool
) -> list[CorrelationPeak]:
    """Return where `template` explains over `threshold` of the power of `samples`, which begin at index `start`."""
    tx_symbols = template.conj() if is_conjugated else template
    cursors = _find_candidates(samples, sps, tx_symbols)
    # A burst's optimal sampling instant may lie between two samples.
    variants = [samples, *(samples + np.roll(samples, shift) for shift in (1, -1) if sps > 1)]
    fractions = np.max([_compute_power_fractions(each, sps, tx_symbols, cursors) for each in variants], axis=0)
    return [
        CorrelationPeak(start + int(cursors[index]), float(fractions[index]), is_conjugated)
        for index in np.flatnonzero(fractions > threshold)
    ]


def _find_candidates(samples: Array, sps: int, tx_symbols: Array) -> Array:
    """Return the indices of correlation peaks. For complex `samples` they are differential, to tolerate CFO."""
    power = np.zeros(len(samples) - len(tx_symbols) * sps)
    template = compute_lag_products(tx_symbols, 1) if np.iscomplexobj(samples) else tx_symbols
    template = template if np.iscomplexobj(samples) else template - template.mean()
    for phase in range(min(sps, len(power))):
        values = samples[phase::sps]
        dtype = np.result_type(values, template, float)
        values = (compute_lag_products(values, 1) if np.iscomplexobj(values) else values).astype(dtype)
        sums, energies = (np.cumsum(np.append(0, terms)) for terms in (values, np.abs(values) ** 2))
        energy = energies[len(template) :] - energies[: -len(template)]
        if not np.iscomplexobj(values):
            energy -= (sums[len(template) :] - sums[: -len(template)]) ** 2 / len(template)
        min_energy = _MIN_RELATIVE_ENERGY * energies[-1] + EPSILON_FLOAT64
        null_variance = np.maximum(energy, min_energy) * np.mean(np.abs(template) ** 2)
        power[phase::sps] = (np.abs(correlate(values, template)) ** 2 / null_variance)[: len(power[phase::sps])]
    threshold = _CANDIDATE_THRESHOLD * (1 if np.iscomplexobj(samples) and np.iscomplexobj(tx_symbols) else 2)
    return np.flatnonzero((power > threshold) & (power >= maximum_filter1d(power, 2 * sps - 1)))


def _compute_power_fractions(samples: Array, sps: int, tx_symbols: Array, cursors: Array) -> Array:
    """Return the squared correlation coefficient with `tx_symbols` at each of `cursors`, maximized over the CFO."""
    fractions = []
    for batch in np.array_split(cursors, 1 + len(cursors) // _CANDIDATE_BATCH_SIZE):
        rx_rows = samples[batch[:, None] + sps * np.arange(len(tx_symbols))]
        if np.iscomplexobj(rx_rows):
            fft_size = 2 ** math.ceil(math.log2(_MIN_ZERO_PADDING * len(tx_symbols)))
            spectra = fft.fft(rx_rows * tx_symbols.conj().astype(np.complex64), fft_size)
            correlations = spectra[:, np.abs(fft.fftfreq(fft_size)) <= MAX_CFO]
        else:
            rx_rows = rx_rows - rx_rows.mean(axis=1, keepdims=True)  # Each optical burst has its own DC offset.
            correlations = rx_rows @ tx_symbols[:, None]
        energy = np.sum(np.abs(rx_rows) ** 2, axis=1, dtype=float) * np.vdot(tx_symbols, tx_symbols).real
        fractions.append(np.abs(correlations).max(axis=1).astype(float) ** 2 / (energy + EPSILON_FLOAT64))
    return np.concatenate(fractions)


def _suppress_non_maxima(peaks: list[CorrelationPeak], min_distance: int) -> list[CorrelationPeak]:
    """Keep the strongest of any `peaks` within `min_distance` samples, as from multipath or a periodic preamble."""
    kept: dict[int, CorrelationPeak] = {}
    for peak in sorted(peaks, key=lambda peak: -peak.power_fraction):
        bucket = peak.cursor // min_distance
        neighbors = (kept[other] for other in (bucket - 1, bucket, bucket + 1) if other in kept)
        if all(abs(other.cursor - peak.cursor) >= min_distance for other in neighbors):
            kept[bucket] = peak
    return [kept[bucket] for bucket in sorted(kept)]
