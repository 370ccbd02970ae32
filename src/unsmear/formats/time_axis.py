"""Analysis of a column of times or row indices: its sample interval, and its discontinuities."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.formats.source import BLOCK_SIZE

_MIN_RAMP_LENGTH = 3  # Values. Any two are collinear.
_PRECHECK_ROWS = 256  # Rows tested for decreasing values first, which rejects most signals cheaply.
_RAMP_TOLERANCE = 0.02  # Fraction of the duration. A spreadsheet may keep only three digits of each time.
_MAX_JUMP_FRACTION = 0.1  # Of the steps. A signal, which decreases as often as it increases, has about 0.5.
_MAX_RESTART_FRACTION = 0.01  # Of the steps, without a header. A staircase of up to 64 symbols is a signal.
_MAX_ROUNDED_STEP_RATIO = 2.5  # Of the median step. Rounding can double a step, but not triple it.
_MIN_JUMP = 0.5  # Sample intervals: halfway between no missing sample and one.
_JITTER_QUANTILE = 1e-3  # Of the steps. Twice this shortfall is 6 standard deviations of Gaussian jitter.
_MAX_CARRY_PERIOD = 500  # Rows. Covers every interval that is at least 0.2% above the resolution of the times.
_MAX_PERIOD_CHANGE = 2  # Rows. A tie may round either way, which moves a carry by one row.
_RESOLUTION_TOLERANCE = 0.02  # Relative. Allows for float32 times that were printed in decimal.
_BLOCK_MARGIN = 4 * _MAX_CARRY_PERIOD  # Rows of context on each side of a block, enough for three carries.


@dataclass(frozen=True)
class TimeAxis:
    """Values that increase by `interval` per row, except at `discontinuities`, the index of the row after each jump.

    `uncertainty` is relative to `interval`. `is_row_index` is true for consecutive integers.
    """

    interval: float
    uncertainty: float
    is_row_index: bool
    discontinuities: tuple[int, ...]


def read_time_axis(read_slice: Callable[[int, int], Array], length: int, *, is_named: bool) -> TimeAxis | None:
    """Return the axis in a column of `length` values, or None if they are not a piecewise linear ramp.

    The first block decides that and gives the interval. `is_named` is whether a header marks the column as an axis.
    """
    with np.errstate(all="ignore"):
        steps = np.diff(_to_float(read_slice(0, min(length, _PRECHECK_ROWS))))
        if np.sum(steps < 0) > 1 + _MAX_JUMP_FRACTION * len(steps):
            return None
        if (axis := _fit_ramp(read_slice(0, min(length, BLOCK_SIZE + _BLOCK_MARGIN)), is_named)) is None:
            return None
        discontinuities = [index for index in axis.discontinuities if index < BLOCK_SIZE]
        for start in range(BLOCK_SIZE, length, BLOCK_SIZE):
            times = _to_float(read_slice(start - _BLOCK_MARGIN, min(length, start + BLOCK_SIZE + _BLOCK_MARGIN)))
            jumps = _find_jumps(times, axis.interval) - _BLOCK_MARGIN
            discontinuities += (start + jumps[(jumps >= 0) & (jumps < BLOCK_SIZE)]).tolist()
    return replace(axis, discontinuities=tuple(discontinuities))


def _to_float(values: Array) -> Array:
    """Return `values` as float64. Integers lose their offset first, since epoch nanoseconds exceed 53 bits."""
    if values.dtype.kind in "iu":
        values = values.astype(np.int64) - values[:1].astype(np.int64)
    return values.real.astype(float)


def _fit_ramp(values: Array, is_named: bool) -> TimeAxis | None:
    """Fit one slope by least squares, with a separate intercept for each segment between jumps."""
    if len(values) < _MIN_RAMP_LENGTH or values.imag.any() or not np.isfinite(values).all():
        return None
    times = _to_float(values)
    _, steps, run_lengths = _split_runs(times)
    if not (is_forward := steps > 0).any():
        return None
    ratios = steps / run_lengths[:-1]
    is_typical = is_forward & (ratios <= _MAX_ROUNDED_STEP_RATIO * np.quantile(ratios[is_forward], 0.5, method="lower"))
    jumps = _find_jumps(times, steps[is_typical].sum() / run_lengths[:-1][is_typical].sum())
    if len(jumps) > max(_MAX_JUMP_FRACTION * len(steps), is_named):
        return None
    if not is_named and np.mean(~is_forward) > _MAX_RESTART_FRACTION:
        return None

    starts = np.append(0, jumps)
    lengths = np.diff(starts, append=len(times))
    centered_indices = np.arange(len(times)) - np.repeat(starts + (lengths - 1) / 2, lengths)
    elapsed = times - np.repeat(times[starts], lengths)
    interval = float(centered_indices @ elapsed / (centered_indices @ centered_indices))
    residuals = elapsed - np.repeat(np.add.reduceat(elapsed, starts) / lengths, lengths) - interval * centered_indices
    if not (interval > 0 and np.abs(residuals).max() <= _RAMP_TOLERANCE * interval * len(times)):
        return None
    is_row_index = float(values[0].real).is_integer() and bool((np.delete(np.diff(times), jumps - 1) == 1).all())
    uncertainty = 2 * float(np.ptp(residuals)) / (interval * (int(lengths.max()) - 1))
    return TimeAxis(interval, uncertainty, is_row_index, tuple(jumps.tolist()))


def _split_runs(times: Array) -> tuple[Array, Array, Array]:
    """Return the indices at which `times` change, the steps there, and the lengths of the runs of equal values."""
    steps = np.diff(times)
    indices = np.flatnonzero(steps) + 1
    return indices, steps[indices - 1], np.diff(indices, prepend=0, append=len(times))


def _find_jumps(times: Array, interval: float) -> Array:
    """Return the indices that follow a step whose difference from `interval` neither rounding nor jitter explains."""
    indices, steps, run_lengths = _split_runs(times)
    # Jitter shortens steps as much as it lengthens them, whereas missing samples only lengthen them.
    shortfall = interval - np.quantile(np.append(steps[steps > 0], interval), _JITTER_QUANTILE)
    tolerance = max(_MIN_JUMP * interval, 2 * shortfall)
    # A resolution coarser than the interval repeats each time. A run at a power of ten is only half as long.
    longest_runs = np.maximum(run_lengths[:-1], run_lengths[1:])
    max_steps = np.where(longest_runs > 1, 2 * (longest_runs + 1) * interval, interval + tolerance)
    jumps: Array = indices[(steps > max_steps) | (steps < interval - tolerance)]
    return np.setdiff1d(jumps, _find_carries(times, jumps, interval))


def _find_carries(times: Array, jumps: Array, interval: float) -> Array:
    """Return the `jumps` that come from rounding to a resolution just below the interval, as in 0, 1, 2, 4, 5, 6, 8.

    Each is twice the resolution, which is a power of 10 or 2, and they recur periodically.
    """
    resolutions = (times[jumps] - times[jumps - 1]) / 2
    is_below_interval = resolutions <= (1 + _RESOLUTION_TOLERANCE) * interval
    powers = [base ** np.round(np.log(resolutions) / np.log(base)) for base in (2.0, 10.0)]
    candidates = jumps[is_below_interval & np.isclose(resolutions, powers, _RESOLUTION_TOLERANCE, 0).any(axis=0)]
    periods = np.diff(candidates)
    triple_starts = np.flatnonzero(
        (np.abs(np.diff(periods)) <= _MAX_PERIOD_CHANGE) & (periods[1:] <= _MAX_CARRY_PERIOD)
    )
    carries: Array = candidates[np.add.outer(triple_starts, np.arange(3))]
    return carries
