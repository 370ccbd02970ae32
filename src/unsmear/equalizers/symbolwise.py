"""The base of the equalizers that detect, then adapt, one symbol at a time."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.invariants import require_array, require_valid
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.equalizers.base import NORMALIZATION_SYMBOL_COUNT, Equalizer
from unsmear.kernels import lock_detector
from unsmear.models.regressors import Regressors
from unsmear.models.training_set import MAX_DELAY
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.modulation.priors import compute_chance_ser
from unsmear.stream.normalization import Normalization
from unsmear.training.preparation import estimate_scale

MAX_TAPS = 1024  # Feed-forward taps. The least-squares fit's time grows with their cube.
MAX_FEEDBACK = 256  # Feedback taps, bounded for the same reason.
TILE_LENGTH = 2**14  # Symbols per kernel call: enough to amortize Python's overhead, few enough to stay in the cache.

_UNLOCKED_TILE_LENGTH = 2**11  # Symbols. Without lock the kernel returns early, wasting the rest of a prepared tile.
_DEFAULT_TAPS = 15  # Taps for taps=None without `fit`, as in `LinearEqualizer`'s default.
# Changes in level above which the AGC restarts, instead of leaving them to adaptation. Empirical.
_MAX_GAIN_CHANGE = 0.8  # In log2 of the amplitude: 4.8 dB.
_MAX_OFFSET_CHANGE = 0.8  # In standard deviations of the signal.
_MIN_AGC_KNOWN_SYMBOLS = NORMALIZATION_SYMBOL_COUNT / 4  # Known symbols in its window that show a signal is present.


@cache
def _get_unknown_symbols(symbol_count: int) -> Array:
    return np.full(symbol_count, UNKNOWN_SYMBOL, np.int32)


def create_lock_detector_state(constellation: Constellation, baseline_metric: float | None) -> Array:
    """Return a new state for `kernels.lock_detector`. It is unlocked if `baseline_metric` is None."""
    state = np.zeros(lock_detector.LOCKED + 1)
    state[lock_detector.CHANCE_ERROR_RATE] = compute_chance_ser(constellation)
    state[[lock_detector.BASELINE_METRIC, lock_detector.LOCKED]] = (
        (-1, 0) if baseline_metric is None else (baseline_metric, 1)
    )
    return state


def has_level_changed(previous: Normalization, current: Normalization) -> bool:
    """Return whether the input's gain or DC offset has changed by more than adaptation should track."""
    has_gain_changed = abs(math.log2(current.gain / previous.gain)) > _MAX_GAIN_CHANGE
    return has_gain_changed or abs(current.offset - previous.offset) * previous.gain > _MAX_OFFSET_CHANGE


@dataclass
class AdaptiveState:
    """`weights` apply to `features`, then to `feedback_history`: the values last fed back, oldest first.

    The rows of `weights` are the current weights, the last good checkpoint, and any others that the rule needs.
    """

    features: Regressors | None = None
    weights: Array = field(default_factory=lambda: np.empty((0, 0), np.float32))
    feedback_history: Array = field(default_factory=lambda: np.empty((0, 0), np.float32))
    lock_detector_state: Array = field(default_factory=lambda: np.zeros(lock_detector.LOCKED + 1))


