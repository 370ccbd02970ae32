"""Data-aided acquisition: the delay of known symbols in a signal, and carrier recovery if there is a CFO."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.ndimage import uniform_filter1d

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError, NoLockError
from unsmear.dsp.signals import DifferentialStage, Signal, compute_lag_products
from unsmear.dsp.tones import find_strongest_tone
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.reference import read_cyclic
from unsmear.sync.acquisition_filter import estimate_impulse_response
from unsmear.sync.delay_search import (
    LAG_RANGE_FACTOR,
    MAX_CORRELATION_LENGTH,
    Alignment,
    ReferencePeak,
    find_alignment,
)

MIN_TRAINING_LENGTH = 64  # Symbols. A shorter correlation barely reaches the detection threshold.
MAX_DEFAULT_TRAINING_LENGTH = 100_000  # Symbols. Bounds the fitting time on a long capture.
MAX_CONCLUSIVE_RESIDUAL = 0.4  # Fraction of the power. An alignment that leaves less unexplained ends the search.
_DEFAULT_TRAINING_FRACTION = 0.3  # Of the matched symbols, which leaves most of them for scoring.
_NEAR_MAX_LAG, _FAR_MAX_LAG = 2**13, 2**23  # Symbols from the start of activity: a fast search, and the full one.
_DIFFERENTIAL_LAGS = (1, 3)  # Symbols, for correlation under a CFO. The second is for ISI that masks the first.
EVALUATION_LENGTH = 4096  # Symbols on which alignments are compared. Trades discrimination against time.
_PHASE_WINDOW = 129  # Symbols over which the carrier phase is averaged there: a loss of under 0.1 dB.
_MIN_COHERENCE = 0.8  # Of the correlation, without carrier correction. With less, its peak may be misplaced.
_CHANNEL_HALF_SPAN = 6  # Symbols on each side of the cursor, in that comparison's channel estimate.
_SYMBOLS_PER_LAG = 16  # Symbols per lag of that half span: about 8 equations per tap.


@dataclass(frozen=True)
class AlignmentResult:
    """An `alignment`, its transmitted training `symbol_indices`, and the main-tap `rx_samples` of the first of them.

    `rx_samples` are `gain` times the symbols plus ISI and noise. If they `have_cfo`, it has been removed from them.
    """

    alignment: Alignment
    symbol_indices: Array
    rx_samples: Array
    gain: complex
    have_cfo: bool

    def compute_residual_fraction(self, tx_symbols: Array) -> float:
        """Return the normalized MSE of a linear channel fit from `tx_symbols`, or their conjugate, to `rx_samples`."""
        tx_symbols, rx_rows = tx_symbols[: len(self.rx_samples)], self.rx_samples[:, None]
        half_span = min(_CHANNEL_HALF_SPAN, len(self.rx_samples) // _SYMBOLS_PER_LAG)
        variants = (tx_symbols, tx_symbols.conj())[: 1 + np.iscomplexobj(tx_symbols)]
        mse = min(estimate_impulse_response(rx_rows, variant, half_span)[1] for variant in variants)
        return mse / float(self.rx_samples.var())


def compute_default_training_length(symbol_count: int) -> int:
    return max(min(int(_DEFAULT_TRAINING_FRACTION * symbol_count), MAX_DEFAULT_TRAINING_LENGTH), MIN_TRAINING_LENGTH)


def resolve_training_length(requested_length: int | None, symbol_count: int, subject: str) -> int:
    """Return `requested_length` or the default. Raise `InputError`, naming `subject`, if no symbol is left to score."""
    length = requested_length or compute_default_training_length(symbol_count)
    if symbol_count <= length:
        raise InputError(
            f"too few symbols: {subject} {symbol_count:,}, and a training length of {length:,} leaves none to score"
        )
    return length


@dataclass(frozen=True)
class ReferenceAligner:
    """Locates `symbol_indices` in a normalized `signal` that is active from the sample `active_start`.

    Only the first `training_length` matching symbols are used. If `period` is given, `symbol_indices` holds whole
    periods of the data, or part of one. The data then repeat if `is_periodic`, or if the signal's power continues.
    `known_peak` is a match that another test has found significant.
    """

    signal: Signal
    sps: int
    active_start: int
    constellation: Constellation
    symbol_indices: Array
    training_length: int | None
    period: int | None = None
    is_periodic: bool = False
    known_peak: ReferencePeak | None = None

    def align_reference(self) -> AlignmentResult:
        """Return the alignment, or raise `NoLockError`. Search near the start first, where most references begin."""
        is_short = len(self.symbol_indices) <= LAG_RANGE_FACTOR * _NEAR_MAX_LAG
        if self.known_peak:
            return self._align_known_peak()
        if not is_short or (self.signal.is_complex and len(self.signal) > _NEAR_MAX_LAG * self.sps):
            with contextlib.suppress(NoLockError):
                result = self._search_lags(_NEAR_MAX_LAG)
                tx_symbols = self.constellation.points[result.symbol_indices]
                if is_short or result.compute_residual_fraction(tx_symbols) < MAX_CONCLUSIVE_RESIDUAL:
                    return result
        return self._search_lags(_FAR_MAX_LAG)

    def _align_known_peak(self) -> AlignmentResult:
        """Find the onset coherently, unless the symbols at `known_peak` show a CFO."""
        assert self.known_peak
        (position, index, phase, is_conjugated, _), period = self.known_peak, len(self.symbol_indices)
        cursor = position * self.sps + phase
        at_peak = Alignment(index % period, cursor, (len(self.signal) - cursor) // self.sps, True, is_conjugated)
        return self._correlate(_NEAR_MAX_LAG, int(self._build_result(at_peak).have_cfo))

    def _correlate(self, max_lag: int, differential_lag: int) -> AlignmentResult:
        signal, reference = self.signal, self.constellation.points[self.symbol_indices]
        if differential_lag:
            signal = DifferentialStage(signal, differential_lag * self.sps)
            reference = compute_lag_products(reference, differential_lag)
        return self._build_result(self._find_alignment(signal, reference, max_lag))

    def _search_lags(self, max_lag: int) -> AlignmentResult:
        """Correlate coherently; then differentially, if that fails or detects a CFO."""
        result, last_error = None, NoLockError()
        for lag in (0, *_DIFFERENTIAL_LAGS) if self.signal.is_complex else (0,):
            try:
                result = self._correlate(max_lag, lag)
            except NoLockError as error:
                last_error = error
                continue
            if lag or not result.have_cfo:
                break
        if result is None:
            raise last_error
        return result

    def _find_alignment(self, signal: Signal, reference: Array, max_lag: int) -> Alignment:
        symbol_count, active_start = len(signal) // self.sps, self.active_start // self.sps
        conjugations = (False, True)[: 1 + self.constellation.is_complex]
        # The default training length depends on whether the reference repeats, which is unknown: try the shorter first.
        single_length, periodic_length = (
            self.training_length or max(int(_DEFAULT_TRAINING_FRACTION * count), MIN_TRAINING_LENGTH)
            for count in (min(symbol_count, len(reference)), symbol_count)
        )
        find = partial(
            find_alignment,
            signal,
            reference,
            self.sps,
            active_start=active_start,
            max_lag=max_lag,
            conjugations=conjugations,
            known_peak=self.known_peak,
        )
        if single_length < min(periodic_length, MAX_CORRELATION_LENGTH) and not self.is_periodic:
            with contextlib.suppress(NoLockError):
                return find(single_length)
        return find(periodic_length)

    def _build_result(self, alignment: Alignment) -> AlignmentResult:
        """Select the training symbols at `alignment`, and read the samples of the first of them."""
        sps, cursor = self.sps, alignment.cursor
        if self.period:
            count, period_stop = -(-(len(self.signal) - cursor) // sps), self.period - alignment.start % self.period
            is_periodic = self.is_periodic or self._is_active_after(cursor, period_stop)
            count = count if is_periodic else min(count, period_stop)
            alignment = replace(alignment, symbol_count=count, is_periodic=is_periodic)
        length = resolve_training_length(self.training_length, alignment.symbol_count, "the reference matches")
        symbol_indices = read_cyclic(self.symbol_indices, alignment.start, length)
        points = self.constellation.points.conj() if alignment.is_conjugated else self.constellation.points
        tx_symbols, have_cfo = points[symbol_indices[:EVALUATION_LENGTH]], False
        rx_samples = self.signal.read(cursor, cursor + len(tx_symbols) * sps)[::sps]
        products = (rx_samples - rx_samples.mean()) * np.conj(tx_symbols - tx_symbols.mean())
        if self.signal.is_complex:
            tone = np.exp(2j * np.pi * find_strongest_tone(products)[0] * np.arange(len(products)))
            derotation = np.conj(tone * np.exp(1j * np.angle(uniform_filter1d(products * tone.conj(), _PHASE_WINDOW))))
            have_cfo = abs(products.sum()) < _MIN_COHERENCE * abs(products @ derotation)
            rx_samples, products = rx_samples * derotation, products * derotation
        return AlignmentResult(alignment, symbol_indices, rx_samples, complex(products.mean()), bool(have_cfo))

    def _is_active_after(self, cursor: int, symbol_count: int) -> bool:
        """Return whether the signal keeps over half its power after `symbol_count` symbols from the sample `cursor`."""
        length, stop = EVALUATION_LENGTH * self.sps, cursor + symbol_count * self.sps
        before, after = self.signal[cursor : min(stop, cursor + length)], self.signal[stop : stop + length]
        return len(after) >= MIN_TRAINING_LENGTH * self.sps and bool(after.var() > before.var() / 2)
