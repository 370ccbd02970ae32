"""The activity detector: where in a recording a signal may be.

It looks for structure and not for power, because idle noise can be louder than the signal, as after an FM
discriminator. Every constellation has a lower kurtosis than Gaussian noise, whatever its clock and carrier.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.signals import Signal
from unsmear.sync.acquisition_filter import HALF_SPAN, AcquisitionFilter
from unsmear.sync.trajectory import SyncState, synchronize_samples

MIN_WINDOW_LENGTH = 256  # Symbols: the shortest transmission that can be acquired blind.
_HOP_LENGTH = 64  # Symbols between the shortest windows.
_HOPS_PER_WINDOW = MIN_WINDOW_LENGTH // _HOP_LENGTH
_SCALES = (1, 4, 16, 64)  # Lengths of the windows, in shortest ones. The longest suffices for QPSK at 0 dB.
_THRESHOLD = 2.3  # Standard deviations: noise passes it in under 1% of windows, each of which costs one acquisition.
_MAX_CHUNK_HOPS = 1024  # Read at a time, once the first few have shown no signal.
_MAX_BACKOFF = 10  # Doublings of the distance between attempts, where activity persists and none succeeds.


@dataclass(frozen=True)
class ActiveWindow:
    """`symbol_count` nominal symbol periods from the sample `position`."""

    position: float
    symbol_count: int


def iter_active_windows(signal: Signal, sps: float, start: float) -> Iterator[ActiveWindow]:
    """Yield the windows after the sample `start` that do not look like Gaussian noise, in the order of their ends.

    The caller resumes only if it found no signal in a window, so consecutive ones are yielded ever further apart.
    """
    scores, done = np.zeros(0), 0
    next_stops, failures = dict.fromkeys(_SCALES, 0), dict.fromkeys(_SCALES, 0)
    while True:
        count = min(max(3 * done, 16), _MAX_CHUNK_HOPS)
        length = signal.count_samples(math.ceil(start + (done + count + _HOPS_PER_WINDOW + 1) * _HOP_LENGTH * sps))
        total = int((length - start) / sps) // _HOP_LENGTH - _HOPS_PER_WINDOW + 1  # Beyond this chunk if more follow.
        if (count := min(count, total - done)) <= 0:
            return
        fresh = _score_windows(signal, SyncState(start + done * _HOP_LENGTH * sps, sps), count)
        scores, done = np.concatenate([scores[-_HOPS_PER_WINDOW * _SCALES[-1] :], fresh]), done + count
        sums, origin, windows = np.concatenate([[0], np.cumsum(scores)]), done - len(scores), []
        for scale in _SCALES:
            span = (scale - 1) * _HOPS_PER_WINDOW + 1
            stops = np.arange(done - count + 1, done + 1)
            stops = stops[((stops >= span) & ((stops - span) % scale == 0)) | ((stops == total) & (stops > span // 4))]
            spans = np.minimum(span, stops)
            means = (sums[stops - origin] - sums[stops - spans - origin]) / spans
            is_active = means * np.sqrt(1 + (spans - 1) / _HOPS_PER_WINDOW) > _THRESHOLD
            is_repeat = np.concatenate([[done > count], is_active[:-1]])[: len(stops)]
            windows += [
                (int(stop), scale, int(size), bool(repeats))
                for stop, size, repeats in zip(stops[is_active], spans[is_active], is_repeat[is_active], strict=True)
            ]
        for stop, scale, span, repeats in sorted(windows):
            if not repeats:
                failures[scale] = next_stops[scale] = 0
            if stop >= next_stops[scale] or stop == total:
                yield ActiveWindow(
                    start + (stop - span) * _HOP_LENGTH * sps, (span + _HOPS_PER_WINDOW - 1) * _HOP_LENGTH
                )
                next_stops[scale] = stop + scale * 2 ** min(failures[scale] // 2, _MAX_BACKOFF)
                failures[scale] += 1


def _score_windows(signal: Signal, state: SyncState, count: int) -> Array:
    """Return, for `count` of the shortest windows, how far the kurtosis is below noise's, in standard deviations."""
    matched = AcquisitionFilter.create_matched(1 if state.period == 1 else 2, signal.is_complex)
    stop = (count + _HOPS_PER_WINDOW - 1) * _HOP_LENGTH
    samples = synchronize_samples(signal, state, -HALF_SPAN, stop + HALF_SPAN, matched.sps)
    hops = matched.filter_samples(samples)[: stop * matched.sps].reshape(-1, _HOP_LENGTH * matched.sps)
    hops = (hops - hops.mean(axis=1, keepdims=True)).astype(complex if signal.is_complex else float)
    powers, window = np.abs(hops) ** 2, np.ones(_HOPS_PER_WINDOW) / _HOPS_PER_WINDOW
    second, third, fourth = (
        np.convolve(each.mean(axis=1), window, "valid") for each in (powers, powers * hops, powers**2)
    )
    # Less the squared skewness, which unequal symbol probabilities add: any two levels then give 1.
    second = np.maximum(second, 1e-60)
    kurtosis = np.where(second > 1e-60, fourth / second**2 - np.abs(third) ** 2 / second**3, 3)
    # The sample kurtosis of n independent values has variance 4 / n if they are complex, and 24 / n if real.
    noise_kurtosis, variance = (2, 4) if signal.is_complex else (3, 24)
    independent_count = MIN_WINDOW_LENGTH * (1 if matched.sps == 1 else 1.5)  # A filtered fourth power's bandwidth.
    scores = (noise_kurtosis * (1 - 1 / MIN_WINDOW_LENGTH) - kurtosis) * math.sqrt(independent_count / variance)
    return np.asarray(np.maximum(scores, -_THRESHOLD))  # One step in power must not hide a long window.
