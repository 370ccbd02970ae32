"""The automatic receiver on random links, against a baseline: the best of a grid of FFE, DFE and Volterra equalizers.

The baseline is selected on separate validation symbols. "Significantly worse" is a paired t-test on batches of symbols,
at a family-wise level of 1% over all links. Usage: random_links.py [FIRST_SEED] [LINK_COUNT]
"""

import sys

import numpy as np
from scipy import optimize, stats

import unsmear as us
from unsmear import channels
from unsmear.equalizers.table import parse_equalizer
from unsmear.metrics.information import compute_gmi

SCORED_SYMBOL_COUNT = 60_000  # Symbols per link, in 100 batches; trades run time against the power of the test.
BASELINE_GRID = [
    *(f"ffe:taps={taps}" for taps in (1, 3, 5, 9, 15, 31, 63)),
    *(f"dfe:taps={taps},feedback={feedback}" for taps in (3, 9, 21) for feedback in (1, 3, 8, 24)),
    *(f"volterra:taps={sizes}" for sizes in ("5,3,1", "7,3,3", "15,5,3", "21,7,3")),
]
# The approximate SNR at which each modulation has a BER of 1e-3 without ISI.
SNRS_DB = {
    "bpsk": 9.8,
    "pam4": 16.5,
    "pam8": 22.5,
    "pam16": 28.4,
    "qpsk": 9.8,
    "8psk": 14.8,
    "qam16": 16.5,
    "apsk16": 17,
    "qam64": 22.5,
}


def draw_link(rng):
    kind = rng.choice(["real", "complex", "nonlinear", "coloured", "shot", "backplane", "saleh", "rapp", "imdd"])
    is_complex = kind in ("complex", "saleh", "rapp") or (kind == "coloured" and rng.random() < 0.5)
    modulation = rng.choice(list(SNRS_DB)[4:] if is_complex else list(SNRS_DB)[:4])
    snr_db, sps = (
        SNRS_DB[modulation] + rng.uniform(-1, 5) - 2 * (kind not in ("saleh", "rapp")),
        rng.choice([1, 1, 2]),
    )
    if kind == "imdd":
        return kind, rng.choice([channels.LCD, channels.SSMF])(noise_db=rng.uniform(-22, -17))
    if kind == "backplane":
        loss_db, reflections = rng.uniform(5, 25), [(rng.uniform(3, 30), rng.normal(0, 0.08)) for _ in range(2)]
        return kind, channels.Backplane(
            modulation, snr_db=snr_db + loss_db / 4, loss_db=loss_db, reflections=reflections, sps=sps
        )
    if kind in ("saleh", "rapp"):
        backoff_db = rng.uniform(0, 6) + 0.8 * (SNRS_DB[modulation] - 9.8)
        return kind, channels.AmplifierLink(modulation, amplifier=kind, snr_db=snr_db, backoff_db=backoff_db, sps=sps)
    tap_count = rng.integers(2, 8) * sps
    taps = rng.normal(size=tap_count) + (1j * rng.normal(size=tap_count) if is_complex else 0)
    taps *= rng.uniform(0.3, 0.7) ** (np.abs(np.arange(tap_count) - rng.integers(tap_count)) / sps)
    options = {
        "nonlinear": {"polynomial": [1, *rng.normal(0, [0.1, 0.03])]},
        "coloured": {"noise_taps": [1, rng.uniform(-0.9, 0.9)]},
        "shot": {"shot_noise": rng.uniform(0.3, 1)},
    }.get(kind, {})
    return kind, channels.FIRChannel(
        modulation, taps / np.linalg.norm(taps), snr_db=snr_db + 3 - 3 * (sps - 1), sps=sps, **options
    )


