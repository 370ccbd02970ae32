"""Impulses and bursts of noise, against the exact posterior of the simulated noise."""

import itertools

import numpy as np
import pytest
from scipy.special import softmax

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.kernels.markov import smooth_states
from unsmear.metrics.information import compute_gmi
from unsmear.modulation.detection import Detection
from unsmear.training.impulse_noise import fit_disturbance_correction, mask_impulses

PAM4 = us.Constellation.named("pam4")


def test_state_smoothing_matches_enumeration():
    generator = np.random.default_rng(0)
    likelihoods, transitions = generator.random((6, 3)), generator.dirichlet(np.ones(3), 3)
    posterior, counts = np.empty((6, 3)), np.zeros((3, 3))
    log_likelihood = smooth_states(likelihoods, transitions, np.empty((2, 3)), posterior, counts)
    paths = np.array(list(itertools.product(range(3), repeat=6)))
    masses = transitions[0, paths[:, 0]] * transitions[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    masses *= likelihoods[np.arange(6), paths].prod(axis=1)
    assert log_likelihood == pytest.approx(np.log(masses.sum()))
    masses /= masses.sum()
    np.testing.assert_allclose(posterior, [np.bincount(column, masses) for column in paths.T])
    pairs = (3 * paths[:, :-1] + paths[:, 1:]).ravel()
    np.testing.assert_allclose(counts.ravel(), np.bincount(pairs, masses.repeat(5)))


@pytest.mark.parametrize("is_blind", [False, True])
@pytest.mark.parametrize("modulation", ["pam4", "qpsk"])
def test_impulses_give_nearly_the_exact_gmi_and_an_honest_estimate(modulation, is_blind):
    constellation, generator = us.Constellation.named(modulation), np.random.default_rng(1)
    rate, variances = 0.02, constellation.spacing**2 * np.array([0.012, 0.6])
    tx_symbols, is_impulse = generator.integers(4, size=40_000), generator.random(40_000) < rate
    noise = generator.normal(size=(40_000, 2)) @ [1, 1j * constellation.is_complex]
    samples = constellation.points[tx_symbols] + np.sqrt(variances[is_impulse * 1]) * noise
    samples = samples if constellation.is_complex else samples.real
    distances, half_dimension = np.abs(samples[:, None] - constellation.points) ** 2, (1 + constellation.is_complex) / 2
    densities = sum(
        weight * np.exp(-distances / (2 * variance)) / variance**half_dimension
        for weight, variance in zip((1 - rate, rate), variances, strict=True)
    )
    exact = Detection.from_posterior(constellation, softmax(np.log(densities), axis=1), None)
    result = us.equalize(samples, reference=None if is_blind else tx_symbols, modulation=modulation, equalizer="ffe")
    rotations = (constellation.compute_permutation(turn)[tx_symbols] for turn in constellation.symmetries)
    rotated = max(rotations, key=lambda symbols: np.mean(symbols == result.symbols))
    expected_gmi = compute_gmi(exact.llr, tx_symbols, constellation)[0]
    assert compute_gmi(result.llr, rotated, constellation)[0] == pytest.approx(expected_gmi, abs=0.006)
    ber = np.mean(result.bits != constellation.labels[rotated])
    assert 1 / 1.3 < result.summary()["estimated_ber"] / ber < 1.3


def test_bursts_of_noise_give_an_honest_estimate():
    samples, tx_symbols = FIRChannel("pam4", [1, 0.3], snr_db=22).simulate(60_000)
    samples += 0.2 * np.random.default_rng(2).normal(size=60_000) * (np.arange(60_000) % 200 < 24)
    summary = us.equalize(samples, reference=tx_symbols).summary()
    assert summary["bit_errors"] > 100
    assert 1 / 1.3 < summary["estimated_ber"] / summary["ber"] < 1.3


@pytest.mark.parametrize("deviation", [0, 0.1, 0.3])
def test_stationary_noise_is_neither_masked_nor_corrected(deviation):
    generator = np.random.default_rng(3)
    tx_symbols = generator.integers(4, size=20_000)
    outputs = (PAM4.points[tx_symbols] + generator.normal(0, deviation, 20_000)).astype(np.float32)
    posterior = softmax(-((outputs[:, None] - PAM4.points) ** 2) / (2 * deviation**2 + 1e-6), axis=1)
    detection = Detection.from_posterior(PAM4, posterior, None)
    assert fit_disturbance_correction(detection, outputs, deviation**2 + 1e-9, tx_symbols[:5000], None) is None
    np.testing.assert_array_equal(mask_impulses(PAM4, outputs, tx_symbols), tx_symbols)
