"""A subspace estimator of the channel order, as a baseline. It is blind, but needs a linear, oversampled channel."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from unsmear.core.arrays import Array
from unsmear.models.least_squares import compute_gram

_EIGENVALUE_FLOOR = 1e-12  # Relative to the largest. Keeps rounding errors from making an eigenvalue zero or negative.


def estimate_order_by_eigenvalue_gap(samples: Array, sps: int = 2, window: int = 8) -> int:
    """Return the channel order L. The signal subspace of `window` symbol periods has rank `window` + L.

    The rank is the q that minimizes λ[q + 1] / (λ[q] - 2 λ[q + 1]), taken as 1 where λ[q + 1] > λ[q] / 3. λ are the
    eigenvalues of the sample covariance, in descending order.
    """
    windows = sliding_window_view(samples, window * sps)[::sps]
    eigenvalues = np.linalg.eigvalsh(compute_gram(windows - windows.mean(axis=0)))[::-1]
    eigenvalues = np.maximum(eigenvalues, _EIGENVALUE_FLOOR * eigenvalues[0])
    larger, smaller = eigenvalues[window - 1 : -1], eigenvalues[window:]
    return int(np.argmin(smaller / np.maximum(larger - 2 * smaller, smaller)))
