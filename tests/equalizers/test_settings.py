"""Validation of settings, alone and against the training data."""

import numpy as np
import pytest
from custom_equalizer import SparseEqualizer

import unsmear as us
from unsmear.equalizers.table import NAMES, parse_equalizer

SAMPLES, TX_SYMBOLS = us.channels.FIRChannel("pam4", [1, 0.3], snr_db=30).simulate(600, seed=1)

PILOTS = np.ma.array(TX_SYMBOLS, mask=np.arange(600) % 2)


def create_pam4_equalizer(name):
    return parse_equalizer(name, us.Constellation.named("pam4"), 1, 1)


@pytest.mark.parametrize(
    ("name", "tx_symbols"),
    [
        *((f"{family}:delay=8192", TX_SYMBOLS) for family in ("ffe", "dfe", "volterra", "lre")),
        *((f"{family}:taps=1024", TX_SYMBOLS) for family in ("ffe", "lre")),
        *((f"{family}:feedback=3", PILOTS) for family in ("dfe", "volterra", "lre")),
        ("dfe", PILOTS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fit_without_usable_training_rows_is_rejected(name, tx_symbols):
    with pytest.raises(us.InputError, match="too few consecutive symbols"):
        create_pam4_equalizer(name).fit(SAMPLES, tx_symbols)


@pytest.mark.parametrize("name", ["ffe", "volterra", "lre", "fnm", "trellis"])
def test_isolated_pilots_suffice_without_feedback(name):
    equalizer = create_pam4_equalizer(name).fit(SAMPLES, PILOTS)
    assert np.mean(us.Detection.join([equalizer.process(SAMPLES), equalizer.flush()]).symbols != TX_SYMBOLS) < 0.15


@pytest.mark.parametrize("name", ["taps", "feedback_taps", "cost"])
def test_model_properties_raise_before_training(name):
    with pytest.raises(us.InputError, match="not trained"):
        getattr(create_pam4_equalizer("dfe"), name)


@pytest.mark.parametrize("setting", ["taps", "step"])
def test_number_beyond_float_range_is_rejected(setting):
    with pytest.raises(us.InputError, match=setting):
        us.LinearEqualizer("pam4", **{setting: 10**400})


@pytest.mark.parametrize("method", ["fit", "process"])
def test_term_limit_counts_both_parts_of_complex_samples(method):
    with pytest.raises(us.InputError, match="13,304 terms of complex samples"):
        getattr(us.VolterraEqualizer("pam4", taps=(30, 0, 21)), method)(SAMPLES * np.exp(1j), TX_SYMBOLS)


def test_rls_limit_counts_both_parts_and_is_checked_before_fitting():
    with pytest.raises(us.InputError, match="512 weights, not 1,001"):  # The fit would find too few symbols.
        us.LinearEqualizer("pam4", taps=500, rule="rls", delay=8192).fit(SAMPLES * np.exp(1j), TX_SYMBOLS)


@pytest.mark.parametrize("taps", [1, 7])
def test_volterra_with_one_size_equals_the_ffe(taps):
    volterra, linear = (
        create_pam4_equalizer(f"{family}:taps={taps}").fit(SAMPLES, TX_SYMBOLS) for family in ("volterra", "ffe")
    )
    assert volterra.describe()["nonlinear_taps"] == 0
    np.testing.assert_allclose(volterra.taps, linear.taps)


@pytest.mark.parametrize("name", ["ffe:adapt=no", "lre:normalize=off", "trellis:shorten=no", "trellis:cancel=off"])
def test_string_is_rejected_as_a_boolean(name):
    with pytest.raises(us.InputError, match="true or false"):
        create_pam4_equalizer(name)


def test_registered_subclass_is_parsed_with_its_inherited_keywords(monkeypatch):
    monkeypatch.setitem(NAMES, "sparse", (SparseEqualizer, {}))
    model = us.equalize(SAMPLES, reference=TX_SYMBOLS, equalizer="sparse:kept=3,taps=9,feedback=1").summary()["model"]
    assert (model["kind"], model["taps"], model["feedback"]) == ("sparse", 3, 1)
    with pytest.raises(us.InputError, match="one of kept, taps, feedback, rule"):
        create_pam4_equalizer("sparse:options=1")


def test_log_likelihood_of_samples_requires_their_symbols():
    with pytest.raises(us.InputError, match="both samples and sent"):
        us.FiniteNormalMixture("pam4", 1).fit(SAMPLES, TX_SYMBOLS).log_likelihood(SAMPLES)


def test_from_channel_validates_sps_like_the_constructor():
    assert us.TrellisEqualizer.from_channel("bpsk", [[-1, -1], [1, 1]], 0.1, sps=2.0).sps == 2
    with pytest.raises(us.InputError, match="sps"):
        us.TrellisEqualizer.from_channel("bpsk", [-1, 1], 0.1, sps=0)
