"""The computational complexity of an equalizer."""

from typing import NamedTuple

import numpy as np

from unsmear.models.regressors import Filter


class Cost(NamedTuple):
    """The complexity of detection without adaptation. A complex parameter counts as 2, and a complex product as 4."""

    parameters: int
    multiplications: int  # Real multiplications per symbol.
    states: int
    latency: int  # Symbols: the model's look-ahead, plus the usual decision depth of a trellis.


def count_filter_multiplications(rx_filter: Filter) -> int:
    """Return the real multiplications per symbol. Each distinct product of samples is formed once, then delayed."""
    product_count = (np.count_nonzero(rx_filter.features.layout[1], axis=1) - 1).sum()
    return int(rx_filter.weights.size + product_count) * (4 if np.iscomplexobj(rx_filter.weights) else 1)
