"""HTML rendering of a result: a self-contained page, or a notebook cell."""

import math
import os
from functools import cache
from importlib.metadata import version
from typing import Any

import jinja2

from unsmear.core.atomic import open_atomic_writer
from unsmear.core.threads import limit_blas_threads
from unsmear.formats.destinations import check_suffix
from unsmear.receiver.result import Result
from unsmear.report import figures
from unsmear.report.channel_analysis import get_channel_analysis
from unsmear.report.fec import evaluate_fec_thresholds, format_scientific
from unsmear.report.segment_table import build_segment_table
from unsmear.report.summary import format_fault_counts, format_model_size, format_summary_fields

_GAUGE_DECADES = 7  # The BER gauge spans 1e-7 to 1, which puts the FEC thresholds near its middle.


def save_report(
    result: Result, path: str | os.PathLike[str], *, title: str = "Equalizer report", command: str | None = None
) -> None:
    """Write the FEC verdicts, metrics and plots of `result` to `path`, as one self-contained HTML file.

    `title` is the page heading. `command` is the command line that produced the result, shown in the footer.
    """
    check_suffix(path, ".html", ".htm")
    template = _get_environment().get_template("page.html")
    with limit_blas_threads():
        page = template.render(
            _build_summary_context(result),
            title=title,
            command=command,
            version=version("unsmear"),
            excerpt_length=len(get_channel_analysis(result).sample_rows),
            signal_figures=figures.render_signal_figures(result),
            channel_figures=figures.render_channel_figures(result),
            sync_figures=figures.render_sync_figures(result),
            error_figures=figures.render_error_figures(result),
        )
    with open_atomic_writer(path) as file:
        file.write(page.encode(errors="backslashreplace"))  # A filename may not be valid Unicode.


def render_notebook_html(result: Result) -> str:
    return (
        _get_environment()
        .get_template("cell.html")
        .render(_build_summary_context(result), signal_figures=figures.render_signal_figures(result))
    )


def _build_summary_context(result: Result) -> dict[str, Any]:
    summary = result.summary()
    return {"summary": summary, "verdicts": evaluate_fec_thresholds(summary), "fields": format_summary_fields(summary)}


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unsmear.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        scientific=format_scientific,
        thousands="{:,}".format,
        model_size=format_model_size,
        fault_counts=format_fault_counts,
        segment_table=build_segment_table,
        gauge_position=_format_gauge_position,
    )
    environment.globals["gauge_decades"] = _GAUGE_DECADES
    return environment


def _format_gauge_position(ber: float) -> str:
    """Return the position of `ber` on the logarithmic gauge, as a CSS percentage."""
    return f"{1 + math.log10(max(ber, 10**-_GAUGE_DECADES)) / _GAUGE_DECADES:.2%}"
