"""Data-aided channel estimation: the samples as a Volterra series in the transmitted symbols, plus residual noise."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.filtering import CONJUGATED
from unsmear.models.gram import compute_regressor_gram
from unsmear.models.least_squares import NestedFit
from unsmear.models.ppl import select_orders
from unsmear.models.regressors import Filter, Regressors
from unsmear.models.training_set import TrainingSet, cache_per_training_set
from unsmear.modulation.posteriors import compute_max_posterior_length
from unsmear.stream.buffer import StreamBuffer

MAX_RESPONSE_ROWS = 2**16  # Symbols in one fit. Bounds its run time.
_MAX_NOISE_SYMBOLS = 2**15  # Bounds the run time of cross-validation, which detects these symbols repeatedly.
MAX_POSTCURSORS, _MAX_PRECURSORS = 96, 32  # Symbols of ISI modeled. Causal channels have mostly postcursor ISI.
_SYMBOLS_PER_POSTCURSOR = 20  # Training symbols required per tap, to limit overfitting.
_MIN_USABLE_FRACTION = 0.7  # Of the training symbols. A longer response loses more of them next to unknown symbols.
# Two wrong labels differ by up to this many times the noise power: each is a posterior draw, with twice the MMSE.
_LABEL_ERROR_FACTOR = 2
_MAX_COLLINEARITY_TOLERANCE = 0.5  # Of a term's energy. At any SNR, a term that is mostly new is kept.
MAX_NOISE_FRACTION = 0.5  # Cap on the noise fraction that a fit is assumed to absorb, so 1 / (1 - fraction) ≤ 2.

# Volterra term types: (offsets of the factors, number of conjugated factors, maximum lag from the cursor), in symbols.
_REAL_PRODUCTS = [
    *(((0, gap), 0, 10) for gap in range(8)),
    *((offsets, 0, 3) for offsets in ((0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 2), (0, 0, 2), (0, 2, 2))),
]
# The same for complex constellations: I/Q imbalance, square-law detection and passband amplifier distortion.
_COMPLEX_PRODUCTS = [
    ((0,), 1, 6),
    *(((0, gap), 0, 3) for gap in (0, 1, 2)),
    *(((0, gap), 1, 3) for gap in (0, 1, -1)),
    *(((0, gap, gap), 1, 4) for gap in (0, 1, -1, 2, -2)),
    *((offsets, 1, 3) for offsets in ((0, 0, 1), (0, 0, -1), (0, 2, 1), (0, 1, 2), (0, -1, -2))),
]


def get_response_span(training: TrainingSet) -> tuple[int, int]:
    """Return the numbers of postcursors and precursors that the size and known runs of `training` can support."""
    span = max(min(MAX_POSTCURSORS, training.symbol_count // _SYMBOLS_PER_POSTCURSOR), 2)
    while (
        span > 1
        and training.compute_usable_mask(span, min(span, _MAX_PRECURSORS), 0, 0).sum()
        < _MIN_USABLE_FRACTION * training.symbol_count
    ):
        span //= 2
    return span, min(span, _MAX_PRECURSORS)


def fit_channel_response(training: TrainingSet, observations: Array, mask: Array) -> Filter:
    """Return the least-squares filter from the symbols to (n, d) `observations` on `mask`. PPL selects its terms."""
    postcursors, precursors = get_response_span(training)
    linear_lags = np.arange(1), -np.arange(1, postcursors + 1), np.arange(1, precursors + 1)
    groups = [Regressors.from_products(1, lags) for lags in linear_lags]
    for offsets, conjugate_count, max_lag in _COMPLEX_PRODUCTS if training.constellation.is_complex else _REAL_PRODUCTS:
        lags = np.arange(-min(max_lag, postcursors) - min(offsets), min(max_lag, precursors) - max(offsets) + 1)
        sorted_lags = lags[np.argsort(np.abs(lags + np.mean(offsets)), kind="stable")]
        groups.append(Regressors.from_products(1, sorted_lags, offsets, conjugate_count))
    regressors, stop = Regressors.from_groups(groups), min(len(mask), int(mask.argmax()) + MAX_RESPONSE_ROWS)
    tx_symbols, row_count = training.tx_symbols.astype(observations.dtype), max(int(mask[:stop].sum()), 1)
    gram = compute_regressor_gram(regressors, tx_symbols, [(column, 0) for column in observations.T], mask[:stop])

    stops, bias_index, output_count = np.cumsum([len(g) for g in groups]), len(regressors), observations.shape[1]
    column_groups = [np.arange(*bounds) for bounds in pairwise(stops)]
    if training.is_predictable:
        is_identifiable = _find_identifiable_terms(gram, regressors)
        column_groups = [group[is_identifiable[group]] for group in column_groups]
    orders = np.max(
        [
            select_orders(gram, [bias_index, 0], column_groups, row_count, bias_index + 1 + d)
            for d in {0, output_count // 2}
        ],
        axis=0,
    )
    selected = np.concatenate([[0], *(group[:order] for group, order in zip(column_groups, orders, strict=True))])
    weights = np.array(
        [NestedFit(gram, [bias_index, *selected], bias_index + 1 + d).solve_weights() for d in range(output_count)]
    )
    is_nonzero = np.append(True, weights[:, 2:].any(axis=0))
    return Filter(regressors.subset(selected[is_nonzero]), weights[:, 1:][:, is_nonzero], weights[:, 0])


def _find_identifiable_terms(gram: Array, regressors: Regressors) -> Array:
    """Return which `regressors` are not nearly a combination of simpler ones: of lower degree, or nearer the cursor.

    Many channels explain a repeating pattern equally well, and this selects the shortest. The tolerance grows with the
    noise, so that terms which differ only by decision errors in the labels count as collinear.
    """
    bias_index, lags = len(regressors), regressors.lags
    fits = [NestedFit(gram, [bias_index, *range(bias_index)], target) for target in range(bias_index + 1, len(gram))]
    noise_fraction = sum(fit.rss[-1] for fit in fits) / sum(fit.rss[1] for fit in fits)
    tolerance = min(_LABEL_ERROR_FACTOR * noise_fraction, _MAX_COLLINEARITY_TOLERANCE)
    is_conjugated = regressors.factor_types[:, 0] == CONJUGATED
    order = np.lexsort((np.maximum(-lags, 2 * lags).max(axis=1), is_conjugated, regressors.degrees))
    is_identifiable, factor = np.zeros(bias_index + 1, bool), np.zeros((len(gram), 0), gram.dtype)
    for column in (bias_index, *order):  # A Cholesky factorization that skips small pivots.
        residual = gram[:, column] - factor @ factor[column].conj()
        if residual[column].real > tolerance * gram[column, column].real:
            is_identifiable[column] = True
            factor = np.column_stack([factor, residual / np.sqrt(residual[column].real)])
    return is_identifiable


def apply_channel_response(response: Filter, tx_symbols: Array, symbol_count: int) -> Array:
    """Return the (`symbol_count`, d) noiseless channel output, with `tx_symbols` zero-padded at both ends."""
    return response.compute_outputs(
        tx_symbols.astype(np.complex64 if np.iscomplexobj(response.weights) else np.float32), symbol_count
    )


@dataclass(frozen=True)
class SampleResponse:
    """A training set's samples, as a row per symbol, split into the output `signal` of `response` and `residuals`.

    Both are correct only if the symbol `is_valid`. `parameter_fraction` is as in `NoiseEstimate`.
    """

    response: Filter
    signal: Array
    residuals: Array
    is_valid: Array
    parameter_fraction: float


def fit_sample_response(training: TrainingSet) -> SampleResponse:
    """Return the channel response from the symbols of `training` to the `sps` samples centered on each cursor."""
    sps, symbol_count, start = training.sps, len(training.labels), training.period_start
    rx_samples = StreamBuffer(training.samples).read(start, start + symbol_count * sps).reshape(-1, sps)
    response = fit_channel_response(
        training, rx_samples, training.compute_usable_mask(*get_response_span(training), sps // 2, (sps - 1) // 2)
    )
    min_lag, max_lag = response.features.extent
    is_valid = training.compute_usable_mask(-min_lag, max_lag, sps // 2, (sps - 1) // 2)
    signal = apply_channel_response(response, training.tx_symbols, symbol_count)
    parameter_fraction = min((len(response.features) + 1) / max(is_valid.sum(), 1), MAX_NOISE_FRACTION)
    return SampleResponse(response, signal, rx_samples - signal, is_valid, parameter_fraction)


@dataclass(frozen=True)
class NoiseEstimate:
    """The residual of the channel estimate in a training set's first samples; zero unless the symbol `is_valid`.

    `parameter_fraction` is parameters per fitted symbol, which is the fraction of the noise power that the fit absorbs.
    """

    samples: Array
    is_valid: Array
    parameter_fraction: float


@cache_per_training_set
def estimate_noise(training: TrainingSet) -> NoiseEstimate:
    """Return the samples at the start of `training`, minus the output of a channel response fitted to them."""
    subset = training.limit_symbol_count(
        min(_MAX_NOISE_SYMBOLS, compute_max_posterior_length(len(training.constellation)))
    )
    fit, start = fit_sample_response(subset), subset.period_start
    stop = min(len(subset.samples), (len(subset.labels) + MAX_POSTCURSORS) * subset.sps + max(start, 0))
    noise = StreamBuffer((fit.residuals * fit.is_valid[:, None]).ravel()).read(-start, stop - start)
    return NoiseEstimate(noise, fit.is_valid, fit.parameter_fraction)
