"""Acquisition with a reference: the transmitted symbols, once or repeating."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from unsmear.core.errors import InputError, NoLockError
from unsmear.dsp.signals import CacheStage, GainStage, Signal, WindowStage
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.llr_conventions import LabelSource
from unsmear.modulation.prbs import PrbsPattern
from unsmear.modulation.priors import estimate_probabilities
from unsmear.modulation.reference import Reference
from unsmear.receiver.acquirers.base import Acquirer, Acquisition
from unsmear.receiver.acquirers.blind import BlindAcquirer
from unsmear.receiver.blocks import describe_excluded_symbols
from unsmear.receiver.config import ReceiverConfig, SearchSignal
from unsmear.receiver.diagnostics import check_reference_modulation, diagnose_symbol_rate
from unsmear.receiver.scorer import PROBE_LENGTH, Scorer
from unsmear.receiver.stream import DECISION_LENGTH, SynchronizedStream
from unsmear.sync.acquisition_filter import compute_soft_decisions
from unsmear.sync.blind_acquisition import MAX_OPEN_EYE_ERRORS
from unsmear.sync.data_aided_acquisition import acquire_data_aided
from unsmear.sync.delay_search import NO_LOCK_CAUSES
from unsmear.sync.reference_aligner import MIN_TRAINING_LENGTH
from unsmear.sync.reference_mapping import ReferenceMapping, ReferenceSearch, SyncCandidate
from unsmear.sync.track import MAX_FIT_LENGTH, Track

_MAX_PROBE_COUNT = 4  # At a reacquisition. The disturbance that ended the last segment may spoil the first.
_MAX_LISTED_POINTS = 16  # Of a permutation, in a warning.


class ReferenceAcquirer(Acquirer):
    """Finds the first segment by correlation with the first `train` symbols that match, and later ones like it.

    The constructor finds the first, because its training symbols may revise the constellation: the receiver must use
    the acquirer's `config`. `scorer` compares decisions with the reference as it was found to be mapped.
    """

    scorer: Scorer
    _signal: Signal
    _search: SearchSignal
    _first: Acquisition
    _blind: BlindAcquirer

    def __init__(self, config: ReceiverConfig, reference: Reference, train: int | None) -> None:
        self.config, self._reference, self._train = config, reference, train
        logging.getLogger("unsmear").info("finding the reference")
        self._is_found = any(map(self._acquire_first, self._iter_search_signals()))

    def acquire(self, previous: Track | None, search_stop: int) -> Acquisition | None:
        if previous is None:
            return self._first if self._is_found else None
        first = self._first
        stop_position = first.lock.state.position + (first.max_count - 0.5) * first.lock.state.period
        probe_stop = math.ceil(previous.state.position + PROBE_LENGTH * previous.state.period)
        if min(stop_position, self._signal.count_samples(probe_stop)) < probe_stop:
            return None
        # With an open eye, blind acquisition also finds data that the reference does not cover.
        methods = [self._reacquire_blind, self._reacquire_by_correlation]
        is_open = first.lock.synchronizer.symbol_error_probability < MAX_OPEN_EYE_ERRORS
        found = next(filter(None, (method(previous, search_stop) for method in methods[:: 1 if is_open else -1])), None)
        if found is None or found.lock.state.position >= stop_position:
            return None
        return replace(found, find_stop=lambda _: stop_position, sync=first.sync)

    def _iter_search_signals(self) -> Iterator[SearchSignal]:
        """Yield the signal at constant rates; then synchronized blind, in case its clock or CFO drifts too fast."""
        config = self.config
        yield from map(config.create_search_signal, config.periods)
        window = WindowStage(config.signal, 0, config.active_range.start + round(MAX_FIT_LENGTH * config.baseband.sps))
        locks = BlindAcquirer(config, config.signal).iter_linear_locks(window, config.active_range.start, None)
        if lock := next(filter(None, (lock.grow() for lock in locks)), None):
            track = lock.reach_back(-0.5).create_track(max_count=DECISION_LENGTH)
            stream, sps = SynchronizedStream(track, config.baseband.sps), lock.synchronizer.filter.sps
            stream.configure(sps, 0, np.zeros(4))
            yield SearchSignal(CacheStage(stream), sps, lock.state.period, 0, stream.to_source_position)

    def _acquire_first(self, signal: SearchSignal) -> Acquisition | None:
        config, reference = self.config, self._reference
        search = ReferenceSearch(
            signal.signal, signal.sps, signal.active_start, reference, config.constellation, self._train
        )
        try:
            candidate = search.find_reference(config.line_code)
        except NoLockError as error:
            check_reference_modulation(search, None)
            self.failure = self.failure or str(error)
            return None
        check_reference_modulation(search, candidate)
        alignment, mapping = candidate.alignment_result.alignment, candidate.mapping
        self._signal = GainStage(config.signal, is_conjugated=True) if alignment.is_conjugated else config.signal
        revised = _estimate_shaping(_revise_labels(config, candidate), candidate)
        if (acquisition := self._lock_to(signal, candidate, 0, revised.constellation)) is None:
            self.failure = f"no lock: the reference matches only part of the training symbols. {NO_LOCK_CAUSES}."
            return None
        self.config = config = revised
        self._reference = reference = candidate.reference
        self.scorer = Scorer(reference, config.constellation, mapping, alignment.inverted_offset)
        self._blind, self._search = BlindAcquirer(config, self._signal), config.create_search_signal(signal.period)
        sync = {
            "conjugated": alignment.is_conjugated,
            "unresolved": ["sign"] * (alignment.inverted_offset is not None),
            "repeats": alignment.is_periodic,
            "permutation": mapping.permutation.tolist() if mapping.description else None,
            "coding": mapping.line_code and mapping.line_code.name,
        }
        self.max_count = max_count = 2**62 if alignment.is_periodic else len(reference) - alignment.start
        before = int(signal.to_source_position(alignment.cursor) / signal.period)
        after = 0 if alignment.is_periodic else int(len(config.signal) / signal.period) - before - max_count
        self.warnings = [
            *diagnose_symbol_rate(config.baseband, reference),
            *describe_excluded_symbols(before, after, "the reference were excluded"),
            *self._describe_mapping(mapping),
        ]
        self._first = replace(acquisition, max_count=max_count, sync=sync)
        return self._first

    def _lock_to(
        self, signal: SearchSignal, candidate: SyncCandidate, offset: int, constellation: Constellation
    ) -> Acquisition | None:
        """Return the acquisition of a `candidate` that was found from the sample `offset` of `signal`."""
        result = candidate.alignment_result
        position, indices = signal.to_source_position(offset + result.alignment.cursor), result.symbol_indices
        lock = acquire_data_aided(self._signal, constellation, position, signal.period, constellation.points[indices])
        grown = lock.grow(max_count=result.alignment.symbol_count)
        if (
            grown is None
            or grown.create_track(max_count=MIN_TRAINING_LENGTH).extend(MIN_TRAINING_LENGTH) < MIN_TRAINING_LENGTH
        ):
            return None
        return Acquisition(
            grown, known_indices=indices, trained_count=len(indices), reference_start=result.alignment.start
        )

    def _reacquire_blind(self, previous: Track, search_stop: int) -> Acquisition | None:
        """Acquire blind, and then use the first decisions to find the reference's index and the rotation."""
        if (acquisition := self._blind.acquire(previous, search_stop)) is None:
            return None
        lock, constellation, line_code = acquisition.lock, self.config.constellation, self.scorer.mapping.line_code
        outputs = lock.track_window(count := _MAX_PROBE_COUNT * PROBE_LENGTH).smoothed.outputs
        outputs = outputs if constellation.is_complex else outputs.real
        elapsed = (lock.state.position - self._first.lock.state.position) / self._first.lock.state.period
        expected_index, turns = (self._first.reference_start or 0) + round(elapsed), constellation.symmetries.tolist()
        for offset, turn in product(range(0, count, PROBE_LENGTH), sorted(turns, key=lambda turn: -turn.real)):
            probe = outputs[offset : offset + PROBE_LENGTH] * turn
            detection = compute_soft_decisions(probe, constellation, lock.synchronizer.filter.noise_power)
            decided = (line_code.decode_detection(detection, None) if line_code else detection).symbols
            if (index := self.scorer.find_index(decided, expected_index + offset)) is not None:
                start = (index - offset) % len(self._reference)
                return Acquisition(lock.rotate(turn), trained_count=offset + len(decided), reference_start=start)
        # The data is not the reference, unless this lock is false, as on one ring of APSK. Correlation then finds it.
        position, period = lock.state.position, lock.state.period
        found = self._reacquire_by_correlation(previous, round(position + 2 * count * period))
        return found if found and found.lock.state.position < position + PROBE_LENGTH / 2 * period else acquisition

    def _reacquire_by_correlation(self, previous: Track, search_stop: int) -> Acquisition | None:
        signal, mapping = self._search, self.scorer.mapping
        offset = round(previous.state.position * signal.sps / signal.period)
        window = WindowStage(signal.signal, offset, round(search_stop * signal.sps / signal.period))
        search = ReferenceSearch(window, signal.sps, 0, self._reference, self.config.constellation, 2 * PROBE_LENGTH)
        try:
            candidate = search.align_mapping(mapping)
        except NoLockError, InputError:
            return None
        is_consistent = candidate.alignment_result.alignment.is_conjugated == self._first.sync["conjugated"]
        return self._lock_to(signal, candidate, offset, self.config.constellation) if is_consistent else None

    def _describe_mapping(self, mapping: ReferenceMapping) -> list[str]:
        warnings = []
        if isinstance(self._reference, PrbsPattern) and (offsets := self._reference.lane_offsets):
            delays = ", ".join(str(-offset) for offset in offsets)
            warnings.append(
                f"each bit of a symbol is its own copy of {self._reference.name}, delayed by {delays} symbols"
            )
        if mapping.mapper and (count := mapping.mapper.unknown_count):
            warnings.append(
                f"{count} of the reference's values are not in the training, so their points are guesses: train longer"
            )
        if mapping.description:
            listed = np.array2string(mapping.permutation[:_MAX_LISTED_POINTS], separator=", ", formatter={"int": str})[
                1:-1
            ]
            values = listed + ", ..." * (len(mapping.permutation) > _MAX_LISTED_POINTS)
            warnings.append(
                f"the reference {mapping.description}: its values from 0 up were read as the points {values}"
            )
        if mapping.line_code and mapping.line_code != self.config.line_code:
            warnings.append(f"the signal is the reference with a {mapping.line_code.name} line code, which was decoded")
        return warnings


