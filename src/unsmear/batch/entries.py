"""Batch entries: wildcard expansion, and the options and table values of each capture."""

import glob
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unsmear.batch.task import PATH_OPTIONS
from unsmear.core.errors import InputError
from unsmear.formats.filenames import SIGMF_DATA, get_component_paths, split_source

_PLACEHOLDER_PATTERN = re.compile(r"\{(file|folder|stem)\}")  # Substituted per capture in path options.
_NUMBER_PATTERN = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"  # Stricter than float(): no nan, inf or 1_000.
_FILENAME_NUMBER_PATTERN = r"[-+]?\d+(?:[.p]\d+)?(?:e[-+]?\d+)?"  # Filenames often write 12.5 as 12p5.


@dataclass(frozen=True)
class BatchEntry:
    """One capture, as FILE[:NAME]. `options` override the batch options, and `values` are extra table columns."""

    capture: str
    options: Mapping[str, Any] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)

    @property
    def file(self) -> str:
        return split_source(self.capture)[0]

    def merge_options(self, batch_options: Mapping[str, Any]) -> dict[str, Any]:
        """Return `batch_options` overridden by `options`, with {file}, {folder} and {stem} substituted in paths.

        Other braces are literal.
        """
        path = Path(self.file)
        substitutions = {"file": self.file, "folder": str(path.parent), "stem": path.stem}
        return {
            name: _PLACEHOLDER_PATTERN.sub(lambda match: substitutions[match[1]], value)
            if name in PATH_OPTIONS and value
            else value
            for name, value in {**batch_options, **self.options}.items()
        }


def is_batch(captures: Sequence[str], options: Mapping[str, Any]) -> bool:
    """Return whether the arguments request a batch. A wildcard does, even if it matches only one file."""
    has_placeholder = any(_PLACEHOLDER_PATTERN.search(options.get(name) or "") for name in PATH_OPTIONS)
    return len(captures) != 1 or has_placeholder or bool(_expand_wildcard(captures[0]))


def expand_captures(captures: Iterable[str]) -> list[BatchEntry]:
    """Return an entry per capture, expanding wildcards such as *.mat:rx, which a shell does not expand.

    A wildcard with no match is kept, so that its task fails and reports it.
    """
    expanded = dict.fromkeys(match for capture in captures for match in _expand_wildcard(capture) or [capture])
    return [BatchEntry(capture) for capture in expanded if not _is_duplicate_sigmf_data(capture, expanded)]


def resolve_plot_variable(entries: Sequence[BatchEntry], against: str) -> tuple[list[BatchEntry], str]:
    """Return the entries with the variable `against` in their `values`, and the name of the variable.

    `against` is a manifest column header, or a filename pattern with {name} in the position of a number.
    """
    if against not in entries[0].values:
        match = re.fullmatch(r"([^{}]*)\{([^{}]+)\}([^{}]*)", against)
        if not match:
            raise InputError(
                f"against must be a manifest column or a filename pattern such as 'rop{{power}}dBm', not {against!r}"
            )
        prefix, against, suffix = match.groups()
        pattern = re.compile(f"{re.escape(prefix)}({_FILENAME_NUMBER_PATTERN}){re.escape(suffix)}")
        entries = [
            replace(entry, values={**entry.values, against: _parse_filename_number(entry.file, pattern)})
            for entry in entries
        ]
    captures_without_value = [entry.capture for entry in entries if not isinstance(entry.values[against], int | float)]
    if len(captures_without_value) == len(entries):
        raise InputError(f"no capture has a numeric value for {against!r}")
    for capture in captures_without_value:
        logging.getLogger("unsmear").warning(f"{capture} has no numeric value for {against!r}")
    return list(entries), against


def parse_cell_value(text: str) -> int | float | str | None:
    """Parse `text` as a number, or None if empty. An integer with a leading zero or over 15 digits stays a string.

    Such integers are usually serial numbers, and a float may not represent them exactly.
    """
    if (
        re.fullmatch(_NUMBER_PATTERN, text)
        and not re.fullmatch(r"0\d+|[-+]?\d{16,}", text)
        and math.isfinite(float(text))
    ):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return text or None


def _parse_filename_number(file: str, pattern: re.Pattern[str]) -> Any:
    """Return the number that `pattern` captures in the basename of `file`, else in its whole path, else None."""
    match = pattern.search(os.path.basename(file)) or pattern.search(file)
    return match and parse_cell_value(f"{float(match[1].replace('p', '.')):.15g}")


def _expand_wildcard(capture: str) -> list[str]:
    """Return the sorted matches of `capture`. The list is empty if it names an existing file or has no wildcard."""
    file, name = split_source(capture)
    if os.path.exists(file) or glob.escape(file) == file:
        return []
    return [match if name is None else f"{match}:{name}" for match in sorted(glob.glob(file, recursive=True))]


def _is_duplicate_sigmf_data(capture: str, captures: Iterable[str]) -> bool:
    """Return whether `capture` is a SigMF data file whose metadata file is also in `captures`."""
    file = split_source(capture)[0]
    is_data = file.lower().endswith(SIGMF_DATA)
    return is_data and capture.replace(Path(file).name, get_component_paths(Path(file))[0].name) in captures
