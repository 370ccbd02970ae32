import numpy as np
import pytest
from waveforms import generate_noise, generate_symbols, run_receiver, simulate_waveform

import unsmear as us

TX_INDICES = generate_symbols("pam4", 30_000)


@pytest.mark.parametrize(
    ("sps", "ppm", "link"),
    [
        (2.37, 300, {}),
        (1.25, -1000, {}),
        (2, 1000, {"rolloff": 0.05}),
        (9.6, -40, {"carrier": 0.1}),
        (2.37, 900, {"echoes": ((0, 1), (1, 1))}),
        (2.37, -900, {"rolloff": 0.1, "echoes": ((0, 0.35), (1, 0.87), (2, 0.35))}),
        (4, 50, {"jitter": 0.5}),
    ],
)
def test_timing_recovery_is_within_half_a_db_of_a_synchronous_capture(sps, ppm, link):
    modulation = "qam16" if "carrier" in link else "pam4"
    tx_indices = generate_symbols(modulation, 30_000)
    samples = simulate_waveform(modulation, tx_indices, sps, 20, ppm=ppm, **link)
    result = run_receiver(samples, "ffe", reference=tx_indices, modulation=modulation, sps=sps, train=3000)
    assert (len(result.segments), result.summary()["sync"]["resampled"]) == (1, True)
    assert "jitter" in link or result.summary()["sync"]["clock_ppm"] == pytest.approx(ppm, abs=3)
    ideal = simulate_waveform(modulation, tx_indices, 2, 20, **{k: v for k, v in link.items() if k != "jitter"})
    synchronous = run_receiver(ideal, "ffe", reference=tx_indices, modulation=modulation, sps=2, train=3000)
    assert result.summary()["mer_db"] > synchronous.summary()["mer_db"] - 0.5


@pytest.mark.parametrize(("modulation", "carrier"), [("pam4", None), ("qam16", 0.03)])
def test_synchronization_loss_is_below_0_3_db(modulation, carrier):
    """At 16.54 dB the ideal BER is 1.0e-3, and at 16.24 dB it is 1.41e-3. The count's standard error is under 6%."""
    tx_indices = generate_symbols(modulation, 170_000)
    samples = simulate_waveform(modulation, tx_indices, 2.37, 16.54, ppm=300, carrier=carrier)
    summary = us.equalize(samples, reference=tx_indices, modulation=modulation, sps=2.37, train=10_000).summary()
    assert summary["ber"] < 1.41e-3
    assert summary["mer_db"] > 16.4
    assert (summary["start"], summary["scored"]) == (0, [10_000, 169_999])  # The last pulse is cut off.
    assert summary["sync"]["clock_ppm"] == pytest.approx(300, abs=0.5)
    assert summary["sync"]["carrier_offset"] == pytest.approx(carrier, abs=1e-6)


@pytest.mark.parametrize(("ppm", "resampled"), [(0, False), (20, True)])
def test_integer_sps_is_resampled_only_if_a_clock_offset_is_detected(ppm, resampled):
    summary = run_receiver(simulate_waveform("pam4", TX_INDICES, 3, 24, ppm=ppm), reference=TX_INDICES, sps=3).summary()
    assert (summary["sync"]["resampled"], summary["bit_errors"]) == (resampled, 0)


@pytest.mark.parametrize(("modulation", "sps", "link"), [("nrz", 2, {}), ("qpsk", 2.37, {"carrier": 0.03})])
def test_data_aided_timing_recovery_works_without_band_edges(modulation, sps, link):
    tx_indices = generate_symbols(modulation, 30_000)
    samples = simulate_waveform(
        modulation, tx_indices, sps, 16, ppm=-700, rolloff=0.1, echoes=((0, 1), (1, 2), (2, 1)), **link
    )
    corrupted_reference = np.concatenate([tx_indices[:2000], tx_indices[:1999:-1]])
    baseline, corrupted = (
        run_receiver(samples, reference=reference, modulation=modulation, sps=sps, train=2000)
        for reference in (tx_indices, corrupted_reference)
    )
    assert baseline.summary()["sync"]["clock_ppm"] == pytest.approx(-700, abs=1)
    assert baseline.summary()["ber"] < 3e-4
    np.testing.assert_array_equal(baseline.llr, corrupted.llr)


def test_a_delayed_signal_is_aligned_at_a_nonzero_reference_offset():
    reference = generate_symbols("pam4", 300_000)
    samples = np.concatenate(
        [np.zeros(50_000), simulate_waveform("pam4", reference[100_000:120_000], 2.37, 99, ppm=-500)]
    )
    samples += generate_noise(samples, 24, 2.37, np.random.default_rng(2))
    samples[30_000] = 1000  # A glitch must not trigger activity detection.
    result = run_receiver(samples, reference=reference, sps=2.37)
    assert (result.summary()["bit_errors"], result.start) == (0, pytest.approx(100_000, abs=16))


@pytest.mark.parametrize("options", [{"reference": TX_INDICES}, {"modulation": "pam4"}], ids=["reference", "blind"])
def test_a_wrong_baud_rate_raises_no_lock_error(options):
    with pytest.raises(us.NoLockError, match=r"Likely causes.* at 2\.37 samples"):
        run_receiver(simulate_waveform("pam4", TX_INDICES, 2.37, 24), sps=2.45, **options)


def test_preceding_traffic_does_not_trigger_resampling_of_a_synchronous_capture():
    samples, tx_indices = us.channels.Saleh("apsk16", snr_db=19, backoff_db=8, sps=2).simulate(40_000, seed=3)
    baseline, delayed = (
        us.equalize(values, reference=tx_indices, modulation="apsk16", sps=2, train=5000, equalizer="ffe").summary()
        for values in (samples, np.concatenate([samples[-400:][::-1], samples]))
    )
    assert not delayed["sync"]["resampled"]
    assert delayed["bit_errors"] < 1.1 * baseline["bit_errors"] + 10
