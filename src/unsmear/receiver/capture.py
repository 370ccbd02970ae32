"""Validation of a capture and its rate, range and band arguments, which gives a baseband signal."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.errors import InputError
from unsmear.dsp.signals import CaptureSignal, Signal, WindowStage
from unsmear.dsp.sources import SampleSource
from unsmear.formats.reading import Capture
from unsmear.formats.source import Source
from unsmear.sync.band_selection import estimate_center_frequencies, select_band
from unsmear.sync.baud_estimation import MAX_SAMPLES, estimate_baud
from unsmear.sync.signal_level import find_active_range
from unsmear.sync.timing_band_edge import MAX_PPM

MAX_SPS = 100_000  # Samples per symbol. A larger value is most likely a unit error in rate or baud.
_MIN_BAND_SEARCH_SPS = 2  # Samples per symbol. Below this, the signal occupies the whole spectrum.
_RATE_RANGE = 1e-300, 1e300  # Hz. Any positive value that is safely inside the float64 range.
_INTEGER_SPS_TOLERANCE = 1e-9  # Relative. Absorbs the rounding error of rate / baud.
_MAX_SAMPLE_COUNT = 2**62  # Samples. Keeps start + count within int64.


@dataclass(frozen=True)
class BasebandSignal:
    """A `signal` with nominally `sps` samples per symbol. `baud` is in symbols per second, or None if unknown.

    `removed_offset` is the carrier frequency offset (CFO) removed automatically, or None if the caller selected the
    band. It is in cycles per symbol. `discontinuities` are the capture's.
    """

    signal: Signal
    sps: float
    baud: float | None
    removed_offset: float | None = None
    discontinuities: Sequence[int] = ()

    def list_band_candidates(self) -> list[BasebandSignal]:
        """Return the signal shifted to each candidate center frequency, the most likely first."""
        if self.removed_offset is None or not self.signal.is_complex or self.sps < _MIN_BAND_SEARCH_SPS:
            return [self]
        centers = estimate_center_frequencies(self.signal, self.sps)
        return [
            BasebandSignal(
                *select_band(self.signal, self.sps, center, None), self.baud, center * self.sps, self.discontinuities
            )
            if center
            else self
            for center in centers
        ]

    @property
    def nominal_sps(self) -> float:
        """The specified samples per symbol of the capture, before band selection."""
        return self.sps * (self.signal.to_capture_position(1) - self.signal.to_capture_position(0))

    @cached_property
    def conflicting_sps(self) -> float | None:
        """The capture's samples per symbol if a symbol clock is detected away from `nominal_sps`, else None."""
        start = find_active_range(self.signal, self.sps).start
        estimated_baud = estimate_baud(self.signal[start : start + MAX_SAMPLES])
        if estimated_baud is None or abs(estimated_baud * self.sps - 1) < MAX_PPM * 1e-6:
            return None
        return self.nominal_sps / (self.sps * estimated_baud)


def select_signal(
    samples: ArrayLike | Capture | Source | SampleSource,
    *,
    sps: float | None,
    default_sps: int,
    baud: float | None,
    rate: float | None,
    start: int,
    count: int | None,
    shift: float,
    bandwidth: float | None,
) -> BasebandSignal:
    """Return the selected range and band of `samples`. `equalize` documents the keywords.

    `default_sps` applies if neither `sps` nor `baud` is given.
    """
    if isinstance(samples, str | os.PathLike):
        raise InputError("samples must be numbers: for a file, pass us.read(path, name)")
    discontinuities: Sequence[int] = ()
    if isinstance(samples, Capture | Source):
        rate, discontinuities = samples.rate if rate is None else rate, samples.discontinuities
    source = samples.samples if isinstance(samples, Capture) else samples
    signal: Signal = CaptureSignal(
        source if isinstance(source, Source | SampleSource) else validation.validate_vector(source, "samples")
    )
    if not len(signal):
        raise InputError("samples is empty")
    rate = None if rate is None else validation.validate_float(rate, "rate", *_RATE_RANGE)
    if baud is not None:
        if sps is not None:
            raise InputError("give sps or baud, not both")
        if rate is None:
            raise InputError("baud needs the sample rate, which the capture's metadata lacks: give rate")
        sps = rate / validation.validate_float(baud, "baud", *_RATE_RANGE)
        sps = round(sps) if abs(sps - round(sps)) < _INTEGER_SPS_TOLERANCE * sps else sps
    name = "sps" if baud is None else "the samples per symbol (rate / baud)"
    sps = validation.validate_float(default_sps if sps is None else sps, name, 1, MAX_SPS)
    baud = rate and rate / sps

    start_index = validation.validate_integer(start, "start", 0, len(signal) - 1)
    if start_index or count is not None:
        signal = WindowStage(
            signal,
            start_index,
            None if count is None else start_index + validation.validate_integer(count, "count", 1, _MAX_SAMPLE_COUNT),
        )
    sample_rate, unit_suffix = rate or 1.0, "" if rate else " (in cycles per sample, since there is no rate)"
    shift = validation.validate_float(shift, f"shift{unit_suffix}", -sample_rate / 2, sample_rate / 2) / sample_rate
    if bandwidth is not None:
        bandwidth = (
            validation.validate_float(bandwidth, f"bandwidth{unit_suffix}", sample_rate / sps / 2, sample_rate)
            / sample_rate
        )
    if shift or bandwidth:
        return BasebandSignal(*select_band(signal, sps, shift, bandwidth), baud, None, discontinuities)
    return BasebandSignal(signal, sps, baud, 0.0, discontinuities)
