"""Adaptive filter updates over one segment: LMS, NLMS and RLS.

Regressor f of symbol k is regressor_rows[row_offsets[0, f] + k], with its imaginary part at row_offsets[1, f].
`weights` holds the feedforward weights, then the B feedback weights, oldest first. `decisions` holds the B previous
decisions, followed by space for the segment's. The unbiased outputs are written to `outputs` from `output_start`.
The filter output is y = offset + Σ w x.
"""

import math
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.compile import inline_kernel, kernel
from unsmear.kernels.desired_response import NO_ADAPTATION, ErrorConfig, PllState, compute_error
from unsmear.kernels.lock_detector import SEGMENT_LENGTH
from unsmear.kernels.scalars import (
    ZERO,
    Number,
    compute_power,
    is_complex,
    make_scalar,
    multiply_add,
    multiply_by_real,
    multiply_scalars,
)
from unsmear.kernels.slicing import SlicerTables, read_scalar, write_scalar
from unsmear.kernels.vector import (
    LANES,
    WIDE_LANES,
    Vector,
    fma,
    load,
    reduce_sum,
    reduce_sum_pair,
    splat,
    store,
    transpose,
)

# (regressor_rows, row_offsets, offset, tx_symbols, error_config, slicer, decisions, outputs, output_start, the number
# of symbols already decided)
type SegmentData = tuple[Array, Array, Any, Array, ErrorConfig, SlicerTables, Array, Array, int, int]

UPDATE_DELAY = 3  # Symbols. The newest updates enter as scalar corrections, to hide the weight update's latency.
_MAX_INVERSE_DIAGONAL = 1e8  # Mean of diag(P) above which forgetting is disabled, to prevent covariance windup.


@inline_kernel
def _multiply_add(
    a: tuple[Vector, Vector],
    real: Vector,
    imaginary: Vector,
    accumulator: tuple[Vector, Vector],
    like: Number,
    sign: int,
) -> tuple[Vector, Vector]:
    """Return accumulator + a (real + sign j imaginary), as real and imaginary parts."""
    if not is_complex(like):
        return fma(a[0], real, accumulator[0]), accumulator[1]
    imaginary = imaginary * sign
    return fma(a[1] * -1, imaginary, fma(a[0], real, accumulator[0])), fma(
        a[0], imaginary, fma(a[1], real, accumulator[1])
    )


@inline_kernel
def _load_parts(array: Array, offset: int, stride: int, like: Number) -> tuple[Vector, Vector]:
    real = load(array, offset)
    return real, load(array, offset + stride) if is_complex(like) else real


@inline_kernel
def _store_parts(array: Array, offset: int, stride: int, value: tuple[Vector, Vector], like: Number) -> None:
    store(array, offset, value[0])
    if is_complex(like):
        store(array, offset + stride, value[1])


@inline_kernel
def _reduce_parts(value: tuple[Vector, Vector], like: Number) -> Number:
    real, imaginary = reduce_sum_pair(value[0], value[1])
    return make_scalar(like, real, imaginary) if is_complex(like) else make_scalar(like, reduce_sum(value[0]), 0)


@inline_kernel
def _accumulate_correlation(
    x: tuple[Vector, Vector], regressor_rows: Array, offset: int, stride: int, accumulator: Any, like: Number
) -> Any:
    delayed = _load_parts(regressor_rows, offset, stride, like)
    return _multiply_add(x, delayed[0], delayed[1], accumulator, like, -1)


