"""Batch execution, with failures isolated per task, and checkpoints of the result table."""

import logging
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from unsmear.batch import table
from unsmear.batch.entries import BatchEntry
from unsmear.batch.table import BatchRow
from unsmear.batch.task import FileTask
from unsmear.core.atomic import open_atomic_writer
from unsmear.core.errors import InputError, NoLockError, UnsmearError
from unsmear.formats.destinations import check_suffix
from unsmear.formats.source import translate_read_errors

_TABLE_SUFFIXES = (".csv", ".jsonl", ".ndjson")  # The last two both select JSON Lines.
_CHECKPOINT_INTERVAL_SECONDS = 5  # Trades rows lost to a kill against the cost of rewriting the whole table.
_MAX_HEADER_BYTES = 2**16  # Bounds the read of an existing file that has no line breaks.


def run_batch(entries: Sequence[BatchEntry], tasks: Sequence[FileTask], executor: Executor) -> Generator[BatchRow]:
    """Yield a row per entry, in order, as soon as its task completes."""
    pending: deque[tuple[BatchEntry, Future[dict[str, Any]]]] = deque()
    for entry, task in zip(entries, tasks, strict=True):
        pending.append((entry, executor.submit(_run_capturing_warnings, task)))
        while pending and pending[0][1].done():
            yield _build_row(*pending.popleft())
    while pending:
        yield _build_row(*pending.popleft())


def check_table_destination(path: str) -> None:
    """Raise `InputError` unless `path` has a table suffix and is absent, empty or an earlier batch table.

    Captures are often CSV files too, and a shell expands `--table *.csv` so that the first one is the destination.
    """
    check_suffix(path, *_TABLE_SUFFIXES)
    if Path(path).exists():
        with translate_read_errors(Path(path)), open(path, "rb") as file:
            header = file.readline(_MAX_HEADER_BYTES)
        if header and not (b"file" in header and b"status" in header):
            raise InputError(f"cannot overwrite {path}: it is not a batch table")


def checkpoint_rows(rows: Iterable[BatchRow], path: str) -> Generator[BatchRow]:
    """Yield `rows` unchanged, and rewrite the table at `path` periodically and on exit, including on an interrupt."""
    completed_rows: list[BatchRow] = []
    next_checkpoint_time = 0.0
    try:
        for row in rows:
            completed_rows.append(row)
            if time.monotonic() >= next_checkpoint_time:
                _write_table(completed_rows, path)
                next_checkpoint_time = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS
            yield row
    finally:
        if completed_rows:
            _write_table(completed_rows, path)


def _write_table(rows: Sequence[BatchRow], path: str) -> None:
    with open_atomic_writer(path) as file:
        for index, row in enumerate(rows):
            file.write(
                (row.to_csv(include_header=not index) if path.lower().endswith(".csv") else row.to_json()).encode()
            )


def _run_capturing_warnings(task: FileTask) -> dict[str, Any]:
    """Run `task`, and move logged warnings (such as missing samples) from the worker log to its summary or error."""
    logger, thread_id, warnings = logging.getLogger("unsmear"), threading.get_ident(), list[str]()

    def capture_warning(record: logging.LogRecord) -> bool:
        if is_task_warning := record.thread == thread_id and record.levelno >= logging.WARNING:
            warnings.append(record.getMessage())
        return not is_task_warning

    logger.addFilter(capture_warning)
    try:
        summary = task.run()
    except UnsmearError as error:
        raise type(error)("; ".join([*warnings, str(error)])) from error
    finally:
        logger.removeFilter(capture_warning)
    return {**summary, "warnings": [*warnings, *summary["warnings"]]}


def _build_row(entry: BatchEntry, future: Future[dict[str, Any]]) -> BatchRow:
    if (error := future.exception()) is None:
        summary = future.result()
        return BatchRow(entry.capture, entry.values, table.OK, "; ".join(summary["warnings"]), summary)
    statuses = {NoLockError: table.NO_LOCK, InputError: table.BAD_INPUT}
    status = next((status for error_type, status in statuses.items() if isinstance(error, error_type)), table.FAILED)
    message = str(error) if isinstance(error, UnsmearError) else f"{type(error).__name__}: {error}"
    return BatchRow(entry.capture, entry.values, status, " ".join(message.split()))
