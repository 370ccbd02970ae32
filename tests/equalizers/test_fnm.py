import itertools

import numpy as np
import pytest
from helpers import assert_no_more_errors, count_bit_errors, run_stream
from mixture_cases import compute_log_density, parametrize_cases
from scipy import special

import unsmear as us
from unsmear.channels import NMP


def compute_bayes_posterior(samples, means, variance, modulation_order, delay):
    """Return P(x[n - delay] | y_n) for each complete vector y_n, summed over every component."""
    dimension = means.shape[1]
    vectors = np.array([samples[n - np.arange(dimension)] for n in range(dimension - 1, len(samples))])
    weights = special.softmax(compute_log_density(vectors[:, None], means, variance), axis=1)
    symbols = np.arange(len(means)) // modulation_order**delay % modulation_order
    return np.column_stack([weights[:, symbols == value].sum(axis=1) for value in range(modulation_order)])


def compute_known_channel_posterior(link, samples, dimension, delay):
    """Return the posteriors for the true channel. Row k is for symbol k + dimension - 1 - delay."""
    modulation_order, length = len(link.constellation), link.memory + dimension
    patterns = itertools.product(range(modulation_order), repeat=length)
    means = np.array([link.noiseless(np.array(pattern))[::-1][:dimension] for pattern in patterns])
    return compute_bayes_posterior(
        samples, means, link.variance / (2 if np.iscomplexobj(samples) else 1), modulation_order, delay
    )


@pytest.mark.parametrize("delay", [0, 1, 2])
@parametrize_cases
def test_posterior_converges_to_the_known_channel_bayes_posterior(link, create_mixture, delay):
    dimension, samples = create_mixture().dimension, link.simulate(1000, seed=10)[0]
    equalizer = us.FNMEqualizer(link.constellation, memory=link.memory, dimension=dimension, delay=delay)
    detection = run_stream(equalizer.fit(*link.simulate(100_000, seed=11)), samples)
    end_indices = np.arange(10, 990)
    expected = compute_known_channel_posterior(link, samples, dimension, delay)[end_indices - dimension + 1]
    # The means are known to about 1% of the noise, and a posterior moves by about as much.
    assert np.sqrt(np.mean((detection.posterior[end_indices - delay] - expected) ** 2)) < 0.01
    np.testing.assert_array_equal(detection.symbols, detection.posterior.argmax(axis=1))


def test_fit_selects_the_memory_and_the_best_delay():
    link = NMP("bpsk", snr_db=12)
    samples, tx_symbols = link.simulate(30_000, seed=12)
    equalizer = us.FNMEqualizer("bpsk", dimension=3).fit(*link.simulate(5000, seed=13))
    errors_by_delay = [
        np.count_nonzero(
            compute_known_channel_posterior(link, samples, 3, delay).argmax(axis=1) != np.roll(tx_symbols, delay)[2:]
        )
        for delay in range(5)
    ]
    assert (equalizer.memory, equalizer.delay) == (2, np.argmin(errors_by_delay))
    assert_no_more_errors(count_bit_errors(run_stream(equalizer, samples), tx_symbols), min(errors_by_delay))
