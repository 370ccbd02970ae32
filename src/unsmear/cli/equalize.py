"""`unsmear equalize`."""

from dataclasses import astuple, fields
from typing import Any

import click

from unsmear.cli.batch import BatchOptions, add_batch_options, format_command_line
from unsmear.cli.options import Frequency, format_option, json_option, print_summary


@click.command()
@click.argument("captures", nargs=-1, metavar="FILE[:NAME]...")
@click.option(
    "--reference",
    metavar="FILE[:NAME]|PATTERN",
    help="Transmitted sequence, single or periodic: indices, bits, levels, prbs7 to prbs31, prbs13q, prbs31q or ssprq.",
)
@click.option("--preamble", metavar="FILE[:NAME]|HEX", help="The known start of each frame, or a short sync word.")
@click.option("--modulation", metavar="NAME", help="Such as nrz, pam4, qpsk or qam16.  [default: from the reference]")
@click.option("--sps", type=float, help="Nominal samples per symbol, any number from 1.  [default: 1]")
@click.option("--baud", type=Frequency(), help="Nominal symbol rate in Bd, instead of --sps.")
@click.option("--rate", type=Frequency(), help="Sample rate in Hz.  [default: from the file]")
@format_option
@click.option("--start", type=float, default=0, metavar="N", help="Zero-based index of the first sample to use.")
@click.option("--count", type=float, metavar="N", help="Number of samples to use.  [default: all]")
@click.option("--shift", type=Frequency(), default=0, metavar="HZ", help="Center frequency to shift to baseband.")
@click.option("--bandwidth", type=Frequency(), metavar="HZ", help="Two-sided bandwidth to keep around --shift.")
@click.option("--train", type=int, help="Symbols to train on; the rest are scored.  [default: 30%, at most 100,000]")
@click.option("--frame-length", type=int, help="Symbols in a frame, preamble included.  [default: to the next frame]")
@click.option(
    "--mapping",
    metavar="NAME",
    help="Bit mapping: gray, binary, sionna, gnuradio, aff3ct or dvb-s2.  [default: gray, or the reference's]",
)
@click.option("--precoding", is_flag=True, help="The PAM symbols were precoded by 1/(1+D).")
@click.option("--differential", is_flag=True, help="The PSK symbols are differentially encoded.")
@click.option("--equalizer", default="auto", show_default=True, metavar="NAME", help="Such as dfe:taps=31,feedback=3.")
@click.option("--max-cost", type=int, metavar="N", help="Maximum multiplications per symbol for --equalizer auto.")
@click.option("--compare", is_flag=True, help="Score every equalizer family at its best size.")
@click.option("--model", metavar="FILE", help="Apply a saved model without training.")
@click.option("--save-model", metavar="FILE", help="Save the trained model, for --model.")
@click.option("--threads", type=int, help="Maximum thread count.  [default: one per processor]")
@click.option("--out", metavar="FILE[:NAME]", help="Write the decisions to .npz, .mat, .csv, SigMF or raw.")
@click.option("--llr-convention", default="unsmear", metavar="TOOL", help="For --out: sionna, gnuradio or aff3ct.")
@click.option("--report", metavar="FILE.html", help="Write an HTML report with metrics and plots.")
@add_batch_options
@json_option
def equalize(captures: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Equalize a capture, and count its errors if there is a reference.

    NAME is a variable, a column header or a channel number. With no reference or preamble, equalization is blind.

    Multiple files, a wildcard or a manifest select batch mode, which prints one CSV or JSON row per capture. In batch
    paths, {file}, {folder} and {stem} expand to those of each capture, as in --reference '{file}:tx'.
    """
    from unsmear.batch.entries import is_batch
    from unsmear.batch.task import FileTask

    batch = BatchOptions(**{field.name: options.pop(field.name) for field in fields(BatchOptions)})
    if any(value is not None for value in astuple(batch)) or is_batch(captures, options):
        batch.process_captures(captures, options, as_json)
    else:
        print_summary(FileTask(captures[0], options, format_command_line(captures[0], options)).run(), as_json)
