"""Location and parsing of the numeric block of a text file: the range of lines that match its `Layout`."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.formats.dialects import (
    CELL_EXCERPT_LENGTH,
    EXCERPT_LENGTH,
    PADDING,
    Dialect,
    Layout,
    normalize_imaginary_unit,
)

_CHUNK_SIZE = 1 << 22  # Characters per `np.loadtxt` call, which bounds the memory of the temporary line list.
_MAX_MARGIN_LINES = 100_000  # Lines searched above or below the block. LeCroy lists every sequence segment there.
_MAX_NUMERIC_HEADER_LINES = 4  # Numeric lines that may precede the column headers; a longer run is data.
# A number that ends at its sign, in its exponent, or before its imaginary unit.
_TRUNCATED_NUMBER = re.compile(r"\s*(?:[-+]|[-+]?[\d.,]+(?:e[-+]?|[-+][\d.,]*))", re.IGNORECASE)
# A comment marker and then whitespace, so that a spreadsheet's #N/A is not a comment.
_COMMENT = re.compile(r"\s*(?:[#%]+|//)(?:\s|$)")


def iter_lines(text: str, start: int, stop: int) -> Iterator[tuple[int, str]]:
    """Yield (offset, line) for each line of `text[start:stop]` that is not an empty row."""
    matches = re.compile(r"[^\n]+").finditer(text, start, stop)
    return ((match.start(), match[0]) for match in matches if match[0].strip(PADDING))


class NumericBlock:
    """The data rows `text[start:stop]`, and the `header_lines` above them. `label` names the file in messages."""

    def __init__(self, text: str, layout: Layout, label: str) -> None:
        self._text, self._layout, self._label = text, layout, label
        self._split_cells = layout.dialect.split_cells
        self._has_row_labels = any(self._split_cells(layout.example_line)[: layout.columns[0]])
        self._cell_count, self._incomplete_row_count = len(self._split_cells(layout.example_line)), 0
        self.header_lines: list[str] = []
        self.start = self._find_start()
        self.stop = self._find_stop()
        self.warnings: list[str] = []
        if self._incomplete_row_count:
            self.warnings.append(
                f"{label}: skipped {self._incomplete_row_count:,} leading or trailing rows with no values"
            )

    def parse_values(self) -> Array:
        """Return an array with one row per line and one column per entry of `Layout.columns`."""
        chunks, start = [], self.start
        while start < self.stop:
            stop = self._text.find("\n", start + _CHUNK_SIZE, self.stop)
            stop = self.stop if stop < 0 else stop
            chunks.append(self._parse_chunk(start, stop))
            start = stop
        return np.concatenate(chunks)

    def _is_row(self, cells: list[str]) -> bool:
        return self._layout.matches_row(cells) and self._has_row_prefix(cells)

    def _is_metadata(self, cells: list[str]) -> bool:
        """Return whether the numbers are the value of a key in the preceding cell, which data rows leave empty."""
        leading_cells = cells[: self._layout.columns[0]]
        return not self._has_row_labels and bool(leading_cells and leading_cells[-1]) and not any(leading_cells[:-1])

    def _has_row_prefix(self, cells: list[str]) -> bool:
        """Return whether the line starts as a data row does, whether or not it is complete."""
        first_column = self._layout.columns[0]
        is_numeric = len(cells) > first_column and self._layout.dialect.is_number(cells[first_column])
        return is_numeric and not self._is_metadata(cells) and not self._has_trailing_text(cells)

    def _has_trailing_text(self, cells: list[str]) -> bool:
        """Return whether words follow the numbers of a whitespace-separated line, as in `10 km of fibre`."""
        extra_cells = cells[self._cell_count :] if self._layout.dialect.separator is None else []
        return bool(extra_cells) and extra_cells[0][:1].isalpha()

    def _has_missing_values(self, cells: list[str]) -> bool:
        """Return whether the row has a time but empty values, as Keysight writes outside the acquired record."""
        value_cells = [cells[column] for column in self._layout.columns if column < len(cells)]
        has_all_columns = len(value_cells) == len(self._layout.columns)
        return (
            has_all_columns
            and self._has_row_prefix(cells)
            and all(self._layout.dialect.is_number(c) for c in value_cells if c)
        )

    def _find_start(self) -> int:
        data_lines: list[tuple[int, str]] = []
        for offset, line in itertools.islice(iter_lines(self._text, 0, len(self._text)), _MAX_MARGIN_LINES):
            cells = self._split_cells(line)
            if self._is_row(cells):
                data_lines.append((offset, line))
                if len(data_lines) > _MAX_NUMERIC_HEADER_LINES:
                    break
            elif data_lines and (_COMMENT.match(line) or not self._is_header_row(cells)):
                break
            elif self._has_missing_values(cells) and len(self._layout.columns) > 1:
                self._incomplete_row_count += 1
            else:
                self.header_lines += [*(line for _, line in data_lines), line]
                data_lines, header_offset = [], offset
        if not data_lines:
            raise InputError(f"cannot read {self._label}: no numeric block starts within {_MAX_MARGIN_LINES:,} lines")
        if self.header_lines and self._is_malformed_row(self.header_lines[-1]):
            self._raise_row_error(header_offset, self.header_lines[-1])
        return data_lines[0][0]

    def _is_header_row(self, cells: list[str]) -> bool:
        """Return whether `cells` are column headers. False for one column, where they may be a malformed value."""
        words = {cell for cell in cells if cell}
        return len(words) > 1 and self._cell_count > 1 and not any(re.match(r"[-+.]?\d", word) for word in words)

    def _is_malformed_row(self, line: str) -> bool:
        cells = self._split_cells(line)
        has_same_cell_count = self._layout.dialect.separator is not None and len(cells) == self._cell_count
        return has_same_cell_count and self._has_row_prefix(cells)

    def _find_stop(self) -> int:
        stop = len(self._text)
        for _ in range(_MAX_MARGIN_LINES):
            start = self._text.rfind("\n", 0, stop) + 1
            cells = self._split_cells(line := self._text[start:stop])
            if self._is_row(cells):
                break
            is_truncated = stop == len(self._text) and all(cells[self._layout.columns[0] : -1])
            if self._has_missing_values(cells) and not is_truncated:
                self._incomplete_row_count += 1
            elif self._has_row_prefix(cells) or _TRUNCATED_NUMBER.fullmatch(line):
                self._raise_row_error(start, line)
            stop = start - 1
        return stop

    def _parse_chunk(self, start: int, stop: int) -> Array:
        """Parse `text[start:stop]` with `np.loadtxt`, or else with `_parse_lines`, which locates any error."""
        dialect, columns, chunk = self._layout.dialect, self._layout.columns, self._text[start:stop]
        separator, is_complex = dialect.separator, bool(re.search(r"\d[ij]\b", self._layout.example_line))
        if dialect.decimal_mark == ",":
            chunk, separator = chunk.translate(str.maketrans(".,", ",.")), "." if separator == "," else separator
        padding = PADDING + (separator or "")
        lines = [
            line
            for line in (normalize_imaginary_unit(chunk) if is_complex else chunk).split("\n")
            if line.strip(padding)
        ]
        # `np.loadtxt` silently ignores cells after `usecols`, so check for them here.
        if separator is None:
            has_extra_cells = any(len(line.split()) > self._cell_count for line in lines)
        else:
            wide_lines = (line for line in lines if line.count(separator) > columns[-1])
            normalized_layout = Layout(Dialect(separator, "."), columns, "")
            overfull_lines = (line for line in wide_lines if line.rstrip(padding).count(separator) > columns[-1])
            has_extra_cells = any(
                normalized_layout.has_extra_number(normalized_layout.dialect.split_cells(line))
                for line in overfull_lines
            )
        if lines and not has_extra_cells:
            with suppress(ValueError):
                dtype = complex if is_complex else float
                return np.loadtxt(lines, dtype, None, separator, usecols=columns, ndmin=2, quotechar='"')
        return self._parse_lines(start, stop)

    def _parse_lines(self, start: int, stop: int) -> Array:
        layout, rows = self._layout, []
        for offset, line in iter_lines(self._text, start, stop):
            if not _COMMENT.match(line):
                if (
                    not layout.matches_row(cells := self._split_cells(line))
                    or layout.has_extra_number(cells)
                    or self._has_trailing_text(cells)
                ):
                    self._raise_row_error(offset, line)
                rows.append([layout.dialect.parse_number(cells[column]) for column in layout.columns])
        values = np.array(rows, complex).reshape(-1, len(layout.columns))
        return values if values.imag.any() else values.real

    def _raise_row_error(self, offset: int, line: str) -> NoReturn:
        cells, layout = self._split_cells(line), self._layout
        invalid_column = next(
            (
                column
                for column in layout.columns
                if column >= len(cells) or not layout.dialect.is_number(cells[column])
            ),
            None,
        )
        if invalid_column is None:
            cause = "has more cells than the other lines"
        elif invalid_column < len(cells) and cells[invalid_column]:
            cause = f"has {cells[invalid_column][:CELL_EXCERPT_LENGTH]!r} where a number should be"
        else:
            cause = (
                f"has no value in column {invalid_column + 1} (the file is truncated, or its columns differ in length)"
            )
        line_number = self._text.count("\n", 0, offset) + 1
        raise InputError(
            f"cannot read {self._label}: line {line_number} {cause}; correct or remove it: "
            f"{line[:EXCERPT_LENGTH].strip()!r}"
        )
