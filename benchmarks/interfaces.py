"""Run time against input size for the equalizer object, `us.equalize`, the command, and other operations."""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
from timing import measure_best_time, print_table

import unsmear as us
from unsmear.channels import NMP, SSMF, FIRChannel
from unsmear.equalizers.table import parse_equalizer

SYMBOL_COUNTS = (10**3, 10**5, 10**6, 10**7)
CASES = [
    ("auto", SSMF()),
    ("auto", FIRChannel("qam16", [0.2j, 1, 0.3], snr_db=19)),
    ("ffe:taps=23", FIRChannel("pam8", [0.1, 1, 0.3], snr_db=26)),
    ("dfe:taps=101,feedback=7", FIRChannel("qam16", [0.2j, 1, 0.3], snr_db=19)),
    ("volterra", SSMF()),
    ("lre", NMP("bpsk", snr_db=12)),
    ("fnm", NMP("bpsk", snr_db=12)),
    ("trellis:memory=4,shorten=false", NMP("pam4", snr_db=24)),
]


def time_interfaces(name, link, symbol_count):
    samples, tx_symbols = link.simulate(symbol_count, seed=3)
    training_length, repeat_count = min(symbol_count // 2, 20_000), 1 if symbol_count > 10**5 else 2

    def run_object():
        equalizer = parse_equalizer(name.replace("auto", "trellis"), link.constellation, 1, None)
        return len(equalizer.fit(samples[:training_length], tx_symbols[:training_length]).process(samples).llr)

    def run_function():
        return us.equalize(
            samples, reference=tx_symbols, modulation=link.constellation, train=training_length, equalizer=name
        ).summary()

    with tempfile.TemporaryDirectory() as directory:
        np.savez(file := f"{directory}/link.npz", rx=samples, tx=tx_symbols)
        command = [sys.executable, "-m", "unsmear", "equalize", f"{file}:rx", "--reference", f"{file}:tx"]
        command += ["--equalizer", name, "--train", str(training_length), "--modulation", link.constellation.name]
        functions = run_object, run_function, partial(subprocess.run, command, check=True, capture_output=True)
        return " / ".join(
            f"{measure_best_time(function, repeat_count, warm_up=symbol_count == SYMBOL_COUNTS[0])[0]:.2g}"
            for function in functions
        )


def time_other_operations():
    with tempfile.TemporaryDirectory() as directory:

        def prepare_order_selection(samples, tx_symbols):
            return lambda: us.OrderSelector("bpsk").update(samples, tx_symbols).order

        def prepare_blind_equalization(samples, _):
            return partial(us.equalize, samples, modulation="bpsk")

        def make_read_case(suffix):
            def prepare_call(samples, _):
                path, values = f"{directory}/capture{suffix}", samples.astype(np.float32)
                values.tofile(path, sep="\n" if suffix == ".csv" else "", format="%.6g")
                return partial(us.read, path)

            return prepare_call

        cases = {"Order selection": prepare_order_selection, "Blind `us.equalize`": prepare_blind_equalization}
        for title, prepare_call in {
            **cases,
            "Reading text": make_read_case(".csv"),
            "Reading raw": make_read_case(".f32"),
        }.items():
            captures = (NMP("bpsk", snr_db=12).simulate(symbol_count) for symbol_count in SYMBOL_COUNTS)
            runs = ((prepare_call(*capture), len(capture[0]) == SYMBOL_COUNTS[0]) for capture in captures)
            yield title, *(f"{measure_best_time(call, 1, warm_up=warm_up)[0]:.2g}" for call, warm_up in runs)


if __name__ == "__main__":
    column_headers = [f"{symbol_count:,}" for symbol_count in SYMBOL_COUNTS]
    rows = (
        (f"`{name}`, {link.constellation.name}", *(time_interfaces(name, link, length) for length in SYMBOL_COUNTS))
        for name, link in CASES
    )
    print_table(["Object / `us.equalize` / command", *column_headers], rows)
    print_table(["Other operation", *column_headers], time_other_operations())
