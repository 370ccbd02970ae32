"""Time GNU Radio blocks. Run with the interpreter that has GNU Radio: gnu_radio.py JOB.npz RESULT.npz."""

import sys
import time

import numpy as np
import pmt
from gnuradio import blocks, digital, gr, trellis

FRAME_LENGTH = 4096  # Symbols per trellis block, as in loops.c.


def run_flowgraph(block, sources, keep_output):
    """Return the flowgraph's run time in seconds, and the output of `block` if `keep_output` is set."""
    graph, item_size = gr.top_block(), block.output_signature().sizeof_stream_item(0)
    sinks = {1: blocks.vector_sink_b, 4: blocks.vector_sink_f, 8: blocks.vector_sink_c}
    sink = sinks[item_size]() if keep_output else blocks.null_sink(item_size)
    for port, source in enumerate(sources):
        graph.connect(source, (block, port))
    graph.connect(block, sink)
    start = time.perf_counter()
    graph.run()
    return time.perf_counter() - start, np.array(sink.data()) if keep_output else None


def time_frozen_filter(job, keep_output):
    """Time `linear_equalizer`, frozen after a short training sequence. The time excludes slicing, which favors it."""
    points, taps = job["points"], int(job["taps"])
    algorithm = digital.adaptive_algorithm_lms(digital.constellation_qpsk().base(), 0.2 / taps).base()
    block = digital.linear_equalizer(taps, 1, algorithm, False, np.roll(job["training"], taps // 2).tolist(), "start")
    tag = gr.python_to_tag({"offset": 0, "key": pmt.intern("start"), "value": pmt.PMT_T})
    seconds, outputs = run_flowgraph(
        block, [blocks.vector_source_c(job["samples"].astype(complex).tolist(), tags=[tag])], keep_output
    )
    return seconds, keep_output and np.abs(outputs[taps // 2 :, None] - points).argmin(axis=1)


def time_sequence_detector(job, keep_output):
    modulation_order, noise_scale = int(job["modulation_order"]), np.sqrt(2 * job["variance"])
    pattern_length = round(np.log(len(job["means"])) / np.log(modulation_order))
    # GNU Radio indexes patterns with the newest symbol as the most significant digit.
    table = (job["means"].reshape([modulation_order] * pattern_length).T.ravel() / noise_scale).tolist()
    state_machine, source = (
        trellis.fsm(modulation_order, pattern_length),
        blocks.vector_source_f((job["samples"] / noise_scale).tolist()),
    )
    if job["algorithm"] == "viterbi":
        return run_flowgraph(
            trellis.viterbi_combined_fb(state_machine, FRAME_LENGTH, -1, -1, 1, table, digital.TRELLIS_EUCLIDEAN),
            [source],
            keep_output,
        )
    block = trellis.siso_combined_f(
        state_machine,
        FRAME_LENGTH,
        -1,
        -1,
        True,
        False,
        trellis.TRELLIS_SUM_PRODUCT,
        1,
        table,
        digital.TRELLIS_EUCLIDEAN,
    )
    seconds, costs = run_flowgraph(block, [blocks.null_source(4), source], keep_output)  # No priors.
    return seconds, keep_output and costs.reshape(-1, modulation_order).argmin(axis=1)


if __name__ == "__main__":
    job = dict(np.load(sys.argv[1]))
    time_block = time_frozen_filter if job["algorithm"] == "filter" else time_sequence_detector
    np.savez(sys.argv[2], seconds=min(time_block(job, False)[0] for _ in range(3)), symbols=time_block(job, True)[1])
