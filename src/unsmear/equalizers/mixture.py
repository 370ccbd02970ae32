"""The base of the trellis and FNM equalizers: block-wise detection, channel tracking and refitting of a stream."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError, UnsmearError
from unsmear.core.invariants import require_array, require_valid
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.detectors.bcjr import BcjrDetector
from unsmear.detectors.lock_detector import LOCK_WINDOW, check_data_aided_lock, check_decision_directed_lock
from unsmear.detectors.persistence import DetectorRecord, check_detector
from unsmear.detectors.trellis import BLOCK_LENGTH, MARGIN
from unsmear.detectors.two_pass import TwoPassDetector
from unsmear.equalizers.base import Equalizer
from unsmear.equalizers.filter_export import NOT_TRAINED_MESSAGE
from unsmear.equalizers.inputs import cast_samples
from unsmear.equalizers.state import Stream, require_samples
from unsmear.models.cost import Cost
from unsmear.models.patterns import MAX_PATTERNS, MAX_STATES, erode_mask, get_memory_limit
from unsmear.models.regressors import Filter
from unsmear.models.replay import replay_if_predictable
from unsmear.models.training_set import TrainingSet
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.serialization.records import RECORD_TYPE
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization
from unsmear.sync.block_pll import track_block_phase
from unsmear.training.preparation import estimate_scale_and_cfo
from unsmear.training.self_training import SelfTrainingResult, find_outlier_symbols, fit_with_self_training

_MAX_MEMORY_ARGUMENT = 10**9  # Symbols. Loose, so that the check of states and patterns gives the specific message.
_MIN_BLOCK_LENGTH = 64  # Symbols between updates of a new model. Trades convergence time against per-block overhead.
_TRACKING_BLOCK_LENGTH = 640  # Symbols between updates on a time-varying channel, with the same trade-off.
_TRACKING_TIME_CONSTANT = 1500  # Symbols of exponential forgetting while tracking. Trades lag against estimation noise.
_STATIC_TIME_CONSTANT = 65536  # The same for known symbols on a static channel: long enough to add little noise.
# The CUSUM change detector's drift per symbol and its threshold, in units of the noise power. Empirical: they trade
# false alarms, which start tracking on a static channel, against detection delay.
_CUSUM_DRIFT, _CUSUM_THRESHOLD = 0.04, 400
_MIN_LOCKED_FRACTION = 0.9  # Of a block's lock windows. Below this, the channel counts as changed.
# Lock is lost when this many final windows all fail. The decision-directed test is less reliable, so it needs more.
_DATA_AIDED_LOSS_WINDOWS, _DECISION_DIRECTED_LOSS_WINDOWS = 2, 8
_CONTEXT = 64  # Unknown symbols kept on each side of known ones, to cover the filter's span.
_SPLICE_GUARD = 8  # Symbols masked on each side of a splice in the training buffer, where the ISI is discontinuous.
_MAX_BUFFER_LENGTH = 2**15  # Symbols in the training buffer. A model trained on half as many is no longer refitted.
# Growth of the known symbol count that triggers a refit: about a doubling, or less at the end of a training sequence.
_REFIT_GROWTH, _FINAL_REFIT_GROWTH = 1.9, 1.1
_MAX_FAILED_FIT_SYMBOLS = 8 * _MIN_BLOCK_LENGTH  # Known symbols above which a failed refit discards the buffer.


@dataclass
class MixtureState:
    """The detector, and a buffer of recent samples with known symbols, kept while a refit could improve it.

    `trained_count` is the number of known symbols on which the model was selected; zero means no reliable model.
    """

    detector: BcjrDetector | None = field(default=None, metadata={RECORD_TYPE: DetectorRecord})
    trained_count: int = 0
    training_samples: Array = field(default_factory=lambda: np.empty(0, np.float32))
    training_symbols: Array = field(default_factory=lambda: np.empty(0, np.int32))
    attempted_count: int = 0  # Known symbols in the buffer at the last refit.
    is_locked: bool = False
    change_statistic: float = np.inf  # CUSUM of the excess error since `fit`. Tracking starts above its threshold.

    @classmethod
    def from_detector(cls, detector: BcjrDetector) -> MixtureState:
        return cls(
            detector, trained_count=round(detector.model.table.total_count), is_locked=True, change_statistic=0.0
        )

    @property
    def has_channel_changed(self) -> bool:
        return self.change_statistic > _CUSUM_THRESHOLD


class MixtureEqualizer(Equalizer[MixtureState]):
    """Known symbols update the mixture after each block, and model selection is repeated whenever they double.

    Block boundaries depend only on the position in the stream, on which symbols are known, and on the state after
    earlier blocks, so they are independent of the chunk sizes.
    """

    _blank = MixtureState
    _history = 1024  # Symbols: covers the filters' span, the trellis's warm-up and `_CONTEXT`.

    def __init__(self, constellation: Constellation | str, *, memory: int | None, **options: Any) -> None:
        super().__init__(constellation, **options)
        self._memory = validation.validate_optional_integer(memory, "memory", 0, _MAX_MEMORY_ARGUMENT)
        max_memory = get_memory_limit(len(self.constellation), automatic=False)
        if self._memory is not None and self._memory > max_memory:
            raise InputError(
                f"memory={memory} is too large: the limit of {MAX_STATES:,} states and "
                f"{MAX_PATTERNS:,} patterns allows {self.constellation.name} a memory of {max_memory}"
            )

    @property
    def memory(self) -> int | None:
        """The channel memory L, in symbols: the selected value, once there is a model."""
        return self._memory if self._learned.detector is None else self._learned.detector.model.memory

    @property
    def locked(self) -> bool:
        return self._learned.is_locked

    @property
    def cost(self) -> Cost:
        detector = self.detector
        parameters = round(detector.parameter_count * (2 if self._is_complex else 1))
        return Cost(
            parameters,
            detector.multiplication_count,
            detector.trellis.state_count,
            self.delay + detector.decision_depth,
        )

    @property
    def _filter(self) -> Filter | None:
        detector = self._learned.detector
        return None if detector is None else detector.model.filter.advance_output(-detector.model.memory)

    @property
    def _look_ahead(self) -> int:
        """The symbol periods of samples that trellis step k needs after period k."""
        detector = self._learned.detector
        return 0 if detector is None else detector.look_ahead

    @abstractmethod
    def _search_detector(self, training: TrainingSet) -> BcjrDetector:
        """Return the best detector for `training`."""

    @abstractmethod
    def _detect_range(
        self, detector: BcjrDetector, stream: Stream, normalization: Normalization, start: int, stop: int
    ) -> Detection:
        """Detect symbols `start` to `stop`, in blocks of at most `BLOCK_LENGTH`."""

    @property
    def _can_start(self) -> bool:
        return self._learned.detector is not None

    def _check_learned(self) -> None:
        state, modulation_order = self._learned, len(self.constellation)
        require_array(
            state.training_symbols, "the training symbols", (None,), "i", UNKNOWN_SYMBOL, modulation_order - 1
        )
        require_samples(state.training_samples, "the training samples", self._is_complex)
        require_valid(len(state.training_samples) == len(state.training_symbols) * self.sps, "training buffer length")
        require_valid(
            min(state.trained_count, state.attempted_count, state.change_statistic) >= 0,
            "symbol count or change statistic",
        )
        if state.detector is not None:
            require_valid(self._scale is not None and self._is_complex is not None, "normalization")
            check_detector(state.detector, self.constellation, self.sps, bool(self._is_complex))
            require_valid(self._memory in (None, self.memory), "memory")

    def fit_with_payload(
        self, training: TrainingSet, normalization: Normalization, unlabelled: Array
    ) -> SelfTrainingResult:
        """Fit as `fit_training_set` does, and return the result of self-training on `unlabelled`."""
        is_complex = np.iscomplexobj(training.samples)
        refit = fit_with_self_training(
            self._search_detector, training, normalization, cast_samples(unlabelled, is_complex)
        )
        self._set_model(MixtureState.from_detector(refit.detector), normalization, is_complex)
        return refit

    @property
    def detector(self) -> BcjrDetector:
        if self._learned.detector is None:
            raise InputError(NOT_TRAINED_MESSAGE)
        return self._learned.detector

    def _fit(self, training: TrainingSet, normalization: Normalization, unlabelled: Array | None) -> MixtureState:
        return MixtureState.from_detector(
            fit_with_self_training(self._search_detector, training, normalization, unlabelled).detector
        )

    def _decide(self, normalization: Normalization, is_final: bool) -> list[Detection]:
        stream, detections = self._stream, []
        while (stop := self._find_block_stop(is_final)) > (start := stream.decided):
            detector, normalization = self._learned.detector, self._scale or normalization
            detection = (
                self._detect_from_priors(start, stop)
                if detector is None
                else self._detect_range(detector, stream, normalization, start, stop)
            )
            if self._should_learn(start):
                decisions = detection.symbols
                # BCJR makes fewer errors than a windowed detector, so its decisions track a channel better.
                if detector is not None and self.adapt and (bcjr := detector.sequence_detector) is not detector:
                    decisions = self._detect_range(bcjr, stream, normalization, start, stop).symbols
                if self._learn_block(normalization, start, decisions):
                    detection.lock_losses = (len(detection),)
            stream.decided = stop
            detections.append(detection)
        return detections

    def _should_learn(self, start: int) -> bool:
        return self.adapt or self._stream.labels.end > max(start - _CONTEXT, 0)

    def _find_block_stop(self, is_final: bool) -> int:
        """Return the stop of the next block, or of a run of blocks without updates; `decided` if none is complete."""
        start, state = self._stream.decided, self._learned
        ready_stop = (
            self._arrived if is_final else self._stream.samples.end // self.sps - MARGIN - max(self._look_ahead, 0)
        )
        cfo = self._scale is not None and self._scale.frequency
        length = _TRACKING_BLOCK_LENGTH if self.adapt and (state.has_channel_changed or cfo) else BLOCK_LENGTH
        if not self._should_learn(start):
            return ready_stop if is_final else start + max(ready_stop - start, 0) // length * length
        is_known = self._stream.labels.read(start, start + length) != UNKNOWN_SYMBOL
        if is_known[:_MIN_BLOCK_LENGTH].any():  # Update often while the model has few symbols.
            trained_count = (
                state.detector.model.table.total_count
                if state.detector and state.trained_count
                else len(state.training_symbols)
            )
            length = min(max(int(trained_count) // (2 * _MIN_BLOCK_LENGTH), 1) * _MIN_BLOCK_LENGTH, length)
        # End the block where known symbols start or stop, so that a payload is detected with its whole preamble.
        transitions = np.flatnonzero(np.diff(is_known[_MIN_BLOCK_LENGTH - 1 : length]))
        stop = start + (_MIN_BLOCK_LENGTH + int(transitions[0]) if len(transitions) else length)
        return min(stop, ready_stop) if is_final or stop <= ready_stop else start

    def _detect_from_priors(self, start: int, stop: int) -> Detection:
        """Return the detection without a model, whose posteriors are the priors."""
        posterior = np.tile(self.constellation.probabilities, (stop - start, 1))
        return Detection.from_posterior(self.constellation, posterior, self._stream.read_priors(start, stop))

    def _learn_block(self, normalization: Normalization, start: int, decisions: Array) -> bool:
        """Update the model from the block that starts at symbol `start`. Return whether lock was lost in it."""
        stream, detector, stop = self._stream, self._learned.detector, start + len(decisions)
        symbol_indices = stream.labels.read(start, stop)
        is_data_aided, buffer_start, was_locked = bool((symbol_indices != UNKNOWN_SYMBOL).any()), start, self.locked
        if detector is not None and (is_data_aided or self.adapt):
            buffer_start += self._track_channel(
                detector, normalization, start, symbol_indices if is_data_aided else decisions, is_data_aided
            )
        has_lost_lock = was_locked and not self.locked
        # With a CFO, the buffer's segments would not share one carrier phase.
        if (trained_count := self._learned.trained_count) < _MAX_BUFFER_LENGTH // 2 and not (
            trained_count and normalization.frequency
        ):
            self._extend_training_buffer(min(buffer_start, stop), stop)
            is_training_end = is_data_aided and stream.labels.read(stop, stop + 1)[0] == UNKNOWN_SYMBOL
            self._refit_model(stop, is_training_end)
        return has_lost_lock

    def _track_channel(
        self, detector: BcjrDetector, normalization: Normalization, start: int, symbols: Array, is_data_aided: bool
    ) -> int:
        """Run the lock detector, and update the model from the windows that pass.

        If known symbols show a different channel, return the number of leading symbols from the old one, else 0.
        """
        state = self._learned
        outputs, patterns = detector.compute_steps(self._stream.samples, normalization, start, symbols)
        check_lock = check_data_aided_lock if is_data_aided else check_decision_directed_lock
        is_window_locked = check_lock(detector.model, outputs, patterns)
        windows = np.unique(np.flatnonzero(patterns != UNKNOWN_SYMBOL) // LOCK_WINDOW)
        patterns[~np.repeat(is_window_locked, LOCK_WINDOW)[: len(patterns)]] = UNKNOWN_SYMBOL
        if (state.trained_count or is_data_aided) and (patterns != UNKNOWN_SYMBOL).any():
            self._update_model(detector, normalization, start, symbols, (outputs, patterns), is_data_aided)
        if len(windows) < 2:
            return 0
        if is_window_locked[windows].mean() < _MIN_LOCKED_FRACTION:  # The CUSUM statistic excludes windows that fail.
            state.change_statistic = np.inf
        window_count = _DATA_AIDED_LOSS_WINDOWS if is_data_aided else _DECISION_DIRECTED_LOSS_WINDOWS
        state.is_locked = bool(is_window_locked[windows[-window_count:]].any())
        if state.is_locked or not (is_data_aided and state.trained_count):
            return 0
        self._learned, locked_windows = MixtureState(state.detector), windows[is_window_locked[windows]]
        return (int(locked_windows[-1]) + 2) * LOCK_WINDOW if len(locked_windows) else 0

    def _update_model(
        self,
        detector: BcjrDetector,
        normalization: Normalization,
        start: int,
        symbols: Array,
        steps: tuple[Array, Array],
        is_data_aided: bool,
    ) -> None:
        """Update the carrier PLL, the CUSUM change detector and the mixture from `steps`: (outputs, patterns)."""
        samples, (outputs, patterns) = self._stream.samples, steps
        is_known = patterns != UNKNOWN_SYMBOL

        def compute_known_steps(stage: BcjrDetector) -> tuple[Array, Array]:
            stage_outputs, stage_patterns = stage.compute_steps(samples, normalization, start, symbols)
            return stage_outputs, np.where(
                StreamBuffer(is_known).read(0, len(stage_patterns)), stage_patterns, UNKNOWN_SYMBOL
            )

        if self.adapt and self._is_complex and self.normalize:
            # The PLL uses the first pass, because an ISI canceller would absorb the phase error.
            pll_detector = detector.first_pass if isinstance(detector, TwoPassDetector) else detector
            stage_outputs, stage_patterns = steps if pll_detector is detector else compute_known_steps(pll_detector)
            residuals = stage_outputs - pll_detector.model.compute_branch_means(stage_patterns)
            residuals = residuals * (stage_patterns != UNKNOWN_SYMBOL)[:, None]
            self._scale, correction = track_block_phase(
                pll_detector.model.filter, samples, normalization, start, residuals
            )
            outputs = outputs + correction if pll_detector is detector else outputs
        state, errors = self._learned, detector.model.compute_squared_errors(outputs, patterns)[is_known]
        if not state.has_channel_changed:
            variances = detector.model.mixture.variances[patterns[is_known]]
            excess = (errors / variances).sum() - (1 + _CUSUM_DRIFT) * len(errors)
            state.change_statistic = max(state.change_statistic + float(excess), 0.0)
        if not (state.has_channel_changed or is_data_aided):
            return
        time_constant = _TRACKING_TIME_CONSTANT if self.adapt and state.has_channel_changed else _STATIC_TIME_CONSTANT
        retained_weight = time_constant * np.exp(-np.count_nonzero(is_known) / time_constant)
        if isinstance(detector, TwoPassDetector):
            first_pass = detector.first_pass.update_mixture(
                *compute_known_steps(detector.first_pass), retained_weight, self.constellation
            )
            detector = replace(detector, first_pass=first_pass)
        state.detector = detector.update_mixture(outputs, patterns, retained_weight, self.constellation)

    def _extend_training_buffer(self, start: int, stop: int) -> None:
        """Append the known symbols from `start` to `stop`, with their context and samples, to the training buffer."""
        state, stream = self._learned, self._stream
        symbol_indices = stream.labels.read(start - _CONTEXT, stop + _CONTEXT)
        is_retained = ~erode_mask(symbol_indices == UNKNOWN_SYMBOL, _CONTEXT, _CONTEXT)[_CONTEXT:-_CONTEXT]
        symbol_indices = symbol_indices[_CONTEXT:-_CONTEXT].copy()
        if start == 0 and len(state.training_symbols):  # The samples before and after a rewind are unrelated.
            symbol_indices[:_SPLICE_GUARD] = state.training_symbols[-_SPLICE_GUARD:] = UNKNOWN_SYMBOL
        samples = stream.samples.read(start * self.sps, stop * self.sps)[np.repeat(is_retained, self.sps)]
        state.training_samples = np.concatenate([state.training_samples, samples])[-_MAX_BUFFER_LENGTH * self.sps :]
        state.training_symbols = np.concatenate([state.training_symbols, symbol_indices[is_retained]])[
            -_MAX_BUFFER_LENGTH:
        ]

    def _refit_model(self, stop: int, is_training_end: bool) -> None:
        """Repeat model selection if the training buffer, which ends at symbol `stop`, has grown enough."""
        state = self._learned
        known_count = int(np.count_nonzero(state.training_symbols != UNKNOWN_SYMBOL))
        is_full_and_untrained = not state.trained_count and len(state.training_symbols) == _MAX_BUFFER_LENGTH
        growth = _FINAL_REFIT_GROWTH if is_training_end else _REFIT_GROWTH
        if not is_full_and_untrained and known_count <= growth * max(state.trained_count, state.attempted_count):
            return
        state.attempted_count = known_count
        samples = state.training_samples
        normalization = Normalization()
        if self.normalize:
            normalization = estimate_scale_and_cfo(self.constellation, self.sps, samples, state.training_symbols)
        try:
            for _ in range(2):
                training = TrainingSet.from_samples(
                    self.constellation, self.sps, samples, state.training_symbols, normalization
                )
                detector = self._search_detector(replay_if_predictable(training))
                if not (is_outlier := find_outlier_symbols(detector, training)).any():
                    break
                state.training_symbols = np.where(is_outlier, UNKNOWN_SYMBOL, state.training_symbols)
            state.detector = detector
        except UnsmearError:  # Too few known symbols so far, or no signal in their samples.
            if is_full_and_untrained or (state.detector is not None and known_count > _MAX_FAILED_FIT_SYMBOLS):
                self._learned = MixtureState(state.detector, state.trained_count, is_locked=state.is_locked)
            return
        start_sample = (stop - len(state.training_symbols)) * self.sps
        self._scale = replace(normalization, phase=-normalization.frequency * start_sample % 1)
        state.trained_count, state.is_locked = known_count, True
        if known_count >= _MAX_BUFFER_LENGTH // 2:
            self._learned = MixtureState(state.detector, known_count, is_locked=True)
