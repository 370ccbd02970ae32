"""Trellis kernels for blind training: the E step of EM (Baum-Welch), and sampling of paths from the posterior."""

import math

from unsmear.core.arrays import Array
from unsmear.kernels.bcjr import run_forward_recursion
from unsmear.kernels.compile import kernel
from unsmear.kernels.elementary import log
from unsmear.kernels.lanes import distribute_steps
from unsmear.kernels.recursion import (
    MIN_LOG2_PROBABILITY,
    MIN_PROBABILITY,
    compute_branch_likelihoods,
    normalize_probabilities,
    step_backward,
    step_forward,
)
from unsmear.kernels.vector import LANES, fma, load, reduce_sum, select_less, splat, store

_MIN_DIVISOR = 1e-37  # Probability. Near the smallest normal float32; prevents division by zero.


@kernel
def run_expectation_step(
    lane_inputs: Array, branch_table: Array, source_states: Array, alpha: Array, beta: Array, gamma: Array, sums: Array
) -> float:
    """Accumulate sums[p] += Σ over steps of P(pattern p | the lane's steps) (1, z). Return Σ ln Σ Π 2^-cost.

    Each lane is treated as an independent stream with a uniform initial state.
    """
    window_length, state_count = len(lane_inputs), alpha.shape[1]
    modulation_order, width, column_count = len(branch_table) // state_count, state_count * LANES, sums.shape[1]
    log_likelihood = splat(0)
    for offset in range(0, width, LANES):
        store(alpha, offset, 1 / state_count)
        store(beta, window_length % 2 * width + offset, 1)
    for t in range(window_length):
        min_cost = compute_branch_likelihoods(lane_inputs, t, branch_table, modulation_order, state_count, gamma, 0)
        log_likelihood += log(
            step_forward(alpha, t * width, (t + 1) * width, gamma, 0, source_states, modulation_order)
        ) - min_cost * math.log(2)
    for t in range(window_length - 1, -1, -1):
        current_offset, next_offset = t % 2 * width, (t + 1) % 2 * width
        compute_branch_likelihoods(lane_inputs, t, branch_table, modulation_order, state_count, gamma, 0)
        beta_sum, evidence = step_backward(beta, current_offset, next_offset, gamma, 0, modulation_order), splat(0)
        for offset in range(0, width, LANES):
            evidence = fma(load(alpha, t * width + offset), load(beta, current_offset + offset), evidence)
        gain, successor_offset = 1.0 / (evidence + _MIN_DIVISOR), 0
        for p in range(len(branch_table)):
            gamma_beta = load(gamma, p * LANES) * load(beta, next_offset + successor_offset)
            scaled_alpha = load(alpha, t * width + source_states[p] * LANES) * gain
            responsibility = (
                select_less(gamma_beta, MIN_PROBABILITY / scaled_alpha, 0, gamma_beta) * scaled_alpha
            )  # Avoids slow subnormal numbers.
            offset = p * column_count * LANES
            store(sums, offset, load(sums, offset) + responsibility)
            for column in range(1, column_count):
                z = load(lane_inputs, (t * lane_inputs.shape[1] + column - 1) * LANES)
                store(sums, offset + column * LANES, fma(responsibility, z, load(sums, offset + column * LANES)))
            successor_offset = 0 if successor_offset + LANES == width else successor_offset + LANES
        normalize_probabilities(beta, current_offset, state_count, beta_sum, MIN_PROBABILITY)
    return float(reduce_sum(log_likelihood))


@kernel
def draw_path(
    rows: Array,
    branch_table: Array,
    source_states: Array,
    initial_state: Array,
    margin: int,
    block_length: int,
    scratch: tuple[Array, Array, Array, Array, Array],
    uniform_draws: Array,
    out: Array,
) -> None:
    """Sample `out` from P(path | its block), by forward filtering and backward sampling.

    P(x[k] | later symbols) ∝ α[k, s] γ[k, p]. `uniform_draws` has a random number in [0, 1) for each step. Blocks are
    as in `run_bcjr`.
    """
    lane_inputs, alpha, gamma, checkpoints, weights = scratch
    window_length = len(lane_inputs)
    state_count = len(initial_state)
    modulation_order = len(weights)
    dimension_count = branch_table.shape[1] - 2
    for block_start in range(0, len(out), block_length):
        distribute_steps(rows, block_start, lane_inputs)
        run_forward_recursion(lane_inputs, branch_table, source_states, initial_state, alpha, gamma, checkpoints)
        state = 0
        for candidate in range(state_count):
            state = (
                candidate
                if alpha[window_length, candidate, LANES - 1] > alpha[window_length, state, LANES - 1]
                else state
            )
        for k in range(LANES * window_length - 1, margin - 1, -1):
            lane, t = divmod(k, window_length)
            min_cost, cumulative_weight = math.inf, 0.0
            for oldest_symbol in range(modulation_order):
                p, squared_distance = oldest_symbol * state_count + state, 0.0
                for dimension in range(dimension_count):
                    squared_distance += (lane_inputs[t, dimension, lane] - branch_table[p, dimension]) ** 2
                weights[oldest_symbol] = lane_inputs[t, dimension_count, lane] * (
                    squared_distance * branch_table[p, -2] + branch_table[p, -1]
                )
                min_cost = min(min_cost, weights[oldest_symbol])
            for oldest_symbol in range(modulation_order):
                likelihood = math.exp(max(min_cost - weights[oldest_symbol], MIN_LOG2_PROBABILITY) * math.log(2))
                cumulative_weight += alpha[t, source_states[oldest_symbol * state_count + state], lane] * likelihood
                weights[oldest_symbol] = cumulative_weight
            oldest_symbol = 0
            while weights[oldest_symbol] < uniform_draws[block_start + k] * cumulative_weight:
                oldest_symbol += 1
            state = source_states[oldest_symbol * state_count + state]
            if k < margin + block_length:
                out[block_start + k - margin] = oldest_symbol
