"""The receiver's lock detector: a likelihood ratio between the constellation in noise and Gaussian noise alone.

Lock is acquired when the ratio exceeds `ACQUISITION_THRESHOLD` against every null model, and is lost at the change
point of a CUSUM test on it.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter1d, uniform_filter1d

from unsmear.core.arrays import Array
from unsmear.dsp.change_points import find_change_point
from unsmear.models.least_squares import NestedFit
from unsmear.models.ppl import compute_ppl
from unsmear.modulation.constellation import Constellation
from unsmear.sync.soft_demapper import SoftDemapper

ACQUISITION_THRESHOLD = -math.log(1e-9)  # The false-alarm probability of one acquisition attempt.
_LOSS_THRESHOLD = -math.log(1e-11)  # The probability of a false loss of lock at one symbol.
_EDGE_THRESHOLD = -math.log(1e-4)  # The probability that a symbol in lock is cut from a segment's end.
MAX_EDGE_LENGTH = 12  # Symbols that are kept beyond the likeliest end. At a low SNR, the limit above is much further.
_CORRELATION_LENGTH = 64  # Symbols over which evidence is correlated, since the filter colors the noise.
_MAX_DEVIATIONS = 5.0  # Standard deviations below the median, beyond which a block of that length is out of lock.
_RECOVERY_LENGTH = 384  # Symbols, within the look-ahead of tracking.
MAX_NOISE_EVIDENCE = 0.3  # Per symbol: twice what clipped noise gives under a model of two levels.
_POWER_WINDOW = 33  # Symbols: short, so that the null model adapts to a step in power within the filter's span.
_MEAN_WINDOW = 257  # Symbols. Unscrambled data has shorter runs of one symbol; a longer run is no signal.
_MIN_EVIDENCE = -3.0  # Per symbol: any symbol may be an outlier with probability exp(-3).
_MIN_DRIFT = 0.05  # Per symbol. A closed eye gives no evidence in lock, so this much is credited to it.
_MAX_AUTOREGRESSIVE_ORDER = 16  # Enough to predict 8 tones, or an idle pattern with a period of 16 symbols.
_BIN_COUNT = 64  # Of a histogram over ±4 standard deviations, smoothed over one bin.
_ROTATION_COUNT = 4  # Angles within one symmetry of the constellation that stand for a uniform phase.


@dataclass(frozen=True)
class LockDetector:
    """The CUSUM test adds `allowance` to each symbol's evidence, and alarms when the sum falls by `threshold`."""

    allowance: float = _MIN_DRIFT
    threshold: float = _LOSS_THRESHOLD

    @classmethod
    def from_evidence(cls, evidence: Array) -> LockDetector:
        """Return the detector with the stated false-alarm rate on a signal that gives this `evidence` in lock.

        Lock counts as lost where the evidence is halved and small, since noise that is not Gaussian gives a little too.
        A random walk with drift μ and variance σ² per step ever falls by h with probability exp(-2 μ h / σ²).
        """
        blocks = evidence[: len(evidence) // _CORRELATION_LENGTH * _CORRELATION_LENGTH].reshape(-1, _CORRELATION_LENGTH)
        means, variance = blocks.mean(axis=1), float(np.median(blocks.var(axis=1)))
        # The symbols may include gaps, which must not teach the detector that gaps are usual.
        means = means[means > np.median(means) - _MAX_DEVIATIONS * math.sqrt(variance / _CORRELATION_LENGTH) - 1e-6]
        mean = float(means.mean())
        drift, variance = (
            max(mean - min(mean / 2, MAX_NOISE_EVIDENCE), _MIN_DRIFT),
            max(variance, float(means.var()) * _CORRELATION_LENGTH),
        )
        return cls(drift - mean, _LOSS_THRESHOLD * max(variance / (2 * drift), 1.0))

    def find_loss(self, evidence: Array, known_count: int = 0) -> int | None:
        """Return the index of the first symbol that is surely out of lock, or None.

        That is the upper confidence limit of the change point: a frame is lost if its last symbol is erased.
        Within the first `known_count` symbols, evidence that returns proves that the alignment has held.
        """
        start = 0
        while (change := find_change_point(evidence[start:] + self.allowance, self.threshold)) is not None:
            following = evidence[(start := start + change) :][:_RECOVERY_LENGTH]
            sums = np.cumsum(np.append(0, following + self.allowance))
            # A burst of ISI can halve the evidence too. It then returns, and noise was never the likelier.
            is_known = start + _RECOVERY_LENGTH <= known_count
            if sums[-1] <= 0 or (
                not is_known and find_change_point(following + max(self.allowance, 0), self.threshold) is not None
            ):
                is_possible = sums[: MAX_EDGE_LENGTH + 1] > -self.threshold * _EDGE_THRESHOLD / _LOSS_THRESHOLD
                return start + int(np.flatnonzero(is_possible)[-1])
            start += len(following)
        return None


def compute_evidence(outputs: Array, costs: Array, min_power: float) -> Array:
    """Return ln p(z | lock) - ln p(z | Gaussian noise with the local mean and power), for each of `outputs`.

    `costs` are -ln p(z | lock). The noise is circular if `outputs` are complex, and has at least `min_power`.
    """
    half_dimension = 1.0 if np.iscomplexobj(outputs) else 0.5
    deviations = np.abs(outputs - uniform_filter1d(outputs, _MEAN_WINDOW)) ** 2
    power = np.maximum(uniform_filter1d(deviations, _POWER_WINDOW), np.float32(min_power))
    null_costs = half_dimension * (np.log(np.float32(math.pi / half_dimension) * power) + deviations / power)
    return np.asarray(np.maximum(null_costs - costs, _MIN_EVIDENCE))


def compute_noise_cost(outputs: Array) -> float:
    """Return -ln p(`outputs`) under autoregressive Gaussian noise, which also explains tones and idle patterns."""
    half_dimension, count = 1.0 if np.iscomplexobj(outputs) else 0.5, len(outputs)
    centered = (outputs - outputs.mean()).astype(complex if np.iscomplexobj(outputs) else float)
    rows = sliding_window_view(centered, _MAX_AUTOREGRESSIVE_ORDER + 1)[:, ::-1]
    variances = NestedFit.from_design(rows[:, 1:], rows[:, 0]).rss / len(rows)
    log_likelihoods = -count * half_dimension * (np.log(math.pi / half_dimension * variances) + 1)
    return -float(compute_ppl(log_likelihoods, 2 * half_dimension * np.arange(len(variances)), count).max())


def compute_uniform_phase_cost(outputs: Array, constellation: Constellation, demapper: SoftDemapper) -> float:
    """Return -ln p(`outputs`) under a complex `constellation` with a uniform phase, as without carrier lock."""
    angles = 2 * math.pi / len(constellation.symmetries) * np.arange(_ROTATION_COUNT) / _ROTATION_COUNT
    costs = np.array([demapper.compute_costs(outputs * np.complex64(np.exp(1j * angle))) for angle in angles])
    return float(np.sum(math.log(_ROTATION_COUNT) - np.logaddexp.reduce(-costs, axis=0), dtype=float))


def compute_stationary_cost(outputs: Array, other_outputs: Array) -> float:
    """Return -ln p(real `outputs`) under the distribution of `other_outputs`, which lie between the symbols.

    Noise has one distribution at every instant, however far from Gaussian it is, as after clipping.
    """
    width, center = 8 * float(other_outputs.std()) / _BIN_COUNT + 1e-9, float(other_outputs.mean())
    bins, other_bins = (
        np.clip((values - center) / width + _BIN_COUNT / 2, 0, _BIN_COUNT - 1).astype(np.intp)
        for values in (outputs, other_outputs)
    )
    counts = gaussian_filter1d(np.bincount(other_bins, minlength=_BIN_COUNT).astype(float), 1.0) + 0.1
    return -float(np.log(counts[bins] / (counts.sum() * width)).sum())
