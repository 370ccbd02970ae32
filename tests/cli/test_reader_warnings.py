"""A reader's warning is printed once, and is in the JSON output."""

import json

import numpy as np
import pytest

import unsmear as us
from unsmear.cli.main import main

RECORD_WARNING, REFERENCE_WARNING = "4,000 of the 5,000 samples", "4,000 of the 6,000 samples"


@pytest.fixture(autouse=True)
def write_truncated_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples, tx_symbols = us.channels.NMP("bpsk", snr_db=20).simulate(4000)
    np.savetxt("a.csv", np.c_[samples, tx_symbols], "%g", ",", header="Record Length,5000\nrx,tx", comments="")
    np.savetxt("tx.csv", tx_symbols, "%d", header="Record Length,6000", comments="")


def test_info_reports_warnings_and_discontinuities(capsys):
    times = np.delete(np.arange(101), 40) / 1e6
    np.savetxt("gap.csv", np.c_[times, np.sin(1e6 * times), np.cos(1e6 * times)], header="t a b")
    assert main(["info", "gap.csv", "--json"]) == 0
    output = capsys.readouterr()
    warning = "gap.csv: the recording has a gap before sample 40"
    assert [(row["discontinuities"], row["warnings"]) for row in json.loads(output.out)] == 2 * [([40], [warning])]
    assert output.err.count(warning) == 1


@pytest.mark.parametrize("batch_options", [[], ["--table", "all.csv"]])
@pytest.mark.parametrize(
    ("reference", "expected"), [("a.csv:tx", [RECORD_WARNING]), ("tx.csv", [RECORD_WARNING, REFERENCE_WARNING])]
)
def test_equalize_reports_each_warning_once(capsys, batch_options, reference, expected):
    assert main(["equalize", "a.csv:rx", "--reference", reference, "--equalizer", "ffe", "--json", *batch_options]) == 0
    output = capsys.readouterr()
    for warning in expected:
        assert (str(json.loads(output.out)["warnings"]).count(warning), output.err.count(warning)) == (1, 1)


@pytest.mark.parametrize("batch_options", [[], ["--table", "all.csv"]])
def test_warning_is_printed_once_if_there_is_no_lock(capsys, batch_options):
    assert main(["equalize", "a.csv:rx", "--reference", "prbs7", "--modulation", "nrz", *batch_options]) == 3
    assert capsys.readouterr().err.count(RECORD_WARNING) == 1
