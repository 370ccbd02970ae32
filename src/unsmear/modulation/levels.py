"""Quantization of measured symbol values, which have an unknown gain, an offset and noise."""

from collections.abc import Iterator

import numpy as np

from unsmear.core.arrays import Array
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.layouts import MAX_PAM_ORDER

_MAX_TRANSIENT_LENGTH = 16  # Values at each end that may be a filter's transient, and so define no level.
_TRANSIENT_DIVISOR = 32  # At most this fraction of a short sequence is left out at each end.
_MIN_RELATIVE_GAP = 0.2  # Of the spacing of `MAX_PAM_ORDER` levels. A smaller gap is rounding within one level.
_MAX_NOISE = 1 / 8  # Rms per axis, of the spacing: 3e-5 of the values then cross a boundary. A continuum has 0.29.
_MAX_ERROR = 0.75  # Of the spacing: six times that noise. A value further from every point is another constellation's.
_GLITCH_RATIO = 20  # A cluster this many times rarer than both its neighbours is a glitch: no shaping has such a dip.
_OUTER_RING_FRACTION = 0.999  # Of the peak magnitude. Selects the outermost points despite rounding.
_TIE_BREAK_ANGLE = 0.02  # Radians, above a gain's error. Of two opposite rotations, the positive one is chosen.
_FIT_LENGTH = 512  # Values from which the gain is estimated, so that a wrong constellation is rejected cheaply.
_FIT_ITERATIONS = 4  # Of decisions and least squares. The initial gain is right for most points, so few are needed.


def rank_levels(values: Array) -> tuple[Array, int]:
    """Return the index of each real value's level, from the lowest; and the level count, or 0 if there are no levels.

    Levels are split at the largest gaps between the sorted values, down to where the gaps shrink the most.
    """
    ordered = np.sort(_remove_transients(values))
    gaps, min_gap = np.diff(ordered), _MIN_RELATIVE_GAP * np.ptp(ordered) / MAX_PAM_ORDER
    largest = np.argsort(-gaps)[: 2 * MAX_PAM_ORDER]
    sizes = np.maximum(np.append(gaps[largest], 0), min_gap)
    cut_count = int(np.argmax(sizes[:-1] / sizes[1:])) + 1
    clusters = np.split(ordered, np.sort(largest[:cut_count]) + 1)
    counts = np.pad([len(cluster) for cluster in clusters], 1)
    is_glitch = _GLITCH_RATIO * counts[1:-1] < np.minimum(counts[:-2], counts[2:])
    clusters = [cluster for cluster, is_excluded in zip(clusters, is_glitch, strict=True) if not is_excluded]
    levels = np.array([cluster.mean() for cluster in clusters])
    noise = np.concatenate([cluster - cluster.mean() for cluster in clusters]).std()
    # The second bound rejects a waveform whose "levels" are itself and a spike.
    is_discrete = len(levels) <= MAX_PAM_ORDER and noise < min(_MAX_NOISE * np.diff(levels).min(), ordered.std() / 2)
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values).astype(np.int32), len(levels) * bool(is_discrete)


def match_points(values: Array, constellation: Constellation) -> tuple[Array, float] | None:
    """Return the symbol indices and the rms error, if a gain and an offset map `values` onto points; otherwise None."""
    if np.iscomplexobj(values) != constellation.is_complex:
        return None
    steady, spacing = _remove_transients(values), constellation.spacing
    max_noise = _MAX_NOISE * spacing * np.sqrt(1 + constellation.is_complex)
    fit_values = np.random.default_rng(0).choice(steady, _FIT_LENGTH) if len(steady) > _FIT_LENGTH else steady
    fits = [_refine_fit(fit_values, constellation, *start) for start in _iter_initial_fits(steady, constellation)]
    # Values that use few of the points may fit in several ways, and then the first is the simplest.
    max_error = min(2 * min(fit[0] for fit in fits) + _MAX_NOISE * max_noise, max_noise)
    for _, gain, offset in (fit for fit in fits if fit[0] < max_error):
        if constellation.is_complex:
            rotations = constellation.symmetries
            gain *= rotations[np.abs(np.angle(gain * rotations) - _TIE_BREAK_ANGLE).argmin()]
        scaled = gain * (values - offset)
        indices = constellation.nearest(scaled)
        errors = np.abs(scaled - constellation.points[indices])[_get_steady_span(len(values))]
        if errors.max() < _MAX_ERROR * spacing:
            return indices, float(np.sqrt(np.mean(errors**2)))
    return None


def _get_steady_span(length: int) -> slice:
    may_be_staircase = length <= 2 * MAX_PAM_ORDER  # Which has a level only at its ends.
    margin = 0 if may_be_staircase else min(length // _TRANSIENT_DIVISOR, _MAX_TRANSIENT_LENGTH)
    return slice(margin, length - margin)


def _remove_transients(values: Array) -> Array:
    steady = values[_get_steady_span(len(values))]
    return values if (steady == steady[0]).all() else steady


def _iter_initial_fits(values: Array, constellation: Constellation) -> Iterator[tuple[complex, complex]]:
    """Yield (gain, offset). The peak gives the gain whatever the probabilities, and the rms despite noise."""
    points = constellation.points
    rim = points[np.abs(points) > _OUTER_RING_FRACTION * np.abs(points).max()]
    for offset in (0, values.mean()) if constellation.is_complex else (0,):
        outermost = values[np.abs(values - offset).argmax()] - offset
        rim_gain = min(rim / outermost, key=lambda gain: abs(np.angle(gain)))
        for rotation in (1, rim_gain / abs(rim_gain))[: 1 + constellation.is_complex]:  # PSK's phase offset varies.
            yield rotation * abs(rim_gain), offset
            yield rotation / np.sqrt(np.mean(np.abs(values - offset) ** 2)), offset


def _refine_fit(
    values: Array, constellation: Constellation, gain: complex, offset: complex
) -> tuple[float, complex, complex]:
    """Return the rms error, gain and offset of a decision-directed fit of gain × (`values` - offset) to the points."""
    for _ in range(_FIT_ITERATIONS):
        decided = constellation.points[constellation.nearest(gain * (values - offset))]
        centered = decided - decided.mean()
        if (decided == decided[0]).all():
            return np.inf, gain, offset
        gain = (np.vdot(centered, centered) / np.vdot(centered, values)).item()
        offset = values.mean() - decided.mean() / gain
    return float(np.std(gain * values - decided)), gain, offset
