"""Runs the functions of flowgraph_scenarios.py in GNU Radio's Python, and computes what the library gives."""

import copy
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import unsmear as us
import unsmear.gnuradio
from unsmear.channels import FIRChannel
from unsmear.receiver.fitting import EqualizerSpec, fit_equalizer

GNURADIO_PYTHON = "/usr/bin/python3"
ROOT = Path(__file__).parents[2]
CLIENT_DIRECTORY = Path(unsmear.gnuradio.__file__).with_name("client")
SCENARIOS = Path(__file__).with_name("flowgraph_scenarios.py")
SCENARIO_TIMEOUT = 600  # Seconds: enough to compile every kernel on a busy machine.
TRAINING_COUNT = 1000
QPSK = FIRChannel("qpsk", [0.2j, 0.5, 1, 0.6, 0.4 - 0.3j, 0.1], snr_db=12, sps=2)


@functools.cache
def has_gnuradio():
    command = [GNURADIO_PYTHON, "-c", "import gnuradio.gr"]
    return os.path.exists(GNURADIO_PYTHON) and subprocess.run(command, capture_output=True).returncode == 0


def create_environment():
    if not has_gnuradio():
        pytest.skip(f"{GNURADIO_PYTHON} has no GNU Radio")
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    return {**os.environ, "PATH": search_path, "PYTHONPATH": str(CLIENT_DIRECTORY)}


def start_scenario(directory, name, arrays=None, **arguments):
    """The scenario's keyword arguments are `arrays` and `arguments`, and its current directory is `directory`."""
    np.savez(directory / "arguments.npz", **arrays or {})
    command = [GNURADIO_PYTHON, SCENARIOS, name, json.dumps(arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=directory, env=create_environment(), start_new_session=True, **pipes)


def run_scenario(directory, name, arrays=None, **arguments):
    """Return the scenario's result, and its standard error."""
    with start_scenario(directory, name, arrays, **arguments) as process:
        try:
            stdout, stderr = process.communicate(timeout=SCENARIO_TIMEOUT)
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    return json.loads(stdout.splitlines()[-1]), stderr


def simulate_capture(link, symbol_count):
    samples, tx_symbols = link.simulate(symbol_count, seed=1)
    return samples.astype(np.complex64 if np.iscomplexobj(samples) else np.float32), tx_symbols


def fit_library_equalizer(name, link, samples, training):
    training_samples = samples[: len(training) * link.sps]
    return fit_equalizer(EqualizerSpec(name, link.constellation, 1), link.sps, training_samples, training, samples[:0])


def detect_samples(equalizer, samples):
    equalizer = copy.deepcopy(equalizer)
    return us.Detection.join([equalizer.process(samples), equalizer.flush()])
