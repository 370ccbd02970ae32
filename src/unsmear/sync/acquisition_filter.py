"""The short linear equalizer that lets synchronization see through a channel before there is a model."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from unsmear.core.arrays import Array
from unsmear.dsp.pulses import design_raised_cosine
from unsmear.models.least_squares import NestedFit, compute_gram
from unsmear.models.ppl import select_orders
from unsmear.models.regressors import Filter, Regressors
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.sync.loops import TYPICAL_ROLLOFF

HALF_SPAN = 16  # Symbols on each side of the cursor: enough to open most eyes, and cheap to fit.
_PULSE_HALF_SPAN = 4  # Symbols. Truncating the matched filter here adds ISI 40 dB down.
_MIN_GAIN = 1e-3  # Bounds the unbiased filter if the samples say nothing about the symbols.


@dataclass(frozen=True)
class AcquisitionFilter:
    """z[k] = `bias` + Σ `taps`[i] y[(k - HALF_SPAN) `sps` + i] is symbol k plus noise of power `noise_power`.

    `parameter_count` is the number of real values that were fitted.
    """

    taps: Array
    sps: int
    bias: complex = 0j
    noise_power: float = 1.0
    parameter_count: int = 0

    @classmethod
    def create_matched(cls, sps: int, is_complex: bool) -> AcquisitionFilter:
        """Return a root-raised-cosine matched filter with unit gain at zero frequency."""
        return cls(_get_basis(sps)[:, 0].astype(complex if is_complex else float), sps)

    def filter_samples(self, samples: Array) -> Array:
        """Return z - `bias` at every sample, for `samples` that include `HALF_SPAN` more symbols on each side."""
        return self._filter.compute_outputs(samples, len(samples) - len(self.taps) + 1)[:, 0]

    def refit(self, samples: Array, targets: Array, target_variance: float = 0.0) -> AcquisitionFilter:
        """Return the unbiased MMSE filter from `samples`, as for `filter_samples`, to `targets`.

        It is this filter plus the corrections that PPL selects. `targets` may be soft decisions, whose mean posterior
        variance is `target_variance`: the fit is then one step of EM.
        """
        count, basis = len(targets), np.column_stack([self.taps, _get_basis(self.sps)])
        dtype = complex if np.iscomplexobj(samples) else float
        design = np.empty((count, len(self.taps) + 1), dtype)
        design[:, :-1] = sliding_window_view(samples, len(self.taps))[:: self.sps][:count]
        design[:, -1] = targets if dtype is complex else targets.real
        design -= (means := design.mean(axis=0))
        projection = np.zeros((len(basis) + 1, basis.shape[1] + 1), dtype)
        projection[:-1, :-1], projection[-1, -1] = basis, 1
        gram = projection.conj().T @ compute_gram(design) @ projection
        gram[-1, -1] += count * target_variance
        side = HALF_SPAN - (_PULSE_HALF_SPAN if self.sps > 1 else 0)
        groups = np.split(np.arange(1, basis.shape[1]), [side + 1, 2 * side + 1])
        orders = select_orders(gram, [0], groups, count)
        columns = np.concatenate([[0], *(group[:order] for group, order in zip(groups, orders, strict=True))])
        fit, size = NestedFit(gram, columns, len(gram) - 1), len(columns) + 1
        gain = max(1 - float(fit.rss[-1] / fit.rss[0]), _MIN_GAIN)
        taps = basis[:, columns] @ fit.solve_weights() / gain
        noise_power = float(fit.rss[-1]) / count / gain * (count + size) / max(count - size, 1)
        bias = complex(means[-1] - means[:-1] @ taps)
        return AcquisitionFilter(taps, self.sps, bias, noise_power, size * (2 if dtype is complex else 1))

    @cached_property
    def _filter(self) -> Filter:
        return Filter(_get_regressors(len(self.taps)), self.taps[None], np.zeros(1, self.taps.dtype))


@cache
def _get_regressors(tap_count: int) -> Regressors:
    return Regressors.from_products(1, np.arange(tap_count))


@cache
def _get_basis(sps: int) -> Array:
    """Return filters as columns: the matched filter at lags 0, 1, 2, ..., then -1, -2, ...; then single samples."""
    center, identity = HALF_SPAN * sps, np.eye(2 * HALF_SPAN * sps + 1)
    pulse = design_raised_cosine(sps, TYPICAL_ROLLOFF, _PULSE_HALF_SPAN, True) if sps > 1 else np.ones(1)
    matched = np.pad(pulse / pulse.sum(), center - len(pulse) // 2)
    side = HALF_SPAN - len(pulse) // 2 // sps
    shifted = [np.roll(matched, lag * sps) for lag in (*range(side + 1), *range(-1, -side - 1, -1))]
    nearest_first = np.argsort(np.abs(np.arange(len(identity)) - center), kind="stable")
    return np.column_stack([*shifted, identity[:, nearest_first if sps > 1 else []]])


def estimate_impulse_response(rows: Array, tx_symbols: Array, half_span: int) -> tuple[Array, float, Array]:
    """Return the least-squares h[±half_span] in rows[n] ≈ c + Σ h[k] tx_symbols[n - k] by column; the MSE; c."""
    windows = sliding_window_view(tx_symbols, 2 * half_span + 1)[:, ::-1]
    design, rx_samples = (
        np.column_stack([windows, np.ones(len(windows))]),
        rows[half_span : len(tx_symbols) - half_span],
    )
    gram = compute_gram(design)
    taps = np.linalg.solve(gram + 1e-6 * np.diag(gram.diagonal() + 1e-9), design.conj().T @ rx_samples)
    mse = float(np.sum(np.abs(rx_samples - design @ taps) ** 2)) / (rows.shape[1] * max(len(design) - len(gram), 1))
    return taps[:-1], mse + 1e-12, taps[-1]


def compute_soft_decisions(outputs: Array, constellation: Constellation, noise_power: float) -> Detection:
    """Return the detection of `outputs` that are each a point plus Gaussian noise of `noise_power`."""
    distances = np.abs(outputs[:, None] - constellation.points) ** 2 / (noise_power * (2 - constellation.is_complex))
    masses = np.exp(distances.min(axis=1, keepdims=True) - distances) * constellation.probabilities
    return Detection.from_posterior(constellation, masses / masses.sum(axis=1, keepdims=True), None)
