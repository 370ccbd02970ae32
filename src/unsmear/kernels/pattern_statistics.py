"""Running statistics for each symbol pattern."""

from unsmear.core.arrays import Array
from unsmear.kernels.compile import kernel


@kernel
def accumulate_statistics(observations: Array, patterns: Array, counts: Array, means: Array, scatter: Array) -> None:
    """For each observation y of a pattern k ≥ 0, update c += 1, scatter += |y - m|² (c - 1) / c and m += (y - m) / c.

    This is equation (8) of Ni and Adalı, with the variance in Welford's form, which is stable under a DC offset.
    """
    for n in range(len(patterns)):
        k = patterns[n]
        if k >= 0:
            counts[k] += 1
            weight = 1 / counts[k]
            for dimension in range(means.shape[1]):
                deviation = observations[n, dimension] - means[k, dimension]
                means[k, dimension] += weight * deviation
                scatter[k, dimension] += (1 - weight) * (
                    deviation.real * deviation.real + deviation.imag * deviation.imag
                )
