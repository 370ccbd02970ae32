"""The bit mappers of other tools and standards.

A table holds the unnormalized point of each word 0, 1, 2, ... A word's most significant bit is the earliest in the
tool's bit stream.
"""

from collections.abc import Callable, Iterator

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.modulation import layouts

_MAX_POINT_ERROR = 1e-3  # At unit power. Allows rounded points, and is far below the spacing of 1024-QAM.


def _map_gray_pam(bits: Array) -> Array:
    """Return the odd level for each row of `bits`: the first bit is the sign, and all zeros are positive.

    This is one rail of 3GPP TS 38.211, section 5.1.
    """
    levels = np.zeros(len(bits))
    for position, column in enumerate(bits.T[::-1]):
        levels = (1 - 2 * column) * (2**position - levels)
    return levels


def _iter_sionna_tables(bits: Array) -> Iterator[tuple[str, Array]]:
    yield "pam", _map_gray_pam(bits)
    yield "qam", _map_gray_pam(bits[:, ::2]) + 1j * _map_gray_pam(bits[:, 1::2])


def _iter_aff3ct_tables(bits: Array) -> Iterator[tuple[str, Array]]:
    """A rail's last bit is its sign, and all the bits of the I rail come first."""
    levels, (i_bits, q_bits) = _map_gray_pam(bits[:, ::-1]), np.array_split(bits, 2, axis=1)
    yield "pam", levels
    yield "qam", _map_gray_pam(i_bits[:, ::-1]) + 1j * _map_gray_pam(q_bits[:, ::-1])
    yield "psk", np.exp(1j * np.pi * (levels + 1) / len(bits))


def _iter_gnuradio_tables(bits: Array) -> Iterator[tuple[str, Array]]:
    """`digital.constellation_bpsk`, `_qpsk`, `_8psk` and `_16qam`; beyond, `qam_constellation(M, False, "gray")`."""
    yield "pam", np.array([-1, 1])
    yield "psk", np.array([-1 - 1j, 1 - 1j, -1 + 1j, 1 + 1j])
    yield "psk", np.exp(1j * np.pi / 8 * np.array([1, 7, 15, 9, 3, 5, 13, 11]))
    i_levels = np.array([1, -1, 3, -3, -3, 3, -1, 1, -3, 3, -1, 1, 1, -1, 3, -3])
    yield "qam", i_levels + 1j * np.array([-1, -1, -3, -3, -1, -1, -3, -3, 3, 3, 1, 1, 3, 3, 1, 1])
    if (name := f"qam{len(bits)}") in ("qam64", "qam256", "qam1024"):
        yield "qam", _build_own_table(name)


def _iter_dvb_s2_tables(bits: Array) -> Iterator[tuple[str, Array]]:
    """ETSI EN 302 307-1, section 5.4."""
    yield "psk", np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j])
    yield "psk", np.exp(1j * np.pi / 4 * np.array([1, 0, 4, 5, 2, 7, 3, 6]))
    for code_rate in layouts.APSK_RADII.get(len(bits), ()):
        yield "apsk", _build_own_table(f"apsk{len(bits)}", code_rate)


def _build_own_table(name: str, code_rate: str | None = None) -> Array:
    points, codes = layouts.build_layout(name, code_rate)
    return points[np.argsort(codes)]


_TABLES_BY_TOOL: dict[str, Callable[[Array], Iterator[tuple[str, Array]]]] = {
    "sionna": _iter_sionna_tables,
    "gnuradio": _iter_gnuradio_tables,
    "aff3ct": _iter_aff3ct_tables,
    "dvb-s2": _iter_dvb_s2_tables,
}
MAPPINGS = ("gray", "binary", *_TABLES_BY_TOOL)


def canonicalize_mapping(mapping: str) -> str:
    """Return the one of `MAPPINGS` that `mapping` spells: "GNU Radio" becomes "gnuradio"."""
    for name in MAPPINGS:
        if name.replace("-", "") == "".join(filter(str.isalnum, str(mapping).lower())):
            return name
    raise InputError(f"unknown mapping {mapping!r}; choose from {', '.join(MAPPINGS)}")


def find_tool_codes(tool: str, points: Array, modulation_name: str) -> Array | None:
    """Return the word that `tool` maps to each of `points`, or None if it has no such constellation.

    `modulation_name` chooses between a tool's 4-PSK and 4-QAM. PSK whose phases lie midway between those of `points`
    is rotated anticlockwise onto them, as a reference of such points is.
    """
    order = len(points)
    if order & (order - 1):
        return None
    bits = np.arange(order)[:, None] >> np.arange(order.bit_length() - 1)[::-1] & 1
    tables = sorted(_TABLES_BY_TOOL[tool](bits), key=lambda entry: not modulation_name.startswith(entry[0]))
    for table in (table / np.std(table) for _, table in tables if len(table) == order):
        for rotation in (1, np.exp(1j * np.pi / order)):
            distances = np.abs(points[:, None] / np.std(points) - rotation * table)
            if distances.min(axis=1).max() < _MAX_POINT_ERROR:
                return np.asarray(distances.argmin(axis=1))
    return None
