"""The finite normal mixture (FNM), exactly as defined by Ni and Adalı."""

import math
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.models.patterns import MIN_DIVISOR, PatternTable, compute_pattern_indices
from unsmear.models.ppl import compute_ppl
from unsmear.modulation.constellation import Constellation, resolve_constellation

MAX_COMPONENTS = 2**20  # Bounds the size of the table: 8 MiB for each real coordinate of the means.
_MAX_LENGTH = 64  # Symbols, for `memory` and `dimension`. Rejects huge values before M is raised to their power.
_CHUNK_SIZE = 2**20  # Log-densities (vectors times components) in memory at once.
_MIN_RELATIVE_VARIANCE = 1e-12  # Of the signal variance. Without noise, rounding error would select the order.


class FiniteNormalMixture:
    """The vector (y[n], ..., y[n - d + 1]) is Gaussian, with variance σ² and a mean for each pattern of L + d symbols.

    L is `memory` and d is `dimension`. Row k of `means` is for the pattern whose base-M digits are
    x[n - L - d + 1], ..., x[n], most significant first. A complex sample counts as two real ones, each of variance σ².
    `samples` has one sample per symbol of `sent`, which indexes `constellation`. Numbers in parentheses are equations
    of Ni and Adalı.
    """

    _sample_history: Array
    _symbol_history: Array

    def __init__(self, constellation: Constellation | str, memory: int, dimension: int = 1) -> None:
        self.constellation = resolve_constellation(constellation)
        self.memory = validation.validate_integer(memory, "memory", 0, _MAX_LENGTH)
        self.dimension = validation.validate_integer(dimension, "dimension", 1, _MAX_LENGTH)
        self.components = len(self.constellation) ** (self.memory + self.dimension)
        if self.components > MAX_COMPONENTS:
            raise InputError(
                f"the mixture is too large: memory={self.memory} and dimension={self.dimension} "
                f"give more than {MAX_COMPONENTS:,} components"
            )
        self.table = PatternTable.create_empty(self.components, self.dimension, self.constellation.is_complex)
        self._clear_history()

    def fit(self, samples: ArrayLike, sent: ArrayLike) -> Self:
        """Replace the estimates with the batch estimates (7)."""
        self.table = PatternTable.from_observations(
            *self._build_observations(*self._validate_block(samples, sent)), self.components
        )
        self._clear_history()
        return self

    def update(self, samples: ArrayLike, sent: ArrayLike) -> Self:
        """Update the estimates recursively (8) with the next chunk of a stream."""
        chunk, symbol_indices = self._validate_block(samples, sent)
        if np.iscomplexobj(chunk) and not self._is_complex:
            self.table = PatternTable(self.table.counts, self.table.means.astype(complex), self.table.scatter)
        chunk = np.concatenate([self._sample_history, chunk])
        symbol_indices = np.concatenate([self._symbol_history, symbol_indices])
        self.table = self.table.add_observations(*self._build_observations(chunk, symbol_indices))
        self._sample_history = chunk[max(len(chunk) - self.dimension + 1, 0) :].copy()
        self._symbol_history = symbol_indices[max(len(symbol_indices) - self._pattern_length + 1, 0) :].copy()
        return self

    @property
    def counts(self) -> Array:
        """(K,): the number of observations of each pattern."""
        return self.table.counts

    @property
    def means(self) -> Array:
        """(K, d), newest sample first. An unobserved pattern has a mean of zero."""
        return self.table.means

    @property
    def variance(self) -> float:
        """σ², pooled over the patterns."""
        return float(self.table.scatter.sum()) / (self._observation_count * self._coordinate_count)

    @property
    def parameters(self) -> int:
        """The number of real parameters: d M^(L + d) + 1."""
        return int(self._coordinate_count * self.components + 1)

    def log_likelihood(self, samples: ArrayLike | None = None, sent: ArrayLike | None = None) -> float:
        """Return the log partial likelihood (5) of a block or, with no arguments, of all the training data (9)."""
        if (samples is None) != (sent is None):
            raise InputError("pass both samples and sent, or neither")
        if samples is None or sent is None:
            return self._observation_count * (self._log_peak_density - self._coordinate_count / 2)
        vectors, patterns = self._build_observations(*self._validate_block(samples, sent))
        distances = np.abs(vectors - self.means[patterns])[patterns != UNKNOWN_SYMBOL] ** 2
        return len(distances) * self._log_peak_density - float(distances.sum()) / (2 * self._floored_variance)

    @property
    def ppl(self) -> float:
        """The penalized partial likelihood (4)."""
        return float(compute_ppl(self.log_likelihood(), self.parameters, self._observation_count))

    @property
    def oppl(self) -> float:
        """The online PPL (10), which can compare orders that were estimated from different samples."""
        return self.ppl / self._observation_count + self._coordinate_count / 2

    def posterior(self, samples: ArrayLike, delay: int = 0) -> Array:
        """Return the (n, M) P(x[k] | the vector that ends at sample k + `delay`), from the observed components (3).

        A symbol whose vector extends outside `samples` gets a uniform posterior.
        """
        rx_samples, modulation_order = validation.validate_vector(samples, "samples"), len(self.constellation)
        delay = validation.validate_integer(delay, "delay", 0, self._pattern_length - 1)
        observed = np.flatnonzero(self.counts)
        one_hot = np.eye(modulation_order)[observed // modulation_order**delay % modulation_order]
        means, precision = self.means[observed] - rx_samples.mean(), 1 / self._floored_variance
        vectors = self._build_vectors(rx_samples - rx_samples.mean())
        blocks = [np.ones((self.dimension - 1, modulation_order))]
        for chunk in np.array_split(vectors, 1 + len(vectors) * len(observed) // _CHUNK_SIZE):
            log_densities = ((chunk @ means.conj().T).real - (np.abs(means) ** 2).sum(axis=1) / 2) * precision
            blocks.append(np.exp(log_densities - log_densities.max(axis=1, keepdims=True)) @ one_hot)
        likelihoods = np.vstack([*blocks, np.ones((delay, modulation_order))])[delay : delay + len(rx_samples)]
        posterior: Array = likelihoods / likelihoods.sum(axis=1, keepdims=True)
        return posterior

    @property
    def _pattern_length(self) -> int:
        return self.memory + self.dimension

    @property
    def _is_complex(self) -> bool:
        return np.iscomplexobj(self.means)

    @property
    def _coordinate_count(self) -> int:
        return self.dimension * (2 if self._is_complex else 1)

    @property
    def _observation_count(self) -> float:
        if not self.table.total_count:
            raise InputError(
                f"the mixture has no estimates yet: it requires {self._pattern_length} consecutive known symbols"
            )
        return self.table.total_count

    @property
    def _floored_variance(self) -> float:
        scatter = self.counts @ np.abs(self.means - self.counts @ self.means / self._observation_count) ** 2
        return max(self.variance, _MIN_RELATIVE_VARIANCE * float(scatter.mean()) / self._observation_count, MIN_DIVISOR)

    @property
    def _log_peak_density(self) -> float:
        return -self._coordinate_count / 2 * math.log(2 * math.pi * self._floored_variance)

    def _clear_history(self) -> None:
        self._sample_history, self._symbol_history = np.empty(0), np.empty(0, np.int32)

    def _validate_block(self, samples: ArrayLike, sent: ArrayLike) -> tuple[Array, Array]:
        rx_samples = validation.validate_samples(samples)
        return rx_samples, validation.validate_symbol_indices(sent, len(rx_samples), len(self.constellation))

    def _build_vectors(self, samples: Array) -> Array:
        if len(samples) < self.dimension:
            return np.empty((0, self.dimension), samples.dtype)
        return sliding_window_view(samples, self.dimension)[:, ::-1]

    def _build_observations(self, samples: Array, symbol_indices: Array) -> tuple[Array, Array]:
        """Return each complete vector and its pattern index. `samples` and `symbol_indices` end at the same time."""
        vectors = self._build_vectors(samples)
        patterns = compute_pattern_indices(symbol_indices, len(self.constellation), self._pattern_length)
        return vectors[len(vectors) - len(patterns) :], patterns
