"""Conversion of decisions to the block's output items."""

import numpy as np

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.modulation.llr_conventions import get_convention, to_convention

OUTPUT_DTYPES = {"symbols": "uint8", "bits": "uint8", "llr": "float32"}
MAX_BYTE_SYMBOLS = 256  # Constellation points whose indices fit in one output byte.


class OutputBuffer:
    """The items and tag offsets of the next reply. Invalid arguments raise `InputError`."""

    def __init__(self, output: str, llr_convention: str, constellation: Constellation) -> None:
        self._output = validation.validate_choice(output, "output", OUTPUT_DTYPES)
        self.dtype, self._llr_convention = OUTPUT_DTYPES[self._output], llr_convention
        get_convention(llr_convention)
        if self._output == "symbols" and len(constellation) > MAX_BYTE_SYMBOLS:
            raise InputError(f"{constellation.name}'s indices do not fit in a byte; choose bits or llr as the output")
        self._items_per_symbol = 1 if self._output == "symbols" else constellation.bits_per_symbol
        self._chunks, self._tag_offsets, self._item_count = list[Array](), list[int](), 0

    def add_detection(self, detection: Detection) -> None:
        if not len(detection):
            return
        if self._output == "llr":
            no_bits = np.empty((0, self._items_per_symbol), np.uint8)
            self._add_items(to_convention(detection.llr, no_bits, self._llr_convention)[0])
        else:
            self._add_items(detection.symbols if self._output == "symbols" else detection.bits)

    def add_erasures(self, symbol_count: int) -> None:
        self._add_items(np.zeros(symbol_count * self._items_per_symbol, self.dtype))

    def add_tag(self, symbol_offset: int = 0) -> None:
        """Tag the symbol that is `symbol_offset` after the next one to be added."""
        self._tag_offsets.append(self._item_count + symbol_offset * self._items_per_symbol)

    def pop_items(self) -> tuple[Array, list[int]]:
        """Empty the buffer, and return its items and their tag offsets."""
        items = np.concatenate([np.empty(0, self.dtype), *self._chunks], dtype=self.dtype, casting="unsafe")
        tag_offsets, self._chunks, self._tag_offsets, self._item_count = self._tag_offsets, [], [], 0
        return items, tag_offsets

    def _add_items(self, items: Array) -> None:
        self._chunks.append(items.ravel())
        self._item_count += items.size
