"""Saved state: a NumPy archive of plain arrays, with a JSON header that refers to them. Pickle is never used."""

import json
import os
import zipfile
import zlib
from typing import Any

import numpy as np

from unsmear.core.atomic import open_atomic_writer
from unsmear.core.errors import InputError
from unsmear.core.invariants import require_valid
from unsmear.serialization.records import to_record
from unsmear.serialization.schema import FORMAT_VERSION

# The exceptions that restoring a malformed state may raise.
MALFORMED_STATE_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_MAX_EXPANSION_BYTES = 2**28  # Uncompressed size allowed beyond the file size; rejects decompression bombs.


def write_state(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    """Save `state`, a tree of dictionaries, dataclasses, lists, arrays and scalars, to `path`."""
    arrays: dict[str, Any] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := f"array{len(arrays)}"] = value
            return {"$array": name}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, complex):
            return {"$complex": [value.real, value.imag]}
        return to_record(value)

    header = json.dumps({"format": "unsmear", "version": FORMAT_VERSION, **state}, default=encode_value)
    with open_atomic_writer(path) as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def read_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the state saved at `path`, with dataclasses as dictionaries for `restore_value`."""
    name = os.fspath(path)
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            uncompressed_size = sum(entry.file_size for entry in archive.zip.infolist()) if archive.zip else 0
            require_valid(uncompressed_size <= os.path.getsize(path) + _MAX_EXPANSION_BYTES, "archive size")
            arrays = dict(archive)

            def decode_node(node: dict[str, Any]) -> Any:
                if "$array" in node:
                    array = arrays.pop(node["$array"])  # Removed, so that two fields cannot alias one array.
                    return array.astype(array.dtype.newbyteorder("="), copy=False)
                return complex(*node["$complex"]) if "$complex" in node else node

            state: dict[str, Any] = json.loads(arrays["header"].tobytes(), object_hook=decode_node)
            is_newer = state["version"] > FORMAT_VERSION
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    except (
        *MALFORMED_STATE_ERRORS,
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        MemoryError,
        RuntimeError,
    ) as error:
        raise InputError(f"{name} is not a saved unsmear model, or is damaged") from error
    if is_newer:
        raise InputError(f"{name} has format version {state['version']}, which needs a newer unsmear")
    return state
