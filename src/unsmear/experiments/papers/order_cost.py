"""The BER penalty of underestimating the channel order."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.equalizers.fnm import FNMEqualizer
from unsmear.equalizers.trellis import TrellisEqualizer
from unsmear.experiments.papers.links import ORDER_5_CHANNEL, simulate_train_test
from unsmear.experiments.papers.results import Claim, ExperimentResult, TrialConfig, get_paper_verdict
from unsmear.experiments.papers.scoring import measure_ber
from unsmear.report.line_charts import Chart, Curve, Panel

_MEMORIES = range(ORDER_5_CHANNEL.order + 1)  # Assumed orders, up to the true order.
_TRAINING_SYMBOLS, _TEST_SYMBOLS = 10_000, 100_000  # Per trial. They trade BER resolution against run time.
_TRIAL_COUNT = 3  # At effort 1.
_SIGNIFICANT_BER_RATIO = 1.25  # Our threshold for the paper's "significantly degrade".
# At the last SNR the noise power equals the power of the weakest tap.
_SNRS_DB = (4, 8, 12, round(10 * np.log10(np.sum(np.square(ORDER_5_CHANNEL.taps)) / ORDER_5_CHANNEL.taps[-1] ** 2)))


def _measure_bers(snr_db: float, seed: int) -> list[list[float]]:
    """Return the BER at each assumed order, for the FNM equalizer and for the trellis equalizer."""
    training, test = simulate_train_test(ORDER_5_CHANNEL.build_link(snr_db), _TRAINING_SYMBOLS, _TEST_SYMBOLS, seed)
    return [
        [measure_ber(FNMEqualizer("bpsk", memory=memory, dimension=2).fit(*training), *test) for memory in _MEMORIES],
        [
            measure_ber(TrellisEqualizer("bpsk", memory=memory, shorten=False).fit(*training), *test)
            for memory in _MEMORIES
        ],
    ]


def _format_penalties(ber_table: Array, memory: int) -> str:
    """Format the BER at order `memory` against the BER at the true order. `ber_table` has shape (SNRs, orders)."""
    return "; ".join(
        f"{bers[memory]:.1e} against {bers[-1]:.1e} at {snr} dB"
        if bers[memory] or bers[-1]
        else f"no errors at {snr} dB"
        for snr, bers in zip(_SNRS_DB, ber_table, strict=True)
    )


def run_experiment(config: TrialConfig) -> ExperimentResult:
    seeds = config.generate_seeds(_TRIAL_COUNT, "order cost")
    mixture_bers, trellis_bers = np.mean(
        [[_measure_bers(snr, seed) for snr in _SNRS_DB] for seed in seeds], axis=0
    ).swapaxes(0, 1)
    trials = f"{len(seeds)} of {_TEST_SYMBOLS:,} bits at each SNR"
    claims = [
        Claim(
            "Mixture, order 4 for 5",
            "Ignoring a tap that is comparable to the noise does not significantly degrade the BER",
            _format_penalties(mixture_bers, 4),
            trials,
            get_paper_verdict(np.all(mixture_bers[:, 4] <= _SIGNIFICANT_BER_RATIO * mixture_bers[:, -1])),
        ),
        Claim(
            "Mixture, order 1 for 5",
            "The right order is critical",
            _format_penalties(mixture_bers, 1),
            trials,
            get_paper_verdict(np.any(mixture_bers[:, 1] > _SIGNIFICANT_BER_RATIO * mixture_bers[:, -1])),
        ),
        Claim("Trellis, order 4 for 5", "Not tried", _format_penalties(trellis_bers, 4), trials),
    ]
    panels = [
        Panel(
            title,
            "Order assumed",
            "BER",
            [Curve(f"{snr} dB", _MEMORIES, bers) for snr, bers in zip(_SNRS_DB, ber_table, strict=True)],
            log_axes="y",
            vertical_line=(ORDER_5_CHANNEL.order, "true order"),
        )
        for title, ber_table in (
            ("Mixture of dimension 2", mixture_bers),
            ("Trellis (no errors: no point)", trellis_bers),
        )
    ]
    method = (
        f"The order-5 channel, with {_TRAINING_SYMBOLS:,} training symbols. At {_SNRS_DB[-1]} dB the noise has the "
        f"power of the weakest tap. More than {_SIGNIFICANT_BER_RATIO} times the BER counts as significant."
    )
    chart = Chart(f"Underestimating the order of {ORDER_5_CHANNEL.name}", panels)
    return ExperimentResult(
        "Ni and Adalı: the cost of too low an order", method, claims, {"order-underestimated": chart}
    )
