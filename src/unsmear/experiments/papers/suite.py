"""The experiment suite: runs every experiment, and writes the figures and the claims table."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import asdict, astuple
from itertools import repeat
from operator import call
from pathlib import Path

from unsmear.batch.executors import open_executor
from unsmear.core import validation
from unsmear.core.atomic import group_atomic_writes, open_atomic_writer, translate_write_errors
from unsmear.experiments.papers import (
    blind,
    feedback,
    large_sample,
    memory_growth,
    oppl_curves,
    order_cost,
    order_rules,
    sign_change,
    subspace,
    well_formedness,
)
from unsmear.experiments.papers.results import Claim, ExperimentResult, TrialConfig

# In the order of the sections of claims.md.
EXPERIMENTS = {
    "OPPL curves": oppl_curves.run_experiment,
    "order rules": order_rules.run_experiment,
    "too low an order": order_cost.run_experiment,
    "mixture against network": memory_growth.run_experiment,
    "likelihood against subspace": subspace.run_experiment,
    "sign change": sign_change.run_experiment,
    "well-formedness": well_formedness.run_experiment,
    "large samples": large_sample.run_experiment,
    "decision feedback": feedback.run_experiment,
    "blind learning": blind.run_experiment,
}
_SLOWEST_EXPERIMENTS = ("order rules", "blind learning")  # Submitted first, to balance the load across workers.
_MAX_EFFORT = 1000  # A sanity limit on the factor on trial counts.
_MAX_SEED = 2**53  # Every integer up to this is exact as a float64.


def reproduce_papers(
    output_directory: str | os.PathLike[str], *, effort: float = 1.0, seed: int = 0, workers: int = 1
) -> list[Claim]:
    """Write a PNG per figure, `claims.md` and `claims.json`, and return the claims. `effort` scales the trial counts.

    The results do not depend on `workers`, which is the number of spawned processes if above 1.
    """
    config = TrialConfig(
        validation.validate_float(effort, "effort", 0, _MAX_EFFORT),
        validation.validate_integer(seed, "seed", 0, _MAX_SEED),
    )
    directory, results, logger = Path(output_directory), {}, logging.getLogger("unsmear")
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    names = sorted(EXPERIMENTS, key=lambda name: name not in _SLOWEST_EXPERIMENTS)
    logger.info(f"running {len(names)} experiments", extra={"long": True})
    with open_executor(workers) as executor:
        for name, result in zip(names, executor.map(call, map(EXPERIMENTS.get, names), repeat(config)), strict=True):
            results[name] = result
            logger.info(f"{len(results)} of {len(names)} done: {name}")
    sections = [results[name] for name in EXPERIMENTS]
    rows = [{"section": section.title, **asdict(claim)} for section in sections for claim in section.claims]
    text_by_filename = {
        "claims.md": "\n".join(_format_markdown(sections, config)),
        "claims.json": json.dumps(rows, indent=2),
    }
    with group_atomic_writes():  # The table and the figures must come from the same run.
        for stem, chart in (item for section in sections for item in section.charts.items()):
            chart.save(directory / f"{stem}.png")
        for name, text in text_by_filename.items():
            with open_atomic_writer(directory / name) as file:
                file.write(f"{text}\n".encode())
    return [claim for section in sections for claim in section.claims]


def _format_markdown(sections: list[ExperimentResult], config: TrialConfig) -> Iterator[str]:
    yield "# The papers' claims beside unsmear's results\n"
    yield f"From `unsmear reproduce --effort {config.effort:g} --seed {config.seed}`."
    yield "SNR is the variance of the noiseless output over that of the noise."
    for section in sections:
        yield f"\n## {section.title}\n\n{section.method}\n"
        yield "| Case | Claim | Result | Trials | Verdict |\n|---|---|---|---|---|"
        yield from (f"| {' | '.join(astuple(claim))} |" for claim in section.claims)
        yield from (f"\n![{chart.title}]({stem}.png)" for stem, chart in section.charts.items())
