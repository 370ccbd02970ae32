"""Delay estimation: locates the reference in a capture by cross-correlation with the training symbols only."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import NoLockError
from unsmear.dsp.correlation import compute_detection_threshold, compute_normalized_correlation, find_first_peak
from unsmear.dsp.signals import GainStage, Signal, WindowStage
from unsmear.modulation.reference import read_cyclic

MAX_CORRELATION_LENGTH = 8192  # Symbols: 39 dB of processing gain. More would mainly add time and clock drift.
LAG_RANGE_FACTOR = 8  # Lags searched in the reference per lag searched in the capture. Trades range against time.
_MIN_CORRELATION_LENGTH = 64  # Symbols. A shorter correlation barely reaches the detection threshold.
MAX_SMALL_DELAY = 64  # Symbols. A delay up to this is attributed to the link, not to a wrap of the reference.
_CHUNK_LENGTH = 2**18  # Symbols of a long capture that are searched at a time, to bound memory.
_FALSE_LOCK_PROBABILITY = 1e-6  # Of locking on noise, over the whole search.
_CUSUM_THRESHOLD = 12  # Times the variance. Noise raises the CUSUM this far above its minimum about once in e^12.
# Parts of a reference that are each other's inverse meet the same samples, so their peaks differ only by rounding and
# by the reference's mean.
_TIE_RATIO = 0.998
_FALSE_REPETITION_PROBABILITY = 1e-3  # Of detecting a second period in other data.
_REPETITION_POWER_RATIO = 4  # A repetition's peak may be this factor (6 dB) below the first period's.
_NEAR_SEARCH_FACTOR = 4  # Correlation lengths searched for a repetition first, before the whole signal.
_MAX_SLIP = 8  # Symbols by which a repetition may be early.

NO_LOCK_CAUSES = (
    "Likely causes: the wrong reference or modulation, the wrong samples per symbol or baud rate, "
    "a clock or carrier offset outside the acquisition range, too few training symbols, or no signal"
)
REFERENCE_ABSENT_MESSAGE = f"no lock: the reference is not in the capture. {NO_LOCK_CAUSES}."


@dataclass(frozen=True)
class Alignment:
    """Reference symbol `start` has its main tap at the sample `cursor`, and `symbol_count` symbols follow from there.

    `is_periodic` is whether the reference repeats. `is_conjugated` is whether the capture's spectrum is inverted.
    If the training symbols fit the inverted reference equally well, that is `inverted_offset` symbols later in it.
    """

    start: int
    cursor: int
    symbol_count: int
    is_periodic: bool
    is_conjugated: bool
    inverted_offset: int | None = None


class ReferencePeak(NamedTuple):
    """Symbol `reference_index` has its main tap at `sampling_phase` of the signal's symbol period `position`."""

    position: int
    reference_index: int
    sampling_phase: int
    is_conjugated: bool
    inverted_offset: int | None = None


