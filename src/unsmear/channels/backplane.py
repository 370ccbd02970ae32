"""A lossy copper backplane channel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unsmear.channels.fir import FIRChannel
from unsmear.core import validation
from unsmear.modulation.constellation import Constellation

_OVERSAMPLING = 16  # Grid points per output sample: the resolution with which the pulse's peak is located.
_FFT_SPAN = 512  # Symbols of the pulse response that are computed; long, to limit time aliasing.
_TAIL_SPAN = 40  # Symbols kept after the peak or the last reflection. Trades tap count against truncation error.
_MAX_REFLECTION_DELAY = _FFT_SPAN // 2  # Symbols. The tail must fit within the computed response.
_MAX_SPS = 64  # Bounds the FFT size.
_MAX_LOSS_DB = 80  # A sanity limit on `loss_db`.
_DB_PER_NEPER = 8.686  # 20 / ln 10.


class Backplane(FIRChannel):
    """Rectangular pulses over a line with insertion loss `loss_db` at Nyquist, half skin effect and half dielectric.

    The line is minimum-phase. Each of `reflections` is (delay in symbols, amplitude). The sampling phase is the peak
    of the pulse response. See `FIRChannel` for the other keywords.
    """

    def __init__(
        self,
        constellation: Constellation | str,
        *,
        snr_db: float,
        loss_db: float = 15.0,
        reflections: Sequence[tuple[float, float]] = ((7.3, 0.08), (19.6, -0.05)),
        sps: int = 1,
        **options: Any,
    ) -> None:
        sps, loss_nepers = (
            validation.validate_integer(sps, "sps", 1, _MAX_SPS),
            validation.validate_float(loss_db, "loss_db", 0, _MAX_LOSS_DB) / _DB_PER_NEPER,
        )
        fft_size, symbol_period = _FFT_SPAN * _OVERSAMPLING * sps, _OVERSAMPLING * sps
        frequencies = np.fft.rfftfreq(fft_size, 1 / symbol_period)
        cepstrum = np.fft.irfft(-loss_nepers * (np.sqrt(2 * frequencies) + 2 * frequencies) / 2)
        # Folding the cepstrum gives the minimum-phase response.
        cepstrum[1 : fft_size // 2] *= 2
        cepstrum[fft_size // 2 + 1 :] = 0
        valid_reflections = [
            (validation.validate_float(delay, "a reflection's delay", 0, _MAX_REFLECTION_DELAY), gain)
            for delay, gain in reflections
        ]
        multipath_response = 1 + sum(
            gain * np.exp(-2j * np.pi * frequencies * delay) for delay, gain in valid_reflections
        )
        pulse = np.fft.irfft(
            np.exp(np.fft.rfft(cepstrum)) * multipath_response * np.fft.rfft(np.ones(symbol_period), fft_size)
        )
        peak_index = int(pulse.argmax())
        stop = peak_index + round(
            (max((delay for delay, _ in valid_reflections), default=0) + _TAIL_SPAN) * symbol_period
        )
        super().__init__(
            constellation, pulse[peak_index % _OVERSAMPLING : stop : _OVERSAMPLING], snr_db=snr_db, sps=sps, **options
        )
