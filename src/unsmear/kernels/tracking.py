"""The tracking loops: timing recovery, carrier recovery (PLL), AGC and DC removal, on a linear equalizer's output."""

import math

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.compile import inline_kernel, kernel

STEP_LENGTH = 4  # Symbols per loop update: short enough for laser phase noise, long enough to hide the update's cost.
INTERPOLATOR_LENGTH = 8  # Taps. At 2 samples per symbol, the interpolation error is 45 dB below the signal.
# Limits on a loop's value, which out of lock would otherwise diverge: none for the phase; 26 dB for the gain.
_MAX_VALUES = (1024.0, math.inf, 3.0, 8.0)
_MAX_INNOVATIONS = (2.0, 4.0, 2.0, 4.0)  # Beyond a detector's noise, so that a glitch cannot kick a loop far.
# The tracked parameters: symbol periods, radians, natural logarithm of the gain, and input units.
TIMING, PHASE, GAIN, OFFSET = range(4)
# The columns of `loops`: a Kalman filter's state, its covariance, and the variances that a step adds to that state.
VALUE, RATE, VALUE_VARIANCE, COVARIANCE, RATE_VARIANCE, VALUE_DIFFUSION, RATE_DIFFUSION = range(7)
LOOP_SIZE = 7
# The first axis of `detectors`, and its last: error = BIAS + SLOPE (true - estimate) + SLOPE × noise of NOISE_VARIANCE.
DECISION_DIRECTED, DATA_AIDED = range(2)
BIAS, SLOPE, NOISE_VARIANCE = range(3)


@inline_kernel
def _interpolate(samples: Array, start: int, taps: Array) -> complex:
    real = imaginary = np.float32(0)
    for index in range(INTERPOLATOR_LENGTH):
        sample = samples[np.uintp(start + index)]
        real, imaginary = real + taps[index] * sample.real, imaginary + taps[index] * sample.imag
    return complex(real, imaginary)


@inline_kernel
def _update_loop(loop: Array, innovation: float, noise_variance: float) -> None:
    """Apply one Kalman measurement update, then predict value ← value + rate."""
    p00, p01, p11 = loop[VALUE_VARIANCE], loop[COVARIANCE], loop[RATE_VARIANCE]
    weight = 1 / (p00 + noise_variance)
    loop[RATE] += p01 * weight * innovation
    loop[VALUE] += p00 * weight * innovation + loop[RATE]
    p00, p01, p11 = p00 - weight * p00 * p00, p01 - weight * p00 * p01, p11 - weight * p01 * p01
    loop[VALUE_VARIANCE], loop[COVARIANCE] = p00 + 2 * p01 + p11 + loop[VALUE_DIFFUSION], p01 + p11
    loop[RATE_VARIANCE] = p11 + loop[RATE_DIFFUSION]


