"""An ISI channel: an FIR filter, a memoryless nonlinearity, and additive noise."""

from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from unsmear.channels.link import Link, generate_awgn
from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.dsp.pulses import design_raised_cosine
from unsmear.modulation.constellation import Constellation, resolve_constellation
from unsmear.modulation.priors import draw_independent_symbols

_MAX_PATTERN_COUNT = 2**20  # Symbol patterns that `means` enumerates, which bounds its memory.
_VARIANCE_SYMBOL_COUNT = 2**18  # Symbols simulated to estimate the output variance. Trades time against accuracy.
_PULSE_HALF_SPAN = 16  # Symbols on each side of a raised-cosine peak. Trades tap count against truncation ISI.
_MAX_SPS = 1024  # A sanity limit, which bounds the pulse's tap count.
_LEVEL_EPSILON = 1e-300  # Prevents division by zero for a constant output.


class FIRChannel(Link):
    """An ISI channel: y = c[0] v + c[1] v² + c[2] v³ + ... + noise, where v is the symbols filtered by `taps`.

    `polynomial` is c. `taps` has `sps` taps per symbol period, and the input is zero before the first symbol.
    `snr_db` is the ratio of the noiseless output's variance to the noise variance.

    `pulse` selects pulse shaping before `taps`: "rectangular", "rc" (raised cosine, a Nyquist pulse) or "rrc" (root
    raised cosine). The last two have the roll-off factor `rolloff`, and peak at their symbol's first sample.

    `noise_taps` is a noise coloring filter. `shot_noise` is the fraction of the noise variance that is proportional
    to a complex output's power, or to a real output minus its minimum. `carrier` is the carrier frequency offset
    (CFO), in cycles per symbol.
    """

    def __init__(
        self,
        constellation: Constellation | str,
        taps: ArrayLike = (1.0,),
        *,
        snr_db: float,
        polynomial: ArrayLike = (1.0,),
        sps: int = 1,
        pulse: str | None = None,
        rolloff: float = 0.35,
        noise_taps: ArrayLike = (1.0,),
        shot_noise: float = 0.0,
        carrier: float = 0.0,
    ) -> None:
        self.constellation, self.snr_db = resolve_constellation(constellation), snr_db
        self.taps, self.polynomial = (
            validation.validate_vector(taps, "taps"),
            validation.validate_vector(polynomial, "polynomial"),
        )
        self.sps = validation.validate_integer(sps, "sps", 1, _MAX_SPS)
        self.noise_taps = validation.validate_vector(noise_taps, "noise_taps")
        self.shot_noise = validation.validate_float(shot_noise, "shot_noise", 0, 1)
        self.carrier = validation.validate_float(carrier, "carrier", -0.5, 0.5)
        if not (self.taps.any() and self.polynomial.any() and self.noise_taps.any()):
            raise InputError("taps, polynomial and noise_taps must each have a nonzero value")
        self._pulse_delay, pulse_taps = 0, np.ones(1 if pulse is None else self.sps)
        if (
            pulse is not None
            and validation.validate_choice(pulse, "pulse", ("rectangular", "rc", "rrc")) != "rectangular"
        ):
            rolloff = validation.validate_float(rolloff, "rolloff", 0, 1)
            self._pulse_delay = _PULSE_HALF_SPAN * self.sps
            pulse_taps = design_raised_cosine(self.sps, rolloff, _PULSE_HALF_SPAN, pulse.lower() == "rrc")
        self.taps = np.convolve(pulse_taps, self.taps)

    @property
    def memory(self) -> int:
        """The channel memory: the number of previous symbols that affect a sample."""
        return (len(self.taps) - 1) // self.sps

    @property
    def means(self) -> Array:
        """The noiseless output for each symbol pattern, in the format of `TrellisEqualizer.from_channel`."""
        if len(self.constellation) ** (self.memory + 1) > _MAX_PATTERN_COUNT:
            raise InputError(f"this channel has more than {_MAX_PATTERN_COUNT:,} patterns")
        taps_by_lag = np.pad(self.taps, (0, -len(self.taps) % self.sps)).reshape(-1, self.sps)
        linear = np.zeros((1, self.sps))
        for taps in taps_by_lag[::-1]:
            linear = (linear[:, None] + np.outer(self.constellation.points, taps)).reshape(-1, self.sps)
        return self.distorted(linear if self.sps > 1 else linear[:, 0])

    @cached_property
    def variance(self) -> float:
        """The noise variance E |noise|². Exact for short channels without shaping; else from 2^18 seeded symbols."""
        if len(self.constellation) ** (self.memory + 1) <= _MAX_PATTERN_COUNT and not self.constellation.is_shaped:
            outputs = self.means
        else:
            count = _VARIANCE_SYMBOL_COUNT + self.memory
            tx_symbols = draw_independent_symbols(self.constellation, count, np.random.default_rng(0))
            outputs = self.noiseless(tx_symbols)[self.memory * self.sps :]
        return float(outputs.var() / 10 ** (self.snr_db / 10))

    def noiseless(self, sent: Array) -> Array:
        """Return the output for the symbol indices `sent`, without CFO or noise."""
        return self.distorted(self.filtered(sent, self.taps))

    def filtered(self, sent: Array, taps: Array) -> Array:
        """Return v for the symbol indices `sent`, using `taps` instead of the channel's taps."""
        upsampled = np.zeros(len(sent) * self.sps, self.constellation.points.dtype)
        upsampled[:: self.sps] = self.constellation.points[sent]
        return np.convolve(upsampled, taps)[self._pulse_delay : self._pulse_delay + len(upsampled)]

    def distorted(self, linear: Array) -> Array:
        """Return the memoryless `polynomial` evaluated at `linear`."""
        distorted: Array = np.polynomial.polynomial.polyval(linear, [0, *self.polynomial])
        return distorted

    def impaired(self, clean: Array, random: np.random.Generator) -> Array:
        """Return the samples `clean` with CFO and noise applied. `random` is the noise generator."""
        if self.carrier:
            clean = clean * np.exp(2j * np.pi * self.carrier / self.sps * np.arange(len(clean)))
        noise = np.convolve(
            generate_awgn(clean, self.variance, random), self.noise_taps / np.linalg.norm(self.noise_taps)
        )
        if self.shot_noise:
            level = np.abs(clean) ** 2 if np.iscomplexobj(clean) else clean - clean.min()
            noise[: len(clean)] *= np.sqrt(1 + self.shot_noise * (level / (level.mean() + _LEVEL_EPSILON) - 1))
        rx_samples: Array = clean + noise[: len(clean)]
        return rx_samples

    def _compute_rx_samples(self, tx_symbols: Array, rng: np.random.Generator) -> Array:
        return self.impaired(self.noiseless(tx_symbols), rng)


NMP = partial(FIRChannel, taps=(0.3482, 0.8704, 0.3482), polynomial=(1, -0.2))
NMP.__doc__ = """The non-minimum-phase nonlinear `FIRChannel` of Ni and Adalı: `NMP("pam4", snr_db=24)`."""
