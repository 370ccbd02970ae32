"""The block with `synchronize`: sessions without GNU Radio, and one flowgraph, against the transmitted symbols."""

import itertools
import tracemalloc

import numpy as np
import pytest
from waveforms import generate_noise, generate_symbols, run_receiver, simulate_bursts, simulate_waveform

import unsmear as us
from tests.gnuradio.flowgraph_runner import run_scenario
from tests.gnuradio.test_session import create_request, create_settings, transfer_fields
from unsmear.gnuradio.client.unsmear_gnuradio.fitted import FittedModel
from unsmear.gnuradio.session import create_session
from unsmear.receiver.state_machine import HISTORY_LENGTH

SPS, SNR_DB, PPM = 2.37, 18, 200
PREAMBLE = generate_symbols("qpsk", 96, seed=7)
LABELS = us.Constellation.named("qpsk").labels
EDGE_LENGTH = 32  # Symbols on each side of an edge between signal and noise, which may be decided or erased.


def create_receiver_settings(training=PREAMBLE, **settings):
    return create_settings("qpsk", training, **{"sps": SPS, "synchronize": True, "output": "llr", **settings})


def simulate_noise(symbol_count, seed=0):
    return generate_noise(np.zeros(round(symbol_count * SPS), complex), SNR_DB, SPS, np.random.default_rng(seed))


def simulate_stream(noise_length=3000):
    """Return noise and then five bursts, the sample index of each burst, and its symbols."""
    noise = simulate_noise(noise_length)
    bursts, starts, frames = simulate_bursts("qpsk", PREAMBLE, 5, 1500, SPS, SNR_DB, offset=0.01, ppm=PPM)
    return np.concatenate([noise, bursts]), [round(start) + len(noise) for start in starts], frames


def iter_replies(session, samples, tags, request_length):
    samples = samples.astype(session.input_dtype)
    for start in range(0, len(samples), request_length):
        stop = start + request_length
        offsets = [tag - start for tag in tags if start <= tag < stop]
        reply = session.process_request(create_request(samples[start:stop], offsets, stop >= len(samples))).fields
        assert reply["error"] is None
        yield reply


