"""`unsmear demo`."""

import click

import unsmear as us
from unsmear.cli.options import json_option, print_summary, seed_option

_SYMBOL_COUNT = 15_000  # Trades run time against the precision of the BER.
_TRAINING_SYMBOL_COUNT = 4000  # The remaining symbols are scored.


@click.command()
@seed_option
@json_option
def demo(seed: int, as_json: bool) -> None:
    """Equalize a simulated optical link."""
    samples, tx_symbols = us.channels.SSMF().simulate(_SYMBOL_COUNT, seed=seed)
    result = us.equalize(samples, reference=tx_symbols, modulation="pam4", train=_TRAINING_SYMBOL_COUNT)
    if not as_json:
        click.echo("Simulated link: 50 GBd PAM4, 5 km of standard fibre, direct detection.\n")
    print_summary(result.summary(), as_json)
