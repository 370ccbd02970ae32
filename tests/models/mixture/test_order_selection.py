"""Both order selection rules, and online order selection in the equalizers."""

import pickle

import numpy as np
import pytest
from helpers import assert_no_more_errors, count_bit_errors, mask_after_training, run_stream

import unsmear as us
from unsmear.channels import NMP, FIRChannel

RULES = ["joint", "paper"]

LONG_CHANNEL = FIRChannel("bpsk", [1, 0.5, 0.4, 0.3, 0.2, 0.1], snr_db=20)

LINKS = {
    "memoryless": FIRChannel("bpsk", snr_db=10),
    "nmp": NMP("bpsk", snr_db=10),
    "pam4": NMP("pam4", snr_db=20),
    "qpsk": FIRChannel("qpsk", [1, 0.5j, -0.3], polynomial=(1, 0, -0.05), snr_db=15),
    "real-on-complex": FIRChannel("bpsk", [1, 0.5j], snr_db=10),
    "zero-taps": FIRChannel("bpsk", [1, 0, 0, 0.5], snr_db=10),
    "late-echo": FIRChannel("bpsk", [1, 0, 0, 0, 0, 0, 0, 0.4], snr_db=10),
}


def run_reference_procedure(samples, sent, modulation_order):
    """Run steps 1 to 4 with batch estimates, and return (order, OPPL by order, samples used)."""
    part_count, scores, start = 2 if np.iscomplexobj(samples) else 1, [], 0
    for order in range(99):
        k = part_count * modulation_order ** (order + 1) + 1
        stop = start + 20 * k
        times = np.arange(max(start, order), stop)
        patterns = sum(sent[times - lag] * modulation_order**lag for lag in range(order + 1))
        residuals = np.concatenate([(y := samples[times[patterns == p]]) - y.mean() for p in set(patterns)])
        variance, n = np.mean(residuals.view(float) ** 2), len(times)
        scores.append(-part_count / 2 * np.log(2 * np.pi * variance) - k * np.log(n) / (2 * n))
        if order and scores[-1] < scores[-2]:
            return order - 1, scores, stop
        start = stop if order else 0  # Orders 0 and 1 start together.
    raise AssertionError


@pytest.mark.parametrize("name", ["nmp", "pam4", "qpsk", "real-on-complex", "zero-taps"])
def test_paper_rule_is_the_printed_four_steps(name):
    link = LINKS[name]
    for seed in range(3):
        samples, sent = link.simulate(220_000, seed=seed)
        selector = us.OrderSelector(link.constellation, rule="paper").update(samples, sent)
        order, scores, sample_count = run_reference_procedure(samples, sent, len(link.constellation))
        assert (selector.order, selector.samples_used, selector.settled) == (order, sample_count, True)
        np.testing.assert_allclose(selector.scores, scores, atol=1e-9)


@pytest.mark.parametrize(("taps", "count"), [([1, 0.5], 280), ([1, 0.5, 0.3], 620), (LONG_CHANNEL.taps, 5160)])
def test_paper_rule_settles_after_40_times_2_to_the_l_plus_20_for_each_order(taps, count):
    link = FIRChannel("bpsk", taps, snr_db=20)
    blocks = [link.simulate(count, seed=seed) for seed in range(20)]
    selectors = [us.OrderSelector("bpsk", rule="paper").update(y[:-1], x[:-1]) for y, x in blocks]
    unsettled = [(selector, *block) for selector, block in zip(selectors, blocks, strict=True) if not selector.settled]
    settled = [selector for selector, y, x in unsettled if selector.update(y[-1:], x[-1:]).settled]
    assert len(settled) >= 4  # About half settle; in the others, the OPPL has not decreased yet.
    assert {(selector.order, selector.samples_used) for selector in settled} == {(link.memory, count)}


@pytest.mark.parametrize("name", LINKS)
def test_joint_rule_finds_the_order(name):
    link = LINKS[name]
    orders = [us.OrderSelector(link.constellation).update(*link.simulate(300, seed=seed)).order for seed in range(20)]
    assert orders.count(link.memory) >= 18  # At 98% accuracy, three failures occur once in 140 runs.


