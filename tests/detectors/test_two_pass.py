import copy

import numpy as np
import pytest
from helpers import assert_identical, assert_no_more_errors, count_bit_errors, run_stream

import unsmear as us
from unsmear.channels import SSMF, FIRChannel


def equalize_link(link, symbol_count, training_length, seed=1, transform=lambda samples: samples, **options):
    samples, tx_indices = link.simulate(symbol_count, seed=seed)
    link_options = {
        "reference": tx_indices,
        "modulation": link.constellation,
        "sps": link.sps,
        "train": training_length,
    }
    return us.equalize(transform(samples), **link_options, **options)


@pytest.mark.parametrize("modulation", ["pam4", "qam16"])
def test_tones_and_wander_are_cancelled_and_reported(modulation):
    link, times = FIRChannel(modulation, [1, 0.3], snr_db=17), np.arange(60_000)
    tone = 0.1 * np.exp(2j * np.pi * 0.1234 * times)
    disturbance = (tone if link.constellation.is_complex else np.sqrt(2) * tone.real) + 0.1 * np.sin(times / 150)
    undisturbed = equalize_link(link, 60_000, 8000).summary()
    disturbed = equalize_link(link, 60_000, 8000, transform=lambda samples: samples + disturbance).summary()
    assert_no_more_errors(disturbed["bit_errors"], undisturbed["bit_errors"], 1.25)
    (detected_tone,) = disturbed["model"]["tones"]
    assert detected_tone["frequency"] == pytest.approx(0.1234, abs=1e-4)
    assert detected_tone["level_db"] == pytest.approx(-20.4, abs=1.5)
    assert disturbed["model"]["baseline_wander_db"] == pytest.approx(-23.4, abs=2)
    assert not undisturbed["model"].get("tones")


@pytest.fixture(scope="module")
def two_pass_setup():
    samples, tx_indices = SSMF().simulate(30_000, seed=2)
    samples += 0.03 * np.cos(np.arange(30_000)) + 0.05 * np.sin(np.arange(30_000) / 200)
    equalizer = us.TrellisEqualizer("pam4", memory=2).fit(samples[:10_000], tx_indices[:10_000])
    assert equalizer.describe()["cancelled_terms"]
    assert equalizer.describe()["tones"]
    return equalizer, samples, tx_indices


def test_isi_cancellation_halves_the_bit_errors(two_pass_setup):
    equalizer, samples, tx_indices = two_pass_setup
    baseline = us.TrellisEqualizer("pam4", memory=2, cancel=False).fit(samples[:10_000], tx_indices[:10_000])
    assert (
        count_bit_errors(run_stream(equalizer, samples), tx_indices)
        < count_bit_errors(run_stream(baseline, samples), tx_indices) / 2
    )


@pytest.mark.parametrize("mode", ["frozen", "adapting", "labelled", "viterbi"])
def test_two_pass_output_is_independent_of_chunking_and_reloading(two_pass_setup, mode, tmp_path):
    equalizer, samples, tx_indices = copy.deepcopy(two_pass_setup)
    equalizer.adapt, equalizer.algorithm = mode == "adapting", "viterbi" if mode == "viterbi" else "bcjr"
    samples *= np.linspace(1, 1.1, len(samples))
    known_indices = np.ma.masked_array(tx_indices, mode != "labelled")
    one_shot, parts = run_stream(copy.deepcopy(equalizer), samples, known_indices), []
    for part in np.array_split(np.arange(len(tx_indices)), 7):
        parts.append(equalizer.process(samples[part], known_indices[part]))
        equalizer.save(tmp_path / "model")
        equalizer = us.load(tmp_path / "model")
    assert_identical(us.Detection.join([*parts, equalizer.flush()]), one_shot)
    assert count_bit_errors(one_shot, tx_indices) < 0.004 * one_shot.bits.size


def test_two_pass_extrinsic_llr_is_independent_of_its_own_prior(two_pass_setup):
    equalizer, samples, _ = two_pass_setup
    prior = np.zeros((3000, 2))
    baseline = run_stream(equalizer, samples[:3000]).llr
    prior[np.abs(baseline[:, 1]).argmin(), 1] = 5
    extrinsic = run_stream(equalizer, samples[:3000], prior=prior).extrinsic
    assert extrinsic[prior > 0] == pytest.approx(baseline[prior > 0], abs=1e-3)
