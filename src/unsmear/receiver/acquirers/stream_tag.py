"""Acquisition of frames whose preambles are marked by stream tags."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.signals import WindowStage
from unsmear.receiver.acquirers.preamble import PreambleAcquirer
from unsmear.receiver.config import RESAMPLED_SPS, ReceiverConfig
from unsmear.sync.preamble_detection import iter_preambles

_CHUNK_LENGTH = 2**12  # Samples awaited at a time: one increment of a `StreamSource`, so that it adds no latency.
_MAX_TAG_OFFSET = 16  # Symbols between a tag and its frame: more than the delay of a pulse-shaping filter.


class StreamTagAcquirer(PreambleAcquirer):
    """A frame begins at each tag that has the `preamble`, unless it is inside the last frame's preamble.

    The source appends each tag's sample index to `tags`, in order, before it delivers that sample.
    """

    failure = "no lock: the training symbols are at no tag"

    def __init__(self, config: ReceiverConfig, preamble: Array, tags: deque[int]) -> None:
        super().__init__(config, preamble, None)
        self._tags, self._search = tags, config.create_search_signal(self._period, RESAMPLED_SPS)
        # The conjugate of collinear points is only a rotation, so it does not show an inverted spectrum.
        self._is_collinear = np.isclose(abs(self._points @ self._points), np.vdot(self._points, self._points).real)

    def _iter_positions(self) -> Iterator[tuple[list[float], float]]:
        min_position, has_warned = 0.0, False
        for stop in itertools.count(_CHUNK_LENGTH, _CHUNK_LENGTH):
            length, positions = self._signal.count_samples(stop), list[float]()
            while self._tags and self._tags[0] < length:
                if (tag := self._tags.popleft()) < min_position:
                    continue
                if (position := self._find_preamble(tag)) is not None:
                    positions += [position] * (position >= min_position)
                    min_position = position + (len(self._points) - 2) * self._period
                elif not has_warned:
                    logging.getLogger("unsmear").warning("ignoring tags that do not mark the training symbols")
                    has_warned = True
            yield positions, stop - _MAX_TAG_OFFSET * self._period if length == stop else math.inf

    def _find_preamble(self, tag: int) -> float | None:
        """Return the preamble's position near the sample `tag`, or None. A frame fitted to noise would hold lock."""
        search = self._search
        center, margin = round(tag * search.sps / search.period), _MAX_TAG_OFFSET * search.sps
        start = max(center - margin, 0)
        window = WindowStage(search.signal, start, center + margin + len(self._points) * search.sps)
        peaks = next(iter_preambles(window, search.sps, self._points))[0]
        if not peaks or (peaks[0].is_conjugated and not self._is_collinear):
            return None
        return search.to_source_position(start + peaks[0].cursor)
