"""Volterra regressors with given second- and third-order memory lengths, and the search for their delay."""

import math
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np

from unsmear.dsp.numerics import EPSILON
from unsmear.kernels.filtering import UNCONJUGATED
from unsmear.models.regressors import Filter, Regressors
from unsmear.models.shortening import ShorteningFilter, fit_features
from unsmear.models.training_set import TrainingSet


def build_volterra_regressors(
    linear: Regressors, center: int, quadratic_taps: int, cubic_taps: int, is_complex: bool
) -> Regressors:
    """Return `linear`, plus all products of two of `quadratic_taps` and three of `cubic_taps` samples around `center`.

    Complex signals get y*, y y, y y* and y y y*: the terms of I/Q imbalance, a square-law detector and a passband
    amplifier.
    """
    part_count = linear.part_count
    min_lag, max_lag = int(linear.lags.min()) // part_count, int(linear.lags.max()) // part_count

    def select_lags(tap_count: int) -> range:
        last_lag = min(max(center + tap_count // 2, min_lag + tap_count - 1), max_lag)
        return range((last_lag - tap_count + 1) * part_count, (last_lag + 1) * part_count)

    quadratic_lags, cubic_lags = select_lags(quadratic_taps), select_lags(cubic_taps)
    terms: list[tuple[tuple[int, ...], int]] = [(pair, 0) for pair in combinations_with_replacement(quadratic_lags, 2)]
    if is_complex:
        terms += [((i,), 1) for i in quadratic_lags] + [((i, j), 1) for i in quadratic_lags for j in quadratic_lags]
        terms += [((*pair, k), 1) for pair in combinations_with_replacement(cubic_lags, 2) for k in cubic_lags]
    else:
        terms += [(triple, 0) for triple in combinations_with_replacement(cubic_lags, 3)]
    products = [
        Regressors.from_products(linear.sps, np.zeros(1, int), lags, conjugate_count) for lags, conjugate_count in terms
    ]
    return Regressors.from_groups([linear, *products], part_count)


def count_volterra_terms(quadratic_taps: int, cubic_taps: int, is_complex: bool) -> int:
    """Return the number of terms that `build_volterra_regressors` adds, without building them."""
    if is_complex:
        return 3 * math.comb(quadratic_taps + 1, 2) + cubic_taps * math.comb(cubic_taps + 1, 2)
    return math.comb(quadratic_taps + 1, 2) + math.comb(cubic_taps + 2, 3)


def fit_volterra(
    training: TrainingSet, linear: ShorteningFilter, quadratic_taps: int, cubic_taps: int
) -> ShorteningFilter:
    """Return the lowest-MSE Volterra filter, with products at the cursor or near the energy centroid of `linear`."""
    regressors, energy = linear.filter.features, np.abs(linear.filter.weights[0]) ** 2 + EPSILON
    centroid = round(float(np.average(regressors.lags[:, 0] // regressors.part_count, weights=energy)))
    centers = dict.fromkeys([training.cursor, centroid, centroid - 1, centroid + 1])
    is_complex = training.constellation.is_complex
    candidates = (
        build_volterra_regressors(regressors, center, quadratic_taps, cubic_taps, is_complex) for center in centers
    )
    return min((fit_features(training, candidate, linear.memory) for candidate in candidates), key=lambda fit: fit.mse)


def refit_linear_terms(training: TrainingSet, fit: ShorteningFilter) -> ShorteningFilter:
    """Return the least-squares filter on the regressors of `fit`, with all but the linear weights fixed at zero."""
    regressors = fit.filter.features
    is_linear = (regressors.degrees == 1) & (regressors.factor_types[:, 0] == UNCONJUGATED)
    linear = fit_features(training, regressors.subset(np.flatnonzero(is_linear)), fit.memory)
    weights = np.zeros_like(fit.filter.weights)
    weights[:, is_linear] = linear.filter.weights
    return replace(linear, filter=Filter(regressors, weights, linear.filter.bias))
