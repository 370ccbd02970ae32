import numpy as np
import pytest

from unsmear.dsp.change_points import find_change_point
from unsmear.dsp.smoothing import smooth_series


def test_a_constant_is_smoothed_to_its_weighted_mean():
    generator = np.random.default_rng(0)
    variances = generator.choice([0.5, 2.0], 400)
    measurements = 3 + generator.normal(size=400) * np.sqrt(variances)
    np.testing.assert_allclose(
        smooth_series(measurements, variances)[0], np.average(measurements, weights=1 / variances), atol=1e-6
    )


@pytest.mark.parametrize("step_variance", [1e-4, 1e-2, 0.3])
def test_a_random_walk_is_smoothed_nearly_as_well_as_with_its_true_model(step_variance):
    generator, count = np.random.default_rng(1), 40_000
    walk = np.cumsum(generator.normal(size=count)) * np.sqrt(step_variance)
    smoothed, leverage = smooth_series(walk + generator.normal(size=count), np.ones(count))
    wiener_mse = step_variance / np.sqrt(step_variance**2 + 4 * step_variance)
    assert np.mean((smoothed - walk) ** 2) == pytest.approx(wiener_mse, rel=0.25)
    assert leverage == pytest.approx(wiener_mse, rel=0.6)  # Neighbouring bandwidths differ by a factor of 2.5.


@pytest.mark.parametrize("group_size", [1, 8])
def test_a_ramp_is_followed_without_lag(group_size):
    ramp = 0.05 * np.arange(800)
    measurements = ramp + np.random.default_rng(2).normal(size=800) * 0.1
    assert np.abs(smooth_series(measurements, np.ones(800), group_size)[0] - ramp).max() < 0.03


def test_the_change_point_equals_that_of_a_brute_force_search():
    generator = np.random.default_rng(3)
    for _ in range(50):
        evidence = generator.normal(size=60) + np.where(np.arange(60) < generator.integers(90), 1.0, -1.0)
        alarms = (stop for stop in range(61) if any(evidence[start:stop].sum() < -8 for start in range(stop)))
        stop = next(alarms, None)
        expected = None if stop is None else min(range(stop), key=lambda start: evidence[start:stop].sum())
        assert find_change_point(evidence, 8) == expected
