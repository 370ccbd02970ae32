"""The configuration and result types shared by the experiments."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from unsmear.report.line_charts import Chart

_MIN_TRIAL_COUNT = 2  # A standard deviation needs two trials, however small `effort` is.
_SEED_LIMIT = 2**48  # Exclusive. Makes collisions between trials negligible, and leaves headroom for offsets.


@dataclass(frozen=True)
class TrialConfig:
    """Monte Carlo settings. `effort` scales every trial count."""

    effort: float = 1.0
    seed: int = 0

    def generate_seeds(self, trial_count: int, case: object) -> list[int]:
        """Return `trial_count` × `effort` seeds. Different values of `case` give independent seeds."""
        rng = np.random.default_rng([self.seed, zlib.crc32(str(case).encode())])
        return [
            int(seed)
            for seed in rng.integers(_SEED_LIMIT, size=max(round(trial_count * self.effort), _MIN_TRIAL_COUNT))
        ]


@dataclass(frozen=True)
class Claim:
    """A row of the claims table. The field names are the keys of claims.json.

    `verdict` is "agrees" or "disagrees" for a paper's claim, "met" or "missed" for an unsmear target, or "measured".
    """

    subject: str
    claim: str
    result: str
    trials: str
    verdict: str = "measured"


@dataclass(frozen=True)
class ExperimentResult:
    """A section of claims.md. The keys of `charts` are filenames without the extension."""

    title: str
    method: str
    claims: list[Claim]
    charts: dict[str, Chart] = field(default_factory=dict)


def get_paper_verdict(is_satisfied: object) -> str:
    return "agrees" if is_satisfied else "disagrees"


def get_target_verdict(is_satisfied: object) -> str:
    return "met" if is_satisfied else "missed"


def format_values(values: Iterable[object], format_spec: str = "") -> str:
    return " / ".join(format(value, format_spec) for value in values)


def compute_ratio(value: float, baseline: float) -> float:
    """Return `value` / `baseline` for error rates or counts, with x / 0 = inf and 0 / 0 = 1."""
    return value / baseline if baseline else np.inf if value else 1.0
