"""Error rates and model selection of the fitted trellis equalizer."""

import numpy as np
import pytest
from helpers import assert_no_more_errors, build_known_channel_equalizer, count_bit_errors, run_stream

import unsmear as us
from unsmear.channels import NMP, FIRChannel


def equalize_link(link, symbol_count, train, seed=1, transform=lambda samples: samples, **options):
    samples, tx_symbols = link.simulate(symbol_count, seed=seed)
    arguments = {"reference": tx_symbols, "modulation": link.constellation, "sps": link.sps, "train": train}
    return us.equalize(transform(samples), **arguments, **options)


@pytest.mark.parametrize(("modulation", "snr_db"), [("bpsk", 12), ("pam4", 24)])
def test_300_training_symbols_approach_the_known_channel_detector(modulation, snr_db):
    link = NMP(modulation, snr_db=snr_db)
    samples, tx_symbols = link.simulate(200_000, seed=1)
    known_channel_errors = count_bit_errors(
        run_stream(build_known_channel_equalizer(link), samples), tx_symbols, slice(300, None)
    )
    assert equalize_link(link, 200_000, 300).summary()["bit_errors"] <= 1.1 * known_channel_errors + 3


@pytest.mark.parametrize("seed", [1, 3, 5, 7])
def test_cubic_term_that_only_compresses_noise_is_not_selected(seed):
    link = FIRChannel("bpsk", [0.91, 0.37, -0.2], polynomial=(1, 0.05), snr_db=10)
    samples, tx_symbols = link.simulate(100_000, seed=100)
    errors = count_bit_errors(
        run_stream(us.TrellisEqualizer("bpsk").fit(*link.simulate(4000, seed=seed)), samples), tx_symbols
    )
    assert errors < 1.25 * count_bit_errors(run_stream(build_known_channel_equalizer(link), samples), tx_symbols)


@pytest.mark.parametrize(("modulation", "snr_db"), [("bpsk", 12), ("pam4", 24)])
def test_2000_training_symbols_approach_the_known_channel_detector(modulation, snr_db):
    channel, errors = NMP(modulation, snr_db=snr_db), np.zeros(2)
    for seed in range(10):
        samples, tx_symbols = channel.simulate(200_000, seed=seed)
        equalizers = (
            us.TrellisEqualizer(modulation).fit(samples[:2000], tx_symbols[:2000]),
            build_known_channel_equalizer(channel),
        )
        errors += [
            count_bit_errors(run_stream(equalizer, samples), tx_symbols, slice(2000, None)) for equalizer in equalizers
        ]
    assert errors[0] <= 1.2 * errors[1]


@pytest.mark.parametrize("shorten", [False, True])
@pytest.mark.parametrize("modulation", ["bpsk", "pam4", "qpsk"])
@pytest.mark.parametrize("taps", [[1], [1, 0.5], [0.3, 1, 0.4], [1, 0, 0, 0.5]])
def test_order_selection_finds_the_channel_memory(taps, modulation, shorten):
    channel = FIRChannel(modulation, taps, snr_db=15, polynomial=(1, 0.1))
    equalizer = us.TrellisEqualizer(modulation, shorten=shorten).fit(*channel.simulate(2000, seed=1))
    assert equalizer.memory == len(taps) - 1


def test_shortening_filter_fits_a_long_channel_to_the_trellis():
    channel = FIRChannel("pam4", np.concatenate([[0.3, 1], 0.8 ** np.arange(1, 20)]), snr_db=26)
    samples, tx_symbols = channel.simulate(40_000, seed=2)
    shortened_errors, unshortened_errors = (
        count_bit_errors(
            run_stream(
                us.TrellisEqualizer("pam4", memory=2, shorten=shorten).fit(samples[:5000], tx_symbols[:5000]), samples
            ),
            tx_symbols,
        )
        for shorten in (True, False)
    )
    assert shortened_errors < 40
    assert unshortened_errors > 4000


def test_unlabeled_samples_compensate_for_short_training():
    channel, errors = NMP("pam4", snr_db=22), np.zeros(3)
    for seed in range(6):
        samples, tx_symbols = channel.simulate(60_000, seed=seed)
        fits = [
            us.TrellisEqualizer("pam4").fit(samples[:120], tx_symbols[:120], unlabelled=payload)
            for payload in (None, samples[120:])
        ]
        errors += [
            count_bit_errors(run_stream(equalizer, samples), tx_symbols)
            for equalizer in (*fits, build_known_channel_equalizer(channel))
        ]
    assert errors[1] < 1.05 * errors[2] < errors[0]


def test_adaptation_tracks_a_slow_gain_drift():
    channel = FIRChannel("pam4", [1, 0.4], snr_db=20)
    samples, tx_symbols = channel.simulate(100_000, seed=3)
    drifting = samples * np.linspace(1, 1.4, len(samples))
    frozen, tracking = (
        run_stream(us.TrellisEqualizer("pam4", adapt=adapt).fit(samples[:2000], tx_symbols[:2000]), drifting)
        for adapt in (False, True)
    )
    assert count_bit_errors(frozen, tx_symbols) > 1000
    assert_no_more_errors(
        count_bit_errors(tracking, tx_symbols),
        count_bit_errors(run_stream(build_known_channel_equalizer(channel), samples), tx_symbols),
        2,
    )


@pytest.mark.parametrize(
    ("create_equalizer", "message"),
    [
        (lambda: us.TrellisEqualizer("pam4", memory=7), "too large"),
        (lambda: us.TrellisEqualizer("pam4", memory=10**6), "too large"),
        (lambda: us.TrellisEqualizer("pam4", memory=-1), "an integer"),
        (lambda: us.TrellisEqualizer("pam4", sps=1.5), "an integer"),
        (lambda: us.TrellisEqualizer("pam4", algorithm="sova"), "bcjr, viterbi"),
        (lambda: us.TrellisEqualizer("pam65"), "unknown modulation"),
        (lambda: us.TrellisEqualizer.from_channel("pam4", np.ones(15), 1), "patterns"),
        (lambda: us.TrellisEqualizer.from_channel("pam4", np.arange(16), -1), "negative"),
    ],
)
def test_invalid_settings_are_rejected(create_equalizer, message):
    with pytest.raises(us.InputError, match=message):
        create_equalizer()
