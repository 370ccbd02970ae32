"""The training set: normalized samples, aligned with their symbols, with the symbols near outliers excluded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from weakref import WeakKeyDictionary

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError, NoLockError
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.dsp.correlation import compute_detection_threshold, compute_normalized_correlation, find_first_peak
from unsmear.models import predictability
from unsmear.models.patterns import compute_pattern_indices, erode_mask
from unsmear.models.regressors import Filter, Regressors
from unsmear.modulation.constellation import Constellation
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

MIN_TRAINING_SYMBOLS = 24  # Known symbols. Squared correlation is at most this count, and must exceed a threshold.
MIN_THREADED_SYMBOLS = 2048  # Up to this many symbols, a fit's tasks do not amortize thread startup.
MAX_DELAY = 8192  # Symbols by which the samples may lag the symbols. Bounds the delay search.
MAX_ADVANCE = 64  # Symbols by which they may lead: fewer, since a channel is causal.
_MAX_CORRELATED_SYMBOLS = 4 * MAX_DELAY  # Bounds the run time, and leaves most symbols overlapping at any delay.
_FALSE_ALARM_PROBABILITY = 1e-4  # Of the search over all delays. Low, since a wrong delay makes the fit useless.
_SHORT_ADVANCE, _SHORT_DELAY = 4, 12  # Symbols: the range of delays of most channels,
_SHORT_FALSE_ALARM_PROBABILITY = 0.05  # so a weaker correlation peak is accepted there.
_GUARD_LENGTH = 24  # Symbols excluded on each side of an outlier or a splice, which the filter's taps would span.
_SYMBOLS_PER_GUARD_SYMBOL = (
    8  # Shortens the guards of frequent outliers, to exclude about a quarter of the set at most.
)
_UNLIMITED = 2**62  # Samples: larger than any lag, and still within int64.
_MARGIN_DIVISOR = 8  # A short set requires at most 1/8 of its samples as a margin at each end, which keeps most rows.


def compute_labeled_steps(
    rx_filter: Filter,
    memory: int,
    modulation_order: int,
    samples: StreamBuffer,
    scale: Normalization,
    start: int,
    symbol_indices: Array,
) -> tuple[Array, Array]:
    """Return each output k of `rx_filter`, and the index of its pattern x[k], ..., x[k + memory].

    The index is `UNKNOWN_SYMBOL` where a symbol or a sample is missing. `symbol_indices` and the outputs begin at
    symbol `start`.
    """
    patterns = compute_pattern_indices(symbol_indices, modulation_order, memory + 1)
    missing_fraction = rx_filter.compute_missing_fraction(start, len(patterns), samples.end)
    if missing_fraction is not None:
        patterns[missing_fraction > 0] = UNKNOWN_SYMBOL
    return rx_filter.read_outputs(samples, scale, start, len(patterns)), patterns


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Normalized `samples`, and the symbol indices `labels`, of which some may be `UNKNOWN_SYMBOL`.

    The main cursor of symbol n is at sample n sps + `cursor`. `is_data_aided` marks the labels that the caller
    supplied, as opposed to decisions. Labels drawn by blind EM have a `posterior`. `error_probability` is the expected
    symbol error rate of the decision-directed labels. A replay refers to the `measured` set that it replaces.
    """

    constellation: Constellation
    sps: int
    samples: Array
    labels: Array
    is_data_aided: Array
    cursor: int
    posterior: Array | None = None
    error_probability: float = 0.0
    measured: TrainingSet | None = None

    @classmethod
    def from_samples(
        cls, constellation: Constellation, sps: int, samples: Array, symbol_indices: Array, scale: Normalization
    ) -> TrainingSet:
        """Normalize `samples` by `scale`, estimate the channel delay, and exclude the symbols near outliers."""
        is_known = symbol_indices != UNKNOWN_SYMBOL
        if np.count_nonzero(is_known) < MIN_TRAINING_SYMBOLS:
            raise InputError(
                f"too few symbols to train on: {np.count_nonzero(is_known)}, expected at least {MIN_TRAINING_SYMBOLS}"
            )
        training = cls(constellation, sps, scale.apply(samples), symbol_indices, is_known, 0)
        return replace(training, cursor=training._find_cursor())._mask_outliers(scale.find_outliers(samples))

    def append_decisions(
        self, samples: Array, decisions: Array, scale: Normalization, error_probability: float = 0.0
    ) -> TrainingSet:
        """Return this set followed by a noncontiguous block of `samples`, labeled with `decisions`."""
        if self.measured is not None:
            return self.measured.append_decisions(samples, decisions, scale, error_probability)
        appended = replace(self, samples=scale.apply(samples), labels=decisions)._mask_outliers(
            scale.find_outliers(samples)
        )
        labels = np.concatenate([self.labels, appended.labels])
        splice, delay = len(self.labels), self.cursor // self.sps
        labels[max(splice - max(delay, 0) - _GUARD_LENGTH, 0) : splice - min(delay, 0) + _GUARD_LENGTH] = UNKNOWN_SYMBOL
        all_samples = np.concatenate([StreamBuffer(self.samples).read(0, splice * self.sps), appended.samples])
        is_data_aided = np.concatenate([self.is_data_aided, np.zeros(len(decisions), bool)])
        return replace(
            self, samples=all_samples, labels=labels, is_data_aided=is_data_aided, error_probability=error_probability
        )

    @cached_property
    def tx_symbols(self) -> Array:
        """The transmitted constellation points; zero where unknown."""
        return np.where(self.labels != UNKNOWN_SYMBOL, self.constellation.points[self.labels], 0)

    @cached_property
    def symbol_count(self) -> int:
        """The number of known symbols whose cursor sample is present."""
        return int(np.count_nonzero(self.compute_usable_mask(0, 0, 0, 0)))

    @property
    def is_large(self) -> bool:
        """Whether the tasks of a fit are long enough to benefit from threads."""
        return self.symbol_count > MIN_THREADED_SYMBOLS

    @property
    def period_start(self) -> int:
        """The index of the first of the `sps` samples centered on the cursor."""
        return self.cursor - self.sps // 2

    @property
    def identity_filter(self) -> Filter:
        """The filter whose outputs are the `sps` samples centered on the cursor."""
        return Filter.from_sample_lags(self.sps, self.period_start + np.arange(self.sps), np.iscomplexobj(self.samples))

    @cached_property
    def is_predictable(self) -> bool:
        """Whether a model could predict the symbols from each other, as in a repeating pattern or a line code."""
        return predictability.is_predictable(self.constellation.points, self.labels)

    def compute_usable_mask(
        self, symbols_before: int, symbols_after: int, samples_before: int, samples_after: int
    ) -> Array:
        """Return which symbols have these numbers of known symbols around them, and of samples around their cursor."""
        positions = np.arange(len(self.labels)) * self.sps + self.cursor
        has_samples = (positions >= samples_before) & (positions + samples_after < len(self.samples))
        return np.asarray(erode_mask(self.labels != UNKNOWN_SYMBOL, symbols_before, symbols_after) & has_samples)

    def compute_complete_mask(self, regressors: Regressors, memory: int, max_margin: int = _UNLIMITED) -> Array:
        """Return which symbols have `memory` known predecessors, and the samples of `regressors` up to `max_margin`."""
        min_lag, max_lag = (
            regressors.lags.min() // regressors.part_count,
            regressors.lags.max() // regressors.part_count,
        )
        return self.compute_usable_mask(
            memory, 0, min(self.cursor - min_lag, max_margin), min(max_lag - self.cursor, max_margin)
        )

    def compute_fit_mask(self, regressors: Regressors, memory: int) -> Array:
        """Return which symbols to fit `regressors` on: the complete ones, unless there are fewer than two per tap.

        A long filter would then lose more to estimation noise than to zero-padding of the samples at both ends.
        """
        is_complete = self.compute_complete_mask(regressors, memory)
        if np.count_nonzero(is_complete) >= 2 * (regressors.tap_count * regressors.part_count + memory):
            return is_complete
        return self.compute_complete_mask(regressors, memory, max_margin=len(self.samples) // _MARGIN_DIVISOR)

    def truncate_labels(self, count: int) -> TrainingSet:
        """Return the set with only its first `count` symbols, and all of its samples."""
        if count >= len(self.labels):
            return self
        return replace(self, labels=self.labels[:count], is_data_aided=self.is_data_aided[:count])

    def limit_symbol_count(self, count: int) -> TrainingSet:
        """Return `truncate_labels`, with `count` measured from the first known symbol."""
        return self.truncate_labels(int(np.argmax(self.labels != UNKNOWN_SYMBOL)) + count)

    def compute_steps(self, rx_filter: Filter, memory: int) -> tuple[Array, Array]:
        """Return `compute_labeled_steps` for the whole set."""
        return compute_labeled_steps(
            rx_filter, memory, len(self.constellation), StreamBuffer(self.samples), Normalization(), 0, self.labels
        )

    def _find_cursor(self) -> int:
        """Return the delay of the main cursor, in samples, from the cross-correlation with the known symbols."""
        is_known = self.labels != UNKNOWN_SYMBOL
        count = min(len(is_known), int(is_known.argmax()) + _MAX_CORRELATED_SYMBOLS)
        tx_symbols = np.where(is_known, self.tx_symbols - self.tx_symbols[is_known].mean(), 0)[:count]
        lag_count = MAX_ADVANCE + min(MAX_DELAY, len(is_known)) + 1
        rx_samples = StreamBuffer(self.samples - self.samples.mean())
        padded = rx_samples.read(-MAX_ADVANCE * self.sps, (count + lag_count - 1 - MAX_ADVANCE) * self.sps)
        power = (
            np.abs([compute_normalized_correlation(phase, tx_symbols) for phase in padded.reshape(-1, self.sps).T]) ** 2
        )
        power_by_lag = power.max(axis=0)
        short_lags = slice(MAX_ADVANCE - _SHORT_ADVANCE, MAX_ADVANCE + _SHORT_DELAY)
        if power_by_lag.max() > compute_detection_threshold(power.size, _FALSE_ALARM_PROBABILITY):
            lag = find_first_peak(power_by_lag, short_lags.start)
        elif power_by_lag[short_lags].max() > compute_detection_threshold(
            power[:, short_lags].size, _SHORT_FALSE_ALARM_PROBABILITY
        ):
            lag = short_lags.start + int(power_by_lag[short_lags].argmax())
        else:
            raise NoLockError(
                "no lock: the samples do not correlate with the symbols sent (wrong symbols, wrong sps, or only noise)"
            )
        return (lag - MAX_ADVANCE) * self.sps + int(power[:, lag].argmax())

    def _mask_outliers(self, is_outlier: Array) -> TrainingSet:
        """Return the set with `UNKNOWN_SYMBOL` for every symbol near a sample that `is_outlier`."""
        if not is_outlier.any():
            return self
        by_symbol = (
            StreamBuffer(is_outlier).read(self.cursor, self.cursor + len(self.labels) * self.sps).reshape(-1, self.sps)
        )
        has_outlier = by_symbol.any(axis=1)
        guard = min(_GUARD_LENGTH, len(self.labels) // (_SYMBOLS_PER_GUARD_SYMBOL * max(int(has_outlier.sum()), 1)))
        is_excluded = np.convolve(has_outlier, np.ones(2 * guard + 1), "same") > 0
        return replace(self, labels=np.where(is_excluded, UNKNOWN_SYMBOL, self.labels))


def cache_per_training_set[T](function: Callable[[TrainingSet], T]) -> Callable[[TrainingSet], T]:
    """Memoize `function` for the lifetime of each training set, so that candidate models share its result."""
    results: WeakKeyDictionary[TrainingSet, T] = WeakKeyDictionary()

    @wraps(function)
    def get_result(training: TrainingSet) -> T:
        if training not in results:
            results[training] = function(training)
        return results[training]

    return get_result
