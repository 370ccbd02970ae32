"""The LRE network with decision feedback (an unsmear extension) against the feed-forward network."""

import numpy as np

from unsmear.channels import NMP
from unsmear.core.arrays import Array
from unsmear.equalizers.lre import LREEqualizer
from unsmear.experiments.papers.links import simulate_train_test
from unsmear.experiments.papers.results import Claim, ExperimentResult, TrialConfig, compute_ratio, get_target_verdict
from unsmear.experiments.papers.scoring import measure_ber

_TRAINING_SYMBOLS, _TEST_SYMBOLS = 20_000, 200_000  # Per trial. They trade BER resolution against run time.
_TRIAL_COUNT = 5  # At effort 1.
_MIN_BER_REDUCTION = 5  # Target: feed-forward BER / feedback BER.


def measure_bers(seeds: list[int]) -> Array:
    """Return the mean BERs with 0 and with 2 fed-back decisions."""
    blocks = (simulate_train_test(NMP("bpsk", snr_db=16), _TRAINING_SYMBOLS, _TEST_SYMBOLS, seed) for seed in seeds)
    trials = [
        [measure_ber(LREEqualizer("bpsk", taps=3, feedback=feedback).fit(*training), *test) for feedback in (0, 2)]
        for training, test in blocks
    ]
    mean_bers: Array = np.mean(trials, axis=0)
    return mean_bers


def run_experiment(config: TrialConfig) -> ExperimentResult:
    seeds = config.generate_seeds(_TRIAL_COUNT, "feedback")
    feedforward_ber, feedback_ber = measure_bers(seeds)
    claim = Claim(
        "Two fed-back decisions",
        f"Ours: at most 1/{_MIN_BER_REDUCTION} of the BER with none",
        f"{feedback_ber:.1e} against {feedforward_ber:.1e}, or 1/{compute_ratio(feedforward_ber, feedback_ber):.1f}",
        f"{len(seeds)} of {_TEST_SYMBOLS:,} bits",
        get_target_verdict(feedback_ber <= feedforward_ber / _MIN_BER_REDUCTION),
    )
    method = f"NMP, BPSK at 16 dB; 3 taps, 8 hidden units and {_TRAINING_SYMBOLS:,} training symbols."
    return ExperimentResult("Our recurrent form", method, [claim])
