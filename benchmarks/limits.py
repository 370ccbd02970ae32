"""The command's run time and peak memory at a typical size, at ten times that, at each limit and just beyond it."""

import resource
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import chdir

import numpy as np
from scipy import signal
from timing import print_table

from unsmear.channels import NMP, SSMF, FIRChannel
from unsmear.formats.text import MAX_TEXT_BYTES
from unsmear.modulation.prbs import PrbsPattern

MAX_ADDRESS_SPACE = 2 * 10**9  # Bytes: the limit that docs/limits.md states for these runs.
LINK_ARGUMENTS = "link.npz:rx --reference link.npz:tx"


def write_link(channel, symbol_count=200_000, options=""):
    """Write a simulated capture of `channel` to link.npz, and return the command's arguments."""
    samples, tx_symbols = channel.simulate(symbol_count, seed=5)
    np.savez("link.npz", rx=samples, tx=tx_symbols.astype(np.uint16))
    return f"{LINK_ARGUMENTS} --modulation {channel.constellation.name} {options}"


def build_channel(modulation="pam4", snr_db=19, **options):
    return FIRChannel(modulation, [0.1, 1, 0.3], snr_db=snr_db, **options)


def write_equalizer_case(equalizer, modulation="pam4"):
    return write_link(build_channel(modulation), options=f"--equalizer {equalizer}")


def write_scope_csv(row_count):
    volts = build_channel(sps=4, pulse="rrc").transmit(PrbsPattern.from_name("prbs13q").read(0, row_count // 4))
    np.savetxt("scope.csv", np.column_stack([np.arange(row_count) / 1e11, volts]), ["%.9e", "%.4f"], ",")
    return "scope.csv --reference prbs13q --baud 25e9"


def write_raw_capture(sample_count):
    samples = build_channel("nrz", 8, sps=4, pulse="rrc").simulate(sample_count // 4)[0]
    signal.resample_poly(samples, 32, 33).astype(np.float32).tofile("lane.f32")
    return "lane.f32 --modulation nrz --sps 3.879 --out lane.npz"


def write_bursts(burst_count):
    channel, rng = build_channel("qpsk", 12, sps=4, pulse="rrc"), np.random.default_rng(5)
    np.save("word.npy", preamble := rng.integers(4, size=128))
    frames = (np.concatenate([preamble, rng.integers(4, size=500)]) for _ in range(burst_count))
    samples = np.concatenate([np.pad(channel.noiseless(frame), 1000) for frame in frames])
    channel.impaired(samples, rng).astype(np.complex64).tofile("bursts.cf32")
    return "bursts.cf32 --preamble word.npy --modulation qpsk --sps 4 --frame-length 628"


def write_oversized_text():
    with open("huge.csv", "w") as file:
        file.write("0.25\n" * 10**5)
        file.truncate(MAX_TEXT_BYTES + 1)
    return "huge.csv --modulation nrz"


# Title, typical size, large size, and a function of the size that writes the input files and returns the arguments.
SCALING_CASES = [
    ("Symbols, optical PAM4, with a report", 10**6, 10**7, lambda size: write_link(SSMF(), size, "--report link.html")),
    ("Rows of a scope's CSV, with a PRBS", 10**6, 10**7, write_scope_csv),
    ("Samples, blind, with `--out`", 4 * 10**6, 4 * 10**7, write_raw_capture),
    ("Bursts", 100, 1000, write_bursts),
    ("Training symbols", 10**5, 10**6, lambda size: write_link(NMP("pam4", snr_db=24), 2 * 10**6, f"--train {size}")),
    ("FFE taps", 101, 1024, lambda size: write_equalizer_case(f"ffe:taps={size}")),
    ("DFE taps fed back", 25, 256, lambda size: write_equalizer_case(f"dfe:taps=31,feedback={size}")),
    ("Samples in Volterra's pairs", 19, 62, lambda size: write_equalizer_case(f"volterra:taps={size},{size},0")),
    ("LRE hidden units", 100, 1024, lambda size: write_equalizer_case(f"lre:taps=15,hidden={size}")),
    ("Trellis states", 256, 4096, lambda size: write_equalizer_case(f"trellis:memory={size.bit_length() // 2}")),
    ("Points of QAM", 64, 1024, lambda size: write_link(build_channel(f"qam{size}", 6 + 10 * np.log10(size)))),
]
# Title, a function that writes the input files and returns the arguments, and a substring of the expected error.
REJECTED_CASES = [
    ("16,384 states", lambda: write_equalizer_case("trellis:memory=7"), "4,096 states"),
    ("A trellis of memory 1,000", lambda: write_equalizer_case("trellis:memory=1000", "qam16"), "65,536 patterns"),
    ("1,025 taps", lambda: write_equalizer_case("ffe:taps=1025"), "1,024"),
    ("513 weights with RLS", lambda: write_equalizer_case("ffe:taps=513,rule=rls"), "512"),
    ("Volterra (1000, 1000, 1000)", lambda: write_equalizer_case("volterra:taps=1000,1000,1000"), "2,048"),
    ("1,025 hidden units", lambda: write_equalizer_case("lre:hidden=1025"), "1,024"),
    ("QAM of 4,096 points", lambda: write_link(build_channel(), options="--modulation qam4096"), "qam1024"),
    ("Text of one byte too many", write_oversized_text, "4 GiB"),
]


def run_with_memory_limit(arguments):
    """Run `unsmear equalize` within MAX_ADDRESS_SPACE. Return its exit status, stderr, seconds and peak RSS in MB."""
    # ru_maxrss would include the parent's memory from before exec, so the child reports its own VmHWM.
    program = "import sys; from unsmear.cli.main import main; status = main(); "
    program += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]); sys.exit(status)"
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", program, "equalize", *shlex.split(arguments)],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE, MAX_ADDRESS_SPACE)),
    )
    peak_kb = process.stdout.split()[-1:]
    return (
        process.returncode,
        process.stderr.strip(),
        time.perf_counter() - start,
        int(peak_kb[0]) / 1000 if peak_kb else np.nan,
    )


def measure_scaling(title, typical_size, large_size, prepare):
    run_with_memory_limit(arguments := prepare(typical_size))  # Fills the kernel cache.
    runs = run_with_memory_limit(arguments), run_with_memory_limit(prepare(large_size))
    for status, message, *_ in runs:
        if status:
            return title, f"{typical_size:,} to {large_size:,}", "failed", message
    times, peaks = (
        " to ".join(format(run[index], format_spec) for run in runs) for index, format_spec in ((2, ".1f"), (3, ",.0f"))
    )
    return title, f"{typical_size:,} to {large_size:,}", times, peaks


def measure_rejection(title, prepare, expected_message):
    _, message, seconds, peak_mb = run_with_memory_limit(prepare())
    assert expected_message in message, message
    return title, f"{seconds:.1f}", f"{peak_mb:.0f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        print_table(["Rejected input", "Seconds", "Peak MB"], (measure_rejection(*case) for case in REJECTED_CASES))
        print_table(
            ["Scaled parameter", "Size", "Seconds", "Peak MB"], (measure_scaling(*case) for case in SCALING_CASES)
        )
