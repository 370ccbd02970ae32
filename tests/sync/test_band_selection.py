import numpy as np
import pytest
from waveforms import generate_noise, generate_symbols, run_receiver, simulate_bursts, simulate_waveform

import unsmear as us
from unsmear.dsp.signals import CaptureSignal
from unsmear.sync.band_selection import estimate_center_frequencies


@pytest.mark.parametrize("is_real", [False, True])
def test_band_selection_rejects_a_stronger_adjacent_channel(is_real):
    tx_indices, phase_ramp = generate_symbols("qpsk", 4000), np.arange(64_000) * 2j * np.pi
    desired, interferer = (
        simulate_waveform("qpsk", data, 16, 40, carrier=0)[:64_000]
        for data in (tx_indices, generate_symbols("qpsk", 4000, 1))
    )
    wideband = desired * np.exp(0.2 * phase_ramp) + 10 * interferer * np.exp(0.29 * phase_ramp)
    wideband = np.concatenate([np.arange(999.0) ** 2, wideband.real if is_real else wideband, np.full(500, 1e6)])
    selection = {"start": 999, "count": 64_000, "shift": 199_000, "bandwidth": 85_000}
    summary = run_receiver(
        us.Capture(wideband, 1e6), reference=tx_indices, modulation="qpsk", baud=62_500, **selection
    ).summary()
    assert (summary["bit_errors"], summary["mer_db"] > 16) == (0, True)  # The interferer's noise is at -20 dB.
    assert summary["sync"]["carrier_offset_hz"] == pytest.approx(1000, abs=2)
    assert summary["sync"]["delay"] == pytest.approx(999 + 0.3 * 16, abs=4)


@pytest.mark.parametrize("offset", [0.6, -0.97, 2.3])
def test_bursts_with_a_large_cfo_are_detected_despite_a_dc_offset(offset):
    preamble = generate_symbols("qpsk", 64, seed=3)
    samples, _, frames = simulate_bursts("qpsk", preamble, 5, 400, 9.6, 18)
    samples = samples * np.exp(2j * np.pi * offset / 9.6 * np.arange(len(samples))) + 2
    result = run_receiver(samples, "ffe", preamble=preamble, modulation="qpsk", sps=9.6, frame_length=464, rate=9600)
    assert [frame.symbols.tolist() for frame in result.frames] == [frame.tolist() for frame in frames]
    assert result.sync["carrier_offset"] == pytest.approx(offset, abs=1e-3)
    assert result.sync["carrier_offset_hz"] == pytest.approx(1000 * offset, abs=1)
    assert result.summary()["mer_db"] > 17


@pytest.mark.parametrize("is_blind", [False, True])
def test_a_cfo_of_one_baud_does_not_degrade_a_continuous_signal(is_blind):
    tx_indices = generate_symbols("qpsk", 6000)
    samples = simulate_waveform("qpsk", tx_indices, 6, 18, carrier=1.02)
    result = run_receiver(samples, "ffe", reference=None if is_blind else tx_indices, modulation="qpsk", sps=6)
    assert result.sync["carrier_offset"] == pytest.approx(1.02, abs=1e-3)
    assert result.summary()["mer_db"] > 17


@pytest.mark.parametrize("sps", [2, 2.5, 4])
def test_spectral_tilt_is_not_detected_as_a_cfo(sps):
    noiseless = simulate_waveform(
        "qpsk", generate_symbols("qpsk", 500), sps, 99, carrier=0, rolloff=1, echoes=((0, 1), (0.5, 0.7j))
    )
    for seed in range(20):
        samples = noiseless + generate_noise(noiseless, 8, sps, np.random.default_rng(seed))
        assert estimate_center_frequencies(CaptureSignal(samples), sps)[0] == 0


def test_an_ambiguous_cfo_is_resolved_with_and_without_a_reference():
    tx_indices = generate_symbols("qpsk", 6000)
    samples = simulate_waveform("qpsk", tx_indices, 4, 18, carrier=0.2, rolloff=0.7)
    summary = run_receiver(samples, "ffe", reference=tx_indices, modulation="qpsk", sps=4).summary()
    assert (summary["bit_errors"], summary["sync"]["carrier_offset"]) == (0, pytest.approx(0.2, abs=1e-3))
    assert run_receiver(samples, "ffe", modulation="qpsk", sps=4).sync["carrier_offset"] == pytest.approx(0.2, abs=1e-3)


def test_a_centered_signal_is_preferred_to_a_stronger_adjacent_channel():
    desired = simulate_waveform("qpsk", generate_symbols("qpsk", 6000), 8.5, 18, carrier=0.01)
    interferer = 3 * simulate_waveform("qpsk", generate_symbols("qpsk", 6000, seed=1), 8.5, 60, carrier=2.5, seed=1)
    result = run_receiver(desired + interferer, "ffe", modulation="qpsk", sps=8.5)
    assert result.sync["carrier_offset"] == pytest.approx(0.01, abs=1e-3)
