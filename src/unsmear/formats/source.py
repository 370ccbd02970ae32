"""A file's contents as tables, and lazy access to one signal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError

BLOCK_SIZE = 1 << 20  # Samples per read, which bounds temporary memory.
_MAX_EXPANSION_RATIO = 100  # Decompressed size / file size. A measured signal compresses about 10 times at best.
_MAX_UNCHECKED_BYTES = 1 << 29  # Decompressed bytes that are accepted at any ratio, because they fit in memory.
_MAX_DETAIL_LENGTH = 120  # Characters of a library's error that a message quotes, to keep it short.
_COMPLEX_FIELD_NAMES = ({"real", "imag"}, {"re", "im"}, {"r", "i"}, {"i", "q"})  # Of a structured dtype.

# (start, stop, columns) -> an array of shape (stop - start, len(columns)).
type RowReader = Callable[[int, int, Sequence[int]], Array]


class Setting(NamedTuple):
    """A named value in a file. `depth` is the nesting level of its scope; the deepest scope is the most specific."""

    key: str
    value: Any
    depth: int = 0


@dataclass(frozen=True)
class Table:
    """One array of a file, viewed as `row_count` samples in each of `column_count` columns.

    `shape` is the original shape; with more than two non-singleton axes, `row_count` is 0. `column_pair_kind` is how
    the format interprets two real columns. `ambiguity_hint` is appended to the error for an ambiguous selection.
    `may_have_axes` is false once time and row index columns are known to be absent. `settings` may declare the
    rate. `aliases` are the array's other names. `discontinuities` are the row indices that follow a gap.
    """

    name: str
    shape: tuple[int, ...]
    row_count: int
    column_count: int
    read_rows: RowReader
    column_headers: tuple[str, ...] = ()
    rate: float | None = None
    column_pair_kind: Literal["iq", "channels", "unknown"] = "unknown"
    ambiguity_hint: str = ""
    may_have_axes: bool = True
    settings: tuple[Setting, ...] = ()
    aliases: tuple[str, ...] = ()
    discontinuities: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)


@dataclass(frozen=True)
class FileContents:
    tables: list[Table]
    paths: tuple[Path, ...]


class Source:
    """A signal in a file. `source[start:stop]` reads that slice as a new one-dimensional array.

    `rate` is the sample rate in Hz, if the file specifies it. `paths` lists every file that is read.
    `discontinuities` and `warnings` are as in a `Capture`.
    """

    def __init__(
        self,
        name: str,
        length: int,
        read_slice: Callable[[int, int], Array],
        rate: float | None,
        paths: tuple[Path, ...],
        discontinuities: tuple[int, ...] = (),
        warnings: tuple[str, ...] = (),
    ) -> None:
        self.name, self.rate, self.paths = name, rate, paths
        self.discontinuities, self.warnings = discontinuities, warnings
        self._length, self._read_slice = length, read_slice
        self.dtype: np.dtype[Any] = self._read_block(0, min(length, 1)).dtype

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: slice) -> Array:
        if not isinstance(key, slice) or key.step not in (None, 1):
            raise TypeError("a Source must be indexed as source[start:stop], with a step of 1")
        start, stop, _ = key.indices(len(self))
        if stop - start <= BLOCK_SIZE:
            return self._read_block(start, max(start, stop))
        samples = np.empty(stop - start, self.dtype)  # Read in blocks, so other channels are never fully in memory.
        for block_start in range(start, stop, BLOCK_SIZE):
            samples[block_start - start : block_start - start + BLOCK_SIZE] = self._read_block(
                block_start, min(block_start + BLOCK_SIZE, stop)
            )
        return samples

    def __repr__(self) -> str:
        return f"<Source {self.name}: {len(self):,} {self.dtype.name} samples>"

    def blocks(self) -> Iterator[Array]:
        return (self[block_start : block_start + BLOCK_SIZE] for block_start in range(0, len(self), BLOCK_SIZE))

    def _read_block(self, start: int, stop: int) -> Array:
        with translate_read_errors(self.paths[0]):
            samples = self._read_slice(start, stop)
        return np.array(samples, samples.dtype.newbyteorder("="))


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception that a format library raises while reading `path` to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(
            f"cannot read {path}: there is not enough memory; a raw, SigMF, NumPy or HDF5 file can be read in blocks"
        ) from error
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except Exception as error:  # The libraries do not document their exceptions, and raise many types.
        detail = str(error).strip().partition("\n")[0][:_MAX_DETAIL_LENGTH] or type(error).__name__
        raise InputError(f"cannot read {path}: it is corrupt, truncated or in another format ({detail})") from error


def check_expansion(path: Path, expanded_size: int) -> None:
    """Raise `InputError` if `path` is a decompression bomb: `expanded_size` bytes far exceed its size."""
    if expanded_size > max(_MAX_UNCHECKED_BYTES, _MAX_EXPANSION_RATIO * (size := path.stat().st_size)):
        raise InputError(
            f"cannot read {path}: its {size:,} bytes expand to over {expanded_size >> 20:,} MiB, more than the "
            f"limit of {_MAX_EXPANSION_RATIO} times; if it is a real capture, save the signal alone or uncompressed"
        )


def get_table_dimensions(shape: tuple[int, ...]) -> tuple[int, int, bool]:
    """Return (row count, column count, whether time is the last non-singleton axis) for an array of `shape`."""
    sizes = [size for size in shape if size != 1]
    if len(sizes) > 2 or 0 in sizes:
        return 0, 1, False
    first_size, second_size = [*sizes, 1, 1][:2]
    return max(first_size, second_size), min(first_size, second_size), second_size > first_size


def create_array_table(name: str, array: Array) -> Table:
    """Return a table backed by the in-memory `array`."""
    row_count, column_count, is_transposed = get_table_dimensions(array.shape)
    flat = array if row_count else np.empty(0, array.dtype)
    matrix = flat.reshape(column_count, row_count).T if is_transposed else flat.reshape(row_count, column_count)
    return Table(
        name, array.shape, row_count, column_count, lambda start, stop, columns: matrix[start:stop, list(columns)]
    )


def to_complex(real: Array, imaginary: Array) -> Array:
    """Return `real` + j `imaginary` in the narrowest complex dtype that preserves both."""
    values = np.empty(real.shape, np.result_type(real.dtype, imaginary.dtype, np.complex64))
    values.real, values.imag = real, imaginary
    return values


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is numeric, or is a record of a real and an imaginary component."""
    if dtype.names is None:
        return dtype.kind in "biufc"
    return {name.lower() for name in dtype.names} in _COMPLEX_FIELD_NAMES and all(
        dtype[name].kind in "iuf" for name in dtype.names
    )


