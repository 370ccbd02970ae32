"""Parsing of reference symbols given as indices, bits, levels, hexadecimal or a pattern's name."""

import re
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Protocol

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.modulation import layouts
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.levels import match_points, rank_levels
from unsmear.modulation.prbs import PrbsPattern, generate_ssprq, parse_pattern_name

_ERROR_RESOLUTION = 1e-6  # Rms at unit power. Two fits within float32 rounding are equal, and the first is chosen.


class Reference(Protocol):
    """A periodic sequence of known symbol indices."""

    @property
    def is_bits(self) -> bool:
        """Whether it was given as bits, so that its indices stand for their labels and not for their points."""

    @property
    def is_periodic(self) -> bool:
        """Whether the transmitter is known to repeat it."""

    def __len__(self) -> int: ...

    def read(self, start: int, count: int) -> Array: ...


@dataclass(frozen=True)
class ArrayReference:
    """A `Reference` with one full period stored in `indices`."""

    indices: Array
    is_bits: bool = False
    is_periodic: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, start: int, count: int) -> Array:
        return read_cyclic(self.indices, start, count)


def read_cyclic(values: Array, start: int, count: int) -> Array:
    """Return `count` of `values` from index `start`, wrapping at the end."""
    prefix = values[start % len(values) :][:count]
    remaining_count = count - len(prefix)
    return (
        np.concatenate(
            [prefix, np.tile(values[:remaining_count], -(-remaining_count // len(values)))[:remaining_count]]
        )
        if remaining_count
        else prefix
    )


def parse_reference(
    reference: Array | str, constellation: Constellation | None, mapping: str = "gray"
) -> tuple[Reference, Constellation]:
    """Return the `Reference` and constellation for a pattern's name, a hexadecimal string or a finite vector."""
    mapped = constellation and constellation.mapped(mapping)
    if not isinstance(reference, str):
        indices, inferred = to_symbol_indices(reference, mapped)
        if is_bits := _is_bits(reference):
            indices = (mapped or inferred.mapped(mapping)).from_bits(reference.real)
        return ArrayReference(indices, is_bits), mapped or inferred.mapped(mapping)
    if parse_pattern_name(reference) == "ssprq":
        if mapped is not None and len(mapped) != 4:
            raise InputError(f"ssprq has four levels, but {mapped.name} has {len(mapped)}")
        return ArrayReference(generate_ssprq(), is_periodic=True), mapped or Constellation.named("pam4").mapped(mapping)
    if not is_hexadecimal(reference):
        pattern = PrbsPattern.from_name(reference, mapped)
        mapped = mapped or pattern.constellation.mapped(mapping)
        return replace(pattern, constellation=mapped) if pattern.is_bits else pattern, mapped
    if mapped is None:
        raise InputError(f"give the modulation to map the bits {reference}")
    digits = re.sub(r"^0x|[\s_]", "", reference.lower())
    bits = [int(bit) for bit in f"{int(digits, 16):0{4 * len(digits)}b}"]
    return ArrayReference(mapped.from_bits(bits), is_bits=True), mapped


def is_hexadecimal(text: str) -> bool:
    return re.fullmatch(r"(0x)?[0-9a-f][0-9a-f\s_]*", text.lower()) is not None


def to_symbol_indices(values: Array, constellation: Constellation | None) -> tuple[Array, Constellation]:
    """Return the symbol indices that the finite vector `values` represents, and their constellation.

    With a `constellation`, integers from 0 to M - 1 or from 1 to M are indices, unless all are 0 or 1, which are bits;
    other values are points at any scale. With None, real values are PAM levels by rank, and complex values must match
    a named constellation.
    """
    values = values.astype(complex) if values.imag.any() else values.real.astype(float)
    if not len(values) or (values == values[0]).all():
        raise InputError("the reference is empty" if not len(values) else "the reference holds only one value")
    is_real = not np.iscomplexobj(values)
    if constellation is None:
        return _infer_pam(values) if is_real else _infer_constellation(values)
    if _is_bits(values):
        return constellation.from_bits(values), constellation
    if is_real and (values == np.floor(values)).all():
        for origin in (0, 1):
            if values.min() >= origin and values.max() < len(constellation) + origin:
                return (values - origin).astype(np.int32), constellation
    ranks, level_count = rank_levels(values) if is_real else (values, 0)
    if level_count == len(constellation) and not constellation.is_complex:  # They may be unevenly spaced.
        return np.argsort(constellation.points)[ranks].astype(np.int32), constellation
    if level_count > len(constellation) or (match := match_points(values, constellation)) is None:
        detail = (
            f"it has {level_count or 'a continuum of'} real levels" if is_real else "its values do not match the points"
        )
        raise InputError(f"the reference is not {constellation.name} indices, bits or points: {detail}")
    return match[0], constellation


def _is_bits(values: Array) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _infer_pam(values: Array) -> tuple[Array, Constellation]:
    ranks, level_count = rank_levels(values)
    if not level_count:
        raise InputError(
            "the reference looks like a waveform: it must hold one value for each transmitted symbol, "
            f"on at most {layouts.MAX_PAM_ORDER} distinct levels"
        )
    return ranks, Constellation.named(f"pam{level_count}")


def _infer_constellation(values: Array) -> tuple[Array, Constellation]:
    """Return the indices in the smallest named constellation that matches; of equal sizes, in the closest."""
    names = [name for name in layouts.list_names() if not name.startswith("pam")]
    names += [f"apsk{order}:rate={rate}" for order, rates in layouts.APSK_RADII.items() for rate in rates]
    for _, candidates in groupby(sorted(map(Constellation.named, names), key=len), key=len):
        if matches := [(*match, candidate) for candidate in candidates if (match := match_points(values, candidate))]:
            min_error = min(error for _, error, _ in matches)
            return next((indices, each) for indices, error, each in matches if error < min_error + _ERROR_RESOLUTION)
    raise InputError("the reference matches no named constellation; pass a Constellation as the modulation")
