"""Blind acquisition: timing from the envelope's line at the symbol rate, and CFO from a power of the symbols."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d

from unsmear.core.arrays import Array
from unsmear.dsp.signals import Signal, ToneCancellerStage
from unsmear.dsp.tones import find_strongest_tone
from unsmear.models.constant_modulus import equalize_with_cma
from unsmear.modulation.constellation import Constellation
from unsmear.sync.acquisition import Lock
from unsmear.sync.acquisition_filter import HALF_SPAN, AcquisitionFilter, estimate_impulse_response
from unsmear.sync.activity_detection import MIN_WINDOW_LENGTH
from unsmear.sync.band_selection import estimate_cfo_from_spectrum
from unsmear.sync.cfo_estimation import remove_modulation
from unsmear.sync.lock_detector import (
    ACQUISITION_THRESHOLD,
    compute_noise_cost,
    compute_stationary_cost,
    compute_uniform_phase_cost,
)
from unsmear.sync.synchronizer import MAX_CLOCK_OFFSET, Synchronizer
from unsmear.sync.track import MAX_FIT_LENGTH
from unsmear.sync.trajectory import SyncState, synchronize_samples

MAX_OPEN_EYE_ERRORS = 0.02  # The symbol error probability up to which decisions are as good as known symbols.
_MIN_CMA_LENGTH = 1024  # Symbols. With fewer, CMA can fit no filter long enough to matter.
_CLOCK_EVIDENCE = 4.0  # In log-likelihood, for a symbol rate other than nominal. The loop finds a small offset.
_MIN_TONE_FRACTION = 0.2  # Of the power. A weaker tone does not prevent acquisition, and the model cancels it.
_TONE_WINDOW = 1024  # Symbols over which a tone is averaged. The notch then takes a thousandth of the signal's power.
_SIGNAL_FRACTIONS = 0.3, 0.99  # Limits on the first estimate of the signal's fraction of the power.
_COHERENT_SNR = 30.0  # The carrier line is summed until its SNR is this, which gives its phase to 0.13 radians.
_MIN_DEVIATION = 1e-5  # Of a normalized signal: less is rounding error on a constant.
_RESPONSE_HALF_SPAN = 8  # Symbols of the channel's response, which resolve its edges to about 0.06 of the symbol rate.
_MIN_EDGE_OVERLAP = 2e-3  # A tenth of that of a roll-off of 0.2. With less, the channel has no edges to go by.
_SAME_FREQUENCY = 0.03  # Radians per symbol: the error of a CFO that is measured at the end of a segment.
_BURST_DEVIATIONS = 5.0  # Standard deviations by which part of a window stands out, if only that part is signal.
_ANCHOR_WINDOW = 65  # Symbols over which evidence is averaged to find a symbol that is surely in lock.


def acquire_blind(
    signal: Signal,
    constellation: Constellation,
    position: float,
    period: float,
    symbol_count: int,
    previous: AcquisitionFilter | None = None,
) -> tuple[Lock, float] | None:
    """Return a lock within `symbol_count` symbols from the sample `position`, and its evidence per symbol; or None.

    `period` is the nominal samples per symbol. The `previous` segment's filter is tried first.
    """
    best: tuple[Lock, float] | None = None
    for candidate in _iter_candidates(signal, constellation, SyncState(position, period), symbol_count, previous):
        result = _verify_lock(candidate.converge(symbol_count), symbol_count)
        if result and (best is None or result[1] > best[1]):
            best = result
        if best and (
            best[0].synchronizer.symbol_error_probability < MAX_OPEN_EYE_ERRORS or symbol_count < _MIN_CMA_LENGTH
        ):
            break
    return best


def resolve_cfo_alias(lock: Lock, previous_frequency: float | None = None) -> Lock:
    """Return `lock` with the CFO that centers the channel's band edges, among those that decisions cannot tell apart.

    A CFO of one symmetry per symbol gives an equally open eye, and wrong symbols. The two edges of the channel's
    response H overlap where |H(f) H(f - baud)| peaks, which a tilt or an adjacent channel hardly moves. An alias at
    the last segment's `previous_frequency` is taken without that test.
    """
    synchronizer, order = lock.synchronizer, len(lock.synchronizer.constellation.symmetries)
    if not synchronizer.signal.is_complex or synchronizer.filter.sps == 1:
        return lock
    count, spacing = min(lock.length, MAX_FIT_LENGTH), 2 * math.pi / order
    if previous_frequency is not None:
        shift = spacing * round((previous_frequency - lock.state.frequency) / spacing)
        if abs(lock.state.frequency + shift - previous_frequency) < _SAME_FREQUENCY:
            return _shift_frequency(lock, shift, count)
    block = lock.track_window(count)
    rows = synchronize_samples(synchronizer.signal, block.trajectory, 0, count, 2).reshape(-1, 2)
    taps = estimate_impulse_response(rows, block.smoothed.decisions[:count].astype(complex), _RESPONSE_HALF_SPAN)[0]
    upper, lower = np.abs(fft.fft(taps.ravel(), 8 * _RESPONSE_HALF_SPAN)).reshape(2, -1)
    overlap = (upper * lower) ** 2 / np.mean(upper**2 + lower**2) ** 2
    resultant = -np.mean(overlap * np.exp(2j * np.pi * np.arange(len(overlap)) / len(overlap)))
    shift = spacing * round(float(np.angle(resultant)) / spacing)
    return lock if abs(resultant) < _MIN_EDGE_OVERLAP else _shift_frequency(lock, shift, count)


def _shift_frequency(lock: Lock, shift: float, count: int) -> Lock:
    """Return `lock` with its CFO raised by `shift` radians per symbol, refitted on `count` symbols."""
    if not shift:
        return lock
    synchronizer = lock.synchronizer
    times = np.arange(len(synchronizer.filter.taps)) / 2 - HALF_SPAN
    shifted = replace(synchronizer.filter, taps=synchronizer.filter.taps * np.exp(1j * shift * times), bias=0j)
    state = replace(lock.state, frequency=lock.state.frequency + shift)
    return replace(lock, synchronizer=replace(synchronizer, filter=shifted), state=state).converge(count)


def _iter_candidates(
    signal: Signal, constellation: Constellation, nominal: SyncState, count: int, previous: AcquisitionFilter | None
) -> Iterator[Lock]:
    """Yield rough locks, the likeliest and cheapest first."""
    matched = AcquisitionFilter.create_matched(1 if nominal.period == 1 else 2, signal.is_complex)
    for source in _iter_sources(signal, nominal, count):
        samples, state = synchronize_samples(source, nominal, 0, count, matched.sps), nominal
        if samples.std() < _MIN_DEVIATION:
            return
        if signal.is_complex and matched.sps > 1:
            state = replace(state, frequency=2 * math.pi * estimate_cfo_from_spectrum(samples))
        filters = [matched] if previous is None else [previous, matched]
        for initial_filter in filters:
            yield (lock := _estimate_lock(Synchronizer(source, constellation, initial_filter), state, count))
        if count >= _MIN_CMA_LENGTH:
            timed = replace(lock.state, frequency=state.frequency)
            yield _estimate_lock(_fit_cma(lock.synchronizer, timed, min(count, 4 * MAX_FIT_LENGTH)), timed, count)


def _iter_sources(signal: Signal, nominal: SyncState, count: int) -> Iterator[Signal]:
    """Yield `signal`; then `signal` without its strongest tone, if that holds much of the power in the window."""
    yield signal
    start = round(nominal.position)

    def find_tone(symbol_count: int) -> tuple[float, float]:
        samples = signal[start : start + round(symbol_count * nominal.period)]
        frequency, strength = find_strongest_tone(samples if signal.is_complex else samples - samples.mean())
        return frequency, strength / len(samples) * (2 - signal.is_complex)

    if find_tone(min(count, _TONE_WINDOW))[1] > _MIN_TONE_FRACTION:
        yield ToneCancellerStage(signal, find_tone(MAX_FIT_LENGTH)[0], round(_TONE_WINDOW * nominal.period / 2))


def _fit_cma(synchronizer: Synchronizer, state: SyncState, count: int) -> Synchronizer:
    """Return `synchronizer` with the filter of least kurtosis, which needs no carrier lock."""
    samples, sps = synchronizer.read_samples(state, 0, count), synchronizer.filter.sps
    # A real constellation with a rotating carrier has a constant modulus only as a complex one.
    constellation = Constellation.named("qpsk") if synchronizer.signal.is_complex else synchronizer.constellation
    outputs = equalize_with_cma(constellation, sps, samples[HALF_SPAN * sps :])[:count]
    return replace(synchronizer, filter=synchronizer.filter.refit(samples, outputs))


def _estimate_lock(synchronizer: Synchronizer, state: SyncState, count: int) -> Lock:
    """Return feed-forward estimates of timing, gain, offset, noise and carrier, near `state`."""
    constellation, is_complex, initial_filter = (
        synchronizer.constellation,
        synchronizer.signal.is_complex,
        synchronizer.filter,
    )

    def compute_outputs(state: SyncState) -> Array:
        return initial_filter.filter_samples(synchronizer.read_samples(state, 0, count))

    if initial_filter.sps > 1:
        state = _estimate_timing(compute_outputs(state), state)
    outputs, points = compute_outputs(state)[:: initial_filter.sps], constellation.points
    # The midrange, unlike the mean, does not depend on how often each level is sent.
    center = 0.0 if is_complex else float(np.quantile(outputs, [0.03, 0.97]).mean())
    midrange = 0.0 if is_complex else (points.min() + points.max()) / 2
    outputs, points = outputs - center, points - midrange
    fraction = _estimate_signal_fraction(outputs, points, constellation.probabilities)
    power = float(constellation.compute_mean(np.abs(points) ** 2))
    gain = math.sqrt(float(power / (fraction * np.mean(np.abs(outputs) ** 2) + 1e-30)))
    if is_complex:
        state = _estimate_carrier(outputs * (gain * math.sqrt(fraction)), constellation, state)
    scaled = replace(
        initial_filter,
        taps=initial_filter.taps * gain,
        bias=midrange - gain * center,
        noise_power=power * (1 / fraction - 1),
    )
    return Lock(replace(synchronizer, filter=scaled), state, count)


def _estimate_timing(filtered: Array, state: SyncState) -> SyncState:
    """Return `state` moved to the peaks of the envelope of `filtered`, which has 2 samples per symbol."""
    count = len(filtered) // 2
    spectrum = fft.fft(filtered[: 2 * count] - filtered.mean())
    envelope = np.abs(fft.ifft(np.insert(spectrum, count, np.zeros(2 * count, spectrum.dtype))))
    line = envelope.reshape(count, 4) @ np.array([1, -1j, -1, 1j])
    clock_offset, strength = find_strongest_tone(line, MAX_CLOCK_OFFSET)
    if strength < abs(line.sum()) ** 2 / (np.vdot(line, line).real + 1e-30) + _CLOCK_EVIDENCE:
        clock_offset = 0.0
    delay = -float(np.angle(line @ np.exp(-2j * np.pi * clock_offset * np.arange(count)))) / (2 * math.pi)
    period = state.period / (1 + clock_offset)
    return replace(state, position=state.position + delay * period, period=period)


def _estimate_signal_fraction(outputs: Array, points: Array, probabilities: Array) -> float:
    """Return the fraction of the power of `outputs` that is not Gaussian noise, by the M2M4 method."""

    def compute_excess(values: Array, weights: Array | None) -> float:
        second, fourth = (np.average(np.abs(values).astype(float) ** order, weights=weights) for order in (2, 4))
        return (2 if np.iscomplexobj(outputs) else 3) - float(fourth / (second**2 + 1e-300))

    ratio = compute_excess(outputs, None) / (compute_excess(points, probabilities) or 1e-9)
    return float(np.clip(math.sqrt(max(ratio, 0)), *_SIGNAL_FRACTIONS))


def _estimate_carrier(outputs: Array, constellation: Constellation, state: SyncState) -> SyncState:
    """Return `state` with the CFO and phase of the line that is left when the modulation is removed from `outputs`."""
    order, line = len(constellation.symmetries), remove_modulation(outputs, constellation)
    tone, strength = find_strongest_tone(line)
    count = int(np.clip(_COHERENT_SNR * len(line) / (strength + 1e-30), 16, len(line)))
    phase = float(np.angle(line[:count] @ np.exp(-2j * np.pi * tone * np.arange(count))))
    return replace(state, phase=state.phase + phase / order, frequency=state.frequency + 2 * math.pi * tone / order)


def _verify_lock(lock: Lock, count: int) -> tuple[Lock, float] | None:
    """Return `lock` moved to a symbol that is surely in lock, and its evidence per symbol; or None if it is chance."""
    synchronizer, block = lock.synchronizer, lock.track_window(count)
    outputs = block.causal.outputs[:count]  # These are predictions, so the loops cannot have fitted the noise.
    null_cost = compute_noise_cost(outputs if synchronizer.signal.is_complex else outputs.real)
    if synchronizer.constellation.is_complex:
        null_cost = min(
            null_cost, compute_uniform_phase_cost(outputs, synchronizer.constellation, synchronizer.demapper)
        )
    elif not synchronizer.signal.is_complex and synchronizer.filter.sps > 1:
        shifts = np.array([0.25, 0.5, 0.75])[:, None] * [lock.state.period, 0, 0, 0]
        between = [synchronizer.compute_outputs(block.trajectory + shift, count).real for shift in shifts]
        null_cost = min(null_cost, compute_stationary_cost(outputs.real, np.concatenate(between)))
    evidence = null_cost - float(synchronizer.compute_costs(block.causal)[:count].sum(dtype=float))
    # The search over timing and carrier is about `count` hypotheses, and each fitted value can gain about one.
    if evidence < ACQUISITION_THRESHOLD + math.log(count) + synchronizer.filter.parameter_count:
        return None
    if count > 2 * MIN_WINDOW_LENGTH:
        means = np.convolve(block.evidence, np.ones(MIN_WINDOW_LENGTH) / MIN_WINDOW_LENGTH, "valid")
        if means.max() > np.quantile(means, 0.25) + _BURST_DEVIATIONS * block.evidence.std() / MIN_WINDOW_LENGTH**0.5:
            state = SyncState.from_trajectory(block.trajectory, int(means.argmax()))
            burst = replace(lock, state=state, length=MIN_WINDOW_LENGTH).converge(MIN_WINDOW_LENGTH)
            if result := _verify_lock(burst, MIN_WINDOW_LENGTH):  # The rest of the window must not set the noise level.
                return result
    anchor = _ANCHOR_WINDOW + int(
        uniform_filter1d(block.evidence, _ANCHOR_WINDOW)[_ANCHOR_WINDOW : count // 2].argmax()
    )
    return replace(lock, state=SyncState.from_trajectory(block.trajectory, anchor)), evidence / count
