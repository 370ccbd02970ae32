"""Plots of the synchronizer's state against the capture's samples, from the `history` and `segments` of a result."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.receiver.result import Result
from unsmear.report.axes import BLUE, GRAY, draw_broken_line, get_or_create_axes, label_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type SyncQuantity = Literal["lock", "cfo", "clock", "snr"]

# (history field, title, y label, minimum y span). The span keeps rounding noise on a constant from filling the axis.
_QUANTITIES: dict[SyncQuantity, tuple[str, str, str, float]] = {
    "lock": ("evidence", "Lock over time", "Evidence (nats per symbol)", 0.5),
    "cfo": ("cfo", "CFO over time", "CFO (cycles per symbol)", 1e-4),
    "clock": ("clock_ppm", "Clock offset over time", "Clock offset (ppm)", 10.0),
    "snr": ("snr_db", "SNR over time", "SNR (dB)", 6.0),
}
_Y_MARGIN = 0.1  # On each side, as a fraction of the data's span.
_MAX_VECTOR_POINTS, _MAX_VECTOR_RANGES = 1024, 128  # Larger artists are rasterized, which bounds the size of an SVG.


def synchronization(result: Result, ax: Axes | None = None, *, quantity: SyncQuantity = "lock") -> Axes:
    """Plot `quantity` against the capture's samples, with a break between segments and erased ranges shaded.

    `quantity` is "lock" (the lock detector's evidence), "cfo" (complex samples only; in Hz if the baud is known),
    "clock" (only above one sample per symbol) or "snr" (at the output of the acquisition filter).
    """
    from matplotlib.ticker import EngFormatter

    if quantity not in _QUANTITIES:
        raise InputError(f"quantity must be one of {', '.join(map(repr, _QUANTITIES))}, not {quantity!r}")
    if quantity not in list_sync_quantities(result):
        requirement = "complex samples" if quantity == "cfo" else "more than one sample per symbol"
        raise InputError(f"cannot plot quantity={quantity!r}: it needs {requirement}")
    if not len(rows := result.history.rows):
        raise InputError("cannot plot synchronization: the segments are too short")

    ax, (field, title, y_label, min_span) = get_or_create_axes(ax), _QUANTITIES[quantity]
    values = rows[field]
    if quantity == "cfo" and result.baud:
        values, min_span, y_label = values * result.baud, min_span * result.baud, "CFO (Hz)"
        ax.yaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        ax.ticklabel_format(axis="y", style="plain", useOffset=False)
    breaks = np.flatnonzero(np.diff(rows["segment"])) + 1
    line = draw_broken_line(ax, rows["sample"], values, breaks, color=BLUE, linewidth=1.2)
    line.set_rasterized(len(rows) + len(breaks) > _MAX_VECTOR_POINTS or len(breaks) > _MAX_VECTOR_RANGES)
    bottom, top = values.min(), values.max()
    if quantity == "lock":
        ax.axhline(0, color=GRAY, linestyle="--", linewidth=1)
        bottom, top = min(bottom, 0), max(top, 0)
    middle, half_span = (bottom + top) / 2, max(top - bottom, min_span) * (0.5 + _Y_MARGIN)
    ax.set_ylim(middle - half_span, middle + half_span)

    erased_ranges = _find_erased_ranges(result)
    _shade_erased_ranges(ax, erased_ranges)
    ax.set_xlim(0, max(result.segments[-1].stop_sample, rows["sample"][-1], erased_ranges.max(initial=0)))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    label_axes(ax, title, "Sample", y_label)
    if len(erased_ranges) > _MAX_VECTOR_RANGES and (legend := ax.get_legend()):
        legend.set_loc("lower right")  # Automatic placement is slow with many ranges.
    return ax


def list_sync_quantities(result: Result) -> list[SyncQuantity]:
    """Return the values of `quantity` that apply to the capture of `result`."""
    sync = result.segments[0].sync
    is_measured = {"cfo": sync["carrier_offset"] is not None, "clock": sync["clock_ppm"] is not None}
    return [quantity for quantity in _QUANTITIES if is_measured.get(quantity, True)]


def _find_erased_ranges(result: Result) -> Array:
    """Return (start, stop) in the capture's samples for each run of erased symbols, with shape (runs, 2)."""
    starts, stops, first_symbols, stop_symbols = np.array(
        [(each.start_sample, each.stop_sample, each.span.start, each.span.stop) for each in result.segments]
    ).T
    sps = (stops - starts).sum() / max((stop_symbols - first_symbols).sum(), 1)
    erased_counts = np.append(first_symbols, result.profile.symbol_count) - np.append(0, stop_symbols)
    range_starts = np.append(0, stops)
    # The symbol count sets the length, because the samples between two frames are not all erasures.
    range_stops = np.minimum(range_starts + erased_counts * sps, np.append(starts, np.inf))
    return np.compress(erased_counts > 0, np.column_stack([range_starts, np.maximum(range_stops, range_starts)]), 0)


def _shade_erased_ranges(ax: Axes, erased_ranges: Array) -> None:
    """Shade `erased_ranges` over the height of `ax`. The outline keeps a range narrower than a pixel visible."""
    if len(erased_ranges):
        is_dense = len(erased_ranges) > _MAX_VECTOR_RANGES
        ax.broken_barh(
            [(start, stop - start) for start, stop in erased_ranges],
            (0, 1),
            transform=ax.get_xaxis_transform(),
            color=GRAY,
            alpha=0.3,
            linewidth=0 if is_dense else 1,
            rasterized=is_dense,
            label="Erased",
        )