class SymbolwiseEqualizer[Learned: AdaptiveState](Equalizer[Learned]):
    """Has a latency of only `delay`. The AGC restarts if known symbols show that the input level has changed."""

    _tile_length = TILE_LENGTH
    _taps: Any = None  # The constructor's argument.

    def __init__(self, constellation: Constellation | str, *, delay: int | None, **options: Any) -> None:
        super().__init__(constellation, **options)
        self._delay = validation.validate_optional_integer(delay, "delay", 0, MAX_DELAY)

    @property
    def delay(self) -> int:
        features = self._learned.features
        return self._default_delay if features is None else max(features.extent[1], 0)

    @property
    def locked(self) -> bool:
        return bool(self._learned.lock_detector_state[lock_detector.LOCKED])

    @property
    def _default_taps(self) -> int:
        """The number of taps when there is no `fit`."""
        return self._taps or _DEFAULT_TAPS

    @abstractmethod
    def _untrained(self, features: Regressors) -> Learned:
        """Return the initial state for adaptation without `fit`."""

    @abstractmethod
    def _adapt(self, features: Regressors, normalization: Normalization, start: int, stop: int) -> Detection:
        """Detect and adapt from symbol `start` to `stop`, or until the lock detector stops the kernel."""

    @abstractmethod
    def _apply(self, features: Regressors, normalization: Normalization, start: int, stop: int) -> Detection:
        """Detect symbols `start` to `stop` without adapting, with exactly the arithmetic of `_adapt`."""

    def _check_model(self, features: Regressors) -> None:
        """Validate the subclass's part of a loaded model that has `features`, as `_check_learned` does."""

    def _check_learned(self) -> None:
        state, features = self._learned, self._learned.features
        require_array(state.lock_detector_state, "the lock detector state", (lock_detector.LOCKED + 1,), "d")
        if features is None:
            return
        require_valid(self._scale is not None and self._is_complex is not None, "normalization")
        part_count = 2 if self._is_complex and not self.constellation.is_complex else 1
        require_valid((features.sps, features.part_count) == (self.sps * part_count, part_count), "tap spacing")
        self._check_model(features)
        require_valid(
            state.weights.flags.c_contiguous and state.feedback_history.flags.c_contiguous,
            "memory order of the weights",
        )

    def _begin_stream(self, normalization: Normalization) -> None:
        """Clear the per-stream state. Called before a stream's first decision, once its samples have arrived."""
        self._learned.feedback_history[:] = self._learned.lock_detector_state[: lock_detector.BASELINE_METRIC] = 0

    @property
    def _default_delay(self) -> int:
        return (self._default_taps - 1) // 2 // self.sps if self._delay is None else self._delay

    @property
    def _history(self) -> int:
        features = self._learned.features
        return NORMALIZATION_SYMBOL_COUNT + (self._default_taps if features is None else max(-features.extent[0], 0))

    @property
    def _can_start(self) -> bool:
        return self._learned.features is not None

    def _decide(self, normalization: Normalization, is_final: bool) -> list[Detection]:
        stream, detections = self._stream, []
        if self._learned.features is None:
            lags = (self._default_delay + 1) * self.sps - self._default_taps + np.arange(self._default_taps)
            self._learned = self._untrained(
                Regressors.from_lags(self.constellation, self.sps, stream.samples.data, lags)
            )
        ready_stop = self._arrived if is_final else stream.samples.end // self.sps - self.delay
        if ready_stop > 0 and not stream.decided:
            self._begin_stream(normalization)
        while (start := stream.decided) < ready_stop:
            features, normalization, was_locked = self._learned.features, self._scale or normalization, self.locked
            assert features is not None
            if self.adapt or stream.labels.end > start - start % lock_detector.SEGMENT_LENGTH:
                is_stable = was_locked and not self._learned.lock_detector_state[lock_detector.FAILURE_COUNT]
                tile_length = self._tile_length if is_stable else _UNLOCKED_TILE_LENGTH
                detections.append(self._adapt(features, normalization, start, min(ready_stop, start + tile_length)))
                stream.decided += len(detections[-1])
                if was_locked and not self.locked:
                    detections[-1].lock_losses = (len(detections[-1]),)
                self._supervise_adaptation(features, normalization)
            else:
                detections.append(self._apply(features, normalization, start, ready_stop))
                stream.decided += len(detections[-1])
        return detections

    def _read_known_symbols(self, start: int, stop: int) -> Array:
        buffer = self._stream.labels
        if buffer.end > start:
            return buffer.read(start, stop)
        return _get_unknown_symbols(self._tile_length + lock_detector.SEGMENT_LENGTH)[: stop - start]

    def _read_recent_samples(self, stop: int, symbol_count: int) -> Array:
        samples = self._stream.samples
        return samples.read(max(stop - symbol_count, 0) * self.sps, min(stop * self.sps, samples.end))

    def _supervise_adaptation(self, features: Regressors, normalization: Normalization) -> None:
        """Restart the AGC after a change in level. Called after each `_adapt`.

        It and its overrides may act only at positions where the kernel stops for every chunking.
        """
        stop, failure_count = self._stream.decided, self._learned.lock_detector_state[lock_detector.FAILURE_COUNT]
        if stop % lock_detector.SEGMENT_LENGTH or not (failure_count and self.normalize):
            return
        symbol_indices = self._stream.labels.read(max(stop - NORMALIZATION_SYMBOL_COUNT, 0), stop)
        is_known = symbol_indices != UNKNOWN_SYMBOL
        if is_known.sum() < _MIN_AGC_KNOWN_SYMBOLS or not is_known[-lock_detector.SEGMENT_LENGTH :].any():
            return
        samples = self._read_recent_samples(stop, NORMALIZATION_SYMBOL_COUNT)
        if samples.std() and has_level_changed(
            normalization, current := estimate_scale(self.sps, samples, symbol_indices)
        ):
            self._scale = replace(current, frequency=normalization.frequency, phase=normalization.phase)
