"""The GNU Radio block against GNU Radio's adaptive `linear_equalizer`, in the same flowgraph.

Run it with the project's Python: python benchmarks/flowgraph.py [--symbols COUNT] [--repeats COUNT]
It simulates the link, and then runs itself in GNU Radio's Python (GNURADIO_PYTHON) for each row. Neither Python has
the other's packages, so each function imports its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

GNURADIO_PYTHON = os.environ.get("GNURADIO_PYTHON", "/usr/bin/python3")
TRAINING_COUNT, TAP_COUNT = 2000, 15
CAPTURE_COUNT = 2**18  # Symbols simulated, and used for the BER. The timed stream repeats them.
WARM_UP_COUNT = 4 * CAPTURE_COUNT  # Symbols before the timed training: more than the flowgraph's buffers hold.
POLL_INTERVAL = 0.001  # Seconds between reads of the sink's item count.
BASELINE = "linear_equalizer"
ADAPTIVE_FFE = f"ffe:taps={TAP_COUNT},rule=lms,adapt=true"
BLOCKS = [(ADAPTIVE_FFE, "symbols"), (ADAPTIVE_FFE, "llr"), (f"ffe:taps={TAP_COUNT}", "symbols")]


def create_block(capture, equalizer, output, worker):
    from gnuradio import digital
    from unsmear_gnuradio import Equalizer

    points, tx_symbols = capture["points"], capture["tx_symbols"]
    if equalizer != BASELINE:
        training = tx_symbols[:TRAINING_COUNT]
        return Equalizer("qpsk", training=training, tag="start", equalizer=equalizer, output=output, worker=worker)
    sectors = 2, 2, 2**0.5, 2**0.5  # Its fastest slicer.
    constellation = digital.constellation_rect(points.tolist(), [], 4, *sectors, digital.constellation.NO_NORMALIZATION)
    algorithm = digital.adaptive_algorithm_lms(constellation.base(), 0.005).base()
    # Its window ends at the current sample, so the training symbols are delayed to give it precursor taps.
    training = np.roll(points[tx_symbols], TAP_COUNT // 2)[:TRAINING_COUNT]
    return digital.linear_equalizer(TAP_COUNT, 1, algorithm, True, training.tolist(), "start")


def create_flowgraph(samples, tag_offsets, block, sink):
    import pmt
    from gnuradio import blocks, gr

    fields = {"key": pmt.intern("start"), "value": pmt.PMT_T, "srcid": pmt.PMT_F}
    tags = [gr.python_to_tag({"offset": offset, **fields}) for offset in tag_offsets]
    graph = gr.top_block()
    graph.connect(blocks.vector_source_c(samples, False, 1, tags), block, sink)
    return graph


def measure_ber(capture, block, output):
    from gnuradio import blocks

    sink = {"symbols": blocks.vector_sink_b, "llr": blocks.vector_sink_f, "points": blocks.vector_sink_c}[output]()
    create_flowgraph(capture["samples"], [0], block, sink).run()
    values, bit_labels = np.array(sink.data()), capture["bit_labels"]
    if output == "points":
        values = np.abs(values[TAP_COUNT // 2 :, None] - capture["points"]).argmin(axis=1)
    bits = values.reshape(-1, 2) > 0 if output == "llr" else bit_labels[values]
    return np.mean(bits[TRAINING_COUNT:] != bit_labels[capture["tx_symbols"][TRAINING_COUNT : len(bits)]])


def measure_rate(capture, block, output, symbol_count):
    """Return symbols a second, with one training. The worker's start, kernel loading and exit are excluded."""
    from gnuradio import blocks

    sink = blocks.null_sink(block.output_signature().sizeof_stream_item(0))
    samples, items_per_symbol = np.resize(capture["samples"], WARM_UP_COUNT + symbol_count), 2 if output == "llr" else 1
    graph = create_flowgraph(samples, [0, CAPTURE_COUNT, WARM_UP_COUNT], block, sink)

    def wait_for_symbols(count):
        while (decided_count := sink.nitems_read(0) / items_per_symbol) < count:
            if error := getattr(block, "error", None):
                raise SystemExit(error)
            time.sleep(POLL_INTERVAL)
        return decided_count, time.perf_counter()

    graph.start()
    start_count, start_time = wait_for_symbols(CAPTURE_COUNT + TRAINING_COUNT)
    stop_count, stop_time = wait_for_symbols(len(samples) - TRAINING_COUNT)  # GNU Radio's block drops its last few.
    graph.wait()
    return (stop_count - start_count) / (stop_time - start_time)


def measure_block(capture_path, equalizer, output, worker, symbol_count, repeat_count):
    """Runs in GNU Radio's Python. The BER is first, so that its run compiles the kernels."""
    capture = dict(np.load(capture_path))
    arguments = capture, equalizer, output, worker
    ber = measure_ber(capture, create_block(*arguments), output)
    return max(measure_rate(capture, create_block(*arguments), output, symbol_count) for _ in range(repeat_count)), ber


def generate_rows(capture_path, symbol_count, repeat_count):
    import unsmear as us

    link = us.channels.FIRChannel("qpsk", [0.2j, 1, 0.4 - 0.3j, 0.1], snr_db=12)
    samples, tx_symbols = link.simulate(CAPTURE_COUNT, seed=1)
    constellation = {"points": link.constellation.points, "bit_labels": link.constellation.labels}
    np.savez(capture_path, samples=samples.astype(np.complex64), tx_symbols=tx_symbols, **constellation)
    client_directory = subprocess.check_output([sys.executable, "-m", "unsmear.gnuradio"], text=True).strip()
    worker = str(Path(sys.executable).with_name("unsmear"))

    def run_measurement(equalizer, output):
        job = json.dumps([str(capture_path), equalizer, output, worker, symbol_count, repeat_count])
        environment = {**os.environ, "PYTHONPATH": client_directory}
        stdout = subprocess.check_output([GNURADIO_PYTHON, __file__, "--job", job], env=environment, text=True)
        return json.loads(stdout.splitlines()[-1])

    baseline_rate, ber = run_measurement(BASELINE, "points")
    yield f"GNU Radio `{BASELINE}`, LMS", f"{baseline_rate / 1e6:.1f}", "1", f"{ber:.1e}"
    for equalizer, output in BLOCKS:
        rate, ber = run_measurement(equalizer, output)
        yield f"`{equalizer}`, {output}", f"{rate / 1e6:.1f}", f"{rate / baseline_rate:.1f}", f"{ber:.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--symbols", type=int, default=2**23, help="symbols after the warm-up")
    parser.add_argument("--repeats", type=int, default=3, help="runs for each row, of which the fastest counts")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(measure_block(*json.loads(arguments.job))))
        return
    from timing import print_table

    with tempfile.TemporaryDirectory() as directory:
        rows = generate_rows(Path(directory, "capture.npz"), arguments.symbols, arguments.repeats)
        print_table(["Block", "Million symbols a second", "Against GNU Radio's", "BER"], rows)


if __name__ == "__main__":
    main()
