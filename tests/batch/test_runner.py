import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from batch_captures import CAPTURES, COMMON_OPTIONS, compute_summary, parse_csv

from unsmear.batch.table import BatchRow
from unsmear.batch.task import FileTask
from unsmear.cli.main import main


def test_wildcard_writes_table_plot_and_per_file_outputs(run_batch_command):
    output_options = [
        "--table",
        "all.csv",
        "--plot",
        "ber.png",
        "--out",
        "{stem}.npz",
        "--report",
        "{folder}/{stem}.html",
    ]
    status, stdout, _ = run_batch_command(
        "lab/*.npz:rx", *COMMON_OPTIONS, "--against", "rop{power}dBm", *output_options
    )
    assert (status, Path("all.csv").read_text()) == (0, stdout)
    assert run_batch_command("lab/*.npz:rx", *COMMON_OPTIONS, "--table", "all.csv")[0] == 0
    counts = {int(row["power"]): int(row["bit_errors"]) for row in parse_csv(stdout)}
    assert counts == {power: compute_summary(power)["bit_errors"] for power in CAPTURES}
    assert Path("ber.png").read_bytes().startswith(b"\x89PNG")
    assert len(np.load("rop-9dBm.npz")["symbols"]) == 4000
    assert "lab/rop-9dBm.npz:rx --reference lab/rop-9dBm.npz:tx" in Path("lab/rop-9dBm.html").read_text("utf-8")


def test_rows_are_independent_of_worker_count(run_batch_command):
    serial_result = run_batch_command("lab/*.npz:rx", "absent.npz", *COMMON_OPTIONS, "--json")
    assert (
        run_batch_command("lab/*.npz:rx", "absent.npz", *COMMON_OPTIONS, "--json", workers=("--workers", "2"))[:2]
        == serial_result[:2]
    )
    rows = [json.loads(line) for line in serial_result[1].splitlines()]
    assert rows[0] == {
        "file": "lab/rop-12dBm.npz:rx",
        "values": {},
        "status": "ok",
        "message": "",
        **compute_summary(-12),
    }


def test_failed_capture_does_not_stop_batch(run_batch_command):
    np.savez("lab/noise.npz", rx=np.random.default_rng(0).normal(size=4000), tx=CAPTURES[-9][1])
    assert run_batch_command("lab/*.npz:rx", *COMMON_OPTIONS)[0] == 3
    Path("lab/cut.npz").write_bytes(Path("lab/noise.npz").read_bytes()[:999])
    status, stdout, stderr = run_batch_command("lab/*.npz:rx", *COMMON_OPTIONS, "--table", "all.jsonl")
    assert [row["status"] for row in parse_csv(stdout)] == ["bad input", "no lock", "ok", "ok", "ok"]
    assert status == 2
    assert "lab/cut.npz:rx: cannot read" in stderr
    assert "2 of 5 captures failed" in stderr
    assert [json.loads(line)["status"] for line in Path("all.jsonl").read_text().splitlines()].count("ok") == 3


@pytest.mark.parametrize(
    ("exception_type", "expected_status", "row_count"), [(MemoryError, 2, 3), (KeyboardInterrupt, 130, 2)]
)
def test_completed_rows_are_saved_after_exception(
    run_batch_command, monkeypatch, exception_type, expected_status, row_count
):
    def run_or_raise(task, run_original=FileTask.run):
        if "-9dBm" in task.capture:
            raise exception_type
        return run_original(task)

    monkeypatch.setattr(FileTask, "run", run_or_raise)
    assert run_batch_command("lab/*.npz:rx", *COMMON_OPTIONS, "--table", "all.csv")[0] == expected_status
    assert [row["status"] for row in parse_csv(Path("all.csv").read_text())] == ["ok", "ok", "failed"][:row_count]


@pytest.mark.parametrize("reference", ["lab/rop-9dBm.npz:tx", "prbs13q"])
def test_reader_warning_is_included_in_row(run_batch_command, reference):
    np.savetxt("cut.csv", CAPTURES[-9][0], header="Record Length,5000", comments="")
    (row,) = parse_csv(run_batch_command("cut.csv", "--reference", reference, "--equalizer", "dfe")[1])
    assert row["status"] == ("no lock" if reference == "prbs13q" else "ok")
    assert "4,000 of the 5,000 samples" in row["message"]


def test_filenames_are_escaped_against_spreadsheet_formulas(run_batch_command):
    names = ["=SUM(A1).npz", "+1.npz", "@x.npz", "-2.npz", " =3.npz", 'a;"b",\n{stem}[1].npz']
    for name in names:
        shutil.copy("lab/rop-9dBm.npz", name)
    status = main(
        ["equalize", *COMMON_OPTIONS, "--workers", "1", "--table", "all.csv", "--", *(f"{name}:rx" for name in names)]
    )
    rows = parse_csv(Path("all.csv").read_text("utf-8"))
    assert [row["file"][:-3] for row in rows] == [*(f"'{name}" for name in names[:5]), names[5]]
    assert status == 0
    assert BatchRow("caf\udce9.npz", {}, "ok", "").to_csv().encode().startswith(b'"caf\\udce9.npz"')


@pytest.mark.parametrize(
    ("args", "manifest", "expected_message"),
    [
        ("", "", "give a FILE"),
        ("lab/*.npz:rx --out all.npz", "", "{stem}"),
        ("lab/*.npz:rx --out lab/{stem}.npz", "", "it is an input"),
        ("lab/*.npz:rx --table all.npz", "", "must end in .csv"),
        ("m.csv lab/*.npz:rx --table m.csv", "", "it is an input"),
        ("--table m.csv lab/*.npz:rx", "0.1\n0.2", "not a batch table"),
        ("lab/*.npz:rx --plot ber.png", "", "needs --against"),
        ("lab/*.npz:rx --against power", "", "a manifest column"),
        ("lab/*.npz:rx --against {length}km", "", "no capture has a numeric value"),
        ("lab/*.npz:rx --manifest m.csv", "file\na.npz", "not both"),
        ("--manifest absent.csv", "", "cannot read absent.csv"),
        ("--manifest m.csv --table m.csv", "file\na.npz", "it is an input"),
        ("--manifest m.csv", "", "no header row with a 'file' column"),
        ("--manifest m.csv", "file,power", "lists no captures"),
        ("--manifest m.csv", "file,ber\na.npz,1", "two columns named 'ber'"),
        ("--manifest m.csv", "file,power\na.npz,1,5", "row 2: too many cells"),
        ("--manifest m.csv", "file,sps\na.npz,2\nb.npz,two", "row 3: Invalid value for '--sps'"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_output(run_batch_command, args, manifest, expected_message):
    Path("m.csv").write_text(manifest)
    original_files = {path: path.read_bytes() for path in Path().rglob("*.*")}
    status, stdout, stderr = run_batch_command(*args.split(), *COMMON_OPTIONS)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert expected_message in stderr
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == original_files


def test_task_with_absolute_paths_runs_in_any_directory(run_batch_command, monkeypatch):
    task = FileTask("lab/rop-9dBm.npz:rx", {"reference": "lab/rop-9dBm.npz:tx", "equalizer": "dfe"}).to_absolute_paths()
    assert FileTask("a.npy", {"reference": "prbs7"}).to_absolute_paths().options == {"reference": "prbs7"}
    monkeypatch.chdir("lab")
    assert task.run() == compute_summary(-9)
