"""The trellis driver: it splits a stream into overlapping blocks and runs the BCJR and Viterbi kernels on them.

A block's decisions depend only on its own steps and on a margin on each side. Blocks are therefore independent of
each other, of chunking and of threads.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.bcjr import run_bcjr
from unsmear.kernels.expectation import draw_path, run_expectation_step
from unsmear.kernels.fnm import compute_fnm_posteriors
from unsmear.kernels.lanes import MERGE_CHECK_INTERVAL
from unsmear.kernels.vector import LANES, allocate_aligned, allocate_aligned_zeros
from unsmear.kernels.viterbi import run_viterbi
from unsmear.models.mixture.shrinkage import Mixture
from unsmear.models.patterns import compute_max_memory, enumerate_patterns

MARGIN = 192  # Steps of overlap on each side of a block: many decision depths, for the recursions to converge.
_STEPS_PER_LANE = 240  # In a full block. Trades the margins' overhead against latency and cache use.
BLOCK_LENGTH = _STEPS_PER_LANE * LANES - 2 * MARGIN  # Symbols, so that a block and its margins fill the SIMD lanes.
_MAX_BLOCKS_PER_SPAN = 16  # Enough to amortize Python's overhead; few enough to stay in the CPU cache.
_MAX_STORED_BRANCHES = 256  # With more, branch likelihoods are cheaper to compute twice than to store.
_MIN_PROBABILITY = np.float32(1e-18)  # Keeps the initial path metrics finite.


@dataclass(frozen=True)
class Span:
    """The symbols from `start` to `stop`, in blocks of `block_length`: the input of one kernel call."""

    start: int
    stop: int
    block_length: int

    @property
    def leading_margin(self) -> int:
        return min(self.start, MARGIN)

    @property
    def first_step(self) -> int:
        return self.start - self.leading_margin

    @property
    def step_count(self) -> int:
        """The steps from `first_step` to the end of the trailing margin."""
        return self.stop + MARGIN - self.first_step

    @property
    def lane_length(self) -> int:
        """The steps of one block in each SIMD lane."""
        return -(-(self.leading_margin + self.block_length + MARGIN) // LANES**2) * LANES

    @property
    def padded_step_count(self) -> int:
        """`step_count`, padded to fill the lanes."""
        return self.stop - self.start - self.block_length + self.lane_length * LANES


def generate_spans(start: int, stop: int, merge_blocks: bool) -> Iterator[Span]:
    """Yield the complete blocks from `start` to `stop`, several per span if `merge_blocks`, and then the remainder."""
    while start < stop:
        length = min(BLOCK_LENGTH, stop - start)
        block_count = 1 if start <= MARGIN or not merge_blocks else min((stop - start) // length, _MAX_BLOCKS_PER_SPAN)
        yield Span(start, start + block_count * length, length)
        start += block_count * length


class Trellis:
    """BCJR and Viterbi with branch metrics from `mixture`. `kernels.lanes` defines `rows`: one column per step.

    `initial_state` is the state distribution at the span's first step; None means uniform. The mixture's symbol
    priors join the branch costs, divided by the `metric_weight` that the kernels will multiply those by.
    """

    def __init__(self, mixture: Mixture, modulation_order: int, metric_weight: float = 1.0) -> None:
        self._table, self.modulation_order = mixture.cost_table, modulation_order
        self.state_count = len(self._table) // modulation_order
        self._final_priors = np.ones(self.state_count, np.float32)
        if (priors := mixture.symbol_probabilities) is not None:
            self._table = self._table.copy()
            self._table[:, -1] -= np.log2(modulation_order * priors).repeat(self.state_count) / metric_weight
            symbols = enumerate_patterns(modulation_order, compute_max_memory(modulation_order, len(self._table)))
            self._final_priors[:] = (priors / priors.max())[symbols].prod(axis=1)
        self._source_states = np.arange(len(self._table), dtype=np.uint32) // np.uint32(modulation_order)

    def _resolve_initial_state(self, initial_state: Array | None) -> Array:
        return np.full(self.state_count, 1 / self.state_count, np.float32) if initial_state is None else initial_state

    def _allocate_lanes(self, rows: Array, span: Span) -> tuple[Array, Array]:
        """Return scratch arrays for `rows` in lane order, and for the state metrics at each merge check."""
        lanes = allocate_aligned(span.lane_length, len(rows), LANES)
        return lanes, allocate_aligned(span.lane_length // MERGE_CHECK_INTERVAL, self.state_count, LANES)

    def run_bcjr(
        self,
        rows: Array,
        span: Span,
        initial_state: Array | None,
        posterior_rows: Array,
        column: int,
        include_margins: bool = False,
    ) -> None:
        """Write the span's posteriors to `posterior_rows` from `column` on. `include_margins` needs a single block."""
        lane_length, state_count, branch_count = span.lane_length, self.state_count, len(self._table)
        lanes, checkpoints = self._allocate_lanes(rows, span)
        alpha, beta = allocate_aligned(lane_length + 1, state_count, LANES), allocate_aligned(2, state_count, LANES)
        stores_branches = state_count > 1 and branch_count <= _MAX_STORED_BRANCHES
        gamma = allocate_aligned(lane_length if stores_branches else 1, branch_count, LANES)
        lane_posteriors = allocate_aligned(lane_length, self.modulation_order, LANES)
        scratch = lanes, alpha, beta, gamma, checkpoints, lane_posteriors, allocate_aligned(lane_length * LANES)
        margin, length, count = span.leading_margin, span.block_length, span.stop - span.start
        if include_margins:
            margin, length, count = 0, span.step_count, span.step_count
        prior, columns = self._resolve_initial_state(initial_state), (column, column + count)
        run_bcjr(rows, self._table, self._source_states, prior, margin, length, scratch, posterior_rows, *columns)

    def run_windowed_map(
        self, rows: Array, span: Span, start: int, dimension: int, position: int, posterior_rows: Array, column: int
    ) -> None:
        """Write posteriors as `run_bcjr` does, from the symbol `start` on, but each from a window of `dimension` steps.

        A symbol's window begins `position` steps before it.
        """
        state_count, order, forward_steps = self.state_count, self.modulation_order, min(position, dimension)
        state_symbols = np.arange(state_count) * order ** (position - forward_steps + 1) // state_count % order
        gamma = allocate_aligned(len(self._table), LANES)
        alpha, beta = allocate_aligned(2, state_count, LANES), allocate_aligned(2, state_count, LANES)
        scratch = allocate_aligned(1, len(rows), LANES), gamma, alpha, beta, allocate_aligned(order, LANES)
        window = start - span.first_step - position, forward_steps, dimension
        columns = column + start - span.start, column + span.stop - span.start
        compute_fnm_posteriors(
            rows,
            self._table,
            self._source_states,
            state_symbols,
            self._final_priors,
            *window,
            scratch,
            posterior_rows,
            *columns,
        )

    def draw_path(
        self, rows: Array, span: Span, initial_state: Array | None, generator: np.random.Generator, path: Array
    ) -> None:
        """Write symbol indices drawn from the span's joint posterior to `path`."""
        lanes, checkpoints = self._allocate_lanes(rows, span)
        alpha = allocate_aligned(span.lane_length + 1, self.state_count, LANES)
        gamma = allocate_aligned(1, len(self._table), LANES)
        scratch = lanes, alpha, gamma, checkpoints, np.empty(self.modulation_order)
        prior, uniforms = self._resolve_initial_state(initial_state), generator.random(span.padded_step_count)
        margin, length = span.leading_margin, span.block_length
        draw_path(rows, self._table, self._source_states, prior, margin, length, scratch, uniforms, path)

    def compute_expectations(self, lanes: Array) -> tuple[float, Array]:
        """Run the E-step on `lanes`. Return ln Σ Π 2^-cost, and each pattern's expected count and coordinate sums."""
        alpha = allocate_aligned(len(lanes) + 1, self.state_count, LANES)
        beta = allocate_aligned(2, self.state_count, LANES)
        gamma = allocate_aligned(len(self._table), LANES)
        sums = allocate_aligned_zeros(len(self._table), lanes.shape[1], LANES)
        log_sum = run_expectation_step(lanes, self._table, self._source_states, alpha, beta, gamma, sums)
        return log_sum, (sums.reshape(-1, LANES) @ np.ones(LANES, np.float32)).reshape(len(sums), -1).astype(float)

    def run_viterbi(self, rows: Array, span: Span, initial_state: Array | None, path: Array) -> None:
        """Write the span's part of the maximum-likelihood sequence to `path`."""
        lane_length, state_count = span.lane_length, self.state_count
        lanes, checkpoints = self._allocate_lanes(rows, span)
        path_metrics, branch_metrics = (
            allocate_aligned(2, state_count, LANES),
            allocate_aligned(len(self._table), LANES),
        )
        survivors = allocate_aligned(lane_length, state_count, LANES)
        traceback, decisions = np.empty((lane_length + 1, LANES), np.uint32), np.empty(lane_length * LANES, np.int32)
        scratch = lanes, path_metrics, branch_metrics, checkpoints, survivors, traceback, decisions
        initial_metrics = -np.log2(np.maximum(self._resolve_initial_state(initial_state), _MIN_PROBABILITY))
        margin, length = span.leading_margin, span.block_length
        run_viterbi(rows, self._table, self._source_states, initial_metrics, margin, length, scratch, path)
