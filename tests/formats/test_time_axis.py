import h5py
import numpy as np
import pytest
from scipy.io import savemat

import unsmear as us
from unsmear.formats.source import BLOCK_SIZE
from unsmear.formats.time_axis import read_time_axis

SAMPLES = np.random.default_rng(0).normal(size=4000).round(4)


def create_times(length, rate, gaps, first_index=0):
    """`gaps` maps the index after each gap to its length in samples."""
    indices = np.arange(length, dtype=float) + first_index
    for index, gap_length in gaps.items():
        indices[index:] += gap_length
    return indices / rate


def analyze_times(times):
    return read_time_axis(lambda start, stop: times[start:stop], len(times), is_named=True)


def write_hdf5(path, times):
    with h5py.File(path, "w") as file:
        file.update(time=times, rx=SAMPLES)


WRITERS = {
    "header.csv": lambda path, times: np.savetxt(path, np.c_[times, SAMPLES], "%.9e", ",", header="Time,CH1"),
    "bare.csv": lambda path, times: np.savetxt(path, np.c_[times, SAMPLES], delimiter=","),
    "matrix.npy": lambda path, times: np.save(path, np.c_[times, SAMPLES]),
    "vectors.mat": lambda path, times: savemat(path, {"t": times, "rx": SAMPLES}),
    "iq.npz": lambda path, times: np.savez(path, t=times, rx_re=SAMPLES, rx_im=0 * SAMPLES),
    "vectors.h5": write_hdf5,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "gaps",
    [{}, {1500: 1}, {1: 7, 3999: 2}, {100: 100_000, 2500: 30.4}, {1000: 1, 2000: 1, 3000: 1}, {200: -200, 2000: -3}],
    ids=["none", "one sample", "at the ends", "long", "periodic", "backward"],
)
def test_gaps_are_discontinuities_and_do_not_bias_the_rate(tmp_path, name, gaps):
    WRITERS[name](tmp_path / name, create_times(len(SAMPLES), 8e10, gaps, first_index=-2000))
    capture = us.read(tmp_path / name)
    assert (capture.discontinuities, capture.rate, len(capture.warnings)) == (tuple(gaps), 8e10, bool(gaps))
    np.testing.assert_array_equal(capture.samples, SAMPLES)


@pytest.mark.parametrize("template", ["%.2e", "%.3e", "%.4e", "%.6e", "%.9f", "%.11f", "%.12f"])
def test_rounded_times_have_no_false_discontinuity(template):
    for rate in (3e9, 4e10, 5.6e10, 6.4e10, 8e10, 9.6e10, 9.9e10, 1e11, 1.2e11, 2.56e11):
        for first_index in (0, -7001):
            for gaps in ({}, {12_345: 4000}):
                times = np.array([float(template % time) for time in create_times(20_000, rate, gaps, first_index)])
                axis = analyze_times(times)
                assert axis.discontinuities == tuple(gaps), rate
                assert axis.interval == pytest.approx(1 / rate, rel=1e-3, abs=0)


@pytest.mark.parametrize("first_index", [0, 7_000_000, 11_000_000, 30_000_000])
def test_float32_times_have_no_false_discontinuity(first_index):
    for rate in np.geomspace(1e9, 2e9, 12):
        assert analyze_times(create_times(20_000, rate, {999: 50}, first_index).astype("f4")).discontinuities == (999,)


def test_timestamp_jitter_is_not_a_discontinuity():
    jitter = np.random.default_rng(1).normal(0, 0.12, 100_000)
    assert analyze_times(create_times(len(jitter), 1, {5000: 3}) + jitter).discontinuities == (5000,)


def test_gaps_are_found_in_every_block():
    gaps = {BLOCK_SIZE - 5: 9, BLOCK_SIZE: 1, BLOCK_SIZE + 3: 2, 2 * BLOCK_SIZE + 50: 1}
    assert analyze_times(create_times(2 * BLOCK_SIZE + 99, 1e9, gaps)).discontinuities == tuple(gaps)


def test_skipped_row_indices_are_a_discontinuity_and_give_no_rate(tmp_path):
    np.savetxt(tmp_path / "a.csv", np.c_[create_times(len(SAMPLES), 1, {70: 1}), SAMPLES], "%g", ",")
    capture = us.read(tmp_path / "a.csv")
    assert (capture.discontinuities, capture.rate) == ((70,), None)


def test_interleaved_iq_halves_the_discontinuity_index(tmp_path):
    WRITERS["header.csv"](tmp_path / "a.csv", create_times(len(SAMPLES), 2e6, {600: 10}))
    capture = us.read(tmp_path / "a.csv", "iq")
    assert (capture.discontinuities, capture.rate) == ((300,), 1e6)


def test_a_staircase_of_symbols_is_not_a_time_axis(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(len(SAMPLES)) % 16, y=SAMPLES)
    assert us.read(tmp_path / "a.npz", "y").discontinuities == ()
