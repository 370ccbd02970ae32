"""The LRE network, against the equations of Adalı, Sönmez and Patel in double precision."""

import numpy as np
import pytest
from helpers import assert_no_more_errors, count_bit_errors, run_stream
from scipy import optimize, special

import unsmear as us
from unsmear.channels import NMP, FIRChannel
from unsmear.experiments.papers import feedback, large_sample, sign_change
from unsmear.experiments.papers.links import build_lre_link
from unsmear.experiments.papers.results import TrialConfig
from unsmear.models.neural.perceptron import Network, TrainingBatch

ACTIVATIONS = {
    "tanh": (np.tanh, lambda a: 1 / np.cosh(a) ** 2),
    "logistic": (special.expit, lambda a: special.expit(a) * special.expit(-a)),
    "rbf": (lambda a: np.exp(-(a**2)), lambda a: -2 * a * np.exp(-(a**2))),
}


def evaluate_equation_5(w, v, y, activation):
    """Return the outputs for inputs `y` that end in a 1: only P(1) for two points, else every posterior."""
    logits = ACTIVATIONS[activation][0](y @ w) @ v[:-1] + v[-1] if len(v) else y @ w
    return special.expit(logits) if logits.shape[-1] == 1 else special.softmax(logits, axis=-1)


def to_real_parts(modulation_order):
    return (
        np.concatenate([modulation_order.real, modulation_order.imag])
        if np.iscomplexobj(modulation_order)
        else modulation_order
    )


def run_reference_updates(equalizer, w, v, samples, tx_symbols):
    """Apply equations (6) and (7). Return the final `w` and `v`, and each symbol's posterior before its update."""
    points, (g, derivative) = equalizer.constellation.points, ACTIVATIONS[equalizer.activation]
    taps = equalizer.describe()["taps"]
    padded, soft_decisions = np.pad(samples, (taps - 1, 0)), np.zeros(equalizer.feedback, points.dtype)
    dw, dv, posteriors = 0 * w, 0 * v, []
    for n, symbol_index in enumerate(tx_symbols):
        y = np.concatenate([to_real_parts(padded[n : n + taps][::-1]), to_real_parts(soft_decisions), [1]])
        p = evaluate_equation_5(w, v, y, equalizer.activation)
        e = np.eye(len(points))[symbol_index, -len(p) :] - p
        if equalizer.loss == "mse":
            e = (np.diag(p) - np.outer(p, p)) @ e
        if len(v):
            dv += equalizer.step * np.outer([*g(y @ w), 1], e) / equalizer.batch
            dw += equalizer.hidden_step * np.outer(y, derivative(y @ w) * (v[:-1] @ e)) / equalizer.batch
        else:
            dw += equalizer.step * np.outer(y, e) / equalizer.batch
        if (n + 1) % equalizer.batch == 0:
            w, v, dw, dv = w + dw, v + dv, equalizer.momentum * dw, equalizer.momentum * dv
        posteriors.append(p if len(p) > 1 else [1 - p[0], p[0]])
        soft_decisions = np.concatenate([[posteriors[-1] @ points], soft_decisions])[: len(soft_decisions)]
    return w, v, np.array(posteriors)


