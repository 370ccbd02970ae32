import numpy as np
import pytest

import unsmear as us
from unsmear.modulation import layouts

get_constellation = us.Constellation.named


def count_neighbor_bit_differences(constellation):
    points, labels = constellation.points, constellation.labels
    distance = np.abs(points[:, None] - points)
    return (labels[:, None] != labels).sum(axis=2)[np.isclose(distance, constellation.spacing)]


@pytest.mark.parametrize("name", layouts.list_names())
def test_named_constellation_has_unit_power_and_gray_labels(name):
    constellation = get_constellation(name)
    assert len(constellation) == int(name.lstrip("aqmpsk"))
    assert np.mean(np.abs(constellation.points) ** 2) == pytest.approx(1)
    assert abs(constellation.points.mean()) < 1e-12
    indices = np.arange(len(constellation))
    np.testing.assert_array_equal(constellation.from_bits(constellation.labels), indices)
    np.testing.assert_array_equal(constellation.nearest(constellation.points + 0.4 * constellation.spacing), indices)
    if name in ("qam32", "qam128", "qam512"):  # Cross QAM has no Gray code; Smith's 32-point penalty is 7/6.
        assert count_neighbor_bit_differences(constellation).mean() <= 7 / 6
    elif name != "apsk32":
        assert (count_neighbor_bit_differences(constellation) == 1).all()


def test_named_constellations_follow_standard_layouts():
    assert get_constellation("pam4").labels.tolist() == [[0, 0], [0, 1], [1, 1], [1, 0]]
    np.testing.assert_allclose(get_constellation("pam4").points * 5**0.5, [-3, -1, 1, 3])
    np.testing.assert_allclose(np.angle(get_constellation("qpsk").points, deg=True), [45, 135, -135, -45])
    np.testing.assert_allclose(get_constellation("qam16").points[[0, 1, 4]] * 10**0.5, [-3 - 3j, -3 - 1j, -1 - 3j])
    cross = get_constellation("qam32").points * 20**0.5
    assert {complex(round(point.real), round(point.imag)) for point in cross} == {
        complex(i, q) for i in range(-5, 6, 2) for q in range(-5, 6, 2) if abs(i * q) < 25
    }
    radii = np.abs(get_constellation("apsk16").points)
    np.testing.assert_allclose(radii / radii[0], [1] * 4 + [2.85] * 12)
    assert get_constellation("bpsk") == get_constellation("NRZ") == get_constellation("PAM-2")
    assert get_constellation("16-QAM") == get_constellation("qam16") != get_constellation("apsk16")


def test_labels_accept_integers_strings_and_bit_rows():
    forms = [[2, 0, 1, 3], ["10", "00", "01", "11"], [[1, 0], [0, 0], [0, 1], [1, 1]]]
    assert all(us.Constellation([0, 1, 2, 5], form).labels.tolist() == forms[2] for form in forms)


@pytest.mark.parametrize(
    ("points", "labels", "expected_message"),
    [
        ([1], None, "2 to"),
        ([1, 1], None, "different"),
        ([1, np.nan], None, "finite"),
        ([0, 1], [1, 1], "same label"),
        ([0, 1], [0], "each of the 2"),
        ([0, 1], ["0", "11"], "same number"),
    ],
)
def test_invalid_constellation_raises_input_error(points, labels, expected_message):
    with pytest.raises(us.InputError, match=expected_message):
        us.Constellation(points, labels)


@pytest.mark.parametrize(("name", "entropy"), [("qam64", 5.2), ("pam8", 1.5), ("apsk32:rate=4/5", 4), ("qam1024", 6)])
def test_entropy_option_gives_maxwell_boltzmann_probabilities(name, entropy):
    constellation = get_constellation(f"{name}:entropy={entropy}")
    probabilities, powers = constellation.probabilities, np.abs(constellation.points) ** 2
    assert -probabilities @ np.log2(probabilities) == pytest.approx(entropy)
    assert np.corrcoef(powers, np.log(probabilities))[0, 1] == pytest.approx(-1)
    assert probabilities @ powers == pytest.approx(1)
    assert get_constellation(constellation.name) == constellation


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("apsk32:rate=2/3", "choose from 3/4"),
        ("qam16:rate=2/3", "does not apply to qam16"),
        ("qam16:entropy=4.1", "over 2 and at most 4"),
        ("qam16:entropy=high", "not high"),
        ("8psk:entropy=2", "different magnitudes"),
        ("qam16:shaping=1", "its options are"),
    ],
)
def test_invalid_modulation_option_raises_input_error(name, expected_message):
    with pytest.raises(us.InputError, match=expected_message):
        get_constellation(name)
