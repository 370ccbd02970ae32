import numpy as np
import pytest

from unsmear.models.gram import compute_regressor_gram


@pytest.mark.parametrize("block_length", [2**18, 37])
def test_recursive_gram_matrix_equals_direct_product(regressor_case, block_length, monkeypatch):
    monkeypatch.setattr("unsmear.models.gram._BLOCK_LENGTH", block_length)
    samples, regressors, design = regressor_case
    rng = np.random.default_rng(10)
    values, mask = rng.normal(size=1500), np.repeat(rng.random(100) < 0.7, 15)
    full_design = np.column_stack([design, np.ones(1500), *(np.pad(values, (lag, 0))[:1500] for lag in (1, 2, 0))])[
        mask
    ]
    gram = compute_regressor_gram(regressors, samples, [(values, 1), (values, 2), (values, 0)], mask)
    np.testing.assert_allclose(gram, full_design.conj().T @ full_design, atol=1e-3)
