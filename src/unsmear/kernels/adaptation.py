"""An adaptive FFE, DFE or Volterra filter, run over a stream one segment at a time.

Each state array has two rows: CHECKPOINT is the state after the last complete segment, and CURRENT is the latest. A
segment always runs from its start, and is rerun if a chunk ends inside it, so outputs are bit-identical for any
chunking.

`weights` holds the regressors' weights, the constant term, then the B feedback weights, oldest first.
`feedback_history` holds the B outputs and B decisions before the segment. `outputs` also starts with those B outputs.
"""

import math
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels import lock_detector
from unsmear.kernels.compile import inline_kernel, kernel
from unsmear.kernels.desired_response import DECISION_DIRECTED, NO_ADAPTATION
from unsmear.kernels.filtering import apply_weights, fill_regressor_rows
from unsmear.kernels.lock_detector import CHECKPOINT, CURRENT, SEGMENT_LENGTH
from unsmear.kernels.scalars import ZERO, compute_power, is_complex, make_scalar, multiply_by_real
from unsmear.kernels.slicing import SlicerTables, apply_feedback, slice_outputs
from unsmear.kernels.updates import run_lms, run_rls
from unsmear.kernels.vector import LANES, fma, load, reduce_sum, splat

# (sps, each row's lags and factor types, their span, the regressor rows by component and flattened, the row offsets)
type RegressorLayout = tuple[int, Array, Array, int, Array, Array, Array]
# (real-valued weights, their row offsets, bias, feedback weights, a buffer for decisions, a scratch tile)
type FixedFilter = tuple[Array, Array, Array, Array, Array, Array]
# (NLMS regularization, step size, initial over final step size, blind step size, RLS forgetting factor, whether the
# constant term adapts, the decision MSE of noise alone)
type UpdateRule = tuple[float, float, float, float, float, bool, float]

# Indices into `tracking_state`: the mode, from `desired_response`; the number of updates; the mean of y conj(d); the
# mean of |z - decision|²; the scale of log-likelihoods; the PLL's phase, its frequency, and that frequency's mean.
ADAPTATION_MODE, UPDATE_COUNT, BIAS, DECISION_MSE, LLR_SCALE, PHASE, FREQUENCY, MEAN_FREQUENCY = range(8)
ACQUISITION_INTERVAL = 512  # Symbols between returns to the caller's blind acquisition logic, while unlocked.
_MAX_AVERAGING_LENGTH = 4096  # Symbols. Trades the variance of the running means against tracking speed.
_AVERAGING_DIVISOR = 4  # Until then, the means span a quarter of the updates, to discard the convergence transient.
_MIN_ENERGY = 1e-9  # In symbol energies. Prevents division by zero.
_MIN_BIAS, _MAX_BIAS = 0.05, 2.0  # Bounds on the output gain estimate, which is used as a divisor.
_STEP_DECAY_UPDATES = 8  # Updates per weight after which the initial step size has halved; LMS converges in O(taps).
_CLOSED_EYE_FRACTION = 0.65  # Of the noise-only MSE. Above it, decision errors would misadjust the taps and the PLL.
# The lock threshold is _LOCK_SLOPE × the baseline MSE + _LOCK_MARGIN × the noise-only MSE. Both are empirical, and
# trade false loss of lock against adapting to noise.
_LOCK_SLOPE, _LOCK_MARGIN = 0.9, 0.4
_DIVERGED_ENERGY = 1e30  # Σ |w|². Beyond it, float32 products are close to overflow.
_DIVERGED_MSE = 1e3  # Relative to unit symbol power: 30 dB above any usable output.
_MIN_COAST_PHASE = 0.05  # Radians per segment. A smaller mean frequency is treated as PLL jitter.


