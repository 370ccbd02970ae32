"""Single steps of the BCJR forward and backward recursions, in the probability domain. See `lanes` for the layout."""

from unsmear.core.arrays import Array
from unsmear.kernels.compile import inline_kernel
from unsmear.kernels.elementary import exp2
from unsmear.kernels.lanes import compute_branch_costs
from unsmear.kernels.vector import LANES, Vector, fma, load, maximum, splat, store

# Probabilities are clamped at 2^-62, so a product of two is a normal float32 and an outlier cannot zero every state.
MIN_LOG2_PROBABILITY = -62.0
MIN_PROBABILITY = 2.0**MIN_LOG2_PROBABILITY


@inline_kernel
def compute_branch_likelihoods(
    lane_inputs: Array, t: int, branch_table: Array, modulation_order: int, state_count: int, gamma: Array, offset: int
) -> Vector:
    """Compute γ[p] = 2^(min_cost - cost[p]), and return min_cost."""
    min_cost = compute_branch_costs(lane_inputs, t, branch_table, modulation_order, state_count, gamma, offset)
    for p in range(offset, offset + modulation_order * state_count * LANES, LANES):
        store(gamma, p, exp2(maximum(min_cost - load(gamma, p), MIN_LOG2_PROBABILITY)))
    return min_cost


@inline_kernel
def normalize_probabilities(
    values: Array, offset: int, vector_count: int, probability_sum: Vector, min_value: float
) -> None:
    """Divide `vector_count` vectors from `offset` by `probability_sum`, and clamp them below at `min_value`."""
    gain = 1.0 / probability_sum
    for index in range(offset, offset + vector_count * LANES, LANES):
        store(values, index, maximum(load(values, index) * gain, min_value))


@inline_kernel
def step_forward(
    alpha: Array,
    current_offset: int,
    next_offset: int,
    gamma: Array,
    offset: int,
    source_states: Array,
    modulation_order: int,
) -> Vector:
    """Compute α[next, s'] ∝ Σ α[current, s] γ[p] over the branches p from s to s'. Return the unnormalized sum."""
    state_count, probability_sum = alpha.shape[1], splat(0)
    for state in range(state_count):
        incoming_sum, p = splat(0), state
        for _ in range(modulation_order):
            incoming_sum = fma(
                load(alpha, current_offset + source_states[p] * LANES), load(gamma, offset + p * LANES), incoming_sum
            )
            p += state_count
        store(alpha, next_offset + state * LANES, incoming_sum)
        probability_sum += incoming_sum
    normalize_probabilities(alpha, next_offset, state_count, probability_sum, MIN_PROBABILITY)
    return probability_sum


@inline_kernel
def step_backward(
    beta: Array, current_offset: int, next_offset: int, gamma: Array, offset: int, modulation_order: int
) -> Vector:
    """Compute β[current, s] = Σ γ[p] β[next, s'] over the branches p from s to s'. Return the sum over s."""
    state_count, probability_sum, successor_offset = beta.shape[1], splat(0), 0
    for state in range(state_count):
        outgoing_sum = splat(0)
        for _ in range(modulation_order):
            outgoing_sum = fma(load(gamma, offset), load(beta, next_offset + successor_offset), outgoing_sum)
            offset += LANES
            successor_offset += LANES if state_count > 1 else 0
        successor_offset = 0 if successor_offset == state_count * LANES else successor_offset
        store(beta, current_offset + state * LANES, outgoing_sum)
        probability_sum += outgoing_sum
    return probability_sum
