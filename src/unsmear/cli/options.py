"""Options and output formatting shared by the subcommands."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from unsmear.report.summary import format_summary

json_option = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
format_option = click.option(
    "--format", metavar="TYPE", help="Such as ci16_le, cu8, f32 or text.  [default: from the file name]"
)
seed_option = click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="Seed for the symbols and noise."
)
output_directory_option = click.option(
    "--out", required=True, type=click.Path(path_type=Path), metavar="DIRECTORY", help="Output directory."
)
workers_option = click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Local process count.  [default: one per processor]"
)
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead, such as tcp://127.0.0.1:8786."
)


class Frequency(click.types.FloatParamType):
    """A number with an optional SI prefix and unit: 2.4M, 250kHz, 26.5625GBd."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        # Lowercase m is rejected because it is used for both milli and mega.
        match = re.fullmatch(r"(.*?)\s*([kKMGT]?)(?i:hz|bd|baud|sa?/s|sps)?", str(value).strip(), re.DOTALL)
        assert match
        number, prefix = match.groups()
        try:
            return float(f"{number}e{3 * ' KMGT'.index(prefix.upper())}" if prefix else number)
        except ValueError:
            self.fail(f"{value!r} is not a number such as 2.4e6, 2.4M or 2.4MHz.", param, ctx)


def escape_path_argument(path: str) -> str:
    """Return `path` in a form that a command cannot parse as an option."""
    return f"./{path}" if path.startswith("-") else path


def sanitize_text(text: str) -> str:
    """Return `text` as one line without control characters, so that a file cannot inject terminal escapes."""
    return "".join(filter(str.isprintable, " ".join(text.split())))


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Return `rows` as aligned columns. `alignments` has a < or a > for each column."""
    cells = [list(map(sanitize_text, row)) for row in rows]
    format_specs = [
        f"{alignment}{max(map(len, column))}"
        for alignment, column in zip(alignments, zip(*cells, strict=True), strict=True)
    ]
    return "\n".join("  ".join(map(format, row, format_specs, strict=False)).rstrip() for row in cells)


def print_summary(summary: dict[str, Any], as_json: bool) -> None:
    for warning in summary["warnings"]:
        logging.getLogger("unsmear").warning(warning)
    click.echo(json.dumps(summary, indent=2) if as_json else format_summary(summary))
