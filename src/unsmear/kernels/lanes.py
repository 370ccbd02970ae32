"""Data layout and branch metrics shared by the BCJR and Viterbi kernels.

A block of 16 W trellis steps is split into 16 windows of W steps, one per SIMD lane. In the first sweep each lane
starts from a uniform state distribution. In later sweeps it starts from its neighbour's final state, and runs until
it merges with its previous sweep. The result equals one sequential pass over the block, however slowly the
recursion converges.

Step k has one branch for each pattern p = (x[k], ..., x[k + L]), with the oldest symbol as the most significant
digit. With modulation order M and S = M^L states, p leaves state p // M (`source_states[p]`) and enters state p % S.

`rows` has a column for each step, with these fields: the D coordinates of the observation z; its metric weight, from
1 down to 0 for an erasure; and optionally M prior costs for x[k]. `branch_table` has a row for each pattern: D means,
a weight and a bias. Costs are negative log-likelihoods in bits.
"""

import math

from unsmear.core.arrays import Array
from unsmear.kernels.compile import inline_kernel
from unsmear.kernels.vector import (
    LANES,
    Vector,
    fma,
    has_positive_lane,
    load,
    maximum,
    minimum,
    splat,
    store,
    transpose,
)

MERGE_CHECK_INTERVAL = 8  # Trellis steps. Trades the cost of `has_merged` against steps run after a merge.
_MERGE_RELATIVE_TOLERANCE = 1e-4  # Relative. Well above float32 rounding, and negligible in an LLR.


@inline_kernel
def distribute_steps(rows: Array, start: int, lane_inputs: Array) -> None:
    """Transpose one block into lanes: lane_inputs[t, field, lane] = rows[field, start + lane W + t]."""
    window_length, field_count, _ = lane_inputs.shape
    for field in range(field_count):
        for t in range(0, window_length, LANES):
            source_offset = field * rows.shape[1] + start + t
            transpose(
                rows, source_offset, window_length, lane_inputs, (t * field_count + field) * LANES, field_count * LANES
            )


@inline_kernel
def compute_branch_costs(
    lane_inputs: Array, t: int, branch_table: Array, modulation_order: int, state_count: int, costs: Array, offset: int
) -> Vector:
    """Compute costs[p] = metric_weight (weight[p] |z - mean[p]|² + bias[p]) + prior[x[k]], and return the minimum."""
    field_count, last_dimension = lane_inputs.shape[1], branch_table.shape[1] - 3
    step_offset = t * field_count * LANES
    for dimension in range(last_dimension):
        z = load(lane_inputs, step_offset + dimension * LANES)
        for p in range(modulation_order * state_count):
            error = z - branch_table[p, dimension]
            store(
                costs, offset + p * LANES, fma(error, error, load(costs, offset + p * LANES) if dimension else splat(0))
            )
    z = load(lane_inputs, step_offset + last_dimension * LANES)
    metric_weight = load(lane_inputs, step_offset + (last_dimension + 1) * LANES)
    min_cost = splat(math.inf)
    for oldest_symbol in range(modulation_order):
        prior = (
            load(lane_inputs, step_offset + (last_dimension + 2 + oldest_symbol) * LANES)
            if field_count > last_dimension + 2
            else splat(0)
        )
        for p in range(oldest_symbol * state_count, (oldest_symbol + 1) * state_count):
            error = z - branch_table[p, last_dimension]
            squared_distance = fma(error, error, load(costs, offset + p * LANES)) if last_dimension else error * error
            cost = fma(
                fma(squared_distance, branch_table[p, last_dimension + 1], branch_table[p, last_dimension + 2]),
                metric_weight,
                prior,
            )
            store(costs, offset + p * LANES, cost)
            min_cost = minimum(min_cost, cost)
    return min_cost


@inline_kernel
def has_merged(values: Array, offset: int, checkpoints: Array, index: int, absolute_tolerance: float) -> bool:
    """Return whether `values` match checkpoints[index] within tolerance in every lane, and store them there."""
    state_count = checkpoints.shape[1]
    excess = splat(0)
    for state in range(state_count):
        current = load(values, offset + state * LANES)
        previous = load(checkpoints, (index * state_count + state) * LANES)
        excess = maximum(
            excess,
            maximum(current - previous, previous - current)
            - fma(current, _MERGE_RELATIVE_TOLERANCE, absolute_tolerance),
        )
        store(checkpoints, (index * state_count + state) * LANES, current)
    return not has_positive_lane(excess)
