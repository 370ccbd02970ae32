"""Kalman smoothing of a slowly varying parameter, with the model and bandwidth of maximum likelihood."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels import kalman

_BANDWIDTHS = np.geomspace(2.0**-11, 2.0, 10)  # In radians per measurement.
_RATE_PRIOR = 1.0  # Variance of the initial rate, over a measurement's: as good as unknown.
_SELECTION_PENALTY = 3.0  # In log-likelihood: about ln(model count), so that chance seldom selects a varying model.
_IMPULSE_LENGTH = 257  # Measurements. A smoother with a longer response has negligible leverage.
# Columns as in `kernels.kalman`: a constant; a line; random walks without and with a rate; integrated random walks.
_MODELS = np.array(
    [
        (0.0, 0.0, 0.0),
        (0.0, 0.0, _RATE_PRIOR),
        *((width**2, 0.0, 0.0) for width in _BANDWIDTHS),
        *((width**2, 1e-4 * width**4, _RATE_PRIOR) for width in _BANDWIDTHS),
        *((0.0, width**4 / 4, _RATE_PRIOR) for width in _BANDWIDTHS),
    ]
).T.copy()


def smooth_series(measurements: Array, variances: Array, group_size: int = 1) -> tuple[Array, float]:
    """Return the posterior mean of a parameter at each of its uniformly spaced `measurements`, and the leverage.

    Only the ratios of the noise `variances` matter. Groups of `group_size` measurements are averaged first, for speed.
    The leverage is the weight of a group in its own estimate, in the steady state.
    """
    count, weights = len(measurements), 1 / variances
    starts = np.arange(0, count, group_size)
    group_weights = np.add.reduceat(weights, starts)
    means = np.add.reduceat(measurements * weights, starts) / group_weights
    relative_variances = group_weights[len(starts) // 2] / group_weights
    costs, smoothed = np.empty(_MODELS.shape[1]), np.empty(len(means))
    kalman.score_models(means, relative_variances, _MODELS, np.empty((7, len(costs))), costs)
    costs[2:] += _SELECTION_PENALTY
    model = _MODELS[:, costs.argmin()].copy()
    kalman.smooth_values(means, relative_variances, model, np.empty((len(means), 5)), smoothed)
    impulse, response = (np.arange(_IMPULSE_LENGTH) == _IMPULSE_LENGTH // 2) * 1.0, np.zeros(_IMPULSE_LENGTH)
    if model[:2].any():
        kalman.smooth_values(impulse, np.ones(_IMPULSE_LENGTH), model, np.empty((_IMPULSE_LENGTH, 5)), response)
    leverage = float(response[_IMPULSE_LENGTH // 2])
    if group_size == 1 or len(means) == 1:
        return smoothed if group_size == 1 else np.full(count, smoothed[0]), leverage
    extended = np.concatenate([[2 * smoothed[0] - smoothed[1]], smoothed, [2 * smoothed[-1] - smoothed[-2]]])
    centers = np.arange(-1, len(means) + 1) * group_size + (group_size - 1) / 2
    return np.asarray(np.interp(np.arange(count), centers, extended)), leverage
