"""One worker process and its pipes. No call blocks for longer than its timeout, whatever the worker does."""

import fcntl
import logging
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections import deque
from contextlib import suppress

from .protocol import Message, MessageKind, MessageReader, ProtocolError, encode_message

PIPE_SIZE = 2**20  # Bytes: the most that Linux grants by default. Smaller pipes need more context switches.
EXIT_TIMEOUT = 1.0  # Seconds for a worker that has closed its pipe to report an exit status.
EXIT_POLL_INTERVAL = 0.1  # Seconds. A child of the worker can hold the pipe open after the worker exits.
STDERR_TAIL_SIZE = 4096  # Bytes: enough for the last line, which names the cause of an exit.
# They describe GNU Radio's interpreter, and would make the worker's import the wrong NumPy or standard library.
REMOVED_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONPLATLIBDIR")


class WorkerError(RuntimeError):
    """The worker process could not start, exited, or does not use this client's protocol."""


def find_executable(worker: str) -> str:
    """Return the absolute path of `worker`, which is a path or the name of a command on PATH."""
    path = shutil.which(os.path.expanduser(worker))
    if path is None:
        raise WorkerError(
            f"cannot start the worker: {worker!r} is not an executable file or a command on PATH; "
            "put unsmear on PATH, or give its path as `worker`"
        )
    return os.path.abspath(path)


class WorkerConnection:
    """Starts the worker. The caller must call `close`."""

    def __init__(self, executable: str) -> None:
        self._executable = executable
        try:
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  (`close` closes it.)
            self._process = subprocess.Popen(
                [executable, "gnuradio-worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                bufsize=0,
                env={name: value for name, value in os.environ.items() if name not in REMOVED_VARIABLES},
                start_new_session=True,  # Ctrl-C goes to the flowgraph alone, which then stops the worker.
            )
        except OSError as error:
            raise WorkerError(f"cannot start the worker {executable}: {error.strerror}") from None
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._request_pipe, self._reply_pipe = self._process.stdin, self._process.stdout
        for pipe in (self._request_pipe, self._reply_pipe):
            os.set_blocking(pipe.fileno(), False)
            with suppress(AttributeError, OSError):  # Only Linux has it, and it limits each user's total.
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        self._reader = MessageReader(self._reply_pipe.fileno())
        self._unsent = deque[memoryview]()

    def send_message(self, message: Message) -> None:
        """Write what the pipe accepts; `receive_message` writes the rest, so the arrays must not change until then."""
        self._unsent.extend(encode_message(message))
        self._write_unsent()

    def receive_message(self, timeout: float) -> Message | None:
        """Return the next message, or None after `timeout` seconds. LOG messages go to the "unsmear" logger."""
        deadline = time.monotonic() + timeout
        while True:
            has_exited = self._process.poll() is not None  # Before reading, so that its last message is not lost.
            self._write_unsent()
            if (message := self._read_message()) is not None:
                return message
            if has_exited:
                raise self._create_exit_error()
            if (remaining := deadline - time.monotonic()) <= 0:
                return None
            poller = select.poll()
            poller.register(self._reply_pipe, select.POLLIN)
            if self._unsent:
                poller.register(self._request_pipe, select.POLLOUT)
            poller.poll(1000 * min(remaining, EXIT_POLL_INTERVAL))

    def create_error(self, description: str) -> WorkerError:
        return WorkerError(f"the worker {self._executable} {description}")

    def close(self) -> None:
        """Kill and reap the worker. It holds nothing that needs an orderly exit."""
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # The group, since `worker` may be a wrapper script.
        self._process.wait()
        for file in (self._request_pipe, self._reply_pipe, self._stderr):
            file.close()

    def _write_unsent(self) -> None:
        while self._unsent:
            try:
                byte_count = os.write(self._request_pipe.fileno(), self._unsent[0])
            except BlockingIOError:
                return
            except BrokenPipeError:  # The next read reports the exit, after any message that explains it.
                self._unsent.clear()
                return
            if remainder := self._unsent.popleft()[byte_count:]:
                self._unsent.appendleft(remainder)

    def _read_message(self) -> Message | None:
        try:
            while (message := self._reader.read_message()) is not None:
                if message.kind is MessageKind.LOG:
                    logging.getLogger("unsmear").log(message.fields["level"], message.fields["text"])
                elif message.kind is not MessageKind.HELLO:
                    return message
        except EOFError:
            raise self._create_exit_error() from None
        except ProtocolError as error:
            raise self.create_error(str(error)) from None
        return None

    def _create_exit_error(self) -> WorkerError:
        try:
            status = self._process.wait(EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            return self.create_error("closed its standard output")
        if status < 0:
            return self.create_error(f"was killed by signal {-status} ({signal.strsignal(-status)})")
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - STDERR_TAIL_SIZE))
        last_lines = self._stderr.read().decode(errors="replace").strip().splitlines()[-1:]
        return self.create_error(": ".join([f"exited with status {status}", *last_lines]))
