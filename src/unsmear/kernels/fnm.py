"""Symbol-by-symbol Bayes detection under a finite normal mixture (FNM), vectorized across time."""

from unsmear.core.arrays import Array
from unsmear.kernels.compile import inline_kernel, kernel
from unsmear.kernels.recursion import (
    MIN_PROBABILITY,
    compute_branch_likelihoods,
    normalize_probabilities,
    step_backward,
    step_forward,
)
from unsmear.kernels.vector import LANES, fma, load, splat, store


@inline_kernel
def _compute_step_likelihoods(
    rows: Array, step: int, branch_table: Array, state_count: int, lane_inputs: Array, gamma: Array
) -> None:
    for field in range(len(rows)):
        store(lane_inputs, field * LANES, load(rows, field * rows.shape[1] + step))
    compute_branch_likelihoods(lane_inputs, 0, branch_table, len(branch_table) // state_count, state_count, gamma, 0)


@kernel
def compute_fnm_posteriors(
    rows: Array,
    branch_table: Array,
    source_states: Array,
    state_symbols: Array,
    final_priors: Array,
    input_start: int,
    forward_count: int,
    step_count: int,
    scratch: tuple[Array, Array, Array, Array, Array],
    out: Array,
    start: int,
    stop: int,
) -> None:
    """Compute out[a, start + k] ∝ Σ Π γ over the paths of `step_count` steps from `input_start` + k that contain a.

    The symbol a is `state_symbols[s]` of the state s reached after `forward_count` steps. The sum covers every
    component of a mixture of dimension `step_count`, but the recursions make its cost linear in that, not exponential.
    Each path also has the factor `final_priors` of its last state, whose symbols no branch gives a prior.
    """
    lane_inputs, gamma, alpha, beta, probabilities = scratch
    modulation_order, state_count = len(probabilities), len(state_symbols)
    width = state_count * LANES
    for k in range(0, stop - start, LANES):
        for offset in range(0, width, LANES):
            store(alpha, offset, 1)
            store(beta, step_count % 2 * width + offset, final_priors[offset // LANES])
        for t in range(forward_count):
            _compute_step_likelihoods(rows, input_start + k + t, branch_table, state_count, lane_inputs, gamma)
            step_forward(alpha, t % 2 * width, (t + 1) % 2 * width, gamma, 0, source_states, modulation_order)
        for t in range(step_count - 1, forward_count - 1, -1):
            _compute_step_likelihoods(rows, input_start + k + t, branch_table, state_count, lane_inputs, gamma)
            probability_sum = step_backward(beta, t % 2 * width, (t + 1) % 2 * width, gamma, 0, modulation_order)
            normalize_probabilities(beta, t % 2 * width, state_count, probability_sum, MIN_PROBABILITY)
        probability_sum = splat(0)
        for symbol in range(modulation_order):
            store(probabilities, symbol * LANES, 0)
        for state in range(state_count):
            offset, symbol_offset = forward_count % 2 * width + state * LANES, state_symbols[state] * LANES
            store(
                probabilities,
                symbol_offset,
                fma(load(alpha, offset), load(beta, offset), load(probabilities, symbol_offset)),
            )
            probability_sum = fma(load(alpha, offset), load(beta, offset), probability_sum)
        normalize_probabilities(probabilities, 0, modulation_order, probability_sum, 0.0)
        for symbol in range(modulation_order):
            for lane in range(min(LANES, stop - start - k)):
                out[symbol, start + k + lane] = probabilities[symbol, lane]
