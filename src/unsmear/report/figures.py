"""The figures of a report, and their captions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from markupsafe import Markup

from unsmear.core.errors import InputError
from unsmear.receiver.result import Result
from unsmear.report import plot
from unsmear.report.channel_analysis import get_channel_analysis
from unsmear.report.svg import render_svg
from unsmear.report.sync_plots import list_sync_quantities

_SPECTRUM_CAPTION = (
    "Noise is the residual of the channel model. A spectral line is a tone, such as a clock or ADC spur."
)
_PULSE_CAPTION = "Every marker except the cursor is intersymbol interference (ISI)."
_RESPONSES_CAPTION = "A linear filter amplifies noise with the signal. A DFE or a trellis reduces noise enhancement."
_ERRORS_CAPTION = "A flat line indicates stationary noise. A step or a peak indicates a slip, a fade or a glitch."
_BURSTS_CAPTION = "FEC thresholds assume independent errors. With bars well above the line, a code needs more margin."
_CALIBRATION_CAPTION = "Points on the line indicate calibrated LLRs. Points above it indicate overconfident LLRs."
_SYNC_CAPTIONS = {
    "lock": "The log-likelihood ratio of lock to no lock. A sustained drop ends a segment. A closed eye stays near 0.",
    "cfo": "The carrier frequency offset (CFO). A slope indicates Doppler or oscillator drift.",
    "clock": "The symbol rate relative to its nominal value, as tracked by timing recovery.",
    "snr": "At the output of the acquisition filter, so the equalizer's MER can be higher.",
}
_MIN_REPORTED_POWER_RATIO = 1e-6  # -60 dB relative to the cursor. Weaker impairments are omitted as negligible.


@dataclass(frozen=True)
class ReportFigure:
    """A rendered plot. If `svg` is None, `caption` is the reason that it could not be drawn."""

    svg: Markup | None
    caption: str


def render_signal_figures(result: Result) -> list[ReportFigure]:
    """Render the eye diagram, or the constellation if it is complex, before and after equalization."""
    draw = plot.constellation if result.constellation.is_complex else plot.eye
    input_caption = "The equalizer input, after timing recovery and any carrier recovery."
    kind = result.equalizer.describe()["kind"]
    output_caption = f"The output of the best filter alone. The decisions are the {kind} equalizer's."
    return [
        _render_figure(result, partial(draw, equalized=False), input_caption),
        _render_figure(result, draw, output_caption),
    ]


def render_channel_figures(result: Result) -> list[ReportFigure]:
    return [
        _render_figure(result, plot.spectrum, _SPECTRUM_CAPTION),
        _render_figure(result, plot.responses, _RESPONSES_CAPTION),
        _render_figure(result, plot.pulse, _PULSE_CAPTION),
        _render_figure(result, plot.nonlinearity, _format_impairments_caption),
        _render_figure(result, plot.order_scores, _format_order_caption),
    ]


def render_sync_figures(result: Result) -> list[ReportFigure]:
    return [
        _render_figure(result, partial(plot.synchronization, quantity=quantity), _SYNC_CAPTIONS[quantity])
        for quantity in list_sync_quantities(result)
    ]


def render_error_figures(result: Result) -> list[ReportFigure]:
    captions = {plot.errors: _ERRORS_CAPTION, plot.bursts: _BURSTS_CAPTION, plot.calibration: _CALIBRATION_CAPTION}
    return [_render_figure(result, draw, caption) for draw, caption in captions.items()]


def _render_figure(result: Result, draw: Callable[..., Any], caption: str | Callable[[Result], str]) -> ReportFigure:
    try:
        svg = Markup(render_svg(partial(draw, result)))  # Safe, since Matplotlib escapes all the text in it.
    except InputError as error:
        return ReportFigure(None, f"{str(error)[0].upper()}{str(error)[1:]}.")
    return ReportFigure(svg, caption if isinstance(caption, str) else caption(result))


def _format_impairments_caption(result: Result) -> str:
    powers = dict(get_channel_analysis(result).cursor_powers)
    cursor_power = powers.pop("symbol")
    levels = [
        f"{name} {10 * math.log10(power / cursor_power):.1f}\xa0dB"
        for name, power in powers.items()
        if power > _MIN_REPORTED_POWER_RATIO * cursor_power
    ]
    linearity_note = "" if powers["distortion"] else "No nonlinearity is detectable above the noise. "
    return linearity_note + (f"Relative to the main-cursor power: {', '.join(levels)}." if levels else "")


def _format_order_caption(result: Result) -> str:
    selector = get_channel_analysis(result).order_selector
    qualifier = "at least " if selector.order == selector.max_order else ""
    span_text = f"{qualifier}{selector.order + 1} symbol{'s' if selector.order else ''}"
    return f"Of the orders tested, a channel span of {span_text} best fits the raw samples. A filter can shorten it."
