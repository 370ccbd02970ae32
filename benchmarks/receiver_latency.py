"""The latency of the GNU Radio block with `synchronize`: symbol periods between an input and its decision."""

import numpy as np

from unsmear.channels import FIRChannel
from unsmear.gnuradio.client.unsmear_gnuradio.protocol import Message, MessageKind
from unsmear.gnuradio.session import create_session

SPS, SYMBOL_COUNT, REQUEST_LENGTH, TRAINING_LENGTH = 2, 1_500_000, 2048, 128
BURST_LENGTH, BURST_INTERVAL = 2000, 150_000
SETTINGS = {"modulation": "qpsk", "model": None, "equalizer": "ffe:taps=15", "sps": SPS, "synchronize": True}
SETTINGS |= {"retrain": "fit", "input": "complex", "output": "llr", "llr_convention": "gnuradio"}


def measure_latencies(samples, training, tags):
    """Return the latency of the earliest decision in each reply that has any."""
    session, output_count, latencies = create_session(SETTINGS | {"training": training}), 0, []
    for start in range(0, len(samples), REQUEST_LENGTH):
        stop = start + REQUEST_LENGTH
        tag_offsets = [tag - start for tag in tags if start <= tag < stop]
        fields = {"samples": samples[start:stop], "sample_index": start, "tag_offsets": tag_offsets, "is_final": False}
        llr = session.process_request(Message(MessageKind.PROCESS, fields)).fields["items"][::2]
        if llr.any():
            latencies.append(stop // SPS - output_count - int(np.flatnonzero(llr)[0]))
        output_count += len(llr)
    return latencies


def main():
    link, random = FIRChannel("qpsk", [1, 0.1, 0.2j], snr_db=18, sps=SPS, pulse="rc"), np.random.default_rng(0)
    frames = random.integers(4, size=(SYMBOL_COUNT // BURST_INTERVAL, BURST_INTERVAL))
    frames[:, :TRAINING_LENGTH] = training = frames[0, :TRAINING_LENGTH]
    continuous = link.transmit(frames.ravel()).astype(np.complex64)
    is_gap = np.arange(len(continuous)) // SPS % BURST_INTERVAL >= BURST_LENGTH
    bursts = (continuous - is_gap * link.noiseless(frames.ravel())).astype(np.complex64)
    print("| Signal | Acquisition | First decision | Largest later |\n|---|---|---|---|")
    for name, samples, tag_interval in ("Continuous", continuous, SYMBOL_COUNT), ("Bursts", bursts, BURST_INTERVAL):
        for mode, known in ("Tags", training), ("Blind", training[:0]):
            first, *later = measure_latencies(samples, known, range(0, len(samples), tag_interval * SPS))
            print(f"| {name} | {mode} | {first:,} | {max(later):,} |")


if __name__ == "__main__":
    main()
