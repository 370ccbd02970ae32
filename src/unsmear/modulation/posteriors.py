"""Conversion between symbol posteriors and bit LLRs, ln P(0) / P(1)."""

from typing import Self

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels import demapping
from unsmear.kernels.vector import LANES, allocate_aligned
from unsmear.modulation.constellation import Constellation

# Nats. A larger prior is effectively certain, and would leave no float32 range for the channel likelihoods.
MAX_PRIOR_LLR = 20.0
_MAX_POSTERIOR_SIZE = 2**23  # float32 values (32 MiB), which bounds a fit's memory.


def compute_max_posterior_length(modulation_order: int) -> int:
    """Return how many symbols' posteriors a fit may hold, so that its memory does not grow with `modulation_order`."""
    return _MAX_POSTERIOR_SIZE >> (modulation_order - 1).bit_length()


class PosteriorBuffer:
    """Uninitialized storage for the posteriors of `symbol_count` symbols, in the layout that kernels use.

    `rows` is float32, with a row for each constellation point and a column for each symbol, padded for the last vector
    load. Only kernels should be given `rows`; other code uses `posterior`.
    """

    def __init__(self, modulation_order: int, symbol_count: int) -> None:
        self.rows = np.empty((modulation_order, symbol_count + LANES), np.float32)
        self.rows[:, symbol_count:] = 1

    @classmethod
    def from_posterior(cls, posterior: Array) -> Self:
        """Return a buffer that holds a copy of an (n, M) `posterior`."""
        buffer = cls(posterior.shape[1], len(posterior))
        buffer.posterior[:] = posterior
        return buffer

    @property
    def posterior(self) -> Array:
        """A writable (n, M) view, without the padding."""
        return self.rows[:, :-LANES].T

    def decide_symbols(self) -> Array:
        """Return the index of each symbol's most probable point (the MAP decision)."""
        symbols = np.empty(len(self.posterior), np.int32)
        demapping.decide_map_symbols(self.rows, 0, len(symbols), allocate_aligned(demapping.TILE_LENGTH), symbols)
        return symbols

    def compute_llrs(self, constellation: Constellation) -> Array:
        """Return the (n, bits per symbol) LLRs under the bit labels of `constellation`."""
        llr = np.empty((len(self.posterior), constellation.bits_per_symbol), np.float32)
        demapping.compute_bit_llrs(self.rows, constellation.labels, allocate_aligned(demapping.TILE_LENGTH), llr)
        return llr


def compute_prior_costs(llr: Array, constellation: Constellation) -> Array:
    """Return -ln P(a) plus a constant, with a row for each point a, for independent bits with the LLRs `llr`."""
    costs = np.zeros((len(constellation), len(llr)), np.float32)
    for bits, bit_llrs in zip(constellation.labels.T, llr.T, strict=True):
        costs[bits == 1] += bit_llrs
    return costs
