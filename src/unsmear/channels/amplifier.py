"""A satellite or radio link with a saturating power amplifier (Saleh or Rapp model)."""

from functools import partial

import numpy as np
from scipy import fft

from unsmear.channels.link import Link, generate_awgn
from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.dsp.pulses import compute_raised_cosine_spectrum
from unsmear.modulation.constellation import Constellation, resolve_constellation

_OVERSAMPLING = 4  # Samples per symbol at the amplifier, to accommodate its spectral regrowth.
# Saleh's 1981 coefficients: AM/AM is proportional to r / (1 + β_a r²), and AM/PM is α_φ r² / (1 + β_φ r²) radians.
_SALEH_BETA_A, _SALEH_ALPHA_PHI, _SALEH_BETA_PHI = 1.1517, 4.0033, 9.1040


def apply_saleh_model(input_signal: Array) -> Array:
    """Return the output of a traveling-wave tube amplifier (TWTA) that saturates at an input amplitude of 1."""
    normalized_power = np.abs(input_signal) ** 2 / _SALEH_BETA_A
    output: Array = (
        2
        * input_signal
        / (1 + _SALEH_BETA_A * normalized_power)
        * np.exp(1j * _SALEH_ALPHA_PHI * normalized_power / (1 + _SALEH_BETA_PHI * normalized_power))
    )
    return output


def apply_rapp_model(input_signal: Array) -> Array:
    """Return the output of a solid-state power amplifier (SSPA) with saturation level 1 and Rapp smoothness 2."""
    output: Array = input_signal / (1 + np.abs(input_signal) ** 4) ** 0.25
    return output


class AmplifierLink(Link):
    """Root-raised-cosine pulse shaping, a "saleh" or "rapp" power `amplifier`, AWGN, and a matched filter.

    `backoff_db` is the input back-off from saturation. `snr_db` is measured after the matched filter, and `sps` is 1,
    2 or 4. `rolloff` is the pulse's roll-off factor. Filtering is circular over the block.
    """

    def __init__(
        self,
        constellation: Constellation | str,
        *,
        amplifier: str,
        snr_db: float,
        backoff_db: float = 6.0,
        rolloff: float = 0.25,
        sps: int = 1,
    ) -> None:
        self.constellation, self.snr_db, self.backoff_db = resolve_constellation(constellation), snr_db, backoff_db
        self.amplifier = validation.validate_choice(amplifier, "amplifier", ("saleh", "rapp"))
        self.rolloff = validation.validate_float(rolloff, "rolloff", 0, 1)
        self.sps = int(validation.validate_choice(str(sps), "sps", ("1", "2", "4")))

    def _compute_rx_samples(self, tx_symbols: Array, rng: np.random.Generator) -> Array:
        frequencies = fft.fftfreq(len(tx_symbols) * _OVERSAMPLING, 1 / _OVERSAMPLING)
        pulse_spectrum = np.sqrt(compute_raised_cosine_spectrum(frequencies, self.rolloff))
        shaped = (
            fft.ifft(np.tile(fft.fft(self.constellation.points[tx_symbols]), _OVERSAMPLING) * pulse_spectrum)
            * _OVERSAMPLING
        )
        output = (apply_saleh_model if self.amplifier == "saleh" else apply_rapp_model)(
            shaped * 10 ** (-self.backoff_db / 20)
        )
        output += generate_awgn(output, output.var() * _OVERSAMPLING / 10 ** (self.snr_db / 10), rng)
        rx_samples: Array = fft.ifft(fft.fft(output) * pulse_spectrum)[:: _OVERSAMPLING // self.sps]
        return rx_samples


Saleh = partial(AmplifierLink, amplifier="saleh")
Saleh.__doc__ = """An `AmplifierLink` with a traveling-wave tube amplifier (TWTA): `Saleh("apsk16", snr_db=18)`."""
Rapp = partial(AmplifierLink, amplifier="rapp")
Rapp.__doc__ = """An `AmplifierLink` with a solid-state power amplifier: `Rapp("qam16", snr_db=18, backoff_db=3)`."""
