"""Read an optical PAM4 capture, equalize it, measure its BER and write an HTML report.

python examples/optical_capture.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np

import unsmear as us


def main(output_directory):
    # Simulate an instrument's file: 50 GBd PAM4 after 5 km of fibre, in volts, from an inverting amplifier.
    samples, tx_symbols = us.channels.SSMF().simulate(60_000, seed=1)
    np.savez(output_directory / "optical.npz", rx=0.4 - 0.05 * samples[1234:], tx=tx_symbols)

    capture, reference = (us.read(output_directory / "optical.npz", name) for name in ("rx", "tx"))
    result = us.equalize(capture, reference=reference.samples, modulation="pam4", train=10_000)
    us.save_report(result, output_directory / "optical.html", title="5 km of standard fibre")
    return result.summary()


if __name__ == "__main__":
    summary = main(Path([*sys.argv[1:], "."][0]))
    print("BER {:.1e}, from {:.1e} to {:.1e}; see optical.html".format(summary["ber"], *summary["ber_interval"]))
