"""Conversion between dataclasses and records: dictionaries with the keys of `schema`.

A dataclass from outside the package is saved under its own field names, and a missing one takes its default.

A field whose metadata has a `RECORD_TYPE` is saved through that dataclass, which has `from_value` and `to_value`.
"""

import dataclasses
import typing
from annotationlib import Format
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.invariants import require_valid
from unsmear.serialization.schema import OPTIONAL_KEYS, RECORD_KEYS

RECORD_TYPE = "record_type"
_SCALAR_TYPES = {bool: (bool,), int: (int,), float: (int, float), complex: (int, float, complex)}
_MAX_INTEGER = 2**62  # Fits in a kernel's int64, with headroom for a sum.


def is_package_class(cls: type) -> bool:
    """Return whether `cls` is defined by this package and not by a user."""
    return cls.__module__.partition(".")[0] == "unsmear"


def to_record(value: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `value` by key. Nested dataclasses are not converted."""
    record = {}
    for key, field in _get_fields_by_key(type(value)).items():
        item, record_type = getattr(value, field.name), field.metadata.get(RECORD_TYPE)
        if item is None and key in OPTIONAL_KEYS and is_package_class(type(value)):
            continue
        record[key] = item if record_type is None or item is None else record_type.from_value(item)
    return record


def restore_value(annotation: Any, saved: Any, name: str) -> Any:
    """Return the value of type `annotation` that was saved as `saved`, under the key `name`.

    Raises `InputError` for a wrong type or a missing key, or if a dataclass's own `check_saved` method does.
    """
    while isinstance(annotation, typing.TypeAliasType) and annotation is not Array:
        annotation = annotation.__value__
    if typing.get_origin(annotation) is typing.Union:
        members = typing.get_args(annotation)
        return None if saved is None and type(None) in members else restore_value(members[0], saved, name)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return _restore_dataclass(annotation, saved, name)
    if annotation is Array:
        require_valid(isinstance(saved, np.ndarray), f"{name}: expected an array")
    elif annotation in _SCALAR_TYPES:
        require_valid(type(saved) in _SCALAR_TYPES[annotation], f"{name}: expected {annotation.__name__}")
        require_valid(abs(saved) <= _MAX_INTEGER if type(saved) is int else saved == saved, f"{name}: out of range")
    return saved


def require_keys(record: Mapping[str, Any], keys: Iterable[str], name: str) -> None:
    """Raise `InputError` if the record `name` lacks any of `keys`."""
    if missing := [key for key in keys if key not in record]:
        raise InputError(f"{name} has no key {missing[0]!r}")


def _restore_dataclass(cls: type, saved: Any, name: str) -> Any:
    require_valid(isinstance(saved, dict), f"{name}: expected a record")
    require_keys(saved, (key for key in _get_schema_keys(cls) if key not in OPTIONAL_KEYS), name)
    fields, annotations = _get_fields_by_key(cls), typing.get_type_hints(cls, format=Format.FORWARDREF)
    arguments = {}
    for key, item in saved.items():
        require_valid(key in fields, f"key {key!r} in {name}")
        field = fields[key]
        if (record_type := field.metadata.get(RECORD_TYPE)) and item is not None:
            arguments[field.name] = restore_value(record_type, item, key).to_value()
        else:
            arguments[field.name] = restore_value(annotations[field.name], item, key)
    value = cls(**arguments)
    if hasattr(value, "check_saved"):
        value.check_saved()
    return value


def _get_schema_keys(cls: type) -> dict[str, str]:
    """Return {key: field name} for the fields that `cls` has from the package's dataclasses."""
    bases = [base for base in reversed(cls.__mro__) if is_package_class(base)]
    return {key: name for base in bases for key, name in RECORD_KEYS[base.__name__].items()}


def _get_fields_by_key(cls: type) -> dict[str, dataclasses.Field[Any]]:
    keys = {name: key for key, name in _get_schema_keys(cls).items()}
    return {keys.get(field.name, field.name): field for field in dataclasses.fields(cls) if field.init}
