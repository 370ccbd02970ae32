"""Flowgraphs for the tests, run by GNU Radio's Python: flowgraph_scenarios.py FUNCTION JSON_ARGUMENTS."""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pmt
import unsmear_gnuradio.relay
import unsmear_gnuradio.remote
from gnuradio import blocks, digital, dtv, fec, gr
from unsmear_gnuradio import Equalizer, WorkerError

WAIT_TIMEOUT = 300  # Seconds: enough to compile kernels on a busy machine.
WORK_DONE = -1


class IdleSource(gr.sync_block):
    """A live source that outputs nothing until `block` has an error. GNU Radio ends it when its buffer is full."""

    def __init__(self, block):
        super().__init__("idle_source", in_sig=None, out_sig=[np.complex64])
        self._block = block

    def work(self, input_items, output_items):
        time.sleep(0.001)
        output_items[0][:] = 0
        return len(output_items[0]) if self._block.error else 0


class GatedSource(gr.sync_block):
    """Outputs `samples`, with tags at `tag_offsets`, and pauses at `sample_limit`."""

    def __init__(self, samples, sample_limit, tag_offsets=(0,)):
        super().__init__("gated_source", in_sig=None, out_sig=[np.complex64])
        self._samples, self._index, self.sample_limit = samples, 0, sample_limit
        self._tag_offsets = tag_offsets

    def work(self, input_items, output_items):
        time.sleep(0.001)
        chunk = self._samples[self._index : self.sample_limit][: len(output_items[0])]
        output_items[0][: len(chunk)] = chunk
        for offset in self._tag_offsets:
            if 0 <= offset - self._index < len(chunk):
                self.add_item_tag(0, self.nitems_written(0) + offset - self._index, pmt.intern("corr_est"), pmt.PMT_T)
        self._index += len(chunk)
        return len(chunk) if len(chunk) or self._index < len(self._samples) else WORK_DONE


def run_chain(source, *stages, sink):
    graph = gr.top_block()
    graph.connect(source, *stages, sink)
    graph.run()
    return np.array(sink.data())


def encode_and_map(message, constellation_names):
    """Return the CCSDS convolutional code of `message`, and its points, as I and Q, under each constellation."""
    encoder = fec.extended_encoder(fec.cc_encoder_make(len(message), 7, 2, [79, 109], 0, fec.CC_TAILBITING), None, "11")
    bits, results = run_chain(blocks.vector_source_b(message.tolist()), encoder, sink=blocks.vector_sink_b()), {}
    for name in constellation_names:
        is_built_in = hasattr(digital, f"constellation_{name}")
        mapper = (
            getattr(digital, f"constellation_{name}")() if is_built_in else digital.qam_constellation(64, False, "gray")
        )
        stages = blocks.pack_k_bits_bb(mapper.bits_per_symbol()), digital.constellation_encoder_bc(mapper.base())
        points = run_chain(blocks.vector_source_b(bits.tolist()), *stages, sink=blocks.vector_sink_c())
        results[name] = [points.real.tolist(), points.imag.tolist()]
    return bits.tolist(), results


