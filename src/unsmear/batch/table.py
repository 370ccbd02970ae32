"""The result table of a batch, as CSV or JSON Lines."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unsmear.formats.spreadsheet import format_csv_line

OK, BAD_INPUT, NO_LOCK, FAILED = "ok", "bad input", "no lock", "failed"  # Values of the status column.
_METRICS = ("ber", "ber_low", "ber_high", "bit_errors", "bits", "ser", "gmi", "ngmi", "estimated_ber", "mer_db")
# The fixed CSV columns, which follow "file" and the entry's values.
COLUMNS = ("status", *_METRICS, "symbols", "kind", "clock_ppm", "carrier_offset", "message")


@dataclass(frozen=True)
class BatchRow:
    """The result for one capture. `message` is the error if `summary` is None, and otherwise the warnings."""

    capture: str
    values: Mapping[str, Any]
    status: str
    message: str
    summary: Mapping[str, Any] | None = None

    def to_json(self) -> str:
        fields = {"file": self.capture, "values": self.values, "status": self.status, "message": self.message}
        return json.dumps({**fields, **(self.summary or {})}) + "\n"

    def to_csv(self, include_header: bool = False) -> str:
        cells: dict[str, Any] = {"status": self.status, "message": self.message}
        if summary := self.summary:
            low, high = summary["ber_interval"] or (None, None)
            cells |= {**summary, **summary["sync"], "ber_low": low, "ber_high": high, "kind": summary["model"]["kind"]}
        header = format_csv_line(["file", *self.values, *COLUMNS]) if include_header else ""
        return header + format_csv_line([self.capture, *self.values.values(), *map(cells.get, COLUMNS)])
