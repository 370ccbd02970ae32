"""Kalman filtering and smoothing of a value and its rate.

The model is m[n] = v[n] + noise of variance R[n], v[n + 1] = v[n] + r[n] + a, and r[n + 1] = r[n] + b. A column of
`models` holds the variances of a, of b and of r[0].
"""

import math

from unsmear.core.arrays import Array
from unsmear.kernels.compile import kernel

_LOG_INTERVAL = 32  # Steps whose variances are multiplied before one logarithm is taken. The product cannot overflow.


@kernel
def score_models(measurements: Array, variances: Array, models: Array, scratch: Array, costs: Array) -> None:
    """costs[i] = n/2 ln Σ e²/S + ½ Σ ln S: the negative log-likelihood of model i, at its best overall scale.

    e is the one-step prediction error and S its variance. `scratch` has 7 rows, with a column for each model.
    """
    value, rate, p00, p01, p11 = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    energy, product, value_variance, rate_variance = scratch[5], scratch[6], models[0], models[1]
    for model in range(len(costs)):
        value[model], rate[model], energy[model], product[model], costs[model] = measurements[0], 0, 1e-30, 1, 0
        p01[model] = p11[model] = models[2, model]
        p00[model] = variances[0] + models[2, model] + value_variance[model]
    for step in range(1, len(measurements)):
        measurement, variance = measurements[step], variances[step]
        for model in range(len(costs)):
            a, b, c, error = p00[model], p01[model], p11[model], measurement - value[model]
            weight = 1 / (a + variance)
            energy[model] += error * error * weight
            product[model] *= a + variance
            new_rate = rate[model] + b * weight * error
            value[model], rate[model] = value[model] + a * weight * error + new_rate, new_rate
            a, b, c = a - weight * a * a, b - weight * a * b, c - weight * b * b
            p00[model], p01[model], p11[model] = a + 2 * b + c + value_variance[model], b + c, c + rate_variance[model]
        if step % _LOG_INTERVAL == 0:
            for model in range(len(costs)):
                costs[model], product[model] = costs[model] + math.log(product[model]), 1
    for model in range(len(costs)):
        costs[model] = (costs[model] + math.log(product[model]) + (len(measurements) - 1) * math.log(energy[model])) / 2


@kernel
def smooth_values(measurements: Array, variances: Array, model: Array, record: Array, smoothed: Array) -> None:
    """smoothed[n] = E[v[n] | all measurements] = prediction + P λ, by the Bryson-Frazier recursion for λ.

    `record` is scratch of shape (n, 5).
    """
    value, rate, p00, p01, p11 = measurements[0], 0.0, 1e6 * variances[0], 0.0, model[2]
    for step in range(len(measurements)):
        weight = 1 / (p00 + variances[step])
        score = (measurements[step] - value) * weight
        record[step, 0], record[step, 1], record[step, 2], record[step, 3] = value, p00, p01, score
        record[step, 4] = weight
        rate += p01 * score
        value += p00 * score + rate
        p00, p01, p11 = p00 - weight * p00 * p00, p01 - weight * p00 * p01, p11 - weight * p01 * p01
        p00, p01, p11 = p00 + 2 * p01 + p11 + model[0], p01 + p11, p11 + model[1]
    value_adjoint = rate_adjoint = 0.0
    for step in range(len(measurements) - 1, -1, -1):
        p00, p01 = record[step, 1], record[step, 2]
        rate_adjoint += value_adjoint
        value_adjoint += record[step, 3] - record[step, 4] * (p00 * value_adjoint + p01 * rate_adjoint)
        smoothed[step] = record[step, 0] + p00 * value_adjoint + p01 * rate_adjoint
