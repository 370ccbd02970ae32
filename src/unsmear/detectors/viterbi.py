"""The Viterbi detector: maximum-likelihood sequence estimation (MLSE)."""

from collections.abc import Callable

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.threads import map_with_thread_limit
from unsmear.detectors.bcjr import BcjrDetector, Observations
from unsmear.detectors.trellis import Span


def detect_sequence(
    detector: BcjrDetector, get_observations: Callable[[Span], Observations], start: int, stop: int, threads: int | None
) -> tuple[Array, dict[Span, Observations]]:
    """Return the most probable symbols from `start` to `stop`; and their observations, for soft output by BCJR."""
    symbols = np.empty(stop - start, np.int32)

    def detect_span(span: Span) -> tuple[Span, Observations]:
        observations, path = get_observations(span), symbols[span.start - start : span.stop - start]
        detector.trellis.run_viterbi(observations.rows, span, observations.initial_state, path)
        return span, observations

    return symbols, dict(map_with_thread_limit(detect_span, detector.split_spans(start, stop), threads))
