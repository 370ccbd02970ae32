"""Validation of well-formed archives with inconsistent contents."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from helpers import run_stream
from stored_models import CentroidEqualizer

import unsmear as us
from unsmear.serialization.archive import read_state, write_state

LONG_CHANNEL_TAPS = [1, 0.5, 0.2, 0, 0, 0.15, 0, -0.1]

CASES = {
    "lms": lambda: us.LinearEqualizer("pam4", rule="lms", feedback=2),
    "nlms": lambda: us.LinearEqualizer("qpsk", adapt=True),
    "rls": lambda: us.LinearEqualizer("pam4", rule="rls", feedback=2),
    "cma": lambda: us.LinearEqualizer("qpsk", rule="cma"),
    "rde": lambda: us.LinearEqualizer("pam4", rule="rde"),
    "volterra": lambda: us.VolterraEqualizer("pam4", taps=(7, 3, 2)),
    "lre": lambda: us.LREEqualizer("qpsk", hidden=4, feedback=1, adapt=True),
    "fnm": lambda: us.FNMEqualizer("bpsk", memory=2),
    "trellis": lambda: us.TrellisEqualizer("bpsk", memory=1, cancel=False, algorithm="viterbi"),
    "canceller": lambda: us.TrellisEqualizer("bpsk", memory=1),
}


@cache
def simulate_signal(modulation):
    return us.channels.FIRChannel(modulation, LONG_CHANNEL_TAPS, snr_db=12).simulate(4000, seed=1)


def continue_stream(equalizer):
    samples, tx_symbols = simulate_signal(equalizer.constellation.name)
    count = 300 // equalizer.sps
    parts = [
        equalizer.process(samples[: count * equalizer.sps], tx_symbols[:count]),
        equalizer.process(samples[300:500]),
    ]
    return us.Detection.join([*parts, equalizer.flush()]).posterior


@cache
def build_midstream_equalizer(name):
    equalizer = CASES[name]()
    samples, tx_symbols = simulate_signal(equalizer.constellation.name)
    prior = np.ones((300, equalizer.constellation.bits_per_symbol))
    equalizer.fit(samples, tx_symbols).process(samples[:300], tx_symbols[:300], prior=prior)
    return equalizer


def walk_tree(tree, path=()):
    for key, value in tree.items():
        yield (*path, key), value
        if isinstance(value, dict):
            yield from walk_tree(value, (*path, key))


def replace_value(state, path, value):
    return {**state, path[0]: replace_value(state[path[0]], path[1:], value) if path[1:] else value}


def replace_random_entry(array, value, generator):
    changed = array.astype(np.result_type(array, np.float32) if isinstance(value, float) else array.dtype)
    changed.flat[generator.integers(array.size)] = value
    return changed


def generate_invalid_values(value, generator):
    """Return replacements for `value`: those that must be rejected, and those that may load but must not crash."""
    if isinstance(value, np.ndarray) and value.size:
        must_reject = [replace_random_entry(value, np.nan, generator), value[..., None], value.astype(str), 1.5]
        may_accept = [value[1:], value[..., 1:], value[:0], np.concatenate([value, value]), 0 * value, None]
        may_accept += [
            value.astype(complex),
            value.real.astype(np.int64),
            replace_random_entry(value.astype(int), 2**40, generator) if value.dtype.kind != "c" else value.real,
            replace_random_entry(value, 100, generator),
            value[::-1],
        ]
        return must_reject, may_accept + ([-value] if value.dtype.kind in "ifc" else [])
    if type(value) in (int, float, complex):
        return [float("nan"), "1", [1]], [-1, 0, value + 1, 10**9, -(10**9), 10**400, float("inf"), 1j, None]
    return [], [None, 3, {}, not value if isinstance(value, bool) else True]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_modified_field_is_rejected_or_safe(name, tmp_path, monkeypatch):
    def load_tree(tree):
        monkeypatch.setattr("unsmear.loading.read_state", lambda _: copy.deepcopy(tree))  # Avoids file I/O.
        return us.load(path)

    path, generator = tmp_path / "model", np.random.default_rng(0)
    build_midstream_equalizer(name).save(path)
    state = read_state(path)
    assert (state["learned"].get("model", {}).get("canceller") is not None) == (name == "canceller")
    np.testing.assert_array_equal(
        continue_stream(us.load(path)), continue_stream(copy.deepcopy(build_midstream_equalizer(name)))
    )
    for key_path, value in walk_tree(
        {key: state[key] for key in ("scale", "is_complex", "stream", "learned", "settings")}
    ):
        must_reject, may_accept = generate_invalid_values(value, generator)
        for invalid_value in must_reject:
            with pytest.raises(us.InputError):
                load_tree(replace_value(state, key_path, invalid_value))
        for invalid_value in may_accept:
            try:
                loaded = load_tree(replace_value(state, key_path, invalid_value))
            except us.InputError:
                continue
            print(key_path, invalid_value)  # Shown only on a failure.
            loaded.describe()
            try:
                posterior = continue_stream(loaded)
            except us.InputError:
                continue
            assert posterior.shape[1] == len(loaded.constellation)


@pytest.mark.parametrize(
    "key_path",
    [
        ("learned", "features", "lags"),
        ("view", "filter", "features", "lags"),
        ("view", "filter", "features", "sps"),
        ("view", "polarity"),
    ],
)
def test_receiver_model_fields_are_validated(key_path, tmp_path):
    samples, tx_symbols = simulate_signal("bpsk")
    us.equalize(samples, reference=tx_symbols, modulation="bpsk", equalizer="ffe").save_model(
        path := tmp_path / "model"
    )
    state = read_state(path)
    write_state(path, replace_value(state, key_path, dict(walk_tree(state))[key_path] * 10**4))
    with pytest.raises(us.InputError, match="does not hold a model"):
        us.Model.load(path)


def test_error_names_file_and_field(tmp_path):
    build_midstream_equalizer("rls").save(path := tmp_path / "model")
    write_state(path, replace_value(read_state(path), ("learned", "inverse"), np.ones((2, 3, 3))))
    with pytest.raises(us.InputError, match="model is damaged: the shape of RLS's inverse"):
        us.load(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_unloadable_state_is_not_saved(tmp_path):
    samples, tx_symbols = simulate_signal("pam4")
    equalizer = us.LinearEqualizer("pam4", rule="lms", step=2, feedback=2).fit(samples, tx_symbols)
    equalizer.save(path := tmp_path / "model")
    equalizer.process(samples[:120], tx_symbols[:120])
    with pytest.raises(us.InputError, match="diverged"):
        equalizer.save(path)
    assert us.load(path).locked
    equalizer.process(samples[120:], tx_symbols[120:])
    equalizer.save(path)  # It has now detected loss of lock.
    assert not us.load(path).locked


def test_separate_equalizers_are_thread_safe():
    def fit_and_process(name):
        equalizer = CASES[name]()
        return continue_stream(equalizer.fit(*simulate_signal(equalizer.constellation.name)))

    sequential = [fit_and_process(name) for name in CASES]
    with ThreadPoolExecutor(6) as pool:
        for expected, actual in zip(sequential * 2, pool.map(fit_and_process, [*CASES] * 2), strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_every_missing_key_is_rejected_and_named(name, tmp_path):
    build_midstream_equalizer(name).save(path := tmp_path / "model")
    state = read_state(path)
    for key_path, _ in walk_tree({key: state[key] for key in state.keys() - {"format", "version", "kind"}}):
        incomplete = parent = copy.deepcopy(state)
        for key in key_path[:-1]:
            parent = parent[key]
        del parent[key_path[-1]]
        write_state(path, incomplete)
        with pytest.raises(us.InputError, match=f"no key '{key_path[-1]}'"):
            us.load(path)


@pytest.mark.parametrize("known_count", [0, 50, 100])
def test_user_class_without_history_resumes_mid_stream(tmp_path, known_count):
    class MemorylessEqualizer(CentroidEqualizer):
        _history = 0

    samples, tx_symbols = us.channels.FIRChannel("pam4", snr_db=20).simulate(2000)
    equalizer = MemorylessEqualizer("pam4").fit(samples, tx_symbols)
    equalizer.process(samples[:100], np.ma.masked_array(tx_symbols[:100], np.arange(100) >= known_count))
    equalizer.save(tmp_path / "model")
    resumed = run_stream(us.load(tmp_path / "model", MemorylessEqualizer), samples[100:])
    np.testing.assert_array_equal(resumed.llr, run_stream(equalizer, samples[100:]).llr)
