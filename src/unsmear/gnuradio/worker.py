"""The worker process: serves one block over standard input and output.

Requests run on a second thread, so that the main thread sees a STOP message or the client's exit even during a fit.
"""

import logging
import os
import queue
import select
import sys
import threading
import traceback
from typing import NoReturn

from unsmear.core.errors import UnsmearError
from unsmear.gnuradio.client.unsmear_gnuradio.protocol import Message, MessageKind, MessageReader, encode_message
from unsmear.gnuradio.session import ReceiverSession, Session, create_session

# Seconds between checks of the parent's PID. End of file is not enough: a fork of the client keeps the pipe open.
PARENT_POLL_INTERVAL = 0.25


def run_worker() -> NoReturn:
    """Serve the client, and then exit without waiting for a request that is still running."""
    try:
        _Worker().serve_client()
    except EOFError, BrokenPipeError:
        pass  # The client has exited.
    except Exception:
        _exit_with_traceback()
    os._exit(0)


def _exit_with_traceback() -> NoReturn:
    traceback.print_exc()  # The client reports the last line of standard error.
    sys.stderr.flush()
    os._exit(1)


class _Worker(logging.Handler):
    """It is also the process's only log handler, which forwards warnings to the client."""

    _checkpoint: Session  # The state after the last reply that was sent.

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._parent_pid = os.getppid()
        self._reader = MessageReader(sys.stdin.fileno())
        os.set_blocking(sys.stdin.fileno(), False)
        self._output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Other output must not corrupt the protocol.
        self._output_lock = threading.RLock()
        self._requests = queue.SimpleQueue[Message]()
        logging.getLogger("unsmear").handlers.clear()
        logging.getLogger().addHandler(self)
        logging.captureWarnings(True)

    def handle(self, record: logging.LogRecord) -> bool:
        # Not `emit`, which runs under the handler's own lock and could deadlock against `_output_lock`.
        self._send_message(Message(MessageKind.LOG, {"level": record.levelno, "text": record.getMessage()}))
        return True

    def serve_client(self) -> None:
        self._send_message(Message(MessageKind.HELLO))
        try:
            session = create_session(self._receive_message().fields)
        except UnsmearError as error:
            self._send_message(Message(MessageKind.REFUSED, {"error": str(error)}))
            return
        self._checkpoint = session.copy_state()
        fields = {
            "input_dtype": session.input_dtype,
            "output_dtype": session.output_dtype,
            "is_resumable": not isinstance(session, ReceiverSession),
        }
        self._send_message(Message(MessageKind.READY, fields | session.create_snapshot()))
        threading.Thread(target=self._process_requests, args=[session], daemon=True).start()
        while (message := self._receive_message()).kind is MessageKind.PROCESS:
            self._requests.put(message)
        self._output_lock.acquire()  # Never released: no OUTPUT may follow the snapshot.
        self._send_message(Message(MessageKind.SNAPSHOT, self._checkpoint.create_snapshot()))

    def _process_requests(self, session: Session) -> None:
        try:
            while True:
                reply = session.process_request(self._requests.get())
                with self._output_lock:  # The checkpoint must match the replies that the client has.
                    self._send_message(reply)
                    self._checkpoint = session.copy_state()
        except Exception:
            _exit_with_traceback()

    def _receive_message(self) -> Message:
        while (message := self._reader.read_message()) is None:
            select.select([sys.stdin], [], [], PARENT_POLL_INTERVAL)
            if os.getppid() != self._parent_pid:
                raise EOFError
        return message

    def _send_message(self, message: Message) -> None:
        with self._output_lock:
            self._output.writelines(encode_message(message))
            self._output.flush()
