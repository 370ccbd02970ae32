"""The multilayer perceptron of the LRE equalizer: posteriors, backpropagation and online (SGD) updates.

Input j of symbol n is regressor_rows[row_offsets[j] + n]. `theta` holds the hidden layer (a row for each input, then
a row of biases, each padded to a multiple of `LANES`), then a row of output weights for each constellation point,
then the output biases. With no hidden layer, the first part gives the logits directly. With two constellation points,
the first logit stays zero.

`shape` is (hidden unit count, index into `ACTIVATIONS`, modulation order).
"""

import math

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels import lock_detector
from unsmear.kernels.compile import inline_kernel, kernel
from unsmear.kernels.elementary import exp2
from unsmear.kernels.vector import (
    LANES,
    Vector,
    fma,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    select_less,
    splat,
    store,
)

type NetworkShape = tuple[int, int, int]

ACTIVATIONS = ("tanh", "logistic", "rbf")
_TANH, _LOGISTIC = 0, 1
# Row indices of `work`. Row _LANE_INDEX holds 0, 1, 2, ...
_LANE_INDEX, _HIDDEN, _DERIVATIVE, _POSTERIOR, _ERROR = range(5)
WORK_ROW_COUNT = _ERROR + 1
# Row indices of `weights`, after the lock detector's CURRENT and CHECKPOINT.
VELOCITY, AVERAGE = 2, 3
MIN_AVERAGED_SEGMENTS = 8  # Consecutive training segments before the averaged weights replace the latest ones.
# The weight average spans a quarter of the training segments, up to 32: it trades gradient noise against lag.
_AVERAGING_DIVISOR, _MAX_AVERAGING_LENGTH = 4, 32
_LOG2_E = 1 / math.log(2)
_NEGLIGIBLE_ERROR = 1e-12  # Smaller errors are flushed to zero, since their products would be slow subnormals.
# Relative to the training step size. Empirical: decisions are least reliable near the boundaries that they would move.
_DECISION_DIRECTED_STEP_SCALE = 1 / 48
_MAX_EXPONENT = 30.0  # Base 2. The activations are saturated to float32 precision beyond it.
_MIN_LOG2_LIKELIHOOD = -100.0  # Relative to the most likely point. Keeps posteriors normal float32 values.
_PADDING_LOGIT = -1e30  # Gives the lanes beyond the modulation order a negligible probability.
_ACCUMULATION_LENGTH = 256  # Symbols summed in float32 before transfer to the total, which bounds rounding error.
# The lock threshold on the mean error probability is _LOCK_SLOPE × its baseline + _LOCK_MARGIN. Both are empirical,
# and trade false loss of lock against adapting to noise.
_LOCK_SLOPE, _LOCK_MARGIN = 2.2, 0.015
_LOGIT_SCALE_STEP = 0.004  # Largest relative change of the logits per segment. Trades correction speed against jitter.
_MIN_CALIBRATION_BASELINE = 1e-3  # Error probability. Below it, a segment has too few errors to calibrate on.
_MIN_DIVISOR = 1e-9  # Error probability. Prevents division by zero.


