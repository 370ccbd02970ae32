"""Overheads that the throughput benchmarks exclude: short calls, threading, startup and memory."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial

import numpy as np
from timing import load_captures, measure_best_time, print_table

import unsmear as us
from unsmear.channels import SSMF, FIRChannel
from unsmear.equalizers.table import parse_equalizer

LINK = FIRChannel("pam4", [1, 0.3, 0.1], snr_db=22)
SAMPLES, TX_SYMBOLS = LINK.simulate(2**23)
SAMPLES = SAMPLES.astype(np.float32)
PEER_CALL = "import numpy as np; from optic.dsp.equalization import ffe; from optic.utils import parameters; "
PEER_CALL += "x = np.random.default_rng(0).normal(size=32768); p = parameters(); p.prec = np.float32; ffe(x, x, p)"


def fit_equalizer(name, threads=1):
    return parse_equalizer(name, LINK.constellation, 1, threads).fit(SAMPLES[:5000], TX_SYMBOLS[:5000])


def time_stream(equalizer, chunk_size, sample_count):
    def process_chunks():
        for start in range(0, sample_count, chunk_size):
            equalizer.process(SAMPLES[start : start + chunk_size])

    return measure_best_time(process_chunks)[0]


def measure_short_calls(name):
    long_call_us, short_call_us = (
        time_stream(fit_equalizer(name), chunk_size, 2**20) / 1024 * 1e6 for chunk_size in (2**20, 1024)
    )
    return f"`{name}`", f"{long_call_us:.1f}", f"{short_call_us:.1f}", f"{2 * long_call_us + 20:.1f}"


def measure_thread_speedups():
    for name in ("ffe:taps=15", "ffe:taps=101", "volterra:taps=15,7,5", "trellis:memory=2,shorten=false"):
        one_thread_seconds, two_thread_seconds = (
            time_stream(fit_equalizer(name, threads), 2**23, 2**23) for threads in (1, 2)
        )
        yield f"`{name}`", f"{one_thread_seconds / two_thread_seconds:.2f}"
    samples, tx_symbols = SSMF().simulate(100_000)
    one_thread_seconds, two_thread_seconds = (
        measure_best_time(partial(us.equalize, samples, reference=tx_symbols, threads=threads), 3)[0]
        for threads in (1, 2)
    )
    yield "The automatic search", f"{one_thread_seconds / two_thread_seconds:.2f}"


def time_python_process(*arguments, repeat_count=3, **environment):
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=os.environ | environment)
        durations.append(time.perf_counter() - start)
    return f"{min(durations):.2f}"


def measure_startup():
    yield "Importing NumPy", time_python_process("-c", "import numpy")
    yield "`unsmear --help`", time_python_process("-m", "unsmear", "--help")
    with tempfile.TemporaryDirectory() as unsmear_cache, tempfile.TemporaryDirectory() as peer_cache:
        yield (
            "OptiCommPy's import and first `ffe`, cold cache",
            time_python_process("-c", PEER_CALL, repeat_count=1, NUMBA_CACHE_DIR=peer_cache),
        )
        yield "The same, warm cache", time_python_process("-c", PEER_CALL, NUMBA_CACHE_DIR=peer_cache)
        yield (
            "`unsmear demo`, cold cache",
            time_python_process("-m", "unsmear", "demo", repeat_count=1, NUMBA_CACHE_DIR=unsmear_cache),
        )
        yield "The same, warm cache", time_python_process("-m", "unsmear", "demo", NUMBA_CACHE_DIR=unsmear_cache)
    for _ in filter(lambda capture: capture[0] == "pon-pam4.mat", load_captures()):
        file = os.path.join(os.environ["UNSMEAR_CAPTURES"], "pon-pam4.mat")
        arguments = f"{file}:rxSamples", "--reference", f"{file}:txSymbols", "--sps", "2", "--train", "10000"
        yield "`unsmear equalize` on `pon-pam4.mat`", time_python_process("-m", "unsmear", "equalize", *arguments)


def measure_peak_memory(memory):
    equalizer, peaks_mb = fit_equalizer(f"trellis:memory={memory},shorten=false"), []
    for sample_count in (2**17, 2**20):
        tracemalloc.start()
        equalizer.process(SAMPLES[:sample_count])
        peaks_mb.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    return 4**memory, *(f"{peak:.0f}" for peak in peaks_mb)


if __name__ == "__main__":
    names = ("ffe:taps=15", "ffe:taps=15,adapt=true", "dfe:taps=15,feedback=5", "volterra:taps=15,7,5,adapt=true")
    names += ("lre:taps=15,hidden=32", "trellis:memory=2,shorten=false")
    print_table(
        ["µs for 1,024 symbols", "In long calls", "In calls of 1,024", "Target"], map(measure_short_calls, names)
    )
    print_table(["Two threads against one", "Speed-up"], measure_thread_speedups())
    print_table(["Process wall time", "Seconds"], measure_startup())
    print_table(["States", "Peak MB for 131,072 symbols", "For 1,048,576"], map(measure_peak_memory, (1, 3, 5)))
