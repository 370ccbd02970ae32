"""Points and integer labels of the named constellations."""

import math
import re

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError

_ALIASES = {"bpsk": "pam2", "nrz": "pam2", "ook": "pam2", "psk2": "pam2", "qpsk": "psk4"}
MAX_PAM_ORDER = 64  # PAM may have any order up to this. The usual ones are listed.
_ORDERS_BY_FAMILY = {
    "pam": (2, 3, 4, 6, 8, 16, 32, 64),
    "psk": (4, 8, 16, 32, 64),
    "qam": (4, 16, 32, 64, 128, 256, 512, 1024),
    "apsk": (16, 32),
}
# DVB-S2's rings from the inside: (angle of the first point in degrees, labels anticlockwise).
_APSK_RINGS = {
    16: [(45, [12, 14, 15, 13]), (15, [4, 0, 8, 10, 2, 6, 7, 3, 11, 9, 1, 5])],
    32: [
        (45, [17, 21, 23, 19]),
        (15, [16, 0, 1, 5, 4, 20, 22, 6, 7, 3, 2, 18]),
        (0, [24, 8, 25, 9, 13, 29, 12, 28, 30, 14, 31, 15, 11, 27, 10, 26]),
    ],
}
# The outer rings' radii relative to the innermost, by code rate: ETSI EN 302 307-1, tables 9 and 10.
APSK_RADII: dict[int, dict[str, tuple[float, ...]]] = {
    16: {"2/3": (3.15,), "3/4": (2.85,), "4/5": (2.75,), "5/6": (2.70,), "8/9": (2.60,), "9/10": (2.57,)},
    32: {"3/4": (2.84, 5.27), "4/5": (2.72, 4.87), "5/6": (2.64, 4.64), "8/9": (2.54, 4.33), "9/10": (2.53, 4.30)},
}
_DEFAULT_CODE_RATE = "3/4"
_OPTION_NAMES = ("rate", "entropy")
_MAX_SHAPING_EXPONENT = 600.0  # Of the rarest point's probability, e^-600, which is still a normal float64.
_BISECTION_COUNT = 64  # Reaches the resolution of float64.


def to_gray_code(indices: Array) -> Array:
    codes: Array = indices ^ (indices >> 1)
    return codes


def canonicalize_name(name: str) -> str:
    """Return `name` as family then order: "16-QAM" becomes "qam16" and "NRZ" becomes "pam2"."""
    canonical_name = re.sub(r"^(\d+)([a-z]+)$", r"\2\1", re.sub(r"[\s_-]", "", name.lower()))
    canonical_name = _ALIASES.get(canonical_name, canonical_name)
    if canonical_name not in (*list_names(), *(f"pam{order}" for order in range(2, MAX_PAM_ORDER + 1))):
        raise InputError(f"unknown modulation {name!r}; choose from bpsk, nrz, qpsk, {', '.join(list_names())}")
    return canonical_name


def parse_name(text: str) -> tuple[str, dict[str, str]]:
    """Return the canonical name and the options in `text`, such as "16APSK:rate=2/3,entropy=3.5"."""
    name, *settings = re.split("[:,]", re.sub(r"\s", "", text.lower()))
    options = {key: value for key, _, value in (setting.partition("=") for setting in settings)}
    if len(options) < len(settings) or not all(key in _OPTION_NAMES and value for key, value in options.items()):
        raise InputError(f"invalid modulation {text!r}: its options are rate=CODE_RATE and entropy=BITS, once each")
    return canonicalize_name(name), options


def list_names() -> list[str]:
    return [
        f"{family}{modulation_order}" for family, orders in _ORDERS_BY_FAMILY.items() for modulation_order in orders
    ]


def build_layout(name: str, code_rate: str | None = None) -> tuple[Array, Array]:
    """Return the unnormalized points and integer labels for the canonical `name`, and APSK's DVB-S2 `code_rate`."""
    family = name.rstrip("0123456789")
    modulation_order = int(name[len(family) :])
    if family == "apsk":
        return _build_apsk(modulation_order, code_rate or _DEFAULT_CODE_RATE)
    if code_rate is not None:
        raise InputError(f"rate={code_rate} sets the ring ratios of apsk16 or apsk32, and does not apply to {name}")
    return {"pam": _build_pam, "psk": _build_psk, "qam": _build_qam}[family](modulation_order)


