"""Training and LLRs under impulses and bursts of noise, for a detector that assumes stationary noise."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import maximum_filter1d

from unsmear.core.arrays import Array
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.models.noise_states import LEVELS, NoiseStates, compute_distances, estimate_usual_variance
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.modulation.posteriors import compute_max_posterior_length

_MIN_FIT_LENGTH = 2048  # Symbols. Fewer hold too few disturbances to estimate their rate.
_MAX_FIT_LENGTH = 2**16  # Symbols, which bounds the run time.
_EDGE_LENGTH = 32  # Symbols at each end of a segment that are not fitted, since they may lack their signal.
# No model is fitted unless one error, or the mean of a window of them, exceeds the usual power by these factors.
# Gaussian noise, real or complex, does either about once in 1e6 symbols.
_IMPULSE_RATIOS, _BURST_RATIO, _BURST_LENGTH = (24.0, 14.0), 1.8, 64
_MIN_IMPULSE_ENERGY = 0.03  # Of the errors' energy. Less does not disturb a fit, and may be a rare pattern's ISI.
_MAX_IMPULSE_RATE = 0.05  # More frequent errors are ISI that the filter leaves, and masking would leave few symbols.
_MIN_DEVIATION = 1 / 16  # Of the point spacing. Under less noise, five deviations are still far from an error.
_IMPULSE_GUARD = 2  # Symbols on each side, over which a filter spreads most of an impulse.
_MIN_EVIDENCE = 25.0  # In log-likelihood: more than the chain's parameters gain by chance.
# Per symbol, if too few symbols are known to check the result. The residual ISI of a nonlinear link gives up to half.
_MIN_UNCHECKED_EVIDENCE = 0.01
_CONCLUSIVE_EVIDENCE = 0.05  # Per symbol. This overrules known symbols, whose disturbances a model can memorize.
_MIN_CHECKED_LENGTH = 512  # Known symbols.
_MAX_LOSS_INCREASE = 2.0  # In nats on the known symbols. With more, the detector already models what was found.
# The fitted scale has a log-normal prior about the ratio of the noise powers. It is often larger, because disturbances
# also lower the detector's own calibration.
_SCALE_DEVIATION, _LOG_SCALE_RATIOS = 0.4, np.arange(-4, 21) * math.log(2) / 8
_SATURATED_LOG_ODDS = -25.0  # Below this, a posterior may be at a kernel's floor.
_MIN_PROBABILITY = 1e-9  # Limits the loss on one known symbol, which may be wrong in the reference.
_MIN_STATE_PROBABILITY = 1e-9  # A less probable state is left out.


@dataclass(frozen=True)
class DisturbanceCorrection:
    """Mixes a detector's likelihoods over the `states`, each time to the power `scale` over that state's level.

    `mse` is the error power of the equalized outputs that the detector expects.
    """

    states: NoiseStates
    mse: float
    scale: float

    def correct_posterior(self, detection: Detection, outputs: Array) -> Array:
        """Return the (n, M) posterior of `detection`, whose equalized `outputs` show the noise's state."""
        distances = compute_distances(outputs, detection.constellation)
        return self._mix(self._compute_log_odds(detection, distances), self.states.compute_posterior(distances)).T

    def _compute_log_odds(self, detection: Detection, distances: Array) -> Array:
        """Return the (M, n) log-likelihoods relative to the best. The `distances` extend those that have saturated."""
        constellation = detection.constellation
        log_odds = np.log(np.maximum(detection.posterior.T, 1e-37)) - _get_log_priors(constellation)
        log_odds -= log_odds.max(axis=0)
        decided = np.take_along_axis(distances, detection.symbols[None], axis=0)
        linear = (decided - distances) * np.float32((1.0 if constellation.is_complex else 0.5) / self.mse)
        return np.where(log_odds < _SATURATED_LOG_ODDS, np.minimum(log_odds, linear), log_odds)

    def _mix(self, log_odds: Array, state_posterior: Array) -> Array:
        mixed, log_priors = np.zeros_like(log_odds), _get_log_priors(self.states.constellation)
        for level, weights in zip(LEVELS, state_posterior.T.astype(np.float32), strict=True):
            used = np.flatnonzero(weights > _MIN_STATE_PROBABILITY)
            columns = used if 2 * len(used) < len(weights) else slice(None)
            masses = np.exp(np.maximum(log_odds[:, columns] * np.float32(self.scale / level), -60) + log_priors)
            mixed[:, columns] += masses * (weights[columns] / masses.sum(axis=0))
        return mixed


