"""The two-pass detector: BCJR after soft ISI cancellation, driven by a first detector's posteriors."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.detectors.bcjr import BcjrDetector, Observations
from unsmear.detectors.isi_cancellation import IsiCanceller
from unsmear.detectors.trellis import MARGIN, Span, generate_spans
from unsmear.models.patterns import erode_mask
from unsmear.modulation.posteriors import PosteriorBuffer
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

_GUARD_SYMBOLS = 4  # A step trains only if this many symbols on each side, the strongest cancelled ISI, are known.
_MAX_ITERATED_PATTERNS = 256  # A second cancellation gains only a few percent, so a larger trellis omits it.
_MIN_PROBABILITY = np.float32(1e-6)  # Keeps the first pass from excluding any initial state.


@dataclass(frozen=True, kw_only=True)
class TwoPassDetector(BcjrDetector):
    """`canceller` subtracts the terms that `model` omits from its filter outputs, using `first_pass`'s soft symbols."""

    first_pass: BcjrDetector
    canceller: IsiCanceller

    @property
    def parameter_count(self) -> float:
        return self.model.parameter_count + self.canceller.parameter_count

    @property
    def multiplication_count(self) -> int:
        iterated_count = self._iteration_count * (self._step_multiplication_count + self.canceller.multiplication_count)
        return self.first_pass.multiplication_count + self.model.filter_multiplication_count + iterated_count

    @property
    def look_ahead(self) -> int:
        return max(super().look_ahead, self.first_pass.look_ahead)

    @property
    def decision_depth(self) -> int:
        return super().decision_depth + MARGIN

    def split_spans(self, start: int, stop: int) -> list[Span]:
        return list(generate_spans(start, stop, merge_blocks=False))

    def compute_steps(
        self, samples: StreamBuffer, scale: Normalization, start: int, symbol_indices: Array
    ) -> tuple[Array, Array]:
        """Return the steps after cancellation, with `symbol_indices` in place of the first pass's soft symbols."""
        outputs, patterns = super().compute_steps(samples, scale, start, symbol_indices)
        if not len(patterns):
            return outputs, patterns
        is_known = symbol_indices != UNKNOWN_SYMBOL
        is_usable = erode_mask(is_known, _GUARD_SYMBOLS, self.model.memory + _GUARD_SYMBOLS)
        patterns[~is_usable[: len(patterns)]] = UNKNOWN_SYMBOL
        symbols = np.where(is_known, self.canceller.points[symbol_indices], 0)
        return self.canceller.cancel_interference(outputs, symbols, patterns != UNKNOWN_SYMBOL), patterns

    def scale_noise(self, noise_gain: float) -> Self:
        canceller = replace(self.canceller, noise_variance=self.canceller.noise_variance * noise_gain**2)
        first_pass = self.first_pass.scale_noise(noise_gain)
        return replace(super().scale_noise(noise_gain), first_pass=first_pass, canceller=canceller)

    def compute_observations(
        self,
        samples: StreamBuffer,
        scale: Normalization,
        span: Span,
        prior_costs: Array | None,
        symbol_count: int | None,
    ) -> Observations:
        """Return the observations after cancellation. It uses no priors, so extrinsic LLRs stay independent of them."""
        model, coordinates = self.model, self.model.filter.coordinate_count
        rows = self._compute_rows(samples, scale, span, prior_costs, symbol_count)
        outputs = rows[:coordinates, : span.step_count].T.copy()
        outputs = outputs.view(np.complex64) if np.iscomplexobj(model.filter.weights) else outputs
        is_reliable = rows[coordinates, : span.step_count] > self.llr_scale / 2
        trellis = self.first_pass.trellis
        observations = self.first_pass.compute_observations(samples, scale, span, None, symbol_count)
        buffer, initial_state = PosteriorBuffer(model.modulation_order, span.step_count), None
        for _ in range(self._iteration_count):
            trellis.run_bcjr(observations.rows, span, observations.initial_state, buffer.rows, 0, include_margins=True)
            if span.first_step == 0 and model.memory and initial_state is None:
                initial_state = reduce(np.kron, buffer.posterior[: model.memory] + _MIN_PROBABILITY)
            terms = zip(buffer.posterior.T, self.canceller.points, strict=True)
            soft_symbols = np.asarray(sum(probabilities * point for probabilities, point in terms))
            cancelled = self.canceller.cancel_interference(outputs, soft_symbols, is_reliable)
            rows[:coordinates, : span.step_count] = cancelled.view(np.float32).T
            trellis, observations = self.trellis, Observations(span, rows[: coordinates + 1], initial_state)
        return Observations(span, rows, initial_state)

    @property
    def _iteration_count(self) -> int:
        return 2 if self.model.pattern_count <= _MAX_ITERATED_PATTERNS else 1
