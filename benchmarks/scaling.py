"""Sweep scalability: two workers against one, the CPU overhead per task, and the worker count that saturates it."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from cluster import open_loopback_cluster
from timing import print_table

from unsmear.batch.executors import open_executor
from unsmear.experiments.sweeps import Experiment, run_sweep

EXPERIMENT_TEMPLATE = """
equalizers = ["dfe", "trellis"]
snr_db = [22, 23, 24, 25]
min_errors = 1e9
max_bits = {bits}
[[links]]
kind = "nmp"
"""
MAX_BITS = 3 * 10**7  # Bits per sweep point: enough that startup is a small fraction of the run time.
SHORT_TASK_COUNT = 1000  # Enough that the total overhead exceeds the resolution of the CPU clock.
# Blocks so short that task dispatch dominates the CPU time.
SHORT_TASK_EXPERIMENT = {
    "links": [{"kind": "awgn"}],
    "equalizers": ["slicer"],
    "snr_db": [9],
    "train": 256,
    "block": 256,
}


def time_sweep_command(*options, max_bits=MAX_BITS):
    """Return the command's wall time in seconds, including startup and plotting, and the text of results.csv."""
    with tempfile.TemporaryDirectory() as directory:
        (experiment_path := Path(directory) / "plan.toml").write_text(EXPERIMENT_TEMPLATE.format(bits=max_bits))
        start = time.perf_counter()
        command = [sys.executable, "-m", "unsmear", "sweep", experiment_path, "--out", directory, *options]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start, (Path(directory) / "results.csv").read_text()


def measure_task_overhead(executor, processes):
    """Return the marginal CPU seconds per task of each of `processes`."""
    cpu_seconds = []
    for task_count in (10, 10, 10 + SHORT_TASK_COUNT):  # The first run warms up, and the second gives the fixed costs.
        before = [sum(process.cpu_times()[:2]) for process in processes]
        with tempfile.TemporaryDirectory() as directory:
            experiment = Experiment.from_dict(
                SHORT_TASK_EXPERIMENT | {"min_blocks": task_count, "max_bits": 256 * task_count, "bound": False}
            )
            assert run_sweep(experiment, directory, executor)[0].blocks == task_count
        cpu_seconds.append(
            [sum(process.cpu_times()[:2]) - start for process, start in zip(processes, before, strict=True)]
        )
    return [(total - fixed) / SHORT_TASK_COUNT for fixed, total in zip(*cpu_seconds[1:], strict=True)]


def main():
    time_sweep_command("--workers", "1", max_bits=10**6)  # Fills the kernel cache.
    runs = {
        f"`--workers {worker_count}`": time_sweep_command("--workers", str(worker_count)) for worker_count in (1, 2)
    }
    with open_executor(2) as executor:
        costs = {"The sweep, with local workers": measure_task_overhead(executor, [psutil.Process()])[0]}
    with open_loopback_cluster(2) as (address, scheduler, _):
        runs["Dask, two workers"] = time_sweep_command("--scheduler", address)
        with open_executor(scheduler=address) as executor:
            cpu_seconds = measure_task_overhead(executor, [psutil.Process(), psutil.Process(scheduler.pid)])
        costs |= zip(["The sweep, with Dask", "Dask's scheduler"], cpu_seconds, strict=True)

    serial_seconds, table = runs["`--workers 1`"]
    rows = (
        (name, f"{seconds:.1f}", f"{serial_seconds / seconds:.2f}", counts == table)
        for name, (seconds, counts) in runs.items()
    )
    print_table(["Run", "Seconds", "Against one worker", "Same counts"], rows)
    task_count = sum(int(line.split(",")[-3]) for line in table.splitlines()[1:])
    print(f"\n{task_count} tasks, of {serial_seconds / task_count:.2f} s each on average.")
    rows = ((name, f"{cost * 1e3:.1f}", f"{serial_seconds / task_count / cost:,.0f}") for name, cost in costs.items())
    print_table(["Process", "CPU ms per task", "Workers at saturation"], rows)


if __name__ == "__main__":
    main()
