"""Decision thresholds of a real constellation, for outputs with unequal level spacing or level-dependent noise."""

import numpy as np
from scipy.special import expit

from unsmear.core.arrays import Array

_MIN_COUNT_PER_LEVEL = 16  # Training symbols. With fewer, the one-sided deviations are too noisy.
_PRIOR_DEVIATION = 0.15  # Of a threshold, in noise standard deviations; and of the logarithm of its slope.
_MIN_DEVIATION = 1e-6  # Prevents division by zero on a noiseless link.
_EPSILON = 1e-12  # The same, for variances and their logarithms.
# Approximate sampling variances, times the symbol count of the two adjacent levels.
_THRESHOLD_VARIANCE = 1.5  # In noise variances: the medians' part, about π / 2.
_LOG_SLOPE_VARIANCE = 8  # Of the logarithm of a slope.
_ITERATION_COUNT = 5  # Of Gauss-Newton, which starts near the optimum.
_MAX_STEP = 0.3  # Per iteration, in the units of `_PRIOR_DEVIATION`, for stability.
_MAX_LOGIT = 12  # Outputs beyond it are ignored, so that a glitch cannot move a threshold.


def compute_midpoint_boundaries(points: Array) -> Array:
    """Return a row per pair of adjacent `points`, ascending: the threshold, and the relative slope of the LLR."""
    levels = np.sort(points)
    return np.column_stack([(levels[1:] + levels[:-1]) / 2, np.ones(len(levels) - 1)])


def _estimate_level_statistics(outputs: Array, symbol_indices: Array, modulation_order: int) -> tuple[Array, ...]:
    """Return each symbol's median output, and the one-sided rms deviations below and above that median."""
    statistics = np.zeros((3, modulation_order))
    for index in np.unique(symbol_indices):
        values = outputs[symbol_indices == index]
        offsets = values - (median := np.median(values))
        statistics[:, index] = median, *(np.sqrt(2 * np.mean(np.maximum(sign * offsets, 0) ** 2)) for sign in (-1, 1))
    return statistics[0], statistics[1] + _MIN_DEVIATION, statistics[2] + _MIN_DEVIATION


def fit_boundaries(outputs: Array, symbol_indices: Array, points: Array, probabilities: Array) -> Array:
    """Return boundaries as `compute_midpoint_boundaries` does, shrunk toward those unless they differ significantly.

    Each threshold starts where the Q-factors of its two levels are equal. Logistic regression on the outputs near it
    then refines it. They describe the likelihoods alone, so the points' `probabilities` are taken out.
    """
    midpoints, order = compute_midpoint_boundaries(points), np.argsort(points)
    counts = np.bincount(symbol_indices, minlength=len(points))
    if counts.min() < _MIN_COUNT_PER_LEVEL:
        return midpoints
    statistics = _estimate_level_statistics(outputs, symbol_indices, len(points))
    medians, below, above = (values[order] for values in statistics)
    if (np.diff(medians) <= 0).any():
        return midpoints
    deviation, spacings = float(np.std(outputs - points[symbol_indices])) + _MIN_DEVIATION, np.diff(points[order])
    q_factors = np.diff(medians) / (above[:-1] + below[1:])
    thresholds, slopes = medians[:-1] + q_factors * above[:-1], q_factors * (1 / above[:-1] + 1 / below[1:])
    for eye in range(len(spacings)):
        is_adjacent = (symbol_indices == order[eye]) | (symbol_indices == order[eye + 1])
        is_upper = symbol_indices[is_adjacent] == order[eye + 1]
        prior_logit = float(np.log(probabilities[order[eye + 1]] / probabilities[order[eye]]))
        thresholds[eye], slopes[eye] = _refine_boundary(
            outputs[is_adjacent], is_upper, prior_logit, thresholds[eye], slopes[eye], deviation
        )

    log_slopes = np.log(slopes / spacings * np.var(outputs - medians[np.argsort(order)][symbol_indices]) + _EPSILON)
    pair_counts = counts[order][:-1] + counts[order][1:]
    shifts = thresholds - midpoints[:, 0]
    shift_factor = _compute_shrinkage(shifts, deviation**2 * (_THRESHOLD_VARIANCE + q_factors**2) / pair_counts)
    slope_factor = _compute_shrinkage(log_slopes - log_slopes.mean(), _LOG_SLOPE_VARIANCE / pair_counts)
    return np.column_stack([midpoints[:, 0] + shifts * shift_factor, np.exp(slope_factor * log_slopes)])


def _refine_boundary(
    outputs: Array, is_upper: Array, prior_logit: float, threshold: float, slope: float, noise_deviation: float
) -> tuple[float, float]:
    """Return the MAP fit of p = P(is_upper) = σ(slope (output - threshold) + `prior_logit`), about these arguments."""
    change = np.zeros(2)
    for _ in range(_ITERATION_COUNT):
        current_slope = slope * np.exp(change[1])
        logits = np.clip(current_slope * (outputs - threshold - noise_deviation * change[0]), -_MAX_LOGIT, _MAX_LOGIT)
        p, is_near = expit(logits + prior_logit), np.abs(logits) < _MAX_LOGIT
        jacobian = np.stack([np.full(len(p), -current_slope * noise_deviation), logits]) * is_near
        hessian = (jacobian * p * (1 - p)) @ jacobian.T + np.eye(2) / _PRIOR_DEVIATION**2
        gradient = jacobian @ (is_upper - p) - change / _PRIOR_DEVIATION**2
        change += np.clip(np.linalg.solve(hessian, gradient), -_MAX_STEP, _MAX_STEP)
    return threshold + noise_deviation * change[0], slope * np.exp(change[1])


def _compute_shrinkage(estimates: Array, variances: Array) -> float:
    """Return a James-Stein-type factor: the fraction of `estimates` that their sampling `variances` do not explain."""
    return max(1 - (len(estimates) + 2) / (float(np.sum(estimates**2 / variances)) + _EPSILON), 0)
