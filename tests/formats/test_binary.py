import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import wave
from pathlib import Path

import h5py
import numpy as np
import pytest
import sigmf
import soundfile
from scipy.io import savemat

import unsmear as us
from unsmear.formats.filenames import split_source
from unsmear.formats.reading import open_source

COUNTS = np.random.default_rng(0).integers(0, 100, (50, 2))

I, Q = COUNTS.T  # noqa: E741

IQ = I + 1j * Q

COMPONENT_TYPES = [f"{kind}_{order}" for kind in ("f32", "f64", "i32", "i16", "u32", "u16") for order in ("le", "be")]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_signal_equals(path, expected, name=None, rate=None, **options):
    """Check the length, the rate, and slices read in arbitrary order."""
    source = open_source(path, name, **options)
    assert (len(source), source.rate) == (len(expected), rate)
    for index_range in (slice(7, 31), slice(None), slice(3, 3), slice(-2, 999), slice(9, 2), slice(0, 1)):
        samples = source[index_range]
        assert (samples.dtype, samples.dtype.isnative, samples.flags.writeable) == (source.dtype, True, True)
        assert samples.tolist() == expected[index_range].tolist()


def write_sigmf_recording(data, datatype, captures=(), stem="capture", **fields):
    fields = {f"core:{key}": value for key, value in {"datatype": datatype, "version": "1.2.0", **fields}.items()}
    Path(f"{stem}.sigmf-meta").write_text(json.dumps({"global": fields, "captures": captures, "annotations": []}))
    Path(fields.get("core:dataset", f"{stem}.sigmf-data")).write_bytes(data)


@pytest.mark.parametrize("component", [*COMPONENT_TYPES, "i8", "u8"])
def test_every_sigmf_datatype_is_read_from_sigmf_and_raw_files(component):
    stored_dtype = np.dtype(f"{'>' if component.endswith('be') else '<'}{component[0]}{int(component[1:3]) // 8}")
    dc_offset = np.iinfo(stored_dtype).max / 2 * (1 + 1j) if stored_dtype.kind == "u" else 0
    write_sigmf_recording(COUNTS.astype(stored_dtype).tobytes(), f"c{component}", sample_rate=2e6)
    assert_signal_equals("capture.sigmf-meta", IQ - dc_offset, rate=2e6)
    assert_signal_equals("capture.sigmf-data", IQ - dc_offset, format=f"c{component}")
    write_sigmf_recording(COUNTS.astype(stored_dtype).tobytes(), f"r{component}", num_channels=2)
    assert_signal_equals("capture.sigmf-data", Q, "2")
    assert_signal_equals("capture", IQ, "iq")
    with pytest.raises(us.InputError, match=r"2 channels; choose one as capture\.sigmf-meta:1"):
        us.read("capture.sigmf-meta")


def test_sigmf_keeps_double_precision_and_complex_channels():
    write_sigmf_recording(np.column_stack([IQ, IQ / 3]).tobytes(), "cf64_le", num_channels=2)
    assert_signal_equals("capture.sigmf-meta", IQ / 3, 2)


@pytest.mark.parametrize("index_offset", [0, 1000])
def test_sigmf_headers_and_trailers_are_not_samples(index_offset):
    data = COUNTS.astype("<i2").tobytes()
    captures = [
        {"core:sample_start": index_offset + start, "core:header_bytes": size} for start, size in ((0, 3), (20, 5))
    ]
    write_sigmf_recording(
        b"abc" + data[:80] + b"defgh" + data[80:] + b"z",
        "ci16_le",
        captures,
        dataset="a.dat",
        trailing_bytes=1,
        offset=index_offset,
    )
    assert_signal_equals("capture.sigmf-meta", IQ)
    assert {path.name for path in open_source("capture.sigmf-meta").paths} == {"capture.sigmf-meta", "a.dat"}


