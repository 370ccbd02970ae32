"""`unsmear info`."""

import json

import click

from unsmear.cli.options import format_option, json_option, sanitize_text
from unsmear.formats.filenames import split_source


@click.command()
@click.argument("capture", metavar="FILE[:NAME]")
@format_option
@json_option
def info(capture: str, format: str | None, as_json: bool) -> None:
    """List a file's signals: NAME, length, sample rate, value range, and estimated baud rate if detectable.

    NAME is a variable, a column header or a channel number. `iq` or A+B combines two as I and Q.
    """
    from unsmear.cli.listing import describe_catalog, format_listing
    from unsmear.formats.reading import log_warnings, open_catalog

    path, name = split_source(capture)
    rows, selection_note = describe_catalog(open_catalog(path, format=format), name)
    log_warnings(warning for row in rows for warning in row["warnings"])
    click.echo(json.dumps(rows, indent=2) if as_json else format_listing(rows))
    if selection_note:
        click.echo(sanitize_text(selection_note), err=True)