VARIANTS = [
    {},
    {"activation": "logistic"},
    {"activation": "rbf"},
    {"hidden": 0},
    {"hidden": 19},
    {"hidden_step": 0.01},
    {"momentum": 0.6},
    {"batch": 5},
    {"momentum": 0.5, "batch": 3, "hidden": 0},
    {"feedback": 2},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("loss", ["entropy", "mse"])
@pytest.mark.parametrize("modulation", ["bpsk", "pam4", "qpsk"])
def test_updates_match_equations_6_and_7(modulation, loss, variant):
    samples, tx_symbols = FIRChannel(modulation, [1, 0.4, -0.2], snr_db=12).simulate(300, seed=1)
    settings = {"loss": loss, "delay": 0, "normalize": False, "seed": 2, **variant}
    untrained = us.LREEqualizer(modulation, **{**settings, "step": 1e-30, "hidden_step": 1e-30})
    run_stream(untrained, samples[:8], tx_symbols[:8])
    equalizer = us.LREEqualizer(modulation, step=0.04, **settings)
    detection = run_stream(equalizer, samples, tx_symbols)
    w, v, posterior = run_reference_updates(equalizer, *untrained.weights, samples, tx_symbols)
    assert np.abs(w - untrained.weights[0]).max() > 0.003
    np.testing.assert_allclose(equalizer.weights[0], w, atol=1e-4)
    np.testing.assert_allclose(equalizer.weights[1], v, atol=1e-4)
    np.testing.assert_allclose(detection.posterior, posterior, atol=1e-4)


@pytest.mark.parametrize(("hidden", "activation"), [(0, "tanh"), (5, "tanh"), (5, "logistic"), (18, "rbf")])
@pytest.mark.parametrize("is_mse", [False, True], ids=["entropy", "mse"])
@pytest.mark.parametrize("modulation_order", [2, 4, 32])
def test_loss_matches_equation_4_and_gradient_matches_finite_differences(modulation_order, is_mse, hidden, activation):
    rng, network = np.random.default_rng(3), Network(3, hidden, activation, modulation_order)
    inputs, targets = rng.normal(size=(3, 40)), rng.dirichlet(np.full(modulation_order, 0.3), 40)
    weights = rng.normal(0, 0.6, len(network.packed_indices))

    def compute_exact_loss(weights):
        p = evaluate_equation_5(*network.split_layers(weights), np.column_stack([inputs.T, np.ones(40)]), activation)
        if is_mse:
            return np.sum((targets[:, -p.shape[1] :] - p) ** 2) / 2
        return -np.sum(targets * np.log(p if modulation_order > 2 else np.hstack([1 - p, p])))

    loss, gradient = TrainingBatch(inputs, targets).compute_loss(network, weights, is_mse)
    numerical = [
        (compute_exact_loss(weights + delta) - compute_exact_loss(weights - delta)) / 2e-6
        for delta in 1e-6 * np.eye(len(weights))
    ]
    assert loss == pytest.approx(compute_exact_loss(weights), rel=1e-4)
    np.testing.assert_allclose(gradient, numerical, atol=2e-4 * np.abs(numerical).max())


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("modulation", ["bpsk", "pam4", "qpsk"])
def test_exported_weights_give_the_posterior_by_equation_5(modulation, activation):
    samples, tx_symbols = FIRChannel(modulation, [0.3, 1, 0.3], snr_db=10).simulate(1000, seed=4)
    samples = 40 * samples + 7
    equalizer = us.LREEqualizer(modulation, activation=activation, delay=2).fit(samples, tx_symbols)
    y = np.array([[*to_real_parts(samples[n : n + 3][::-1]), 1] for n in range(998)])
    expected = evaluate_equation_5(*equalizer.weights, y, activation)
    np.testing.assert_allclose(
        run_stream(equalizer, samples).posterior[:998, -expected.shape[1] :], expected, atol=1e-4
    )


@pytest.mark.parametrize("variant", [{}, {"activation": "logistic"}, {"activation": "rbf"}, {"loss": "mse"}], ids=str)
def test_fit_approaches_the_bayes_equalizer(variant):
    link = NMP("bpsk", snr_db=14)
    training, (samples, tx_symbols) = link.simulate(20_000, seed=5), link.simulate(100_000, seed=6)
    bayes = us.FNMEqualizer("bpsk", memory=2, dimension=3, delay=2).fit(*training)
    network = us.LREEqualizer("bpsk", hidden=16, delay=2, **variant).fit(*training)
    assert_no_more_errors(
        count_bit_errors(run_stream(network, samples), tx_symbols),
        count_bit_errors(run_stream(bayes, samples), tx_symbols),
        1.25,
    )


def test_hidden_units_separate_linearly_inseparable_classes():
    link = FIRChannel("bpsk", [0.5, 1], snr_db=20)  # With no delay, the two classes are not linearly separable.
    training, (samples, tx_symbols) = link.simulate(4000, seed=7), link.simulate(10_000, seed=8)
    single_layer, network = (
        us.LREEqualizer("bpsk", taps=2, hidden=hidden, delay=0).fit(*training) for hidden in (0, 8)
    )
    assert count_bit_errors(run_stream(single_layer, samples), tx_symbols) > 1000
    assert count_bit_errors(run_stream(network, samples), tx_symbols) < 50


@pytest.mark.parametrize("modulation", ["bpsk", "pam4", "qpsk"])
def test_score_and_information_are_the_derivatives_of_the_partial_likelihood(modulation):
    samples, tx_symbols = FIRChannel(modulation, [1, 0.5], snr_db=4).simulate(600, seed=9)
    equalizer = us.LREEqualizer(modulation, taps=2, hidden=0, delay=0).fit(samples[:300], tx_symbols[:300])
    inference = equalizer.inference(samples, tx_symbols)
    y = np.array([[*to_real_parts(samples[[n, n - 1]]), 1] for n in range(1, 600)])

    def compute_log_likelihood(theta):
        logits = np.pad(y @ theta.reshape(inference.weights.shape).T, ((0, 0), (1, 0)))
        return special.log_softmax(logits, axis=1)[np.arange(599), tx_symbols[1:]].sum()

    def compute_derivative(function, theta):
        return np.array([function(theta + h) - function(theta - h) for h in 1e-4 * np.eye(len(theta))]) / 2e-4

    theta = inference.weights.ravel()
    np.testing.assert_allclose(inference.score, compute_derivative(compute_log_likelihood, theta), atol=1e-4)
    np.testing.assert_allclose(
        inference.information,
        -compute_derivative(lambda point: compute_derivative(compute_log_likelihood, point), theta),
        atol=1e-3,
    )

    optimum = optimize.minimize(lambda point: -compute_log_likelihood(point), theta).x.reshape(inference.weights.shape)
    refitted = equalizer.fit(samples, tx_symbols).inference(samples, tx_symbols)
    assert np.all(np.abs(refitted.weights - optimum) < 0.1 * refitted.standard_errors)


def test_intervals_cover_the_true_weights():
    is_covered = large_sample.WeightEstimates.from_trials(
        1000, TrialConfig().generate_seeds(150, "coverage")
    ).is_covered
    assert is_covered.mean() == pytest.approx(0.95, abs=3.5 * np.sqrt(0.95 * 0.05 / 300))  # Weights are correlated.


def test_intervals_cover_the_theoretical_awgn_weights():
    link = FIRChannel("bpsk", snr_db=3)
    block = link.simulate(50_000, seed=10)
    low, high = us.LREEqualizer("bpsk", hidden=0, delay=1).fit(*block).inference(*block).intervals(0.999)
    true_weights = np.array([0, 2 / link.variance, 0, 0])
    assert np.all((low < true_weights) & (true_weights < high) & (high - low < 0.3))


def test_inference_rejects_hidden_units():
    block = NMP("bpsk", snr_db=8).simulate(500, seed=11)
    with pytest.raises(us.InputError, match="hidden=0"):
        us.LREEqualizer("bpsk").fit(*block).inference(*block)


def test_entropy_gradient_does_not_vanish_on_confident_errors():
    def measure_gradient(loss, amplitude):
        """Return the change in the bias, divided by the step, from one misclassified sample of `amplitude`."""
        equalizer = us.LREEqualizer("bpsk", taps=1, hidden=0, loss=loss, step=0.5, normalize=False)
        run_stream(equalizer, np.tile([1.0, -1.0], 200), np.tile([1, 0], 200))
        initial_bias = equalizer.weights[0][-1, 0]
        run_stream(equalizer, np.array([amplitude]), [0])
        return (initial_bias - equalizer.weights[0][-1, 0]) / 0.5

    lre, mse = ([measure_gradient(loss, amplitude) for amplitude in (1.0, 2.0, 8.0)] for loss in ("entropy", "mse"))
    assert min(lre) > 0.9
    assert mse[0] > mse[1] > mse[2]
    assert mse[2] < 1e-5


def test_lre_recovers_from_a_sign_change_sooner_than_mse():
    error_mask = sign_change.simulate_error_mask(build_lre_link(20), 0.2, list(range(7)))
    lre, mse = sign_change.compute_median_errors(error_mask)
    assert 0 < 3 * lre <= mse
    assert error_mask[0, :, -1000:].mean() < 1e-3


def test_decision_feedback_reduces_the_ber():
    ber_without_feedback, ber_with_feedback = feedback.measure_bers([12])
    assert ber_with_feedback <= ber_without_feedback / 4


def test_adaptation_does_not_degrade_a_wide_fitted_network():
    samples, tx_symbols = FIRChannel("bpsk", 0.9 ** np.arange(30), snr_db=16).simulate(100_000, seed=1)
    equalizer = us.LREEqualizer("bpsk", taps=48, hidden=16).fit(samples[:20_000], tx_symbols[:20_000])
    frozen_errors = count_bit_errors(run_stream(equalizer, samples), tx_symbols)
    equalizer.adapt = True
    assert_no_more_errors(count_bit_errors(run_stream(equalizer, samples), tx_symbols), frozen_errors, 1.1)
