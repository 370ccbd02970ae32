import io
import json
import logging
import subprocess
import sys

import numpy as np
import pytest
from scipy.io import loadmat, savemat

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.cli import progress
from unsmear.cli.main import main

SAMPLES, TX_SYMBOLS = FIRChannel("pam4", [0.1, 0.5, 1, 0.6, 0.3], snr_db=14, sps=2).simulate(6000, seed=1)

VALID_ARGUMENTS = "link.npz:rx --reference link.npz:tx --sps 2"


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    samples_with_nan = np.where(np.arange(len(SAMPLES)) == 77, np.nan, SAMPLES)
    noise = np.random.default_rng(2).normal(size=len(SAMPLES))
    arrays = {
        "rx": SAMPLES,
        "tx": TX_SYMBOLS,
        "nan": samples_with_nan,
        "empty": [],
        "short": SAMPLES[:40],
        "noise": noise,
    }
    np.savez("link.npz", **arrays, matrix=np.ones((9, 9)), settings=np.array({"a": 1}))
    savemat("Link.MAT", {"scope": {"rx": SAMPLES[:, None]}, "tx": 2.0 * TX_SYMBOLS - 3, "note": "text", "rate": 5e10})
    np.save("rx:1.npy", SAMPLES.astype(">f8"))
    (tmp_path / "truncated.mat").write_bytes((tmp_path / "Link.MAT").read_bytes()[:5000])
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "link.npz").read_bytes()[:5000])
    for name in ("blank.mat", "blank.npy", "notes.doc"):
        (tmp_path / name).touch()

    def run_command(line):
        status = main(line.split())
        output, messages = capsys.readouterr()
        return status, output, [line for line in messages.splitlines() if not line.endswith("...")]

    return run_command


def test_every_format_gives_the_librarys_result(run_cli):
    summary = us.equalize(SAMPLES, reference=TX_SYMBOLS, sps=2).summary()
    for line in (
        VALID_ARGUMENTS,
        "Link.MAT:scope.rx --reference Link.MAT:TX --sps 2",
        "rx:1.npy --reference link.npz:tx --sps 2.0",
    ):
        status, output, messages = run_cli(f"equalize {line} --json")
        assert (status, json.loads(output), messages) == (0, summary, [])


def test_text_summary_and_output_files_match_library(run_cli):
    result = us.equalize(SAMPLES, reference=TX_SYMBOLS, sps=2, train=1000, equalizer="trellis:memory=1")
    for name, read in (("out.npz", np.load), ("out.mat", loadmat)):
        status, output, _ = run_cli(
            f"equalize {VALID_ARGUMENTS} --train 1000 --equalizer trellis:memory=1 --out {name}"
        )
        assert status == 0
        assert f"{result.summary()['ber']:.2e}" in output
        assert "memory 1" in output
        np.testing.assert_array_equal(read(name)["symbols"].ravel(), result.symbols)
        np.testing.assert_array_equal(read(name)["llr"], result.llr)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("missing.mat:rx --reference link.npz:tx", "missing.mat: No such file"),
        ("link.npz:missing --reference link.npz:tx", "no numeric array named 'missing'; it has rx, tx"),
        ("link.npz --reference link.npz:tx", "choose one as link.npz:NAME"),
        ("link.npz:nan --reference link.npz:tx", "NaN or infinity at index 77"),
        ("link.npz:empty --reference link.npz:tx", "link.npz:empty is empty"),
        ("link.npz:short --reference link.npz:tx", "too few symbols"),
        ("link.npz:matrix --reference link.npz:tx", "shape (9, 9)"),
        ("link.npz:rx --reference link.npz:noise", "waveform"),
        ("link.npz:rx --reference tx", "pass --reference link.npz:tx"),
        ("link.npz:rx --reference missing", "missing: No such file"),
        ("truncated.mat", "corrupt"),
        ("truncated.npz", "corrupt"),
        ("blank.mat", "corrupt"),
        ("blank.npy", "corrupt"),
        ("notes.doc", "supported formats"),
        (f"{VALID_ARGUMENTS} --train 6000", "too few symbols"),
        (f"{VALID_ARGUMENTS} --equalizer trellis:memory=20", "too large"),
        (f"{VALID_ARGUMENTS} --equalizer trellis:memroy=2", "memroy"),
        (f"{VALID_ARGUMENTS} --equalizer magic", "magic"),
        (f"{VALID_ARGUMENTS} --modulation qpsk", "complex"),
        (f"{VALID_ARGUMENTS} --sps 0.5", "from 1 to"),
        (f"{VALID_ARGUMENTS} --sps two", "two"),
        (f"{VALID_ARGUMENTS} --trian 5", "--trian"),
        (f"{VALID_ARGUMENTS} --out link.npz", "it is an input"),
        (f"{VALID_ARGUMENTS} --out nowhere/out.npz", "no directory"),
        (f"{VALID_ARGUMENTS} --out out.doc", ".npz or .mat"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_2(run_cli, line, cause):
    status, output, (message,) = run_cli(f"equalize {line}")
    assert (status, output) == (2, "")
    assert cause in message


def test_noise_reports_no_lock_and_exits_3(run_cli, tmp_path):
    status, output, (message,) = run_cli("equalize link.npz:noise --reference link.npz:tx --out out.npz")
    assert (status, output) == (3, "")
    assert "no lock" in message
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(28, "No space left on device"), 2), (KeyboardInterrupt(), 130)]
)
def test_failed_write_preserves_existing_file(run_cli, tmp_path, monkeypatch, failure, status):
    def write_partial_header(file, header):
        file.write(b"half")
        raise failure

    (tmp_path / "out.npz").write_bytes(b"old")
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(np.lib.format, "write_array_header_1_0", write_partial_header)
    assert run_cli(f"equalize {VALID_ARGUMENTS} --out out.npz")[0] == status
    assert (set(tmp_path.iterdir()), (tmp_path / "out.npz").read_bytes()) == (before, b"old")


