"""BER, GMI and MER, accumulated block by block so that the decisions need not be stored."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.metrics.counting import ErrorCount, detect_rotations, estimate_ber, estimate_ser
from unsmear.metrics.information import compute_gmi, compute_mer_db
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.priors import estimate_probabilities
from unsmear.receiver.blocks import DecisionBlock
from unsmear.receiver.model import Model


@dataclass
class MetricsAccumulator:
    """Running sums over blocks. Of the `symbol_count` symbols added, `measured_count` are in the metrics."""

    constellation: Constellation
    counts_slips: bool
    symbol_count: int = 0
    measured_count: int = 0
    cycle_slips: int = 0
    _rotation: int = 0
    _symbol_counts: Array = field(default_factory=lambda: np.zeros(1, int))  # Of each scored point.
    _sums: dict[str, float] = field(default_factory=dict)
    _error_counts: list[ErrorCount] = field(default_factory=list)
    _offsets: dict[int, int] = field(default_factory=dict)  # From each count of measured symbols to the symbol's index.
    _segment_sums: dict[int | None, Counter[str]] = field(default_factory=dict)

    def add_block(self, block: DecisionBlock) -> None:
        self.symbol_count += len(block)
        if not block.is_measured:
            return
        detection, tx_symbols, points = block.detection, block.tx_symbols, self.constellation.points
        means = {"estimated_ber": estimate_ber(detection.llr, detection.bits)}
        if not block.is_truncated:  # Only the ratio of these two sums is used.
            ideal_points = np.take(points.astype(block.equalized.dtype), block.line_symbols)
            means["signal"] = np.mean(np.abs(ideal_points) ** 2, dtype=float)
            means["error"] = np.mean(np.abs(block.equalized - ideal_points) ** 2, dtype=float)
        if tx_symbols is not None:
            means["ngmi"] = compute_gmi(detection.llr, tx_symbols, self.constellation)[1]
            self._symbol_counts = self._symbol_counts + np.bincount(tx_symbols, minlength=len(points))
            means["error_probability"] = estimate_ser(detection.posterior)
            self._error_counts.append(
                ErrorCount.from_decisions(detection.symbols, tx_symbols, self.constellation, self.measured_count)
            )
            if self.counts_slips:
                rotations = np.append(
                    self._rotation, detect_rotations(detection.symbols, tx_symbols, self.constellation)
                )
                self.cycle_slips, self._rotation = (
                    self.cycle_slips + int(np.count_nonzero(np.diff(rotations))),
                    rotations[-1],
                )
        for name, mean in means.items():
            self._sums[name] = self._sums.get(name, 0.0) + float(mean) * len(block)
        sums = self._segment_sums.setdefault(block.segment_index, Counter())
        sums.update({name: float(mean) * len(block) for name, mean in means.items()}, count=len(block))
        if tx_symbols is not None:
            sums.update(bits=self._error_counts[-1].bit_count, bit_errors=self._error_counts[-1].bit_errors)
        self._offsets[self.measured_count] = self.symbol_count - len(block)
        self.measured_count += len(block)

    def compute_segment_metrics(self, segment_index: int) -> dict[str, Any]:
        """Return the main metrics of one segment. Those that none of its symbols enter are None."""
        sums = self._segment_sums.get(segment_index, Counter())
        count, bit_count = sums["count"], sums["bits"]
        return {
            "ber": sums["bit_errors"] / bit_count if bit_count else None,
            "bit_errors": sums["bit_errors"] if bit_count else None,
            "bits": bit_count or None,
            "estimated_ber": sums["estimated_ber"] / count if count else None,
            "mer_db": compute_mer_db(sums["signal"], sums["error"]) if sums["signal"] else None,
        }

    def compute_metrics(self) -> dict[str, Any]:
        """Return the metrics. Error counts need a reference."""
        means = {name: total / self.measured_count for name, total in self._sums.items()}
        error_metrics, mismatches = dict.fromkeys(("ber", "ber_interval", "bit_errors", "bits", "ser")), []
        if self._error_counts:
            error_count = ErrorCount.from_parts(self._error_counts)
            error_metrics.update(
                ber=error_count.ber, ber_interval=list(error_count.compute_confidence_interval()), ser=error_count.ser
            )
            error_metrics.update(bit_errors=error_count.bit_errors, bits=error_count.bit_count)
            mismatches = self._find_mismatches(error_count)
        return {
            **error_metrics,
            "gmi": self._compute_gmi(means["ngmi"]) if "ngmi" in means else None,
            "ngmi": means.get("ngmi"),
            "estimated_ber": means["estimated_ber"],
            "mer_db": compute_mer_db(means["signal"], means["error"]),
            "symbols": self.symbol_count,
            "mismatches": [
                [self._to_symbol_index(start), self._to_symbol_index(stop - 1) + 1] for start, stop in mismatches
            ],
        }

    def compute_ber_outside_mismatches(self) -> float | None:
        """Return the BER excluding the mismatched ranges, or None if they cover every scored symbol."""
        error_count = ErrorCount.from_parts(self._error_counts)
        return error_count.compute_ber_excluding(self._find_mismatches(error_count))

    def _compute_gmi(self, ngmi: float) -> float:
        """Return the GMI with the entropy of the scored symbols, which may be shaped where the model is not."""
        constellation = self.constellation
        if (probabilities := estimate_probabilities(constellation, self._symbol_counts)) is not None:
            constellation = constellation.with_probabilities(probabilities)
        return constellation.entropy - (1 - ngmi) * constellation.bits_per_symbol

    def _find_mismatches(self, error_count: ErrorCount) -> list[tuple[int, int]]:
        return error_count.find_mismatches(
            self._sums["error_probability"] / self.measured_count, len(self.constellation)
        )

    def _to_symbol_index(self, measured_index: int) -> int:
        start = max(start for start in self._offsets if start <= measured_index)
        return self._offsets[start] + measured_index - start


def compare_candidates(
    model: Model, detect_with_model: Callable[[Model], Iterable[DecisionBlock]], selected_metrics: MetricsAccumulator
) -> list[dict[str, Any]]:
    """Return a row of metrics for each of `model.rivals`. Model selection used none of these metrics."""
    rows = []
    for candidate in model.rivals:
        equalizer, accumulator = candidate.equalizer, selected_metrics
        if not candidate.is_selected:
            accumulator = MetricsAccumulator(selected_metrics.constellation, counts_slips=False)
            for block in detect_with_model(Model(equalizer, model.view)):
                accumulator.add_block(block)
        metrics = accumulator.compute_metrics()
        scores = {name: metrics[name] for name in ("ber", "ber_interval", "gmi", "estimated_ber")}
        rows.append({**candidate.to_summary(), "model": equalizer.describe(), **scores, **equalizer.cost._asdict()})
    return rows
