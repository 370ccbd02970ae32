"""Figures 1 and 2 of Ni and Adalı: on-line penalized partial likelihood (OPPL) against the channel order."""

import numpy as np

from unsmear.channels import FIRChannel
from unsmear.core.arrays import Array
from unsmear.experiments.papers.links import ORDER_2_CHANNEL, ORDER_5_CHANNEL, OrderChannel
from unsmear.experiments.papers.results import Claim, ExperimentResult, TrialConfig, format_values, get_paper_verdict
from unsmear.models.mixture.finite_normal import FiniteNormalMixture
from unsmear.models.mixture.order_selection import SAMPLES_PER_PARAMETER
from unsmear.report.line_charts import Chart, Curve, Panel

_SNRS_DB = (5, 10, 15, 20)  # One curve each, from the low-SNR to the high-SNR case of the claims.
_ORDERS = range(8)  # Candidate orders, up to two above the highest true order.
_TRIAL_COUNT = 100  # Per SNR, at effort 1. Trades the noise in the mean curve against run time.


def compute_oppl_curve(link: FIRChannel, seed: int) -> list[float]:
    """Return the OPPL of each order, on independent blocks of `SAMPLES_PER_PARAMETER` samples per parameter."""
    scores = []
    for order in _ORDERS:
        mixture = FiniteNormalMixture(link.constellation, order)
        sample_count = SAMPLES_PER_PARAMETER * mixture.parameters + order
        scores.append(mixture.update(*link.simulate(sample_count, seed=seed + order)).oppl)
    return scores


def run_experiment(config: TrialConfig) -> ExperimentResult:
    seeds, claims, charts = config.generate_seeds(_TRIAL_COUNT, "oppl"), [], {}
    cases = (
        (ORDER_2_CHANNEL, "The peak is at order 2 at every SNR", [{2}] * 4),
        (
            ORDER_5_CHANNEL,
            "The peak is at order 5 at high SNR, and slightly lower at low SNR",
            [{3, 4}, {4, 5}, {5}, {5}],
        ),
    )
    for figure_number, (channel, claim, expected_peaks) in enumerate(cases, 1):
        scores = np.array(
            [[compute_oppl_curve(link, seed) for seed in seeds] for link in map(channel.build_link, _SNRS_DB)]
        )
        peaks, success_rates = (
            scores.mean(axis=1).argmax(axis=1),
            np.mean(scores.argmax(axis=2) == channel.order, axis=1),
        )
        result = (
            f"at {format_values(_SNRS_DB)} dB the mean curve peaks at {format_values(peaks)}; "
            f"a single curve peaks at {channel.order} in {format_values(success_rates, '.0%')}"
        )
        verdict = get_paper_verdict(all(peak in orders for peak, orders in zip(peaks, expected_peaks, strict=True)))
        claims.append(Claim(f"Figure {figure_number}", claim, result, f"{len(seeds)} at each SNR", verdict))
        charts[f"order-figure-{figure_number}-oppl"] = _build_chart(figure_number, channel, scores)
    method = "Order L is scored by (10) on 40·2ᴸ + 20 fresh samples. The verdict is on the mean curve."
    return ExperimentResult("Ni and Adalı: OPPL curves", method, claims, charts)


def _build_chart(figure_number: int, channel: OrderChannel, scores: Array) -> Chart:
    curves = [
        Curve(f"{snr_db} dB", _ORDERS, trials.mean(axis=0), trials.std(axis=0))
        for snr_db, trials in zip(_SNRS_DB, scores, strict=True)
    ]
    title = f"Mean and standard deviation of {scores.shape[1]} trials"
    panel = Panel(title, "Order L", "OPPL (nats per sample)", curves, vertical_line=(channel.order, "true order"))
    return Chart(f"Ni and Adalı, figure {figure_number}: {channel.name}", [panel])
