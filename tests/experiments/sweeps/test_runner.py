import csv
import random
from concurrent.futures import Executor
from pathlib import Path

import pytest
from scipy.stats import norm

from unsmear.batch.executors import InProcessExecutor
from unsmear.cli.main import main
from unsmear.experiments.sweeps import Experiment, run_sweep, runner
from unsmear.experiments.sweeps.accumulator import PointAccumulator
from unsmear.experiments.sweeps.blocks import measure_block
from unsmear.experiments.sweeps.output_directory import open_output_directory

SMALL_EXPERIMENT = {
    "links": [{"kind": "fir", "modulation": "bpsk", "taps": [1, 0.5]}],
    "equalizers": ["ffe:taps=5"],
    "snr_db": [4, 10, 30],
    "min_errors": 100,
    "max_bits": 30_500,
    "train": 500,
    "block": 1000,
}

EXPERIMENT_TOML = 'equalizers = ["slicer"]\nsnr_db = [3]\nblock = 1e3\ntrain = 200\n[[links]]\nkind = "awgn"\n'


class CountingExecutor(InProcessExecutor):
    def __init__(self, max_task_count=None):
        self.task_count, self._max_task_count = 0, max_task_count

    def submit(self, *task):
        if self.task_count == self._max_task_count:
            raise KeyboardInterrupt
        self.task_count += 1
        return super().submit(*task)


def run_small_sweep(output_directory, executor=None, **overrides):
    return run_sweep(Experiment.from_dict(SMALL_EXPERIMENT | overrides), output_directory, executor)


def read_results(directory):
    with (directory / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_bpsk_awgn_ber_matches_theory(tmp_path):
    settings = {"links": [{"kind": "awgn"}], "equalizers": ["slicer"], "snr_db": list(range(-5, 11)), "block": 50_000}
    rows = run_small_sweep(tmp_path, **settings, train=10_000, min_errors=300, max_bits=10**6)
    theoretical_bers = [norm.sf(10 ** (row.snr_db / 20)) for row in rows]
    for row, ber in zip(rows, theoretical_bers, strict=True):
        assert abs(row.bit_errors - ber * row.bits) < 4 * (ber * (1 - ber) * row.bits) ** 0.5
        assert row.ber_high - row.ber_low < 8 * (ber / row.bits) ** 0.5
    # The two curves share their noise. Of 16 intervals at 95%, four or more miss with probability 0.007.
    assert sum(not row.ber_low <= ber <= row.ber_high for row, ber in zip(rows, theoretical_bers, strict=True)) <= 2 * 3


def test_points_stop_at_min_errors_or_max_bits(tmp_path):
    low_snr, mid_snr, high_snr, *bound_rows = run_small_sweep(tmp_path)
    assert (high_snr.status, high_snr.bits, high_snr.bit_errors, high_snr.ber_low) == ("budget", 30_500, 0, 0)
    assert high_snr.ber_high > 3 / 30_500
    assert (low_snr.status, mid_snr.status) == ("errors", "errors")
    assert mid_snr.blocks > low_snr.blocks
    point = list(Experiment.from_dict(SMALL_EXPERIMENT).iter_points())[1][2]
    errors = [measure_block(point, index, 1000).bit_errors for index in range(mid_snr.blocks)]
    assert sum(errors[:-1]) < 100 <= sum(errors) == mid_snr.bit_errors
    assert bound_rows[1].equalizer == "known channel"
    assert bound_rows[1].ber_high < mid_snr.ber_low
    assert [int(row["bit_errors"]) for row in read_results(tmp_path)][:2] == [low_snr.bit_errors, mid_snr.bit_errors]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert run_small_sweep(tmp_path, min_blocks=7)[0].blocks == 7


def test_row_is_independent_of_block_completion_order():
    experiment, rows = Experiment.from_dict(SMALL_EXPERIMENT), set()
    for seed in range(4):
        accumulator, pending, shuffle = (
            PointAccumulator(experiment, *list(experiment.iter_points())[1]),
            [],
            random.Random(seed).shuffle,
        )
        while accumulator.is_unfinished:
            pending += iter(accumulator.request_block, None)
            shuffle(pending)
            index, symbol_count = pending.pop()
            accumulator.add_block(index, measure_block(accumulator.point, index, symbol_count))
        rows.add(accumulator.row)
    assert len(rows) == 1


@pytest.mark.parametrize(
    "link",
    [{"kind": "lcd"}, {"kind": "backplane"}, {"kind": "drifting"}]
    + [{"kind": "fir", key: value} for key, value in (("noise_taps", [1, 1]), ("shot_noise", 0.5), ("carrier", 0.01))],
)
def test_bound_is_omitted_where_trellis_is_not_optimal(link):
    assert {
        point.equalizer for *_, point in Experiment.from_dict(SMALL_EXPERIMENT | {"links": [link]}).iter_points()
    } == {"ffe:taps=5"}


@pytest.mark.parametrize(("min_blocks", "expects_warning"), [(1, True), (25, False)])
def test_too_few_fades_log_warning(min_blocks, expects_warning, caplog):
    Experiment.from_dict(
        SMALL_EXPERIMENT | {"links": [{"kind": "rayleigh"}], "min_blocks": min_blocks, "max_bits": 10**6}
    )
    assert ("few fades" in caplog.text) == expects_warning


def test_interrupted_sweep_resumes_from_stored_blocks(tmp_path):
    expected = run_small_sweep(tmp_path / "whole", uninterrupted := CountingExecutor())
    with pytest.raises(KeyboardInterrupt):
        run_small_sweep(tmp_path, CountingExecutor(max_task_count=20))
    assert {"errors", "unfinished"} <= {row["status"] for row in read_results(tmp_path)}
    assert run_small_sweep(tmp_path, resumed := CountingExecutor()) == expected
    assert resumed.task_count <= uninterrupted.task_count - 20
    assert run_small_sweep(tmp_path, Executor()) == expected  # The base class raises if any task is submitted.


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"train": 400}, {"max_bits": 40_000}, {"links": [SMALL_EXPERIMENT["links"][0] | {"taps": [1, 0.9]}]}],
    ids=lambda change: next(iter(change)),
)
def test_changed_experiment_archives_results_and_reuses_only_matching_blocks(tmp_path, change):
    first, original_table = run_small_sweep(tmp_path, bound=False), (tmp_path / "results.csv").read_bytes()
    assert (
        first
        != run_small_sweep(tmp_path, bound=False, **change)
        == run_small_sweep(tmp_path / "fresh", bound=False, **change)
    )
    assert (tmp_path / "earlier-1" / "results.csv").read_bytes() == original_table
    assert run_small_sweep(tmp_path, Executor(), bound=False) == first


