"""A statistical test of whether symbols are independent, or predictable from others within an equalizer's span.

If they are independent, then whatever their probabilities, the normalized correlation of a symbol with any function of
the earlier ones is a standard normal variable. The functions tried are those that the equalizers can learn: the symbols
themselves, their products, and parities, which span every function of a short history.
"""

import numpy as np
from scipy import fft
from scipy.linalg import hadamard

from unsmear.core.arrays import Array
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.dsp.correlation import compute_detection_threshold

_FALSE_ALARM_PROBABILITY = 1e-4  # Per kind of function. After a false alarm, models train on the channel estimate.
_MIN_PREDICTABLE_FRACTION = 0.02  # Of a symbol's variance. Predicting this much lowers the BER by about 1%.
_MAX_LINEAR_LAG = 256  # Symbols: the span of the longest automatic filter.
_MAX_PRODUCT_LAG = 24  # Symbols: the half span of the automatic network, which exceeds that of the Volterra terms.
_HISTORY_BITS = 14  # Of the parities: more than the largest trellis's 12. Even. The run time doubles with each bit.
_BLOCK_LENGTH = 2048  # Symbols: enough for `_MIN_PREDICTABLE_FRACTION` to be significant.
_BLOCK_COUNT = 8  # Blocks tested, which bounds the run time. They are spread out, as a payload and its preamble differ.
_MAX_FEATURE = 3  # Standard deviations. Clipping keeps a coincidence of two rare symbols from being significant.
_RANK_TOLERANCE = 1e-6  # Variance at unit power. A feature with less is constant, or a combination of the others.


def is_predictable(points: Array, symbol_indices: Array) -> bool:
    """Return whether earlier symbols predict a significant part of a symbol. Some may be `UNKNOWN_SYMBOL`."""
    symbol_indices = _select_blocks(symbol_indices)
    features, positions = _compute_features(points, symbol_indices)
    if not len(features):
        return False
    # A random subset, since a stride could alias with a pattern's period.
    subset = np.random.default_rng(0).choice(positions, min(len(positions), _BLOCK_LENGTH), replace=False)
    fraction = (
        _estimate_fraction(_compute_linear_scores(features, len(positions), _MAX_LINEAR_LAG), len(positions))
        + _estimate_fraction(_compute_product_scores(features, subset), len(subset))
        + _estimate_fraction(_compute_parity_scores(features, symbol_indices, len(points), subset), len(subset))
    )
    return fraction > _MIN_PREDICTABLE_FRACTION


def estimate_correlation_energy(points: Array, symbol_indices: Array, max_lag: int) -> float:
    """Return the sum of the significant squared autocorrelation coefficients at lags 1 to `max_lag`."""
    features, positions = _compute_features(points, _select_blocks(symbol_indices))
    if not len(features):
        return 0.0
    return _estimate_fraction(_compute_linear_scores(features, len(positions), max_lag), len(positions))


def _select_blocks(symbol_indices: Array) -> Array:
    """Return `symbol_indices` or, if many are known, evenly spaced blocks of them that do not overlap."""
    positions = np.flatnonzero(symbol_indices != UNKNOWN_SYMBOL)
    if len(positions) <= _BLOCK_COUNT * _BLOCK_LENGTH:
        return symbol_indices[: positions.max(initial=0) + 1]
    starts = positions[:: len(positions) // _BLOCK_COUNT][:_BLOCK_COUNT]
    return symbol_indices[np.add.outer(starts, np.arange(_BLOCK_LENGTH)).ravel()]


def _compute_features(points: Array, symbol_indices: Array) -> tuple[Array, Array]:
    """Return the symbols' coordinates and their squares as orthonormal zero-mean rows, and the known positions."""
    is_known = symbol_indices != UNKNOWN_SYMBOL
    weights = np.bincount(symbol_indices[is_known], minlength=len(points)) / max(int(is_known.sum()), 1)
    rows = [np.ones(len(points))]
    for row in (points.real, points.imag, points.real**2, points.imag**2):
        residual = row - sum(basis * (weights @ (basis * row)) for basis in rows)
        if (variance := weights @ residual**2) > _RANK_TOLERANCE:
            rows.append(residual / np.sqrt(variance))
    table = np.clip(rows, -_MAX_FEATURE, _MAX_FEATURE)[1:]
    table = (table - table @ weights[:, None]).astype(np.float32)
    return np.take(table, symbol_indices, axis=1) * is_known, np.flatnonzero(is_known)


def _compute_linear_scores(features: Array, known_count: int, max_lag: int) -> Array:
    """Return the squared normalized correlation of each row of `features` with every row at each earlier lag."""
    fft_size = fft.next_fast_len(features.shape[1] + max_lag, real=True)
    spectra = fft.rfft(features, fft_size)
    return np.asarray(fft.irfft(spectra[:, None] * spectra.conj(), fft_size)[..., 1 : max_lag + 1] ** 2 / known_count)


def _compute_product_scores(features: Array, positions: Array) -> Array:
    """Return the squared normalized correlation of each row, at `positions`, with products of two earlier values."""
    earlier = _read_history(features, positions, _MAX_PRODUCT_LAG).reshape(-1, len(positions))
    weighted, pairs = np.take(features, positions, axis=1)[:, None] * earlier, np.triu_indices(len(earlier), 1)
    # Rare symbols give the products heavy tails, so the measured variance applies if it exceeds the expected one.
    variances = np.maximum(weighted**2 @ earlier.T**2, len(positions))
    return np.asarray(((weighted @ earlier.T) ** 2 / variances)[:, *pairs])


def _compute_parity_scores(features: Array, symbol_indices: Array, modulation_order: int, positions: Array) -> Array:
    """Return the squared normalized correlation of each row, at `positions`, with every parity of a history.

    The histories are the bits of the earlier `symbol_indices`, and the row's own signs. The correlations are the
    Walsh-Hadamard transform of the row's sum for each history.
    """

    def pack_history(digits: Array, width: int) -> Array:
        length = _HISTORY_BITS // width
        return np.asarray((1 << width * np.arange(length)) @ _read_history(digits, positions, length))

    symbol_history = pack_history(np.maximum(symbol_indices, 0), (modulation_order - 1).bit_length())
    sums = [
        np.bincount(history, row[positions], 2**_HISTORY_BITS)
        for row in features
        for history in (symbol_history, pack_history(row > 0, 1))[: 1 + (modulation_order > 2)]
    ]
    matrix = hadamard(2 ** (_HISTORY_BITS // 2), np.float32)  # The transform is separable: rows, then columns.
    transform = matrix @ np.array(sums, np.float32).reshape(-1, *matrix.shape) @ matrix
    return np.asarray(transform**2 / len(positions))


def _read_history(values: Array, positions: Array, length: int) -> Array:
    """Return the (..., `length`, n) `values` before each of `positions`; zero before the start."""
    padded = np.concatenate([np.zeros((*values.shape[:-1], length), values.dtype), values], axis=-1)
    return np.take(padded, np.arange(length)[:, None] + positions, axis=-1)


def _estimate_fraction(scores: Array, count: int) -> float:
    """Return the sum of the squared correlation coefficients, each less the part that chance could explain."""
    threshold = compute_detection_threshold(scores.size, _FALSE_ALARM_PROBABILITY)
    return float((scores[scores > threshold] - threshold).sum() / count)
