"""Online channel order selection."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.models.mixture.finite_normal import FiniteNormalMixture
from unsmear.models.mixture.shrinkage import fit_mixture
from unsmear.models.patterns import MAX_PATTERNS, compute_max_memory
from unsmear.models.ppl import MIN_ROWS_PER_PARAMETER
from unsmear.modulation.constellation import Constellation, resolve_constellation

SAMPLES_PER_PARAMETER = 20  # The sample size for each order in the procedure of Ni and Adalı.
_DEFAULT_MAX_PATTERNS = 4096  # Bounds the time to score every order.
_DEFAULT_MAX_ORDER = 10  # Symbols: the same bound for binary constellations.
_SUFFICIENT_SAMPLES = 1500  # Enough to detect a tap 17 dB below the noise.
_STARTUP_ORDER = 5  # Symbols. A mixture of order L discards its first L samples, so a shorter one is used at first,
_STARTUP_SAMPLES_PER_ORDER = 10  # until that loss is about a tenth of the samples.
_MIN_PPL_MARGIN = 1  # Nats by which the best order must exceed all others, so that a near tie is not final.


class OrderSelector:
    """Data-aided estimation of the order L of a linear or nonlinear channel y[n] = f(x[n], ..., x[n - L]) + noise.

    `constellation` is a `Constellation` or its name. `max_order` defaults to what 4,096 patterns allow, at most 10.
    It stores running counts and sums, never samples. `samples_used` is the number of samples consumed.

    `rule="paper"` is the four-step procedure of Ni and Adalı: each order in turn gets 20 new samples per parameter,
    and the first decrease in OPPL ends the search. `rule="joint"` is an extension: every order is scored on the same
    samples, by the highest PPL of four models of the means (linear; plus its output squared; plus cubed; free).
    """

    def __init__(self, constellation: Constellation | str, rule: str = "joint", max_order: int | None = None) -> None:
        self.constellation = resolve_constellation(constellation)
        self.rule = validation.validate_choice(rule, "rule", ("joint", "paper"))
        modulation_order = len(self.constellation)
        if max_order is None:
            max_order = min(max(compute_max_memory(modulation_order, _DEFAULT_MAX_PATTERNS), 1), _DEFAULT_MAX_ORDER)
        self.max_order = validation.validate_integer(
            max_order, "max_order", 0, max(compute_max_memory(modulation_order, MAX_PATTERNS), 1)
        )
        self.samples_used = 0
        self._search = (_JointSearch if self.rule == "joint" else _StepwiseSearch)(self.constellation, self.max_order)

    def update(self, samples: ArrayLike, sent: ArrayLike) -> Self:
        """Consume the next `samples`, one per symbol of `sent`. The "paper" rule ignores them once `settled`."""
        chunk = validation.validate_samples(samples)
        self.samples_used += self._search.update(
            chunk, validation.validate_symbol_indices(sent, len(chunk), len(self.constellation))
        )
        return self

    @property
    def scores(self) -> Array:
        """By order from 0: the OPPL of each completed order ("paper"), or the PPL, -inf if undersampled ("joint")."""
        return np.array(self._search.scores)

    @property
    def order(self) -> int:
        """The order with the highest score so far."""
        return _find_best_order(self._search.scores)

    @property
    def settled(self) -> bool:
        """Whether the search has ended ("paper"), or one order leads with enough samples to test the next ("joint")."""
        return self._search.is_settled


def _find_best_order(scores: list[float]) -> int:
    return int(np.argmax(scores)) if scores else 0


def _mask_unknown(symbol_indices: Array) -> Array:
    return np.ma.masked_less(symbol_indices, 0) if (symbol_indices < 0).any() else symbol_indices


class _JointSearch:
    """Scores every order by marginalizing the table of one high-order mixture."""

    def __init__(self, constellation: Constellation, max_order: int) -> None:
        self._mixtures = [
            FiniteNormalMixture(constellation, order) for order in sorted({min(max_order, _STARTUP_ORDER), max_order})
        ]
        self._scores: list[float] | None = None

    def update(self, samples: Array, symbol_indices: Array) -> int:
        """Update every mixture, and return the number of samples consumed."""
        for mixture in self._mixtures:
            mixture.update(samples, _mask_unknown(symbol_indices))
        self._scores = None
        return len(samples)

    @property
    def scores(self) -> list[float]:
        if self._scores is None:
            longest = self._mixtures[-1]
            mixture = (
                longest
                if longest.table.total_count >= _STARTUP_SAMPLES_PER_ORDER * longest.memory
                else self._mixtures[0]
            )
            table, constellation = mixture.table, mixture.constellation
            self._scores = [
                fit_mixture(
                    table.marginalize_oldest_symbols(len(constellation) ** (order + 1)),
                    constellation,
                    use_volterra_terms=False,
                ).ppl
                if order <= mixture.memory and order + 2 <= table.total_count / MIN_ROWS_PER_PARAMETER
                else -np.inf
                for order in range(longest.memory + 1)
            ]
        return self._scores

    @property
    def is_settled(self) -> bool:
        scores, longest = self.scores, self._mixtures[-1]
        order = _find_best_order(scores)
        min_count = min(SAMPLES_PER_PARAMETER * (len(longest.constellation) ** (order + 2) + 1), _SUFFICIENT_SAMPLES)
        has_margin = all(
            score <= scores[order] - _MIN_PPL_MARGIN for other, score in enumerate(scores) if other != order
        )
        return longest.table.total_count >= min_count and has_margin


class _StepwiseSearch:
    """The procedure of Ni and Adalı: increase the order until the OPPL decreases."""

    def __init__(self, constellation: Constellation, max_order: int) -> None:
        self.scores: list[float] = []
        self.is_settled = False
        self._constellation, self._max_order = constellation, max_order
        self._symbol_history = np.empty(0, np.int32)
        self._active_mixtures = [FiniteNormalMixture(constellation, order) for order in range(min(max_order, 1) + 1)]
        self._known_count = 0  # Known symbols since the active mixtures were created.

    def update(self, samples: Array, symbol_indices: Array) -> int:
        """Advance the search, and return the number of samples consumed."""
        start = 0
        while start < len(samples) and not self.is_settled:
            mixture = self._active_mixtures[0]
            mixture.update(samples[:0], symbol_indices[:0])  # Sets its dtype, on which its parameter count depends.
            required_count = SAMPLES_PER_PARAMETER * mixture.parameters
            chunk = slice(start, min(start + required_count - self._known_count, len(samples)))
            for active_mixture in self._active_mixtures:
                active_mixture.update(samples[chunk], _mask_unknown(symbol_indices[chunk]))
            self._symbol_history = np.concatenate([self._symbol_history, symbol_indices[chunk]])[-self._max_order - 1 :]
            self._known_count, start = self._known_count + int((symbol_indices[chunk] >= 0).sum()), chunk.stop
            if self._known_count == required_count:
                self._complete_order(self._active_mixtures.pop(0))
        return start

    def _complete_order(self, mixture: FiniteNormalMixture) -> None:
        """Record the OPPL of `mixture`, then end the search or start the next order."""
        self.scores.append(mixture.oppl if mixture.table.total_count else -np.inf)
        order = mixture.memory
        self.is_settled = order == self._max_order or (order > 0 and self.scores[-1] < self.scores[-2])
        if not (self.is_settled or self._active_mixtures):
            # The preceding symbols complete the first sample's pattern. Their own samples are not used.
            history = _mask_unknown(self._symbol_history[-order - 1 :])
            next_mixture = FiniteNormalMixture(self._constellation, order + 1).update(np.zeros(len(history)), history)
            self._active_mixtures, self._known_count = [next_mixture], 0
