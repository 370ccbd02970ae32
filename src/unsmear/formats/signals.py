"""Classification of a file's arrays and columns as signals, time axes or metadata."""

import re
from collections.abc import Sequence
from dataclasses import replace

from unsmear.core.arrays import Array
from unsmear.formats.sample_rate import estimate_sample_rate, is_index_header, is_time_header, select_sample_rate
from unsmear.formats.source import Setting, Table, normalize_discontinuities
from unsmear.formats.time_axis import TimeAxis, read_time_axis

_MAX_CHANCE_RAMP_ROWS = 16  # An I component this short may increase linearly by chance.
# Headers that identify a signal even if its values are a ramp.
_SIGNAL_HEADER = re.compile(r"(ch(an(nel)?)?[\s_]*\w|c\d|[iq]|re|im|real|imag|symbols?|bits?|llr)\b", re.IGNORECASE)


def get_base_name(name: str) -> str:
    """Return the last component of a name such as `scope.rx` or `Waveforms/rx`."""
    return re.split(r"[./]", name)[-1]


def find_signals(tables: list[Table], label: str) -> tuple[list[Table], list[Table]]:
    """Return (all tables, signal tables). Signals exclude scalars and time vectors, and have their sample rates."""
    if len(tables) == 1:
        tables = [resolve_timing(tables[0], label)]
        return tables, tables
    arrays = [table for table in tables if table.row_count > 1 or (not table.row_count and 0 not in table.shape)]
    variables = [
        (name, table.read_rows(0, 1, [0]).item()) for table in tables if table.row_count == 1 for name in table.names
    ]
    variables = [item for item in variables if select_sample_rate([Setting(get_base_name(item[0]), item[1])], label)[0]]
    time_vectors = [
        (name, table, axis)
        for table in arrays
        for name in table.names
        if table.column_count == 1
        and (_is_axis_header(base_name := get_base_name(name)) or base_name.lower() in ("x", "xdata"))
        and any(other is not table and other.row_count == table.row_count for other in arrays)
        and (axis := read_column_axis(table, 0, is_named=_is_axis_header(base_name)))
    ]

    def resolve_signal(table: Table) -> Table:
        settings = [
            Setting(get_base_name(name), value, depth)
            for name, value in variables
            # A structure that contains other signals limits the scope of its variables to them.
            if (depth := _get_scope_depth(name, table)) >= 0
            or all(_get_scope_depth(name, other) < 0 for other in arrays)
        ]
        table = resolve_timing(replace(table, settings=(*table.settings, *settings)), label)
        candidates = [(name, axis) for name, vector, axis in time_vectors if vector.row_count == table.row_count]
        if not candidates:
            return table
        name, axis = max(candidates, key=lambda candidate: _get_scope_depth(candidate[0], table))
        return _apply_axis(table, axis, get_base_name(name))

    axis_names = {table.name for _, table, _ in time_vectors}
    signals = {table.name: resolve_signal(table) for table in arrays if table.name not in axis_names}
    return [signals.get(table.name, table) for table in tables], list(signals.values())


def resolve_timing(table: Table, label: str) -> Table:
    """Return `table` with the rate and discontinuities that its settings and axis columns give, and without those."""
    rate, warnings = select_sample_rate(table.settings, label)
    table = replace(table, rate=table.rate or rate, settings=(), warnings=(*table.warnings, *warnings))
    if table.column_count == 1 or not table.row_count or not table.may_have_axes:
        return table
    if table.column_pair_kind == "iq" and table.column_count == 2 and table.row_count <= _MAX_CHANCE_RAMP_ROWS:
        return table
    return _drop_axis_columns(table, label)


def read_column_axis(table: Table, column: int, *, is_named: bool) -> TimeAxis | None:
    """Return `column` of `table` as a time axis, or None if it is not one. `is_named` is as in `read_time_axis`."""
    return read_time_axis(
        lambda start, stop: table.read_rows(start, stop, [column])[:, 0], table.row_count, is_named=is_named
    )


def _drop_axis_columns(table: Table, label: str) -> Table:
    headers = table.column_headers or ("",) * table.column_count
    signal_columns: list[int] = []
    for column, header in enumerate(headers):
        is_last_candidate = not signal_columns and column == table.column_count - 1
        # Without a header, only leading columns can be axes; a later ramp is a signal.
        may_be_axis = not is_last_candidate and (_is_axis_header(header) or not signal_columns)
        if (
            may_be_axis
            and not _SIGNAL_HEADER.match(header)
            and (axis := read_column_axis(table, column, is_named=_is_axis_header(header)))
        ):
            table = _apply_axis(table, axis, header)
        elif is_time_header(header) and not is_last_candidate:
            if table.row_count > 2:
                warning = f"{label}: the times are not evenly spaced, but the samples are read as if they were"
                table = replace(table, warnings=(*table.warnings, warning))
        else:
            signal_columns.append(column)

    def read_rows(start: int, stop: int, columns: Sequence[int]) -> Array:
        return table.read_rows(start, stop, [signal_columns[column] for column in columns])

    return replace(
        table,
        column_count=len(signal_columns),
        read_rows=read_rows,
        column_headers=table.column_headers and tuple(headers[column] for column in signal_columns),
        may_have_axes=False,
    )


def _apply_axis(table: Table, axis: TimeAxis, header: str) -> Table:
    discontinuities = normalize_discontinuities((*table.discontinuities, *axis.discontinuities), table.row_count)
    return replace(table, rate=estimate_sample_rate(axis, header, table.rate), discontinuities=discontinuities)


def _is_axis_header(header: str) -> bool:
    return is_time_header(header) or is_index_header(header)


def _get_scope_depth(variable_name: str, table: Table) -> int:
    """Return the nesting level of the structure that contains `variable_name`, or -1 if `table` is not inside it."""
    parent_path = variable_name.removesuffix(get_base_name(variable_name))
    return len(re.findall(r"[./]", parent_path)) if any(name.startswith(parent_path) for name in table.names) else -1
