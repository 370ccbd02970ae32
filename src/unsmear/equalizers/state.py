"""The state that every equalizer has besides its model, and the checks that a loaded one is consistent."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.invariants import require_array, require_valid
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.posteriors import MAX_PRIOR_LLR
from unsmear.serialization.records import restore_value
from unsmear.serialization.schema import RECORD_KEYS
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

_MAX_POSITION = 2**53  # Samples. Carrier phases are computed from positions in float64, which is exact up to here.


@dataclass
class Stream:
    """The input since the last flush that is still needed, and the number of symbols `decided`."""

    samples: StreamBuffer = field(default_factory=lambda: StreamBuffer(np.empty(0, np.float32)))
    labels: StreamBuffer = field(default_factory=lambda: StreamBuffer(np.empty(0, np.int32), fill_value=UNKNOWN_SYMBOL))
    priors: StreamBuffer = field(default_factory=lambda: StreamBuffer(np.empty(0, np.float32)))
    decided: int = 0
    tx_symbol_count: int | None = None  # The number of symbols transmitted, if the caller gave it to `flush`.

    def read_priors(self, start: int, stop: int) -> Array | None:
        """Return a copy of the prior LLRs of symbols `start` to `stop`, or None if none of them has a prior."""
        return self.priors.read(start, stop).copy() if self.priors.end > max(start, 0) else None

    def count_symbols(self, sps: int) -> int:
        """Return the number of symbols whose first sample has arrived, or `tx_symbol_count` if it is known."""
        return -(-self.samples.end // sps) if self.tx_symbol_count is None else self.tx_symbol_count

    def release_input(self, start: int, sps: int) -> None:
        """Discard the input before symbol `start`, and copy the rest out of the caller's arrays."""
        self.samples.release_before(start * sps)
        self.labels.release_before(start)
        self.priors.release_before(start)


@dataclass(frozen=True)
class EqualizerState:
    """The saved form of an equalizer's normalization, sample type (None before any input) and stream."""

    scale: Normalization | None
    is_complex: bool | None
    stream: Stream

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> EqualizerState:
        """Return the state in the top-level `record` of a saved file, which has other keys too."""
        own = {key: value for key, value in record.items() if key in RECORD_KEYS[cls.__name__]}
        state: EqualizerState = restore_value(cls, own, "the file")
        return state

    def check_consistency(self, constellation: Constellation, sps: int) -> None:
        """Raise `InputError` unless the fields agree with each other and with `constellation` and `sps`."""
        stream = self.stream
        samples, labels, priors = stream.samples, stream.labels, stream.priors
        require_valid(self.is_complex is not False or not constellation.is_complex, "sample type")
        require_valid(self.is_complex or not isinstance((self.scale or Normalization()).offset, complex), "DC offset")
        require_samples(samples.data, "the buffered samples", self.is_complex)
        require_array(labels.data, "the buffered symbols", (None,), "i", UNKNOWN_SYMBOL, len(constellation) - 1)
        shape = (0,) if priors.data.shape == (0,) and not priors.start else (None, constellation.bits_per_symbol)
        require_array(priors.data, "the buffered priors", shape, "f", -MAX_PRIOR_LLR, MAX_PRIOR_LLR)
        require_valid(
            (samples.fill_value, labels.fill_value, priors.fill_value, stream.tx_symbol_count)
            == (0, UNKNOWN_SYMBOL, 0, None),
            "stream",
        )
        # A gap between positions would be filled in memory, however long it is.
        is_ordered = 0 <= samples.start <= stream.decided * sps < min(samples.end + sps, _MAX_POSITION)
        require_valid(is_ordered, "stream position")
        for buffer in (labels, priors):
            min_start = samples.start // sps if len(buffer.data) else 0
            is_ordered = min_start <= buffer.start and buffer.end <= stream.count_symbols(sps)
            require_valid(is_ordered, "position of the buffered symbols or priors")


def require_samples(samples: Array, name: str, is_complex: bool | None) -> None:
    """Require a finite vector of the type that `is_complex` gives. An empty one may have any floating-point type."""
    dtypes = "fdFD" if not samples.size else {None: "", False: "fd", True: "FD"}[is_complex]
    require_array(samples, name, (None,), dtypes, -sys.float_info.max, sys.float_info.max)
