"""The FFE, DFE and Volterra equalizers, against textbook loops, closed forms and liquid-dsp."""

import copy
import ctypes
import ctypes.util

import numpy as np
import pytest
from helpers import assert_identical, count_bit_errors, find_best_llr_scale, mask_after_training, run_stream
from reference_filters import RULES, build_tap_windows, run_reference_filter
from scipy.linalg import convolution_matrix
from scipy.special import expit

import unsmear as us
from unsmear.channels import NMP, SSMF, FIRChannel
from unsmear.equalizers.table import parse_equalizer

REAL_LINK = FIRChannel("pam4", [0.15, 0.9, 0.3], snr_db=24)

COMPLEX_LINK = FIRChannel("qam16", [0.15j, 0.9 + 0.1j, -0.1 + 0.25j], snr_db=26)

FRACTIONAL_LINK = FIRChannel("8psk", [0.1, 0.2j, 0.9, 0.3 - 0.1j, 0.1], snr_db=24, sps=2)


@pytest.mark.parametrize(("taps", "feedback"), [(7, 0), (19, 3)])
@pytest.mark.parametrize("link", [REAL_LINK, COMPLEX_LINK, FRACTIONAL_LINK], ids=["real", "complex", "fractional"])
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_matches_the_reference_loop(rule, link, taps, feedback):
    samples, tx_symbols = link.simulate(1500, seed=1)
    known_symbols = mask_after_training(tx_symbols, 1100)
    sizes = {"taps": taps, "feedback": feedback, "delay": 2, "sps": link.sps}
    equalizer = us.LinearEqualizer(link.constellation, **sizes, rule=rule, **RULES[rule], normalize=False, adapt=True)
    rows = build_tap_windows(samples, link.sps, taps, 2)
    expected = run_reference_filter(
        rows, known_symbols.filled(-1), link.constellation.points, rule, feedback, **RULES[rule]
    )
    np.testing.assert_allclose(run_stream(equalizer, samples, known_symbols).equalized, expected, atol=1e-4)


@pytest.mark.parametrize("link", [REAL_LINK, COMPLEX_LINK], ids=["real", "complex"])
@pytest.mark.parametrize("rule", ["cma", "rde"])
def test_each_blind_rule_matches_the_reference_loop(rule, link):
    samples, _ = link.simulate(1500, seed=2)
    equalizer = us.LinearEqualizer(link.constellation, taps=9, rule=rule, step=1e-3, normalize=False)
    expected = run_reference_filter(
        build_tap_windows(samples, 1, 9, 4), [-1] * 1500, link.constellation.points, rule, 0, 1e-3, center_tap=4
    )
    np.testing.assert_allclose(run_stream(equalizer, samples).equalized, expected, atol=1e-4)


def test_nlms_equals_liquid_dsp():
    if not (name := ctypes.util.find_library("liquid")):
        pytest.skip("liquid-dsp is not installed")
    liquid, c_float, taps = ctypes.CDLL(name), ctypes.c_float, 9
    liquid.eqlms_rrrf_create.restype = ctypes.c_void_p
    peer = ctypes.c_void_p(liquid.eqlms_rrrf_create((c_float * taps)(), taps))
    liquid.eqlms_rrrf_set_bw(peer, c_float(0.2))
    samples, tx_symbols = REAL_LINK.simulate(2000, seed=4)
    output, expected = c_float(), []
    for n, sample in enumerate(samples):
        liquid.eqlms_rrrf_push(peer, c_float(sample))
        liquid.eqlms_rrrf_execute(peer, ctypes.byref(output))
        liquid.eqlms_rrrf_step(peer, c_float(REAL_LINK.constellation.points[tx_symbols[n - 4]]), output)
        expected.append(output.value)
    liquid.eqlms_rrrf_destroy(peer)
    known_symbols = np.ma.masked_array(
        tx_symbols, np.arange(2000) < 4
    )  # liquid-dsp adapts only once its window is full.
    outputs = us.LinearEqualizer("pam4", taps=taps, step=0.2, normalize=False).process(samples, known_symbols).equalized
    np.testing.assert_allclose(outputs, expected[4:], atol=1e-4)


