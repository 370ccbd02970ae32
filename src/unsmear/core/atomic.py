"""Atomic file writes: a reader sees either the old file or the complete new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from unsmear.core.errors import InputError

_pending_targets: ContextVar[dict[Path, Path]] = ContextVar(
    "pending_targets"
)  # {completed temporary file: target path}


@contextmanager
def open_atomic_writer(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the `with` block completes."""
    check_writable(path)
    target = Path(path).resolve()
    temporary_path = target.parent / f".unsmear-{uuid.uuid4().hex}.tmp"
    with group_atomic_writes(), translate_write_errors(path):
        try:
            with temporary_path.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            _pending_targets.get()[temporary_path] = target
        except BaseException:
            temporary_path.unlink(missing_ok=True)
            raise


@contextmanager
def group_atomic_writes() -> Iterator[None]:
    """Defer the renames of `open_atomic_writer` until this block completes, so that the files are replaced as a set."""
    if _pending_targets.get(None) is not None:
        yield
        return
    targets: dict[Path, Path] = {}
    token = _pending_targets.set(targets)
    try:
        yield
        try:
            _commit_files(targets)
        except KeyboardInterrupt:
            _commit_files(
                {temporary_path: target for temporary_path, target in targets.items() if temporary_path.exists()}
            )
            raise
    finally:
        _pending_targets.reset(token)
        for temporary_path in targets:
            temporary_path.unlink(missing_ok=True)


def _commit_files(targets: dict[Path, Path]) -> None:
    for target in list(targets.values())[1:]:  # If killed between renames, leave no mix of old and new files.
        with translate_write_errors(target):
            target.unlink(missing_ok=True)
    for temporary_path, target in targets.items():
        with translate_write_errors(target):
            temporary_path.replace(target)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` unless `path` can be written. A rename alone would replace a device or a read-only file."""
    file = Path(path)
    with translate_write_errors(file):
        if not file.parent.is_dir():
            raise InputError(f"cannot write {file}: there is no directory {file.parent}")
        if file.exists() and not file.is_file():
            raise InputError(f"cannot write {file}: it is not a regular file")
        if not os.access(file if file.exists() else file.parent, os.W_OK):
            raise InputError(f"cannot write {file}: it or its directory is read-only")


@contextmanager
def translate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert an `OSError` into an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error
