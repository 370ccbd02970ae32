"""BER of unsmear's FFE, DFE and Volterra equalizers with default settings, against OptiCommPy's tuned by grid search.

The peer's size, step size, training passes and tracking are selected on one seed. Both then run on 20 other seeds, at
that size.
"""

import itertools

import numpy as np
from peers import opticommpy
from timing import print_table

import unsmear as us
from unsmear.channels import LCD, NMP, SSMF

# The link, the lag of its main cursor in symbols, and the training length.
LINKS = {
    "NMP BPSK 12 dB": (NMP("bpsk", snr_db=12), 1, 2000),
    "NMP PAM4 24 dB": (NMP("pam4", snr_db=24), 1, 2000),
    "IM/DD LCD": (LCD(), 0, 20_000),
    "IM/DD SSMF": (SSMF(), 0, 20_000),
}
SIZES = {"ffe": [(5,), (9,), (21,)], "dfe": [(9, 2), (9, 5), (21, 5)], "volterra": [(7, 7, 5), (21, 9, 5)]}
SCORED_SYMBOL_COUNT = 100_000  # Symbols per seed; trades run time against the variance of the BER.


def compute_ber(decisions, tx_symbols, link, training_length):
    bit_labels, scored_range = link.constellation.labels, slice(training_length, training_length + SCORED_SYMBOL_COUNT)
    return np.mean(bit_labels[decisions[scored_range]] != bit_labels[tx_symbols[scored_range]])


def measure_peer_ber(name, family, seed, sizes, step, pass_count, adapt):
    link, lag, training_length = LINKS[name]
    samples, tx_symbols = link.simulate(training_length + SCORED_SYMBOL_COUNT + 64, seed=seed)
    tuning = {"step": step, "training_length": training_length, "pass_count": pass_count, "adapt": adapt}
    outputs = opticommpy.run_equalizer(family, sizes, np.roll(samples, -lag), tx_symbols, link.constellation, **tuning)
    return compute_ber(link.constellation.nearest(np.nan_to_num(outputs)), tx_symbols, link, training_length)


def measure_unsmear_ber(name, family, seed, sizes):
    link, _, training_length = LINKS[name]
    samples, tx_symbols = link.simulate(training_length + SCORED_SYMBOL_COUNT + 64, seed=seed)
    if family == "volterra":
        equalizer = us.VolterraEqualizer(link.constellation, taps=sizes)
    else:
        equalizer = us.LinearEqualizer(link.constellation, **dict(zip(("taps", "feedback"), sizes, strict=False)))
    return compute_ber(
        equalizer.fit(samples[:training_length], tx_symbols[:training_length]).process(samples).symbols,
        tx_symbols,
        link,
        training_length,
    )


def compare_equalizers(name, family):
    grid = itertools.product(SIZES[family], (3e-4, 1e-3, 3e-3, 1e-2, 3e-2), (1, 10), (False, True))
    tuned = min(grid, key=lambda setting: measure_peer_ber(name, family, 20, *setting))
    peer_ber = np.mean([measure_peer_ber(name, family, seed, *tuned) for seed in range(20)])
    unsmear_ber = np.mean([measure_unsmear_ber(name, family, seed, tuned[0]) for seed in range(20)])
    return name, f"{family} {tuned[0]}", f"{unsmear_ber:.2e}", f"{peer_ber:.2e}", f"{unsmear_ber / peer_ber:.2f}"


if __name__ == "__main__":
    rows = itertools.starmap(compare_equalizers, itertools.product(LINKS, SIZES))
    print_table(["Link", "Equalizer", "unsmear", "OptiCommPy", "Ratio"], rows)
