"""The test for predictable symbols."""

import numpy as np
import pytest
from helpers import generate_prbs

import unsmear as us
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.models.predictability import is_predictable

NRZ, QPSK = us.Constellation.named("nrz"), us.Constellation.named("qpsk")


@pytest.mark.parametrize("modulation", ["nrz", "pam4", "qam64"])
@pytest.mark.parametrize("shaping_rate", [0, 1, 4])
@pytest.mark.parametrize("symbol_count", [30, 1000, 50_000])
def test_independent_symbols_are_not_predictable(modulation, shaping_rate, symbol_count):
    points, rng = us.Constellation.named(modulation).points, np.random.default_rng(symbol_count)
    weights = np.exp(-shaping_rate * np.abs(points - 0.2) ** 2)
    for symbol_indices in rng.choice(len(points), (10, symbol_count), p=weights / weights.sum()):
        symbol_indices[symbol_count // 2 :][: symbol_count // 10] = UNKNOWN_SYMBOL
        assert not is_predictable(points, symbol_indices)


@pytest.mark.parametrize("modulation", ["nrz", "pam4", "qpsk"])
@pytest.mark.parametrize("taps", [(6, 7), (5, 9), (1, 2, 12, 13), (14, 15), (18, 23)], ids=str)
def test_a_prbs_with_errors_is_predictable(modulation, taps):
    constellation = us.Constellation.named(modulation)
    bits = generate_prbs(taps, 24_000)[20_000:] ^ (np.random.default_rng(0).random(4000) < 0.01)
    assert is_predictable(constellation.points, constellation.from_bits(bits))


@pytest.mark.parametrize("period", [2, 20, 200, 1000])
def test_a_repeating_payload_after_a_random_preamble_is_predictable(period):
    rng = np.random.default_rng(period)
    payload = np.resize(rng.permutation(period) % 2, 60_000)
    assert is_predictable(NRZ.points, np.concatenate([rng.integers(2, size=3000), payload]))


def test_a_delayed_rail_is_predictable():
    levels = np.random.default_rng(0).choice([-1, 1], 2000)
    assert is_predictable(QPSK.points, QPSK.nearest(levels[150:] + 1j * levels[:-150]))
