"""A corrupt file is either read or rejected with `InputError`."""

import random

import h5py
import numpy as np
import pytest
import soundfile
from scipy.io import savemat

import unsmear as us
from tests.formats.test_text import LAYOUTS, VALUES
from unsmear.formats.selection import Catalog
from unsmear.formats.text import read_text
from unsmear.formats.writing import write_arrays

FRAGMENTS = [*(bytes([byte]) for byte in b',;.\t\n\r "-+eij#[]:=0\0\xff'), b"nan", b"1e999", b"\n\n", b"9" * 30, b""]


def corrupt_bytes(data, rng):
    for _ in range(rng.randint(1, 4)):
        offset = rng.randrange(min(len(data), rng.choice([200, len(data)])) + 1)
        data = data[:offset] + rng.choice(FRAGMENTS) + data[offset + rng.choice([0, 1, 1, 9, 9999]) :]
    return data


@pytest.mark.parametrize("layout", LAYOUTS)
def test_corrupt_text_is_read_or_rejected(tmp_path, layout):
    """Call `read_text` directly, because `read` would report a parser bug as file corruption."""
    (content, name, _), rng, path = LAYOUTS[layout], random.Random(layout), tmp_path / "scope.csv"
    for _ in range(40):
        path.write_bytes(corrupt_bytes(content.encode(), rng))
        try:
            source = Catalog(read_text(path)).select_signal(name)
        except us.InputError:
            continue
        assert source[:].shape == (len(source),)
        assert source.rate is None or 0 < source.rate < np.inf


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat", "h5", "wav", "sigmf"])
def test_truncated_binary_file_is_rejected_or_complete(tmp_path, suffix):
    path, samples = tmp_path / f"capture.{suffix}", VALUES.astype(np.float32)
    if suffix == "h5":
        with h5py.File(path, "w") as file:
            file["rx"] = samples
    elif suffix == "wav":
        soundfile.write(path, samples, 8000, "FLOAT")
    elif suffix == "mat":
        savemat(path, {"rx": samples}, do_compression=True)
    else:
        write_arrays(path, {"rx": samples})
    data = path.read_bytes()
    np.testing.assert_array_equal(us.read(path).samples, samples)
    for size in random.Random(suffix).sample(range(len(data)), 60):
        path.write_bytes(data[:size])
        try:
            capture = us.read(path)
        except us.InputError:
            continue
        np.testing.assert_array_equal(capture.samples, samples)  # Only padding was lost.


@pytest.mark.parametrize("compressed", [False, True])
def test_corrupt_byte_in_mat_file_does_not_crash(tmp_path, compressed):
    path, rng, rejection_count = tmp_path / "capture.mat", random.Random(0), 0
    savemat(path, {"rx": VALUES[:3], "scope": {"fs": 1.0, "model": "X"}}, do_compression=compressed)
    data = path.read_bytes()
    for offset in range(128, len(data)):
        path.write_bytes(data[:offset] + bytes([rng.choice([0, 8, 14, 99])]) + data[offset + 1 :])
        try:
            us.read(path, "rx")
        except us.InputError:
            rejection_count += 1
    assert rejection_count > 50
