"""Batch mode of `unsmear equalize`."""

import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from unsmear.cli.options import escape_path_argument, scheduler_option, workers_option
from unsmear.core.errors import InputError, NoLockError

if TYPE_CHECKING:
    from unsmear.batch.table import BatchRow


_OPTIONS = (
    click.option("--manifest", metavar="FILE.csv", help="One row per capture: its file, options and variables."),
    click.option("--table", metavar="FILE", help="Save a batch's table, as .csv or .jsonl."),
    click.option("--plot", metavar="FILE", help="Plot a batch's BERs, as .png, .svg or .pdf."),
    click.option(
        "--against",
        metavar="VALUE",
        help="The x-axis of --plot: a manifest column, or a file name pattern such as 'rop{power}dBm'.",
    ),
    workers_option,
    scheduler_option,
)


def add_batch_options[Command: Callable[..., Any]](command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def format_command_line(capture: str, options: Mapping[str, Any]) -> str:
    """Return the shell-quoted command that processes `capture` alone with `options`."""
    arguments = ["unsmear", "equalize", escape_path_argument(capture)]
    for option in click.get_current_context().command.params:
        value = options.get(option.name or "")
        if value is not None and value is not False and value != option.default:
            text = f"{value:.15g}" if isinstance(value, float) else str(value)
            arguments += [option.opts[0]] if value is True else [option.opts[0], text]
    return shlex.join(arguments)


@dataclass(frozen=True)
class BatchOptions:
    """The values of the options that `add_batch_options` adds."""

    manifest: str | None
    table: str | None
    plot: str | None
    against: str | None
    workers: int | None
    scheduler: str | None

    def process_captures(self, captures: Sequence[str], options: Mapping[str, Any], as_json: bool) -> None:
        from unsmear.batch.entries import expand_captures, resolve_plot_variable
        from unsmear.batch.executors import open_executor
        from unsmear.batch.manifest import read_manifest
        from unsmear.batch.runner import check_table_destination, checkpoint_rows, run_batch
        from unsmear.batch.task import FileTask
        from unsmear.formats.destinations import check_destinations, check_suffix
        from unsmear.report.batch_plot import PLOT_SUFFIXES, save_ber_plot

        if bool(captures) == bool(self.manifest):
            raise InputError("give files or a --manifest, not both" if captures else "give a FILE to equalize")
        if self.plot and not self.against:
            raise InputError(
                "--plot needs --against: a manifest column, or a file name pattern such as 'rop{power}dBm'"
            )
        entries = (
            read_manifest(self.manifest, _create_converters(options)) if self.manifest else expand_captures(captures)
        )
        entries, plot_variable = resolve_plot_variable(entries, self.against) if self.against else (entries, "")
        workers = 1 if len(entries) == 1 and not self.scheduler else self.workers
        threads = {"threads": 1} if workers != 1 and options["threads"] is None else {}  # Avoid oversubscription.
        settings = [(entry.capture, entry.merge_options(options)) for entry in entries]
        tasks = [
            FileTask(capture, {**capture_options, **threads}, format_command_line(capture, capture_options))
            for capture, capture_options in settings
        ]
        check_destinations(
            [*filter(None, [self.table, self.plot]), *(path for task in tasks for path in task.output_paths)],
            [*filter(None, [self.manifest]), *(path for task in tasks for path in task.input_paths)],
        )
        if self.table is not None:
            check_table_destination(self.table)
        if self.plot is not None:
            check_suffix(self.plot, *PLOT_SUFFIXES)

        with open_executor(workers, self.scheduler) as executor:
            pending_rows = run_batch(
                entries, [task.to_absolute_paths() for task in tasks] if self.scheduler else tasks, executor
            )
            with closing(checkpoint_rows(pending_rows, self.table) if self.table else pending_rows) as saved_rows:
                rows = list(_print_rows(saved_rows, as_json))
        points = [
            (x, row.summary)
            for row in rows
            if row.summary and isinstance(x := row.values.get(plot_variable), int | float)
        ]
        if self.plot and points:
            save_ber_plot(points, plot_variable, self.plot)
        _raise_failures(rows)


def _create_converters(options: Iterable[str]) -> dict[str, Callable[[str], Any]]:
    """Return, for each of `options`, a function that parses a manifest cell as that command-line option."""
    context = click.get_current_context()

    def convert_cell(option: click.Parameter, text: str) -> Any:
        try:
            return option.type.convert(text, option, context)
        except click.BadParameter as error:
            raise InputError(error.format_message()) from error

    return {
        parameter.name: partial(convert_cell, parameter)
        for parameter in context.command.params
        if parameter.name and parameter.name in options
    }


def _print_rows(rows: Iterable[BatchRow], as_json: bool) -> Iterator[BatchRow]:
    for index, row in enumerate(rows):
        click.echo(row.to_json() if as_json else row.to_csv(include_header=not index), nl=False)
        if row.message:
            logging.getLogger("unsmear").warning(f"{row.capture}: {row.message}")
        yield row


def _raise_failures(rows: Sequence[BatchRow]) -> None:
    from unsmear.batch.table import NO_LOCK

    if failures := [row.status for row in rows if row.summary is None]:
        error_type = NoLockError if set(failures) == {NO_LOCK} else InputError
        raise error_type(f"{len(failures):,} of {len(rows):,} captures failed")
