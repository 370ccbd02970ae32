"""Channel analysis for the plots, from an excerpt of samples and symbols. It is independent of the equalizer."""

import math
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.validation import UNKNOWN_SYMBOL
from unsmear.dsp.resampling import ResamplerStage
from unsmear.dsp.signals import CaptureSignal, WindowStage
from unsmear.models.channel_response import apply_channel_response, fit_channel_response, get_response_span
from unsmear.models.gram import compute_regressor_gram
from unsmear.models.least_squares import NestedFit
from unsmear.models.mixture.order_selection import OrderSelector
from unsmear.models.patterns import PatternTable, compute_pattern_indices
from unsmear.models.regressors import Filter, Regressors
from unsmear.models.training_set import TrainingSet
from unsmear.modulation.constellation import Constellation
from unsmear.receiver.excerpt import Excerpt
from unsmear.receiver.result import Result
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

EYE_PHASE_COUNT = 32  # Interpolated points per symbol in an eye trace. Trades resolution against run time.
_MAX_EYE_SYMBOLS = 2**13  # Traces per eye diagram. Trades density against run time.
_MAX_EYE_SAMPLES = 2**15  # Reduces the trace count at high sps, where each trace costs more.
_MAX_EYE_BUDGET_SPS = 8  # A higher sps does not reduce the trace count further.
_MIN_SYMBOL_COUNT = 200  # Known symbols required for a channel fit. A rule of thumb against overfitting.
_TRANSIENT_SYMBOLS = 16  # Omitted from the eye on each side of a discontinuity, to exclude filter transients.
_MIN_STEADY_FRACTION = 0.25  # If no more than this fraction of the traces would remain, the transients are kept.
_SAMPLES_PER_MEAN = 60  # Minimum average per pattern. Trades pattern length against the noise in each mean.
_MIN_SAMPLES_PER_MEAN = _SAMPLES_PER_MEAN / 4  # The means of rarer patterns are too noisy to plot.
_MAX_REAL_MEANS = 256  # Plotted points. Limits the pattern length, to keep the plot legible.
_MAX_COMPLEX_MEANS = 64  # Plotted points. More would overlap in the complex plane.
_LOG_TOLERANCE = 1e-9  # Keeps rounding error from truncating the logarithm of an exact power.
_MIN_PRECURSOR_RATIO = 0.1  # Magnitude relative to the largest tap (-20 dB). Smaller precursors are ignored.
_MIN_PRECURSORS, _MIN_POSTCURSORS = 3, 5  # Taps. The linear fit spans at least the range that the pulse plot shows.

# Weak keys release an analysis together with its result.
_ANALYSIS_CACHE: WeakKeyDictionary[Result, ChannelAnalysis] = WeakKeyDictionary()


def get_channel_analysis(result: Result) -> ChannelAnalysis:
    """Return the analysis of `result`, which is cached so that its plots share the fits."""
    if result not in _ANALYSIS_CACHE:
        _ANALYSIS_CACHE[result] = ChannelAnalysis(result.excerpt, result.constellation)
    return _ANALYSIS_CACHE[result]


