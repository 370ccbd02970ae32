"""A segment's samples as an equalizer receives them: synchronized, at an integer number of samples per symbol."""

import math

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.signals import Signal
from unsmear.dsp.sources import ChunkedArray
from unsmear.kernels.tracking import DECISION_DIRECTED, GAIN, NOISE_VARIANCE, PHASE, STEP_LENGTH, TIMING
from unsmear.sync.track import MAX_FIT_LENGTH, Track
from unsmear.sync.trajectory import KNOT_INDEX, SyncState, count_steps, synchronize_samples

DECISION_LENGTH = 2**16  # Symbols on which each parameter is first judged to be constant or not.
_TRAJECTORY_MARGIN = 128  # Steps on each side of a read, from which the rates at the trajectory's ends are measured.
_TAIL_LENGTH = 8  # Symbols kept after a loss of lock, for the last symbols' ISI. Later samples are not the signal's.
_MAX_TAIL_LENGTH = 128  # Symbols kept after a segment that ends in lock: as far as any filter reaches.
_MAX_NEGLIGIBLE_WANDER = 0.004  # Symbols rms. Timing wander below this leaves its error 40 dB down.
# For phase, gain and offset: the error power, as a fraction of the noise, below which the samples are left as they are.
# Gain and offset get more, because their estimates include nonlinear ISI that the model will remove.
_NEGLIGIBLE_FRACTIONS = np.array([0, 0.005, 0.15, 0.15])
_SIGNIFICANCE = 24.0  # Chi-square with one degree of freedom, at a false-alarm probability of 1e-6.


class SynchronizedStream(Signal):
    """The signal of `track`, with symbol 0 at the sample `cursor` and `sps` samples per symbol.

    A parameter that `is_constant` is not corrected, so a capture that is already synchronous passes unchanged.
    `origin` is subtracted from the trajectory. Set these by `configure` before reading.
    """

    sps: int
    cursor: int
    origin: Array

    def __init__(self, track: Track, nominal_sps: float) -> None:
        self.track, self._source, self._nominal_sps = track, track.synchronizer.signal, nominal_sps
        self.is_complex, self._trajectory = self._source.is_complex, ChunkedArray()
        deviations = self._subtract_nominal(
            track.trajectory.read(0, max(count_steps(track.extend(DECISION_LENGTH)), 2)), 0
        )
        self.means, synchronizer = deviations.mean(axis=0), track.synchronizer
        self._tolerances = _NEGLIGIBLE_FRACTIONS * synchronizer.filter.noise_power
        self._tolerances[TIMING] = _MAX_NEGLIGIBLE_WANDER**2
        # The detectors' biases were measured on the fit, and are only as accurate as that allows.
        fit_steps = min(len(deviations), MAX_FIT_LENGTH // STEP_LENGTH)
        chance = _SIGNIFICANCE * synchronizer.detectors[DECISION_DIRECTED, :, NOISE_VARIANCE] / fit_steps
        chance *= min(synchronizer.noise_variance / synchronizer.demapper.variance, 1.0) + (np.arange(4) == TIMING)
        self._tolerances = np.maximum(self._tolerances, chance) * [nominal_sps**2, 1, 1, np.exp(-2 * self.means[GAIN])]
        self.is_constant = deviations.var(axis=0) <= self._tolerances

    def configure(self, sps: int, cursor: int, origin: Array) -> None:
        self.sps, self.cursor, self.origin = sps, cursor, origin

    def __len__(self) -> int:
        """Until the track has ended, this is an upper bound from the samples that have arrived."""
        track, source_stop = self.track, len(self._source) - 0.5
        if not track.has_ended:
            symbol_count = 1.02 * float(source_stop - self.means[TIMING]) / self._nominal_sps
            return self.cursor + math.ceil((symbol_count + 1) * self.sps)
        remaining = (source_stop - track.state.position + self.origin[TIMING]) / track.state.period
        tail = min(remaining, _TAIL_LENGTH if track.has_lost_lock else _MAX_TAIL_LENGTH)
        if self.is_constant[TIMING] and remaining == tail:
            tail = (source_stop - self.means[TIMING] + self.origin[TIMING]) / self._nominal_sps - track.symbol_count
        return max(self.cursor + math.ceil((track.symbol_count + tail) * self.sps), 0)

    def receive_samples(self) -> bool:
        return not self.track.has_ended and self._source.receive_samples()

    def count_symbols(self, limit: int) -> int:
        """Return the number of symbols in the segment, or `limit` if it has more."""
        return self.track.extend(limit)

    def release(self, symbol_index: int) -> None:
        """Discard what is needed only to read before `symbol_index`."""
        self.track.release(symbol_index)
        self._trajectory.release(symbol_index // STEP_LENGTH)

    def to_capture_position(self, position: float) -> float:
        return self._source.to_capture_position(self.to_source_position(position))

    def to_source_position(self, position: float) -> float:
        symbol_index = (position - self.cursor) / self.sps
        start, trajectory = self._read_trajectory(math.floor(symbol_index), math.floor(symbol_index) + 1)
        state = SyncState.from_trajectory(trajectory, math.floor(symbol_index) - start)
        return state.position + symbol_index % 1 * state.period

    def _read_in_bounds(self, start: int, stop: int) -> Array:
        first, last = (start - self.cursor) // self.sps, -((self.cursor - stop) // self.sps)
        origin, trajectory = self._read_trajectory(first, last)
        samples = synchronize_samples(self._source, trajectory, first - origin, last - origin, self.sps)
        return samples[start - self.cursor - first * self.sps :][: stop - start]

    def _read_trajectory(self, start: int, stop: int) -> tuple[int, Array]:
        """Return the first symbol of a trajectory that covers the symbols `start` to `stop`, and that trajectory."""
        self.count_symbols(stop + _TRAJECTORY_MARGIN * STEP_LENGTH)
        tracked, corrected = self.track.trajectory, self._trajectory
        for chunk_start, chunk in zip(tracked.starts, tracked.chunks, strict=True):
            if chunk_start == corrected.stop and len(chunk):
                errors = self._subtract_nominal(chunk, chunk_start) - self.means
                if chunk_start * STEP_LENGTH >= DECISION_LENGTH:
                    self.is_constant &= np.mean(errors**2, axis=0) <= 4 * self._tolerances
                values = chunk - errors * self.is_constant - self.origin
                if not self.is_constant[PHASE]:  # The carrier is removed at the instants that are really sampled.
                    state = self.track.initial_state
                    values[:, PHASE] += (values - chunk)[:, TIMING] * state.frequency / state.period
                corrected.append(np.where(np.abs(values) < 1e-9, 0, values))  # Exact zeros skip their correction.
        first = max(min(start // STEP_LENGTH, corrected.stop) - _TRAJECTORY_MARGIN, corrected.starts[0])
        return first * STEP_LENGTH, corrected.read(first, max(count_steps(stop), first) + _TRAJECTORY_MARGIN)

    def _subtract_nominal(self, trajectory: Array, start_step: int) -> Array:
        deviations = trajectory.copy()
        deviations[:, TIMING] -= (
            (start_step + np.arange(len(trajectory))) * STEP_LENGTH + KNOT_INDEX
        ) * self._nominal_sps
        return deviations
