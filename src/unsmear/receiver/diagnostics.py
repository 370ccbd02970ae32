"""Diagnosis of wrong arguments that would otherwise give an unexplained failure, or a false lock and wrong metrics.

A PRBS decimated by two is the same PRBS. So it also matches at half or twice its rate, and as NRZ on a PAM4 capture.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from unsmear.core.errors import InputError, NoLockError
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.prbs import PRBS_NAMES, PrbsPattern
from unsmear.modulation.reference import ArrayReference, Reference
from unsmear.receiver.capture import BasebandSignal
from unsmear.receiver.config import ReceiverConfig
from unsmear.sync.acquisition import Lock
from unsmear.sync.activity_detection import ActiveWindow
from unsmear.sync.baud_estimation import estimate_baud, has_clock_line
from unsmear.sync.blind_acquisition import MAX_OPEN_EYE_ERRORS, acquire_blind
from unsmear.sync.reference_mapping import ReferenceSearch, SyncCandidate
from unsmear.sync.track import MAX_FIT_LENGTH

_MAX_NRZ_RESIDUAL = 0.1  # Fraction of the power. NRZ fitted to PAM4 leaves 0.2, the power of the second bit.
_MAX_PAM4_RESIDUAL = 1.5 * _MAX_NRZ_RESIDUAL  # Fraction of the power. PAM4 fitted to NRZ also leaves 0.2.
_MAX_DRIFT_FRACTION = 0.1  # Relative rate error. A clock further from the nominal rate belongs to another signal.
_OCTAVE_TOLERANCE = 0.01  # Octaves (0.7%) by which a ratio of rates may differ from a power of two.
_REAL_MODULATIONS = ("nrz", "pam4", "pam8")
_COMPLEX_MODULATIONS = ("bpsk", "qpsk", "8psk", "qam16", "apsk16", "qam32", "apsk32", "qam64")
_MIN_MODULATION_WINDOW = 512  # Symbols. Fewer may all be a header that uses only some of the points.
_MAX_MODULATION_WINDOW = 1000  # Symbols. Just too few for CMA, which would make nine acquisitions slow.
_MODULATION_EVIDENCE = 0.2  # In log-likelihood per symbol, for another modulation: a hundred over that window.


def check_reference_modulation(search: ReferenceSearch, candidate: SyncCandidate | None) -> None:
    """Raise `InputError` if the reference clearly matches better with another modulation.

    `candidate` is its match with the given modulation, or None if there was no lock.
    """
    reference, modulation_order = search.reference, len(search.constellation)
    if modulation_order == 2 and (
        candidate is None or (isinstance(reference, PrbsPattern) and candidate.residual_fraction > _MAX_NRZ_RESIDUAL)
    ):
        for name in ("qpsk", "qam16") if search.signal.is_complex else ("pam4", "pam8"):
            constellation = Constellation.named(name)
            if any(
                _is_better_fit(_measure_residual(search, bits, constellation), candidate)
                for bits in _reinterpret_as_bits(reference, constellation)
            ):
                raise InputError(f"the reference matches as bits of {name}, not two levels: give the modulation {name}")
    elif (
        isinstance(reference, PrbsPattern)
        and modulation_order == 4
        and candidate
        and candidate.residual_fraction > _MAX_PAM4_RESIDUAL
    ):
        nrz_pattern = PrbsPattern.from_name(reference.name.rstrip("q"))
        if _is_better_fit(_measure_residual(search, nrz_pattern, nrz_pattern.constellation), candidate):
            raise InputError(f"the capture has two levels, not four: give the reference {nrz_pattern.name}, as nrz")


def identify_prbs(config: ReceiverConfig, reference: PrbsPattern) -> str | None:
    """Return the name of the PRBS that best matches the start of the signal, or None if none locks."""
    signal = config.create_search_signal(config.periods[0])
    search = ReferenceSearch(signal.signal, signal.sps, signal.active_start, reference, config.constellation, None)
    constellation = config.constellation if config.constellation.is_complex or len(config.constellation) > 4 else None
    patterns = [
        PrbsPattern.from_name(name, constellation) for name in PRBS_NAMES if not (constellation and name.endswith("q"))
    ]
    residual, name = min(
        (_measure_residual(search, pattern, pattern.constellation), pattern.name) for pattern in patterns
    )
    return name if residual < math.inf else None


def _measure_residual(search: ReferenceSearch, reference: Reference, constellation: Constellation) -> float:
    """Return the fraction of the power that `reference` leaves unexplained, or infinity if there is no lock."""
    try:
        return replace(search, reference=reference, constellation=constellation).find_near_start().residual_fraction
    except NoLockError, InputError:
        return math.inf


def _is_better_fit(residual: float, candidate: SyncCandidate | None) -> bool:
    """Return whether a fit locked and, even with twice its `residual`, is significantly better than `candidate`."""
    return residual < math.inf and (candidate is None or candidate.is_worse_than(2 * residual))


def _reinterpret_as_bits(reference: Reference, constellation: Constellation) -> list[Reference]:
    """Return the ways to read the binary `reference` as the bit labels of `constellation`."""
    if isinstance(reference, PrbsPattern):
        return [
            replace(reference, constellation=constellation, is_inverted=is_inverted) for is_inverted in (False, True)
        ]
    return [
        ArrayReference(
            constellation.from_bits(reference.read(0, len(reference) - len(reference) % constellation.bits_per_symbol))
        )
    ]


def diagnose_symbol_rate(baseband: BasebandSignal, reference: Reference) -> Iterator[str]:
    """Yield a warning if a PRBS capture has a symbol clock at a power of two times the nominal rate.

    It is not an error, because duty-cycle distortion can also produce a spectral line at half the rate.
    """
    if isinstance(reference, PrbsPattern) and (detected_sps := baseband.conflicting_sps):
        nominal_sps = baseband.nominal_sps
        octaves = math.log2(detected_sps / nominal_sps)
        if round(octaves) and abs(octaves - round(octaves)) < _OCTAVE_TOLERANCE:
            yield (
                f"the symbol clock is at {detected_sps:.6g} samples per symbol, not {nominal_sps:.6g}, and a PRBS "
                "also matches at half or twice its rate: check sps or baud before using these metrics"
            )


def check_symbol_rate(config: ReceiverConfig, lock: Lock | None) -> None:
    """Raise `NoLockError` if the signal of a blind `lock` has no symbol clock at its rate, but has one at another.

    At half the true rate, every second symbol gives a perfect eye; at twice, the eye opens for every second symbol.
    """
    baseband = config.baseband
    if baseband.sps == 1:
        return
    if lock:
        track = lock.create_track(max_count=MAX_FIT_LENGTH)
        track.extend(MAX_FIT_LENGTH)
        samples = config.signal[max(round(lock.state.position), 0) : round(track.state.position)]
        if has_clock_line(samples, lock.state.period):
            return
        if (baud := estimate_baud(samples)) is None or abs(baud * lock.state.period - 1) < _OCTAVE_TOLERANCE:
            return
    if baseband.conflicting_sps:
        raise NoLockError("no lock: the symbol clock is at another rate. Likely causes: the wrong sps or baud.")


def check_modulation(config: ReceiverConfig, lock: Lock | None, window: ActiveWindow | None = None) -> None:
    """Raise `InputError` if a standard modulation explains the samples of `lock` or `window` far better, blind."""
    constellation, own_evidence = config.constellation, 0.0
    if lock:
        track = lock.create_track(max_count=MAX_FIT_LENGTH)
        window = ActiveWindow(lock.state.position, track.extend(MAX_FIT_LENGTH))
        used_count = len(np.unique(constellation.nearest(track.outputs.read(0, window.symbol_count))[8:-8]))
        if lock.synchronizer.symbol_error_probability < MAX_OPEN_EYE_ERRORS / 4 and 2 * used_count > len(constellation):
            return
    if window is None or window.symbol_count < _MIN_MODULATION_WINDOW:
        return
    position, count = (
        window.position + window.symbol_count // 4 * config.baseband.sps,
        min(3 * window.symbol_count // 4, _MAX_MODULATION_WINDOW),
    )
    if own := acquire_blind(config.signal, constellation, position, config.baseband.sps, count):
        own_evidence = own[1]
    evidence = {}
    for name in _COMPLEX_MODULATIONS if config.signal.is_complex else _REAL_MODULATIONS:
        result = acquire_blind(config.signal, Constellation.named(name), position, config.baseband.sps, count)
        if result and result[0].synchronizer.symbol_error_probability < MAX_OPEN_EYE_ERRORS:
            evidence[name] = result[1]
    if evidence and evidence[best := max(evidence, key=evidence.__getitem__)] > own_evidence + _MODULATION_EVIDENCE:
        raise InputError(f"the samples show {best}, not {constellation.name}: give the modulation {best}")


def diagnose_clock_drift(baseband: BasebandSignal) -> Iterator[str]:
    """Yield a warning if the symbol clock is near the nominal rate, but outside the range of timing recovery.

    A short preamble is still detected at a rate error at which the rest of its frame drifts out of alignment.
    """
    if (detected_sps := baseband.conflicting_sps) and abs(
        detected_sps / baseband.nominal_sps - 1
    ) < _MAX_DRIFT_FRACTION:
        yield (
            f"the symbol clock is at {detected_sps:.6g} samples per symbol, too far from {baseband.nominal_sps:.6g} "
            "for timing recovery: correct sps or baud"
        )
