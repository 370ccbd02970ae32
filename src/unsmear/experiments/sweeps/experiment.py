"""The experiment file: its schema, its validation and its sweep points."""

import logging
import os
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from unsmear.channels.registry import create_link, format_unknown_key_error
from unsmear.channels.time_varying import RayleighChannel
from unsmear.core.errors import InputError
from unsmear.equalizers.table import parse_equalizer
from unsmear.experiments.sweeps.blocks import KNOWN_CHANNEL, SweepPoint, has_known_channel_bound
from unsmear.receiver.fitting import EqualizerSpec

_MIN_FADE_COUNT = 20  # Independent fades per point. A rule of thumb: with fewer, confidence intervals are too narrow.
# Accepts integral floats, because TOML parses 1e6 as a float.
_Count = Annotated[int, BeforeValidator(lambda value: int(value) if type(value) is float and not value % 1 else value)]
_SNRList = Annotated[list[Annotated[float, Field(ge=-100, le=300)]], Field(min_length=1)]


class LinkEntry(BaseModel):
    """One [[links]] table. Its other keys are link settings, which `create_link` validates."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True)

    kind: str
    name: Annotated[str, Field(min_length=1)] | None = None
    snr_db: _SNRList | None = None

    @property
    def label(self) -> str:
        return self.name or self.kind


class Experiment(BaseModel):
    """A sweep configuration. A point stops once it has both `min_errors` and `min_blocks`, or at `max_bits`.

    `train` and `block` are the training and scored symbols per block. `bound` adds the known-channel BCJR detector.
    """

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    links: list[LinkEntry] = Field(min_length=1)
    equalizers: list[str] = Field(default=["auto"], min_length=1)
    snr_db: _SNRList | None = None
    min_errors: _Count = Field(default=200, ge=1)
    max_bits: _Count = Field(default=10**7, ge=1, le=10**11)
    min_blocks: _Count = Field(default=1, ge=1)
    train: _Count = Field(default=10_000, ge=16, le=10**7)
    block: _Count = Field(default=10**6, ge=256, le=10**8)
    seed: _Count = Field(default=0, ge=0)
    bound: bool = True

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Read and validate the TOML file at `path`."""
        try:
            return cls.from_dict(tomllib.loads(Path(path).read_text("utf-8-sig")))
        except OSError as error:
            raise InputError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{os.fspath(path)} is not TOML: {error}") from error
        except InputError as error:
            raise InputError(f"{os.fspath(path)}: {error}") from error

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Validate the parsed file. Every link and equalizer is constructed, so that invalid settings fail early."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError("; ".join(map(cls._format_validation_error, error.errors()))) from error

    @classmethod
    def _format_validation_error(cls, details: Mapping[str, Any]) -> str:
        location = " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in details["loc"])
        if details["type"] == "extra_forbidden":
            return format_unknown_key_error(location, cls.model_fields, "an experiment")
        if details["type"] == "missing":
            return f"{location} is missing" + (
                f" among {', '.join(details['input'])}" if len(details["loc"]) > 1 else ""
            )
        if details["type"] == "value_error":
            return str(details["ctx"]["error"])
        hint = "write each link as a [[links]] table" if details["type"] == "model_type" else details["msg"].lower()
        return f"{location}: {hint}, not {details['input']!r}"

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        _validate_unique([entry.label for entry in self.links], "links; give each a unique name")
        _validate_unique(self.equalizers, "equalizers")
        for entry in self.links:
            snrs_db = entry.snr_db or self.snr_db or []
            link = create_link(entry.kind, snrs_db[0] if snrs_db else None, entry.model_extra)
            if not snrs_db:
                raise InputError(f"the link {entry.label} has no snr_db; set it at the top level or in its table")
            _validate_unique(snrs_db, "snr_db")
            if isinstance(link, RayleighChannel) and self._estimate_min_fade_count(link) < _MIN_FADE_COUNT:
                hint = "increase min_blocks and max_bits, or its confidence intervals will be too narrow"
                logging.getLogger("unsmear").warning(f"a point of {entry.label} may span too few fades; {hint}")
            for name in self.equalizers:
                if not EqualizerSpec(name, link.constellation, 1).is_automatic:
                    parse_equalizer(name, link.constellation, link.sps, 1)
        return self

    def _estimate_min_fade_count(self, link: RayleighChannel) -> float:
        """Return the independent fades in the shortest run: one per block, plus one per half Doppler period."""
        symbol_count = min(self.min_blocks * self.block, self.max_bits // link.constellation.bits_per_symbol)
        return -(-symbol_count // self.block) + 2 * symbol_count * link.doppler

    def iter_points(self) -> Iterator[tuple[str, int, SweepPoint]]:
        """Yield (link label, bits per symbol, point) for every combination of link, equalizer and SNR."""
        for entry in self.links:
            settings, snrs_db = entry.model_extra or {}, entry.snr_db or self.snr_db or []
            link = create_link(entry.kind, snrs_db[0], settings)
            for name in (
                [*self.equalizers, KNOWN_CHANNEL] if self.bound and has_known_channel_bound(link) else self.equalizers
            ):
                for snr_db in snrs_db:
                    point = SweepPoint(
                        entry.kind.lower(), settings, float(snr_db), name, self.train, self.block, self.seed
                    )
                    yield entry.label, link.constellation.bits_per_symbol, point


def _validate_unique(values: list[Any], context: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise InputError(f"{value!r} occurs {count} times in {context}")
