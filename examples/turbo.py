"""Turbo equalization: a BCJR equalizer and a convolutional decoder exchange extrinsic LLRs.

Requires `pip install komm`. Usage: python examples/turbo.py [EB/N0 IN DB] [FRAMES]
"""

import sys

import komm
import numpy as np

import unsmear as us

PROAKIS_C = (0.227, 0.460, 0.688, 0.460, 0.227)  # Channel taps with severe ISI.
MESSAGE_LENGTH = 4094  # Bits per frame. The encoder appends two tail bits.


def build_systematic_code(feedback, feedforward):
    code = komm.ConvolutionalCode([[feedback, feedforward]], [feedback])
    return komm.TerminatedConvolutionalCode(code, num_blocks=MESSAGE_LENGTH, mode="zero-termination")


# The rate-1/2 code (7, 5). komm's decoder gives LLRs for the message only, but either output stream can be taken as
# the message of the same code, so two decoders cover both.
CODE = build_systematic_code(0o7, 0o5)
DECODERS = komm.BCJRDecoder(CODE), komm.BCJRDecoder(build_systematic_code(0o5, 0o7))


def decode_frames(llr):
    """Return the posterior LLR of every coded bit, one frame per row. Tail bits keep their input LLRs."""
    pairs = llr.reshape(len(llr), -1, 2)
    decoded = pairs.copy()
    for stream, ordered in enumerate((pairs, pairs[..., ::-1])):
        decoded[:, :MESSAGE_LENGTH, stream] = DECODERS[stream].decode(ordered.reshape(llr.shape))
    return decoded.reshape(llr.shape)


def count_bit_errors(ebn0_db, frame_count, iteration_count, seed=0):
    """Return the number of message bit errors after each turbo iteration."""
    rng = np.random.default_rng(seed)
    message, interleaver = rng.integers(2, size=(frame_count, MESSAGE_LENGTH)), rng.permutation(CODE.length)
    link = us.channels.FIRChannel("bpsk", PROAKIS_C, snr_db=ebn0_db)  # At rate 1/2, a real sample's SNR is Eb/N0.
    samples = link.transmit(CODE.encode(message)[:, interleaver].ravel(), seed=seed + 1)
    equalizer = us.TrellisEqualizer("bpsk").fit(*link.simulate(20_000, seed=seed + 2))

    prior, extrinsic, error_counts = np.zeros((frame_count, CODE.length)), np.zeros((frame_count, CODE.length)), []
    for _ in range(iteration_count):
        detections = equalizer.process(samples, prior=prior[:, interleaver].ravel()), equalizer.flush()
        extrinsic[:, interleaver] = us.Detection.join(detections).extrinsic.reshape(frame_count, -1)
        decoded = decode_frames(extrinsic)
        prior = decoded - extrinsic
        error_counts.append(int(np.count_nonzero((decoded[:, : 2 * MESSAGE_LENGTH : 2] < 0) != message)))
    return error_counts


if __name__ == "__main__":
    ebn0_db, frame_count = float([*sys.argv[1:], 6][0]), int([*sys.argv[2:], 4][0])
    for iteration, error_count in enumerate(count_bit_errors(ebn0_db, frame_count, iteration_count=8), 1):
        print(f"iteration {iteration}: BER {error_count / (frame_count * MESSAGE_LENGTH):.1e}")
