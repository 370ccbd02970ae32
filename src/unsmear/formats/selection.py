"""Selection of one signal by NAME. Errors list the valid names."""

import re
from collections.abc import Callable
from pathlib import Path

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.formats.signals import find_signals, get_base_name
from unsmear.formats.source import (
    FileContents,
    Source,
    Table,
    deinterleave_iq,
    normalize_discontinuities,
    to_complex,
    translate_read_errors,
)

# Words that distinguish the name of an I component from that of its Q component.
_IQ_NAME_PAIRS = (("i", "q"), ("re", "im"), ("real", "imag"), ("real", "imaginary"), ("inphase", "quadrature"))
_MAX_LISTED_NAMES = 12  # Names that an error message lists, to keep it short.
_MAX_COLUMN_NUMBER_DIGITS = 9  # A longer run of digits is never a column number, and is not converted to an integer.


class Catalog:
    """A file's `tables`, and the subset of them that are `signals`. NAME is one of:

    - a variable, a column header, or a 1-based channel number;
    - `iq`, for two columns, or one column of interleaved I and Q;
    - `A+B`, for the real signals A and B as I and Q;
    - `VARIABLE:` followed by any of these.
    """

    def __init__(self, contents: FileContents) -> None:
        self.paths: tuple[Path, ...] = contents.paths
        self.tables, self.signals = find_signals(contents.tables, str(self.paths[0]))

    def select_signal(self, name: str | None = None) -> Source:
        name = (name or "").strip()
        with translate_read_errors(self.paths[0]):
            return self._select_by_name(name) if name else self._select_default()

    def has_signal(self, name: str) -> bool:
        """Return whether a variable or a column is called `name`."""
        return bool(self._find_table(name)) or any(_find_column(table, name) is not None for table in self.signals)

    def select_channel(self, table: Table, column: int) -> Source:
        part = get_channel_name(table, column) if table.column_count > 1 or not table.name else ""
        name = ":".join(filter(None, (table.name, part)))

        def read_slice(start: int, stop: int) -> Array:
            return table.read_rows(start, stop, [column])[:, 0]

        return self._create_source(name, table, read_slice)

    def _create_source(self, name: str, table: Table, read_slice: Callable[[int, int], Array]) -> Source:
        warnings = table.warnings
        if table.discontinuities:
            indices = _format_names([str(index) for index in table.discontinuities])
            warnings += (f"{self._format_label()}: the recording has a gap before sample {indices}",)
        return Source(name, table.row_count, read_slice, table.rate, self.paths, table.discontinuities, warnings)

    def _select_default(self) -> Source:
        candidates = self.signals or self.tables
        if len(candidates) == 1:
            return self._select_table(candidates[0])
        if not self.signals:
            raise InputError(f"{self._format_label()} contains no numeric array")
        if len(candidates) == 2 and (order := _find_iq_order([table.name for table in candidates])):
            return self._combine_iq_sources(*(self._select_table(candidates[index]) for index in order))
        choices = _format_names([table.name for table in candidates])
        raise InputError(
            f"{self._format_label()} contains several arrays; choose one as {self._format_label('NAME')} from {choices}"
        )

    def _select_by_name(self, name: str) -> Source:
        if table := self._find_table(name):
            return self._select_table(table)
        variable, _, part = name.rpartition(":")
        if table := self._find_table(variable):
            return self._select_in_table(table, part.strip())
        if len(candidates := self.signals or self.tables) == 1 and (
            not candidates[0].name or _is_column_selector(name)
        ):
            return self._select_in_table(candidates[0], name)
        if name.count("+") == 1 and all(parts := [part.strip() for part in name.split("+")]):
            return self._combine_iq_sources(*map(self._select_by_name, parts))
        choices = _format_names([name for table in self.tables for name in table.names]) or "none"
        raise InputError(f"{self._format_label()} has no numeric array named {name!r}; it has {choices}")

    def _find_table(self, name: str) -> Table | None:
        """Return the unique table whose name, or else one component of whose path, is `name`."""
        entries = [(table_name, table) for table in self.tables for table_name in table.names]
        index = _find_name(name.lstrip("/"), [table_name for table_name, _ in entries]) if name else None
        if index is not None:
            return entries[index][1]
        path_components = {f"ch{name}", f"channel{name}"} if name.isdecimal() else {_normalize_name(name)} - {""}
        matching_tables = [
            table
            for table in self.signals
            if path_components & set(re.split(r"[./]", _normalize_name("/".join(table.names))))
        ]
        is_column = name.isdecimal() and len(self.signals) == 1 and self.signals[0].column_count > 1
        return matching_tables[0] if len(matching_tables) == 1 and not is_column else None

    def _select_table(self, table: Table) -> Source:
        self._check_usable(table)
        if table.column_count == 1:
            return self.select_channel(table, 0)
        is_pair = table.column_count == 2 and self.select_channel(table, 0).dtype.kind != "c"
        if is_pair and (order := _find_iq_order(list(table.column_headers))):
            return self._combine_iq_columns(table, *order)
        prefix = f"{table.name}:" if table.name and len(self.signals) > 1 else ""
        if is_pair and table.column_pair_kind == "iq":
            return self._combine_iq_columns(table, 0, 1)
        names = [get_channel_name(table, column) for column in range(min(table.column_count, _MAX_LISTED_NAMES + 1))]
        suggestion = f"choose one as {self._format_label(prefix + names[0])} (from {_format_names(names)})"
        if is_pair:
            suggestion += f", or read them as I and Q with {self._format_label(prefix + 'iq')}"
        description = f"{table.column_count} channels"
        if table.column_pair_kind == "unknown" and not table.column_headers:
            description = f"{table.column_count} columns with no headers" + (
                ", which may be I/Q or two channels" if is_pair else ""
            )
        shape = f"shape {table.shape}: " if table.name else ""
        raise InputError(
            f"{self._format_label(table.name)} is ambiguous: it has {shape}{description}; "
            f"{suggestion}{table.ambiguity_hint}"
        )

    def _select_in_table(self, table: Table, name: str) -> Source:
        self._check_usable(table)
        if (column := _find_column(table, name)) is not None:
            return self.select_channel(table, column)
        if name.lower() in ("iq", "i/q"):
            return self._select_iq(table)
        for index in (index for index, character in enumerate(name) if character == "+"):
            real, imaginary = _find_column(table, name[:index].strip()), _find_column(table, name[index + 1 :].strip())
            if real is not None and imaginary is not None:
                return self._combine_iq_columns(table, real, imaginary)
        names = _format_names(
            [get_channel_name(table, column) for column in range(min(table.column_count, _MAX_LISTED_NAMES + 1))]
        )
        raise InputError(f"{self._format_label(table.name)} has no channel {name!r}; it has {names}")

    def _select_iq(self, table: Table) -> Source:
        if table.column_count > 2:
            raise InputError(
                f"{self._format_label(table.name)} has {table.column_count} columns; name I and Q, such as 1+2 for iq"
            )
        if table.column_count == 2:
            return self._combine_iq_columns(table, *(_find_iq_order(list(table.column_headers)) or (0, 1)))
        if self.select_channel(table, 0).dtype.kind == "c":
            return self.select_channel(table, 0)
        return self.select_channel(deinterleave_iq(table, self._format_label(table.name)), 0)

    def _combine_iq_columns(self, table: Table, real: int, imaginary: int) -> Source:
        self._check_real(self.select_channel(table, real), self.select_channel(table, imaginary))

        def read_slice(start: int, stop: int) -> Array:
            return to_complex(*table.read_rows(start, stop, [real, imaginary]).T)

        name = ":".join(
            filter(None, (table.name, f"{get_channel_name(table, real)}+{get_channel_name(table, imaginary)}"))
        )
        return self._create_source(name, table, read_slice)

    def _combine_iq_sources(self, real: Source, imaginary: Source) -> Source:
        self._check_real(real, imaginary)
        if len(real) != len(imaginary):
            raise InputError(
                f"{self._format_label()}: {real.name} and {imaginary.name} differ in length, so are not I and Q"
            )

        def read_slice(start: int, stop: int) -> Array:
            return to_complex(real[start:stop], imaginary[start:stop])

        name = f"{real.name}+{imaginary.name}"
        discontinuities = normalize_discontinuities((*real.discontinuities, *imaginary.discontinuities), len(real))
        warnings = tuple(dict.fromkeys((*real.warnings, *imaginary.warnings)))
        return Source(name, len(real), read_slice, real.rate, self.paths, discontinuities, warnings)

    def _check_real(self, *parts: Source) -> None:
        if any(part.dtype.kind == "c" for part in parts):
            raise InputError(f"{self._format_label()}: these signals are complex already, so they are not I and Q")

    def _check_usable(self, table: Table) -> None:
        if 0 in table.shape:
            raise InputError(f"{self._format_label(table.name)} is empty")
        if not table.row_count:
            raise InputError(
                f"{self._format_label(table.name)} has shape {table.shape}, but a vector or a matrix is needed"
            )

    def _format_label(self, name: str = "") -> str:
        return f"{self.paths[0]}:{name}" if name else str(self.paths[0])


