"""The BCJR (forward-backward) algorithm, in the probability domain. See `lanes` for the layout."""

from unsmear.core.arrays import Array
from unsmear.kernels.compile import kernel
from unsmear.kernels.lanes import MERGE_CHECK_INTERVAL, distribute_steps, has_merged
from unsmear.kernels.recursion import (
    MIN_PROBABILITY,
    compute_branch_likelihoods,
    normalize_probabilities,
    step_backward,
    step_forward,
)
from unsmear.kernels.vector import LANES, fma, load, maximum, shift_lanes_down, shift_lanes_up, splat, store, transpose

_MERGE_TOLERANCE = 1e-14  # Absolute probability. States less likely than this do not delay a merge.


@kernel
def run_forward_recursion(
    lane_inputs: Array,
    branch_table: Array,
    source_states: Array,
    initial_state: Array,
    alpha: Array,
    gamma: Array,
    checkpoints: Array,
) -> None:
    """Compute α[k + 1, s'] ∝ Σ α[k, s] γ[k, p] over the branches p from s to s'."""
    window_length, state_count = len(lane_inputs), len(initial_state)
    modulation_order, width = len(branch_table) // state_count, state_count * LANES
    stride = modulation_order * width if len(gamma) > 1 else 0
    for sweep in range(LANES):
        for state in range(state_count):
            initial_alpha = (
                shift_lanes_up(load(alpha, window_length * width + state * LANES)) if sweep else splat(1 / state_count)
            )
            store(alpha, state * LANES, initial_alpha)
            alpha[0, state, 0] = max(initial_state[state], MIN_PROBABILITY)
        for t in range(window_length):
            current_offset, gamma_offset = t * width, t * stride
            if not (sweep and stride):
                compute_branch_likelihoods(
                    lane_inputs, t, branch_table, modulation_order, state_count, gamma, gamma_offset
                )
            step_forward(
                alpha, current_offset, current_offset + width, gamma, gamma_offset, source_states, modulation_order
            )
            if (
                (t + 1) % MERGE_CHECK_INTERVAL == 0
                and has_merged(alpha, current_offset + width, checkpoints, t // MERGE_CHECK_INTERVAL, _MERGE_TOLERANCE)
                and sweep
            ):
                return


@kernel
def _run_backward_recursion(
    lane_inputs: Array,
    branch_table: Array,
    alpha: Array,
    beta: Array,
    gamma: Array,
    checkpoints: Array,
    posterior: Array,
) -> None:
    """Compute β[k, s] ∝ Σ γ[k, p] β[k + 1, s'], and P(x[k] = a) ∝ Σ α[k, s] β[k, s] over states whose x[k] is a."""
    window_length, modulation_order, _ = posterior.shape
    state_count = alpha.shape[1]
    width, states_per_symbol = state_count * LANES, state_count // modulation_order
    stride = modulation_order * width if len(gamma) > 1 else 0
    for sweep in range(LANES):
        for state in range(state_count):  # W is even, so a sweep ends in the half of β where the next begins.
            store(beta, state * LANES, shift_lanes_down(load(beta, state * LANES)) if sweep else splat(1))
            beta[0, state, LANES - 1] = 1
        for t in range(window_length - 1, -1, -1):
            current_offset, next_offset, gamma_offset = t % 2 * width, (t + 1) % 2 * width, t * stride
            if not stride:
                compute_branch_likelihoods(lane_inputs, t, branch_table, modulation_order, state_count, gamma, 0)
            gain = 1.0 / step_backward(beta, current_offset, next_offset, gamma, gamma_offset, modulation_order)
            probability_sum = splat(0)
            offset = 0
            for symbol in range(modulation_order):
                probability = splat(0)
                for _ in range(states_per_symbol):
                    scaled_beta = maximum(load(beta, current_offset + offset) * gain, MIN_PROBABILITY)
                    store(beta, current_offset + offset, scaled_beta)
                    probability = fma(load(alpha, t * width + offset), scaled_beta, probability)
                    offset += LANES
                store(posterior, (t * modulation_order + symbol) * LANES, probability)
                probability_sum += probability
            normalize_probabilities(posterior, t * modulation_order * LANES, modulation_order, probability_sum, 0.0)
            if (
                t % MERGE_CHECK_INTERVAL == 0
                and has_merged(beta, current_offset, checkpoints, t // MERGE_CHECK_INTERVAL, _MERGE_TOLERANCE)
                and sweep
            ):
                return


@kernel
def _compute_memoryless_posteriors(lane_inputs: Array, branch_table: Array, posterior: Array) -> None:
    """Compute P(x[k] = a) ∝ γ[k, a], for a channel without ISI."""
    window_length, modulation_order, _ = posterior.shape
    for t in range(window_length):
        offset, probability_sum = t * modulation_order * LANES, splat(0)
        compute_branch_likelihoods(lane_inputs, t, branch_table, modulation_order, 1, posterior, offset)
        for symbol in range(modulation_order):
            probability_sum += load(posterior, offset + symbol * LANES)
        normalize_probabilities(posterior, offset, modulation_order, probability_sum, 0.0)


@kernel
def run_bcjr(
    rows: Array,
    branch_table: Array,
    source_states: Array,
    initial_state: Array,
    margin: int,
    block_length: int,
    scratch: tuple[Array, Array, Array, Array, Array, Array, Array],
    out: Array,
    start: int,
    stop: int,
) -> None:
    """Compute out[a, start + k] = P(x[k] = a | its block). Each block has `block_length` steps after `margin` steps."""
    lane_inputs, alpha, beta, gamma, checkpoints, posterior, time_ordered = scratch
    window_length, modulation_order, _ = posterior.shape
    for block_start in range(0, stop - start, block_length):
        distribute_steps(rows, block_start, lane_inputs)
        if len(initial_state) == 1:
            _compute_memoryless_posteriors(lane_inputs, branch_table, posterior)
        else:
            run_forward_recursion(lane_inputs, branch_table, source_states, initial_state, alpha, gamma, checkpoints)
            _run_backward_recursion(lane_inputs, branch_table, alpha, beta, gamma, checkpoints, posterior)
        for symbol in range(modulation_order):
            for t in range(0, window_length, LANES):
                transpose(
                    posterior,
                    (t * modulation_order + symbol) * LANES,
                    modulation_order * LANES,
                    time_ordered,
                    t,
                    window_length,
                )
            source, target = time_ordered[margin:], out[symbol, start + block_start :]
            for k in range(block_length):
                target[k] = source[k]
