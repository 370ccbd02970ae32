"""The automatic search over equalizer families."""

import json

import numpy as np
import pytest
from helpers import assert_no_more_errors, compute_pam_ber, generate_prbs

import unsmear as us
from unsmear.channels import NMP, SSMF, Backplane, DriftingChannel, FIRChannel, Saleh
from unsmear.cli.main import main


def equalize_link(link, symbol_count, train, seed=1, transform=lambda samples: samples, **options):
    samples, tx_symbols = link.simulate(symbol_count, seed=seed)
    arguments = {"reference": tx_symbols, "modulation": link.constellation, "sps": link.sps, "train": train}
    return us.equalize(transform(samples), **arguments, **options)


@pytest.mark.parametrize(
    "link",
    [Backplane("pam16", snr_db=31), Saleh("qam64", snr_db=25, backoff_db=11), SSMF(noise_db=-19)],
    ids=["backplane", "twta", "fiber"],
)
def test_selected_family_has_the_fewest_errors_and_is_reported(link):
    summary = equalize_link(link, 45_000, 5000, compare=True).summary()
    rows = {row["name"]: row for row in summary["comparison"]}
    assert set(rows) == {"slicer", "ffe", "dfe", "volterra", "lre", "trellis"}
    (selected,) = (row for row in rows.values() if row["chosen"])
    assert (selected["ber"], selected["model"]["kind"]) == (summary["ber"], summary["model"]["kind"])
    assert_no_more_errors(summary["bit_errors"], min(row["ber"] for row in rows.values()) * summary["bits"])
    assert selected["ber"] < rows["ffe"]["ber"] / 1.5
    assert [candidate["name"] for candidate in summary["model"]["rivals"]] == list(rows)
    json.dumps(summary)


def test_tie_selects_the_lowest_cost():
    result = equalize_link(FIRChannel("pam4", snr_db=14), 30_000, 5000)
    assert result.equalizer.cost.multiplications == 1


@pytest.mark.parametrize("max_cost", [1, 12, 100, 1000])
def test_max_cost_limits_every_candidate(max_cost):
    summary = equalize_link(SSMF(), 12_000, 4000, max_cost=max_cost).summary()
    assert max(candidate["multiplications"] for candidate in summary["model"]["rivals"]) <= max_cost
    assert summary["ber"] < {1: 0.2, 12: 0.04, 100: 0.015, 1000: 0.006}[max_cost]


def test_cli_compares_families_and_accepts_a_fixed_one(tmp_path, capsys):
    samples, tx_symbols = NMP("pam4", snr_db=24).simulate(8000)
    np.savez(path := tmp_path / "link.npz", rx=samples, tx=tx_symbols)
    arguments = ["equalize", f"{path}:rx", "--reference", f"{path}:tx"]
    assert main([*arguments, "--compare"]) == 0
    assert "trellis *" in capsys.readouterr().out
    assert main([*arguments, "--equalizer", "dfe:taps=31,feedback=3", "--json"]) == 0
    model = json.loads(capsys.readouterr().out)["model"]
    assert (model["kind"], model["taps"], model["feedback"]) == ("dfe", 31, 3)
    assert main([*arguments, "--equalizer", "ffe", "--max-cost", "9"]) == 2


def test_a_drifting_link_is_tracked():
    channel = NMP("pam4", snr_db=24)
    result = equalize_link(DriftingChannel(channel), 100_000, 3000)
    assert result.equalizer.adapt
    assert result.summary()["ber"] < 2e-3  # 6e-2 without adaptation; 1e-3 with the true channel.
    assert not equalize_link(channel, 100_000, 3000).equalizer.adapt


@pytest.mark.parametrize("taps", [(6, 7), (14, 15)], ids=["prbs7", "prbs15"])
@pytest.mark.parametrize("modulation", ["bpsk", "pam4"])
def test_no_family_beats_the_slicer_on_a_prbs_without_isi(modulation, taps):
    link = FIRChannel(modulation, snr_db=6 if modulation == "bpsk" else 13)
    tx_symbols = link.constellation.from_bits(generate_prbs(taps, 120_000))
    summary = us.equalize(link.transmit(tx_symbols, seed=3), reference=tx_symbols, train=20_000, compare=True).summary()
    rows = {row["name"]: row["ber"] for row in summary["comparison"]}
    assert min(rows.values()) > 0.97 * rows["slicer"]
    assert rows["slicer"] == pytest.approx(compute_pam_ber(link.constellation, link.snr_db), rel=0.1)


def test_selection_is_no_worse_than_the_slicer_without_isi():
    for seed, train in enumerate([300, 1000, 5000]):
        link = FIRChannel("pam4", snr_db=15)
        samples, tx_symbols = link.simulate(50_000, seed=seed)
        slicer_errors = np.count_nonzero((link.constellation.nearest(samples) != tx_symbols)[train:])
        assert_no_more_errors(len(us.equalize(samples, reference=tx_symbols, train=train).errors), slicer_errors)