def test_joint_rule_detects_purely_nonlinear_isi():
    rng = np.random.default_rng(1)
    sent = rng.integers(2, size=600)
    x = 2.0 * sent - 1
    samples = x + 0.5 * np.roll(x, 1) * np.roll(x, 3) + rng.normal(0, 0.3, 600)
    assert us.OrderSelector("bpsk").update(samples, sent).order == 3


def test_joint_rule_is_scale_invariant_and_accepts_noiseless_samples():
    link = LINKS["nmp"]
    samples, sent = link.simulate(300, seed=2)
    scores = [us.OrderSelector("bpsk").update(y, sent).scores for y in (samples, 1e-6 * samples + 3)]
    np.testing.assert_allclose(*scores, rtol=1e-6)
    assert us.OrderSelector("bpsk").update(link.noiseless(sent), sent).order == 2


@pytest.mark.parametrize("link", [LINKS["nmp"], LINKS["zero-taps"], LONG_CHANNEL], ids=["nmp", "zero-taps", "long"])
def test_joint_rule_order_is_correct_once_settled(link):
    orders = []
    for seed in range(6):
        selector, (samples, sent) = us.OrderSelector("bpsk"), link.simulate(3000, seed=seed)
        assert not selector.update(samples[:50], sent[:50]).settled
        for start in range(50, 3000, 150):
            if selector.update(samples[start : start + 150], sent[start : start + 150]).settled:
                orders.append(selector.order)
                break
    assert orders == [link.memory] * 6


@pytest.mark.parametrize("name", ["nmp", "qpsk", "real-on-complex"])
@pytest.mark.parametrize("rule", RULES)
def test_result_is_independent_of_chunking(rule, name):
    link = LINKS[name]
    samples, sent = link.simulate(4000, seed=3)
    unchunked = us.OrderSelector(link.constellation, rule=rule).update(samples, sent)
    chunked = us.OrderSelector(link.constellation, rule=rule)
    boundaries = np.sort(np.concatenate([[0, 1, 2, 2, 3], np.random.default_rng(4).integers(4000, size=60)]))
    for chunk in zip(np.split(samples, boundaries), np.split(sent, boundaries), strict=True):
        chunked.update(*chunk)
    np.testing.assert_array_equal(chunked.scores, unchunked.scores)
    assert (chunked.order, chunked.settled, chunked.samples_used) == (
        unchunked.order,
        unchunked.settled,
        unchunked.samples_used,
    )


@pytest.mark.parametrize("rule", RULES)
def test_state_size_does_not_grow_with_sample_count(rule):
    samples, sent = LONG_CHANNEL.simulate(2400, seed=5)
    selector = us.OrderSelector("bpsk", rule=rule, max_order=6).update(samples[:1400], sent[:1400])
    size = len(pickle.dumps(selector))
    assert len(pickle.dumps(selector.update(samples[1400:], sent[1400:]))) < size + 100


@pytest.mark.parametrize("rule", RULES)
def test_max_order_limits_the_search(rule):
    selector = us.OrderSelector("bpsk", rule=rule, max_order=1).update(*LINKS["nmp"].simulate(2000, seed=6))
    assert (selector.order, len(selector.scores), selector.settled) == (1, 2, True)


@pytest.mark.parametrize("name", ["nmp", "pam4", "qpsk", "zero-taps"])
@pytest.mark.parametrize(
    "create_equalizer",
    [us.FNMEqualizer, lambda constellation, **options: us.TrellisEqualizer(constellation, shorten=False, **options)],
    ids=["fnm", "trellis"],
)
def test_equalizers_choose_their_order_online(create_equalizer, name):
    link, payload = LINKS[name], slice(3000, None)
    samples, sent = link.simulate(30_000, seed=7)
    equalizer = create_equalizer(link.constellation)
    assert equalizer.memory is None
    errors = count_bit_errors(run_stream(equalizer, samples, mask_after_training(sent, 3000)), sent, payload)
    fixed_order = create_equalizer(link.constellation, memory=link.memory).fit(samples[:3000], sent[:3000])
    assert equalizer.memory == link.memory
    assert_no_more_errors(errors, count_bit_errors(run_stream(fixed_order, samples), sent, payload))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: us.OrderSelector("bpsk", rule="aic"), "rule"),
        (lambda: us.OrderSelector("pam16", max_order=9), "max_order"),
        (lambda: us.OrderSelector("bpsk").update([1.0, 2.0], [0]), "sent"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(us.InputError, match=message):
        call()
