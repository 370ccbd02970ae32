"""Change-point detection by Page's CUSUM test."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels import tracking


def find_change_point(evidence: Array, threshold: float) -> int | None:
    """Return the index from which the sum of `evidence` first falls by `threshold`, or None if it never does.

    If each value is a log-likelihood ratio for the present state, a false alarm has probability exp(-`threshold`).
    """
    index = tracking.run_cusum(np.require(evidence, np.float32, ["C", "W"]), threshold)
    return None if index < 0 else int(index)
