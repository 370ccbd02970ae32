"""Contiguous binary samples: raw files, and the data sections of SigMF and NumPy files."""

import bisect
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.formats.source import FileContents, Table, to_complex


class Member(NamedTuple):
    """A file or an archive member of `size` bytes. `open` registers its cleanup on the given `ExitStack`."""

    open: Callable[[ExitStack], IO[bytes]]
    size: int

    @classmethod
    def from_path(cls, path: Path) -> Member:
        return cls(lambda exit_stack: exit_stack.enter_context(path.open("rb")), path.stat().st_size)


class RandomAccessReader:
    """A thread-safe reader at any offset. The file stays open because compressed members decode sequentially."""

    def __init__(self, member: Member) -> None:
        self._member, self._exit_stack, self._lock = member, ExitStack(), threading.Lock()
        self._file: IO[bytes] | None = None
        weakref.finalize(self, self._exit_stack.close)

    def read_values(self, offset: int, count: int, dtype: np.dtype[Any]) -> Array:
        """Return `count` values of `dtype`, starting at byte `offset`."""
        with self._lock:
            self._file = self._file or self._member.open(self._exit_stack)
            self._file.seek(offset)
            data = self._file.read(count * dtype.itemsize)
        if len(data) < count * dtype.itemsize:
            raise EOFError("end of file before the last sample")
        return np.frombuffer(data, dtype)


def get_component_dtype(datatype: str) -> np.dtype[Any]:
    """Return the dtype of one real component of a SigMF `datatype` such as "ci16_le"."""
    base_type, _, byte_order = datatype.partition("_")
    return np.dtype(f"{'>' if byte_order == 'be' else '<'}{base_type[1]}{int(base_type[2:]) // 8}")


def get_sample_size(datatype: str) -> int:
    """Return the bytes per sample of a SigMF `datatype`."""
    return get_component_dtype(datatype).itemsize * (2 if datatype.startswith("c") else 1)


def create_sample_table(
    path: Path, member: Member, datatype: str, spans: Sequence[tuple[int, int]], channel_count: int = 1
) -> Table:
    """Return a table of interleaved channels. `spans` are (offset, size) in bytes. Integers stay in ADC counts."""
    component_dtype, frame_size = get_component_dtype(datatype), get_sample_size(datatype) * channel_count
    if any(size % frame_size for _, size in spans):
        raise InputError(
            f"cannot read {path}: {sum(size for _, size in spans):,} bytes is not a multiple of the "
            f"{frame_size}-byte sample size, so the file is truncated or not {datatype}"
        )
    span_starts = [0, *itertools.accumulate(size // frame_size for _, size in spans)]
    reader, components_per_frame = RandomAccessReader(member), frame_size // component_dtype.itemsize

    def read_rows(start: int, stop: int, columns: Sequence[int]) -> Array:
        chunks = []
        while start < stop:
            span_index = bisect.bisect_right(span_starts, start) - 1
            frame_count = min(stop, span_starts[span_index + 1]) - start
            chunks.append(
                reader.read_values(
                    spans[span_index][0] + (start - span_starts[span_index]) * frame_size,
                    frame_count * components_per_frame,
                    component_dtype,
                )
            )
            start += frame_count
        values = np.concatenate([np.empty(0, component_dtype), *chunks])
        if datatype.startswith("c"):
            values = to_complex(values[0::2], values[1::2])
            if component_dtype.kind == "u":  # Remove the DC offset, which would appear as a spurious carrier.
                values -= np.iinfo(component_dtype).max / 2 * (1 + 1j)
        return values.reshape(-1, channel_count).take(columns, axis=1)

    shape = (span_starts[-1], channel_count) if channel_count > 1 else (span_starts[-1],)
    return Table("", shape, span_starts[-1], channel_count, read_rows, column_pair_kind="channels", may_have_axes=False)


def read_raw(path: Path, datatype: str) -> FileContents:
    member = Member.from_path(path)
    return FileContents([create_sample_table(path, member, datatype, [(0, member.size)])], (path,))
