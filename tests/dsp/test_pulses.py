import numpy as np
import pytest

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.experiments.papers.links import build_lre_link

TX_INDICES = np.random.default_rng(1).integers(2, size=400)

LEVELS = 2.0 * TX_INDICES - 1


def compute_raised_cosine_waveform(times, rolloff):
    """Return the closed-form waveform at `times`, in symbols, from the lags t to each symbol."""
    t = times[:, None] - np.arange(len(LEVELS))
    return np.sinc(t) * np.cos(np.pi * rolloff * t) / (1 - (2 * rolloff * t) ** 2) @ LEVELS


def test_raised_cosine_pulses_match_the_closed_form_and_have_no_isi():
    waveform = FIRChannel("bpsk", snr_db=0, sps=8, pulse="rc", rolloff=0.3).noiseless(TX_INDICES)
    np.testing.assert_allclose(waveform, compute_raised_cosine_waveform(np.arange(3200) / 8, 0.3), atol=2e-3)
    np.testing.assert_allclose(waveform[::8], LEVELS, atol=1e-6)


def test_rrc_pulses_are_orthogonal_at_integer_symbol_lags():
    pulse = FIRChannel("bpsk", snr_db=0, sps=4, pulse="rrc").taps
    autocorrelation = np.correlate(pulse, pulse, "full")[len(pulse) - 1 :: 4]
    assert np.abs(autocorrelation[1:]).max() < 1e-3 * autocorrelation[0]


def test_rectangular_pulses_hold_each_symbol():
    waveform = FIRChannel("bpsk", snr_db=0, sps=3, pulse="rectangular").noiseless(TX_INDICES)
    np.testing.assert_array_equal(waveform, np.repeat(LEVELS, 3))


def test_lre_link_applies_pulse_shaping_multipath_cubic_distortion_and_noise_in_order():
    link, indices = build_lre_link(10), np.arange(3200)
    linear = sum(
        gain * compute_raised_cosine_waveform((indices - lag) / 8, 0.35) for lag, gain in ((0, 1), (6, 0.5), (16, 0.25))
    )
    noiseless = link.noiseless(TX_INDICES)
    np.testing.assert_allclose(noiseless, linear + 0.5 * linear**3, atol=0.01)
    assert noiseless.var() / np.var(link.transmit(TX_INDICES) - noiseless) == pytest.approx(10, rel=0.2)


def test_an_unknown_pulse_raises_input_error():
    with pytest.raises(us.InputError, match="pulse"):
        FIRChannel("bpsk", snr_db=0, sps=2, pulse="gaussian")
