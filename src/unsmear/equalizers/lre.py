"""The least-relative-entropy (LRE) neural equalizer."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.invariants import require_array, require_valid
from unsmear.core.threads import map_with_thread_limit
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.detectors.slicer import get_slicer
from unsmear.equalizers.filter_export import NOT_TRAINED_MESSAGE
from unsmear.equalizers.inputs import cast_samples, count_symbols
from unsmear.equalizers.symbolwise import (
    MAX_FEEDBACK,
    MAX_TAPS,
    TILE_LENGTH,
    AdaptiveState,
    SymbolwiseEqualizer,
    create_lock_detector_state,
)
from unsmear.kernels import lock_detector
from unsmear.kernels import network as kernels
from unsmear.models.cost import Cost
from unsmear.models.neural.inference import Inference
from unsmear.models.neural.perceptron import Network
from unsmear.models.regressors import Filter, Regressors
from unsmear.models.shortening import fit_features, fit_shortening_filter, fit_tap_window, require_training_rows
from unsmear.models.training_set import TrainingSet
from unsmear.modulation import posteriors
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.stream.normalization import Normalization
from unsmear.sync.block_pll import track_block_phase
from unsmear.training.network_search import fit_network

MAX_HIDDEN = 1024  # Hidden units, which bounds the weights' memory and the training time.
_DEFAULT_HIDDEN = 16  # Hidden units for hidden=None; `fit` uses at least one per point. Empirical.
_MAX_STEP = 10  # Far above any step that converges on normalized samples.
_MAX_MOMENTUM = 0.999  # At 1, the velocity would never decay.
_MAX_BATCH = 2**20  # Symbols per update. A larger value is most likely a mistake.
_MAX_SEED = 2**53  # The largest range of integers that float64 holds exactly.
_MAX_SELECTED_TAPS = 48  # Taps per sample phase (at most two phases) that `fit` selects. Bounds the training time.
_EXTRA_TAPS = 2  # Taps beyond the selected linear filter's, for nonlinear ISI at its edges.
_PLL_BLOCK_LENGTH = 512  # Symbols per carrier phase update. Trades phase noise against tracking bandwidth.
# Hidden step × logit sensitivity. The kernel's decision-directed step is 1/48 of the step, so one update then moves a
# logit by at most 2/3 of its error. As in NLMS, more than the whole error would overshoot.
_MAX_LOOP_GAIN = 32
_STD_EPSILON = 1e-9  # Prevents division by zero in silence.
_WEIGHT_ROW_COUNT = 4  # The rows of `weights`: current, checkpoint, velocity and running average.
_NETWORK_CACHE_SIZE = 16  # Network layouts kept for reuse. Each is small, and a process uses few.
_get_cached_network = lru_cache(maxsize=_NETWORK_CACHE_SIZE)(Network)


@dataclass
class PerceptronState(AdaptiveState):
    """`phase_filter` is a linear equalizer, kept for complex samples as the PLL's phase detector."""

    hidden_count: int = 0
    phase_filter: Filter | None = None


