"""The base of the FFE, DFE and Volterra equalizers: a feed-forward filter, decision feedback and an update rule."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.invariants import require_array, require_layout, require_valid
from unsmear.core.threads import map_with_thread_limit, resolve_thread_count
from unsmear.detectors.slicer import Slicer, get_slicer
from unsmear.detectors.thresholds import compute_midpoint_boundaries
from unsmear.equalizers import step_sizes
from unsmear.equalizers.symbolwise import MAX_FEEDBACK, AdaptiveState, SymbolwiseEqualizer, create_lock_detector_state
from unsmear.equalizers.workspace import Workspace
from unsmear.kernels import adaptation, desired_response
from unsmear.kernels.adaptation import (
    ADAPTATION_MODE,
    BIAS,
    DECISION_MSE,
    LLR_SCALE,
    MEAN_FREQUENCY,
    PHASE,
    UPDATE_COUNT,
)
from unsmear.kernels.lock_detector import CHECKPOINT, CURRENT, SEGMENT_LENGTH
from unsmear.models.cost import Cost, count_filter_multiplications
from unsmear.models.regressors import Filter, Regressors
from unsmear.models.shortening import ShorteningFilter, require_training_rows
from unsmear.models.training_set import TrainingSet
from unsmear.modulation import posteriors
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.stream.normalization import OUTLIER_THRESHOLD, Normalization
from unsmear.training.filter_fit import calibrate_filter

MAX_RLS_WEIGHTS = 512  # Weights. RLS's time and memory grow with their square.
BLIND_RULES = ("cma", "rde")  # The constant modulus algorithm and the radius-directed equalizer.
_MAX_STEP = 2  # The stability limit of NLMS.
_MIN_FORGETTING = 0.9  # An RLS memory of 10 symbols, which is already too short for most filters.
_DEFAULT_FEEDBACK = 5  # Feedback taps for feedback=None without `fit`: a typical short DFE.
_MAX_SELECTED_FEEDBACK = 24  # Feedback taps that order selection tries, which bounds its run time.
_SYMBOLS_PER_FEEDBACK_TAP = 24  # Training symbols needed for each feedback tap tried, against overfitting.
# After `fit`, the update count starts at these multiples of the training symbols and of the weights. The second is
# where the step schedule reaches its steady step, so that adaptation does not disturb the least-squares solution.
_FIT_UPDATES_PER_SYMBOL, _FIT_UPDATES_PER_WEIGHT = 4, 200
_WARM_UP_SYMBOLS = 16  # Symbols in which the feedback recursion's zero initial state decays.
_DIVERGED_WEIGHT = 1e6  # A magnitude that no converged filter reaches on normalized samples.
_MAX_NOISE_FRACTION = 1e30  # Finite in float32, with headroom.
_FIXED_TILE_LENGTH = 2**16  # Symbols per call of the fixed filter's kernel, which bounds its input window.
_MIN_THREADED_TILES = 4  # Tiles below which starting threads costs more than it saves.


@dataclass
class AdaptiveFilterState(AdaptiveState):
    """The state of `kernels.adaptation`. `inverse_correlation` is RLS's P, with the same two rows as `weights`."""

    tracking_state: Array = field(default_factory=lambda: np.empty((0, 0)))
    inverse_correlation: Array | None = None
    thresholds: Array | None = None
    noise_fraction: float = 1.0