@pytest.fixture
def run_sweep_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(text, *options):
        Path("experiment.toml").write_text(text)
        status = main(["sweep", "experiment.toml", "--out", "out", *(options or ["--workers", "1"])])
        return status, [line for line in capsys.readouterr().err.splitlines() if not line.endswith("...")]

    return run_command


def test_link_names_are_escaped_in_table_and_figure(run_sweep_command, tmp_path):
    assert run_sweep_command(EXPERIMENT_TOML + "name = '=1+1, \"$\\x{$\"'") == (0, [])
    assert read_results(tmp_path / "out")[0]["link"] == '\'=1+1, "$\\x{$"'


def test_failed_point_does_not_stop_sweep(run_sweep_command, tmp_path, monkeypatch):
    def measure_unless_trellis(point, *block):
        if point.equalizer == "trellis":
            raise MemoryError
        return measure_block(point, *block)

    monkeypatch.setattr(runner, "measure_block", measure_unless_trellis)
    status, messages = run_sweep_command(EXPERIMENT_TOML.replace('"slicer"', '"trellis", "slicer"'))
    rows = read_results(tmp_path / "out")
    assert (status, [row["status"] for row in rows]) == (2, ["failed", "errors", "errors"])
    assert messages[0] == f"warning: awgn, trellis, 3 dB: {rows[0]['message']}"
    assert "1 of 3 points failed" in messages[1]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("min_error = 5\n" + EXPERIMENT_TOML, "unknown key 'min_error' for an experiment; did you mean 'min_errors'"),
        (EXPERIMENT_TOML + "modulaton = 'qpsk'", "'modulaton'"),
        (EXPERIMENT_TOML + "max_bits = 5", "'max_bits'"),
        (EXPERIMENT_TOML.replace("kind", "knid"), "knid"),
        (EXPERIMENT_TOML.replace("links", "link"), "'link'"),
        (EXPERIMENT_TOML.replace("snr_db = [3]", ""), "no snr_db"),
        (EXPERIMENT_TOML.replace("[3]", "[3, 3.0]"), "2 times in snr_db"),
        (EXPERIMENT_TOML.replace("[3]", "[nan]"), "snr_db #1"),
        (EXPERIMENT_TOML.replace("1e3", "true"), "block"),
        (EXPERIMENT_TOML.replace("slicer", "dfe:tap=3"), "'tap'"),
        (EXPERIMENT_TOML + "[[links]]\nkind = 'awgn'", "a unique name"),
        (EXPERIMENT_TOML + "kind =", "not TOML"),
    ],
)
def test_invalid_experiment_gives_one_error_line_and_no_output(run_sweep_command, tmp_path, text, expected_message):
    status, (message,) = run_sweep_command(text)
    assert status == 2
    assert expected_message in message
    assert not (tmp_path / "out").exists()


def test_locked_or_corrupt_database_is_not_modified(run_sweep_command, tmp_path):
    with open_output_directory(tmp_path / "out"):
        assert run_sweep_command(EXPERIMENT_TOML) == (2, ["unsmear: another sweep is running in out"])
    (database_path := tmp_path / "out" / "blocks.sqlite").write_text("something else" * 99)
    assert run_sweep_command(EXPERIMENT_TOML) == (2, ["unsmear: cannot use out/blocks.sqlite: file is not a database"])
    assert database_path.read_text() == "something else" * 99


@pytest.mark.slow
def test_example_trellis_ber_reaches_known_channel_bound(tmp_path):
    assert main(["sweep", str(Path(__file__).parents[3] / "examples" / "sweep.toml"), "--out", str(tmp_path)]) == 0
    learned_rows, known_channel_rows = (
        [row for row in read_results(tmp_path) if row["equalizer"] == name] for name in ("trellis", "known channel")
    )
    assert len(known_channel_rows) == 8
    for learned_row, bound_row in zip(learned_rows, known_channel_rows, strict=True):
        assert float(learned_row["ber_low"]) < float(bound_row["ber_high"])
