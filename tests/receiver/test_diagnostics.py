"""Diagnostics for common argument errors and for captures that do not match their arguments."""

import numpy as np
import pytest
from waveforms import generate_symbols, run_receiver, simulate_bursts, simulate_waveform

import unsmear as us
from unsmear.modulation.prbs import PrbsPattern


@pytest.mark.parametrize("name", ["prbs13", "prbs31"])
def test_nrz_prbs_is_rejected_on_a_pam4_capture(name):
    samples = simulate_waveform("pam4", PrbsPattern.from_name(f"{name}q").read(500, 8000), 2, 22)
    with pytest.raises(us.InputError, match="give the modulation pam4"):
        run_receiver(samples, "ffe", reference=name, sps=2)
    assert run_receiver(samples, "ffe", reference=name, modulation="pam4", sps=2).summary()["ber"] < 1e-3


@pytest.mark.parametrize("name", ["prbs13", "prbs31"])
def test_pam4_prbs_is_rejected_on_an_nrz_capture(name):
    with pytest.raises(us.InputError, match=f"give the reference {name}, as nrz"):
        run_receiver(
            simulate_waveform("nrz", PrbsPattern.from_name(name).read(500, 8000), 2, 18),
            "ffe",
            reference=f"{name}q",
            sps=2,
        )


@pytest.mark.parametrize(
    ("modulation", "tx_prbs", "reference_prbs"),
    [
        ("nrz", "prbs15", "prbs31"),
        ("nrz", "prbs31", "prbs7"),
        ("pam4", "prbs31q", "prbs13q"),
        ("qpsk", "prbs9", "prbs7"),
    ],
)
def test_no_lock_error_names_the_matching_prbs(modulation, tx_prbs, reference_prbs):
    pattern = PrbsPattern.from_name(tx_prbs, us.Constellation.named(modulation))
    with pytest.raises(us.NoLockError, match=rf"matches the pattern {tx_prbs}\.$"):
        run_receiver(
            simulate_waveform(modulation, pattern.read(500, 8000), 2, 22),
            "ffe",
            reference=reference_prbs,
            modulation=modulation,
            sps=2,
        )


def test_no_lock_error_names_no_prbs_for_random_data():
    with pytest.raises(us.NoLockError, match=r"or no signal\.$"):
        run_receiver(simulate_waveform("nrz", generate_symbols("nrz", 8000), 2, 22), "ffe", reference="prbs7", sps=2)


def test_noisy_nrz_prbs_is_not_classified_as_pam4():
    samples = simulate_waveform("nrz", PrbsPattern.from_name("prbs7").read(5, 8000), 2, 3, echoes=((0, 1), (1, 0.6)))
    summary = run_receiver(samples, "ffe", reference="prbs7", sps=2).summary()
    assert (summary["modulation"], summary["warnings"]) == ("pam2", [])


@pytest.mark.parametrize("modulation", ["pam4", "pam8", "qpsk", "qam16"])
def test_bit_reference_without_modulation_reports_the_matching_modulation(modulation):
    tx_symbols = generate_symbols(modulation, 5000)
    bits = us.Constellation.named(modulation).labels[tx_symbols].ravel()
    with pytest.raises(us.InputError, match=f"give the modulation {modulation}"):
        run_receiver(simulate_waveform(modulation, tx_symbols, 2, 25), "ffe", reference=bits, sps=2)


@pytest.mark.parametrize(("sps", "expects_warning"), [(4, True), (8, False), (16, True)])
def test_prbs_lock_at_half_or_twice_the_rate_warns(sps, expects_warning):
    samples = simulate_waveform("nrz", PrbsPattern.from_name("prbs15").read(500, 8000), 8, 25, rolloff=0.8)
    warnings = run_receiver(samples, "ffe", reference="prbs15", sps=sps).summary()["warnings"]
    assert any("clock is at 8 samples" in warning for warning in warnings) == expects_warning


def test_known_symbols_accept_bytes_captures_and_sources(tmp_path):
    word = bytes.fromhex("034776C7272895B0")
    tx_symbols = np.concatenate([np.unpackbits(np.frombuffer(word, np.uint8)), generate_symbols("nrz", 1500)])
    samples = simulate_waveform("nrz", tx_symbols, 2, 20)
    np.save(path := tmp_path / "sent.npy", tx_symbols)
    for reference in (us.read(path), us.open_source(path)):
        assert run_receiver(samples, "ffe", reference=reference, sps=2).summary()["bit_errors"] == 0
    result = run_receiver(samples, "ffe", preamble=word, modulation="nrz", sps=2, frame_length=len(tx_symbols))
    assert result.symbols[:1500].tolist() == tx_symbols[:1500].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": "link.mat"}, r"pass us\.read"),
        ({"reference": "link.mat:tx"}, r"pass us\.read"),
        ({"preamble": "1ACFFC1G"}, "neither hexadecimal"),
        ({"reference": np.ma.masked_equal(np.arange(1000) % 3, 2)}, "masked"),
        ({"samples": np.ma.masked_equal(np.arange(1000) % 3, 2)}, "masked"),
        ({"preamble": 0x1ACFFC1D}, "as text, such as '1ACFFC1D'"),
    ],
)
def test_invalid_argument_types_report_the_expected_type(arguments, message):
    with pytest.raises(us.InputError, match=message):
        us.equalize(**{"samples": np.arange(1000.0), "modulation": "nrz", **arguments})


@pytest.mark.parametrize(("sps", "expects_warning"), [(9.4, True), (9.6, False)])
def test_bursts_at_a_slightly_wrong_rate_warn(sps, expects_warning):
    preamble = generate_symbols("qpsk", 32, seed=3)
    samples, _, _ = simulate_bursts("qpsk", preamble, 8, 600, 9.6, 20)
    warnings = run_receiver(samples, "ffe", preamble=preamble, modulation="qpsk", sps=sps).summary()["warnings"]
    assert any("correct sps or baud" in warning for warning in warnings) == expects_warning


@pytest.mark.parametrize(("snr_db", "expects_warning"), [(25, False), (19, True)])
def test_saved_model_warns_when_mer_is_below_its_training_mer(snr_db, expects_warning):
    tx_symbols = generate_symbols("pam4", 5000)
    model = run_receiver(simulate_waveform("pam4", tx_symbols, 2, 25), "ffe", reference=tx_symbols, sps=2).model
    result = us.equalize(
        simulate_waveform("pam4", generate_symbols("pam4", 5000, seed=1), 2, snr_db, seed=1), model=model
    )
    assert any("overconfident" in warning for warning in result.summary()["warnings"]) == expects_warning
