"""The first open question of Ni and Adalı: the mixture against the LRE network as the channel memory grows."""

import numpy as np

from unsmear.channels import FIRChannel
from unsmear.equalizers.fnm import FNMEqualizer
from unsmear.equalizers.lre import LREEqualizer
from unsmear.experiments.papers.links import SQUARE_LAW, simulate_train_test
from unsmear.experiments.papers.results import Claim, ExperimentResult, TrialConfig, format_values, get_paper_verdict
from unsmear.experiments.papers.scoring import compute_ber, measure_ber
from unsmear.models.mixture.finite_normal import FiniteNormalMixture
from unsmear.report.line_charts import Chart, Curve, Panel

_MEMORIES = (1, 2, 3, 5, 7, 9)  # Symbols. The mixture's component count doubles with each symbol of memory.
_TRAINING_COUNTS = (300, 3000)  # Symbols. Both are fewer than the 4,096 components at the longest memory.
_TEST_SYMBOLS, _TRIAL_COUNT = 20_000, 5  # At effort 1. They trade BER resolution against run time.
_SNR_DB = 10  # Low enough for countable errors at every memory.
_INPUT_COUNT, _DELAY = 3, 1  # Samples and symbols: the input size of the 3-8-1 network, centered on the decided symbol.
_CURVE_LABELS = ("Mixture, the paper's estimate (7)", "Mixture, our shrunken estimate", "LRE, 3-8-1")


def _run_trial(memory: int, training_count: int, seed: int) -> tuple[list[float], list[float]]:
    """Return the BERs and the parameter counts of the three equalizers, in the order of `_CURVE_LABELS`."""
    link = FIRChannel("bpsk", [1, *np.linspace(0.5, 0.1, memory)], polynomial=SQUARE_LAW, snr_db=_SNR_DB)
    training, (rx_samples, tx_symbols) = simulate_train_test(link, training_count, _TEST_SYMBOLS, seed)
    mixture = FiniteNormalMixture("bpsk", memory, _INPUT_COUNT).fit(*training)
    equalizers = (
        FNMEqualizer("bpsk", memory=memory, dimension=_INPUT_COUNT, delay=_DELAY).fit(*training),
        LREEqualizer("bpsk", taps=_INPUT_COUNT, delay=_DELAY).fit(*training),
    )
    mixture_ber = compute_ber(mixture.posterior(rx_samples, _DELAY).argmax(axis=1), tx_symbols, link.constellation)
    return (
        [mixture_ber, *(measure_ber(equalizer, rx_samples, tx_symbols) for equalizer in equalizers)],
        [mixture.parameters, *(equalizer.describe()["parameters"] for equalizer in equalizers)],
    )


def run_experiment(config: TrialConfig) -> ExperimentResult:
    seeds, claims, panels = config.generate_seeds(_TRIAL_COUNT, "memory growth"), [], []
    for training_count in _TRAINING_COUNTS:
        trials = [[_run_trial(memory, training_count, seed) for memory in _MEMORIES] for seed in seeds]
        bers, parameter_counts = np.mean(trials, axis=0).transpose(1, 2, 0)
        paper_bers, shrinkage_bers, network_bers = bers
        claims.append(
            Claim(
                f"{training_count:,} training symbols",
                "Open: as memory grows, a posterior model can be more attractive than the mixture",
                f"at memory {format_values(_MEMORIES)}, LRE has {format_values(network_bers / paper_bers, '.2f')} "
                f"times the BER of the paper's mixture, and {format_values(network_bers / shrinkage_bers, '.2f')} "
                "times that of ours",
                f"{len(seeds)} of {_TEST_SYMBOLS:,} bits at each memory",
                get_paper_verdict(network_bers[-1] < paper_bers[-1]),
            )
        )
        curves = [Curve(name, _MEMORIES, values) for name, values in zip(_CURVE_LABELS, bers, strict=True)]
        panels.append(Panel(f"{training_count:,} training symbols", "Channel memory L", "BER", curves, log_axes="y"))
    curves = [Curve(name, _MEMORIES, values) for name, values in zip(_CURVE_LABELS, parameter_counts, strict=True)]
    panels.append(Panel("Size", "Channel memory L", "Effective parameters", curves, log_axes="y"))
    method = (
        f"A unit tap and L more that fall evenly from 0.5 to 0.1, then v - 0.2v², at {_SNR_DB} dB. Every equalizer "
        f"sees the same {_INPUT_COUNT} samples, and the mixtures are told L."
    )
    chart = Chart("The mixture against the LRE network as memory grows", panels)
    return ExperimentResult("Open question: mixture or network", method, claims, {"open-mixture-against-lre": chart})
