"""The receiver's state machine: SEARCH acquires a segment and selects its model; TRACK detects until lock is lost."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from unsmear.core.errors import InputError, NoLockError
from unsmear.receiver.acquirers.base import Acquirer
from unsmear.receiver.blocks import DecisionBlock, decode_blocks
from unsmear.receiver.config import ReceiverConfig
from unsmear.receiver.framer import MIN_BURST_PREAMBLE_LENGTH, Framer
from unsmear.receiver.history import SyncHistory
from unsmear.receiver.model import Model
from unsmear.receiver.model_selection import (
    Channel,
    TrackedSegment,
    apply_saved_model,
    create_channel,
    fit_model,
    join_channel,
)
from unsmear.receiver.segment_detection import detect_segment
from unsmear.receiver.segments import Segment, create_sync_summary, measure_rates
from unsmear.receiver.stream import SynchronizedStream
from unsmear.sync.track import Track

_MAX_POOLED_SEGMENTS, _MAX_POOLED_SYMBOLS = 128, 2**15  # The look-ahead over short segments for one model's fit.
_MAX_POOL_SPAN = 2**19  # Symbol periods that this look-ahead covers, gaps included.
_LIVE_POOL_SPAN = _MAX_POOLED_SYMBOLS  # For low latency: the least in which contiguous frames still fill a pool.
HISTORY_LENGTH = 2**20  # Symbol periods that a source must keep: that span, and the search's and detector's chunks.
_UNLIMITED = 2**60  # Samples or symbols.
_MAX_CHANNELS = 4  # The latest channels that a new segment is compared with.
_MIN_SEGMENT_LENGTH = 64  # Symbols. Fewer can neither train nor be told from a chance lock.
_MAX_DISCONTINUITY_LENGTH = 64  # Erased symbols. After a longer gap, the signal counts as lost.
_RETAINED_SYMBOLS = 2**13  # Behind the latest block, for filters and for the blocks that the scorer holds back.
_ERASURE_BLOCK_LENGTH = 2**16  # Symbols, which bounds the memory for a long gap.


class Receiver:
    """Receives one capture. Its constructor finds the first segment and its `model`, or raises `NoLockError`.

    `segments`, `erased_count` and `lock_losses` are complete once `iter_blocks` is exhausted. A `model` that is given
    replaces the first fit. A `framer` cuts the segments into frames at a sync word.

    If `config.is_live`, the look-ahead is shorter, a first segment with no model is skipped like a later one, and only
    the latest of `segments` is kept. No erasures are yielded: the caller must output them while a search blocks.
    """

    def __init__(
        self, config: ReceiverConfig, acquirer: Acquirer, framer: Framer | None = None, model: Model | None = None
    ) -> None:
        self.config, self.acquirer, self._framer = config, acquirer, framer
        self.segments, self.lock_losses, self.erased_count = list[Segment](), list[int](), 0
        self._pending, self._channels = deque[TrackedSegment](), deque[Channel](maxlen=_MAX_CHANNELS)
        self.history = SyncHistory()
        self._last_track: Track | None = None
        self.symbol_count, self._is_exhausted = 0, False
        if not (self._skip_unusable_segments() if config.is_live else self._search()):
            raise NoLockError(acquirer.failure)
        first = self._pending[0]
        if (
            framer
            and len(framer.word) >= MIN_BURST_PREAMBLE_LENGTH
            and first.is_short
            and first.stream.track.has_lost_lock
        ):
            raise NoLockError("no lock: the signal is bursty")  # Correlation also finds bursts whose eye is closed.
        self.is_framed = first.acquisition.is_frame or framer is not None
        self.scorer = acquirer.scorer
        self._line_code = self.scorer.mapping.line_code if self.scorer else config.line_code
        self.model, self._channel_gain = self._select_model(first, model)
        if framer:
            framer.start(first, self.model)

    def iter_blocks(self) -> Iterator[DecisionBlock]:
        """Yield the decisions and erasures in order."""
        position, period = -0.5, self.config.baseband.sps
        while self._pending or self._search():
            tracked = self._pending[0]
            try:
                model, channel_gain = self._select_model(tracked) if self.segments else (self.model, self._channel_gain)
            except NoLockError, InputError:  # Too short to train on, or not the saved model's link: it stays erased.
                self._pending.popleft()
                continue
            track, acquisition = self._pending.popleft().stream.track, tracked.acquisition
            if self.config.is_live:
                self.segments.clear()
                yield from self._track(tracked, model, channel_gain)
                continue
            if not self.is_framed and (self.segments or not self.scorer):
                gap = (track.initial_state.position - position) / period
                yield from self._erase(max(round(gap) if self.segments else math.floor(gap), 0))
                if self.segments and gap <= _MAX_DISCONTINUITY_LENGTH:
                    self.segments[-1].end_reason = "discontinuity"
            yield from self._track(tracked, model, channel_gain)
            position, period, last_track = track.state.position, track.state.period, track
            if acquisition.is_frame:  # A frame keeps its length, or runs to the next, whatever is left of its signal.
                missing_count = acquisition.max_count - track.symbol_count if track.has_lost_lock else 0
                yield from self._erase_until_stop(track, missing_count)
        if not (self.is_framed or self.config.is_live) and self._last_track and self._last_track.has_lost_lock:
            yield from self._erase_until_stop(last_track, self.acquirer.max_count - self.symbol_count)

    def _skip_unusable_segments(self) -> bool:
        """Search until the first pending segment has a model. Return False if the input ends instead."""
        while self._pending or self._search():
            try:
                self._select_model(self._pending[0])
                return True
            except NoLockError, InputError:
                self._pending.popleft()
        return False

    def _search(self, search_stop: int = _UNLIMITED) -> bool:
        """SEARCH: append the next segment to those pending. Return False if none begins before `search_stop`."""
        while not self._is_exhausted:
            previous = self._last_track
            if previous:
                previous.extend(_UNLIMITED)
            if (acquisition := self.acquirer.acquire(previous, search_stop)) is None:
                self._is_exhausted = self.config.signal.count_samples(search_stop) < search_stop
                break
            track = acquisition.lock.create_track(acquisition.find_stop, acquisition.max_count)
            track.break_position = self.config.find_discontinuity(track.state.position + 2 * track.state.period)
            track.ends_at_jumps = not (acquisition.is_frame or self._framer)  # The rest of a frame would be lost.
            if track.extend(_MIN_SEGMENT_LENGTH) >= (1 if acquisition.is_frame else _MIN_SEGMENT_LENGTH):
                self._pending.append(TrackedSegment(acquisition, SynchronizedStream(track, self.config.baseband.sps)))
                self._last_track = track
                return True
            if track.symbol_count or previous is None:
                self._last_track = track
        return False

    def _select_model(self, segment: TrackedSegment, given: Model | None = None) -> tuple[Model, complex | None]:
        """Return the model for the first pending `segment`, and the channel's gain if a saved model resolves it."""
        config, is_first = self.config, not self._channels
        if config.model:
            create_channel(config, segment)
            return config.model, apply_saved_model(segment, config.model)
        if not (segment.channel or any(join_channel(config, segment, each) for each in reversed(self._channels))):
            create_channel(config, segment)
        channel = segment.channel
        assert channel is not None
        if channel.model is None:
            span = _LIVE_POOL_SPAN if config.is_live else _MAX_POOL_SPAN
            search_stop = round(segment.stream.track.initial_state.position + span * config.baseband.sps)
            while (
                self._pending[-1].is_short
                and len(self._pending) < _MAX_POOLED_SEGMENTS
                and sum(each.stream.track.symbol_count for each in self._pending) < _MAX_POOLED_SYMBOLS
                and self._search(search_stop)
            ):
                pass
            others = list(self._pending)[1:] if segment.is_short else []
            pool = [segment, *(each for each in others if not each.channel and join_channel(config, each, channel))]
            channel.model = given or fit_model(config, pool, is_first, self.acquirer.is_closed_eye)
            self._channels.append(channel)
        return channel.model, None

    def _track(self, tracked: TrackedSegment, model: Model, channel_gain: complex | None) -> Iterator[DecisionBlock]:
        """TRACK: yield the blocks of one segment, and record it."""
        stream, acquisition, start = tracked.stream, tracked.acquisition, self.symbol_count
        track, scorer = stream.track, self.scorer
        sync = create_sync_summary(self.config, tracked, channel_gain)
        reference_start = acquisition.reference_start
        if scorer and reference_start is None:
            reference_start = scorer.index
        elif scorer:
            is_slip = scorer.index is not None and (scorer.index - (reference_start or 0)) % len(scorer.reference)
            scorer.index, scorer.slip_count = reference_start, scorer.slip_count + bool(is_slip)
        start_sample = max(round(stream.to_capture_position(stream.cursor)), 0)
        segment = Segment(
            start_sample, start_sample, slice(start, start), reference_start, range(0), range(0), "signal_lost", sync
        )
        blocks = decode_blocks(self._detect(tracked, model), self._line_code)
        if self._framer:
            blocks = self._framer.split_frames(self._detect(tracked, model), segment, self.segments)
        else:
            self.segments.append(segment)
        for block in scorer.score_blocks(blocks, acquisition.trained_count) if scorer else blocks:
            current, index = self.segments[-1], self.symbol_count
            self.symbol_count += len(block)
            current.span = slice(current.span.start, self.symbol_count)
            if block.tx_symbols is not None:
                current.scored = range(current.scored.start if current.scored else index, self.symbol_count)
            yield replace(block, segment_index=len(self.segments) - 1)
        sync |= measure_rates(self.config, tracked, bool(sync["conjugated"]))
        segment.trained = range(start, start + min(acquisition.trained_count, track.symbol_count))
        segment.stop_sample = round(
            track.synchronizer.signal.to_capture_position(min(track.state.position, len(track.synchronizer.signal)))
        )
        if not track.has_lost_lock:
            is_cut = acquisition.is_frame and track.state.position < len(track.synchronizer.signal) - 0.5
            segment.end_reason = (
                "end_of_frame"
                if is_cut or (acquisition.is_frame and track.symbol_count == track.max_count)
                else "end_of_input"
            )
        if self._framer:
            self._framer.finish(segment, self.segments)

    def _detect(self, tracked: TrackedSegment, model: Model) -> Iterator[DecisionBlock]:
        """Yield the model's decisions on a segment, and record and release what is behind them."""
        stream, track, position = tracked.stream, tracked.stream.track, 0
        baseband, index = self.config.baseband, max(len(self.segments) - (self._framer is None), 0)
        cfo_sign = -1 if tracked.acquisition.sync.get("conjugated") else 1
        for block in detect_segment(tracked, model, self.lock_losses, self.config.is_live):
            yield block
            self.history.add_symbols(
                track, position, position + len(block), index, baseband.sps, cfo_sign, baseband.removed_offset or 0.0
            )
            stream.release(position - _RETAINED_SYMBOLS)
            position += len(block)

    def _erase_until_stop(self, track: Track, max_count: int) -> Iterator[DecisionBlock]:
        """Yield at most `max_count` erasures, from the end of `track` to where its frame or the input ends."""
        position, period = track.state.position, track.state.period
        for start in range(0, max_count, _ERASURE_BLOCK_LENGTH):
            count = min(_ERASURE_BLOCK_LENGTH, max_count - start)
            stop = track.locate_stop(math.ceil(position + (start + count + 1) * period))
            yield from self._erase(min(count, remaining := math.ceil((stop - position) / period) - start))
            if remaining <= count:
                return

    def _erase(self, count: int) -> Iterator[DecisionBlock]:
        if self.scorer:
            self.scorer.skip_symbols(max(count, 0))
        for start in range(0, count, _ERASURE_BLOCK_LENGTH):
            block = DecisionBlock.create_idle(self.config.constellation, min(_ERASURE_BLOCK_LENGTH, count - start))
            self.symbol_count, self.erased_count = self.symbol_count + len(block), self.erased_count + len(block)
            yield block
