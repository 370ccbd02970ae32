"""Soft cancellation of the ISI outside a trellis's memory, and of disturbances, from tentative decisions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.detectors.disturbances import Disturbances
from unsmear.models.channel_response import apply_channel_response
from unsmear.models.cost import count_filter_multiplications
from unsmear.models.regressors import Filter

_MULTIPLICATIONS_PER_TONE = 4  # Per real output: a cosine and a sine, each correlated and then scaled.
_CLIPPING_FACTOR = 4  # Standard deviations, which Gaussian residuals rarely exceed.
_MIN_CLIPPING_LEVEL = 1e-12  # Prevents division by zero.


@dataclass(frozen=True)
class IsiCanceller:
    """`response` maps the symbols x to output k. Its `tail` is the terms outside x[k], ..., x[k + `memory`].

    `noise_variance` is the residual power after subtracting both `response` and `disturbances`.
    """

    response: Filter
    memory: int
    points: Array
    disturbances: Disturbances
    noise_variance: float

    @cached_property
    def tail(self) -> Filter | None:
        regressors, weights = self.response.features, self.response.weights
        indices = np.flatnonzero((regressors.lags.min(axis=1) < 0) | (regressors.lags.max(axis=1) > self.memory))
        return Filter(regressors.subset(indices), weights[:, indices], 0 * self.response.bias) if len(indices) else None

    @property
    def parameter_count(self) -> int:
        tail_count = 0 if self.tail is None else self.tail.weights.size
        return tail_count + int(np.count_nonzero(self.disturbances.wander_weights))

    @property
    def multiplication_count(self) -> int:
        """Real multiplications per symbol."""
        coordinate_count = len(self.response.weights) * (2 if np.iscomplexobj(self.response.weights) else 1)
        if not self.disturbances:
            tail_count = 0 if self.tail is None else count_filter_multiplications(self.tail)
            return len(self.points) * coordinate_count + tail_count
        tone_count = len(self.disturbances.tone_frequencies)
        wander_count = np.count_nonzero(self.disturbances.wander_weights)
        per_coordinate = len(self.points) + _MULTIPLICATIONS_PER_TONE * tone_count + 2 * wander_count
        return count_filter_multiplications(self.response) + int(per_coordinate) * coordinate_count

    def cancel_interference(self, outputs: Array, soft_symbols: Array, is_reliable: Array) -> Array:
        """Return the (n, d) `outputs` minus the `tail` and the disturbances, estimated where `is_reliable`."""
        count = len(outputs)
        cancelled = outputs if self.tail is None else outputs - apply_channel_response(self.tail, soft_symbols, count)
        if not self.disturbances:
            return cancelled
        signal = apply_channel_response(self.response, soft_symbols, count)
        variance = self.noise_variance + float(self.disturbances.relative_powers.sum()) * float(signal.var())
        residuals = clip_residuals(outputs - signal, variance) * is_reliable[:, None]
        return np.asarray(cancelled - self.disturbances.estimate_waveform(residuals, signal))

    def describe(self) -> dict[str, Any]:
        """Return the number of cancelled terms and the disturbances, as keys of `Equalizer.describe`."""
        return {"cancelled_terms": 0 if self.tail is None else len(self.tail.features), **self.disturbances.describe()}


def clip_residuals(residuals: Array, variance: float) -> Array:
    """Limit the magnitude of `residuals` of this `variance`, so that a glitch or a gap cannot bias nearby estimates."""
    limit = np.float32(_CLIPPING_FACTOR * np.sqrt(variance) + _MIN_CLIPPING_LEVEL)
    return np.asarray(residuals * (limit / np.maximum(np.abs(residuals), limit)))
