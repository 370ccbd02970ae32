"""Logging of `Detection.lock_losses`, which a caller that reports them itself can suppress."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from unsmear.modulation.detection import Detection

_is_enabled = ContextVar("lock_warnings", default=True)


def log_lock_losses(detection: Detection, start: int) -> None:
    """Log a warning for each loss of lock in `detection`, which begins at symbol `start` of its stream."""
    for index in detection.lock_losses if _is_enabled.get() else ():
        logging.getLogger("unsmear").warning(f"lost lock before symbol {start + index:,}; known symbols restore it")


@contextmanager
def suppress_lock_warnings() -> Iterator[None]:
    """Disable `log_lock_losses` in this thread, within the block."""
    with _is_enabled.set(False):
        yield
