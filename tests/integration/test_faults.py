"""Fault injection: full disks, killed processes and decompression bombs."""

import io
import json
import os
import signal
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib
from contextlib import redirect_stderr
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile

import unsmear as us
from unsmear.cli.main import main
from unsmear.experiments.papers import suite, well_formedness
from unsmear.formats import encoders, source
from unsmear.formats.writing import write_arrays

resource = pytest.importorskip("resource")


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_in_subprocess(code):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"from tests.integration.test_faults import *\n{code}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def snapshot_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def check_full_disk_failure(command_line):
    """Run `command_line`, then rerun it with another seed under file size limits: it must fail and change no file."""
    os.mkdir(directory := f"out{len(os.listdir())}")
    assert main(command_line.format(out=directory, seed=1).split()) == 0, command_line
    before = snapshot_files(directory)
    max_file_size = max(map(len, before.values()))
    for size_limit in (max_file_size // 20, max_file_size * 3 // 4):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, resource.RLIM_INFINITY))
        with redirect_stderr(io.StringIO()) as stderr:
            status = main(command_line.format(out=directory, seed=2).split())
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        (message,) = (line for line in stderr.getvalue().splitlines() if not line.endswith("..."))
        assert (status, message.startswith("unsmear: cannot ")) == (2, True), (command_line, message)
        assert snapshot_files(directory) == before, command_line


def check_all_outputs_on_full_disk():
    for seed in (1, 2):
        main(f"simulate fir --symbols 3000 --snr 14 --seed {seed} --out {seed}.npz".split())
    equalize_command = "equalize {seed}.npz:samples --reference {seed}.npz:sent --equalizer ffe:taps=5 "
    suffixes = ("npz", "mat", "csv", "csv:taps", "npy", "f32", "sigmf", "sigmf-meta")
    other_options = ("--report {out}/a.html", "--save-model {out}/a", "--table {out}/a.csv")
    for option in (*(f"--out {{out}}/a.{suffix}" for suffix in suffixes), *other_options):
        check_full_disk_failure(equalize_command + option)
    check_full_disk_failure(equalize_command + "--against {{n}}.npz --plot {out}/a.png")
    check_full_disk_failure("simulate fir --modulation qpsk --symbols 3000 --seed {seed} --out {out}/a.sigmf-meta")
    suite.EXPERIMENTS = {"one": well_formedness.run_experiment}
    check_full_disk_failure("reproduce --workers 1 --seed {seed} --out {out}")
    encoders.MAX_MAT_5_BYTES = 0
    check_full_disk_failure(equalize_command + "--out {out}/a.mat")


def test_full_disk_gives_one_error_and_preserves_existing_files():
    process = run_in_subprocess("check_all_outputs_on_full_disk()")
    assert process.returncode == 0, process.stderr


def test_sweep_resumes_after_full_disk():
    experiment = (
        'equalizers = ["slicer"]\nsnr_db = [0]\nblock = 256\ntrain = 200\nmin_blocks = 20\n[[links]]\nkind = "awgn"'
    )
    Path("plan.toml").write_text(experiment)
    interrupted_arguments, baseline_arguments = (
        ["sweep", "plan.toml", "--workers", "1", "--out", directory] for directory in ("full", "baseline")
    )
    assert main(baseline_arguments) == 0
    process = run_in_subprocess(
        f"resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, 15_000))\nsys.exit(main({interrupted_arguments}))"
    )
    assert (process.returncode, "unsmear: cannot use full" in process.stderr) == (2, True), process.stderr
    assert main(interrupted_arguments) == 0
    assert Path("full/results.csv").read_text() == Path("baseline/results.csv").read_text()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
def test_full_standard_output_gives_one_error():
    np.save("a.npy", [1, 2])
    with open("/dev/full", "w") as full_device:
        command = [sys.executable, "-m", "unsmear", "info", "a.npy"]
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (2, "unsmear: [Errno 28] No space left on device\n")


def test_kill_during_write_leaves_directory_unchanged():
    write_arrays("a.sigmf-meta", {"equalized": [1j]})
    before = snapshot_files()
    process = run_in_subprocess(
        "from unsmear.formats.writing import open_writer\n"
        "with open_writer('a.sigmf-meta') as writer: writer.append_rows(equalized=[2.0]); signal.raise_signal(9)"
    )
    assert (process.returncode, snapshot_files()) == (-signal.SIGKILL, before)


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, SystemExit], ids=["interrupt", "kill"])
def test_interrupted_write_never_pairs_new_samples_with_old_metadata(monkeypatch, exception_type):
    def replace_and_raise(temporary_path, target):
        monkeypatch.setattr(Path, "replace", original_replace)
        original_replace(temporary_path, target)
        raise exception_type

    write_arrays("a.sigmf-meta", {"equalized": [1j]})
    original_replace = Path.replace
    monkeypatch.setattr(Path, "replace", replace_and_raise)
    with pytest.raises(exception_type):
        write_arrays("a.sigmf-meta", {"equalized": [2.0, 3.0]})
    if exception_type is KeyboardInterrupt:
        assert us.read("a.sigmf-meta").samples.tolist() == [2, 3]
    else:
        assert os.listdir() == ["a.sigmf-data"]