def fit_disturbance_correction(
    detection: Detection, outputs: Array, mse: float, known_indices: Array, previous: DisturbanceCorrection | None
) -> DisturbanceCorrection | None:
    """Return the correction for a segment that begins with `detection`, or None if its noise is stationary.

    Its first symbols are `known_indices`. `outputs` and `mse` are as in `DisturbanceCorrection`. Where it
    has too few symbols, or known ones, the `previous` correction of the same detector stands in.
    """
    constellation = detection.constellation
    max_length = min(_MAX_FIT_LENGTH, compute_max_posterior_length(len(constellation)) // 4)
    span = slice(_EDGE_LENGTH, min(len(outputs) - _EDGE_LENGTH, max_length))
    outputs, known = outputs[span], known_indices[span]
    errors = np.abs(outputs - constellation.points[detection.symbols[span]]) ** 2
    if len(outputs) < _MIN_FIT_LENGTH:
        return previous
    if not (previous or _has_outliers(errors, constellation)):
        return None
    states = NoiseStates.from_outputs(constellation, outputs)
    is_checked = len(known) >= _MIN_CHECKED_LENGTH
    if previous and not is_checked:
        return DisturbanceCorrection(states, mse, previous.scale * previous.states.variance / states.variance)
    if states.evidence < max(_MIN_EVIDENCE, 0 if is_checked else _MIN_UNCHECKED_EVIDENCE * len(outputs)):
        return None
    expected = DisturbanceCorrection(states, mse, mse / states.variance)
    if not is_checked:
        return expected
    detection, distances = detection[span][: len(known)], compute_distances(outputs[: len(known)], constellation)
    log_odds, state_posterior = expected._compute_log_odds(detection, distances), states.compute_posterior(distances)

    def compute_loss(posterior: Array) -> float:
        return -float(np.log(posterior[known, np.arange(len(known))] + _MIN_PROBABILITY).sum(dtype=float))

    def compute_cost(log_ratio: float) -> float:
        correction = replace(expected, scale=expected.scale * math.exp(log_ratio))
        return compute_loss(correction._mix(log_odds, state_posterior)) + (log_ratio / _SCALE_DEVIATION) ** 2 / 2

    cost, log_ratio = min((compute_cost(log_ratio), log_ratio) for log_ratio in _LOG_SCALE_RATIOS.tolist())
    is_worse = cost > compute_loss(detection.posterior.T) + _MAX_LOSS_INCREASE
    return (
        None
        if is_worse and states.evidence < _CONCLUSIVE_EVIDENCE * len(outputs)
        else replace(expected, scale=expected.scale * math.exp(log_ratio))
    )


def mask_impulses(constellation: Constellation, outputs: Array, symbol_indices: Array) -> Array:
    """Return `symbol_indices`, unknown around each impulse in a filter's `outputs`. Least squares would fit those."""
    errors = np.abs((outputs if constellation.is_complex else outputs.real) - constellation.points[symbol_indices]) ** 2
    is_impulse = errors > _IMPULSE_RATIOS[constellation.is_complex] * _estimate_usual_power(errors, constellation)
    if errors[is_impulse].sum() < _MIN_IMPULSE_ENERGY * errors.sum() or is_impulse.mean() > _MAX_IMPULSE_RATE:
        return symbol_indices
    return np.where(maximum_filter1d(is_impulse, 2 * _IMPULSE_GUARD + 1), UNKNOWN_SYMBOL, symbol_indices)


def _estimate_usual_power(squared_errors: Array, constellation: Constellation) -> float:
    floor = (_MIN_DEVIATION * constellation.spacing) ** 2
    return max(estimate_usual_variance(squared_errors, constellation.is_complex), floor)


def _has_outliers(squared_errors: Array, constellation: Constellation) -> bool:
    usual, is_complex = _estimate_usual_power(squared_errors, constellation), constellation.is_complex
    means = (
        squared_errors[: len(squared_errors) // _BURST_LENGTH * _BURST_LENGTH].reshape(-1, _BURST_LENGTH).mean(axis=1)
    )
    return bool(squared_errors.max() > _IMPULSE_RATIOS[is_complex] * usual or means.max() > _BURST_RATIO * usual)


def _get_log_priors(constellation: Constellation) -> Array:
    return np.asarray(np.log(constellation.probabilities / constellation.probabilities.max())[:, None], np.float32)
