"""The slicer: hard decisions, decision feedback and posteriors from a filter's outputs.

`outputs` has a row of real parts and, for a complex signal, a row of imaginary parts. A *quantizer table* has a row
of thresholds, padded with infinity, and a row of output values. `SlicerTables` holds, in order:

- `points`: the constellation.
- `grid`: the point spacing and its inverse; the minimum coordinate and the last index on each axis; E |a|⁴; and a
  squared distance from a point within which that point is certain to be the decision.
- `cells`: the symbol index of each sorted level, or of each point of a rectangular grid in column-major order. It is
  empty for other constellations.
- `rings`: the quantizer table from |z|² to the nearest ring's squared radius.
- `point_table`: for a real constellation, the quantizer table to the sorted levels; for a complex one, the real and
  imaginary parts of the points.
"""

from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.compile import inline_kernel, kernel
from unsmear.kernels.elementary import ROUNDING_BIAS, exp2
from unsmear.kernels.lock_detector import SEGMENT_LENGTH
from unsmear.kernels.scalars import ZERO, Number, clip_scalar, is_complex, make_scalar, multiply_add, multiply_scalars
from unsmear.kernels.vector import (
    LANES,
    Vector,
    count_less,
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

type SlicerTables = tuple[Array, tuple[Any, ...], Array, Array, Array]

_MAX_OUTPUT = 1e6  # In constellation units. Larger outputs and NaN are clipped, so that squares stay finite.
_MIN_LOG2_LIKELIHOOD = -120.0  # Relative to the most likely point. Within the domain of `exp2`.
_NEGLIGIBLE_LIKELIHOOD = 1e-12  # Relative. Smaller values are flushed to zero, to avoid slow subnormal products.


@inline_kernel
def read_scalar(outputs: Array, k: int, like: Number) -> Number:
    return make_scalar(like, outputs[0, np.uintp(k)], outputs[int(is_complex(like)), np.uintp(k)])


@inline_kernel
def write_scalar(outputs: Array, k: int, z: Number) -> None:
    outputs[0, np.uintp(k)] = z.real
    if is_complex(z):
        outputs[1, np.uintp(k)] = z.imag


@inline_kernel
def quantize_scalar(value: Any, quantizer: Array) -> Any:
    """Return the output value of the `quantizer` table for `value`."""
    level_index, start = count_less(load(quantizer, 0), value), np.uint64(LANES)
    while level_index == start:  # Terminates, because the last threshold is infinite.
        level_index, start = level_index + count_less(load(quantizer, start), value), start + np.uint64(LANES)
    return quantizer[1, level_index]


@inline_kernel
def decide_point(z: Number, slicer: SlicerTables) -> Number:
    """Return the constellation point decided for `z`."""
    _, (spacing, inverse_spacing, min_real, last_column, min_imaginary, last_row, _, _), cells, _, point_table = slicer
    if not is_complex(z):
        return make_scalar(z, quantize_scalar(z.real, point_table), 0)
    if len(cells):
        column = clip_scalar((z.real - min_real) * inverse_spacing, ZERO, last_column) + ROUNDING_BIAS - ROUNDING_BIAS
        row = clip_scalar((z.imag - min_imaginary) * inverse_spacing, ZERO, last_row) + ROUNDING_BIAS - ROUNDING_BIAS
        return make_scalar(z, column * spacing + min_real, row * spacing + min_imaginary)
    x, y, start = load(point_table, 0), load(point_table, point_table.shape[1]), LANES
    min_distance = _compute_squared_distance(x, y, z)
    while start < point_table.shape[1]:
        other_x, other_y = load(point_table, start), load(point_table, point_table.shape[1] + start)
        distance, start = _compute_squared_distance(other_x, other_y, z), start + LANES
        x, y = select_less(distance, min_distance, other_x, x), select_less(distance, min_distance, other_y, y)
        min_distance = minimum(distance, min_distance)
    overall_min_distance = -reduce_max(0.0 - min_distance)
    real = reduce_max(
        select_less(overall_min_distance, min_distance, -np.inf, x)
    )  # In a tie, take both parts from one point.
    return make_scalar(
        z, real, reduce_max(select_less(overall_min_distance, min_distance, -np.inf, select_less(x, real, -np.inf, y)))
    )


@inline_kernel
def _load_coordinates(outputs: Array, k: int, points: Array) -> tuple[Vector, Vector]:
    x, y = load(outputs, k), load(outputs, outputs.shape[1] + k) if is_complex(points) else splat(0)
    return minimum(maximum(x, -_MAX_OUTPUT), _MAX_OUTPUT), minimum(maximum(y, -_MAX_OUTPUT), _MAX_OUTPUT)


@inline_kernel
def _compute_squared_distance(x: Vector, y: Vector, point: Number) -> Vector:
    square = (x - point.real) * (x - point.real)
    return fma(y - point.imag, y - point.imag, square) if is_complex(point) else square


@inline_kernel
def _decide_vector(x: Vector, y: Vector, slicer: SlicerTables) -> tuple[Vector, Vector, Vector]:
    """Return each lane's decision as (cell index, x, y), or (symbol index, x, y) if `cells` is empty."""
    points, (spacing, inverse_spacing, min_real, last_column, min_imaginary, last_row, _, _), cells, _, point_table = (
        slicer
    )
    if not is_complex(points):
        cell, level = splat(0), splat(point_table[1, 0])
        for level_index in range(1, len(points)):
            threshold = splat(point_table[0, level_index - 1])
            cell = select_less(threshold, x, cell + 1, cell)
            level = select_less(threshold, x, point_table[1, level_index], level)
        return cell, level, splat(0)
    if len(cells):
        column = minimum(maximum((x - min_real) * inverse_spacing, 0), last_column) + ROUNDING_BIAS - ROUNDING_BIAS
        row = minimum(maximum((y - min_imaginary) * inverse_spacing, 0), last_row) + ROUNDING_BIAS - ROUNDING_BIAS
        return fma(column, last_row + 1, row), fma(column, spacing, min_real), fma(row, spacing, min_imaginary)
    best_index, best_x, best_y, min_distance = splat(0), splat(0), splat(0), splat(np.inf)
    for index in range(len(points)):
        distance = _compute_squared_distance(x, y, points[index])
        best_index = select_less(distance, min_distance, index, best_index)
        best_x = select_less(distance, min_distance, points[index].real, best_x)
        best_y = select_less(distance, min_distance, points[index].imag, best_y)
        min_distance = minimum(distance, min_distance)
    return best_index, best_x, best_y


@kernel
def slice_outputs(outputs: Array, offset: int, slicer: SlicerTables, tile: Array, symbols: Array) -> Number:
    """Write the index of the point decided for z = outputs[offset + k] to symbols[k]. Return Σ |z - that point|²."""
    points, cells = slicer[0], slicer[2]
    squared_error, needs_index_mapping = splat(0), False
    for cell in range(len(cells)):
        needs_index_mapping |= cells[cell] != cell
    for start in range(0, len(symbols), len(tile)):
        target = symbols[start : start + len(tile)]
        for k in range(0, len(target), LANES):
            x, y = _load_coordinates(outputs, offset + start + k, points)
            index, decided_x, decided_y = _decide_vector(x, y, slicer)
            store(tile, k, index)
            squared_error += fma(x - decided_x, x - decided_x, (y - decided_y) * (y - decided_y))
        for k in range(len(target)):
            target[k] = np.int32(tile[k])
        for k in range(len(target) if needs_index_mapping else 0):
            target[k] = cells[np.uintp(target[k])]
    return reduce_sum(squared_error)


@kernel
def apply_feedback(
    outputs: Array, offset: int, count: int, feedback: Array, slicer: SlicerTables, decisions: Array
) -> None:
    """Apply the DFE: z[k] += Σ feedback[i] d[k - B + i], then d[k] = the decision on z[k] = outputs[offset + k].

    `decisions` holds the B previous decisions, followed by space for `count` more.
    """
    feedback_count = len(feedback)
    last_decision, newest_tap = read_scalar(decisions, feedback_count - 1, feedback), feedback[feedback_count - 1]
    for k in range(count):
        z = read_scalar(outputs, offset + k, feedback)
        for i in range(feedback_count - 1):
            z += multiply_scalars(feedback[np.uintp(i)], read_scalar(decisions, k + i, z))
        z = multiply_add(newest_tap, last_decision, z)
        last_decision = decide_point(z, slicer)
        write_scalar(outputs, offset + k, z)
        write_scalar(decisions, feedback_count + k, last_decision)


@inline_kernel
def _compute_likelihoods(
    x: Vector, y: Vector, coefficients: Array, precision: Vector, likelihoods: Array, offset: int, stride: int
) -> Vector:
    """Compute likelihoods[a] ∝ 2^(precision coefficients[a]·(x, y, 1)), and return the reciprocal of their sum."""
    max_metric, likelihood_sum = splat(-np.inf), splat(0)
    for symbol in range(len(coefficients)):
        metric = fma(x, coefficients[symbol, 0], fma(y, coefficients[symbol, 1], coefficients[symbol, 2]))
        store(likelihoods, offset + symbol * stride, metric)
        max_metric = maximum(max_metric, metric)
    for index in range(offset, offset + len(coefficients) * stride, stride):
        likelihood = exp2(maximum((load(likelihoods, index) - max_metric) * precision, _MIN_LOG2_LIKELIHOOD))
        store(likelihoods, index, likelihood)
        likelihood_sum += likelihood
    return 1.0 / likelihood_sum


@kernel
def compute_posteriors(
    outputs: Array, noise_model: Array, coefficients: Array, slicer: SlicerTables, scratch: Array, posterior_rows: Array
) -> None:
    """Compute P(a) ∝ 2^(-c |z[k] - a|² / (σ² + Σ |b[i]|² v[k - B + i])), with z[k] = outputs[B + k].

    `coefficients` holds the terms of -|z - a|² that depend on a, adjusted for the decision thresholds. `noise_model`
    has a row for each segment: c, σ², then each |b|². v, in `decision_variances`, is the expected squared error of a
    decision, which accounts for error propagation in the DFE.
    """
    points, feedback_count, width = slicer[0], noise_model.shape[1] - 2, posterior_rows.shape[1]
    likelihoods, decision_variances = scratch[: len(points) * LANES], scratch[len(points) * LANES :]
    for start in range(0, width - LANES, SEGMENT_LENGTH):
        parameters, count = noise_model[start // SEGMENT_LENGTH], min(SEGMENT_LENGTH, width - LANES - start)
        for k in range(0, feedback_count + count if feedback_count else 0, LANES):
            x, y = _load_coordinates(outputs, start + k, points)
            _, decided_x, decided_y = _decide_vector(x, y, slicer)
            normalizer = _compute_likelihoods(
                x, y, coefficients, splat(parameters[0] / parameters[1]), likelihoods, 0, LANES
            )
            expected_error = splat(0)
            for symbol in range(len(points)):
                likelihood = load(likelihoods, symbol * LANES)
                expected_error = fma(
                    select_less(likelihood, _NEGLIGIBLE_LIKELIHOOD, 0, likelihood),
                    _compute_squared_distance(decided_x, decided_y, points[symbol]),
                    expected_error,
                )
            store(decision_variances, k, expected_error * normalizer)
        for k in range(0, count, LANES):
            x, y = _load_coordinates(outputs, feedback_count + start + k, points)
            variance = splat(parameters[1])
            for i in range(feedback_count):
                variance = fma(load(decision_variances, k + i), parameters[2 + i], variance)
            normalizer = _compute_likelihoods(
                x, y, coefficients, parameters[0] / variance, posterior_rows, start + k, width
            )
            for offset in range(start + k, len(points) * width, width):
                store(posterior_rows, offset, load(posterior_rows, offset) * normalizer)