def decode_llrs(llr):
    decoder = fec.cc_decoder.make(len(llr) // 2, 7, 2, [79, 109], 0, -1, fec.CC_TAILBITING)
    source = blocks.vector_source_f(llr.tolist())
    return run_chain(source, fec.extended_decoder(decoder, None, None, "11"), sink=blocks.vector_sink_b()).tolist()


def list_dvb_s2_points(modulations):
    """Return the point of each word, as I and Q, for each (name, order, code rate)."""
    tables = []
    for name, order, rate in modulations:
        settings = getattr(dtv, "C" + rate.replace("/", "_")), getattr(dtv, f"MOD_{name}")
        mapper = dtv.dvbs2_modulator_bc(dtv.FECFRAME_NORMAL, *settings, dtv.INTERPOLATION_OFF)
        points = run_chain(blocks.vector_source_b(list(range(order)) * 64), mapper, sink=blocks.vector_sink_c())[:order]
        tables.append([points.real.tolist(), points.imag.tolist()])
    return tables


def list_child_pids():
    """Zombies count too."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(path.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                pids.append(int(path.parent.name))
        except OSError:
            continue
    return pids


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def create_source(samples, tag_offsets, repeat=False):
    fields = {"key": pmt.intern("corr_est"), "value": pmt.PMT_T, "srcid": pmt.PMT_F}
    source_type = blocks.vector_source_c if np.iscomplexobj(samples) else blocks.vector_source_f
    return source_type(samples, repeat, 1, [gr.python_to_tag({"offset": offset, **fields}) for offset in tag_offsets])


def create_flowgraph(source, block):
    sink = blocks.vector_sink_b() if block.output_signature().sizeof_stream_item(0) == 1 else blocks.vector_sink_f()
    graph = gr.top_block()
    graph.connect(source, block, sink)
    return graph, sink


def get_result(block, sink):
    tag_offsets = [tag.offset for tag in sink.tags()]
    return {"items": sink.data(), "tag_offsets": tag_offsets, "error": block.error, "child_pids": list_child_pids()}


def run_blocks(samples, tag_offsets, variants, max_noutput_items=10**7, **settings):
    results = []
    for variant in variants:
        block = Equalizer(**settings, **variant)
        is_fitted_initially = block.fitted is not None
        graph, sink = create_flowgraph(create_source(samples, tag_offsets), block)
        graph.run(max_noutput_items)
        if block.fitted is not None:
            block.fitted.save("fitted.model")
        results.append({**get_result(block, sink), "is_fitted_initially": is_fitted_initially})
    return results


def construct_blocks(variants, start_timeout=None):
    if start_timeout:
        unsmear_gnuradio.remote.START_TIMEOUT = start_timeout
    errors = []
    for variant in variants:
        try:
            Equalizer(**{"modulation": "qpsk", "training": [0, 1, 2, 3], **variant})
            errors.append(None)
        except (ValueError, WorkerError) as error:
            errors.append(f"{type(error).__name__}: {error}")
    assert not list_child_pids()
    return errors


def run_manual_example(code, samples, preamble):
    graph, sink = gr.top_block(), blocks.vector_sink_f()
    exec(code, {"graph": graph, "source": create_source(samples, [0]), "sink": sink, "preamble": preamble})
    graph.run()
    return sink.data()


def run_correlator(samples, sync_word, mark_delays, **settings):
    """Return each tag's offset from the start of its sync word, and the block's output if `settings` are given."""
    from gnuradio import digital

    results = []
    for mark_delay in mark_delays:
        graph, correlator = gr.top_block(), digital.corr_est_cc(sync_word, 2, mark_delay, 0.7)
        graph.connect(blocks.vector_source_c(samples), correlator, correlator_sink := blocks.vector_sink_c())
        if settings:
            graph.connect(correlator, block := Equalizer(**settings), sink := blocks.vector_sink_b())
        graph.run()
        delay = int(np.flatnonzero(np.array(correlator_sink.data()) == samples[0])[0])
        offsets = [tag.offset - delay for tag in correlator_sink.tags() if str(tag.key) == "corr_est"]
        results.append({"input_offsets": offsets, **(get_result(block, sink) if settings else {})})
    return results


def stop_unreferenced_block(samples, **settings):
    graph, sink = gr.top_block(), blocks.null_sink(1)
    graph.connect(create_source(samples, [0], repeat=True), Equalizer(**settings), sink)
    gc.collect()
    graph.start()
    wait_until(lambda: sink.nitems_read(0) >= 2 * len(samples))
    graph.stop()
    graph.wait()
    return list_child_pids()


def kill_worker(samples, is_idle, **settings):
    block = Equalizer(**settings)
    source = IdleSource(block) if is_idle else create_source(samples, [0], repeat=True)
    graph, sink = create_flowgraph(source, block)
    graph.start()
    wait_until(lambda: is_idle or sink.nitems_read(0))
    os.kill(*list_child_pids(), signal.SIGKILL)
    graph.wait()
    return {"error": block.error, "child_pids": list_child_pids()}


def start_after_standby(samples, **settings):
    """The worker's executable is removed before the flowgraph starts."""
    unsmear_gnuradio.remote.STANDBY_TIMEOUT = 0.1
    block = Equalizer(**settings)
    wait_until(lambda: not list_child_pids())
    os.remove(settings["worker"])
    graph, sink = create_flowgraph(create_source(samples, [0], repeat=True), block)
    graph.run()
    return get_result(block, sink)


def restart_flowgraph(samples, pause_sample_count, pause_item_count, **settings):
    """Lock and unlock in mid-stream, with empty buffers because GNU Radio discards them; then run again with no tag."""
    block, source = Equalizer(**settings), GatedSource(samples, pause_sample_count)
    graph, sink = create_flowgraph(source, block)
    graph.start()
    wait_until(lambda: sink.nitems_read(0) == pause_item_count)
    graph.lock()
    graph.unlock()
    source.sample_limit = len(samples)
    graph.wait()
    first_run = get_result(block, sink)
    block.fitted.save("first.model")
    graph.disconnect(source, block)
    graph.connect(create_source(samples[:4000], []), block)
    sink.reset()
    graph.run()
    return first_run, get_result(block, sink)


def restart_receiver(samples, tag_offsets, **settings):
    """Send `samples` twice, with a lock and unlock between, while all their decisions are pending."""
    unsmear_gnuradio.relay.FLUSH_TIMEOUT = WAIT_TIMEOUT
    block, tag_offsets = Equalizer(**settings), tag_offsets + [offset + len(samples) for offset in tag_offsets]
    source = GatedSource(np.tile(samples, 2), len(samples), tag_offsets)
    graph, sink = create_flowgraph(source, block)
    graph.start()
    wait_until(lambda: block._relay.nitems_read(0) == len(samples))
    assert not sink.data()
    graph.lock()
    graph.unlock()
    source.sample_limit = 2 * len(samples)
    graph.wait()
    return get_result(block, sink)


def interrupt_fit(samples, action, **settings):
    """The worker's fit creates the file `fitting`, and does not return while that file exists."""
    block = Equalizer(**settings)
    graph, sink = create_flowgraph(create_source(samples, [0]), block)
    graph.start()
    wait_until(Path("fitting").exists)
    if action == "wait":
        try:
            print(*list_child_pids(), flush=True)
            graph.wait()
        except KeyboardInterrupt:  # It arrived before `wait` could handle it.
            graph.stop()
            graph.wait()
        return list_child_pids()
    start_time = time.monotonic()
    graph.stop()
    graph.wait()
    return time.monotonic() - start_time, block.fitted is None, get_result(block, sink)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    print(json.dumps(globals()[sys.argv[1]](**np.load("arguments.npz"), **json.loads(sys.argv[2]))))
