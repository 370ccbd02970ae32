"""Bit and symbol error counting, with confidence intervals that allow for error bursts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from unsmear.core.arrays import Array
from unsmear.modulation.constellation import Constellation

BATCH_LENGTH = 128  # Symbols. Errors are stored as counts per batch, so that a capture may be any length.
_TAIL_PROBABILITY = 0.025  # On each side of a 95% confidence interval.
_MIN_BURST_GAP = 32  # Symbols. Errors that are closer belong to one burst.
_MAX_BURST_DENSITY = 0.1  # Symbol errors per `_MIN_BURST_GAP`. Above this, independent bursts often merge.
_FADE_GROUP_COUNT = 32  # Groups of batches: enough to estimate a variance, and each as long as that permits.
_PRIOR_BURST_BITS = 2  # Bit errors in one prior burst, so that few or no errors do not imply independent errors.

_MISMATCH_WINDOW = 2 * BATCH_LENGTH  # Symbols per test for a mismatch: trades resolution against false alarms.
_MIN_MISMATCH_WINDOW = 32  # Symbols. A shorter final window is not tested.
_NOISY_SER = 0.05  # Above this baseline SER, the mismatch threshold includes `_MISMATCH_MARGIN`.
_MISMATCH_MARGIN = 1.5  # Divided by √n, it is 3 standard deviations of an SER of 0.5 over n symbols.
_MIN_AGREEMENT = 0.6  # A batch follows the reference if its accuracy is this fraction of the way from 1 / M to 1.
_ROTATION_TOLERANCE = 1e-3  # A unit gain this close to 1 is the identity.
_MAX_LLR = 80  # Nats. Keeps exp(LLR) finite in float32.


@dataclass(frozen=True)
class ErrorCount:
    """The symbol and bit errors among `symbol_count` symbols, per batch from the index `start_batch` on.

    `burst_sum_of_squares` is the sum over error bursts of their squared bit error counts.
    """

    symbol_count: int
    bit_count: int
    start_batch: int
    batch_symbol_errors: Array
    batch_bit_errors: Array
    burst_sum_of_squares: float

    @classmethod
    def from_decisions(
        cls, decisions: Array, tx_indices: Array, constellation: Constellation, symbol_offset: int = 0
    ) -> ErrorCount:
        """Count the errors in `decisions`. `symbol_offset` is the number of earlier symbols, for `from_parts`."""
        positions, bit_labels = np.flatnonzero(decisions != tx_indices), constellation.labels
        bit_errors = np.count_nonzero(bit_labels[decisions[positions]] != bit_labels[tx_indices[positions]], axis=1)
        symbol_count, (start_batch, batch_offset) = len(tx_indices), divmod(symbol_offset, BATCH_LENGTH)
        batches = (positions + batch_offset) // BATCH_LENGTH
        batch_count = -(-(symbol_count + batch_offset) // BATCH_LENGTH)
        bursts = np.bincount(np.cumsum(np.diff(positions, prepend=0) >= _MIN_BURST_GAP), bit_errors)
        per_symbol, per_bit = (
            np.bincount(batches, weights, batch_count).astype(np.uint16) for weights in (None, bit_errors)
        )
        bit_count = symbol_count * bit_labels.shape[1]
        return cls(symbol_count, bit_count, start_batch, per_symbol, per_bit, float(bursts @ bursts))

    @classmethod
    def from_parts(cls, parts: Sequence[ErrorCount]) -> ErrorCount:
        """Merge the counts of consecutive symbol ranges."""
        symbol_count = sum(part.symbol_count for part in parts)
        errors = np.zeros((2, -(-symbol_count // BATCH_LENGTH)), np.uint16)
        for part in parts:
            part_errors = np.stack([part.batch_symbol_errors, part.batch_bit_errors])
            errors[:, part.start_batch :][:, : len(part.batch_bit_errors)] += part_errors
        bit_count = sum(part.bit_count for part in parts)
        return cls(symbol_count, bit_count, 0, errors[0], errors[1], sum(part.burst_sum_of_squares for part in parts))

    @property
    def bit_errors(self) -> int:
        return int(self.batch_bit_errors.sum())

    @property
    def ber(self) -> float:
        return self.bit_errors / self.bit_count

    @property
    def ser(self) -> float:
        return int(self.batch_symbol_errors.sum()) / self.symbol_count

    def compute_ber_excluding(self, ranges: Sequence[Sequence[int]]) -> float | None:
        """Return the BER outside `ranges` from `find_mismatches` and their adjacent windows; None if nothing is."""
        sizes = np.diff(np.arange(len(self.batch_bit_errors)) * BATCH_LENGTH, append=self.symbol_count)
        for start, stop in ranges:
            sizes[max(start - _MISMATCH_WINDOW, 0) // BATCH_LENGTH : (stop + _MISMATCH_WINDOW) // BATCH_LENGTH] = 0
        if not sizes.any():
            return None
        return float(self.batch_bit_errors[sizes > 0].sum() / sizes.sum() * self.symbol_count / self.bit_count)

    def compute_confidence_interval(self) -> tuple[float, float]:
        """Return the 95% Clopper-Pearson interval for the BER, from counts divided by their index of dispersion."""
        dispersion = self._estimate_dispersion()
        error_count, correct_count = self.bit_errors / dispersion, (self.bit_count - self.bit_errors) / dispersion
        low = float(betaincinv(error_count, correct_count + 1, _TAIL_PROBABILITY)) if error_count else 0.0
        return low, float(betaincinv(error_count + 1, correct_count, 1 - _TAIL_PROBABILITY)) if correct_count else 1.0

    def _estimate_dispersion(self) -> float:
        """Return the variance-to-mean ratio of the error count, which is 1 for independent bit errors.

        It is the larger of two estimates, from short bursts and from long fades.
        """
        batch_count = len(self.batch_bit_errors)
        uses_bursts = self.ser < _MAX_BURST_DENSITY / _MIN_BURST_GAP or batch_count < 2
        variance = self.burst_sum_of_squares if uses_bursts else self._estimate_variance(batch_count)
        variance = max(variance, self._estimate_variance(min(_FADE_GROUP_COUNT, batch_count)))
        return max((variance + _PRIOR_BURST_BITS**2) / (self.bit_errors * (1 - self.ber) + _PRIOR_BURST_BITS), 1.0)

    def _estimate_variance(self, group_count: int) -> float:
        """Return the variance of the error count, by the method of batch means with `group_count` groups."""
        starts = np.arange(group_count) * len(self.batch_bit_errors) // group_count
        fractions = np.diff(starts * BATCH_LENGTH, append=self.symbol_count) / self.symbol_count
        deviations = np.add.reduceat(self.batch_bit_errors, starts, dtype=float) - fractions * self.bit_errors
        squares = deviations**2
        variance = float(squares.sum()) * group_count / max(group_count - 1, 1)
        # Where a few bursts make most of it, the excess over independent errors is itself uncertain. It is widened by
        # Student's t, with Satterthwaite's degrees of freedom.
        dof = 2 * float(squares.sum()) ** 2 / (group_count * float(squares.var()) or 1)
        quantile = stdtrit(max(min(dof, group_count - 1), 2), _TAIL_PROBABILITY) / ndtri(_TAIL_PROBABILITY)
        return variance + max(variance - self.bit_errors, 0) * (float(quantile) ** 2 - 1)

    def find_mismatches(self, error_probability: float, modulation_order: int) -> list[tuple[int, int]]:
        """Return the symbol ranges whose SER is near that of random decisions: a slip, a dropout or other data.

        `error_probability` is the SER that the posteriors predict, so that a link that is only noisy has none.
        """
        starts = np.arange(0, self.symbol_count, _MISMATCH_WINDOW)
        sizes = np.diff(starts, append=self.symbol_count)
        window_ser = np.add.reduceat(self.batch_symbol_errors, starts // BATCH_LENGTH) / sizes
        baseline_ser = min(float(np.median(window_ser)), error_probability)
        margins = _MISMATCH_MARGIN / np.sqrt(sizes) * (baseline_ser > _NOISY_SER)
        thresholds = (1 - 1 / modulation_order + baseline_ser) / 2 + margins
        is_mismatched = (window_ser > thresholds) & (sizes >= _MIN_MISMATCH_WINDOW)
        edges = np.flatnonzero(np.diff(is_mismatched, prepend=False, append=False)) * _MISMATCH_WINDOW
        return [(int(start), int(min(stop, self.symbol_count))) for start, stop in edges.reshape(-1, 2)]


def detect_rotations(decisions: Array, tx_indices: Array, constellation: Constellation) -> Array:
    """Return, for each batch that matches `tx_indices` under a symmetry of `constellation`, its index; 0 is identity.

    A change between consecutive entries is a cycle slip.
    """
    length, symmetries = len(tx_indices) // BATCH_LENGTH * BATCH_LENGTH, constellation.symmetries
    decisions, tx_indices = decisions[:length].reshape(-1, BATCH_LENGTH), tx_indices[:length].reshape(-1, BATCH_LENGTH)
    threshold = BATCH_LENGTH * (_MIN_AGREEMENT + (1 - _MIN_AGREEMENT) / len(constellation))
    indices = np.where(np.count_nonzero(decisions == tx_indices, axis=1) > threshold, 0, -1)
    for index, rotation in enumerate(symmetries[np.abs(symmetries - 1) > _ROTATION_TOLERANCE], 1):
        unmatched = np.flatnonzero(indices < 0)
        rotated = constellation.compute_permutation(rotation)[tx_indices[unmatched]]
        indices[unmatched[np.count_nonzero(decisions[unmatched] == rotated, axis=1) > threshold]] = index
    return indices[indices >= 0]


def estimate_ber(llr: Array, bits: Array) -> float:
    """Return the BER that `llr` predicts for the decided `bits`, with no reference."""
    reliabilities = np.where(bits, -llr, llr)
    return float(np.mean(1 / (1 + np.exp(np.minimum(reliabilities, _MAX_LLR))), dtype=np.float64))


def estimate_ser(posterior: Array) -> float:
    """Return the symbol error rate that the (n, M) `posterior` predicts for its MAP decisions."""
    return float(1 - posterior.max(axis=1).mean(dtype=float))
