"""Block-wise encoders for each output format."""

import hashlib
import math
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.formats.binary import get_component_dtype, get_sample_size
from unsmear.formats.filenames import SIGMF_DATA, SIGMF_META
from unsmear.formats.hdf5 import import_h5py
from unsmear.formats.sample_rate import to_positive_float
from unsmear.formats.sigmf import EXTENSION_RATE_KEY
from unsmear.formats.spool import Spool, iter_blocks, load_array

type OutputArray = Spool | Array

MAX_MAT_5_BYTES = 1 << 28  # SciPy writes MAT 5 from memory, so larger outputs use MAT 7.3.
_MAT_USERBLOCK_SIZE = 512  # Bytes that MAT 7.3 reserves for its header, before the HDF5 data.
_MAT_DESCRIPTION_SIZE = 116  # Bytes of header text, before the subsystem offset, version and endian indicator.
_MATLAB_CLASSES = {"float64": "double", "float32": "single", "bool": "logical"}  # Where NumPy's name differs.
_MAX_SIGMF_RATE = 1e12  # Hz. The maximum of core:sample_rate in SigMF's schema.
_SIGMF_EXTENSION = {"name": "unsmear", "version": "1.0.0", "optional": True}


def write_npy(file: IO[bytes], array: OutputArray) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    for block in iter_blocks(array):
        file.write(block.tobytes())