def test_info_lists_signals_and_statistics(run_cli):
    status, output, _ = run_cli("info Link.MAT")
    assert status == 0
    assert [line.split()[0] for line in output.splitlines()] == ["name", "scope.rx", "tx", "rate"]
    assert "-3 to 3, 4 distinct" in output
    assert json.loads(run_cli("info link.npz:nan --json")[1])[0]["not_finite"] == 1
    assert "empty" in run_cli("info link.npz")[1]
    assert ["50 GS/s" in line for line in output.splitlines()] == [False, True, False, False]


def test_info_suggests_integer_sps_despite_clock_offset(run_cli):
    link = FIRChannel("pam4", snr_db=25, sps=8, pulse="rc").simulate(9000)[0]
    np.save("link.npy", np.interp(np.arange(0, len(link), 4.0002), np.arange(len(link)), link))
    assert run_cli("info link.npy")[1].endswith("suggests --sps 2\n")


def test_format_option_applies_to_reference_in_same_file(run_cli):
    np.savetxt("link.bin", np.column_stack([SAMPLES[2::2], TX_SYMBOLS[:-1]]))
    assert run_cli("equalize link.bin:1 --reference link.bin:2 --format text --equalizer dfe")[0] == 0


def test_sync_word_is_not_parsed_as_channel_number(run_cli):
    assert "no file" not in str(run_cli("equalize rx:1.npy --preamble 0001 --modulation pam4 --count 99")[2])


def test_array_names_cannot_inject_escapes_or_cause_encoding_errors(run_cli, monkeypatch):
    np.savez("odd.npz", **{"a\x1b[2J": [1, 2], "z⁻¹": [3, 4]})
    for line in ("info odd.npz", "equalize odd.npz"):
        _, output, (message,) = run_cli(line)
        assert "a[2J" in message
        assert "\x1b" not in output + message
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["info", "odd.npz"]) == 0


def test_info_names_the_option_that_a_file_needs(run_cli, tmp_path):
    np.array([3, -4, 6, 8], "<i2").tofile("radio.bin")
    status, _, (message,) = run_cli("info radio.bin")
    assert (status, "--format" in message) == (2, True)
    (row,) = json.loads(run_cli("info radio.bin --format ci16_le --json")[1])
    assert (row["shape"], row["range"], row["rate"]) == ([2], [5, 10], None)

    np.savetxt("two.csv", SAMPLES.reshape(-1, 2), delimiter=",")
    status, output, (message,) = run_cli("info two.csv")
    assert (status, len(output.splitlines()), "two.csv:iq" in message) == (0, 3, True)
    assert "complex128" in run_cli("info two.csv:iq")[1]


@pytest.mark.parametrize(("line", "forbidden_module"), [("--help", "numpy"), ("info link.npz", "numba")])
def test_help_and_info_skip_slow_imports(run_cli, line, forbidden_module):
    script = (
        f"import sys, unsmear.cli.main as m; sys.exit(m.main({line.split()}) or {forbidden_module!r} in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_demo_reaches_expected_ber(run_cli):
    status, output, _ = run_cli("demo --json")
    assert status == 0
    assert json.loads(output)["ber"] < 4e-3


def test_progress_is_printed_only_after_delay(capsys, monkeypatch):
    for delay, expected_stderr in ((60, ""), (-1, "working ...\n")):
        monkeypatch.setattr(progress, "_PROGRESS_DELAY", delay)
        with progress.log_to_stderr():
            logging.getLogger("unsmear").info("working")
        assert capsys.readouterr() == ("", expected_stderr)
