"""The sign of LLRs, the bit mapping and the order of bits that other tools' decoders expect."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection


class LabelSource(Enum):
    """What determined a constellation's labels."""

    DEFAULT = auto()  # Nothing did, so a tool's own mapping applies.
    ARGUMENT = auto()  # A mapping, or a constellation with labels of its own.
    KNOWN_BITS = auto()  # The reference or preamble, whose bits are in the order of the transmitter's stream.


@dataclass(frozen=True)
class LlrConvention:
    """`positive_bit` is the bit value that a positive LLR favours, and `mapping` is the tool's own."""

    positive_bit: int
    is_msb_first: bool
    mapping: str = "gray"


CONVENTIONS = {
    "unsmear": LlrConvention(positive_bit=0, is_msb_first=True),
    "matlab": LlrConvention(positive_bit=0, is_msb_first=True),
    "sionna": LlrConvention(positive_bit=1, is_msb_first=True, mapping="sionna"),
    "gnuradio": LlrConvention(positive_bit=1, is_msb_first=True, mapping="gnuradio"),
    "aff3ct": LlrConvention(positive_bit=0, is_msb_first=False, mapping="aff3ct"),
}


def get_convention(name: str) -> LlrConvention:
    canonical_name = "".join(filter(str.isalnum, name.lower()))
    if canonical_name not in CONVENTIONS:
        raise InputError(f"unknown LLR convention {name!r}; choose from {', '.join(CONVENTIONS)}")
    return CONVENTIONS[canonical_name]


def to_convention(llr: Array, bits: Array, name: str) -> tuple[Array, Array]:
    """Return the (n, bits per symbol) `llr` and `bits` in the convention `name`. The bit mapping is unchanged."""
    convention = get_convention(name)
    order = slice(None, None, 1 if convention.is_msb_first else -1)
    return (-llr if convention.positive_bit else llr)[..., order].copy(), bits[..., order].copy()


def has_default_labels(constellation: Constellation) -> bool:
    """Return whether `constellation` is a named one with its usual labels."""
    try:
        return np.array_equal(Constellation.named(constellation.name).labels, constellation.labels)
    except InputError:
        return False


def select_output_labels(constellation: Constellation, label_source: LabelSource, name: str) -> Constellation:
    """Return `constellation` with the bits, in order, that the decoder of the convention `name` expects."""
    convention = get_convention(name)
    if label_source is LabelSource.KNOWN_BITS:
        return constellation
    codes = constellation.find_codes(convention.mapping)
    if codes is not None and np.array_equal(codes, constellation.codes):
        return constellation
    if codes is not None and label_source is LabelSource.DEFAULT:
        return constellation.with_labels(codes)
    return constellation if convention.is_msb_first else constellation.with_labels(constellation.labels[:, ::-1])


def convert_detection(detection: Detection, output_constellation: Constellation, name: str) -> tuple[Array, Array]:
    """Return the LLRs and bits of `detection` under the labels of `output_constellation`, with the sign of `name`."""
    converted = detection
    if not np.array_equal(output_constellation.labels, detection.constellation.labels):
        converted = Detection(output_constellation, detection.symbols, lambda: detection.posterior)
    return -converted.llr if get_convention(name).positive_bit else converted.llr, converted.bits
