"""An adaptive filter's error signal (data-aided, decision-directed, CMA or RDE), and its carrier recovery PLL."""

from typing import Any

import numpy as np

from unsmear.kernels.compile import inline_kernel
from unsmear.kernels.scalars import (
    ONE,
    ZERO,
    Number,
    clip_scalar,
    compute_power,
    is_complex,
    make_scalar,
    multiply_by_real,
    multiply_scalars,
)
from unsmear.kernels.slicing import SlicerTables, decide_point, quantize_scalar

# Adaptation modes: the source of the error where the transmitted symbol is unknown.
NO_ADAPTATION, DECISION_DIRECTED, CONSTANT_MODULUS, RADIUS_DIRECTED = range(4)

# (adaptation mode, 1 / the output's bias, whether the PLL is enabled)
type ErrorConfig = tuple[int, Any, bool]
# (the phasor, its rotation per symbol, the phase error accumulated since the last update)
type PllState = tuple[Any, Any, Any]

_PLL_UPDATE_INTERVAL = 8  # Symbols between PLL updates, which keeps the PLL off the filter's critical path.
# Proportional and integral gains, 0.2 and 0.012 per update: damping about 0.9. They trade tracking against jitter.
_PHASE_GAIN, _FREQUENCY_GAIN = np.float32(0.2 / _PLL_UPDATE_INTERVAL), np.float32(0.012 / _PLL_UPDATE_INTERVAL**2)
_MAX_PHASE_ERROR = np.float32(3)  # Radians, summed over an interval. Limits an outlier's effect on the PLL.


@inline_kernel
def _advance_phasor(phasor: Number, angle: Number) -> Number:
    """Return phasor exp(j angle) for a small `angle`, renormalized to unit magnitude by one Newton step."""
    rotated = phasor * make_scalar(phasor, ONE, angle)
    return multiply_by_real(rotated, np.float32(1.5) - np.float32(0.5) * compute_power(rotated))


@inline_kernel
def _compute_modulus_error(y: Number, mode: int, slicer: SlicerTables) -> Number:
    """Return the blind error y (R² - |y|²). R² is E |a|⁴ / E |a|² for CMA, and that of the nearest ring for RDE."""
    power = compute_power(y)
    return multiply_by_real(y, (quantize_scalar(power, slicer[3]) if mode == RADIUS_DIRECTED else slicer[1][6]) - power)


@inline_kernel
def compute_error(
    y: Number,
    early_output: Number,
    k: int,
    tx_symbol: int,
    error_config: ErrorConfig,
    pll: PllState,
    slicer: SlicerTables,
) -> tuple[Number, Number, Number, PllState]:
    """Return the unbiased output z = gain phasor y, the desired response d, the error d / phasor - y, and `pll`.

    `early_output` approximates y and is available sooner. It gives a speculative decision, which is verified against z.
    """
    (mode, gain, is_pll_enabled), (phasor, phasor_step, phase_error) = error_config, pll
    scale = multiply_by_real(phasor, gain)
    z = multiply_scalars(y, scale)
    if tx_symbol >= 0:
        d = slicer[0][np.uintp(tx_symbol)]
    else:
        d = decide_point(multiply_scalars(early_output, scale), slicer)
        if not compute_power(z - d) < slicer[1][-1]:
            d = decide_point(z, slicer)
    if tx_symbol < 0 and mode != DECISION_DIRECTED:
        error = make_scalar(y, 0, 0) if mode == NO_ADAPTATION else _compute_modulus_error(y, mode, slicer)
        return z, d, error, pll
    if not is_complex(y):
        return z, d, d - y, pll
    error = multiply_scalars(d, phasor.conjugate()) - y
    if is_pll_enabled:
        phasor, phase_error = multiply_scalars(phasor, phasor_step), phase_error + (z.real * d.imag - z.imag * d.real)
        if k % _PLL_UPDATE_INTERVAL == _PLL_UPDATE_INTERVAL - 1:
            phase_error = clip_scalar(phase_error, -_MAX_PHASE_ERROR, _MAX_PHASE_ERROR)
            phasor = _advance_phasor(phasor, phase_error * _PHASE_GAIN)
            phasor_step = _advance_phasor(phasor_step, phase_error * _FREQUENCY_GAIN)
            phase_error = ZERO
    return z, d, error, (phasor, phasor_step, phase_error)
