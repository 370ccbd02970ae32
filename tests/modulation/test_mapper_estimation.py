import numpy as np
import pytest

import unsmear as us
from unsmear.modulation.mapper_estimation import estimate_mapper


@pytest.mark.parametrize("name", ["apsk16", "apsk32", "qam256"])
def test_amplifier_distortion_is_not_taken_for_a_mapper(name):
    """The AM/PM conversion rotates the outer points by about one step."""
    constellation, rng = us.Constellation.named(name), np.random.default_rng(0)
    values = rng.integers(len(constellation), size=4000)
    points, powers = constellation.points[values], np.abs(constellation.points[values]) ** 2
    samples = points / (1 + 0.05 * powers) * np.exp(0.6j * powers / (1 + 0.3 * powers)) + 0.02 * rng.normal(size=4000)
    assert estimate_mapper(samples, values, constellation, False, 4000).description is None


def test_reading_as_given_is_kept_at_low_snr_with_few_symbols():
    pam4, rng = us.Constellation.named("pam4"), np.random.default_rng(0)
    for values in rng.integers(4, size=(200, 64)):
        assert estimate_mapper(pam4.points[values] + rng.normal(size=64), values, pam4, True, 64).description is None


def test_two_exchanged_neighbors_are_found():
    qam64, rng, permutation = us.Constellation.named("qam64"), np.random.default_rng(0), np.arange(64)
    permutation[[9, 10]], values = (10, 9), rng.integers(64, size=3000)
    samples = np.convolve(qam64.points[permutation[values]], [1, 0.3j])[:3000] + 0.03 * rng.normal(size=3000)
    np.testing.assert_array_equal(estimate_mapper(samples, values, qam64, True, 3000).permutation, permutation)
