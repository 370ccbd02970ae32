"""Throughput of `process` and of the peers in million symbols per second, on one core and the same float32 input.

A time counts only if the output decodes correctly. Usage: speed.py [SUBSTRING OF THE ROW NAMES TO RUN]
"""

import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
from peers import c_loops, networks, opticommpy
from timing import measure_best_time, print_table

import unsmear as us
from unsmear.channels import FIRChannel

SYSTEM_PYTHON = os.environ.get("GNURADIO_PYTHON", "/usr/bin/python3")
SYMBOL_COUNT = 2**20  # Symbols per timed call: enough that the per-call overhead is negligible.
MAX_SER = 0.02  # A higher symbol error ratio means that the equalizer did not converge, so its time is invalid.


@cache
def simulate_open_eye_link(modulation):
    """Return the constellation, samples and symbols of a link on which a center-tap equalizer converges untrained."""
    postcursor = {"pam8": 0.04, "qam16": 0.08j, "qam4": 0.2j}.get(modulation, 0.1)
    link = FIRChannel(modulation, [1, postcursor], snr_db={"pam8": 28, "qam4": 14}.get(modulation, 22))
    samples, tx_symbols = link.simulate(SYMBOL_COUNT, seed=1)
    return link.constellation, samples.astype(np.complex64 if link.constellation.is_complex else np.float32), tx_symbols


def compute_throughput(seconds, decisions, tx_symbols):
    ser = np.mean(decisions[2000:-200] != tx_symbols[2000 : len(decisions) - 200])
    assert ser < MAX_SER, f"symbol error ratio is {ser:.1%}, expected under {MAX_SER:.0%}"
    return len(decisions) / seconds / 1e6


def measure_unsmear(equalizer, samples, tx_symbols, is_data_aided=False, computes_llrs=False):
    def process_samples():
        equalizer.flush()
        detection = equalizer.process(samples, tx_symbols if is_data_aided else None)
        return detection.symbols, computes_llrs and detection.llr

    seconds, (decisions, _) = measure_best_time(process_samples, 7)
    return compute_throughput(seconds, decisions, tx_symbols)


def measure_gnu_radio(tx_symbols, **job):
    with tempfile.TemporaryDirectory() as directory:
        np.savez(f"{directory}/job.npz", **job)
        script = Path(__file__).parent / "peers" / "gnu_radio.py"
        subprocess.run([SYSTEM_PYTHON, script, f"{directory}/job.npz", f"{directory}/result.npz"], check=True)
        result = dict(np.load(f"{directory}/result.npz"))
    return compute_throughput(float(result["seconds"]), result["symbols"], tx_symbols)


