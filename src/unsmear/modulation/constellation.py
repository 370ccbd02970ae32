"""Constellations: symbol points and their bit labels."""

import math
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.modulation import layouts, mappers

MAX_POINTS = 1024  # The largest named constellation, 1024-QAM.
_MAX_LABEL_BITS = 16  # Bounds the lookup table of `from_bits`, which has 2^bits entries.
_EQUALITY_TOLERANCE = 1e-12  # Amplitude at unit power: allows float64 rounding only.
_UNIT_RMS_TOLERANCE = 1e-14  # Relative. Points this close to unit power are already normalized.
_SYMMETRY_RESOLUTION = 100  # A rotated point matches a point within `spacing` divided by this, to allow rounded input.
_MAX_DISTANCE_COUNT = 2**20  # Distances that `nearest` computes at once, which bounds its memory.


class Constellation:
    """Real or complex `points`, normalized to unit power, and their bit `labels`.

    `labels` has a row of bits for each point, most significant first. It may be given in that form, as one integer
    for each point, or as strings such as "01". The default is a Gray code in the order of `points`.
    `probabilities` are how often each point is sent, by default equally; they weight the power, and are the prior of
    every decision and LLR. `name` is used in messages and summaries. `len` returns the modulation order M.
    """

    def __init__(
        self,
        points: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        name: str = "custom",
        probabilities: ArrayLike | None = None,
    ) -> None:
        self.name, points = name, _validate_points(np.asarray(points))
        self.probabilities = _normalize_probabilities(probabilities, len(points))
        self.is_shaped = bool(np.ptp(self.probabilities) > _EQUALITY_TOLERANCE)
        rms = np.sqrt(np.average(np.abs(points) ** 2, weights=self.probabilities if self.is_shaped else None))
        self.points = points if abs(rms - 1) < _UNIT_RMS_TOLERANCE else points / rms  # Rescaling changes the rounding.
        self.labels = _to_bit_rows(layouts.to_gray_code(np.arange(len(self))) if labels is None else labels, len(self))
        self.points.flags.writeable = self.labels.flags.writeable = self.probabilities.flags.writeable = False

    @classmethod
    def named(cls, name: str) -> Self:
        """Return a standard constellation, such as "nrz", "pam4", "qpsk", "8psk", "qam32" or "apsk16".

        "apsk16:rate=2/3" has DVB-S2's ring ratios for that code rate; the default is 3/4. "qam64:entropy=5.2" has
        Maxwell-Boltzmann probabilities with that entropy in bits.
        """
        name, options = layouts.parse_name(name)
        points, labels = layouts.build_layout(name, options.get("rate"))
        probabilities = layouts.compute_maxwell_boltzmann(points, options["entropy"]) if "entropy" in options else None
        settings = ",".join(f"{key}={value}" for key, value in options.items())
        return cls(points, labels, name=f"{name}:{settings}" if settings else name, probabilities=probabilities)

    def __len__(self) -> int:
        return len(self.points)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Constellation)
            and np.array_equal(self.labels, other.labels)
            and np.allclose(self.points, other.points, rtol=0, atol=_EQUALITY_TOLERANCE)
            and np.allclose(self.probabilities, other.probabilities, rtol=0, atol=_EQUALITY_TOLERANCE)
        )

    def __hash__(self) -> int:
        return hash(self.labels.tobytes())

    def __repr__(self) -> str:
        return f"<Constellation {self.name}, {len(self)} points>"

    @property
    def bits_per_symbol(self) -> int:
        """The number of bits in a label."""
        return int(self.labels.shape[1])

    @property
    def is_complex(self) -> bool:
        """Whether any point has a nonzero imaginary part."""
        return np.iscomplexobj(self.points)

    @property
    def entropy(self) -> float:
        """The information in one symbol, in bits."""
        return -float(self.probabilities @ np.log2(self.probabilities)) if self.is_shaped else math.log2(len(self))

    def compute_mean(self, values: Array) -> Any:
        """Return the expectation of `values`, which has one for each point."""
        return np.average(values, weights=self.probabilities if self.is_shaped else None).item()

    def with_probabilities(self, probabilities: ArrayLike | None) -> Constellation:
        """Return the same points and labels, sent with these `probabilities`, and again at unit power."""
        return Constellation(self.points, self.labels, name=self.name, probabilities=probabilities)

    def with_labels(self, labels: ArrayLike) -> Constellation:
        """Return the same points and probabilities with other bit `labels`."""
        return Constellation(self.points, labels, name=self.name, probabilities=self.probabilities)

    @cached_property
    def spacing(self) -> float:
        """The minimum distance between two points."""
        return float(np.abs(self.points[:, None] - self.points)[np.triu_indices(len(self), 1)].min())

    @cached_property
    def symmetries(self) -> Array:
        """The rotations (unit gains) that map the points onto themselves: a blind receiver's phase ambiguity."""
        points, tolerance = self.points, self.spacing / _SYMMETRY_RESOLUTION
        outermost = points[np.abs(points).argmax()]
        rotations = points[np.abs(np.abs(points) - abs(outermost)) < tolerance] / outermost
        return np.array(
            [
                gain
                for gain in rotations
                if np.abs(points[self.nearest(points * gain)] - points * gain).max() < tolerance
            ]
        )

    @cached_property
    def codes(self) -> Array:
        """Each point's label as an integer."""
        codes: Array = self.labels @ (1 << np.arange(self.bits_per_symbol)[::-1])
        return codes

    def mapped(self, mapping: str) -> Constellation:
        """Return the points with their own labels if `mapping` is "gray", or labelled by index if it is "binary".

        "sionna", "gnuradio", "aff3ct" and "dvb-s2" give that mapper's bits, in the order of its bit stream.
        """
        if (codes := self.find_codes(mapping := mappers.canonicalize_mapping(mapping))) is None:
            raise InputError(f"the {mapping} mapping has no {self.name}: pass a Constellation with its labels")
        return self if mapping == "gray" else self.with_labels(codes)

    def find_codes(self, mapping: str) -> Array | None:
        """Return the `codes` of `mapped(mapping)`, or None if that mapper has no such constellation."""
        if mapping in ("gray", "binary"):
            return self.codes if mapping == "gray" else np.arange(len(self))
        return mappers.find_tool_codes(mapping, self.points, self.name)

    def compute_permutation(self, rotation: complex, is_conjugated: bool = False) -> Array:
        """Return each point's new index when conjugated if `is_conjugated`, then multiplied by `rotation`."""
        return self.nearest((self.points.conj() if is_conjugated else self.points) * rotation)

    def from_bits(self, bits: ArrayLike) -> Array:
        """Return the symbol indices that `bits` map to, most significant bit first."""
        flat_bits, width = np.asarray(bits).ravel(), self.bits_per_symbol
        if flat_bits.size % width or not np.isin(flat_bits, (0, 1)).all():
            raise InputError(f"bits must be 0 or 1, in complete groups of {width}; got {flat_bits.size:,} values")
        bit_weights = 1 << np.arange(width)[::-1]
        index_by_code = np.full(1 << width, -1, np.int32)
        index_by_code[self.codes] = np.arange(len(self))
        symbols: Array = index_by_code[flat_bits.reshape(-1, width).astype(np.intp) @ bit_weights]
        if (symbols < 0).any():
            raise InputError(f"bit group {np.argmin(symbols)} is not a label of {self.name}")
        return symbols

    def nearest(self, values: ArrayLike) -> Array:
        """Return the index of the point nearest to each of `values`."""
        array = np.asarray(values)
        chunks = np.array_split(array.ravel(), 1 + array.size * len(self) // _MAX_DISTANCE_COUNT)
        indices = [np.abs(chunk[:, None] - self.points).argmin(axis=1) for chunk in chunks]
        return np.concatenate(indices).astype(np.int32).reshape(array.shape)

    def to_state(self) -> dict[str, Any]:
        shaping = {"probabilities": self.probabilities} if self.is_shaped else {}
        return {"points": self.points, "labels": self.labels, "name": self.name, **shaping}


def resolve_constellation(modulation: Constellation | str) -> Constellation:
    if isinstance(modulation, str):
        return Constellation.named(modulation)
    if not isinstance(modulation, Constellation):
        raise InputError(f"the modulation must be a name or a Constellation, not {type(modulation).__name__}")
    return modulation


def _validate_points(points: Array) -> Array:
    if points.dtype.kind not in "iufc" or points.ndim != 1 or not 2 <= len(points) <= MAX_POINTS:
        raise InputError(f"points must be a 1-D array of 2 to {MAX_POINTS} numbers")
    if not np.isfinite(points).all() or len(np.unique(points)) < len(points):
        raise InputError("points must be finite and all different")
    return points.astype(complex) if points.imag.any() else points.real.astype(float)


def _normalize_probabilities(probabilities: ArrayLike | None, point_count: int) -> Array:
    values = np.ones(point_count) if probabilities is None else np.asarray(probabilities)
    if values.shape != (point_count,) or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise InputError(f"probabilities must be {point_count} real numbers, one for each point")
    if values.min() <= 0:
        raise InputError("probabilities must be positive: leave out a point that is never sent")
    return np.asarray(values / values.sum(dtype=float), float)


def _to_bit_rows(labels: ArrayLike, point_count: int) -> Array:
    try:
        rows = np.asarray(labels)
        if rows.dtype.kind == "U":
            rows = np.array([[int(bit) for bit in word] for word in rows])
    except ValueError as error:
        raise InputError("labels must be bits, the same number for every point") from error
    if rows.ndim == 1 and rows.dtype.kind in "iu" and rows.size and rows.min() >= 0:
        rows = rows.astype(np.int64)[:, None] >> np.arange(int(rows.max()).bit_length())[::-1] & 1
    if (
        rows.ndim != 2
        or len(rows) != point_count
        or not 1 <= rows.shape[1] <= _MAX_LABEL_BITS
        or not np.isin(rows, (0, 1)).all()
    ):
        raise InputError(
            f"labels must give each of the {point_count} points an integer or a row of 1 to {_MAX_LABEL_BITS} bits"
        )
    if len(np.unique(rows, axis=0)) < point_count:
        raise InputError("two points have the same label")
    return rows.astype(np.uint8, order="C")
