import numpy as np
import pytest
import reference_kernels

from unsmear.models.regressors import Regressors


@pytest.fixture(params=[(1, False, 1), (3, False, 1), (2, True, 1), (2, True, 2)], ids=str)
def regressor_case(request):
    """Samples, regressors, and their design matrix from the reference implementation."""
    sps, is_complex, part_count = request.param
    rng, base_lags = np.random.default_rng(8), np.arange(-7, 9)
    samples = rng.normal(size=2 * 1500 * sps).astype(np.float32)
    samples = samples.view(np.complex64) if is_complex else samples[: 1500 * sps]
    groups = [((0,), 0), ((0,), 1), ((0, 1), 0), ((0, -2, 3), 1)]
    regressors = Regressors.from_groups(
        [Regressors.from_products(sps * part_count, base_lags, *group) for group in groups], part_count
    )
    interleaved = samples.view(np.float32) if part_count == 2 else samples
    return (
        samples,
        regressors,
        reference_kernels.compute_regressors(
            interleaved, regressors.sps, regressors.lags, regressors.factor_types, 1500
        ),
    )
