"""Timing recovery, carrier recovery, AGC and DC removal for one block of symbols.

Causal loops follow the four parameters behind an acquisition filter. Their estimates plus their errors are
measurements of the true values, which a Kalman smoother turns into a trajectory. Lock is judged along that.
"""

import cmath
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.ndimage import uniform_filter1d

from unsmear.core.arrays import Array
from unsmear.dsp.signals import Signal
from unsmear.dsp.smoothing import smooth_series
from unsmear.kernels import tracking
from unsmear.kernels.tracking import (
    BIAS,
    DATA_AIDED,
    DECISION_DIRECTED,
    GAIN,
    NOISE_VARIANCE,
    OFFSET,
    PHASE,
    SLOPE,
    STEP_LENGTH,
    TIMING,
)
from unsmear.modulation.constellation import Constellation
from unsmear.sync.acquisition_filter import HALF_SPAN, AcquisitionFilter
from unsmear.sync.lock_detector import LockDetector, compute_evidence
from unsmear.sync.loops import NO_SYMBOLS, LoopInput, LoopOutput, calibrate_detectors, measure_errors, run_loops
from unsmear.sync.soft_demapper import SoftDemapper, get_soft_demapper
from unsmear.sync.timing_band_edge import MAX_PPM
from unsmear.sync.trajectory import FREQUENCY_SPAN, SyncState, count_steps, synchronize_samples

MAX_CLOCK_OFFSET = MAX_PPM * 1e-6
SLOW_GROUP_SIZE = 8  # Steps that are averaged before timing, gain and offset are smoothed.
_MARGIN = 8  # Symbols on each side of a block, for the interpolator and the timing loop's transient.
_EDGE_STEPS = 6  # At each end of a block: an edge's uncertainty, and the filter's span before it.
_EDGE_VARIANCE_FACTOR = 1e4  # Makes their measurements negligible, unless there are no others.
_MIN_DEVIATION = 1 / 8  # Of the point spacing. Less noise causes no errors, so loops and lock detector assume this.
_MIN_DC_GAIN = 0.1  # Of the filter's norm. Behind a filter with less, a DC offset is neither measurable nor harmful.
# For each parameter: the jitter allowed to its causal loop, as a fraction of the noise power; the loop's largest
# natural frequency, in radians per step; and the standard deviation of an acquisition's error.
_JITTER_FRACTIONS = np.array([0.002, 0.02, 0.004, 0.004])
_MAX_BANDWIDTHS = np.array([0.03, 0.15, 0.03, 0.03])
_ACQUISITION_ERRORS = np.array([0.15, 0.3, 0.1, 0.1])
# A symbol pulls the smoothed phase toward its decision, which would hide noise and make its LLRs overconfident. Its own
# step has an average weight of 3/4 in the interpolated phase, so 4/3 of that step's leverage is removed.
_PHASE_EXCLUSION = 4 / 3
_MAX_LEVERAGE = 0.5  # Above this, the phase changes more in one step than its measurement does by noise.
_MIN_BANDWIDTH = 2e-4  # A loop any narrower would not settle within a block.
# Bandwidth factors and phase noise ratios: the default, narrow, wide for Doppler, and nearly first-order for lasers.
_PLL_CANDIDATES = (1.0, 0.0), (0.3, 0.0), (3.0, 0.0), (0.3, 0.05), (0.3, 0.3)
_BANDWIDTH_EVIDENCE = 6.0  # In log-likelihood, for a PLL bandwidth other than the default.
_MIDPOINT_WINDOW = 65  # Symbols over which the evidence between symbols is averaged: short against any burst.
_ROTATED_STRIDE = 3  # Symbols, for speed. It is coprime to a step, with whose period a false lock can repeat.
_MIN_CALIBRATION_LENGTH = 256  # Symbols. Fewer cannot improve on the simulated biases or the default lock detector.
# In a longer block, the causal loops' outputs stand for the smoothed ones if they add under this fraction to the noise.
_MAX_REEVALUATED_LENGTH, _NEGLIGIBLE_JITTER = 4096, 0.05
_TIMING_SENSITIVITY = 1.5  # The rms slope of a raised-cosine signal of unit power, per symbol period.
CLOSED_EYE_ERRORS = 0.05  # The symbol error probability above which decisions can mislead the loops.
# Symbols by which timing is moved to measure its detector's slope; and the part of the simulated slope that is needed.
_SLOPE_DELAY, _MIN_SLOPE_RATIO = 0.1, 0.25
_SLIP_MARGIN = 12  # The phase jitter is at most this fraction of the angle at which the PLL slips.


