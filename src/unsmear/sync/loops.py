"""The driver of `kernels.tracking`, and the calibration of its error detectors."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from scipy import fft
from scipy.special import i0

from unsmear.core.arrays import Array
from unsmear.dsp.pulses import compute_raised_cosine_spectrum
from unsmear.kernels import tracking
from unsmear.kernels.tracking import BIAS, DATA_AIDED, DECISION_DIRECTED, NOISE_VARIANCE, SLOPE, STEP_LENGTH
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.priors import draw_independent_symbols
from unsmear.sync.soft_demapper import SoftDemapper, get_soft_demapper

TYPICAL_ROLLOFF = 0.35  # The commonest in radio links. It only starts acquisition and sets loop gains.
NO_SYMBOLS = np.zeros(0, np.complex64)
_INTERPOLATOR_PHASES = 512  # Rounding to one of them is a timing error of at most 1/2048 symbol.
_KAISER_BETA = 4.5  # Minimizes the 8-tap interpolator's error up to a third of the sample rate.
_CALIBRATION_LENGTH = 8192  # Symbols. A slope of 0.1 is then measured to about 15%.
_MIN_SLOPE = 0.03  # A smaller measured slope would be mostly estimation error.
_AVERAGED_STEPS = 16  # Self-noise of the timing detector cancels between steps, so variances are of these means.


@dataclass(frozen=True)
class LoopInput:
    """A linear equalizer's output, with `sps` samples per symbol and symbol 0 at the sample `origin`.

    `bias` is added after derotation, and `dc_gain` is the equalizer's gain at zero frequency.
    """

    filtered: Array
    origin: int
    sps: int
    bias: complex = 0j
    dc_gain: float = 1.0


@dataclass(frozen=True)
class LoopOutput:
    """The arrays that `kernels.tracking.track_symbols` writes."""

    values: Array
    innovations: Array
    outputs: Array
    decisions: Array
    costs: Array
    squared_errors: Array


def run_loops(
    loop_input: LoopInput, demapper: SoftDemapper, detectors: Array, known: Array, values: Array, loops: Array | None
) -> LoopOutput:
    """Evaluate the error detectors along `values`; or, given `loops`, close them and write to `values`."""
    count, is_closed = len(values) * STEP_LENGTH, loops is not None
    (outputs, decisions), (costs, errors) = np.empty((2, count), np.complex64), np.empty((2, count), np.float32)
    results = outputs, decisions, costs, errors
    innovations = np.empty_like(values)
    tracking.track_symbols(
        np.require(loop_input.filtered, np.complex64, ["C", "W"]),
        (float(loop_input.origin), loop_input.sps, complex(loop_input.bias), float(loop_input.dc_gain)),
        _design_interpolator(),
        np.require(known, np.complex64, ["C", "W"]),
        (demapper.table, demapper.limit, 1 / (2 * demapper.variance), demapper.log_normalizer),
        detectors,
        np.zeros((4, tracking.LOOP_SIZE)) if loops is None else loops,
        is_closed,
        values,
        innovations,
        results,
    )
    return LoopOutput(values, innovations, *results)


def measure_errors(loop_input: LoopInput, demapper: SoftDemapper, known: Array, values: Array) -> LoopOutput:
    """Return `run_loops` along `values`, with the detectors' raw errors as its `innovations`."""
    identity = np.zeros((2, 4, 3))
    identity[..., SLOPE] = 1
    return run_loops(loop_input, demapper, identity, known, values, None)


def calibrate_detectors(constellation: Constellation, variance: float, sps: int, is_complex: bool) -> Array:
    """Return the kernel's `detectors` for a raised-cosine link with about this noise `variance` per real dimension.

    Decision errors reduce a detector's slope by a factor with no closed form, so the link is simulated.
    """
    return _simulate_detectors(constellation, round(4 * math.log2(variance)), sps, is_complex).copy()


@lru_cache(maxsize=64)
def _simulate_detectors(constellation: Constellation, variance_index: int, sps: int, is_complex: bool) -> Array:
    variance, generator, count = 2.0 ** (variance_index / 4), np.random.default_rng(0), _CALIBRATION_LENGTH
    symbols = constellation.points[draw_independent_symbols(constellation, count, generator)]
    noise = generator.normal(0, math.sqrt(variance / sps), (count * sps, 2)) @ [1, 1j * is_complex]
    spectrum = compute_raised_cosine_spectrum(fft.fftfreq(count * sps, 1 / sps), TYPICAL_ROLLOFF if sps > 1 else 0.0)
    spectrum = spectrum if sps > 1 else np.ones(count)
    filtered = sps * fft.ifft(np.tile(fft.fft(symbols), sps) * spectrum + fft.fft(noise) * np.sqrt(spectrum))
    loop_input = LoopInput(np.pad(filtered, 16, "wrap").astype(np.complex64), 16, sps)
    demapper, detectors = get_soft_demapper(constellation, variance), np.empty((2, 4, 3))
    perturbation = min(0.1, constellation.spacing / 10)  # Well inside each detector's linear range.
    for mode, known in ((DECISION_DIRECTED, NO_SYMBOLS), (DATA_AIDED, symbols)):

        def measure(row: Array, known: Array = known) -> Array:
            return measure_errors(loop_input, demapper, known, np.tile(row, (count // STEP_LENGTH, 1))).innovations

        errors, rows = measure(np.zeros(4)), perturbation * np.eye(4)
        slopes = [
            (measure(-row) - measure(row))[:, index].mean() / (2 * perturbation) for index, row in enumerate(rows)
        ]
        detectors[mode, :, SLOPE] = np.maximum(slopes, _MIN_SLOPE)
        detectors[mode, :, BIAS] = errors.mean(axis=0) * (np.arange(4) == tracking.GAIN)  # The others are symmetric.
        variances = errors.reshape(-1, _AVERAGED_STEPS, 4).mean(axis=1).var(axis=0) * _AVERAGED_STEPS
        detectors[mode, :, NOISE_VARIANCE] = (variances + 1e-12) / detectors[mode, :, SLOPE] ** 2
    return detectors


@cache
def _design_interpolator() -> Array:
    half = tracking.INTERPOLATOR_LENGTH // 2
    distances = np.arange(1 - half, half + 1) - np.linspace(0, 1, _INTERPOLATOR_PHASES + 1)[:, None]
    taps = np.sinc(distances) * i0(_KAISER_BETA * np.sqrt(np.maximum(1 - (distances / half) ** 2, 0)))
    return np.asarray(taps / taps.sum(axis=1, keepdims=True), np.float32)
