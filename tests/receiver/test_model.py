import json

import numpy as np
import pytest
from custom_equalizer import SparseEqualizer
from helpers import assert_no_more_errors
from waveforms import generate_noise, generate_symbols, run_receiver, simulate_waveform

import unsmear as us
from unsmear.cli.main import main

LINKS = {
    "pam4": (21, -0.15, {"echoes": ((0, 0.35), (1, 0.87), (2, 0.35))}),
    "pam16": (29, 0, {}),
    "qam16": (17, 0, {"carrier": 0.02, "echoes": ((0, 1), (1, 0.5j))}),
}


def simulate_capture(modulation, seed, sps=4, **timing):
    (snr_db, quadratic_gain, link_options), tx_symbols = LINKS[modulation], generate_symbols(modulation, 20_000, seed)
    noiseless = simulate_waveform(modulation, tx_symbols, sps, 99, seed=seed, **link_options, **timing)
    return noiseless + quadratic_gain * noiseless**2 + generate_noise(
        noiseless, snr_db, sps, np.random.default_rng(seed)
    ), tx_symbols


@pytest.fixture(scope="module", params=LINKS)
def saved_model(request, tmp_path_factory):
    samples, tx_symbols = simulate_capture(request.param, 1)
    path = tmp_path_factory.mktemp("model") / "link.model"
    us.equalize(samples, reference=tx_symbols, modulation=request.param, sps=4).save_model(path)
    return request.param, path


@pytest.mark.parametrize("known_symbols", ["reference", "preamble", "nothing"])
def test_model_applies_despite_different_timing_polarity_gain_and_offset(saved_model, known_symbols):
    modulation, path = saved_model
    samples, tx_symbols = simulate_capture(modulation, 2, sps=4, delay=0.43)
    samples, middle = 0.2 - 3e-3 * samples, slice(20, 19_980)
    fitted = run_receiver(samples, reference=tx_symbols, modulation=modulation, sps=4)
    options = {
        "reference": {"reference": tx_symbols, "train": 1000},
        "preamble": {"preamble": tx_symbols[:300]},
        "nothing": {},
    }
    result = us.equalize(samples, model=path, **options[known_symbols])
    sync, constellation = result.summary()["sync"], result.constellation
    error_count = min(
        np.count_nonzero(
            constellation.compute_permutation(rotation)[np.roll(result.symbols, delay)[middle]] != tx_symbols[middle]
        )
        for rotation in (constellation.symmetries if sync["unresolved"] else [1])
        for delay in (range(-2, 3) if known_symbols == "nothing" else [0])
    )
    assert_no_more_errors(error_count, np.count_nonzero(fitted.symbols[middle] != tx_symbols[middle]), factor=1.2)
    # Only the nonlinear link's asymmetry resolves the sign.
    assert bool(sync["unresolved"]) == (known_symbols == "nothing" and modulation != "pam4")
    assert result.equalizer.describe() == us.load(path).describe()


def test_model_raises_no_lock_on_noise(saved_model):
    samples = simulate_capture(saved_model[0], 3)[0]
    with pytest.raises(us.NoLockError, match="no signal"):
        us.equalize(generate_noise(samples, 0, 1, np.random.default_rng(4)), model=saved_model[1])


@pytest.mark.parametrize("saved_model", ["pam4", "qam16"], indirect=True)
def test_model_of_a_link_with_isi_raises_no_lock_on_a_flat_link(saved_model):
    modulation, path = saved_model
    options = {"carrier": 0.02} if modulation == "qam16" else {}
    samples = simulate_waveform(modulation, generate_symbols(modulation, 20_000), 4, 35, **options)
    with pytest.raises(us.NoLockError, match="saved model does not fit"):
        us.equalize(samples, model=path)


def test_cli_saves_and_applies_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (first_samples, tx_symbols), (second_samples, second_symbols) = (
        simulate_capture("pam4", 1),
        simulate_capture("pam4", 2, sps=2.9, ppm=200),
    )
    np.savez("a.npz", first=first_samples, sent=tx_symbols, second=second_samples, later=second_symbols)
    us.TrellisEqualizer("pam4").save("bare.npz")

    def run_command(arguments):
        return main(["equalize", *arguments.split()]), *capsys.readouterr()

    assert run_command("a.npz:first --reference a.npz:sent --sps 4 --save-model m")[0] == 0
    status, output, _ = run_command("a.npz:second --reference a.npz:later --sps 2.9 --model m --json")
    assert (status, json.loads(output)["ber"] < 3e-3) == (0, True)
    for arguments, cause in {
        "--modulation pam4 --save-model a.npz": "it is an input",
        "--modulation pam4 --save-model o.npz --out o.npz": "or the output",
        "--model bare.npz": "does not hold a model",
        "--model m --modulation nrz": "another modulation",
        "--model m --equalizer ffe": "not both",
    }.items():
        status, _, message = run_command(f"a.npz:first {arguments}")
        assert (status, cause in message) == (2, True)


def test_model_of_a_user_class_loads_with_that_class(tmp_path):
    samples, tx_symbols = us.channels.FIRChannel("pam4", [1, 0.3], snr_db=25).simulate(5000)
    us.equalize(samples, reference=tx_symbols, equalizer=SparseEqualizer("pam4", kept=5)).save_model(tmp_path / "own")
    result = us.equalize(samples, reference=tx_symbols, model=us.Model.load(tmp_path / "own", SparseEqualizer))
    assert (result.equalizer.kept, result.summary()["bit_errors"]) == (5, 0)


def test_a_model_applies_where_another_tap_is_the_strongest():
    links = [
        us.channels.FIRChannel("pam4", [-1, 0, 0.2, gain], polynomial=[1, 0.1], snr_db=30) for gain in (0.97, 1.03)
    ]
    (samples, tx_symbols), (other_samples, other_symbols) = (link.simulate(8000) for link in links)
    trained = us.equalize(samples, reference=tx_symbols, equalizer="trellis", train=6000)
    applied = us.equalize(other_samples, reference=other_symbols, model=trained.model).summary()
    assert (applied["sync"]["delay"] - trained.sync["delay"], applied["bit_errors"]) == (3, 0)
