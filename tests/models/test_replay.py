"""Models that are fitted to predictable data make as many errors as on independent data."""

import numpy as np
import pytest
from helpers import build_known_channel_equalizer, count_bit_errors, generate_prbs, run_stream

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.equalizers.automatic import search_families
from unsmear.models.replay import replay_if_predictable
from unsmear.models.training_set import TrainingSet
from unsmear.stream.normalization import Normalization

SYMBOL_COUNT = 40_000
K28_5 = np.resize([0, 0, 1, 1, 1, 1, 1, 0, 1, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0, 1], SYMBOL_COUNT)
RANDOM_BITS = np.random.default_rng(0).integers(2, size=SYMBOL_COUNT)
LEVELS = 2 * RANDOM_BITS - 1
PATTERNS = {
    "k28.5": ("nrz", 5, K28_5),
    "clock": ("nrz", 5, np.arange(SYMBOL_COUNT) % 2),
    "balanced code": ("nrz", 5, np.random.default_rng(1).permuted(np.arange(SYMBOL_COUNT).reshape(-1, 4) % 2, axis=1)),
    "period 16": ("pam4", 12, np.resize(np.random.default_rng(1).permutation(16) % 4, SYMBOL_COUNT)),
    "delayed rail": ("qpsk", 5, us.Constellation.named("qpsk").nearest(LEVELS + 1j * np.roll(LEVELS, 11))),
}


def compute_error_ratio(link, tx_symbols, equalizer):
    """Return the receiver's bit errors over those of the BCJR detector for the true channel and independent symbols."""
    samples = link.transmit(tx_symbols, seed=2)
    options = {"modulation": link.constellation, "sps": link.sps, "equalizer": equalizer, "train": 10_000}
    result = us.equalize(samples, reference=tx_symbols, **options)
    bound = run_stream(build_known_channel_equalizer(link), samples)
    return result.summary()["bit_errors"] / count_bit_errors(bound, tx_symbols, slice(10_000, None))


@pytest.mark.parametrize("equalizer", ["auto", "dfe", "volterra"])
@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_without_isi_has_the_ber_of_the_slicer(name, equalizer):
    modulation, snr_db, tx_symbols = PATTERNS[name]
    ratio = compute_error_ratio(FIRChannel(modulation, snr_db=snr_db), tx_symbols.ravel(), equalizer)
    assert ratio == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("name", ["k28.5", "balanced code", "period 16", "delayed rail"])
def test_a_pattern_with_isi_has_the_ber_of_the_known_channel_detector(name):
    modulation, snr_db, tx_symbols = PATTERNS[name]
    link = FIRChannel(modulation, [0.25, 1, 0.5], snr_db=snr_db + 2)
    assert compute_error_ratio(link, tx_symbols.ravel(), "auto") == pytest.approx(1, abs=0.15)


def test_a_wide_network_does_not_learn_prbs13():
    tx_symbols = generate_prbs((1, 2, 12, 13), SYMBOL_COUNT)
    assert compute_error_ratio(FIRChannel("nrz", snr_db=6), tx_symbols, "lre:taps=31") == pytest.approx(1, abs=0.15)


def test_a_blind_fit_gains_nothing_from_a_balanced_code():
    tx_symbols = PATTERNS["balanced code"][2].ravel()
    samples = FIRChannel("nrz", snr_db=8).transmit(tx_symbols, seed=3)
    error_count = count_bit_errors(run_stream(us.TrellisEqualizer("nrz").fit(samples), samples), tx_symbols)
    assert error_count / np.count_nonzero((samples > 0) != tx_symbols) == pytest.approx(1, abs=0.15)


def test_the_replay_has_the_channel_the_noise_and_the_symbol_probabilities():
    constellation = us.Constellation.named("pam4").with_probabilities([0.1, 0.4, 0.4, 0.1])
    rng, taps = np.random.default_rng(4), [1, 0.4, -0.2]
    tx_symbols = np.resize(rng.choice(4, 50, p=constellation.probabilities), SYMBOL_COUNT)
    samples = np.convolve(constellation.points[tx_symbols], taps)[:SYMBOL_COUNT] + rng.normal(0, 0.1, SYMBOL_COUNT)
    replay = replay_if_predictable(TrainingSet.from_samples(constellation, 1, samples, tx_symbols, Normalization()))
    assert replay_if_predictable(replay) is replay
    np.testing.assert_allclose(np.bincount(replay.labels) / SYMBOL_COUNT, constellation.probabilities, atol=0.01)
    noise = replay.samples - np.convolve(replay.tx_symbols, taps)[:SYMBOL_COUNT]
    assert noise[2:].std() == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize("is_predictable", [False, True])
def test_only_a_trellis_adapts_on_a_long_predictable_stream(is_predictable):
    tx_symbols = np.resize(np.random.default_rng(0).integers(2, size=20 if is_predictable else 3000), 3000)
    samples = us.channels.FIRChannel("nrz", [1, 0.4], snr_db=10).transmit(tx_symbols)
    candidates = search_families(
        us.Constellation.named("nrz"), 1, samples, tx_symbols, samples[:0], has_more_samples=True
    )
    adaptive = {candidate.family for candidate in candidates if candidate.equalizer.adapt}
    assert adaptive == ({"trellis"} if is_predictable else {candidate.family for candidate in candidates})
