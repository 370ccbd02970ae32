"""The finite normal mixture (FNM) detector: windowed MAP decisions from a fixed number of observations."""

from dataclasses import dataclass, replace

from unsmear.core.arrays import Array
from unsmear.detectors.bcjr import BcjrDetector, Observations
from unsmear.detectors.trellis import Span

MAX_DIMENSION = 64  # Observations per decision. The cost grows with it, and BCJR is better long before.


@dataclass(frozen=True, kw_only=True)
class FnmDetector(BcjrDetector):
    """P(x[k] | `dimension` consecutive filter outputs). Their patterns hold `position` symbols before x[k]."""

    dimension: int
    position: int

    @property
    def decision_depth(self) -> int:
        return 0

    @property
    def sequence_detector(self) -> BcjrDetector:
        return BcjrDetector(self.model, self.llr_scale, self.assumes_running_start)

    @property
    def _step_multiplication_count(self) -> int:
        return super()._step_multiplication_count * self.dimension

    def _write_posteriors(self, observations: Observations, posterior_rows: Array, column: int) -> None:
        """Use BCJR only for a memoryless model, and for symbols whose window begins before the stream."""
        span = observations.span
        split = min(max(span.start, self.position + 1), span.stop) if self.model.memory else span.stop
        if self.model.memory:
            self.trellis.run_windowed_map(
                observations.rows, span, split, self.dimension, self.position, posterior_rows, column
            )
        if split > span.start:
            head = span if split == span.stop else Span(span.start, split, split - span.start)
            super()._write_posteriors(replace(observations, span=head), posterior_rows, column)
