"""The BCJR (forward-backward) detector: MAP symbol posteriors under a `ChannelModel`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.threads import map_in_threads, map_with_thread_limit
from unsmear.detectors.stream_edges import compute_initial_state, compute_metric_weights, terminate_metric_weights
from unsmear.detectors.trellis import BLOCK_LENGTH, Span, Trellis, generate_spans
from unsmear.kernels.vector import allocate_aligned
from unsmear.models.channel_model import ChannelModel
from unsmear.models.patterns import PatternTable
from unsmear.models.training_set import TrainingSet, compute_labeled_steps
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.posteriors import PosteriorBuffer
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

_TASK_LENGTH = 2 * BLOCK_LENGTH  # Symbols per thread task while fitting: short, to parallelize a small training set.
_MIN_THREADED_PATTERNS = 64  # With fewer branches, a block takes less time than starting a thread.
_DEPTH_PER_MEMORY = 5  # The usual rule for a trellis's decision depth.


@dataclass(frozen=True)
class Observations:
    """The kernel input for one `span`: `rows` as in `kernels.lanes`, and the initial state distribution, if known."""

    span: Span
    rows: Array
    initial_state: Array | None = None


@dataclass(frozen=True)
class BcjrDetector:
    """P(x[k] | all samples) under `model`.

    `llr_scale` multiplies every log-likelihood, to allow for noise that is colored or was underestimated by the fit.
    `assumes_running_start` is as in `compute_initial_state`.
    """

    model: ChannelModel
    llr_scale: float = 1.0
    assumes_running_start: bool = False

    @cached_property
    def trellis(self) -> Trellis:
        return Trellis(self.model.mixture, self.model.modulation_order, self.llr_scale)

    @property
    def parameter_count(self) -> float:
        """The effective number of fitted values."""
        return self.model.parameter_count

    @property
    def multiplication_count(self) -> int:
        """Real multiplications per symbol."""
        return self.model.filter_multiplication_count + self._step_multiplication_count

    @property
    def look_ahead(self) -> int:
        """Symbol periods of samples that step k needs after period k."""
        return max(self.model.filter.features.extent[1], 0)

    @property
    def decision_depth(self) -> int:
        """The latency, in symbols, that a real-time implementation would add to `look_ahead`."""
        return _DEPTH_PER_MEMORY * self.model.memory

    @property
    def sequence_detector(self) -> BcjrDetector:
        """The detector for the same model that uses all samples."""
        return self

    def split_spans(self, start: int, stop: int) -> list[Span]:
        """Return the symbols from `start` to `stop` as one span per kernel call."""
        return list(generate_spans(start, stop, merge_blocks=True))

    def compute_steps(
        self, samples: StreamBuffer, scale: Normalization, start: int, symbol_indices: Array
    ) -> tuple[Array, Array]:
        """Return the filter output and the pattern of each trellis step, for these symbols from `start` on."""
        model = self.model
        return compute_labeled_steps(
            model.filter, model.memory, model.modulation_order, samples, scale, start, symbol_indices
        )

    def compute_training_steps(self, training: TrainingSet, symbol_count: int | None = None) -> tuple[Array, Array]:
        """Return `compute_steps` for `training`, or for its first `symbol_count` symbols."""
        return self.compute_steps(StreamBuffer(training.samples), Normalization(), 0, training.labels[:symbol_count])

    def refit_mixture(self, training: TrainingSet) -> Self:
        """Return this detector with its mixture estimated from `training`."""
        table = PatternTable.from_observations(*self.compute_training_steps(training), self.model.pattern_count)
        return replace(self, model=self.model.refit_mixture(table, training.constellation))

    def update_mixture(
        self, outputs: Array, patterns: Array, max_prior_count: float, constellation: Constellation
    ) -> Self:
        """Return this detector after `ChannelModel.update_mixture`."""
        return replace(self, model=self.model.update_mixture(outputs, patterns, max_prior_count, constellation))

    def scale_noise(self, noise_gain: float) -> Self:
        """Return the detector for samples whose noise amplitude is multiplied by `noise_gain`."""
        return replace(self, llr_scale=self.llr_scale / noise_gain**2)

    def compute_observations(
        self,
        samples: StreamBuffer,
        scale: Normalization,
        span: Span,
        prior_costs: Array | None,
        symbol_count: int | None,
    ) -> Observations:
        """Filter the samples of `span`. `symbol_count` is the number of symbols transmitted, if it is known."""
        rows = self._compute_rows(samples, scale, span, prior_costs, symbol_count)
        if span.first_step or not self.model.memory:
            return Observations(span, rows)
        initial_state = compute_initial_state(self.model, self.llr_scale, samples, scale, self.assumes_running_start)
        return Observations(span, rows, initial_state)

    def compute_posteriors(
        self, get_observations: Callable[[Span], Observations], start: int, stop: int, threads: int | None = 1
    ) -> PosteriorBuffer:
        """Return the posteriors of the symbols from `start` to `stop`."""
        buffer = PosteriorBuffer(self.model.modulation_order, stop - start)

        def detect_span(span: Span) -> None:
            self._write_posteriors(get_observations(span), buffer.rows, span.start - start)

        map_with_thread_limit(detect_span, self.split_spans(start, stop), threads)
        return buffer

    def compute_block_posterior(
        self, samples: Array, scale: Normalization, start: int = 0, stop: int | None = None
    ) -> Array:
        """Return the (n, M) posterior of the symbols from `start` to `stop` in an array of `samples`."""
        stop = len(samples) // self.model.filter.features.symbol_period if stop is None else stop
        get_observations = partial(
            self.compute_observations, StreamBuffer(samples), scale, prior_costs=None, symbol_count=None
        )

        def run_task(task_start: int) -> Array:
            return self.compute_posteriors(get_observations, task_start, min(task_start + _TASK_LENGTH, stop)).posterior

        task_starts = range(start, max(stop, start + 1), _TASK_LENGTH)
        return np.concatenate(map_in_threads(run_task, task_starts, self._benefits_from_threads))

    def draw_symbols(self, samples: Array, scale: Normalization) -> Array:
        """Return symbol indices for `samples`, drawn from their joint posterior.

        Decisions fit the samples better than the transmitted symbols do, so a model fitted to them underestimates the
        noise. A draw has no such bias: fitting to it is one step of stochastic EM.
        """
        buffer = StreamBuffer(samples)
        symbols = np.empty(len(samples) // self.model.filter.features.symbol_period, np.int32)

        def draw_span(span: Span) -> None:
            observations = self.compute_observations(buffer, scale, span, None, None)
            generator, path = np.random.default_rng(span.start), symbols[span.start : span.stop]
            self.trellis.draw_path(observations.rows, span, observations.initial_state, generator, path)

        map_in_threads(draw_span, self.split_spans(0, len(symbols)), self._benefits_from_threads)
        return symbols

    @property
    def _step_multiplication_count(self) -> int:
        """A branch takes one square per coordinate, one weight, and three products for the recursions."""
        return self.model.pattern_count * (self.model.filter.coordinate_count + 4)

    @property
    def _benefits_from_threads(self) -> bool:
        return self.model.pattern_count >= _MIN_THREADED_PATTERNS

    def _compute_rows(
        self,
        samples: StreamBuffer,
        scale: Normalization,
        span: Span,
        prior_costs: Array | None,
        symbol_count: int | None,
    ) -> Array:
        """Return a row for each real filter output, a row of metric weights, and any prior costs in bits."""
        model, coordinates = self.model, self.model.filter.coordinate_count
        rows = allocate_aligned(
            coordinates + 1 + (0 if prior_costs is None else model.modulation_order), span.padded_step_count
        )
        model.filter.write_outputs(
            model.filter.features.read_window(samples, scale, span.first_step, span.step_count), span.step_count, rows
        )
        rows[coordinates] = compute_metric_weights(
            model, self.llr_scale, span.first_step, span.step_count, samples.end, span.padded_step_count
        )
        if symbol_count is not None:
            terminate_metric_weights(model, rows[coordinates], symbol_count - span.first_step)
        if prior_costs is not None:
            rows[coordinates + 1 :, : span.step_count] = prior_costs / math.log(2)
        rows[:, span.step_count :] = 0
        return rows

    def _write_posteriors(self, observations: Observations, posterior_rows: Array, column: int) -> None:
        span = observations.span
        self.trellis.run_bcjr(observations.rows, span, observations.initial_state, posterior_rows, column)
