"""The disk cache, on a copy of the package in fresh processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import unsmear

PROGRAM = """
import logging, numpy as np
logging.basicConfig(level="INFO")
from unsmear.modulation import constellation
from unsmear.modulation import posteriors
buffer = posteriors.PosteriorBuffer.from_posterior(np.array([[0.8, 0.2]]))
print(buffer.compute_llrs(constellation.Constellation.named("bpsk"))[0, 0])
"""

LOG_4 = 1.386294


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(
        Path(unsmear.__file__).parent, tmp_path / "unsmear", ignore=shutil.ignore_patterns("__pycache__")
    )


def start_process(package, program=PROGRAM, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment = {**inherited, "PYTHONPATH": str(package.parent), **variables}
    return subprocess.Popen(
        [sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for_result(process):
    """Return the value that `process` printed, and whether it compiled any kernel."""
    output, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert "Warning" not in stderr
    return pytest.approx(float(output), abs=1e-4), "compiling" in stderr


def test_cache_is_shared_repaired_and_invalidated_by_source_edits(package):
    concurrent_processes = [start_process(package), start_process(package)]
    assert [wait_for_result(process)[0] for process in concurrent_processes] == [LOG_4, LOG_4]
    assert wait_for_result(start_process(package)) == (LOG_4, False)

    (entry,) = package.rglob("*.nbc")
    entry.write_bytes(entry.read_bytes()[:100])
    assert wait_for_result(start_process(package)) == (LOG_4, True)

    dependency = package / "kernels" / "elementary.py"  # Not the file that holds the cached kernel.
    dependency.write_text(dependency.read_text().replace("fma(n, math.log(2.0)", "fma(n, 2 * math.log(2.0)"))
    assert wait_for_result(start_process(package)) == (2 * LOG_4, True)
    assert len(list(package.rglob("*.nbc"))) == 1


@pytest.mark.parametrize("debug_option", [{"NUMBA_BOUNDSCHECK": "1"}, {"NUMBA_OPT": "1"}], ids=str)
def test_code_compiled_with_debug_options_is_not_reused(package, debug_option):
    assert wait_for_result(start_process(package, **debug_option)) == (LOG_4, True)
    assert wait_for_result(start_process(package)) == (LOG_4, True)


def test_kernels_run_without_writable_cache_directory(package, tmp_path):
    # Root ignores permissions, so put regular files at the paths of the cache directories.
    (package / "kernels" / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    assert wait_for_result(start_process(package, HOME=str(home), XDG_CACHE_HOME=str(home))) == (LOG_4, True)
    assert not list(tmp_path.rglob("*.nbc"))


def test_second_process_compiles_nothing_for_equalize():
    program = """
from numba.core import event
import unsmear as us
with event.install_recorder("numba:compile") as recorder:
    samples, tx_symbols = us.channels.NMP("pam4", snr_db=20).simulate(9000)
    for name in ("auto", "trellis:algorithm=viterbi"):
        us.equalize(samples, reference=tx_symbols, equalizer=name).summary()
print(len(recorder.buffer))
"""
    package = Path(unsmear.__file__).parent
    wait_for_result(start_process(package, program))
    assert wait_for_result(start_process(package, program))[0] == 0
