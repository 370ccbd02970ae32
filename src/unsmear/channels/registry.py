"""Registry of the built-in links, and their construction from settings such as a TOML file's."""

import difflib
import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unsmear.channels.amplifier import Rapp, Saleh
from unsmear.channels.backplane import Backplane
from unsmear.channels.fir import NMP, FIRChannel
from unsmear.channels.imdd import LCD, SSMF
from unsmear.channels.link import Link
from unsmear.channels.time_varying import DriftingChannel, RayleighChannel
from unsmear.core import validation
from unsmear.core.errors import InputError

DEFAULT_SNR_DB = 20.0  # For non-optical links, as `unsmear simulate --help` states.
_MIN_SNR_DB, _MAX_SNR_DB = -100, 300  # Sanity limits. At 300 dB the noise is near float64 rounding error.
_CALIBRATION_SYMBOL_COUNT = 2**14  # Simulated to measure an optical link's signal power. Trades time against accuracy.
_VALIDATION_SYMBOL_COUNT = 64  # Simulated only to expose invalid settings, so a few suffice.
_OPTICAL_NOISE_GAIN = 3  # The noise variance at an optical link's output when `noise_db` is 0.
_RESERVED_PARAMETERS = ("constellation", "snr_db", "options")  # Factory parameters that are not user settings.


def _create_drifting_link(constellation: str, *, drift: Any = 0.2, symbols: int = 100_000, **options: Any) -> Link:
    return DriftingChannel(FIRChannel(constellation, **{"taps": (1.0, 0.5, 0.2), **options}), drift, symbols)


@dataclass(frozen=True)
class _Entry:
    """A link's `factory` and default `modulation`, which is None for an optical link because its levels set it."""

    factory: Callable[..., Link]
    modulation: str | None

    @property
    def settings(self) -> list[str]:
        names = list(inspect.signature(self.factory, annotation_format=Format.FORWARDREF).parameters)
        if "options" in names:  # Forwarded to FIRChannel, except `taps` for Backplane, which computes them.
            inherited = inspect.signature(FIRChannel, annotation_format=Format.FORWARDREF).parameters
            names += [name for name in inherited if not (name == "taps" and self.factory is Backplane)]
        configurable = [name for name in dict.fromkeys(names) if name not in _RESERVED_PARAMETERS]
        return ["modulation", *configurable] if self.modulation else configurable


LINKS = {
    "awgn": _Entry(lambda constellation, *, snr_db: FIRChannel(constellation, snr_db=snr_db), "bpsk"),
    "fir": _Entry(FIRChannel, "pam4"),
    "nmp": _Entry(NMP, "pam4"),
    "backplane": _Entry(Backplane, "pam4"),
    "lcd": _Entry(LCD, None),
    "ssmf": _Entry(SSMF, None),
    "saleh": _Entry(Saleh, "apsk16"),
    "rapp": _Entry(Rapp, "qam16"),
    "rayleigh": _Entry(RayleighChannel, "qpsk"),
    "drifting": _Entry(_create_drifting_link, "pam4"),
}


def format_unknown_key_error(key: str, known: Collection[str], owner: str) -> str:
    """Return the error message for a `key` that is not among the `known` keys of `owner`."""
    close_matches = difflib.get_close_matches(key.lower(), known, 1)
    suggestion = f"did you mean {close_matches[0]!r}?" if close_matches else f"valid keys are {', '.join(known)}"
    return f"unknown key {key!r} for {owner}; {suggestion}"


def create_link(name: str, snr_db: float | None = None, settings: Mapping[str, Any] | None = None) -> Link:
    """Create the link `name` from `settings`: `modulation` and its constructor's keywords.

    A complex value may be a string such as "0.3+0.1j".
    If `snr_db` is None, an optical link uses its `noise_db`, and any other link uses `DEFAULT_SNR_DB`.
    """
    name = validation.validate_choice(name, "the link", LINKS)
    entry, parsed_settings = (
        LINKS[name],
        {key: _parse_complex_strings(value) for key, value in (settings or {}).items()},
    )
    for key in parsed_settings:
        if key not in entry.settings:
            raise InputError(format_unknown_key_error(key, entry.settings, f"the link {name}"))
    if snr_db is not None:
        validation.validate_float(snr_db, "the SNR in dB", _MIN_SNR_DB, _MAX_SNR_DB)
        if "noise_db" in parsed_settings:
            raise InputError("give noise_db or an SNR, not both")
    try:
        with np.errstate(over="raise", invalid="raise", divide="raise"):
            link = _instantiate_link(entry, snr_db, parsed_settings)
            validation.validate_samples(link.simulate(_VALIDATION_SYMBOL_COUNT)[0])
    except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
        settings_text = ", ".join(f"{key} = {value!r}" for key, value in parsed_settings.items())
        raise InputError(f"the link {name} cannot have {settings_text}: {error}") from error
    return link


def _instantiate_link(entry: _Entry, snr_db: float | None, parsed_settings: dict[str, Any]) -> Link:
    if entry.modulation is not None:
        keywords = {key: value for key, value in parsed_settings.items() if key != "modulation"}
        effective_snr_db = DEFAULT_SNR_DB if snr_db is None else snr_db
        return entry.factory(parsed_settings.get("modulation", entry.modulation), snr_db=effective_snr_db, **keywords)
    if snr_db is None:
        return entry.factory(**parsed_settings)
    noiseless_samples = entry.factory(**parsed_settings, noise_db=-math.inf).simulate(_CALIBRATION_SYMBOL_COUNT)[0]
    noise_db = 10 * math.log10(noiseless_samples.var() / _OPTICAL_NOISE_GAIN) - snr_db
    return entry.factory(**parsed_settings, noise_db=noise_db)


def _parse_complex_strings(value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_complex_strings(item) for item in value]
    try:
        return complex(value.replace(" ", "")) if isinstance(value, str) and value.endswith("j") else value
    except ValueError:
        return value
