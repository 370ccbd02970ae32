"""PRBS test patterns from a linear-feedback shift register (LFSR), with random access to any position."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.modulation.constellation import Constellation

# The feedback taps of the standard maximal-length sequences, as lags in bits.
_TAPS_BY_DEGREE = {7: (6, 7), 9: (5, 9), 11: (9, 11), 13: (1, 2, 12, 13), 15: (14, 15), 23: (18, 23), 31: (28, 31)}
# IEEE 802.3's PAM4 patterns: (the register before the first symbol, newest bit first; whether the output is inverted).
_PAM4_SEEDS = {13: ("0000010101011", False), 31: ("1" * 31, True)}
PRBS_NAMES = (*(f"prbs{degree}" for degree in _TAPS_BY_DEGREE), *(f"prbs{degree}q" for degree in _PAM4_SEEDS))
PATTERN_NAMES = (*PRBS_NAMES, "ssprq")
_MIN_DELAY_RATIO = 16  # Between two explanations of a lane. For a short delay, chance rarely gives such a ratio.
# IEEE 802.3, table 120-2: the sections of PRBS31 in SSPRQ, as (the register, newest bit lowest; the bit count).
_SSPRQ_SECTIONS = ((0x00000002, 10_924), (0x34013FF7, 10_922), (0x0CCCCCCC, 10_922))


@dataclass(frozen=True)
class Lfsr:
    """A Fibonacci LFSR: b[n] = XOR of b[n - k] over k in `lags`. Bit i of the integer `state` is b[i]."""

    lags: tuple[int, ...]
    state: int

    @property
    def degree(self) -> int:
        return self.lags[-1]

    @property
    def period(self) -> int:
        return (1 << self.degree) - 1

    def generate_bits(self, start: int, count: int) -> Array:
        state = self.compute_state(start)
        return self._extend_sequence(np.array([state >> i & 1 for i in range(self.degree)], np.uint8), count)

    def compute_state(self, position: int) -> int:
        mask, state = self.compute_mask(position), 0
        for i in range(self.degree):
            state |= ((mask & self.state).bit_count() & 1) << i
            mask = self._multiply_polynomials(mask, 2)
        return state

    def compute_mask(self, position: int) -> int:
        """Return the mask of `state` bits whose XOR is b[position]: x^position modulo the characteristic polynomial."""
        mask = 1
        for digit in f"{position % self.period:b}":
            mask = self._multiply_polynomials(self._multiply_polynomials(mask, mask), 1 + int(digit))
        return mask

    def compute_masks(self, count: int) -> Array:
        """Return `compute_mask` for each of the first `count` positions."""
        return self._extend_sequence(1 << np.arange(self.degree, dtype=np.uint32), count)

    def find_position(self, state: int) -> int:
        """Return the position of a nonzero `state` in the sequence, by the baby-step giant-step algorithm."""
        stride = 1 << (self.degree + 1) // 2
        shifted = Lfsr(self.lags, state)
        baby_steps = self._extend_sequence(np.array([shifted.compute_state(i) for i in range(self.degree)]), stride)
        # States spaced by a power of two satisfy the same recurrence.
        giant_steps = np.array([self.compute_state(i * stride) for i in range(self.degree)])
        _, baby_indices, giant_indices = np.intersect1d(
            baby_steps, self._extend_sequence(giant_steps, stride + 1), return_indices=True
        )
        return (int(giant_indices[0]) * stride - int(baby_indices[0])) % self.period

    def _multiply_polynomials(self, a: int, b: int) -> int:
        """Return a b over GF(2), modulo the characteristic polynomial."""
        polynomial, product = sum(1 << self.degree - lag for lag in (0, *self.lags)), 0
        while b:
            product ^= a * (b & 1)
            a, b = a << 1 ^ polynomial * (a >> self.degree - 1), b >> 1
        return product

    def _extend_sequence(self, initial_values: Array, count: int) -> Array:
        """Extend `initial_values` to `count` values. Squaring the polynomial doubles each lag, so blocks grow."""
        values, filled_count = np.pad(initial_values, (0, max(count - self.degree, 0))), self.degree
        while filled_count < count:
            lag_scale = 1 << (filled_count // self.degree).bit_length() - 1
            block_length = min(lag_scale * self.lags[0], count - filled_count)
            values[filled_count : filled_count + block_length] = reduce(
                np.bitwise_xor, (values[filled_count - k * lag_scale :][:block_length] for k in self.lags)
            )
            filled_count += block_length
        return values[:count]


@dataclass(frozen=True)
class PrbsPattern:
    """The symbol sequence that an LFSR's bits map to, most significant bit first.

    With `lane_offsets`, bit j of symbol n is instead the LFSR's bit n + `lane_offsets`[j]: each bit is a delayed copy.
    """

    name: str
    lfsr: Lfsr
    constellation: Constellation
    is_inverted: bool = False
    lane_offsets: tuple[int, ...] = ()
    is_periodic = True

    @classmethod
    def from_name(cls, name: str, constellation: Constellation | None = None) -> PrbsPattern:
        """Return the pattern `name`. "prbs13q" and "prbs31q" are PAM4; others start with all ones, NRZ by default."""
        canonical_name = parse_pattern_name(name)
        if canonical_name not in PRBS_NAMES:
            raise InputError(f"unknown pattern {name!r}; choose from {', '.join(PATTERN_NAMES)}")
        degree = int(canonical_name[4:].rstrip("q"))
        if not canonical_name.endswith("q"):
            modulation = constellation or Constellation.named("nrz")
            if len(modulation) != 1 << modulation.bits_per_symbol:
                raise InputError(
                    f"{canonical_name} needs a modulation whose order is a power of two, not {modulation.name}"
                )
            return cls(canonical_name, Lfsr(_TAPS_BY_DEGREE[degree], (1 << degree) - 1), modulation)
        if constellation is not None and len(constellation) != 4:
            raise InputError(f"{canonical_name} has four levels, but {constellation.name} has {len(constellation)}")
        register, is_inverted = _PAM4_SEEDS[degree]
        state = Lfsr(_TAPS_BY_DEGREE[degree], int(register, 2)).compute_state(degree)
        return cls(canonical_name, Lfsr(_TAPS_BY_DEGREE[degree], state), Constellation.named("pam4"), is_inverted)

    @property
    def is_bits(self) -> bool:
        return not self.name.endswith("q")

    def with_lanes(self, offsets: Sequence[int]) -> PrbsPattern:
        """Return the pattern whose bits are copies at these `offsets`, the first of which is 0.

        The XOR of two copies is a third, which a Gray mapper would turn into the same signal. That explanation
        of a lane is chosen only if its delay is far shorter.
        """
        lfsr, half_period, lanes = self.lfsr, len(self) // 2, list[int]()
        for offset in offsets:
            states = (lfsr.compute_state(offset) ^ lfsr.compute_state(other) for other in offsets[: len(lanes)])
            equivalents = (offset, *(lfsr.find_position(state) for state in states if state))
            delays = [(each + half_period) % len(self) - half_period for each in equivalents]
            shortest = min(delays, key=abs)
            lanes.append(shortest if _MIN_DELAY_RATIO * abs(shortest) < abs(delays[0]) else delays[0])
        return replace(self, lane_offsets=tuple(lanes))

    def __len__(self) -> int:
        return self.lfsr.period

    def read(self, start: int, count: int) -> Array:
        """Return `count` symbol indices from position `start`, wrapping at the period."""
        width = self.constellation.bits_per_symbol
        if self.lane_offsets:
            bits = np.column_stack([self.lfsr.generate_bits(start + offset, count) for offset in self.lane_offsets])
        else:
            bits = self.lfsr.generate_bits(start * width, count * width).reshape(count, width)
        codes = reduce(lambda high, low: high << 1 | low, bits.T[1:], bits[:, 0].astype(np.int16))
        index_by_code = np.argsort(self.constellation.codes).astype(np.int32)
        return np.take(index_by_code[::-1] if self.is_inverted else index_by_code, codes)


@cache
def generate_ssprq() -> Array:
    """Return one period of the short stress pattern random quaternary (IEEE 802.3, 120.5.11.2.3), as PAM4 indices."""
    sections = (
        Lfsr(_TAPS_BY_DEGREE[31], int(f"{register:031b}"[::-1], 2)).generate_bits(31, bit_count)
        for register, bit_count in _SSPRQ_SECTIONS
    )
    bits, pam4 = 1 - np.tile(np.concatenate(list(sections)), 2), Constellation.named("pam4")
    halves = pam4.from_bits(bits), pam4.from_bits(bits[1:-1])
    for half in halves:
        inverted = half[-len(halves[0]) // 2 :]
        inverted[:] = 3 - inverted
    indices = np.concatenate(halves)
    indices.flags.writeable = False
    return indices


def parse_pattern_name(text: str) -> str | None:
    """Return the canonical name, such as "prbs13q" for "PRBS-13Q", or None if `text` is not of that form."""
    canonical_name = re.sub(r"[\s_-]", "", text.lower())
    return canonical_name if re.fullmatch(r"prbs\d*q?|ssprq", canonical_name) else None
