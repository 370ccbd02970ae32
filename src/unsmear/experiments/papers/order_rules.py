"""Order selection on the channels of Ni and Adalı: the accuracy and sample counts of the paper and joint rules."""

from collections.abc import Callable, Iterator

import numpy as np

from unsmear.core.arrays import Array
from unsmear.experiments.papers.links import ORDER_5_CHANNEL, ORDER_CHANNELS, SPARSE_CHANNELS, OrderChannel
from unsmear.experiments.papers.results import (
    Claim,
    ExperimentResult,
    TrialConfig,
    format_values,
    get_paper_verdict,
    get_target_verdict,
)
from unsmear.models.mixture.finite_normal import FiniteNormalMixture
from unsmear.models.mixture.order_selection import SAMPLES_PER_PARAMETER, OrderSelector
from unsmear.report.line_charts import Chart, Curve, Panel

SNRS_DB = (5, 10, 20)  # On both sides of `_LOW_SNR_LIMIT_DB`.
_MIN_AGREEMENT_RATE = 0.9  # Our threshold on the fraction of trials that must give the order that the paper reports.
_TARGET_SUCCESS_RATE = 0.98  # Fraction of trials in which the joint rule must select the true order.
_MAX_ORDER = 8  # Three above the highest true order, so that overestimates are visible.
_MAX_SAMPLE_COUNT = 21_000  # Enough for the paper's rule to reach `_MAX_ORDER`.
_JOINT_TRIAL_COUNT, _PAPER_TRIAL_COUNT = 300, 100  # Per SNR, at effort 1. They trade rate resolution against run time.
# For the order-5 channel below this SNR, the paper reports a lower order from fewer samples.
_LOW_SNR_LIMIT_DB, _LOW_SNR_ORDER, _LOW_SNR_SAMPLE_COUNT = 10, 4, 1500


def compute_block_length(order: int) -> int:
    """Return the number of samples on which the paper scores `order`: 40·2ᴸ + 20."""
    return SAMPLES_PER_PARAMETER * FiniteNormalMixture("bpsk", order).parameters


def count_samples(last_order: int) -> int:
    """Return the samples that the paper's rule consumes to score every order up to `last_order`."""
    return sum(map(compute_block_length, range(1, last_order + 1)))


def select_order_on_separate_samples(rx_samples: Array, tx_symbols: Array) -> int:
    """Apply the four steps literally: each order's OPPL comes from its own block, and is kept for the next step."""
    return OrderSelector("bpsk", rule="paper", max_order=_MAX_ORDER).update(rx_samples, tx_symbols).order


def select_order_on_shared_samples(rx_samples: Array, tx_symbols: Array) -> int:
    """Apply the four steps with orders L - 1 and L both scored on the block of order L."""
    for order in range(1, _MAX_ORDER + 1):
        start, stop = max(count_samples(order - 1), order), count_samples(order)
        # A mixture of memory m skips its first m samples, whose symbols complete the first pattern.
        previous_oppl, oppl = (
            FiniteNormalMixture("bpsk", memory)
            .fit(rx_samples[start - memory : stop], tx_symbols[start - memory : stop])
            .oppl
            for memory in (order - 1, order)
        )
        if oppl < previous_oppl:
            return order - 1
    return _MAX_ORDER


# The interpretations of the paper's rule, by their names in the claims table.
INTERPRETATIONS = {
    "separate samples": select_order_on_separate_samples,
    "shared samples": select_order_on_shared_samples,
}


