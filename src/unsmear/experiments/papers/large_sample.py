"""Section 4.1 of Adalı, Sönmez and Patel: consistency and asymptotic normality, with dependent observations."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, kolmogorov, ndtr, ndtri

from unsmear.core.arrays import Array
from unsmear.equalizers.lre import LREEqualizer
from unsmear.experiments.papers.links import ORDER_2_CHANNEL
from unsmear.experiments.papers.results import (
    Claim,
    ExperimentResult,
    TrialConfig,
    format_values,
    get_paper_verdict,
    get_target_verdict,
)
from unsmear.report.line_charts import Chart, Curve, Panel

_TRUE_WEIGHTS = np.array([1.5, -1.0, 0.5, 0.25])  # Of y[n], y[n - 1], y[n - 2] and the bias. Arbitrary values.
_SAMPLE_SIZES = (200, 600, 2000, 6000)  # Symbols. About evenly spaced in log n, for the fit of the error's slope.
_LARGE_SAMPLE_SIZE = 2000  # Symbols per fit in the normality and coverage tests.
_LINK = ORDER_2_CHANNEL.build_link(10)  # Its ISI makes successive observations dependent.
_CONSISTENCY_TRIAL_COUNT, _NORMALITY_TRIAL_COUNT = 60, 1000  # At effort 1. Coverage then has a standard error below 1%.
_SLOPE_TOLERANCE = 0.1  # On the exponent of n in the RMS error, which is -0.5 in theory.
_SIGNIFICANCE_LEVEL = 0.01  # Of the Kolmogorov-Smirnov tests together, with a Bonferroni correction over the weights.
_MIN_COVERAGE, _MAX_COVERAGE = 0.93, 0.97  # Target for the fraction of 95% intervals that contain the true weight.


@dataclass(frozen=True)
class WeightEstimates:
    """Estimation errors, standard errors and 95% interval coverage, each of shape (trials, weights)."""

    errors: Array
    standard_errors: Array
    is_covered: Array

    @classmethod
    def from_trials(cls, sample_size: int, seeds: list[int]) -> Self:
        return cls(*map(np.array, zip(*(_estimate_weights(sample_size, seed) for seed in seeds), strict=True)))


def _estimate_weights(sample_size: int, seed: int) -> tuple[Array, Array, Array]:
    """Return one trial of `WeightEstimates`. Symbols are drawn from a known perceptron, so true weights exist."""
    samples = _LINK.simulate(sample_size, seed=seed)[0]
    logits = sliding_window_view(np.pad(samples, (2, 0)), 3)[:, ::-1] @ _TRUE_WEIGHTS[:-1] + _TRUE_WEIGHTS[-1]
    symbol_indices = (np.random.default_rng(seed + 1).random(sample_size) < expit(logits)).astype(int)
    inference = (
        LREEqualizer("bpsk", taps=3, hidden=0, delay=0).fit(samples, symbol_indices).inference(samples, symbol_indices)
    )
    (low,), (high,) = inference.intervals()
    return (
        inference.weights[0] - _TRUE_WEIGHTS,
        inference.standard_errors[0],
        (low <= _TRUE_WEIGHTS) & (high >= _TRUE_WEIGHTS),
    )


def compute_large_sample_estimates(config: TrialConfig) -> WeightEstimates:
    return WeightEstimates.from_trials(_LARGE_SAMPLE_SIZE, config.generate_seeds(_NORMALITY_TRIAL_COUNT, "normality"))


def run_experiment(config: TrialConfig) -> ExperimentResult:
    estimates_by_size = [
        WeightEstimates.from_trials(
            sample_size, config.generate_seeds(_CONSISTENCY_TRIAL_COUNT, ("consistency", sample_size))
        )
        for sample_size in _SAMPLE_SIZES
    ]
    measured_rms = [np.sqrt(np.mean(estimates.errors**2)) for estimates in estimates_by_size]
    predicted_rms = [np.sqrt(np.mean(estimates.standard_errors**2)) for estimates in estimates_by_size]
    slope = np.polyfit(np.log(_SAMPLE_SIZES), np.log(measured_rms), 1)[0]

    large_sample = compute_large_sample_estimates(config)
    standardized, trial_count = (
        np.sort(large_sample.errors / large_sample.standard_errors, axis=0),
        len(large_sample.errors),
    )
    ranks = (np.arange(trial_count) + 0.5) / trial_count
    ks_statistics = np.abs(ndtr(standardized) - ranks[:, None]).max(axis=0) + 0.5 / trial_count
    p_values, trials = (
        kolmogorov(np.sqrt(trial_count) * ks_statistics),
        f"{trial_count} fits of {len(_TRUE_WEIGHTS)} weights",
    )
    claims = [
        Claim(
            "Consistency",
            "The estimate tends to the true weights",
            f"RMS error {format_values(measured_rms, '.3f')} from {format_values(_SAMPLE_SIZES, ',')} symbols, "
            f"which goes as n^{slope:.2f}",
            f"{len(estimates_by_size[0].errors)} at each size",
            get_paper_verdict(abs(slope + 0.5) < _SLOPE_TOLERANCE),
        ),
        Claim(
            "Asymptotic normality",
            "√n times the error tends to N(0, Λ⁻¹)",
            f"standardized errors have deviations of {format_values(standardized.std(axis=0), '.2f')}; "
            f"Kolmogorov-Smirnov p = {format_values(p_values, '.2f')}",
            trials,
            get_paper_verdict(p_values.min() > _SIGNIFICANCE_LEVEL / len(_TRUE_WEIGHTS)),
        ),
        Claim(
            "Coverage of 95% intervals",
            f"Ours: {_MIN_COVERAGE:.0%} to {_MAX_COVERAGE:.0%}",
            f"{large_sample.is_covered.mean():.1%}",
            trials,
            get_target_verdict(_MIN_COVERAGE <= large_sample.is_covered.mean() <= _MAX_COVERAGE),
        ),
    ]
    error_curves = [
        Curve("Measured", _SAMPLE_SIZES, measured_rms),
        Curve("Inverse information", _SAMPLE_SIZES, predicted_rms, is_reference=True),
    ]
    names = ("Weight of y[n]", "Weight of y[n - 1]", "Weight of y[n - 2]", "Bias")
    quantile_curves = [Curve(name, ndtri(ranks), column) for name, column in zip(names, standardized.T, strict=True)]
    quantile_curves.append(Curve("N(0, 1)", [-3, 3], [-3, 3], is_reference=True))
    panels = [
        Panel("Consistency", "Symbols n", "RMS error of the weights", error_curves, log_axes="xy"),
        Panel(f"Normality at n = {_LARGE_SAMPLE_SIZE:,}", "Normal quantile", "Error / standard error", quantile_curves),
    ]
    method = (
        f"The inputs are three successive, and so dependent, outputs of {ORDER_2_CHANNEL.name} at 10 dB. Labels are "
        f"drawn from a perceptron with known weights. Normality and coverage are at {_LARGE_SAMPLE_SIZE:,} symbols."
    )
    charts = {"lre-consistency-and-normality": Chart("The maximum partial likelihood estimate", panels)}
    return ExperimentResult("Adalı, Sönmez and Patel: large samples", method, claims, charts)
