import json

import numpy as np
import pytest

import unsmear as us
from unsmear.channels import NMP
from unsmear.cli.main import main


def test_blind_estimated_ber_matches_the_true_ber():
    samples, tx_symbols = NMP("bpsk", snr_db=12).simulate(40_000, seed=1)
    result = us.equalize(samples, modulation="bpsk")
    summary = json.loads(json.dumps(result.summary(), allow_nan=False))
    ber = min(np.mean(np.roll(result.symbols, -lag) ^ flip != tx_symbols) for lag in range(-2, 3) for flip in (0, 1))
    assert ber < 3.5e-3
    assert summary["estimated_ber"] == pytest.approx(ber, rel=0.5)
    assert [summary[key] for key in ("ber", "ber_interval", "bit_errors", "ser", "gmi", "ngmi")] == [None] * 6
    assert (summary["sync"]["inverted"], summary["sync"]["unresolved"]) == (None, ["sign"])
    assert (summary["symbols"], len(result.equalized), len(result.errors)) == (40_000, 40_000, 0)


def test_blind_training_excludes_silent_ranges():
    samples, tx_symbols = NMP("bpsk", snr_db=16).simulate(8000, seed=2)
    gaps = np.random.default_rng(2).normal(samples.mean(), 0.16, (3, 6000))
    result = us.equalize(np.concatenate([gaps[0], samples[:4000], gaps[1], samples[4000:], gaps[2]]), modulation="bpsk")
    np.testing.assert_array_equal(result.symbols[6011:9991], tx_symbols[10:3990])  # The main cursor is tap 1.
    assert (len(result.segments), result.summary()["erased_symbols"]) == (2, pytest.approx(18_000, abs=50))


def test_cli_equalizes_blind_and_reports_no_lock_on_noise(tmp_path, capsys):
    path = tmp_path / "link.npz"
    np.savez(path, rx=NMP("bpsk", snr_db=14).simulate(5000)[0], noise=np.random.default_rng(3).normal(size=5000))
    assert main(["equalize", f"{path}:rx", "--modulation", "nrz"]) == 0
    assert "sign unresolved" in capsys.readouterr().out
    assert main(["equalize", f"{path}:noise", "--modulation", "nrz"]) == 3
    assert main(["equalize", f"{path}:rx"]) == 2
