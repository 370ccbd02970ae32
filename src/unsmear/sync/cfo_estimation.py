"""Estimation of the residual carrier frequency offset (CFO) in cycles per symbol, data-aided or blind."""

import math

import numpy as np
from scipy import fft

from unsmear.core.arrays import Array
from unsmear.dsp.correlation import correlate
from unsmear.dsp.numerics import EPSILON, MAX_EXPONENT
from unsmear.dsp.tones import find_strongest_tone
from unsmear.models.constant_modulus import equalize_with_cma
from unsmear.models.least_squares import NestedFit
from unsmear.models.training_set import MAX_DELAY
from unsmear.modulation.constellation import Constellation
from unsmear.stream.buffer import StreamBuffer

_MIN_SYMBOL_COUNT = 64  # With fewer, a tone can hardly reach `_MIN_TONE_SNR`.
_MAX_SYMBOL_COUNT = 2**16  # Bounds the FFT time.
_PATH_SEARCH_LENGTH = 4096  # Symbols used to find the strongest path. Each candidate delay costs one FFT.
_PATH_SEARCH_LAGS = range(-4, 12)  # Symbols: the delays at which the strongest path may be, under any CFO.
_MULTIPATH_LAGS = range(-3, 4)  # Symbols from the strongest path: the ISI that the fine estimate models.
_MIN_TONE_SNR = 25.0  # Times the periodogram's mean. Noise exceeds it less than once in 1e10 bins.
_MIN_NOISE_VARIANCE = 1e-12  # Keeps the SNR of a noiseless tone finite.
_MIN_SIGNIFICANCE = 6  # Standard errors, so that a link without a CFO is not derotated.
_MIN_TOTAL_ROTATION = 0.01  # Cycles over the whole block. Less does not need correction.

# The weighting of `remove_modulation`, a lookup table over the radius.
_RADIUS_COUNT = 128  # Entries, interpolated linearly.
_MAX_RELATIVE_RADIUS = 1.5  # Of the outermost point's, to cover noise.
_SPACING_PER_DEVIATION, _MIN_DEVIATION = 4, 0.05  # The assumed radial noise is spacing / 4, and at least 0.05 rms.


