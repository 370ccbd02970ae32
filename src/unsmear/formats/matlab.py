"""Reader for MATLAB files, with structural validation of MAT 5 elements."""

import itertools
import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from unsmear.formats.hdf5 import read_hdf5
from unsmear.formats.source import FileContents, Table, check_expansion, create_array_table

_VERSION_5, _VERSION_7_3 = 1, 2  # Major versions as SciPy's `matfile_version` returns them.
_CHUNK_SIZE = 1 << 16  # Compressed bytes per zlib call, which bounds the output held in memory.
_MAX_DIMENSIONS_SIZE = 128  # Bytes of a dimensions array that are read: 32 dimensions of 4 bytes.

# From the MAT 5 file format.
_HEADER_SIZE = 128  # Bytes; the last two are the endian indicator.
_TAG_SIZE = 8  # Bytes: a type and a size. Elements are padded to a multiple of this.
_FLAGS_SIZE = 8  # Bytes of a matrix's array flags.
_MIN_DIMENSIONS_SIZE = 8  # Bytes: two dimensions.
_MATRIX_PREFIX_SIZE = 24  # Bytes before a matrix's dimensions: the flags' tag, the flags, and the dimensions' tag.
_MATRIX, _COMPRESSED = 14, 15  # miMATRIX and miCOMPRESSED.
_PRIMITIVE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}  # Integer, floating-point and Unicode types.
_COMPLEX_FLAG, _CLASS_MASK = 0x800, 0xFF  # Fields of the array flags.
_CONTAINER_CLASSES = (1, 2, 3)  # Cell array, structure and object.
# The number of subelements in a real matrix of each other class: character, sparse, and the numeric classes.
_ELEMENT_COUNT_BY_CLASS = {4: 4, 5: 6, **dict.fromkeys(range(6, 16), 4)}


def read_matlab(path: Path) -> FileContents:
    from scipy.io import matlab

    with path.open("rb") as file:
        if file.read(4) == b"\x89HDF" or (version := matlab.matfile_version(file)[0]) == _VERSION_7_3:
            return read_hdf5(path)
        if version == _VERSION_5:
            file.seek(_HEADER_SIZE - 2)
            elements = _check_elements(file, "<" if file.read(2) == b"IM" else ">", path.stat().st_size)
            for size in itertools.accumulate(_iter_decompressed_sizes(file, elements)):
                check_expansion(path, size)
        variables = matlab.loadmat(file, simplify_cells=True)
    return FileContents(
        list(_iter_tables({name: variables[name] for name in variables if name[:2] != "__"}, "")), (path,)
    )


def _iter_tables(value: Any, name: str) -> Iterator[Table]:
    """Yield the numeric arrays in `value`. Structure fields are named `outer.inner`, and cells `outer.1`."""
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind == "O"):
        value = dict(enumerate(value if isinstance(value, list) else value.flat, 1))
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _iter_tables(child, f"{name}.{key}" if name else key)
    elif (array := np.asarray(value)).dtype.kind in "biufc":
        yield create_array_table(name, array)


def _check_elements(file: IO[bytes], byte_order: str, stop: int) -> list[tuple[int, int, int]]:
    """Validate and return (type, offset, size) of each element up to `stop`. An invalid tag would crash SciPy."""
    elements = []
    while file.tell() < stop:
        element_type, size = struct.unpack(f"{byte_order}II", file.read(_TAG_SIZE))
        # In the small element format, the upper 16 bits are the size and the data is inside the tag.
        element_type, size = (element_type & 0xFFFF, 0) if element_type >> 16 else (element_type, size)
        element_stop = file.tell() + size
        if element_stop > stop or element_type not in {*_PRIMITIVE_TYPES, _MATRIX, _COMPRESSED}:
            raise ValueError(f"the element before byte {file.tell()} has an invalid type or size")
        elements.append((element_type, file.tell(), size))
        if element_type == _MATRIX and size:
            _check_matrix(file, byte_order, element_stop)
        file.seek(element_stop if element_type == _COMPRESSED else element_stop + -size % _TAG_SIZE)
    return elements


def _check_matrix(file: IO[bytes], byte_order: str, stop: int) -> None:
    start = file.tell()
    flags_size, flags, shape_type, shape_size = struct.unpack(f"{byte_order}4xII4xII", file.read(_MATRIX_PREFIX_SIZE))
    if flags_size != _FLAGS_SIZE:
        raise ValueError(f"a matrix has {flags_size} bytes of array flags, expected {_FLAGS_SIZE}")
    file.seek(start)
    element_types = [element_type for element_type, _, _ in _check_elements(file, byte_order, stop)]
    element_count = _ELEMENT_COUNT_BY_CLASS.get(flags & _CLASS_MASK)
    if flags & _CLASS_MASK in _CONTAINER_CLASSES:  # SciPy allocates all entries before reading any.
        file.seek(start + _MATRIX_PREFIX_SIZE)
        if (
            math.prod(np.frombuffer(file.read(min(shape_size, _MAX_DIMENSIONS_SIZE)), f"{byte_order}u4").tolist())
            > stop - start
        ):
            raise ValueError("a cell array or structure declares more entries than it has bytes")
    if element_count is None:
        return
    has_required_elements = len(element_types) >= element_count + bool(
        flags & _COMPLEX_FLAG
    ) and _PRIMITIVE_TYPES.issuperset(element_types)
    if shape_type not in _PRIMITIVE_TYPES or shape_size < _MIN_DIMENSIONS_SIZE or not has_required_elements:
        raise ValueError("a matrix lacks a subelement that its class requires")


def _iter_decompressed_sizes(file: IO[bytes], elements: list[tuple[int, int, int]]) -> Iterator[int]:
    """Yield each chunk's decompressed size. This verifies zlib's checksums before SciPy parses corrupt data."""
    for offset, size in (extent for element_type, *extent in elements if element_type == _COMPRESSED):
        file.seek(offset)
        decompressor = zlib.decompressobj()
        for position in range(0, size, _CHUNK_SIZE):
            yield len(decompressor.decompress(file.read(min(_CHUNK_SIZE, size - position))))
