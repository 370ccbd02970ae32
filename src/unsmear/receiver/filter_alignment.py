"""The delay, gain and DC offset with which a filter that was fitted to another signal gives this signal's symbols."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.dsp.resampling import ResamplerStage
from unsmear.dsp.signals import GainStage, Signal, WindowStage
from unsmear.dsp.tones import interpolate_peak

_GRID_STEP = 1 / 4  # Symbol periods. The best delay on this grid is where the MSE is convex.
_REFINEMENT_STEPS = 1 / 8, 1 / 32  # Symbol periods: half of the grid's, then one over which the MSE is a parabola.
_DIFFERENCE_STEP = 1e-2  # Of gain and offset, for finite differences: small, but far above float32 rounding.
_RCOND = 1e-3  # Relative singular value below which a direction is unobservable, such as DC behind a DC blocker.
_INTERPOLATION_PENALTY = 10  # Chi-square with one degree of freedom that a fractional delay must exceed: p = 0.002.


@dataclass(frozen=True)
class FilterAlignment:
    """A filter's input is `gain` × signal + `offset` from the fractional sample `start`. Its error power is `mse`."""

    start: float
    gain: complex = 1.0
    offset: complex = 0.0
    is_conjugated: bool = False
    mse: float = math.inf

    def apply(self, signal: Signal) -> Signal:
        """Return the filter's input."""
        start = self.start
        delayed = ResamplerStage.from_step(signal, 1, start) if start % 1 else WindowStage(signal, round(start))
        return GainStage(delayed, self.gain, self.offset, is_conjugated=self.is_conjugated)


def align_to_filter(
    compute_outputs: Callable[[Array], Array],
    sample_count: int,
    signal: Signal,
    sps: int,
    targets: Array,
    initial: FilterAlignment,
    max_delay: float,
) -> FilterAlignment:
    """Return the alignment with which `compute_outputs` maps `sample_count` samples of `signal` to `targets`.

    The search covers `max_delay` symbols on each side of `initial`, whose gain a nonlinear filter needs roughly right.
    """

    def fit_gain(previous: FilterAlignment, start: float) -> FilterAlignment:
        """Return `previous` at `start`, after a Gauss-Newton step in gain and offset."""
        samples = replace(previous, start=start).apply(signal).read(0, sample_count)
        outputs, steps = compute_outputs(samples), [(1, 0), (0, 1), (1j, 0), (0, 1j)][: 2 + 2 * signal.is_complex]
        perturbed = [compute_outputs(samples + _DIFFERENCE_STEP * (gain * samples + offset)) for gain, offset in steps]
        dtype, points = (complex, targets) if np.iscomplexobj(outputs) else (float, targets.real)
        jacobian = ((np.array(perturbed, dtype) - outputs) / _DIFFERENCE_STEP).view(float)
        residuals, instruments = (points - outputs).astype(dtype).view(float), jacobian.copy()
        # Least squares would shrink the gain in noise. The symbols as instrumental variables leave it unbiased.
        for index, (gain, offset) in enumerate(steps[: 4 if dtype is complex else 2]):
            instruments[index] = (gain * points + offset).astype(dtype).view(float)
        coefficients = np.linalg.lstsq(instruments @ jacobian.T, instruments @ residuals, rcond=_RCOND)[0]
        scale, shift = (coefficients @ np.array(steps) + [1, 0]).tolist()
        mse = float(np.sum((residuals - coefficients @ jacobian) ** 2)) / len(targets)
        return replace(
            previous, start=start, gain=scale * previous.gain, offset=scale * previous.offset + shift, mse=mse
        )

    delays = np.arange(-max_delay, max_delay + _GRID_STEP / 2, _GRID_STEP).tolist()
    best = min((fit_gain(initial, initial.start + delay * sps) for delay in delays), key=lambda each: each.mse)
    for step in _REFINEMENT_STEPS:
        early, late = (fit_gain(best, best.start + sign * step * sps).mse for sign in (-1, 1))
        best = fit_gain(best, best.start + step * sps * interpolate_peak(early, best.mse, late))
    rounded = fit_gain(best, round(best.start))  # An integer delay needs no interpolation.
    return rounded if rounded.mse < best.mse * (1 + _INTERPOLATION_PENALTY / len(targets)) else best
