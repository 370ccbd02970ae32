"""The second open question of Ni and Adalı: order selection by partial likelihood against a subspace method."""

import numpy as np

from unsmear.channels import FIRChannel
from unsmear.experiments.papers.eigenvalue_gap import estimate_order_by_eigenvalue_gap
from unsmear.experiments.papers.links import SQUARE_LAW
from unsmear.experiments.papers.results import Claim, ExperimentResult, TrialConfig, format_values
from unsmear.models.mixture.order_selection import OrderSelector
from unsmear.report.line_charts import Chart, Curve, Panel

_SNRS_DB = (5, 10, 20, 30, 40, 50)  # Up to 50 dB, because the eigenvalue gap needs a high SNR.
_ORDER, _SYMBOL_COUNT = 2, 300  # The paper's sample count for an order-2 channel.
_SPS = 2  # The subspace method needs oversampling.
_MIN_TAP_MAGNITUDE = 0.3  # Before normalization. Keeps every tap significant, so that the true order is well defined.
_TRIAL_COUNT = 50  # Random channels at effort 1.
_CURVE_LABELS = ("Joint rule (needs labels)", "Eigenvalue gap (blind)")


def _estimate_orders(polynomial: tuple[float, ...], snr_db: float, seed: int) -> tuple[int, int]:
    """Return the order of one random channel as estimated by the joint rule and by the eigenvalue gap."""
    rng, tap_count = np.random.default_rng(seed), (_ORDER + 1) * _SPS
    taps = rng.uniform(_MIN_TAP_MAGNITUDE, 1, tap_count) * rng.choice([-1, 1], tap_count)
    taps *= np.sqrt(_SPS) / np.linalg.norm(taps)
    link = FIRChannel("bpsk", taps, polynomial=polynomial, sps=_SPS, snr_db=snr_db)
    rx_samples, tx_symbols = link.simulate(_SYMBOL_COUNT, seed=seed + 1)
    return OrderSelector("bpsk").update(rx_samples[::_SPS], tx_symbols).order, estimate_order_by_eigenvalue_gap(
        rx_samples, _SPS
    )


def run_experiment(config: TrialConfig) -> ExperimentResult:
    seeds, claims, panels = config.generate_seeds(_TRIAL_COUNT, "subspace"), [], []
    for title, polynomial, claim in (
        ("Linear channels", (1.0,), "Open: a subspace method is noted to be more robust to SNR"),
        ("Nonlinear channels", SQUARE_LAW, "Open: a subspace method assumes a linear channel"),
    ):
        orders = np.array([[_estimate_orders(polynomial, snr, seed) for snr in _SNRS_DB] for seed in seeds])
        joint_rates, gap_rates = success_rates = np.mean(orders == _ORDER, axis=0).T
        result = (
            f"at {format_values(_SNRS_DB)} dB the joint rule is right in {format_values(joint_rates, '.0%')}, "
            f"and the eigenvalue gap in {format_values(gap_rates, '.0%')}"
        )
        claims.append(Claim(title, claim, result, f"{len(seeds)} channels at each SNR"))
        curves = [Curve(name, _SNRS_DB, 100 * rates) for name, rates in zip(_CURVE_LABELS, success_rates, strict=True)]
        panels.append(Panel(title, "SNR (dB)", "Trials with the right order (%)", curves, y_range=(-3, 103)))
    method = (
        f"Random order-{_ORDER} channels at {_SPS} samples a symbol, with taps of either sign and sizes from 0.3 to 1; "
        f"the nonlinear ones add -0.2v². {_SYMBOL_COUNT} symbols. The joint rule has the labels and every second "
        "sample; the baseline has every sample and no labels. The baseline was not checked against the method that "
        "the paper cites, so these rows are no verdict on that method."
    )
    chart = Chart(f"Finding the order at {_SPS} samples a symbol", panels)
    return ExperimentResult(
        "Open question: likelihood or subspace", method, claims, {"open-selector-against-subspace": chart}
    )
