"""The forward-backward algorithm for a small, fully connected Markov chain."""

import math

from unsmear.core.arrays import Array
from unsmear.kernels.compile import kernel


@kernel
def smooth_states(likelihoods: Array, transitions: Array, scratch: Array, posterior: Array, counts: Array) -> float:
    """posterior[k] ∝ α[k] β[k], where α[k] = (α[k - 1] A) b[k] and β[k] = A (b[k + 1] β[k + 1]). Return ln Σ α[n - 1].

    A is `transitions`, and b is `likelihoods`, of shape (n, S). The chain starts from row 0 of A. `counts` gains the
    expected number of each transition. `scratch` has shape (2, S).
    """
    count, state_count = likelihoods.shape
    beta, weighted, log_likelihood = scratch[0], scratch[1], 0.0
    for k in range(count):
        total = 0.0
        for state in range(state_count):
            mass = 0.0 if k else transitions[0, state]
            for source in range(state_count if k else 0):
                mass += posterior[k - 1, source] * transitions[source, state]
            weighted[state] = mass * likelihoods[k, state]
            total += weighted[state]
        for state in range(state_count):
            posterior[k, state], beta[state] = weighted[state] / total, 1.0
        log_likelihood += math.log(total)
    for k in range(count - 2, -1, -1):
        total = 0.0
        for state in range(state_count):
            weighted[state] = beta[state] * likelihoods[k + 1, state]
        for source in range(state_count):
            mass = 0.0
            for state in range(state_count):
                mass += transitions[source, state] * weighted[state]
            beta[source] = mass
            total += posterior[k, source] * mass
        for source in range(state_count):
            alpha = posterior[k, source] / total
            for state in range(state_count):
                counts[source, state] += alpha * transitions[source, state] * weighted[state]
            posterior[k, source], beta[source] = alpha * beta[source], beta[source] / total
    return log_likelihood
