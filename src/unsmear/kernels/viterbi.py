"""The Viterbi algorithm: maximum-likelihood sequence estimation (MLSE). See `lanes` for the layout."""

import math

from unsmear.core.arrays import Array
from unsmear.kernels.compile import kernel
from unsmear.kernels.lanes import MERGE_CHECK_INTERVAL, compute_branch_costs, distribute_steps, has_merged
from unsmear.kernels.vector import LANES, load, minimum, select_less, shift_lanes_up, splat, store

# Bits. As in BCJR, branch costs are clamped, so that an outlier cannot exhaust float32's precision.
_MAX_BRANCH_COST = 62.0
_MERGE_TOLERANCE = 1e-4  # Bits of path metric. Above float32 rounding at the size of `_MAX_BRANCH_COST`.


@kernel
def _select_survivors(
    lane_inputs: Array,
    branch_table: Array,
    source_states: Array,
    initial_state: Array,
    path_metrics: Array,
    costs: Array,
    checkpoints: Array,
    survivors: Array,
) -> None:
    """Add-compare-select: path_metrics[k + 1, s'] = min(path_metrics[k, s] + cost[k, p]) over branches p into s'.

    survivors[k, s'] is x[k] of the surviving branch.
    """
    window_length, state_count = len(lane_inputs), len(initial_state)
    modulation_order, width = len(branch_table) // state_count, state_count * LANES
    for sweep in range(LANES):
        for state in range(state_count):  # W is even, so a sweep ends in the half of the buffer where the next starts.
            store(path_metrics, state * LANES, shift_lanes_up(load(path_metrics, state * LANES)) if sweep else splat(0))
            path_metrics[0, state, 0] = initial_state[state]
        for t in range(window_length):
            current_offset, next_offset = t % 2 * width, (t + 1) % 2 * width
            min_branch_cost = compute_branch_costs(
                lane_inputs, t, branch_table, modulation_order, state_count, costs, 0
            )
            min_path_metric = splat(math.inf)
            for state in range(state_count):
                best_metric, survivor, oldest_symbol, p = splat(math.inf), splat(0), splat(0), state
                for _ in range(modulation_order):
                    cost = minimum(load(costs, p * LANES) - min_branch_cost, _MAX_BRANCH_COST)
                    candidate_metric = load(path_metrics, current_offset + source_states[p] * LANES) + cost
                    survivor = select_less(candidate_metric, best_metric, oldest_symbol, survivor)
                    best_metric = minimum(candidate_metric, best_metric)
                    oldest_symbol += 1.0
                    p += state_count
                store(path_metrics, next_offset + state * LANES, best_metric)
                store(survivors, t * width + state * LANES, survivor)
                min_path_metric = minimum(min_path_metric, best_metric)
            for offset in range(next_offset, next_offset + width, LANES):
                store(path_metrics, offset, load(path_metrics, offset) - min_path_metric)
            if (
                (t + 1) % MERGE_CHECK_INTERVAL == 0
                and has_merged(path_metrics, next_offset, checkpoints, t // MERGE_CHECK_INTERVAL, _MERGE_TOLERANCE)
                and sweep
            ):
                return


@kernel
def _trace_back_path(
    survivors: Array, source_states: Array, final_metrics: Array, path: Array, decisions: Array
) -> None:
    """Trace the survivors back from the best final state. path[t, lane] is the lane's state before step t."""
    window_length, state_count, _ = survivors.shape
    for lane in range(LANES):
        best_state = 0
        for state in range(state_count):
            best_state = state if final_metrics[state, lane] < final_metrics[best_state, lane] else best_state
        path[window_length, lane] = best_state
    for t in range(window_length - 1, -1, -1):  # Lanes are interleaved, since one lane alone would stall on every load.
        for lane in range(LANES):
            state = path[t + 1, lane]
            oldest_symbol = int(survivors[t, state, lane])
            decisions[lane * window_length + t] = oldest_symbol
            path[t, lane] = source_states[oldest_symbol * state_count + state]
    for lane in range(LANES - 2, -1, -1):  # Retrace each lane from the next lane's first state until they merge.
        t, state = window_length, path[0, lane + 1]
        while state != path[t, lane]:
            path[t, lane] = state
            if t == 0:
                break
            t -= 1
            oldest_symbol = int(survivors[t, state, lane])
            decisions[lane * window_length + t] = oldest_symbol
            state = source_states[oldest_symbol * state_count + state]


@kernel
def run_viterbi(
    rows: Array,
    branch_table: Array,
    source_states: Array,
    initial_state: Array,
    margin: int,
    block_length: int,
    scratch: tuple[Array, Array, Array, Array, Array, Array, Array],
    out: Array,
) -> None:
    """Write the symbols of the minimum-cost path to `out`. Each block has `block_length` steps after `margin` steps."""
    lane_inputs, path_metrics, costs, checkpoints, survivors, path, decisions = scratch
    for block_start in range(0, len(out), block_length):
        distribute_steps(rows, block_start, lane_inputs)
        _select_survivors(
            lane_inputs, branch_table, source_states, initial_state, path_metrics, costs, checkpoints, survivors
        )
        _trace_back_path(survivors, source_states, checkpoints[-1], path, decisions)
        source, target = decisions[margin:], out[block_start:]
        for k in range(block_length):
            target[k] = source[k]