@pytest.mark.parametrize("index_offset", [0, 1000])
@pytest.mark.parametrize(
    ("stream_offsets", "expected"),
    [
        ((5, 5, 5), ()),
        ((None, 0, None), ()),
        ((5, 79, 79), (20,)),
        ((None, 500, 500), (20,)),  # An omitted core:global_index equals core:sample_start.
        ((0, 500, None), (20, 30)),
    ],
)
def test_sigmf_global_index_jump_is_a_discontinuity(index_offset, stream_offsets, expected):
    captures = [
        {"core:sample_start": start} | ({} if offset is None else {"core:global_index": start + offset})
        for start, offset in zip(range(index_offset + 10, index_offset + 31, 10), stream_offsets, strict=True)
    ]
    write_sigmf_recording(IQ.tobytes(), "cf64_le", captures, offset=index_offset)
    capture = us.read("capture.sigmf-meta")
    assert (capture.discontinuities, bool(capture.warnings)) == (expected, bool(expected))
    np.testing.assert_array_equal(capture.samples, IQ)


@pytest.mark.parametrize(("frequency", "expects_warning"), [(1e9, False), (2e9, True)])
def test_sigmf_frequency_change_logs_warning(caplog, frequency, expects_warning):
    captures = [{"core:sample_start": start, "core:frequency": value} for start, value in ((0, 1e9), (20, frequency))]
    write_sigmf_recording(IQ.tobytes(), "cf64_le", captures)
    assert_signal_equals("capture.sigmf-meta", IQ)
    assert ("core:frequency changes at sample 20" in caplog.text) == expects_warning


def test_sigmf_tar_and_zip_archives_are_read():
    write_sigmf_recording(IQ.astype("<c8").tobytes(), "cf32_le", [{"core:sample_start": 0}], sample_rate=5.0)
    sigmf.sigmffile.fromfile("capture.sigmf-meta").archive("one.sigmf")
    assert_signal_equals("one.sigmf", IQ, rate=5)
    write_sigmf_recording(I.astype("u1").tobytes(), "ru8", stem="other")
    with tarfile.open("two.sigmf.gz", "w:gz") as archive:
        for path in Path().glob("*.sigmf-*"):
            archive.add(path, f"{path.stem}/{path}")
    assert_signal_equals("two.sigmf.gz", I, "other")
    shutil.unpack_archive("one.sigmf", "unpacked", "tar")
    os.rename(shutil.make_archive("one", "zip", "unpacked"), "one.sigmf.zip")
    assert_signal_equals("one.sigmf.zip", IQ, rate=5)


@pytest.mark.parametrize(
    ("size", "fields", "cause"),
    [
        (7, {}, "truncated"),
        (0, {}, "is empty"),
        (8, {"datatype": "cf16"}, "not a SigMF datatype"),
        (8, {"num_channels": 0}, "core:num_channels"),
        (8, {"trailing_bytes": 12}, "truncated"),
        (8, {"dataset": "./up.dat"}, "same directory"),
    ],
)
def test_invalid_sigmf_is_rejected(size, fields, cause):
    write_sigmf_recording(bytes(size), **{"datatype": "ci16_le", **fields})
    with pytest.raises(us.InputError, match=cause):
        us.read("capture.sigmf-meta")


@pytest.mark.parametrize(
    ("suffix", "stored_dtype", "expected"),
    [
        *((suffix, "<f4", IQ) for suffix in ("c64", "CF32", "cfile", "fc32")),
        *((suffix, "<i2", IQ) for suffix in ("ci16", "cs16", "sc16")),
        ("cs8", "i1", IQ),
        ("cu8", "u1", IQ - 127.5 - 127.5j),
        ("f32", "<f4", COUNTS.ravel()),
        ("u8", "u1", COUNTS.ravel()),
    ],
)
def test_raw_datatype_is_inferred_from_suffix(suffix, stored_dtype, expected):
    COUNTS.astype(stored_dtype).tofile(f"capture.{suffix}")
    assert_signal_equals(f"capture.{suffix}", expected)


def test_wav_is_read_and_truncation_is_rejected():
    for sample_width, channels, expected in ((2, 1, COUNTS.ravel() - 50), (2, 2, IQ - 50 - 50j), (3, 2, IQ - 50 - 50j)):
        with wave.open("capture.wav", "wb") as file:
            file.setparams((channels, sample_width, 48000, 0, "NONE", ""))
            file.writeframes(
                b"".join(int(count - 50).to_bytes(sample_width, "little", signed=True) for count in COUNTS.flat)
            )
        assert_signal_equals("capture.wav", expected, rate=48000)
    assert_signal_equals("capture.wav", Q - 50, "2", rate=48000)
    Path("truncated.wav").write_bytes(Path("capture.wav").read_bytes()[:-60])
    with pytest.raises(us.InputError, match="truncated"):
        us.read("truncated.wav")
    soundfile.write("float.wav", COUNTS / 128, 8000, "FLOAT", format="RF64")
    assert_signal_equals("float.wav", IQ / 128, rate=8000)
    Path("truncated.wav").write_bytes(Path("float.wav").read_bytes()[:-64])
    with pytest.raises(us.InputError, match="truncated"):
        us.read("truncated.wav")


