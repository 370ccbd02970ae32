"""Parsing of a text file's column headers, and of metadata such as the sample rate."""

import re
import unicodedata
from collections.abc import Iterator

from unsmear.formats.dialects import PADDING, Dialect, Layout

# A cell of a units row, such as `(mV)` or `second`.
_UNIT = re.compile(
    r"[(\[]?([pnuµμmk]?[vasw]|(milli|micro|nano|pico)?(volts?|sec(ond)?s?|amp(ere)?s?|watts?)|dbm?|sequence|value|%|-)[)\]]?",
    re.IGNORECASE,
)
# `key = value` or `key: value`, and `key value`. The value is a number with an optional unit.
_ASSIGNMENT = re.compile(r"([^\W\d][\w ()\[\]/]{0,40}?)\s*[:=]\s*([-+]?[\d.]+(?:e[-+]?\d+)?(?: ?[^\W\d][\w/]*)?)", re.I)
_SPACED_ASSIGNMENT = re.compile(
    r"([^\W\d][^\d]{0,40}?)\s+([-+]?[\d.]+(?:e[-+]?\d+)?(?: ?[^\W\d][\w/]*)?)", re.IGNORECASE
)
# Headers that identify a signal column, with an optional unit.
_SIGNAL_HEADER = re.compile(r"(ch\d|ampl(itude)?|voltage|signal|level)( ?[(\[]\w+[)\]])?", re.IGNORECASE)
_COMMENT_CHARACTERS = "#%/ "


def parse_column_headers(lines: list[str], layout: Layout) -> tuple[str, ...]:
    """Return the column headers from the last of `lines`, or from the last two if the last contains units."""
    rows = [_parse_header_row(unicodedata.normalize("NFKC", line), layout) for line in lines[-2:]]
    if not rows or not (lower_row := rows[-1]):
        return ()
    upper_row = rows[0] if len(rows) == 2 else None
    if upper_row and all(_UNIT.fullmatch(cell) for cell in lower_row if cell):
        return tuple(
            f"{header} ({unit.strip('()[]')})" if unit.strip("-") and not header.endswith((")", "]")) else header
            for header, unit in zip(upper_row, lower_row, strict=True)
        )
    return lower_row


def is_single_signal_header(line: str) -> bool:
    """Return whether `line` is the header of a single column of samples, such as `Volt` or `CH1 (V)`."""
    return "," not in line and bool(_UNIT.fullmatch(header := line.strip(PADDING)) or _SIGNAL_HEADER.fullmatch(header))


def _parse_header_row(line: str, layout: Layout) -> tuple[str, ...] | None:
    line, dialect, columns = re.sub(r"^\s*[#%/]+ ?(?=\s*\w)", "", line), layout.dialect, layout.columns
    cell_count = len(dialect.split_cells(layout.example_line))
    if dialect.separator is not None and len(cells := dialect.split_cells(line)) > columns[-1]:
        candidate_splits = [cells]
    else:  # Headers may contain spaces, or use a different separator from the data rows.
        words = re.findall(r'"[^"]*"|\S+(?:\s+(?:[(\[][^)\]]*[)\]]|in \w+))?', line)
        candidate_splits = [[line], *(re.split(separator, line.strip()) for separator in (r"[,;\t]", r"\s{2,}")), words]
        candidate_splits = [cells for cells in candidate_splits if len(cells) == cell_count]
    if not candidate_splits:
        return None
    headers = tuple(candidate_splits[0][column].strip().strip('"') for column in columns)
    # A channel's header may be 1 to 9. Other numbers are metadata values or pandas' zero-based labels.
    numbers = [header for header in headers if dialect.is_number(header)]
    return headers if any(headers) and all(re.fullmatch(r"[1-9]", number) for number in numbers) else None


def parse_metadata(lines: list[str], dialect: Dialect) -> Iterator[tuple[str, str]]:
    """Yield every candidate (key, value) in `lines`: horizontally or vertically adjacent cells, or `key = value`."""
    rows = [[cell.lstrip(_COMMENT_CHARACTERS) for cell in _split_metadata_cells(line, dialect)] for line in lines]
    for row, next_row in zip(rows, [*rows[1:], []], strict=False):
        for column, cell in enumerate(row):
            if not cell or dialect.is_number(cell):
                continue
            for match in (
                *_ASSIGNMENT.finditer(text := _normalize_decimal_mark(cell, dialect)),
                _SPACED_ASSIGNMENT.fullmatch(text),
            ):
                if match:
                    yield match[1].strip(), match[2]
            yield from (
                (cell, _normalize_decimal_mark(value, dialect))
                for value in row[column + 1 : column + 2] + next_row[column : column + 1]
            )


def _split_metadata_cells(line: str, dialect: Dialect) -> list[str]:
    if dialect.separator is not None:
        return dialect.split_cells(line)
    return [cell.strip(' "') for cell in re.split(r"[;\t]|,(?!\d)|(?<!\d),", line)]


def _normalize_decimal_mark(text: str, dialect: Dialect) -> str:
    return text.replace(",", ".") if dialect.decimal_mark == "," else text


def is_interleaved_iq(metadata: list[tuple[str, str]]) -> bool:
    """Return whether `metadata` indicates I and Q interleaved in one column, as in Tektronix IQ records."""
    return any(
        key.lower().startswith("iq_") or (key.lower() == "waveform type" and value.lower() == "iq")
        for key, value in metadata
    )


def parse_record_length(metadata: list[tuple[str, str]]) -> int | None:
    """Return the sample count that `metadata` declares, or None."""
    lengths = (
        value for key, value in metadata if key.lower().strip(": ") in ("record length", "points", "segmentsize")
    )
    match = re.fullmatch(r"(?:\w+:)?\s*(\d{1,12}(?:\.\d+)?(?:e\+?0*\d)?)", next(lengths, ""), re.IGNORECASE)
    return round(float(match[1])) if match else None
