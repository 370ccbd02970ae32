"""BER against SNR, with one panel per link."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from unsmear.report.axes import save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_COLUMNS = 3  # Panels per row, which keeps the figure legible at screen width.
_MARKERS = "os^Dvp<"  # 7 is coprime to the 10 colors, so a (color, marker) pair repeats only after 70 curves.


@dataclass(frozen=True)
class BERCurve:
    """One curve. Each of `points` is (SNR in dB, BER, lower confidence limit, upper confidence limit)."""

    label: str
    points: Sequence[tuple[float, float, float, float]]
    is_bound: bool = False


def save_ber_curves(path: str | os.PathLike[str], panels: Mapping[str, Sequence[BERCurve]]) -> None:
    """Save a panel per item of `panels`. An error-free point is a downward arrow from its upper confidence limit."""
    from matplotlib.figure import Figure

    column_count = math.ceil(len(panels) / math.ceil(len(panels) / _MAX_COLUMNS))
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(figsize=(1.5 + 4.5 * column_count, 4.6 * row_count), layout="constrained")
    figure.supxlabel("Bars: 95% intervals. Arrows: no errors, so an upper limit.", fontsize="small", color="grey")
    for subplot_number, (title, curves) in enumerate(panels.items(), 1):
        _draw_panel(figure.add_subplot(row_count, column_count, subplot_number), title, curves)
    save_figure(figure, path)


def _draw_panel(ax: Axes, title: str, curves: Sequence[BERCurve]) -> None:
    for index, curve in enumerate(curves):
        snr_db, ber, low, high = np.array(sorted(curve.points)).reshape(-1, 4).T
        style: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
        if not curve.is_bound:
            style = {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)], "markersize": 4.5}
        has_errors, label = ber > 0, f"{curve.label} (bound)" if curve.is_bound else curve.label
        error_bars = [(ber - low)[has_errors], (high - ber)[has_errors]]
        ax.errorbar(snr_db[has_errors], ber[has_errors], error_bars, label=label, capsize=2, elinewidth=0.8, **style)
        if not has_errors.all():
            ax.errorbar(
                snr_db[~has_errors],
                high[~has_errors],
                high[~has_errors] / 3,
                uplims=True,
                fmt="_",
                color=style["color"],
            )
    ax.set(xlabel="SNR (dB)", ylabel="BER")
    ax.set_title(title, parse_math=False)  # Dollar signs in a link name are literal.
    if any(curve.points for curve in curves):
        ax.set_yscale("log")
    ax.grid(alpha=0.3)
    ax.legend(fontsize="small")
