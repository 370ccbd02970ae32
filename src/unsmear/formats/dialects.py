"""Detection of a text file's dialect (separator and decimal mark) and of its numeric columns."""

import csv
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass

_SEPARATORS = ("\t", ";", "|", ",")  # In order of preference when scores tie.
MAX_COLUMN_COUNT = 16  # A table with more columns than this, and more columns than rows, has one signal per row.
PADDING = " \t\"'" + "".join(_SEPARATORS)  # The characters that an empty row may contain.
EXCERPT_LENGTH = 60  # Characters of a line that an error message quotes, to keep the message short.
CELL_EXCERPT_LENGTH = 40  # The same for a single cell.


def _compile_number_pattern(decimal_mark: str) -> re.Pattern[str]:
    magnitude = rf"(?:(?:[0-9]+(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?)"
    imaginary = rf"(?:[ij]|(?:[-+]|\+-){magnitude}[ij])"
    # NumPy parenthesizes complex numbers. A parenthesized real is a negative in accounting notation: reject it.
    return re.compile(rf"[-+]?{magnitude}{imaginary}?|\([-+]?{magnitude}{imaginary}\)", re.IGNORECASE | re.ASCII)


_NUMBER_PATTERNS = {decimal_mark: _compile_number_pattern(decimal_mark) for decimal_mark in ".,"}  # By decimal mark.
_DECIMAL_COMMA_EVIDENCE = re.compile(r"-0,|,0\d")  # A list of integers never contains -0 or 05.


@dataclass(frozen=True)
class Dialect:
    """The cell `separator` (None for any run of whitespace) and the `decimal_mark` of a text file."""

    separator: str | None
    decimal_mark: str

    def split_cells(self, line: str) -> list[str]:
        if self.separator is None:
            return [cell.strip("\"'") for cell in line.split()]
        parts = line.split(self.separator)
        if '"' in line:
            with suppress(csv.Error):  # An unclosed quote can exceed the csv module's field size limit.
                parts = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))
        return [cell.strip().strip("'") for cell in parts]

    def is_number(self, cell: str) -> bool:
        return _NUMBER_PATTERNS[self.decimal_mark].fullmatch(cell) is not None

    def parse_number(self, cell: str) -> complex:
        return complex(normalize_imaginary_unit(cell.replace(",", ".").replace("+-", "-")))


@dataclass(frozen=True)
class Layout:
    """The format of a data row: its `dialect`, the indices of its numeric `columns`, and an `example_line`.

    `has_ambiguous_comma` is true if `1,5` could be either one number or two.
    """

    dialect: Dialect
    columns: tuple[int, ...]
    example_line: str
    has_ambiguous_comma: bool = False

    def matches_row(self, cells: list[str]) -> bool:
        return len(cells) > self.columns[-1] and all(self.dialect.is_number(cells[column]) for column in self.columns)

    def has_extra_number(self, cells: list[str]) -> bool:
        """Return whether a number directly follows the last column, as when an extra separator splits a value."""
        return len(cells) > self.columns[-1] + 1 and self.dialect.is_number(cells[self.columns[-1] + 1])


def normalize_imaginary_unit(text: str) -> str:
    """Return `text` with MATLAB's imaginary unit (i, I or J) replaced by Python's j."""
    return re.sub(r"(?<=[\d.])[iIJ]", "j", text)


def find_layout(lines: list[str], known_decimal_mark: str | None) -> Layout | None:
    """Return the layout that puts the most digits of `lines` in one set of numeric columns, or None."""
    joined = "\n".join(lines)
    separators = [*(separator for separator in _SEPARATORS if separator in joined), None]
    decimal_marks = known_decimal_mark or (".," if "," in joined else ".")
    # A comma can be both separator and decimal mark only if cells are quoted.
    dialects = [
        Dialect(separator, decimal_mark)
        for decimal_mark in decimal_marks
        for separator in separators
        if separator != decimal_mark or '"' in joined
    ]
    scored = [score for dialect in dialects if (score := _score_dialect(dialect, lines))]
    if not scored:
        return None
    max_digit_count = max(digit_count for digit_count, _ in scored)
    best, *tied_layouts = (layout for digit_count, layout in scored if digit_count == max_digit_count)
    decimal_comma_layout = next((other for other in tied_layouts if len(other.columns) < len(best.columns)), None)
    if best.dialect.separator != "," or decimal_comma_layout is None:
        return best
    return (
        decimal_comma_layout
        if _DECIMAL_COMMA_EVIDENCE.search(joined)
        else Layout(best.dialect, best.columns, best.example_line, True)
    )


def _score_dialect(dialect: Dialect, lines: list[str]) -> tuple[int, Layout] | None:
    """Return the digit count and layout of the set of numeric columns that has the most digits in `dialect`."""
    digit_counts: Counter[tuple[int, ...]] = Counter()
    examples = defaultdict(list)
    for line in lines:
        cells = dialect.split_cells(line)
        if columns := tuple(column for column, cell in enumerate(cells) if dialect.is_number(cell)):
            digit_counts[columns] += len(re.sub(r"[.,]", "", "".join(cells[column] for column in columns)))
            examples[columns].append(line)
    if not digit_counts:
        return None
    ((columns, digit_count),) = digit_counts.most_common(1)
    return digit_count, Layout(dialect, columns, examples[columns][len(examples[columns]) // 2])
