"""Sample rate estimation from file metadata or from a time column."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from unsmear.formats.source import Setting
from unsmear.formats.time_axis import TimeAxis

# Matched case-insensitively, so "m" is milli here; `_parse_declaration` reads it as mega in a rate.
_SI_PREFIXES = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "m": 1e-3, "k": 1e3, "g": 1e9}
# Keys, reduced to lowercase letters, that declare a sample rate or interval: (pattern, is a rate, is generic), the most
# explicit first. A generic key may describe the symbols instead. Tektronix measures an interval from I to Q.
_RATE_KEYS = (
    (r"(sampl(e|ing)|samp)(rate|freq|frequency)|fsamp|samplespersecond", True, False),
    (r"fs|s(rate|freq|frequency)", True, False),
    (
        r"(sampl(e|ing)|horiz(ontal)?|time|[xt])(interval|inc|increment)|sampl(e|ing)(time|period)|timestep"
        r"|[xt]delta|delta[xt]|dt|(signal|time|h)resolution",
        False,
        False,
    ),
    (r"rate", True, True),
    (r"interval|inc|increment|(horiz(ontal)?|time|[xt])?period|ts", False, True),
)
_UNIT = r"([fpnuµμmkg]?)(?:hz|sa?/s|sps|sa|s|sec|secs|seconds?)"
_UNIT_SUFFIX = re.compile(rf"(?:[\s(\[/_]|^){_UNIT}[\s)\]:=]*$", re.IGNORECASE)
# A number with an optional unit and optional channel labels, as in `CH1:40 ps`.
_QUANTITY = re.compile(rf"(?:\w+:)?\s*([-+]?[\d.]+(?:e[-+]?\d+)?)\s*(?:{_UNIT}|([kmg]))?(?: +\w+:.*)?", re.IGNORECASE)
# Headers of time and index columns, which are axes rather than signals.
_TIME_HEADER = re.compile(r"(time\w*|t|zeit|temps|tiempo|x-axis|(milli|micro|nano|pico)?sec(ond)?s?)\b", re.IGNORECASE)
_INDEX_HEADER = re.compile(r"(index|idx|n|nr|no|#|sequence|sample[\s_]?(index|number|no|#)|unnamed: 0)\.?($| \()", re.I)
_SI_PREFIX_NAMES = {"milli": 1e-3, "micro": 1e-6, "nano": 1e-9, "pico": 1e-12}
_ROUNDING_TOLERANCE = 1e-14  # Relative. Removes the float64 rounding error of unit scaling and inversion.
_MIN_RATE_UNCERTAINTY = 1e-10  # Relative. Lets a rate be rounded even if the times are exactly linear.
_DECLARED_RATE_TOLERANCE = 1e-6  # Relative. A declared rate this close to the estimate is always preferred.
_CONFLICT_TOLERANCE = 1e-3  # Relative. Two declarations this close are one rate, printed to different precisions.
_FLOAT64_DIGITS = 16  # Significant decimal digits of a float64.


class _Declaration(NamedTuple):
    """A sample rate in Hz that the setting `key` declares. The fields are in order of precedence."""

    is_generic: bool
    negative_depth: int
    key_rank: int
    key: str
    rate: float


def to_positive_float(value: Any) -> float | None:
    """Return `value` as a float if it is positive and finite, otherwise None."""
    try:
        return float(value) if 0 < float(value) < math.inf else None
    except TypeError, ValueError, OverflowError:
        return None


def select_sample_rate(settings: Iterable[Setting], label: str) -> tuple[float | None, tuple[str, ...]]:
    """Return the rate in Hz from `settings` such as ("Sample Interval", "40 ps") or ("fs", 2.5e10), and warnings.

    The most explicit key in the deepest scope is used, whatever the order. `label` names the file in a warning.
    """
    declarations: dict[tuple[str, int], _Declaration] = {}
    for setting in settings:
        if declaration := _parse_declaration(setting):
            declarations.setdefault((setting.key, setting.depth), declaration)  # Text offers a key two adjacent cells.
    if not declarations:
        return None, ()
    best, *others = sorted(declarations.values())
    return best.rate, tuple(
        f"{label}: {best.key} gives a sample rate of {best.rate:g} Hz, but {other.key} gives {other.rate:g} Hz; "
        "the first is used unless --rate is given"
        for other in others
        if (other.is_generic, other.negative_depth) == (best.is_generic, best.negative_depth)
        and _RATE_KEYS[other.key_rank][1] == _RATE_KEYS[best.key_rank][1]
        and abs(other.rate / best.rate - 1) > _CONFLICT_TOLERANCE
    )


def _parse_declaration(setting: Setting) -> _Declaration | None:
    key = re.sub(r"[^a-z]", "", _UNIT_SUFFIX.sub("", setting.key).lower()) or setting.key.strip().lower()
    key_rank = next((rank for rank, (pattern, _, _) in enumerate(_RATE_KEYS) if re.fullmatch(pattern, key)), None)
    if key_rank is None or not (quantity := _QUANTITY.fullmatch(str(setting.value).strip())):
        return None
    _, is_rate, is_generic = _RATE_KEYS[key_rank]
    key_unit = _UNIT_SUFFIX.search(setting.key)
    prefix = quantity[2] or quantity[3] or (key_unit[1] if key_unit and key_unit.start() else "")
    scale = 1e6 if is_rate and prefix.lower() == "m" else _SI_PREFIXES.get(prefix.lower(), 1.0)
    number = to_positive_float((to_positive_float(quantity[1]) or 0) * scale)
    rate = number and to_positive_float(_round_to_tolerance(number if is_rate else 1 / number, _ROUNDING_TOLERANCE))
    return _Declaration(is_generic, -setting.depth, key_rank, setting.key, rate) if rate else None


def is_time_header(header: str) -> bool:
    return bool(
        _TIME_HEADER.match(header.replace("_", " "))
        or re.search(r"([(\[]|\bin )[pnuµμm]?s(ec(ond)?s?)?([)\]]|$)", header, re.I)
    )


def is_index_header(header: str) -> bool:
    return bool(_INDEX_HEADER.match(header))


def estimate_sample_rate(axis: TimeAxis, header: str, declared_rate: float | None) -> float | None:
    """Return the rate in Hz from the interval of `axis`, or the more exact `declared_rate` if it agrees."""
    if is_index_header(header) or (axis.is_row_index and (declared_rate or not is_time_header(header))):
        return declared_rate
    rate = to_positive_float(1 / axis.interval / _parse_time_unit(header))
    uncertainty = max(axis.uncertainty, _MIN_RATE_UNCERTAINTY)
    if rate is None or (declared_rate and abs(declared_rate / rate - 1) <= max(uncertainty, _DECLARED_RATE_TOLERANCE)):
        return declared_rate
    return _round_to_tolerance(rate, uncertainty / 2)


def _parse_time_unit(header: str) -> float:
    """Return the time unit of a column `header` in seconds."""
    named_scales = (scale for word, scale in _SI_PREFIX_NAMES.items() if f"{word}sec" in header.lower())
    unit = _UNIT_SUFFIX.search(header)
    return next(named_scales, _SI_PREFIXES.get(unit[1].lower(), 1.0) if unit else 1.0)


def _round_to_tolerance(value: float, tolerance: float) -> float:
    """Return `value` rounded to the fewest significant digits within the relative `tolerance`."""
    rounded = (float(f"{value:.{digits}e}") for digits in range(_FLOAT64_DIGITS))
    return next((candidate for candidate in rounded if abs(candidate - value) <= tolerance * value), value)
