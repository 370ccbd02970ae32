import numpy as np
import pytest
from waveforms import generate_symbols, run_receiver, simulate_waveform

import unsmear as us
from unsmear.dsp.resampling import ResamplerStage
from unsmear.dsp.signals import CaptureSignal

SYMBOL_COUNT = 12_000


def count_blind_errors(result, tx_indices):
    """Return the symbol error count for the best phase ambiguity and small delay, excluding the ends."""
    constellation, length = result.constellation, len(tx_indices) - 40
    return min(
        np.count_nonzero(
            constellation.compute_permutation(rotation)[result.symbols[20 + delay :][:length]] != tx_indices[20:-20]
        )
        for rotation in constellation.symmetries
        for delay in range(-3, 4)
    )


@pytest.mark.parametrize(("modulation", "snr_db", "linewidth"), [("qpsk", 9, 1e-4), ("qam16", 17, 1e-4)])
def test_phase_noise_leaves_the_llrs_calibrated(modulation, snr_db, linewidth):
    tx_indices = generate_symbols(modulation, 150_000, seed=1)
    samples = simulate_waveform(modulation, tx_indices, 2, snr_db, carrier=0.02, linewidth=linewidth)
    summary = run_receiver(samples, "ffe", reference=tx_indices, modulation=modulation, sps=2, train=10_000).summary()
    assert summary["bit_errors"] > 500
    assert summary["estimated_ber"] == pytest.approx(summary["ber"], rel=0.18)  # 4 standard deviations of the count.
    assert summary["mer_db"] < snr_db - 0.1  # Tracking phase noise has an SNR penalty.


@pytest.mark.parametrize(
    ("modulation", "snr_db", "link"),
    [
        ("bpsk", 11, {"carrier": -0.1, "linewidth": 1e-4}),
        ("qpsk", 15, {"carrier": 0.1, "linewidth": 4e-4}),
        ("8psk", 20, {"carrier": 0.09}),
        ("qam16", 22, {"carrier": -0.05, "linewidth": 1e-4}),
        ("qam16", 26, {"carrier": 0.07, "echoes": ((0, 1), (0.8, 0.6j), (2.2, 0.3))}),
        ("apsk16", 23, {"carrier": 0.09}),
        ("qam64", 28, {"carrier": -0.08, "linewidth": 1e-5}),
    ],
)
@pytest.mark.parametrize("mode", ["reference", "conjugated", "blind"])
def test_carrier_recovery_tracks_cfo_and_phase_noise(modulation, snr_db, link, mode):
    tx_indices, sign = generate_symbols(modulation, SYMBOL_COUNT), -1 if mode == "conjugated" else 1
    samples = simulate_waveform(modulation, tx_indices, 2, snr_db, **link)
    options = {} if mode == "blind" else {"reference": tx_indices, "train": 1000}
    result = run_receiver(samples.conj() if sign < 0 else samples, modulation=modulation, sps=2, **options)
    sync = result.summary()["sync"]
    assert count_blind_errors(result, tx_indices) <= 2
    assert sync["carrier_offset"] == pytest.approx(sign * link["carrier"], abs=3e-4)
    if mode == "blind":
        assert (sync["cycle_slips"], sync["rotation_deg"], bool(sync["unresolved"])) == (None, None, True)
    else:
        assert (result.start, len(result.errors) <= 2, sync["cycle_slips"]) == (0, True, 0)
        assert sync["conjugated"] == (sign < 0 and modulation != "bpsk")


def test_derotation_adds_no_out_of_band_power():
    """An equalizer would amplify such power at frequencies that have no noise."""
    tx_indices = generate_symbols("qpsk", 6000)
    samples = simulate_waveform("qpsk", tx_indices, 4, 18, carrier=0.01, linewidth=1e-4)
    filtered = ResamplerStage.from_step(CaptureSignal(samples), 1, bandwidth=0.4)[:]
    wideband, narrowband = (
        run_receiver(values, "ffe", reference=tx_indices, modulation="qpsk", sps=4).summary()
        for values in (samples, filtered)
    )
    assert narrowband["mer_db"] == pytest.approx(wideband["mer_db"], abs=0.3)


def test_cycle_slips_and_their_bit_errors_are_counted():
    tx_indices = generate_symbols("qpsk", SYMBOL_COUNT)
    samples = simulate_waveform("qpsk", tx_indices, 2, 20, carrier=0.01)
    samples[2 * 6000 : 2 * 9000] *= 1j
    summary = run_receiver(samples, reference=tx_indices, modulation="qpsk", sps=2, train=2000).summary()
    assert (summary["sync"]["cycle_slips"], summary["bit_errors"]) == (2, pytest.approx(3000, abs=20))
    assert "slipped 2 times" in summary["warnings"][0]


@pytest.mark.parametrize("drift", ["from the start", "late"])
def test_carrier_recovery_tracks_frequency_drift(drift):
    tx_indices, times = generate_symbols("qam16", 80_000), np.arange(80_000)
    cycles = 1e-8 * times**2 if drift == "from the start" else 1e-10 * np.maximum(times - 30_000, 0) ** 2
    samples = us.channels.FIRChannel("qam16", [1, 0.3j], snr_db=26).transmit(tx_indices) * np.exp(2j * np.pi * cycles)
    assert run_receiver(samples, reference=tx_indices, modulation="qam16", train=2000).summary()["bit_errors"] == 0


def test_synchronization_is_independent_of_the_scored_reference():
    tx_indices = generate_symbols("qam16", SYMBOL_COUNT)
    samples = simulate_waveform("qam16", tx_indices, 2.37, 16, ppm=300, carrier=0.04, linewidth=2e-5)
    corrupted_reference = np.concatenate([tx_indices[:2000], generate_symbols("qam16", SYMBOL_COUNT - 2000, seed=1)])
    baseline, corrupted = (
        run_receiver(samples, reference=reference, modulation="qam16", sps=2.37, train=2000)
        for reference in (tx_indices, corrupted_reference)
    )
    np.testing.assert_array_equal(baseline.llr, corrupted.llr)
    assert corrupted.summary()["ber"] > 0.45


@pytest.mark.parametrize(
    "options", [{}, {"reference": generate_symbols("qpsk", SYMBOL_COUNT)}], ids=["blind", "reference"]
)
def test_complex_noise_raises_no_lock_error(options):
    with pytest.raises(us.NoLockError):
        run_receiver(
            np.random.default_rng(5).normal(size=4 * SYMBOL_COUNT).view(complex), modulation="qpsk", sps=2, **options
        )