@kernel
def freeze_filter(weights: Array, tracking_state: Array, fixed_filter: FixedFilter) -> None:
    """Fill `fixed_filter` with the weights that give z directly: `weights` exp(j phase) / bias."""
    real_weights, _, bias, feedback, _, _ = fixed_filter
    regressor_count = len(weights) - 1 - len(feedback)
    scale = multiply_by_real(_make_phasor(weights, tracking_state[PHASE]), 1 / tracking_state[BIAS])
    for f in range(regressor_count):
        weight = weights[f] * scale
        real_weights[0, f] = weight.real
        if is_complex(weights):
            real_weights[0, regressor_count + f] = -weight.imag
            real_weights[1, f] = weight.imag
            real_weights[1, regressor_count + f] = weight.real
    bias[-1], bias[0] = (weights[regressor_count] * scale).imag, (weights[regressor_count] * scale).real
    for i in range(len(feedback)):
        feedback[i] = weights[regressor_count + 1 + i] / tracking_state[BIAS]


@inline_kernel
def _compute_angle(z: Any) -> float:
    return math.atan2(z.imag, z.real) if is_complex(z) else 0.0


@inline_kernel
def _make_phasor(like: Any, angle: float) -> Any:
    return make_scalar(like, math.cos(angle), math.sin(angle)) if is_complex(like) else make_scalar(like, 1, 0)


@inline_kernel
def _copy_columns(source: Array, start: int, target: Array, target_start: int, count: int) -> None:
    for row in range(len(source)):
        for k in range(count):
            target[row, np.uintp(target_start + k)] = source[row, np.uintp(start + k)]


@inline_kernel
def _copy_array(target: Array, source: Array) -> None:
    for index in range(target.size):
        target.flat[index] = source.flat[index]


@inline_kernel
def _fill_regressors(samples: Array, n: int, count: int, layout: RegressorLayout) -> None:
    sps, lags, factor_types, span, regressor_rows, _, _ = layout
    fill_regressor_rows(samples[n * sps :], sps, lags, factor_types, count + span, regressor_rows)


@kernel
def _filter_segment(
    regressor_rows: Array,
    count: int,
    fixed_filter: FixedFilter,
    slicer: SlicerTables,
    outputs: Array,
    output_start: int,
) -> None:
    """Compute outputs[output_start + k] = Σ w x + Σ b d, for `count` symbols."""
    real_weights, row_offsets, bias, feedback, decisions, _ = fixed_filter
    apply_weights(regressor_rows, row_offsets, real_weights, bias, count, outputs, output_start)
    if len(feedback):
        apply_feedback(outputs, output_start, count, feedback, slicer, decisions)


@inline_kernel
def _save_feedback_history(feedback_history: Array, outputs: Array, segment_start: int, decisions: Array) -> None:
    """Save the last B outputs and decisions of the complete segment at `segment_start`."""
    _copy_columns(outputs, segment_start + SEGMENT_LENGTH, feedback_history[0], 0, feedback_history.shape[2])
    _copy_columns(decisions, SEGMENT_LENGTH, feedback_history[1], 0, feedback_history.shape[2])


@kernel
def run_fixed_filter(
    samples: Array,
    layout: RegressorLayout,
    fixed_filter: FixedFilter,
    feedback_history: Array,
    slicer: SlicerTables,
    outputs: Array,
    output_start: int,
    symbols: Array,
) -> None:
    """Decide `symbols` without adapting. z = Σ w x + Σ b d is written to `outputs` from column `output_start` + B."""
    feedback_count, decisions, tile = feedback_history.shape[2], fixed_filter[4], fixed_filter[5]
    stride = SEGMENT_LENGTH if feedback_count else len(tile)
    _copy_columns(feedback_history[0], 0, outputs, output_start, feedback_count)
    for n in range(0, len(symbols), stride):
        count = min(stride, len(symbols) - n)
        _fill_regressors(samples, n, count, layout)
        _copy_columns(feedback_history[1], 0, decisions, 0, feedback_count)
        _filter_segment(layout[5], count, fixed_filter, slicer, outputs, output_start + feedback_count + n)
        slice_outputs(outputs, output_start + feedback_count + n, slicer, tile, symbols[n : n + count])
        if count == SEGMENT_LENGTH:
            _save_feedback_history(feedback_history, outputs, output_start + n, decisions)


