"""Probabilistically shaped symbols, against the exact posterior."""

import itertools

import numpy as np
import pytest
from scipy.special import softmax

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.detectors.fnm import FnmDetector
from unsmear.equalizers.table import parse_equalizer
from unsmear.metrics.information import compute_gmi
from unsmear.modulation.detection import Detection
from unsmear.modulation.priors import estimate_probabilities
from unsmear.stream.normalization import Normalization


def shape_constellation(name, rate):
    uniform = us.Constellation.named(name)
    return uniform.with_probabilities(np.exp(-rate * np.abs(uniform.points) ** 2))


def detect_all(equalizer, samples):
    return Detection.join([equalizer.process(samples), equalizer.flush()])


def detect_exactly(constellation, samples, variance):
    """Return the MAP detection on an AWGN channel."""
    distances = np.abs(samples[:, None] - constellation.points) ** 2 / (variance * (2 - constellation.is_complex))
    return Detection.from_posterior(constellation, softmax(np.log(constellation.probabilities) - distances, 1), None)


def test_a_simulated_link_has_the_probabilities_unit_power_and_snr():
    constellation = shape_constellation("pam8", 1.5)
    samples, tx_symbols = FIRChannel(constellation, [1], snr_db=10).simulate(200_000)
    np.testing.assert_allclose(np.bincount(tx_symbols) / 200_000, constellation.probabilities, atol=0.004)
    assert np.mean(constellation.points[tx_symbols] ** 2) == pytest.approx(1, abs=0.01)
    assert np.var(samples - constellation.points[tx_symbols]) == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize("probabilities", [[1, 1, 1], [1, 0, 1, 1], [1, np.nan, 1, 1], "abcd"])
def test_invalid_probabilities_are_refused(probabilities):
    with pytest.raises(us.InputError, match="probabilities must be"):
        us.Constellation([-3, -1, 1, 3], probabilities=probabilities)


@pytest.mark.parametrize(
    "name", ["slicer", "ffe", "dfe", "volterra", "lre", "fnm", "trellis", "trellis:algorithm=viterbi"]
)
@pytest.mark.parametrize(("modulation", "snr_db"), [("pam4", 7), ("qam16", 8)])
def test_each_equalizer_reaches_the_exact_gmi_and_ser_and_saves_its_priors(name, modulation, snr_db, tmp_path):
    constellation = shape_constellation(modulation, 1.2)
    samples, tx_symbols = FIRChannel(constellation, [1], snr_db=snr_db).simulate(30_000)
    parse_equalizer(name, constellation, 1, 1).fit(samples[:10_000], tx_symbols[:10_000]).save(tmp_path / "model")
    samples, tx_symbols = samples[10_000:], tx_symbols[10_000:]
    actual, expected = (
        detect_all(us.load(tmp_path / "model"), samples),
        detect_exactly(constellation, samples, 10 ** (-snr_db / 10)),
    )
    gmis = [compute_gmi(each.llr, tx_symbols, constellation)[0] for each in (actual, expected)]
    assert gmis[0] == pytest.approx(gmis[1], abs=0.015)
    assert np.mean(actual.symbols != tx_symbols) < 1.03 * np.mean(expected.symbols != tx_symbols)


