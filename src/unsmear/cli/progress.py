"""Logging to standard error: warnings always, and progress messages after a delay."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from unsmear.cli.options import sanitize_text

_PROGRESS_DELAY = 2.0  # Seconds before progress is shown, so that short runs print none.


class _StderrHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._progress_start_time = time.time() + _PROGRESS_DELAY

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"warning: {sanitize_text(record.getMessage())}", file=sys.stderr)
        elif record.created > self._progress_start_time or getattr(record, "long", False):
            print(f"{record.getMessage()} ...", file=sys.stderr)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("unsmear"), _StderrHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
