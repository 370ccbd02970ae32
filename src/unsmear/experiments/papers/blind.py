"""Blind equalizers (an unsmear extension) against the same equalizers with data-aided training."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from unsmear.channels import NMP, FIRChannel
from unsmear.core.arrays import Array
from unsmear.core.errors import NoLockError
from unsmear.equalizers.base import Equalizer
from unsmear.equalizers.lre import LREEqualizer
from unsmear.equalizers.trellis import TrellisEqualizer
from unsmear.experiments.papers.links import simulate_train_test
from unsmear.experiments.papers.results import Claim, ExperimentResult, TrialConfig, compute_ratio, get_target_verdict
from unsmear.experiments.papers.scoring import measure_ber, measure_blind_ber
from unsmear.modulation.constellation import Constellation
from unsmear.report.line_charts import Chart, Curve, Panel

EqualizerFactory = Callable[[Constellation], Equalizer[Any]]

# The non-minimum-phase channel of Ni and Adalı, at SNRs that give countable errors.
NMP_LINKS = {"BPSK at 12 dB": NMP("bpsk", snr_db=12), "PAM4 at 24 dB": NMP("pam4", snr_db=24)}
RANDOM_CHANNEL_SNRS_DB = {"bpsk": 10, "pam4": 18}  # By modulation. PAM4 needs a higher SNR for a comparable BER.
# One equalizer per model family. Each is run both blind and trained.
MIXTURE_FACTORY: EqualizerFactory = TrellisEqualizer
NETWORK_FACTORY: EqualizerFactory = partial(LREEqualizer, taps=5, hidden=16, feedback=2)
# Per trial. The test lengths trade BER resolution against run time.
_TRAINING_SYMBOLS, _NMP_TEST_SYMBOLS, _RANDOM_TEST_SYMBOLS = 4000, 200_000, 50_000
_NMP_TRIAL_COUNT, _RANDOM_CHANNEL_COUNT = 3, 30  # At effort 1.
_MAX_MIXTURE_RATIO, _MAX_NETWORK_RATIO, _MAX_RANDOM_RATIO = 1.3, 1.5, 1.5  # Targets for blind BER / trained BER.
_MIN_PASS_COUNT = 29  # Target: the channels, out of `_RANDOM_CHANNEL_COUNT`, that are within `_MAX_RANDOM_RATIO`.


def _measure_blind_and_trained(
    factory: EqualizerFactory, link: FIRChannel, test_count: int, seed: int
) -> tuple[float, float]:
    """Return (blind BER, trained BER) for the same training samples. Failure to lock counts as a BER of 0.5."""
    (rx_samples, tx_symbols), test_block = simulate_train_test(link, _TRAINING_SYMBOLS, test_count, seed)
    trained_ber = measure_ber(factory(link.constellation).fit(rx_samples, tx_symbols), *test_block)
    try:
        return measure_blind_ber(factory(link.constellation).fit(rx_samples), *test_block), trained_ber
    except NoLockError:
        return 0.5, trained_ber


def measure_nmp_bers(factory: EqualizerFactory, link: FIRChannel, seeds: list[int]) -> Array:
    """Return [blind BER, trained BER], averaged over `seeds`."""
    mean_bers: Array = np.mean(
        [_measure_blind_and_trained(factory, link, _NMP_TEST_SYMBOLS, seed) for seed in seeds], axis=0
    )
    return mean_bers


def measure_random_channel_ratios(modulation: str, seeds: list[int]) -> Array:
    """Return blind BER / trained BER for one random nonlinear three-tap channel per seed."""
    ratios = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        taps, polynomial = rng.normal(size=3), (1, rng.uniform(-0.2, 0.2), rng.uniform(-0.1, 0.1))
        link = FIRChannel(
            modulation, taps / np.linalg.norm(taps), polynomial=polynomial, snr_db=RANDOM_CHANNEL_SNRS_DB[modulation]
        )
        ratios.append(compute_ratio(*_measure_blind_and_trained(MIXTURE_FACTORY, link, _RANDOM_TEST_SYMBOLS, seed + 1)))
    return np.array(ratios)


def run_experiment(config: TrialConfig) -> ExperimentResult:
    seeds, claims, curves = config.generate_seeds(_NMP_TRIAL_COUNT, "blind"), [], []
    for kind, factory, max_ratio in (
        ("mixture", MIXTURE_FACTORY, _MAX_MIXTURE_RATIO),
        ("LRE", NETWORK_FACTORY, _MAX_NETWORK_RATIO),
    ):
        for name, link in NMP_LINKS.items():
            blind_ber, trained_ber = measure_nmp_bers(factory, link, seeds)
            claims.append(
                Claim(
                    f"Blind {kind}, NMP {name}",
                    f"Ours: at most {max_ratio} times the trained BER",
                    f"{blind_ber:.2e} against {trained_ber:.2e}, or {compute_ratio(blind_ber, trained_ber):.2f} times",
                    f"{len(seeds)} of {_NMP_TEST_SYMBOLS:,} symbols",
                    get_target_verdict(blind_ber <= max_ratio * trained_ber),
                )
            )
    for modulation, snr_db in RANDOM_CHANNEL_SNRS_DB.items():
        ratios = np.sort(
            measure_random_channel_ratios(
                modulation, config.generate_seeds(_RANDOM_CHANNEL_COUNT, ("random channels", modulation))
            )
        )
        name, pass_count = f"{modulation.upper()} at {snr_db} dB", np.count_nonzero(ratios <= _MAX_RANDOM_RATIO)
        claims.append(
            Claim(
                f"Blind mixture, random channels, {name}",
                f"Ours: {_MIN_PASS_COUNT} in {_RANDOM_CHANNEL_COUNT} within {_MAX_RANDOM_RATIO} times the trained BER",
                f"{pass_count} of {len(ratios)}; the worst is {ratios[-1]:.2f} times",
                f"{len(ratios)} channels of {_RANDOM_TEST_SYMBOLS:,} symbols",
                get_target_verdict(_RANDOM_CHANNEL_COUNT * pass_count >= _MIN_PASS_COUNT * len(ratios)),
            )
        )
        curves.append(Curve(name, np.arange(len(ratios)) + 1, ratios))
    curves.append(Curve("Target", [1, len(ratios)], [_MAX_RANDOM_RATIO, _MAX_RANDOM_RATIO], is_reference=True))
    panel = Panel("Random three-tap nonlinear channels", "Channels, best first", "Blind BER / trained BER", curves)
    method = (
        f"Both learn from the same {_TRAINING_SYMBOLS:,} samples, and are scored on others; the blind one at its "
        "best sign and delay. The mixture is in a trellis. The network has 5 taps, 16 hidden units and 2 fed-back "
        "decisions. Random channels have three Gaussian taps of unit total power, "
        "then v + av² + bv³ with |a| ≤ 0.2 and |b| ≤ 0.1."
    )
    return ExperimentResult(
        "Our blind forms", method, claims, {"blind-against-trained": Chart("The blind mixture", [panel])}
    )
