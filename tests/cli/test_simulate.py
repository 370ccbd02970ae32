import json
import shlex

import numpy as np
import pytest

import unsmear as us
from unsmear.channels.registry import LINKS, create_link
from unsmear.cli.main import main
from unsmear.cli.simulate import simulate


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", LINKS)
def test_every_link_is_written_with_requested_snr(name):
    assert name in simulate.help
    for file, snr in (("noisy.npz", "10"), ("clean.npz", "200")):
        assert main(["simulate", name, "--out", file, "--snr", snr, "--seed", "3", "--symbols", "5e4"]) == 0
    noisy, clean = np.load("noisy.npz"), np.load("clean.npz")
    assert np.array_equal(noisy["sent"], clean["sent"])
    if name not in ("rayleigh", "drifting"):  # Their power changes with time.
        ratio = clean["samples"].var() / (noisy["samples"] - clean["samples"]).var()
        # The estimation error at 50,000 samples is under 0.04 dB; an amplifier's matched filter adds a small bias.
        assert 10 * np.log10(ratio) == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize("file", ["a b.npz", "link.mat", "link.sigmf-meta", "link.sigmf"])
def test_the_printed_command_equalizes_each_format(file, capsys):
    settings = ["--set", 'taps=[0.2, "1+0.3j", 0.9, "-0.4j"]', "--set", "sps=2", "--modulation", "qpsk"]
    assert main(["simulate", "fir", "--out", file, "--symbols", "4000", "--baud", "1e6", *settings]) == 0
    command = shlex.split(capsys.readouterr().out)
    capture = us.read(*command[2].split(":"))
    expected = us.channels.FIRChannel("qpsk", [0.2, 1 + 0.3j, 0.9, -0.4j], snr_db=20, sps=2).simulate(4000)[0]
    assert np.allclose(capture.samples, expected, atol=1e-6)
    assert capture.rate == 2e6
    assert main([*command[1:], "--equalizer", "ffe", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bit_errors"] == 0


def test_optical_link_defaults_to_its_noise_db():
    assert np.array_equal(create_link("ssmf").simulate(300)[0], us.channels.SSMF().simulate(300)[0])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("copper --out x.npz", "'copper'"),
        ("fir --out x.csv", "must end in"),
        ("fir --out absent/x.npz", "no directory"),
        ("fir --out x.npz --set tap=[1]", "'tap' for the link fir; did you mean 'taps'"),
        ("fir --out x.npz --set taps", "KEY=VALUE"),
        ("fir --out x.npz --set taps=[1,", "taps"),
        ("fir --out x.npz --snr nan", "SNR"),
        ("fir --out x.npz --symbols 0", "--symbols"),
        ("lcd --out x.npz --modulation qpsk", "'modulation'"),
        ("lcd --out x.npz --set length=far", "length = 'far'"),
        ("lcd --out x.npz --set noise_db=-10 --snr 9", "not both"),
        ("saleh --out x.sigmf-meta --set backoff_db=nan", "backoff_db"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(line, cause, capsys, tmp_path):
    assert main(["simulate", *line.split()]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not list(tmp_path.iterdir())
