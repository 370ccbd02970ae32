"""`unsmear simulate`."""

import shlex
import tomllib
from pathlib import Path
from typing import Any

import click

import unsmear as us
from unsmear.cli.options import Frequency, escape_path_argument, seed_option

_MULTI_ARRAY_SUFFIXES = (".npz", ".mat")  # Formats that store the samples and the symbols in one file.
_MIN_BAUD, _MAX_BAUD = 1e-3, 1e15  # Sanity limits, in symbols per second.


@click.command()
@click.argument("link", default="ssmf", metavar="[LINK]")
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="FILE", help="SigMF, .npz or .mat.")
@click.option("--symbols", type=float, default=100_000, metavar="N", help="Symbol count.  [default: 100,000]")
@click.option("--snr", type=float, metavar="DB", help="[default: 20, or an optical link's own noise]")
@click.option("--modulation", metavar="NAME", help="Such as nrz, pam4 or qam16.  [default: depends on LINK]")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="A link setting, such as taps=[1,0.5].")
@click.option("--baud", type=Frequency(), help="Symbol rate in Bd, to record a sample rate in the file.")
@seed_option
def simulate(
    link: str,
    out: Path,
    symbols: float,
    snr: float | None,
    modulation: str | None,
    settings: tuple[str, ...],
    baud: float | None,
    seed: int,
) -> None:
    """Write a simulated capture and its transmitted symbols, and print the command that equalizes it.

    LINK is awgn, fir, nmp, backplane, lcd, ssmf (the default), saleh, rapp, rayleigh or drifting.
    """
    from unsmear.channels.link import MAX_SYMBOL_COUNT
    from unsmear.channels.registry import create_link
    from unsmear.core import validation
    from unsmear.core.atomic import group_atomic_writes
    from unsmear.formats.destinations import check_destinations, check_suffix
    from unsmear.formats.filenames import SIGMF_ARCHIVE, SIGMF_DATA, SIGMF_META
    from unsmear.formats.writing import check_output_size, write_arrays

    check_suffix(out, *_MULTI_ARRAY_SUFFIXES, SIGMF_META, SIGMF_DATA, SIGMF_ARCHIVE)
    check_destinations([out], [])
    link_settings = dict(map(_parse_setting, settings)) | ({} if modulation is None else {"modulation": modulation})
    channel, symbol_count = (
        create_link(link, snr, link_settings),
        validation.validate_integer(symbols, "--symbols", 1, MAX_SYMBOL_COUNT),
    )
    rate = None if baud is None else validation.validate_float(baud, "--baud", _MIN_BAUD, _MAX_BAUD) * channel.sps
    samples, tx_symbols = channel.simulate(1)
    check_output_size(out, {"samples": samples.nbytes * symbol_count, "sent": tx_symbols.nbytes * symbol_count})

    samples, tx_symbols = channel.simulate(symbol_count, seed=seed)
    if out.suffix.lower() in _MULTI_ARRAY_SUFFIXES:
        metadata: dict[str, Any] = {
            "sps": channel.sps,
            "points": channel.constellation.points,
            **({"rate": rate} if rate else {}),
        }
        write_arrays(out, {**metadata, "samples": samples, "sent": tx_symbols})
        output_names = f"{out}:samples", f"{out}:sent"
    else:  # A SigMF recording stores one signal.
        output_names = str(out), str(out.with_stem(f"{out.stem}-sent"))
        with group_atomic_writes():
            write_arrays(output_names[0], {"samples": samples}, rate=rate)
            write_arrays(output_names[1], {"sent": tx_symbols}, rate=baud)
    options = ["--reference", output_names[1], "--modulation", channel.constellation.name, "--sps", str(channel.sps)]
    click.echo(shlex.join(["unsmear", "equalize", escape_path_argument(output_names[0]), *options]))


def _parse_setting(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. VALUE is TOML, as in an experiment file, except that strings need no quotes."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise us.InputError(f"write --set as KEY=VALUE, not {text!r}")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