def receive_stream(session, samples, tags=(), request_length=50_000):
    """Return a row of two LLRs for each output symbol, and the indices of the tagged rows."""
    items, tag_offsets = [], []
    for reply in iter_replies(session, samples, tags, request_length):
        tag_offsets += [(sum(map(len, items)) + offset) // 2 for offset in reply["tag_offsets"]]
        items.append(reply["items"])
    return np.concatenate(items).reshape(-1, 2), tag_offsets


def assert_frames_are_received(llr, tag_offsets, frames):
    is_near_frame = np.zeros(len(llr), bool)
    for start, frame in zip(tag_offsets, frames, strict=True):
        np.testing.assert_array_equal(np.sign(llr[start : start + len(frame)]), 1 - 2.0 * LABELS[frame])
        is_near_frame[start : start + len(frame) + EDGE_LENGTH] = True
    np.testing.assert_array_equal(llr[~is_near_frame], 0)


def count_blind_errors(llr, tx_symbols, allow_mirroring=False):
    """Return the fewest wrong or erased bits under any rotation, and any delay of up to 4 symbols."""
    constellation, signs = us.Constellation.named("qpsk"), np.sign(llr[4:-4])
    candidates = np.outer(constellation.symmetries, constellation.points[tx_symbols])
    return min(
        np.count_nonzero(signs != 1 - 2.0 * LABELS[constellation.nearest(points[delay:][: len(signs)])])
        for points in [*candidates, *(candidates.conj() if allow_mirroring else [])]
        for delay in range(9)
    )


@pytest.mark.parametrize(("noise_length", "tag_delay"), [(0, 0), (100_000, -30), (3000, 30)])
def test_tagged_bursts_with_cfo_and_clock_offset_are_received_and_noise_is_erased(noise_length, tag_delay):
    samples, tags, frames = simulate_stream(noise_length)
    llr, tag_offsets = receive_stream(create_session(create_receiver_settings()), samples, np.add(tags, tag_delay))
    assert_frames_are_received(llr, tag_offsets, frames)
    np.testing.assert_allclose([*tag_offsets, len(llr)], np.divide([*tags, len(samples)], SPS), atol=4)


@pytest.mark.parametrize("training", [PREAMBLE, None])
def test_the_output_does_not_depend_on_the_request_length(training):
    samples, tags, _ = simulate_stream(40_000)
    expected, *others = (
        receive_stream(create_session(create_receiver_settings(training)), samples, tags, request_length)
        for request_length in (10**6, 37, 4096)
    )
    assert len(expected[1]) == 5
    for llr, tag_offsets in others:
        np.testing.assert_array_equal(llr, expected[0])
        assert tag_offsets == expected[1]


@pytest.mark.parametrize("noise_gain", [0, 1])
def test_tags_on_noise_inside_the_training_or_at_the_end_give_no_segment(noise_gain, caplog):
    samples, tags, frames = simulate_stream(60_000)
    samples[:140_000] *= noise_gain
    tags = sorted([*range(0, 139_000, 7000), *tags, tags[1] + 3, len(samples) - 5])
    assert_frames_are_received(*receive_stream(create_session(create_receiver_settings()), samples, tags), frames)
    assert caplog.messages == ["ignoring tags that do not mark the training symbols"]


@pytest.mark.parametrize("mode", ["tags", "blind", "model"])
def test_a_dropout_is_erased_and_lock_returns(mode, tmp_path):
    frames = generate_symbols("qpsk", 60_000).reshape(3, -1)
    frames[:, : len(PREAMBLE)] = PREAMBLE
    samples = simulate_waveform("qpsk", frames.ravel(), SPS, SNR_DB, ppm=PPM, carrier=0.01)
    period, settings = SPS / (1 + PPM * 1e-6), {"training": PREAMBLE if mode == "tags" else None}
    if mode == "model":
        run_receiver(samples, "ffe", reference=frames.ravel(), modulation="qpsk", sps=SPS).save_model(tmp_path / "m")
        settings["model"] = str(tmp_path / "m")
    noise = simulate_noise(5000)
    samples[round(30_000 * period) :][: len(noise)] = noise
    session = create_session(create_receiver_settings(**settings, synchronize=None if mode == "blind" else True))
    llr, tag_offsets = receive_stream(session, samples, [round(start * period) for start in (0, 20_000, 40_000)])
    expected_offsets = [0, 20_000, 40_000] if mode == "tags" else [0, 35_000]
    np.testing.assert_allclose(tag_offsets, expected_offsets, atol=0 if mode == "tags" else EDGE_LENGTH)
    assert len(llr) == pytest.approx(60_000, abs=1)
    np.testing.assert_array_equal(llr[30_000 + EDGE_LENGTH : tag_offsets[-1]], 0)
    for span in slice(30_000 - EDGE_LENGTH), slice(tag_offsets[-1] + EDGE_LENGTH, -EDGE_LENGTH):
        assert count_blind_errors(llr[span], frames.ravel()[span], allow_mirroring=mode == "model") == 0


def test_another_modulation_gives_a_warning_and_the_search_continues(caplog):
    tx_symbols = generate_symbols("qpsk", 5000)
    other = simulate_waveform("qam16", generate_symbols("qam16", 20_000), SPS, 25, carrier=0)
    samples = [other, simulate_noise(150_000), simulate_waveform("qpsk", tx_symbols, SPS, SNR_DB, carrier=0.01)]
    llr, tag_offsets = receive_stream(create_session(create_receiver_settings(None)), np.concatenate(samples))
    assert "show qam16" in caplog.text
    assert tag_offsets == [pytest.approx(170_000, abs=EDGE_LENGTH)]
    assert count_blind_errors(llr[170_100:174_900], tx_symbols[100:4900]) == 0


def test_the_fitted_model_outlasts_a_restart_and_receives_other_bursts(tmp_path):
    (samples, tags, frames), settings = simulate_stream(), create_receiver_settings()
    receive_stream(session := create_session(settings), samples[: tags[3]], tags[:3])
    restarted = create_session(settings | transfer_fields(session.copy_state().create_snapshot()))
    FittedModel(restarted.create_snapshot()).save(tmp_path / "model")
    for each in session, restarted, create_session(settings | {"model": str(tmp_path / "model")}):
        start = tags[3] - 20
        assert_frames_are_received(*receive_stream(each, samples[start:], np.subtract(tags[3:], start)), frames[3:])


def test_memory_and_replies_are_bounded_in_a_long_gap():
    session, samples = create_session(create_receiver_settings(sps=1)), np.zeros(2**17, np.complex64)
    replies = (session.process_request(create_request(samples, [], False)) for _ in itertools.count())
    tracemalloc.start()
    try:
        lengths = [len(next(replies).fields["items"]) // 2 for _ in range(100)]
        peak_size = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (max(lengths), sum(lengths)) == (len(samples), 100 * len(samples) - HISTORY_LENGTH)
    assert peak_size < 2 * HISTORY_LENGTH * samples.itemsize


def test_a_flowgraph_outputs_the_pending_decisions_of_a_stop_and_of_the_end_of_input(tmp_path):
    samples, tags, frames = simulate_stream()
    arrays = {"samples": samples.astype(np.complex64), "training": PREAMBLE}
    settings = {"modulation": "qpsk", "sps": SPS, "synchronize": True, "output": "llr", "equalizer": "ffe:taps=15"}
    result, _ = run_scenario(tmp_path, "restart_receiver", arrays, tag_offsets=tags, **settings)
    tag_offsets = [offset // 2 for offset in result["tag_offsets"]]
    assert_frames_are_received(-np.reshape(result["items"], (-1, 2)), tag_offsets, frames * 2)
    assert (result["error"], result["child_pids"]) == (None, [])
