"""GNU Radio's and DVB-S2's mappings are tested against GNU Radio, in tests/gnuradio/test_mappers.py."""

import numpy as np
import pytest

import unsmear as us


def list_points(name, mapping):
    """Return the point of each word, and the words' bits as signs: +1 for 0."""
    constellation = us.Constellation.named(name).mapped(mapping)
    order = np.argsort(constellation.codes)
    return constellation.points[order], 1 - 2.0 * constellation.labels[order].T


def test_sionna_mapping_follows_the_3gpp_formulas():
    """TS 38.211, sections 5.1.3 to 5.1.5."""
    points, s = list_points("qpsk", "sionna")
    np.testing.assert_allclose(points * 2**0.5, s[0] + 1j * s[1])
    points, s = list_points("qam16", "sionna")
    np.testing.assert_allclose(points * 10**0.5, s[0] * (2 - s[2]) + 1j * s[1] * (2 - s[3]))
    points, s = list_points("qam64", "sionna")
    np.testing.assert_allclose(points * 42**0.5, s[0] * (4 - s[2] * (2 - s[4])) + 1j * s[1] * (4 - s[3] * (2 - s[5])))


@pytest.mark.parametrize(
    ("name", "expected"),  # Evaluated by hand from AFF3CT's Constellation_PAM, _QAM and _PSK, for bits in stream order.
    [
        ("bpsk", [1, -1]),
        ("pam4", [1, -1, 3, -3]),
        ("qam4", [1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j]),
        ("qam16", np.add.outer([1, -1, 3, -3], [1j, -1j, 3j, -3j]).ravel()),
        ("8psk", np.exp(0.25j * np.pi * np.array([2, -1, 3, -2, 1, 0, 4, -3]))),
    ],
)
def test_aff3ct_mapping_has_the_sign_last(name, expected):
    np.testing.assert_allclose(list_points(name, "aff3ct")[0], expected / np.std(expected), atol=1e-12)


def test_mapping_keeps_the_probabilities():
    shaped = us.Constellation.named("qam64:entropy=5.2")
    assert shaped.mapped("sionna") == us.Constellation.named("qam64").mapped("sionna").with_probabilities(
        shaped.probabilities
    )


def test_mapping_that_lacks_the_modulation_raises_input_error():
    with pytest.raises(us.InputError, match="the sionna mapping has no psk8"):
        us.Constellation.named("8psk").mapped("sionna")
