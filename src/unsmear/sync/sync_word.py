"""Sync word detection in blind decisions, which also resolves their phase ambiguity."""

import math
from dataclasses import dataclass

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import NoLockError
from unsmear.dsp.correlation import correlate
from unsmear.modulation.constellation import Constellation

_FALSE_ALARM_PROBABILITY = 1e-2  # Of detecting a nonexistent word, anywhere in the capture.
_BITS_PER_TOLERATED_ERROR = 4  # Under a quarter of a word's bits may be wrong: half the rate of random data.
_MIN_SIGNIFICANCE = 4  # Poisson standard deviations by which a short word's count must exceed that in random data.
_CORRELATION_TOLERANCE = 1e-3  # In units of symbol energy, for FFT rounding error.


@dataclass(frozen=True)
class SyncWordDetector:
    """Detects the symbol indices `word` with at most `max_bit_errors`, after conjugation if `is_conjugated`.

    `rotations` are the unit gains to try. There are several only if a false alarm is improbable under all of them.
    """

    constellation: Constellation
    word: Array
    max_bit_errors: int
    rotations: Array
    is_conjugated: bool

    @classmethod
    def from_decisions(
        cls, decisions: Array, word: Array, constellation: Constellation, rotations: Array, symbol_count: int
    ) -> SyncWordDetector:
        """Return the detector for a stream of `symbol_count` symbols, of which `decisions` is an excerpt."""
        bit_count = len(word) * constellation.bits_per_symbol
        conjugations = (False, True)[: 1 + constellation.is_complex]
        error_counts = range(bit_count // _BITS_PER_TOLERATED_ERROR)
        match_probabilities = np.cumsum([math.comb(bit_count, errors) / 2**bit_count for errors in error_counts])
        false_alarms = match_probabilities * symbol_count * len(rotations) * len(conjugations)
        max_bit_errors = int(np.searchsorted(false_alarms, _FALSE_ALARM_PROBABILITY)) - 1
        detectors = [
            cls(constellation, word, max(max_bit_errors, 0), np.array([rotation]), is_conjugated)
            for is_conjugated in conjugations
            for rotation in sorted(rotations, key=lambda rotation: -rotation.real)
        ]
        best = max(detectors, key=lambda detector: len(detector.find_words(decisions)))
        word_count, null_count = len(best.find_words(decisions)), len(decisions) / 2**bit_count
        threshold = null_count + _MIN_SIGNIFICANCE * math.sqrt(null_count) + (null_count > _FALSE_ALARM_PROBABILITY)
        if word_count <= (0 if max_bit_errors >= 0 else threshold):
            raise NoLockError(
                "no lock: the sync word is no more frequent in the decisions than in random data, under any rotation. "
                "Likely causes: the wrong word, bit order, mapping or modulation, or too many bit errors."
            )
        others = [rotation for rotation in rotations if max_bit_errors >= 0 and rotation != best.rotations[0]]
        return cls(constellation, word, best.max_bit_errors, np.array([*best.rotations, *others]), best.is_conjugated)

    def find_words(self, decisions: Array) -> list[tuple[int, complex]]:
        """Return the start index of each word, and the rotation that corrects its `decisions` after any conjugation."""
        if len(decisions) < len(self.word):
            return []
        points, bit_labels, word = self.constellation.points, self.constellation.labels, self.word
        rx_symbols = (points.conj() if self.is_conjugated else points)[decisions]
        energy = np.vdot(points[word], points[word]).real
        threshold = energy - 2 * self.max_bit_errors * np.abs(points).max() ** 2 - _CORRELATION_TOLERANCE
        correlation, matches = correlate(rx_symbols, points[word]), {}
        for rotation in self.rotations[::-1].tolist():
            starts = np.flatnonzero((correlation * rotation).real > threshold)
            permutation = self.constellation.compute_permutation(rotation, self.is_conjugated)
            corrected = permutation[decisions[starts[:, None] + np.arange(len(word))]]
            bit_errors = np.count_nonzero(bit_labels[corrected] != bit_labels[word], axis=(1, 2))
            matches.update(dict.fromkeys(starts[bit_errors <= self.max_bit_errors].tolist(), rotation))
        return sorted(matches.items())
