"""The report's size and CPU time for a million symbols, compared with the equalization's CPU time, on one thread.

Each link runs in a new process, so that the report's time includes importing Matplotlib and Jinja2, as in the command.
"""

import multiprocessing
import tempfile
import time
from pathlib import Path

from threadpoolctl import threadpool_limits
from timing import print_table

import unsmear as us

LINKS = {
    "IM/DD PAM4, 5 km": us.channels.SSMF(),
    "PAM4, 2 samples a symbol": us.channels.FIRChannel("pam4", [0.1, 0.5, 1, 0.6, 0.3], snr_db=16, sps=2),
    "16-QAM with an echo": us.channels.FIRChannel("qam16", [1, 0.3 + 0.3j], snr_db=18),
    "BPSK, no interference": us.channels.FIRChannel("bpsk", [1], snr_db=9),
}


def measure_report(name):
    link, equalize = LINKS[name], us.equalize  # Triggers the lazy import outside the timed region.
    samples, tx_symbols = link.simulate(10**6, seed=1)
    with threadpool_limits(1), tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        result = equalize(
            samples, reference=tx_symbols, modulation=link.constellation, sps=link.sps, keep=False, threads=1
        )
        equalize_end = time.process_time()
        us.save_report(result, path := Path(directory) / "report.html")
        report_end = time.process_time()
        return (
            name,
            f"{equalize_end - start_time:.2f} s",
            f"{report_end - equalize_end:.2f} s",
            f"{path.stat().st_size / 1e6:.2f} MB",
        )


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pool.map(measure_report, LINKS, chunksize=1)  # Fills the caches of compiled kernels and of fonts.
        print_table(["Link", "Equalization", "Report", "Size"], pool.imap(measure_report, LINKS))
