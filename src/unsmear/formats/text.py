"""Reader for text exported by oscilloscopes, MATLAB and spreadsheets, based on locating the numeric block."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.formats.dialects import CELL_EXCERPT_LENGTH, EXCERPT_LENGTH, MAX_COLUMN_COUNT, Layout, find_layout
from unsmear.formats.headers import (
    is_interleaved_iq,
    is_single_signal_header,
    parse_column_headers,
    parse_metadata,
    parse_record_length,
)
from unsmear.formats.numeric_block import NumericBlock, iter_lines
from unsmear.formats.signals import resolve_timing
from unsmear.formats.source import FileContents, Setting, Table, create_array_table, deinterleave_iq
from unsmear.formats.text_validation import check_has_samples, check_number_format

MAX_TEXT_BYTES = 1 << 32  # Text is parsed in memory, and needs about three times its size.

# The candidates for charset detection.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
# Line endings, the Unicode minus, no-break spaces, the byte order mark and the DOS end-of-file marker.
_CHARACTER_REPLACEMENTS = {
    "\r\n": "\n",
    "\r": "\n",
    "\u2212": "-",
    "\xa0": " ",
    "\u202f": " ",
    "\ufeff": "",
    "\x1a": "",
}
_CHAOS_THRESHOLD = 10  # charset_normalizer's limit on its noise ratio; high, so that no decoding is rejected as noisy.
_WINDOW_SIZE = 2048  # Characters inspected at each position in the text, which bounds the cost of detection.
_WINDOW_POSITIONS = (4, 5, 6, 7, 8, 9)  # Tenths of the text: past any header and before any footer.
_SMALL_TEXT_SIZE = 32 * _WINDOW_SIZE  # Characters that are cheap enough to scan in full.
_MAX_SAMPLED_LINES = 1000  # Lines of a small text used for layout detection, which bounds its cost.
_MAX_METADATA_LINES = 200  # Lines searched for metadata, both above and alongside the block, which bounds the cost.
_MIN_DIGIT_STRING_LENGTH = 20  # Digits. Longer than any int64, so the word is not one number.
_MIN_WRAPPED_DIGIT_STRING_LENGTH = 12  # Digits, if all words are equally long. Longer than any 32-bit sample.
# Control characters other than whitespace, which indicate binary data.
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x19]")
_RAW_HINT = "for raw samples give --format, such as ci16_le or f32"
_NON_NUMERIC_LETTER = re.compile(r"[^\W\d_eij]", re.IGNORECASE)


def read_text(path: Path, decimal_mark: str | None = None) -> FileContents:
    """Read the numeric block of the text file at `path`. A `decimal_mark` of None is detected from the text."""
    text = _load_normalized_text(path)
    sampled_lines = _sample_lines(text)
    if (digits := _parse_digit_string(path, text, sampled_lines)) is not None:
        return FileContents([create_array_table("", digits)], (path,))
    if (layout := find_layout(sampled_lines, decimal_mark)) is None:
        example = (
            f" (a typical line is {sampled_lines[len(sampled_lines) // 2][:EXCERPT_LENGTH]!r})" if sampled_lines else ""
        )
        raise InputError(f"cannot read {path}: it contains no numeric block{example}; {_RAW_HINT}")
    check_number_format(path, layout, sampled_lines, is_decimal_mark_known=decimal_mark is not None)
    block = NumericBlock(text, layout, str(path))
    if layout.has_ambiguous_comma and block.header_lines and is_single_signal_header(block.header_lines[-1]):
        layout = find_layout(sampled_lines, ",") or layout
        block = NumericBlock(text, layout, str(path))
    leading_rows = [
        line for _, line in itertools.islice(iter_lines(text, block.start, block.stop), _MAX_METADATA_LINES)
    ]
    lines = [*block.header_lines[:_MAX_METADATA_LINES], *(leading_rows if layout.columns[0] else ())]
    metadata = list(parse_metadata([line[:_WINDOW_SIZE] for line in lines], layout.dialect))
    table = _create_table(
        path, block.parse_values(), layout, parse_column_headers(block.header_lines, layout), leading_rows
    )
    warnings = list(block.warnings)
    if (declared_length := parse_record_length(metadata)) and declared_length > table.row_count:
        warnings.append(
            f"{path} contains {table.row_count:,} of the {declared_length:,} samples that its header declares"
        )
    check_has_samples(path, table, layout)
    settings = tuple(Setting(key, value) for key, value in metadata)
    table = resolve_timing(replace(table, settings=settings, warnings=tuple(warnings)), str(path))
    if table.column_count == 1 and not table.column_headers:
        table = replace(table, column_headers=tuple(value for key, value in metadata if key.lower() == "source")[:1])
    return FileContents([deinterleave_iq(table, str(path)) if is_interleaved_iq(metadata) else table], (path,))


def decode_text_file(path: Path) -> str:
    """Return the contents of `path` as text, detecting its encoding."""
    import charset_normalizer

    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise InputError(
            f"cannot read {path}: text is limited to {MAX_TEXT_BYTES >> 30} GiB, and this has {size:,} bytes; "
            f"save it in a binary format, which has no limit, or {_RAW_HINT}"
        )
    decodings = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=_CHAOS_THRESHOLD)
    # The ranking is heuristic. Prefer UTF-8, because bytes are rarely valid UTF-8 by chance.
    return str(max(decodings, key=lambda decoding: decoding.encoding == "utf_8", default=""))


def _load_normalized_text(path: Path) -> str:
    text = decode_text_file(path).rstrip("\0")  # Some instruments pad a file to a whole sector.
    if control := _CONTROL_CHARACTER.search(text, 0, _SMALL_TEXT_SIZE):
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(f"cannot read {path}: it is not text (line {line} contains {control[0]!r}); {_RAW_HINT}")
    for original, replacement in _CHARACTER_REPLACEMENTS.items():
        text = text.replace(original, replacement)
    if re.search(r"\d [-+] +[\d.]+(?:e[-+]?\d+)?[ij]\b", text[-_WINDOW_SIZE:]):  # MATLAB's `1 + 2i` format.
        text = re.sub(r"(?<=\d) ([-+]) +(?=\d)", r"\1", text)
    if re.search(r"\d[\s,;]*\][\s,;\]]*$", text[-_WINDOW_SIZE:], re.MULTILINE):  # A MATLAB or Python list literal.
        text = re.sub(r"^(?:\w+ *= *)?[ \[]*\[|\][\],;]*", "", text, flags=re.MULTILINE)
    return text


def _sample_lines(text: str) -> list[str]:
    """Return representative data lines, taken from well below any header."""
    if len(text) < _SMALL_TEXT_SIZE:
        lines = [line for _, line in iter_lines(text, 0, len(text))]
        start = max(len(lines) - max(len(lines) // 3, 2), 0)
        while start and not _NON_NUMERIC_LETTER.search(lines[start - 1]):
            start -= 1
        return lines[start:][-_MAX_SAMPLED_LINES:]
    starts = [len(text) * tenths // 10 for tenths in _WINDOW_POSITIONS]
    spans = {
        (text.rfind("\n", 0, offset) + 1, text.find("\n", offset + _WINDOW_SIZE) % (len(text) + 1)) for offset in starts
    }
    return [line for span in sorted(spans) for _, line in iter_lines(text, *span)]


def _parse_digit_string(path: Path, text: str, sampled_lines: list[str]) -> Array | None:
    """Return symbols or bits written as unseparated digits, possibly wrapped or below a header; else None."""
    words = [word.strip('",;') for line in sampled_lines if not re.search(r"[^\W\d]", line) for word in line.split()]
    if not words or not all(word.isascii() and word.isdecimal() for word in words):
        return None
    word_length = len(words[0])
    is_wrapped = all(len(word) == word_length for word in words[:-1]) and len(words[-1]) <= word_length
    is_bit_groups = set("".join(words)) <= {"0", "1"} and any(word[0] == "0" for word in words)
    if word_length == 1 or not (
        max(map(len, words)) >= _MIN_DIGIT_STRING_LENGTH
        or (is_wrapped and (word_length >= _MIN_WRAPPED_DIGIT_STRING_LENGTH or is_bit_groups or len(words) == 1))
    ):
        return None
    first_match = re.search(r'^[ \t"]*[0-9]{2}(?:[0-9]{6}|[0-9 \t",;]*$)', text, re.MULTILINE)
    body = re.sub(r'[\s",;]', "", text[first_match.start() :]) if first_match else ""
    if invalid_character := re.search(r"[^0-9]", body):
        raise InputError(
            f"cannot read {path}: {invalid_character[0]!r} follows digit {invalid_character.start():,} "
            "of a digit string"
        )
    return np.frombuffer(body.encode(), np.uint8) - np.uint8(ord("0"))


def _create_table(path: Path, values: Array, layout: Layout, headers: tuple[str, ...], lines: list[str]) -> Table:
    (row_count, column_count), columns = values.shape, layout.columns
    if column_count > row_count and (column_count > MAX_COLUMN_COUNT or (row_count == 1 and not headers)):
        for column, cell in enumerate(layout.dialect.split_cells(layout.example_line)):
            if not layout.dialect.is_number(cell) and (
                columns[0] <= column <= columns[-1] or re.search(r"\d[.,]\d", cell)
            ):
                raise InputError(
                    f"cannot read {path}: value {column + 1:,} of a row, {cell[:CELL_EXCERPT_LENGTH]!r}, "
                    "is not a number"
                )
        values = values.T
        headers = (
            tuple(layout.dialect.split_cells(line)[0] for line in lines)
            if columns[0] and len(lines) == row_count
            else ()
        )
    is_complex = [np.iscomplexobj(column) and column.imag.any() for column in values.T]

    def read_rows(start: int, stop: int, selected_columns: Sequence[int]) -> Array:
        selected = values[start:stop, list(selected_columns)]
        return selected if any(is_complex[column] for column in selected_columns) else selected.real

    hint = "; or, if the commas are decimal marks, give --format decimal-comma" if layout.has_ambiguous_comma else ""
    return Table("", values.shape, len(values), values.shape[1], read_rows, headers, ambiguity_hint=hint)