def run_trial(seed):
    """Return the link's description, auto's and the baseline's bit errors per batch, auto's summary and LLR scale."""
    rng = np.random.default_rng(seed)
    kind, link = draw_link(rng)
    training_length, delay, sps = int(np.exp(rng.uniform(np.log(300), np.log(20_000)))), rng.integers(200), link.sps
    samples, tx_symbols = link.simulate(training_length + SCORED_SYMBOL_COUNT + 64, seed=seed)
    samples = np.concatenate([samples[-delay * sps - sps :][::-1], samples]) * 10 ** rng.uniform(-3, 3)
    result = us.equalize(samples, reference=tx_symbols, modulation=link.constellation, sps=sps, train=training_length)
    bit_labels, scored_range = link.constellation.labels, slice(training_length, training_length + SCORED_SYMBOL_COUNT)
    samples = samples[(delay + 1) * sps :]

    def count_batch_errors(decisions, expected, symbol_range):
        is_error = bit_labels[decisions[symbol_range]] != bit_labels[expected[symbol_range]]
        return is_error.sum(axis=1).reshape(100, -1).sum(axis=1)

    def detect_symbols(equalizer, values):
        return np.concatenate([equalizer.process(values).symbols, equalizer.flush().symbols])

    validation_samples, validation_symbols = link.simulate(30_064, seed=seed + 10**6)
    gain = samples.std() / validation_samples.std()
    training = samples[: training_length * sps], tx_symbols[:training_length]
    candidates = [parse_equalizer(name, link.constellation, sps, None).fit(*training) for name in BASELINE_GRID]
    outputs = (detect_symbols(candidate, validation_samples * gain) for candidate in candidates)
    error_counts = [count_batch_errors(output, validation_symbols, slice(32, 30_032)).sum() for output in outputs]
    best_index = int(np.argmin(error_counts))
    auto_errors = count_batch_errors(np.pad(result.symbols, (result.start, 0)), tx_symbols, scored_range)
    llr = result.llr[result.scored.start : result.scored.stop]
    llr_scale = optimize.minimize_scalar(
        lambda factor: -compute_gmi(factor * llr, result.sent, link.constellation)[0], bounds=(0.2, 3)
    ).x
    name = f"{seed}: {kind} {link.constellation.name}, sps {sps}, training {training_length}"
    baseline_errors = count_batch_errors(detect_symbols(candidates[best_index], samples), tx_symbols, scored_range)
    return f"{name}, against {BASELINE_GRID[best_index]}", auto_errors, baseline_errors, result.summary(), llr_scale


if __name__ == "__main__":
    first_seed, link_count = (int(number) for number in [*sys.argv[1:], *(0, 100)[len(sys.argv) - 1 :]])
    gains, ber_ratios, llr_scales, worse_count = [], [], [], 0
    seeds = range(first_seed, first_seed + link_count)
    for name, auto_errors, baseline_errors, summary, llr_scale in map(run_trial, seeds):
        gains.append((baseline_errors.sum() + 1) / (auto_errors.sum() + 1))
        z = (auto_errors - baseline_errors).mean() / ((auto_errors - baseline_errors).std(ddof=1) / 10 + 1e-9)
        worse_count += z > stats.t.isf(0.01 / link_count, 99)
        ber_ratio = summary["estimated_ber"] / max(summary["ber"], 1e-12)
        if summary["bit_errors"] >= 100:
            ber_ratios.append(ber_ratio)
            llr_scales.append(llr_scale)
        metrics = f"{auto_errors.sum()} errors to {baseline_errors.sum()}, z {z:.1f}, "
        metrics += f"estimate {ber_ratio:.2f}, scale {llr_scale:.2f}"
        print(f"{name}; {summary['model']['kind']} {summary['model']['memory']}: {metrics}", flush=True)
    gain_summary = f"Gain: median {np.median(gains):.2f}, worst {min(gains):.2f}."
    print(f"\nSignificantly worse on {worse_count} of {link_count}. {gain_summary}")
    for title, values in (("Estimated over counted BER", ber_ratios), ("Best LLR scale", llr_scales)):
        print(
            f"{title}, on {len(values)} links: min, 5%, median, 95%, max",
            np.quantile(values, [0, 0.05, 0.5, 0.95, 1]).round(2),
        )
