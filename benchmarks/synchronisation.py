"""The SNR penalty and CPU time of timing recovery and carrier recovery, and the reliability of burst detection."""

import sys
import time
from pathlib import Path

import numpy as np
from scipy.special import ndtri
from timing import print_table

import unsmear as us
from unsmear.core.threads import limit_blas_threads
from unsmear.dsp.signals import CaptureSignal
from unsmear.receiver.stream import SynchronizedStream
from unsmear.sync.data_aided_acquisition import acquire_data_aided

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from waveforms import generate_symbols, simulate_bursts, simulate_waveform

SYMBOL_COUNT, SPS, SNR_DB = 1_000_000, 2.37, 16.54  # The SNR gives a BER of 1e-3 with ideal synchronization.
LINKS = [("pam4", {}), ("qam16", {"carrier": 0.03}), ("qam16", {"carrier": 0.1, "linewidth": 1e-5})]


def compute_loss_db(ber):
    """Return the SNR penalty that `ber` implies. For four Gray-coded levels per axis, BER = 0.75 Q(sqrt(SNR / 5))."""
    return SNR_DB - 10 * np.log10(5 * ndtri(ber / 0.75) ** 2)


@limit_blas_threads()  # As in us.equalize.
def time_front_end(samples, tx_symbols, modulation):
    start_time, constellation = time.process_time(), us.Constellation.named(modulation)
    signal = CaptureSignal(samples.astype(np.complex64 if constellation.is_complex else np.float32))
    lock = acquire_data_aided(signal, constellation, 0.3 * SPS, SPS, constellation.points[tx_symbols[:10_000]])
    stream = SynchronizedStream(lock.grow().create_track(), SPS)
    stream.configure(2, 0, np.zeros(4))
    for start in range(0, 2 * SYMBOL_COUNT, 2**17):
        stream[start : start + 2**17]
        stream.release(start // 2)
    assert stream.track.symbol_count > 0.99 * SYMBOL_COUNT
    return time.process_time() - start_time


def measure_links():
    for modulation, impairments in LINKS:
        tx_symbols = generate_symbols(modulation, SYMBOL_COUNT)
        samples = simulate_waveform(modulation, tx_symbols, SPS, SNR_DB, ppm=300, **impairments)
        ber = us.equalize(samples, reference=tx_symbols, modulation=modulation, sps=SPS, train=10_000).summary()["ber"]
        seconds = min(time_front_end(samples, tx_symbols, modulation) for _ in range(3))
        yield (
            modulation,
            impairments,
            f"{ber:.2e}",
            f"{compute_loss_db(ber):.2f}",
            f"{SYMBOL_COUNT / seconds / 1e6:.0f}",
        )


def measure_burst_detection():
    preamble = generate_symbols("qpsk", 128, seed=9)
    for seed in range(3):
        samples, start_samples, frames = simulate_bursts(
            "qpsk", preamble, 200, 500, 9.6, 15, gain_db=12, offset=0.01, seed=seed
        )
        detections = us.equalize(samples, preamble=preamble, modulation="qpsk", sps=9.6).frames
        true_detections = [frame for frame in detections if np.abs(start_samples - frame.start_sample).min() < 9.6 / 2]
        error_count = sum(
            np.count_nonzero(detection.symbols[:628] != tx_symbols)
            for detection, tx_symbols in zip(true_detections, frames, strict=True)
        )
        yield seed, len(true_detections), len(detections) - len(true_detections), error_count


if __name__ == "__main__":
    print_table(["Modulation", "Carrier", "BER", "Loss, dB", "Synchronizer, million symbols a second"], measure_links())
    print_table(["Seed", "Bursts found of 200", "False alarms", "Symbol errors"], measure_burst_detection())
