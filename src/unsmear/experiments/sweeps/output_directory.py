"""The output directory of a sweep: a database of all measured blocks, and the current table and curves."""

import itertools
import json
import logging
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, fields
from pathlib import Path

import numpy as np

from unsmear.core.atomic import open_atomic_writer, translate_write_errors
from unsmear.core.errors import InputError
from unsmear.experiments.sweeps.accumulator import Row
from unsmear.experiments.sweeps.blocks import KNOWN_CHANNEL, SweepPoint
from unsmear.experiments.sweeps.experiment import Experiment
from unsmear.formats.spreadsheet import format_csv_line
from unsmear.metrics.counting import ErrorCount
from unsmear.report.ber_curves import BERCurve, save_ber_curves

_DATABASE_FILE, _EXPERIMENT_FILE = "blocks.sqlite", "sweep.json"
_TABLE_FILE, _CURVES_FILE = "results.csv", "curves.png"
_LOCK_TIMEOUT_SECONDS = 1  # Short, because another sweep holds the database lock for its whole run.
# Existing databases fix the column names. `wrong` is the compressed symbol and bit error counts of each batch.
_SCHEMA = """CREATE TABLE IF NOT EXISTS blocks (
    point TEXT, number INTEGER, symbols INTEGER, bits INTEGER, first_batch INTEGER, burst_scatter REAL, wrong BLOB,
    PRIMARY KEY (point, number, symbols))"""


class OutputDirectory:
    """Blocks are keyed by every parameter that determines them, so a changed experiment reuses only matching ones."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._database = path, database

    def load_block(self, point: SweepPoint, index: int, symbol_count: int) -> ErrorCount | None:
        """Return the stored error count of block `index` of `point`, or None if there is none."""
        query = "SELECT bits, first_batch, burst_scatter, wrong FROM blocks WHERE point=? AND number=? AND symbols=?"
        if (row := self._database.execute(query, (point.key, index, symbol_count)).fetchone()) is None:
            return None
        bit_count, start_batch, burst_sum_of_squares, compressed = row
        symbol_errors, bit_errors = np.frombuffer(zlib.decompress(compressed), "<u2").reshape(2, -1)
        return ErrorCount(symbol_count, bit_count, start_batch, symbol_errors, bit_errors, burst_sum_of_squares)

    def save_blocks(self, counts: Sequence[tuple[SweepPoint, int, ErrorCount]]) -> None:
        """Store each (point, block index, error count) in a single transaction."""
        with self._database:
            for point, index, count in counts:
                compressed = zlib.compress(
                    np.array([count.batch_symbol_errors, count.batch_bit_errors], "<u2").tobytes(), 1
                )
                values = (
                    point.key,
                    index,
                    count.symbol_count,
                    count.bit_count,
                    count.start_batch,
                    count.burst_sum_of_squares,
                    compressed,
                )
                self._database.execute("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def record_experiment(self, experiment: Experiment, version: str) -> None:
        """Write `experiment` to sweep.json, after archiving the outputs of a different experiment in earlier-N/."""
        record = f"{json.dumps({'unsmear': version, **experiment.model_dump()}, indent=2, sort_keys=True)}\n".encode()
        if (self._path / _EXPERIMENT_FILE).is_file() and (self._path / _EXPERIMENT_FILE).read_bytes() == record:
            return
        # Move sweep.json last, so that after a kill the next run still archives the remaining outputs.
        if outputs := [
            self._path / name for name in (_TABLE_FILE, _CURVES_FILE, _EXPERIMENT_FILE) if (self._path / name).exists()
        ]:
            archive_directory = next(
                path for n in itertools.count(1) if not (path := self._path / f"earlier-{n}").exists()
            )
            archive_directory.mkdir()
            for output in outputs:
                output.rename(archive_directory / output.name)
            logging.getLogger("unsmear").warning(f"moved the results of another experiment to {archive_directory}")
        with open_atomic_writer(self._path / _EXPERIMENT_FILE) as file:
            file.write(record)

    def write_table(self, rows: Sequence[Row]) -> None:
        lines = map(format_csv_line, [[field.name for field in fields(Row)], *map(astuple, rows)])
        with open_atomic_writer(self._path / _TABLE_FILE) as file:
            file.write("".join(lines).encode())

    def save_curves(self, rows: Sequence[Row]) -> None:
        panels: dict[str, list[BERCurve]] = {row.link: [] for row in rows}
        for (link, equalizer), group in itertools.groupby(rows, lambda row: (row.link, row.equalizer)):
            points = [(row.snr_db, row.ber, row.ber_low, row.ber_high) for row in group if row.bits]
            panels[link].append(BERCurve(equalizer, points, is_bound=equalizer == KNOWN_CHANNEL))
        save_ber_curves(self._path / _CURVES_FILE, panels)


@contextmanager
def open_output_directory(path: Path) -> Iterator[OutputDirectory]:
    """Create `path` if necessary, and lock it against other sweeps until the context or the process exits."""
    try:
        with translate_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(path / _DATABASE_FILE, timeout=_LOCK_TIMEOUT_SECONDS)) as database:
                database.executescript(f"PRAGMA locking_mode=EXCLUSIVE; BEGIN EXCLUSIVE; {_SCHEMA}; COMMIT")
                yield OutputDirectory(path, database)
    except (sqlite3.Error, zlib.error) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise InputError(f"another sweep is running in {path}") from error
        raise InputError(f"cannot use {path / _DATABASE_FILE}: {error}") from error
