"""The search for delayed copies of one PRBS in a signal, such as the two bits of PAM4 from a power combiner."""

from collections.abc import Callable, Iterator

from unsmear.core.arrays import Array
from unsmear.core.errors import NoLockError
from unsmear.modulation.mapper_estimation import CHANNEL_HALF_SPAN, subtract_channel_output
from unsmear.modulation.prbs import PrbsPattern
from unsmear.sync.reference_aligner import AlignmentResult

# Symbols of ISI that are subtracted with each copy. The first removes echoes, and the second keeps a copy that is near.
_HALF_SPANS = CHANNEL_HALF_SPAN, 1
_MIN_GAIN_RATIO = 0.35  # Of a copy to the previous one. A binary weight is 0.5, and anything much weaker is ISI.


def iter_lane_offsets(
    lane: PrbsPattern, first: AlignmentResult, lane_count: int, align_lane: Callable[[Array], AlignmentResult]
) -> Iterator[list[int]]:
    """Yield candidates for the offsets of `lane_count` copies of the NRZ pattern `lane`, relative to the `first`.

    Each is found by successive cancellation. `align_lane` finds `lane` in symbol-spaced samples, or raises.
    """
    start = first.alignment.start
    for half_span in _HALF_SPANS:
        offsets, residual, gain = [0], first.rx_samples, first.gain
        while len(offsets) < lane_count:
            tx_symbols = lane.constellation.points[lane.read(start + offsets[-1], len(residual))]
            residual = subtract_channel_output(residual, tx_symbols, half_span)
            try:
                found = align_lane(residual)
            except NoLockError:
                break
            if abs(found.gain) < _MIN_GAIN_RATIO * abs(gain):
                break
            offsets.append(found.alignment.start - found.alignment.cursor - start)
            gain = found.gain
        else:
            yield offsets
