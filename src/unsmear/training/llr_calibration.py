"""The log-loss of posteriors against the transmitted symbols, and LLR calibration by temperature scaling."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from unsmear.core.arrays import Array

MIN_CALIBRATION_ERRORS = 40  # Errors required to test an LLR scale for significance.
_MIN_FIT_ERRORS = MIN_CALIBRATION_ERRORS / 4  # With fewer, the fitted scale is ignored.
_PRIOR_SCALE_STD = 0.06  # Empirical: the typical error of the expected LLR scale.
_MAX_COMPETITORS = 31  # Most probable wrong symbols kept. In a larger constellation, the rest add negligible loss.
_BATCH_LENGTH = 32  # Symbols. Errors occur in bursts, so standard errors use the method of batch means.
_MIN_PROBABILITY = 1e-15  # Keeps the logarithm finite, and its scaled exponential within float32.
_MAX_LLR = 34  # Nats: the same limit for bits, about -ln _MIN_PROBABILITY.
_MIN_SCALE, _MAX_SCALE = 0.1, 2.4  # The search range. At the maximum, exp(scale * _MAX_LLR) still fits in float32.
_NEWTON_ITERATIONS = 7  # Enough to reach _MIN_SCALE by halving (four steps), and then to converge.
_MIN_CURVATURE, _MIN_SQUARED_DIFFERENCE = 1e-9, 1e-12  # They prevent division by zero.
# Significance thresholds, in standard errors. Overconfidence costs more than underconfidence, so lowering the scale
# from the default of 1 requires less evidence.
_THRESHOLD, _LOWERING_THRESHOLD = 2.5, 1.2


def estimate_standard_error(values: Array) -> float:
    """Return the standard error of the sum of `values`, which may be correlated over a few symbols."""
    sums = np.add.reduceat(values, np.arange(0, len(values), _BATCH_LENGTH))
    return float(np.sqrt(((sums - sums.mean()) ** 2).sum()))


@dataclass(frozen=True)
class PosteriorScores:
    """`log_odds` has a column for each transmitted symbol x, of ln P(a) / P(x) for x and each competing symbol a."""

    log_odds: Array

    @classmethod
    def from_posterior(cls, posterior: Array, tx_indices: Array) -> Self:
        """Score an (n, M) `posterior` against the transmitted symbol indices."""
        if posterior.shape[1] > _MAX_COMPETITORS + 1:
            ranked, rows = np.array(posterior, np.float32, order="C"), np.arange(len(tx_indices))
            ranked[rows, tx_indices] = 2  # Above any probability, so that the transmitted symbol sorts last.
            ranked.sort(axis=1)
            ranked[:, -1] = posterior[rows, tx_indices]
            posterior, tx_indices = ranked[:, -_MAX_COMPETITORS - 1 :], np.full(len(tx_indices), _MAX_COMPETITORS)
        log_posterior = np.log(np.ascontiguousarray(posterior.T, np.float32) + np.float32(_MIN_PROBABILITY))
        return cls(log_posterior - log_posterior[tx_indices, np.arange(len(tx_indices))])

    @classmethod
    def from_llrs(cls, llr: Array, bits: Array) -> Self:
        """Score `llr` against the transmitted `bits`, with each bit as a binary symbol."""
        error_log_odds = np.clip(np.where(bits, llr, -llr).ravel(), -_MAX_LLR, _MAX_LLR)
        return cls(np.stack([np.zeros_like(error_log_odds), error_log_odds]))

    @property
    def error_count(self) -> int:
        """The number of wrong MAP decisions."""
        return int(np.count_nonzero(self.log_odds.max(axis=0) > 0))

    def compute_losses(self, llr_scale: float = 1.0) -> Array:
        """Return -ln P(x) for each transmitted symbol x, with every log-posterior multiplied by `llr_scale`."""
        losses: Array = np.log(np.exp(np.float32(llr_scale) * self.log_odds).sum(axis=0)).astype(float)
        return losses

    def fit_llr_scale(self) -> tuple[float, float]:
        """Return the LLR scale that minimizes the log-loss, and its standard error."""
        scale = 1.0
        for _ in range(_NEWTON_ITERATIONS):  # The loss is convex in the scale.
            weighted_odds = np.exp(np.float32(scale) * self.log_odds)
            weighted_odds *= self.log_odds / weighted_odds.sum(axis=0)
            gradients = weighted_odds.sum(axis=0).astype(float)
            curvature = float(((weighted_odds * self.log_odds).sum(axis=0) - gradients**2).sum()) + _MIN_CURVATURE
            scale = float(np.clip(scale - gradients.sum() / curvature, max(scale / 2, _MIN_SCALE), _MAX_SCALE))
        return scale, estimate_standard_error(gradients) / curvature

    def estimate_llr_scale(self, expected: float | None = None) -> float:
        """Return the fitted LLR scale, shrunk toward `expected` (default: 1) according to its standard error."""
        lowering_threshold, expected = (_LOWERING_THRESHOLD, 1.0) if expected is None else (_THRESHOLD, expected)
        if self.error_count < _MIN_FIT_ERRORS:
            return expected
        scale, standard_error = self.fit_llr_scale()
        squared_margin = (standard_error * (_THRESHOLD if scale > expected else lowering_threshold)) ** 2
        significance_weight = (
            1 - squared_margin / ((scale - expected) ** 2 + _MIN_SQUARED_DIFFERENCE)
            if self.error_count >= MIN_CALIBRATION_ERRORS
            else 0
        )
        return expected + (scale - expected) * max(
            significance_weight, _PRIOR_SCALE_STD**2 / (_PRIOR_SCALE_STD**2 + standard_error**2)
        )
