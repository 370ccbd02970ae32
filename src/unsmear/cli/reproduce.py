"""`unsmear reproduce`."""

from pathlib import Path

import click

from unsmear.cli.options import output_directory_option, seed_option

_MAX_DEFAULT_WORKERS = 4  # Processes. Each loads its own copy of the library, so more trade memory for speed.
_MAX_EFFORT = 1000  # A sanity limit on the trial count multiplier.


@click.command()
@output_directory_option
@click.option(
    "--effort",
    type=click.FloatRange(0, _MAX_EFFORT, min_open=True),
    default=1.0,
    show_default=True,
    help="Multiplier for the number of trials.",
)
@seed_option
@click.option("--workers", type=click.IntRange(1), help="Process count.  [default: one per processor, up to 4]")
def reproduce(out: Path, effort: float, seed: int, workers: int | None) -> None:
    """Run the two papers' experiments.

    Writes their figures, and a table that compares each claim with the reproduced result.
    """
    from unsmear.core.threads import resolve_thread_count
    from unsmear.experiments import papers

    for claim in papers.reproduce_papers(
        out, effort=effort, seed=seed, workers=workers or min(resolve_thread_count(None), _MAX_DEFAULT_WORKERS)
    ):
        click.echo(f"{claim.verdict.upper():<10} {claim.subject}: {claim.result}")
    click.echo(f"\nThe table, with trial counts and figures: {out / 'claims.md'}")
