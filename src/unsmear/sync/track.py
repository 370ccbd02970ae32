"""Following one signal, block by block and with a finite look-ahead, until lock is lost."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.sources import ChunkedArray
from unsmear.kernels.tracking import PHASE, STEP_LENGTH, TIMING
from unsmear.sync.acquisition_filter import HALF_SPAN
from unsmear.sync.jump_detection import SETTLING_STEPS, find_jump
from unsmear.sync.lock_detector import MAX_NOISE_EVIDENCE
from unsmear.sync.loops import NO_SYMBOLS
from unsmear.sync.synchronizer import CLOSED_EYE_ERRORS, NO_MEASUREMENTS, SLOW_GROUP_SIZE, Synchronizer, TrackedBlock
from unsmear.sync.trajectory import SyncState, count_steps

MAX_FIT_LENGTH = 4096  # Symbols. A filter of 65 taps fitted on these adds under 2% to the noise.
_ALIGNMENT = STEP_LENGTH * SLOW_GROUP_SIZE  # Symbols. Blocks join at multiples of this.
_MIN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH = 1024, 2**15  # Symbols. Longer blocks would leave the cache.
_LOOK_AHEAD = 512  # Symbols that the smoother and the lock detector see beyond those that are accepted.
_CONTEXT_STEPS = 2048  # Steps that the smoother sees before a block.
_RETRY_LEAD = 128  # Symbols before a loss of lock from which tracking is tried again.
_ABSENT_EVIDENCE = -2.5  # Per symbol, near its floor: the signal ended at once, and no retry could hold it.
_MAX_FREQUENCY_CHANGE = 2 * math.pi * 0.01  # Radians per symbol within a block. Beyond it, the filter is mistuned.
_FREQUENCY_STRIDE = 32  # Steps over which that change is measured.

# Returns the sample position at which a track must end. It need not look beyond its argument, and may return infinity.
type StopFinder = Callable[[float], float]


@dataclass
class Track:
    """The symbols in lock from `state` on: at most `max_count`, and those centred before `find_stop`'s position.

    `known` are the first points transmitted, and `acquisition_length` is as in `Synchronizer.track_block`. `extend`
    adds to `trajectory`, to `outputs` (the filter's), and to `mse` and `evidence` (a mean for each step).
    Lock counts as lost at `break_position`, where samples are known to be missing.
    If it `ends_at_jumps`, `resumption` is then a state from which the loops hold the signal after the jump.
    """

    synchronizer: Synchronizer
    state: SyncState
    find_stop: StopFinder | None = None
    max_count: int = 2**62
    known: Array = field(default_factory=lambda: NO_SYMBOLS)
    acquisition_length: int = 0
    break_position: float = math.inf
    ends_at_jumps: bool = False
    resumption: SyncState | None = None
    symbol_count: int = 0
    has_ended: bool = False
    has_lost_lock: bool = False
    trajectory: ChunkedArray = field(default_factory=ChunkedArray)
    outputs: ChunkedArray = field(default_factory=ChunkedArray)
    mse: ChunkedArray = field(default_factory=ChunkedArray)
    evidence: ChunkedArray = field(default_factory=ChunkedArray)

    def __post_init__(self) -> None:
        self.initial_state = self.state
        self._context, self._block_length = NO_MEASUREMENTS, 4 * _MIN_BLOCK_LENGTH
        self._recent: tuple[Array, Array, Array] | None = None  # Trajectory, decisions and their variances.

    def extend(self, symbol_count: int) -> int:
        """Track until `symbol_count` symbols are accepted or the track ends. Return how many of them are accepted."""
        while not self.has_ended and self.symbol_count < symbol_count:
            self._advance()
        return min(self.symbol_count, symbol_count)

    def locate_stop(self, limit: int) -> float:
        """Return the sample position at which the track must end, or about `limit` if that is less."""
        input_stop = self.synchronizer.signal.count_samples(limit) - 0.5
        return min(input_stop, self.find_stop(limit)) if self.find_stop else input_stop

    def release(self, symbol_index: int) -> None:
        """Discard the results before `symbol_index`."""
        self.outputs.release(symbol_index)
        for steps in (self.trajectory, self.mse, self.evidence):
            steps.release(symbol_index // STEP_LENGTH)

    def _advance(self) -> None:
        state, count = self.state, min(self._block_length, self.max_count - self.symbol_count)
        limit = math.ceil(state.position + (count + count // 16 + _ALIGNMENT) * state.period)  # Beyond any drift.
        self._stop_position = min(self.locate_stop(limit), self.break_position)
        remaining = math.ceil((self._stop_position - state.position) / state.period)
        count = max(min(count, remaining + remaining // 64 + 1), 1)
        block = self._track_block(self.synchronizer, count)
        stop, is_lost = self._count_locked(block, count)
        is_gone = is_lost and bool(block.evidence[max(stop - 1, 0) :][:_ALIGNMENT].mean() < _ABSENT_EVIDENCE)
        if is_lost and stop < 2 * _RETRY_LEAD and not is_gone:
            for synchronizer in self._iter_fallbacks():
                retry = self._track_block(synchronizer, count)
                retry_stop, is_retry_lost = self._count_locked(retry, count)
                is_held = not is_retry_lost or retry_stop >= stop + 4 * _RETRY_LEAD
                if is_held and self._has_recovered(retry.evidence[stop:retry_stop]):
                    self.synchronizer, block, stop, is_lost = synchronizer, retry, retry_stop, is_retry_lost
                    break
        is_complete = stop < count or self.symbol_count + stop == self.max_count
        is_final = is_gone or stop < 2 * _RETRY_LEAD if is_lost else is_complete
        accepted = stop if is_final else (stop - (_RETRY_LEAD if is_lost else min(_LOOK_AHEAD, stop // 4)))
        if self.ends_at_jumps and (jump := self._find_jump(block, stop)) is not None:
            self.resumption = SyncState.from_trajectory(block.trajectory, jump + SETTLING_STEPS * STEP_LENGTH // 2)
            accepted, is_final, is_lost = jump, True, True
        elif (tuned_count := _count_tuned_symbols(block.trajectory, state.frequency)) < accepted - _RETRY_LEAD:
            accepted, is_final = tuned_count, False
        self._accept(block, accepted if is_final else max(accepted // _ALIGNMENT, 1) * _ALIGNMENT)
        self._block_length = (
            _MIN_BLOCK_LENGTH if is_lost else min(max(3 * accepted, _MIN_BLOCK_LENGTH), _MAX_BLOCK_LENGTH)
        )
        is_broken = stop < count and self._stop_position == self.break_position
        self.has_ended, self.has_lost_lock = is_final, is_final and (is_lost or is_broken)

    def _track_block(self, synchronizer: Synchronizer, count: int) -> TrackedBlock:
        acquisition_length = 0 if self.symbol_count else self.acquisition_length
        return synchronizer.track_block(
            self.state, count, self.known[self.symbol_count :][:count], acquisition_length, self._context
        )

    def _count_locked(self, block: TrackedBlock, count: int) -> tuple[int, bool]:
        """Return how many symbols of `block` belong to the track, and whether lock is lost after them."""
        inside = min(int(np.searchsorted(block.trajectory[:, TIMING], self._stop_position)), len(block.trajectory) - 1)
        state = SyncState.from_trajectory(block.trajectory, inside * STEP_LENGTH)
        stop = min(
            max(inside * STEP_LENGTH + math.ceil((self._stop_position - state.position) / state.period), 0), count
        )
        # Near the end of the input, errors come from the filter's missing samples.
        is_at_input_end = stop < count and self._stop_position > len(self.synchronizer.signal) - 1
        if block.loss is None or block.loss >= stop - HALF_SPAN * is_at_input_end:
            return stop, False
        return block.loss, True

    def _has_recovered(self, evidence: Array) -> bool:
        """Return whether a retry's `evidence` is like the recent. Wider loops and a refit can also fit a false lock."""
        if not (self.symbol_count and len(evidence)):
            return True
        recent = self.evidence.read(self.evidence.stop - _MIN_BLOCK_LENGTH // STEP_LENGTH, self.evidence.stop).mean()
        return bool(evidence.mean() > min(recent / 2, recent - MAX_NOISE_EVIDENCE))

    def _find_jump(self, block: TrackedBlock, count: int) -> int | None:
        """Return the first of `count` symbols of `block` that follows a jump. Known symbols leave no ambiguity."""
        if self.synchronizer.symbol_error_probability > CLOSED_EYE_ERRORS:  # The loops then jump by themselves.
            return None
        context_length = len(self._context.values)
        measurements = block.measurements[: context_length + count // STEP_LENGTH]
        start = context_length + (len(self.known) - self.symbol_count) // STEP_LENGTH
        steps = [
            find_jump(measurements.values[:, parameter] / unit, measurements.variances[-1, parameter], start)
            for parameter, unit in ((TIMING, self.state.period), (PHASE, 1.0))
            if self.synchronizer.is_tracked[parameter] and len(measurements.values)
        ]
        return min((max(step - context_length, 0) * STEP_LENGTH for step in steps if step is not None), default=None)

    def _iter_fallbacks(self) -> Iterator[Synchronizer]:
        """Yield synchronizers that may hold lock where the present one does not: after drift, or with wider loops."""
        synchronizer = self.synchronizer
        if self._recent is not None and len(self._recent[1]) >= _MIN_BLOCK_LENGTH // 2:
            trajectory, decisions, variances = self._recent
            synchronizer = synchronizer.refit(trajectory, decisions, float(variances.mean()), 0)
            yield synchronizer
        for factors in ((3.0, 3.0), (1.0, 1.0)):
            if factors != synchronizer.bandwidth_factors:
                yield replace(synchronizer, bandwidth_factors=factors)

    def _accept(self, block: TrackedBlock, count: int) -> None:
        step_count, output = count_steps(count), block.smoothed
        trajectory = block.trajectory[: max(step_count, 0 if self.symbol_count else 2)].copy()
        trajectory[:, PHASE] -= block.phase_bias[: len(trajectory)]
        self.trajectory.append(trajectory)
        self.outputs.append(output.outputs[:count])
        self.mse.append(output.squared_errors.reshape(-1, STEP_LENGTH)[:step_count] @ _STEP_MEAN)
        self.evidence.append(np.resize(block.evidence, (step_count, STEP_LENGTH)) @ _STEP_MEAN)
        if not self.symbol_count:
            self.initial_state = SyncState.from_trajectory(block.trajectory, 0)
        self._context = block.measurements[: len(self._context.values) + step_count][-_CONTEXT_STEPS:]
        recent = slice(max(count - _MIN_BLOCK_LENGTH, 0) // STEP_LENGTH * STEP_LENGTH, count)
        variances = self.synchronizer.compute_posterior_variances(output, recent)
        self._recent = block.trajectory[recent.start // STEP_LENGTH :], output.decisions[recent], variances
        self.state, self.symbol_count = SyncState.from_trajectory(block.trajectory, count), self.symbol_count + count


_STEP_MEAN = np.full(STEP_LENGTH, 1 / STEP_LENGTH, np.float32)


def _count_tuned_symbols(trajectory: Array, frequency: float) -> int:
    """Return how many symbols pass before the CFO has moved `_MAX_FREQUENCY_CHANGE` from `frequency`."""
    stride = _FREQUENCY_STRIDE * STEP_LENGTH
    is_mistuned = np.abs(np.diff(trajectory[::_FREQUENCY_STRIDE, PHASE]) / stride - frequency) > _MAX_FREQUENCY_CHANGE
    return (int(is_mistuned.argmax()) + 1) * stride if is_mistuned.any() else 2**62
