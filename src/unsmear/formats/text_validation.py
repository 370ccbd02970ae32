"""Rejection of text that would parse without error but yield incorrect values."""

import re
from pathlib import Path

from unsmear.core.errors import InputError
from unsmear.formats.dialects import EXCERPT_LENGTH, MAX_COLUMN_COUNT, Layout
from unsmear.formats.sample_rate import is_time_header
from unsmear.formats.signals import read_column_axis
from unsmear.formats.source import Table

# A number with a unit, currency sign, parentheses or digit grouping; or a prefixed unit in its own cell.
_FORMATTED_NUMBER = re.compile(
    r"[^\w:/#]*\d(?:[^\w:/]|\d|e(?=[-+\d]))*[^\W\d]{0,3}|[pnuµμmk][vaw]|[pnuµμm]s", re.IGNORECASE
)
_DATE = re.compile(r"\d+([-.])\d{1,2}\1\d+")
# A thousands separator is suspected if some cells look like 1,234 and the others are integers below 1000. Both limits
# are heuristic: they trade missed separators against rejecting fixed-point numbers with three decimals.
_MIN_GROUPED_CELL_COUNT = 8
_MAX_GROUPED_CELL_FRACTION = 0.9
_MAX_CHANCE_RAMP_ROWS = 16  # A signal this short may increase linearly by chance.


def check_number_format(path: Path, layout: Layout, sampled_lines: list[str], is_decimal_mark_known: bool) -> None:
    """Raise `InputError` for numbers with units or thousands separators, which would be skipped or misparsed."""
    dialect = layout.dialect
    for cell in dialect.split_cells(layout.example_line):
        if not dialect.is_number(cell) and _FORMATTED_NUMBER.fullmatch(cell) and not _DATE.fullmatch(cell):
            raise InputError(
                f"cannot read {path}: {cell!r} in {layout.example_line[:EXCERPT_LENGTH].strip()!r} is not a "
                "plain number; save the numbers with one decimal mark, and without units or thousands separators"
            )
    if is_decimal_mark_known or len(layout.columns) > MAX_COLUMN_COUNT:
        return
    grouped_number = re.compile(rf"[-+]?[1-9]\d{{0,2}}[{dialect.decimal_mark}]\d{{3}}")
    rows = [cells for cells in map(dialect.split_cells, sampled_lines) if layout.matches_row(cells)]
    for column in layout.columns:
        marked_cells = [cells[column] for cells in rows if not re.fullmatch(r"[-+]?\d{1,3}", cells[column])]
        if _MIN_GROUPED_CELL_COUNT <= len(marked_cells) < len(rows) * _MAX_GROUPED_CELL_FRACTION and all(
            map(grouped_number.fullmatch, marked_cells)
        ):
            option = "decimal-comma" if dialect.decimal_mark == "," else "decimal-point"
            raise InputError(
                f"{path} is ambiguous: {marked_cells[0]!r} may contain a thousands separator; save it without one "
                f"or, if that is a decimal mark, give --format {option}"
            )


def check_has_samples(path: Path, table: Table, layout: Layout) -> None:
    """Raise `InputError` if `table` has only a time column because its samples are missing or non-numeric."""
    is_bare_column = len(layout.dialect.split_cells(layout.example_line)) == 1 and not any(
        map(is_time_header, table.column_headers)
    )
    may_lack_samples = (
        table.column_count == len(layout.columns) == 1
        and table.row_count > _MAX_CHANCE_RAMP_ROWS
        and not is_bare_column
    )
    if may_lack_samples and (axis := read_column_axis(table, 0, is_named=False)) and not axis.discontinuities:
        raise InputError(
            f"cannot read {path}: it contains times but no samples, as in {layout.example_line[:EXCERPT_LENGTH]!r}"
        )
