"""The worker's start, stop, restart and failure, in real flowgraphs."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import unsmear as us
from tests.gnuradio.flowgraph_runner import (
    QPSK,
    TRAINING_COUNT,
    detect_samples,
    fit_library_equalizer,
    run_scenario,
    simulate_capture,
    start_scenario,
)

SETTINGS = {"modulation": "qpsk", "sps": 2, "equalizer": "ffe:taps=15"}
EXIT_TIMEOUT = 10  # Seconds: generous, for a busy machine.
# The real worker, except that its fit prints to standard output and never returns.
BLOCKED_WORKER = f"""#!{sys.executable}
import pathlib
import unsmear.gnuradio.frames
from unsmear.cli.main import main

def fit_indefinitely(*arguments):
    print("stray output", flush=True)
    pathlib.Path("fitting").touch()
    while True:
        pass

unsmear.gnuradio.frames.fit_equalizer = fit_indefinitely
main()
"""


@pytest.fixture
def arrays():
    samples, tx_symbols = simulate_capture(QPSK, 5000)
    return {"samples": samples, "training": tx_symbols[:TRAINING_COUNT]}


def write_executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return f"./{path.name}"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_constructor_names_the_cause_of_each_failure(tmp_path):
    future_prefix = r"UNSMEAR\000\143\000\000\000\000\000\000\000"
    scripts = {
        "echo 'no such command' >&2; exit 2": "exited with status 2: no such command",
        "echo 'a banner from a wrapper script'": "not the unsmear protocol",
        f"printf '{future_prefix}'": "protocol version 99, expected 2",
    }
    cases = [({"equalizer": "dfe:tap=3"}, "ValueError", "'tap'"), ({"worker": "absent"}, "WorkerError", "'absent'")]
    for index, (script, cause) in enumerate(scripts.items()):
        worker = write_executable(tmp_path / f"worker{index}", f"#!/bin/sh\n{script}\n")
        cases.append(({"worker": worker}, "WorkerError", cause))
    errors, stderr = run_scenario(tmp_path, "construct_blocks", variants=[variant for variant, _, _ in cases])
    for error, (_, error_type, cause) in zip(errors, cases, strict=True):
        assert error.startswith(error_type)
        assert cause in error
    assert not stderr


def test_a_worker_that_never_replies_times_out(tmp_path):
    variants = [{"worker": write_executable(tmp_path / "worker", "#!/bin/sh\nsleep 600\n")}]
    (error,), _ = run_scenario(tmp_path, "construct_blocks", variants=variants, start_timeout=0.2)
    assert "did not reply within 0.2 s" in error


def test_an_unused_worker_exits_and_a_failed_start_ends_the_flowgraph(arrays, tmp_path):
    (tmp_path / "worker").symlink_to(Path(sys.executable).with_name("unsmear"))
    result, stderr = run_scenario(tmp_path, "start_after_standby", arrays, worker="./worker", **SETTINGS)
    assert "cannot start the worker" in result["error"]
    assert stderr == f"the equalizer stopped: {result['error']}\n"


def test_an_endless_flowgraph_stops_though_nothing_references_the_block(arrays, tmp_path):
    assert run_scenario(tmp_path, "stop_unreferenced_block", arrays, **SETTINGS) == ([], "")


@pytest.mark.parametrize("is_idle", [False, True])
def test_a_killed_worker_ends_an_endless_flowgraph_with_one_error(is_idle, arrays, tmp_path):
    result, stderr = run_scenario(tmp_path, "kill_worker", arrays, is_idle=is_idle, **SETTINGS)
    assert "killed by signal 9" in result["error"]
    assert stderr == f"the equalizer stopped: {result['error']}\n"
    assert result["child_pids"] == []


def test_a_restarted_flowgraph_continues_its_stream_and_its_model(tmp_path):
    (samples, tx_symbols), name = simulate_capture(QPSK, 20_000), "dfe:taps=15,feedback=2,adapt=true"
    arrays, pause_sample_count = {"samples": samples, "training": tx_symbols[:TRAINING_COUNT]}, 15_001
    equalizer = fit_library_equalizer(name, QPSK, samples, arrays["training"])
    before_pause = equalizer.process(samples[:pause_sample_count])
    expected = us.Detection.join([before_pause, equalizer.process(samples[pause_sample_count:]), equalizer.flush()])
    pause = {"pause_sample_count": pause_sample_count, "pause_item_count": before_pause.llr.size}
    (first_run, second_run), _ = run_scenario(
        tmp_path, "restart_flowgraph", arrays, output="llr", **pause, **{**SETTINGS, "equalizer": name}
    )
    np.testing.assert_array_equal(first_run["items"], -expected.llr.ravel())
    np.testing.assert_array_equal(second_run["items"], -detect_samples(equalizer, samples[:4000]).llr.ravel())
    np.testing.assert_array_equal(us.load(tmp_path / "first.model").taps, equalizer.taps)
    assert second_run["child_pids"] == []


def test_stop_does_not_wait_for_a_fit(arrays, tmp_path):
    worker = write_executable(tmp_path / "worker", BLOCKED_WORKER)
    (elapsed, has_no_model, result), _ = run_scenario(
        tmp_path, "interrupt_fit", arrays, action="stop", worker=worker, **SETTINGS
    )
    assert elapsed < EXIT_TIMEOUT
    assert has_no_model
    assert (result["error"], result["child_pids"]) == (None, [])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_flowgraph_ends_the_worker_during_a_fit(signal_number, arrays, tmp_path):
    worker = write_executable(tmp_path / "worker", BLOCKED_WORKER)
    with start_scenario(tmp_path, "interrupt_fit", arrays, action="wait", worker=worker, **SETTINGS) as process:
        try:
            worker_pid = int(process.stdout.readline())
            os.killpg(process.pid, signal_number)  # The process group, as a terminal does for Ctrl-C.
            assert process.communicate(timeout=EXIT_TIMEOUT)[1] == ""
        finally:
            process.kill()
    deadline = time.monotonic() + EXIT_TIMEOUT
    while is_running(worker_pid):
        assert time.monotonic() < deadline
        time.sleep(0.02)
