"""Output of results, at once or in blocks. A path ending in :NAME writes only that array."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core.arrays import Array
from unsmear.core.atomic import group_atomic_writes, open_atomic_writer, translate_write_errors
from unsmear.core.errors import InputError
from unsmear.formats import encoders
from unsmear.formats.destinations import check_destinations
from unsmear.formats.encoders import OutputArray
from unsmear.formats.filenames import (
    SIGMF_ARCHIVE,
    SIGMF_DATA,
    SIGMF_META,
    get_component_paths,
    parse_datatype,
    split_source,
)
from unsmear.formats.hdf5 import import_h5py
from unsmear.formats.spool import Spool

_MULTI_ARRAY_ENCODERS = {".npz": encoders.write_npz, ".mat": encoders.write_mat, ".csv": encoders.write_csv}
_SINGLE_ARRAY_SUFFIXES = (".npy", SIGMF_META, SIGMF_DATA, SIGMF_ARCHIVE)


class Writer:
    """A collector of one file's arrays. `open_writer` creates it, and writes the file when its context exits."""

    def __init__(self, path: str | os.PathLike[str], exit_stack: ExitStack) -> None:
        file, name = split_source(os.fspath(path))
        self._path, self._name, self._exit_stack = Path(file), (name or "").strip(), exit_stack
        self._suffix = self._path.suffix.lower()
        default_name = _get_default_array_name(self._path)
        self._selected_name = self._name.lower() or default_name
        self._arrays: dict[str, OutputArray] = {}
        self._is_appended: dict[str, bool] = {}  # For every array passed in, selected or not.

    def append_rows(self, **arrays: ArrayLike) -> None:
        """Append rows to `arrays` that have one row per symbol."""
        for name, block in self._select_arrays(arrays, is_appended=True):
            if not isinstance(spool := self._arrays.get(name), Spool):
                # In the output directory, because the system's temporary directory is often in RAM.
                file = self._exit_stack.enter_context(tempfile.TemporaryFile(dir=self._path.parent))  # noqa: SIM115
                spool = self._arrays[name] = Spool(name, file)
            spool.extend(np.atleast_1d(block))

    def add_arrays(self, **arrays: ArrayLike) -> None:
        """Add complete `arrays`, such as the constellation points or the filter taps."""
        self._arrays.update(self._select_arrays(arrays, is_appended=False))

    def write_file(self, rate: float | None) -> None:
        arrays = {name: array for name, array in self._arrays.items() if self._is_selected(name)}
        if not arrays:
            choices = ", ".join(self._is_appended)
            raise InputError(
                f"there is no {self._selected_name!r} to write; choose as {self._path}:NAME from {choices}"
            )
        if self._suffix == ".csv":
            arrays = {name: array for name, array in arrays.items() if self._is_appended[name]} or arrays
            if len({array.shape[:1] or (1,) for array in arrays.values()}) > 1:
                raise InputError(f"{', '.join(arrays)} differ in length; choose one as {self._path}:NAME")
        if self._suffix in _MULTI_ARRAY_ENCODERS:
            with open_atomic_writer(self._path) as file:
                _MULTI_ARRAY_ENCODERS[self._suffix](file, arrays)
        else:
            ((name, array),) = arrays.items()
            is_time_series = self._is_appended[name] or not any(self._is_appended.values())  # Not taps or points.
            self._write_single_array(name, array, rate if is_time_series else None)

    def _write_single_array(self, name: str, array: OutputArray, rate: float | None) -> None:
        if self._suffix in (SIGMF_META, SIGMF_DATA):
            metadata_path, dataset_path = get_component_paths(self._path)
            with group_atomic_writes():
                with open_atomic_writer(dataset_path) as file:
                    metadata = encoders.write_sigmf_dataset(file, name, array, rate)
                with open_atomic_writer(metadata_path) as file:
                    file.write(metadata)
            return
        with open_atomic_writer(self._path) as file:
            if self._suffix == SIGMF_ARCHIVE:
                encoders.write_sigmf_archive(file, self._path.stem, name, array, rate)
            elif datatype := parse_datatype(self._suffix[1:]):
                file.writelines(encoders.encode_raw_blocks(name, array, datatype))
            else:
                encoders.write_npy(file, array)

    def _select_arrays(self, arrays: Mapping[str, ArrayLike], is_appended: bool) -> Iterator[tuple[str, Array]]:
        self._is_appended.update(dict.fromkeys(arrays, is_appended))
        for name in filter(self._is_selected, arrays):
            if (array := np.asarray(arrays[name])).dtype.kind not in "biufc":
                raise InputError(f"cannot write {name}: it is not a numeric array")
            yield name, array

    def _is_selected(self, name: str) -> bool:
        return self._selected_name in (None, name.lower()) or (not self._name and len(self._is_appended) == 1)


def _get_default_array_name(path: Path) -> str | None:
    """Return the array that a single-array format stores when no NAME is given; None for multi-array formats."""
    if (suffix := path.suffix.lower()) in _MULTI_ARRAY_ENCODERS:
        return None
    if suffix in _SINGLE_ARRAY_SUFFIXES:
        return "equalized"
    if (datatype := parse_datatype(suffix[1:])) is None:
        raise InputError(
            f"cannot write {path}: the name must end in .npz or .mat, .csv, .npy, .sigmf-meta, .sigmf, "
            "or a raw type such as .f32, .cf32 or .u8"
        )
    if datatype[0] == "c" and datatype[1] != "f":
        raise InputError(f"cannot write {path}: an integer type would quantize the signal; use .cf32")
    return "equalized" if datatype[0] == "c" else "llr" if datatype[1] == "f" else "symbols"


def check_destination(path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Raise `InputError` if the FILE[:NAME] in `path` cannot be written or is one of the files of `inputs`."""
    _get_default_array_name(file := Path(split_source(os.fspath(path))[0]))
    check_destinations([file], inputs)


def check_output_size(path: str | os.PathLike[str], byte_counts: Mapping[str, int]) -> None:
    """Raise `InputError` if arrays of these sizes, by name, make FILE[:NAME] a MAT 7.3 file and h5py is missing."""
    file, name = split_source(os.fspath(path))
    byte_count = byte_counts.get(name.strip().lower(), 0) if name else sum(byte_counts.values())
    if Path(file).suffix.lower() == ".mat" and byte_count > encoders.MAX_MAT_5_BYTES:
        import_h5py(f"write {byte_count >> 20:,} MiB to {file}, which exceeds the limit for MAT 5")


@contextmanager
def open_writer(path: str | os.PathLike[str], *, rate: float | None = None) -> Iterator[Writer]:
    """Yield a `Writer` whose file replaces `path` only if the context exits normally. `rate` is in rows per second."""
    check_destination(path)
    with translate_write_errors(path), ExitStack() as exit_stack:
        yield (writer := Writer(path, exit_stack))
        writer.write_file(rate)


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, ArrayLike], *, rate: float | None = None) -> None:
    with open_writer(path, rate=rate) as writer:
        writer.add_arrays(**arrays)
