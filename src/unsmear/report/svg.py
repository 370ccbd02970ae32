"""Inline SVG rendering of a plot. Text and axes inherit the page's text color, for light and dark themes."""

import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TEXT_COLOR_SENTINEL = "#010203"  # Replaced in the output by currentColor, which Matplotlib does not accept.
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))  # None omits each, so output is reproducible.
_FIGURE_SIZE_INCHES = (4.8, 3.5)  # With the font size, it sets the scale of the text. CSS sets the displayed size.
# A fixed layout avoids a second pass to measure the text. In fractions of the figure, and of the axes for the labels.
_AXES_RECTANGLE, _X_LABEL_Y, _Y_LABEL_X = (0.145, 0.145, 0.82, 0.77), -0.115, -0.125
_MAX_TICK_LENGTH, _DIGIT_WIDTH = 4, 0.02  # Characters that fit that layout, and the figure fraction for each extra.
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT_COLOR_SENTINEL
    ),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titley": 1.0,  # Disables automatic title placement.
    "axes.titlesize": "medium",
    "axes.titleweight": "normal",
    "font.size": 10.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "unsmear",
}


def render_svg(draw: Callable[[Axes], object]) -> str:
    """Return an <svg> element with the plot that `draw` makes on new axes."""
    from matplotlib import rc_context, rcParamsDefault
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    defaults: dict[Any, Any] = {key: rcParamsDefault[key] for key in rcParamsDefault if key != "backend"}
    with rc_context({**defaults, **_STYLE}):  # The user's rcParams could enable LaTeX or external images.
        figure, buffer = Figure(figsize=_FIGURE_SIZE_INCHES, frameon=False), io.StringIO()
        ax = figure.add_axes(_AXES_RECTANGLE, facecolor="none")
        ax.xaxis.set_label_coords(0.5, _X_LABEL_Y)
        draw(ax)
        _fit_left_margin(ax)
        # Unlike savefig, this draws only once.
        FigureCanvasSVG(figure).print_svg(buffer, metadata=_NO_METADATA)  # type: ignore[no-untyped-call,unused-ignore]
    # Group ids would be duplicated across plots, and the style sheet would apply to the whole page.
    svg = re.sub(
        r'(?s)^.*?(?=<svg)|(?<=<g) id="[^"]*"|<style.*?</style>| xmlns(:xlink)?="[^"]*"', "", buffer.getvalue()
    )
    return re.sub(r"'DejaVu Sans',[^;\"]*", "sans-serif", svg).replace(_TEXT_COLOR_SENTINEL, "currentColor")


def _fit_left_margin(ax: Axes) -> None:
    """Position the y label, and widen the left margin for tick labels longer than `_MAX_TICK_LENGTH`."""
    tick_length = max((len(re.sub("[.,]", "", label.get_text())) for label in ax.get_yticklabels()), default=0)
    extra_width = max(tick_length - _MAX_TICK_LENGTH, 0) * _DIGIT_WIDTH
    left, bottom, width, height = _AXES_RECTANGLE
    ax.set_position((left + extra_width, bottom, width - extra_width, height))
    ax.yaxis.set_label_coords((_Y_LABEL_X * width - extra_width) / (width - extra_width), 0.5)
