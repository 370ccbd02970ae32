"""BER measurement on held-out blocks."""

from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.equalizers.base import Equalizer
from unsmear.metrics.counting import ErrorCount
from unsmear.modulation.constellation import Constellation

_EDGE_SYMBOLS = 16  # Unscored at each end of a block, to exclude filter transients.
_MAX_SHIFT = 3  # Symbols. Covers the delay ambiguity of blind equalization on the three-tap test channels.


def detect_symbols(equalizer: Equalizer[Any], rx_samples: Array, tx_symbols: Array | None = None) -> Array:
    return np.concatenate([equalizer.process(rx_samples, tx_symbols).symbols, equalizer.flush().symbols])


def compute_ber(decisions: Array, tx_symbols: Array, constellation: Constellation) -> float:
    return ErrorCount.from_decisions(
        decisions[_EDGE_SYMBOLS:-_EDGE_SYMBOLS], tx_symbols[_EDGE_SYMBOLS:-_EDGE_SYMBOLS], constellation
    ).ber


def measure_ber(equalizer: Equalizer[Any], rx_samples: Array, tx_symbols: Array) -> float:
    return compute_ber(detect_symbols(equalizer, rx_samples), tx_symbols, equalizer.constellation)


def measure_blind_ber(equalizer: Equalizer[Any], rx_samples: Array, tx_symbols: Array) -> float:
    """Return the minimum BER over the phase and delay ambiguities, which blind equalization cannot resolve."""
    constellation, decisions = equalizer.constellation, detect_symbols(equalizer, rx_samples)
    rotated = (constellation.compute_permutation(rotation)[decisions] for rotation in constellation.symmetries)
    shifts = range(-_MAX_SHIFT, _MAX_SHIFT + 1)
    return min(
        compute_ber(np.roll(symbols, shift), tx_symbols, constellation) for symbols in rotated for shift in shifts
    )
