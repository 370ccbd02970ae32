import os
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import sigmf
from scipy.io import loadmat, matlab

import unsmear as us
from unsmear.formats import encoders
from unsmear.formats.writing import check_destination, open_writer, write_arrays
from unsmear.modulation.llr_conventions import to_convention

_rng = np.random.default_rng(0)

SYMBOL_COUNT = 70_000  # More than one block of the spool.

PER_SYMBOL = {
    "symbols": _rng.integers(0, 4, SYMBOL_COUNT, np.int32),
    "bits": _rng.integers(0, 2, (SYMBOL_COUNT, 2), np.uint8),
    "llr": _rng.normal(size=(SYMBOL_COUNT, 2)).astype(np.float32),
    "equalized": _rng.normal(size=2 * SYMBOL_COUNT).astype(np.float32).view(np.complex64),
}

STATIC_ARRAYS = {"taps": np.array([0.1, 1 - 0.3j, 0.2j]), "start": 7.0}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_in_blocks(path):
    with open_writer(path, rate=1e6) as writer:
        for block in (slice(0), slice(1), slice(1, 4097), slice(0), slice(4097, None)):
            writer.append_rows(**{name: array[block] for name, array in PER_SYMBOL.items()})
        writer.add_arrays(**STATIC_ARRAYS)


@pytest.mark.parametrize(("path", "load"), [("out.npz", np.load), ("out.MAT", loadmat)])
def test_every_array_round_trips_through_native_reader(path, load):
    write_in_blocks(path)
    for name, array in (PER_SYMBOL | STATIC_ARRAYS).items():
        np.testing.assert_array_equal(load(path)[name].squeeze(), array, strict=True)
    assert os.listdir() == [path]


def test_a_large_mat_file_is_version_7_3(monkeypatch):
    monkeypatch.setattr(encoders, "MAX_MAT_5_BYTES", 1000)
    write_in_blocks("out.mat")
    assert matlab.matfile_version("out.mat") == (2, 0)
    for name, array in (("equalized", PER_SYMBOL["equalized"]), ("llr:2", PER_SYMBOL["llr"][:, 1]), ("start", [7])):
        np.testing.assert_array_equal(us.read("out.mat", name).samples, array)


@pytest.mark.parametrize("max_mat_5_bytes", [0, 1000])
def test_mat_scalars_and_index_vectors_are_doubles(monkeypatch, max_mat_5_bytes):
    monkeypatch.setattr(encoders, "MAX_MAT_5_BYTES", max_mat_5_bytes)
    arrays = {"sps": 2, "lead": np.int32(7), "offset": np.float32(0.5), "segment_lengths": [2**40 + 1, 3]}
    write_arrays("out.mat", arrays)
    for name, value in arrays.items():
        np.testing.assert_array_equal(us.read("out.mat", name).samples, np.array(value, float, ndmin=1), strict=True)


def test_csv_has_one_row_per_symbol_at_full_precision():
    write_in_blocks("out.csv")
    assert Path("out.csv").read_text().startswith("symbols,bits_1,bits_2,llr_1,llr_2,equalized_re,equalized_im\n")
    np.testing.assert_array_equal(np.loadtxt("out.csv", "f4", delimiter=",", skiprows=1)[:, 3:5], PER_SYMBOL["llr"])
    equalized = us.read("out.csv", "equalized_re+equalized_im").samples
    np.testing.assert_array_equal(equalized.astype(np.complex64), PER_SYMBOL["equalized"])
    write_in_blocks("taps.csv:taps")
    np.testing.assert_array_equal(us.read("taps.csv").samples, STATIC_ARRAYS["taps"])


def test_csv_of_static_arrays_keeps_every_column():
    write_arrays("out.csv", {"snr": [-1.5, 2], "bits": [10, 20], "passed": [False, True]})
    assert Path("out.csv").read_text() == "snr,bits,passed\n-1.5,10,0\n2.0,20,1\n"


@pytest.mark.parametrize(
    ("path", "name", "rate"),
    [
        ("out.sigmf-meta", "equalized", 1e6),
        ("out.sigmf", "equalized", 1e6),
        ("out.sigmf-data:llr", "llr", 2e6),
        ("out.sigmf-meta:symbols", "symbols", 1e6),
        ("out.sigmf:bits", "bits", 2e6),
    ],
)
def test_sigmf_passes_the_librarys_validation_and_checksum(path, name, rate):
    write_in_blocks(path)
    recording = sigmf.sigmffile.fromfile(path.partition(":")[0])
    recording.validate()
    assert recording.get_global_field("core:sample_rate") == rate
    np.testing.assert_array_equal(recording[:], PER_SYMBOL[name].ravel())