@inline_kernel
def _prepare_regressors(
    regressor_rows: Array, row_offsets: Array, count: int, scratch: tuple[Array, ...], like: Any
) -> None:
    """Transpose the regressors into rows[UPDATE_DELAY + 1 + k] = x[k], and correlate consecutive regressors.

    `correlations` is the flattened array of x[k - i]ᴴ x[k], indexed [i, component, k], for i up to `UPDATE_DELAY`.
    """
    tile, rows, correlations, _, _, regressor_scales = scratch
    component_count, width, stride = 1 + is_complex(like), rows.shape[2], row_offsets[-1, 0] - row_offsets[0, 0]
    for k in range(0, count, LANES):
        lag0 = lag1 = lag2 = lag3 = (splat(0), splat(0))
        for start in range(0, width, LANES):
            for f in range(LANES):
                offset = row_offsets[0, np.uintp(start + f)] + k
                x = _load_parts(regressor_rows, offset, stride, like)
                x = x[0] * regressor_scales[np.uintp(start + f)], x[1] * regressor_scales[np.uintp(start + f)]
                _store_parts(tile, f * LANES, LANES * LANES, x, like)
                x = x[0] * regressor_scales[np.uintp(start + f)], x[1] * regressor_scales[np.uintp(start + f)]
                lag0 = _accumulate_correlation(x, regressor_rows, offset, stride, lag0, like)
                lag1 = _accumulate_correlation(x, regressor_rows, offset - 1, stride, lag1, like)
                lag2 = _accumulate_correlation(x, regressor_rows, offset - 2, stride, lag2, like)
                lag3 = _accumulate_correlation(x, regressor_rows, offset - 3, stride, lag3, like)
            for component in range(component_count):
                target_offset = ((UPDATE_DELAY + 1 + k) * component_count + component) * width + start
                transpose(tile, component * LANES * LANES, LANES, rows, target_offset, component_count * width)
        store(correlations, k, lag0[0])
        _store_parts(correlations, 2 * SEGMENT_LENGTH + k, SEGMENT_LENGTH, lag1, like)
        _store_parts(correlations, 4 * SEGMENT_LENGTH + k, SEGMENT_LENGTH, lag2, like)
        _store_parts(correlations, 6 * SEGMENT_LENGTH + k, SEGMENT_LENGTH, lag3, like)


@inline_kernel
def _update_and_filter(w: Array, rows: Array, width: int, k: int, gain: Number) -> Number:
    """Update w += gain conj(x[k - UPDATE_DELAY - 1]), and return w·x[k]."""
    stride = width * (1 + is_complex(gain))
    y = (splat(-0.0), splat(-0.0))
    gain_parts = (splat(gain.real), splat(gain.imag))
    for f in range(0, width, LANES):
        delayed = _load_parts(rows, k * stride + f, width, gain)
        x = _load_parts(rows, (k + UPDATE_DELAY + 1) * stride + f, width, gain)
        updated = _multiply_add(gain_parts, delayed[0], delayed[1], _load_parts(w, f, width, gain), gain, -1)
        _store_parts(w, f, width, updated, gain)
        y = _multiply_add(updated, x[0], x[1], y, gain, 1)
    return _reduce_parts(y, gain)


@inline_kernel
def _read_correlation(correlations: Array, lag: int, k: int, like: Number) -> Number:
    return make_scalar(
        like,
        correlations[np.uintp(2 * lag * SEGMENT_LENGTH + k)],
        correlations[np.uintp((2 * lag + 1) * SEGMENT_LENGTH + k)],
    )


