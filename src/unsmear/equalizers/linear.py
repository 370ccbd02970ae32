"""The feed-forward equalizer (FFE) and the decision-feedback equalizer (DFE)."""

import math
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.equalizers.adaptive_filter import BLIND_RULES, AdaptiveFilterState, FilterEqualizer
from unsmear.equalizers.base import NORMALIZATION_SYMBOL_COUNT
from unsmear.equalizers.symbolwise import MAX_TAPS, has_level_changed
from unsmear.kernels import desired_response, lock_detector
from unsmear.kernels.adaptation import (
    ACQUISITION_INTERVAL,
    ADAPTATION_MODE,
    FREQUENCY,
    MEAN_FREQUENCY,
    PHASE,
    UPDATE_COUNT,
)
from unsmear.models.constant_modulus import fit_cma_filter
from unsmear.models.regressors import Filter, Regressors, count_sample_parts
from unsmear.models.shortening import ShorteningFilter, fit_shortening_filter, fit_tap_window
from unsmear.models.training_set import TrainingSet
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.priors import compute_chance_ser
from unsmear.stream.normalization import OUTLIER_THRESHOLD, Normalization
from unsmear.sync.cfo_estimation import estimate_cfo_blind
from unsmear.training.preparation import estimate_scale

_EYE_WINDOW = 1024  # Symbols over which a blind equalizer measures its eye. Trades accuracy for acquisition time.
# Symbols in a block CMA fit. Short windows fit soon after a signal starts; dense constellations need the long ones.
_FIT_WINDOWS = (512, 1024, 2048, 4096)
_MIN_SYMBOLS_PER_WEIGHT = 32  # In a block fit. Overfitted noise then stays over 6σ from an open eye (simulated).
# The kurtosis z-score below which a window has a signal. A false alarm, 1% of windows of white noise, only costs a fit.
_SIGNAL_Z_SCORE = NormalDist().inv_cdf(0.01)
# CMA settles at an output variance of at least 1/3, its value for BPSK on real noise. Below half of that, the constant
# term or the feedback taps have replaced the input: they have a constant modulus by themselves.
_MIN_OUTPUT_VARIANCE = 1 / 6
_OPEN_EYE_MSE_RATIO = 0.7  # Fraction of a closed eye's decision MSE below which the eye counts as open. Empirical.
_MAX_KURTOSIS_RATIO = 1.08  # Output kurtosis over the constellation's, below which CMA has converged. Empirical.
_HANDOVER_UPDATES_PER_WEIGHT = 32  # Initial update count, which skips the largest steps while decisions are unreliable.
_RMS_EPSILON = 1e-30  # Prevents division by zero in silence.


def _compute_kurtosis_z_score(values: Array) -> float:
    """Return the excess kurtosis of `values` over its standard error for white Gaussian noise, or 0 if constant.

    A linearly modulated signal is sub-Gaussian, so its score is negative at any gain, and ISI moves it toward zero.
    """
    centered = values.astype(np.complex128) - values.mean(dtype=np.complex128)
    power = np.abs(centered) ** 2
    if not (variance := power.mean()):
        return 0.0
    noncircularity = abs(np.mean(centered**2) / variance) ** 2  # 1 for real values, 0 for circular complex ones.
    excess_kurtosis = np.mean((power / variance) ** 2) - 2 - noncircularity
    return float(excess_kurtosis / math.sqrt(4 * (1 + 4 * noncircularity + noncircularity**2) / len(values)))


def _is_misconverged(inputs: Array, outputs: Array) -> bool:
    """Return whether CMA has collapsed or diverged, or `outputs` have significantly more ISI than `inputs`."""
    if not _MIN_OUTPUT_VARIANCE < outputs.astype(np.complex128).var() < OUTLIER_THRESHOLD**2:
        return True
    return _compute_kurtosis_z_score(inputs) < min(_compute_kurtosis_z_score(outputs), 0) + _SIGNAL_Z_SCORE