def _estimate_shaping(config: ReceiverConfig, candidate: SyncCandidate) -> ReceiverConfig:
    """Return `config` with the probabilities of the training symbols, if it has none and they are non-uniform."""
    constellation = config.constellation
    if config.model or constellation.is_shaped or candidate.mapping.line_code:
        return config
    symbol_indices = candidate.alignment_result.symbol_indices[: len(candidate.reference)]  # Repeats add no evidence.
    probabilities = estimate_probabilities(constellation, np.bincount(symbol_indices, minlength=len(constellation)))
    return (
        config if probabilities is None else config.with_constellation(constellation.with_probabilities(probabilities))
    )


def _revise_labels(config: ReceiverConfig, candidate: SyncCandidate) -> ReceiverConfig:
    """Return `config` with what the training symbols of `candidate` show of the bit labels."""
    mapper, constellation = candidate.mapping.mapper, config.constellation
    if mapper and candidate.reference.is_bits:
        return config.with_constellation(
            constellation.with_labels(constellation.labels[np.argsort(mapper.permutation)])
        )
    if (
        mapper
        and mapper.is_words
        and np.array_equal(constellation.codes[mapper.permutation], range(len(constellation)))
    ):
        return replace(config, label_source=LabelSource.KNOWN_BITS)
    return config
