"""Unoptimized reference implementations of the kernels, in double precision."""

import numpy as np


def compute_log_likelihoods(samples, means, variance):
    """Return ln p(sample | pattern) up to a constant, with shape (sample count, pattern count)."""
    samples, means = samples.reshape(len(samples), 1, -1), means.reshape(len(means), -1)
    variance = np.broadcast_to(variance, len(means))
    exponent_scale = 1 if np.iscomplexobj(samples) else 0.5
    return -exponent_scale * ((np.abs(samples - means) ** 2).sum(axis=2) / variance + means.shape[1] * np.log(variance))


def run_forward_backward(samples, means, variance, modulation_order, prior=None):
    """Return P(x[n] | all samples) by BCJR. Sample n depends on x[n - L], ..., x[n]; the initial state is uniform."""
    log_likelihoods = compute_log_likelihoods(samples, means, variance)
    gamma = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True)) + 1e-150
    state_count = len(means) // modulation_order
    if prior is not None:
        gamma *= np.tile(prior, state_count)
    alpha = np.ones((len(gamma) + 1, state_count))
    for n, branch_weights in enumerate(gamma):
        next_alpha = (
            (alpha[n].repeat(modulation_order) * branch_weights).reshape(modulation_order, state_count).sum(axis=0)
        )
        alpha[n + 1] = next_alpha / next_alpha.sum()
    beta, posterior = np.ones(state_count), np.empty((len(gamma), modulation_order))
    for n in reversed(range(len(gamma))):
        gamma_beta = (gamma[n].reshape(modulation_order, state_count) * beta).reshape(state_count, modulation_order)
        posterior[n] = alpha[n] @ gamma_beta
        beta = gamma_beta.sum(axis=1) / gamma_beta.sum()
    return posterior / posterior.sum(axis=1, keepdims=True)


def run_viterbi(samples, means, variance, modulation_order):
    """Return the maximum-likelihood symbol sequence, for the same signal model as the BCJR reference."""
    state_count = len(means) // modulation_order
    path_metrics, survivors = np.zeros(state_count), []
    for log_likelihoods in compute_log_likelihoods(samples, means, variance):
        candidates = (path_metrics.repeat(modulation_order) + log_likelihoods).reshape(modulation_order, state_count)
        survivors.append(candidates.argmax(axis=0) * state_count + np.arange(state_count))
        path_metrics = candidates.max(axis=0)
    state, symbols = path_metrics.argmax(), []
    for patterns in reversed(survivors):
        state, newest_symbol = divmod(patterns[state], modulation_order)
        symbols.append(newest_symbol)
    return np.array(symbols[::-1])


def compute_llrs(posterior, bit_labels):
    """Return ln P(bit = 0) / P(bit = 1) for each bit of each symbol."""
    return np.log(posterior @ (bit_labels == 0)) - np.log(posterior @ (bit_labels == 1))


def compute_regressors(samples, sps, lags, factor_types, symbol_count):
    """Return the products that `Regressors` defines, one row per symbol. Samples out of range are zero."""
    rows = np.ones((symbol_count, len(lags)), samples.dtype)
    for n in range(symbol_count):
        for column in range(len(lags)):
            for lag, factor_type in zip(lags[column], factor_types[column], strict=True):
                value = samples[n * sps + lag] if 0 <= n * sps + lag < len(samples) else 0
                rows[n, column] *= [1, value, np.conj(value)][factor_type]
    return rows
