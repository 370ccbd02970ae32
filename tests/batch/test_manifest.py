from pathlib import Path

import numpy as np
import pytest
from batch_captures import CAPTURES, COMMON_OPTIONS, compute_summary, parse_csv

from unsmear.batch.manifest import read_manifest


def test_manifest_sets_options_and_values(run_batch_command):
    np.save("lab/sent.npy", CAPTURES[-9][1])
    Path("lab/runs.csv").write_text(
        "\ufeffFile;Reference;Train;$Power^$;note;equaliser\n"
        "rop-12dBm.npz:rx;;;-12.5;007\n\nrop-9dBm.npz:rx;sent.npy;500;-9;=1+1\n",
        "utf-8",
    )
    status, stdout, stderr = run_batch_command(
        "--manifest", "lab/runs.csv", *COMMON_OPTIONS, "--against", "$Power^$", "--plot", "ber.svg"
    )
    first_row, second_row = parse_csv(stdout)
    assert (status, first_row["$Power^$"], first_row["note"], second_row["note"]) == (0, "-12.5", "007", "'=1+1")
    assert [float(row["ber"]) for row in (first_row, second_row)] == [
        compute_summary(-12)["ber"],
        compute_summary(-9, train=500)["ber"],
    ]
    assert "$Power^$" in Path("ber.svg").read_text("utf-8")
    assert "did you mean 'equalizer'" in stderr


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Runs of Monday, 5 km\n\n;File;Frame length;Größe;;\n0;a.npz;7;-12,5;;\n;;;;;\n", "cp1252"),
        ("file\tframe-length\tGröße\r\na.npz\t7\t\u221212.5\r\n", "utf-16"),
        ('file, frame_length, Größe\n"a.npz", 7, "-12,5"\n', "utf-8"),
    ],
    ids=["spreadsheet", "powershell", "typed"],
)
def test_manifest_dialect_and_encoding_are_detected(tmp_path, text, encoding):
    (tmp_path / "m.csv").write_bytes(text.encode(encoding))
    (entry,) = read_manifest(str(tmp_path / "m.csv"), {"frame_length": int})
    assert (Path(entry.capture).name, entry.options, entry.values["Größe"]) == ("a.npz", {"frame_length": 7}, -12.5)


def test_utf_8_is_not_misdetected_as_another_encoding(tmp_path):
    rows = "monday/a.mat:rx,甲喀蛊典甲喀蛊典甲,2.5,-12.5\nmonday/b.csv,prbs13q,4,-11\nc.csv,prbs7,2,-10.25\n"
    (tmp_path / "m.csv").write_text(f"file,reference,sps,power\n{rows}", "utf-8")
    assert read_manifest(str(tmp_path / "m.csv"), {})[0].values["reference"] == "甲喀蛊典甲喀蛊典甲"