@pytest.mark.parametrize("path", ["out.sigmf-meta", "out.sigmf"])
@pytest.mark.parametrize("rate", [1e-3, 5e11, 5.1e11, 1e15])
def test_sigmf_validates_and_keeps_its_rate_above_the_schemas_maximum(path, rate):
    write_arrays(path, {"llr": PER_SYMBOL["llr"][:10]}, rate=rate)
    with warnings.catch_warnings(action="error"):  # The library only warns of an undeclared extension.
        sigmf.sigmffile.fromfile(path).validate()
    assert us.read(path).rate == 2 * rate


def test_sigmf_integers_beyond_float32_are_exact():
    write_arrays("out.sigmf-meta", {"segment_start_samples": [2**24 + 1]})
    assert us.read("out.sigmf-meta").samples.tolist() == [2**24 + 1]


@pytest.mark.parametrize(
    ("path", "name", "stored_dtype"),
    [
        ("o.f32", "llr", "<f4"),
        ("o.cf32", "equalized", "<c8"),
        ("o.u8", "symbols", "u1"),
        ("o.i16_be:BITS", "bits", ">i2"),
    ],
)
def test_raw_output_is_equal_at_once_and_in_blocks(path, name, stored_dtype):
    for write in (write_in_blocks, lambda path: write_arrays(path, PER_SYMBOL | STATIC_ARRAYS)):
        write(path)
        np.testing.assert_array_equal(np.fromfile(path.partition(":")[0], stored_dtype), PER_SYMBOL[name].ravel())


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("out.f32:equalized", "not real"),
        ("out.i8:llr", "not an integer array"),
        ("out.ci16", "use .cf32"),
        ("out.npy:tap", "from symbols, bits, llr, equalized, taps, start"),
    ],
)
def test_unrepresentable_array_is_rejected(path, cause):
    with pytest.raises(us.InputError, match=cause):
        write_in_blocks(path)
    assert not os.listdir()


def test_integer_overflow_is_rejected():
    with pytest.raises(us.InputError, match="do not fit"):
        write_arrays("out.u8", {"symbols": [1, 256]})


@pytest.mark.parametrize("path", ["out.npz", "out.csv", "out.sigmf-meta", "out.f32"])
def test_failure_preserves_existing_files(path):
    def fail_during_write():
        with open_writer(path) as writer:
            writer.append_rows(llr=[1.0], equalized=[1.0])
            raise us.NoLockError

    write_in_blocks(path)
    before = {file: file.read_bytes() for file in Path().iterdir()}
    with pytest.raises(us.NoLockError):
        fail_during_write()
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_input_files_are_rejected_as_destinations():
    write_in_blocks("in.sigmf-meta")
    os.symlink("in.sigmf-data", "link.cf32")
    for path in ("in.sigmf-meta", "in.sigmf-data:llr", "link.cf32"):
        for input_path in ("in.sigmf-meta", "in.sigmf-data"):
            with pytest.raises(us.InputError, match="it is an input"):
                check_destination(path, [input_path])
    check_destination("in.sigmf", ["in.sigmf-meta"])


@pytest.mark.parametrize("path", ["out.npz", "out.mat", "out.sigmf:llr"])
def test_memory_does_not_grow_with_the_output(path, monkeypatch):
    monkeypatch.setattr(encoders, "MAX_MAT_5_BYTES", 1000)
    write_in_blocks(path)  # Imports what the format needs.
    tracemalloc.start()
    with open_writer(path) as writer:
        for _ in range(40):
            writer.append_rows(llr=PER_SYMBOL["llr"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * PER_SYMBOL["llr"].nbytes


@pytest.mark.parametrize(
    ("tool", "llr", "bits"),
    [
        ("unsmear", [3, -1], [0, 1]),
        ("Sionna", [-3, 1], [0, 1]),
        ("GNU Radio", [-3, 1], [0, 1]),
        ("aff3ct", [-1, 3], [1, 0]),
    ],
)
def test_llr_convention_sets_sign_and_bit_order(tool, llr, bits):
    """Expected values are from Sionna's SymbolLogits2LLRs, GNU Radio's calc_soft_dec and AFF3CT's Modem_generic."""
    converted = to_convention(np.array([[3.0, -1.0]]), np.array([[0, 1]]), tool)
    assert [array.tolist() for array in converted] == [[llr], [bits]]
