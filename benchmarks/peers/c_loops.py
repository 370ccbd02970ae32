"""Compile `loops.c` and call it through ctypes."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

MODES = ("frozen", "adapting", "blind")


@cache
def _load_library():
    with tempfile.TemporaryDirectory() as directory:
        source, library_path = Path(__file__).with_name("loops.c"), f"{directory}/loops.so"
        # Linking with -ffast-math would flush subnormals to zero in the whole process, including unsmear's kernels.
        subprocess.run(
            ["cc", "-O3", "-march=native", "-ffast-math", "-fPIC", "-w", "-c", source, "-o", f"{library_path}.o"],
            check=True,
        )
        subprocess.run(
            ["cc", "-shared", f"{library_path}.o", "-o", library_path, "-lliquid", "-lmvec", "-lm"], check=True
        )
        return ctypes.CDLL(library_path)


def _call_function(name, *arguments):
    converters = {
        float: ctypes.c_float,
        int: ctypes.c_long,
        np.ndarray: lambda array: array.ctypes,
        type(None): ctypes.c_void_p,
    }
    getattr(_load_library(), name)(*(converters[type(argument)](argument) for argument in arguments))


def run_equalizer(name, samples, tx_points, constellation, taps, step, mode):
    """Return the decisions of "eqlms", "eqrls" or "plain", initialized to a center tap, with its delay removed."""
    points, delay = constellation.points.astype(samples.dtype), taps // 2
    level_count = round(len(points) ** (0.5 if constellation.is_complex else 1))
    initial_taps, decisions = np.eye(taps, dtype=samples.dtype)[delay], np.zeros(len(samples), np.int32)
    function = f"{name}_{'cccf' if constellation.is_complex else 'rrrf'}_run"
    sizes = len(samples), initial_taps, taps, step, MODES.index(mode)
    _call_function(function, samples, tx_points, *sizes, points, level_count, constellation.spacing, decisions)
    return decisions[delay:]


def run_bcjr(samples, means, variance):
    llr = np.zeros(len(samples), np.float32)
    _call_function("run_plain_bcjr", samples, len(samples), means.astype(np.float32), len(means) // 2, variance, llr)
    return llr
