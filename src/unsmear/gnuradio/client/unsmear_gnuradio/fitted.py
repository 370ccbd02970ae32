"""What a stopped block has learned."""

import os
import uuid
from pathlib import Path
from typing import Any


class FittedModel:
    """The equalizer's state when the flowgraph last stopped. It needs no worker."""

    def __init__(self, snapshot: dict[str, Any]) -> None:
        self._snapshot = snapshot

    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically write a file for `model=` or `unsmear.load`. Raise `ValueError` if that is not possible."""
        if "save_error" in self._snapshot:
            raise ValueError(self._snapshot["save_error"])
        try:
            _write_atomically(Path(os.path.realpath(path)), self._snapshot["model_file"].data)
        except OSError as error:
            raise ValueError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error


def _write_atomically(path: Path, content: memoryview) -> None:
    # A rename would replace a device or a read-only file without an error.
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError("it is read-only")
    temporary_path = path.with_name(f".unsmear-{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
