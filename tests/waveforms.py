"""Simulated instrument captures, computed directly from the pulse shape, independently of the library's resampler."""

import numpy as np

import unsmear as us

PULSE_HALF_SPAN = 24  # Symbols on each side of the peak. The pulse is truncated here, where its tail is negligible.
PHASE_COUNT = 1024  # Pulse table entries per symbol, so that rounding moves a sample by at most 1/2048 symbol.


def compute_root_raised_cosine(t, rolloff):
    """Return the unit-energy root-raised-cosine pulse at times `t`, in symbols."""
    # Step off the removable singularities at t = 0 and |t| = 1 / (4 rolloff).
    t = np.where(np.abs(np.abs(4 * rolloff * t) - 1) < 1e-7, t + 1e-6, np.where(t == 0, 1e-9, t))
    numerator = np.sin(np.pi * t * (1 - rolloff)) + 4 * rolloff * t * np.cos(np.pi * t * (1 + rolloff))
    return numerator / (np.pi * t * (1 - (4 * rolloff * t) ** 2))


def shape_pulses(points, times, rolloff=0.25, echoes=((0, 1),)):
    """Return the pulse-shaped `points` at `times`, in symbols. `echoes` holds each path's (delay in symbols, gain)."""
    pulse_times = np.arange(-PULSE_HALF_SPAN * PHASE_COUNT, (PULSE_HALF_SPAN + 1) * PHASE_COUNT + 1) / PHASE_COUNT
    pulse = sum(gain * compute_root_raised_cosine(pulse_times - delay, rolloff) for delay, gain in echoes)
    pulse /= np.sqrt(np.sum(np.abs(pulse) ** 2) / PHASE_COUNT)
    symbol_index = np.floor(times).astype(int)
    phase = np.rint((times - symbol_index) * PHASE_COUNT).astype(int)
    padded = np.pad(points, 1)
    return sum(
        np.take(padded, symbol_index - lag + 1, mode="clip") * pulse[(lag + PULSE_HALF_SPAN) * PHASE_COUNT + phase]
        for lag in range(-PULSE_HALF_SPAN, PULSE_HALF_SPAN + 1)
    )


def generate_noise(signal, snr_db, sps, rng):
    """Return AWGN of the length and type of `signal`, for `snr_db` after the matched filter at unit signal power."""
    components = rng.normal(size=(2, len(signal))) * np.sqrt(sps * 10 ** (-snr_db / 10))
    return (components[0] + 1j * components[1]) / np.sqrt(2) if np.iscomplexobj(signal) else components[0]


def simulate_waveform(
    modulation,
    tx_symbols,
    sps,
    snr_db,
    *,
    ppm=0,
    delay=0.3,
    carrier=None,
    linewidth=0,
    jitter=0,
    seed=0,
    **pulse_options,
):
    """Return a noisy capture of `tx_symbols`, with a clock error of `ppm` and a `delay` in symbols.

    `carrier` (the CFO) and `linewidth` are in cycles per symbol. `jitter` is the peak sinusoidal jitter, in symbols.
    """
    rng, points = np.random.default_rng(seed + 1000), us.Constellation.named(modulation).points[tx_symbols]
    times = np.arange(int((len(tx_symbols) + delay) * sps / (1 + ppm * 1e-6))) * (1 + ppm * 1e-6) / sps - delay
    signal = shape_pulses(points, times + jitter * np.sin(2 * np.pi * times / 10_000), **pulse_options)
    if carrier is not None:
        phase_noise = np.cumsum(rng.normal(size=len(times))) * np.sqrt(2 * np.pi * linewidth / sps)
        signal = signal * np.exp(1j * (2 * np.pi * carrier * times + phase_noise + rng.uniform(0, 2 * np.pi)))
    return signal + generate_noise(signal, snr_db, sps, rng)


def generate_symbols(modulation, symbol_count, seed=0):
    return np.random.default_rng(seed).integers(len(us.Constellation.named(modulation)), size=symbol_count)


def simulate_bursts(
    modulation, preamble, burst_count, payload_length, sps, snr_db, *, offset=0.0, gain_db=6, ppm=0, echoes=None, seed=0
):
    """Return the samples, each burst's start sample, and each burst's symbols.

    Gap, timing, gain, phase and CFO (up to `offset` cycles per symbol) are random. The noise is stationary, and
    `snr_db` applies at the minimum gain. `echoes(rng)` draws each burst's multipath channel.
    """
    rng, points = np.random.default_rng(seed), us.Constellation.named(modulation).points
    segments, start_samples, frames = [], [], []
    for _ in range(burst_count):
        frames.append(np.concatenate([preamble, rng.integers(len(points), size=payload_length)]))
        gap = rng.uniform(20, 600)
        times = np.arange(int((gap + len(frames[-1]) + 8) * sps)) * (1 + ppm * 1e-6) / sps - gap
        signal = shape_pulses(points[frames[-1]], times, **({"echoes": echoes(rng)} if echoes else {}))
        rotation = np.exp(2j * np.pi * (rng.random() + offset * rng.uniform(-1, 1) * times))
        start_samples.append(sum(map(len, segments)) + gap * sps / (1 + ppm * 1e-6))
        segments.append(signal * (rotation if np.iscomplexobj(points) else 1) * 10 ** (rng.uniform(0, gain_db) / 20))
    samples = np.concatenate([*segments, np.zeros(int(300 * sps))])
    return samples + generate_noise(samples, snr_db, sps, rng), np.array(start_samples), frames


def run_receiver(samples, equalizer="trellis", **options):
    """Call `us.equalize` with one equalizer family, which spares synchronization tests the automatic search."""
    return us.equalize(samples, equalizer=equalizer, **options)
