"""A model's decisions on one segment: LLRs that follow its noise, and which symbols its metrics may use."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from unsmear.equalizers.mixture import MixtureEqualizer
from unsmear.modulation.detection import Detection
from unsmear.receiver.blocks import DecisionBlock
from unsmear.receiver.model import Model
from unsmear.receiver.model_selection import TrackedSegment, compute_llr_scales
from unsmear.sync.jump_detection import JUMP_EDGE_LENGTH
from unsmear.sync.lock_detector import MAX_EDGE_LENGTH
from unsmear.training.impulse_noise import fit_disturbance_correction

_MAX_PRECURSOR_COUNT = 16  # Last symbols of a reference that are decided from their precursors alone.
_MIN_TRUNCATION_ERROR = 1e-4  # Of the symbol power. Less limits no MER that hardware has.
_SAFE_DEVIATION = 1 / 8  # Of the point spacing. An error of less than this rms causes under 1 wrong decision in 10,000.
_SAFE_POSTERIOR = 0.999  # A trellis allows for missing samples, so it can vouch for a symbol that lacks some.


def detect_segment(
    segment: TrackedSegment, model: Model, lock_losses: list[int], is_live: bool
) -> Iterator[DecisionBlock]:
    """Yield the decisions on `segment`. The other arguments are as for `Model.detect_blocks`."""
    stream, track, channel, position = segment.stream, segment.stream.track, segment.channel, 0
    assert segment.samples is not None
    assert channel is not None
    mse, known = segment.measure_mse(), segment.acquisition.known_indices

    def count_symbols(limit: int) -> int:
        count = stream.count_symbols(limit)
        is_cut_short = track.has_ended and not (track.has_lost_lock or segment.acquisition.is_frame)
        if is_cut_short and track.max_count - track.symbol_count <= _MAX_PRECURSOR_COUNT:
            return min(max(min(track.max_count, -(-len(stream) // stream.sps)), count), limit)
        return count

    for block in model.detect_blocks(segment.samples, count_symbols, lock_losses, is_live):
        detection, outputs = block.detection, block.equalized
        if not position:
            channel.correction = fit_disturbance_correction(detection, outputs, model.mse, known, channel.correction)
        if channel.correction:
            compute_posterior = partial(channel.correction.correct_posterior, detection, outputs)
            block = replace(block, detection=Detection(detection.constellation, detection.symbols, compute_posterior))
        elif (scales := compute_llr_scales(segment, mse, position, position + len(block))) is not None:
            block = block.scale_llrs(scales)
        yield from _mark_edges(segment, model, block, position)
        position += len(block)


def _mark_edges(segment: TrackedSegment, model: Model, block: DecisionBlock, start: int) -> Iterator[DecisionBlock]:
    """Yield `block`, which begins at the symbol `start` of `segment`, in parts that the metrics treat alike.

    Symbols at an edge between signal and noise may be either. Those at an end of the capture lack part of their pulse,
    which spoils their outputs first, and then their decisions.
    """
    track, view = segment.stream.track, model.view
    assert segment.samples is not None
    safe_error = (_SAFE_DEVIATION * block.detection.constellation.spacing) ** 2
    truncated, (leading_count, trailing_count) = (
        view.count_truncated_symbols(len(segment.samples), track.symbol_count, max(view.mse, min_error))
        for min_error in (min(_MIN_TRUNCATION_ERROR, safe_error), safe_error)
    )
    stop = track.symbol_count - start if track.has_ended else 2**62
    if isinstance(model.equalizer, MixtureEqualizer) and 0 <= stop - trailing_count < min(stop, len(block)):
        is_safe = block.detection.posterior[stop - trailing_count : stop].max(axis=1) > _SAFE_POSTERIOR
        trailing_count -= int(np.cumprod(is_safe).sum())
    has_leading_edge = track.initial_state.position > track.initial_state.period and not len(track.known)
    measured = range(
        max(leading_count, MAX_EDGE_LENGTH * has_leading_edge) - start,
        stop - max(trailing_count, JUMP_EDGE_LENGTH if track.resumption else MAX_EDGE_LENGTH * track.has_lost_lock),
    )
    complete = range(truncated[0] - start, stop - truncated[1])
    edges = np.clip([0, measured.start, measured.stop, complete.start, complete.stop, len(block)], 0, len(block))
    for first, last in pairwise(np.unique(edges).tolist()):
        yield replace(
            block.slice_symbols(first, last), is_measured=first in measured, is_truncated=first not in complete
        )
