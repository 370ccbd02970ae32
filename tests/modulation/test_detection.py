import numpy as np
import pytest
from helpers import run_stream

import unsmear as us


@pytest.fixture(scope="module")
def detection():
    samples, tx_symbols = us.channels.FIRChannel("pam4", [0.2, 1, 0.3], snr_db=15).simulate(2000, seed=1)
    prior = np.random.default_rng(2).normal(size=(2000, 2))
    return run_stream(us.LinearEqualizer("pam4", taps=7).fit(samples, tx_symbols), samples, prior=prior)


@pytest.mark.parametrize("span", [slice(5), slice(17, 1001), slice(-3, None), slice(9, 9), slice(None, None, 7)])
def test_slice_slices_every_attribute(detection, span):
    for name in ("symbols", "bits", "posterior", "llr", "prior", "extrinsic", "equalized"):
        np.testing.assert_array_equal(getattr(detection[span], name), getattr(detection, name)[span])


def test_integer_index_raises_type_error(detection):
    with pytest.raises(TypeError, match="slice"):
        detection[3]


def test_unpadded_posterior_gives_one_llr_for_each_symbol():
    posterior = np.tile([0.8, 0.2], (5, 1))
    detection = us.Detection(us.Constellation.named("bpsk"), np.zeros(5, np.int32), lambda: posterior)
    np.testing.assert_allclose(detection.llr, np.full((5, 1), np.log(4)), rtol=1e-5)


@pytest.mark.parametrize("equalizer_class", [us.LinearEqualizer, us.TrellisEqualizer])
def test_loss_of_lock_is_returned_and_follows_joins_and_slices(equalizer_class):
    samples, tx_symbols = us.channels.FIRChannel("pam4", [1, 0.3], snr_db=25).simulate(20_000, seed=1)
    samples[10_000:] = np.random.default_rng(2).normal(size=10_000)
    equalizer = equalizer_class("pam4", adapt=True).fit(samples[:3000], tx_symbols[:3000])
    detection = us.Detection.join([*map(equalizer.process, np.array_split(samples, 37)), equalizer.flush()])
    (index,) = detection.lock_losses
    assert 10_000 < index < 15_000
    assert detection[5000:].lock_losses == (index - 5000,)
    assert detection[:5000].lock_losses == ()
