"""A bounded excerpt of a capture's samples and their symbols, from which the plots are drawn."""

from dataclasses import dataclass, field

import numpy as np

from unsmear.core.arrays import Array
from unsmear.receiver.blocks import DecisionBlock
from unsmear.receiver.unbiased_filter import UnbiasedFilter

_MAX_SYMBOLS = 2**14  # Symbols retained: enough for a plot, and bounds a result's memory.
_MAX_SAMPLES = 2**18  # Samples retained, which is the tighter bound above 16 samples per symbol.


@dataclass
class Excerpt:
    """Chunks of `equalized` values, and chunks of `sample_rows` that share one `view`, with their `symbol_indices`.

    The indices are the transmitted symbols if known, else the decisions. `discontinuities` lists the rows that are not
    contiguous with the previous row.
    """

    equalized: list[Array] = field(default_factory=list)
    sample_rows: list[Array] = field(default_factory=list)
    symbol_indices: list[Array] = field(default_factory=list)
    discontinuities: list[int] = field(default_factory=list)
    view: UnbiasedFilter | None = None
    _equalized_count: int = 0
    _row_count: int = 0
    _next_start: int | None = None

    def add_block(self, block: DecisionBlock) -> None:
        if not block.is_measured:
            return
        if self._equalized_count < _MAX_SYMBOLS:
            self.equalized.append(block.equalized[: _MAX_SYMBOLS - self._equalized_count].copy())
            self._equalized_count += len(self.equalized[-1])
        if (origin := block.origin) is None:
            return
        max_row_count = min(_MAX_SYMBOLS, _MAX_SAMPLES // origin.sps)
        if origin.view is not self.view:  # Bursts with different channels cannot be mixed: keep the longer.
            if min(len(block), max_row_count) <= self._row_count:
                return
            self.sample_rows, self.symbol_indices, self.discontinuities = [], [], []
            self._row_count, self._next_start = 0, None
        if (row_count := min(len(block), max_row_count - self._row_count)) > 0:
            if origin.start != self._next_start:
                self.discontinuities.append(self._row_count)
            symbol_indices = block.line_symbols[:row_count]
            self.sample_rows.append(origin.read_sample_rows(row_count))
            inverse = origin.inverse_permutation
            self.symbol_indices.append(
                np.array(symbol_indices if inverse is None else inverse[symbol_indices], np.int32)
            )
            self.view, self._row_count, self._next_start = (
                origin.view,
                self._row_count + row_count,
                origin.start + row_count,
            )
