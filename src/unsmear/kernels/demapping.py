"""Hard decisions and soft demapping to LLRs. `posterior` has a row for each constellation point."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.compile import kernel
from unsmear.kernels.elementary import log
from unsmear.kernels.vector import LANES, load, select_less, splat, store

TILE_LENGTH = 16 * LANES  # Symbols per pass: short enough to stay in the L1 cache.
_MIN_PROBABILITY = 1e-36  # Keeps the likelihood ratio a normal float32, which limits |LLR| to about 83.


@kernel
def decide_map_symbols(posterior: Array, start: int, stop: int, tile: Array, symbols: Array) -> None:
    """Compute symbols[k] = argmax over a of posterior[a, k]. Reads up to 15 columns past `stop`."""
    modulation_order, width = posterior.shape
    for tile_start in range(start, stop, TILE_LENGTH):
        count = min(TILE_LENGTH, stop - tile_start)
        for k in range(0, count, LANES):
            max_probability, best_symbol = load(posterior, tile_start + k), splat(0)
            for symbol in range(1, modulation_order):
                probability = load(posterior, symbol * width + tile_start + k)
                best_symbol = select_less(max_probability, probability, symbol, best_symbol)
                max_probability = select_less(max_probability, probability, probability, max_probability)
            store(tile, k, best_symbol)
        target = symbols[tile_start:]
        for k in range(count):
            target[k] = np.int32(tile[k])


@kernel
def compute_bit_llrs(posterior: Array, bit_labels: Array, tile: Array, llr: Array) -> None:
    """Compute llr[k, b] = ln(P(bit b is 0) / P(bit b is 1)) from `posterior`. Reads up to 15 columns of padding."""
    modulation_order, width = posterior.shape
    for tile_start in range(0, len(llr), TILE_LENGTH):
        count, target = min(TILE_LENGTH, len(llr) - tile_start), llr[tile_start:]
        for bit in range(bit_labels.shape[1]):
            for k in range(0, count, LANES):
                zero_probability, one_probability = splat(_MIN_PROBABILITY), splat(_MIN_PROBABILITY)
                for symbol in range(modulation_order):
                    probability = load(posterior, symbol * width + tile_start + k)
                    if bit_labels[symbol, bit]:
                        one_probability += probability
                    else:
                        zero_probability += probability
                store(tile, k, log(zero_probability / one_probability))
            for k in range(count):
                target[k, bit] = tile[k]
