"""Conformance suite: the streaming contract and the known failure modes of equalizers, on every equalizer class."""

import copy
import importlib
import inspect
import itertools
import pickle
import pkgutil
from functools import cache, partial

import numpy as np
import pytest
from custom_equalizer import SparseEqualizer
from helpers import (
    assert_identical,
    assert_no_more_errors,
    compute_pam_ber,
    count_bit_errors,
    find_best_llr_scale,
    generate_prbs,
    mask_after_training,
    run_stream,
)

import unsmear as us
import unsmear.equalizers
from unsmear.channels import FIRChannel
from unsmear.dsp.pulses import compute_raised_cosine_spectrum
from unsmear.equalizers.table import CLASSES_BY_KIND


def find_concrete_classes():
    modules = pkgutil.iter_modules(unsmear.equalizers.__path__, "unsmear.equalizers.")
    members = (vars(importlib.import_module(module.name)).values() for module in modules)
    classes = {member for member in itertools.chain(*members) if inspect.isclass(member)}
    return sorted((cls for cls in classes if issubclass(cls, us.Equalizer) and not inspect.isabstract(cls)), key=str)


# Every class is tested with automatically selected sizes. These settings cover its other code paths.
VARIANTS = {
    "trellis": [{"algorithm": "viterbi"}, {"shorten": False, "memory": 2}],
    "linear": [
        {"taps": 11, "feedback": 3, "rule": "lms"},
        {"taps": 15, "rule": "rls"},
        {"taps": 15, "rule": "cma", "adapt": False},
    ],
    "volterra": [{"taps": (11, 3, 2), "feedback": 1, "rule": "rls"}],
    "lre": [{"taps": 7, "hidden": 12, "feedback": 2, "momentum": 0.5, "batch": 2}],
}


def pytest_generate_tests(metafunc):
    """Parametrize `factory` with the package's and the example's classes, or with the class given by --equalizer."""
    class_name = metafunc.config.getoption("equalizer")
    classes = [pkgutil.resolve_name(class_name)] if class_name else [*find_concrete_classes(), SparseEqualizer]
    factories = [
        pytest.param(get_factory(cls, *settings.items()), id="-".join([cls.kind, *map(str, settings.values())]))
        for cls in classes
        for settings in [{}, *VARIANTS.get(cls.kind, [])]
        if settings.get("shorten", True) or not metafunc.definition.get_closest_marker("requires_filter")
    ]
    if "factory" in metafunc.fixturenames:
        metafunc.parametrize("factory", factories)


@cache
def get_factory(cls, *settings):
    return partial(cls, **{**cls.automatic, **dict(settings)})


TRAINING_LENGTH = 3000  # Symbols: enough for every equalizer class to converge on these links.
LINKS = {
    "real": FIRChannel("pam4", [0.12, 1, 0.3], snr_db=16),
    "complex": FIRChannel("qpsk", [0.2j, 0.8 - 0.6j, -0.1 + 0.3j], snr_db=9.5),
    "fractional": FIRChannel("bpsk", [0.2, 0.6, 1, 0.7, 0.1, -0.2], snr_db=6, sps=2),
    "real-on-complex": FIRChannel("bpsk", [0.3j, 0.6 + 0.8j, -0.4], snr_db=5),
}
HIGH_SNR_LINK = FIRChannel("bpsk", [1, 0.4, 0.1], snr_db=25)


@pytest.fixture(params=list(LINKS))
def link(request):
    return LINKS[request.param]


@cache
def _fit_cached_equalizer(factory, link):
    return factory(link.constellation, sps=link.sps).fit(*link.simulate(TRAINING_LENGTH, seed=100))


def fit_equalizer(factory, link, adapt=False, threads=None):
    """Return a new copy of the equalizer fitted to `link`. The fit itself is cached."""
    equalizer = copy.deepcopy(_fit_cached_equalizer(factory, link))
    equalizer.adapt, equalizer.threads = adapt, threads
    return equalizer


