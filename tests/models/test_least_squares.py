import numpy as np
import pytest

from unsmear.models.least_squares import NestedFit, compute_gram, fit_ridge


def test_ridge_lowers_out_of_sample_mse():
    rng, test_mse = np.random.default_rng(15), np.zeros(2)
    for _ in range(20):  # Correlated columns, as with oversampling, and few rows per column.
        design = rng.normal(size=(1100, 5)) @ rng.normal(size=(5, 40)) + 0.3 * rng.normal(size=(1100, 40))
        design = np.column_stack([np.ones(1100), design])
        target = 3 + design[:, 1:].mean(axis=1) + rng.normal(size=1100)
        weights, rss, _ = fit_ridge(compute_gram(np.column_stack([design, target])[:100]), 1, 100)
        assert rss == pytest.approx(np.sum((design @ weights - target)[:100] ** 2), rel=1e-3)
        ols_weights = np.linalg.lstsq(design[:100], target[:100], rcond=None)[0]
        test_mse += [np.mean((design @ w - target)[100:] ** 2) / 20 for w in (weights, ols_weights)]
    assert test_mse[1] == pytest.approx(1 + 41 / 58, rel=0.15)  # The expected MSE of ordinary least squares.
    assert test_mse[0] < 1.15


def test_nested_fits_match_numpy_lstsq():
    design = np.random.default_rng(7).normal(size=(50, 12)).view(complex)
    design[:, 2] = design[:, 0] - 2j * design[:, 1]
    fit = NestedFit(compute_gram(design), range(5), 5)
    assert fit.rank.tolist() == [0, 1, 2, 2, 3, 4]
    for count in range(1, 6):
        fitted = design[:, :count] @ np.linalg.lstsq(design[:, :count], design[:, 5], rcond=None)[0]
        np.testing.assert_allclose(design[:, :count] @ fit.solve_weights(count), fitted, atol=1e-6)
        assert fit.rss[count] == pytest.approx(np.sum(np.abs(design[:, 5] - fitted) ** 2), rel=1e-4)
