"""Validation of output paths before any processing starts."""

import os
from collections.abc import Iterable
from pathlib import Path

from unsmear.core.atomic import check_writable
from unsmear.core.errors import InputError
from unsmear.formats.filenames import get_component_paths


def check_destinations(outputs: Iterable[str | os.PathLike[str]], inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raise `InputError` if a path in `outputs` is not writable, is one of `inputs`, or occurs twice."""
    conflicts = {_get_file_id(file): "it is an input" for path in inputs for file in get_component_paths(Path(path))}
    for file in (file for path in outputs for file in get_component_paths(Path(path))):
        if (file_id := _get_file_id(file)) in conflicts:
            raise InputError(f"will not write {file}: {conflicts[file_id]}")
        check_writable(file)
        conflicts[file_id] = "it is another capture's output (put {stem} in the name), or the output of another option"


def check_suffix(path: str | os.PathLike[str], *suffixes: str) -> None:
    """Raise `InputError` unless `path` ends in one of `suffixes`, so that a typo cannot overwrite a capture."""
    if Path(path).suffix.lower() not in suffixes:
        raise InputError(f"cannot write {os.fspath(path)}: the name must end in {' or '.join(suffixes)}")


def _get_file_id(file: Path) -> object:
    """Return a key that is equal for all paths to one file, including hard and symbolic links."""
    try:
        file_stat = file.stat()
    except OSError:
        return os.path.realpath(file)
    return file_stat.st_dev, file_stat.st_ino
