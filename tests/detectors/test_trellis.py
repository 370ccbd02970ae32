import itertools

import numpy as np
import pytest
from helpers import build_known_channel_equalizer
from reference_kernels import compute_log_likelihoods
from scipy import special

from unsmear.channels import NMP, FIRChannel
from unsmear.detectors.trellis import Trellis
from unsmear.kernels.vector import LANES, allocate_aligned
from unsmear.models.mixture.shrinkage import Mixture

LINKS = {
    "bpsk": NMP("bpsk", snr_db=4),
    "pam4": FIRChannel("pam4", [1, 0.5], snr_db=8),
    "qpsk": FIRChannel("qpsk", [1, 0.6j], snr_db=3),
}


def enumerate_paths(link, samples):
    """Return the pattern at each step of every symbol sequence, and the sequence's ln Π exp(-|y - m|² / 2σ²)."""
    order, length = len(link.constellation), link.memory + 1
    sequences = np.array(list(itertools.product(range(order), repeat=len(samples) + link.memory)))
    patterns = np.lib.stride_tricks.sliding_window_view(sequences, length, axis=1) @ order ** np.arange(length)[::-1]
    distances = np.abs(samples - link.means[patterns]) ** 2
    return patterns, -distances.sum(axis=1) / link.variance / (1 if np.iscomplexobj(samples) else 2)


@pytest.mark.parametrize("name", LINKS)
def test_e_step_matches_brute_force_enumeration(name):
    link, step_count = LINKS[name], 5
    streams = link.simulate(LANES * step_count, seed=1)[0].reshape(LANES, step_count)
    coordinates = streams.view(float).reshape(LANES, step_count, -1)
    lanes = allocate_aligned(step_count, coordinates.shape[2] + 1, LANES)
    lanes[:, :-1], lanes[:, -1] = coordinates.transpose(1, 2, 0), 1
    mixture = Mixture(link.means[:, None], np.full(len(link.means), link.variance))
    log_sum, sums = Trellis(mixture, len(link.constellation)).compute_expectations(lanes)

    expected, expected_log_sum = np.zeros_like(sums), 0.0
    for samples, components in zip(streams, coordinates, strict=True):
        patterns, log_likelihoods = enumerate_paths(link, samples)
        expected_log_sum += special.logsumexp(log_likelihoods) - link.memory * np.log(len(link.constellation))
        np.add.at(
            expected,
            patterns,
            special.softmax(log_likelihoods)[:, None, None] * np.column_stack([np.ones(step_count), components]),
        )
    assert log_sum == pytest.approx(expected_log_sum, abs=2e-3)
    np.testing.assert_allclose(sums, expected, atol=2e-3)


def compute_periodic_posterior(link, period):
    """Return the (step, pattern) posterior for endlessly periodic samples, from products of transition matrices."""
    order, patterns = len(link.constellation), np.arange(len(link.means))
    is_successor = patterns[:, None] % (len(patterns) // order) == patterns // order
    transitions = [
        is_successor * weights for weights in np.exp(compute_log_likelihoods(period, link.means, link.variance))
    ]
    rows = []
    for phase in range(len(period)):
        cycle = np.linalg.multi_dot(transitions[phase + 1 :] + transitions[: phase + 1])
        rows.append(np.diag(np.linalg.matrix_power(cycle / np.trace(cycle), 16)))
    return rows / np.sum(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("name", LINKS)
def test_drawn_paths_follow_the_joint_posterior(name):
    link, period_count = LINKS[name], 6000
    period, order = link.simulate(7, seed=2)[0], len(link.constellation)
    equalizer = build_known_channel_equalizer(link)
    drawn = equalizer.detector.draw_symbols(np.tile(period, period_count + 2), equalizer._scale)
    patterns = sum(np.roll(drawn, lag) * order**lag for lag in range(link.memory + 1)).reshape(-1, 7)[1:-1]
    frequencies = np.array([np.bincount(column, minlength=len(link.means)) for column in patterns.T]) / period_count
    expected = compute_periodic_posterior(link, period)
    assert np.all(
        np.abs(frequencies - expected) < 4.5 * np.sqrt(expected * (1 - expected) / period_count) + 2 / period_count
    )
