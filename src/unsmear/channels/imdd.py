"""An intensity modulation and direct detection (IM/DD) optical link, following the public imdd-task."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import constants, fft

from unsmear.channels.link import Link, generate_awgn
from unsmear.core.arrays import Array
from unsmear.dsp.pulses import compute_raised_cosine_spectrum
from unsmear.modulation.constellation import Constellation

_OVERSAMPLING = 3  # Samples per symbol in the fiber and the photodiode, as in imdd-task.


class IMDDLink(Link):
    """Root-raised-cosine pulses, a bias, chromatic dispersion, square-law detection, AWGN, and a matched filter.

    `levels` are the field amplitudes before `bias` is added. `baud` is in symbols per second, `wavelength` in nm,
    `dispersion` in ps/nm/km and `length` in km. `noise_db` is the noise power at three samples per symbol, relative
    to unit optical power. `rolloff` is the pulse's roll-off factor. The output has one sample per symbol, and
    filtering is circular over the block.
    """

    def __init__(
        self,
        *,
        levels: Sequence[float],
        bias: float,
        baud: float,
        wavelength: float,
        dispersion: float,
        length: float,
        noise_db: float = -20.0,
        rolloff: float = 0.2,
    ) -> None:
        self.constellation = Constellation.named(f"pam{len(levels)}")
        self.levels, self.bias, self.noise_db, self.rolloff = np.asarray(levels, float), bias, noise_db, rolloff
        # Dispersion shifts the phase at frequency f by π λ² D L f² / c: this factor times f², for f in cycles/symbol.
        self._dispersion_phase = (
            np.pi * (wavelength * 1e-9) ** 2 * (dispersion * 1e-6) * (length * 1e3) * baud**2 / constants.c
        )

    def _compute_rx_samples(self, tx_symbols: Array, rng: np.random.Generator) -> Array:
        frequencies = fft.fftfreq(len(tx_symbols) * _OVERSAMPLING, 1 / _OVERSAMPLING)
        pulse_spectrum = np.sqrt(compute_raised_cosine_spectrum(frequencies, self.rolloff))
        drive = fft.ifft(np.tile(fft.fft(self.levels[tx_symbols]), _OVERSAMPLING) * pulse_spectrum).real + self.bias
        field = fft.ifft(
            fft.fft(drive / np.sqrt(np.mean(drive**2))) * np.exp(1j * self._dispersion_phase * frequencies**2)
        )
        photocurrent = np.abs(field) ** 2
        photocurrent += generate_awgn(photocurrent, 10 ** (self.noise_db / 10), rng)
        rx_samples: Array = fft.ifft(fft.fft(photocurrent) * pulse_spectrum).real[::_OVERSAMPLING] * _OVERSAMPLING
        return rx_samples


LCD = partial(IMDDLink, levels=(-3, -1, 1, 3), bias=2.25, baud=112e9, wavelength=1270, dispersion=-5, length=4)
LCD.__doc__ = """An `IMDDLink` at 112 GBd in the O band, with low dispersion: `LCD(noise_db=-20)`."""
SSMF = partial(IMDDLink, levels=(0, 1, 2**0.5, 3**0.5), bias=0.25, baud=50e9, wavelength=1550, dispersion=-17, length=5)
SSMF.__doc__ = """An `IMDDLink` at 50 GBd in the C band over standard single-mode fiber: `SSMF(noise_db=-20)`."""
