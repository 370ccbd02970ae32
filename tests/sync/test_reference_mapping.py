import numpy as np
import pytest
from helpers import generate_prbs
from waveforms import generate_symbols, run_receiver, simulate_waveform

import unsmear as us
from unsmear.modulation.line_codes import DIFFERENTIAL, PRECODED

MULTIPATH_LINK = {"echoes": ((0, 1), (1.3, 0.4), (-1, 0.2)), "ppm": 60}
CLOSED_EYE_LINK = {"echoes": ((0, 0.35), (1, 0.87), (2, 0.35))}


@pytest.mark.parametrize("permutation", [(0, 1, 3, 2), (1, 0, 2, 3), (2, 0, 1, 3)], ids=["gray", "swapped", "rotated"])
def test_a_permuted_symbol_mapping_is_detected_and_reported(permutation):
    tx_indices = generate_symbols("pam4", 8000)
    summary = run_receiver(
        simulate_waveform("pam4", tx_indices, 2, 28, **CLOSED_EYE_LINK),
        reference=np.take(permutation, tx_indices),
        sps=2,
    ).summary()
    assert summary["bit_errors"] == 0
    assert summary["sync"]["permutation"] in (np.argsort(permutation).tolist(), (3 - np.argsort(permutation)).tolist())
    assert "the reference" in summary["warnings"][0]


def test_binary_mapping_determines_the_output_bits():
    tx_indices = generate_symbols("pam4", 6000)
    bits = (tx_indices[:, None] >> [1, 0]) & 1
    result = run_receiver(
        simulate_waveform("pam4", tx_indices, 2, 28), reference=bits.ravel(), modulation="pam4", mapping="binary", sps=2
    )
    np.testing.assert_array_equal(result.bits, bits)
    assert not result.summary()["warnings"]


def generate_words(modulation, count, seed=1):
    """Return random words, and their bits."""
    words = generate_symbols(modulation, count, seed)
    return words, words[:, None] >> np.arange(us.Constellation.named(modulation).bits_per_symbol)[::-1] & 1


@pytest.mark.parametrize(
    ("modulation", "snr_db", "carrier"),
    [("pam8", 33, None), ("8psk", 23, 0.013), ("qam16", 25, -0.2), ("qam64", 32, 0.01)],
)
def test_random_mapper_is_learned_through_isi_cfo_and_conjugation(modulation, snr_db, carrier):
    words, bits = generate_words(modulation, 13_000)
    mapper = np.random.default_rng(2).permutation(words.max() + 1)
    samples = simulate_waveform(modulation, mapper[words[5000:]], 3.3, snr_db, carrier=carrier, **MULTIPATH_LINK).conj()
    result = run_receiver(samples, "dfe", reference=bits, modulation=modulation, sps=3.3)
    np.testing.assert_array_equal(result.bits[10:7900], bits[5010:12_900])
    np.testing.assert_array_equal(result.llr[10:7900] < 0, bits[5010:12_900])


def test_mapper_that_is_uncorrelated_with_the_gray_reading_is_learned():
    (words, bits), mapper = generate_words("pam4", 8000), np.array([1, 3, 2, 0])
    assert (2 * mapper - 3) @ [-3, -1, 3, 1] == 0
    samples = simulate_waveform("pam4", mapper[words], 2, 28, **CLOSED_EYE_LINK)
    result = run_receiver(samples, reference=bits, modulation="pam4", sps=2)
    np.testing.assert_array_equal(result.constellation.codes, np.argsort(mapper))
    assert result.summary()["bit_errors"] == 0


def test_scored_symbols_do_not_influence_the_mapper():
    """They are five times the training, and their bits in the reference are inverted."""
    words, bits = generate_words("pam4", 6000)
    samples, reference = simulate_waveform("pam4", words, 2, 28), np.vstack([bits[:1000], 1 - bits[1000:]])
    result = run_receiver(samples, "ffe", reference=reference, modulation="pam4", sps=2, train=1000)
    np.testing.assert_array_equal(result.bits[:5900], bits[:5900])


@pytest.mark.parametrize("seed", range(3))
def test_correct_reference_is_read_as_given_from_64_symbols(seed):
    samples, tx_symbols = us.channels.FIRChannel("pam4", [1, 0.2], snr_db=30).simulate(4000, seed=seed)
    result = run_receiver(samples, "ffe", reference=tx_symbols, train=64)
    assert result.sync["permutation"] is None
    np.testing.assert_array_equal(result.symbols[:3900], tx_symbols[:3900])


def test_learned_mapper_is_in_a_saved_model_and_relabels_a_given_one(tmp_path):
    (words, bits), mapper = generate_words("pam4", 6000), np.array([2, 3, 1, 0])
    samples = simulate_waveform("pam4", mapper[words], 2, 28)
    run_receiver(samples, "ffe", reference=bits, modulation="pam4", sps=2).save_model(tmp_path / "link.model")
    result = us.equalize(samples, model=tmp_path / "link.model", modulation="pam4")
    np.testing.assert_array_equal(result.bits[:5900], bits[:5900])
    gray_model = run_receiver(samples, "ffe", reference=mapper[words], sps=2).model
    for options in ({"reference": bits}, {"mapping": "sionna"}):
        np.testing.assert_array_equal(us.equalize(samples, model=gray_model, **options).bits[:5900], bits[:5900])
    assert gray_model.equalizer.constellation == us.Constellation.named("pam4")


@pytest.mark.parametrize(
    ("modulation", "line_code", "option"), [("pam4", PRECODED, "precoding"), ("qpsk", DIFFERENTIAL, "differential")]
)
def test_mapper_before_a_line_code_is_learned(modulation, line_code, option):
    words, bits = generate_words(modulation, 8000)
    samples = simulate_waveform(modulation, line_code.encode_symbols(np.array([1, 3, 0, 2])[words], 4), 2, 26)
    result = run_receiver(samples, "ffe", reference=bits, modulation=modulation, sps=2, **{option: True})
    np.testing.assert_array_equal(result.bits[1:7900], bits[1:7900])


@pytest.mark.parametrize(
    ("lags", "modulation", "mapping", "offsets"),
    [
        ((14, 15), "pam4", "binary", (0, 63)),
        ((14, 15), "pam4", "binary", (3, 0)),
        ((14, 15), "pam4", "gray", (17, 0)),
        ((28, 31), "pam4", "binary", (0, 1000)),
        ((14, 15), "pam8", "binary", (0, 40, 100)),
    ],
)
def test_bits_may_be_delayed_copies_of_the_named_prbs(lags, modulation, mapping, offsets):
    sequence = generate_prbs(lags, 30_000)[19_000:]
    bits = np.column_stack([sequence[offset : offset + 10_000] for offset in offsets])
    samples = simulate_waveform(modulation, us.Constellation.named(modulation).mapped(mapping).from_bits(bits), 2, 32)
    result = run_receiver(samples, "ffe", reference=f"prbs{lags[-1]}", modulation=modulation, sps=2)
    np.testing.assert_array_equal(result.bits[:9900], bits[:9900])
    assert result.summary()["bit_errors"] == 0
