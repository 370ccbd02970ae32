"""A second-order PLL, updated once per block, that derotates an equalizer's input so that its model stays fixed."""

import math
from dataclasses import replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.numerics import EPSILON
from unsmear.models.regressors import Filter
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

_DIFFERENCE_STEP = 0.005  # Cycles, for the central difference: small, yet far above float32 rounding.
_MAX_PHASE_ERROR = 0.1  # Cycles per block. The linearized phase detector is not valid for more.
_MIN_SIGNIFICANCE = 4  # Standard errors that start the loop, so that it stays idle without a CFO, in gaps too.
_FREQUENCY_GAIN = 0.4  # Integral gain per block. Trades acquisition time against frequency jitter.
_MIN_INTEGRATION_LENGTH = 256  # Symbols. A shorter block gets a proportionally lower integral gain.


def track_block_phase(
    output_filter: Filter, samples: StreamBuffer, normalization: Normalization, start: int, residuals: Array
) -> tuple[Normalization, Array]:
    """Return the next block's normalization, and the change in this block's outputs if its phase error is removed.

    `residuals` are the outputs of `output_filter` from symbol `start` minus their targets, or zero where unknown. The
    phase detector projects them on the derivative of the outputs with respect to phase, which is valid for any filter.
    """
    is_known, count = residuals.any(axis=1), len(residuals)
    if is_known.sum() < count / 2:
        return normalization, np.zeros_like(residuals)

    def compute_outputs(phase_offset: float) -> Array:
        rotated = replace(normalization, phase=normalization.phase + phase_offset)
        return output_filter.read_outputs(samples, rotated, start, count)

    difference = compute_outputs(_DIFFERENCE_STEP) - compute_outputs(-_DIFFERENCE_STEP)
    derivative, errors = difference[is_known] / (2 * _DIFFERENCE_STEP), -residuals[is_known]
    energy = float(np.vdot(derivative, derivative).real) + EPSILON
    phase_error = min(max(float(np.vdot(derivative, errors).real) / energy, -_MAX_PHASE_ERROR), _MAX_PHASE_ERROR)
    if not normalization.frequency and (
        abs(phase_error) < _MIN_SIGNIFICANCE * math.sqrt(float(np.mean(np.abs(errors) ** 2)) / energy)
    ):
        return normalization, np.zeros_like(residuals)
    sps = output_filter.features.symbol_period
    frequency_step = _FREQUENCY_GAIN * phase_error / (max(count, _MIN_INTEGRATION_LENGTH) * sps)
    phase = (normalization.phase + phase_error - frequency_step * (start + count / 2) * sps) % 1
    updated = replace(normalization, frequency=normalization.frequency + frequency_step, phase=phase)
    return updated, compute_outputs(phase_error) - compute_outputs(0)
