"""Calibration of a least-squares FFE, DFE or Volterra filter: its MMSE bias, slicer thresholds and LLR scale."""

from dataclasses import dataclass

import numpy as np

from unsmear.core.arrays import Array
from unsmear.detectors.slicer import Slicer
from unsmear.detectors.thresholds import fit_boundaries
from unsmear.dsp.numerics import EPSILON
from unsmear.kernels import slicing
from unsmear.kernels.lock_detector import SEGMENT_LENGTH
from unsmear.models.least_squares import MAX_PARAMETER_FRACTION, MIN_RELATIVE_MSE, compute_gram
from unsmear.models.patterns import PatternTable
from unsmear.models.regressors import Regressors
from unsmear.models.shortening import ShorteningFilter
from unsmear.models.training_set import TrainingSet
from unsmear.modulation import posteriors
from unsmear.training.bootstrap import bootstrap_training_set
from unsmear.training.llr_calibration import PosteriorScores

_MAX_SYMBOLS = 2**15  # Training symbols used for calibration. Bounds the run time.
_MAX_DESIGN_SIZE = 2**21  # Matrix elements. Above it, the mean leverage is used for every row, to save time.
_MIN_BIAS = 0.05  # Gain of the symbol in the output. Limits the amplification when the bias is removed.
_SUFFICIENT_ERRORS = 1500  # Bit errors that determine the LLR scale without the bootstrap.
_OPEN_EYE_RATIO = 10  # Closed-eye MSE over the MSE. Above it (10 dB), the bootstrap would have too few errors too.
_BOOTSTRAP_BLOCKS = 4  # Posterior blocks of bootstrap symbols. Trades memory against the number of errors observed.
_LEVERAGE_RIDGE = 1e-4  # Of a column's energy. Keeps collinear regressors from inflating the leverage.
_MAX_LEVERAGE = 0.9  # Limits a leave-one-out residual to 10 times the training residual.
_RELIABLE_LLR = 12  # Nats. A correct bit with a larger LLR has a loss below 1e-5, and does not affect the scale.


@dataclass(frozen=True)
class FittedFilter:
    """`weights` have the layout of `kernels.adaptation`, and their output is `bias` times the symbol.

    `distortion` is the decision-directed MSE. The noise variance is `noise_fraction` of what `distortion` implies for
    equally spaced levels. `llr_scale` multiplies the LLRs, and `loss` is their expected log-loss per bit.
    """

    features: Regressors
    weights: Array
    bias: float
    distortion: float
    noise_fraction: float
    llr_scale: float
    thresholds: Array | None
    loss: float


def calibrate_filter(training: TrainingSet, fit: ShorteningFilter, optimize_thresholds: bool) -> FittedFilter:
    """Calibrate `fit` by simulating detection on `training` with leave-one-out residuals.

    A short training set has too few errors to determine the LLR scale, so a bootstrap supplies a prior value, which the
    actual residuals override as their error count grows. `optimize_thresholds` fits a real constellation's thresholds.
    """
    max_length = posteriors.compute_max_posterior_length(len(training.constellation))
    positions, outputs = _compute_ideal_outputs(training, fit, min(_MAX_SYMBOLS, max_length))
    points = training.constellation.points
    symbol_indices, tx_symbols = training.labels[positions], training.tx_symbols[positions]
    outputs = tx_symbols + (outputs - tx_symbols) * _compute_leave_one_out_gain(training, fit, positions)
    centered = tx_symbols - tx_symbols.mean()
    bias = max(float(np.vdot(centered, outputs).real / (np.vdot(centered, centered).real + EPSILON)), _MIN_BIAS)
    feedback = -fit.feedback[::-1] / bias

    thresholds = None
    if optimize_thresholds and not np.iscomplexobj(points):
        thresholds = fit_boundaries(outputs / bias, symbol_indices, points, training.constellation.probabilities)
    slicer = Slicer(training.constellation, thresholds)
    levels = PatternTable.from_observations(outputs[:, None] / bias, symbol_indices, len(points))
    variance = float(levels.scatter.sum()) / len(symbol_indices) + MIN_RELATIVE_MSE
    if bias == _MIN_BIAS:  # The output barely depends on the symbol, so its levels are not at the slicer's points.
        variance = float(np.mean(np.abs(outputs / bias - tx_symbols) ** 2))
    scores, mse = _simulate_detection(slicer, symbol_indices, outputs / bias, feedback, variance)
    prior_scale = None
    if (
        scores.error_count < _SUFFICIENT_ERRORS
        and mse > slicer.closed_eye_mse / _OPEN_EYE_RATIO
        and (bootstrap := bootstrap_training_set(training))
    ):
        bootstrap_positions, bootstrap_outputs = _compute_ideal_outputs(bootstrap, fit, _BOOTSTRAP_BLOCKS * max_length)
        if len(bootstrap_positions):
            prior_scale = _simulate_detection(
                slicer, bootstrap.labels[bootstrap_positions], bootstrap_outputs / bias, feedback, variance
            )[0].estimate_llr_scale()
    llr_scale = scores.estimate_llr_scale(prior_scale)
    weights = np.concatenate([fit.filter.weights[0], fit.filter.bias, feedback * bias])
    loss = float(scores.compute_losses(llr_scale).mean())
    noise_fraction = variance / float(slicer.estimate_noise_variance(mse))
    return FittedFilter(fit.filter.features, weights, bias, mse, noise_fraction, llr_scale, thresholds, loss)


