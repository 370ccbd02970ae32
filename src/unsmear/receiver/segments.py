"""`Segment`: one stretch of symbols in lock, with its own synchronization."""

import cmath
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unsmear.kernels.tracking import PHASE, TIMING
from unsmear.receiver.config import ReceiverConfig
from unsmear.receiver.model_selection import TrackedSegment
from unsmear.sync.acquisition_filter import HALF_SPAN
from unsmear.sync.track import MAX_FIT_LENGTH
from unsmear.sync.trajectory import SyncState, count_steps


@dataclass(eq=False)
class Segment:
    """Symbols that were received in lock, from the capture's sample `start_sample` to `stop_sample`.

    `span` is their slice of the result's arrays. With a reference, the first estimates `reference[reference_start]`,
    which is None if the reference does not cover it. `trained` and `scored` are ranges of indices in those arrays.

    `end_reason` is "end_of_input", "end_of_frame", "signal_lost", or "discontinuity" if lock returned at once.
    `sync` is as in `Result.summary`.
    """

    start_sample: int
    stop_sample: int
    span: slice
    reference_start: int | None
    trained: range
    scored: range
    end_reason: str
    sync: dict[str, Any] = field(repr=False)

    def to_summary(self) -> dict[str, Any]:
        """Return the attributes in plain Python types, with each range as [start, stop]."""
        return {
            name: [value.start, value.stop] if isinstance(value, range | slice) else value
            for name, value in vars(self).items()
        }


def create_sync_summary(
    config: ReceiverConfig, segment: TrackedSegment, channel_gain: complex | None
) -> dict[str, Any]:
    """Return `Segment.sync` as the segment begins. `channel_gain` is as for `describe_gain`, if it is known blind."""
    stream, acquisition, baseband = segment.stream, segment.acquisition, config.baseband
    track, known = stream.track, acquisition.lock.known[:MAX_FIT_LENGTH]
    trajectory = track.trajectory.read(0, max(count_steps(len(known)), 2))
    sync = {
        "delay": None,
        "inverted": None,
        "rotation_deg": None,
        "conjugated": None,
        "unresolved": [],
        "repeats": None,
        "permutation": None,
        "coding": config.line_code and config.line_code.name,
        "sps": stream.sps,
        "resampled": not (stream.is_constant[TIMING] and stream.sps == baseband.sps),
        **dict.fromkeys(("clock_ppm", "carrier_offset", "carrier_offset_hz", "cycle_slips")),
        **acquisition.sync,
    }
    if len(known := known[: track.symbol_count]):
        sps = track.synchronizer.filter.sps
        rx_samples = track.synchronizer.read_samples(trajectory, 0, len(known))[HALF_SPAN * sps :: sps][: len(known)]
        channel_gain = complex(np.vdot(known - known.mean(), rx_samples))
        sync["delay"] = round(stream.to_capture_position(stream.cursor))
    elif channel_gain is not None:
        channel_gain *= cmath.exp(-1j * stream.origin[PHASE])
        sync["unresolved"] = [name for name in sync["unresolved"] if name not in ("sign", "rotation")]
    if channel_gain is not None:
        channel_gain *= cmath.exp(1j * SyncState.from_trajectory(trajectory, 0).phase)
        sync |= describe_gain(channel_gain.conjugate() if sync["conjugated"] else channel_gain, stream.is_complex)
    return sync


def describe_gain(channel_gain: complex, is_complex: bool) -> dict[str, Any]:
    """Return the keys of `Segment.sync` for a capture that is `channel_gain` times the transmitted signal."""
    return {
        "inverted": bool(channel_gain.real < 0),
        "rotation_deg": math.degrees(cmath.phase(channel_gain)) if is_complex else None,
    }


def measure_rates(config: ReceiverConfig, segment: TrackedSegment, is_conjugated: bool) -> dict[str, Any]:
    """Return the mean clock offset and CFO of a `segment` that has ended, as keys of `Segment.sync`."""
    stream, baseband = segment.stream, config.baseband
    start, stop, count = stream.track.initial_state, stream.track.state, stream.track.symbol_count
    cfo = (stop.phase - start.phase) / (2 * math.pi * count) * (-1 if is_conjugated else 1)
    cfo = (0.0 if stream.is_constant[PHASE] else cfo) + (baseband.removed_offset or 0.0)
    return {
        "clock_ppm": 1e6 * (baseband.sps * count / (stop.position - start.position) - 1) if baseband.sps > 1 else None,
        "carrier_offset": cfo if stream.is_complex else None,
        "carrier_offset_hz": cfo * baseband.baud if stream.is_complex and baseband.baud else None,
    }