def test_bcjr_with_priors_matches_enumeration():
    constellation, taps, count = us.Constellation([-1, 1], probabilities=[0.8, 0.2]), [1, 0.7], 12
    link = FIRChannel(constellation, taps, snr_db=3)
    samples = link.simulate(400, seed=1)[0]
    posterior = detect_all(
        us.TrellisEqualizer.from_channel(constellation, link.means, link.variance), samples
    ).posterior
    # Symbols 6 away hardly matter, so a window gives the posterior at its center.
    sequences = np.array(list(itertools.product((0, 1), repeat=count + 1)))
    means = constellation.points[sequences[:, 1:]] + 0.7 * constellation.points[sequences[:, :-1]]
    for start in range(20, 360, 17):
        costs = ((samples[start : start + count] - means) ** 2).sum(axis=1) / (2 * link.variance)
        masses = softmax(np.log(constellation.probabilities)[sequences].sum(axis=1) - costs)
        assert posterior[start + 5, 1] == pytest.approx(masses @ sequences[:, 6], abs=2e-3)


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_window_with_priors_matches_enumeration(position):
    constellation = us.Constellation([-1, 1], probabilities=[0.8, 0.2])
    samples = FIRChannel(constellation, [1, 0.7], snr_db=3).simulate(200, seed=1)[0]
    model = us.TrellisEqualizer.from_channel(
        constellation, FIRChannel(constellation, [1, 0.7], snr_db=3).means, 0.5
    ).detector.model
    posterior = FnmDetector(model, dimension=2, position=position).compute_block_posterior(samples, Normalization())
    sequences, outputs = (
        np.array(list(itertools.product((0, 1), repeat=3))),
        model.filter.compute_outputs(samples, 199)[:, 0],
    )
    means = model.mixture.means[2 * sequences[:, :-1] + sequences[:, 1:], 0]
    for index in range(10, 190):
        costs = ((outputs[index - position :][:2] - means) ** 2).sum(axis=1) / (2 * model.mixture.variances[0])
        masses = softmax(np.log(constellation.probabilities)[sequences].sum(axis=1) - costs)
        assert posterior[index, 1] == pytest.approx(masses @ sequences[:, position], abs=1e-4)


@pytest.mark.parametrize(("modulation", "rate", "snr_db"), [("pam4", 0.7, 13), ("qam16", 1.0, 14)])
def test_blind_reception_uses_the_priors(modulation, rate, snr_db):
    constellation = shape_constellation(modulation, rate)
    samples, tx_symbols = FIRChannel(constellation, [1, 0.25], snr_db=snr_db).simulate(20_000)
    result = us.equalize(samples, modulation=constellation)
    known = us.equalize(samples, reference=tx_symbols, modulation=constellation, train=5000).summary()
    ser = min(
        np.mean(constellation.compute_permutation(turn)[result.symbols] != tx_symbols)
        for turn in constellation.symmetries
    )
    assert ser < 1.15 * known["ser"]
    assert result.summary()["estimated_ber"] == pytest.approx(known["ber"], rel=0.2)


@pytest.mark.parametrize("equalizer", ["auto", "dfe", us.LinearEqualizer("qam64", taps=5)])
def test_the_receiver_estimates_the_probabilities_from_the_training(equalizer):
    shaped = us.Constellation.named("qam64:entropy=5")
    samples, tx_symbols = FIRChannel(shaped, [1], snr_db=15).simulate(30_000)
    result = us.equalize(samples, reference=tx_symbols, modulation="qam64", equalizer=equalizer)
    exact = detect_exactly(shaped, samples[result.scored], 10**-1.5)
    expected = compute_gmi(exact.llr, result.sent, shaped)
    np.testing.assert_allclose(result.constellation.probabilities, shaped.probabilities, atol=0.003)
    assert (result.summary()["gmi"], result.summary()["ngmi"]) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("count", [64, 500, 20_000])
def test_equiprobable_symbols_are_not_taken_as_shaped(count):
    for seed, name in enumerate(["nrz", "pam4", "8psk", "qam64", "qam1024"] * 10):
        constellation = us.Constellation.named(name)
        counts = np.random.default_rng(seed).multinomial(count, constellation.probabilities)
        assert estimate_probabilities(constellation, counts) is None


@pytest.mark.parametrize(("rate", "max_divergence"), [(2.5, 0.002), (None, 0.04)])
def test_estimated_probabilities_are_near_the_true_ones(rate, max_divergence):
    generator, uniform = np.random.default_rng(0), us.Constellation.named("qam256")
    shaped = shape_constellation("qam256", rate) if rate else uniform.with_probabilities(generator.gamma(2, size=256))
    estimate = estimate_probabilities(uniform, generator.multinomial(4000, shaped.probabilities))
    assert shaped.probabilities @ np.log(shaped.probabilities / estimate) < max_divergence  # Counts alone: 0.032.


def test_the_gmi_is_below_the_entropy_even_if_the_model_has_no_priors():
    uniform, shaped = (FIRChannel(name, [1], snr_db=30).simulate(8000) for name in ("pam4", "pam4:entropy=1.6"))
    model = us.equalize(uniform[0], reference=uniform[1], equalizer="ffe").model
    assert us.equalize(shaped[0], reference=shaped[1], model=model).summary()["gmi"] == pytest.approx(1.6, abs=0.03)
