import numpy as np
import pytest

import unsmear as us
from unsmear.channels import LCD, NMP, FIRChannel
from unsmear.models.patterns import compute_pattern_indices


def test_nmp_is_the_published_channel():
    samples, tx_symbols = NMP("bpsk", snr_db=300).simulate(50, seed=1)
    x = 2.0 * tx_symbols - 1
    v = 0.3482 * x[2:] + 0.8704 * x[1:-1] + 0.3482 * x[:-2]
    np.testing.assert_allclose(samples[2:], v - 0.2 * v**2, atol=1e-9)


@pytest.mark.parametrize("sps", [1, 2])
@pytest.mark.parametrize("modulation", ["pam4", "8psk"])
def test_pattern_means_and_noise_give_specified_snr(modulation, sps):
    channel = FIRChannel(modulation, [1, 0.6, -0.3], polynomial=(1, 0.2, 0.1), snr_db=10, sps=sps)
    samples, tx_symbols = channel.simulate(200_000, seed=2)
    noiseless_samples = channel.means[
        compute_pattern_indices(tx_symbols, len(channel.constellation), channel.memory + 1)
    ].ravel()
    assert noiseless_samples.var() / (samples[channel.memory * sps :] - noiseless_samples).var() == pytest.approx(
        10, rel=0.02
    )


@pytest.mark.parametrize("link", [NMP("qpsk", snr_db=10), LCD()])
def test_seed_determines_samples(link):
    first, repeated, other = (link.simulate(100, seed=seed)[0] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_noise_can_be_colored_and_signal_dependent():
    link = us.channels.FIRChannel("pam4", snr_db=20, noise_taps=[1, 1], shot_noise=0.5)
    samples, tx_symbols = link.simulate(200_000)
    noise = samples - link.noiseless(tx_symbols)
    assert noise.var() == pytest.approx(0.01, rel=0.02)
    assert noise[tx_symbols == 3].var() / noise[tx_symbols == 0].var() == pytest.approx(3, rel=0.05)
    assert np.corrcoef(noise[1:], noise[:-1])[0, 1] == pytest.approx(0.5, abs=0.03)
