"""The synchronizer's state against time, for plots, in a fixed amount of memory."""

import math
from dataclasses import dataclass, field

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.tracking import PHASE, STEP_LENGTH, TIMING
from unsmear.sync.track import Track

_MAX_ROW_COUNT = 1024  # About as many as a plot has pixels.
_MIN_INTERVAL = 32  # Steps in one row: 128 symbols, which give the SNR to about half a decibel.
_DTYPE = np.dtype(
    [("segment", np.int32), ("sample", float), *((name, "f4") for name in ("evidence", "snr_db", "cfo", "clock_ppm"))]
)


@dataclass
class SyncHistory:
    """`rows` has a record for each interval in lock, at its centre `sample` of the capture.

    Its fields are the `segment`'s index; the lock detector's `evidence`, in nats per symbol; the acquisition filter's
    `snr_db`; the `cfo`, in cycles per symbol; and `clock_ppm`. Intervals lengthen as the capture does.
    """

    rows: Array = field(default_factory=lambda: np.zeros(0, _DTYPE))
    _interval: int = _MIN_INTERVAL

    def add_symbols(
        self, track: Track, start: int, stop: int, segment: int, sps: float, cfo_sign: int, cfo_offset: float
    ) -> None:
        """Record the symbols `start` to `stop` of `track`, whose signal has nominally `sps` samples per symbol."""
        while len(self.rows) + (stop - start) // (STEP_LENGTH * self._interval) > _MAX_ROW_COUNT:
            self.rows, self._interval = self.rows[::2], 2 * self._interval
        steps = start // STEP_LENGTH, min(stop, track.symbol_count) // STEP_LENGTH
        trajectory, signal = track.trajectory.read(*steps), track.synchronizer.signal
        if len(trajectory) < 2:
            return
        edges = np.linspace(0, len(trajectory) - 1, max(len(trajectory) // self._interval, 1) + 1).astype(int)
        rows, sizes = np.zeros(len(edges) - 1, _DTYPE), np.diff(edges)
        rates = np.diff(trajectory[edges], axis=0) / (STEP_LENGTH * sizes[:, None])
        evidence, mse = (
            np.add.reduceat(values.read(*steps)[:-1], edges[:-1]) / sizes for values in (track.evidence, track.mse)
        )
        origin, centers = signal.to_capture_position(0), trajectory[edges[:-1] + sizes // 2, TIMING]
        rows["segment"], rows["sample"] = segment, origin + centers * (signal.to_capture_position(1) - origin)
        rows["evidence"], rows["snr_db"] = evidence, -10 * np.log10(mse + 1e-12)
        rows["cfo"] = cfo_sign * rates[:, PHASE] / (2 * math.pi) + cfo_offset
        rows["clock_ppm"] = 1e6 * (sps / rates[:, TIMING] - 1)
        self.rows = np.concatenate([self.rows, rows])