@kernel
def track_symbols(
    filtered: Array,
    geometry: tuple[float, int, complex, float],
    interpolator: Array,
    known: Array,
    demapper: tuple[Array, float, float, float],
    detectors: Array,
    loops: Array,
    is_closed: bool,
    values: Array,
    innovations: Array,
    results: tuple[Array, Array, Array, Array],
) -> None:
    """z[k] = exp(gain) (u(origin + sps (k + timing)) exp(-j phase) - dc_gain offset) + bias, where u is `filtered`.

    `geometry` is (origin, sps, bias, dc_gain). With x[k] = `known`[k] while that lasts and E[x | z[k]] afterwards, the
    errors are -Re((x[k] - x[k-1])* (z[k - ½] - (x[k] + x[k-1]) / 2)) for timing (a decision-directed Gardner detector),
    Im(z x*) for phase, Re(z* (x - z)) for gain (x* in place of z* if x is known), and Re(z - x) for the offset.

    If `is_closed`, `loops` write their predictions to `values`; otherwise `values` is given. Each row is one step, and
    holds at its symbol 2. `innovations` gets each step's calibrated errors. `demapper` is a `SoftDemapper`'s table,
    limit, 1 / (2 variance) and log normalizer; `results` get z, x, -ln p(z) and E|z - x|².
    """
    origin, sps, bias, dc_gain = geometry
    table, limit, precision, log_normalizer = demapper
    outputs, decisions, costs, squared_errors = results
    row_count, column_count, step_count = table.shape[0], table.shape[1], len(values)
    density, is_complex, previous = row_count / (2 * limit), column_count > 1, 0j
    max_start = len(filtered) - INTERPOLATOR_LENGTH - sps * STEP_LENGTH
    for step in range(step_count):
        if is_closed:
            for parameter in range(4):
                values[step, parameter] = loops[parameter, VALUE]
            frequency = loops[PHASE, RATE] / STEP_LENGTH
        else:
            before, after = max(step - 1, 0), min(step + 1, step_count - 1)
            frequency = (values[after, PHASE] - values[before, PHASE]) / (max(after - before, 1) * STEP_LENGTH)
        position = origin + sps * (step * STEP_LENGTH + values[step, TIMING]) - (INTERPOLATOR_LENGTH // 2 - 1)
        position = min(max(1.0, position), max_start)
        start = int(position)
        taps = interpolator[int((position - start) * (len(interpolator) - 1) + 0.5)]
        gain, phase = math.exp(min(max(-8.0, values[step, GAIN]), 8.0)), values[step, PHASE] - 2 * frequency
        rotation = complex(gain * math.cos(phase), -gain * math.sin(phase)) if phase else complex(gain)
        increment = complex(1 - frequency * frequency / 2, -frequency)
        constant = bias - gain * dc_gain * values[step, OFFSET]
        is_known = (step + 1) * STEP_LENGTH <= len(known)
        timing_error = phase_error = gain_error = offset_error = 0.0
        for index in range(step * STEP_LENGTH, (step + 1) * STEP_LENGTH):
            if sps == 1:
                z = complex(filtered[start + INTERPOLATOR_LENGTH // 2 - 1]) * rotation + constant
            else:
                z = _interpolate(filtered, start, taps) * rotation + constant
            if is_known:
                x, cost, posterior_variance = complex(known[index]), log_normalizer, 0.0
            else:
                row = int(min(max(0.0, (z.real + limit) * density), row_count - 1))
                column = int(min(max(0.0, (z.imag + limit) * density), column_count - 1))
                x = complex(table[row, column, 0], table[row, column, 1])
                cost, posterior_variance = table[row, column, 2], table[row, column, 3]
            error = x - z
            distance = error.real * error.real + (error.imag * error.imag if is_complex else 0.0)
            if sps > 1:
                middle = _interpolate(filtered, start - 1, taps) * rotation + constant - (x + previous) * 0.5
                timing_error -= (x.real - previous.real) * middle.real + (x.imag - previous.imag) * middle.imag
            regressor = x if is_known else z
            phase_error += z.imag * x.real - z.real * x.imag
            gain_error += regressor.real * error.real + (regressor.imag * error.imag if is_complex else 0.0)
            offset_error -= error.real
            outputs[index], decisions[index] = z, x
            costs[index], squared_errors[index] = cost + distance * precision, distance + posterior_variance
            previous, rotation, start = x, rotation * increment, start + sps
        detector = detectors[DATA_AIDED if is_known else DECISION_DIRECTED]
        errors = timing_error, phase_error, gain_error, offset_error
        for parameter in range(4):
            innovation = (errors[parameter] / STEP_LENGTH - detector[parameter, BIAS]) / detector[parameter, SLOPE]
            max_innovation = _MAX_INNOVATIONS[parameter] / min(abs(detector[parameter, SLOPE]), 1.0)
            innovation = innovations[step, parameter] = min(max(-max_innovation, innovation), max_innovation)
            if is_closed:
                _update_loop(loops[parameter], innovation, detector[parameter, NOISE_VARIANCE])
                if abs(loops[parameter, VALUE]) > _MAX_VALUES[parameter]:
                    loops[parameter, VALUE], loops[parameter, RATE] = values[step, parameter], 0.0


@kernel
def run_cusum(evidence: Array, threshold: float) -> int:
    """g[n] = min(g[n - 1] + evidence[n], 0). Return the index after the last 0 before g < -`threshold`, or else -1."""
    total, start = 0.0, 0
    for index in range(len(evidence)):
        total = min(total + evidence[index], 0.0)
        start = index + 1 if total == 0 else start
        if total < -threshold:
            return start
    return -1
