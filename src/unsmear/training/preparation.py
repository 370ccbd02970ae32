"""From raw samples and symbols to a training set: gain and DC normalization, CFO removal, and blind labeling."""

from dataclasses import replace

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.threads import limit_blas_threads
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.models.training_set import TrainingSet
from unsmear.modulation.constellation import Constellation
from unsmear.stream.normalization import Normalization
from unsmear.sync.cfo_estimation import estimate_cfo
from unsmear.training.blind_em import build_blind_training_set


@limit_blas_threads()
def prepare_training(
    constellation: Constellation, sps: int, samples: Array, symbol_indices: Array | None, normalize: bool
) -> tuple[TrainingSet, Normalization]:
    """Return the training set and the normalization applied to it. With no `symbol_indices`, blind EM supplies them."""
    scale = estimate_scale_and_cfo(constellation, sps, samples, symbol_indices) if normalize else Normalization()
    if symbol_indices is None:
        return build_blind_training_set(constellation, sps, samples, scale), scale
    return TrainingSet.from_samples(constellation, sps, samples, symbol_indices, scale), scale


def estimate_scale(sps: int, samples: Array, symbol_indices: Array | None) -> Normalization:
    """Return the DC offset and gain (block AGC) of the samples whose symbols are known, or of all if none is."""
    if symbol_indices is None:
        return Normalization.from_samples(samples)
    known_samples = samples[np.repeat(symbol_indices != UNKNOWN_SYMBOL, sps)[: len(samples)]]
    return Normalization.from_samples(known_samples if len(known_samples) else samples)


def estimate_scale_and_cfo(
    constellation: Constellation, sps: int, samples: Array, symbol_indices: Array | None
) -> Normalization:
    """Return `estimate_scale`, with the carrier frequency offset (CFO) of complex `samples` if it is significant."""
    scale = estimate_scale(sps, samples, symbol_indices)
    if not np.iscomplexobj(samples):
        return scale
    return replace(scale, frequency=estimate_cfo(constellation, sps, scale.apply(samples), symbol_indices) / sps)