def test_inputs_and_special_files_are_not_overwritten():
    samples, tx_symbols = us.channels.FIRChannel("pam4", snr_db=20).simulate(2000)
    np.savez("rx.npz", samples)
    np.savez("tx.npz", tx_symbols)
    before = snapshot_files()
    result = us.equalize(us.read("rx.npz"), reference=us.read("tx.npz"), equalizer="slicer")
    for save in (result.save, result.save_model):
        with pytest.raises(us.InputError, match="it is an input"):
            save("rx.npz")
    for out in ("rx.npz", "./tx.npz:llr"):
        with pytest.raises(us.InputError, match="it is an input"):
            us.equalize(us.open_source("rx.npz"), reference=us.read("tx.npz"), out=out)
    assert snapshot_files() == before
    os.mkfifo("pipe")
    with pytest.raises(us.InputError, match="not a regular file"):
        us.LinearEqualizer("pam4").fit(samples, tx_symbols).save("pipe")


def test_read_only_file_is_not_overwritten():
    Path("a.npz").touch(0o444)
    os.chmod(".", 0o777)
    # Root ignores file permissions, so the subprocess drops its privileges.
    process = run_in_subprocess("if not os.getuid(): os.setuid(65534)\nwrite_arrays('a.npz', {'llr': [1.0]})")
    assert "InputError: cannot write a.npz: it or its directory is read-only" in process.stderr


def write_zeros(path, byte_count):
    """Write a compressed file that holds `byte_count` bytes of zero samples."""
    metadata = json.dumps({"global": {"core:datatype": "ri8"}, "captures": []})
    if path.endswith(".npz"):
        np.savez_compressed(path, np.zeros(byte_count, "i1"))
    elif path.endswith(".h5"):
        with h5py.File(path, "w") as file:
            file.create_dataset("rx", (byte_count,), "i1", compression="gzip")
    elif path.endswith(".flac"):
        soundfile.write(path, np.zeros(byte_count // 2, "i2"), 8000)
    elif path.endswith(".mat"):
        matrix = struct.pack("<8I2H4s2I", 6, 8, 8, 0, 5, 8, byte_count, 1, 1, 2, b"rx", 1, byte_count) + bytes(
            byte_count
        )
        compressed = zlib.compress(struct.pack("<II", 14, len(matrix)) + matrix)
        Path(path).write_bytes(
            b"MATLAB 5.0".ljust(124) + b"\0\1IM" + struct.pack("<II", 15, len(compressed)) + compressed
        )
    elif path.endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.sigmf-meta", metadata + " " * (byte_count // 10 if "metadata" in path else 0))
            archive.writestr("a.sigmf-data", bytes(8 if "metadata" in path else byte_count))
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, data in (("a.sigmf-data", bytes(byte_count)), ("a.sigmf-meta", metadata.encode())):
                (entry := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(entry, io.BytesIO(data))


@pytest.mark.parametrize(
    "path", ["a.npz", "a.h5", "a.flac", "a.mat", "a.sigmf.zip", "metadata.sigmf.zip", "a.sigmf.gz"]
)
def test_decompression_bomb_is_rejected(path, monkeypatch):
    write_zeros(path, 1 << 22)
    assert not us.read(path).samples.any()
    monkeypatch.setattr(source, "_MAX_UNCHECKED_BYTES", 1 << 21)
    with pytest.raises(us.InputError, match="bytes expand to over"):
        us.read(path)


def test_large_file_with_low_compression_ratio_is_read(monkeypatch):
    monkeypatch.setattr(source, "_MAX_UNCHECKED_BYTES", 0)
    np.savez_compressed("a.npz", counts := np.random.default_rng(0).integers(256, size=9999).astype(float))
    np.testing.assert_array_equal(us.read("a.npz").samples, counts)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_out_of_memory_error_names_the_text_file():
    with open("a.csv", "wb") as file:
        file.truncate(3 << 30)
    process = run_in_subprocess(
        "resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))\nsys.exit(main(['info', 'a.csv']))"
    )
    assert (process.returncode, "cannot read a.csv: there is not enough memory" in process.stderr) == (2, True)