def estimate_cfo(constellation: Constellation, sps: int, samples: Array, symbol_indices: Array | None) -> float:
    """Return the CFO of normalized complex `samples`, or zero unless significant. Blind if `symbol_indices` is None."""
    count = min(len(samples) // sps, _MAX_SYMBOL_COUNT)
    if count < _MIN_SYMBOL_COUNT:
        return 0.0
    if symbol_indices is not None:
        tx_symbols = np.where(symbol_indices >= 0, constellation.points[symbol_indices], 0)
        return _estimate_cfo_data_aided(samples, tx_symbols, sps)
    samples = samples[: count * sps]
    outputs = equalize_with_cma(constellation, sps, samples) if constellation.is_complex else samples[::sps]
    frequency, _, is_significant = estimate_cfo_blind(outputs, constellation)
    return frequency if is_significant else 0.0


def _estimate_tone(values: Array) -> tuple[float, complex, float]:
    """Return the strongest tone's frequency, its complex amplitude at values[0], and the frequency's standard error.

    That error is the Cramér-Rao bound, √(6 / SNR) / (2π len(values)), or infinite if no tone is detected.
    """
    count, frequency = len(values), find_strongest_tone(values)[0]
    times = np.arange(count) - (count - 1) / 2
    for _ in range(2):
        derotated = values * np.exp(-2j * math.pi * frequency * times)
        amplitude = complex(derotated.mean()) + EPSILON
        frequency += float(times @ (derotated / amplitude).imag / (times @ times + EPSILON)) / (2 * math.pi)
    snr = count * abs(amplitude) ** 2 / (float(derotated.var()) + _MIN_NOISE_VARIANCE)
    standard_error = math.sqrt(6 / snr) / (2 * math.pi * count) if snr > _MIN_TONE_SNR else math.inf
    return frequency, amplitude * np.exp(-1j * math.pi * frequency * (count - 1)), standard_error


def remove_modulation(outputs: Array, constellation: Constellation) -> Array:
    """Apply the M-th power (Viterbi-Viterbi) nonlinearity, which leaves a tone at M × CFO. M is the symmetry order.

    For an output z it is exp(j M arg z), times the mean of exp(-j M arg x) over the points x near z's radius.
    """
    points, order = constellation.points, len(constellation.symmetries)
    radii = np.linspace(0, _MAX_RELATIVE_RADIUS * np.abs(points).max(), _RADIUS_COUNT)
    deviation = max(constellation.spacing / _SPACING_PER_DEVIATION, _MIN_DEVIATION)
    distances = ((radii[:, None] - np.abs(points)) / deviation) ** 2 / 2
    likelihoods = np.exp(-np.minimum(distances - distances.min(axis=1, keepdims=True), MAX_EXPONENT))
    likelihoods *= constellation.probabilities
    weights = likelihoods @ np.exp(-1j * order * np.angle(points)) / likelihoods.sum(axis=1) * np.minimum(radii, 1)
    tone: Array = np.interp(np.abs(outputs), radii, weights) * np.exp(1j * order * np.angle(outputs))
    return tone


def estimate_cfo_blind(outputs: Array, constellation: Constellation) -> tuple[float, float, bool]:
    """Return (CFO, initial phase in cycles, whether the CFO is significant) for equalized, unit-power `outputs`."""
    order = len(constellation.symmetries)
    frequency, amplitude, standard_error = _estimate_tone(remove_modulation(outputs, constellation))
    phase = float(np.angle(amplitude)) / (2 * math.pi * order)
    return frequency / order, phase, _is_significant(frequency, standard_error, len(outputs))


def _estimate_cfo_data_aided(samples: Array, tx_symbols: Array, sps: int) -> float:
    """Return the CFO, or zero unless significant. `tx_symbols` are the transmitted points, and zero where unknown."""
    start = int(np.argmax(tx_symbols != 0))
    tx_symbols, buffer = tx_symbols[start : start + _MAX_SYMBOL_COUNT], StreamBuffer(samples[start * sps :])
    if np.count_nonzero(tx_symbols) < _MIN_SYMBOL_COUNT:
        return 0.0

    def read_symbol_spaced(cursor: int, count: int) -> Array:
        return buffer.read(cursor, cursor + count * sps)[::sps]

    template = tx_symbols[:_PATH_SEARCH_LENGTH].conj().astype(np.complex64)
    # With little CFO, correlation finds a path at any delay. A chance tone at a short delay must not beat that path.
    coherent = correlate(read_symbol_spaced(0, MAX_DELAY + len(template)), template.conj())
    lags = [*_PATH_SEARCH_LAGS, int(np.abs(coherent).argmax())]
    cursors = [lag * sps + phase for lag in lags for phase in sorted({0, sps // 2})]
    products = [read_symbol_spaced(cursor, len(template)) * template for cursor in cursors]
    spectra = np.abs(fft.fft(products, fft.next_fast_len(2 * len(template))))
    rx_samples = read_symbol_spaced(cursors[int(spectra.max(axis=1).argmax())], len(tx_symbols))
    coarse_cfo, _, standard_error = _estimate_tone(rx_samples * tx_symbols.conj())
    if not _is_significant(coarse_cfo, standard_error / 2, len(tx_symbols)):
        return 0.0
    # ISI was noise to the coarse estimate. Modeling it gives a far lower variance.
    design = np.column_stack([np.roll(tx_symbols, lag) for lag in _MULTIPATH_LAGS])
    derotated = rx_samples * np.exp(-2j * math.pi * coarse_cfo * np.arange(len(tx_symbols)))
    predicted = design @ NestedFit.from_design(design, derotated).solve_weights()
    fine_cfo, amplitude, _ = _estimate_tone(derotated * predicted.conj())
    rotation = np.exp(1j * (np.angle(amplitude) + 2 * math.pi * fine_cfo * np.arange(len(derotated))))
    mse = np.mean(np.abs(derotated - predicted * rotation)[tx_symbols != 0] ** 2)
    standard_error = math.sqrt(6 * mse / np.vdot(predicted, predicted).real) / (2 * math.pi * len(tx_symbols))
    return coarse_cfo + fine_cfo if _is_significant(coarse_cfo + fine_cfo, standard_error, len(tx_symbols)) else 0.0


def _is_significant(frequency: float, standard_error: float, symbol_count: int) -> bool:
    return abs(frequency) > max(_MIN_SIGNIFICANCE * standard_error, _MIN_TOTAL_ROTATION / symbol_count)