def write_npz(file: IO[bytes], arrays: Mapping[str, OutputArray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, array)


def write_mat(file: IO[bytes], arrays: Mapping[str, OutputArray]) -> None:
    """Write MAT 5, which all tools read, or MAT 7.3 above `MAX_MAT_5_BYTES`. Vectors become columns."""
    arrays = {name: _promote_to_double(array) for name, array in arrays.items()}
    if sum(array.nbytes for array in arrays.values()) <= MAX_MAT_5_BYTES:
        from scipy.io import savemat

        savemat(file, {name: load_array(array) for name, array in arrays.items()}, oned_as="column")
        return
    h5py = import_h5py("write a MAT 7.3 file")
    # Use a Python file object: HDF5's native driver crashes the process when the disk is full.
    with h5py.File(file, "w", userblock_size=_MAT_USERBLOCK_SIZE) as hdf5_file:
        for name, array in arrays.items():
            _write_matlab_variable(hdf5_file, name, array)
    file.seek(0)
    file.write(
        b"MATLAB 7.3 MAT-file, written by unsmear, HDF5 schema 1.00 .".ljust(_MAT_DESCRIPTION_SIZE)
        + bytes(8)
        + b"\0\2IM"
    )


def _promote_to_double(array: OutputArray) -> OutputArray:
    """Return a scalar, or a vector of Python integers, as double: MATLAB rounds any expression that has an integer."""
    if isinstance(array, Spool) or array.dtype.kind == "b" or (array.ndim and array.dtype != np.int64):
        return array
    return array.astype(np.result_type(array.dtype, np.float64))


def _write_matlab_variable(hdf5_file: Any, name: str, array: OutputArray) -> None:
    component_dtype = np.empty(0, array.dtype).real.dtype
    matlab_class = _MATLAB_CLASSES.get(component_dtype.name, component_dtype.name)
    shape = (*array.shape, 1, 1)[: max(len(array.shape), 2)]
    if 0 in shape:  # MATLAB stores an empty array's dimensions as its data.
        dataset = hdf5_file.create_dataset(name, data=np.array(shape, np.uint64))
        dataset.attrs["MATLAB_empty"] = np.uint8(1)
    else:
        stored_dtype = (
            np.dtype([("real", component_dtype), ("imag", component_dtype)]) if array.dtype.kind == "c" else array.dtype
        )
        stored_dtype = np.dtype(np.uint8) if matlab_class == "logical" else stored_dtype
        dataset, start = hdf5_file.create_dataset(name, shape[::-1], stored_dtype), 0
        for block in iter_blocks(array):
            columns = np.ascontiguousarray(block.reshape(-1, *shape[1:]).T)
            dataset[..., start : start + len(block)] = columns.view(stored_dtype)
            start += len(block)
    dataset.attrs["MATLAB_class"] = np.bytes_(matlab_class)
    if matlab_class == "logical":
        dataset.attrs["MATLAB_int_decode"] = np.int32(1)


def write_csv(file: IO[bytes], arrays: Mapping[str, OutputArray]) -> None:
    """Write equal-length `arrays` as columns, with headers such as `symbols`, `llr_1` and `equalized_re`."""
    column_headers = [
        name + (f"_{column + 1}" if len(array.shape) > 1 else "") + part
        for name, array in arrays.items()
        for column in range(math.prod(array.shape[1:]))
        for part in (("_re", "_im") if array.dtype.kind == "c" else ("",))
    ]
    file.write(f"{','.join(column_headers)}\n".encode())
    for blocks in zip(*map(iter_blocks, arrays.values()), strict=True):
        rows = zip(*(cells for block in blocks for cells in _format_csv_columns(block)), strict=True)
        file.write("".join(f"{','.join(row)}\n" for row in rows).encode())


def _format_csv_columns(block: Array) -> Iterator[Iterator[str]]:
    for column in block.reshape(len(block), -1).T:
        for part in (column.real, column.imag) if column.dtype.kind == "c" else (column,):
            template = "{:.9g}" if part.dtype == np.float32 else "{:d}" if part.dtype.kind == "b" else "{}"
            yield map(template.format, part.tolist())


def encode_raw_blocks(name: str, array: OutputArray, datatype: str) -> Iterator[bytes]:
    """Yield `array` as row-major bytes. Raise `InputError` if `datatype` would lose more than precision."""
    component_dtype, is_complex = get_component_dtype(datatype), datatype.startswith("c")
    if array.dtype.kind == "c" and not is_complex:
        raise InputError(f"{name} is not real, so it cannot be written as {datatype}; use .cf32")
    if component_dtype.kind != "f" and array.dtype.kind in "fc":
        raise InputError(f"{name} is not an integer array, so it cannot be written as {datatype}; use .f32 or .cf32")
    for block in iter_blocks(array):
        values = np.stack([block.real, block.imag], axis=-1) if is_complex else block
        stored = values.astype(component_dtype)
        if component_dtype.kind != "f" and (stored != values).any():
            raise InputError(f"{name} has values that do not fit in {datatype}; use .i32")
        yield stored.tobytes()


def write_sigmf_dataset(file: IO[bytes], name: str, array: OutputArray, rate: float | None) -> bytes:
    """Write the samples and return the encoded metadata. Each row, such as one symbol's LLRs, is contiguous."""
    import sigmf

    datatype, digest = _select_sigmf_datatype(array), hashlib.sha512()
    for data in encode_raw_blocks(name, array, datatype):
        digest.update(data)
        file.write(data)
    fields: dict[str, Any] = {
        "core:datatype": datatype,
        "core:description": name,
        "core:recorder": "unsmear",
        "core:sha512": digest.hexdigest(),
    }
    if sample_rate := to_positive_float(rate and float(rate) * math.prod(array.shape[1:])):
        if sample_rate <= _MAX_SIGMF_RATE:
            fields["core:sample_rate"] = sample_rate
        else:
            fields |= {"core:extensions": [_SIGMF_EXTENSION], EXTENSION_RATE_KEY: sample_rate}
    recording = sigmf.SigMFFile(global_info=fields)
    recording.add_capture(0)
    return f"{recording.dumps()}\n".encode()


def write_sigmf_archive(file: IO[bytes], stem: str, name: str, array: OutputArray, rate: float | None) -> None:
    """Write a SigMF archive. The tar layout is written directly because `tarfile` cannot add a member in blocks."""

    def write_header(suffix: str, size: int) -> None:
        member = tarfile.TarInfo(f"{stem}/{stem}{suffix}")
        member.size = size
        file.write(bytes(-file.tell() % tarfile.BLOCKSIZE) + member.tobuf(tarfile.PAX_FORMAT))

    write_header(SIGMF_DATA, math.prod(array.shape) * get_sample_size(_select_sigmf_datatype(array)))
    metadata = write_sigmf_dataset(file, name, array, rate)
    write_header(SIGMF_META, len(metadata))
    file.write(metadata + bytes(-len(metadata) % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE))


def _select_sigmf_datatype(array: OutputArray) -> str:
    """Return a floating-point datatype, because SigMF readers rescale integers to ±1 as they would ADC counts."""
    if array.dtype.kind in "iu" and any((block.astype(np.float32) != block).any() for block in iter_blocks(array)):
        return "rf64_le"
    return "cf32_le" if array.dtype.kind == "c" else "rf32_le"
