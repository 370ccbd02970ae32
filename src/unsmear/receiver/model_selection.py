"""The model for each segment: one that is fitted to it and to like segments, an earlier segment's, or a saved one."""

import cmath
import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import uniform_filter1d

from unsmear.core.arrays import Array
from unsmear.core.errors import NoLockError
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.dsp.correlation import correlate
from unsmear.dsp.signals import CacheStage, CaptureSignal, GainStage, Signal
from unsmear.kernels.tracking import GAIN, OFFSET, PHASE, STEP_LENGTH, TIMING
from unsmear.models.shortening import MAX_HALF_SPAN
from unsmear.receiver.acquirers.base import Acquisition
from unsmear.receiver.config import MAX_UNRESAMPLED_SPS, RESAMPLED_SPS, ReceiverConfig
from unsmear.receiver.filter_alignment import FilterAlignment, align_to_filter
from unsmear.receiver.fitting import MAX_UNLABELED_SYMBOLS
from unsmear.receiver.model import Model
from unsmear.receiver.stream import SynchronizedStream
from unsmear.stream.buffer import StreamBuffer
from unsmear.sync.acquisition_filter import (
    HALF_SPAN,
    AcquisitionFilter,
    compute_soft_decisions,
    estimate_impulse_response,
)
from unsmear.sync.track import MAX_FIT_LENGTH
from unsmear.sync.trajectory import count_steps, synchronize_samples
from unsmear.training.impulse_noise import DisturbanceCorrection, mask_impulses
from unsmear.training.label_refinement import draw_symbols, refine_symbols

SHORT_SEGMENT_LENGTH = 2**13  # Symbols. A segment with fewer is fitted together with others.
_MAX_DRAWN_SYMBOLS = 2**15  # Symbols labelled from the acquisition filter's posterior, which bounds a fit's time.
_SHORT_LEAD = 32  # Symbols before a short segment, for filters to reach into.
_EDGE_LENGTH = 4  # Symbols at each end of a segment that are not trained on, because they may be noise.
_MATCH_LENGTH = 2048  # Symbols on which a segment is compared with a channel.
_MAX_SEGMENT_DELAY = 0.5  # Symbol periods by which it is shifted in that comparison: any sampling phase.
_MAX_MODEL_DELAY = 2.0  # The same for a saved model.
_MAX_CURSOR_DISTANCE = 16  # Symbols on each side that a correlation covers, if that search fails.
_MIN_KNOWN_COUNT = 256  # Known symbols that alone align a saved model: its 3 parameters then add 1% to the MSE.
_MAX_DECISION_ITERATIONS = 16  # Of alignment to a saved model's decisions, which converges slowly at a high SER.
_MAX_MISMATCH = 0.1  # Of the symbol power. A saved model that adds more error than this is of another link. Empirical.
_SIGNIFICANT_MSE_RATIO = 0.85  # A rotation is resolved if its MSE is below this fraction of every other's. Empirical.
_MAX_MSE_RATIO = 1.2  # Between a channel's filter and the segment's own, beyond chance: a loss of 0.8 dB.
_MAX_POOL_RATIO = 1.5  # Between the noise power of a segment that is trained on and the median.
_SUFFICIENT_KNOWN_LENGTH = 512  # Symbols. A model fitted on these labels the rest better than a linear filter does.
_NOISE_WINDOW = 64  # Steps over which the noise is measured locally: its relative deviation is then at most 9%.
_MAX_NOISE_RATIO = 1.6  # Local noise beyond this times the usual, 5 of those deviations, scales the LLRs down.
_MAX_LOCAL_SCALE = 4.0  # Local noise far below the usual scales the LLRs up by at most this, in case it is silence.
_NEGLIGIBLE_SCALES = 0.8, 1.25  # A segment's noise this near the model's leaves its LLRs as they are.


