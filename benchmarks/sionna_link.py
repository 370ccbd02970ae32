"""Sionna's LDPC encoder and mapper, through a channel and `us.equalize`, into Sionna's decoder.

Exits with an error unless our "sionna" mapping is Sionna's, and every message is recovered.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder
from sionna.phy.mapping import Constellation, Mapper
from timing import print_table

import unsmear as us

MESSAGE_LENGTH, CODEWORD_LENGTH, CODEWORD_COUNT = 1200, 2400, 24
TRAINING_CODEWORDS = 8
# Sionna's family and bits per symbol, our modulation, and an SNR in dB at which the decoder has errors to correct.
LINKS = [
    ("pam", 1, "nrz", 7),
    ("pam", 2, "pam4", 14),
    ("qam", 2, "qpsk", 7),
    ("qam", 4, "qam16", 14),
    ("qam", 6, "qam64", 20),
]


def check_mapping(family, bit_count):
    ours = us.Constellation.named(f"{family}{2**bit_count}").mapped("sionna")
    return np.allclose(ours.points[np.argsort(ours.codes)], Constellation(family, bit_count)().numpy(), atol=1e-6)


def run_link(family, bit_count, modulation, snr_db, reference_form):
    """Return the bit errors before and after decoding, in the codewords that follow the training."""
    rng, encoder = np.random.default_rng(0), LDPC5GEncoder(MESSAGE_LENGTH, CODEWORD_LENGTH)
    messages = rng.integers(2, size=(CODEWORD_COUNT, MESSAGE_LENGTH))
    codewords = encoder(torch.tensor(messages, dtype=torch.float32))
    points = Mapper(family, bit_count)(codewords).numpy().ravel()
    points, bits = points.real if family == "pam" else points, codewords.numpy().astype(int)
    samples = np.convolve(points, [1, 0.3, -0.1])
    noise = rng.normal(size=(len(samples), 2)) @ ([1, 0] if family == "pam" else [0.5**0.5, 0.5**0.5 * 1j])
    samples += noise * samples.std() * 10 ** (-snr_db / 20)
    with tempfile.TemporaryDirectory() as directory:
        us.equalize(
            samples,
            reference=bits.ravel() if reference_form == "bits" else points,
            modulation=modulation,
            train=TRAINING_CODEWORDS * CODEWORD_LENGTH // bit_count,
            out=(path := Path(directory, "llr.npz")),
            llr_convention="sionna",
        )
        llr = np.load(path)["llr"].reshape(bits.shape)
    decoded = LDPC5GDecoder(encoder)(torch.tensor(llr)).numpy()
    return [int(np.sum(is_wrong[TRAINING_CODEWORDS:])) for is_wrong in ((llr > 0) != bits, decoded != messages)]


if __name__ == "__main__":
    tables = [("pam", bit_count) for bit_count in range(1, 7)] + [("qam", bit_count) for bit_count in range(2, 11, 2)]
    if wrong_tables := [table for table in tables if not check_mapping(*table)]:
        sys.exit(f"the sionna mapping differs from Sionna's for {wrong_tables}")
    rows = [(link[2], form, *run_link(*link, form)) for link in LINKS for form in ("bits", "points")]
    print_table(["Modulation", "Reference", "Channel bit errors", "Message bit errors"], rows)
    sys.exit("a message was not recovered" if any(row[-1] for row in rows) else 0)