class ChannelAnalysis:
    """Least-squares channel estimates for an excerpt, computed on demand.

    `sample_rows` has shape (symbols, sps) and unit variance. The fits raise `InputError` if too few symbols are known.
    """

    def __init__(self, excerpt: Excerpt, constellation: Constellation) -> None:
        assert excerpt.view is not None
        self.constellation, self._view = constellation, replace(excerpt.view, normalization=Normalization())
        self.sample_rows, self.equalized = np.concatenate(excerpt.sample_rows), np.concatenate(excerpt.equalized)
        self.sps, self._discontinuities = (
            self.sample_rows.shape[1],
            np.array([*excerpt.discontinuities, len(self.sample_rows)]),
        )
        self._symbol_indices = np.concatenate(excerpt.symbol_indices)
        self._symbol_indices[excerpt.discontinuities] = UNKNOWN_SYMBOL  # No pattern may span a discontinuity.

    @property
    def cursor_samples(self) -> Array:
        """The main-cursor sample of each symbol."""
        return self.sample_rows[:, self.sps // 2]

    def compute_eye_traces(self, equalized: bool) -> Array:
        """Return the waveform within ±0.5 symbols of each cursor, with shape (symbols, `EYE_PHASE_COUNT`)."""
        sps, trace_count = (
            self.sps,
            min(len(self.sample_rows), _MAX_EYE_SYMBOLS, _MAX_EYE_SAMPLES // min(self.sps, _MAX_EYE_BUDGET_SPS)),
        )
        signal = CaptureSignal(self.sample_rows[:trace_count].ravel())
        offsets = sps // 2 + (np.arange(EYE_PHASE_COUNT) / EYE_PHASE_COUNT - 0.5) * sps
        if equalized:
            shifted_signals = (
                WindowStage(ResamplerStage.from_step(signal, 1, offset), -self._view.cursor) for offset in offsets
            )
            traces = np.column_stack(
                [self._view.compute_outputs(shifted, 0, trace_count) for shifted in shifted_signals]
            )
        else:
            upsampled = ResamplerStage.from_step(signal, sps / EYE_PHASE_COUNT, offsets[0])
            traces = upsampled.read(0, trace_count * EYE_PHASE_COUNT).reshape(trace_count, EYE_PHASE_COUNT)
        transient_indices = np.append(self._discontinuities, trace_count)[:, None] + np.arange(
            -_TRANSIENT_SYMBOLS, _TRANSIENT_SYMBOLS
        )
        is_steady = ~np.isin(np.arange(trace_count), transient_indices)
        return traces[is_steady] if is_steady.sum() > trace_count * _MIN_STEADY_FRACTION else traces

    @property
    def filter_taps(self) -> Array:
        """The linear taps of the filter that produces `equalized`."""
        return self._view.filter.compute_unnormalized_taps(Normalization())[0]

    @cached_property
    def pulse_response(self) -> tuple[Array, Array]:
        """(times, response) of the least-squares linear channel estimate. Times are in symbols from the cursor."""
        delays, weights = -self._linear_model.features.lags[:, 0], self._linear_model.weights
        times = delays[:, None] + (np.arange(self.sps) - self.sps // 2) / self.sps
        return times.ravel(), weights.T.ravel()

    @cached_property
    def noise(self) -> Array:
        """The residual of the polynomial channel model, shaped as `sample_rows`. Zero near unknown symbols."""
        residual = self.sample_rows - apply_channel_response(
            self._polynomial_model, self._training_set.tx_symbols, len(self.sample_rows)
        )
        return np.asarray(residual * self._usable_mask[:, None] / math.sqrt(self._usable_mask.mean()))

    @cached_property
    def cursor_powers(self) -> dict[str, float]:
        """Powers at the cursor: "symbol", "interference" (linear ISI), "distortion" (nonlinear) and "noise"."""
        cursor, tap_powers = self.sps // 2, np.abs(self._linear_model.weights[self.sps // 2]) ** 2
        noise_power = float(np.mean(np.abs(self.noise[:, cursor]) ** 2))
        linear_mse = float(
            np.mean(np.abs(self.sample_rows[:, cursor] - self._linear_prediction)[self._usable_mask] ** 2)
        )
        is_linear = bool((self._polynomial_model.features.factor_types.sum(axis=1) == 1).all())
        cursor_power = float(tap_powers[self._linear_model.features.lags[:, 0] == 0].sum())
        distortion_power = 0.0 if is_linear else max(linear_mse - noise_power, 0.0)
        return {
            "symbol": cursor_power,
            "interference": float(tap_powers.sum()) - cursor_power,
            "distortion": distortion_power,
            "noise": noise_power,
        }

    @cached_property
    def pattern_means(self) -> tuple[Array, Array, int]:
        """(linear prediction, sample mean, pattern length), for the symbol patterns under the strongest taps."""
        modulation_order, symbol_indices = len(self.constellation), self._training_set.labels
        max_mean_count = _MAX_COMPLEX_MEANS if np.iscomplexobj(self.sample_rows) else _MAX_REAL_MEANS
        pattern_length = max(
            int(
                math.log(min(max_mean_count, self._usable_mask.sum() / _SAMPLES_PER_MEAN), modulation_order)
                + _LOG_TOLERANCE
            ),
            1,
        )
        lags, tap_powers = (
            self._linear_model.features.lags[:, 0],
            np.abs(self._linear_model.weights[self.sps // 2]) ** 2,
        )
        start = max(
            range(1 - pattern_length, 1),
            key=lambda start: tap_powers[(lags >= start) & (lags < start + pattern_length)].sum(),
        )
        padded_indices = StreamBuffer(symbol_indices, fill_value=UNKNOWN_SYMBOL).read(
            start, start + len(symbol_indices) + pattern_length - 1
        )
        patterns = np.where(
            self._usable_mask, compute_pattern_indices(padded_indices, modulation_order, pattern_length), UNKNOWN_SYMBOL
        )
        observations = np.column_stack([self._linear_prediction, self.sample_rows[:, self.sps // 2]])
        table = PatternTable.from_observations(observations, patterns, modulation_order**pattern_length)
        is_frequent = table.counts >= min(_MIN_SAMPLES_PER_MEAN, table.counts.max() / 2)
        return table.means[is_frequent, 0], table.means[is_frequent, 1], pattern_length

    @cached_property
    def order_selector(self) -> OrderSelector:
        """Order selection on the cursor samples, delayed so that the precursor ISI is causal."""
        selector, symbol_indices = OrderSelector(self.constellation), self._training_set.labels
        lags, magnitudes = self._linear_model.features.lags[:, 0], np.abs(self._linear_model.weights[self.sps // 2])
        precursor_count = int(
            np.clip(lags[magnitudes >= _MIN_PRECURSOR_RATIO * magnitudes.max()].max(), 0, selector.max_order // 2)
        )
        samples = self.sample_rows[: len(symbol_indices) - precursor_count, self.sps // 2]
        return selector.update(samples, np.ma.masked_less(symbol_indices[precursor_count:], 0))

    @cached_property
    def _training_set(self) -> TrainingSet:
        symbol_indices = self._symbol_indices
        if np.count_nonzero(symbol_indices != UNKNOWN_SYMBOL) < _MIN_SYMBOL_COUNT:
            raise InputError(f"too few symbols to estimate the channel: at least {_MIN_SYMBOL_COUNT} are required")
        return TrainingSet(
            self.constellation,
            self.sps,
            self.sample_rows.ravel(),
            symbol_indices,
            symbol_indices != UNKNOWN_SYMBOL,
            self.sps // 2,
        )

    @cached_property
    def _usable_mask(self) -> Array:
        return self._training_set.compute_usable_mask(
            *get_response_span(self._training_set), self.sps // 2, (self.sps - 1) // 2
        )

    @cached_property
    def _polynomial_model(self) -> Filter:
        return fit_channel_response(self._training_set, self.sample_rows, self._usable_mask)

    @cached_property
    def _linear_model(self) -> Filter:
        """A separate linear fit. The polynomial's linear terms differ, because cubic terms correlate with them."""
        (min_lag, max_lag), (max_past_span, max_future_span) = (
            self._polynomial_model.features.extent,
            get_response_span(self._training_set),
        )
        regressors = Regressors.from_products(
            1,
            np.arange(
                min(max(max_lag, _MIN_PRECURSORS), max_future_span),
                max(min(min_lag, -_MIN_POSTCURSORS), -max_past_span) - 1,
                -1,
            ),
        )
        tx_symbols, regressor_count = self._training_set.tx_symbols.astype(self.sample_rows.dtype), len(regressors)
        gram = compute_regressor_gram(
            regressors, tx_symbols, [(column, 0) for column in self.sample_rows.T], self._usable_mask
        )
        weights = np.array(
            [
                NestedFit(gram, range(regressor_count + 1), regressor_count + 1 + phase).solve_weights()
                for phase in range(self.sps)
            ]
        )
        return Filter(regressors, weights[:, :regressor_count], weights[:, regressor_count])

    @cached_property
    def _linear_prediction(self) -> Array:
        return apply_channel_response(self._linear_model, self._training_set.tx_symbols, len(self.sample_rows))[
            :, self.sps // 2
        ]
