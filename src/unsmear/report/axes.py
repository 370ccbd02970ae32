"""Colors and axis helpers shared by the plots."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.atomic import open_atomic_writer
from unsmear.report.fec import FEC_THRESHOLDS, format_scientific

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# Distinguishable with color blindness, and visible on both light and dark backgrounds.
BLUE, ORANGE, GREEN, GRAY = "#2b8ad6", "#e0701f", "#17a67c", "#8a8f98"
_DPI = 150  # Of raster output. Trades sharpness against file size.
_MAX_TICK_INTERVALS = 7  # On a logarithmic axis, so that labels do not overlap.
_MIN_SCIENTIFIC_EXPONENT = 4  # Tick labels from 1 to 1,000 are written as integers.
_OPAQUE_QUANTILE = 0.98  # Of nonzero bin counts. Higher counts saturate, so that a few peaks do not set the scale.
_DENSITY_GAMMA = 0.75  # Exponent on opacity. Below 1, it makes sparse bins more visible.
_POWER_FLOOR = 1e-20  # -200 dB. Avoids log(0).


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    with open_atomic_writer(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=_DPI)


def label_axes(ax: Axes, title: str, x_label: str, y_label: str, *, grid: bool = True) -> Axes:
    """Set the title and axis labels of `ax`, add the grid and a legend if any artist has a label, and return `ax`."""
    ax.set(title=title, xlabel=x_label, ylabel=y_label)
    if grid:
        ax.grid(color=GRAY, alpha=0.25)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", facecolor="none", edgecolor=GRAY)
    return ax


def set_log_y_axis(ax: Axes, low: float, high: float) -> None:
    """Set a logarithmic y axis over the whole decades that contain `low` and `high`.

    Tick labels are plain text, because mathtext is slow to initialize.
    """
    from matplotlib.ticker import NullLocator

    bottom, top = math.floor(math.log10(low)), math.ceil(math.log10(high))
    top = max(top, bottom + 1)
    exponents = range(top, bottom - 1, -math.ceil((top - bottom) / _MAX_TICK_INTERVALS))
    ax.set_yscale("log")
    ax.set_yticks(
        [10.0**n for n in exponents],
        [f"{10**n:,}" if 0 <= n < _MIN_SCIENTIFIC_EXPONENT else format_scientific(10.0**n, 0) for n in exponents],
    )
    ax.yaxis.set_minor_locator(NullLocator())
    ax.set_ylim(10.0**bottom, 10.0**top)


def set_ber_axis(ax: Axes, bers: Array) -> None:
    """Set a logarithmic y axis that covers the nonzero `bers` and the FEC thresholds, and draw the thresholds."""
    visible_bers = [*bers[bers > 0], *FEC_THRESHOLDS.values()]
    set_log_y_axis(ax, min(visible_bers), min(max(visible_bers) * 2, 1))
    for code, ber in FEC_THRESHOLDS.items():
        ax.axhline(ber, color=GRAY, linestyle="--", linewidth=1)
        ax.text(0.01, ber, code, transform=ax.get_yaxis_transform(), va="bottom", fontsize="small")


def draw_broken_line(ax: Axes, x: Array, y: Array, breaks: Array, **style: Any) -> Line2D:
    """Draw (`x`, `y`) with a gap before each index in `breaks`, and a marker on each point that has no neighbor."""
    edges = np.concatenate([[0], breaks, [len(x)]])
    isolated_indices = (edges[:-1] + np.arange(len(edges) - 1))[np.diff(edges) == 1].tolist()
    if isolated_indices:
        style = {"marker": "o", "markersize": 2, "markevery": isolated_indices, **style}
    return ax.plot(np.insert(x, breaks, np.nan), np.insert(y, breaks, np.nan), **style)[0]


def draw_density(
    ax: Axes, x: Array, y: Array, extent: tuple[float, float, float, float], bins: tuple[int, int]
) -> None:
    """Draw a 2-D histogram of (`x`, `y`) as the opacity of one color, which is visible on any background."""
    from matplotlib.colors import to_rgb

    left, right, bottom, top = extent
    columns, rows = np.floor((x - left) / (right - left) * bins[0]), np.floor((y - bottom) / (top - bottom) * bins[1])
    is_inside = (columns >= 0) & (columns < bins[0]) & (rows >= 0) & (rows < bins[1])
    bin_indices = (rows[is_inside] * bins[0] + columns[is_inside]).astype(np.intp)
    counts = np.bincount(bin_indices, minlength=bins[0] * bins[1]).reshape(bins[1], bins[0])
    opaque_count = np.quantile(counts[counts > 0], _OPAQUE_QUANTILE) if len(bin_indices) else 1
    image = np.empty((*counts.shape, 4))
    image[..., :3], image[..., 3] = to_rgb(BLUE), np.minimum(counts / opaque_count, 1) ** _DENSITY_GAMMA
    ax.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="none")


def to_decibels(power: Array) -> Array:
    return 10 * np.log10(np.maximum(power, _POWER_FLOOR))
