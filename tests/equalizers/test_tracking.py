"""Decision-directed tracking of time-varying channels."""

import logging

import numpy as np
import pytest
from helpers import (
    assert_no_more_errors,
    build_known_channel_equalizer,
    count_bit_errors,
    mask_after_training,
    run_stream,
)

import unsmear as us
from unsmear.channels import NMP, DriftingChannel, FIRChannel, RayleighChannel
from unsmear.equalizers.table import parse_equalizer

TRAINING_LENGTH = 3000


@pytest.fixture(params=["ffe", "dfe:rule=rls", "volterra", "lre", "fnm", "trellis"])
def name(request):
    return request.param


def create_equalizer(name, link, adapt):
    equalizer = parse_equalizer(name, link.constellation, link.sps, None)
    equalizer.adapt = adapt
    return equalizer


def count_errors(name, link, samples, tx_symbols, adapt):
    return count_bit_errors(
        run_stream(
            create_equalizer(name, link, adapt).fit(samples[:TRAINING_LENGTH], tx_symbols[:TRAINING_LENGTH]), samples
        ),
        tx_symbols,
    )


def test_trellis_tracks_drift_close_to_the_known_channel_detector():
    link = DriftingChannel(NMP("pam4", snr_db=24), drift=0.2, symbols=100_000)
    samples, tx_symbols = link.simulate(100_000, seed=1)
    known_channel_errors = 0
    for start in range(TRAINING_LENGTH, 100_000, 500):
        means, span = NMP("pam4", taps=link.taps_at(start + 250), snr_db=24).means, slice(start - 50, start + 550)
        known_detector = us.TrellisEqualizer.from_channel("pam4", means, link.channel.variance)
        known_channel_errors += count_bit_errors(
            run_stream(known_detector, samples[span]), tx_symbols[span], slice(50, 550)
        )
    assert 100 < count_errors("trellis", link, samples, tx_symbols, adapt=True) < 1.5 * known_channel_errors
    assert count_errors("trellis", link, samples, tx_symbols, adapt=False) > 10 * known_channel_errors


@pytest.mark.parametrize("change", ["gain", "offset", "channel"])
def test_slow_changes_are_tracked(name, change):
    channel = FIRChannel("pam4", [0.12, 1, 0.2], snr_db=19)
    link = DriftingChannel(channel, drift=[0, 0, 1.5] if change == "channel" else 0, symbols=200_000)
    samples, tx_symbols = link.simulate(200_000, seed=2)
    ramp = np.linspace(0, 0.3, len(samples))
    samples = samples * (1 + ramp * (change == "gain")) + ramp * (change == "offset")
    assert (
        count_errors(name, link, samples, tx_symbols, adapt=True)
        < count_errors(name, link, samples, tx_symbols, adapt=False) / 2
    )


def test_phase_drift_is_tracked(name):
    link = FIRChannel("qpsk", [0.2j, 0.8 - 0.6j, -0.1 + 0.3j], snr_db=12)
    samples, tx_symbols = link.simulate(100_000, seed=3)
    rotated = samples * np.exp(1j * (np.arange(100_000) / 100_000) ** 2)
    baseline = count_errors(name, link, samples, tx_symbols, adapt=False)
    assert_no_more_errors(count_errors(name, link, rotated, tx_symbols, adapt=True), baseline, 1.5)


def test_fit_estimates_the_cfo(name):
    static_link, cfo_link = (
        FIRChannel("qam16", [0.3j, 0.8 - 0.6j, -0.2 + 0.3j], snr_db=19, carrier=cfo) for cfo in (0, 2e-3)
    )
    baseline = count_errors(name, static_link, *static_link.simulate(40_000, seed=4), adapt=True)
    assert_no_more_errors(count_errors(name, cfo_link, *cfo_link.simulate(40_000, seed=4), adapt=True), baseline, 1.3)


@pytest.mark.parametrize("rule", ["lms", "nlms", "rls"])
def test_pll_prevents_excess_mse_from_a_cfo(rule):
    mses = []
    for carrier in (0, 1e-3):
        link = FIRChannel("qam16", [0.3j, 0.8 - 0.6j, -0.2 + 0.3j], snr_db=22, carrier=carrier)
        samples, tx_symbols = link.simulate(30_000, seed=5)
        outputs = run_stream(
            us.LinearEqualizer("qam16", rule=rule, adapt=True), samples, mask_after_training(tx_symbols, 3000)
        ).equalized
        mses.append(np.mean(np.abs(outputs - link.constellation.points[tx_symbols])[10_000:-20] ** 2))
    assert 10 * np.log10(mses[1] / mses[0]) < 0.1


@pytest.mark.parametrize("name", ["dfe:taps=9,feedback=2", "trellis:memory=1"])
def test_fading_is_tracked(name):
    link = RayleighChannel("qpsk", [1, 0.3], snr_db=22, doppler=1e-5, k_factor=2)
    samples, tx_symbols = link.simulate(100_000, seed=6)
    assert (
        count_errors(name, link, samples, tx_symbols, adapt=True)
        < count_errors(name, link, samples, tx_symbols, adapt=False) / 20
    )


def test_lost_lock_is_reported_and_known_symbols_restore_it(name, caplog):
    old_link, new_link = FIRChannel("pam4", [0.1, 1, 0.3], snr_db=24), FIRChannel("pam4", [-0.2, -1, 0.4], snr_db=24)
    equalizer = create_equalizer(name, old_link, adapt=True).fit(*old_link.simulate(TRAINING_LENGTH))
    equalizer.process(old_link.simulate(5000, seed=7)[0])
    assert equalizer.locked
    with caplog.at_level(logging.WARNING, "unsmear"):
        equalizer.process(np.random.default_rng(8).normal(size=5000))
    assert not equalizer.locked
    assert "lost lock" in caplog.text
    samples, tx_symbols = new_link.simulate(30_000, seed=9)
    symbols = run_stream(equalizer, samples, mask_after_training(tx_symbols, 10_000)).symbols[-20_000:]
    assert equalizer.locked
    assert np.mean(symbols != tx_symbols[10_000:]) < (0.01 if name == "lre" else 1e-3)


@pytest.mark.parametrize("name", ["dfe", "volterra", "trellis"])
@pytest.mark.parametrize(("modulation", "snr_db"), [("apsk16", 10), ("qam16", 11), ("8psk", 9), ("pam8", 14)])
def test_adaptation_does_not_diverge_at_a_high_error_rate(name, modulation, snr_db):
    link = FIRChannel(modulation, [1, 0.1], snr_db=snr_db)
    samples, tx_symbols = link.simulate(150_000, seed=11)
    assert count_errors(name, link, samples, tx_symbols, adapt=True) < 1.1 * count_errors(
        name, link, samples, tx_symbols, adapt=False
    )


def test_tracking_adds_few_errors_on_a_static_channel(name):
    link = FIRChannel("pam4", [0.12, 1, 0.3], snr_db=16)
    samples, tx_symbols = link.simulate(100_000, seed=10)
    frozen_errors = count_errors(name, link, samples, tx_symbols, adapt=False)
    assert frozen_errors > count_bit_errors(run_stream(build_known_channel_equalizer(link), samples), tx_symbols) * 0.95
    assert_no_more_errors(count_errors(name, link, samples, tx_symbols, adapt=True), frozen_errors, 1.1)
