"""BER with default settings, on the public captures and relative to a known-channel BCJR detector."""

import numpy as np
from timing import load_captures, print_table

import unsmear as us


def measure_captures():
    for file, samples, options in load_captures():
        summary = us.equalize(samples, **options).summary()
        low, high = summary["ber_interval"]
        ber, estimated_ber = summary["ber"], summary["estimated_ber"]
        yield f"`{file}`", f"{options['train']:,}", f"{ber:.2e}", f"{low:.2e} to {high:.2e}", f"{estimated_ber:.2e}"


def compare_with_known_channel(modulation, snr_db, training_length):
    link, error_counts = us.channels.NMP(modulation, snr_db=snr_db), np.zeros(2)
    known_channel = us.TrellisEqualizer.from_channel(modulation, link.means, link.variance)
    for seed in range(10):
        samples, tx_symbols = link.simulate(500_000, seed=seed)
        result = us.equalize(samples, reference=tx_symbols, modulation=modulation, train=training_length)
        tx_bits, scored_range = link.constellation.labels[tx_symbols], slice(training_length, result.scored.stop)
        bound = us.Detection.join([known_channel.process(samples), known_channel.flush()])
        error_counts += [
            np.count_nonzero(output.bits[scored_range] != tx_bits[scored_range]) for output in (result, bound)
        ]
    return f"{modulation}, {snr_db} dB", f"{training_length:,}", f"{error_counts[0] / error_counts[1]:.3f}"


if __name__ == "__main__":
    print_table(["Capture", "Training", "BER", "95% interval", "Estimated BER"], measure_captures())
    rows = (
        compare_with_known_channel(*link, training_length)
        for link in (("bpsk", 12), ("pam4", 24))
        for training_length in (2000, 300)
    )
    print_table(["NMP link", "Training", "BER over the known-channel BCJR's"], rows)
