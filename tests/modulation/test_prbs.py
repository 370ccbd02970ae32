import numpy as np
import pytest
from helpers import generate_prbs
from waveforms import generate_symbols, run_receiver, simulate_waveform

import unsmear as us
from unsmear.modulation.prbs import PrbsPattern, generate_ssprq

LAGS = {7: (6, 7), 9: (5, 9), 11: (9, 11), 13: (1, 2, 12, 13), 15: (14, 15), 23: (18, 23), 31: (28, 31)}

CLOSED_EYE_CHANNEL = {"echoes": ((0, 0.35), (1, 0.87), (2, 0.35))}

LARGE_OFFSET = 1_234_567_891  # Symbols: an arbitrary position deep inside PRBS31.


@pytest.mark.parametrize("degree", LAGS)
def test_prbs_matches_lfsr_at_any_position_and_wraps(degree):
    pattern, expected = PrbsPattern.from_name(f"PRBS-{degree}"), generate_prbs(LAGS[degree], 5000)
    assert len(pattern) == 2**degree - 1
    np.testing.assert_array_equal(pattern.read(0, 5000), expected)
    np.testing.assert_array_equal(pattern.read(len(pattern) - 3, 4003)[1003:], expected[1000:4000])
    position = LARGE_OFFSET % len(pattern)
    assert pattern.lfsr.find_position(pattern.lfsr.compute_state(position)) == position


@pytest.mark.parametrize(
    ("name", "expected_prefix"),  # IEEE 802.3's examples, as third parties quote them.
    [
        ("prbs13q", "1031320220111130103121231210012102121023131112"),
        ("prbs31q", "22222222222222012222222222220002222222222201201222"),
    ],
)
def test_pam4_patterns_match_published_prefixes(name, expected_prefix):
    assert "".join(map(str, PrbsPattern.from_name(name).read(0, len(expected_prefix)))) == expected_prefix


@pytest.mark.parametrize(
    ("name", "modulation", "link"),
    [
        ("prbs7", "nrz", {}),
        ("prbs13q", "pam4", CLOSED_EYE_CHANNEL),
        ("prbs23", "pam8", {}),
        ("prbs31", "nrz", CLOSED_EYE_CHANNEL),
        ("prbs31q", "pam4", CLOSED_EYE_CHANNEL),
        ("prbs31q", "pam4", {"echoes": ((0, 1), (1, 1))}),
        ("prbs31", "qam16", {"carrier": 0.03}),
    ],
)
@pytest.mark.parametrize("inverted_bits", [False, True])
def test_named_pattern_is_aligned_at_any_position_and_polarity(name, modulation, link, inverted_bits):
    constellation = us.Constellation.named(modulation)
    pattern = PrbsPattern.from_name(name, constellation)
    tx_symbols = constellation.from_bits(constellation.labels[pattern.read(LARGE_OFFSET, 12_000)] ^ inverted_bits)
    result = run_receiver(
        -simulate_waveform(modulation, tx_symbols, 2.2, 30, ppm=80, **link),
        reference=name,
        modulation=modulation,
        sps=2.2,
    )
    summary = result.summary()
    assert len(result.symbols) == pytest.approx(12_000, abs=2)
    assert summary["scored"][1] > 11_950  # Truncated symbols are not scored, and the filter for 1 + D spans dozens.
    assert summary["bit_errors"] == 0
    assert result.start == pytest.approx(LARGE_OFFSET % len(pattern), abs=1)
    assert (summary["sync"]["permutation"] is not None) == (inverted_bits and modulation != "nrz")


@pytest.mark.parametrize("name", ["prbs13q", "prbs31q"])
def test_random_data_does_not_lock_to_pattern(name):
    with pytest.raises(us.NoLockError):
        run_receiver(simulate_waveform("pam4", generate_symbols("pam4", 12_000), 2, 30), reference=name, sps=2)


def test_ssprq_has_the_structure_of_the_standard():
    """IEEE 802.3, 120.5.11.2.3: inverted PRBS31 from three seeds, in four copies of which the even are inverted."""
    levels, pam4 = generate_ssprq(), us.Constellation.named("pam4")
    bits = pam4.labels[levels[:16_384]].ravel()
    for seed, section in zip((0x00000002, 0x34013FF7, 0x0CCCCCCC), np.split(1 - bits, [10_924, 21_846]), strict=True):
        sequence = np.array([*map(int, f"{seed:031b}"), *section])
        np.testing.assert_array_equal(sequence[31:], sequence[3:-28] ^ sequence[:-31])
    np.testing.assert_array_equal(levels[16_384:32_768], 3 - levels[:16_384])
    np.testing.assert_array_equal(pam4.labels[levels[32_768:49_151]].ravel(), bits[1:-1])
    np.testing.assert_array_equal(pam4.labels[3 - levels[49_151:]].ravel(), np.roll(bits, 1))


@pytest.mark.parametrize("start", [3000, 20_000, 40_000, 62_000])
def test_ssprq_is_aligned_by_name_at_any_offset(start):
    tx_symbols = np.roll(generate_ssprq(), -start)[:12_000]
    result = run_receiver(simulate_waveform("pam4", tx_symbols, 2, 26), "ffe", reference="SSPRQ", sps=2)
    assert (result.start, result.summary()["bit_errors"]) == (start, 0)
    np.testing.assert_array_equal(result.symbols[:11_900], tx_symbols[:11_900])
