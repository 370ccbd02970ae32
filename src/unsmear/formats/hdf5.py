"""Reader for HDF5 files, including MAT 7.3."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.formats.hdf5_links import find_aliases
from unsmear.formats.source import (
    FileContents,
    Setting,
    Table,
    check_expansion,
    convert_records_to_complex,
    get_table_dimensions,
    is_numeric,
)

_DATASET_DEPTH = sys.maxsize  # A dataset's own attributes take precedence over those of any group.


def import_h5py(operation: str) -> Any:
    """Return the h5py module, or raise an `InputError` that names the `operation` that requires it."""
    try:
        import h5py
    except ImportError as error:
        raise InputError(
            f"cannot {operation}: HDF5 and MAT 7.3 files require h5py, which is installed with unsmear only on "
            "Python 3.14; use Python 3.14 or another file format"
        ) from error
    return h5py


def read_hdf5(path: Path) -> FileContents:
    h5py = import_h5py(f"read {path}")
    groups, datasets = {}, {}

    def visit_item(name: str, item: Any) -> None:
        if name.startswith("#"):  # MATLAB internals.
            return
        if isinstance(item, h5py.Group):
            groups[name] = item
        elif isinstance(item, h5py.Dataset) and _is_readable(item):
            datasets[name] = item

    with _open_hdf5(path) as file:
        file.visititems(visit_item)  # Visits each object once, and follows no soft or external link.
        aliases = find_aliases(h5py, {"": file["/"], **groups}, datasets)
        tables = [_create_table(path, [name, *aliases[name]], dataset) for name, dataset in datasets.items()]
        check_expansion(path, sum(dataset.nbytes for dataset in datasets.values()))
    return FileContents(tables, (path,))


@contextmanager
def _open_hdf5(path: Path) -> Iterator[Any]:
    """Open `path` through a file object, which takes no HDF5 lock and so cannot conflict with the caller's handle."""
    with path.open("rb") as file, import_h5py(f"read {path}").File(file, "r") as hdf5_file:
        yield hdf5_file


def _is_readable(dataset: Any) -> bool:
    """Return whether `dataset` is numeric and stored in this file. Others could read arbitrary files."""
    is_text = "MATLAB_object_decode" in dataset.attrs or dataset.attrs.get("MATLAB_class") in (b"char", "char")
    is_local = not (dataset.external or dataset.is_virtual)
    return dataset.shape is not None and is_numeric(dataset.dtype) and is_local and not is_text


def _create_table(path: Path, names: list[str], dataset: Any) -> Table:
    is_matlab, stored_shape = "MATLAB_class" in dataset.attrs, dataset.shape
    shape = (0, 0) if dataset.attrs.get("MATLAB_empty") else stored_shape[::-1] if is_matlab else stored_shape
    row_count, column_count, is_transposed = get_table_dimensions(shape)
    table_axes = [axis for axis, size in enumerate(stored_shape) if size != 1][
        :: -1 if is_matlab != is_transposed else 1
    ]
    settings = sorted(_iter_settings(dataset, names), key=lambda setting: setting.depth)
    attributes = {setting.key: setting.value for setting in settings}
    gain, offset = attributes.get("YInc"), attributes.get("YOrg", 0.0)  # Keysight stores ADC counts.
    is_scaled, dtype = isinstance(gain, float) and dataset.dtype.kind in "iu", dataset.dtype

    def read_rows(start: int, stop: int, columns: Sequence[int]) -> Array:
        if start == stop:
            values = np.empty((0, column_count), dtype)
        else:
            with _open_hdf5(path) as file:
                selection = tuple(
                    slice(start, stop) if [axis] == table_axes[:1] else slice(None) for axis in range(len(stored_shape))
                )
                values = np.asarray(file[names[0]][selection])
            values = (
                values.reshape(column_count, -1).T
                if table_axes != sorted(table_axes)
                else values.reshape(-1, column_count)
            )
        selected = convert_records_to_complex(values.take(columns, axis=1))
        return selected * gain + offset if is_scaled else selected

    label, *aliases = (name.replace("/", ".") if is_matlab else name for name in names)
    return Table(label, shape, row_count, column_count, read_rows, settings=tuple(settings), aliases=tuple(aliases))


def _iter_settings(dataset: Any, names: list[str]) -> Iterator[Setting]:
    """Yield the scalar numeric attributes of `dataset`, and of the groups above each of its `names`."""
    parents = dict.fromkeys(parent for name in names for parent in PurePosixPath(name).parents)
    scopes = [(dataset.file[f"/{parent}"], len(parent.parts)) for parent in parents]
    for item, depth in [*scopes, (dataset, _DATASET_DEPTH)]:
        for key in item.attrs:
            attribute = item.attrs.get_id(key)
            if attribute.shape in ((), (1,), (1, 1)) and attribute.dtype.kind in "iuf":
                yield Setting(key, np.asarray(item.attrs[key]).item(), depth)
