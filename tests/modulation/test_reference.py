import numpy as np
import pytest

import unsmear as us
from unsmear.modulation.reference import to_symbol_indices

get_constellation = us.Constellation.named


def test_reference_accepts_indices_levels_and_bits():
    pam4, generator = get_constellation("pam4"), np.random.default_rng(0)
    tx_symbols = generator.integers(4, size=200)
    perturbed = pam4.points[tx_symbols] * (1 + 1e-3 * generator.integers(2, size=200))
    for values in (
        tx_symbols,
        tx_symbols * 1.0,
        2 * tx_symbols - 3,
        tx_symbols + 1,
        perturbed * 1e-6,
        np.sqrt(tx_symbols),
        tx_symbols + 0j,
    ):
        for constellation in (pam4, None):
            indices, inferred = to_symbol_indices(values, constellation)
            np.testing.assert_array_equal(indices, tx_symbols)
            assert inferred == pam4
    np.testing.assert_array_equal(to_symbol_indices(pam4.labels[tx_symbols].ravel(), pam4)[0], tx_symbols)


@pytest.mark.parametrize("name", ["qpsk", "8psk", "qam16", "qam32", "apsk16", "qam256"])
def test_complex_references_are_matched(name):
    constellation = get_constellation(name)
    tx_symbols = np.random.default_rng(0).integers(len(constellation), size=3000)
    indices, inferred = to_symbol_indices((7 * constellation.points[tx_symbols]).astype(np.complex64), None)
    np.testing.assert_array_equal(indices, tx_symbols)
    assert inferred == constellation


def test_qpsk_rotated_onto_axes_is_inferred():
    tx_symbols = np.arange(40) % 4
    indices, inferred = to_symbol_indices(1j**tx_symbols, None)
    np.testing.assert_array_equal(indices, tx_symbols)
    assert inferred == get_constellation("qpsk")


@pytest.mark.parametrize(
    ("values", "name", "expected_message"),
    [
        (np.ones(9), None, "one value"),
        (np.linspace(0, 1, 999), None, "waveform"),
        (np.arange(65.0), None, "at most 64"),
        (np.arange(8), "pam4", "8 real levels"),
        (np.exp(1j * np.arange(99)), None, "no named"),
        (np.arange(3) % 2, "pam4", "groups of 2"),
    ],
)
def test_invalid_reference_raises_input_error(values, name, expected_message):
    with pytest.raises(us.InputError, match=expected_message):
        to_symbol_indices(values, name and get_constellation(name))


@pytest.mark.parametrize("level_count", [2, 3, 5, 7, 16])
@pytest.mark.parametrize("noise", [0, 0.01, 0.08])
def test_levels_are_found_despite_noise_a_transient_and_a_glitch(level_count, noise):
    rng = np.random.default_rng(level_count)
    tx_symbols = rng.integers(level_count, size=5000)
    volts = 1.3 + 0.1 * (tx_symbols + noise * rng.normal(size=5000))
    volts[:2], volts[2000], tx_symbols[2000] = (0, 0.9), 1.34 if noise < 0.05 else 1.3, 0
    indices, inferred = to_symbol_indices(volts, None)
    np.testing.assert_array_equal(indices[2:], tx_symbols[2:])
    assert inferred == get_constellation(f"pam{level_count}")


@pytest.mark.parametrize("name", ["8psk", "qam16", "apsk16:rate=2/3", "qam64"])
def test_complex_reference_may_be_one_based_or_noisy(name):
    constellation, rng = get_constellation(name), np.random.default_rng(0)
    tx_symbols, noise = rng.integers(len(constellation), size=3000), rng.normal(size=(3000, 2)) @ [1, 1j]
    volts = 0.2 + 0.3 * (constellation.points[tx_symbols] + 0.06 * constellation.spacing * noise)
    for values, given in ((tx_symbols + 1, constellation), (volts, constellation), (volts, None)):
        indices, inferred = to_symbol_indices(values, given)
        np.testing.assert_array_equal(indices, tx_symbols)
        assert inferred == constellation
