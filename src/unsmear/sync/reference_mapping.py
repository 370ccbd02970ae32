"""The search over a reference's unknowns: its PRBS offset and lanes, its mapper and its line code."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError, NoLockError
from unsmear.dsp.numerics import EPSILON
from unsmear.dsp.signals import CaptureSignal, Signal, WindowStage
from unsmear.models.constant_modulus import equalize_with_cma
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.line_codes import LINE_CODES, LineCode
from unsmear.modulation.mapper_estimation import (
    LEARNED_DESCRIPTION,
    MIN_LOG_LIKELIHOOD_RATIO,
    MapperEstimate,
    estimate_mapper,
    list_standard_mappers,
)
from unsmear.modulation.prbs import PrbsPattern
from unsmear.modulation.reference import Reference, read_cyclic
from unsmear.sync.blind_acquisition import acquire_blind
from unsmear.sync.coincidence_search import MAX_LAG_COUNT, iter_coincidence_peaks
from unsmear.sync.delay_search import REFERENCE_ABSENT_MESSAGE, ReferencePeak
from unsmear.sync.prbs_lanes import iter_lane_offsets
from unsmear.sync.prbs_sync import find_prbs_offsets
from unsmear.sync.reference_aligner import (
    EVALUATION_LENGTH,
    MAX_CONCLUSIVE_RESIDUAL,
    MAX_DEFAULT_TRAINING_LENGTH,
    MIN_TRAINING_LENGTH,
    AlignmentResult,
    ReferenceAligner,
    compute_default_training_length,
)

_MAX_CORRELATED_PERIOD = 2**16  # Symbols. A longer PRBS is synchronized by LFSR state recovery, which is faster.
_MIN_DECODING_LENGTH, _MAX_DECODING_LENGTH = 1024, 2**13  # Symbols for that recovery: enough checks, in bounded time.
_DECODING_LENGTH_DIVISOR = 4  # By default it uses a quarter of the symbols, which is within the default training.
_SCREENING_LENGTH = 2**15  # Symbols searched for each alternative mapping. Bounds the time.
_MAX_ACTIVITY_DELAY = 1024  # Symbols by which the signal may start before activity is detected.
_SCREENING_PENALTY = 1.1  # On a screened residual: it is from other symbols, whose noise power may differ by 10%.
_MAX_UNCHALLENGED_RESIDUAL = 0.15  # Of the power. PAM4 at an offset that matches only its sign leaves 0.2 or more.
_PHASE_FIT_EVIDENCE = 0.02  # Nats per symbol: twice what a phase that is averaged over 129 symbols explains of noise.
_SYMBOLS_PER_POINT = 16  # To estimate a mapper of high order: a point is then unseen with probability 1e-7.


@dataclass(frozen=True)
class ReferenceMapping:
    """The transmitted symbols are `permutation[reference]`, encoded by `line_code` if there is one.

    `mapper` is the estimate that gave a permutation other than the identity, and `description` says what it is.
    """

    permutation: Array
    line_code: LineCode | None = None
    mapper: MapperEstimate | None = None

    @classmethod
    def from_estimate(cls, mapper: MapperEstimate, line_code: LineCode | None = None) -> ReferenceMapping:
        return cls(mapper.permutation, line_code, mapper if mapper.description else None)

    @property
    def description(self) -> str | None:
        return self.mapper.description if self.mapper else None


@dataclass(frozen=True)
class SyncCandidate:
    """An alignment of `reference` under one `mapping`, and the fraction of the power that it leaves unexplained."""

    alignment_result: AlignmentResult
    reference: Reference
    mapping: ReferenceMapping
    residual_fraction: float

    def is_worse_than(self, residual_fraction: float) -> bool:
        """Return whether this candidate loses a likelihood-ratio test against one with `residual_fraction`."""
        sample_count = len(self.alignment_result.rx_samples)
        return sample_count / 2 * math.log(self.residual_fraction / residual_fraction) > MIN_LOG_LIKELIHOOD_RATIO


@dataclass(frozen=True)
class ReferenceSearch:
    """Finds `reference` in a normalized `signal`, active from the sample `active_start`, by training symbols only."""

    signal: Signal
    sps: int
    active_start: int
    reference: Reference
    constellation: Constellation
    training_length: int | None

    def find_reference(self, line_code: LineCode | None) -> SyncCandidate:
        """Align the reference as given, unless another mapping fits the training samples significantly better."""
        given, best = ReferenceMapping(np.arange(len(self.constellation)), line_code), None
        try:
            best = self._refine_mapper(self.align_mapping(given))
        except NoLockError as error:
            first_error = error
        if not line_code and (best is None or best.residual_fraction > _MAX_UNCHALLENGED_RESIDUAL):
            alternatives = chain([best] if best else [], self._iter_mapper_free_candidates())
            best = _select_candidate(alternatives, _MAX_UNCHALLENGED_RESIDUAL)
        if best is None or best.residual_fraction > MAX_CONCLUSIVE_RESIDUAL:
            alternative = _select_candidate(self._screen_mappings(given))
            if alternative and (best is None or best.is_worse_than(_SCREENING_PENALTY * alternative.residual_fraction)):
                with contextlib.suppress(NoLockError):
                    best = self._refine_mapper(self.align_mapping(alternative.mapping))
        if best is None:
            raise first_error
        return best

    def find_near_start(self) -> SyncCandidate:
        """Align the reference early in the signal, with the identity mapping only."""
        return self._truncate_signal().align_mapping(ReferenceMapping(np.arange(len(self.constellation))))

    def _truncate_signal(self) -> ReferenceSearch:
        start = max(self.active_start - _MAX_ACTIVITY_DELAY * self.sps, 0)
        window = WindowStage(self.signal, start, start + _SCREENING_LENGTH * self.sps)
        length = self.training_length and min(self.training_length, _MAX_DECODING_LENGTH)
        return replace(self, signal=window, active_start=self.active_start - start, training_length=length)

    def _screen_mappings(self, given: ReferenceMapping) -> Iterator[SyncCandidate]:
        """Yield a candidate for each line code, and each mapper that needs its own search, that aligns early on."""
        mappings = [
            replace(given, line_code=line_code)
            for line_code in LINE_CODES.values()
            if not given.line_code and line_code.supports_constellation(self.constellation)
        ]
        search = self._truncate_signal()
        mappers: Iterable[MapperEstimate] = list_standard_mappers(self.constellation, self.reference.is_bits)
        if given.line_code:
            mappers = chain(mappers, search._iter_decoded_mappers(given.line_code))
        if given.line_code or len(self.reference) > MAX_LAG_COUNT:
            mappings += [ReferenceMapping.from_estimate(mapper, given.line_code) for mapper in mappers]
        for mapping in mappings:
            with contextlib.suppress(NoLockError, InputError):
                yield search.align_mapping(mapping)

    def _iter_decoded_mappers(self, line_code: LineCode) -> Iterator[MapperEstimate]:
        """Yield the mappers that relate the reference to blind decisions, once `line_code` is decoded from those."""
        constellation = self.constellation
        for outputs in self._generate_blind_outputs():
            symbols = constellation.nearest((outputs - outputs.mean()) / (outputs.std() + EPSILON))
            data = (symbols - line_code.sign * np.roll(symbols, 1)) % len(constellation)
            signal = CaptureSignal(constellation.points[data])
            search = replace(self, signal=signal, sps=1, active_start=0, training_length=len(data) - 1)
            for mapper, _ in search._iter_significant_peaks():
                for rotation in constellation.symmetries:
                    permutation = constellation.compute_permutation(rotation)[mapper.permutation]
                    yield MapperEstimate(permutation, LEARNED_DESCRIPTION)
                return

    def _estimate_mapper(self, cursor: int, start: int, training_length: int) -> MapperEstimate:
        """Estimate it from the reference index `start`, whose main tap is at the sample `cursor`."""
        length = min(training_length, max(EVALUATION_LENGTH, _SYMBOLS_PER_POINT * len(self.constellation)))
        rx_samples, reference = self.signal.read(cursor, cursor + length * self.sps)[:: self.sps], self.reference
        values = reference.read(start, length)
        return estimate_mapper(rx_samples, values, self.constellation, reference.is_bits, len(reference))

    def _iter_significant_peaks(self) -> Iterator[tuple[MapperEstimate, ReferencePeak]]:
        """Yield each alignment that a search with no mapper finds, if some mapper explains the samples there."""
        sps, reference, start = self.sps, self.reference, self.active_start // self.sps
        symbol_count = len(self.signal) // sps - start
        matched_count = symbol_count if reference.is_periodic else min(symbol_count, len(reference))
        length = min(self.training_length or compute_default_training_length(matched_count), symbol_count)
        if length < MIN_TRAINING_LENGTH:
            return
        min_evidence = math.log(sps * MAX_LAG_COUNT) + MIN_LOG_LIKELIHOOD_RATIO
        if self.signal.is_complex:  # The CFO is searched too, and the phase is fitted in every window.
            min_evidence += math.log(length) + _PHASE_FIT_EVIDENCE * min(length, EVALUATION_LENGTH)
        order, correlation_length = len(self.constellation), min(length, EVALUATION_LENGTH)
        for peak in iter_coincidence_peaks(self.signal, sps, start, reference, order, correlation_length):
            mapper = self._estimate_mapper(peak.position * sps + peak.sampling_phase, peak.reference_index, length)
            if mapper.evidence > min_evidence:
                yield mapper, peak._replace(is_conjugated=mapper.is_conjugated)

    def _iter_mapper_free_candidates(self) -> Iterator[SyncCandidate]:
        """Yield the candidates that do not depend on any correlation with the reference as given."""
        for mapper, peak in self._iter_significant_peaks():
            if candidate := self._align_mapper(mapper, peak):
                yield self._refine_mapper(candidate)
        if isinstance(self.reference, PrbsPattern) and self.reference.is_bits and len(self.constellation) > 2:
            with contextlib.suppress(NoLockError, InputError):
                yield from self._iter_lane_candidates(self.reference)

    def _iter_lane_candidates(self, pattern: PrbsPattern) -> Iterator[SyncCandidate]:
        """Yield the alignments of `pattern` as one delayed copy for each bit of a symbol."""
        lane, identity = PrbsPattern.from_name(pattern.name), ReferenceMapping(np.arange(2))

        def align_lane(samples: Array) -> AlignmentResult:
            search = ReferenceSearch(
                CaptureSignal(samples), 1, 0, lane, lane.constellation, len(samples) - MIN_TRAINING_LENGTH // 2
            )
            return search.align_mapping(identity).alignment_result

        first = replace(self, reference=lane, constellation=lane.constellation).align_mapping(identity).alignment_result
        for offsets in iter_lane_offsets(lane, first, self.constellation.bits_per_symbol, align_lane):
            search = replace(self, reference=pattern.with_lanes(offsets))
            mapper = search._estimate_mapper(first.alignment.cursor, first.alignment.start, len(first.symbol_indices))
            if candidate := search._align_mapper(mapper, search._to_peak(first, mapper)):
                yield candidate

    def _refine_mapper(self, candidate: SyncCandidate) -> SyncCandidate:
        """Return `candidate`, or a new one if its training symbols show another mapper."""
        result = candidate.alignment_result
        if candidate.mapping.line_code:
            return candidate
        mapper = self._estimate_mapper(result.alignment.cursor, result.alignment.start, len(result.symbol_indices))
        if np.array_equal(mapper.permutation, candidate.mapping.permutation):
            return candidate
        return self._align_mapper(mapper, self._to_peak(result, mapper)) or candidate

    def _to_peak(self, result: AlignmentResult, mapper: MapperEstimate) -> ReferencePeak:
        position, phase = divmod(result.alignment.cursor, self.sps)
        return ReferencePeak(position, result.alignment.start, phase, mapper.is_conjugated)

    def _align_mapper(self, mapper: MapperEstimate, peak: ReferencePeak) -> SyncCandidate | None:
        """Search under `mapper`. If that misses the `peak` where it was estimated, as short training may, use it."""
        candidates: list[SyncCandidate] = []
        for known_peak in (None, peak):
            if not candidates or candidates[0].is_worse_than(_SCREENING_PENALTY * mapper.mse):
                with contextlib.suppress(NoLockError):
                    candidates.append(self.align_mapping(ReferenceMapping.from_estimate(mapper), known_peak))
        return _select_candidate(candidates)

    def align_mapping(self, mapping: ReferenceMapping, known_peak: ReferencePeak | None = None) -> SyncCandidate:
        """Return the best candidate under `mapping`, at `known_peak` if that is given; or raise `NoLockError`."""
        errors = [NoLockError(REFERENCE_ABSENT_MESSAGE)]

        def generate_candidates() -> Iterator[SyncCandidate]:
            for start, aligner in self._generate_aligners(mapping, known_peak):
                try:
                    result = aligner.align_reference()
                except NoLockError as error:
                    errors.append(error)
                    continue
                alignment = replace(result.alignment, start=(start + result.alignment.start) % len(self.reference))
                residual_fraction = result.compute_residual_fraction(self.constellation.points[result.symbol_indices])
                yield SyncCandidate(replace(result, alignment=alignment), self.reference, mapping, residual_fraction)

        # An encoder in the wrong state still gives most symbols the correct sign, so every state is tried.
        best = _select_candidate(generate_candidates(), 0 if mapping.line_code else MAX_CONCLUSIVE_RESIDUAL)
        if best is None:
            raise errors[-1]
        return best

    def _generate_aligners(
        self, mapping: ReferenceMapping, peak: ReferencePeak | None
    ) -> Iterator[tuple[int, ReferenceAligner]]:
        """Yield (reference index, aligner) for each candidate offset of a long PRBS and each initial encoder state."""
        modulation_order, period, line_code = len(self.constellation), len(self.reference), mapping.line_code
        is_periodic = self.reference.is_periodic
        is_long_prbs = isinstance(self.reference, PrbsPattern) and period > _MAX_CORRELATED_PERIOD
        look_back = min(self.active_start // self.sps, _MAX_ACTIVITY_DELAY) + MIN_TRAINING_LENGTH
        data_period = period if line_code or is_periodic else None
        make_aligner = partial(ReferenceAligner, self.signal, self.sps, self.active_start, self.constellation)
        training_length = self.training_length or MAX_DEFAULT_TRAINING_LENGTH
        count = look_back + training_length + 2 * _MAX_DECODING_LENGTH if is_long_prbs else period
        offsets = (
            [peak.reference_index - peak.position + self.active_start // self.sps]
            if peak
            else self._generate_offsets(mapping)
        )
        for start in (offset - look_back for offset in offsets) if is_long_prbs else (0,):
            known_peak = peak and peak._replace(reference_index=peak.reference_index - start)
            tx_indices = data = np.take(mapping.permutation.astype(np.int32), self.reference.read(start, count))
            for state in range(modulation_order if line_code and line_code.sign < 0 else 1):
                if line_code:  # The encoder may need several periods of the data to return to its initial state.
                    max_length = min(2 * modulation_order * count, len(self.signal) // self.sps + count)
                    repeated = read_cyclic(data, 0, count if is_long_prbs else max_length)
                    tx_indices = line_code.encode_symbols(repeated, modulation_order, state)
                    cycle_ends = np.flatnonzero(tx_indices[count - 1 :: count] == state)
                    tx_indices = tx_indices[: (int(cycle_ends[0]) + 1) * count] if len(cycle_ends) else tx_indices
                yield start, make_aligner(tx_indices, self.training_length, data_period, is_periodic, known_peak)

    def _generate_offsets(self, mapping: ReferenceMapping) -> Iterator[int]:
        """Yield distinct candidates for the PRBS index at the sample `active_start`, to within the delay spread."""
        assert isinstance(self.reference, PrbsPattern)
        offsets: list[int] = []
        pattern = self.reference
        labels = pattern.constellation.labels[np.argsort(mapping.permutation)]
        pattern = replace(pattern, constellation=pattern.constellation.with_labels(labels))
        for outputs in self._generate_blind_outputs():
            for offset in find_prbs_offsets(pattern, outputs, self.constellation, mapping.line_code):
                if all(abs(offset - other) > MIN_TRAINING_LENGTH // 2 for other in offsets):
                    offsets.append(offset)
                    yield offset

    def _generate_blind_outputs(self) -> Iterator[Array]:
        """Yield alternative symbol-spaced estimates of the first active symbols, made without the reference."""
        sps, symbol_count = self.sps, (len(self.signal) - self.active_start) // self.sps
        default_length = max(symbol_count // _DECODING_LENGTH_DIVISOR, _MIN_DECODING_LENGTH)
        count = min(self.training_length or default_length, symbol_count, _MAX_DECODING_LENGTH)
        if not self.signal.is_complex:
            samples = self.signal.read(self.active_start, self.active_start + count * sps)
            best_phase = int(samples.reshape(-1, sps).var(axis=0).argmax())
            yield samples[best_phase::sps]
            yield equalize_with_cma(self.constellation, sps, samples[best_phase:])
            if sps > 1:
                yield samples[(best_phase + sps // 2) % sps :: sps]
            return
        for length in sorted({min(count, _MIN_DECODING_LENGTH), count}):
            if result := acquire_blind(self.signal, self.constellation, self.active_start, sps, length):
                outputs = result[0].reach_back(self.active_start - 0.5).track_window(count).smoothed.outputs[:count]
                yield outputs if self.constellation.is_complex else outputs.real


def _select_candidate(candidates: Iterable[SyncCandidate], conclusive_residual: float = 0.0) -> SyncCandidate | None:
    """Return the first candidate that no later one significantly beats. Stop at one below `conclusive_residual`."""
    best = None
    for candidate in candidates:
        best = candidate if best is None or best.is_worse_than(candidate.residual_fraction) else best
        if best.residual_fraction < conclusive_residual:
            break
    return best
