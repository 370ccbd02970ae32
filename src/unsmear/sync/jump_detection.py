"""Jumps in timing, phase or frequency that the loops follow, but after which the symbols may be shifted or rotated."""

import numpy as np
from scipy.ndimage import median_filter

from unsmear.core.arrays import Array

_GROUP_SIZE = 8  # Measurements that are averaged first, and so the resolution of a jump's index.
_WINDOW = 4  # Groups on each side of a jump, whose means are compared.
SETTLING_STEPS = 2 * _WINDOW * _GROUP_SIZE  # Measurements on each side of a jump that the test needs.
JUMP_EDGE_LENGTH = 96  # Symbols by which a jump may be located late: three groups, while the loops follow it.
_TREND_LENGTH = 8 * _WINDOW + 1  # Groups in a median filter that passes any monotonic drift, and removes a jump.
_THRESHOLD = 6.0  # Standard deviations: a false-alarm probability of 2e-9 at each group.
# In symbols or radians, and in those per window. At a high SNR, less is significant but is only the clock's wander.
_MIN_JUMP, _MIN_RATE_CHANGE = 0.08, 0.25
_DEVIATION_PER_MAD = 1.4826  # For a normal distribution.


def find_jump(measurements: Array, noise_variance: float, start: int) -> int | None:
    """Return the index, from `start`, of the first significant step in the value or the slope of `measurements`.

    The scale is that of their own fluctuation, such as phase noise, and at least that of their `noise_variance`.
    """
    groups = measurements[: len(measurements) // _GROUP_SIZE * _GROUP_SIZE].reshape(-1, _GROUP_SIZE).mean(axis=1)
    if len(groups) <= 4 * _WINDOW:
        return None
    means = np.convolve(groups, np.ones(_WINDOW) / _WINDOW, "valid")
    slopes = means[_WINDOW:] - means[:-_WINDOW]
    acceleration = np.median(slopes[2 * _WINDOW :] - slopes[: -2 * _WINDOW]) / (2 * _WINDOW)
    slopes -= acceleration * np.arange(len(slopes))  # On a ramp, the median filter would follow part of a jump.
    jumps = (slopes - median_filter(slopes, _TREND_LENGTH, mode="nearest"))[_WINDOW:-_WINDOW]
    rate_changes = slopes[2 * _WINDOW :] - slopes[: -2 * _WINDOW]
    deviation = max(  # Of `jumps`. That of `rate_changes` is √2 times it, for white noise and for a random walk.
        _DEVIATION_PER_MAD * np.median(np.abs(rate_changes)) / 2**0.5,
        (2 * noise_variance / (_WINDOW * _GROUP_SIZE)) ** 0.5,
    )
    scores = np.maximum(
        np.abs(jumps) / max(_THRESHOLD * deviation, _MIN_JUMP),
        np.abs(rate_changes) / max(_THRESHOLD * deviation * 2**0.5, _MIN_RATE_CHANGE),
    )
    scores[: max((start - SETTLING_STEPS) // _GROUP_SIZE, 0)] = 0
    if scores.max() <= 1:
        return None
    first = int((scores > 1).argmax())
    return (first + int(scores[first : first + 2 * _WINDOW].argmax())) * _GROUP_SIZE + SETTLING_STEPS
