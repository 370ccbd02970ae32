"""Delay estimation for a reference whose mapper is unknown.

Whatever the mapper, two symbols with the same value are the same point. So y[n] conj(y[n - d]) correlates with the
indicator of values[n] = values[n - d], at every distance d. A CFO or a conjugation changes only the phase.
"""

from collections.abc import Iterator

import numpy as np
from scipy import fft

from unsmear.core.arrays import Array
from unsmear.dsp.correlation import find_first_peak
from unsmear.dsp.numerics import EPSILON
from unsmear.dsp.signals import Signal, compute_lag_products
from unsmear.modulation.reference import Reference
from unsmear.sync.delay_search import MAX_SMALL_DELAY, ReferencePeak

MAX_LAG_COUNT = 2**17  # Symbols searched, in the reference or in the signal. Bounds the time.
_MIN_DISTANCE_COUNT, _MAX_DISTANCE_COUNT = (
    8,
    32,
)  # Each distance explains 1/M of the variance, so a high order needs more.
_MAX_PHASE_COUNT = 4  # Sampling phases. An eighth of a symbol from the best costs little.


def iter_coincidence_peaks(
    signal: Signal, sps: int, active_start: int, reference: Reference, modulation_order: int, length: int
) -> Iterator[ReferencePeak]:
    """Yield the likeliest alignments of `length` symbols. They are not tested for significance.

    The first is that of the signal from the symbol `active_start`, and the second that of the reference's start.
    """
    distances = range(1, min(max(modulation_order // 2, _MIN_DISTANCE_COUNT), _MAX_DISTANCE_COUNT, length // 2) + 1)
    phases = range(0, sps, -(-sps // _MAX_PHASE_COUNT))

    def find_peak(values: Array, start: int, count: int) -> tuple[int, int]:
        """Return the lag in the longer of `values` and the `count` symbols from `start`, and the sampling phase."""
        columns = signal.read(start * sps, (start + count) * sps).reshape(-1, sps).T[phases]
        power = _correlate_coincidences(columns - columns.mean(axis=1, keepdims=True), values, distances)
        # A signal may repeat the reference, and a PRBS has partial matches within itself.
        lag = find_first_peak(power.max(axis=0)) if count > len(values) else int(power.max(axis=0).argmax())
        return lag, phases[power[:, lag].argmax()]

    max_delay = min(MAX_SMALL_DELAY, len(reference) // 2)
    values = reference.read(-max_delay, min(len(reference), MAX_LAG_COUNT) + length - 1)
    lag, phase = find_peak(values, active_start, length)
    yield ReferencePeak(active_start, lag - max_delay, phase, False)
    start = max(active_start - MAX_LAG_COUNT // 8, 0)
    if (count := min(len(signal) // sps - start, MAX_LAG_COUNT)) > length:
        lag, phase = find_peak(reference.read(0, length), start, count)
        yield ReferencePeak(start + lag, 0, phase, False)


def _correlate_coincidences(columns: Array, values: Array, distances: range) -> Array:
    """Return the summed squared correlations, less their median, by row of `columns` and lag in the longer input."""
    lengths = columns.shape[1], len(values)
    fft_size, lag_count = fft.next_fast_len(max(lengths), real=True), max(lengths) - min(lengths) + 1
    forward, inverse = (fft.fft, fft.ifft) if np.iscomplexobj(columns) else (fft.rfft, fft.irfft)
    power = np.zeros((len(columns), lag_count))
    for distance in distances:
        is_equal = (values[distance:] == values[:-distance]).astype(np.float32)
        products = np.array([compute_lag_products(column, distance)[distance:] for column in columns])
        products -= products.mean(axis=1, keepdims=True)
        spectrum = forward(products, fft_size) * forward(is_equal - is_equal.mean(), fft_size).conj()
        correlation = inverse(spectrum if lengths[0] > lengths[1] else spectrum.conj(), fft_size)
        power += np.abs(correlation[:, :lag_count]) ** 2 / (products.var() + EPSILON)
    return np.asarray(power - np.median(power))