def compute_mmse(link, taps, feedback):
    """Return the MMSE at the best delay, assuming correct feedback decisions."""
    channel, errors = convolution_matrix(link.taps, taps).T, []
    for delay in range(channel.shape[1]):
        interference = np.delete(channel, np.s_[delay + 1 : delay + 1 + feedback], axis=1)
        cursor_column = channel[:, delay]
        errors.append(
            1
            - (
                cursor_column.conj()
                @ np.linalg.solve(interference @ interference.conj().T + link.variance * np.eye(taps), cursor_column)
            ).real
        )
    return min(errors)


@pytest.mark.parametrize(("taps", "feedback"), [(5, 0), (15, 0), (7, 2)])
@pytest.mark.parametrize("channel_taps", [[0.3, 0.9, 0.4], [0.2, -0.45, 1], [1, 0.5j, -0.2 + 0.1j]], ids=str)
def test_fit_is_within_a_tenth_of_a_decibel_of_the_mmse(channel_taps, taps, feedback):
    link = FIRChannel("qpsk" if np.iscomplexobj(channel_taps) else "bpsk", channel_taps, snr_db=20)
    equalizer = us.LinearEqualizer(link.constellation, taps=taps, feedback=feedback).fit(*link.simulate(20_000, seed=5))
    samples, tx_symbols = link.simulate(300_000, seed=6)
    outputs, points = run_stream(equalizer, samples).equalized, link.constellation.points[tx_symbols]
    mmse = compute_mmse(link, taps, feedback)
    assert abs(10 * np.log10(np.mean(np.abs(outputs - points) ** 2) * (1 - mmse) / mmse)) < 0.1


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_outputs_are_unbiased(is_adaptive):
    link = NMP("bpsk", snr_db=8)  # The least-squares output here is only 0.65 of the symbol.
    samples, tx_symbols = link.simulate(100_000, seed=7)
    equalizer = us.LinearEqualizer("bpsk")
    outputs = run_stream(
        equalizer if is_adaptive else equalizer.fit(samples, tx_symbols), samples, tx_symbols if is_adaptive else None
    ).equalized
    assert np.mean((outputs * link.constellation.points[tx_symbols])[5000:]) == pytest.approx(1, abs=0.02)


def test_cost_counts_parameters_multiplications_states_and_latency():
    samples, tx_symbols = REAL_LINK.simulate(3000)
    assert us.LinearEqualizer("pam4", taps=9, feedback=2, delay=3).fit(samples, tx_symbols).cost == (12, 11, 1, 3)
    assert us.LinearEqualizer("qam16", taps=9, delay=3).fit(*COMPLEX_LINK.simulate(3000)).cost == (20, 36, 1, 3)
    # Five samples, six pairs made from three running products, and one cube.
    assert us.VolterraEqualizer("pam4", taps=(5, 3, 1), delay=3).fit(samples, tx_symbols).cost == (13, 17, 1, 3)
    assert us.LREEqualizer("pam4", taps=3, hidden=8, delay=2).fit(samples, tx_symbols).cost == (68, 56, 1, 2)
    assert us.TrellisEqualizer.from_channel("pam4", REAL_LINK.means, REAL_LINK.variance).cost == (65, 320, 16, 12)
    with pytest.raises(us.InputError, match="not trained"):
        _ = us.LinearEqualizer("pam4").cost


def test_thresholds_follow_uneven_levels():
    link = FIRChannel("pam4", polynomial=[1, -0.15], snr_db=20)
    equalizer = us.LinearEqualizer("pam4", taps=1).fit(*link.simulate(20_000, seed=9))
    levels = link.means * equalizer.taps[0] + equalizer.offset
    np.testing.assert_allclose(equalizer.thresholds, (levels[1:] + levels[:-1]) / 2, atol=0.015)