@dataclass(frozen=True)
class Measurements:
    """Noisy measurements of a trajectory's `values`, and their `variances`."""

    values: Array
    variances: Array

    def __getitem__(self, steps: slice) -> Measurements:
        return Measurements(self.values[steps], self.variances[steps])


NO_MEASUREMENTS = Measurements(np.zeros((0, 4)), np.zeros((0, 4)))


@dataclass(frozen=True)
class TrackedBlock:
    """The `trajectory` of a block, and the loops' results along it: `smoothed`, and `causal` from the closed loops.

    `measurements` begin with those of the context. `loss` is the first symbol out of lock, if any.
    `phase_bias` is the part of each step's phase that is due to its own symbols.
    """

    trajectory: Array
    phase_bias: Array
    measurements: Measurements
    smoothed: LoopOutput
    causal: LoopOutput
    evidence: Array
    loss: int | None


@dataclass(frozen=True)
class Synchronizer:
    """The loops and the lock detector for `constellation` in `signal`, behind `filter`.

    `biases` are the error detectors' means in lock, by mode and parameter. `bandwidth_factors` widen the loops.
    `quadrature_fraction` is the fraction of the noise power in the imaginary part.
    """

    signal: Signal
    constellation: Constellation
    filter: AcquisitionFilter
    quadrature_fraction: float = 0.5
    biases: Array | None = None
    bandwidth_factors: tuple[float, float] = (1.0, 1.0)  # For the phase, and for the other parameters.
    phase_noise_ratio: float = 0.0  # The variance that phase noise adds in a step, over the phase detector's.
    lock_detector: LockDetector = field(default_factory=LockDetector)
    has_timing_slope: bool = True  # Whether decisions show a timing error. If not, timing keeps its rate.

    @property
    def noise_variance(self) -> float:
        """The variance of the noise in one dimension of the constellation."""
        return self.filter.noise_power * (1 - self.quadrature_fraction if self.signal.is_complex else 1)

    @property
    def symbol_error_probability(self) -> float:
        """The nearest-neighbour approximation for one dimension."""
        return math.erfc(self.constellation.spacing / math.sqrt(8 * self.noise_variance + 1e-30))

    @cached_property
    def demapper(self) -> SoftDemapper:
        min_variance = (_MIN_DEVIATION * self.constellation.spacing) ** 2
        return get_soft_demapper(self.constellation, min(max(self.noise_variance, min_variance), 4.0))

    @cached_property
    def detectors(self) -> Array:
        detectors = calibrate_detectors(
            self.constellation, self.demapper.variance, self.filter.sps, self.signal.is_complex
        )
        detectors[:, OFFSET, SLOPE] *= self.dc_gain or 1
        detectors[:, OFFSET, NOISE_VARIANCE] /= (self.dc_gain or 1) ** 2
        if not self.has_timing_slope:
            detectors[DECISION_DIRECTED, TIMING, SLOPE] = math.inf
        if self.biases is not None:
            detectors[..., BIAS] = np.where(np.isnan(self.biases), detectors[..., BIAS], self.biases)
        return detectors

    @cached_property
    def dc_gain(self) -> float:
        """The filter's gain for a real signal's DC offset, or 0 if none is tracked."""
        gain = float(self.filter.taps.sum().real)
        return 0.0 if self.signal.is_complex or abs(gain) < _MIN_DC_GAIN * np.linalg.norm(self.filter.taps) else gain

    @property
    def is_tracked(self) -> Array:
        """For each parameter, whether this signal lets it be tracked."""
        return np.array([self.filter.sps > 1, self.signal.is_complex, True, bool(self.dc_gain)])

    def read_samples(self, trajectory: Array | SyncState, start: int, stop: int) -> Array:
        """Return the synchronized samples that the filter needs for symbols `start` to `stop`."""
        return synchronize_samples(self.signal, trajectory, start - HALF_SPAN, stop + HALF_SPAN, self.filter.sps)

    def compute_outputs(self, trajectory: Array, symbol_count: int) -> Array:
        """Return the filter's first `symbol_count` outputs along `trajectory`."""
        filtered = self.filter.filter_samples(self.read_samples(trajectory, 0, symbol_count))
        return np.asarray(filtered[:: self.filter.sps] + self.filter.bias)

    def track_block(
        self,
        state: SyncState,
        symbol_count: int,
        known: Array = NO_SYMBOLS,
        acquisition_length: int = 0,
        context: Measurements = NO_MEASUREMENTS,
        detects_loss: bool = True,
    ) -> TrackedBlock:
        """Track `symbol_count` symbols from `state`, the first of which are the points `known`.

        `state` was estimated from `acquisition_length` symbols, or with 0 comes from tracking. `context` holds the
        measurements of the steps just before, for the smoother.
        """
        step_count = max(count_steps(symbol_count), 2)
        linear = state.extrapolate(-len(context.values), step_count)
        # From the loops' units to the trajectory's. A later instant also has a later phase of the removed carrier.
        units = np.diag([state.period, 1, 1, math.exp(-state.log_gain)])
        units[TIMING, PHASE] = state.frequency
        loop_input = self._read_loop_input(state, step_count * STEP_LENGTH)
        loops, values = self._create_loops(acquisition_length), np.empty((step_count, 4))
        causal = run_loops(loop_input, self.demapper, self.detectors, known, values, loops)
        modes = np.where(np.arange(step_count) < len(known) // STEP_LENGTH, DATA_AIDED, DECISION_DIRECTED)
        residuals = np.concatenate(
            [(context.values - linear[: len(context.values)]) @ np.linalg.inv(units), values + causal.innovations]
        )
        variances = np.concatenate([context.variances, self.detectors[modes, :, NOISE_VARIANCE]])
        leverages = np.zeros(4)

        def evaluate(stop: int) -> tuple[LoopOutput, Array, int | None]:
            """Smooth the first `stop` steps, hold the last value after them, and judge the lock."""
            smoothed, stop = np.zeros_like(residuals), len(context.values) + stop
            for parameter in np.flatnonzero(self.is_tracked):
                group_size = 1 if parameter == PHASE else SLOW_GROUP_SIZE
                column_variances = variances[:stop, parameter].copy()
                if parameter != PHASE:  # At an edge of the signal, the filter's errors would pass for a trend.
                    column_variances[:_EDGE_STEPS] *= _EDGE_VARIANCE_FACTOR
                    column_variances[-_EDGE_STEPS:] *= _EDGE_VARIANCE_FACTOR
                column, leverages[parameter] = smooth_series(residuals[:stop, parameter], column_variances, group_size)
                span = min(stop, FREQUENCY_SPAN)
                rate = (column[-1] - column[-span]) / (span - 1) * (parameter == PHASE)
                smoothed[:, parameter] = np.concatenate(
                    [column, column[-1] + rate * np.arange(1, len(smoothed) - stop + 1)]
                )
            if symbol_count > _MAX_REEVALUATED_LENGTH and self._is_negligible(smoothed[-step_count:] - values):
                output = replace(causal, values=smoothed[-step_count:])
            else:
                output = run_loops(loop_input, self.demapper, self.detectors, known, smoothed[-step_count:], None)
            evidence = self._compute_evidence(loop_input, output)[:symbol_count]
            return output, evidence, self.lock_detector.find_loss(evidence, len(known)) if detects_loss else None

        output, evidence, loss = evaluate(stop := step_count)
        if loss is not None:  # Measurements out of lock must not bend the trajectory before the loss.
            causal_loss = self.lock_detector.find_loss(self._compute_evidence(loop_input, causal)[:symbol_count])
            output, evidence, loss = evaluate(stop := max(count_steps(max(loss, causal_loss or 0)), 2))
        # At a high SNR, the causal timing loop's jitter passes for a change in gain, so that is measured again.
        if self.noise_variance < self.demapper.variance / 4 and output.values[:, GAIN].var() > self.noise_variance / 16:
            remeasured = run_loops(loop_input, self.demapper, self.detectors, known, output.values, None)
            residuals[-step_count:, GAIN:] = (output.values + remeasured.innovations)[:, GAIN:]
            output, evidence, loss = evaluate(stop)
        measurements = Measurements(linear + residuals @ units, variances)
        leverage = min(_PHASE_EXCLUSION * leverages[PHASE], _MAX_LEVERAGE)
        phase_bias = (residuals[-step_count:, PHASE] - output.values[:, PHASE]) * leverage / (1 - leverage)
        trajectory = linear[-step_count:] + output.values @ units
        return TrackedBlock(trajectory, phase_bias, measurements, output, causal, evidence, loss)

    def tune_pll(self, state: SyncState, symbol_count: int, known: Array) -> Synchronizer:
        """Return the synchronizer whose causal PLL best predicts `symbol_count` symbols from `state`."""
        if not self.signal.is_complex:
            return self
        values, costs = np.empty((count_steps(symbol_count), 4)), []
        loop_input = self._read_loop_input(state, len(values) * STEP_LENGTH)
        candidates = [
            replace(self, bandwidth_factors=(factor, 1.0), phase_noise_ratio=ratio) for factor, ratio in _PLL_CANDIDATES
        ]
        for candidate in candidates:
            output = run_loops(loop_input, self.demapper, self.detectors, known, values, candidate._create_loops(0))
            costs.append(self.compute_costs(output)[:symbol_count].sum(dtype=float))
        costs[0] -= _BANDWIDTH_EVIDENCE
        return candidates[int(np.argmin(costs))]

    def refit(
        self, trajectory: Array | SyncState, targets: Array, target_variance: float, known_count: int
    ) -> Synchronizer:
        """Return the synchronizer whose filter best gives `targets`, of which the first `known_count` are known."""
        count = len(targets) // STEP_LENGTH * STEP_LENGTH
        samples = self.read_samples(trajectory, -_MARGIN, len(targets) + _MARGIN)
        fitted = self.filter.refit(samples[_MARGIN * self.filter.sps :], targets, target_variance)
        refitted = replace(self, filter=fitted, quadrature_fraction=0.5, biases=None, has_timing_slope=True)
        filtered = fitted.filter_samples(samples)
        if self.signal.is_complex and not self.constellation.is_complex and count >= _MIN_CALIBRATION_LENGTH:
            outputs = filtered[_MARGIN * fitted.sps :: fitted.sps][:count] + fitted.bias
            fraction = float(np.mean(outputs.imag**2)) / (fitted.noise_power + 1e-30)
            refitted = replace(refitted, quadrature_fraction=min(max(fraction, 0.1), 0.9))
        # The filter defines the true parameters, so whatever the detectors show here is their bias.
        loop_input = LoopInput(filtered, _MARGIN * fitted.sps, fitted.sps, fitted.bias)
        zeros, biases = np.zeros((count // STEP_LENGTH, 4)), np.full((2, 4), np.nan)
        output = measure_errors(loop_input, refitted.demapper, NO_SYMBOLS, zeros)
        if count < _MIN_CALIBRATION_LENGTH:
            return refitted
        biases[DECISION_DIRECTED] = output.innovations.mean(axis=0)
        if known_count >= _MIN_CALIBRATION_LENGTH:
            known_steps = zeros[: min(known_count, count) // STEP_LENGTH]
            biases[DATA_AIDED] = measure_errors(loop_input, refitted.demapper, targets, known_steps).innovations.mean(0)
        lock_detector = LockDetector.from_evidence(refitted._compute_evidence(loop_input, output))
        refitted = replace(refitted, biases=biases, lock_detector=lock_detector)
        # Behind a closed eye, the channel can cancel or reverse the slope, and the timing loop would then run away.
        if (
            known_count >= _MIN_CALIBRATION_LENGTH
            and fitted.sps > 1
            and refitted.symbol_error_probability > CLOSED_EYE_ERRORS
        ):
            early, late = (
                measure_errors(loop_input, refitted.demapper, NO_SYMBOLS, zeros + np.array([delay, 0, 0, 0]))
                for delay in (-_SLOPE_DELAY, _SLOPE_DELAY)
            )
            slope = (early.innovations - late.innovations)[:, TIMING].mean() / (2 * _SLOPE_DELAY)
            expected_slope = refitted.detectors[DECISION_DIRECTED, TIMING, SLOPE]
            refitted = replace(refitted, has_timing_slope=bool(slope > _MIN_SLOPE_RATIO * expected_slope))
        return refitted

    def compute_costs(self, output: LoopOutput) -> Array:
        """Return -ln p(z | lock) for each output, including the imaginary part under a real constellation."""
        if self.constellation.is_complex or not self.signal.is_complex:
            return output.costs
        variance = max(self.filter.noise_power * self.quadrature_fraction, self.demapper.variance / 2)
        return np.asarray(output.costs + output.outputs.imag**2 / (2 * variance) + math.log(2 * math.pi * variance) / 2)

    def compute_posterior_variances(self, output: LoopOutput, symbols: slice) -> Array:
        """Return the variance of each of these `symbols` about its soft decision."""
        errors = output.outputs[symbols] - output.decisions[symbols]
        distances = np.abs(errors if self.constellation.is_complex else errors.real) ** 2
        return np.asarray(np.maximum(output.squared_errors[symbols] - distances, 0))

    def _compute_evidence(self, loop_input: LoopInput, output: LoopOutput) -> Array:
        def evaluate(output: LoopOutput) -> Array:
            outputs = output.outputs if self.signal.is_complex else output.outputs.real
            return compute_evidence(outputs, self.compute_costs(output), self.demapper.variance)

        evidence = evaluate(output)
        if len(self.constellation) == 2 and self.filter.sps > 1 and not self.signal.is_complex:
            # Clipped noise resembles two levels, but it does so equally between the symbols.
            midway = measure_errors(loop_input, self.demapper, NO_SYMBOLS, output.values + np.array([0.5, 0, 0, 0]))
            evidence -= np.maximum(uniform_filter1d(evaluate(midway), _MIDPOINT_WINDOW), 0)
        elif self.constellation.is_complex:
            # Without carrier lock the rings of the constellation remain, and they do so equally between the points.
            rotation = np.complex64(cmath.exp(1j * math.pi / len(self.constellation.symmetries)))
            outputs = output.outputs[::_ROTATED_STRIDE] * rotation
            between = compute_evidence(outputs, self.demapper.compute_costs(outputs), self.demapper.variance)
            excess = np.maximum(uniform_filter1d(between, _MIDPOINT_WINDOW), 0)
            evidence -= excess.repeat(_ROTATED_STRIDE)[: len(evidence)]
        return evidence

    def _is_negligible(self, differences: Array) -> bool:
        """Return whether these `differences` in the loops' values hardly change the outputs in any part of a block."""
        powers = np.square(differences[::SLOW_GROUP_SIZE] * [_TIMING_SENSITIVITY, 1, 1, self.dc_gain]).sum(axis=1)
        noise_power = self.demapper.variance * (1 + self.constellation.is_complex)
        return bool(powers.mean() < _NEGLIGIBLE_JITTER * noise_power and powers.max() < noise_power)

    def _read_loop_input(self, state: SyncState, symbol_count: int) -> LoopInput:
        margin, sps = _MARGIN + int(MAX_CLOCK_OFFSET * symbol_count), self.filter.sps
        samples = self.read_samples(state, -margin, symbol_count + margin)
        return LoopInput(self.filter.filter_samples(samples), margin * sps, sps, self.filter.bias, self.dc_gain)

    def _create_loops(self, acquisition_length: int) -> Array:
        """Return second-order loops with the widest bandwidths whose jitter is negligible."""
        variances = self.detectors[DECISION_DIRECTED, :, NOISE_VARIANCE]
        sensitivities = np.array([1, 1, 1, self.dc_gain or 1])
        jitter = _JITTER_FRACTIONS * self.demapper.variance * (1 + self.signal.is_complex) / sensitivities**2
        jitter[PHASE] = min(jitter[PHASE], (math.pi / len(self.constellation.symmetries) / _SLIP_MARGIN) ** 2)
        bandwidths = np.clip(jitter / variances, _MIN_BANDWIDTH, _MAX_BANDWIDTHS)
        bandwidths *= np.where(np.arange(4) == PHASE, *self.bandwidth_factors)
        loops = np.zeros((4, tracking.LOOP_SIZE))
        loops[:, tracking.VALUE_VARIANCE] = 2 * variances * bandwidths
        loops[:, tracking.RATE_VARIANCE] = 2 * variances * bandwidths**3
        loops[:, tracking.RATE_DIFFUSION] = variances * bandwidths**4
        loops[PHASE, tracking.VALUE_DIFFUSION] = variances[PHASE] * self.phase_noise_ratio
        if acquisition_length:
            loops[:, tracking.VALUE_VARIANCE] += (_ACQUISITION_ERRORS / sensitivities) ** 2
            # A rate that is resolved over n symbols is uncertain by about one cycle in n.
            loops[TIMING, tracking.RATE_VARIANCE] += (STEP_LENGTH * min(0.3 / acquisition_length, 0.003)) ** 2
            loops[PHASE, tracking.RATE_VARIANCE] += (STEP_LENGTH * min(math.pi / acquisition_length, 0.03)) ** 2
        return np.asarray(loops * self.is_tracked[:, None])
