"""The receiver on sources of unknown length."""

import numpy as np
import pytest
from waveforms import generate_symbols, run_receiver, simulate_bursts, simulate_waveform

from unsmear.dsp.signals import CaptureSignal
from unsmear.dsp.sources import ArraySource, StreamSource
from unsmear.receiver.state_machine import HISTORY_LENGTH

SPS = 2
PREAMBLE = generate_symbols("qpsk", 96, seed=7)


def open_stream(samples, chunk_length, initial_length=2**16, history_length=HISTORY_LENGTH * SPS):
    chunks = (samples[start : start + chunk_length] for start in range(0, len(samples), chunk_length))
    return StreamSource(chunks, initial_length, history_length)


@pytest.mark.parametrize("open_source", [ArraySource, lambda samples: open_stream(samples, 700, 1000)])
def test_each_channel_is_read_with_zero_padding(open_source):
    samples = np.random.default_rng(0).normal(size=(20_000, 3))
    source = open_source(samples)
    np.testing.assert_array_equal(CaptureSignal(source, 2).read(-5, 20_010), np.pad(samples[:, 2], (5, 10)))
    np.testing.assert_array_equal(source.read_samples(10, 5000), samples[10:5000])


def test_a_stream_is_awaited_only_as_far_as_it_is_read_and_keeps_only_its_history():
    source = open_stream(np.arange(1.0, 100_001), 1000, initial_length=1, history_length=10_000)
    signal = CaptureSignal(source)
    assert (signal[50_000:50_001].tolist(), len(signal)) == ([50_001], pytest.approx(52_000, abs=2048))
    np.testing.assert_array_equal(signal.read(0, 40_000), 0)
    assert (signal.count_samples(10**9), signal.receive_samples()) == (100_000, False)


@pytest.mark.parametrize("chunk_length", [999, 2**17])
@pytest.mark.parametrize("options", [{}, {"preamble": PREAMBLE}, {"preamble": PREAMBLE, "frame_length": 1096}])
def test_bursts_beyond_the_first_samples_are_received_as_from_an_array(options, chunk_length):
    bursts, _, frames = simulate_bursts("qpsk", PREAMBLE, 3, 1000, SPS, 18, offset=0.01)
    gap = np.random.default_rng(0).normal(0, bursts[-400:].real.std(), 600_000).view(complex)
    samples, options = np.concatenate([bursts, gap, bursts, gap[:5000]]), options | {"modulation": "qpsk", "sps": SPS}
    expected, actual = (run_receiver(each, "ffe", **options) for each in (samples, open_stream(samples, chunk_length)))
    assert len(actual.segments) == len(expected.segments) == 6
    for ours, theirs in zip(actual.segments, expected.segments, strict=True):
        assert ours.start_sample == pytest.approx(theirs.start_sample, abs=SPS)
        rotations = (actual.symbols[ours.span][20:1000] - expected.symbols[theirs.span][20:1000]) % 4
        assert set(rotations) == {0 if "preamble" in options else rotations[0]}
    for frame, tx_symbols in zip(actual.frames, frames * 2, strict=False):
        np.testing.assert_array_equal(frame.symbols[:1096], tx_symbols)


@pytest.mark.parametrize("has_reference", [False, True])
def test_the_look_ahead_and_history_are_finite(has_reference, monkeypatch):
    pattern = generate_symbols("pam4", 4000)
    samples = np.tile(simulate_waveform("pam4", np.tile(pattern, 3), SPS, 28)[4000 * SPS : 8000 * SPS], 400)
    source, lags = open_stream(samples.astype(np.float32), 2**16), []
    read_samples = source.read_samples
    monkeypatch.setattr(
        source, "read_samples", lambda *span: lags.append(source.length - span[0]) or read_samples(*span)
    )
    options = {"reference": pattern, "train": 2000} if has_reference else {}
    result = run_receiver(source, "ffe", modulation="pam4", sps=SPS, **options)
    assert max(lags) < HISTORY_LENGTH * SPS / 2
    assert (len(result.segments), len(result.symbols)) == (1, pytest.approx(1_600_000, abs=2))
    assert (result.symbols[4100:-100] == result.symbols[100:-4100]).all()
