"""Timing, table printing and capture loading, shared by the benchmarks."""

import os
import time
from pathlib import Path

import unsmear as us


def measure_best_time(function, repeat_count=5, warm_up=True):
    """Return the minimum seconds of `repeat_count` calls, and the last result. `warm_up` adds an untimed first call."""
    result, durations = warm_up and function(), []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return min(durations), result


def print_table(column_headers, rows):
    """Print a Markdown table, flushing each row as it is computed."""
    print("\n| " + " | ".join(column_headers) + " |\n" + "|---" * len(column_headers) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


# File name, sample variable, reference variable, samples per symbol, training length.
CAPTURES = [
    ("pon-pam4.mat", "rxSamples", "txSymbols", 2, 10_000),
    ("pof-pam2.mat", "PAMsymRx", "PAMsymTx", 1, 10_000),
    ("uwoc-pam16.mat", "PAMRxSig", "PAMsymTx", 8, 10_000),
    ("imdd-lcd.npz", "received", "sent", 1, 20_000),
    ("imdd-ssmf.npz", "received", "sent", 1, 20_000),
    ("imdd-ssmf.npz", "received", "sent", 1, 2_000),
]


def load_captures():
    """Yield (file name, samples, `us.equalize` options) for each public capture, if UNSMEAR_CAPTURES is set."""
    directory = os.environ.get("UNSMEAR_CAPTURES")
    for file, samples, reference, sps, training_length in CAPTURES if directory else []:
        samples, reference = (us.read(Path(directory) / file, name).samples for name in (samples, reference))
        yield file, samples, {"reference": reference, "sps": sps, "train": training_length}
