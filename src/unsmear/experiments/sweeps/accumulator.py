"""The accumulated error count of one sweep point, and its stopping rule."""

import math
from dataclasses import dataclass
from typing import Any

from unsmear.experiments.sweeps.blocks import SweepPoint
from unsmear.experiments.sweeps.experiment import Experiment
from unsmear.metrics.counting import ErrorCount

_MAX_PENDING_BLOCKS = 256  # Per point. Limits both its parallelism and the work discarded when it stops.


@dataclass(frozen=True)
class Row:
    """A row of results.csv. `status` is the stopping criterion, "errors" or "budget"; or "unfinished" or "failed"."""

    link: str
    equalizer: str
    snr_db: float
    bits: int
    bit_errors: int
    ber: float
    ber_low: float
    ber_high: float
    ser: float
    blocks: int
    status: str
    message: str


class PointAccumulator:
    """Accumulates blocks in index order, whatever their completion order, so counts do not depend on the workers."""

    def __init__(self, experiment: Experiment, label: str, bits_per_symbol: int, point: SweepPoint) -> None:
        self.label, self.point, self._experiment = label, point, experiment
        self._max_symbols = max(experiment.max_bits // bits_per_symbol, 1)
        self._max_blocks = -(-self._max_symbols // point.block)
        self._block_counts: list[ErrorCount] = []
        self._out_of_order: dict[int, ErrorCount | str] = {}
        self._bit_errors = self._requested_count = 0
        self._failure_message: str | None = None
        self._row: Row | None = None

    @property
    def status(self) -> str:
        if self._bit_errors >= self._experiment.min_errors and len(self._block_counts) >= self._experiment.min_blocks:
            return "errors"
        if len(self._block_counts) == self._max_blocks:
            return "budget"
        return "unfinished" if self._failure_message is None else "failed"

    @property
    def is_unfinished(self) -> bool:
        return self.status == "unfinished"

    def request_block(self) -> tuple[int, int] | None:
        """Return the index and symbol count of the next block to submit, or None if no more are likely to be needed.

        Beyond `min_blocks`, pending blocks never outnumber completed ones, which limits wasted work when a point stops.
        """
        completed_count, experiment = len(self._block_counts), self._experiment
        estimated_count = (
            math.ceil(completed_count * experiment.min_errors / self._bit_errors)
            if self._bit_errors
            else 2 * completed_count
        )
        target_count = max(min(estimated_count, 2 * completed_count), completed_count + 1, experiment.min_blocks)
        if not self.is_unfinished or self._requested_count >= min(
            target_count, completed_count + _MAX_PENDING_BLOCKS, self._max_blocks
        ):
            return None
        index, self._requested_count = self._requested_count, self._requested_count + 1
        return index, min(self.point.block, self._max_symbols - index * self.point.block)

    def add_block(self, index: int, result: ErrorCount | str) -> None:
        """Add the `result` of block `index`: its error count, or an error message."""
        self._out_of_order[index] = result
        while self.is_unfinished and len(self._block_counts) in self._out_of_order:
            result, self._row = self._out_of_order.pop(len(self._block_counts)), None
            if isinstance(result, str):
                self._failure_message = result
            else:
                self._block_counts.append(result)
                self._bit_errors += result.bit_errors

    @property
    def row(self) -> Row:
        if self._row is None:
            metrics: tuple[Any, ...] = (0, 0, *[math.nan] * 4)
            if self._block_counts:
                count = ErrorCount.from_parts(self._block_counts)
                metrics = (
                    count.bit_count,
                    count.bit_errors,
                    count.ber,
                    *count.compute_confidence_interval(),
                    count.ser,
                )
            status_fields = len(self._block_counts), self.status, self._failure_message or ""
            self._row = Row(self.label, self.point.equalizer, self.point.snr_db, *(metrics + status_fields))
        return self._row
