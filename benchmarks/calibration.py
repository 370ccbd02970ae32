"""Whether `ber_interval` covers the long-run BER, and how near `estimated_ber` is to the counted one, on random links.

A quarter each of the links of `random_links.py` are left as they are, shaped, given impulse noise, or given noise
bursts. The long-run BER is that of the fitted model on ten times as many new symbols.
Usage: calibration.py [FIRST_SEED] [LINK_COUNT]
"""

import sys

import numpy as np
from random_links import draw_link

import unsmear as us
from unsmear.channels.link import generate_awgn
from unsmear.modulation.priors import draw_independent_symbols

SCORED_SYMBOL_COUNT, LONG_RUN_FACTOR = 30_000, 10
VARIANTS = "plain", "shaped", "impulsive", "bursty"


def create_simulator(seed):
    """Return a description, the link, and a function from a symbol count to samples and symbols."""
    rng, variant = np.random.default_rng(seed), VARIANTS[seed % len(VARIANTS)]
    kind, link = draw_link(rng)
    while variant == "shaped" and np.ptp(np.abs(link.constellation.points)) < 1e-6:
        kind, link = draw_link(rng)
    rate = rng.uniform(0.3, 1.5) * (variant == "shaped")
    source = link.constellation.with_probabilities(np.exp(-rate * np.abs(link.constellation.points) ** 2))
    # The fraction of the time that is disturbed, the mean length of a disturbance in samples, and its rms level.
    duty, length, level = {
        "impulsive": (10 ** rng.uniform(-3, -2), 1, 10 ** rng.uniform(-0.3, 0.5)),
        "bursty": (10 ** rng.uniform(-2, -1), 10 ** rng.uniform(1, 2.5), rng.uniform(0.15, 0.4) * source.spacing),
    }.get(variant, (0, 1, 0))

    def simulate(count):
        tx_symbols = draw_independent_symbols(source, count, rng)
        samples = link.transmit(tx_symbols, seed=int(rng.integers(2**32)))
        is_disturbed = np.zeros(len(samples), bool)
        for start in np.flatnonzero(rng.random(len(samples)) < duty / length):
            is_disturbed[start : start + rng.geometric(1 / length)] = True
        return samples + is_disturbed * generate_awgn(samples, samples.var() * level**2, rng), tx_symbols

    return f"{seed}: {variant} {kind} {link.constellation.name}, sps {link.sps}", link, simulate


def run_trial(seed):
    """Return a description, the summary of a short capture, and the long-run BER."""
    name, link, simulate = create_simulator(seed)
    training_length = int(np.exp(np.random.default_rng(seed).uniform(np.log(2000), np.log(20_000))))
    samples, tx_symbols = simulate(training_length + SCORED_SYMBOL_COUNT)
    result = us.equalize(
        samples, reference=tx_symbols, modulation=link.constellation, sps=link.sps, train=training_length
    )
    samples, tx_symbols = simulate(LONG_RUN_FACTOR * SCORED_SYMBOL_COUNT)
    long_run = us.equalize(samples, reference=tx_symbols, model=result.model, sps=link.sps, train=4096, keep=False)
    return name, result.summary(), long_run.summary()["ber"]


if __name__ == "__main__":
    first_seed, link_count = (int(number) for number in [*sys.argv[1:], *(0, 200)[len(sys.argv) - 1 :]])
    rows = {variant: [] for variant in VARIANTS}
    for seed in range(first_seed, first_seed + link_count):
        try:
            name, summary, long_run_ber = run_trial(seed)
        except us.NoLockError:  # It counts as an interval that does not cover.
            rows[VARIANTS[seed % len(VARIANTS)]].append((False, np.nan))
            print(f"{seed}: no lock", flush=True)
            continue
        low, high = summary["ber_interval"]
        ratio = summary["estimated_ber"] / summary["ber"] if summary["bit_errors"] >= 100 else np.nan
        rows[VARIANTS[seed % len(VARIANTS)]].append((low <= long_run_ber <= high, ratio))
        counts = f"{summary['bit_errors']} errors, {summary['erased_symbols']} erased, {summary['model']['kind']}"
        print(f"{name}: {counts}; {long_run_ber:.2e} in [{low:.2e}, {high:.2e}]; estimate {ratio:.2f}", flush=True)
    print("\n| Links | Interval covers | Estimate within a factor of 1.3 | Range |\n|---|---|---|---|")
    for variant, values in {**rows, "all": [row for each in rows.values() for row in each]}.items():
        covers, ratios = np.array(values).T
        ratios = ratios[~np.isnan(ratios)]
        near_count = np.count_nonzero(np.abs(np.log(ratios)) < np.log(1.3))
        extremes = f"{ratios.min(initial=1):.2f} to {ratios.max(initial=1):.2f}"
        print(f"| {variant} | {covers.sum():.0f} of {len(covers)} | {near_count} of {len(ratios)} | {extremes} |")