def convert_records_to_complex(values: Array) -> Array:
    """Return two-component records as complex numbers, and other `values` unchanged."""
    if values.dtype.names is None:
        return values
    real, imaginary = sorted(values.dtype.names, key=lambda name: (name[0] in "qQ", name[0] in "iI"))
    return to_complex(values[real], values[imaginary])


def deinterleave_iq(table: Table, label: str) -> Table:
    """Return the complex table for a real `table` whose columns contain I, Q, I, Q, ..."""
    if table.row_count % 2:
        raise InputError(f"{label} has {table.row_count:,} values, an odd number, so they are not I/Q pairs")

    def read_rows(start: int, stop: int, columns: Sequence[int]) -> Array:
        values = table.read_rows(2 * start, 2 * stop, columns)
        return to_complex(values[0::2], values[1::2])

    row_count = table.row_count // 2
    discontinuities = normalize_discontinuities(((index + 1) // 2 for index in table.discontinuities), row_count)
    rate = table.rate and table.rate / 2
    return replace(table, row_count=row_count, read_rows=read_rows, rate=rate, discontinuities=discontinuities)


def normalize_discontinuities(indices: Iterable[int], length: int) -> tuple[int, ...]:
    """Return the distinct `indices` that lie between two of `length` samples, in ascending order."""
    return tuple(sorted({index for index in indices if 0 < index < length}))
