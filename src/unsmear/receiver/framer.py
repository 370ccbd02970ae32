"""Frame synchronization by a sync word that is too short to correlate with samples, and is found among decisions."""

import cmath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.signals import WindowStage
from unsmear.kernels.tracking import PHASE
from unsmear.receiver.blocks import DecisionBlock, decode_blocks
from unsmear.receiver.config import ReceiverConfig
from unsmear.receiver.model import Model
from unsmear.receiver.model_selection import TrackedSegment
from unsmear.receiver.segments import Segment, describe_gain
from unsmear.sync.sync_word import SyncWordDetector

MIN_BURST_PREAMBLE_LENGTH = 16  # Symbols. A shorter word is sought only in decisions, not by correlation. Empirical.
_SEARCH_LENGTH = 2**18  # Symbols within which the word must first occur, which bounds the memory.


@dataclass
class Framer:
    """Splits blind segments into frames at each `word`, and derotates each frame by its word's phase.

    A frame has `frame_length` symbols, or runs to the next word. Each becomes a segment.
    """

    config: ReceiverConfig
    word: Array
    frame_length: int | None

    def start(self, segment: TrackedSegment, model: Model) -> None:
        """Find the rotation and mirroring under which the first `segment` holds the word, or raise `NoLockError`."""
        stream, constellation, line_code = segment.stream, self.config.constellation, self.config.line_code
        assert segment.samples is not None
        count = stream.count_symbols(_SEARCH_LENGTH)
        block = model.detect_on_copy(WindowStage(segment.samples, 0, stream.cursor + (count + 8) * stream.sps), count)

        def decide(rotation: complex) -> Array:
            return next(decode_blocks([block.rotate_symbols(rotation, False)], line_code)).detection.symbols

        self._sign, exact = 1 + 0j, SyncWordDetector(constellation, self.word, 0, np.ones(1), False)
        if line_code and line_code.sign < 0:  # Decoding does not commute with a change of sign.
            self._sign = max(constellation.symmetries.tolist(), key=lambda sign: len(exact.find_words(decide(sign))))
        rotations, total = (
            np.ones(1) if line_code else constellation.symmetries,
            int(len(self.config.signal) / self.config.baseband.sps),
        )
        self._detector = SyncWordDetector.from_decisions(decide(self._sign), self.word, constellation, rotations, total)
        phase = stream.track.initial_state.phase - stream.origin[PHASE]
        self._gain, self._rotations = cmath.exp(1j * phase) * model.view.polarity * self._sign, list[complex]()

    def split_frames(
        self, blocks: Iterable[DecisionBlock], parent: Segment, frames: list[Segment]
    ) -> Iterator[DecisionBlock]:
        """Yield the decoded `blocks` of `parent` that belong to a frame, after appending that frame to `frames`."""
        pending: list[DecisionBlock] = []  # A word may span two blocks.
        self._first_frame, word_length = len(frames), len(self.word)
        signed = blocks if self._sign == 1 else (block.rotate_symbols(self._sign, False) for block in blocks)

        def append_to_frame(block: DecisionBlock) -> Iterator[DecisionBlock]:
            if len(frames) > self._first_frame:
                block = block.slice_symbols(0, (self.frame_length or 2**62) - _count_symbols(frames[-1]))
                if len(block) and (origin := block.origin):
                    frames[-1].stop_sample = round(origin.locate_symbol(len(block)))
                    yield block.rotate_symbols(self._rotations[-1], self._detector.is_conjugated)

        for block in decode_blocks(signed, self.config.line_code):
            block, consumed = DecisionBlock.join([*pending, block]), 0
            for start, rotation in self._detector.find_words(block.detection.symbols):
                is_open = len(frames) > self._first_frame
                if is_open and _count_symbols(frames[-1]) + start - consumed < (self.frame_length or word_length):
                    continue
                yield from append_to_frame(block.slice_symbols(consumed, start))
                assert block.origin is not None
                index, sample = frames[-1].span.stop if frames else 0, round(block.origin.locate_symbol(start))
                frames.append(replace(parent, start_sample=sample, span=slice(index, index), end_reason="end_of_frame"))
                self._rotations.append(rotation)
                consumed = start
            ready_stop = max(len(block) - word_length + 1, consumed)
            yield from append_to_frame(block.slice_symbols(consumed, ready_stop))
            pending = [block.slice_symbols(ready_stop, len(block))]
        yield from append_to_frame(pending[0])

    def finish(self, parent: Segment, frames: list[Segment]) -> None:
        """Complete the frames of `parent`, which has ended."""
        is_complex, is_conjugated = self.config.signal.is_complex, self._detector.is_conjugated
        own_frames, rotations = frames[self._first_frame :], self._rotations[self._first_frame :]
        slip_count = int(np.count_nonzero(np.diff(rotations))) if is_complex else None
        for frame, rotation in zip(own_frames, rotations, strict=True):
            known = {
                "unresolved": [],
                "delay": frame.start_sample,
                "conjugated": is_conjugated,
                "cycle_slips": slip_count,
            }
            gain = self._gain * (rotation if is_conjugated else 1 / rotation)
            frame.sync = parent.sync | known | describe_gain(gain, is_complex)
        if own_frames and _count_symbols(own_frames[-1]) != self.frame_length:
            own_frames[-1].end_reason = parent.end_reason


def _count_symbols(frame: Segment) -> int:
    return int(frame.span.stop - frame.span.start)
