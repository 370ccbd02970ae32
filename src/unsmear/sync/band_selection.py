"""Channel selection: digital downconversion, and coarse CFO estimation from the power spectral density (PSD)."""

import numpy as np
from scipy import fft, ndimage

from unsmear.core.arrays import Array
from unsmear.dsp.numerics import EPSILON
from unsmear.dsp.resampling import ResamplerStage
from unsmear.dsp.signals import GainStage, MixerStage, NormalizationStage, Signal
from unsmear.sync.signal_level import disable_clipping, estimate_normalization, find_active_range

MAX_CFO = 0.4  # Cycles per symbol: the range of acquisition. A signal farther from zero is shifted there first.
_MIN_OVERSAMPLING = 1.25  # Output sample rate over bandwidth: leaves room for the filter's transition band.
_MAX_PSD_SYMBOLS, _MAX_PSD_SAMPLES = 2**14, 2**21  # Input to the PSD estimate. They bound its time and memory.
_BINS_PER_BAUD = 32  # PSD resolution: a quarter of the distance between the CFO aliases of 8PSK.
_MIN_PERIODOGRAM_COUNT = 4  # With fewer to average, the PSD is too noisy to use.
_TONE_FILTER_LENGTH = _BINS_PER_BAUD // 4 + 1  # Bins in the median filter: over twice a tone's main lobe.
_BAND_LENGTH = _BINS_PER_BAUD * 5 // 4 + 1  # Bins occupied by a signal with a roll-off of 0.25.
_NOISE_FLOOR_QUANTILE = 0.1  # Of the PSD: assumes that this fraction of the band is unoccupied.
_MIN_RELATIVE_FLOOR = 1e-6  # Of the PSD's peak: limits the dynamic range of a noiseless signal to 60 dB.
_MIN_OCCUPIED_RATIO = 2.0  # PSD over the noise floor (3 dB), where signal and noise are equal.
_AMBIGUOUS_OCCUPANCY = 0.85  # Of the maximum. A tilted channel can lower a centered signal's occupancy this far.


def select_band(signal: Signal, sps: float, shift: float, bandwidth: float | None) -> tuple[Signal, float]:
    """Downconvert, filter and decimate `signal`; return it with its new sps.

    `shift` is the center frequency and `bandwidth` the two-sided passband, both in cycles per sample.
    """
    normalization = disable_clipping(estimate_normalization(signal, range(len(signal))))
    signal = NormalizationStage(signal, normalization)
    signal = MixerStage(signal, shift) if shift else signal
    passband = min(bandwidth or 2 / sps, 1.0)
    decimation = max(int(min(sps / 2, 1 / (_MIN_OVERSAMPLING * passband))), 1)
    signal = ResamplerStage.from_step(signal, decimation, bandwidth=passband) if passband < 1 else signal
    return GainStage(signal, 1 / normalization.gain), sps / decimation


def estimate_center_frequencies(signal: Signal, sps: float) -> list[float]:
    """Return candidate center frequencies of an I/Q `signal` in cycles per sample, best first, always including zero.

    At the symbol rate, CFOs that differ by the baud rate are aliases, so only the PSD can resolve a large one.
    """
    fft_size = round(_BINS_PER_BAUD * sps)
    start = find_active_range(signal, sps).start
    samples = signal[start : start + min(round(_MAX_PSD_SYMBOLS * sps), _MAX_PSD_SAMPLES)]
    if len(samples) < _MIN_PERIODOGRAM_COUNT * fft_size or (samples == samples[0]).all():
        return [0.0]
    psd, occupancy = _measure_occupancy(samples, fft_size)
    center = float(fft.fftfreq(fft_size)[occupancy.argmax()])
    # A band within one baud of DC may cover it. Otherwise, power at DC is a signal with a stronger adjacent channel.
    has_signal_at_dc = abs(center) * sps > 1 and psd[0] > _MIN_OCCUPIED_RATIO
    if has_signal_at_dc or abs(center) * sps < MAX_CFO or occupancy.max() < np.log(_MIN_OCCUPIED_RATIO) / 2:
        return [0.0]
    # An equal band at the opposite frequency may be the other sideband of a signal at zero.
    is_ambiguous = max(occupancy[0], occupancy[-occupancy.argmax()]) > _AMBIGUOUS_OCCUPANCY * occupancy.max()
    return [0.0, center] if is_ambiguous else [center, 0.0]


def estimate_cfo_from_spectrum(samples: Array) -> float:
    """Return the center frequency of I/Q `samples` at 2 per symbol, in cycles per symbol, up to `MAX_CFO`."""
    occupancy = _measure_occupancy(samples, 2 * _BINS_PER_BAUD)[1]
    frequencies = fft.fftfreq(len(occupancy), 1 / 2)
    return float(frequencies[np.where(np.abs(frequencies) <= MAX_CFO, occupancy, 0).argmax()])


def _measure_occupancy(samples: Array, fft_size: int) -> tuple[Array, Array]:
    """Return the PSD without tones, over its noise floor; and the mean of its logarithm over a band at each bin."""
    blocks = (samples / np.abs(samples).max())[: len(samples) // fft_size * fft_size].reshape(-1, fft_size)
    psd = np.mean(np.abs(fft.fft((blocks - blocks.mean()) * np.hanning(fft_size))) ** 2, axis=0)
    psd = ndimage.median_filter(psd, _TONE_FILTER_LENGTH, mode="wrap")
    psd /= max(float(np.quantile(psd, _NOISE_FLOOR_QUANTILE)), _MIN_RELATIVE_FLOOR * float(psd.max()), EPSILON)
    # On a logarithmic scale the band edges dominate, instead of the channel's tilt.
    return psd, ndimage.uniform_filter1d(np.log(np.maximum(psd, 1)), _BAND_LENGTH, mode="wrap")