def _compute_ideal_outputs(training: TrainingSet, fit: ShorteningFilter, max_count: int) -> tuple[Array, Array]:
    """Return the positions of up to `max_count` fitted symbols, and their outputs with error-free feedback."""
    mask = training.compute_fit_mask(fit.filter.features, fit.memory)
    positions = np.flatnonzero(mask if mask.any() else training.compute_usable_mask(0, 0, 0, 0))[:max_count]
    stop = int(positions.max(initial=0)) + 1
    postcursor_isi = np.convolve(training.tx_symbols[:stop], np.concatenate([[0], fit.feedback]))[positions]
    return positions, fit.filter.compute_outputs(training.samples, stop)[positions, 0] - postcursor_isi


def _compute_leave_one_out_gain(training: TrainingSet, fit: ShorteningFilter, positions: Array) -> Array | float:
    """Return 1 / (1 - leverage), which converts residuals to leave-one-out ones. Volterra terms make it nonuniform."""
    regressors = fit.filter.features.subset(np.flatnonzero(fit.filter.weights[0]))
    mean_leverage = min(fit.parameter_fraction, MAX_PARAMETER_FRACTION)
    if not regressors.has_products or len(positions) * len(regressors) > _MAX_DESIGN_SIZE:
        return 1 / (1 - mean_leverage)
    design = regressors.build_design_matrix(training.samples, positions)
    design = (design - design.mean(axis=0)) / (design.std(axis=0) + EPSILON)
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gram(design))
    leverage = np.abs(design @ eigenvectors) ** 2 @ (
        1 / (np.maximum(eigenvalues, 0) + _LEVERAGE_RIDGE * len(positions))
    )
    gain: Array = 1 / (1 - np.minimum(leverage * (mean_leverage / (leverage.mean() + EPSILON)), _MAX_LEVERAGE))
    return gain


def _simulate_detection(
    slicer: Slicer, symbol_indices: Array, ideal_outputs: Array, feedback: Array, noise_variance: float
) -> tuple[PosteriorScores, float]:
    """Return the bit scores and the decision-directed MSE, with decisions fed back instead of the true symbols."""
    tx_symbols, tap_count, count = slicer.constellation.points[symbol_indices], len(feedback), len(symbol_indices)
    feedforward = ideal_outputs - np.convolve(tx_symbols, np.concatenate([[0], feedback[::-1]]))[:count]
    outputs = slicer.to_output_rows(np.pad(feedforward, (tap_count, 0)))
    if tap_count:
        slicing.apply_feedback(
            outputs, tap_count, count, feedback.astype(slicer.dtype), slicer.tables, np.zeros_like(outputs)
        )
    mse = slicer.compute_decision_mse(slicer.from_output_rows(outputs[:, tap_count : tap_count + count]))
    noise_rows = np.tile(np.concatenate([[1, noise_variance], np.abs(feedback) ** 2]), (count // SEGMENT_LENGTH + 1, 1))
    llr = slicer.compute_posteriors(outputs, count, noise_rows).compute_llrs(slicer.constellation)
    bits = np.take(slicer.constellation.labels, symbol_indices, axis=0)
    if count > _MAX_SYMBOLS:
        is_informative = np.where(bits, llr, -llr) > -_RELIABLE_LLR
        llr, bits = llr[is_informative], bits[is_informative]
    return PosteriorScores.from_llrs(llr, bits), mse
