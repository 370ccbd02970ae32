"""Sweeps on real worker processes and a real Dask cluster, including killed processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from cluster import open_loopback_cluster

import unsmear as us
from unsmear.batch import executors
from unsmear.batch.executors import WorkerLostError, open_executor
from unsmear.equalizers.table import NAMES
from unsmear.experiments.sweeps import Experiment, run_sweep

EXPERIMENT_TOML = """
equalizers = ["dfe:taps=7,feedback=2"]
snr_db = [8, 13, 14, 16]
max_bits = 1e6
train = 1000
block = 50_000
[[links]]
kind = "nmp"
modulation = "bpsk"
"""


@pytest.fixture(scope="module")
def experiment_path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("experiment") / "experiment.toml").write_text(EXPERIMENT_TOML)
    return path


@pytest.fixture(scope="module")
def serial_results(experiment_path):
    run_sweep(Experiment.read(experiment_path), experiment_path.parent)
    return (experiment_path.parent / "results.csv").read_text()


@contextmanager
def start_sweep(experiment_path, output_directory, *options):
    """Start the sweep command, and yield its process once it has stored some blocks but not all."""
    command = [sys.executable, "-m", "unsmear", "sweep", experiment_path, "--out", output_directory, *options]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    try:
        while not (output_directory / "results.csv").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        assert "unfinished" in (output_directory / "results.csv").read_text()
        yield process
    finally:
        if process.poll() is None:
            process.kill()
        process.communicate()


def get_workers(process):
    return [child for child in process.children() if "spawn_main" in " ".join(child.cmdline())]


def test_killed_local_worker_does_not_change_counts(experiment_path, serial_results, tmp_path):
    with start_sweep(experiment_path, tmp_path, "--workers", "2") as process:
        get_workers(process)[0].kill()
        assert process.wait(300) == 0
        assert "a worker process died" in process.stderr.read()
    assert (tmp_path / "results.csv").read_text() == serial_results


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_killed_sweep_stops_workers_and_resumes(experiment_path, serial_results, tmp_path, signal_number):
    with start_sweep(experiment_path, tmp_path, "--workers", "2") as process:
        assert len(get_workers(process)) == 2
        process.send_signal(signal_number)
        stderr = process.communicate(timeout=60)[1]  # The workers share this pipe, so this waits for them to exit.
        assert process.returncode != 0
        assert "Traceback" not in stderr
    run_sweep(Experiment.read(experiment_path), tmp_path)
    assert (tmp_path / "results.csv").read_text() == serial_results


def test_killed_dask_worker_does_not_change_counts(experiment_path, serial_results, tmp_path):
    with (
        open_loopback_cluster(2) as (address, _, workers),
        start_sweep(experiment_path, tmp_path, "--scheduler", address) as process,
    ):
        workers[0].kill()
        assert process.wait(300) == 0
    assert (tmp_path / "results.csv").read_text() == serial_results


@pytest.mark.slow
def test_lost_scheduler_is_reported_and_sweep_resumes_on_new_cluster(experiment_path, serial_results, tmp_path):
    with (
        open_loopback_cluster(1) as (address, scheduler, _),
        start_sweep(experiment_path, tmp_path, "--scheduler", address) as process,
    ):
        scheduler.kill()
        stderr = process.communicate(timeout=120)[1]
        assert process.returncode == 2, stderr
        assert "scheduler disconnected" in stderr.splitlines()[-1]
    with open_loopback_cluster(2) as (address, *_), open_executor(scheduler=address) as executor:
        with pytest.raises(us.UnsmearError, match="cannot load the task"):
            executor.submit(get_workers, None).result()  # The cluster cannot import this file.
        run_sweep(Experiment.read(experiment_path), tmp_path, executor)
    assert (tmp_path / "results.csv").read_text() == serial_results


@pytest.mark.slow
def test_counts_are_independent_of_worker_count_for_every_equalizer(tmp_path):
    names, links = ["auto", *NAMES], [{"kind": "ssmf"}, {"kind": "rapp"}]
    experiment = Experiment.from_dict(
        {"links": links, "equalizers": names, "snr_db": [14], "train": 3000, "max_bits": 10**5}
    )
    with open_executor(2) as executor:
        rows = run_sweep(experiment, tmp_path / "two", executor)
    assert all(row.bit_errors for row in rows)
    assert rows == run_sweep(experiment, tmp_path / "one")


def test_task_that_kills_its_worker_does_not_affect_other_tasks():
    with open_executor(2) as executor:
        futures = [executor.submit(os._exit, 1), executor.submit(int, "x"), executor.submit(abs, -3)]
        assert [type(future.exception()) for future in futures] == [WorkerLostError, ValueError, type(None)]
        assert futures[2].result() == 3


def test_single_worker_runs_in_process():
    with open_executor(1) as executor:
        assert executor.submit(os.getpid).result() == os.getpid()
        assert isinstance(executor.submit(int, "x").exception(), ValueError)


def test_unavailable_cluster_raises_input_error(monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        for arguments, expected_message in [
            ((None, address), "cannot connect"),
            ((2, address), "not both"),
            ((None, ""), "empty"),
        ]:
            with pytest.raises(us.InputError, match=expected_message), open_executor(*arguments):
                pass
        monkeypatch.setitem(sys.modules, "distributed", None)
        with pytest.raises(us.InputError, match="pip install distributed"), open_executor(None, address):
            pass
