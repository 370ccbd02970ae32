"""CSV formatting that prevents formula injection in spreadsheets."""

import csv
import io
from collections.abc import Iterable
from typing import Any


def format_csv_line(cells: Iterable[Any]) -> str:
    """Return `cells` as a CSV line. All strings are quoted, because a spreadsheet may also split at semicolons."""
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(map(_escape_formula, cells))
    return line.getvalue()


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    text = cell.encode(errors="backslashreplace").decode()  # A file name may not be valid Unicode.
    return f"'{text}" if text[:1] in tuple("\t\r\n") or text.lstrip()[:1] in tuple("=+-@＝＋－＠") else text
