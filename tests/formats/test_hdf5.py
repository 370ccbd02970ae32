"""Behaviour without h5py, as on Python 3.15."""

import sys

import numpy as np
import pytest

import unsmear as us
from unsmear.cli.main import main
from unsmear.formats import encoders

MESSAGE = r"h5py.*Python 3\.14"


@pytest.fixture(autouse=True)
def remove_h5py(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "header"),
    [("a.h5", b"\x89HDF\r\n\x1a\n"), ("a.mat", b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")],
)
def test_hdf5_read_error_names_h5py(name, header, tmp_path):
    (tmp_path / name).write_bytes(header + bytes(1024))
    with pytest.raises(us.InputError, match=MESSAGE):
        us.read(name)


def test_large_mat_output_is_rejected_before_synchronization(monkeypatch):
    monkeypatch.setattr(encoders, "MAX_MAT_5_BYTES", 50_000)
    noise = np.random.default_rng(0).normal(size=10_000)  # Synchronization would raise NoLockError.
    with pytest.raises(us.InputError, match=MESSAGE):
        us.equalize(noise, reference="prbs7", modulation="nrz", out="out.mat")
    with pytest.raises(us.NoLockError):
        us.equalize(noise, reference="prbs7", modulation="nrz", out="out.mat:bits")


def test_simulate_writes_mat_5_and_rejects_mat_7_3_before_simulating(capsys):
    assert main(["simulate", "fir", "--symbols", "1e9", "--out", "large.mat"]) == 2
    assert "h5py" in capsys.readouterr().err
    assert main(["simulate", "fir", "--symbols", "100", "--out", "small.mat"]) == 0
    assert len(us.read("small.mat", "sent").samples) == 100
