"""Reader for NumPy .npy and .npz files. `np.load` cannot read a slice of an archive member."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from unsmear.core.arrays import Array
from unsmear.formats.archives import list_zip_members
from unsmear.formats.binary import Member, RandomAccessReader
from unsmear.formats.source import FileContents, Table, convert_records_to_complex, get_table_dimensions, is_numeric


def read_numpy(path: Path) -> FileContents:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    members = list_zip_members(path) if is_zip else {".npy": Member.from_path(path)}
    names = [name for name in members if name.endswith(".npy")]
    return FileContents(
        [table for name in names for table in _iter_tables(name.removesuffix(".npy"), members[name])], (path,)
    )


def _iter_tables(name: str, member: Member) -> Iterator[Table]:
    """Yield the array in `member` if it is numeric. Pickled objects are skipped, never loaded."""
    with ExitStack() as exit_stack:
        file, npy_format = member.open(exit_stack), np.lib.format
        read_header = (
            npy_format.read_array_header_1_0
            if npy_format.read_magic(file)[0] == 1
            else npy_format.read_array_header_2_0
        )
        shape, is_fortran_order, dtype = read_header(file)
        offset = file.tell()
    if not is_numeric(dtype):
        return
    if min(shape, default=0) < 0 or offset + math.prod(shape) * dtype.itemsize > member.size:
        raise EOFError("end of file before the last sample")
    row_count, column_count, is_transposed = get_table_dimensions(shape)
    readers: dict[int, RandomAccessReader] = {}

    def read_values(reader_index: int, start: int, count: int) -> Array:
        if reader_index not in readers:
            readers[reader_index] = RandomAccessReader(member)
        return convert_records_to_complex(
            readers[reader_index].read_values(offset + start * dtype.itemsize, count, dtype)
        )

    def read_rows(start: int, stop: int, columns: Sequence[int]) -> Array:
        if is_transposed == is_fortran_order:
            return (
                read_values(0, start * column_count, (stop - start) * column_count)
                .reshape(-1, column_count)
                .take(columns, axis=1)
            )
        # I and Q use separate readers, so that neither seeks backward in a compressed file.
        return np.column_stack(
            [read_values(column % 2, column * row_count + start, stop - start) for column in columns]
        )

    yield Table(name, shape, row_count, column_count, read_rows, column_pair_kind="unknown" if is_transposed else "iq")
