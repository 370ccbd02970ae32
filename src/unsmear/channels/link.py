"""The base class of the channel simulators, and AWGN generation."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.priors import draw_independent_symbols

MAX_SYMBOL_COUNT = 10**9  # A sanity limit per simulation, whose samples are all in memory.


class Link(ABC):
    """Base class of the channel simulators. It transmits points of `constellation`, at `sps` samples per symbol."""

    constellation: Constellation
    sps: int = 1

    def simulate(self, count: int, *, seed: int = 0) -> tuple[Array, Array]:
        """Transmit `count` random symbols and return (samples, symbol indices). `seed` sets the symbols and noise.

        The symbols have the constellation's probabilities.
        """
        rng = np.random.default_rng(seed)
        tx_symbols = draw_independent_symbols(
            self.constellation, validation.validate_integer(count, "count", 1, MAX_SYMBOL_COUNT), rng
        )
        return self._compute_rx_samples(tx_symbols, rng), tx_symbols

    def transmit(self, sent: ArrayLike, *, seed: int = 0) -> Array:
        """Return the received samples for the symbol indices `sent`. `seed` sets the noise."""
        tx_symbols = validation.validate_symbol_indices(sent, np.size(sent), len(self.constellation))
        return self._compute_rx_samples(tx_symbols, np.random.default_rng(seed))

    @abstractmethod
    def _compute_rx_samples(self, tx_symbols: Array, rng: np.random.Generator) -> Array: ...


def generate_awgn(signal: Array, variance: float, rng: np.random.Generator) -> Array:
    """Return AWGN of the length of `signal`, with E |noise|² = `variance`; circularly symmetric if it is complex."""
    if np.iscomplexobj(signal):
        return rng.normal(0, np.sqrt(variance / 2), 2 * len(signal)).view(complex)
    return rng.normal(0, np.sqrt(variance), len(signal))