@inline_kernel
def _update_tracking_state(
    tracking_state: Array,
    outputs: Array,
    output_start: int,
    decisions: Array,
    feedback_count: int,
    mse: float,
    phase_change: float,
) -> None:
    """Update the running means with a complete segment. They are shorter while the filter is converging."""
    correlation, energy = splat(0), splat(_MIN_ENERGY)
    for component in range(len(outputs)):
        for k in range(0, SEGMENT_LENGTH, LANES):
            d = load(decisions, component * decisions.shape[1] + feedback_count + k)
            correlation = fma(load(outputs, component * outputs.shape[1] + output_start + k), d, correlation)
            energy = fma(d, d, energy)
    smoothing = SEGMENT_LENGTH / min(
        max(tracking_state[UPDATE_COUNT] / _AVERAGING_DIVISOR, SEGMENT_LENGTH), _MAX_AVERAGING_LENGTH
    )
    tracking_state[DECISION_MSE] += smoothing * (mse - tracking_state[DECISION_MSE])
    tracking_state[BIAS] = min(
        max(tracking_state[BIAS] * (1 + smoothing * (reduce_sum(correlation) / reduce_sum(energy) - 1)), _MIN_BIAS),
        _MAX_BIAS,
    )
    tracking_state[MEAN_FREQUENCY] += smoothing * (phase_change / SEGMENT_LENGTH - tracking_state[MEAN_FREQUENCY])