def test_samples_omitted_from_wav_header_log_warning(caplog):
    soundfile.write("capture.wav", COUNTS / 128, 8000)
    us.read("capture.wav")
    assert not caplog.text
    Path("capture.wav").write_bytes(Path("capture.wav").read_bytes() + bytes(100_000))
    us.read("capture.wav")
    assert "omits 100,044 bytes" in caplog.text


def test_numpy_arrays_are_read_in_any_layout():
    for array in (COUNTS, np.asfortranarray(COUNTS), IQ[None], IQ.astype(">c8")[:, None, None]):
        np.save("capture.npy", array)
        assert_signal_equals("capture.npy", IQ)
    for array in (COUNTS.T, COUNTS.T.copy()):
        np.savez_compressed("capture.npz", rx=array, fs=2e9)
        assert_signal_equals("capture.npz", Q, "rx:2", rate=2e9)
        assert_signal_equals("capture.npz", IQ, "iq", rate=2e9)
    np.save("timed.npy", np.column_stack([np.arange(50) / 8e9, Q]))
    assert_signal_equals("timed.npy", Q, rate=8e9)
    np.savez("capture.npz", t=np.arange(50) / 8e9, rx_re=I, rx_im=Q)
    assert_signal_equals("capture.npz", IQ, rate=8e9)
    assert_signal_equals("capture.npz", Q + 1j * I, "rx_im+rx_re", rate=8e9)


def test_a_pickle_is_never_loaded():
    class PickleProbe:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    np.savez("capture.npz", rx=I, settings=np.array([PickleProbe()]))
    assert_signal_equals("capture.npz", I)
    np.save("objects.npy", np.array([PickleProbe()]))
    Path("plain.npy").write_bytes(pickle.dumps(PickleProbe()))
    for name in ("objects.npy", "plain.npy"):
        with pytest.raises(us.InputError):
            us.read(name)
    assert not Path("unpickled").exists()


def test_mat_5_variables_and_rates_are_read():
    channels = {"Channel_1": {"Data": I, "XInc": 1e-9}, "Channel_2": {"Data": Q, "XInc": 5e-10}, "tx": Q}
    savemat(
        "capture.mat", {**channels, "both": COUNTS, "xy": np.column_stack([np.arange(50) / 4e3, I]), "note": "text"}
    )
    assert_signal_equals("capture.mat", Q, "channel_2", rate=2e9)
    assert_signal_equals("capture.mat", Q, "tx")
    assert_signal_equals("capture.mat", I, "xy", rate=4e3)
    assert_signal_equals("capture.mat", IQ, "both:iq")
    with pytest.raises(us.InputError, match=r"I/Q or two channels.*capture\.mat:both:iq"):
        us.read("capture.mat", "both")


