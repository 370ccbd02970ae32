"""The stream buffer."""

from dataclasses import dataclass, field

import numpy as np

from unsmear.core.arrays import Array


@dataclass
class StreamBuffer:
    """A range of an unbounded sequence, indexed by absolute position. Positions outside it read as `fill_value`.

    A written chunk is borrowed, not copied, until `release_before` copies the part that is still needed.
    """

    data: Array
    start: int = 0
    fill_value: int = 0
    _borrowed: Array | None = field(default=None, init=False)

    @property
    def end(self) -> int:
        return self.start + len(self.data) + (0 if self._borrowed is None else len(self._borrowed))

    def write(self, position: int, chunk: Array) -> None:
        """Store `chunk` at `position`, which must be at least `end`. Call `release_before` before the next write."""
        if not len(self.data):
            self.start, self.data = position, chunk[:0]
        elif position > self.end:
            self.data = self.read(self.start, position)
        self._borrowed = chunk

    def read(self, start: int, stop: int) -> Array:
        """Return the values at positions `start` to `stop`. The result may be a view of the borrowed chunk."""
        data, borrowed, start, stop = self.data, self._borrowed, start - self.start, stop - self.start
        boundary = len(data)
        if start >= 0 and stop <= boundary:
            return data[start:stop]
        if borrowed is None:
            borrowed = data[:0]
        elif start >= 0 and stop <= boundary + len(borrowed):
            borrowed_part = borrowed[max(start - boundary, 0) : stop - boundary]
            return borrowed_part if start >= boundary else np.concatenate((data[start:], borrowed_part))
        out = np.full((stop - start, *data.shape[1:]), self.fill_value, np.result_type(data, borrowed))
        for offset, part in ((0, data), (boundary, borrowed)):
            overlap_start, overlap_stop = max(start, offset), min(stop, offset + len(part))
            if overlap_start < overlap_stop:
                out[overlap_start - start : overlap_stop - start] = part[overlap_start - offset : overlap_stop - offset]
        return out

    def release_before(self, position: int) -> None:
        """Discard the values before `position`, and copy the rest of the borrowed chunk."""
        if self._borrowed is None and (position <= self.start or not len(self.data)):
            return
        end = self.end
        start = min(max(position, self.start), end)
        retained = self.read(start, end)
        self.start, self.data, self._borrowed = start, retained if retained.flags.owndata else retained.copy(), None
