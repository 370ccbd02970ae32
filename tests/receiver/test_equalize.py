import json

import numpy as np
import pytest

import unsmear as us
from unsmear.channels import NMP, FIRChannel

LINK = FIRChannel("pam4", [0.2, 1, 0.4], snr_db=19)

HIGH_SNR_LINK = FIRChannel("pam4", [0.2, 1, 0.4], snr_db=32)


def read_expected_symbols(result, reference):
    return reference[(result.start + np.arange(len(result.symbols))) % len(reference)]


def test_summary_matches_independent_error_counts():
    samples, tx_symbols = NMP("pam4", snr_db=20).simulate(60_000, seed=1)
    result = us.equalize(samples, reference=2 * tx_symbols - 3)
    summary = json.loads(json.dumps(result.summary(), allow_nan=False))
    start, stop = summary["scored"]
    assert summary["trained"] == [0, start] == [0, int(0.3 * stop)]
    assert (summary["symbols"], result.start, stop) == (60_000, 0, 59_999)
    bits = result.constellation.labels[tx_symbols[start:stop]]
    assert summary["bit_errors"] == np.count_nonzero(result.bits[start:stop] != bits) > 100
    assert summary["ber"] == summary["bit_errors"] / bits.size
    assert summary["ber_interval"][0] < summary["ber"] < summary["ber_interval"][1]
    np.testing.assert_array_equal(result.errors, start + np.flatnonzero((result.symbols != tx_symbols)[start:stop]))
    loss = np.log2(1 + np.exp(-(1 - 2.0 * bits) * result.llr[start:stop])).sum(axis=1).mean()
    assert (summary["gmi"], summary["ngmi"]) == pytest.approx((2 - loss, 1 - loss / 2), abs=1e-5)
    assert summary["estimated_ber"] == pytest.approx(summary["ber"], rel=0.3)
    assert (summary["model"]["kind"], summary["model"]["memory"], summary["warnings"]) == ("trellis", 2, [])


def test_equalized_is_unbiased_and_gives_the_snr():
    samples, tx_symbols = FIRChannel("qam16", [2j], snr_db=12).simulate(40_000, seed=2)
    result = us.equalize(samples + 3, reference=tx_symbols, modulation="qam16")
    points = result.constellation.points[tx_symbols]
    assert np.vdot(points, result.equalized) / np.vdot(points, points) == pytest.approx(1, abs=0.01)
    assert result.summary()["mer_db"] == pytest.approx(12, abs=0.15)
    assert result.summary()["sync"]["rotation_deg"] == pytest.approx(90, abs=1)


@pytest.mark.parametrize("sps", [1, 3])
@pytest.mark.parametrize("lead", [0, 7, 5000, 300_000])
@pytest.mark.parametrize("tail", [0, 2, 3000])
def test_aligns_a_non_repeating_reference(lead, tail, sps):
    rng = np.random.default_rng(lead + tail)
    tx_symbols = rng.integers(4, size=8000)
    noiseless = np.convolve(HIGH_SNR_LINK.constellation.points[tx_symbols], HIGH_SNR_LINK.taps)
    noiseless = np.concatenate([np.zeros(lead), noiseless, np.zeros(tail)])[: lead + 8000 + tail].repeat(sps)
    result = us.equalize(
        -noiseless + rng.normal(0, 0.02, len(noiseless)), reference=tx_symbols, modulation="pam4", sps=sps
    )
    summary = result.summary()
    assert (result.start, summary["sync"]["inverted"], summary["sync"]["repeats"]) == (0, True, False)
    assert summary["sync"]["delay"] // sps == lead + 1
    assert (len(result.symbols), summary["bit_errors"]) == (8000, 0)
    assert summary["scored"][1] >= (7999 if tail else 7998)  # With no tail, the last pulses are cut off.


@pytest.mark.parametrize(("period", "start"), [(127, 50), (1000, 1), (8191, 8000), (30_000, 25_000), (10**6, 654_321)])
def test_aligns_a_repeating_reference_at_any_phase(period, start):
    reference = np.random.default_rng(period).integers(4, size=period)
    samples = HIGH_SNR_LINK.transmit(np.resize(np.roll(reference, 10 - start), 20_010))[10:]
    result = us.equalize(samples, reference=reference, modulation="pam4")
    assert len(result.symbols) > 19_900
    np.testing.assert_array_equal(result.symbols[2:], read_expected_symbols(result, reference)[2:])
    assert result.summary()["bit_errors"] == 0


