"""Acquisition from known symbols: the delay and CFO at the peak of their cross-ambiguity function."""

import math
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from unsmear.core.arrays import Array
from unsmear.dsp.signals import Signal
from unsmear.dsp.tones import find_strongest_tone
from unsmear.modulation.constellation import Constellation
from unsmear.sync.acquisition import Lock
from unsmear.sync.acquisition_filter import AcquisitionFilter
from unsmear.sync.synchronizer import MAX_CLOCK_OFFSET, Synchronizer
from unsmear.sync.trajectory import SyncState, synchronize_samples

_PROBE_LENGTH = 256  # Symbols. Enough at -8 dB, and few enough that clock and carrier drift little within them.
_MAX_DELAY = 2  # Symbols by which the given position may be wrong, besides the clock's drift over the known symbols.
_MAX_DRIFT = 16  # Symbols. With more drift than this, a correlation has no peak.
_OVERSAMPLING = 4  # Delays tried per symbol. The filter absorbs the remaining eighth of a symbol.


def acquire_data_aided(
    signal: Signal,
    constellation: Constellation,
    position: float,
    period: float,
    known: Array,
    previous: AcquisitionFilter | None = None,
) -> Lock:
    """Return the lock on the points `known`, which begin near the sample `position` and are `period` samples apart.

    The fit starts from the `previous` segment's filter.
    """
    probe, sps = known[:_PROBE_LENGTH], 1 if period == 1 else _OVERSAMPLING
    max_delay = _MAX_DELAY + (0 if period == 1 else min(int(MAX_CLOCK_OFFSET * len(known)), _MAX_DRIFT))
    state = SyncState(round(position) if period == 1 else position, period)
    samples = synchronize_samples(signal, state, -max_delay, len(probe) + max_delay, sps)
    rows = sliding_window_view(samples, (len(probe) - 1) * sps + 1)[: 2 * max_delay * sps + 1, ::sps]
    if signal.is_complex:
        products = rows * probe.conj().astype(np.complex64)
        delay = int(np.abs(fft.fft(products, fft.next_fast_len(4 * len(probe)))).max(axis=1).argmax())
        frequency = 2 * math.pi * find_strongest_tone(products[delay])[0]
        phase = float(np.angle(products[delay] @ np.exp(-1j * frequency * np.arange(len(probe)))))
        state = replace(state, phase=phase, frequency=frequency, log_gain=-math.log(float(rows[delay].std()) + 1e-30))
    else:
        delay = int(np.abs(rows @ (probe - probe.mean())).argmax())
        state = replace(state, log_gain=-math.log(float(rows[delay].std()) + 1e-30), offset=float(rows[delay].mean()))
    state = replace(state, position=state.position + (delay / sps - max_delay) * period)
    synchronizer = Synchronizer(
        signal, constellation, previous or AcquisitionFilter.create_matched(min(sps, 2), signal.is_complex)
    )
    return Lock(synchronizer.refit(state, probe, 0.0, len(probe)), state, len(probe), known)
