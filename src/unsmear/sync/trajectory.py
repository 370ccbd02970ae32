"""Timing, carrier phase, gain and DC offset as functions of the symbol index, and the signal with them removed.

A *trajectory* has a row for each step of `kernels.tracking`, which holds at symbol 2 of that step, and its columns:
the position in samples, the carrier phase in radians, the natural logarithm of the gain, and the DC offset.
"""

import cmath
import math
from dataclasses import dataclass

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.resampling import ResamplerStage
from unsmear.dsp.signals import MixerStage, Signal, rotate_samples
from unsmear.kernels.tracking import GAIN, OFFSET, PHASE, STEP_LENGTH, TIMING

KNOT_INDEX = STEP_LENGTH // 2
# Steps over which the symbol period and the CFO are measured. Doppler changes the CFO far sooner than any clock drifts.
_PERIOD_SPAN, FREQUENCY_SPAN = 128, 16
_MAX_NEGLIGIBLE_DELAY = 1e-4  # Samples. Interpolation would change nothing.


@dataclass(frozen=True)
class SyncState:
    """A trajectory's values at symbol 0; its `period` in samples per symbol and `frequency` in radians per symbol."""

    position: float
    period: float
    phase: float = 0.0
    frequency: float = 0.0
    log_gain: float = 0.0
    offset: float = 0.0

    @classmethod
    def from_trajectory(cls, trajectory: Array, symbol_index: int) -> SyncState:
        """Return the tangent to a `trajectory` of at least two steps at `symbol_index`, which may lie outside it."""
        step = min(max((symbol_index - KNOT_INDEX) // STEP_LENGTH, 0), len(trajectory) - 1)

        def compute_rate(column: int, span: int) -> float:
            start, stop = max(step - span // 2, 0), min(step + span // 2, len(trajectory) - 1)
            return float(trajectory[stop, column] - trajectory[start, column]) / (STEP_LENGTH * (stop - start))

        period, frequency = compute_rate(TIMING, _PERIOD_SPAN), compute_rate(PHASE, FREQUENCY_SPAN)
        position, phase, log_gain, offset = trajectory[step].tolist()
        lag = symbol_index - step * STEP_LENGTH - KNOT_INDEX
        return cls(position + lag * period, period, phase + lag * frequency, frequency, log_gain, offset)

    def extrapolate(self, start_step: int, stop_step: int) -> Array:
        """Return these steps of the trajectory with constant rates."""
        indices = np.arange(start_step, stop_step) * STEP_LENGTH + KNOT_INDEX
        trajectory = np.empty((len(indices), 4))
        trajectory[:, TIMING] = self.position + indices * self.period
        trajectory[:, PHASE] = self.phase + indices * self.frequency
        trajectory[:, GAIN], trajectory[:, OFFSET] = self.log_gain, self.offset
        return trajectory


def count_steps(symbol_count: int) -> int:
    """Return the number of steps that cover `symbol_count` symbols."""
    return -(-symbol_count // STEP_LENGTH)


def synchronize_samples(signal: Signal, trajectory: Array | SyncState, start: int, stop: int, sps: int) -> Array:
    """Return gain × (`signal` × exp(-j phase) - offset) at `sps` samples per symbol, for symbols `start` to `stop`.

    Sample 0 is at the position of symbol `start`. Beyond its ends, `trajectory` continues with constant rates.
    """
    if isinstance(trajectory, SyncState):
        return _synchronize_at_constant_rates(signal, trajectory, start, stop, sps)
    start_step, stop_step = (start - KNOT_INDEX) // STEP_LENGTH, (stop - KNOT_INDEX) // STEP_LENGTH + 2
    knots, spacing = _slice_trajectory(trajectory, start_step, stop_step), STEP_LENGTH * sps
    positions, phases, count = knots[:, TIMING], knots[:, PHASE], (len(knots) - 1) * spacing
    indices, origin = np.arange(len(knots)) * float(spacing), round(positions[0])
    if np.abs(positions - origin - indices).max() < _MAX_NEGLIGIBLE_DELAY:
        samples = signal.read(origin, origin + count)
    else:
        if frequency := float((phases[-1] - phases[0]) / (positions[-1] - positions[0])):
            # The resampler's anti-aliasing filter must be centred on the signal.
            signal, phases = MixerStage(signal, frequency / (2 * math.pi)), phases - frequency * positions
        samples = ResamplerStage(signal, indices, positions).read(0, count)
    if signal.is_complex and phases.any():
        samples = rotate_samples(samples, phases, spacing)
    if knots[:, OFFSET].any():
        samples = samples - _upsample(knots[:, OFFSET], spacing)
    if knots[:, GAIN].any():
        samples = samples * _upsample(np.exp(knots[:, GAIN]), spacing)
    skipped = (start - start_step * STEP_LENGTH - KNOT_INDEX) * sps
    return samples[skipped : skipped + (stop - start) * sps]


def _synchronize_at_constant_rates(signal: Signal, state: SyncState, start: int, stop: int, sps: int) -> Array:
    position, count, frequency = (
        state.position + start * state.period,
        (stop - start) * sps,
        state.frequency / state.period,
    )
    gain: complex = math.exp(state.log_gain)
    offset = -gain * float(state.offset)
    if signal.is_complex:
        signal = MixerStage(signal, frequency / (2 * math.pi)) if frequency else signal
        gain *= cmath.exp(-1j * (state.phase - frequency * state.position))
    if abs(position - round(position)) + abs(state.period / sps - 1) * count < _MAX_NEGLIGIBLE_DELAY:
        samples = signal.read(round(position), round(position) + count)
    else:
        samples = ResamplerStage.from_step(signal, state.period / sps, position).read(0, count)
    return samples if (gain, offset) == (1, 0) else samples * gain + offset


def _slice_trajectory(trajectory: Array, start: int, stop: int) -> Array:
    count, parts = len(trajectory), [trajectory[max(start, 0) : max(stop, 0)]]
    if start < 0:
        parts.insert(0, SyncState.from_trajectory(trajectory, 0).extrapolate(start, min(stop, 0)))
    if stop > count:
        parts.append(
            SyncState.from_trajectory(trajectory, count * STEP_LENGTH).extrapolate(max(start - count, 0), stop - count)
        )
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _upsample(knots: Array, spacing: int) -> Array | np.float32:
    """Return `knots` interpolated linearly at `spacing` points per interval, or their value if they are all equal."""
    if (knots == knots[0]).all():
        return np.float32(knots[0])
    knots = knots.astype(np.float32)
    return (knots[:-1, None] + np.diff(knots)[:, None] * np.arange(spacing, dtype=np.float32) / spacing).ravel()
