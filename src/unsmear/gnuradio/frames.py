"""Equalization of an unbounded stream in which tags mark the training sequences. It does not import GNU Radio."""

import copy
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import UnsmearError
from unsmear.equalizers.base import Equalizer
from unsmear.modulation.detection import Detection
from unsmear.receiver.fitting import EqualizerSpec, fit_equalizer


@dataclass
class StreamPosition:
    """The counters of a `FrameProcessor`. They are JSON values, so that another process can resume from them."""

    sample_count: int = 0  # Samples given to the equalizer since its last flush.
    pending_symbol_count: int = 0  # Symbols that begin in those samples and are not yet decided.
    decision_count: int = 0  # Decisions returned, in all frames.
    frame_starts: list[int] = field(default_factory=list)  # Index of each frame's first decision; the caller pops them.


class FrameProcessor:
    """A frame runs from one tag to the next, and gives one decision for each symbol that begins in it.

    With `refit`, each frame's `training_symbols` fit a new equalizer. Otherwise only the first frame's do, and later
    ones train it online. With no initial `equalizer`, samples before the first tag are dropped.
    """

    def __init__(
        self,
        choice: EqualizerSpec,
        sps: int,
        training_symbols: Array | None,
        refit: bool,
        equalizer: Equalizer[Any] | None = None,
    ) -> None:
        self.equalizer, self.position = equalizer, StreamPosition()
        self.training_buffer: list[Array] | None = None  # The samples of an incomplete training sequence.
        self._choice, self._sps, self._refit = choice, sps, refit
        self._training_symbols = np.empty(0, np.int32) if training_symbols is None else training_symbols

    def process_samples(self, samples: Array, tag_offsets: Iterable[int]) -> list[Detection]:
        """`tag_offsets` are ascending indices into `samples`. A tag inside a training sequence is ignored."""
        samples, detections, start = validation.validate_samples(samples), [], 0
        for offset in tag_offsets if len(self._training_symbols) else ():
            detections += self._process_segment(samples[start:offset])
            start = offset
            if self.training_buffer is None:
                self.training_buffer = []
        return detections + self._process_segment(samples[start:])

    def flush_stream(self) -> list[Detection]:
        """Return the pending decisions at the end of the stream. An incomplete training sequence counts as payload."""
        chunks, self.training_buffer = self.training_buffer or [], None
        return [detection for chunk in chunks for detection in self._equalize_samples(chunk)] + self._flush_frame()

    def _process_segment(self, samples: Array) -> list[Detection]:
        if self.training_buffer is None:
            return self._equalize_samples(samples)
        missing_count = len(self._training_symbols) * self._sps - sum(map(len, self.training_buffer))
        self.training_buffer.append(samples[:missing_count].copy())  # The caller may reuse its buffer.
        if len(samples) < missing_count:
            self.training_buffer = [np.concatenate(self.training_buffer)]  # Keeps the sum above at two terms.
            return []
        training_samples, self.training_buffer = np.concatenate(self.training_buffer), None
        return self._start_frame(training_samples) + self._equalize_samples(samples[missing_count:])

    def _start_frame(self, training_samples: Array) -> list[Detection]:
        position, tx_symbols = self.position, self._training_symbols
        is_online = self.equalizer is not None and not self._refit
        # Online training needs no flush, unless the tag is not on a symbol boundary.
        is_continuous = is_online and position.sample_count % self._sps == 0
        detections = [] if is_continuous else self._flush_frame(training_samples)
        if not is_online:
            try:
                no_payload = training_samples[:0]
                self.equalizer = fit_equalizer(self._choice, self._sps, training_samples, tx_symbols, no_payload)
            except UnsmearError as error:  # One unusable frame must not end a live flowgraph.
                logging.getLogger("unsmear").warning(f"could not train at a tag: {error}")
        if self.equalizer is not None:
            position.frame_starts.append(position.decision_count + position.pending_symbol_count)
        return detections + self._equalize_samples(training_samples, tx_symbols if is_online else None)

    def _equalize_samples(self, samples: Array, tx_symbols: Array | None = None) -> list[Detection]:
        if self.equalizer is None or not len(samples):
            return []
        detection, position = self.equalizer.process(samples, tx_symbols), self.position
        start, stop = position.sample_count, position.sample_count + len(samples)
        new_symbol_count = -(-stop // self._sps) - -(-start // self._sps)
        position.sample_count = stop
        position.pending_symbol_count += new_symbol_count - len(detection)
        position.decision_count += len(detection)
        return [detection]

    def _flush_frame(self, lookahead_samples: Array | None = None) -> list[Detection]:
        """Return the frame's last decisions. `lookahead_samples` follow the frame, and hold its postcursor ISI."""
        position = self.position
        if self.equalizer is None or not position.sample_count:
            return []
        if lookahead_samples is None:
            detection = self.equalizer.flush()
        else:
            # On a copy, so that an adaptive equalizer does not train on these samples twice.
            clone = copy.deepcopy(self.equalizer)
            detection = Detection.join([clone.process(lookahead_samples), clone.flush()])
            detection = detection[: position.pending_symbol_count]
            self.equalizer.flush()
        position.decision_count += position.pending_symbol_count
        position.sample_count = position.pending_symbol_count = 0
        return [detection]
