"""Blind EM training: BER against data-aided training, order selection, LLR calibration and lock detection."""

import numpy as np
import pytest
from helpers import assert_no_more_errors, find_best_llr_scale, run_stream
from scipy import signal

import unsmear as us
from unsmear.channels import NMP, FIRChannel
from unsmear.experiments.papers.scoring import measure_ber, measure_blind_ber

LINKS = {
    "nmp-bpsk": NMP("bpsk", snr_db=12),
    "nmp-pam4": NMP("pam4", snr_db=22),
    "qpsk": FIRChannel("qpsk", [0.4j, 0.8 - 0.6j, -0.3 + 0.3j], snr_db=10),
    "8psk": FIRChannel("8psk", [0.6 + 0.8j, 0.4], snr_db=15),
    "qam16": FIRChannel("qam16", [0.15j, 0.8 + 0.6j, 0.3], snr_db=17),
    "real-on-complex": FIRChannel("bpsk", [0.3j, 0.6 + 0.8j, -0.4], snr_db=5),
    "2-sps": FIRChannel("pam4", [0.2, 0.6, 1, 0.7, 0.1, -0.2], snr_db=13, sps=2),
    "long": FIRChannel("pam4", [0.1, -0.15, 1, 0.3, 0, 0.15, -0.1, 0, 0.1], snr_db=17),
}


def assert_blind_matches_data_aided(equalizer_class, link, max_error_ratio):
    (samples, sent), test_block = link.simulate(5000, seed=3), link.simulate(50_000, seed=4)
    bit_count = 50_000 * link.constellation.bits_per_symbol
    data_aided_errors = bit_count * measure_ber(
        equalizer_class(link.constellation, sps=link.sps).fit(samples, sent), *test_block
    )
    assert data_aided_errors > 20
    assert_no_more_errors(
        bit_count * measure_blind_ber(equalizer_class(link.constellation, sps=link.sps).fit(samples), *test_block),
        data_aided_errors,
        max_error_ratio,
    )


@pytest.mark.parametrize("name", LINKS)
def test_blind_trellis_matches_data_aided_ber(name):
    assert_blind_matches_data_aided(us.TrellisEqualizer, LINKS[name], 1.3)


@pytest.mark.parametrize("name", ["nmp-bpsk", "qpsk", "2-sps"])
@pytest.mark.parametrize("equalizer_class", [us.FNMEqualizer, us.LREEqualizer])
def test_blind_symbolwise_equalizers_are_as_good_as_trained(equalizer_class, name):
    assert_blind_matches_data_aided(equalizer_class, LINKS[name], 1.5)


@pytest.mark.parametrize("taps", [[1], [1, 0.6], [0.3482, 0.8704, 0.3482], [1, 0, 0, 0.5]], ids=str)
def test_the_order_is_chosen_blind(taps):
    samples = FIRChannel("bpsk", taps, polynomial=(1, -0.2), snr_db=12).simulate(4000, seed=5)[0]
    assert us.TrellisEqualizer("bpsk", shorten=False).fit(30 * samples - 500).memory == len(taps) - 1


def test_blind_llrs_are_calibrated():
    link = FIRChannel("pam4", [1, 0.5, 0.2], polynomial=(1, 0.1), snr_db=14)  # The main tap is first, and positive.
    samples, sent = link.simulate(60_000, seed=6)
    detection = run_stream(us.TrellisEqualizer("pam4").fit(link.simulate(8000, seed=7)[0]), samples)
    assert 0.9 <= find_best_llr_scale(detection.llr, sent, link.constellation) <= 1.1


NOISE_GENERATORS = {
    "white": lambda rng: rng.normal(size=3000),
    "colored": lambda rng: signal.lfilter([1, 0.5], [1, -0.7], rng.normal(size=3000)),
    "heavy-tailed": lambda rng: rng.laplace(size=3000),
    "uniform": lambda rng: rng.uniform(size=3000),
}


@pytest.mark.parametrize("noise_type", NOISE_GENERATORS)
@pytest.mark.parametrize("modulation", ["bpsk", "pam4", "qpsk"])
def test_noise_gives_no_lock(modulation, noise_type):
    rng = np.random.default_rng(8)
    noise = NOISE_GENERATORS[noise_type](rng) + (1j * NOISE_GENERATORS[noise_type](rng) if modulation == "qpsk" else 0)
    with pytest.raises(us.NoLockError, match="no lock"):
        us.TrellisEqualizer(modulation).fit(noise)


def test_too_few_symbols_raise_input_error():
    with pytest.raises(us.InputError, match="too few symbols"):
        us.TrellisEqualizer("bpsk").fit(LINKS["nmp-bpsk"].simulate(100)[0])
