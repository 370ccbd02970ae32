"""The Volterra equalizer."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from unsmear.core import validation
from unsmear.core.errors import InputError
from unsmear.equalizers.adaptive_filter import BLIND_RULES, AdaptiveFilterState, FilterEqualizer
from unsmear.equalizers.symbolwise import MAX_TAPS
from unsmear.models.regressors import Regressors, count_sample_parts
from unsmear.models.shortening import ShorteningFilter, fit_shortening_filter, fit_tap_window
from unsmear.models.training_set import TrainingSet
from unsmear.models.volterra import build_volterra_regressors, count_volterra_terms, fit_volterra, refit_linear_terms
from unsmear.modulation.constellation import Constellation

MAX_TERMS = 2048  # Regressors. The least-squares fit's time grows with their cube.
_DEFAULT_TAPS = (15, 7, 5)  # Samples in the first, second and third order: 78 terms for real samples.
# Samples in the second and third order of the dense candidate. Complex samples give more terms each, so use fewer.
_REAL_SIZES, _COMPLEX_SIZES, _SPLIT_COMPLEX_SIZES = (7, 5), (3, 5), (3, 3)


class VolterraEqualizer(FilterEqualizer):
    """A filter on samples and their products. `taps` gives the samples in the first, second and third order.

    An omitted order has no terms, so one number gives a linear filter. `taps=None` lets `fit` select the terms; without
    `fit`, it is (15, 7, 5). Complex constellations use the terms `y`, `y*`, `y y`, `y y*` and `y y y*`.
    `rule` is "lms", "nlms" or "rls". See `LinearEqualizer` for the other keywords.
    """

    kind = "volterra"
    automatic: ClassVar = {"taps": None}
    _taps: tuple[int, int, int] | None
    _adapts_constant = True  # Squared terms have a nonzero mean.

    def __init__(
        self,
        constellation: Constellation | str,
        *,
        taps: Sequence[int] | int | None = _DEFAULT_TAPS,
        feedback: int | None = 0,
        rule: str = "nlms",
        step: float | None = None,
        forgetting: float | None = None,
        delay: int | None = None,
        sps: int = 1,
        adapt: bool = False,
        normalize: bool = True,
        threads: int | None = None,
    ) -> None:
        super().__init__(constellation, feedback, rule, step, forgetting, delay, sps, adapt, normalize, threads)
        if self.rule in BLIND_RULES:
            raise InputError(
                f"{self.rule} needs a LinearEqualizer: products can have a constant modulus without signal"
            )
        self._taps = None if taps is None else _validate_taps(taps)
        self._check_term_count(part_count=1)

    @property
    def _default_taps(self) -> int:
        return (self._taps or _DEFAULT_TAPS)[0]

    def _check_term_count(self, part_count: int) -> None:
        """Raise `InputError` for too many terms. `part_count` is 2 for complex samples of a real constellation."""
        if self._taps is None:
            return
        linear, quadratic, cubic = (size * part_count for size in self._taps)
        term_count = linear + count_volterra_terms(quadratic, cubic, self.constellation.is_complex)
        if term_count > MAX_TERMS:
            qualifier = " of complex samples" if part_count == 2 else ""
            raise InputError(f"taps={self._taps} gives {term_count:,} terms{qualifier}, and the limit is {MAX_TERMS:,}")
        self._check_rls_size(term_count, self._feedback)

    def _least_squares(self, training: TrainingSet, memories: range) -> list[ShorteningFilter]:
        self._check_term_count(count_sample_parts(self.constellation, training.samples))
        linear, quadratic, cubic = self._taps or _DEFAULT_TAPS
        fits = []
        if self._taps is None and self._delay is None:
            fits.append(fit_shortening_filter(training, memories))
            features, memories = fits[0].filter.features, range(fits[0].memory, fits[0].memory + 1)
            if not features.has_products:
                return [refit_linear_terms(training, fits[0]), *fits]
            linear = max(features.tap_count, quadratic)
            sizes = _COMPLEX_SIZES if self.constellation.is_complex else _REAL_SIZES
            quadratic, cubic = _SPLIT_COMPLEX_SIZES if features.part_count == 2 else sizes
        fits.append(fit_volterra(training, fit_tap_window(training, linear, memories, self._delay), quadratic, cubic))
        # Products can lower the MSE and still add errors, because a cubic term also acts as a soft slicer.
        return [refit_linear_terms(training, fits[0]), *fits] if self.normalize else fits

    def _untrained(self, features: Regressors) -> AdaptiveFilterState:
        self._check_term_count(features.part_count)
        _, quadratic, cubic = self._taps or _DEFAULT_TAPS
        return super()._untrained(
            build_volterra_regressors(features, 0, quadratic, cubic, self.constellation.is_complex)
        )


def _validate_taps(taps: Sequence[int] | int) -> tuple[int, int, int]:
    """Return `taps` as the sizes of three orders, with zero for those omitted."""
    sizes = np.atleast_1d(np.array(taps, object)).tolist()
    if not 1 <= len(sizes) <= 3:
        raise InputError(f"taps must give the sizes of up to three orders, such as (15, 7, 5), not {taps!r}")
    linear = validation.validate_integer(sizes[0], "taps[0]", 1, MAX_TAPS)
    quadratic, cubic = (
        validation.validate_integer(size, "each of taps[1:]", 0, linear) for size in [*sizes, 0, 0][1:3]
    )
    return linear, quadratic, cubic
