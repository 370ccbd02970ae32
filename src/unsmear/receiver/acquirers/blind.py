"""Acquisition with no known symbols."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from unsmear.core.errors import InputError, NoLockError
from unsmear.core.threads import limit_fit_threads
from unsmear.dsp.signals import Signal, WindowStage
from unsmear.receiver.acquirers.base import Acquirer, Acquisition
from unsmear.receiver.config import ReceiverConfig
from unsmear.receiver.diagnostics import check_modulation, check_symbol_rate
from unsmear.sync.acquisition import Lock
from unsmear.sync.activity_detection import MIN_WINDOW_LENGTH, ActiveWindow, iter_active_windows
from unsmear.sync.baud_estimation import has_clock_line
from unsmear.sync.blind_acquisition import acquire_blind, resolve_cfo_alias
from unsmear.sync.data_aided_acquisition import acquire_data_aided
from unsmear.sync.track import MAX_FIT_LENGTH, Track
from unsmear.training.preparation import prepare_training

_LINEAR_SEARCH_LENGTH = 2**15  # Symbols of power without a linear lock, after which the eye is taken to be closed.
_EM_TRANSIENT_LENGTH = 16  # Symbols whose draws depend on the unknown initial state of the trellis.
_MAX_INTERRUPTION = 1024  # Symbols. After a longer gap, another transmitter may have an alias of the last CFO.
_MAX_COHERENT_GAP = 256  # Symbols over which the last carrier phase still predicts the next within a symmetry.


class BlindAcquirer(Acquirer):
    """Finds each transmission in `signal` by its structure: with a linear filter or, if none opens the eye, by EM."""

    def __init__(self, config: ReceiverConfig, signal: Signal) -> None:
        self._config, self._signal, self._search_start = config, signal, 0.0
        self._last_window: ActiveWindow | None = None
        self.failure = (
            f"no lock: the samples show no {config.constellation.name} symbols. Likely causes: the wrong modulation, "
            "samples per symbol or center frequency, an eye too closed to open blind, or no signal."
        )

    def acquire(self, previous: Track | None, search_stop: int) -> Acquisition | None:
        config, sps = self._config, self._config.baseband.sps
        if previous is None and (count := int(len(self._signal) / sps)) < MIN_WINDOW_LENGTH:
            raise InputError(f"too few symbols for blind acquisition: {count}, and {MIN_WINDOW_LENGTH} are required")
        min_position = -0.5 if previous is None else previous.state.position - previous.state.period / 2
        for lock in self._iter_locks(max(min_position, self._search_start), search_stop, previous):
            if (grown := lock.grow()) is None:
                continue
            self._search_start = lock.state.position
            is_near = lock.state.position - min_position < _MAX_INTERRUPTION * sps
            frequency = previous.state.frequency if previous and is_near else None
            lock = resolve_cfo_alias(grown, frequency).reach_back(min_position)
            if previous is None:
                check_symbol_rate(config, lock)
                check_modulation(config, lock)
            else:
                lock = _continue_rotation(lock, previous)
            return Acquisition(lock, sync={"unresolved": self._list_ambiguities()})
        return None

    def _iter_locks(self, start: float, search_stop: int, previous: Track | None) -> Iterator[Lock]:
        config, signal, sps = self._config, WindowStage(self._signal, 0, search_stop), self._config.baseband.sps
        start = max(math.ceil(start), 0)
        if previous and previous.resumption and previous.resumption.position > start:
            yield Lock(previous.synchronizer, previous.resumption, MIN_WINDOW_LENGTH)
        if previous is None or self.is_closed_eye:
            em_start = max(config.active_range.start, start)
            stop = round(em_start + _LINEAR_SEARCH_LENGTH * sps)
            yield from self.iter_linear_locks(WindowStage(signal, 0, stop), start, previous)
            if previous is None:
                check_symbol_rate(config, None)
                check_modulation(config, None, self._last_window)
            yield from self._iter_em_locks(em_start)
            start = stop - round(_LINEAR_SEARCH_LENGTH * sps / 2) if signal.count_samples(stop + 1) > stop else stop
        yield from self.iter_linear_locks(signal, start, previous)

    def iter_linear_locks(self, searched: Signal, start: float, previous: Track | None) -> Iterator[Lock]:
        """Yield the locks that a linear filter gives in the active windows of `searched`, from the sample `start`."""
        constellation, sps = self._config.constellation, self._config.baseband.sps
        last_filter = previous.synchronizer.filter if previous else None
        for window in iter_active_windows(searched, sps, start):
            if self._last_window is None or self._last_window.symbol_count < window.symbol_count <= MAX_FIT_LENGTH:
                self._last_window = window
            if result := acquire_blind(
                self._signal, constellation, window.position, sps, window.symbol_count, last_filter
            ):
                yield result[0]

    def _iter_em_locks(self, start: int) -> Iterator[Lock]:
        """Yield the lock that blind EM on a trellis gives, which needs a steady clock and carrier but no open eye."""
        config = self._config
        search = config.create_search_signal(config.periods[0])
        offset = round(start * search.sps / search.period)
        samples = search.signal[offset : offset + 2 * MAX_FIT_LENGTH * search.sps]
        if len(samples) < MIN_WINDOW_LENGTH * search.sps:
            return
        # Samples that are not Gaussian, yet have no symbol clock, are noise that EM could mistake for symbols.
        if search.sps > 1 and self._last_window and not has_clock_line(samples, search.sps):
            return
        try:
            with limit_fit_threads(config.equalizer_spec.threads):
                training = prepare_training(config.constellation, search.sps, samples, None, normalize=True)[0]
        except NoLockError, InputError:
            return
        skipped = max(-(training.cursor // search.sps), 0) + _EM_TRANSIENT_LENGTH
        cursor = offset + len(samples) - len(training.samples) + training.cursor + skipped * search.sps
        known = training.tx_symbols[skipped:]
        lock = acquire_data_aided(
            self._signal, config.constellation, search.to_source_position(cursor), search.period, known
        )
        if grown := lock.grow(max_count=len(known)):
            self.is_closed_eye = True
            yield replace(grown, known=known[:0])

    def _list_ambiguities(self) -> list[str]:
        config, is_complex = self._config, self._config.constellation.is_complex
        is_differential = config.line_code is not None and config.line_code.sign > 0
        ambiguities = [] if is_differential else ["rotation" if is_complex else "sign"]
        # At one sample per symbol, a CFO of one symmetry per symbol is invisible. For 8PSK that is a plausible CFO.
        is_cfo_ambiguous = config.baseband.sps == 1 and len(config.constellation.symmetries) > 4
        return ambiguities + ["mirroring"] * is_complex + ["carrier_offset"] * is_cfo_ambiguous


def _continue_rotation(lock: Lock, previous: Track) -> Lock:
    """Return `lock` under the symmetry that continues the `previous` track's sign and, over a short gap, phase."""
    state, last = lock.state, previous.state
    gap = (state.position - last.position) / last.period
    mismatch = np.vdot(previous.synchronizer.filter.taps, lock.synchronizer.filter.taps)
    if gap < _MAX_COHERENT_GAP:
        mismatch *= np.exp(-1j * (state.phase - last.phase - gap * last.frequency))
    return lock.rotate(max(lock.synchronizer.constellation.symmetries, key=lambda turn: (turn * mismatch).real))