def process_in_chunks(equalizer, samples, tx_symbols, chunk_sizes, prior=None):
    """Process `samples` in chunks, cycling through `chunk_sizes`. A chunk with no known symbols gets None for them."""
    detections, start = [], 0
    for size in itertools.cycle(chunk_sizes):
        stop = min(start + size, len(samples))
        symbol_range = slice(-(-start // equalizer.sps), -(-stop // equalizer.sps))
        known_symbols = (
            None if tx_symbols is None or not np.ma.count(tx_symbols[symbol_range]) else tx_symbols[symbol_range]
        )
        chunk = samples[start:stop].copy()
        detections.append(equalizer.process(chunk, known_symbols, prior=None if prior is None else prior[symbol_range]))
        chunk[:] = np.nan  # A caller may reuse its buffer.
        if (start := stop) == len(samples):
            return us.Detection.join([*detections, equalizer.flush()])
    raise AssertionError


def test_every_class_is_public_and_can_be_loaded():
    assert set(find_concrete_classes()) == set(CLASSES_BY_KIND.values())
    assert all(getattr(us, cls.__name__) is cls for cls in find_concrete_classes())


def test_each_symbol_has_one_consistent_decision(factory, link):
    samples, tx_symbols = link.simulate(5001, seed=1)
    samples = samples[: len(samples) - link.sps + 1]  # Only the first sample of the last symbol remains.
    detection, constellation = run_stream(fit_equalizer(factory, link), samples), link.constellation
    assert detection.symbols.shape == (5001,)
    assert detection.posterior.shape == (5001, len(constellation))
    assert detection.llr.shape == detection.bits.shape == (5001, constellation.bits_per_symbol)
    np.testing.assert_allclose(detection.posterior.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(detection.bits, constellation.labels[detection.symbols])
    assert np.mean((detection.llr < 0) != detection.bits) < 0.003
    assert np.mean(detection.symbols != tx_symbols) < 0.02
    assert_identical(pickle.loads(pickle.dumps(detection)), detection)


@pytest.mark.parametrize("mode", ["frozen", "adapting", "online", "pilots"])
def test_output_is_independent_of_chunk_size(factory, link, mode):
    samples, tx_symbols = link.simulate(8500, seed=2)
    tx_symbols = {
        "online": mask_after_training(tx_symbols, 1234),
        "pilots": np.ma.masked_array(tx_symbols, np.arange(len(tx_symbols)) % 4500 < 4100),
    }.get(mode)

    def create_equalizer():
        if mode == "online":
            return factory(link.constellation, sps=link.sps)
        return fit_equalizer(factory, link, adapt=mode == "adapting")

    expected = run_stream(create_equalizer(), samples, tx_symbols)
    for chunk_sizes in ([0, 1, 19, 1, 0, 19], [4096], np.random.default_rng(0).integers(0, 3000, 40)):
        assert_identical(process_in_chunks(create_equalizer(), samples, tx_symbols, chunk_sizes), expected)


def test_output_is_independent_of_thread_count(factory):
    link = LINKS["real"]
    samples, _ = link.simulate(300_000, seed=3)
    assert_identical(*(run_stream(fit_equalizer(factory, link, threads=threads), samples) for threads in (1, 3)))


def test_priors_reduce_errors_and_are_excluded_from_extrinsic_llrs(factory):
    link = FIRChannel("pam4", [1, 0.3], snr_db=12)
    samples, tx_symbols = link.simulate(9000, seed=4)
    signs = 1 - 2.0 * link.constellation.labels[tx_symbols]
    prior = 3 * signs + np.random.default_rng(0).normal(0, np.sqrt(6), signs.shape)
    equalizer = fit_equalizer(factory, link)
    without_prior, with_prior = run_stream(equalizer, samples), run_stream(equalizer, samples, prior=prior)
    assert count_bit_errors(with_prior, tx_symbols) < 0.7 * count_bit_errors(without_prior, tx_symbols)
    np.testing.assert_allclose(with_prior.extrinsic + prior, with_prior.llr, atol=1e-4)
    assert_identical(process_in_chunks(equalizer, samples, None, [19, 1000], prior), with_prior)
    prior[5000, 0] += 2
    perturbed = run_stream(equalizer, samples, prior=prior)
    assert perturbed.extrinsic[5000, 0] == pytest.approx(with_prior.extrinsic[5000, 0], abs=1e-3)


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("change_index", [100, 700, 3001])
def test_decision_depends_only_on_earlier_known_symbols(factory, is_fitted, change_index):
    link = LINKS["real"]
    samples, tx_symbols = link.simulate(5000, seed=5)
    altered_symbols = np.concatenate([tx_symbols[:change_index], 3 - tx_symbols[change_index:]])
    original, altered = (
        run_stream(fit_equalizer(factory, link) if is_fitted else factory(link.constellation), samples, known_symbols)
        for known_symbols in (tx_symbols, altered_symbols)
    )
    np.testing.assert_array_equal(original.posterior[: change_index + 1], altered.posterior[: change_index + 1])


def test_known_symbols_passed_to_process_train_the_equalizer(factory, link):
    samples, tx_symbols = link.simulate(30_000, seed=6)
    online = run_stream(factory(link.constellation, sps=link.sps), samples, mask_after_training(tx_symbols, 10_000))
    payload = slice(10_000, None)
    baseline = count_bit_errors(run_stream(fit_equalizer(factory, link), samples), tx_symbols, payload)
    assert_no_more_errors(count_bit_errors(online, tx_symbols, payload), baseline, 2)


def test_known_symbols_retrain_after_a_channel_change(factory):
    samples, tx_symbols = HIGH_SNR_LINK.simulate(9000, seed=7)
    detection = run_stream(
        fit_equalizer(factory, HIGH_SNR_LINK), 5 - 40 * samples, mask_after_training(tx_symbols, 5000)
    )
    assert count_bit_errors(detection, tx_symbols, slice(5000, -5)) == 0


def test_fit_flush_and_reset_life_cycle(factory):
    link = LINKS["real"]
    samples, tx_symbols = link.simulate(6000, seed=8)
    equalizer = factory(link.constellation)
    assert len(equalizer.flush()) == 0
    with pytest.raises(us.InputError, match="not trained"):
        equalizer.process(samples)
    online = run_stream(equalizer, samples, tx_symbols)
    frozen = run_stream(equalizer, samples)  # flush() keeps the model.
    assert_identical(run_stream(equalizer, samples), frozen)

    equalizer.process(samples[:777])
    assert equalizer.fit(*link.simulate(TRAINING_LENGTH, seed=100)) is equalizer
    assert_identical(run_stream(equalizer, samples), run_stream(fit_equalizer(factory, link), samples))

    equalizer.process(samples[:777])
    equalizer.reset()
    with pytest.raises(us.InputError, match="not trained"):
        equalizer.process(samples)
    assert_identical(run_stream(equalizer, samples, tx_symbols), online)


@pytest.mark.parametrize("sample_index", [0, 101, 1501, 6001])
def test_save_and_load_in_mid_stream_preserves_output(factory, link, sample_index, tmp_path):
    samples, tx_symbols = link.simulate(7000, seed=9)
    tx_symbols, symbol_index = mask_after_training(tx_symbols, 2500), -(-sample_index // link.sps)
    prior = np.random.default_rng(0).normal(size=(7000, link.constellation.bits_per_symbol))
    uninterrupted, interrupted = (factory(link.constellation, sps=link.sps, adapt=True) for _ in range(2))
    before = interrupted.process(samples[:sample_index], tx_symbols[:symbol_index], prior=prior[:symbol_index])
    interrupted.save(tmp_path / "model")
    loaded = us.load(tmp_path / "model", type(interrupted))
    assert repr(loaded) == repr(interrupted)
    after = run_stream(loaded, samples[sample_index:], tx_symbols[symbol_index:], prior=prior[symbol_index:])
    assert_identical(us.Detection.join([before, after]), run_stream(uninterrupted, samples, tx_symbols, prior=prior))


def test_lazy_soft_outputs_are_unaffected_by_a_later_fit(factory):
    link = LINKS["real"]
    samples, _ = link.simulate(5000, seed=10)
    equalizer = fit_equalizer(factory, link)
    detection = run_stream(equalizer, samples)
    equalizer.fit(*FIRChannel("pam4", [-1], snr_db=30).simulate(TRAINING_LENGTH))
    assert_identical(detection, run_stream(fit_equalizer(factory, link), samples))


def test_latency_is_at_most_4096_symbols(factory):
    link = LINKS["real"]
    equalizer, decided_count = fit_equalizer(factory, link), 0
    for chunk_count, chunk in enumerate(np.split(link.simulate(12_000, seed=11)[0], 120), 1):
        decided_count += len(equalizer.process(chunk))
        assert 100 * chunk_count - decided_count <= 4096


def test_inputs_are_not_modified(factory, link):
    samples, tx_symbols = link.simulate(TRAINING_LENGTH, seed=12)
    copies = samples.copy(), tx_symbols.copy()
    run_stream(
        factory(link.constellation, sps=link.sps).fit(samples, tx_symbols, unlabelled=samples), samples, tx_symbols
    )
    np.testing.assert_array_equal(samples, copies[0])
    np.testing.assert_array_equal(tx_symbols, copies[1])


@pytest.mark.parametrize("is_online", [False, True])
def test_decisions_are_invariant_to_input_scale_and_offset(factory, is_online):
    link = LINKS["real"]
    samples, tx_symbols = link.simulate(20_000, seed=13)

    def detect_symbols(values):
        equalizer = factory(link.constellation)
        if is_online:
            return run_stream(equalizer, values, mask_after_training(tx_symbols, TRAINING_LENGTH)).symbols[
                TRAINING_LENGTH:
            ]
        return run_stream(equalizer.fit(values[:TRAINING_LENGTH], tx_symbols[:TRAINING_LENGTH]), values).symbols

    expected = detect_symbols(samples)
    for values in (samples * 1e-6, samples * 1e6, samples * 1e-3 + 1e5, np.round(samples * 8000).astype(np.int16)):
        assert np.count_nonzero(detect_symbols(values) != expected) <= 4


@pytest.mark.parametrize("snr_db", [-10, 60, 200])
@pytest.mark.parametrize("modulation", ["pam4", "qpsk"])
def test_llrs_are_finite_at_any_snr(factory, modulation, snr_db):
    link = FIRChannel(modulation, [1, 0.2], snr_db=snr_db)
    samples, tx_symbols = link.simulate(5000, seed=14)
    detection = run_stream(fit_equalizer(factory, link, adapt=True), samples)
    assert np.isfinite(detection.llr).all()
    assert snr_db < 0 or count_bit_errors(detection, tx_symbols) == 0


@pytest.mark.parametrize("has_known_symbols", [False, True])
@pytest.mark.parametrize("fault", ["zeros", "impulse", "weak noise", "strong noise"])
def test_recovers_from_dropouts_and_impulses(factory, fault, has_known_symbols):
    """Also checks that the equalizer does not adapt on the noise between bursts."""
    link = LINKS["real"]
    samples, tx_symbols = link.simulate(40_000, seed=15)
    corrupted, noise = samples.copy(), np.random.default_rng(0).normal(size=20_000)
    if fault == "impulse":
        corrupted[24_990] = 1000 * samples.std()
    else:
        corrupted[5000:25_000] = {"zeros": 0, "weak noise": 0.1, "strong noise": 1}[fault] * noise
    known_symbols = mask_after_training(tx_symbols, 30_000) if has_known_symbols else None
    scored_range = slice(30_000 if has_known_symbols else 25_100, None)
    detection = run_stream(fit_equalizer(factory, link, adapt=True), corrupted, known_symbols)
    assert np.isfinite(detection.llr).all()
    baseline = count_bit_errors(
        run_stream(fit_equalizer(factory, link, adapt=True), samples, known_symbols), tx_symbols, scored_range
    )
    assert_no_more_errors(count_bit_errors(detection, tx_symbols, scored_range), baseline, 1.2)


def test_training_is_robust_to_an_impulse(factory):
    link = LINKS["real"]
    training_samples, training_symbols = link.simulate(TRAINING_LENGTH, seed=100)
    training_samples[1000] = 1000
    samples, tx_symbols = link.simulate(30_000, seed=16)
    error_count = count_bit_errors(
        run_stream(factory(link.constellation).fit(training_samples, training_symbols), samples), tx_symbols
    )
    assert_no_more_errors(
        error_count, count_bit_errors(run_stream(fit_equalizer(factory, link), samples), tx_symbols), 1.2
    )


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_invalid_input_is_reported_and_leaves_state_unchanged(factory, invalid_value):
    link = LINKS["real"]
    samples, tx_symbols = link.simulate(6000, seed=17)
    corrupted = samples.copy()
    corrupted[[123, 456]] = invalid_value
    equalizer = fit_equalizer(factory, link, adapt=True)
    before = equalizer.process(samples[:1000])
    for method in (equalizer.process, equalizer.fit):
        for arguments, expected_message in [
            ((corrupted, tx_symbols), "index 123"),
            ((samples, tx_symbols[1:]), "5,999 symbols"),
            ((samples, tx_symbols + 1), "from 0 to 3"),
            ((samples, tx_symbols - 1), "from 0 to 3"),
            ((samples, tx_symbols / 2), "from 0 to 3"),
            ((samples.reshape(2, -1), tx_symbols), "one-dimensional"),
            (("samples", tx_symbols), "numbers"),
        ]:
            with pytest.raises(us.InputError, match=expected_message):
                method(*arguments)
    with pytest.raises(us.InputError, match="complex"):
        equalizer.process(samples + 1j)
    with pytest.raises(us.InputError, match="prior"):
        equalizer.process(samples, prior=np.zeros((6000, 3)))
    with pytest.raises(us.InputError, match="too few"):
        equalizer.fit(samples[:5], tx_symbols[:5])
    joined = us.Detection.join([before, run_stream(equalizer, samples[1000:])])
    assert_identical(joined, run_stream(fit_equalizer(factory, link, adapt=True), samples))


@pytest.mark.parametrize("noise_amplitude", [0, 1])
def test_fitting_zeros_or_noise_raises_no_lock_error(factory, noise_amplitude):
    rng = np.random.default_rng(18)
    with pytest.raises(us.NoLockError):
        factory("pam4").fit(noise_amplitude * rng.normal(size=TRAINING_LENGTH), rng.integers(4, size=TRAINING_LENGTH))


@pytest.mark.parametrize("delay", [0, 37, 5000])
@pytest.mark.parametrize("taps", [[1, 0.4, 0.15], [0.15, 0.4, 1], [0.25, 1, -0.3]], ids=["min", "max", "mixed"])
def test_defaults_handle_any_channel_phase_and_delay(factory, taps, delay):
    link = FIRChannel("pam4", [0] * delay + taps, snr_db=35)
    samples, tx_symbols = link.simulate(9000 + delay, seed=19)
    equalizer = factory("pam4").fit(samples[: TRAINING_LENGTH + delay], tx_symbols[: TRAINING_LENGTH + delay])
    observed_count = len(tx_symbols) - delay - np.argmax(taps)  # Later symbols peak after the samples end.
    np.testing.assert_array_equal(run_stream(equalizer, samples).symbols[:observed_count], tx_symbols[:observed_count])


def test_first_decisions_are_correct_when_starting_in_mid_signal(factory):
    link = FIRChannel("pam4", [0.15, 1, 0.2], snr_db=35)
    equalizer = fit_equalizer(factory, link)
    for seed in range(10):
        samples, tx_symbols = link.simulate(300, seed=seed)
        warmup_count = 2 if equalizer.kind == "lre" and equalizer.feedback else 0  # Its feedback history is empty.
        np.testing.assert_array_equal(
            run_stream(equalizer, samples[100:]).symbols[warmup_count:-1], tx_symbols[100 + warmup_count : -1]
        )


@pytest.mark.parametrize("phase", [0, 0.125, 0.25, 0.5, 0.8])
@pytest.mark.requires_filter
def test_sampling_phase_penalty_is_under_0_3_db(factory, phase):
    pam4, snr_db, rng = us.Constellation.named("pam4"), 13, np.random.default_rng(20)
    tx_symbols = rng.integers(4, size=2**17)
    frequencies = np.fft.fftfreq(2 * len(tx_symbols), 0.5)
    pulse = np.sqrt(2 * compute_raised_cosine_spectrum(frequencies, 0.5)) * np.exp(-2j * np.pi * frequencies * phase)
    samples = np.fft.ifft(np.tile(np.fft.fft(pam4.points[tx_symbols]), 2) * pulse).real
    samples += rng.normal(0, 10 ** (-snr_db / 20), len(samples))
    detection = run_stream(factory(pam4, sps=2).fit(samples[:20_000], tx_symbols[:10_000]), samples)
    assert count_bit_errors(detection, tx_symbols) / detection.bits.size < compute_pam_ber(pam4, snr_db - 0.3)


def test_llrs_are_calibrated(factory, link):
    samples, tx_symbols = link.simulate(150_000, seed=21)
    detection = run_stream(factory(link.constellation, sps=link.sps).fit(*link.simulate(20_000, seed=22)), samples)
    assert count_bit_errors(detection, tx_symbols) >= 100
    assert 0.9 <= find_best_llr_scale(detection.llr, tx_symbols, link.constellation) <= 1.1


def test_awgn_ber_and_llrs_match_theory_with_custom_bit_labels(factory):
    constellation = us.Constellation([-3, -1, 1, 3], [2, 0, 1, 3])
    link = FIRChannel(constellation, snr_db=11)
    samples, tx_symbols = link.simulate(200_000, seed=23)
    detection = run_stream(factory(constellation).fit(*link.simulate(30_000, seed=24)), samples)
    assert count_bit_errors(detection, tx_symbols) / detection.bits.size == pytest.approx(
        compute_pam_ber(constellation, 11), rel=0.04
    )
    density = np.exp(-((samples[:, None] - constellation.points) ** 2) / (2 * link.variance))
    expected_llr = np.log(density @ (constellation.labels == 0)) - np.log(density @ (constellation.labels == 1))
    is_moderate = np.abs(expected_llr) < 6
    assert np.sqrt(np.mean((detection.llr - expected_llr)[is_moderate] ** 2)) < 0.25


@pytest.mark.parametrize("taps", [(6, 7), (14, 15)], ids=["prbs7", "prbs15"])
def test_prbs_predictability_does_not_lower_the_ber(factory, taps):
    link, tx_symbols = FIRChannel("bpsk", snr_db=6), generate_prbs(taps, 100_000)
    samples = link.transmit(tx_symbols, seed=25)
    detection = run_stream(factory("bpsk").fit(samples[:20_000], tx_symbols[:20_000]), samples[20_000:])
    assert count_bit_errors(detection, tx_symbols[20_000:]) > 0.97 * np.count_nonzero(
        (samples > 0)[20_000:] != tx_symbols[20_000:]
    )


@pytest.mark.slow
def test_error_rate_is_stable_over_ten_million_symbols_with_idle_gaps(factory):
    link = LINKS["fractional"]
    equalizer, error_counts = fit_equalizer(factory, link, adapt=True), []
    pending = np.empty(0, int)
    for seed in range(40):
        samples, tx_symbols = link.simulate(250_000, seed=seed)
        samples[-20_000:], tx_symbols[-10_100:], tx_symbols[:100] = 0, -1, -1
        decisions, pending = equalizer.process(samples).symbols, np.concatenate([pending, tx_symbols])
        expected, pending = pending[: len(decisions)], pending[len(decisions) :]
        error_counts.append(np.count_nonzero((decisions != expected) & (expected >= 0)))
    assert_no_more_errors(sum(error_counts[-4:]), sum(error_counts[:4]), 1.05)
