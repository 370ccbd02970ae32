import h5py
import numpy as np
import pytest
from scipy.io import savemat

import unsmear as us

SAMPLES = np.random.default_rng(0).normal(size=100)


def write_mat(path, settings):
    savemat(path, {**settings, "rx": SAMPLES})


def write_hdf5_attributes(path, settings):
    with h5py.File(path, "w", track_order=True) as file:
        file["rx"] = SAMPLES
        file.attrs.update(settings)


def write_csv(path, settings):
    np.savetxt(path, SAMPLES, header="\n".join(f"{key} = {value}" for key, value in settings.items()))


@pytest.mark.parametrize(
    ("name", "write"), [("a.mat", write_mat), ("a.h5", write_hdf5_attributes), ("a.csv", write_csv)]
)
@pytest.mark.parametrize(
    ("settings", "expects_warning"),
    [
        ({"Rate": 25e9, "SampleRate": 1e11}, False),
        ({"rate": 25e9, "fs": 1e11}, False),
        ({"Rate": 25e9, "XInc": 1e-11}, False),
        ({"Ts": 4e-11, "dt": 1e-11}, False),
        ({"Rate": 1e11}, False),
        ({"Fs": 1e11, "SampleRate": 1e11}, False),
        ({"Fs": 25e9, "SampleRate": 1e11}, True),
    ],
)
def test_the_most_explicit_key_gives_the_rate_in_any_order(tmp_path, name, write, settings, expects_warning):
    for ordered_settings in (settings, dict(reversed(settings.items()))):
        write(tmp_path / name, ordered_settings)
        capture = us.read(tmp_path / name)
        assert (capture.rate, len(capture.warnings)) == (1e11, expects_warning)


def test_the_deepest_scope_gives_the_rate_unless_its_key_is_generic(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"fs": 1e9, "a/rx": SAMPLES, "a/XInc": 5e-10, "b/rx": SAMPLES, "c/rx": SAMPLES})
        file.attrs["SampleRate"], file["b/rx"].attrs["SampleRate"], file["c/rx"].attrs["Rate"] = 1e9, 3e9, 4e9
    assert [us.read(tmp_path / "a.h5", name).rate for name in "abc"] == [2e9, 3e9, 1e9]
