import numpy as np

from unsmear.models.regressors import Filter
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization


def test_filter_outputs_equal_design_matrix_times_weights(regressor_case):
    samples, regressors, design = regressor_case
    weights = np.random.default_rng(9).normal(size=(2, 2 * len(regressors)))
    weights = weights.view(complex) if np.iscomplexobj(design) else weights[:, ::2]
    outputs = Filter(regressors, weights, weights[:, 0]).read_outputs(StreamBuffer(samples), Normalization(), 0, 1500)
    np.testing.assert_allclose(outputs, design @ weights.T + weights[:, 0], atol=2e-4)
