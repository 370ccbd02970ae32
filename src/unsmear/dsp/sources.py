"""`SampleSource`: where the receiver's samples come from, with an axis for the channel."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from unsmear.core.arrays import Array

_INCREMENT = 2**12  # Samples by which a stream grows. It is fixed, so that results do not depend on the chunk sizes.


class Sliceable(Protocol):
    """An array, or a file that reads only the requested slice."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice, /) -> Array: ...


@runtime_checkable
class SampleSource(Protocol):
    """Synchronous channels, of which `length` samples have arrived so far."""

    @property
    def length(self) -> int: ...

    def receive_samples(self) -> bool:
        """Wait until `length` has grown. Return False if the input has ended instead."""

    def read_samples(self, start: int, stop: int) -> Array:
        """Return the samples from `start` to `stop` ≤ `length`, of shape (n, channel_count)."""


@dataclass(frozen=True)
class ArraySource:
    """`samples` of shape (n,) or (n, channel_count), all of which have arrived."""

    samples: Sliceable

    @property
    def length(self) -> int:
        return len(self.samples)

    def receive_samples(self) -> bool:
        return False

    def read_samples(self, start: int, stop: int) -> Array:
        return _add_channel_axis(self.samples[start:stop])


@dataclass
class ChunkedArray:
    """An array that grows at its end and is discarded from its start, without copying."""

    chunks: list[Array] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    stop: int = 0

    def append(self, chunk: Array) -> None:
        self.chunks.append(chunk)
        self.starts.append(self.stop)
        self.stop += len(chunk)

    def read(self, start: int, stop: int) -> Array:
        """Return the rows from `start` to `stop` that exist."""
        first = max(bisect_right(self.starts, start) - 1, 0)
        span = slice(first, max(bisect_right(self.starts, stop), first + 1))
        pairs = zip(self.starts[span], self.chunks[span], strict=True)
        return np.concatenate([chunk[max(start - origin, 0) : max(stop - origin, 0)] for origin, chunk in pairs])

    def release(self, stop: int) -> None:
        """Discard the chunks that end before `stop`."""
        count = max(bisect_right(self.starts, stop) - 1, 0)
        del self.chunks[:count], self.starts[:count]


class StreamSource:
    """`chunks` of an input whose length is unknown. The caller must not reuse their memory.

    The first `initial_length` samples are awaited at once, for the estimates that precede a search. Only the latest
    `history_length` are stored, and earlier ones read as silence.
    """

    def __init__(self, chunks: Iterator[Array], initial_length: int, history_length: int) -> None:
        self._chunks, self._history_length, self._buffer, self.length = chunks, history_length, ChunkedArray(), 0
        while self.length < initial_length and self.receive_samples():
            pass

    def receive_samples(self) -> bool:
        previous_length, buffer, parts = self.length, self._buffer, list[Array]()
        missing_count = previous_length + _INCREMENT - buffer.stop
        while missing_count > 0 and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            missing_count -= len(chunk)
        if parts:  # Joined, because many small chunks would slow every read.
            buffer.append(_add_channel_axis(np.concatenate(parts)))
        self.length = min(previous_length + _INCREMENT, buffer.stop)
        buffer.release(self.length - self._history_length)
        return self.length > previous_length

    def read_samples(self, start: int, stop: int) -> Array:
        if not self._buffer.chunks:
            return np.zeros((0, 1))
        stored = self._buffer.read(max(start, self.length - self._history_length), stop)
        return stored if len(stored) == stop - start else np.pad(stored, ((stop - start - len(stored), 0), (0, 0)))


def _add_channel_axis(samples: Array) -> Array:
    return samples[:, None] if samples.ndim == 1 else samples
