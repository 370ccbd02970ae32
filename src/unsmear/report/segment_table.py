"""The report's table of segments, with a bounded number of rows."""

from dataclasses import dataclass
from typing import Any

from unsmear.report.fec import format_scientific
from unsmear.report.summary import MIN_PRINTED_BER

_MAX_ROW_COUNT = 24  # About one screen.
_EDGE_ROW_COUNT = 4  # Segments at each end of the capture that are always listed.
_MISSING_VALUE = "\N{EN DASH}"


@dataclass(frozen=True)
class SegmentTable:
    """The text of the table. `note` describes the selection if `rows` omits segments, and is otherwise empty."""

    headers: list[str]
    rows: list[list[str]]
    note: str


def build_segment_table(summary: dict[str, Any]) -> SegmentTable:
    """Return the table of `summary["segments"]`, without the columns that have no value in any listed segment."""
    segments, has_reference = summary["segments"], summary["ber"] is not None
    rows = [_format_row(index, segments[index], has_reference) for index in _select_indices(segments)]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    note = (
        f"Showing {len(rows)} of {len(segments):,} segments: the first {_EDGE_ROW_COUNT}, the last {_EDGE_ROW_COUNT}, "
        "and the others with the highest BER. --json and Result.summary() list them all."
    )
    return SegmentTable(
        headers,
        [[row[header] or _MISSING_VALUE for header in headers] for row in rows],
        note if len(rows) < len(segments) else "",
    )


def _select_indices(segments: list[dict[str, Any]]) -> list[int]:
    """Return at most `_MAX_ROW_COUNT` indices, in order: those at each end, and those with the highest BER."""

    def get_priority(index: int) -> tuple[bool, float, float]:
        is_at_edge = not _EDGE_ROW_COUNT <= index < len(segments) - _EDGE_ROW_COUNT
        return is_at_edge, segments[index]["ber"] or 0, segments[index]["estimated_ber"] or 0

    return sorted(sorted(range(len(segments)), key=get_priority, reverse=True)[:_MAX_ROW_COUNT])


def _format_row(index: int, segment: dict[str, Any], has_reference: bool) -> dict[str, str]:
    sync, (start, stop) = segment["sync"], segment["span"]
    return {
        "Segment": f"{index:,}",
        "Start sample": f"{segment['start_sample']:,}",
        "Stop sample": f"{segment['stop_sample']:,}",
        "Symbols": f"{stop - start:,}",
        "End reason": segment["end_reason"].replace("_", " "),
        "CFO (Hz)": _format_optional(sync["carrier_offset_hz"], "+z,.0f"),
        "CFO (cycles per symbol)": _format_optional(
            sync["carrier_offset"] if sync["carrier_offset_hz"] is None else None, "+z.6f"
        ),
        "Clock (ppm)": _format_optional(sync["clock_ppm"], "+z,.1f"),
        "MER (dB)": _format_optional(segment["mer_db"], "z.1f"),
        "BER" if has_reference else "Estimated BER": _format_ber(segment),
    }


def _format_ber(segment: dict[str, Any]) -> str:
    if segment["ber"] is not None:
        return format_scientific(segment["ber"], 2) if segment["ber"] else f"0 in {segment['bits']:,} bits"
    if (ber := segment["estimated_ber"]) is None:
        return ""
    return f"about {format_scientific(ber)}" if ber > MIN_PRINTED_BER else f"below {MIN_PRINTED_BER:.0e}"


def _format_optional(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)
