"""An equalizer whose state outlasts its worker processes, of which each run of the flowgraph has one."""

import threading
import time
from collections import deque
from typing import Any

from .connection import WorkerConnection, WorkerError
from .protocol import Message, MessageKind

START_TIMEOUT = 120.0  # Seconds. A start takes about one, but far longer from a cold network file system.
STOP_TIMEOUT = 10.0  # Seconds. The worker sends its snapshot in milliseconds, even during a fit.
# Seconds that a new block's worker waits for the flowgraph to start. It saves a prompt start the cost of a second
# process, and a block that is never run keeps no process.
STANDBY_TIMEOUT = 5.0


class RemoteEqualizer:
    """The constructor raises `ValueError` for invalid `settings`. Any method may raise `WorkerError`."""

    def __init__(self, executable: str, settings: dict[str, Any]) -> None:
        self._executable, self._settings = executable, settings
        self.snapshot: dict[str, Any] = {}  # The worker's state when it last stopped.
        self.pending_requests = deque[Message]()  # Kept until their replies, for the next worker if this one stops.
        self._connection: WorkerConnection | None = None
        self._start_deadline: float | None = None
        self._is_snapshot_stale = False
        connection = self._spawn_worker()
        try:
            reply = self._wait_for_message(connection, START_TIMEOUT)
            if reply.kind is MessageKind.REFUSED:
                raise ValueError(reply.fields["error"])
        except BaseException:
            self.kill_worker()
            raise
        self.input_dtype, self.output_dtype = reply.fields.pop("input_dtype"), reply.fields.pop("output_dtype")
        self.is_resumable = reply.fields.pop("is_resumable")  # Whether a snapshot holds the undecided samples.
        self.snapshot, self._start_deadline = reply.fields, None
        self._standby_timer = threading.Timer(STANDBY_TIMEOUT, self.kill_worker)
        self._standby_timer.daemon = True
        self._standby_timer.start()

    def start_worker(self) -> None:
        """Use the worker that validated the settings if it is on standby, or else start one without waiting for it."""
        self._standby_timer.cancel()
        self._standby_timer.join()
        if self._connection is None:
            self._spawn_worker()

    def send_request(self, request: Message) -> None:
        assert self._connection is not None
        self.pending_requests.append(request)
        self._connection.send_message(request)

    def receive_output(self, timeout: float) -> Message | None:
        """Return the reply to the oldest pending request, or None if it does not arrive within `timeout` seconds."""
        assert self._connection is not None
        message = self._connection.receive_message(timeout)
        if message is None:
            if self._start_deadline is not None and time.monotonic() > self._start_deadline:
                raise self._connection.create_error(f"did not reply within {START_TIMEOUT:g} s")
            return None
        if message.kind is MessageKind.REFUSED:
            raise WorkerError(f"the worker refused the settings: {message.fields['error']}")
        if message.kind is MessageKind.READY:
            self._start_deadline = None
            return None
        self.pending_requests.popleft()
        self._is_snapshot_stale = True
        return message

    def stop_worker(self) -> list[Message]:
        """Update the snapshot and end the worker. Return the replies to pending requests that the snapshot includes."""
        outputs = []
        try:
            if self._connection is not None and self._is_snapshot_stale:
                self._connection.send_message(Message(MessageKind.STOP))
                message = self._wait_for_message(self._connection, STOP_TIMEOUT)
                while message.kind is MessageKind.OUTPUT:
                    outputs.append(message)
                    self.pending_requests.popleft()
                    message = self._wait_for_message(self._connection, STOP_TIMEOUT)
                self.snapshot, self._is_snapshot_stale = message.fields, False
        finally:
            self.kill_worker()
        return outputs

    def kill_worker(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _spawn_worker(self) -> WorkerConnection:
        self._connection = connection = WorkerConnection(self._executable)
        self._start_deadline = time.monotonic() + START_TIMEOUT
        connection.send_message(Message(MessageKind.CONFIGURE, {**self._settings, **self.snapshot}))
        for request in self.pending_requests:
            connection.send_message(request)
        return connection

    @staticmethod
    def _wait_for_message(connection: WorkerConnection, timeout: float) -> Message:
        if (message := connection.receive_message(timeout)) is None:
            raise connection.create_error(f"did not reply within {timeout:g} s")
        return message
