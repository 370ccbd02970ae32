"""Regularized least squares from a Gram matrix, for a sequence of nested models at once."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from unsmear.core.arrays import Array
from unsmear.dsp.numerics import EPSILON

MIN_RELATIVE_MSE = 1e-6  # Of the target's power. Limits a fit to 60 dB, so that rounding error never selects a model.
MAX_PARAMETER_FRACTION = 0.85  # Effective parameters per row. Above it, too little residual remains to estimate noise.
_DIAGONAL_LOADING = 1e-9  # Of a column's energy. Keeps the Gram matrix positive definite despite rounding error.
_RANK_TOLERANCE = 1e-6  # Of a column's energy. With a smaller residual, it is linearly dependent on earlier columns.
_MAX_RIDGE_ROWS = 200  # Rows per weight. With more, estimation adds at most 0.5% to the MSE, so a ridge cannot help.
_RIDGE_GRID = np.geomspace(1e-7, 1e3, 51)  # Of a column's energy: five per decade, from negligible to dominant.


def compute_gram(design: Array, weights: Array | None = None) -> Array:
    """Return G[i, j] = Σ over n of weights[n] conj(design[n, i]) design[n, j]."""
    weighted = design if weights is None else design * np.sqrt(weights)[:, None]
    gram: Array = weighted.conj().T @ weighted
    return gram


def fit_ridge(gram: Array, free_count: int, row_count: int) -> tuple[Array, float, float]:
    """Regress the last column on the others, and return the weights, the RSS and the effective parameter count.

    The first `free_count` columns are not penalized. Generalized cross-validation (GCV) selects the ridge parameter,
    subject to `MAX_PARAMETER_FRACTION`, which prevents interpolation. It matters only with few rows per weight.
    """
    weight_count = len(gram) - 1
    fit = NestedFit(gram, range(weight_count), weight_count)
    unregularized = fit.solve_weights(), float(fit.rss[-1]), float(fit.rank[-1])
    if row_count > _MAX_RIDGE_ROWS * weight_count or weight_count == free_count:
        return unregularized
    free_weights = np.linalg.pinv(gram[:free_count, :free_count], hermitian=True) @ gram[:free_count, free_count:]
    schur = gram[free_count:, free_count:] - gram[free_count:, :free_count] @ free_weights
    norms = np.sqrt(schur.diagonal().real[:-1] + EPSILON)
    eigenvalues, eigenvectors = np.linalg.eigh(schur[:-1, :-1] / np.outer(norms, norms))
    eigenvalues, projections = np.maximum(eigenvalues, 0), eigenvectors.conj().T @ (schur[:-1, -1] / norms)
    inverses = 1 / (eigenvalues + _RIDGE_GRID[:, None])
    rss = np.maximum(schur[-1, -1].real - (inverses * (2 - eigenvalues * inverses)) @ np.abs(projections) ** 2, 0)
    rss, parameter_counts = rss + MIN_RELATIVE_MSE * gram[-1, -1].real, free_count + inverses @ eigenvalues

    def compute_gcv(rss: Array | float, parameter_counts: Array | float) -> Array:
        return np.where(
            parameter_counts <= MAX_PARAMETER_FRACTION * row_count,
            rss / np.maximum(row_count - parameter_counts, 1) ** 2,
            np.inf,
        )

    gcv_scores = compute_gcv(rss, parameter_counts)
    best_index = int(gcv_scores.argmin())
    if gcv_scores[best_index] >= compute_gcv(*unregularized[1:]):
        return unregularized
    weights = eigenvectors @ (inverses[best_index] * projections) / norms
    return (
        np.concatenate([free_weights[:, -1] - free_weights[:, :-1] @ weights, weights]),
        float(rss[best_index]),
        float(parameter_counts[best_index]),
    )


class NestedFit:
    """Least-squares fits of column `target` on the first 0, 1, 2, ... of `columns`, from one Cholesky factorization.

    `rss[k]` is the residual sum of squares (RSS) with k columns, and `rank[k]` is the rank of those columns.
    """

    def __init__(self, gram: Array, columns: Sequence[int] | Array, target: int) -> None:
        self._gram, self._columns, self._target = gram, np.asarray(columns, np.intp), target
        indices = np.append(self._columns, target)
        block = gram[indices][:, indices]
        energy = block.diagonal().real
        self._norms = np.sqrt(np.where(energy > 0, energy, 1.0))
        block = block / np.outer(self._norms, self._norms)
        block[np.diag_indices(len(indices))] += _DIAGONAL_LOADING
        block[-1, -1] += 1  # Keeps the last pivot positive for an exact fit. That pivot is not used.
        self._factor = cholesky(block, lower=True, check_finite=False)
        self._is_independent = self._factor.diagonal().real[:-1] ** 2 > _RANK_TOLERANCE
        explained_fraction = np.concatenate([[0.0], np.cumsum(np.abs(self._factor[-1, :-1]) ** 2)])
        self.rss: Array = (np.maximum(1 - explained_fraction, 0) + MIN_RELATIVE_MSE) * max(energy[-1], EPSILON)
        self.rank: Array = np.concatenate([[0], np.cumsum(self._is_independent)])

    @classmethod
    def from_design(cls, design: Array, target: Array, weights: Array | None = None) -> Self:
        """Fit `target` on the columns of `design`, with optional `weights` for the rows."""
        column_count = design.shape[1]
        return cls(compute_gram(np.column_stack([design, target]), weights), range(column_count), column_count)

    def solve_weights(self, count: int | None = None) -> Array:
        """Return the coefficients of the first `count` columns (default: all). A linearly dependent column gets 0."""
        count = len(self._columns) if count is None else count
        mask = self._is_independent[:count]
        if not mask.all():
            weights = np.zeros(count, self._gram.dtype)
            weights[mask] = NestedFit(self._gram, self._columns[:count][mask], self._target).solve_weights()
            return weights
        if not count:
            return np.zeros(0, self._gram.dtype)
        upper, projection = self._factor[:count, :count].conj().T, self._factor[-1, :count].conj()
        solution: Array = solve_triangular(upper, projection, check_finite=False)
        return solution * self._norms[-1] / self._norms[:count]  # type: ignore[no-any-return]