@inline_kernel
def _run_lms_loop(
    segment: SegmentData,
    pll: PllState,
    step: Any,
    regularization: Any,
    scratch: tuple[Array, ...],
    width: int,
    feedback_count: int,
) -> PllState:
    _, _, offset, tx_symbols, error_config, slicer, decisions, outputs, output_start, start = segment
    _, rows, correlations, w, b, _ = scratch
    gain1 = gain2 = gain3 = gain4 = zero = make_scalar(offset, 0, 0)
    for k in range(start, len(tx_symbols)):
        partial_output = multiply_add(gain3, _read_correlation(correlations, 3, k, offset), offset)
        energy = correlations[np.uintp(k)] + regularization
        for i in range(feedback_count):
            past_decision = read_scalar(decisions, k + i, offset)
            partial_output += multiply_scalars(b[np.uintp(i)], past_decision)
            energy += compute_power(past_decision)
        early_output = partial_output + _update_and_filter(w, rows, width, k, gain4)
        y = multiply_add(gain2, _read_correlation(correlations, 2, k, offset), early_output)
        y = multiply_add(gain1, _read_correlation(correlations, 1, k, offset), y)
        z, d, error, pll = compute_error(y, early_output, k, tx_symbols[np.uintp(k)], error_config, pll, slicer)
        write_scalar(outputs, output_start + k, z)
        write_scalar(decisions, feedback_count + k, d)
        gain1, gain2, gain3, gain4 = (
            multiply_by_real(error, step / energy if regularization > ZERO else step),
            gain1,
            gain2,
            gain3,
        )
        for i in range(feedback_count):
            b[np.uintp(i)] = multiply_add(gain1, read_scalar(decisions, k + i, offset).conjugate(), b[np.uintp(i)])
    for k in range(len(tx_symbols), len(tx_symbols) + UPDATE_DELAY + 1):
        _update_and_filter(w, rows, width, k, gain4)
        gain1, gain2, gain3, gain4 = zero, gain1, gain2, gain3
    return pll


@kernel
def run_lms(
    weights: Array,
    segment: SegmentData,
    pll: PllState,
    step: Number,
    regularization: Number,
    scratch: tuple[Array, ...],
) -> PllState:
    """Run LMS: w += step e conj(x). If `regularization` > 0, run NLMS: divide `step` by `regularization` + |x|².

    With g = step e and D = `UPDATE_DELAY`, the output is w[k - D]·x[k] + Σ g[k - i] x[k - i]ᴴ x[k]. This is exact LMS
    in look-ahead form, which does not wait for the last D updates. Regressors are multiplied by `regressor_scales`.
    """
    (regressor_rows, row_offsets, offset, tx_symbols), (w, b, regressor_scales) = segment[:4], scratch[3:]
    feedback_count, feedforward_count, width = len(b), len(weights) - len(b), w.shape[1]
    _prepare_regressors(regressor_rows, row_offsets, len(tx_symbols), scratch, offset)
    for f in range(feedforward_count):
        write_scalar(w, f, multiply_by_real(weights[f], 1 / regressor_scales[f]))
    for i in range(feedback_count):
        b[i] = weights[feedforward_count + i]
    if feedback_count:
        pll = _run_lms_loop(segment, pll, step, regularization, scratch, width, feedback_count)
    elif width > LANES:  # Constant sizes eliminate the inner loops, which doubles the speed.
        pll = _run_lms_loop(segment, pll, step, regularization, scratch, width, 0)
    else:
        pll = _run_lms_loop(segment, pll, step, regularization, scratch, LANES, 0)
    for f in range(feedforward_count):
        weights[f] = multiply_by_real(read_scalar(w, f, offset), regressor_scales[f])
    for i in range(feedback_count):
        weights[feedforward_count + i] = b[i]
    return pll


@inline_kernel
def _downdate_inverse(p: Array, weight_count: int, u: Array, x: Array, g: Array, like: Number) -> None:
    """Update P -= conj(u) uᵀ, then compute g = conj(x)ᵀ P. `p` is the transposed inverse correlation matrix P."""
    width = p.shape[2]
    for column in range(0, width, WIDE_LANES):
        u_columns = _load_parts(u, column, width, like)
        even_sum = odd_sum = (u_columns[0] * 0, u_columns[0] * 0)
        for row in range(weight_count):
            offset, u_row, x_row = row * width + column, read_scalar(u, row, like), read_scalar(x, row, like)
            entry = _multiply_add(
                u_columns, -u_row.real, u_row.imag, _load_parts(p, offset, width * width, like), like, 1
            )
            _store_parts(p, offset, width * width, entry, like)
            even_sum, odd_sum = odd_sum, _multiply_add(entry, x_row.real, -x_row.imag, even_sum, like, 1)
        _store_parts(g, column, width, (even_sum[0] + odd_sum[0], even_sum[1] + odd_sum[1]), like)


