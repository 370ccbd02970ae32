"""Disk-backed buffering of arrays that arrive in blocks, until their output file can be written."""

import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError

_BLOCK_ROWS = 1 << 16  # Rows per block, which bounds the memory used for encoding.


class Spool:
    """An array in a temporary `file` that grows along axis 0. The first block sets its dtype and other dimensions."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name, self._file = name, file
        self.shape: tuple[int, ...] = (0,)
        self.dtype: np.dtype[Any] = np.dtype(float)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def extend(self, block: Array) -> None:
        if not self.shape[0]:
            self.shape, self.dtype = (0, *block.shape[1:]), block.dtype
        if not len(block):
            return
        if block.shape[1:] != self.shape[1:] or not np.can_cast(block.dtype, self.dtype, "same_kind"):
            raise InputError(f"the blocks of {self.name} differ in shape or dtype")
        self._file.write(block.astype(self.dtype, copy=False).tobytes())
        self.shape = (self.shape[0] + len(block), *self.shape[1:])

    def iter_blocks(self) -> Iterator[Array]:
        self._file.seek(0)
        for start in range(0, self.shape[0], _BLOCK_ROWS):
            shape = (min(_BLOCK_ROWS, self.shape[0] - start), *self.shape[1:])
            yield np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


def iter_blocks(array: Spool | Array) -> Iterator[Array]:
    """Return an iterator over blocks of `_BLOCK_ROWS` rows, for a spooled or an in-memory `array`."""
    if isinstance(array, Spool):
        return array.iter_blocks()
    rows = np.atleast_1d(array)
    return (rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS))


def load_array(array: Spool | Array) -> Array:
    if isinstance(array, Spool):
        return np.concatenate([np.empty((0, *array.shape[1:]), array.dtype), *array.iter_blocks()])
    return array