@pytest.mark.parametrize(
    "taps", [[1, 0.6, 0.3], [0.35, 0.87, 0.35], 0.7 ** np.arange(12)], ids=["min", "mixed", "long"]
)
def test_postcursor_isi_after_the_last_symbol_causes_no_errors(taps):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        tx_symbols = rng.integers(4, size=3000)
        samples = np.convolve(HIGH_SNR_LINK.constellation.points[tx_symbols], taps)
        result = us.equalize(samples + rng.normal(0, 0.03, len(samples)), reference=tx_symbols)
        np.testing.assert_array_equal(result.symbols, tx_symbols)


def test_spectral_inversion_is_corrected():
    link = FIRChannel("8psk", [0.3j, 1 - 1j, 0.4], snr_db=25)
    samples, tx_symbols = link.simulate(6000, seed=3)
    summary = us.equalize(samples.conj(), reference=link.constellation.points[tx_symbols]).summary()
    assert (summary["bit_errors"], summary["sync"]["conjugated"], summary["modulation"]) == (0, True, "psk8")


@pytest.mark.parametrize("change", ["shuffle", "invert", "shift", "copy the training"])
@pytest.mark.parametrize("is_circular", [False, True])
def test_scored_reference_symbols_do_not_affect_decisions(change, is_circular):
    samples, tx_symbols = LINK.simulate(20_000, seed=4)
    samples = np.roll(samples, 9) if is_circular else samples
    scored = tx_symbols[3000:]
    changes = {"shuffle": np.sort(scored), "invert": 3 - scored, "shift": np.roll(scored, 5)}
    other_data = np.concatenate([tx_symbols[:3000], changes.get(change, np.resize(tx_symbols[:3000], 17_000))])
    original, modified = (
        us.equalize(samples, reference=reference, modulation="pam4", train=3000)
        for reference in (tx_symbols, other_data)
    )
    np.testing.assert_array_equal(original.llr, modified.llr)
    np.testing.assert_array_equal(original.equalized, modified.equalized)
    summary = modified.summary()
    assert summary["slips"] == 1 if change == "shift" else summary["ber"] > 0.3 and summary["warnings"]


@pytest.mark.parametrize("fault", ["slip", "dropout"])
def test_slips_and_dropouts_are_reported_and_not_counted_as_errors(fault):
    samples, tx_symbols = HIGH_SNR_LINK.simulate(20_000, seed=5)
    samples = np.delete(samples, 15_000) if fault == "slip" else np.where(np.arange(20_000) < 15_000, samples, 0)
    summary = us.equalize(samples, reference=tx_symbols).summary()
    assert (summary["bit_errors"] <= 4, summary["mismatches"]) == (True, [])
    expected = (1, 0) if fault == "slip" else (0, pytest.approx(5000, abs=16))
    assert (summary["slips"], summary["erased_symbols"]) == expected


def test_a_drifting_clock_at_one_sample_per_symbol_is_reported_as_slips():
    samples, tx_symbols = LINK.simulate(20_000, seed=0)
    time = np.arange(20_000)
    summary = us.equalize(np.interp(time * 1.001, time, samples), reference=tx_symbols, equalizer="ffe").summary()
    assert summary["slips"] >= 10
    assert summary["ber"] > 0.05  # The errors at each poor sampling phase are counted, not erased.


def test_mismatch_warning_gives_the_ber_outside_the_mismatch():
    samples, tx_symbols = LINK.simulate(40_000, seed=5)
    samples[30_000:] = LINK.simulate(10_000, seed=6)[0]
    result = us.equalize(samples, reference=tx_symbols, equalizer="ffe")
    ber_before_mismatch = np.mean(
        (result.bits[:30_000] != result.constellation.labels[tx_symbols[:30_000]])[result.scored.start :]
    )
    (warning,) = result.summary()["warnings"]
    assert float(warning.partition("elsewhere the BER is ")[2]) == pytest.approx(ber_before_mismatch, rel=0.1)
    assert ber_before_mismatch > 1e-3


def test_slip_too_brief_to_locate_still_warns():
    samples, tx_symbols = HIGH_SNR_LINK.simulate(20_000, seed=5)
    samples[15_000:15_060] = samples[15_001:15_061].copy()
    summary = us.equalize(samples, reference=tx_symbols, equalizer="ffe").summary()
    assert not summary["mismatches"]
    assert "brief slips" in summary["warnings"][0]


