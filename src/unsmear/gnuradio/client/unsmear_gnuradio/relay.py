"""The block that GNU Radio's scheduler calls: it sends samples to the worker, and outputs the replies."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pmt
from gnuradio import gr
from numpy.typing import NDArray

from .connection import WorkerError
from .protocol import Message, MessageKind
from .remote import RemoteEqualizer

BUFFER_SIZE = 2**17  # Items. Each request has a fixed cost, which large blocks amortize.
MAX_BLOCKS_IN_FLIGHT = 3  # One is sent, one equalized and one output at a time. More would only add latency.
REPLY_TIMEOUT = 0.05  # Seconds. The scheduler can stop this block only between calls of `general_work`.
IDLE_TIMEOUT = 0.001  # Seconds between checks for input, which is the most latency that they add.
FLUSH_TIMEOUT = 5.0  # Seconds that a stop waits for pending decisions: enough for most fits, and not for a compilation.
NO_BUFFER_LIMIT = -1  # GNU Radio's default for a buffer's maximum size.
WORK_DONE = -1  # GNU Radio's return value for the end of a stream.


class RelayBlock(gr.basic_block):  # type: ignore[misc]
    """A Python block is not notified of the end of input, and would lose the equalizer's pending decisions.

    So this one asks to be called without input, and checks whether `input_block`, directly upstream, is done.
    """

    def __init__(self, remote: RemoteEqualizer, input_block: Any, tag: str) -> None:
        super().__init__("unsmear_relay", in_sig=[remote.input_dtype], out_sig=[remote.output_dtype])
        self.error: str | None = None
        self._remote, self._input_block, self._tag_key = remote, input_block, pmt.intern(tag)
        self._replies = deque[tuple[NDArray[Any], deque[int]]]()  # Items and tag offsets.
        self._reply_offset = 0  # Items of the first reply that are already output.
        self._is_flushed = True
        self.set_tag_propagation_policy(gr.TPP_DONT)
        self.set_min_output_buffer(0, BUFFER_SIZE)

    def start(self) -> bool:
        if self.error is None:
            with self._report_failure():
                self._remote.start_worker()
        return True

    def stop(self) -> bool:
        # GNU Radio records each allocated size as a maximum, which would shrink the buffers of the next run.
        for block in (self, self._input_block):
            block.set_max_output_buffer(0, NO_BUFFER_LIMIT)
        with self._report_failure():
            if not self._remote.is_resumable:
                self._flush_worker()
            for reply in self._remote.stop_worker():
                self._queue_reply(reply)
        return True

    def forecast(self, noutput_items: int, ninputs: int) -> list[int]:
        return [0]

    def general_work(self, input_items: list[NDArray[Any]], output_items: list[NDArray[Any]]) -> int:
        is_input_done = not len(input_items[0]) and self._is_input_done()
        is_complete = is_input_done and self._is_flushed and not self._remote.pending_requests
        if self.error is None and not is_complete:
            with self._report_failure():
                self._exchange_messages(input_items[0], is_input_done)
        elif not self._replies:
            return WORK_DONE
        return self._write_output(output_items[0])

    def _is_input_done(self) -> bool:
        return bool(self._input_block.detail().done() and self._input_block.nitems_written(0) == self.nitems_read(0))

    def _exchange_messages(self, samples: NDArray[Any], is_input_done: bool) -> None:
        remote = self._remote
        can_send = len(remote.pending_requests) + len(self._replies) < MAX_BLOCKS_IN_FLIGHT
        # While the worker is busy, a small block waits to grow, since each request has a fixed cost.
        is_worthwhile = len(samples) >= (BUFFER_SIZE // 4 if remote.pending_requests else 1)
        if can_send and (is_worthwhile or (is_input_done and not self._is_flushed)):
            sample_index = self.nitems_read(0)
            tags = self.get_tags_in_window(0, 0, len(samples), self._tag_key)
            self._send_samples(samples, sample_index, sorted(tag.offset - sample_index for tag in tags), is_input_done)
            self.consume_each(len(samples))
        timeout = REPLY_TIMEOUT if len(remote.pending_requests) > 1 else IDLE_TIMEOUT
        self._queue_reply(remote.receive_output(0 if self._replies else timeout))

    def _send_samples(self, samples: NDArray[Any], sample_index: int, tag_offsets: list[int], is_final: bool) -> None:
        fields = {
            "samples": samples.copy(),  # The scheduler reuses its buffer, and a restart may need them again.
            "sample_index": sample_index,
            "tag_offsets": tag_offsets,
            "is_final": is_final,
        }
        self._remote.send_request(Message(MessageKind.PROCESS, fields))
        self._is_flushed = is_final

    def _flush_worker(self) -> None:
        """Queue the pending decisions. A stopped block cannot write, so they are output if the flowgraph restarts."""
        remote, deadline = self._remote, time.monotonic() + FLUSH_TIMEOUT
        if self.error is None and not self._is_flushed:
            self._send_samples(np.empty(0, remote.input_dtype), 0, [], is_final=True)
        while self.error is None and remote.pending_requests:
            if time.monotonic() > deadline:
                logging.getLogger("unsmear").warning(
                    f"pending decisions were not ready within {FLUSH_TIMEOUT:g} s of the stop"
                )
                return
            self._queue_reply(remote.receive_output(REPLY_TIMEOUT))

    def _queue_reply(self, reply: Message | None) -> None:
        if reply is None or self.error:
            return
        if len(reply.fields["items"]):
            self._replies.append((reply.fields["items"], deque(reply.fields["tag_offsets"])))
        if reply.fields["error"]:
            self._set_error(reply.fields["error"])

    def _write_output(self, output: NDArray[Any]) -> int:
        if not self._replies:
            return 0
        items, tag_offsets = self._replies[0]
        start, stop = self._reply_offset, min(len(items), self._reply_offset + len(output))
        output[: stop - start] = items[start:stop]
        while tag_offsets and tag_offsets[0] < stop:
            self.add_item_tag(0, self.nitems_written(0) + tag_offsets.popleft() - start, self._tag_key, pmt.PMT_T)
        self._reply_offset = stop
        if stop == len(items):
            self._replies.popleft()
            self._reply_offset = 0
        return stop - start

    @contextmanager
    def _report_failure(self) -> Iterator[None]:
        """An exception would end only this block's thread, and leave the flowgraph waiting indefinitely."""
        try:
            yield
        except Exception as error:
            self._remote.kill_worker()
            self._set_error(str(error) if isinstance(error, WorkerError) else repr(error))

    def _set_error(self, message: str) -> None:
        if self.error is None:
            self.error = message
            logging.getLogger("unsmear").error(f"the equalizer stopped: {message}")