class FilterEqualizer(SymbolwiseEqualizer[AdaptiveFilterState]):
    """z[k] = (w·φ(y) + Σ b[i] d[k - i]) / bias, where d is the known symbol if there is one, else the decision."""

    _blank = AdaptiveFilterState
    _tile_length = 2**20  # Symbols. Arrays this large get huge pages, saving a page fault per thousand symbols.
    _workspace: Workspace | None = None

    def __init__(
        self,
        constellation: Constellation | str,
        feedback: int | None,
        rule: str,
        step: float | None,
        forgetting: float | None,
        delay: int | None,
        sps: int,
        adapt: bool | None,
        normalize: bool,
        threads: int | None,
    ) -> None:
        self.rule = validation.validate_choice(rule, "rule", ("lms", "nlms", "rls", *BLIND_RULES))
        adapt = self.rule in BLIND_RULES if adapt is None else adapt
        super().__init__(constellation, delay=delay, sps=sps, adapt=adapt, normalize=normalize, threads=threads)
        self._feedback = validation.validate_optional_integer(feedback, "feedback", 0, MAX_FEEDBACK)
        self.step = None if step is None else validation.validate_float(step, "step", 0, _MAX_STEP)
        self.forgetting = (
            None if forgetting is None else validation.validate_float(forgetting, "forgetting", _MIN_FORGETTING, 1)
        )
        if (self.step if self.rule == "rls" else self.forgetting) is not None:
            raise InputError('step is for the gradient rules, and forgetting for rule="rls"')

    @property
    def feedback(self) -> int | None:
        """The number of feedback taps: the selected number, once there is a model."""
        return self._feedback if self._learned.features is None else self._learned.feedback_history.shape[2]

    @property
    def feedback_taps(self) -> Array:
        """b[1], b[2], ...: the output adds Σ b[i] times the point decided i symbols earlier."""
        regressor_count, weights = len(self._trained_filter.features), self._learned.weights[CURRENT]
        taps: Array = weights[:regressor_count:-1] / self._learned.tracking_state[CURRENT, BIAS]
        return taps

    @property
    def thresholds(self) -> Array:
        """A real constellation's decision thresholds, ascending. `fit` adjusts them if the levels are uneven."""
        if self.constellation.is_complex:
            raise InputError(f"only a real constellation has thresholds, and {self.constellation.name} is complex")
        boundaries = self._learned.thresholds
        if boundaries is None:
            boundaries = compute_midpoint_boundaries(self.constellation.points)
        return boundaries[:, 0].copy()

    @property
    def cost(self) -> Cost:
        linear_filter, component_count = self._trained_filter, self._slicer.component_count
        multiplications = count_filter_multiplications(linear_filter) + len(self.feedback_taps) * component_count**2
        return Cost(self._learned.weights.shape[1] * component_count, multiplications, 1, self.delay)

    def reset(self) -> None:
        super().reset()
        vars(self).pop("_slicer", None)  # The receiver may replace the constellation before it fits.

    def describe(self) -> dict[str, Any]:
        features = self._learned.features
        description = {"kind": self.kind, "memory": None, "feedback": self.feedback, "parameters": 0, "rule": self.rule}
        if features is None:
            return description
        sizes = {"taps": features.tap_count, "nonlinear_taps": int((features.degrees > 1).sum()), "delay": self.delay}
        return {**description, "parameters": self._learned.weights.shape[1], **sizes}

    @abstractmethod
    def _least_squares(self, training: TrainingSet, memories: range) -> list[ShorteningFilter]:
        """Return the candidate least-squares fits, the simplest first. `memories` is the range of feedback counts."""

    @property
    def _settings(self) -> dict[str, Any]:
        rule = {"rule": self.rule, "step": self.step, "forgetting": self.forgetting}
        return {"taps": self._taps, "feedback": self._feedback, **rule, "delay": self._delay}

    @cached_property
    def _slicer(self) -> Slicer:
        return get_slicer(self.constellation)

    @property
    def _filter(self) -> Filter | None:
        features, tracking = self._learned.features, self._learned.tracking_state
        if features is None:
            return None
        rotation = np.exp(1j * tracking[CURRENT, PHASE]) if self.constellation.is_complex else 1
        weights = self._learned.weights[CURRENT] * rotation / tracking[CURRENT, BIAS]
        return Filter(features, weights[None, : len(features)], weights[len(features)][None])

    def _check_rls_size(self, term_count: int, feedback: int | None) -> None:
        """Raise `InputError` if RLS would have too many weights. Called before fitting, so that it fails early."""
        if self.rule == "rls" and (weight_count := term_count + 1 + (feedback or 0)) > MAX_RLS_WEIGHTS:
            raise InputError(f"RLS takes at most {MAX_RLS_WEIGHTS} weights, not {weight_count:,}; use NLMS")

    def _create_state(self, features: Regressors, weights: Array, decision_mse: float | None) -> AdaptiveFilterState:
        """Return the state for `weights`. It is unlocked if `decision_mse` is None."""
        self._check_rls_size(len(features), len(weights) - len(features) - 1)
        tracking, slicer = np.zeros((2, MEAN_FREQUENCY + 1)), self._slicer
        tracking[:, [ADAPTATION_MODE, BIAS, LLR_SCALE]] = desired_response.DECISION_DIRECTED, 1, 1
        tracking[:, DECISION_MSE] = 1 if decision_mse is None else decision_mse
        weights = np.array([weights, weights], self.constellation.points.dtype)
        feedback_history = np.zeros((2, slicer.component_count, weights.shape[1] - len(features) - 1), np.float32)
        inverse = None
        if self.rule == "rls":
            inverse = step_sizes.RLS_INITIAL_INVERSE * np.array([np.eye(weights.shape[1], dtype=weights.dtype)] * 2)
        return AdaptiveFilterState(
            features,
            weights,
            feedback_history,
            create_lock_detector_state(self.constellation, decision_mse),
            tracking,
            inverse,
        )

    def _check_model(self, features: Regressors) -> None:
        state, dtype = self._learned, self.constellation.points.dtype.char
        history, tracking = state.feedback_history, state.tracking_state
        require_values = (
            require_array if self.locked else require_layout
        )  # Without lock, values may diverge and then recover.
        require_values(history, "the feedback history", (2, self._slicer.component_count, self._feedback), "f")
        require_valid(history.shape[2] <= MAX_FEEDBACK and (features.degrees == 1).any(), "filter size")
        weight_count = len(features) + 1 + history.shape[2]
        require_values(state.weights, "the weights", (2, weight_count), dtype)
        require_values(tracking, "the tracking state", (2, MEAN_FREQUENCY + 1), "d")
        modes = range(desired_response.RADIUS_DIRECTED + 1)
        require_valid(np.isin(tracking[:, ADAPTATION_MODE], modes).all(), "adaptation mode")
        require_valid(not (tracking[:, [UPDATE_COUNT, DECISION_MSE, LLR_SCALE]] < 0).any(), "tracking state")
        require_valid(not (tracking[:, BIAS] <= 0).any(), "bias")
        require_valid(0 <= state.noise_fraction < _MAX_NOISE_FRACTION, "noise fraction")
        require_valid((state.inverse_correlation is not None) == (self.rule == "rls"), "rule")
        if state.inverse_correlation is not None:
            require_values(state.inverse_correlation, "RLS's inverse", (2, weight_count, weight_count), dtype)
        if state.thresholds is not None:
            require_array(state.thresholds, "the thresholds", (len(self.constellation) - 1, 2), "d")

    def _untrained(self, features: Regressors) -> AdaptiveFilterState:
        feedback = _DEFAULT_FEEDBACK if self._feedback is None else self._feedback
        return self._create_state(features, np.zeros(len(features) + 1 + feedback), None)

    def _fit(
        self, training: TrainingSet, normalization: Normalization, unlabelled: Array | None
    ) -> AdaptiveFilterState:
        max_feedback = max(min(_MAX_SELECTED_FEEDBACK, training.symbol_count // _SYMBOLS_PER_FEEDBACK_TAP), 1)
        memories = range(1, max_feedback + 1) if self._feedback is None else range(self._feedback, self._feedback + 1)
        simplest, *others = self._least_squares(training, memories)
        fits = [
            calibrate_filter(training, fit, optimize_thresholds=self.normalize)
            for fit in (require_training_rows(training, simplest), *others)
        ]
        fitted = min(fits, key=lambda fit: fit.loss)
        state = self._create_state(fitted.features, fitted.weights, fitted.distortion)
        update_count = _FIT_UPDATES_PER_SYMBOL * training.symbol_count + _FIT_UPDATES_PER_WEIGHT * len(fitted.weights)
        state.tracking_state[:, [UPDATE_COUNT, BIAS, LLR_SCALE]] = update_count, fitted.bias, fitted.llr_scale
        state.thresholds, state.noise_fraction = fitted.thresholds, fitted.noise_fraction
        if state.inverse_correlation is not None:
            forgetting = step_sizes.compute_rls_forgetting(self.forgetting, len(fitted.weights))
            state.inverse_correlation[:] = step_sizes.compute_rls_inverse(
                training, fitted.features, state.feedback_history.shape[2], forgetting
            )
        return state

    def _begin_stream(self, normalization: Normalization) -> None:
        super()._begin_stream(normalization)
        state = self._learned
        for rows in (state.weights, state.tracking_state, state.inverse_correlation):
            if rows is not None:
                rows[CHECKPOINT] = rows[CURRENT]
        if self.feedback and self.normalize and np.abs(state.weights).max() < _DIVERGED_WEIGHT:
            initial_feedback = self._compute_initial_feedback(normalization)
            state.feedback_history[:] = [initial_feedback.real, initial_feedback.imag][: self._slicer.component_count]

    def _compute_initial_feedback(self, normalization: Normalization) -> Array:
        """Return the values to feed back for the symbols before the stream, whose ISI is in its first samples.

        There may have been silence instead, so the recursion feeds back outputs rather than decisions, like an FFE.
        """
        feedback = self.feedback_taps[::-1]
        tap_count, symbol_count = len(feedback), len(feedback) + _WARM_UP_SYMBOLS
        forward = self._trained_filter.read_outputs(self._stream.samples, normalization, -symbol_count, symbol_count)[
            :, 0
        ]
        outputs = np.concatenate([np.zeros_like(feedback), forward])
        for k in range(symbol_count):
            z = outputs[tap_count + k] + feedback @ outputs[k : tap_count + k]
            # Clipped, because the loop may be unstable without a slicer in it.
            outputs[tap_count + k] = z / max(abs(z) / OUTLIER_THRESHOLD, 1)
        return outputs[symbol_count:]

    def _supervise_adaptation(self, features: Regressors, normalization: Normalization) -> None:
        super()._supervise_adaptation(features, normalization)
        state = self._learned
        # The kernel zeroes the update count when known symbols show that the channel has changed.
        if state.noise_fraction != 1 and not state.tracking_state[CHECKPOINT, UPDATE_COUNT]:
            state.thresholds, state.noise_fraction = None, 1.0

    def _get_workspace(self, features: Regressors) -> Workspace:
        """Return the cached workspace. Rebuild it and the update rule if `features` or the thresholds have changed."""
        workspace, boundaries = self._workspace, self._learned.thresholds
        if workspace is None or workspace.features is not features or workspace.slicer.boundaries is not boundaries:
            slicer = self._slicer if boundaries is None else Slicer(self.constellation, boundaries)
            workspace = self._workspace = self._create_workspace(features, slicer)
            self._update_rule = self._create_update_rule(features, workspace.regressor_scales[: len(features)])
        return workspace

    def _create_workspace(self, features: Regressors, slicer: Slicer) -> Workspace:
        return Workspace(
            features, self._learned.feedback_history.shape[2], slicer, self._adapts_constant, not self.normalize
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_workspace": None}  # A copy would break the aliasing between its views.

    @property
    def _adapts_constant(self) -> bool:
        return self.normalize

    def _create_update_rule(self, features: Regressors, regressor_scales: Array) -> adaptation.UpdateRule:
        weight_count, is_textbook = self._learned.weights.shape[1], not self.normalize
        if self.rule == "nlms":
            steps = step_sizes.compute_nlms_steps(self.step, regressor_scales, is_textbook)
        else:
            steps = step_sizes.compute_lms_steps(
                self.step, regressor_scales, features.degrees, weight_count, is_textbook
            )
        forgetting = step_sizes.compute_rls_forgetting(self.forgetting, weight_count)
        return *steps, forgetting, self._adapts_constant, self._slicer.noise_only_mse

    def _adapt(self, features: Regressors, normalization: Normalization, start: int, stop: int) -> Detection:
        state, workspace, segment_start = self._learned, self._get_workspace(features), start - start % SEGMENT_LENGTH
        feedback_count, symbol_count = state.feedback_history.shape[2], stop - segment_start
        is_rls = state.inverse_correlation is not None
        arrays = state.weights, state.tracking_state, state.feedback_history, state.lock_detector_state
        backups = [array.copy() for array in arrays] if symbol_count > SEGMENT_LENGTH else []
        outputs = self._slicer.allocate_output_rows(feedback_count + symbol_count)
        symbols = np.empty(symbol_count, np.int32)
        statistics = np.empty((-(-symbol_count // SEGMENT_LENGTH), 2 + feedback_count))
        symbol_count = adaptation.run_adaptive_filter(
            features.read_window(self._stream.samples, normalization, segment_start, symbol_count),
            self._read_known_symbols(segment_start, stop), segment_start, workspace.layout, arrays,
            state.inverse_correlation, self._update_rule, (self.adapt, self.normalize, self._acquires_blind),
            workspace.slicer.tables, workspace.frozen_filter, None if is_rls else workspace.gradient_buffers,
            workspace.rls_buffers if is_rls else (), outputs, symbols, statistics,
        )  # fmt: skip
        if not is_rls and workspace.clear_diverged_weights() and symbol_count > SEGMENT_LENGTH:
            # The segments after the one that diverged are invalid. Bisection finds it, whatever the chunk sizes.
            for array, backup in zip(arrays, backups, strict=True):
                array[:] = backup
            half_count = max(symbol_count // (2 * SEGMENT_LENGTH), 1) * SEGMENT_LENGTH
            return self._adapt(features, normalization, start, segment_start + half_count)
        return self._create_detection(
            workspace.slicer,
            outputs,
            symbols[:symbol_count],
            lambda: statistics[: -(-symbol_count // SEGMENT_LENGTH)],
            start,
        )

    @property
    def _acquires_blind(self) -> bool:
        """Whether the equalizer acquires the signal blind when it is unlocked."""
        return self.rule in BLIND_RULES and self.normalize and self.adapt

    def _apply(self, features: Regressors, normalization: Normalization, start: int, stop: int) -> Detection:
        state, segment_start = self._learned, start - start % SEGMENT_LENGTH
        tracking = state.tracking_state[CURRENT]
        feedback_count, symbol_count = state.feedback_history.shape[2], stop - segment_start
        outputs = self._slicer.allocate_output_rows(feedback_count + symbol_count)
        symbols = np.empty(symbol_count, np.int32)
        # With feedback the tiles are sequential; without it, each thread takes one contiguous range of them.
        is_serial = feedback_count or symbol_count < _MIN_THREADED_TILES * _FIXED_TILE_LENGTH
        thread_count = 1 if is_serial else resolve_thread_count(self.threads)
        run_length = -(-symbol_count // (thread_count * _FIXED_TILE_LENGTH)) * _FIXED_TILE_LENGTH
        main_workspace = self._get_workspace(features)

        def filter_range(range_start: int) -> None:
            workspace = self._create_workspace(features, main_workspace.slicer) if range_start else main_workspace
            adaptation.freeze_filter(state.weights[CURRENT], tracking, workspace.frozen_filter)
            for offset in range(range_start, min(range_start + run_length, symbol_count), _FIXED_TILE_LENGTH):
                tile_symbols = symbols[offset : offset + _FIXED_TILE_LENGTH]
                window = features.read_window(
                    self._stream.samples, normalization, segment_start + offset, len(tile_symbols)
                )
                adaptation.run_fixed_filter(
                    window, workspace.layout, workspace.frozen_filter, state.feedback_history, workspace.slicer.tables,
                    outputs, offset, tile_symbols,
                )  # fmt: skip

        map_with_thread_limit(filter_range, range(0, symbol_count, run_length), self.threads, min_item_count=2)
        weights, tracking = state.weights[CURRENT, len(features) + 1 :].copy(), tracking.copy()

        def get_statistics() -> Array:
            return np.concatenate([tracking[[LLR_SCALE, DECISION_MSE]], np.abs(weights / tracking[BIAS]) ** 2])[None]

        return self._create_detection(main_workspace.slicer, outputs, symbols, get_statistics, start)

    def _create_detection(
        self, slicer: Slicer, outputs: Array, symbols: Array, get_statistics: Callable[[], Array], start: int
    ) -> Detection:
        """Return the detection from symbol `start`, given the kernel's output from the start of that segment.

        `get_statistics` returns a row per segment: the LLR scale, the decision MSE, and |b|² of each feedback tap.
        """
        skip_count, feedback_count, symbol_count = (
            start % SEGMENT_LENGTH,
            self._learned.feedback_history.shape[2],
            len(symbols),
        )
        noise_fraction = self._learned.noise_fraction

        def compute_posteriors() -> posteriors.PosteriorBuffer:
            statistics = get_statistics()
            noise = np.column_stack(
                [statistics[:, 0], noise_fraction * slicer.estimate_noise_variance(statistics[:, 1]), statistics[:, 2:]]
            )
            buffer = slicer.compute_posteriors(
                outputs, symbol_count, np.broadcast_to(noise, (-(-symbol_count // SEGMENT_LENGTH), feedback_count + 2))
            )
            return posteriors.PosteriorBuffer.from_posterior(buffer.posterior[skip_count:]) if skip_count else buffer

        def get_equalized() -> Array:
            return slicer.from_output_rows(outputs[:, feedback_count + skip_count : feedback_count + symbol_count])

        prior = self._stream.read_priors(start, start + symbol_count - skip_count)
        decisions = None if self.constellation.is_shaped else symbols[skip_count:]  # The slicer knows no priors.
        if prior is None and decisions is not None:
            return Detection(self.constellation, decisions, compute_posteriors, equalized=get_equalized)
        return Detection.from_posterior(self.constellation, compute_posteriors(), prior, decisions, get_equalized)