@dataclass
class TrackedSegment:
    """An `acquisition`, its `stream`, and once it is chosen, the `channel` and the `samples` for its model."""

    acquisition: Acquisition
    stream: SynchronizedStream
    channel: Channel | None = None
    samples: Signal | None = None

    @property
    def is_short(self) -> bool:
        return self.stream.track.extend(SHORT_SEGMENT_LENGTH) < SHORT_SEGMENT_LENGTH

    def measure_mse(self) -> float:
        """Return the error power of the acquisition filter's first outputs."""
        track = self.stream.track
        return float(track.mse.read(0, count_steps(track.extend(MAX_FIT_LENGTH))).mean()) + 1e-9


@dataclass
class Channel:
    """What segments that share a `model` have in common. The first of them defines it.

    `filter` is that segment's, `mse` its error power, and `origin`, `sps` and `cursor` are as in its stream.
    `dc_offset` is what remains in its synchronized samples.
    """

    filter: AcquisitionFilter
    mse: float
    origin: Array
    sps: int
    cursor: int
    dc_offset: complex
    model: Model | None = None
    correction: DisturbanceCorrection | None = None


def create_channel(config: ReceiverConfig, segment: TrackedSegment) -> None:
    """Give `segment` a channel of its own, without a model, leaving alone whatever is constant in its samples."""
    stream, nominal = segment.stream, config.baseband.sps
    is_burst = segment.is_short and (segment.acquisition.is_frame or stream.track.has_lost_lock)
    is_synchronous = stream.is_constant[TIMING] and nominal % 1 == 0
    is_kept = is_synchronous and nominal <= (RESAMPLED_SPS if is_burst else MAX_UNRESAMPLED_SPS)
    sps = config.required_sps or (round(nominal) if is_kept else RESAMPLED_SPS)
    origin, position = stream.means * [0, stream.is_constant[PHASE], 1, 1], stream.means[TIMING]
    cursor = max(min(round(position / nominal), 2 * MAX_HALF_SPAN), 0) * sps
    if is_synchronous and sps == nominal:  # The stream begins on a whole symbol period of the capture.
        origin[TIMING], start = position - max(round(position), 0), max(round(position), 0)
        cursor = start - max(start // sps - 2 * MAX_HALF_SPAN, 0) * sps
    cursor = _SHORT_LEAD * sps if is_burst else cursor
    segment.channel = Channel(
        stream.track.synchronizer.filter, segment.measure_mse(), origin, sps, cursor, _estimate_dc_offset(segment)
    )
    stream.configure(sps, cursor, origin)
    segment.samples = GainStage(stream, 1 / config.normalization.gain, config.normalization.offset)


def join_channel(config: ReceiverConfig, segment: TrackedSegment, channel: Channel) -> bool:
    """Give `segment` that `channel`, unless its own filter is significantly better. Return whether it was given."""
    track, constellation = segment.stream.track, config.constellation
    count = min(track.extend(_MATCH_LENGTH), _MATCH_LENGTH) // STEP_LENGTH * STEP_LENGTH
    if not count:
        return False
    outputs, sps = track.outputs.read(0, count), channel.filter.sps
    targets = _decide_points(segment, constellation.nearest(outputs))
    samples = track.synchronizer.read_samples(track.trajectory.read(0, count_steps(count) + 2), -1, count + 1)
    bias = channel.filter.bias if segment.stream.is_complex else channel.filter.bias.real
    alignment = align_to_filter(
        lambda inputs: channel.filter.filter_samples(inputs)[::sps] + bias,
        len(samples) - 2 * sps,
        CaptureSignal(samples),
        sps,
        targets,
        FilterAlignment(sps),
        _MAX_SEGMENT_DELAY * (sps > 1),
    )
    own_mse = float(np.mean(np.abs(outputs - targets) ** 2))
    if alignment.mse > own_mse * (_MAX_MSE_RATIO + 5 / math.sqrt(count)) + 1e-3 * constellation.spacing**2:
        return False
    # Map the corrected samples to the channel's corrected samples, and those to its stream.
    scale, delay = cmath.exp(-channel.origin[GAIN] + 1j * channel.origin[PHASE]), alignment.start / sps - 1
    origin = np.array([channel.origin[TIMING] - delay * track.state.period, 0, 0, 0])
    segment.stream.configure(channel.sps, channel.cursor, origin)
    offset = channel.dc_offset - alignment.gain * _estimate_dc_offset(segment)
    normalized = GainStage(segment.stream, alignment.gain * scale, offset * scale + channel.origin[OFFSET])
    segment.channel, segment.samples = (
        channel,
        GainStage(normalized, 1 / config.normalization.gain, config.normalization.offset),
    )
    return True


def _estimate_dc_offset(segment: TrackedSegment) -> complex:
    """Return the mean of the synchronized samples that their symbols do not explain.

    A filter that nearly blocks DC cannot measure it, but a nonlinear model is sensitive to it.
    """
    track = segment.stream.track
    count, sps = track.extend(_MATCH_LENGTH), track.synchronizer.filter.sps
    targets = _decide_points(segment, track.synchronizer.constellation.nearest(track.outputs.read(0, count)))
    trajectory, half_span = track.trajectory.read(0, count_steps(count) + 2), min(count // 16, HALF_SPAN)
    rows = synchronize_samples(track.synchronizer.signal, trajectory, 0, count, sps).reshape(-1, sps)
    return complex(estimate_impulse_response(rows, targets, half_span)[2].mean())


def _decide_points(segment: TrackedSegment, symbol_indices: Array) -> Array:
    """Return the points of `symbol_indices`, the first decisions on `segment`, with its known symbols substituted."""
    track = segment.stream.track
    known = track.known[: len(symbol_indices)]
    return np.concatenate([known, track.synchronizer.constellation.points[symbol_indices[len(known) :]]])


def fit_model(config: ReceiverConfig, segments: Sequence[TrackedSegment], is_first: bool, is_closed_eye: bool) -> Model:
    """Return the model for `segments`, which share a channel, from their known symbols and their payloads.

    If known symbols are few, the others are labelled by draws from their posterior. Only one copy of a preamble
    trains, because a large model would memorize it.
    """
    # LLRs that are calibrated on a mixture of SNRs suit none of them.
    median_mse = float(np.quantile([segment.measure_mse() for segment in segments], 0.5, method="lower"))
    segments = [each for each in segments if 1 / _MAX_POOL_RATIO < each.measure_mse() / median_mse < _MAX_POOL_RATIO]
    spec, first = config.equalizer_spec, segments[0]
    assert first.channel is not None
    first.channel.mse = float(np.mean([segment.measure_mse() for segment in segments]))
    if not is_first:
        spec = copy.deepcopy(replace(spec, compare=False))
        if spec.is_automatic and spec.max_cost is None and first.is_short:  # A whole search for each takes too long.
            spec = replace(spec, equalizer="trellis")
    assert first.samples is not None
    sps, cursor = first.stream.sps, first.stream.cursor
    counts = [
        segment.stream.count_symbols(MAX_UNLABELED_SYMBOLS + len(segment.acquisition.known_indices))
        for segment in segments
    ]
    known = first.acquisition.known_indices[: counts[0]]
    is_sufficient = len(known) >= min((sum(counts) - len(known)) / 2, _SUFFICIENT_KNOWN_LENGTH)
    if len(known) and (is_sufficient or (not first.acquisition.is_frame and len(segments) == 1)):
        head = first.samples[: cursor + (len(known) + MAX_HALF_SPAN) * sps]
        known = mask_impulses(config.constellation, first.stream.track.outputs.read(0, len(known)), known)
        labels = StreamBuffer(known, fill_value=UNKNOWN_SYMBOL).read(0, -(-len(head) // sps))
        return Model.fit(spec, sps, head, labels, first.samples[len(known) * sps : cursor + counts[0] * sps], cursor)
    pieces, label_pieces, budget = [], [], _MAX_DRAWN_SYMBOLS
    for segment, count in zip(segments, counts, strict=True):
        if (count := min(count, budget)) > 2 * _EDGE_LENGTH and segment.samples is not None:
            length, budget = count + cursor // sps + 2 * _EDGE_LENGTH, budget - count
            pieces.append(segment.samples.read(0, length * sps))
            label_pieces.append(StreamBuffer(_draw_labels(segment, count), fill_value=UNKNOWN_SYMBOL).read(0, length))
            label_pieces[-1][: len(segment.acquisition.known_indices)] = UNKNOWN_SYMBOL
    samples, labels = np.concatenate(pieces), np.concatenate(label_pieces)
    payload = first.samples[_MAX_DRAWN_SYMBOLS * sps : cursor + counts[0] * sps]
    is_drawn, labels[: len(known)] = labels != UNKNOWN_SYMBOL, known
    error_probability = first.stream.track.synchronizer.symbol_error_probability * (1 + config.constellation.is_complex)
    labels = refine_symbols(
        config.constellation, sps, samples, labels, is_drawn, error_probability, is_closed_eye, spec.threads
    )
    return Model.fit(spec, sps, samples, labels, payload, cursor)


def _draw_labels(segment: TrackedSegment, count: int) -> Array:
    """Return the first `count` symbols, drawn from their posterior given the acquisition filter's outputs."""
    track = segment.stream.track
    constellation, outputs = track.synchronizer.constellation, track.outputs.read(0, count)
    noise_power = track.synchronizer.noise_variance * (1 + constellation.is_complex) + 1e-9
    parts = np.array_split(
        outputs if constellation.is_complex else outputs.real, 1 + count * len(constellation) // 2**20
    )
    generator = np.random.default_rng(count)
    labels = np.concatenate(
        [draw_symbols(compute_soft_decisions(part, constellation, noise_power).posterior, generator) for part in parts]
    )
    labels[:_EDGE_LENGTH] = labels[-_EDGE_LENGTH:] = UNKNOWN_SYMBOL
    return labels


def apply_saved_model(segment: TrackedSegment, model: Model) -> complex | None:
    """Make the `samples` of `segment` look like those that `model` was trained on.

    Return the channel's unit gain if the model resolves a blind segment's sign. Raise `NoLockError` if it does not fit.
    """
    stream, view, constellation = segment.stream, model.view, model.equalizer.constellation
    signal, sps, known_count = CacheStage(stream), stream.sps, len(stream.track.known)
    count = stream.count_symbols(
        min(known_count, MAX_FIT_LENGTH) if known_count >= _MIN_KNOWN_COUNT else MAX_FIT_LENGTH
    )
    head, outputs = signal.read(stream.cursor, stream.cursor + count * sps), stream.track.outputs.read(0, count)

    def align(symbol_indices: Array, initial: FilterAlignment, max_delay: float) -> FilterAlignment:
        return align_to_filter(
            lambda inputs: view.filter.compute_outputs(inputs, len(symbol_indices))[:, 0],
            (count + view.filter.features.extent[1] + 1) * sps,
            signal,
            sps,
            _decide_points(segment, symbol_indices),
            initial,
            max_delay,
        )

    def align_hypothesis(rotation: complex, is_conjugated: bool) -> FilterAlignment:
        """Return the alignment to the acquisition filter's decisions under this rotation and mirroring."""
        samples, rotated = (head.conj(), rotation * outputs.conj()) if is_conjugated else (head, rotation * outputs)
        decisions = constellation.nearest(rotated)
        phase = cmath.phase(np.vdot(_decide_points(segment, decisions), samples[::sps] - samples.mean()))
        gain = view.polarity * cmath.exp(-1j * phase) / (float(samples.std()) + 1e-30)
        initial = FilterAlignment(stream.cursor - view.cursor, gain, -gain * complex(samples.mean()), is_conjugated)
        best = align(decisions, initial, _MAX_MODEL_DELAY)
        if best.mse < _MAX_MSE_RATIO * view.mse:
            return best
        # The model's main cursor may be another of the channel's strong taps, with another delay and phase.
        targets, padding = _decide_points(segment, decisions), _MAX_CURSOR_DISTANCE
        inputs = initial.apply(signal).read(0, (count + view.filter.features.extent[1] + 2) * sps)
        outputs_by_phase = (view.filter.compute_outputs(inputs[phase:], count)[:, 0] for phase in range(sps))
        peaks = np.column_stack(
            [correlate(np.pad(each, padding), targets - targets.mean()) for each in outputs_by_phase]
        )
        index = int(np.abs(peaks).argmax())
        phasor, start = cmath.exp(-1j * cmath.phase(peaks.flat[index])), initial.start + index - padding * sps
        other = replace(initial, start=start, gain=initial.gain * phasor, offset=initial.offset * phasor)
        return min(best, align(decisions, other, _MAX_SEGMENT_DELAY), key=lambda each: each.mse)

    def restore_units(alignment: FilterAlignment) -> Signal:
        return GainStage(alignment.apply(signal), 1 / view.normalization.gain, view.normalization.offset)

    is_ambiguous = not known_count and segment.acquisition.reference_start is None
    hypotheses = itertools.product(constellation.symmetries.tolist(), (False, True)[: 1 + stream.is_complex])
    alignments = itertools.starmap(align_hypothesis, hypotheses if is_ambiguous else [(1, False)])
    best, *others = sorted(alignments, key=lambda each: each.mse)
    # On the model's own link, the ISI is within the training MSE and the noise within the segment's. The allowance for
    # a mismatch is the slicer's MSE on a uniform input, at which the eye is closed.
    allowance = min((1 + constellation.is_complex) * constellation.spacing**2 / 12, _MAX_MISMATCH)
    if not known_count and best.mse > view.mse + segment.measure_mse() + allowance:
        raise NoLockError(
            "no lock: the saved model does not fit this capture. Likely causes: another link, modulation or baud rate, "
            "or no signal."
        )
    is_resolved = is_ambiguous and all(
        best.mse < _SIGNIFICANT_MSE_RATIO * each.mse for each in others if each.is_conjugated == best.is_conjugated
    )
    # Behind a closed eye, the acquisition filter's decision errors bias the gain and offset. The model makes fewer.
    for _ in range(_MAX_DECISION_ITERATIONS * (count > known_count)):
        previous, best = best, align(model.detect_on_copy(restore_units(best), count).line_symbols, best, 0)
        if math.isclose(best.mse, previous.mse, rel_tol=1 / count):  # Less than one symbol's error has changed.
            break
    segment.samples = CacheStage(restore_units(best))
    return view.polarity / best.gain if is_resolved else None


def compute_llr_scales(segment: TrackedSegment, segment_mse: float, start: int, stop: int) -> Array | None:
    """Return the model's noise power over the noise power at each of these symbols, or None if they are all alike."""
    assert segment.channel is not None
    scale = segment.channel.mse / segment_mse
    scale = 1.0 if _NEGLIGIBLE_SCALES[0] < scale < _NEGLIGIBLE_SCALES[1] else scale
    first = max(start // STEP_LENGTH - _NOISE_WINDOW, 0)
    mse = segment.stream.track.mse.read(first, count_steps(stop) + _NOISE_WINDOW)
    ratios = uniform_filter1d(mse, _NOISE_WINDOW) * np.float32(scale / segment.channel.mse)
    is_unusual = (ratios > _MAX_NOISE_RATIO) | (ratios < _MAX_NOISE_RATIO**-2)
    if scale == 1 and not is_unusual.any():
        return None
    scales = np.where(is_unusual, scale / np.maximum(ratios, 1 / _MAX_LOCAL_SCALE), scale).astype(np.float32)
    return np.take(scales, np.arange(start, stop) // STEP_LENGTH - first, mode="clip")
