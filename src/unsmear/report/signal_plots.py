"""Plots of the signal and the channel, from the `Excerpt` of a result."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from unsmear.core.arrays import Array
from unsmear.receiver.result import Result
from unsmear.report.axes import BLUE, GRAY, GREEN, ORANGE, draw_density, get_or_create_axes, label_axes, to_decibels
from unsmear.report.channel_analysis import EYE_PHASE_COUNT, get_channel_analysis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STAGE_TITLES = {False: "before equalization", True: "after the filter"}  # Keyed by `equalized`.
_EYE_UPSAMPLING = 4  # Linear interpolation steps between eye phases, so that steep traces look continuous.
_MAX_RANGE_DB = 60  # Of a frequency plot, so that spectral nulls do not compress the passband.
_MIN_HALF_RANGE_DB = 3  # Of a frequency plot, so that a flat response looks flat.
# Density plots. The bin counts trade resolution against the noise per bin and the size of the report.
_MIN_TIME_BINS, _MAX_LEVEL_PLOT_BINS, _SYMBOLS_PER_TIME_BIN = 8, 160, 100
_MIN_AMPLITUDE_BINS, _MAX_AMPLITUDE_BINS, _SYMBOLS_PER_AMPLITUDE_BIN = 64, 192, 40
_OUTLIER_FRACTION = 2e-4  # At each extreme. Excluded from the axis limits, so that glitches do not set the scale.
_AXIS_MARGIN = 0.1  # Fraction of the data range, added on each side.
# Welch PSD. The segment count trades variance against frequency resolution, within these FFT sizes.
_MIN_PSD_SEGMENTS, _MIN_FFT_SIZE, _MAX_FFT_SIZE = 24, 32, 1024
_MIN_VISIBLE_TAP = 0.02  # Relative to the cursor. The pulse plot crops tails that are too small to see.
_MIN_PRECURSORS, _MIN_POSTCURSORS = 3, 5  # Symbols that the pulse plot shows even for an ISI-free channel.
_FREQUENCY_COUNT = 256  # Points per frequency response, for a smooth curve at the report's plot width.
_REFERENCE_BAND_EDGE = 0.1  # Cycles per symbol. The median gain below this frequency is the 0 dB reference.


def eye(result: Result, ax: Axes | None = None, *, equalized: bool = True) -> Axes:
    """Plot the eye diagram of the real part. At one sample per symbol, plot the levels over time instead.

    The signal is the output of the best filter or, with `equalized=False`, the equalizer input.
    """
    analysis = get_channel_analysis(result)
    rotation = 1 if equalized or not np.iscomplexobj(analysis.sample_rows) else np.conj(result.model.view.polarity)
    ax, y_label = get_or_create_axes(ax), "Level" if equalized else "Level (unit variance)"
    if analysis.sps == 1:
        levels = ((analysis.equalized if equalized else analysis.cursor_samples) * rotation).real
        time_bin_count = int(np.clip(len(levels) // _SYMBOLS_PER_TIME_BIN, _MIN_TIME_BINS, _MAX_LEVEL_PLOT_BINS))
        draw_density(
            ax,
            np.arange(len(levels)),
            levels,
            (0, len(levels), *_compute_axis_limits(levels)),
            (time_bin_count, _MAX_LEVEL_PLOT_BINS),
        )
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.locator_params("x", nbins=4)
        return label_axes(ax, f"Levels {_STAGE_TITLES[equalized]}", "Symbol of the excerpt", y_label, grid=False)
    waveform, steps_per_symbol = (
        (analysis.compute_eye_traces(equalized) * rotation).real.ravel(),
        EYE_PHASE_COUNT * _EYE_UPSAMPLING,
    )
    indices = np.arange(len(waveform) * _EYE_UPSAMPLING)
    levels = np.interp(indices / _EYE_UPSAMPLING, np.arange(len(waveform)), waveform)
    times = (indices + steps_per_symbol // 2 + 0.5) % (2 * steps_per_symbol) / steps_per_symbol - 1
    draw_density(
        ax, times, levels, (-1, 1, *_compute_axis_limits(waveform)), (2 * steps_per_symbol, _MAX_AMPLITUDE_BINS)
    )
    ax.set_xticks([-1, -0.5, 0, 0.5, 1])
    return label_axes(ax, f"Eye {_STAGE_TITLES[equalized]}", "Time (symbols)", y_label, grid=False)


def constellation(result: Result, ax: Axes | None = None, *, equalized: bool = True) -> Axes:
    """Plot one value per symbol in the complex plane, after timing recovery and carrier recovery.

    The signal is the output of the best filter or, with `equalized=False`, the equalizer input.
    """
    analysis = get_channel_analysis(result)
    ax, values = get_or_create_axes(ax), analysis.equalized if equalized else analysis.cursor_samples
    limit = _compute_axis_limits(np.abs(np.concatenate([values.real, values.imag])))[1]
    bin_count = min(max(len(values) // _SYMBOLS_PER_AMPLITUDE_BIN, _MIN_AMPLITUDE_BINS), _MAX_AMPLITUDE_BINS)
    draw_density(ax, values.real, values.imag, (-limit, limit, -limit, limit), (bin_count, bin_count))
    if equalized:
        points = result.constellation.points
        ax.plot(points.real, points.imag, "+", color=ORANGE, markersize=5)
    ax.set_aspect("equal")
    return label_axes(ax, f"Constellation {_STAGE_TITLES[equalized]}", "In phase", "Quadrature", grid=False)


def spectrum(result: Result, ax: Axes | None = None) -> Axes:
    """Plot the power spectral density of the equalizer input, and of the noise (the residual of the channel model)."""
    from matplotlib import mlab

    analysis = get_channel_analysis(result)
    fft_size = int(np.clip(2 ** int(np.log2(analysis.noise.size / _MIN_PSD_SEGMENTS)), _MIN_FFT_SIZE, _MAX_FFT_SIZE))
    rx_psd, frequencies = np.array(
        mlab.psd(analysis.sample_rows.ravel(), fft_size, analysis.sps, noverlap=fft_size // 2)
    )
    # Estimation error leaks some residual power into empty bands, so clip it to the received PSD.
    noise_psd = np.minimum(mlab.psd(analysis.noise.ravel(), fft_size, analysis.sps, noverlap=fft_size // 2)[0], rx_psd)
    ax, peak = get_or_create_axes(ax), rx_psd.max()
    # The DC and Nyquist bins of a one-sided PSD have half the power.
    visible_bins = slice(None) if np.iscomplexobj(analysis.sample_rows) else slice(1, -1)
    for name, psd, color in (("Received", rx_psd, BLUE), ("Noise", noise_psd, ORANGE)):
        ax.plot(
            frequencies[visible_bins] * (result.baud or 1),
            to_decibels(psd[visible_bins] / peak),
            c=color,
            lw=1,
            label=name,
        )
    return _label_frequency_axes(ax, result, "Spectrum", "Power density (dB)")


def pulse(result: Result, ax: Axes | None = None) -> Axes:
    """Plot the least-squares linear estimate of the channel's pulse response, with a marker at each symbol period."""
    times, response = get_channel_analysis(result).pulse_response
    ax, response = get_or_create_axes(ax), response / response[times == 0]
    significant_times = times[np.abs(response) > _MIN_VISIBLE_TAP]
    is_visible = (times >= min(significant_times[0] - 1, -_MIN_PRECURSORS)) & (
        times <= max(significant_times[-1] + 1, _MIN_POSTCURSORS)
    )
    times, response = times[is_visible], response[is_visible]
    components = (
        {"In phase": response.real, "Quadrature": response.imag} if np.iscomplexobj(response) else {"": response}
    )
    for (name, component), color in zip(components.items(), (BLUE, ORANGE), strict=False):
        ax.plot(times, component, "o-", c=color, lw=1.2, ms=3.5, markevery=list(times % 1 == 0), label=name)
    return label_axes(ax, "Pulse response", "Time (symbols)", "Relative to the cursor")


