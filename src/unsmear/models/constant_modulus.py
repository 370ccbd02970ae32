"""Blind linear equalization of a block under the constant-modulus (CMA) criterion, that is, by minimum kurtosis."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.numerics import EPSILON
from unsmear.models.least_squares import compute_gram
from unsmear.models.regressors import Filter, Regressors
from unsmear.modulation.constellation import Constellation

_MAX_SYMBOLS = 2**14  # Bounds the run time and the size of the design matrix.
_MAX_ITERATIONS = 40  # Bounds the run time if the output does not converge.
_HALF_SPANS = (0, 2, 6, 16)  # Symbols on each side of the cursor: roughly geometric, so that few fits are needed.
_TAPS_PER_SYMBOL = 4  # Samples are decimated to about this rate, since closer ones are nearly collinear.
_SYMBOLS_PER_TAP = 100  # Symbols required per tap on one side: fourth moments are noisy.
_TAP_PENALTY = 8  # Relative cost per (tap / symbol). Empirical: offsets the overfitting of longer filters.
_DIAGONAL_LOADING = 1e-3  # Of the largest eigenvalue. Keeps whitening from amplifying noise-only directions.
_COMPLEX_GAIN, _REAL_GAIN = 3.0, 4.0  # c in `fit_cma_filter`: 1 above the Gaussian kurtosis, which damps the update.
_TOLERANCE = 2e-6  # 1 - correlation of successive outputs at convergence: a change of about -54 dB.


def select_cma_filter(constellation: Constellation, sps: int, samples: Array, cursor: int) -> Filter:
    """Return the filter centered on sample `cursor` whose length gives the lowest penalized constant-modulus cost."""
    symbol_count = min(len(samples) // sps, _MAX_SYMBOLS)
    half_spans = [span for span in _HALF_SPANS if span * min(sps, _TAPS_PER_SYMBOL) * _SYMBOLS_PER_TAP <= symbol_count]
    fits = []
    for span in half_spans:
        lags = np.arange(-span * sps - (sps - 1) // 2, span * sps + sps // 2 + 1)
        lags = lags[lags % max(sps // _TAPS_PER_SYMBOL, 1) == 0]
        cma_filter, cost = fit_cma_filter(
            Regressors.from_lags(constellation, sps, samples, cursor + lags), samples, symbol_count
        )
        fits.append((cma_filter, cost * (1 + _TAP_PENALTY * len(lags) / symbol_count)))
    return min(fits, key=lambda fit: fit[1])[0]


def equalize_with_cma(constellation: Constellation, sps: int, samples: Array) -> Array:
    """Return one blindly equalized output per symbol of `samples`, at unit power."""
    return select_cma_filter(constellation, sps, samples, 0).compute_outputs(samples, len(samples) // sps)[:, 0]


def fit_cma_filter(regressors: Regressors, samples: Array, symbol_count: int) -> tuple[Filter, float]:
    """Return the filter of unit output power that minimizes E |z|⁴ - 1 from a center-tap start, and that cost.

    Each step is w ← R⁻¹ E[conj(y) z (c - |z|²)], after Shalvi and Weinstein's super-exponential method, with c
    raised above their 2 or 3 so that the iteration does not oscillate on a short block.
    """
    design = regressors.build_design_matrix(samples, np.arange(symbol_count))
    mean = design.mean(axis=0)
    design -= mean
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gram(design) / symbol_count)
    whitening = eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + _DIAGONAL_LOADING * eigenvalues[-1] + EPSILON)
    whitened = (design @ whitening).astype(np.complex64 if np.iscomplexobj(design) else np.float32)
    center_tap = design[:, regressors.tap_count // 2 * regressors.part_count + np.arange(regressors.part_count)]
    initial = center_tap @ np.linalg.eigh(compute_gram(center_tap))[1][:, -1]
    outputs, c = initial / (initial.std() + EPSILON), _COMPLEX_GAIN if np.iscomplexobj(design) else _REAL_GAIN
    for _ in range(_MAX_ITERATIONS):
        desired = (outputs * (c - np.minimum(np.abs(outputs) ** 2, 2 * c))).astype(whitened.dtype)
        weights = (desired.conj() @ whitened).conj()
        previous_outputs, outputs = outputs, whitened @ weights
        rms = float(outputs.std()) + EPSILON
        weights, outputs = weights / rms, outputs / rms
        if np.abs(np.vdot(previous_outputs, outputs)) > symbol_count * (1 - _TOLERANCE):
            break
    taps = whitening @ weights
    return Filter(regressors, taps[None], -(mean @ taps)[None]), float(np.mean(np.abs(outputs) ** 4, dtype=float)) - 1