class LinearEqualizer(FilterEqualizer):
    """An FFE with `taps` taps; with `feedback` feedback taps, a DFE. `fit` is regularized least squares (MMSE).

    The newest tap is `delay` symbols ahead. None lets `fit` select `taps`, `feedback` or `delay`; without `fit` they
    are 15, 5, and the center.

    `rule` is how `process` adapts: "lms", "nlms", "rls", or the blind "cma" and "rde", which switch to
    decision-directed updates once the eye is open, and for which `adapt` is on by default. `step` defaults to a
    schedule that decays to a steady value; `forgetting` is RLS's λ. With a complex constellation, a phase-locked loop
    (PLL) tracks the carrier during adaptation.

    `normalize=False` is the textbook algorithm, from zero taps (blind: a center tap of one): no AGC, constant term,
    PLL, switch to decisions or freezing in gaps. See `Equalizer` for the other keywords.
    """

    kind = "linear"
    automatic: ClassVar = {"taps": None}

    def __init__(
        self,
        constellation: Constellation | str,
        *,
        taps: int | None = 15,
        feedback: int | None = 0,
        rule: str = "nlms",
        step: float | None = None,
        forgetting: float | None = None,
        delay: int | None = None,
        sps: int = 1,
        adapt: bool | None = None,
        normalize: bool = True,
        threads: int | None = None,
    ) -> None:
        super().__init__(constellation, feedback, rule, step, forgetting, delay, sps, adapt, normalize, threads)
        self._taps = validation.validate_optional_integer(taps, "taps", 1, MAX_TAPS)
        self._check_rls_size(self._taps or 1, self._feedback)

    def describe(self) -> dict[str, Any]:
        family = "ffe" if self.feedback == 0 else "dfe"
        return {**super().describe(), "kind": family if self.kind == "linear" else self.kind}

    @property
    def _can_start(self) -> bool:
        return super()._can_start or (self.rule in BLIND_RULES and self.adapt)

    @property
    def _history(self) -> int:
        return super()._history + (max(_FIT_WINDOWS) if self.rule in BLIND_RULES else 0)

    def _least_squares(self, training: TrainingSet, memories: range) -> list[ShorteningFilter]:
        if self._taps is not None:
            self._check_rls_size(self._taps * count_sample_parts(self.constellation, training.samples), self._feedback)
            return [fit_tap_window(training, self._taps, memories, self._delay)]
        selected = fit_shortening_filter(training, memories, max_degree=1)
        return [
            selected
            if self._delay is None
            else fit_tap_window(training, selected.filter.features.tap_count, memories, self._delay)
        ]

    def _untrained(self, features: Regressors) -> AdaptiveFilterState:
        state = super()._untrained(features)
        if self.rule in BLIND_RULES:
            lags = features.lags[:, 0]
            center = np.abs(lags - (0 if lags.min() <= 0 <= lags.max() else lags.mean())).argmin()
            state.weights[:, center] = math.sqrt(features.part_count)
            state.tracking_state[:, ADAPTATION_MODE] = (
                desired_response.CONSTANT_MODULUS if self.normalize else self._final_blind_mode
            )
        return state

    @property
    def _final_blind_mode(self) -> int:
        return desired_response.RADIUS_DIRECTED if self.rule == "rde" else desired_response.CONSTANT_MODULUS

    @property
    def _is_decision_directed(self) -> bool:
        mode = self._learned.tracking_state[lock_detector.CHECKPOINT, ADAPTATION_MODE]
        return bool(mode == desired_response.DECISION_DIRECTED)

    def _supervise_adaptation(self, features: Regressors, normalization: Normalization) -> None:
        """While a blind rule is unlocked, try periodically to acquire the signal."""
        super()._supervise_adaptation(features, normalization)
        state, stop = self._learned, self._stream.decided
        if not self._acquires_blind or self.locked or stop % ACQUISITION_INTERVAL:
            return
        if self._is_decision_directed:
            unlocked_count = int(state.lock_detector_state[lock_detector.FAILURE_COUNT]) * lock_detector.SEGMENT_LENGTH
        else:
            unlocked_count = stop
            self._supervise_blind_updates(features, normalization)
        for symbol_count in _FIT_WINDOWS:
            is_due = symbol_count <= unlocked_count and not stop % (symbol_count // 2)  # Windows overlap by half.
            is_long_enough = symbol_count >= min(_MIN_SYMBOLS_PER_WEIGHT * len(features), max(_FIT_WINDOWS))
            if is_due and is_long_enough and not self.locked:
                self._try_block_acquisition(features, symbol_count)

    def _supervise_blind_updates(self, features: Regressors, normalization: Normalization) -> None:
        """Restart CMA if its state does not suit the latest input; otherwise select the next adaptation mode."""
        stop = self._stream.decided
        samples = self._read_recent_samples(stop, NORMALIZATION_SYMBOL_COUNT)
        if samples.std() and has_level_changed(normalization, current := estimate_scale(self.sps, samples, None)):
            self._scale, self._learned = current, self._untrained(features)
            return
        symbol_count, linear_filter = min(stop, _EYE_WINDOW), self._trained_filter
        outputs = linear_filter.read_outputs(self._stream.samples, normalization, stop - symbol_count, symbol_count)[
            :, 0
        ]
        inputs = normalization.apply(self._read_recent_samples(stop, ACQUISITION_INTERVAL))[:: self.sps]
        if _is_misconverged(inputs, outputs[-ACQUISITION_INTERVAL:]):
            self._learned = self._untrained(features)
        elif not self._try_decision_directed_handover(linear_filter, outputs):
            # RDE can separate the rings only after CMA has nearly converged.
            max_kurtosis = _MAX_KURTOSIS_RATIO * self._slicer.dispersion_constant
            has_converged = np.mean(np.abs(outputs) ** 4) < max_kurtosis * np.mean(np.abs(outputs) ** 2) ** 2
            self._learned.tracking_state[:, ADAPTATION_MODE] = (
                self._final_blind_mode if has_converged else desired_response.CONSTANT_MODULUS
            )

    def _try_block_acquisition(self, features: Regressors, symbol_count: int) -> None:
        """Fit the AGC and the taps to the last `symbol_count` symbols alone, so that earlier input has no effect.

        The current taps are kept unless the fit opens the eye, so that they survive a gap.
        """
        stop = self._stream.decided
        if (self._stream.labels.read(stop - symbol_count, stop) != UNKNOWN_SYMBOL).any():
            return  # Known symbols train without the rotation and delay ambiguity of a blind fit.
        samples = self._read_recent_samples(stop, symbol_count)
        normalization = estimate_scale(self.sps, samples, None)
        normalized = normalization.apply(samples)
        # Of two sampling phases half a symbol apart, one is within a quarter symbol of the best.
        if min(_compute_kurtosis_z_score(normalized[k :: self.sps]) for k in {0, self.sps // 2}) > _SIGNAL_Z_SCORE:
            return
        linear_filter, _ = fit_cma_filter(features, normalized, symbol_count)
        outputs = linear_filter.compute_outputs(normalized, symbol_count)[:, 0]
        if self._try_decision_directed_handover(linear_filter, outputs):
            self._scale = normalization

    def _try_decision_directed_handover(self, linear_filter: Filter, outputs: Array) -> bool:
        """If the latest `outputs` of `linear_filter` have an open eye, adopt it decision-directed and return True."""
        rms, frequency, phase = math.sqrt(np.mean(np.abs(outputs) ** 2)) + _RMS_EPSILON, 0.0, 0.0
        outputs, symbol_count = outputs / rms, len(outputs)
        if self.constellation.is_complex:
            frequency, phase, _ = estimate_cfo_blind(outputs, self.constellation)
            outputs = outputs * np.exp(-2j * math.pi * (phase + frequency * np.arange(symbol_count)))
        decision_mse = self._slicer.compute_decision_mse(outputs)
        if not decision_mse < _OPEN_EYE_MSE_RATIO * self._slicer.closed_eye_mse:
            return False
        # A constant or a DC step also has a low MSE. Like the lock detector, require half the random transition rate.
        transition_rate = np.mean(np.diff(self._slicer.decide_symbols(outputs)) != 0)
        if transition_rate <= compute_chance_ser(self.constellation) / 2:
            return False
        weights = np.concatenate(
            [linear_filter.weights[0] / rms, linear_filter.bias / rms, np.zeros(self.feedback or 0)]
        )
        state = self._learned = self._create_state(linear_filter.features, weights, decision_mse)
        phase_step = -2 * math.pi * frequency
        state.tracking_state[:, [FREQUENCY, MEAN_FREQUENCY]] = phase_step
        state.tracking_state[:, PHASE] = phase_step * symbol_count - 2 * math.pi * phase
        state.tracking_state[:, UPDATE_COUNT] = _HANDOVER_UPDATES_PER_WEIGHT * len(weights)
        return True
