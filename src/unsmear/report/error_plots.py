"""Plots of errors and LLRs, from the `ErrorProfile` of a result, which covers the whole capture."""

from typing import TYPE_CHECKING

import numpy as np

from unsmear.core.errors import InputError
from unsmear.receiver.error_profile import INTERVAL_COUNT, MAX_BINNED_LLR, MAX_RUN_LENGTH
from unsmear.receiver.result import Result
from unsmear.report.axes import (
    BLUE,
    ORANGE,
    draw_broken_line,
    get_or_create_axes,
    label_axes,
    set_ber_axis,
    set_log_y_axis,
)
from unsmear.report.fec import format_scientific

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ERRORS_PER_POINT = 8  # Target average. Trades time resolution against the variance of each BER point.
_MIN_POINT_COUNT, _MAX_POINT_COUNT = 8, 48  # Enough points to show a trend, and few enough that markers stay distinct.
_MIN_PREDICTED_BER = 1e-8  # Lower predictions are clipped, which bounds the range of the axis.
_MIN_PLOTTED_RUN_LENGTHS = 4  # Bars, so that the geometric reference is visible even if no error is in a burst.
_MAX_CALIBRATION_FLOOR = 1e-3  # An error rate. The calibration axis spans at least three decades.
_LLR_TICK_STEP = 4  # Divides `MAX_BINNED_LLR`, so that the overflow bin has a label.


def errors(result: Result, ax: Axes | None = None) -> Axes:
    """Plot the BER over time: as measured, if there is a reference, and as predicted by the LLRs."""
    from matplotlib.ticker import EngFormatter

    profile, ax = result.profile, get_or_create_axes(ax)
    point_count = np.clip(
        max(profile.error_counts.sum(), profile.predicted_errors.sum()) / _ERRORS_PER_POINT,
        _MIN_POINT_COUNT,
        _MAX_POINT_COUNT,
    )
    measured_intervals = np.flatnonzero(profile.bit_counts)
    starts = np.arange(
        measured_intervals[0],
        INTERVAL_COUNT,
        np.ceil((measured_intervals[-1] - measured_intervals[0] + 1) / point_count),
        dtype=int,
    )
    bit_counts, measured, predicted = (
        np.add.reduceat(counts, starts)
        for counts in (profile.bit_counts, profile.error_counts, profile.predicted_errors)
    )
    edges = np.minimum(np.append(starts, INTERVAL_COUNT) * profile.interval_length, profile.symbol_count)
    breaks = np.flatnonzero(np.diff(np.flatnonzero(bit_counts)) > 1) + 1  # At erased or unscored ranges.
    centers, bit_counts = ((edges[:-1] + edges[1:]) / 2)[bit_counts > 0], np.ma.masked_equal(bit_counts, 0)
    measured, predicted = (
        (measured / bit_counts).compressed(),
        np.maximum((predicted / bit_counts).compressed(), _MIN_PREDICTED_BER),
    )

    set_ber_axis(ax, np.concatenate([measured, predicted]))
    floor_note = (
        f", or below {format_scientific(_MIN_PREDICTED_BER, 0)}" if predicted.min() == _MIN_PREDICTED_BER else ""
    )
    draw_broken_line(
        ax,
        centers,
        predicted,
        breaks,
        color=ORANGE,
        label=f"Predicted by the LLRs{floor_note}",
        clip_on=False,
        zorder=3,
    )
    if measured.any():
        ax.plot(centers[measured > 0], measured[measured > 0], "o", color=BLUE, markersize=4, label="Counted")
    if result.scored and len(error_free := centers[measured == 0]):
        ax.plot(
            error_free, np.full(len(error_free), ax.get_ylim()[0]), "v", c=BLUE, ms=5, clip_on=False, label="No errors"
        )
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    return label_axes(ax, "Errors over time", "Symbol", "BER")


def bursts(result: Result, ax: Axes | None = None) -> Axes:
    """Plot the histogram of symbol error run lengths, and the histogram expected for independent errors."""
    _require_errors(result, "error bursts")
    summary, run_counts = result.summary(), result.profile.run_counts[1:]
    ax, ser, lengths = get_or_create_axes(ax), summary["ser"], np.arange(1, MAX_RUN_LENGTH + 1)
    scored_count = summary["bits"] / result.constellation.labels.shape[1]  # `result.scored` may contain gaps.
    expected_counts = scored_count * (1 - ser) * ser**lengths * np.where(lengths < MAX_RUN_LENGTH, 1 - ser, 1)
    visible = slice(max(np.flatnonzero(run_counts)[-1] + 1, _MIN_PLOTTED_RUN_LENGTHS))
    set_log_y_axis(ax, 0.5, 2 * max(run_counts.max(), expected_counts.max()))
    ax.bar(lengths[visible], run_counts[visible], color=BLUE, width=0.7, label="Counted")
    ax.plot(lengths[visible], expected_counts[visible], "o-", color=ORANGE, markersize=4, label="If independent")
    ax.set_xticks(lengths[visible], [f"{n}+" if n == MAX_RUN_LENGTH else str(n) for n in lengths[visible]])
    return label_axes(ax, "Error bursts", "Consecutive symbol errors", "Runs")


def calibration(result: Result, ax: Axes | None = None) -> Axes:
    """Plot the measured bit error rate for each LLR magnitude against the predicted rate, 1 / (1 + exp |LLR|)."""
    _require_errors(result, "LLR calibration")
    profile, ax = result.profile, get_or_create_axes(ax)
    bit_counts, magnitudes = np.maximum(profile.llr_bit_counts, 1), np.arange(MAX_BINNED_LLR + 1) + 0.5
    error_bins, predicted_bins = np.flatnonzero(profile.llr_error_counts), np.flatnonzero(profile.llr_predicted_errors)
    error_rates, interval_factor = (
        profile.llr_error_counts[error_bins] / bit_counts[error_bins],
        np.exp(2 / np.sqrt(profile.llr_error_counts[error_bins])),
    )
    set_log_y_axis(ax, (error_rates / interval_factor).min(initial=_MAX_CALIBRATION_FLOOR), 1)
    ax.plot(
        magnitudes[predicted_bins],
        profile.llr_predicted_errors[predicted_bins] / bit_counts[predicted_bins],
        color=ORANGE,
        label="Predicted",
    )
    ax.vlines(
        magnitudes[error_bins], error_rates / interval_factor, error_rates * interval_factor, color=BLUE, linewidth=1
    )
    ax.plot(magnitudes[error_bins], error_rates, "o", color=BLUE, markersize=4, label="Counted")
    ticks = range(0, MAX_BINNED_LLR + 1, _LLR_TICK_STEP)
    ax.set_xticks(ticks, [f"{tick}+" if tick == MAX_BINNED_LLR else str(tick) for tick in ticks])
    ax.set_xlim(0, MAX_BINNED_LLR + 1)
    return label_axes(ax, "LLR calibration", "|LLR|", "Bit error rate")


def _require_errors(result: Result, plot_name: str) -> None:
    if not result.scored:
        raise InputError(f"cannot plot {plot_name}: counting errors needs a reference")
    if not result.profile.error_counts.any():
        raise InputError(f"cannot plot {plot_name}: there are no errors")
