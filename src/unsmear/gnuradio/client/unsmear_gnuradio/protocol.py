"""The wire protocol between the block and its worker, imported by both.

A message is a prefix (magic, protocol version, header length), a JSON header, and the raw bytes of each array that
the header lists. The prefix is the same in every version, so that a mismatch can be reported.
"""

import enum
import json
import os
import struct
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

PROTOCOL_VERSION = 2  # Increment it with any change to the messages or their fields.
# Starts every message, so that other output on the pipe is detected.
MAGIC = b"UNSMEAR\0"
PREFIX = struct.Struct("<8sII")


class MessageKind(enum.Enum):
    """Each PROCESS message gets one OUTPUT, in order. The client may send the next before the reply."""

    HELLO = "hello"  # Worker, before it reads anything: its prefix gives the worker's version.
    CONFIGURE = "configure"  # Client: the block's settings, and the fields of the last SNAPSHOT.
    READY = "ready"  # Worker: input_dtype, output_dtype, is_resumable, and the fields of a SNAPSHOT.
    REFUSED = "refused"  # Worker, instead of READY: error.
    PROCESS = "process"  # Client: samples, sample_index, tag_offsets, is_final.
    OUTPUT = "output"  # Worker: items, tag_offsets, error.
    LOG = "log"  # Worker, at any time: level, text.
    STOP = "stop"  # Client.
    SNAPSHOT = "snapshot"  # Worker, before it exits: the state after its last OUTPUT, with model_file or save_error.


class ProtocolError(Exception):
    """The other process does not use this version of the protocol."""


@dataclass(frozen=True)
class Message:
    """Each value in `fields` is a JSON value, or a NumPy array that holds no objects."""

    kind: MessageKind
    fields: dict[str, Any] = field(default_factory=dict)


def encode_message(message: Message) -> list[memoryview]:
    """Return the buffers to write, in order. Contiguous arrays are not copied."""
    arrays = {name: value for name, value in message.fields.items() if isinstance(value, np.ndarray)}
    values = {name: value for name, value in message.fields.items() if name not in arrays}
    layouts = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
    header = json.dumps({"kind": message.kind.value, "values": values, "arrays": layouts}).encode()
    payloads = [array.ravel().view(np.uint8).data for array in arrays.values() if array.nbytes]
    return [memoryview(PREFIX.pack(MAGIC, PROTOCOL_VERSION, len(header)) + header), *payloads]


class MessageReader:
    """Reads messages from a non-blocking file descriptor, each array directly into its final buffer."""

    _unfilled: memoryview  # The part of the current buffer that has not arrived.

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._start_message()

    def read_message(self) -> Message | None:
        """Return the next message, or None if it has not fully arrived. Raise `EOFError` if the pipe is closed."""
        while True:
            while len(self._unfilled):
                try:
                    byte_count = os.readv(self._descriptor, [self._unfilled])
                except BlockingIOError:
                    return None
                if not byte_count:
                    raise EOFError
                self._unfilled = self._unfilled[byte_count:]
            try:
                self._unfilled = next(self._decoder)
            except StopIteration as completion:
                message: Message = completion.value
                self._start_message()
                return message

    def _start_message(self) -> None:
        self._decoder = _decode_message()
        self._unfilled = next(self._decoder)


def _decode_message() -> Generator[memoryview, None, Message]:
    """Yield each buffer for the caller to fill, and return the message."""
    yield memoryview(prefix := bytearray(PREFIX.size))
    magic, version, header_length = PREFIX.unpack(prefix)
    if magic != MAGIC:
        raise ProtocolError(f"wrote {bytes(prefix)!r}, which is not the unsmear protocol")
    if version != PROTOCOL_VERSION:
        raise ProtocolError(
            f"uses protocol version {version}, expected {PROTOCOL_VERSION}: set PYTHONPATH to the output of "
            "`python -m unsmear.gnuradio` from the same installation as the worker"
        )
    yield memoryview(header_bytes := bytearray(header_length))
    header = json.loads(header_bytes)
    fields = header["values"]
    for name, (dtype, shape) in header["arrays"].items():
        fields[name] = array = np.empty(shape, dtype)
        yield array.reshape(-1).view(np.uint8).data
    return Message(MessageKind(header["kind"]), fields)
