"""The receiver's state machine on an unbounded stream that arrives in requests. It does not import GNU Radio."""

import copy
import logging
import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator

from unsmear.core.arrays import Array
from unsmear.core.errors import UnsmearError
from unsmear.core.threads import limit_blas_threads
from unsmear.dsp.signals import CaptureSignal
from unsmear.dsp.sources import StreamSource
from unsmear.gnuradio.output import OutputBuffer
from unsmear.receiver.acquirers.blind import BlindAcquirer
from unsmear.receiver.acquirers.stream_tag import StreamTagAcquirer
from unsmear.receiver.capture import BasebandSignal
from unsmear.receiver.config import ReceiverConfig
from unsmear.receiver.fitting import EqualizerSpec
from unsmear.receiver.model import Model
from unsmear.receiver.state_machine import HISTORY_LENGTH, Receiver

_logger = logging.getLogger("unsmear")
_INITIAL_LENGTH = 2**14  # Symbol periods that set the input's level: enough for a gain within 1%.


class LiveReceiver:
    """Writes one decision or erasure to `output` for each symbol period of one stream, and tags each segment's first.

    Frames begin with `training_symbols` at tags; if that is None, acquisition is blind. `on_model` is given the first
    segment's model. `Receiver` pulls its samples, so it runs on a thread, but only while a method of this class waits.
    """

    def __init__(
        self,
        spec: EqualizerSpec,
        sps: float,
        training_symbols: Array | None,
        model: Model | None,
        output: OutputBuffer,
        on_model: Callable[[Model], None],
    ) -> None:
        self._spec, self._sps, self._training_symbols, self._model = spec, sps, training_symbols, model
        self._output, self._on_model, self._tags = output, on_model, deque[int]()
        self._requests = queue.SimpleQueue[tuple[Array, list[int]] | None]()
        self._replies = queue.SimpleQueue[Exception | None]()
        self._sample_count, self._has_ended = 0, False
        self._position, self._period = (sps - 1) / 2, sps  # Of the next output symbol, in samples.
        threading.Thread(target=self._run_thread, daemon=True).start()
        self._wait_for_thread()

    def process_samples(self, samples: Array, tag_offsets: list[int]) -> None:
        """`tag_offsets` are ascending indices into `samples`, which the caller must not reuse."""
        self._send_request((samples, tag_offsets))

    def close(self) -> None:
        """End the stream, and write everything that is pending."""
        self._send_request(None)

    @limit_blas_threads()
    def _send_request(self, request: tuple[Array, list[int]] | None) -> None:
        self._requests.put(request)
        self._wait_for_thread()

    def _wait_for_thread(self) -> None:
        if error := self._replies.get():
            raise error

    def _run_thread(self) -> None:
        try:
            last_warning = None
            while not self._has_ended:
                try:
                    self._run_receiver()
                except UnsmearError as error:  # Such as a transmission with another modulation. The search restarts.
                    if str(error) != last_warning:
                        _logger.warning(last_warning := str(error))
            self._erase_until(self._sample_count + (self._period - 1) / 2)
            self._replies.put(None)
        except Exception as error:
            self._replies.put(error)

    def _run_receiver(self) -> None:
        origin, sps = self._sample_count, self._sps
        self._tags.clear()
        source = StreamSource(self._iter_chunks(), round(_INITIAL_LENGTH * sps), round(HISTORY_LENGTH * sps))
        if not source.length:
            return
        baseband = BasebandSignal(CaptureSignal(source), sps, None)
        config = ReceiverConfig(baseband, self._spec, copy.deepcopy(self._model), None, is_live=True)
        if self._training_symbols is None:
            receiver = Receiver(config, BlindAcquirer(config, config.signal))
        else:
            receiver = Receiver(config, StreamTagAcquirer(config, self._training_symbols, self._tags))
        self._on_model(receiver.model)
        segment = None
        for block in receiver.iter_blocks():
            assert block.origin is not None
            start, stop = (origin + block.origin.locate_symbol(index) for index in (0, len(block)))
            if segment is not receiver.segments[-1]:
                segment, segment_start, symbol_count = receiver.segments[-1], start, 0
                self._erase_until(start)
                self._output.add_tag()
            self._output.add_detection(block.detection)
            while receiver.lock_losses:
                _logger.warning(f"the equalizer lost lock before sample {origin + receiver.lock_losses.pop(0):,}")
            symbol_count += len(block)
            self._position, self._period = stop, (stop - segment_start) / symbol_count

    def _iter_chunks(self) -> Iterator[Array]:
        origin = self._sample_count
        while True:
            # No segment can begin in samples that the source has discarded, so a long gap is output as it passes.
            self._erase_until(self._sample_count - HISTORY_LENGTH * self._sps)
            self._replies.put(None)
            if (request := self._requests.get()) is None:
                self._has_ended = True
                return
            samples, tag_offsets = request
            if self._training_symbols is not None:
                self._tags.extend(self._sample_count - origin + offset for offset in tag_offsets)
            self._sample_count += len(samples)
            yield samples

    def _erase_until(self, position: float) -> None:
        """Write erasures until the next output symbol is the one nearest to the sample `position`."""
        count = max(math.floor((position - self._position) / self._period + 0.5), 0)
        self._output.add_erasures(count)
        self._position += count * self._period
