"""Creation and fitting of the equalizer that the caller specified."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.equalizers.automatic import FamilyCandidate, search_families
from unsmear.equalizers.base import Equalizer
from unsmear.equalizers.table import parse_equalizer
from unsmear.modulation.constellation import Constellation

MAX_UNLABELED_SYMBOLS = 2**18  # Payload symbols passed to a fit, which bounds its memory and run time.


@dataclass(frozen=True)
class EqualizerSpec:
    """The requested equalizer. `compare` fits every family, and `max_cost` limits the automatic search."""

    equalizer: Equalizer[Any] | str
    constellation: Constellation
    threads: int | None
    max_cost: int | None = None
    compare: bool = False

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.equalizer, str) and self.equalizer.strip().lower() == "auto"


def fit_equalizer(
    spec: EqualizerSpec, sps: int, training_samples: Array, symbol_indices: Array | None, payload: Array
) -> Equalizer[Any]:
    """Return the equalizer of `fit_with_candidates`."""
    return fit_with_candidates(spec, sps, training_samples, symbol_indices, payload)[0]


def fit_with_candidates(
    spec: EqualizerSpec, sps: int, training_samples: Array, symbol_indices: Array | None, payload: Array
) -> tuple[Equalizer[Any], list[FamilyCandidate]]:
    """Return the fitted equalizer, and the candidates of the automatic search (none if `spec` names a family).

    `symbol_indices` has an index or UNKNOWN_SYMBOL for each symbol of `training_samples`, or is None for blind
    training. `payload` is further samples, without known symbols.
    """
    logging.getLogger("unsmear").info("training blind" if symbol_indices is None else "selecting a model")
    equalizer, masked_indices = spec.equalizer, None if symbol_indices is None else np.ma.masked_less(symbol_indices, 0)
    if spec.is_automatic:
        has_more_samples = len(training_samples) + len(payload) >= MAX_UNLABELED_SYMBOLS * sps
        options: dict[str, Any] = {"max_cost": spec.max_cost, "fit_all": spec.compare, "threads": spec.threads}
        candidates = search_families(
            spec.constellation,
            sps,
            training_samples,
            masked_indices,
            payload,
            has_more_samples=has_more_samples,
            **options,
        )
        return next(candidate.equalizer for candidate in candidates if candidate.is_selected), candidates
    if isinstance(equalizer, str):
        equalizer = parse_equalizer(equalizer, spec.constellation, sps, spec.threads)
    return equalizer.fit(training_samples, masked_indices, unlabelled=payload), []
