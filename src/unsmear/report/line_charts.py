"""Declarative line charts, drawn without pyplot."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from unsmear.report.axes import save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # Distinguishable with color blindness.
_MARKERS = "os^Dvp"  # One per color.
_MAX_MARKED_POINTS = 16  # Longer curves have no markers, which would hide the line.


@dataclass(frozen=True)
class Curve:
    """One line. `spread` is the half-width of a shaded band. A reference, such as a theoretical curve, is dashed."""

    label: str
    x: ArrayLike
    y: ArrayLike
    spread: ArrayLike | None = None
    is_reference: bool = False


@dataclass(frozen=True)
class Panel:
    """One subplot. `log_axes` names the logarithmic axes, which omit zeros. `vertical_line` is (x, label)."""

    title: str
    x_label: str
    y_label: str
    curves: Sequence[Curve]
    log_axes: str = ""
    vertical_line: tuple[float, str] | None = None
    y_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    panels: Sequence[Panel]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the chart to `path`, with its panels in one row."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(2.5 + 4.5 * len(self.panels), 4.6), layout="constrained")
        figure.suptitle(self.title, wrap=True)
        for subplot_number, panel in enumerate(self.panels, 1):
            _draw_panel(panel, figure.add_subplot(1, len(self.panels), subplot_number))
        save_figure(figure, path)


def _draw_panel(panel: Panel, ax: Axes) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator

    for index, curve in enumerate(panel.curves):
        x, y, color = np.asarray(curve.x), np.asarray(curve.y, float), _COLORS[index % len(_COLORS)]
        if "y" in panel.log_axes:
            y = np.where(y > 0, y, np.nan)
        if curve.is_reference:
            ax.plot(x, y, "--", color="black", linewidth=1, label=curve.label)
        else:
            marker = _MARKERS[index % len(_MARKERS)] if len(x) <= _MAX_MARKED_POINTS else ""
            ax.plot(x, y, color=color, marker=marker, markersize=4.5, label=curve.label)
        if curve.spread is not None:
            spread = np.asarray(curve.spread)
            ax.fill_between(x, y - spread, y + spread, color=color, alpha=0.15, linewidth=0)
    if panel.vertical_line is not None:
        ax.axvline(panel.vertical_line[0], color="grey", linestyle=":", label=panel.vertical_line[1])
    ax.set(xlabel=panel.x_label, ylabel=panel.y_label, **{f"{axis}scale": "log" for axis in panel.log_axes})
    if panel.y_range is not None:
        ax.set_ylim(panel.y_range)
    if "x" in panel.log_axes:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        ax.xaxis.set_major_formatter("{x:,g}")
        ax.tick_params(axis="x", which="minor", labelbottom=False)
    else:
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.set_title(panel.title, fontsize="medium")
    ax.grid(alpha=0.3)
    ax.legend(fontsize="small")
