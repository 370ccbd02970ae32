import click
import pytest

from unsmear.cli.options import Frequency


@pytest.mark.parametrize(
    ("text", "value"),
    [("26.5625GBd", 26.5625e9), ("2.4M", 2.4e6), ("-250 kHz", -250e3), ("80GS/s", 80e9), ("1e-2", 0.01), (0, 0)],
)
def test_frequencies_may_have_prefixes_and_units(text, value):
    assert Frequency().convert(text, None, None) == value


@pytest.mark.parametrize("text", ["2.4m", "G", "", "fast"])
def test_invalid_frequencies_are_rejected(text):
    with pytest.raises(click.BadParameter, match=r"such as 2\.4e6"):
        Frequency().convert(text, None, None)