@pytest.mark.parametrize("modulation", ["pam8", "pam64", "8psk", "qam32", "qam64", "apsk16"])
def test_decisions_are_the_nearest_points(modulation):
    link = FIRChannel(modulation, [1, 0.1], snr_db=22)
    samples, tx_symbols = link.simulate(3000, seed=10)
    detection = run_stream(
        us.LinearEqualizer(modulation, feedback=1, normalize=False).fit(samples, tx_symbols), samples
    )
    np.testing.assert_array_equal(detection.symbols, link.constellation.nearest(detection.equalized))
    np.testing.assert_array_equal(detection.symbols, detection.posterior.argmax(axis=1))


@pytest.mark.parametrize("name", ["ffe:taps=21", "dfe:taps=21,feedback=5", "volterra:taps=21,9,5"])
@pytest.mark.parametrize("link", [NMP("bpsk", snr_db=12), NMP("pam4", snr_db=24), SSMF()], ids=["bpsk", "pam4", "ssmf"])
def test_llrs_are_calibrated_on_nonlinear_links(link, name):
    samples, tx_symbols = link.simulate(220_000, seed=11)
    detection = run_stream(
        parse_equalizer(name, link.constellation, 1, None).fit(samples[:20_000], tx_symbols[:20_000]), samples
    )
    assert 0.9 <= find_best_llr_scale(detection.llr[20_000:], tx_symbols[20_000:], link.constellation) <= 1.1


@pytest.mark.parametrize(
    ("name", "train", "max_ber"),
    [("ffe:taps=101", 200, 0.04), ("ffe:taps=181", 200, 0.25), ("volterra:taps=15,7,5", 64, 0.02)],
)
def test_overparameterized_filter_is_not_overconfident(name, train, max_ber):
    link, bers = FIRChannel("pam4", [0.2, 1, 0.3], snr_db=19), []
    for seed in range(6):
        samples, tx_symbols = link.simulate(10_000, seed=seed)
        detection = run_stream(
            parse_equalizer(name, link.constellation, 1, None).fit(samples[:train], tx_symbols[:train]), samples
        )
        bers.append(count_bit_errors(detection, tx_symbols) / detection.bits.size)
        assert np.mean(expit(-np.abs(detection.llr))) > bers[-1] / 3
    assert np.mean(bers) < max_ber


def test_dfe_reduces_llrs_after_an_uncertain_decision():
    link = FIRChannel("bpsk", [1, 0.9], snr_db=10)
    samples, tx_symbols = link.simulate(200_000, seed=12)
    detection = run_stream(
        us.LinearEqualizer("bpsk", taps=3, feedback=1).fit(samples[:20_000], tx_symbols[:20_000]), samples
    )
    is_after_uncertain, slopes = np.abs(detection.equalized[:-1]) < 0.1, -detection.llr[1:, 0] / detection.equalized[1:]
    assert np.median(slopes[is_after_uncertain]) < np.median(slopes) / 2


@pytest.mark.parametrize("modulation", ["pam4", "qam16"])
@pytest.mark.parametrize("channel_taps", [[0.4, 1, 0.1], [0, 0, 1, 0.7, 0.4]], ids=str)
@pytest.mark.parametrize("start", [0, 100], ids=["after silence", "running"])
def test_dfe_detects_the_first_symbols_of_a_stream(modulation, channel_taps, start):
    link = FIRChannel(modulation, channel_taps, snr_db=32)
    equalizer = us.LinearEqualizer(modulation, taps=None, feedback=None).fit(*link.simulate(3000, seed=100))
    for seed in range(20):
        samples, tx_symbols = link.simulate(300, seed=seed)
        np.testing.assert_array_equal(
            run_stream(equalizer, samples[start:]).symbols[:50], tx_symbols[start : start + 50]
        )


def count_aligned_errors(detection, tx_symbols, start):
    """Return the minimum symbol error count over the rotations and small delays that are ambiguous when blind."""
    constellation, symbol_count = detection.constellation, len(tx_symbols) - 20
    rotated = (
        constellation.nearest(constellation.points * rotation)[detection.symbols]
        for rotation in constellation.symmetries
    )
    return min(
        np.count_nonzero(symbols[start + delay : symbol_count + delay] != tx_symbols[start:symbol_count])
        for symbols in rotated
        for delay in range(-3, 4)
    )


