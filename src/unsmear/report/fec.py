"""Comparison of a BER with forward error correction (FEC) thresholds."""

from dataclasses import dataclass
from typing import Any

# The conventional pre-FEC BER limits of KP4 Reed-Solomon FEC, and of hard-decision FEC with 7% overhead.
FEC_THRESHOLDS = {"KP4": 2.4e-4, "7% FEC": 3.8e-3}


@dataclass(frozen=True)
class FECVerdict:
    """The comparison with one threshold. `is_below` refers to the point estimate of the BER.

    `outcome` is "pass" or "fail" if the whole confidence interval is on one side of `threshold`, "undecided" if it
    contains `threshold`, and "estimate" if there is no reference.
    """

    code: str
    threshold: float
    outcome: str
    is_below: bool


def evaluate_fec_thresholds(summary: dict[str, Any]) -> list[FECVerdict]:
    if summary["ber"] is None:
        return [
            FECVerdict(code, threshold, "estimate", summary["estimated_ber"] < threshold)
            for code, threshold in FEC_THRESHOLDS.items()
        ]
    low, high = summary["ber_interval"]
    return [
        FECVerdict(
            code,
            threshold,
            "pass" if high < threshold else "fail" if low > threshold else "undecided",
            summary["ber"] < threshold,
        )
        for code, threshold in FEC_THRESHOLDS.items()
    ]


def format_scientific(value: float, digits: int = 1) -> str:
    """Format `value` with `digits` decimals and an unpadded exponent, such as 2.4e-4."""
    mantissa, exponent = f"{value:.{digits}e}".split("e")
    return f"{mantissa}e{int(exponent)}" if value else "0"