def run_joint_rule(channel: OrderChannel, config: TrialConfig) -> Array:
    """Return the orders that the joint rule selects from half the paper's sample count, of shape (SNRs, trials)."""
    return np.array(
        [
            [
                OrderSelector("bpsk").update(*link.simulate(channel.paper_sample_count // 2, seed=seed)).order
                for seed in config.generate_seeds(_JOINT_TRIAL_COUNT, ("joint", channel.name, link.snr_db))
            ]
            for link in map(channel.build_link, SNRS_DB)
        ]
    )


def run_paper_rule(channel: OrderChannel, config: TrialConfig, select_order: Callable[[Array, Array], int]) -> Array:
    """Return the orders that `select_order`, one of `INTERPRETATIONS`, selects, of shape (SNRs, trials)."""
    return np.array(
        [
            [
                select_order(*link.simulate(_MAX_SAMPLE_COUNT, seed=seed))
                for seed in config.generate_seeds(_PAPER_TRIAL_COUNT, ("paper", channel.name, link.snr_db))
            ]
            for link in map(channel.build_link, SNRS_DB)
        ]
    )


def run_experiment(config: TrialConfig) -> ExperimentResult:
    claims, success_rates = list(_build_sample_count_claims()), []
    for channel in (*ORDER_CHANNELS, *SPARSE_CHANNELS):
        paper_orders = {name: run_paper_rule(channel, config, select) for name, select in INTERPRETATIONS.items()}
        joint_orders = run_joint_rule(channel, config)
        success_rates.append(
            [np.mean(orders == channel.order, axis=1) for orders in (*paper_orders.values(), joint_orders)]
        )
        claims += (_build_paper_rule_claim(channel, name, orders) for name, orders in paper_orders.items())
        claims.append(
            Claim(
                f"Joint rule, {channel.name}",
                f"Ours: right in {_TARGET_SUCCESS_RATE:.0%} from {channel.paper_sample_count // 2:,} samples",
                f"right in {format_values(success_rates[-1][-1], '.1%')} at {format_values(SNRS_DB)} dB",
                f"{joint_orders.shape[1]} at each SNR",
                get_target_verdict(success_rates[-1][-1].min() >= _TARGET_SUCCESS_RATE),
            )
        )
    method = (
        "The printed rule is run on the same trials in two ways. With separate samples, each order is scored once, on "
        "its own 40·2ᴸ + 20 samples, as step 4 implies. With shared samples, orders L - 1 and L are both scored on the "
        "block of order L, as step 2 does for L = 1. Either agrees if it gives the printed order in "
        f"{_MIN_AGREEMENT_RATE:.0%} of trials at each SNR. Both consume the same blocks, which are counted with and "
        "without the last one, which rejects order L + 1. The paper prints no count for the linear order-2 channel; "
        "the joint rule takes that of the other two."
    )
    return ExperimentResult(
        "Ni and Adalı: orders and sample counts", method, claims, {"order-rules": _build_chart(success_rates)}
    )


def _build_sample_count_claims() -> Iterator[Claim]:
    paper_counts = {channel.order: channel.paper_sample_count for channel in ORDER_CHANNELS}
    orders, limits = zip(*sorted((paper_counts | {_LOW_SNR_ORDER: _LOW_SNR_SAMPLE_COUNT}).items()), strict=True)
    for name, extra_block_count in (("without", 0), ("with", 1)):
        counts = [count_samples(order + extra_block_count) for order in orders]
        yield Claim(
            f"Sample counts, {name} the block that rejects L + 1",
            f"Orders {format_values(orders)} within {format_values(limits, ',')} samples",
            f"{format_values(counts, ',')} samples",
            "exact",
            get_paper_verdict(np.less_equal(counts, limits).all()),
        )


def _build_paper_rule_claim(channel: OrderChannel, interpretation: str, orders: Array) -> Claim:
    subject, trials = f"Printed rule, {interpretation}, {channel.name}", f"{orders.shape[1]} at each SNR"
    claim, expected_orders = f"Order {channel.order}", np.full((len(SNRS_DB), 1), channel.order)
    if channel == ORDER_5_CHANNEL:
        claim += f"; below {_LOW_SNR_LIMIT_DB} dB, order {_LOW_SNR_ORDER}"
        expected_orders[np.less(SNRS_DB, _LOW_SNR_LIMIT_DB)] = _LOW_SNR_ORDER
    agreement_rates = np.mean(orders == expected_orders, axis=1)
    result = (
        f"order {format_values(expected_orders[:, 0])} in {format_values(agreement_rates, '.0%')} at "
        f"{format_values(SNRS_DB)} dB; commonest order {format_values(np.bincount(row).argmax() for row in orders)}"
    )
    if channel not in ORDER_CHANNELS:
        return Claim(subject, "Not tried: a channel with empty taps", result, trials)
    return Claim(subject, claim, result, trials, get_paper_verdict(agreement_rates.min() >= _MIN_AGREEMENT_RATE))


def _build_chart(success_rates: list[list[Array]]) -> Chart:
    names = [channel.name.partition(":")[0] for channel in (*ORDER_CHANNELS, *SPARSE_CHANNELS)]
    panels = [
        Panel(
            title,
            "SNR (dB)",
            "Trials with the right order (%)",
            [Curve(name, SNRS_DB, 100 * rates[rule_index]) for name, rates in zip(names, success_rates, strict=True)],
            y_range=(-3, 103),
        )
        for rule_index, title in enumerate(
            (*(f"The printed rule, on {name}" for name in INTERPRETATIONS), "The joint rule, on half the printed count")
        )
    ]
    return Chart("On-line order selection", panels)
