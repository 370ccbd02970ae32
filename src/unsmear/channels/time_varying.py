"""Time-varying channels: linear tap drift, and Rayleigh or Rician fading."""

import math

import numpy as np
from numpy.typing import ArrayLike

from unsmear.channels.fir import FIRChannel
from unsmear.channels.link import Link, generate_awgn
from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.modulation.constellation import Constellation, resolve_constellation

_MAX_DRIFT_SYMBOLS = 10**12  # A sanity limit on `symbols`.
_MAX_DOPPLER = 0.1  # Cycles per symbol. The model holds each gain constant over a symbol, so fading must be slow.
_MAX_K_FACTOR = 1e9  # A sanity limit, at which fading is negligible.
_SINUSOID_COUNT = 64  # Per path. Trades time against the accuracy of the Rayleigh distribution.
_SINUSOID_SUM_RMS = math.sqrt(_SINUSOID_COUNT)  # Of that many unit phasors with independent phases.
_KNOT_SPACING_CYCLES = 0.01  # Doppler cycles between computed gains. Trades time against interpolation error.
_DOPPLER_EPSILON = 1e-12  # Cycles per symbol, added to prevent division by zero.


class DriftingChannel(Link):
    """A `channel` whose taps drift linearly, by the fraction `drift` of their initial values per `symbols` symbols.

    Even taps increase and odd taps decrease, unless `drift` has one value per tap. The noise variance is constant.
    """

    def __init__(self, channel: FIRChannel, drift: ArrayLike = 0.2, symbols: int = 100_000) -> None:
        self.channel, self.constellation, self.sps = channel, channel.constellation, channel.sps
        rates = validation.validate_array(drift, "drift")
        if rates.size not in (1, len(channel.taps)):
            raise InputError(f"drift must be one number, or one for each of the {len(channel.taps)} taps")
        signs = (-1) ** np.arange(len(channel.taps)) if rates.size == 1 else 1
        self._tap_slopes = (
            channel.taps
            * rates.ravel()
            * signs
            / validation.validate_integer(symbols, "symbols", 1, _MAX_DRIFT_SYMBOLS)
        )

    def taps_at(self, symbol: float) -> Array:
        """Return the taps at the symbol index `symbol`."""
        taps: Array = self.channel.taps + symbol * self._tap_slopes
        return taps

    def _compute_rx_samples(self, tx_symbols: Array, rng: np.random.Generator) -> Array:
        channel, times = self.channel, np.arange(len(tx_symbols) * self.sps) / self.sps
        linear = channel.filtered(tx_symbols, channel.taps) + times * channel.filtered(tx_symbols, self._tap_slopes)
        return channel.impaired(channel.distorted(linear), rng)


class RayleighChannel(Link):
    """Symbol-spaced multipath with mean path `powers` and independent Rayleigh fading with Clarke's Doppler spectrum.

    `doppler` is the maximum Doppler shift, in cycles per symbol. `k_factor` is the first path's Rician K-factor: the
    ratio of line-of-sight to scattered power. `snr_db` is the mean SNR.
    """

    def __init__(
        self,
        constellation: Constellation | str,
        powers: ArrayLike = (1.0,),
        *,
        snr_db: float,
        doppler: float = 1e-5,
        k_factor: float = 0.0,
    ) -> None:
        self.constellation, self.snr_db = resolve_constellation(constellation), snr_db
        powers = validation.validate_vector(powers, "powers")
        if np.iscomplexobj(powers) or (powers < 0).any() or not powers.any():
            raise InputError("powers must be real and nonnegative, and at least one must be positive")
        self.powers = powers / powers.sum()
        self.doppler = validation.validate_float(doppler, "doppler", 0, _MAX_DOPPLER)
        self.k_factor = validation.validate_float(k_factor, "k_factor", 0, _MAX_K_FACTOR)

    def gains(self, count: int, random: np.random.Generator) -> Array:
        """Return gains of shape (paths, `count`): sums of 64 sinusoids, with arrival angles drawn from `random`."""
        knot_spacing = int(min(_KNOT_SPACING_CYCLES / (self.doppler + _DOPPLER_EPSILON), count) + 1)
        knots, gains = np.arange(0, count + knot_spacing, knot_spacing), np.empty((len(self.powers), count), complex)
        for gain in gains:
            doppler_shifts, phases = (
                self.doppler * np.cos(random.uniform(0, np.pi, _SINUSOID_COUNT)),
                random.uniform(0, 1, _SINUSOID_COUNT),
            )
            sinusoid_sum = sum(
                np.exp(2j * np.pi * (doppler_shift * knots + phase))
                for doppler_shift, phase in zip(doppler_shifts, phases, strict=True)
            )
            gain[:] = np.interp(np.arange(count), knots, sinusoid_sum) / _SINUSOID_SUM_RMS
        gains[0] = (gains[0] + math.sqrt(self.k_factor)) / math.sqrt(1 + self.k_factor)
        return np.asarray(gains * np.sqrt(self.powers)[:, None])

    def _compute_rx_samples(self, tx_symbols: Array, rng: np.random.Generator) -> Array:
        points, noiseless_samples = self.constellation.points[tx_symbols], np.zeros(len(tx_symbols), complex)
        for lag, gain in enumerate(self.gains(len(tx_symbols), rng)[: len(tx_symbols)]):
            noiseless_samples[lag:] += gain[lag:] * points[: len(tx_symbols) - lag]
        rx_samples: Array = noiseless_samples + generate_awgn(noiseless_samples, 10 ** (-self.snr_db / 10), rng)
        return rx_samples
