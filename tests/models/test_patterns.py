import numpy as np

from unsmear.models.patterns import PatternTable


def test_subtracting_a_subset_gives_the_table_of_the_remainder():
    rng = np.random.default_rng(5)
    values, patterns = rng.normal(3, 1, (300, 4)).view(complex), rng.integers(40, size=300)
    full, subset, remainder = (
        PatternTable.from_observations(values[rows], patterns[rows], 40)
        for rows in (slice(None), slice(100), slice(100, None))
    )
    for name in ("counts", "means", "scatter"):
        np.testing.assert_allclose(getattr(full.subtract_table(subset), name), getattr(remainder, name), atol=1e-9)


def test_online_updates_equal_batch_estimates_with_large_dc_offset():
    rng = np.random.default_rng(6)
    values, patterns = 1e8 + rng.normal(size=(500, 4)).view(complex), rng.integers(-1, 8, size=500)
    merged = PatternTable.from_observations(values[:7], patterns[:7], 8).add_observations(values[7:], patterns[7:])
    for pattern in range(8):
        observations = values[patterns == pattern]
        np.testing.assert_allclose(merged.means[pattern], observations.mean(axis=0), rtol=0, atol=1e-6)
        np.testing.assert_allclose(merged.scatter[pattern], observations.var(axis=0) * len(observations), rtol=1e-6)
