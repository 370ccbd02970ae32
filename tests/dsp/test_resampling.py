import numpy as np
import pytest
from scipy import signal

from unsmear.dsp.resampling import ResamplerStage
from unsmear.dsp.signals import CaptureSignal, MixerStage


@pytest.mark.parametrize("step", [0.6, 1, 1.185, 4.8])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_resampled_tones_match_the_closed_form_for_any_read_range(step, dtype):
    def generate_tones(times):
        values = sum(np.exp(2j * np.pi * frequency * times / max(step, 1)) for frequency in (0.01, -0.13, 0.3))
        return values if dtype is np.complex64 else values.real

    stream = ResamplerStage.from_step(CaptureSignal(generate_tones(np.arange(20_000)).astype(dtype)), step, 3.21)
    assert np.abs(stream[:] - generate_tones(3.21 + step * np.arange(len(stream))))[50:-50].max() < 4e-3
    np.testing.assert_allclose(stream[1234:2345], stream[:][1234:2345], atol=1e-6)
    assert stream.from_capture_position(stream.to_capture_position(777)) == pytest.approx(777)


@pytest.mark.parametrize(("up", "down"), [(8, 5), (1, 1), (4, 5), (5, 24), (1, 50)])
def test_resampling_matches_scipy_in_gain_delay_and_length(up, down):
    noise = np.random.default_rng(0).normal(size=60_000)
    samples = 1 + signal.sosfilt(signal.butter(24, 0.6 * min(up / down, 1), output="sos"), noise)
    actual = ResamplerStage.from_step(CaptureSignal(samples), down / up)[:]
    expected = signal.resample_poly(samples, up, down, window=("kaiser", 9))
    assert len(actual) == len(expected)
    assert np.std((actual - expected)[40:-40]) < 1e-3 * np.std(samples)
    assert actual[40:-40].mean() == pytest.approx(expected[40:-40].mean(), abs=1e-4)


def test_resampler_and_mixer_keep_their_precision_at_large_sample_indices():
    class ToneSource:
        def __len__(self):
            return 2**34

        def __getitem__(self, index):
            return np.exp(2j * np.pi * (np.arange(*index.indices(2**34), dtype=float) * 0.11 % 1))

    start = 2**32
    outputs = ResamplerStage.from_step(MixerStage(CaptureSignal(ToneSource()), 0.07), 2.37).read(start, start + 1000)
    assert np.abs(outputs - np.exp(2j * np.pi * 0.04 * 2.37 * (start + np.arange(1000.0)))).max() < 2e-3


def test_decimation_rejects_frequencies_that_would_alias():
    tone = np.cos(2 * np.pi * 0.14 * np.arange(20_000), dtype=np.float64).astype(np.float32)
    assert np.abs(ResamplerStage.from_step(CaptureSignal(tone), 4.8)[50:-50]).max() < 1e-3