def measure_c_peer(name, modulation, taps, step, mode, is_data_aided=False, symbol_count=SYMBOL_COUNT // 4):
    constellation, samples, tx_symbols = simulate_open_eye_link(modulation)
    tx_points = np.roll(constellation.points[tx_symbols[:symbol_count]], taps // 2).astype(samples.dtype)
    inputs = samples[:symbol_count], tx_points if is_data_aided else None
    run_peer = partial(c_loops.run_equalizer, name, *inputs, constellation, taps, step, mode)
    return compute_throughput(*measure_best_time(run_peer, 3), tx_symbols)


def fit_equalizer(cls, modulation, **settings):
    _, samples, tx_symbols = simulate_open_eye_link(modulation)
    return cls(modulation, threads=1, **settings).fit(samples[:5000], tx_symbols[:5000]), samples, tx_symbols


def benchmark_adaptive_filter(modulation, taps, rule, is_data_aided):
    throughput = measure_unsmear(
        *fit_equalizer(us.LinearEqualizer, modulation, taps=taps, rule=rule, adapt=True), is_data_aided
    )
    if rule == "rls":  # liquid-dsp's complex RLS diverges when decision-directed, so it always runs data-aided.
        peer_throughput = measure_c_peer("eqrls", modulation, taps, 0.999, "adapting", True, 2**15 // taps + 2500)
        return throughput, {"liquid-dsp": peer_throughput}
    peer_throughputs = {"liquid-dsp": measure_c_peer("eqlms", modulation, taps, 0.02, "adapting", is_data_aided)}
    if "pam" in modulation:
        peer_throughputs["plain C"] = measure_c_peer("plain", modulation, taps, 0.02, "adapting", is_data_aided)
    return throughput, peer_throughputs


def benchmark_cma(taps):
    """Measure the textbook CMA, which never switches to decision-directed adaptation."""
    equalizer = us.LinearEqualizer("qam4", taps=taps, rule="cma", step=0.02 / taps, normalize=False)
    throughput = measure_unsmear(equalizer, *simulate_open_eye_link("qam4")[1:])
    return throughput, {"liquid-dsp": measure_c_peer("eqlms", "qam4", taps, 0.02, "blind")}


def benchmark_frozen_filter(modulation, taps):
    constellation, samples, tx_symbols = simulate_open_eye_link(modulation)
    job = {"points": constellation.points, "taps": taps, "training": constellation.points[tx_symbols[:2000]]}
    gnu_radio_throughput = measure_gnu_radio(tx_symbols, algorithm="filter", samples=samples, **job)
    throughput = measure_unsmear(*fit_equalizer(us.LinearEqualizer, modulation, taps=taps))
    return throughput, {
        "liquid-dsp": measure_c_peer("eqlms", modulation, taps, 0.0, "frozen"),
        "GNU Radio": gnu_radio_throughput,
    }


def benchmark_against_opticommpy(family, sizes, is_data_aided):
    constellation, samples, tx_symbols = simulate_open_eye_link("pam4")
    cls, settings = us.VolterraEqualizer, {"taps": sizes}
    if family == "dfe":
        cls, settings = us.LinearEqualizer, {"taps": sizes[0], "feedback": sizes[1]}
    symbol_count = SYMBOL_COUNT // 4
    tuning = {
        "step": 2e-2 if family == "volterra" else 1e-3,
        "training_length": symbol_count if is_data_aided else 2000,
    }
    inputs = samples[:symbol_count], tx_symbols[:symbol_count], constellation
    seconds, outputs = measure_best_time(partial(opticommpy.run_equalizer, family, sizes, *inputs, **tuning), 3)
    throughput = measure_unsmear(*fit_equalizer(cls, "pam4", adapt=True, **settings), is_data_aided)
    return throughput, {"OptiCommPy": compute_throughput(seconds, constellation.nearest(outputs), tx_symbols)}


def benchmark_trellis(algorithm, modulation, memory):
    link = FIRChannel(modulation, 0.6 ** np.arange(memory + 1), snr_db={"bpsk": 12, "pam4": 20, "pam8": 26}[modulation])
    samples, tx_symbols = link.simulate(SYMBOL_COUNT, seed=1)
    samples, modulation_order = samples.astype(np.float32), len(link.constellation)
    equalizer = us.TrellisEqualizer.from_channel(modulation, link.means, link.variance, algorithm=algorithm, threads=1)
    job = {"means": link.means, "variance": link.variance, "modulation_order": modulation_order, "algorithm": algorithm}
    peer_samples = samples[: min(2**23 // len(link.means), 2**17)]
    peer_throughputs = {"GNU Radio": measure_gnu_radio(tx_symbols, samples=peer_samples, **job)}
    if (algorithm, modulation_order) == ("bcjr", 2):
        seconds, llr = measure_best_time(partial(c_loops.run_bcjr, peer_samples, link.means, link.variance))
        peer_throughputs["plain C"] = compute_throughput(seconds, llr < 0, tx_symbols)
    return measure_unsmear(equalizer, samples, tx_symbols, computes_llrs=algorithm == "bcjr"), peer_throughputs


def benchmark_network(taps, hidden_count, is_data_aided):
    """Measure the LRE equalizer. `is_data_aided` is None for frozen weights."""
    equalizer, samples, tx_symbols = fit_equalizer(
        us.LREEqualizer, "pam4", taps=taps, hidden=hidden_count, delay=taps // 2, step=0.005
    )
    equalizer.adapt, weights, samples = is_data_aided is not None, equalizer.weights, samples[: SYMBOL_COUNT // 4]
    throughput = measure_unsmear(equalizer, samples, tx_symbols[: len(samples)], bool(is_data_aided))
    delayed_symbols = tx_symbols[taps // 2 :]
    if is_data_aided is None:
        peer_calls = (partial(networks.run_frozen_network, weights, samples, 4**exponent) for exponent in range(4, 9))
        throughputs = (compute_throughput(*measure_best_time(call, 2), delayed_symbols) for call in peer_calls)
        return throughput, {"PyTorch": max(throughputs)}
    layers = (np.ascontiguousarray(layer, np.float32) for layer in weights)
    known_symbols = delayed_symbols if is_data_aided else delayed_symbols[:0]
    run_peer = partial(
        networks.run_adaptive_network, *layers, samples, known_symbols, np.float32(0.005 if is_data_aided else 1e-4)
    )
    return throughput, {"plain Numba": compute_throughput(*measure_best_time(run_peer, 3), delayed_symbols)}


def generate_cases():
    modes = {"labels": True, "decisions": False}
    filters = [("pam4", 15, "nlms"), ("qam16", 15, "nlms"), ("qam16", 31, "nlms"), ("qam16", 15, "rls")]
    filters += [("pam8", 7, "nlms"), ("qam16", 23, "nlms"), ("pam4", 101, "nlms"), ("pam4", 7, "rls")]
    for (modulation, taps, rule), mode in ((case, mode) for case in filters for mode in modes):
        yield (
            f"{rule.upper()}, {modulation}, {taps} taps, {mode}",
            partial(benchmark_adaptive_filter, modulation, taps, rule, modes[mode]),
        )
    yield "CMA, qam4, 15 taps", partial(benchmark_cma, 15)
    for modulation, taps in (("pam4", 15), ("qam16", 15), ("qam16", 31), ("pam8", 7), ("qam16", 101)):
        yield f"Frozen FFE, {modulation}, {taps} taps", partial(benchmark_frozen_filter, modulation, taps)
    for mode, is_data_aided in modes.items():
        yield f"DFE 15 + 5, {mode}", partial(benchmark_against_opticommpy, "dfe", (15, 5), is_data_aided)
        yield (
            f"Volterra (15, 7, 5), {mode}",
            partial(benchmark_against_opticommpy, "volterra", (15, 7, 5), is_data_aided),
        )
    sizes = [("bpsk", 2, 4), ("bpsk", 4, 16), ("bpsk", 6, 64), ("pam4", 1, 4), ("pam4", 2, 16), ("pam4", 3, 64)]
    for algorithm, title in (("viterbi", "Viterbi"), ("bcjr", "BCJR with LLRs")):
        for modulation, memory, state_count in [*sizes, ("pam4", 4, 256), ("pam8", 2, 64)]:
            yield (
                f"{title}, {modulation}, {state_count} states",
                partial(benchmark_trellis, algorithm, modulation, memory),
            )
    for mode, is_data_aided in {"frozen": None, **modes}.items():
        yield f"LRE 15-32-4, {mode}", partial(benchmark_network, 15, 32, is_data_aided)
    yield "LRE 23-11-4, frozen", partial(benchmark_network, 23, 11, None)


def format_row(name, measure):
    throughput, peer_throughputs = measure()
    cells = (f"{peer} {value:.3g} ({throughput / value:.1f}×)" for peer, value in peer_throughputs.items())
    return name, f"{throughput:.3g}", "; ".join(cells)


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    name_filters = sys.argv[1:] or [""]
    print_table(
        ["Workload", "unsmear", "Peers (speedup)"],
        (format_row(*case) for case in generate_cases() if any(text in case[0] for text in name_filters)),
    )
