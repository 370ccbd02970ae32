"""`unsmear reproduce`, its subspace baseline, and every target at the full trial count."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from unsmear.channels import FIRChannel
from unsmear.cli.main import main
from unsmear.experiments.papers import blind, feedback, large_sample, order_rules, sign_change, suite
from unsmear.experiments.papers.eigenvalue_gap import estimate_order_by_eigenvalue_gap
from unsmear.experiments.papers.links import ORDER_CHANNELS, SPARSE_CHANNELS, build_lre_link
from unsmear.experiments.papers.results import TrialConfig
from unsmear.models.mixture.order_selection import OrderSelector

FULL_EFFORT = TrialConfig()

ROOT = Path(__file__).parents[3]


def test_command_writes_every_figure_and_claims_table(tmp_path, capsys):
    output_directory = tmp_path / "new" / "directory"
    assert main(["reproduce", "--out", str(output_directory), "--effort", "0.01", "--workers", "2"]) == 0
    page, rows = (
        (output_directory / "claims.md").read_text("utf-8"),
        json.loads((output_directory / "claims.json").read_text()),
    )
    figures = re.findall(r"\]\((.+\.png)\)", page)
    assert sorted(figures) == sorted(path.name for path in output_directory.glob("*.png"))
    assert len(figures) == 12
    assert all(imread(output_directory / name).std() > 0.05 for name in figures)
    assert len({row["section"] for row in rows}) == len(suite.EXPERIMENTS)
    stdout = capsys.readouterr().out
    for row in rows:
        assert f"| {row['claim']} | {row['result']} | {row['trials']} | {row['verdict']} |" in page
        assert row["result"] in stdout
        assert not re.search(r"\bnan\b", row["result"])
    # The paper's sample counts hold only without the block that rejects the next order.
    assert [row["verdict"] for row in rows if row["subject"].startswith("Sample counts")] == ["agrees", "disagrees"]
    for name in order_rules.INTERPRETATIONS:
        assert sum(name in row["subject"] for row in rows) == len(ORDER_CHANNELS) + len(SPARSE_CHANNELS)


def test_sample_count_equals_what_the_order_selector_consumes():
    link = ORDER_CHANNELS[1].build_link(10)
    selectors = [OrderSelector("bpsk", rule="paper").update(*link.simulate(21_000, seed=seed)) for seed in range(10)]
    assert len({selector.order for selector in selectors}) > 1
    for selector in selectors:
        assert selector.samples_used == order_rules.count_samples(selector.order + 1)


@pytest.mark.parametrize("channel", ORDER_CHANNELS[:4], ids=lambda channel: channel.name)
def test_paper_rule_finds_short_orders_on_shared_samples(channel):
    link, sample_count = channel.build_link(10), order_rules.count_samples(channel.order + 1)
    trials = (link.simulate(sample_count, seed=seed) for seed in range(20))
    assert {order_rules.select_order_on_shared_samples(*trial) for trial in trials} == {channel.order}


def test_uncreatable_output_directory_is_input_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["reproduce", "--out", str(tmp_path / "file")]) == 2
    assert "cannot write" in capsys.readouterr().err


def test_seed_determines_results(tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "EXPERIMENTS", {"decision feedback": feedback.run_experiment})
    first, repeated, other = (suite.reproduce_papers(tmp_path, effort=0.01, seed=seed) for seed in (1, 1, 2))
    assert first == repeated != other


@pytest.mark.parametrize("taps", [[1, 0.5], [1, -0.4, 0.5, 0.9], [0.9, 0.3, -0.4, 1, 0.5, -0.6]], ids=str)
def test_eigenvalue_gap_finds_the_order_of_a_clean_linear_channel(taps):
    link = FIRChannel("bpsk", taps, sps=2, snr_db=35)
    assert {estimate_order_by_eigenvalue_gap(link.simulate(300, seed=seed)[0] + 2) for seed in range(10)} == {
        link.memory
    }


def test_manual_references_only_existing_tests():
    referenced_tests = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/papers.md").read_text("utf-8")))
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    assert referenced_tests
    assert referenced_tests <= set(re.findall(r"def (test_\w+)", sources))


@pytest.mark.slow
@pytest.mark.parametrize("channel", [*ORDER_CHANNELS, *SPARSE_CHANNELS], ids=lambda channel: str(channel.taps))
def test_joint_rule_meets_success_rate_target(channel):
    orders = order_rules.run_joint_rule(channel, FULL_EFFORT)
    assert orders.shape == (3, 300)
    assert np.mean(orders == channel.order, axis=1).min() >= 0.98


@pytest.mark.slow
def test_lre_meets_sign_change_recovery_target():
    lre_errors, mse_errors = sign_change.compute_median_errors(
        sign_change.simulate_error_mask(build_lre_link(20), 0.2, FULL_EFFORT.generate_seeds(40, "sign change"))
    )
    assert 0 < 3 * lre_errors <= mse_errors


@pytest.mark.slow
def test_confidence_intervals_meet_coverage_target():
    assert 0.93 <= large_sample.compute_large_sample_estimates(FULL_EFFORT).is_covered.mean() <= 0.97


@pytest.mark.slow
def test_decision_feedback_meets_ber_target():
    feedforward_ber, feedback_ber = feedback.measure_bers(FULL_EFFORT.generate_seeds(5, "feedback"))
    assert 0 < feedback_ber <= feedforward_ber / 5


@pytest.mark.slow
@pytest.mark.parametrize("name", blind.NMP_LINKS)
@pytest.mark.parametrize(
    ("factory", "max_ratio"), [(blind.MIXTURE_FACTORY, 1.3), (blind.NETWORK_FACTORY, 1.5)], ids=["mixture", "lre"]
)
def test_blind_equalizers_meet_ber_target_on_nmp(factory, max_ratio, name):
    blind_ber, trained_ber = blind.measure_nmp_bers(
        factory, blind.NMP_LINKS[name], FULL_EFFORT.generate_seeds(3, "blind")
    )
    assert 0 < blind_ber <= max_ratio * trained_ber


@pytest.mark.slow
@pytest.mark.parametrize("modulation", blind.RANDOM_CHANNEL_SNRS_DB)
def test_blind_mixture_meets_ber_target_on_random_channels(modulation):
    ratios = blind.measure_random_channel_ratios(
        modulation, FULL_EFFORT.generate_seeds(30, ("random channels", modulation))
    )
    assert np.count_nonzero(ratios <= 1.5) >= 29
