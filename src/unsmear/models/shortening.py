"""The MMSE channel-shortening filter, which reduces the ISI of a long channel to the memory of a trellis.

It is fitted jointly with a causal, monic target response by regressing each symbol on the samples around it and on the
L symbols before it: x[n] ≈ w·φ(y) - Σ b[i] x[n - i]. Then z = w·φ(y) ≈ x[n] + Σ b[i] x[n - i]. This is also the
least-squares MMSE DFE with L feedback taps and, with L = 0, the MMSE feed-forward equalizer (FFE).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.models.gram import compute_regressor_gram
from unsmear.models.least_squares import NestedFit, fit_ridge
from unsmear.models.ppl import MIN_ROWS_PER_PARAMETER, select_orders
from unsmear.models.regressors import MAX_DEGREE, Filter, Regressors, count_sample_parts
from unsmear.models.replay import replay_if_predictable
from unsmear.models.training_set import TrainingSet

MAX_HALF_SPAN = 128  # Symbols on each side of the cursor. Bounds the size of the Gram matrix.
_MAX_SIDE_TAPS = 256  # Samples on each side of the cursor: the same bound at a high sample rate.
_MIN_ROWS = 4  # Complete training symbols. With fewer, the fitted weights are close to zero.
_MAX_PRODUCT_LAG, _MAX_CUBIC_LAG = 16, 5  # Symbols from the cursor. They bound the number of Volterra candidates.
_SYMBOLS_PER_TAP = 12  # Training symbols required per linear tap on one side, to limit overfitting.
_SYMBOLS_PER_PRODUCT_LAG = 24  # Likewise, per symbol of the products' lag range.
_COARSE_STEPS = 8  # Delays tried per filter length before the bisection. Trades run time against local minima.

# Volterra term types: (offsets of the factors in half symbols, number of conjugated factors).
_REAL_PRODUCTS = [((0, 0), 0), ((0, 1), 0), ((0, 2), 0), ((0, 4), 0), ((0, 6), 0), ((0, 0, 0), 0)]
_REAL_PRODUCTS += [((0, 0, 2), 0), ((0, 2, 2), 0), ((0, 2, 4), 0)]
# The same for complex constellations: I/Q imbalance, square-law detection and passband amplifier distortion.
_COMPLEX_PRODUCTS = [((0,), 1), ((0, 0), 0), ((0, 0), 1), ((0, 0, 0), 1), ((0, 2, 2), 1), ((0, -2, -2), 1)]
_COMPLEX_PRODUCTS += [(offsets, 1) for offsets in ((0, 0, 2), (0, 0, -2), (0, 4, 2), (0, 2, 4), (0, -2, -4))]


@dataclass(frozen=True)
class ShorteningFilter:
    """Output n of `filter` is approximately x[n] + Σ `feedback`[i - 1] x[n - i] + noise.

    `mse` is the power of that noise, and `parameter_fraction` is the effective parameter count per fitted symbol.
    """

    filter: Filter
    feedback: Array
    mse: float
    parameter_fraction: float

    @property
    def memory(self) -> int:
        return len(self.feedback)


class ShorteningFilterSearch:
    """Order selection over the filters with one of `memories` and products up to `max_degree`, from one Gram matrix."""

    def __init__(self, training: TrainingSet, memories: range, max_degree: int = MAX_DEGREE) -> None:
        groups = [group for group in _build_regressor_groups(training) if (group.degrees <= max_degree).all()]
        self._training, self._memories = training, memories
        self._regressors = Regressors.from_groups(groups, count_sample_parts(training.constellation, training.samples))
        self._gram, self._row_count = _compute_training_gram(training, self._regressors, memories[-1])
        self._groups = np.split(np.arange(len(self._regressors)), np.cumsum([len(group) for group in groups[:-1]]))

    def select_filter(self, max_degree: int = MAX_DEGREE) -> ShorteningFilter:
        """Return the filter whose span on each side, products up to `max_degree`, and memory maximize the PPL."""
        regressors, bias_index, min_memory = self._regressors, len(self._regressors), self._memories[0]
        center, later, earlier, *products = (group[regressors.degrees[group] <= max_degree] for group in self._groups)
        feedback = bias_index + 1 + np.arange(self._memories[-1])
        groups = [later, earlier, feedback[min_memory:], *products]
        orders = select_orders(self._gram, [bias_index, *center, *feedback[:min_memory]], groups, self._row_count)
        selected = np.concatenate([center, *(group[:order] for group, order in zip(groups, orders, strict=True))])
        return fit_features(self._training, regressors.subset(selected[selected < bias_index]), min_memory + orders[2])


def fit_shortening_filter(training: TrainingSet, memories: range, max_degree: int = MAX_DEGREE) -> ShorteningFilter:
    """Return the filter with the highest PPL among those with one of `memories` and products up to `max_degree`."""
    return ShorteningFilterSearch(replay_if_predictable(training), memories, max_degree).select_filter()


def fit_features(training: TrainingSet, features: Regressors, memory: int) -> ShorteningFilter:
    """Return the regularized least-squares filter on the regressors `features`, with `memory` feedback taps."""
    gram, row_count = _compute_training_gram(training, features, memory)
    order = np.array([len(features), *range(len(features) + 1, len(gram) - 1), *range(len(features)), len(gram) - 1])
    weights, rss, parameter_count = fit_ridge(gram[order][:, order], 1, row_count)
    rx_filter = Filter(features, weights[None, 1 + memory :], weights[:1])
    return ShorteningFilter(rx_filter, -weights[1 : 1 + memory], rss / row_count, parameter_count / row_count)


def fit_tap_window(training: TrainingSet, tap_count: int, memories: range, delay: int | None) -> ShorteningFilter:
    """Return the filter on `tap_count` consecutive samples ending `delay` symbols ahead. None selects the delay."""
    if len(memories) > 1:
        regressors = fit_tap_window(training, tap_count, memories[-1:], delay).filter.features
        gram, row_count = _compute_training_gram(training, regressors, memories[-1])
        fixed = list(range(len(regressors) + 1 + memories[0]))
        memory = memories[select_orders(gram, fixed, [np.arange(len(fixed), len(gram) - 1)], row_count)[0]]
        return fit_tap_window(training, tap_count, range(memory, memory + 1), delay)
    sps, cursor, memory = training.sps, training.cursor, memories[0]

    def build_window(start: int, stop: int) -> Regressors:
        return Regressors.from_lags(training.constellation, sps, training.samples, np.arange(start, stop))

    if delay is not None:
        return fit_features(training, build_window((delay + 1) * sps - tap_count, (delay + 1) * sps), memory)
    start, stop = cursor - tap_count + 1 - sps, cursor + tap_count + sps
    if (
        training.compute_usable_mask(memory, 0, cursor - start, stop - cursor).sum()
        < MIN_ROWS_PER_PARAMETER * tap_count
    ):
        return fit_features(
            training, build_window(cursor - tap_count // 2, cursor - tap_count // 2 + tap_count), memory
        )
    regressors = build_window(start, stop)
    gram, _ = _compute_training_gram(training, regressors, memory)

    @cache
    def compute_rss(offset: int) -> float:
        columns = range(offset * regressors.part_count, (offset + tap_count) * regressors.part_count)
        return float(NestedFit(gram, [*columns, *range(len(regressors), len(gram) - 1)], len(gram) - 1).rss[-1])

    offsets, step = range(stop - start - tap_count + 1), max(tap_count // _COARSE_STEPS, 1)
    best = min(offsets[::step], key=compute_rss)
    while step > 1:
        step = -(-step // 2)
        best = min([offset for offset in (best, best - step, best + step) if offset in offsets], key=compute_rss)
    return fit_features(training, build_window(start + best, start + best + tap_count), memory)


def require_training_rows(training: TrainingSet, fit: ShorteningFilter) -> ShorteningFilter:
    """Return `fit`. Raise `InputError` if `training` has too few complete symbols to determine its weights."""
    regressors = fit.filter.features
    if training.compute_complete_mask(regressors, fit.memory).sum() < _MIN_ROWS:
        min_lag, max_lag = regressors.extent
        raise InputError(
            f"too few consecutive symbols to train taps at lags of {min_lag:,} to {max_lag:,} symbols with "
            f"feedback={fit.memory}: supply more training symbols, or reduce taps, delay or feedback"
        )
    return fit


def _compute_training_gram(training: TrainingSet, regressors: Regressors, memory: int) -> tuple[Array, int]:
    """Return the Gram matrix of (`regressors`, 1, x[n - 1], ..., x[n - memory], x[n]), and the number of rows."""
    mask = training.compute_fit_mask(regressors, memory)
    symbol_columns = [(training.tx_symbols, lag) for lag in (*range(1, memory + 1), 0)]
    return compute_regressor_gram(regressors, training.samples, symbol_columns, mask), max(int(mask.sum()), 1)


def _build_regressor_groups(training: TrainingSet) -> list[Regressors]:
    """Return the cursor sample, later samples, earlier samples and each product type, each nearest the cursor first."""
    part_count = count_sample_parts(training.constellation, training.samples)
    sps, cursor = training.sps * part_count, training.cursor * part_count
    tap_count = min(
        MAX_HALF_SPAN * sps, _MAX_SIDE_TAPS, max(training.symbol_count // _SYMBOLS_PER_TAP, 2) * min(sps, 2)
    )
    later, earlier = cursor + part_count + np.arange(tap_count), cursor - 1 - np.arange(tap_count)
    groups = [Regressors.from_products(sps, lags) for lags in (cursor + np.arange(part_count), later, earlier)]

    max_lag = min(_MAX_PRODUCT_LAG, training.symbol_count // _SYMBOLS_PER_PRODUCT_LAG)
    phases = (np.array([0, training.sps // 2][: training.sps]) * part_count)[:, None] + np.arange(part_count)
    base_lags = np.add.outer(sps * np.arange(-max_lag, max_lag + 1), phases).ravel()
    term_types = _COMPLEX_PRODUCTS if training.constellation.is_complex else _REAL_PRODUCTS
    types_in_samples = (
        (tuple(offset * training.sps // 2 * part_count for offset in half_symbol_offsets), conjugate_count)
        for half_symbol_offsets, conjugate_count in term_types
    )
    for offsets, conjugate_count in dict.fromkeys(types_in_samples):  # At one sample per symbol, some types coincide.
        sorted_lags = base_lags[np.argsort(np.abs(base_lags + np.mean(offsets)), kind="stable")]
        sorted_lags = sorted_lags[: (2 * _MAX_CUBIC_LAG + 1) * phases.size if len(offsets) == 3 else None]
        groups.append(Regressors.from_products(sps, cursor + sorted_lags, offsets, conjugate_count))
    return groups
