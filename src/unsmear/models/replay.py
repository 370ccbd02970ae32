"""The guard against predictable data: a replay of independent symbols through the channel estimated from it.

A model that is fitted to a repeating pattern, a short PRBS or line-coded data learns to predict the symbols, and its
BER is lower than the link's. One that is fitted to the replay can only equalize.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.dsp.numerics import EPSILON
from unsmear.models.channel_response import apply_channel_response, fit_sample_response
from unsmear.models.least_squares import NestedFit
from unsmear.models.training_set import TrainingSet
from unsmear.stream.buffer import StreamBuffer

_MIN_RELATIVE_VARIANCE = 0.05  # Of the mean noise power. The level-dependent fit can extrapolate to zero or below.


def replay_if_predictable(training: TrainingSet) -> TrainingSet:
    """Return the set to fit a model to: `training` if its symbols are independent, else its replay."""
    return replay_independent_symbols(training) if training.is_predictable else training


def replay_independent_symbols(training: TrainingSet) -> TrainingSet:
    """Return `training` with new symbols, and as samples the estimated channel's output plus the measured residual.

    The residual stays in order, which preserves its spectrum, tones and impulses.
    """
    fit, constellation = fit_sample_response(training), training.constellation
    count, (min_lag, max_lag) = len(training.labels), fit.response.features.extent
    # Symbols before and after the set give its ends their ISI.
    before, after = (
        -min_lag,
        max_lag + -(-len(training.samples) // training.sps) - training.period_start // training.sps,
    )
    drawn = np.random.default_rng(0).choice(
        len(constellation), before + max(count, after), p=constellation.probabilities
    )
    signal = apply_channel_response(fit.response, constellation.points[drawn], len(drawn))[before:]

    fitted_signal, residuals = fit.signal[fit.is_valid].ravel(), fit.residuals[fit.is_valid].ravel()
    compute_envelope = fit_noise_envelope(fitted_signal, residuals)
    noise = residuals / compute_envelope(fitted_signal) / math.sqrt(1 - fit.parameter_fraction)
    noise = np.roll(np.resize(noise, signal.size), int(fit.is_valid.argmax()) * training.sps)
    samples = (signal.ravel() + compute_envelope(signal.ravel()) * noise).astype(training.samples.dtype)
    is_known = training.labels != UNKNOWN_SYMBOL
    return replace(
        training,
        samples=StreamBuffer(samples, training.period_start).read(0, len(training.samples)),
        labels=np.where(is_known, drawn[before : before + count], UNKNOWN_SYMBOL).astype(training.labels.dtype),
        is_data_aided=is_known,
        posterior=None,
        error_probability=0.0,
        measured=training,
    )


def fit_noise_envelope(signal: Array, residuals: Array) -> Callable[[Array], Array | float]:
    """Return the relative noise amplitude as a function of the signal: 1, unless the dependence is significant."""

    def build_design(values: Array) -> Array:
        return np.column_stack([np.ones(len(values)), values.real, np.abs(values) ** 2])

    powers = np.abs(residuals) ** 2 / (np.mean(np.abs(residuals) ** 2) + EPSILON)
    fit = NestedFit.from_design(build_design(signal), powers)
    if (fit.rss[1] - fit.rss[3]) / fit.rss[3] < 2 * math.log(len(signal)) / len(signal):  # BIC, for two parameters.
        return lambda _: 1.0
    weights = fit.solve_weights()
    return lambda values: np.sqrt(np.maximum(build_design(values) @ weights, _MIN_RELATIVE_VARIANCE))