@inline_kernel
def _compute_padded_width(shape: NetworkShape) -> int:
    return -(-(shape[0] or shape[2]) // LANES) * LANES


@inline_kernel
def _apply_activation(a: Vector, activation: int) -> tuple[Vector, Vector]:
    """Return g(a) and g'(a), for g = tanh a, 1 / (1 + e^-a) or e^(-a²)."""
    if activation == _TANH:
        g = 1.0 - 2.0 / (1.0 + exp2(minimum(maximum(a * (2 * _LOG2_E), -_MAX_EXPONENT), _MAX_EXPONENT)))
        return g, 1.0 - g * g
    if activation == _LOGISTIC:
        g = 1.0 / (1.0 + exp2(minimum(maximum(a * -_LOG2_E, -_MAX_EXPONENT), _MAX_EXPONENT)))
        return g, g - g * g
    g = exp2(maximum(a * a * -_LOG2_E, -_MAX_EXPONENT))
    return g, a * g * -2.0


@inline_kernel
def _compute_relative_likelihood(logit: Vector, max_logit: Vector) -> Vector:
    return exp2(maximum((logit - max_logit) * _LOG2_E, _MIN_LOG2_LIKELIHOOD))


@inline_kernel
def _run_forward_pass(
    theta: Array, shape: NetworkShape, regressor_rows: Array, row_offsets: Array, n: int, work: Array
) -> None:
    """Compute p = softmax(v₀ + Σ g(w_i·y) v_i), equation (5) of Adalı, Sönmez and Patel, vectorized across units."""
    hidden_count, activation, modulation_order = shape
    input_count, width, work_stride = len(row_offsets), _compute_padded_width(shape), work.shape[1]
    for unit in range(0, width, LANES):
        even_sum, odd_sum = load(theta, input_count * width + unit), splat(0)
        for j in range(input_count):
            even_sum, odd_sum = (
                odd_sum,
                fma(load(theta, j * width + unit), regressor_rows[row_offsets[j] + n], even_sum),
            )
        if hidden_count:
            g, derivative = _apply_activation(even_sum + odd_sum, activation)
            store(work, _HIDDEN * work_stride + unit, select_less(load(work, unit), hidden_count, g, 0))
            store(work, _DERIVATIVE * work_stride + unit, derivative)
        else:
            store(work, _POSTERIOR * work_stride + unit, even_sum + odd_sum)
    output_offset, max_logit = (input_count + 1) * width, splat(-math.inf)
    for lane_start in range(0, modulation_order, LANES):
        lane_indices = load(work, lane_start)
        logits = (
            load(theta, output_offset + modulation_order * width + lane_start)
            if hidden_count
            else load(work, _POSTERIOR * work_stride + lane_start)
        )
        for symbol in range(
            max(lane_start, int(modulation_order == 2)),
            min(lane_start + LANES, modulation_order) if hidden_count else 0,
        ):
            products = splat(0)
            for unit in range(0, width, LANES):
                products = fma(
                    load(theta, output_offset + symbol * width + unit),
                    load(work, _HIDDEN * work_stride + unit),
                    products,
                )
            logits += select_less((lane_indices - symbol) * (lane_indices - symbol), 0.5, reduce_sum(products), 0)
        logits = select_less(lane_indices, modulation_order, logits, _PADDING_LOGIT)
        store(work, _POSTERIOR * work_stride + lane_start, logits)
        max_logit = maximum(max_logit, logits)
    max_logit, likelihood_sum = splat(reduce_max(max_logit)), splat(0)
    for offset in range(_POSTERIOR * work_stride, _POSTERIOR * work_stride + modulation_order, LANES):
        likelihood = _compute_relative_likelihood(load(work, offset), max_logit)
        store(work, offset, likelihood)
        likelihood_sum += likelihood
    gain = 1.0 / splat(reduce_sum(likelihood_sum))
    for offset in range(_POSTERIOR * work_stride, _POSTERIOR * work_stride + modulation_order, LANES):
        store(work, offset, load(work, offset) * gain)


@inline_kernel
def _run_backward_pass(
    theta: Array,
    shape: NetworkShape,
    regressor_rows: Array,
    row_offsets: Array,
    n: int,
    work: Array,
    is_mse: bool,
    output_step: float,
    hidden_step: float,
    target: Array,
) -> None:
    """Update `target` by v_i += μ₁ s_i e and w_i += μ₂ y g'(w_i·y) v_i·e, with e = x - p: equations (6) and (7).

    On entry, row `_ERROR` of `work` holds x. `is_mse` multiplies e by the softmax Jacobian, for the squared-error loss.
    """
    hidden_count, _, modulation_order = shape
    input_count = len(row_offsets)
    width = _compute_padded_width(shape)
    work_stride = work.shape[1]
    min_symbol = int(modulation_order == 2)
    output_offset, error_projection = (input_count + 1) * width, splat(0)
    for lane_start in range(0, modulation_order, LANES):
        p = load(work, _POSTERIOR * work_stride + lane_start)
        error = select_less(load(work, lane_start), min_symbol, 0, load(work, _ERROR * work_stride + lane_start) - p)
        error = select_less(maximum(error, 0.0 - error), _NEGLIGIBLE_ERROR, 0, error)
        store(work, _ERROR * work_stride + lane_start, error)
        error_projection = fma(error, p, error_projection)
    for lane_start in range(0, modulation_order if is_mse else 0, LANES):
        p = load(work, _POSTERIOR * work_stride + lane_start)
        error = select_less(p, _NEGLIGIBLE_ERROR, 0, p) * (
            load(work, _ERROR * work_stride + lane_start) - reduce_sum(error_projection)
        )
        store(work, _ERROR * work_stride + lane_start, select_less(load(work, lane_start), min_symbol, 0, error))
    for unit in range(0, width, LANES):
        if hidden_count:
            delta, scaled_activation = splat(0), load(work, _HIDDEN * work_stride + unit) * output_step
            for symbol in range(min_symbol, modulation_order):
                offset, error = output_offset + symbol * width + unit, splat(work[_ERROR, symbol])
                delta = fma(load(theta, offset), error, delta)
                store(target, offset, fma(scaled_activation, error, load(target, offset)))
            delta *= load(work, _DERIVATIVE * work_stride + unit) * hidden_step
        else:
            delta = load(work, _ERROR * work_stride + unit) * output_step
        for j in range(input_count):
            store(
                target, j * width + unit, fma(delta, regressor_rows[row_offsets[j] + n], load(target, j * width + unit))
            )
        store(target, input_count * width + unit, load(target, input_count * width + unit) + delta)
    for lane_start in range(0, modulation_order if hidden_count else 0, LANES):
        offset = output_offset + modulation_order * width + lane_start
        store(target, offset, fma(load(work, _ERROR * work_stride + lane_start), output_step, load(target, offset)))


@kernel
def compute_loss_gradient(
    theta: Array,
    shape: NetworkShape,
    regressor_rows: Array,
    row_offsets: Array,
    targets: Array,
    is_mse: bool,
    work: Array,
    partial_sums: Array,
    negative_gradient: Array,
) -> float:
    """Return the loss for x = targets[n], and add its negative gradient to `negative_gradient`.

    The loss is the relative entropy Σ x ln(x / p) up to a constant or, if `is_mse`, Σ |x - p|² / 2.
    """
    modulation_order, loss = shape[2], 0.0
    for start in range(0, len(targets), _ACCUMULATION_LENGTH):
        for n in range(start, min(start + _ACCUMULATION_LENGTH, len(targets))):
            _run_forward_pass(theta, shape, regressor_rows, row_offsets, n, work)
            for symbol in range(modulation_order):
                x, p = targets[n, symbol], work[_POSTERIOR, symbol]
                if is_mse and (symbol or modulation_order > 2):
                    loss += (x - p) ** 2 / 2
                elif not is_mse and x > _NEGLIGIBLE_ERROR:
                    loss -= x * math.log(p)
            for lane_start in range(0, modulation_order, LANES):
                x = select_less(
                    load(work, lane_start), modulation_order, load(targets, n * modulation_order + lane_start), 0
                )
                store(work, _ERROR * work.shape[1] + lane_start, x)
            _run_backward_pass(theta, shape, regressor_rows, row_offsets, n, work, is_mse, 1.0, 1.0, partial_sums)
        for index in range(len(partial_sums)):
            negative_gradient[index] += partial_sums[index]
            partial_sums[index] = 0
    return loss


@kernel
def compute_posteriors(
    theta: Array,
    shape: NetworkShape,
    regressor_rows: Array,
    row_offsets: Array,
    start: int,
    stop: int,
    hidden: Array,
    posterior_rows: Array,
    column_offset: int,
) -> None:
    """Write equation (5) for symbol k to column `column_offset` + k, vectorized over `start` ≤ k < `stop`."""
    hidden_count, activation, modulation_order = shape
    input_count, width = len(row_offsets), _compute_padded_width(shape)
    output_offset, logit_offset = (input_count + 1) * width, width * LANES if hidden_count else 0
    for k in range(start, stop, LANES):
        for unit in range(0, hidden_count or modulation_order, 4):
            bias = theta[input_count * width + unit :]
            sum0, sum1, sum2, sum3 = splat(bias[0]), splat(bias[1]), splat(bias[2]), splat(bias[3])
            for j in range(input_count):
                y, w = load(regressor_rows, row_offsets[j] + k), theta[j * width + unit :]
                sum0, sum1, sum2, sum3 = fma(y, w[0], sum0), fma(y, w[1], sum1), fma(y, w[2], sum2), fma(y, w[3], sum3)
            if hidden_count:
                sum0, sum1 = _apply_activation(sum0, activation)[0], _apply_activation(sum1, activation)[0]
                sum2, sum3 = _apply_activation(sum2, activation)[0], _apply_activation(sum3, activation)[0]
            store(hidden, unit * LANES, sum0)
            store(hidden, (unit + 1) * LANES, sum1)
            store(hidden, (unit + 2) * LANES, sum2)
            store(hidden, (unit + 3) * LANES, sum3)
        max_logit, likelihood_sum = splat(-math.inf), splat(0)
        for symbol in range(modulation_order):
            if hidden_count:
                sum0 = splat(theta[output_offset + modulation_order * width + symbol])
                sum1 = splat(0)
                v = theta[output_offset + symbol * width :]
                for unit in range(0, hidden_count if symbol or modulation_order > 2 else 0, 2):
                    sum0 = fma(load(hidden, unit * LANES), v[unit], sum0)
                    sum1 = fma(load(hidden, (unit + 1) * LANES), v[unit + 1], sum1)
                store(hidden, logit_offset + symbol * LANES, sum0 + sum1)
            max_logit = maximum(max_logit, load(hidden, logit_offset + symbol * LANES))
        for index in range(logit_offset, logit_offset + modulation_order * LANES, LANES):
            store(hidden, index, _compute_relative_likelihood(load(hidden, index), max_logit))
            likelihood_sum += load(hidden, index)
        gain = 1.0 / likelihood_sum
        for symbol in range(modulation_order):
            store(
                posterior_rows,
                symbol * posterior_rows.shape[1] + column_offset + k,
                load(hidden, logit_offset + symbol * LANES) * gain,
            )


@inline_kernel
def _pack_weights(weights: Array, padded_indices: Array, padded: Array) -> None:
    for index in range(len(padded_indices)):
        padded[padded_indices[index]] = weights[index]


@inline_kernel
def _unpack_weights(weights: Array, padded_indices: Array, padded: Array) -> None:
    for index in range(len(padded_indices)):
        weights[index] = padded[padded_indices[index]]


@kernel
def run_adaptive_network(
    weights: Array,
    padded_indices: Array,
    shape: NetworkShape,
    regressor_rows: Array,
    row_offsets: Array,
    points: Array,
    feedback_offsets: Array,
    tx_symbols: Array,
    position: int,
    rule: tuple[bool, float, float, float, int],
    adapt: bool,
    is_protected: bool,
    lock_state: Array,
    scratch: tuple[Array, Array, Array, Array],
    posterior_rows: Array,
    symbols: Array,
) -> int:
    """Decide each symbol, then adapt on its known value or, if `adapt`, on its decision. Return the number decided.

    Decisions use equation (5), and updates (6) and (7). `rule` is (is_mse, μ₁, μ₂, momentum, batch_size). Coordinate c
    of the soft decision Σ p points is written to regressor_rows[feedback_offsets[c] + n]. `position` is the stream
    index of the first symbol.
    """
    is_mse, output_step, hidden_step, momentum, batch_size = rule
    theta, velocity, work, hidden = scratch
    modulation_order, is_plain_sgd, n = shape[2], batch_size == 1 and momentum == 0, 0
    _pack_weights(weights[lock_detector.CURRENT], padded_indices, theta)
    _pack_weights(weights[VELOCITY], padded_indices, velocity)
    while n < len(tx_symbols):
        stop, is_known = lock_detector.find_run_stop(tx_symbols, n, position), tx_symbols[n] >= 0
        if not is_known and lock_state[lock_detector.TRAINED_SEGMENT_COUNT] >= MIN_AVERAGED_SEGMENTS:
            # Training has ended: switch to the averaged weights, which have less gradient noise.
            _pack_weights(weights[AVERAGE], padded_indices, theta)
            _unpack_weights(weights[lock_detector.CHECKPOINT], padded_indices, theta)
            lock_state[lock_detector.TRAINED_SEGMENT_COUNT] = 0
        should_update = is_known or (adapt and not lock_state[lock_detector.HOLDOFF_COUNT])
        step_scale = (1.0 if is_known or not is_protected else _DECISION_DIRECTED_STEP_SCALE) / batch_size
        is_sequential = should_update or len(feedback_offsets) > 0
        if not is_sequential:
            compute_posteriors(theta, shape, regressor_rows, row_offsets, n, stop, hidden, posterior_rows, 0)
        for k in range(n, stop):
            if is_sequential:
                _run_forward_pass(theta, shape, regressor_rows, row_offsets, k, work)
                for symbol in range(modulation_order):
                    posterior_rows[symbol, k] = work[_POSTERIOR, symbol]
            best_symbol, max_probability = 0, posterior_rows[0, k]
            for symbol in range(1, modulation_order):
                best_symbol, max_probability = (
                    (symbol, posterior_rows[symbol, k])
                    if posterior_rows[symbol, k] > max_probability
                    else (best_symbol, max_probability)
                )
            symbols[k] = best_symbol
            lock_state[lock_detector.METRIC_SUM] += 1 - max_probability
            for coordinate in range(len(feedback_offsets)):
                regressor_rows[feedback_offsets[coordinate] + k] = 0
                for symbol in range(modulation_order):
                    regressor_rows[feedback_offsets[coordinate] + k] += (
                        posterior_rows[symbol, k] * points[symbol, coordinate]
                    )
            if should_update:
                for lane_start in range(0, modulation_order, LANES):
                    symbol_distance = load(work, lane_start) - (tx_symbols[k] if is_known else best_symbol)
                    store(
                        work,
                        _ERROR * work.shape[1] + lane_start,
                        select_less(symbol_distance * symbol_distance, 0.5, 1, 0),
                    )
                target = theta if is_plain_sgd else velocity
                _run_backward_pass(
                    theta,
                    shape,
                    regressor_rows,
                    row_offsets,
                    k,
                    work,
                    is_mse,
                    output_step * step_scale,
                    hidden_step * step_scale,
                    target,
                )
                if not is_plain_sgd and (position + k + 1) % batch_size == 0:
                    for offset in range(0, len(theta), LANES):
                        change = load(velocity, offset)
                        store(theta, offset, load(theta, offset) + change)
                        store(
                            velocity, offset, select_less(change * change, _NEGLIGIBLE_ERROR**2, 0, change * momentum)
                        )
        lock_detector.accumulate_run(
            lock_state, symbols[n:stop], tx_symbols[n:stop], regressor_rows[row_offsets[0] + n :], position + n
        )
        n = stop
        if (position + n) % lock_detector.SEGMENT_LENGTH == 0:
            if is_protected and should_update and not lock_state[lock_detector.KNOWN_COUNT]:
                _rescale_logits(theta, shape, len(row_offsets), lock_state)
            is_tested = adapt or lock_state[lock_detector.KNOWN_COUNT] > 0
            action = lock_detector.evaluate_segment(lock_state, _LOCK_SLOPE, _LOCK_MARGIN, is_tested, is_protected)
            if action == lock_detector.ROLL_BACK:
                _pack_weights(weights[lock_detector.CHECKPOINT], padded_indices, theta)
                for offset in range(0, len(velocity), LANES):
                    store(velocity, offset, 0)
            elif is_tested:
                _unpack_weights(weights[lock_detector.CHECKPOINT], padded_indices, theta)
            smoothing = np.float32(
                1
                / min(
                    max(lock_state[lock_detector.TRAINED_SEGMENT_COUNT] / _AVERAGING_DIVISOR, 1),
                    _MAX_AVERAGING_LENGTH,
                )
            )
            average = weights[AVERAGE]
            for index in range(len(padded_indices) if lock_state[lock_detector.TRAINED_SEGMENT_COUNT] else 0):
                average[index] += smoothing * (weights[lock_detector.CHECKPOINT, index] - average[index])
            if action == lock_detector.TRAINING_MISMATCH:
                break
    _unpack_weights(weights[lock_detector.CURRENT], padded_indices, theta)
    _unpack_weights(weights[VELOCITY], padded_indices, velocity)
    return n


@inline_kernel
def _rescale_logits(theta: Array, shape: NetworkShape, input_count: int, lock_state: Array) -> None:
    """Rescale the logits to bring the mean error probability toward its baseline.

    Decision-directed training would otherwise make the network increasingly overconfident.
    """
    baseline = lock_state[lock_detector.BASELINE_METRIC]
    error_probability = lock_state[lock_detector.METRIC_SUM] / lock_detector.SEGMENT_LENGTH
    overconfidence = 1 - error_probability / max(baseline, _MIN_DIVISOR)
    scale = 1 - _LOGIT_SCALE_STEP * max(overconfidence, -1.0) * (baseline > _MIN_CALIBRATION_BASELINE)
    for offset in range((input_count + 1) * _compute_padded_width(shape) if shape[0] else 0, len(theta), LANES):
        store(theta, offset, load(theta, offset) * scale)