def get_channel_name(table: Table, column: int) -> str:
    """Return the NAME that selects `column`: its header if that is unique, otherwise its 1-based number."""
    header = table.column_headers[column] if table.column_headers else ""
    return next(
        (name for name in (_strip_unit(header), header) if _find_column(table, name) == column), str(column + 1)
    )


def _find_column(table: Table, name: str) -> int | None:
    if name and (header_index := _find_name(name, list(table.column_headers))) is not None:
        return header_index
    return (
        int(name) - 1
        if name.isdecimal() and len(name) <= _MAX_COLUMN_NUMBER_DIGITS and 1 <= int(name) <= table.column_count
        else None
    )


def _find_name(name: str, names: list[str]) -> int | None:
    """Return the index of the unique match: exact, else ignoring case and spaces, else ignoring units, else by unit."""
    match_levels = (
        [other == name for other in names],
        [_normalize_name(other) == _normalize_name(name) for other in names],
        [_normalize_name(_strip_unit(other)) == _normalize_name(_strip_unit(name)) for other in names],
        [_normalize_name(other).endswith(f"({_normalize_name(name)})") for other in names],
    )
    for match_flags in match_levels:
        if matches := [index for index, is_match in enumerate(match_flags) if is_match]:
            return matches[0] if len(matches) == 1 else None
    return None


def _normalize_name(header: str) -> str:
    return re.sub(r"[\s_]", "", header.casefold())


def _strip_unit(header: str) -> str:
    return re.sub(r"\s*[(\[][^()\[\]]*[)\]]$| (?i:in) \w{1,3}$", "", header)


def _is_column_selector(name: str) -> bool:
    return bool(re.fullmatch(r"\d+(\s*\+\s*\d+)?|i/?q", name, re.IGNORECASE))


def _find_iq_order(headers: list[str]) -> tuple[int, int] | None:
    """Return the indices of I and Q if two `headers` differ only in an I/Q word, as `rx_re` and `rx_im` do."""
    if len(headers) != 2:
        return None
    spaced = [
        re.sub(r"(?<=[a-z])(?=[A-Z])", " ", get_base_name(header)).lower().replace("in-phase", "inphase")
        for header in headers
    ]
    first_words, second_words = (re.findall(r"[^\W_]+", header) for header in spaced)
    differences = [pair for pair in zip(first_words, second_words, strict=False) if pair[0] != pair[1]]
    if len(differences) != 1:
        return None
    return (0, 1) if differences[0] in _IQ_NAME_PAIRS else (1, 0) if differences[0][::-1] in _IQ_NAME_PAIRS else None


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
