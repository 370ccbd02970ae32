"""The comparison of decisions with the reference. It is the only reader of scored symbols, and changes no decision."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from scipy.special import bdtrc

from unsmear.core.arrays import Array
from unsmear.dsp.change_points import find_change_point
from unsmear.dsp.correlation import correlate
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.priors import compute_chance_ser
from unsmear.modulation.reference import Reference
from unsmear.receiver.blocks import DecisionBlock
from unsmear.sync.reference_mapping import ReferenceMapping

PROBE_LENGTH = 256  # Decisions with which the reference is realigned: conclusive up to an SER of about 30%.
_FALSE_MATCH_PROBABILITY = 1e-9  # For one probe, so that a thousand of them stay below 1e-6.
_SEARCH_LENGTHS = 2**12, 2**20  # Symbols that are searched around the expected index: few first, for speed.
_MISMATCH_THRESHOLD = 12.0  # In log-likelihood. A false alarm only costs a search, which then finds the same index.
_MIN_ERROR_PROBABILITY = 0.02  # So that one error in a clean signal does not look like a mismatch.
_LOOK_AHEAD = 4 * PROBE_LENGTH  # Decisions held back, so that a mismatch is seen whole before it is scored.
_EDGE_LENGTH = 32  # Symbols by which the change point of a mismatch may be wrong.


@dataclass
class Scorer:
    """Follows `reference`, under `mapping`, through the decisions. `slip_count` counts its realignments.
    `uncovered_count` is the number of decisions that it does not cover.

    `index` is the reference index of the next decision, or None where the reference does not cover the signal. If the
    training also fitted the inverted reference, `inverted_offset` later, a mismatch may show that it `is_inverted`.
    """

    reference: Reference
    constellation: Constellation
    mapping: ReferenceMapping
    inverted_offset: int | None = None
    is_inverted: bool = False
    slip_count: int = 0
    uncovered_count: int = 0
    index: int | None = None
    _last_index: int = 0

    def find_index(self, decided: Array, expected_index: int) -> int | None:
        """Return the significant reference index of `decided`[0] that is nearest `expected_index`, or None."""
        counts = sorted({min(len(self.reference), length) for length in _SEARCH_LENGTHS})
        indices = (self._search_reference(decided, expected_index, count) for count in counts)
        return next((index for index in indices if index is not None), None)

    def _search_reference(self, decided: Array, expected_index: int, count: int) -> int | None:
        period, points = len(self.reference), self.constellation.points - self.constellation.points.mean()
        start = expected_index - count // 2
        candidates = self._read(start, count + len(decided) - 1)
        scores = correlate(points[candidates], points[decided] - points[decided].mean()).real
        best = np.flatnonzero(scores >= scores.max() - 1e-3 * abs(scores.max()))
        offset = int(best[np.abs(best - count // 2).argmin()])
        tx_symbols, order = candidates[offset : offset + len(decided)], len(points)
        chance = (
            float(np.bincount(decided, minlength=order) @ np.bincount(tx_symbols, minlength=order)) / len(decided) ** 2
        )
        match_count = int(np.count_nonzero(decided == tx_symbols))
        is_significant = bdtrc(match_count - 1, len(decided), chance) * count < _FALSE_MATCH_PROBABILITY
        return (start + offset) % period if is_significant and match_count > len(decided) * (1 + chance) / 2 else None

    def skip_symbols(self, symbol_count: int) -> None:
        """Pass over erasures. If they begin at the reference's last symbol, what follows may not be covered."""
        if self.index is not None:
            self._last_index, is_at_end = self.index + symbol_count, abs(self._count_to_end(0)) <= _EDGE_LENGTH
            self.index = None if is_at_end else self._last_index

    def score_blocks(self, blocks: Iterable[DecisionBlock], trained_count: int) -> Iterator[DecisionBlock]:
        """Yield one segment's `blocks` with their `tx_symbols`. The first `trained_count` symbols are not scored."""
        queue, decided = deque[DecisionBlock](), np.zeros(0, np.int32)
        for block in chain(blocks, [None]):
            if block is not None:
                queue.append(block)
                decided = np.concatenate([decided, block.detection.symbols])
            while len(decided) > (0 if block is None else 2 * _LOOK_AHEAD):
                if trained_count:
                    count, index = min(trained_count, len(decided)), None
                    trained_count, self.index = trained_count - count, (self.index or 0) + count
                else:
                    count, index = self._advance(decided, is_final=block is None)
                    self.uncovered_count += count * (index is None)
                yield from self._emit(queue, count, index)
                decided = decided[count:]

    def _advance(self, decided: Array, is_final: bool) -> tuple[int, int | None]:
        """Return how many of `decided` follow one alignment, and its index if they are covered; and move past them."""
        index, ready = self.index, len(decided) - (0 if is_final else _LOOK_AHEAD)
        change = 0
        if index is not None:
            is_wrong = decided != self._read(index, len(decided))
            # The test allows the highest error rate, so that a burst of noise passes. Its result is then refined.
            if (found := find_change_point(self._weigh_errors(is_wrong, 1.0), _MISMATCH_THRESHOLD)) is not None:
                start = max(found - _EDGE_LENGTH, 0)
                found = start + self._count_matching(is_wrong[start : found + _EDGE_LENGTH], is_wrong[:found])
            change = ready if found is None else min(found, ready)
            if found is None and is_final:  # A few decisions on noise may follow the reference's last symbol.
                tail_start = max(len(decided) - PROBE_LENGTH, 0)
                change = tail_start + self._count_matching(is_wrong[tail_start:], is_wrong)
            end = change + self._count_to_end(change)
            if (
                (found is not None or is_final)
                and abs(end - change) <= _EDGE_LENGTH
                and change < ready
                and 0 <= end <= len(decided)
            ):
                self.index, self._last_index = None, index + end
                return end, index
            if found is None or found >= ready:
                self.index = index + ready
                return ready, index
            if self._settle_sign(decided[change:][:PROBE_LENGTH], index + change):
                return self._advance(decided, is_final)
        onset, new_index = self._realign(decided[change:], self._last_index if index is None else index + change)
        count = max(ready, 1) if new_index is None else change + onset
        if new_index is None:
            self.index, self._last_index = None if index is None else index + count, self._last_index + count
        elif index is not None and (new_index - index - count) % len(self.reference) == 0:  # A burst of errors.
            count = min(count + PROBE_LENGTH, len(decided))
            self.index = index + count
        else:
            self.slip_count += index is not None or (
                onset < _EDGE_LENGTH and (new_index - self._last_index - onset) % len(self.reference) != 0
            )
            # The new alignment's first symbols are scored here, which guarantees progress.
            if not count:
                count, index = min(_EDGE_LENGTH, len(decided)), new_index
                new_index += count
            self.index = new_index
        return count, index

    def _settle_sign(self, decided: Array, index: int) -> bool:
        """Move to the inverted reference if `decided`, which do not match at `index`, match there."""
        if self.inverted_offset is None or self.index is None:
            return False
        inverted = replace(self, is_inverted=True)
        if inverted._search_reference(decided, index + self.inverted_offset, 1) is None:
            return False
        self.index, self.inverted_offset, self.is_inverted = self.index + self.inverted_offset, None, True
        return True

    def _realign(self, decided: Array, expected_index: int) -> tuple[int, int | None]:
        """Return where `decided` begin to follow the reference again, and its index there."""
        start = _EDGE_LENGTH
        while len(probe := decided[start : start + PROBE_LENGTH]) >= 2 * _EDGE_LENGTH:
            if (index := self.find_index(probe, expected_index + start)) is not None:
                is_wrong = decided[: start + len(probe)] != self._read(index - start, start + len(probe))
                onset = len(is_wrong) - max(self._count_matching(is_wrong[::-1], is_wrong[start:]), 1)
                wrap = start - index  # Chance can match a few symbols before the reference's first.
                onset = wrap if 0 <= wrap - onset <= _EDGE_LENGTH < onset + _EDGE_LENGTH else onset
                return onset, (index - start + onset) % len(self.reference)
            start += max(start // 2, PROBE_LENGTH)
        return 0, None

    def _weigh_errors(self, is_wrong: Array, error_probability: float) -> Array:
        """Return each decision's log-likelihood ratio of following the reference, against chance."""
        chance = compute_chance_ser(self.constellation)
        error_probability = min(max(error_probability, _MIN_ERROR_PROBABILITY), chance / 3)
        match, mismatch = math.log((1 - error_probability) / (1 - chance)), math.log(error_probability / chance)
        return np.where(is_wrong, np.float32(mismatch), np.float32(match))

    def _count_matching(self, is_wrong: Array, typical_errors: Array) -> int:
        """Return the likeliest number of leading decisions that follow the reference."""
        evidence = self._weigh_errors(is_wrong, np.count_nonzero(typical_errors) / max(len(typical_errors), 1))
        return int(np.cumsum(np.append(0, evidence)).argmax())

    def _count_to_end(self, offset: int) -> int:
        """Return the signed distance from `offset` symbols after `index` to the nearest end of the reference."""
        period = len(self.reference)
        return (period // 2 - (self.index or 0) - offset) % period - period // 2

    def _read(self, index: int, count: int) -> Array:
        tx_symbols = self.reference.read(index, count)
        tx_symbols = np.take(self.mapping.permutation, tx_symbols) if self.mapping.description else tx_symbols
        return self.constellation.compute_permutation(-1)[tx_symbols] if self.is_inverted else tx_symbols

    def _emit(self, queue: deque[DecisionBlock], count: int, index: int | None) -> Iterator[DecisionBlock]:
        while count:
            block = queue.popleft()
            if len(block) > count:
                queue.appendleft(block.slice_symbols(count, len(block)))
                block = block.slice_symbols(0, count)
            count -= len(block)
            index = None if index is None else index + len(block)
            if index is None or not block.is_measured:
                yield replace(block, is_measured=False)
                continue
            tx_symbols = self._read(index - len(block), len(block))
            yield replace(
                block, tx_symbols=tx_symbols, line_symbols=block.line_symbols if self.mapping.line_code else tx_symbols
            )
