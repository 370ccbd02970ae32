"""The Numba JIT decorators, and their disk cache."""

import contextlib
import hashlib
import logging
import os
import pickle
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
from numba.core import caching, config, serialize

# No fastmath: it would remove NaN checks, and make rounding depend on chunk boundaries.
# No Numba runtime: kernels never allocate, and reference counting in an inner loop costs more than its arithmetic.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": False, "_nrt": False, "no_cfunc_wrapper": True}
_DIGEST_LENGTH = 16  # Hexadecimal digits: 64 bits make collisions negligible, and keep file names short.


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use, and cache the machine code on disk if a cache directory is writable."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    try:
        dispatcher._cache = _Cache(function)
    except RuntimeError, OSError:  # Numba found no writable cache directory.
        dispatcher._cache = _NoCache()
    return cast(Function, dispatcher)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline `function` into the kernels that call it. It cannot be called from Python."""
    return cast(Function, numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)(function))


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


# Numba's source stamp covers one file, so it misses an edit to an inlined kernel in another.
_SOURCE_DIGEST = _compute_digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


@cache
def _log_compilation(frequency: str) -> None:
    logging.getLogger("unsmear").info(f"compiling for this processor ({frequency})", extra={"long": True})


class _CacheFiles:
    """A cache store with one file for each compiled signature.

    Numba's shared index numbers its files, so two processes on a cold cache can assign one number to different
    signatures. A file name derived from the key avoids that race.
    """

    def __init__(self, directory: str, name: str) -> None:
        self._directory, self._name = Path(directory), name

    def _get_path(self, key: object) -> Path:
        # Numba's key omits its debugging options, so one run with them would slow every later run.
        versions = numba.__version__, llvmlite.__version__
        key_digest = _compute_digest(repr((key, versions, config.BOUNDSCHECK, int(config.OPT))).encode())
        return self._directory / f"{self._name}.{_SOURCE_DIGEST}.{key_digest}.nbc"

    def load(self, key: object) -> Any:
        try:
            return pickle.loads(self._get_path(key).read_bytes())
        except OSError, EOFError, pickle.UnpicklingError:
            _log_compilation("first run only")
            return None

    def save(self, key: object, compiled: Any) -> None:
        temporary_path = self._directory / f"{uuid.uuid4().hex}.tmp"
        try:
            temporary_path.write_bytes(serialize.dumps(compiled))
            os.replace(temporary_path, self._get_path(key))
        finally:
            temporary_path.unlink(missing_ok=True)
        for entry in self._directory.glob("*.nbc"):
            if _SOURCE_DIGEST not in entry.name:
                entry.unlink(missing_ok=True)


class _NoCache(caching.NullCache):  # type: ignore[misc]
    def load_overload(self, *_: object) -> None:
        _log_compilation("on every run, until NUMBA_CACHE_DIR is set to a writable directory")


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(self._cache_path, self._impl.filename_base)

    def save_overload(self, signature: object, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # After a failed write, the next process recompiles.
            super().save_overload(signature, compiled)
