"""Acquisition: from a rough estimate of timing and carrier to a fitted synchronizer, and back to the signal's start."""

from dataclasses import dataclass, field, replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.signals import ReversalStage
from unsmear.kernels.tracking import OFFSET, TIMING
from unsmear.sync.loops import NO_SYMBOLS
from unsmear.sync.synchronizer import Synchronizer, TrackedBlock
from unsmear.sync.track import MAX_FIT_LENGTH, StopFinder, Track
from unsmear.sync.trajectory import SyncState

MAX_LOOK_BACK = 2**18  # Symbols before the acquisition window that can still join its segment.
_BACKWARD_LEAD = 1024  # Symbols after the start of a backward track: more than its filter and loops reach.
_MAX_ITERATIONS = 8  # Of tracking and refitting. An eye that opens at all does so within these.
_MIN_NOISE_REDUCTION = 0.93  # An iteration that leaves more of the noise than this has converged.
_MAX_NOISE_POWER = 100.0  # An SNR of -20 dB. Further fits would only inflate the taps.
_GROWTH_FACTOR = 4  # A filter fitted on n symbols is good enough to decide this many times n.
_MAX_FAST_GROWTH_ERRORS, _MIN_FAST_GROWTH_LENGTH = 1e-3, 128  # With a higher SER on fewer symbols, only twice n.
_MIN_FIT_LENGTH = 16  # Symbols: a filter needs a few for each tap.


@dataclass(frozen=True)
class Lock:
    """A signal that `synchronizer` can follow from `state`, which was estimated from `length` symbols.

    `known` are the first points transmitted.
    """

    synchronizer: Synchronizer
    state: SyncState
    length: int
    known: Array = field(default_factory=lambda: NO_SYMBOLS)

    def create_track(self, find_stop: StopFinder | None = None, max_count: int = 2**62) -> Track:
        return Track(self.synchronizer, self.state, find_stop, max_count, self.known, self.length)

    def rotate(self, symmetry: complex) -> Lock:
        """Return the lock whose outputs are multiplied by a `symmetry` of the constellation."""
        old = self.synchronizer.filter
        rotated = replace(old, taps=old.taps * symmetry, bias=old.bias * symmetry)
        biases = self.synchronizer.biases
        biases = None if biases is None else biases * np.where(np.arange(4) == OFFSET, symmetry.real, 1)
        return replace(self, synchronizer=replace(self.synchronizer, filter=rotated, biases=biases))

    def track_window(self, symbol_count: int) -> TrackedBlock:
        """Return the first `symbol_count` symbols tracked, whether or not lock is lost in them."""
        return self.synchronizer.track_block(
            self.state, symbol_count, self.known[:symbol_count], self.length, detects_loss=False
        )

    def converge(self, symbol_count: int) -> Lock:
        """Return the lock after alternately tracking `symbol_count` symbols and refitting the filter to them."""
        lock = self
        for _ in range(_MAX_ITERATIONS):
            block, synchronizer = lock.track_window(symbol_count), lock.synchronizer
            variance = float(synchronizer.compute_posterior_variances(block.smoothed, slice(symbol_count)).mean())
            targets = block.smoothed.decisions[:symbol_count]
            refitted = synchronizer.refit(block.trajectory, targets, variance, len(self.known))
            lock = Lock(
                refitted, SyncState.from_trajectory(block.trajectory, 0), max(symbol_count, self.length), self.known
            )
            ratio = refitted.filter.noise_power / synchronizer.filter.noise_power
            if refitted.filter.noise_power > _MAX_NOISE_POWER:
                break
            if _MIN_NOISE_REDUCTION < ratio < 1 / _MIN_NOISE_REDUCTION**2 or (
                max(refitted.noise_variance, synchronizer.noise_variance) < refitted.demapper.variance / 2
            ):
                break
        return lock

    def grow(self, find_stop: StopFinder | None = None, max_count: int = 2**62) -> Lock | None:
        """Return the lock refitted on ever more of the symbols that it holds, or None if it holds too few."""
        lock, count, max_count = self, 0, min(max_count, max(MAX_FIT_LENGTH, self.length))
        while count < max_count:
            length = max(count or self.length, _MIN_FIT_LENGTH)
            is_open = lock.synchronizer.symbol_error_probability < _MAX_FAST_GROWTH_ERRORS
            target = min(length * (_GROWTH_FACTOR if is_open or length >= _MIN_FAST_GROWTH_LENGTH else 2), max_count)
            previous, count = count, lock.create_track(find_stop, target).extend(target)
            if count < _MIN_FIT_LENGTH:
                return None
            if count <= previous + previous // 4:  # Too few more to improve the fit.
                break
            lock = lock.converge(count)
            lock = replace(lock, synchronizer=lock.synchronizer.tune_pll(lock.state, count, lock.known))
        return lock

    def reach_back(self, min_position: float) -> Lock:
        """Return the lock at the first symbol of this signal, by tracking backward as far as `min_position`."""
        forward, state = self.synchronizer, self.state
        last = round(state.position + _BACKWARD_LEAD * state.period)
        backward = replace(
            forward,
            signal=ReversalStage(forward.signal, last + 1),
            filter=replace(forward.filter, taps=forward.filter.taps[::-1].copy()),
            biases=None if forward.biases is None else forward.biases * np.where(np.arange(4) == TIMING, -1, 1),
        )

        def reverse(state: SyncState) -> SyncState:
            """Return the state at the symbol before, with time running the other way."""
            position, phase = last - (state.position - state.period), state.phase - state.frequency
            return replace(state, position=position, phase=phase, frequency=-state.frequency)

        if state.position - state.period < min_position:
            return self
        track = Track(backward, reverse(state), lambda _: last - min_position, MAX_LOOK_BACK)
        return replace(self, state=reverse(track.state)) if track.extend(MAX_LOOK_BACK) else self