def test_mat_7_3_numeric_variables_are_read():
    with h5py.File("capture.mat", "w", userblock_size=512) as file:
        arrays = {"s/rx": IQ.view([("real", "f8"), ("imag", "f8")])[None], "both": COUNTS.T, "wide": COUNTS}
        for name, array in {**arrays, "s/Fs": [[8e9]], "note": np.uint16([[104], [105]])}.items():
            file.create_dataset(name, data=array).attrs["MATLAB_class"] = np.bytes_(
                "char" if name == "note" else "double"
            )
    with open("capture.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    assert_signal_equals("capture.mat", IQ, "s.rx", rate=8e9)
    assert_signal_equals("capture.mat", Q, "both:2")
    assert_signal_equals("capture.mat", Q, "wide:2")
    with pytest.raises(us.InputError, match="no numeric array named 'note'"):
        us.read("capture.mat", "note")


def test_hdf5_attributes_set_scale_and_rate():
    Path("secret").write_bytes(bytes(50))
    with h5py.File("capture.h5", "w") as file:
        for name, counts in (("Channel 1", I), ("Channel 3", Q)):
            group = file.create_group(f"Waveforms/{name}")
            group.attrs.update(XInc=1.25e-11, YInc=0.5, YOrg=-1.0, YUnits="Volt")
            group.create_dataset(f"{name}Data", data=counts.astype("i2"), compression="gzip")
        file.create_dataset("outside", (50,), "u1", external=[("secret", 0, 50)])
        file["linked"] = h5py.ExternalLink("other.h5", "rx")
    with h5py.File("other.h5", "w") as file:
        file["rx"] = I
    with h5py.File("other.h5"):  # The caller also has the file open.
        assert_signal_equals("other.h5", I)
    assert_signal_equals("capture.h5", Q / 2 - 1, "Channel 3", rate=8e10)
    assert_signal_equals("capture.h5", Q / 2 - 1, "3", rate=8e10)
    assert_signal_equals("capture.h5", IQ / 2 - 1 - 1j, "/Waveforms/Channel 1/Channel 1Data+channel 3", rate=8e10)
    for name in ("outside", "linked"):
        with pytest.raises(us.InputError, match=f"no numeric array named '{name}'"):
            us.read("capture.h5", name)


def test_hdf5_links_are_names_of_one_signal():
    with h5py.File("other.h5", "w") as file:
        file["rx"] = Q
    with h5py.File("capture.h5", "w") as file:
        file["scope/ch1/data"] = I
        file["scope/ch1"].attrs.update(XInc=1e-9, YInc=0.5)
        file["a_hard"] = file["scope/ch1/data"]  # HDF5 visits this name first.
        file["soft"] = h5py.SoftLink("/scope/ch1/data")
        file["scope/relative"] = h5py.SoftLink("./ch1/data")
        file["latest"] = h5py.SoftLink("/scope")
        file["chained"] = h5py.SoftLink("latest/relative")
        file["scope/root"] = file["/"]
        file["cycle"], file["dangling"] = h5py.SoftLink("/cycle"), h5py.SoftLink("/missing")
        file["external"], file["indirect"] = h5py.ExternalLink("other.h5", "/"), h5py.SoftLink("/external/rx")
    for name in (None, "a_hard", "soft", "/scope/ch1/data", "scope/relative", "latest/ch1/data", "latest", "chained"):
        assert_signal_equals("capture.h5", I / 2, name, rate=1e9)
    for name in ("cycle", "dangling", "external/rx", "indirect"):
        with pytest.raises(us.InputError, match=f"no numeric array named '{name}'"):
            us.read("capture.h5", name)


def test_hdf5_links_to_times_and_rates_apply_to_their_group():
    with h5py.File("capture.h5", "w") as file:
        file["a/rx"], file["a/fs"], file["b/rx"], file["b/fs"] = I, 2e9, Q, h5py.SoftLink("/a/fs")
        file["axis"], file["c/rx"], file["c/time"] = np.arange(40) / 8e9, I[:40], h5py.SoftLink("/axis")
    assert_signal_equals("capture.h5", Q, "b/rx", rate=2e9)
    assert_signal_equals("capture.h5", I[:40], "c/rx", rate=8e9)


def test_names_and_paths_may_contain_colons():
    Path("at 10:30.bin").touch()
    assert split_source("at 10:30.bin") == ("at 10:30.bin", None)
    assert split_source("at 10:30.bin:rx:2") == ("at 10:30.bin", "rx:2")
    assert split_source(r"C:\new.mat:scope.rx:iq") == (r"C:\new.mat", "scope.rx:iq")
    assert split_source("new.csv:") == ("new.csv", None)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_block_iteration_uses_bounded_memory():
    count = 1 << 25
    write_sigmf_recording(b"", "cf32_le")
    os.truncate("capture.sigmf-data", 8 * count)
    np.lib.format.open_memmap("capture.npy", "w+", "f4", (count, 2))
    with h5py.File("capture.h5", "w") as file:
        file.create_dataset("rx", (count,), "c8")
    script = f"""
import h5py, sigmf
from unsmear.formats.reading import open_source
def get_peak_memory():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) << 10
before = get_peak_memory()
for name in ("capture.sigmf-meta", "capture.npy", "capture.h5"):
    assert sum(map(len, open_source(name).blocks())) == {count}
assert get_peak_memory() - before < {8 * count // 3}, get_peak_memory() - before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
