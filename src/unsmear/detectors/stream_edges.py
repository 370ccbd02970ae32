"""Trellis initialization and termination: branch metrics where a filter or a pattern extends past the stream."""

import math

import numpy as np

from unsmear.core.arrays import Array
from unsmear.models.channel_model import ChannelModel
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

_NONLINEARITY = 0.02  # Of the absent symbols' ISI power: the error of that mean, at a distortion of -17 dB.


def compute_metric_weights(
    model: ChannelModel, llr_scale: float, start: int, count: int, sample_count: int, width: int
) -> Array | float:
    """Return the factor on each log-likelihood of `count` steps from `start`, padded to `width`, or one for all.

    Samples outside the stream's `sample_count` are taken as zero, which adds noise to the outputs that use them.
    """
    missing_fraction = model.filter.compute_missing_fraction(start, count, sample_count)
    if missing_fraction is None:
        return llr_scale
    noise_variance = model.mixture.variances.mean()
    added_variance = missing_fraction * (np.abs(model.filter.weights) ** 2).sum() if model.is_shortened else 0
    weights = np.zeros(width)
    weights[:count] = llr_scale * (1 - missing_fraction) * noise_variance / (noise_variance + added_variance)
    return weights


def terminate_metric_weights(model: ChannelModel, weights: Array, stop: int) -> None:
    """Scale `weights` in place to treat symbols from step `stop` on as noise: silence or other data may follow."""
    means, noise_variance = model.mixture.means, model.mixture.variances.mean()
    weights[stop:] = 0
    for step in range(max(stop - model.memory, 0), min(stop, len(weights))):
        isi_variance = means.reshape(model.modulation_order ** (stop - step), -1, means.shape[1]).var(axis=1).mean()
        weights[step] *= noise_variance / (noise_variance + isi_variance)


def compute_initial_state(
    model: ChannelModel, llr_scale: float, samples: StreamBuffer, scale: Normalization, assumes_running_start: bool
) -> Array:
    """Return the distribution of x[0], ..., x[L - 1] given the L outputs whose patterns begin before the stream.

    Either symbols or silence preceded the stream, with equal probability; with `assumes_running_start`, symbols did.
    """
    memory, order, means, variances = model.memory, model.modulation_order, model.mixture.means, model.mixture.variances
    outputs = model.filter.read_outputs(samples, scale, -memory, memory)
    weights = np.broadcast_to(compute_metric_weights(model, llr_scale, -memory, memory, samples.end, memory), memory)
    exponent = 1.0 if np.iscomplexobj(means) else 0.5

    def compute_log_density(output: Array, means: Array, variances: Array) -> Array:
        costs = np.abs(output - means) ** 2 / variances[:, None] + np.log(variances)[:, None]
        return np.asarray(-exponent * costs.sum(axis=1))

    running, silent = np.full(order**memory, -memory * math.log(order)), np.zeros(1)
    for output, weight in zip(outputs, weights, strict=True):
        running, silent = running.repeat(order), silent.repeat(order)
        if weight > 0:
            running += compute_log_density(output, means, variances / weight)
            # Silence acts like the mean of all symbols, up to the channel's nonlinearity.
            by_absent = means.reshape(-1, len(silent), means.shape[1])
            silent_variances = variances.mean() / llr_scale + _NONLINEARITY * by_absent.var(axis=0).mean(axis=1)
            silent += compute_log_density(output, by_absent.mean(axis=0), silent_variances)
        running = np.logaddexp.reduce(running.reshape(order, -1), axis=0)
    log_masses = running if assumes_running_start else np.logaddexp(running, silent)
    distribution: Array = np.exp(log_masses - np.logaddexp.reduce(log_masses)).astype(np.float32)
    return distribution
