"""Validation and conversion of arguments. Every function raises `InputError` for an invalid value."""

import numbers
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError

UNKNOWN_SYMBOL = -1  # The symbol index that marks an unknown transmitted symbol.
_CHUNK_LENGTH = 2**17  # Values per finiteness check, so that the temporary mask stays in the cache.
_KERNEL_DTYPES = frozenset(map(np.dtype, "fdFD"))  # Sample dtypes that kernels accept without conversion.
_INT8_LIMIT = 128  # The smallest value that a negative integer can have when viewed as unsigned.


def validate_array(values: ArrayLike, name: str) -> Array:
    """Return `values` as a finite numeric array."""
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries: fill or remove them")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must be a rectangular array of numbers") from error
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} must be an array of numbers, not {type(values).__name__} holding {array.dtype.name}")
    if array.dtype.kind in "fc" and not np.isfinite(array).all():
        index = int(np.argmin(np.isfinite(array)))
        raise InputError(f"{name}: NaN or infinity at index {index}")
    return array


def validate_vector(values: ArrayLike, name: str) -> Array:
    """Return `values` as a finite 1-D array. MATLAB-style row and column vectors are accepted."""
    array = validate_array(values, name)
    if array.ndim == 0 or (array.size and max(array.shape) < array.size):
        raise InputError(f"{name} must be one-dimensional, not of shape {array.shape}")
    return array.reshape(-1)


def validate_samples(values: ArrayLike) -> Array:
    """Return `values` as a contiguous vector with a dtype in `_KERNEL_DTYPES`, keeping up to double precision."""
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype in _KERNEL_DTYPES and values.flags.c_contiguous:
        components = values.view(values.real.dtype)
        for start in range(0, len(components), _CHUNK_LENGTH):  # Fast path: valid input is returned without a copy.
            if np.count_nonzero(is_finite := np.isfinite(components[start : start + _CHUNK_LENGTH])) < len(is_finite):
                break
        else:
            return values
    vector = validate_vector(values, "samples")
    dtype = np.promote_types(vector.dtype, np.float32)
    return np.ascontiguousarray(vector, {"g": "d", "G": "D"}.get(dtype.char, dtype.char))


def validate_symbol_indices(tx_symbols: ArrayLike, symbol_count: int, modulation_order: int) -> Array:
    """Return `symbol_count` int32 indices below `modulation_order`. Masked entries become `UNKNOWN_SYMBOL`."""
    is_masked = isinstance(tx_symbols, np.ma.MaskedArray)
    values = validate_vector(np.ma.filled(tx_symbols, 0) if is_masked else tx_symbols, "sent")
    if len(values) != symbol_count:
        raise InputError(
            f"sent has {len(values):,} symbols, but {symbol_count:,} begin in these samples (is sps right?)"
        )
    if values.dtype.kind == "c":
        raise InputError("sent must hold indices into constellation.points, not complex points")
    # Viewed as unsigned, a negative index is large, so one pass checks both bounds.
    if values.dtype.kind == "f" or values.view(values.dtype.str.replace("i", "u")).max(initial=0) >= min(
        modulation_order, _INT8_LIMIT
    ):
        is_invalid = (values < 0) | (values >= modulation_order) | (values != np.floor(values))
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            raise InputError(
                f"sent must hold indices from 0 to {modulation_order - 1}, but sent[{index}] is {values[index]}"
            )
    symbol_indices = values.astype(np.int32)
    if isinstance(tx_symbols, np.ma.MaskedArray):
        symbol_indices[np.ma.getmaskarray(tx_symbols).reshape(-1)] = UNKNOWN_SYMBOL
    return symbol_indices


def _is_in_range(value: numbers.Real, minimum: float, maximum: float) -> bool:
    return minimum <= (value if isinstance(value, int) else float(value)) <= maximum  # A large int overflows float().


def validate_integer(value: object, name: str, minimum: int, maximum: int) -> int:
    if not isinstance(value, numbers.Real) or not _is_in_range(value, minimum, maximum) or float(value) % 1:
        raise InputError(f"{name} must be an integer from {minimum:,} to {maximum:,}, not {value!r}")
    return int(float(value))


def validate_optional_integer(value: object, name: str, minimum: int, maximum: int) -> int | None:
    return None if value is None else validate_integer(value, name, minimum, maximum)


def validate_float(value: object, name: str, minimum: float, maximum: float) -> float:
    if not isinstance(value, numbers.Real) or not _is_in_range(value, minimum, maximum):
        raise InputError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}")
    return float(value)


def validate_boolean(value: object, name: str) -> bool:
    if isinstance(value, str):  # Any non-empty string, even "no", would be truthy.
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def validate_choice(value: str, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value.lower()