@pytest.mark.parametrize("seed_count", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_cma_then_rde_locks_through_a_carrier_offset(seed_count):
    lock_count = 0
    for seed in range(seed_count):
        channel_taps = np.exp(2j * np.pi * np.random.default_rng(seed).random(3)) * [0.3, 1, 0.35]
        link = FIRChannel("qam16", channel_taps, snr_db=22, carrier=1e-3)
        samples, tx_symbols = link.simulate(20_000, seed=seed)
        equalizer = us.LinearEqualizer("qam16", rule="rde")
        blind, trained = run_stream(equalizer, samples), run_stream(us.LinearEqualizer("qam16"), samples, tx_symbols)
        errors = [
            np.abs(detection.equalized - link.constellation.points[detection.symbols])[10_000:-20]
            for detection in (blind, trained)
        ]
        loss_db = 10 * np.log10(np.mean(errors[0] ** 2) / np.mean(errors[1] ** 2))
        lock_count += equalizer.locked and count_aligned_errors(blind, tx_symbols, 10_000) < 100 and loss_db < 1
    assert lock_count >= 0.95 * seed_count


@pytest.mark.parametrize("modulation", ["bpsk", "pam4", "qpsk", "8psk", "apsk16"])
def test_blind_rule_acquires_after_silence_and_reacquires_a_new_channel(modulation):
    first_samples, tx_symbols = FIRChannel(modulation, [0.2, 1, -0.25], snr_db=28).simulate(20_000, seed=13)
    second_samples = FIRChannel(modulation, [-9, 30, 8], snr_db=28).transmit(tx_symbols, seed=14)
    samples = np.concatenate(
        [np.zeros(1000), 1e-3 * np.random.default_rng(0).normal(size=2000), first_samples, second_samples]
    )
    equalizer = us.LinearEqualizer(modulation, rule="cma")
    expected = run_stream(equalizer, samples)
    assert count_aligned_errors(expected, np.concatenate([tx_symbols[:3000], tx_symbols]), 15_000) == 0
    assert count_aligned_errors(expected, np.concatenate([tx_symbols[:3000], tx_symbols, tx_symbols]), 36_000) == 0
    equalizer.reset()
    parts = [equalizer.process(chunk) for chunk in np.array_split(samples, 97)]
    assert_identical(us.Detection.join([*parts, equalizer.flush()]), expected)


@pytest.mark.parametrize("has_earlier_signal", [False, True])
@pytest.mark.parametrize("noise_gain", [0, 0.1, 1, 10])
@pytest.mark.parametrize(("modulation", "rule"), [("pam4", "cma"), ("qpsk", "cma"), ("qam16", "rde")])
def test_blind_rule_converges_promptly_after_noise(modulation, rule, noise_gain, has_earlier_signal, tmp_path):
    signal, tx_symbols = FIRChannel(modulation, [0.2, 1, -0.25], snr_db=28).simulate(3000, seed=15)
    earlier_signal, _ = FIRChannel(modulation, [-0.3, 1, 0.25], snr_db=28).simulate(3000, seed=16)
    real, imaginary = np.random.default_rng(17).normal(size=(2, 20_100))
    noise = noise_gain * ((real + 1j * imaginary) / np.sqrt(2) if np.iscomplexobj(signal) else real)
    prefix = np.concatenate([earlier_signal, noise]) if has_earlier_signal else noise
    samples = np.concatenate([prefix, signal])
    expected = run_stream(us.LinearEqualizer(modulation, rule=rule), samples)
    assert len(expected.lock_losses) == has_earlier_signal
    assert count_aligned_errors(expected[len(prefix) :], tx_symbols, 1100) == 0

    equalizer = us.LinearEqualizer(modulation, rule=rule)
    parts = [equalizer.process(chunk) for chunk in np.array_split(samples[: len(prefix) + 100], 37)]
    assert not equalizer.locked
    equalizer.save(tmp_path / "model")
    parts.append(run_stream(us.load(tmp_path / "model"), samples[len(prefix) + 100 :]))
    assert_identical(us.Detection.join(parts), expected)


def test_blind_rule_recovers_from_divergence_to_nan():
    """The 20 dB step overflows CMA, and 30 widely linear taps leave SIMD padding in the kernel's weights."""
    signal, tx_symbols = FIRChannel("bpsk", [0.4j, 1j, -0.45], snr_db=18).simulate(4000, seed=18)
    noise = 0.1 * np.random.default_rng(19).normal(size=2 * 2100).view(complex)
    detection = run_stream(us.LinearEqualizer("bpsk", rule="cma"), np.concatenate([noise, signal]))
    assert count_aligned_errors(detection[len(noise) :], tx_symbols, 1600) == 0


@pytest.mark.parametrize("has_known_symbols", [False, True])
def test_lms_recovers_from_divergence_to_nan_for_any_chunking(has_known_symbols):
    """The overload overflows LMS, and 9 taps leave SIMD padding in the kernel's weights."""
    samples, tx_symbols = FIRChannel("pam4", [1, 0.3], snr_db=25).simulate(8000, seed=1)
    equalizer = us.LinearEqualizer("pam4", taps=9, rule="lms", step=0.02, adapt=True, normalize=False)
    chunked = copy.deepcopy(equalizer.fit(samples, tx_symbols))
    samples[1000:1400] *= 1e4
    known = np.ma.masked_array(tx_symbols, not has_known_symbols)
    detection = run_stream(equalizer, samples, known)
    np.testing.assert_array_equal(detection.symbols[6000:], tx_symbols[6000:])
    parts = [chunked.process(samples[start : start + 100], known[start : start + 100]) for start in range(0, 8000, 100)]
    assert_identical(us.Detection.join([*parts, chunked.flush()]), detection)


def test_copy_continues_identically_after_blind_reacquisition():
    """Reacquisition must discard the thresholds fitted to the first channel."""
    uneven_link = FIRChannel("pam4", polynomial=[1, -0.15], snr_db=30)
    equalizer = us.LinearEqualizer("pam4", rule="cma").fit(*uneven_link.simulate(5000))
    samples, _ = FIRChannel("pam4", [-9, 30, 8], snr_db=22).simulate(30_000)
    equalizer.process(samples[:20_000])
    assert equalizer.locked
    assert_identical(run_stream(copy.deepcopy(equalizer), samples[20_000:]), run_stream(equalizer, samples[20_000:]))


def test_diverging_step_gives_finite_llrs():
    samples, tx_symbols = REAL_LINK.simulate(3000)
    for normalize in (False, True):
        equalizer = us.LinearEqualizer("pam4", rule="lms", step=2, feedback=2, normalize=normalize)
        assert np.isfinite(run_stream(equalizer, samples, tx_symbols).llr).all()


@pytest.mark.parametrize(
    ("create_equalizer", "message"),
    [
        (lambda: us.LinearEqualizer("pam4", taps=0), "taps"),
        (lambda: us.LinearEqualizer("pam4", rule="fast"), "rule"),
        (lambda: us.LinearEqualizer("pam4", rule="rls", step=0.1), "forgetting"),
        (lambda: us.VolterraEqualizer("pam4", taps=(9, 7, 5, 3)), "three orders"),
        (lambda: us.VolterraEqualizer("pam4", taps="many"), r"taps\[0\]"),
        (lambda: us.LinearEqualizer("pam4", taps=500, feedback=12, rule="rls"), "512 weights, not 513"),
        (lambda: us.VolterraEqualizer("qpsk", taps=(21, 9, 9), rule="rls"), "512 weights, not 562"),
        (lambda: us.VolterraEqualizer("pam4", taps=(5, 7)), "from 0 to 5"),
        (lambda: us.VolterraEqualizer("pam4", taps=(99, 40, 40)), "limit"),
        (lambda: us.VolterraEqualizer("pam4", rule="cma"), "LinearEqualizer"),
    ],
)
def test_invalid_settings_are_named_in_the_error(create_equalizer, message):
    with pytest.raises(us.InputError, match=message):
        create_equalizer()
