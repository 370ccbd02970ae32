"""The range of a capture that has power, where searches begin; and the block AGC that normalizes it."""

from dataclasses import replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.signals import Signal
from unsmear.stream.normalization import Normalization

_NORMALIZATION_LENGTH = 2**16  # Samples: enough to estimate the gain to a fraction of a percent.
_BLOCK_LENGTH = 256  # Symbols per power estimate. Trades its variance against time resolution.
_MIN_BLOCK_COUNT = 4  # With fewer blocks there is no reference level, and all samples count as active.
_MAX_FULL_SCAN_LENGTH = 2**21  # Samples. A longer signal is only probed, to bound time and memory.
_PROBE_COUNT = 512  # Evenly spaced blocks that are read from such a signal.
_REFERENCE_RANK = 3  # The reference level is the third highest power: the highest may be a burst of interference.
_ACTIVITY_RATIO = 3  # A block is active if it is less than this factor (4.8 dB) below the reference level.


def disable_clipping(normalization: Normalization) -> Normalization:
    """Return `normalization` without its limit, for a signal that may be far stronger outside the measured range."""
    return replace(normalization, limit=Normalization().limit)


def _estimate_block_powers(samples: Array, block_size: int) -> Array:
    """Return the squared mean absolute deviation of each complete block, excluding its largest outlier."""
    blocks = samples[: len(samples) // block_size * block_size].reshape(-1, block_size)
    means = blocks.mean(axis=1, keepdims=True)
    outliers = np.take_along_axis(blocks, np.abs(blocks - means).argmax(axis=1)[:, None], axis=1)
    deviations = np.abs(blocks - (means - (outliers - means) / (block_size - 1))).astype(float)
    powers: Array = (deviations.sum(axis=1) - deviations.max(axis=1)) ** 2 / block_size**2
    return powers


def find_active_range(signal: Signal, sps: float) -> range:
    """Return the sample range from the first to the last block whose power reaches the activity threshold."""
    block_size = round(_BLOCK_LENGTH * sps)
    block_count = len(signal) // block_size
    if block_count < _MIN_BLOCK_COUNT:
        return range(len(signal))

    def read_block(index: int) -> Array:
        return signal.read(index * block_size, (index + 1) * block_size)

    if len(signal) <= _MAX_FULL_SCAN_LENGTH or block_count <= _PROBE_COUNT:
        probes, samples = np.arange(block_count), signal[:]
    else:
        probes = np.linspace(0, block_count - 1, _PROBE_COUNT).astype(int)
        samples = np.concatenate([read_block(index) for index in probes.tolist()])
    peak = float(np.abs(samples).max()) or 1.0  # Dividing by it prevents overflow in the squares.
    powers = _estimate_block_powers(samples / peak, block_size)
    threshold = _compute_activity_threshold(powers)

    def bisect_edge(active: int, inactive: int) -> int:
        while abs(active - inactive) > 1:
            middle = (inactive + active) // 2
            is_active = _estimate_block_powers(read_block(middle) / peak, block_size)[0] >= threshold
            inactive, active = (inactive, middle) if is_active else (middle, active)
        return active

    low, high = np.flatnonzero(powers >= threshold)[[0, -1]].tolist()
    first_block = bisect_edge(int(probes[low]), int(probes[max(low - 1, 0)]))
    last_block = bisect_edge(int(probes[high]), int(probes[min(high + 1, len(probes) - 1)]))
    margin = last_block - first_block > 2  # A block at an edge may be only partly active.
    start = (first_block + margin) * block_size if first_block else 0
    return range(start, len(signal) if last_block == block_count - 1 else (last_block + 1 - margin) * block_size)


def _compute_activity_threshold(powers: Array) -> float:
    return float(np.sort(powers)[-_REFERENCE_RANK]) / _ACTIVITY_RATIO


def estimate_normalization(signal: Signal, sample_range: range) -> Normalization:
    """Return the DC offset and AGC gain that give `signal` zero mean and unit variance early in `sample_range`."""
    stop = min(sample_range.start + _NORMALIZATION_LENGTH, sample_range.stop)
    return Normalization.from_samples(signal[sample_range.start : stop])