def test_lost_lock_is_in_the_summary_and_not_the_log(caplog):
    samples, tx_symbols = HIGH_SNR_LINK.simulate(30_000, seed=5)
    samples[20_000:25_000] = np.random.default_rng(0).normal(size=5000)
    result = us.equalize(samples, reference=tx_symbols, equalizer="trellis:adapt=true", start=1000)
    first, second = result.summary()["segments"]
    assert (first["stop_sample"], second["start_sample"]) == pytest.approx((20_000, 25_000), abs=16)
    assert first["end_reason"] == "signal_lost"
    assert "lost lock" not in caplog.text


@pytest.mark.parametrize("is_transposed", [False, True])
def test_reference_accepts_a_bit_matrix(is_transposed):
    samples, tx_symbols = HIGH_SNR_LINK.simulate(3000, seed=1)
    bits = HIGH_SNR_LINK.constellation.labels[tx_symbols]
    result = us.equalize(samples, reference=bits.T if is_transposed else bits, modulation="pam4", equalizer="dfe")
    np.testing.assert_array_equal(result.bits[5:-1], bits[5:-1])
    assert not result.summary()["warnings"]
    with pytest.raises(us.InputError, match="a modulation of 2 bits"):
        us.equalize(samples, reference=bits)


def test_low_snr_link_locks_without_warnings():
    samples, tx_symbols = FIRChannel("bpsk", snr_db=-10).simulate(30_000, seed=6)
    summary = us.equalize(samples, reference=tx_symbols).summary()
    assert summary["ber"] == pytest.approx(0.376, abs=0.015)
    assert not summary["warnings"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", ["noise", "silence", "other symbols", "wrong sps"])
def test_capture_without_the_reference_raises_no_lock(fault, seed):
    samples, tx_symbols = LINK.simulate(20_000, seed=seed)
    samples = {
        "noise": np.random.default_rng(seed + 99).normal(size=20_000),
        "silence": np.zeros(20_000),
        "other symbols": LINK.simulate(20_000, seed=seed + 99)[0],
        "wrong sps": samples.repeat(2),
    }[fault]
    with pytest.raises(us.NoLockError, match=r"no lock.*Likely causes"):
        us.equalize(samples, reference=tx_symbols)


def test_equalizer_object_and_custom_bit_labels_are_used():
    binary_pam4 = us.Constellation([-3, -1, 1, 3], [0, 1, 2, 3])
    samples, tx_symbols = HIGH_SNR_LINK.simulate(5000, seed=8)
    equalizer = us.TrellisEqualizer(binary_pam4, memory=3, algorithm="viterbi")
    result = us.equalize(samples, reference=binary_pam4.labels[tx_symbols].ravel(), equalizer=equalizer)
    assert result.equalizer is equalizer
    assert result.summary()["model"]["memory"] == 3
    np.testing.assert_array_equal(result.llr[:-1] < 0, binary_pam4.labels[tx_symbols[:-1]])


@pytest.mark.parametrize(("lead", "prefix"), [(0, 150), (3000, 150), (3000, 1200), (70_000, 300)])
def test_short_match_of_the_reference_suffix_does_not_mask_the_full_match(lead, prefix):
    samples, tx_symbols = FIRChannel("pam4", [1, 0.3], snr_db=22).simulate(20_000, seed=1)
    other_data = np.random.default_rng(2).normal(size=lead + 4000)
    samples = np.concatenate([other_data[:lead], samples[-prefix:], samples, other_data[lead:]])
    summary = us.equalize(samples, reference=tx_symbols, train=3000, equalizer="ffe").summary()
    assert (summary["start"], summary["sync"]["delay"], summary["scored"]) == (0, lead + prefix, [3000, 20_000])
    assert summary["ber"] < 1e-3


def test_capture_starting_just_before_the_reference_wraps_is_fully_scored():
    samples, tx_symbols = FIRChannel("pam4", [1, 0.3], snr_db=20).simulate(20_000, seed=1)
    result = us.equalize(
        np.concatenate([samples[-150:], samples[:-200]]), reference=tx_symbols, train=3000, equalizer="ffe"
    )
    assert len(result.scored) > 16_000
    assert result.summary()["ber"] < 1e-3
