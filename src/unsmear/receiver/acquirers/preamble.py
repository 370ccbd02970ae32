"""Acquisition of frames that each begin with a known preamble."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from unsmear.core.arrays import Array
from unsmear.dsp.signals import GainStage
from unsmear.receiver.acquirers.base import Acquirer, Acquisition
from unsmear.receiver.config import RESAMPLED_SPS, ReceiverConfig
from unsmear.receiver.diagnostics import diagnose_clock_drift
from unsmear.sync.data_aided_acquisition import acquire_data_aided
from unsmear.sync.delay_search import NO_LOCK_CAUSES
from unsmear.sync.lock_detector import LockDetector
from unsmear.sync.preamble_detection import iter_preambles
from unsmear.sync.track import Track

_THRESHOLD_FACTOR = 2.0  # For a loss of lock. A false one would cost the rest of the frame, which is not reacquired.


class PreambleAcquirer(Acquirer):
    """Finds frames by correlation with `preamble`. Each has `frame_length` symbols, or runs to the next."""

    failure = f"no lock: the preamble is not in the capture. {NO_LOCK_CAUSES}."

    def __init__(self, config: ReceiverConfig, preamble: Array, frame_length: int | None) -> None:
        self._config, self._frame_length, self._signal = config, frame_length or 2**62, config.signal
        line_code = config.line_code
        self._indices = line_code.encode_symbols(preamble, len(config.constellation)) if line_code else preamble
        self._points, self._period = config.constellation.points[self._indices], config.baseband.sps
        self._positions, self._searched_stop, self._is_conjugated = deque[float](), 0.0, False
        self._chunks = self._iter_positions()
        self._successor = list[float]()  # Receives the next frame's position, for the latest frame's `find_stop`.

    def acquire(self, previous: Track | None, search_stop: int) -> Acquisition | None:
        if (position := self._locate_next_frame(search_stop)) == math.inf:
            return None
        self._successor.append(self._positions.popleft())
        self._successor = successor = list[float]()

        def find_stop(limit: float) -> float:
            stop = successor[0] if successor else self._locate_next_frame(limit + self._period)
            return stop - self._period / 2

        last_filter = previous.synchronizer.filter if previous else None
        constellation, points = self._config.constellation, self._points
        lock = acquire_data_aided(self._signal, constellation, position, self._period, points, last_filter)
        lock = lock.grow(find_stop, self._frame_length) or lock
        detector = lock.synchronizer.lock_detector
        detector = LockDetector(max(detector.allowance, 0), _THRESHOLD_FACTOR * detector.threshold)
        lock = replace(lock, synchronizer=replace(lock.synchronizer, lock_detector=detector))
        sync = {"conjugated": self._is_conjugated}
        return Acquisition(lock, find_stop, self._frame_length, self._indices, len(points), is_frame=True, sync=sync)

    def _locate_next_frame(self, limit: float) -> float:
        """Return the sample position of the next frame to acquire, or infinity if none is found before `limit`."""
        while not self._positions and self._searched_stop < limit:
            positions, self._searched_stop = next(self._chunks, ([], math.inf))
            self._positions += positions
        return self._positions[0] if self._positions else math.inf

    def _iter_positions(self) -> Iterator[tuple[list[float], float]]:
        """Yield the positions of further frames, and the position before which all are now known."""
        logging.getLogger("unsmear").info("finding the frames")
        config = self._config
        # No filter has yet removed out-of-band noise.
        searches = [config.create_search_signal(period, RESAMPLED_SPS) for period in config.periods]
        scans = [(search, iter_preambles(search.signal, search.sps, self._points)) for search in searches]
        for search, scan in itertools.cycle(scans):  # The first symbol period that gives a peak is kept.
            if (chunk := next(scan, None)) is None:
                return
            if peaks := chunk[0]:
                self._period, self._is_conjugated = search.period, peaks[0].is_conjugated
                self._signal = GainStage(config.signal, is_conjugated=True) if self._is_conjugated else config.signal
                self.warnings = list(diagnose_clock_drift(config.baseband)) if config.baseband.sps > 1 else []
                for peaks, stop in itertools.chain([chunk], scan):
                    yield [search.to_source_position(peak.cursor) for peak in peaks], search.to_source_position(stop)
                return
