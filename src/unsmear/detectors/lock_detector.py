"""The lock detector of the mixture equalizers. `kernels.lock_detector` serves the symbol-by-symbol ones."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.models.channel_model import ChannelModel

LOCK_WINDOW = 32  # Symbols. The mean squared error of this many has a relative standard deviation of at most 25%.
_MAX_NOISE_RATIO = 4  # With known symbols, errors may have 6 dB more power than the model's noise,
_MAX_MISMATCH = 0.1  # plus this fraction of the signal power, for a channel that has drifted.
_MIN_POWER_RATIO = 10  # A window with 10 dB less power than the signal is a gap.
_NOISE_MARGIN = 1.1  # At low SNR the signal itself exceeds the rate-distortion bound, so allow its MSE and 10%.
_NEIGHBOR_COUNT = 4  # Windows on each side. One window can pass by chance; nine together do not.


def check_data_aided_lock(model: ChannelModel, outputs: Array, patterns: Array) -> Array:
    """Return, for each `LOCK_WINDOW` of `outputs`, whether it matches the transmitted `patterns` under `model`."""
    mixture, errors = model.mixture, model.compute_squared_errors(outputs, patterns)
    max_errors = _MAX_NOISE_RATIO * mixture.variances[patterns] + _MAX_MISMATCH * mixture.signal_variance
    limits = max_errors * (patterns != UNKNOWN_SYMBOL)
    return np.add.reduceat(errors - limits, np.arange(0, len(patterns), LOCK_WINDOW)) <= 0


def check_decision_directed_lock(model: ChannelModel, outputs: Array, patterns: Array) -> Array:
    """Return, for each `LOCK_WINDOW` of `outputs`, whether it matches the decided `patterns` better than noise could.

    Decisions minimize the error, so they fit even noise fairly well. But no choice among M symbols per step can bring
    the error of Gaussian noise below M^(-2 / coordinates) of its power: the rate-distortion bound.
    """
    mixture, starts = model.mixture, np.arange(0, len(patterns), LOCK_WINDOW)
    sizes, noise_variance = np.diff(starts, append=len(patterns)), mixture.variances.mean()
    error = np.add.reduceat(model.compute_squared_errors(outputs, patterns), starts)
    means = np.add.reduceat(outputs.astype(mixture.means.dtype), starts) / sizes[:, None]
    power = np.add.reduceat((np.abs(outputs - means.repeat(sizes, axis=0)) ** 2).mean(axis=1), starts)
    signal_distortion = _NOISE_MARGIN * noise_variance / (noise_variance + mixture.signal_variance)
    bound = max(model.modulation_order ** (-2 / model.filter.coordinate_count), signal_distortion)
    is_locked: Array = (error < 2 * bound * power) & (power > sizes * mixture.signal_variance / _MIN_POWER_RATIO)
    excess = np.convolve(error - bound * power, np.ones(2 * _NEIGHBOR_COUNT + 1))
    return is_locked & (excess[_NEIGHBOR_COUNT:-_NEIGHBOR_COUNT] < 0)
