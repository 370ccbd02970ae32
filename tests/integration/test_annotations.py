"""Code that inspects annotations accepts `type` aliases, and names that exist only for a type checker."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import api
import numpy as np
import pytest

import unsmear as us
from unsmear.channels import registry as link_table
from unsmear.core.arrays import Array
from unsmear.equalizers import table as equalizer_table
from unsmear.serialization.records import restore_value

if TYPE_CHECKING:
    from decimal import Decimal


@dataclass
class Taps:
    values: Array


type OptionalTaps = Taps | None


@dataclass
class UserState:
    taps: OptionalTaps
    limit: Decimal | None


class UserEqualizer(us.LinearEqualizer):
    def __init__(self, constellation, *, limit: Decimal | None = None, **options):
        super().__init__(constellation, **options)
        self.limit = limit


def make_link(constellation, *, snr_db, limit: Decimal | None = None):
    return us.channels.FIRChannel(constellation, snr_db=snr_db)


def test_saved_state_is_rebuilt_and_validated_through_aliases():
    state = restore_value(UserState, {"taps": {"values": np.ones(2)}, "limit": None}, "state")
    assert isinstance(state.taps, Taps)
    with pytest.raises(us.InputError, match="values"):
        restore_value(UserState, {"taps": {"values": 1.0}, "limit": None}, "state")


def test_equalizer_settings_are_listed_without_evaluating_annotations(monkeypatch):
    monkeypatch.setitem(equalizer_table.NAMES, "user", (UserEqualizer, {}))
    assert equalizer_table.parse_equalizer("user:limit=3,taps=5", us.Constellation.named("nrz"), 1, 1).limit == 3


def test_link_settings_are_listed_without_evaluating_annotations():
    assert link_table._Entry(make_link, "bpsk").settings == ["modulation", "limit"]


def test_reference_signatures_omit_annotations():
    assert api.format_signature("make_link", make_link) == "make_link(constellation, *, snr_db, limit=None)"