@inline_kernel
def _compute_dot_product(a: Array, b: Array, like: Number) -> Number:
    width = a.shape[1]
    sums = (load(a, 0) * 0, load(a, 0) * 0)
    for f in range(0, width, WIDE_LANES):
        b_parts = _load_parts(b, f, width, like)
        sums = _multiply_add(_load_parts(a, f, width, like), b_parts[0], b_parts[1], sums, like, 1)
    return _reduce_parts(sums, like)


@kernel
def run_rls(
    weights: Array,
    inverse_correlation: Array,
    segment: SegmentData,
    pll: PllState,
    forgetting: float,
    scratch: tuple[Array, ...],
) -> PllState:
    """Run RLS in double precision: g = P conj(x) / (λ + xᵀ P conj(x)), w += g e, P = (P - g xᵀ P) / λ."""
    regressor_rows, row_offsets, offset, tx_symbols, error_config, slicer, decisions, outputs, output_start, start = (
        segment
    )
    p, w, x, u, g = scratch
    weight_count, width, like = len(weights), w.shape[1], make_scalar(weights, 0, 0)
    feedback_count, p_scale, trace = decisions.shape[1] - SEGMENT_LENGTH - LANES, 1.0, 0.0  # P = p_scale p.
    for row in range(weight_count):
        write_scalar(w, row, weights[row])
        write_scalar(u, row, like)
        trace += inverse_correlation[row, row].real
        for column in range(weight_count):
            p[-1, row, column] = inverse_correlation[column, row].imag
            p[0, row, column] = inverse_correlation[column, row].real
    forgetting = forgetting if trace < _MAX_INVERSE_DIAGONAL * weight_count else 1.0
    for k in range(start, len(tx_symbols)):
        for f in range(weight_count - feedback_count):
            write_scalar(
                x,
                f,
                make_scalar(
                    like,
                    regressor_rows[np.uintp(row_offsets[0, f] + k)],
                    regressor_rows[np.uintp(row_offsets[-1, f] + k)],
                ),
            )
        for i in range(feedback_count):
            write_scalar(x, weight_count - feedback_count + i, read_scalar(decisions, k + i, like))
        should_update = tx_symbols[k] >= 0 or error_config[0] != NO_ADAPTATION
        if should_update:
            _downdate_inverse(p, weight_count, u, x, g, like)
        wide_output = _compute_dot_product(w, x, like) + offset
        y = make_scalar(offset, wide_output.real, wide_output.imag)
        z, d, error, pll = compute_error(y, y, k, tx_symbols[k], error_config, pll, slicer)
        write_scalar(outputs, output_start + k, z)
        write_scalar(decisions, feedback_count + k, d)
        if should_update:
            normalizer = 1 / (forgetting / p_scale + max(_compute_dot_product(g, x, like).real, 0.0))
            scaled_error, normalizer_root = multiply_by_real(like + error, normalizer), math.sqrt(normalizer)
            for f in range(0, width, WIDE_LANES):
                gain = _load_parts(g, f, width, like)
                _store_parts(
                    w,
                    f,
                    width,
                    _multiply_add(gain, scaled_error.real, scaled_error.imag, _load_parts(w, f, width, like), like, 1),
                    like,
                )
                _store_parts(u, f, width, (gain[0] * normalizer_root, gain[1] * normalizer_root), like)
            p_scale /= forgetting
    _downdate_inverse(p, weight_count, u, x, g, like)
    for row in range(weight_count):
        weights[row] = read_scalar(w, row, like)
        for column in range(weight_count):  # Symmetrize, since rounding would slowly make P non-Hermitian.
            real, imaginary = p[0, column, row] + p[0, row, column], p[-1, column, row] - p[-1, row, column]
            inverse_correlation[row, column] = multiply_by_real(make_scalar(like, real, imaginary), p_scale / 2)
    return pll
