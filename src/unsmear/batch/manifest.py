"""Manifest parsing: a CSV file with one row per capture."""

import csv
import difflib
import io
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unsmear.batch.entries import BatchEntry, parse_cell_value
from unsmear.batch.table import COLUMNS
from unsmear.batch.task import resolve_option_path
from unsmear.core.errors import InputError
from unsmear.formats.source import translate_read_errors
from unsmear.formats.text import decode_text_file

# A number with a decimal comma. Excludes forms such as 10,000, where the comma may be a thousands separator.
_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+(?:[eE][-+]?\d+)?")
_MIN_TYPO_SIMILARITY = (
    0.8  # A difflib ratio. Above its default of 0.6, so that unrelated headers rarely cause a warning.
)


def read_manifest(path: str, converters: Mapping[str, Callable[[str], Any]]) -> list[BatchEntry]:
    """Return an entry per row. A column named in `converters` sets that option. Paths are relative to the manifest."""
    with translate_read_errors(Path(path)):
        header_row_number, (headers, *rows) = _read_rows_from_header(path)
    names = [header.lower().replace("-", "_").replace(" ", "_") for header in headers]
    columns = {header: name for header, name in zip(headers, names, strict=True) if name not in ("", "file")}
    _validate_headers(path, headers, names, list(converters))
    entries, directory = [], os.path.dirname(path)
    for row_number, row in enumerate(rows, header_row_number + 1):
        if not any(row) or row == headers:
            continue
        cells = dict(zip(names, row, strict=False))
        if any(row[len(headers) :]) or not cells.get("file"):
            reason = "too many cells" if cells.get("file") else "the 'file' cell is empty"
            raise InputError(f"{path}, row {row_number}: {reason}")
        try:
            options = {name: converters[name](text) for name, text in cells.items() if text and name in converters}
        except InputError as error:
            raise InputError(f"{path}, row {row_number}: {error}") from error
        options = {name: _resolve_manifest_path(name, value, directory) for name, value in options.items()}
        values = {header: parse_cell_value(cells.get(name, "")) for header, name in columns.items()}
        entries.append(BatchEntry(os.path.join(directory, cells["file"]), options, values))
    if not entries:
        raise InputError(f"{path} lists no captures")
    return entries


def _read_rows_from_header(path: str) -> tuple[int, list[list[str]]]:
    """Return the 1-based number of the header row, which has a cell `file`, and the rows starting with it."""
    text = decode_text_file(Path(path)).replace("\0", "").replace("\u2212", "-")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [[_normalize_decimal_comma(cell.strip()) for cell in row] for row in reader]
        for index, row in enumerate(rows):
            if "file" in map(str.lower, row):
                return index + 1, rows[index:]
    raise InputError(f"{path} has no header row with a 'file' column")


def _normalize_decimal_comma(cell: str) -> str:
    return cell.replace(",", ".") if _DECIMAL_COMMA_PATTERN.fullmatch(cell) else cell


def _resolve_manifest_path(name: str, value: Any, directory: str) -> Any:
    """Resolve a path option against `directory`, unless it starts with a placeholder that includes the directory."""
    return value if str(value).startswith(("{file}", "{folder}")) else resolve_option_path(name, value, directory)


def _validate_headers(path: str, headers: list[str], names: list[str], option_names: list[str]) -> None:
    """Raise `InputError` for a duplicate column, and warn about a header that resembles an option name."""
    for header, name in zip(headers, names, strict=True):
        if (name and names.count(name) > 1) or header.lower() in COLUMNS:
            raise InputError(f"{path}: the table would have two columns named {header!r}; rename it")
        if name not in option_names and (
            suggestions := difflib.get_close_matches(name, option_names, 1, _MIN_TYPO_SIMILARITY)
        ):
            logging.getLogger("unsmear").warning(
                f"{path}: the column {header!r} is not an option; did you mean {suggestions[0]!r}?"
            )
