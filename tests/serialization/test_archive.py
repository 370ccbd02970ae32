import numpy as np
import pytest

import unsmear as us
from unsmear.channels import NMP
from unsmear.serialization import archive


@pytest.fixture
def saved_path(tmp_path):
    us.TrellisEqualizer("bpsk").fit(*NMP("bpsk", snr_db=15).simulate(500)).save(tmp_path / "model")
    return tmp_path / "model"


def test_saved_file_contains_only_numeric_arrays(saved_path):
    with np.load(saved_path, allow_pickle=False) as file:
        assert all(file[name].dtype.kind in "biufc" for name in file.files)
    assert archive.read_state(saved_path)["version"] == 1


def test_corrupted_file_raises_input_error_or_loads_unchanged(saved_path):
    original, generator = saved_path.read_bytes(), np.random.default_rng(0)
    samples, _ = NMP("bpsk", snr_db=15).simulate(4000)
    expected_llr = us.load(saved_path).process(samples).llr
    for position in generator.integers(len(original), size=150):
        for content in (
            original[:position],
            original[:position] + bytes([original[position] ^ 0x55]) + original[position + 1 :],
        ):
            saved_path.write_bytes(content)
            try:
                loaded = us.load(saved_path)
            except us.InputError:
                continue
            np.testing.assert_array_equal(loaded.process(samples).llr, expected_llr)


def test_missing_pickled_and_newer_files_are_rejected(saved_path, tmp_path):
    with pytest.raises(us.InputError, match="No such file"):
        us.load(tmp_path / "missing")
    np.savez(tmp_path / "pickled.npz", header=np.array([print], object))
    with pytest.raises(us.InputError, match="not a saved"):
        us.load(tmp_path / "pickled.npz")
    archive.write_state(saved_path, {**archive.read_state(saved_path), "version": 2})
    with pytest.raises(us.InputError, match="newer"):
        us.load(saved_path)
