import numpy as np

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.models.mixture.shrinkage import fit_mixture
from unsmear.models.patterns import PatternTable, compute_pattern_indices


def simulate_table(means, variances, count, modulation_order, length, seed):
    rng = np.random.default_rng(seed)
    patterns = compute_pattern_indices(rng.integers(modulation_order, size=count), modulation_order, length)
    noise = rng.normal(size=len(patterns)) * np.sqrt(np.broadcast_to(variances, len(means)))[patterns]
    return PatternTable.from_observations((means[patterns] + noise)[:, None], patterns, len(means))


def test_unobserved_patterns_use_the_polynomial_fit():
    channel = FIRChannel("pam4", [0.3, 0.9, 0.4, -0.2], polynomial=(1, -0.2), snr_db=25)
    table = simulate_table(channel.means, channel.variance, 200, 4, 4, seed=4)
    assert np.count_nonzero(table.counts == 0) > 100
    errors = fit_mixture(table, channel.constellation).means[:, 0] - channel.means
    assert np.mean(errors**2) < 0.15 * channel.variance


def test_nonpolynomial_table_keeps_its_sample_means_and_variances():
    rng = np.random.default_rng(5)
    means, variances = rng.normal(size=64), rng.uniform(0.01, 0.04, 64)
    mixture = fit_mixture(simulate_table(means, variances, 64_000, 4, 3, seed=5), us.Constellation.named("pam4"))
    np.testing.assert_allclose(mixture.means[:, 0], means, atol=4.5 * np.sqrt(0.04 / 1000))
    np.testing.assert_allclose(mixture.variances, variances, rtol=4.5 * np.sqrt(2 / 1000))
