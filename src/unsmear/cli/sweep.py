"""`unsmear sweep`."""

from pathlib import Path

import click

import unsmear as us
from unsmear.cli.options import format_table, output_directory_option, scheduler_option, workers_option


@click.command()
@click.argument("experiment", type=click.Path(path_type=Path), metavar="EXPERIMENT.toml")
@output_directory_option
@workers_option
@scheduler_option
def sweep(experiment: Path, out: Path, workers: int | None, scheduler: str | None) -> None:
    """Measure BER curves for each combination of link, equalizer and SNR.

    Writes results.csv and curves.png. Progress is checkpointed, so the same command resumes after an interruption.
    """
    from unsmear.batch.executors import open_executor
    from unsmear.experiments.sweeps import Experiment, run_sweep

    config = Experiment.read(experiment)
    with open_executor(workers, scheduler) as executor:
        rows = run_sweep(config, out, executor)
    cells = [("Link", "Equalizer", "SNR, dB", "BER", "95% interval", "Errors", "Bits")]
    for row in (row for row in rows if row.bits):
        metrics = f"{row.ber:.2e}", f"{row.ber_low:.2e} to {row.ber_high:.2e}", f"{row.bit_errors:,}", f"{row.bits:,}"
        cells.append((row.link, row.equalizer, f"{row.snr_db:g}", *metrics))
    click.echo(format_table(cells, "<<>>>>>"))
    click.echo(f"\nThe table: {out / 'results.csv'}\nThe curves: {out / 'curves.png'}")
    if failure_count := sum(row.status == "failed" for row in rows):
        raise us.InputError(
            f"{failure_count} of {len(rows)} points failed; the warnings and results.csv give the causes"
        )
