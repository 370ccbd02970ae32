"""Checks on loaded state. Kernels check no bounds, so every shape, dtype and range that they assume is checked here."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError

_MAX_MAGNITUDE = 1e30  # Finite in float32, with headroom for a kernel's sums.


def require_valid(condition: object, name: str) -> None:
    """Raise `InputError`, naming the saved value `name`, unless `condition` is true."""
    if not condition:
        raise InputError(f"invalid {name}")


def require_layout(array: Array, name: str, shape: tuple[int | None, ...], dtypes: str) -> None:
    """Require `shape`, in which None matches any length, and one of the NumPy type codes in `dtypes`."""
    if array.ndim != len(shape) or any(
        expected_size not in (None, actual) for expected_size, actual in zip(shape, array.shape, strict=True)
    ):
        raise InputError(f"the shape of {name} is {array.shape}, expected {shape}".replace("None", "any"))
    if not any(array.dtype == np.dtype(code) for code in dtypes):
        expected = " or ".join(np.dtype(code).name for code in dtypes) or "no values"
        raise InputError(f"the dtype of {name} is {array.dtype}, expected {expected}")


def require_array(
    array: Array,
    name: str,
    shape: tuple[int | None, ...],
    dtypes: str,
    minimum: float = -_MAX_MAGNITUDE,
    maximum: float = _MAX_MAGNITUDE,
) -> None:
    """Apply `require_layout`, and require real and imaginary parts from `minimum` to `maximum`."""
    require_layout(array, name, shape, dtypes)
    for part in (array.real, array.imag) if np.iscomplexobj(array) else (array,):
        if part.size and not minimum <= float(part.min()) <= float(part.max()) <= maximum:
            raise InputError(f"the values of {name} are not all from {minimum:g} to {maximum:g}")
