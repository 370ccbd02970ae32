"""Signal statistics and table formatting for `unsmear info`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from unsmear.cli.options import format_table
from unsmear.core.errors import InputError
from unsmear.formats.selection import Catalog
from unsmear.formats.source import Source, Table

_MAX_DISTINCT_VALUES = 4096  # Counting stops here, so that memory does not grow with the file.
_MAX_LISTED_CHANNELS = 16  # A table with more columns is listed as one row, to keep the output short.
_MAX_SYMBOL_LEVELS = 16  # A signal with no more distinct values is treated as symbols or bits, not a waveform.
_CLOCK_TOLERANCE = 2e-4  # Relative. An sps this near an integer is rounded; timing recovery tracks the clock offset.
_RATE_UNITS = ((1e9, "GS/s"), (1e6, "MS/s"), (1e3, "kS/s"), (1.0, "S/s"))


def describe_catalog(catalog: Catalog, name: str | None) -> tuple[list[dict[str, Any]], str]:
    """Return rows for the signal `name`, or for all arrays if None, and a note on the default selection."""
    if name is not None or not catalog.tables:
        return [_describe_source(catalog, catalog.select_signal(name))], ""
    try:
        default_source = catalog.select_signal()
    except InputError as error:
        if len(catalog.tables) == 1 and 0 in catalog.tables[0].shape:
            raise
        return [row for table in catalog.tables for row in _describe_table(catalog, table)], str(error)
    if len(catalog.tables) == 1:
        return [_describe_source(catalog, default_source)], ""
    other_tables = [table for table in catalog.tables if table.name != default_source.name.partition(":")[0]]
    rows = [
        _describe_source(catalog, default_source),
        *(row for table in other_tables for row in _describe_table(catalog, table)),
    ]
    return rows, f"With no NAME, {default_source.name} is read."


def _describe_table(catalog: Catalog, table: Table) -> Iterator[dict[str, Any]]:
    if table.row_count and table.column_count <= _MAX_LISTED_CHANNELS:
        yield from (
            _describe_source(catalog, catalog.select_channel(table, column)) for column in range(table.column_count)
        )
    else:
        yield _create_row(table.name, table.shape, catalog.select_channel(table, 0))


def _create_row(name: str, shape: tuple[int, ...], source: Source) -> dict[str, Any]:
    empty_statistics = {"range": None, "distinct": None, "not_finite": None, "sps": None, "baud": None}
    defects = {"discontinuities": list(source.discontinuities), "warnings": list(source.warnings)}
    description = {"name": name, "shape": list(shape), "type": source.dtype.name, "rate": source.rate}
    return description | empty_statistics | defects


def _describe_source(catalog: Catalog, source: Source) -> dict[str, Any]:
    minimum, maximum, non_finite_count, distinct = np.inf, -np.inf, 0, np.empty(0, source.dtype)
    for block in source.blocks():
        finite = block[np.isfinite(block)]
        non_finite_count += block.size - finite.size
        if finite.size:
            with np.errstate(over="ignore"):
                values = np.abs(finite) if np.iscomplexobj(finite) else finite
            minimum, maximum = min(minimum, float(values.min())), max(maximum, float(values.max()))
        if len(distinct) <= _MAX_DISTINCT_VALUES:
            distinct = np.union1d(distinct, finite)
    is_waveform = len(distinct) > _MAX_SYMBOL_LEVELS
    normalized_baud = _estimate_normalized_baud(source) if is_waveform and not non_finite_count else None
    has_sample_rate = is_waveform or all(table.row_count <= len(source) for table in catalog.signals)
    return _create_row(source.name, (len(source),), source) | {
        "rate": source.rate if has_sample_rate else None,
        "sps": normalized_baud and 1 / normalized_baud,
        "baud": normalized_baud and source.rate and normalized_baud * source.rate,
        "range": [minimum, maximum] if minimum <= maximum else None,
        "distinct": len(distinct) if len(distinct) <= _MAX_DISTINCT_VALUES else None,
        "not_finite": non_finite_count,
    }


def _estimate_normalized_baud(source: Source) -> float | None:
    """Return the baud rate in symbols per sample, from the middle of `source`, whose start may have no signal."""
    from unsmear.sync.baud_estimation import MAX_SAMPLES, estimate_baud  # SciPy's FFT is slow to import.

    start = max((len(source) - MAX_SAMPLES) // 2, 0)
    return estimate_baud(source[start : start + MAX_SAMPLES])


def format_listing(rows: list[dict[str, Any]]) -> str:
    cells = [
        (
            row["name"],
            " x ".join(map(str, row["shape"])),
            row["type"],
            _format_rate(row["rate"]),
            _format_statistics(row),
        )
        for row in rows
    ]
    return format_table([("name", "samples", "type", "rate", "values"), *cells], "<<<<<")


def _format_rate(rate: float | None) -> str:
    if rate is None:
        return "-"
    scale, unit = next((rate_unit for rate_unit in _RATE_UNITS if rate >= rate_unit[0]), _RATE_UNITS[-1])
    return f"{rate / scale:.9g} {unit}"


def _format_statistics(row: dict[str, Any]) -> str:
    parts = []
    if row["range"]:
        minimum, maximum = row["range"]
        range_text = f"{minimum:.6g}" if row["distinct"] == 1 else f"{minimum:.4g} to {maximum:.4g}"
        parts.append(f"magnitude {range_text}" if row["type"].startswith("complex") else range_text)
    if (row["distinct"] or 0) > 1:
        parts.append(f"{row['distinct']:,} distinct")
    if row["not_finite"]:
        parts.append(f"{row['not_finite']:,} NaN or infinite")
    if row["sps"]:
        sps = integer_sps if abs(row["sps"] / (integer_sps := round(row["sps"])) - 1) < _CLOCK_TOLERANCE else row["sps"]
        parts.append(f"suggests --sps {sps:.6g}" + (f" or --baud {row['baud']:.6g}" if row["baud"] else ""))
    return ", ".join(parts)
