"""Ni and Adalı's estimates and criteria, against direct implementations of their equations."""

import numpy as np
import pytest
from mixture_cases import compute_log_density, parametrize_cases
from scipy import special

import unsmear as us
from unsmear.channels import NMP


def generate_observations(mixture, samples, sent):
    """Yield each complete (y_n, z_n)."""
    length, modulation_order = mixture.memory + mixture.dimension, len(mixture.constellation)
    for n in range(length - 1, len(samples)):
        yield (
            samples[n - np.arange(mixture.dimension)],
            sum(sent[n - lag] * modulation_order**lag for lag in range(length)),
        )


@parametrize_cases
def test_batch_estimates_are_equation_7(link, create_mixture):
    samples, sent = link.simulate(1500, seed=1)
    mixture = create_mixture().fit(samples, sent)
    vectors, patterns = map(np.array, zip(*generate_observations(mixture, samples, sent), strict=True))
    means = np.array([vectors[patterns == k].mean(axis=0) for k in range(mixture.components)])
    np.testing.assert_array_equal(mixture.counts, np.bincount(patterns))
    np.testing.assert_allclose(mixture.means, means, rtol=1e-12)
    assert mixture.variance == pytest.approx(np.mean((vectors - means[patterns]).view(float) ** 2), rel=1e-12)


@parametrize_cases
def test_online_updates_are_equation_8_and_equal_7_for_any_n(link, create_mixture):
    samples, sent = link.simulate(120, seed=2)
    mixture = create_mixture()
    history_length = mixture.memory + mixture.dimension - 1
    mixture.update(samples[:history_length], sent[:history_length])
    counts, means, variance = np.zeros(mixture.components), np.zeros_like(mixture.means), 0.0
    for t, (y, k) in enumerate(generate_observations(mixture, samples, sent), 1):
        d, energy_before = len(y.view(float)), counts @ np.sum(np.abs(means) ** 2, axis=1)
        counts[k] += 1
        means[k] += (y - means[k]) / counts[k]
        energy_after = counts @ np.sum(np.abs(means) ** 2, axis=1)
        variance += (np.sum(np.abs(y) ** 2) - d * variance - (energy_after - energy_before)) / (t * d)

        stop = history_length + t
        mixture.update(samples[stop - 1 : stop], sent[stop - 1 : stop])
        for estimate in (mixture, create_mixture().fit(samples[:stop], sent[:stop])):
            np.testing.assert_array_equal(estimate.counts, counts)
            np.testing.assert_allclose(estimate.means, means, atol=1e-12)
            assert estimate.variance == pytest.approx(variance, abs=1e-12)


def test_online_variance_is_invariant_to_dc_offset():
    samples, sent = NMP("bpsk", snr_db=20).simulate(3000, seed=3)
    unshifted, shifted = (us.FiniteNormalMixture("bpsk", 2).update(samples + offset, sent) for offset in (0, 1e8))
    assert shifted.variance == pytest.approx(unshifted.variance, rel=1e-5)


@parametrize_cases
def test_partial_likelihood_is_equation_5_and_at_its_maximum_9(link, create_mixture):
    training, test_block = link.simulate(1500, seed=4), link.simulate(200, seed=5)
    mixture = create_mixture().fit(*training)

    def evaluate_equation_5(block):
        return sum(
            compute_log_density(y, mixture.means[k], mixture.variance)
            for y, k in generate_observations(mixture, *block)
        )

    assert mixture.log_likelihood(*test_block) == pytest.approx(evaluate_equation_5(test_block), rel=1e-10)
    assert mixture.log_likelihood() == pytest.approx(evaluate_equation_5(training), rel=1e-10)


@parametrize_cases
def test_ppl_is_equation_4_and_oppl_is_equation_10(link, create_mixture):
    mixture = create_mixture().fit(*link.simulate(900, seed=6))
    n = 900 - mixture.memory - mixture.dimension + 1
    d = mixture.dimension * (2 if link.constellation.is_complex else 1)
    k = d * len(link.constellation) ** (mixture.memory + mixture.dimension) + 1
    assert mixture.parameters == k
    assert mixture.ppl == pytest.approx(mixture.log_likelihood() - k * np.log(n) / 2)
    assert mixture.oppl == pytest.approx(-d / 2 * np.log(2 * np.pi * mixture.variance) - k * np.log(n) / (2 * n))


def test_masked_symbols_are_excluded():
    samples, sent = NMP("bpsk", snr_db=10).simulate(400, seed=7)
    masked = np.ma.masked_array(sent, np.arange(400) == 200)
    assert us.FiniteNormalMixture("bpsk", 2).update(samples, masked).counts.sum() == 400 - 2 - 3


def compute_bayes_posterior(samples, means, variance, modulation_order, delay):
    """Return P(x[n - delay] | y_n) for each complete y_n, summing over every component."""
    dimension = means.shape[1]
    vectors = np.array([samples[n - np.arange(dimension)] for n in range(dimension - 1, len(samples))])
    weights = special.softmax(compute_log_density(vectors[:, None], means, variance), axis=1)
    symbols = np.arange(len(means)) // modulation_order**delay % modulation_order
    return np.column_stack([weights[:, symbols == value].sum(axis=1) for value in range(modulation_order)])


@pytest.mark.parametrize("delay", [0, 1])
@parametrize_cases
def test_mixture_posterior_is_bayes_rule(link, create_mixture, delay):
    mixture, samples = create_mixture().fit(*link.simulate(3000, seed=8)), link.simulate(300, seed=9)[0]
    expected = compute_bayes_posterior(samples, mixture.means, mixture.variance, len(link.constellation), delay)
    end_indices = np.arange(mixture.dimension - 1, 300)
    is_valid = end_indices >= delay
    np.testing.assert_allclose(
        mixture.posterior(samples, delay)[end_indices[is_valid] - delay], expected[is_valid], atol=1e-9
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: us.FiniteNormalMixture("pam4", 10, 2), "too large"),
        (lambda: us.FiniteNormalMixture("bpsk", -1), "memory"),
        (lambda: us.FiniteNormalMixture("bpsk", 2).update([1.0, -1.0], [1, 0]).oppl, "no estimates"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(us.InputError, match=message):
        call()
