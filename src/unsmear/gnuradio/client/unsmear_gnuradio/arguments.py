"""Conversion of the block's arguments to message fields. The worker validates their values."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

NUMERIC_KINDS = "biufc"  # NumPy's codes for Boolean, integer, real and complex types.


def validate_string(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {value!r}")
    return value


def encode_optional_boolean(value: object, name: str) -> bool | None:
    if not (value is None or isinstance(value, bool | np.bool_)):
        raise ValueError(f"{name} must be True, False or None, not {value!r}")
    return None if value is None else bool(value)


def encode_path(value: object, name: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be a path, not {value!r}")
    return os.fsdecode(value)


def encode_number(value: object) -> int | float | str:
    """Any other value becomes text, which the worker rejects with the valid range."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | str) else repr(value)


def encode_training(training: object) -> NDArray[Any] | str:
    if isinstance(training, str):
        return training
    return _encode_array([] if training is None else training, "training", NUMERIC_KINDS)


def encode_modulation(modulation: object) -> dict[str, Any]:
    if modulation is None or isinstance(modulation, str):
        return {"modulation": modulation}
    if not isinstance(modulation, tuple | list) or len(modulation) != 2 or np.isscalar(modulation[0]):
        raise ValueError(f"modulation must be a name or a pair (points, labels), not {modulation!r}")
    points, labels = modulation
    return {
        "points": _encode_array(points, "the modulation's points", NUMERIC_KINDS),
        "labels": None if labels is None else _encode_array(labels, "the modulation's labels", NUMERIC_KINDS + "U"),
    }


def _encode_array(values: object, name: str, dtype_kinds: str) -> NDArray[Any]:
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries: fill them, or leave them out")
    try:
        array = np.array(values)  # A copy, because each start of the flowgraph sends it again.
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers") from error
    if array.dtype.kind not in dtype_kinds:
        raise ValueError(f"{name} must be an array of numbers, not {type(values).__name__} holding {array.dtype.name}")
    return array
