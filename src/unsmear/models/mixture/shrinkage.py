"""The Gaussian mixture with one component per symbol pattern, and its shrinkage (empirical Bayes) estimator.

The maximum partial likelihood estimate of each mean is the pattern's sample mean. That is noisy for a rare pattern and
undefined for an unobserved one, so each mean is shrunk toward a polynomial in the pattern's symbols, to the extent that
the polynomial fits the data. Each variance is shrunk toward a pooled variance in the same way.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement

import numpy as np

from unsmear.core.arrays import Array
from unsmear.models.least_squares import MIN_RELATIVE_MSE, NestedFit
from unsmear.models.patterns import (
    MIN_COUNT,
    PatternTable,
    compute_max_memory,
    compute_pattern_variance,
    enumerate_patterns,
)
from unsmear.models.ppl import MIN_ROWS_PER_PARAMETER, compute_residual_ppl
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.priors import get_priors

_MAX_TERMS_PER_DEGREE = 170  # Bounds the run time. Admits the 165 real cubic terms of a 9-symbol pattern.
_BASIS_CACHE_SIZE = 16  # Bases: enough for every pattern length of one order search.
_MIN_WITHIN_DOF = 16  # Degrees of freedom for a usable within-pattern variance (35% standard error).
_DISPERSION_THRESHOLD = 3  # Standard deviations of χ² before the variances are considered unequal.
_MIN_PREDICTED_VARIANCE = 0.25  # Of the pooled variance. The level-dependent fit can extrapolate to zero or below.
_MIN_VARIANCE = 0.1  # Of the pooled variance. An underestimate would make the LLRs overconfident.


@dataclass(frozen=True)
class Mixture:
    """`means` is (K, d), real or complex. `variances` (K,) is E |y - mean|² for one of the d coordinates.

    `ppl` is the penalized partial likelihood of the fit, and `parameter_count` is its effective number of free means.
    `symbol_probabilities` are those of a shaped constellation.
    """

    means: Array
    variances: Array
    ppl: float = 0.0
    parameter_count: float = 0.0
    symbol_probabilities: Array | None = None

    @cached_property
    def signal_variance(self) -> float:
        """The variance of the noiseless signal in one coordinate."""
        return compute_pattern_variance(self.means, self.symbol_probabilities)

    @cached_property
    def cost_table(self) -> Array:
        """A row for each pattern: real coordinates m, then w and b, with -log2 density = w |y - m|² + b + const."""
        coordinates = np.ascontiguousarray(self.means).view(np.float64)
        variances = self.variances / (2 if np.iscomplexobj(self.means) else 1)
        bias = coordinates.shape[1] / 2 * np.log2(variances / variances.min())
        return np.column_stack([coordinates, 1 / (2 * math.log(2) * variances), bias]).astype(np.float32)


def fit_mixture(table: PatternTable, constellation: Constellation, use_volterra_terms: bool = True) -> Mixture:
    """Return the shrinkage estimate from `table`. Without `use_volterra_terms`, it shrinks toward a Wiener model."""
    length = compute_max_memory(len(constellation), len(table.counts)) + 1
    coordinates = range(table.means.shape[1])
    fits = [_fit_coordinate(table, coordinate, constellation, length, use_volterra_terms) for coordinate in coordinates]
    means = np.stack([fit.means for fit in fits], axis=1)
    noise_variance = float(np.mean([fit.noise_variance for fit in fits]))
    variances = _estimate_variances(table, means, noise_variance) + np.mean([fit.mean_mse for fit in fits], axis=0)
    ppl = sum(fit.ppl for fit in fits) - (length - 1) / 2
    return Mixture(means, variances, ppl, sum(fit.parameter_count for fit in fits), get_priors(constellation))


@dataclass(frozen=True)
class _CoordinateFit:
    means: Array
    mean_mse: Array  # The estimation error variance of each mean.
    noise_variance: float
    ppl: float
    parameter_count: float


def _fit_coordinate(
    table: PatternTable, coordinate: int, constellation: Constellation, length: int, use_volterra_terms: bool
) -> _CoordinateFit:
    """Return the shrinkage estimate of one `coordinate` of the means, for patterns of `length` symbols."""
    counts, total_count, is_complex = table.counts, table.total_count, np.iscomplexobj(table.means)
    grand_mean = counts @ table.means[:, coordinate] / total_count
    within_rss = table.scatter[:, coordinate].sum()
    power = (counts @ np.abs(table.means[:, coordinate] - grand_mean) ** 2 + within_rss) / total_count or 1.0
    # Normalize the observations to unit variance, as `compute_residual_ppl` requires.
    sample_means = (table.means[:, coordinate] - grand_mean) / math.sqrt(power)
    within_rss = within_rss / power + MIN_RELATIVE_MSE * total_count
    prior_means, model_rss, rank, ppl = _fit_polynomial(
        sample_means, counts, within_rss, constellation, length, use_volterra_terms
    )

    observed_count = float(np.minimum(counts, 1).sum())
    noise_variance, prior_variance = (within_rss + model_rss) / max(total_count - rank, 1), 0.0
    if observed_count <= total_count / MIN_ROWS_PER_PARAMETER:
        ppl = max(ppl, compute_residual_ppl(within_rss, observed_count, total_count, is_complex))
    if total_count - observed_count >= _MIN_WITHIN_DOF and observed_count > rank:
        noise_variance = min(noise_variance, within_rss / (total_count - observed_count))
        # The variance of the true means about the polynomial, by the method of moments.
        prior_variance = max(model_rss - (observed_count - rank) * noise_variance, 0) / (
            total_count * (1 - rank / observed_count)
        )
    data_weight = counts * prior_variance / (counts * prior_variance + noise_variance)
    means = grand_mean + math.sqrt(power) * (prior_means + data_weight * (sample_means - prior_means))
    prior_mse = prior_variance + noise_variance * rank / total_count
    mean_mse = (1 - data_weight) * prior_mse + data_weight**2 * noise_variance / np.maximum(counts, 1)
    parameter_count = rank + float(data_weight.sum()) * (1 - rank / observed_count)
    return _CoordinateFit(means, power * mean_mse, power * noise_variance, float(ppl), parameter_count)


def _fit_polynomial(
    means: Array, counts: Array, within_rss: float, constellation: Constellation, length: int, use_volterra_terms: bool
) -> tuple[Array, float, int, float]:
    """Return the values, weighted RSS, rank and PPL of the nested model of `means` with the highest PPL.

    The models: a linear filter of the symbols, with output u; plus u²; plus u³ (Wiener models); plus every product of
    two symbols; plus every product of three (Volterra models).
    """
    linear, *products = _build_volterra_basis(constellation, length)
    is_observed, total_count = counts > 0, float(counts.sum())

    def fit_basis(basis: Array) -> NestedFit:
        return NestedFit.from_design(basis[is_observed], means[is_observed], counts[is_observed])

    blocks = [linear]
    for _ in range(2):  # The nonlinearity biases the first estimate of u. The second pass corrects for it.
        u = linear[:, 1:] @ fit_basis(np.hstack(blocks)).solve_weights()[1 : length + 1]
        power = np.abs(u) ** 2
        blocks = [linear, np.column_stack([u * u, power]), np.column_stack([u * power, u * u * u])]
    if use_volterra_terms:
        blocks += [block for block in products if block.shape[1] <= total_count / MIN_ROWS_PER_PARAMETER]
    basis = np.hstack(blocks)
    fit = fit_basis(basis)
    scores = compute_residual_ppl(fit.rss + within_rss, fit.rank, total_count, np.iscomplexobj(means))
    sizes = np.cumsum([block.shape[1] for block in blocks])
    size = max(
        [sizes[0], *(size for size in sizes[1:] if fit.rank[size] <= total_count / MIN_ROWS_PER_PARAMETER)],
        key=scores.__getitem__,
    )
    return basis[:, :size] @ fit.solve_weights(size), float(fit.rss[size]), int(fit.rank[size]), float(scores[size])


@lru_cache(maxsize=_BASIS_CACHE_SIZE)
def _build_volterra_basis(constellation: Constellation, length: int) -> list[Array]:
    """Return blocks with a row per pattern: a constant and the symbols; the quadratic terms; the cubic terms."""
    symbols = constellation.points[enumerate_patterns(len(constellation), length)]
    blocks = [np.column_stack([np.ones(len(symbols)), symbols])]
    pairs = list(combinations_with_replacement(range(length), 2))
    if constellation.is_complex:  # Add conjugates, for I/Q imbalance, and the products of a passband amplifier.
        symbols = np.hstack([symbols, symbols.conj()])
        quadratic = [(i,) for i in range(length, 2 * length)] + list(
            combinations_with_replacement(range(2 * length), 2)
        )
        cubic = [(*pair, i) for pair in pairs for i in range(length, 2 * length)]
    else:
        quadratic, cubic = list(pairs), list(combinations_with_replacement(range(length), 3))
    for terms in (quadratic, cubic):
        if len(terms) <= _MAX_TERMS_PER_DEGREE:
            blocks.append(np.column_stack([symbols[:, factors].prod(axis=1) for factors in terms]))
    return blocks


def _estimate_variances(table: PatternTable, means: Array, pooled_variance: float) -> Array:
    """Return each pattern's variance, shrunk toward `pooled_variance` or a signal-dependent noise model."""
    dof_per_observation = means.shape[1] * (2 if np.iscomplexobj(means) else 1)
    dof = np.maximum(table.counts - 1, 0) * dof_per_observation
    if not dof.any():
        return np.full(len(means), pooled_variance)
    ratios = np.where(dof > 0, table.scatter.sum(axis=1) * dof_per_observation / means.shape[1], 0)
    ratios = ratios / np.maximum(dof, MIN_COUNT) / pooled_variance + MIN_RELATIVE_MSE

    level = (means - means.mean(axis=0)).mean(axis=1)
    design = np.column_stack([np.ones(len(means)), level.real, np.abs(level) ** 2])
    fit = NestedFit.from_design(design, ratios, dof / 2)  # A ratio has variance 2 / dof.
    is_signal_dependent = fit.rss[1] - fit.rss[3] > 2 * math.log(table.total_count)  # BIC, for two more parameters.
    expected = (
        np.maximum(design @ fit.solve_weights(), _MIN_PREDICTED_VARIANCE)
        if is_signal_dependent
        else np.ones(len(means))
    )

    ratio_count = np.count_nonzero(dof)
    excess = dof / 2 @ (ratios / expected - 1) ** 2 - ratio_count - _DISPERSION_THRESHOLD * math.sqrt(2 * ratio_count)
    dispersion = max(excess, 0) / dof.sum()
    data_weight = dof * dispersion / (dof * dispersion + 1)
    variances: Array = pooled_variance * np.maximum(expected + data_weight * (ratios - expected), _MIN_VARIANCE)
    return variances
