import numpy as np
import pytest

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.gnuradio.frames import FrameProcessor
from unsmear.receiver.fitting import EqualizerSpec

LINK = FIRChannel("pam4", [0.1, 0.2, 0.4, 0.7, 1, 0.7, 0.3, 0.1], snr_db=40, sps=2)
FRAME = np.random.default_rng(1).integers(4, size=1000)
TRAINING = FRAME[:400]
NAME = "ffe:taps=21"


def follow_frames(samples, tags, chunk_size, refit=True):
    processor, parts = FrameProcessor(EqualizerSpec(NAME, LINK.constellation, 1), 2, TRAINING, refit), []
    for start in range(0, len(samples), chunk_size):
        buffer = samples[start : start + chunk_size].copy()
        parts += processor.process_samples(buffer, [tag - start for tag in tags if start <= tag < start + chunk_size])
        buffer[:] = 0  # As GNU Radio reuses its own.
    detection = us.Detection.join(parts + processor.flush_stream(), LINK.constellation)
    assert processor.flush_stream() == []
    return detection, processor.position.frame_starts


@pytest.mark.parametrize("refit", [True, False])
def test_frames_lose_no_symbol_at_their_edges_for_any_chunking(refit):
    tx_symbols, tags = np.tile(FRAME, 8), list(range(0, 16_000, 2000))
    samples = LINK.transmit(tx_symbols)
    unchunked, starts = follow_frames(samples, tags, len(samples), refit)
    assert np.array_equal(unchunked.symbols[:-4], tx_symbols[:-4])
    assert starts == list(range(0, 8000, 1000))
    for chunk_size in (19, 2000):
        assert np.array_equal(follow_frames(samples, tags, chunk_size, refit)[0].llr, unchunked.llr)


def test_online_training_is_the_librarys():
    samples = LINK.transmit(np.tile(FRAME, 2))
    equalizer = us.LinearEqualizer("pam4", taps=21, sps=2).fit(samples[:800], TRAINING)
    parts = [equalizer.process(samples[:2000]), equalizer.process(samples[2000:2800], TRAINING)]
    expected = us.Detection.join([*parts, equalizer.process(samples[2800:]), equalizer.flush()])
    assert np.array_equal(follow_frames(samples, [0, 2000], 333, refit=False)[0].llr, expected.llr)


def test_bursts_have_channels_and_timings_of_their_own_and_a_silent_one_only_warns(caplog):
    burst, gap = LINK.transmit(np.append(FRAME, [0] * 10)), np.zeros(901)
    samples = np.concatenate([gap, burst, gap, -3 * burst + 1, gap])
    tags = [0, 901, 903, 901 * 2 + len(burst), len(samples) - 100]  # Silence, a repeat, and one cut short.
    detection, starts = follow_frames(samples, tags, 500)
    assert len(starts) == 2
    assert "could not train" in caplog.text
    for start in starts:
        assert np.array_equal(detection.symbols[start : start + 1000], FRAME)
    assert len(detection) == starts[1] + -(-(len(burst) + 901) // 2)


@pytest.mark.parametrize("name", ["trellis:memory=2", "ffe"])
def test_retrained_frames_have_an_llr_for_every_bit(name):
    link = FIRChannel("pam4", [0.4, 1, 0.3], snr_db=25)  # The precursor makes an FFE delay its decisions.
    tx_symbols = np.tile(FRAME, 5)
    processor = FrameProcessor(EqualizerSpec(name, link.constellation, 1), 1, TRAINING, refit=True)
    detections = processor.process_samples(link.transmit(tx_symbols), range(0, 5000, 1000)) + processor.flush_stream()
    llr = np.concatenate([detection.llr for detection in detections])
    assert llr.shape == (5000, 2)
    assert np.mean((llr < 0) != link.constellation.labels[tx_symbols]) < 0.005
