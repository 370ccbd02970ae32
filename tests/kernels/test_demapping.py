import numpy as np
import pytest
import reference_kernels
from helpers import build_known_channel_equalizer, run_stream

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.modulation import posteriors


@pytest.mark.parametrize("name", ["bpsk", "8psk", "qam32"])
@pytest.mark.parametrize("symbol_count", [0, 1, 1000])
def test_decisions_and_llrs_match_reference_implementation(name, symbol_count):
    constellation = us.Constellation.named(name)
    posterior = np.exp(np.random.default_rng(6).uniform(-40, 0, (symbol_count, len(constellation)))).astype(np.float32)
    buffer = posteriors.PosteriorBuffer.from_posterior(posterior)
    np.testing.assert_array_equal(buffer.decide_symbols(), posterior.argmax(axis=1))
    expected = reference_kernels.compute_llrs(posterior.astype(float), constellation.labels)
    np.testing.assert_allclose(buffer.compute_llrs(constellation), expected, atol=1e-5)


def test_awgn_llrs_match_closed_form():
    channel = FIRChannel("bpsk", snr_db=6)
    samples, _ = channel.simulate(5000, seed=7)
    np.testing.assert_allclose(
        run_stream(build_known_channel_equalizer(channel), samples).llr[:, 0],
        -2 * samples / channel.variance,
        atol=1e-4,
    )
