"""`Detection`: the hard and soft decisions that an equalizer returns."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from unsmear.core.arrays import Array
from unsmear.modulation import posteriors
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.posteriors import PosteriorBuffer

_MIN_DIVISOR = 1e-300  # Probability. Near the smallest normal float64; prevents division by zero.


class Detection:
    """Decisions on n consecutive symbols. Soft values are computed on first access.

    `symbols` (n,) indexes the points of `constellation`. `len` returns n, and `detection[start:stop]` is the
    `Detection` of those symbols. From `Equalizer.process` or `flush`, `lock_losses` holds each index in `symbols`
    before which the equalizer lost lock.
    """

    lock_losses: tuple[int, ...] = ()

    def __init__(
        self,
        constellation: Constellation,
        symbols: Array,
        compute_posterior: Callable[[], Array | PosteriorBuffer],
        prior: Array | None = None,
        equalized: Callable[[], Array | None] = lambda: None,
    ) -> None:
        """`compute_posterior` returns the (n, M) posterior, or a buffer that holds it, which saves a copy.

        `prior` is the LLRs that the posterior includes, and `equalized` returns a filter's outputs.
        """
        self.constellation, self.symbols = constellation, symbols
        self._compute_posterior, self._prior, self._compute_equalized = compute_posterior, prior, equalized

    @staticmethod
    def from_posterior(
        constellation: Constellation,
        posterior: Array | PosteriorBuffer,
        prior: Array | None,
        default_symbols: Array | None = None,
        equalized: Callable[[], Array | None] = lambda: None,
    ) -> Detection:
        """Return the MAP decisions from a `posterior` that excludes the `prior` LLRs. A buffer is modified in place.

        Symbols with no prior keep their decisions from `default_symbols`, if that is given.
        """
        buffer = _to_buffer(posterior)
        if prior is None:
            return Detection(constellation, buffer.decide_symbols(), lambda: buffer, None, equalized)
        costs = posteriors.compute_prior_costs(prior, constellation).astype(float)
        prior_indices = np.flatnonzero(prior.any(axis=1))
        rows = buffer.posterior.T
        probabilities = rows[:, prior_indices] * np.exp(costs.min(axis=0) - costs)[:, prior_indices]
        rows[:, prior_indices] = probabilities / (probabilities.sum(axis=0) + _MIN_DIVISOR)
        symbols = buffer.decide_symbols()
        symbols = symbols if default_symbols is None else np.where(prior.any(axis=1), symbols, default_symbols)
        return Detection(constellation, symbols, lambda: buffer, prior, equalized)

    @staticmethod
    def join(parts: Sequence[Detection], constellation: Constellation | None = None) -> Detection:
        """Return the concatenation of `parts`. `constellation` is required only if `parts` may be empty."""
        parts = tuple(parts)
        if len(parts) == 1:
            return parts[0]
        joined_constellation = parts[0].constellation if constellation is None else constellation

        def join_posteriors() -> PosteriorBuffer:
            buffer = PosteriorBuffer(len(joined_constellation), len(symbols))
            if parts:
                np.concatenate([part.posterior for part in parts], out=buffer.posterior)
            return buffer

        def join_equalized() -> Array | None:
            values = [part.equalized for part in parts if len(part) and part.equalized is not None]
            return np.concatenate(values) if values else None if len(symbols) else np.empty(0, np.float32)

        symbols = np.concatenate([np.empty(0, np.int32), *(part.symbols for part in parts)])
        prior = (
            np.concatenate([part.prior for part in parts]) if any(part._prior is not None for part in parts) else None
        )
        joined, start = Detection(joined_constellation, symbols, join_posteriors, prior, join_equalized), 0
        for part in parts:
            joined.lock_losses += tuple(start + index for index in part.lock_losses)
            start += len(part)
        return joined

    def __len__(self) -> int:
        return len(self.symbols)

    def __getitem__(self, span: slice) -> Detection:
        if not isinstance(span, slice):
            raise TypeError(f"a Detection takes a slice, not {type(span).__name__}; index its `symbols` or `llr`")

        def slice_equalized() -> Array | None:
            return None if self.equalized is None else self.equalized[span]

        prior = None if self._prior is None else self._prior[span]
        part = Detection(self.constellation, self.symbols[span], lambda: self.posterior[span], prior, slice_equalized)
        indices = range(len(self))[span]
        part.lock_losses = tuple(indices.index(index - 1) + 1 for index in self.lock_losses if index - 1 in indices)
        return part

    def __repr__(self) -> str:
        return f"<Detection of {len(self):,} {self.constellation.name} symbols>"

    def __getstate__(self) -> dict[str, object]:
        """Evaluate the lazy values, because closures cannot be pickled for transfer between processes."""
        return {
            "constellation": self.constellation,
            "symbols": self.symbols,
            "_buffer": self._buffer,
            "_prior": self._prior,
            "equalized": self.equalized,
            "lock_losses": self.lock_losses,
        }

    @cached_property
    def _buffer(self) -> PosteriorBuffer:
        buffer = _to_buffer(self._compute_posterior())
        self._compute_posterior = lambda: buffer  # Releases the inputs of the computation.
        return buffer

    @property
    def posterior(self) -> Array:
        """(n, M): the probability of each point."""
        return self._buffer.posterior

    @cached_property
    def equalized(self) -> Array | None:
        """(n,): the unbiased output of an FFE, DFE or Volterra equalizer, in constellation units; otherwise None."""
        return self._compute_equalized()

    @cached_property
    def bits(self) -> Array:
        """(n, bits per symbol): the bit labels of `symbols`."""
        return np.take(self.constellation.labels, self.symbols, axis=0)

    @cached_property
    def llr(self) -> Array:
        """(n, bits per symbol): ln P(0) / P(1), priors included."""
        return self._buffer.compute_llrs(self.constellation)

    @property
    def prior(self) -> Array:
        """(n, bits per symbol): the prior LLRs as used, clipped to ±20; zero where none was given."""
        shape = len(self), self.constellation.bits_per_symbol
        return np.zeros(shape, np.float32) if self._prior is None else self._prior

    @property
    def extrinsic(self) -> Array:
        """(n, bits per symbol): `llr` minus `prior`, the decoder's input in turbo equalization."""
        extrinsic: Array = self.llr - self.prior
        return extrinsic


def _to_buffer(posterior: Array | PosteriorBuffer) -> PosteriorBuffer:
    return posterior if isinstance(posterior, PosteriorBuffer) else PosteriorBuffer.from_posterior(posterior)
