"""Channel tracking, blind acquisition, LLR calibration and turbo equalization."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from scipy import optimize
from timing import print_table

import unsmear as us
from unsmear.channels import LCD, NMP, SSMF, DriftingChannel, FIRChannel
from unsmear.equalizers.table import parse_equalizer
from unsmear.metrics.information import compute_gmi

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import turbo


def run_stream(equalizer, *inputs):
    return us.Detection.join([equalizer.process(*inputs), equalizer.flush()])


def measure_tracking():
    link, error_counts = DriftingChannel(NMP("pam4", snr_db=24), drift=0.2, symbols=100_000), np.zeros(3)
    for seed in range(10):
        samples, tx_symbols = link.simulate(100_050, seed=seed)
        tx_bits = link.constellation.labels[tx_symbols]
        for column, adapt in enumerate((True, False)):
            equalizer = us.TrellisEqualizer("pam4", adapt=adapt).fit(samples[:2000], tx_symbols[:2000])
            detection = run_stream(equalizer, samples)
            error_counts[column] += np.count_nonzero((detection.bits != tx_bits)[2000:100_000])
        for start in range(2000, 100_000, 500):
            means = NMP("pam4", taps=link.taps_at(start + 250), snr_db=24).means
            known_channel = us.TrellisEqualizer.from_channel("pam4", means, link.channel.variance)
            detection = run_stream(known_channel, samples[start - 50 : start + 550])
            error_counts[2] += np.count_nonzero(detection.bits[50:550] != tx_bits[start:][:500])
    tracking_ratio, frozen_ratio = error_counts[:2] / error_counts[2]
    return f"{tracking_ratio:.2f} times a known channel's BER; frozen, {frozen_ratio:.0f} times"


def measure_blind_acquisition():
    losses_db = []
    for seed in range(100):
        taps = np.exp(2j * np.pi * np.random.default_rng(seed).random(3)) * [0.3, 1, 0.35]
        link = FIRChannel("qam16", taps, snr_db=22, carrier=1e-3)
        samples, tx_symbols = link.simulate(20_000, seed=seed)
        detections = (
            run_stream(us.LinearEqualizer("qam16", rule="rde"), samples),
            run_stream(us.LinearEqualizer("qam16"), samples, tx_symbols),
        )
        blind_mse, trained_mse = (
            np.mean(np.abs(detection.equalized - link.constellation.points[detection.symbols])[10_000:-20] ** 2)
            for detection in detections
        )
        losses_db.append(10 * np.log10(blind_mse / trained_mse))
    return f"{np.sum(np.array(losses_db) < 1)} of 100 within 1 dB of trained; the worst, {max(losses_db):.2f} dB"


def compute_negative_gmi(llr, tx_symbols, constellation, scale):
    return -compute_gmi(scale * llr, tx_symbols, constellation)[0]


def measure_llr_scales(training_length):
    scales = []
    for link in (NMP("bpsk", snr_db=12), NMP("pam4", snr_db=24), LCD(), SSMF()):
        for seed in range(5):
            samples, tx_symbols = link.simulate(training_length + 300_000, seed=seed)
            for name in ("ffe:taps=21", "dfe:taps=21,feedback=5", "volterra:taps=15,7,5"):
                equalizer = parse_equalizer(name, link.constellation, 1, None)
                llr = run_stream(equalizer.fit(samples[:training_length], tx_symbols[:training_length]), samples).llr
                inputs = llr[training_length:], tx_symbols[training_length:], link.constellation
                loss = partial(compute_negative_gmi, *inputs)
                scales.append(optimize.minimize_scalar(loss, bounds=(0.2, 3), options={"xatol": 0.003}).x)
    calibrated_count = np.sum(np.abs(np.array(scales) - 1) <= 0.1)
    return f"{calibrated_count} of 60 within 0.9 to 1.1; all, {min(scales):.2f} to {max(scales):.2f}"


def measure_turbo_gain():
    def find_required_ebn0(iteration_count, ebn0_db):
        while turbo.count_bit_errors(ebn0_db, 100, iteration_count)[-1] > 1e-4 * 100 * turbo.MESSAGE_LENGTH:
            ebn0_db += 0.5
        return ebn0_db

    turbo_db, single_pass_db = find_required_ebn0(8, 4.5), find_required_ebn0(1, 10.0)
    return f"BER 1e-4 by {turbo_db} dB with eight iterations, and by {single_pass_db} dB with one"


if __name__ == "__main__":
    cases = {
        "Tracking": measure_tracking,
        "Blind acquisition": measure_blind_acquisition,
        "Turbo loop": measure_turbo_gain,
    }
    cases |= {f"LLR scale, {length:,} training": partial(measure_llr_scales, length) for length in (2000, 20_000)}
    print_table(["Case", "Result"], ((title, measure()) for title, measure in cases.items()))
