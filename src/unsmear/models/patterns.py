"""Indices of symbol patterns (runs of consecutive symbols), and sufficient statistics of the observations for each."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.kernels.pattern_statistics import accumulate_statistics

MAX_STATES = 4096  # Trellis states, M^L, that a user may request. Bounds the memory of the forward metrics.
MAX_PATTERNS = 65536  # Trellis branches, M^(L + 1), that a user may request. Bounds the time per symbol.
_MAX_AUTOMATIC_STATES = 256  # The limit in order selection: lower, so that the default stays fast.
_MAX_AUTOMATIC_PATTERNS = 4096  # Likewise, for branches.
_LOG_TOLERANCE = 1e-9  # Keeps the logarithm of an exact power from rounding below its integer value.
MIN_COUNT = 1e-9  # Observations. The floor of a weighted count that is used as a divisor.
MIN_DIVISOR = 1e-300  # Near the smallest normal float64, so it changes only a divisor of zero.


def compute_pattern_indices(symbol_indices: Array, modulation_order: int, length: int) -> Array:
    """Return each symbol_indices[k : k + length] as a base-M number, oldest digit first, or `UNKNOWN_SYMBOL`."""
    count = max(len(symbol_indices) - length + 1, 0)
    indices, is_known = np.zeros(count, np.intp), np.ones(count, bool)
    for offset in range(length):
        digits = symbol_indices[offset : offset + count]
        indices = indices * modulation_order + digits
        is_known &= digits != UNKNOWN_SYMBOL
    return np.where(is_known, indices, UNKNOWN_SYMBOL)


def compute_max_memory(modulation_order: int, max_pattern_count: int) -> int:
    """Return the largest L with M^(L + 1) ≤ `max_pattern_count`."""
    return int(math.log(max_pattern_count, modulation_order) + _LOG_TOLERANCE) - 1


def get_memory_limit(modulation_order: int, *, automatic: bool) -> int:
    """Return the largest memory that order selection may choose (`automatic`), or that a user may request."""
    max_states, max_patterns = (
        (_MAX_AUTOMATIC_STATES, _MAX_AUTOMATIC_PATTERNS) if automatic else (MAX_STATES, MAX_PATTERNS)
    )
    return compute_max_memory(modulation_order, min(max_states * modulation_order, max_patterns))


def enumerate_patterns(modulation_order: int, length: int) -> Array:
    """Return the (M^length, length) symbol indices of every pattern, oldest first."""
    digits: Array = (
        np.arange(modulation_order**length)[:, None] // modulation_order ** np.arange(length)[::-1] % modulation_order
    )
    return digits


def erode_mask(mask: Array, before: int, after: int) -> Array:
    """Return, for each n, whether mask[n - before : n + after + 1] is in bounds and all true."""
    false_counts = np.cumsum(np.concatenate([np.zeros(1, bool), np.ones(before, bool), ~mask, np.ones(after, bool)]))
    eroded: Array = false_counts[before + after + 1 :] == false_counts[: len(mask)]
    return eroded


def _sum_by_index(indices: Array, values: Array, size: int) -> Array:
    """Return `size` rows, where row k is the sum of the rows of `values` whose entry in `indices` is k."""
    real_view = np.ascontiguousarray(values).view(np.float64)
    return np.stack([np.bincount(indices, column, size) for column in real_view.T], axis=1).view(values.dtype)


@dataclass(frozen=True)
class PatternTable:
    """For each of K patterns and d coordinates: the observation count, the mean, and the scatter Σ |y - mean|².

    These are the sufficient statistics of the Gaussian mixture, so no samples are stored. Numbers in parentheses are
    equations of Ni and Adalı.
    """

    counts: Array
    means: Array
    scatter: Array

    @classmethod
    def from_observations(cls, observations: Array, patterns: Array, pattern_count: int) -> Self:
        """Return the batch estimates (7) from (n, d) `observations`, except those whose pattern is `UNKNOWN_SYMBOL`."""
        is_known = patterns != UNKNOWN_SYMBOL
        patterns, values = patterns[is_known], observations[is_known].astype(np.promote_types(observations.dtype, "d"))
        counts = np.bincount(patterns, minlength=pattern_count).astype(float)
        means = _sum_by_index(patterns, values, pattern_count) / np.maximum(counts, 1)[:, None]
        return cls(counts, means, _sum_by_index(patterns, np.abs(values - means[patterns]) ** 2, pattern_count))

    @classmethod
    def create_empty(cls, pattern_count: int, coordinate_count: int, is_complex: bool) -> Self:
        shape = pattern_count, coordinate_count
        return cls(np.zeros(pattern_count), np.zeros(shape, complex if is_complex else float), np.zeros(shape))

    @property
    def total_count(self) -> float:
        return float(self.counts.sum())

    def add_observations(self, observations: Array, patterns: Array, forgetting_factor: float = 1.0) -> PatternTable:
        """Return the online estimates (8) after `observations`. Earlier ones are weighted by `forgetting_factor`."""
        table = PatternTable(forgetting_factor * self.counts, self.means.copy(), forgetting_factor * self.scatter)
        values = np.ascontiguousarray(observations, self.means.dtype)
        accumulate_statistics(values, patterns, table.counts, table.means, table.scatter)
        return table

    def subtract_table(self, subset: PatternTable) -> PatternTable:
        """Return the table of the observations that are not in `subset`."""
        counts = np.maximum(self.counts - subset.counts, 0)
        remaining, removed = counts[:, None], subset.counts[:, None]
        means = np.where(
            remaining > 0, self.means + (self.means - subset.means) * removed / np.maximum(remaining, MIN_COUNT), 0
        )
        between_scatter = (
            np.abs(means - subset.means) ** 2 * remaining * removed / np.maximum(remaining + removed, MIN_COUNT)
        )
        return PatternTable(
            counts, means, np.maximum(self.scatter - subset.scatter - between_scatter, 0) * (remaining > 1)
        )

    def marginalize_oldest_symbols(self, pattern_count: int) -> PatternTable:
        """Return the table of the same observations, for the `pattern_count` patterns of the newest symbols only."""
        counts = self.counts.reshape(-1, pattern_count, 1)
        means, scatter = (values.reshape(len(counts), pattern_count, -1) for values in (self.means, self.scatter))
        pooled_means = (counts * means).sum(axis=0) / np.maximum(counts.sum(axis=0), MIN_DIVISOR)
        pooled_scatter = (scatter + counts * np.abs(means - pooled_means) ** 2).sum(axis=0)
        return PatternTable(counts.sum(axis=(0, 2)), pooled_means, pooled_scatter)


def compute_pattern_variance(means: Array, symbol_probabilities: Array | None) -> float:
    """Return the variance of one coordinate of the (K, d) `means`, for independent symbols; None is equiprobable."""
    if symbol_probabilities is None:
        return float(means.var(axis=0).mean())
    order = len(symbol_probabilities)
    weights = symbol_probabilities[enumerate_patterns(order, compute_max_memory(order, len(means)) + 1)].prod(axis=1)
    return float(np.mean(weights @ np.abs(means - weights @ means) ** 2))