class LREEqualizer(SymbolwiseEqualizer[PerceptronState]):
    """A perceptron that learns P(symbol | samples) by minimizing the relative entropy (Adalı, Sönmez and Patel).

    P(1 | y) = f(v₀ + Σ g(wᵢ·y) vᵢ), where y is `taps` samples and a 1, and `hidden` units have the `activation`
    "tanh", "logistic" or "rbf", g(a) = exp(-a²). `hidden=0` is a single-layer perceptron. More than two points use a
    softmax. `loss="mse"` trains the same network by backpropagating the squared error.

    `process` adapts by stochastic gradient descent: `step` is μ₁, for v, and `hidden_step` is μ₂, for w (by default
    the same). Updates are averaged over `batch` symbols, and `momentum` times the previous update is added. `fit` uses
    none of these. After about a thousand consecutive known symbols, detection continues with the weights' running
    average, unless `normalize=False`. `taps=None` and `hidden=None` let `fit` select them; without `fit` they are 15
    and 16, and `delay` centers the taps. `seed` sets the random initial weights.

    The recurrent and blind forms are extensions to the paper. `feedback` appends that many soft decisions, Σ P(a) a,
    to y. In blind training, the targets are the posteriors of a mixture fitted by EM. See `Equalizer` for the other
    keywords.
    """

    kind = "lre"
    automatic: ClassVar = {"taps": None, "hidden": None}
    _blank = PerceptronState

    def __init__(
        self,
        constellation: Constellation | str,
        *,
        taps: int | None = 3,
        hidden: int | None = 8,
        feedback: int = 0,
        activation: str = "tanh",
        loss: str = "entropy",
        step: float = 0.05,
        hidden_step: float | None = None,
        momentum: float = 0.0,
        batch: int = 1,
        delay: int | None = None,
        seed: int = 0,
        sps: int = 1,
        adapt: bool = False,
        normalize: bool = True,
        threads: int | None = None,
    ) -> None:
        super().__init__(constellation, delay=delay, sps=sps, adapt=adapt, normalize=normalize, threads=threads)
        self._taps = validation.validate_optional_integer(taps, "taps", 1, MAX_TAPS)
        self._hidden = validation.validate_optional_integer(hidden, "hidden", 0, MAX_HIDDEN)
        self.feedback = validation.validate_integer(feedback, "feedback", 0, MAX_FEEDBACK)
        self.activation = validation.validate_choice(activation, "activation", kernels.ACTIVATIONS)
        self.loss = validation.validate_choice(loss, "loss", ("entropy", "mse"))
        self.step = validation.validate_float(step, "step", 0, _MAX_STEP)
        self.hidden_step = (
            self.step if hidden_step is None else validation.validate_float(hidden_step, "hidden_step", 0, _MAX_STEP)
        )
        self.momentum = validation.validate_float(momentum, "momentum", 0, _MAX_MOMENTUM)
        self.batch = validation.validate_integer(batch, "batch", 1, _MAX_BATCH)
        self.seed = validation.validate_integer(seed, "seed", 0, _MAX_SEED)

    @property
    def weights(self) -> tuple[Array, Array]:
        """(w, v) in the input's units, with a column for each unit and the biases as the last row.

        The rows of w are the samples, newest first, then their imaginary parts if any, then the soft decisions
        likewise. With no hidden units, w gives the logits and v is empty.
        """
        features, normalization = self._learned.features, self._scale
        if features is None or normalization is None:
            raise InputError(NOT_TRAINED_MESSAGE)
        w, v = self._network.split_layers(self._learned.weights[lock_detector.CURRENT].astype(float))
        order, taps = self._get_input_order(features), features.tap_count
        w[: len(order)] = w[order] * normalization.gain
        w[-1] -= np.repeat([normalization.offset.real, normalization.offset.imag], taps)[: len(order)] @ w[: len(order)]
        return w, v

    def inference(self, samples: ArrayLike, sent: ArrayLike) -> Inference:
        """Return the weights' `score`, `information` and `intervals(confidence)` on known symbols. Needs `hidden=0`."""
        w, features = self.weights[0], self._learned.features
        if self._learned.hidden_count or self.feedback or features is None:
            raise InputError("inference needs hidden=0 and feedback=0")
        block = cast_samples(validation.validate_samples(samples), bool(self._is_complex))
        symbol_indices = validation.validate_symbol_indices(
            sent, count_symbols(0, len(block), self.sps), len(self.constellation)
        )
        indices = (
            np.arange(len(symbol_indices))[:, None] * self.sps
            + np.unique(features.lags[:, 0] // features.part_count)[::-1]
        )
        is_usable = (symbol_indices >= 0) & (indices[:, -1] >= 0) & (indices[:, 0] < len(block))
        y = block[indices[is_usable]]
        inputs = np.column_stack([y.real, *([y.imag] if self._is_complex else []), np.ones(len(y))])
        return Inference.from_weights(
            w.T if w.shape[1] == 1 else (w[:, 1:] - w[:, :1]).T, inputs, symbol_indices[is_usable]
        )

    @property
    def cost(self) -> Cost:
        if self._learned.features is None:
            raise InputError(NOT_TRAINED_MESSAGE)
        network = self._network
        feedback_cost = network.modulation_order * len(self._learned.feedback_history) if self.feedback else 0
        parameter_count = len(network.packed_indices)
        return Cost(
            parameter_count,
            parameter_count - network.hidden_count - network.output_count + feedback_cost,
            1,
            self.delay,
        )

    def describe(self) -> dict[str, Any]:
        features = self._learned.features
        if features is None:
            return {"kind": self.kind, "memory": None, "parameters": 0}
        sizes = {"taps": features.tap_count, "hidden": self._learned.hidden_count, "feedback": self.feedback}
        parameter_count = len(self._network.packed_indices)
        return {"kind": self.kind, "memory": None, "parameters": parameter_count, **sizes, "delay": self.delay}

    @property
    def _settings(self) -> dict[str, Any]:
        names = ("feedback", "activation", "loss", "step", "hidden_step", "momentum", "batch", "seed")
        sizes = {"taps": self._taps, "hidden": self._hidden, "delay": self._delay}
        return {**sizes, **{name: getattr(self, name) for name in names}}

    @property
    def _network(self) -> Network:
        state = self._learned
        assert state.features is not None
        return self._get_network(state.features, state.hidden_count)

    def _get_network(self, features: Regressors, hidden: int) -> Network:
        input_count = (len(features) + self.feedback) * (1 + self.constellation.is_complex)
        return _get_cached_network(input_count, hidden, self.activation, len(self.constellation))

    def _get_input_order(self, features: Regressors) -> Array:
        """Return the permutation of the real inputs into the row order of `weights`."""
        lags = features.lags[:, 0]
        order = np.lexsort((-lags, lags % features.part_count))
        return np.concatenate([order, len(order) + order]) if self.constellation.is_complex else order

    def _create_state(
        self, features: Regressors, hidden: int, weights: Array, error_probability: float | None
    ) -> PerceptronState:
        feedback_history = np.zeros((1 + self.constellation.is_complex, self.feedback), np.float32)
        rows = np.array([weights, weights, 0 * weights, weights], np.float32)  # Current, checkpoint, velocity, average.
        return PerceptronState(
            features, rows, feedback_history, create_lock_detector_state(self.constellation, error_probability), hidden
        )

    def _check_model(self, features: Regressors) -> None:
        state = self._learned
        require_valid(0 <= state.hidden_count <= MAX_HIDDEN, "hidden units")
        require_array(state.weights, "the weights", (_WEIGHT_ROW_COUNT, self._network.weight_count), "f")
        require_array(
            state.feedback_history, "the feedback history", (1 + self.constellation.is_complex, self.feedback), "f"
        )
        if state.phase_filter is not None:
            state.phase_filter.validate_input_format(self.sps, bool(self._is_complex))
            require_valid(len(state.phase_filter.weights) == 1, "phase filter size")

    def _untrained(self, features: Regressors) -> PerceptronState:
        hidden = _DEFAULT_HIDDEN if self._hidden is None else self._hidden
        return self._create_state(features, hidden, self._get_network(features, hidden).draw_weights(self.seed), None)

    def _fit(self, training: TrainingSet, normalization: Normalization, unlabelled: Array | None) -> PerceptronState:
        taps, memories = self._taps, range(self.feedback, self.feedback + 1)
        if taps is None:
            features = fit_shortening_filter(training, memories, max_degree=1).filter.features
            taps = min(features.tap_count + _EXTRA_TAPS, _MAX_SELECTED_TAPS * min(self.sps, 2))
        linear_fit = require_training_rows(training, fit_tap_window(training, taps, memories, self._delay))
        hidden = max(_DEFAULT_HIDDEN, len(self.constellation)) if self._hidden is None else self._hidden
        weights, error_probability = fit_network(
            training, linear_fit, hidden, self.activation, self.loss == "mse", self.seed
        )
        state = self._create_state(linear_fit.filter.features, hidden, weights, error_probability)
        if np.iscomplexobj(training.samples) and self.normalize:
            state.phase_filter = fit_features(training, linear_fit.filter.features, 0).filter
        return state

    @property
    def _history(self) -> int:
        return super()._history + _PLL_BLOCK_LENGTH

    def _supervise_adaptation(self, features: Regressors, normalization: Normalization) -> None:
        """Update the decision-directed block PLL at each block boundary, unless adaptation is frozen."""
        super()._supervise_adaptation(features, normalization)
        state, start, samples = self._learned, self._stream.decided - _PLL_BLOCK_LENGTH, self._stream.samples
        is_data_aided = self._stream.labels.end >= self._stream.decided
        if (
            state.lock_detector_state[lock_detector.FAILURE_COUNT] > 1
            and is_data_aided
            and not start % lock_detector.SEGMENT_LENGTH
        ):
            state.phase_filter = None  # Known symbols show that its channel has changed.
        if (
            self.adapt
            and state.phase_filter is not None
            and not start % _PLL_BLOCK_LENGTH
            and not state.lock_detector_state[lock_detector.HOLDOFF_COUNT]
        ):
            outputs = state.phase_filter.read_outputs(samples, normalization, start, _PLL_BLOCK_LENGTH)
            decisions = get_slicer(self.constellation).decide_symbols(outputs[:, 0] / (outputs.std() + _STD_EPSILON))
            residuals = outputs - self.constellation.points[decisions, None]
            self._scale = track_block_phase(state.phase_filter, samples, normalization, start, residuals)[0]

    def _limit_hidden_step(self, symbol_indices: Array) -> tuple[Array, float]:
        """Return the first run of `symbol_indices` that shares one hidden step, and that step.

        Decision-directed adaptation of a wide network diverges at the full step, and its own decisions cannot restore
        it. The limit uses the averaged weights, which only known symbols change, so it is independent of chunk sizes.
        """
        if not (self.adapt and self.normalize):
            return symbol_indices, self.hidden_step
        is_known = symbol_indices != UNKNOWN_SYMBOL
        run = symbol_indices[: int(np.argmax(is_known != is_known[0])) or None]
        if is_known[0]:
            return run, self.hidden_step
        weights = self._learned.weights[kernels.AVERAGE]
        sensitivity = self._network.compute_logit_sensitivity(weights, self.constellation.points)
        return run, self.hidden_step / max(self.hidden_step * sensitivity / _MAX_LOOP_GAIN, 1)

    def _adapt(self, features: Regressors, normalization: Normalization, start: int, stop: int) -> Detection:
        state, network, feedback = self._learned, self._network, self.feedback
        if self.adapt and state.phase_filter is not None:
            stop = min(stop, start - start % _PLL_BLOCK_LENGTH + _PLL_BLOCK_LENGTH)
        symbol_indices, hidden_step = self._limit_hidden_step(self._read_known_symbols(start, stop))
        window = features.read_window(self._stream.samples, normalization, start, len(symbol_indices))
        # Soft decisions are ordinary inputs: the kernel writes each to the extra rows as it is made.
        rows, addresses = features.compute_rows(window, len(symbol_indices), len(state.feedback_history), feedback)
        feedback_rows = rows[len(rows) - len(state.feedback_history) :]
        feedback_rows[:, :feedback] = state.feedback_history
        row_indices = len(rows) - len(feedback_rows) + np.arange(len(feedback_rows) if feedback else 0)
        feedback_addresses = row_indices * rows.shape[1] + feedback
        addresses = np.concatenate(
            [addresses, np.subtract.outer(feedback_addresses, np.arange(1, feedback + 1)).ravel()]
        )

        buffer = posteriors.PosteriorBuffer(network.modulation_order, len(symbol_indices))
        symbols = np.empty(len(symbol_indices), np.int32)
        points = self.constellation.points.view(float).reshape(network.modulation_order, -1).astype(np.float32)
        rule = self.loss == "mse", self.step, hidden_step, self.momentum, self.batch
        symbol_count = kernels.run_adaptive_network(
            state.weights, network.packed_indices, network.shape, rows.ravel(), addresses, points, feedback_addresses,
            symbol_indices, start, rule, self.adapt, self.normalize, state.lock_detector_state,
            (network.pack_weights(0), network.pack_weights(0), *network.allocate_scratch()), buffer.rows, symbols,
        )  # fmt: skip
        state.feedback_history[:] = feedback_rows[:, symbol_count : symbol_count + feedback]
        posterior = buffer.posterior[:symbol_count] if symbol_count < len(symbol_indices) else buffer
        return Detection.from_posterior(
            self.constellation, posterior, self._stream.read_priors(start, start + symbol_count)
        )

    def _apply(self, features: Regressors, normalization: Normalization, start: int, stop: int) -> Detection:
        if (
            self.feedback
            or self._learned.lock_detector_state[lock_detector.TRAINED_SEGMENT_COUNT] >= kernels.MIN_AVERAGED_SEGMENTS
        ):
            return self._adapt(features, normalization, start, min(stop, start + TILE_LENGTH))
        network, buffer = self._network, posteriors.PosteriorBuffer(len(self.constellation), stop - start)
        weights = network.pack_weights(self._learned.weights[lock_detector.CURRENT])

        def detect_tile(tile_start: int) -> None:
            length = min(TILE_LENGTH, stop - tile_start)
            window = features.read_window(self._stream.samples, normalization, tile_start, length)
            rows, addresses = features.compute_rows(window, length)
            scratch, offset = network.allocate_scratch()[1], tile_start - start
            kernels.compute_posteriors(
                weights, network.shape, rows.ravel(), addresses, 0, length, scratch, buffer.rows, offset
            )

        map_with_thread_limit(detect_tile, range(start, stop, TILE_LENGTH), self.threads)
        return Detection.from_posterior(self.constellation, buffer, self._stream.read_priors(start, stop))
