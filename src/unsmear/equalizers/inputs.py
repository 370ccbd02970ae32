"""Validation of the samples, symbols and priors that an equalizer is given."""

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.posteriors import MAX_PRIOR_LLR


def count_symbols(start: int, stop: int, sps: int) -> int:
    """Return the number of symbols whose first sample lies from `start` to `stop`."""
    return -(-stop // sps) - -(-start // sps)


def validate_training_block(
    constellation: Constellation, sps: int, samples: ArrayLike, sent: ArrayLike | None
) -> tuple[Array, Array | None]:
    """Return the arguments of `Equalizer.fit` as arrays. The samples are complex if `constellation` is."""
    block = validation.validate_samples(samples)
    if not len(block):
        raise InputError("samples is empty")
    symbol_count = count_symbols(0, len(block), sps)
    symbol_indices = (
        None if sent is None else validation.validate_symbol_indices(sent, symbol_count, len(constellation))
    )
    return cast_samples(block, constellation.is_complex or np.iscomplexobj(block)), symbol_indices


def validate_priors(prior: ArrayLike, symbol_count: int, constellation: Constellation) -> Array:
    """Return `prior` as float32 LLRs of shape (`symbol_count`, bits per symbol), clipped to ±`PRIOR_LIMIT`."""
    shape = symbol_count, constellation.bits_per_symbol
    llr = validation.validate_array(prior, "prior")
    if llr.dtype.kind == "c" or llr.shape not in (shape, (shape[0] * shape[1],)):
        raise InputError(f"prior must be real LLRs of shape {shape}, not {llr.dtype.name} of shape {llr.shape}")
    clipped: Array = np.clip(llr.reshape(shape).astype(float), -MAX_PRIOR_LLR, MAX_PRIOR_LLR)
    return clipped.astype(np.float32)


def cast_samples(samples: Array, is_complex: bool) -> Array:
    """Return `samples` as complex values if `is_complex`. Otherwise they must be real."""
    if (samples.dtype.kind == "c") == is_complex:
        return samples
    if not is_complex:
        raise InputError("these samples are complex, but the equalizer was trained on real ones")
    return samples.astype(np.promote_types(samples.dtype, np.complex64))


def find_known_range(symbol_indices: Array | None) -> tuple[int, int]:
    """Return the start and stop of the shortest range that contains every index other than UNKNOWN."""
    if symbol_indices is None or not len(symbol_indices):
        return 0, 0
    if symbol_indices[0] != UNKNOWN_SYMBOL and symbol_indices[-1] != UNKNOWN_SYMBOL:
        return 0, len(symbol_indices)
    known = np.flatnonzero(symbol_indices != UNKNOWN_SYMBOL)
    return (int(known[0]), int(known[-1]) + 1) if len(known) else (0, 0)