def responses(result: Result, ax: Axes | None = None) -> Axes:
    """Plot the magnitude responses of the channel, the best filter and any equalizer filter, with 0 dB near DC."""
    analysis = get_channel_analysis(result)
    _, response = analysis.pulse_response
    max_frequency = min(analysis.sps / 2, 1)
    frequencies = np.linspace(-max_frequency * np.iscomplexobj(response), max_frequency, _FREQUENCY_COUNT)
    filters = {"Channel": response, "Best filter alone": analysis.filter_taps}
    with suppress(AttributeError):  # Not every equalizer has `taps`, and a trellis may have no shortening filter.
        if np.count_nonzero(result.equalizer.taps) > 1:
            filters["Equalizer's filter"] = result.equalizer.taps
    ax = get_or_create_axes(ax)
    for (name, taps), color in zip(filters.items(), (BLUE, GREEN, ORANGE), strict=False):
        gain = np.polyval(taps, np.exp(2j * np.pi * frequencies / analysis.sps))
        gain_db = to_decibels(np.abs(gain) ** 2)
        gain_db -= np.median(gain_db[np.abs(frequencies) < _REFERENCE_BAND_EDGE])
        ax.plot(frequencies * (result.baud or 1), gain_db, color=color, label=name)
    return _label_frequency_axes(ax, result, "Frequency responses", "Gain (dB)")


