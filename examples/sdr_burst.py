"""Detect a QPSK burst by its preamble, under multipath and a carrier frequency offset (CFO), and decode its text.

python examples/sdr_burst.py
"""

import numpy as np
from scipy.signal import resample_poly

import unsmear as us

QPSK = us.Constellation.named("qpsk")
PREAMBLE = np.random.default_rng(7).integers(4, size=256)
MESSAGE = b"The buoy at the harbour mouth reads 11.5 degrees and a swell of 0.8 m. " * 4
SAMPLE_RATE, SYMBOL_RATE = 2.4e6, 250e3  # Hz: 9.6 samples per symbol.


def simulate_capture(seed=0):
    """Return a noisy capture of one packet, with a two-path channel and a CFO of 1.2 kHz."""
    tx_symbols = np.concatenate([PREAMBLE, QPSK.from_bits(np.unpackbits(np.frombuffer(MESSAGE, np.uint8)))])
    packet = np.pad(resample_poly(np.pad(QPSK.points[tx_symbols], 10), 48, 5), (5000, 3000))
    rx_samples = (packet + 0.5j * np.roll(packet, 13)) * np.exp(
        2j * np.pi * 1200 / SAMPLE_RATE * np.arange(len(packet))
    )
    return rx_samples + np.random.default_rng(seed).normal(0, 0.2, 2 * len(rx_samples)).view(complex)


def receive_burst(samples):
    """Return the payload bytes, the frame's start sample, and the CFO in Hz."""
    frame_length = len(PREAMBLE) + 4 * len(MESSAGE)
    result = us.equalize(
        samples, preamble=PREAMBLE, modulation=QPSK, rate=SAMPLE_RATE, baud=SYMBOL_RATE, frame_length=frame_length
    )
    (frame,) = result.frames
    return np.packbits(frame.bits[len(PREAMBLE) :]).tobytes(), frame.start_sample, result.sync["carrier_offset_hz"]


if __name__ == "__main__":
    text, start_sample, cfo_hz = receive_burst(simulate_capture())
    print(f"Start sample {start_sample}, CFO {cfo_hz:+.0f} Hz: {text.decode(errors='replace')}")
