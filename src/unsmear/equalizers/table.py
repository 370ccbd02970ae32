"""The registry of equalizer classes, and the parser of specifications such as "dfe:taps=31,feedback=3"."""

import inspect
import json
import re
from annotationlib import Format
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from unsmear.core.errors import InputError
from unsmear.core.validation import validate_choice
from unsmear.equalizers.base import Equalizer
from unsmear.equalizers.fnm import FNMEqualizer
from unsmear.equalizers.linear import LinearEqualizer
from unsmear.equalizers.lre import LREEqualizer
from unsmear.equalizers.trellis import TrellisEqualizer
from unsmear.equalizers.volterra import VolterraEqualizer
from unsmear.modulation.constellation import Constellation


class SizeSettings(TypedDict, total=False):
    """The constructor keywords with which the model search limits a family's cost."""

    taps: int | tuple[int, int, int]
    feedback: int
    hidden: int
    memory: int
    cancel: bool
    shorten: bool


# Each family's class, and the settings that override the class's automatic sizes.
NAMES: dict[str, tuple[type[Equalizer[Any]], dict[str, Any]]] = {
    "slicer": (LinearEqualizer, {"taps": 1}),
    "ffe": (LinearEqualizer, {}),
    "dfe": (LinearEqualizer, {"feedback": None}),
    "volterra": (VolterraEqualizer, {}),
    "lre": (LREEqualizer, {}),
    "fnm": (FNMEqualizer, {}),
    "trellis": (TrellisEqualizer, {}),
}
CLASSES_BY_KIND = {cls.kind: cls for cls, _ in NAMES.values()}  # By the `kind` in a saved file.


def restore_equalizer(state: dict[str, Any], own_classes: Iterable[type[Equalizer[Any]]]) -> Equalizer[Any]:
    """Return the equalizer saved in `state`, whose class is the package's or among `own_classes`."""
    return {**CLASSES_BY_KIND, **{cls.kind: cls for cls in own_classes}}[state["kind"]].from_state(state)


def create_equalizer(
    family: str, constellation: Constellation, sps: int, threads: int | None, settings: Mapping[str, object]
) -> Equalizer[Any]:
    """Return an equalizer of the `family` in `NAMES`. `fit` chooses the sizes that `settings` does not give."""
    cls, family_settings = NAMES[family]
    return cls(constellation, sps=sps, threads=threads, **{**cls.automatic, **family_settings, **settings})


def parse_equalizer(text: str, constellation: Constellation, sps: int, threads: int | None) -> Equalizer[Any]:
    """Return the equalizer that `text` specifies, as "family" or "family:name=value,..."."""
    name, _, settings_text = text.partition(":")
    name = validate_choice(name.strip(), "the equalizer, if not auto,", NAMES)
    keywords = [key for key in _list_keywords(NAMES[name][0]) if key not in ("constellation", "sps", "threads")]
    options = {}
    for item in filter(str.strip, re.split(r",(?!\s*\d)", settings_text)):
        key, separator, value = (part.strip().lower() for part in item.partition("="))
        if not separator:
            raise InputError(f"write an equalizer's settings as name=value, not {item!r}")
        options[validate_choice(key, f"a setting of {name}", keywords)] = _parse_value(value)
    return create_equalizer(name, constellation, sps, threads, options)


def _list_keywords(cls: type) -> list[str]:
    """Return the constructor keywords of `cls`, and its parent's if it forwards `**options`."""
    parameters = inspect.signature(cls, annotation_format=Format.FORWARDREF).parameters
    keywords = [key for key, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD]
    return (
        keywords if len(keywords) == len(parameters) else list(dict.fromkeys(keywords + _list_keywords(cls.__mro__[1])))
    )


def _parse_value(value: str) -> Any:
    """Return `value` as a number, boolean or None; a list, from 15,7,5 or (15, 7, 5); or else a string."""
    numbers = value.strip("()[]")
    try:
        return json.loads("null" if value == "none" else f"[{numbers}]" if "," in value else numbers)
    except ValueError:
        return value
