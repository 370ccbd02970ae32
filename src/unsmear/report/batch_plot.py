"""The BER of each capture in a batch against one variable, such as the received power."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from unsmear.report.axes import BLUE, ORANGE, label_axes, save_figure, set_ber_axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLOT_SUFFIXES = (".png", ".svg", ".pdf")  # The suffix selects the Matplotlib output format.
_MIN_ESTIMATED_BER = 1e-12  # Lower estimates are clipped, which bounds the range of the axis.
_MAX_LOWER_BAR_RATIO = 10  # The axis extends at most this factor below a measured BER to show its interval.

CapturePoint = tuple[float, Mapping[str, Any]]  # (x value, summary of the capture).


def save_ber_plot(points: Sequence[CapturePoint], x_label: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.6), layout="constrained")
    draw_bers(points, x_label, figure.add_subplot())
    save_figure(figure, path)


def draw_bers(points: Sequence[CapturePoint], x_label: str, ax: Axes) -> None:
    """Draw measured BERs with confidence intervals, upper bounds for error-free captures, and LLR-based estimates."""
    points = sorted(points, key=lambda point: point[0])
    measured = np.array(
        [(x, summary["ber"], *summary["ber_interval"]) for x, summary in points if summary["ber"]]
    ).reshape(-1, 4)
    error_free = np.array([(x, summary["ber_interval"][1]) for x, summary in points if summary["ber"] == 0]).reshape(
        -1, 2
    )
    estimates = [
        (x, max(summary["estimated_ber"], _MIN_ESTIMATED_BER)) for x, summary in points if summary["ber"] is None
    ]
    estimated = np.array(estimates).reshape(-1, 2)
    lower_limits = np.maximum(measured[:, 2], measured[:, 1] / _MAX_LOWER_BAR_RATIO)
    set_ber_axis(ax, np.concatenate([lower_limits, measured[:, 3], error_free[:, 1], estimated[:, 1]]))
    if len(measured):
        x, ber, low, high = measured.T
        style = "o-" if len(set(x)) == len(x) else "o"  # Repeated x values do not form a curve.
        ax.errorbar(x, ber, [ber - low, high - ber], fmt=style, color=BLUE, capsize=3, label="Counted, 95% interval")
    if len(error_free):
        ax.plot(*error_free.T, "v", color=BLUE, label="No errors: upper bound")
    if len(estimated):
        ax.plot(*estimated.T, "s", color=ORANGE, fillstyle="none", clip_on=False, label="Estimated from the LLRs")
    label_axes(ax, "", x_label.encode(errors="backslashreplace").decode(), "BER")
    ax.xaxis.label.set(parse_math=False, usetex=False)