def nonlinearity(result: Result, ax: Axes | None = None) -> Axes:
    """Plot the mean sample of each symbol pattern against its linear prediction. They are equal on a linear channel."""
    predictions, means, pattern_length = get_channel_analysis(result).pattern_means
    ax, label = get_or_create_axes(ax), f"Means of {pattern_length}-symbol patterns"
    if np.iscomplexobj(means):
        ax.plot(predictions.real, predictions.imag, "o", color=GRAY, fillstyle="none", markersize=7, label="Linear fit")
        ax.plot(means.real, means.imag, ".", color=BLUE, markersize=6, label=label)
        ax.margins(0.3)
        ax.set_aspect("equal", "datalim")
        return label_axes(ax, "Nonlinearity", "In phase", "Quadrature")
    endpoints = [predictions.min(), predictions.max()]
    ax.plot(endpoints, endpoints, "--", color=GRAY, linewidth=1, label="A linear link")
    ax.plot(predictions, means, ".", color=BLUE, markersize=5, label=label)
    return label_axes(ax, "Nonlinearity", "Linear fit", "Mean of the samples")


def order_scores(result: Result, ax: Axes | None = None) -> Axes:
    """Plot the order selection score (penalized partial likelihood) of each channel order, before any filtering."""
    selector = get_channel_analysis(result).order_selector
    ax, scores = get_or_create_axes(ax), (selector.scores - selector.scores[selector.order]) / selector.samples_used
    orders = np.flatnonzero(np.isfinite(scores))
    ax.plot(orders, scores[orders], "o-", color=BLUE, markersize=4)
    ax.plot(selector.order, 0, "o", color=ORANGE, markersize=8)
    ax.set_xticks(orders)
    title = f"Order scores: {selector.order} is best"
    return label_axes(ax, title, "Channel order (symbols of memory)", "Relative score (nats per symbol)")


def _compute_axis_limits(values: Array) -> tuple[float, float]:
    low, high = np.quantile(values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION]).tolist()
    margin = _AXIS_MARGIN * (high - low) or 1.0
    return low - margin, high + margin


def _label_frequency_axes(ax: Axes, result: Result, title: str, y_label: str) -> Axes:
    from matplotlib.ticker import EngFormatter

    if result.baud:
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.margins(x=0)
    bottom, top = ax.get_ylim()
    middle = (bottom + top) / 2
    ax.set_ylim(
        max(min(bottom, middle - _MIN_HALF_RANGE_DB), top - _MAX_RANGE_DB), max(top, middle + _MIN_HALF_RANGE_DB)
    )
    return label_axes(ax, title, "Frequency (Hz)" if result.baud else "Frequency (cycles per symbol)", y_label)
