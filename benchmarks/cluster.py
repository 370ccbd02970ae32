"""A real Dask scheduler and its workers, as separate processes on loopback."""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from distributed import Client


@contextmanager
def open_loopback_cluster(worker_count):
    """Start a cluster, and yield the scheduler's address, its process, and the worker processes."""
    with tempfile.TemporaryDirectory() as directory:
        processes, scheduler_file = [], Path(directory) / "scheduler.json"

        def start_process(*arguments):
            loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command = [sys.executable, "-m", "dask", *arguments, *loopback_options, "--scheduler-file", scheduler_file]
            processes.append(subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL))

        try:
            start_process("scheduler", "--port", "0")
            for _ in range(worker_count):
                start_process("worker", "--nthreads", "1", "--no-nanny", "--local-directory", directory)
            while not scheduler_file.exists():
                if processes[0].poll() is not None:
                    raise RuntimeError("the Dask scheduler exited during startup")
                time.sleep(0.05)
            with Client(scheduler_file=str(scheduler_file), set_as_default=False) as client:
                client.wait_for_workers(worker_count, timeout=120)
                address = client.scheduler.address
            yield address, processes[0], processes[1:]
        finally:
            for process in processes:
                process.kill()
                process.wait()