def compute_maxwell_boltzmann(points: Array, entropy_text: str) -> Array:
    """Return the probabilities proportional to exp(-λ |point|²) whose entropy in bits is the number `entropy_text`."""
    energies = np.round(np.abs(points) ** 2 - np.min(np.abs(points) ** 2), 9)  # Rounding makes a ring's equal.
    min_entropy, max_entropy = math.log2(np.count_nonzero(energies == 0)), math.log2(len(points))
    try:
        entropy = float(entropy_text)
    except ValueError:
        entropy = math.nan
    if entropy == max_entropy:
        return np.ones(len(points))
    if not energies.any():
        raise InputError(f"entropy={entropy_text} needs points of different magnitudes, to shape them")
    if not min_entropy < entropy < max_entropy:
        raise InputError(f"entropy must be over {min_entropy:g} and at most {max_entropy:g} bits, not {entropy_text}")
    low, high = 0.0, _MAX_SHAPING_EXPONENT
    for _ in range(_BISECTION_COUNT):
        exponent = (low + high) / 2
        probabilities: Array = np.exp(-exponent * energies / energies.max())
        probabilities /= probabilities.sum()
        low, high = (exponent, high) if -probabilities @ np.log2(probabilities) > entropy else (low, exponent)
    if high == _MAX_SHAPING_EXPONENT:
        raise InputError(f"entropy={entropy_text} is too low for {len(points)} points: use a smaller constellation")
    return probabilities


def _build_pam(modulation_order: int) -> tuple[Array, Array]:
    return np.arange(1.0 - modulation_order, modulation_order, 2), to_gray_code(np.arange(modulation_order))


def _build_ring(point_count: int, start_degrees: float) -> Array:
    ring: Array = np.exp(1j * (np.radians(start_degrees) + 2 * np.pi * np.arange(point_count) / point_count))
    return ring


def _build_psk(modulation_order: int) -> tuple[Array, Array]:
    return _build_ring(modulation_order, 45 if modulation_order == 4 else 0), to_gray_code(np.arange(modulation_order))


def _build_qam(modulation_order: int) -> tuple[Array, Array]:
    row_count = 2 ** (int(math.log2(modulation_order)) // 2)
    (i_levels, i_labels), (q_levels, q_labels) = _build_pam(modulation_order // row_count), _build_pam(row_count)
    i, q = np.repeat(i_levels, row_count), np.tile(q_levels, len(i_levels))
    labels = np.add.outer(i_labels * row_count, q_labels).ravel()
    if len(i_levels) > row_count:
        # Cross QAM is a Gray-coded rectangle whose outermost columns are folded onto its top and bottom.
        is_outer, is_middle = np.abs(i) > 1.5 * row_count, np.abs(q) < row_count / 2
        folded_i = np.where(is_middle, 2 * row_count - np.abs(i), np.abs(i) - row_count)
        folded_q = np.where(is_middle, np.abs(q) + row_count, 2 * row_count - np.abs(q))
        i, q = np.where(is_outer, np.sign(i) * folded_i, i), np.where(is_outer, np.sign(q) * folded_q, q)
    order = np.lexsort((q, i))
    return (i + 1j * q)[order], labels[order]


def _build_apsk(modulation_order: int, code_rate: str) -> tuple[Array, Array]:
    rings, radii_by_rate = _APSK_RINGS[modulation_order], APSK_RADII[modulation_order]
    if code_rate not in radii_by_rate:
        raise InputError(f"apsk{modulation_order} has no rate={code_rate}; choose from {', '.join(radii_by_rate)}")
    points = [
        radius * _build_ring(len(labels), degrees)
        for radius, (degrees, labels) in zip((1.0, *radii_by_rate[code_rate]), rings, strict=True)
    ]
    return np.concatenate(points), np.concatenate([labels for _, labels in rings])
