import numpy as np
import pytest

from unsmear.stream.normalization import Normalization


@pytest.mark.parametrize("dtype", ["f", "d", "F", "D"])
def test_normalization_uses_double_precision_and_zeroes_outliers(dtype):
    samples = (1e6 + np.array([0, 1, -2, 100, 3])).astype(dtype)
    np.testing.assert_allclose(
        Normalization(1e6 + 1 / 3, 0.5, 8).apply(samples), [-1 / 6, 1 / 3, -7 / 6, 0, 4 / 3], rtol=1e-6
    )
