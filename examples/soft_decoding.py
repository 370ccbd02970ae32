"""Compare soft-decision (LLR) and hard-decision decoding of a convolutional code. Requires `pip install komm`.

python examples/soft_decoding.py
"""

import komm
import numpy as np

import unsmear as us

PAM4 = us.Constellation.named("pam4")
CODE = komm.TerminatedConvolutionalCode(komm.ConvolutionalCode([[0o7, 0o5]]), num_blocks=998, mode="zero-termination")


def measure_bers(snr_db=13, codeword_count=20, seed=0):
    """Return the BER before decoding, after hard-decision decoding, and after soft-decision decoding."""
    rng = np.random.default_rng(seed)
    message, preamble = rng.integers(2, size=(codeword_count, CODE.dimension)), rng.integers(4, size=2000)
    interleaver = rng.permutation(CODE.length)  # Disperses the equalizer's error bursts.
    codewords = CODE.encode(message)[:, interleaver]
    link = us.channels.FIRChannel(PAM4, [1, 0.6, 0.2], snr_db=snr_db)
    samples = link.transmit(np.concatenate([preamble, PAM4.from_bits(codewords.ravel())]), seed=seed + 1)

    (frame,) = us.equalize(samples, preamble=preamble, modulation=PAM4).frames
    # komm uses the same LLR convention, ln P(0) / P(1), so no sign change is needed.
    llr = frame.llr[len(preamble) :].reshape(codewords.shape)[:, np.argsort(interleaver)]
    bits = (llr < 0).astype(int)
    hard_decoded, soft_decoded = (
        komm.ViterbiDecoder(CODE, input_type).decode(values) for input_type, values in (("hard", bits), ("soft", llr))
    )
    return (
        np.mean(bits[:, interleaver] != codewords),
        np.mean(hard_decoded != message),
        np.mean(soft_decoded != message),
    )


if __name__ == "__main__":
    print("BER {:.1e} before decoding, {:.1e} from hard bits, {:.1e} from LLRs".format(*measure_bers()))