def find_alignment(
    signal: Signal,
    reference: Array,
    sps: int,
    correlation_length: int,
    active_start: int,
    max_lag: int,
    conjugations: tuple[bool, ...],
    known_peak: ReferencePeak | None = None,
) -> Alignment:
    """Locate the points `reference` in a normalized `signal`, from about `correlation_length` matching symbols.

    The reference may start within `max_lag` symbols of the symbol `active_start`. Alternatively, at that symbol or at
    the start of `signal`, it may be at any index up to `LAG_RANGE_FACTOR` × `max_lag`. A `known_peak` replaces
    that search.
    """
    symbol_count, period = len(signal) // sps, len(reference)
    length = min(correlation_length, -(-len(signal) // sps), MAX_CORRELATION_LENGTH)
    search_stop = min(active_start + max_lag, symbol_count - length + 1)
    chunk_starts = range(max(active_start - max_lag, 0), search_stop, min(_CHUNK_LENGTH, 2 * max_lag))
    lag_count = min(period, LAG_RANGE_FACTOR * max_lag)
    search_reference = partial(_search_reference, signal, sps, reference, conjugations, lag_count)
    peak = (
        known_peak
        or search_reference(length, 0)
        or _search_signal(signal, sps, reference, length, conjugations, chunk_starts)
    )
    if peak is None and 0 < active_start <= symbol_count - length:
        peak = search_reference(length, active_start)
    if peak is None:
        raise NoLockError(REFERENCE_ABSENT_MESSAGE)
    if peak.inverted_offset is not None and correlation_length > length:  # Later training symbols may break the tie.
        peak = search_reference(min(correlation_length, period), peak.position) or peak
    signal = GainStage(signal, is_conjugated=True) if peak.is_conjugated else signal

    look_back = min(peak.position, 2 * _CHUNK_LENGTH)  # Symbols before the peak in which the signal may start.
    origin, origin_index = (peak.position - look_back) * sps + peak.sampling_phase, peak.reference_index - look_back
    rx_samples = signal[origin : (peak.position + length) * sps : sps]
    scores = _compute_match_scores(rx_samples, read_cyclic(reference, origin_index, len(rx_samples)), look_back)
    onset = _find_onset(scores, look_back, origin_index, period)
    onset_index = (origin_index + onset) % period
    is_periodic = _is_periodic(WindowStage(signal, origin + onset * sps), sps, reference, onset_index, length)
    period_stop = onset + period - onset_index
    if not is_periodic and scores[period_stop:].sum() > scores[onset:period_stop].sum():
        onset = period_stop  # Only one of the two periods was transmitted: choose the better match.
    start, cursor = (origin_index + onset) % period, origin + onset * sps
    count = -(-(len(signal) - cursor) // sps)
    count = count if is_periodic else min(count, period - start)
    return Alignment(start, cursor, count, is_periodic, peak.is_conjugated, peak.inverted_offset)


def _read_polyphase(signal: Signal, sps: int, start: int, count: int) -> Array:
    """Return up to `count` symbol periods from `start`, with one zero-mean column per sampling phase."""
    stop = min(start + count, -(-len(signal) // sps))
    return _remove_mean(signal.read(start * sps, stop * sps).reshape(-1, sps))


def _remove_mean(values: Array) -> Array:
    return np.asarray(values - values.mean(axis=0))


def _detect_peak(correlations: list[list[Array]], search_count: int) -> tuple[int, int, bool] | None:
    """Return (lag, phase, is_conjugated) of the first peak in correlations[conjugation][phase][lag], if any."""
    power = np.abs(correlations) ** 2
    if power.max() < compute_detection_threshold(search_count * power.size, _FALSE_LOCK_PROBABILITY):
        return None
    conjugation = int(power.max(axis=(1, 2)).argmax())
    lag = find_first_peak(power[conjugation].max(axis=0))
    return lag, int(power[conjugation, :, lag].argmax()), bool(conjugation)


def _search_reference(
    signal: Signal,
    sps: int,
    reference: Array,
    conjugations: tuple[bool, ...],
    lag_count: int,
    length: int,
    position: int,
) -> ReferencePeak | None:
    """Search the first `lag_count` indices of `reference` for the `length` symbols of `signal` at `position`."""
    max_delay = min(MAX_SMALL_DELAY, len(reference) // 2)  # So that a small delay is an early lag, not the last.
    tx_symbols = _remove_mean(read_cyclic(reference, -max_delay, lag_count + length - 1))
    rx_rows = _read_polyphase(signal, sps, position, length)
    correlations = [
        [compute_normalized_correlation(tx_symbols, column.conj() if is_conjugated else column) for column in rx_rows.T]
        for is_conjugated in conjugations
    ]
    if (peak := _detect_peak(correlations, 2)) is None:
        return None
    lag, phase, is_conjugated = peak
    scores, inverted_offset = correlations[is_conjugated][phase], None
    opposite = -np.sign(scores[lag].real) * scores.real
    if not signal.is_complex and opposite.max() > _TIE_RATIO * abs(scores[lag]):
        other_lag = int((opposite > _TIE_RATIO * opposite.max()).argmax())
        if abs(scores[lag]) > _TIE_RATIO * opposite.max():  # The upright one is preferred.
            lag, other_lag = (lag, other_lag) if scores[lag] > 0 else (other_lag, lag)
            inverted_offset = other_lag - lag
        else:
            lag = other_lag
    return ReferencePeak(position, lag - max_delay, phase, is_conjugated, inverted_offset)


def _search_signal(
    signal: Signal, sps: int, reference: Array, length: int, conjugations: tuple[bool, ...], chunk_starts: range
) -> ReferencePeak | None:
    """Search the chunks of `signal` at `chunk_starts` for the first `length` symbols of `reference`."""
    template = _remove_mean(read_cyclic(reference, 0, length))
    for start in chunk_starts:
        rows = _read_polyphase(signal, sps, start, chunk_starts.step + length + MAX_SMALL_DELAY)
        correlations = [
            [compute_normalized_correlation(column.conj() if is_conjugated else column, template) for column in rows.T]
            for is_conjugated in conjugations
        ]
        if peak := _detect_peak(correlations, 2 * len(chunk_starts)):
            return ReferencePeak(start + peak[0], 0, *peak[1:])
    return None


def _compute_match_scores(rx_samples: Array, tx_symbols: Array, match_start: int) -> Array:
    """Return a score per symbol with mean 1 where `rx_samples` follow `tx_symbols`, as from `match_start`; else 0."""
    products = (rx_samples - rx_samples[match_start:].mean()) * np.conj(_remove_mean(tx_symbols))
    return np.asarray((products / products[match_start:].mean()).real)


def _find_onset(scores: Array, match_start: int, origin_index: int, period: int) -> int:
    """Return the CUSUM change point of `scores`, or a start of the reference or the signal that is about as likely."""
    cusum = np.concatenate([[0.0], np.cumsum(scores - 0.5)[:-1]])
    is_plausible = cusum <= cusum.min() + _CUSUM_THRESHOLD * max(scores[match_start:].var(), 1.0)
    # A few symbols before the reference's start are delay, even if they match its end, because that end is scored.
    is_plausible[:MAX_SMALL_DELAY] |= is_plausible[0]
    preferred = [*range(-origin_index % period, len(cusum), period), 0]
    return next((position for position in preferred if is_plausible[position]), int(cusum.argmin()))


def _is_periodic(signal: Signal, sps: int, reference: Array, start_index: int, length: int) -> bool:
    """Return whether `reference` repeats in `signal`, using only its `length` training symbols from `start_index`."""

    def read_symbol_spaced(start: int, count: int) -> Array:
        return _remove_mean(signal[start * sps : (start + min(count, 2 * _CHUNK_LENGTH)) * sps : sps])

    symbol_count, period_stop = -(-len(signal) // sps), len(reference) - start_index
    if symbol_count - period_stop < min(_MIN_CORRELATION_LENGTH, len(reference)):
        return False
    length = min(length, symbol_count - len(reference))
    # If the training symbols can recur within the signal, search for them, allowing for slips and gaps.
    if length >= _MIN_CORRELATION_LENGTH:
        template = _remove_mean(read_cyclic(reference, start_index, length))
        first_peak = abs(compute_normalized_correlation(read_symbol_spaced(0, length), template)[0]) ** 2
        for count in (_NEAR_SEARCH_FACTOR * length, symbol_count):
            rx_samples = read_symbol_spaced(max(len(reference) - _MAX_SLIP, 0), count)
            power = np.abs(compute_normalized_correlation(rx_samples, template)) ** 2
            threshold = compute_detection_threshold(len(power), _FALSE_REPETITION_PROBABILITY)
            is_conclusive = first_peak > _REPETITION_POWER_RATIO * threshold
            if is_conclusive and power.max() > max(threshold, first_peak / _REPETITION_POWER_RATIO):
                return True
        if is_conclusive:
            return False
    later_power = read_symbol_spaced(period_stop, symbol_count).var()
    return bool(later_power > read_symbol_spaced(0, max(period_stop, _MIN_CORRELATION_LENGTH)).var() / 2)
