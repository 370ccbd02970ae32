"""Batch training of the perceptron by L-BFGS, with cross-validated regularization and no step size to tune."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.models.neural.perceptron import Network, Reparameterization, TrainingBatch
from unsmear.models.shortening import ShorteningFilter
from unsmear.models.training_set import TrainingSet
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization
from unsmear.training.llr_calibration import MIN_CALIBRATION_ERRORS, PosteriorScores

_MAX_SYMBOLS = 2**16  # In the final fit. Bounds its run time.
_MAX_FOLD_SYMBOLS = 2**13  # In each cross-validation fold: fewer, since every prior is fitted.
_PRIORS = ((0.05, 1.0), (0.3, 1.5), (1.0, 4.0), (2.0, 1.0))  # Empirical (deviation scale, precision), strongest first.
_MIN_PRECISION = 1e-6  # With no hidden layer: just enough to keep the weights finite on separable data.
_FOLD_ITERATIONS, _FINAL_ITERATIONS, _FEEDBACK_ITERATIONS = 120, 300, 60  # L-BFGS limits, which bound the run time.
_FEEDBACK_ROUNDS = 3  # Refits on the network's own soft decisions. Trades run time against their mismatch.
_FEEDBACK_PASSES = 4  # Fixed-point iterations per round. Each propagates soft decisions at least one symbol further.
_MAX_OVERFIT_RATIO = 3  # Validation errors per training error. Above it, the training scores are uninformative.
_MAX_LOGIT_SCALE = 1.5  # Limits upward calibration, since overconfidence costs more than underconfidence.


def fit_network(
    training: TrainingSet, linear: ShorteningFilter, hidden_count: int, activation: str, use_mse: bool, seed: int
) -> tuple[Array, float]:
    """Return the weights of a network on the inputs of `linear`, and the error probability that it predicts.

    A validation fold selects the prior, which sets how far the hidden units may deviate from the linear equalizer.
    """
    regressors, memory, points = linear.filter.features, linear.memory, training.constellation.points
    positions = np.flatnonzero(training.compute_usable_mask(memory, 0, 0, 0))[:_MAX_SYMBOLS]
    stop = int(positions[-1]) + 1
    regressor_rows, offsets = regressors.compute_rows(
        regressors.read_window(StreamBuffer(training.samples), Normalization(), 0, stop), stop
    )
    rx_samples = regressor_rows.ravel()[offsets[:, None] + positions]
    targets = (
        np.eye(len(points))[training.labels[positions]] if training.posterior is None else training.posterior[positions]
    )

    def build_inputs(feedback_symbols: Array) -> Array:
        delayed = feedback_symbols[positions - np.arange(1, memory + 1)[:, None]]
        return np.vstack([rx_samples, delayed.real, delayed.imag][: 2 + np.iscomplexobj(points)])

    feedback = -linear.feedback[None]
    if np.iscomplexobj(points):
        feedback = np.block([[feedback.real, -feedback.imag], [feedback.imag, feedback.real]])
    linear_weights, inputs = np.hstack([linear.filter.real_weights, feedback]), build_inputs(training.tx_symbols)
    # The activation's transition should be about as wide as the constellation's minimum distance.
    gain = 2 / training.constellation.spacing

    def score_weights(weights: Array, fold: slice) -> PosteriorScores:
        return PosteriorScores.from_posterior(
            net.compute_posterior(weights, inputs[:, fold]), training.labels[positions[fold]]
        )

    net, fold_scores = Network(len(inputs), hidden_count, activation, len(points)), None
    if hidden_count:
        fold_length = min(len(positions) // 2, _MAX_FOLD_SYMBOLS)
        folds = slice(fold_length), slice(fold_length, 2 * fold_length)
        first_batch, second_batch = (TrainingBatch(inputs[:, fold], targets[fold]) for fold in folds)
        candidates = [Reparameterization(net, inputs, linear_weights, gain, *prior) for prior in _PRIORS]
        fits = [
            (candidate, candidate.fit_point(candidate.draw_initial_point(seed), first_batch, use_mse, _FOLD_ITERATIONS))
            for candidate in candidates
        ]
        mapping, point = min(
            fits, key=lambda fit: second_batch.compute_loss(net, fit[0].to_weights(fit[1]), use_mse)[0]
        )
        if training.posterior is None:
            second_point = mapping.fit_point(mapping.draw_initial_point(seed), second_batch, use_mse, _FOLD_ITERATIONS)
            fold_weights = mapping.to_weights(point), mapping.to_weights(second_point)
            fold_scores = [  # Each fit on its own fold, then on the other fold.
                PosteriorScores(
                    np.hstack(
                        [
                            score_weights(weights, fold).log_odds
                            for weights, fold in zip(fold_weights, order, strict=True)
                        ]
                    )
                )
                for order in (folds, folds[::-1])
            ]
    else:
        mapping = Reparameterization(net, inputs, linear_weights, gain, 1.0, _MIN_PRECISION)
        point = mapping.draw_initial_point(seed)
    point = mapping.fit_point(point, TrainingBatch(inputs, targets), use_mse, _FINAL_ITERATIONS)

    soft_decisions = training.tx_symbols.copy()
    for _ in range(_FEEDBACK_ROUNDS if memory else 0):  # Detection feeds back soft decisions, so train on those.
        for _ in range(_FEEDBACK_PASSES):
            soft_decisions[positions] = net.compute_posterior(mapping.to_weights(point), inputs) @ points
            inputs = build_inputs(soft_decisions)
        point = mapping.fit_point(point, TrainingBatch(inputs, targets), use_mse, _FEEDBACK_ITERATIONS)
    weights = mapping.to_weights(point)
    if fold_scores:
        net.split_layers(weights)[1][:] *= _estimate_logit_scale(score_weights(weights, slice(None)), *fold_scores)
    return weights, float(1 - net.compute_posterior(weights, inputs).max(axis=1).mean())


def _estimate_logit_scale(final: PosteriorScores, in_sample: PosteriorScores, held_out: PosteriorScores) -> float:
    """Return the calibration factor, from the `final` fit's training scores and the two fold fits' scores."""
    if held_out.error_count < MIN_CALIBRATION_ERRORS / 2:
        return 1.0
    scale = held_out.fit_llr_scale()[0]
    if in_sample.error_count > held_out.error_count / _MAX_OVERFIT_RATIO:
        # Overconfidence is about proportional to weights per training symbol, so the final fit has less.
        size_ratio = in_sample.log_odds.shape[1] / 2 / final.log_odds.shape[1]
        scale = final.fit_llr_scale()[0] * (scale / in_sample.fit_llr_scale()[0]) ** size_ratio
    return min(scale, _MAX_LOGIT_SCALE)