@kernel
def run_adaptive_filter(
    samples: Array,
    tx_symbols: Array,
    position: int,
    layout: RegressorLayout,
    state: tuple[Array, Array, Array, Array],
    inverse_correlation: Array | None,
    rule: UpdateRule,
    modes: tuple[bool, bool, bool],
    slicer: SlicerTables,
    fixed_filter: FixedFilter,
    lms_buffers: tuple[Array, ...] | None,
    rls_buffers: Any,
    outputs: Array,
    symbols: Array,
    segment_statistics: Array,
) -> int:
    """Decide each symbol, then adapt on its known value or by the adaptation mode. Return the number decided.

    z = exp(j phase) (Σ w x + Σ b d) / bias, and `kernels.updates` gives the updates of w and b.

    `modes` is (adapt, is_protected, is_blind); `is_protected` enables the PLL and the lock detector's rollback. Each
    segment's row of `segment_statistics` receives its LLR scale, its decision MSE and each |b|². Exactly one of
    `inverse_correlation` (RLS) and `lms_buffers` is given, and the other update is not compiled.
    """
    (weights, tracking_state, feedback_history, lock_state) = state
    (adapt, is_protected, is_blind) = modes
    points = slicer[0]
    regularization, step, initial_step_ratio, blind_step, forgetting, adapts_constant, noise_mse = rule
    feedback_count = feedback_history.shape[2]
    decisions = fixed_filter[4]
    current = tracking_state[CURRENT]
    w = weights[CURRENT]
    constant_index = len(w) - 1 - feedback_count
    inputs = layout[5][layout[6][0, 0] :]
    _copy_columns(feedback_history[0], 0, outputs, 0, feedback_count)
    for n in range(0, len(tx_symbols), SEGMENT_LENGTH):
        segment_symbols, output_start = tx_symbols[n : n + SEGMENT_LENGTH], feedback_count + n
        _copy_array(w, weights[CHECKPOINT])
        _copy_array(current, tracking_state[CHECKPOINT])
        if inverse_correlation is not None:
            _copy_array(inverse_correlation[CURRENT], inverse_correlation[CHECKPOINT])
        segment_statistics[n // SEGMENT_LENGTH, 0] = current[LLR_SCALE]
        segment_statistics[n // SEGMENT_LENGTH, 1] = current[DECISION_MSE]
        for i in range(feedback_count):
            segment_statistics[n // SEGMENT_LENGTH, 2 + i] = compute_power(w[constant_index + 1 + i] / current[BIAS])
        _fill_regressors(samples, n, len(segment_symbols), layout)
        _copy_columns(feedback_history[1], 0, decisions, 0, feedback_count)
        fixed_count = 0
        while fixed_count < len(segment_symbols) and not adapt and segment_symbols[fixed_count] < 0:
            fixed_count += 1
        if fixed_count:  # The fixed filter handles the symbols before the segment's first known symbol.
            freeze_filter(w, current, fixed_filter)
            _filter_segment(layout[5], fixed_count, fixed_filter, slicer, outputs, output_start)
        mode = int(current[ADAPTATION_MODE]) if adapt else NO_ADAPTATION
        if is_protected and mode == DECISION_DIRECTED and current[DECISION_MSE] > _CLOSED_EYE_FRACTION * noise_mse:
            mode = NO_ADAPTATION
        if fixed_count < len(segment_symbols):
            error_config = mode, np.float32(1 / current[BIAS]), is_protected
            pll = _make_phasor(points, current[PHASE]), _make_phasor(points, current[FREQUENCY]), ZERO
            offset = make_scalar(
                points, w[constant_index].real * (not adapts_constant), w[constant_index].imag * (not adapts_constant)
            )
            segment = (
                layout[5],
                layout[6],
                offset,
                segment_symbols,
                error_config,
                slicer,
                decisions,
                outputs,
                output_start,
                fixed_count,
            )
            if inverse_correlation is not None:
                pll = run_rls(w, inverse_correlation[CURRENT], segment, pll, forgetting, rls_buffers)
            if lms_buffers is not None:
                step_size = step * max(
                    initial_step_ratio / (1 + current[UPDATE_COUNT] / (_STEP_DECAY_UPDATES * len(w))), 1.0
                )
                step_size = blind_step if mode > DECISION_DIRECTED and segment_symbols[0] < 0 else step_size
                pll = run_lms(w, segment, pll, np.float32(step_size), np.float32(regularization), lms_buffers)
            current[PHASE], current[FREQUENCY] = _compute_angle(pll[0]), _compute_angle(pll[1])
        squared_error = slice_outputs(
            outputs, output_start, slicer, fixed_filter[5], symbols[n : n + len(segment_symbols)]
        )
        if len(segment_symbols) < SEGMENT_LENGTH:
            break
        _save_feedback_history(feedback_history, outputs, n, decisions)
        action = lock_detector.CONTINUE
        if fixed_count < SEGMENT_LENGTH:
            lock_state[lock_detector.METRIC_SUM] = squared_error
            if lms_buffers is not None:  # Freeze nonlinear weights: on decisions, they would converge to the slicer.
                for f in range(constant_index if segment_symbols[0] < 0 and segment_symbols[-1] < 0 else 0):
                    w[f] = w[f] if lms_buffers[5][f] == 1 else weights[CHECKPOINT, f]
            action = _finish_segment(
                state, segment_symbols, symbols[n:], inputs, outputs, output_start, decisions, modes, noise_mse
            )
            if action != lock_detector.ROLL_BACK:
                _copy_array(weights[CHECKPOINT], w)
                if inverse_correlation is not None:
                    # After a mismatch, inflate P so that RLS reconverges as on a new channel.
                    for f in range(len(w) if action == lock_detector.TRAINING_MISMATCH else 0):
                        inverse_correlation[CURRENT, f, f] += 1 / len(w)
                    _copy_array(inverse_correlation[CHECKPOINT], inverse_correlation[CURRENT])
            elif inverse_correlation is not None:
                _copy_array(inverse_correlation[CURRENT], inverse_correlation[CHECKPOINT])
        is_acquisition_due = (
            is_blind
            and not lock_state[lock_detector.LOCKED]
            and (position + n + SEGMENT_LENGTH) % ACQUISITION_INTERVAL == 0
        )
        if is_acquisition_due or action == lock_detector.TRAINING_MISMATCH:
            return n + SEGMENT_LENGTH
    return len(tx_symbols)


@kernel
def _finish_segment(
    state: tuple[Array, ...],
    tx_symbols: Array,
    symbols: Array,
    inputs: Array,
    outputs: Array,
    output_start: int,
    decisions: Array,
    modes: tuple[bool, bool, bool],
    noise_mse: float,
) -> Any:
    """Run the lock detector on a complete segment, then commit or roll back the state. Return the detector's action."""
    (weights, tracking_state, feedback_history, lock_state), (adapt, is_protected, _) = state, modes
    current = tracking_state[CURRENT]
    checkpoint = tracking_state[CHECKPOINT]
    mse = lock_state[lock_detector.METRIC_SUM] / SEGMENT_LENGTH
    weight_energy = 0.0
    start = 0
    while start < SEGMENT_LENGTH:
        stop = lock_detector.find_run_stop(tx_symbols, start, 0)
        lock_detector.accumulate_run(lock_state, symbols[start:stop], tx_symbols[start:stop], inputs[start:], start)
        start = stop
    for weight in weights[CURRENT]:
        weight_energy += compute_power(weight)
    known_count = lock_state[lock_detector.KNOWN_COUNT]
    if known_count and is_protected:
        current[ADAPTATION_MODE] = DECISION_DIRECTED
    is_acquiring = is_protected and current[ADAPTATION_MODE] > DECISION_DIRECTED
    action = lock_detector.evaluate_segment(
        lock_state, _LOCK_SLOPE, _LOCK_MARGIN * noise_mse, not is_acquiring, is_protected
    )
    if action == lock_detector.TRAINING_MISMATCH and not (weight_energy < _DIVERGED_ENERGY and mse < _DIVERGED_MSE):
        # The filter diverged: restart from zero weights.
        for f in range(weights.shape[1]):
            weights[CURRENT, f] = 0
        current[UPDATE_COUNT], current[BIAS], current[PHASE], current[FREQUENCY] = 0, 1, 0, 0
        _copy_array(checkpoint, current)
        return action
    if (
        action == lock_detector.ROLL_BACK
        or lock_state[lock_detector.HOLDOFF_COUNT]
        or not weight_energy < _DIVERGED_ENERGY
    ):
        # Coast the PLL through a dropout at the mean CFO, unless that is only jitter.
        coast_frequency = (
            checkpoint[MEAN_FREQUENCY] if abs(checkpoint[MEAN_FREQUENCY]) * SEGMENT_LENGTH > _MIN_COAST_PHASE else 0.0
        )
        checkpoint[PHASE] = (checkpoint[PHASE] + coast_frequency * SEGMENT_LENGTH) % math.tau
        checkpoint[FREQUENCY] = coast_frequency
        _copy_array(current, checkpoint)
        _copy_array(weights[CURRENT], weights[CHECKPOINT])
        return lock_detector.ROLL_BACK
    expected_change = SEGMENT_LENGTH * (current[FREQUENCY] + checkpoint[FREQUENCY]) / 2
    phase_change = current[PHASE] - checkpoint[PHASE]
    phase_change += math.tau * np.rint((expected_change - phase_change) / math.tau)
    current[UPDATE_COUNT] += SEGMENT_LENGTH if adapt else known_count
    if action == lock_detector.TRAINING_MISMATCH and lock_state[lock_detector.FAILURE_COUNT] > 1:
        # The channel has changed: return to the initial step size.
        current[UPDATE_COUNT], current[LLR_SCALE], current[FREQUENCY] = 0, 1, 0
    _update_tracking_state(current, outputs, output_start, decisions, feedback_history.shape[2], mse, phase_change)
    if is_acquiring or not is_protected:
        current[BIAS] = checkpoint[BIAS]
    _copy_array(checkpoint, current)
    return action
