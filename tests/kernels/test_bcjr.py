"""The BCJR kernel against its double-precision reference implementation."""

import numpy as np
import pytest
import reference_kernels
from helpers import build_known_channel_equalizer, run_stream
from trellis_channels import CHANNELS, group_by_symbol

import unsmear as us
from unsmear.channels import FIRChannel


@pytest.mark.parametrize("name", CHANNELS)
def test_bcjr_matches_double_precision_reference(name):
    channel = CHANNELS[name]
    samples, _ = channel.simulate(100_000 if "null" in name else 12_000, seed=1)
    expected = reference_kernels.run_forward_backward(
        group_by_symbol(samples, channel), channel.means, channel.variance, len(channel.constellation)
    )
    assert np.abs(run_stream(build_known_channel_equalizer(channel), samples).posterior - expected).max() < 1e-4


def test_bcjr_propagates_state_across_windows_that_do_not_merge():
    # Through 1 + D, both alternating sequences give zero output, so only the ends of the run distinguish them.
    channel, tx_symbols = FIRChannel("bpsk", [1, 1], snr_db=20), np.random.default_rng(2).integers(2, size=3000)
    tx_symbols[500:2500] = np.arange(2000) % 2
    samples = channel.transmit(tx_symbols)
    expected = reference_kernels.run_forward_backward(samples, channel.means, channel.variance, 2)
    assert np.abs(run_stream(build_known_channel_equalizer(channel), samples).posterior - expected).max() < 1e-4
    np.testing.assert_array_equal(
        run_stream(build_known_channel_equalizer(channel, algorithm="viterbi"), samples).symbols[1:], tx_symbols[1:]
    )


def test_bcjr_applies_priors_and_per_pattern_variances():
    channel, generator = CHANNELS["nmp"], np.random.default_rng(3)
    samples, _ = channel.simulate(8000, seed=3)
    variances, prior = channel.variance * generator.uniform(0.5, 2, 64), generator.normal(0, 2, (8000, 2))
    weights = np.exp(-prior @ channel.constellation.labels.T)
    expected = reference_kernels.run_forward_backward(samples, channel.means, variances, 4, weights)
    equalizer = us.TrellisEqualizer.from_channel("pam4", channel.means, variances)
    assert np.abs(run_stream(equalizer, samples, prior=prior).posterior - expected).max() < 1e-4


@pytest.mark.parametrize("symbol_count", [1, 2, 3, 17])
def test_bcjr_handles_streams_shorter_than_channel_memory(symbol_count):
    channel = CHANNELS["Proakis C"]
    samples, _ = channel.simulate(symbol_count, seed=4)
    expected = reference_kernels.run_forward_backward(samples, channel.means, channel.variance, 2)
    np.testing.assert_allclose(
        run_stream(build_known_channel_equalizer(channel), samples).posterior, expected, atol=1e-4
    )
