"""The slicer and soft demapper for a filter's unbiased outputs: a constellation point plus Gaussian noise."""

import math
from functools import cached_property, lru_cache

import numpy as np
from scipy.special import ndtri

from unsmear.core.arrays import Array
from unsmear.detectors.thresholds import compute_midpoint_boundaries
from unsmear.kernels import slicing
from unsmear.kernels.filtering import UNROLL_LENGTH
from unsmear.kernels.lock_detector import SEGMENT_LENGTH
from unsmear.kernels.vector import LANES, allocate_aligned, round_up_size
from unsmear.models.least_squares import MIN_RELATIVE_MSE
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.posteriors import PosteriorBuffer
from unsmear.modulation.priors import apply_priors

_GRID_TOLERANCE = 1e-6  # Of the spacing: the rounding error allowed in a point of a rectangular grid.
_RADIUS_DECIMALS = 6  # Radii that agree to this many decimals are one ring.
_PADDING_COORDINATE = 1e15  # Of unused SIMD lanes: never the nearest point, and its square is finite in float32.
_DECISION_RADIUS_MARGIN = 0.99  # On the squared radius within which a point is certainly nearest, for rounding.
_SCRATCH_VECTOR_COUNT = 16  # SIMD vectors of decisions per kernel tile: few, so that they stay in the L1 cache.
_CLOSED_EYE_MARGIN = 1.2  # On `closed_eye_mse`, since noise also falls outside the constellation (empirical).
_QUANTILE_COUNT = 4099  # A prime, so that the noise samples do not repeat in step with the points.
# The calibration curve spans noise variances from spacing² / 64, where errors are negligible, to 64 (-18 dB SNR).
_CURVE_SPACING_RATIO, _CURVE_MAX_VARIANCE, _CURVE_POINT_COUNT = 64, 64, 48


def _build_lookup_table(keys: Array, values: Array, padding: float) -> Array:
    """Return `keys` and `values` as two rows, filled with `padding` to a whole number of SIMD vectors."""
    rows = np.full((2, round_up_size(len(values))), padding, np.float32)
    rows[0, : len(keys)], rows[1, : len(values)] = keys, values
    return rows


class Slicer:
    """Makes hard and soft decisions. A real `constellation` may have `boundaries` from `fit_boundaries`.

    `kernels.slicing` defines `tables` and the layout of the output rows.
    """

    def __init__(self, constellation: Constellation, boundaries: Array | None = None) -> None:
        self.constellation, self.boundaries, points = constellation, boundaries, constellation.points
        self.component_count = 2 if constellation.is_complex else 1
        self.dtype: type = np.complex64 if constellation.is_complex else np.float32
        spacing, corner = constellation.spacing, complex(points.real.min(), points.imag.min())
        steps = (points - corner) / spacing
        max_column, max_row = round(steps.real.max()), round(steps.imag.max())
        is_full = (max_column + 1) * (max_row + 1) == len(points)
        is_grid = np.allclose(steps, np.round(steps), atol=_GRID_TOLERANCE) and is_full
        cells = np.argsort(np.round(steps.real) * (max_row + 1) + steps.imag) if is_grid else np.empty(0)
        # The log-likelihood of each point is affine in the output z: 2 Re(z conj(x)) - |x|², up to a common term.
        metrics = np.column_stack([2 * points.real, 2 * points.imag, -(np.abs(points) ** 2)])
        margin, point_table = spacing / 2, _build_lookup_table(points.real, points.imag, _PADDING_COORDINATE)
        if not constellation.is_complex:
            cells, levels = np.argsort(points), np.sort(points)
            thresholds, slopes = (compute_midpoint_boundaries(points) if boundaries is None else boundaries).T
            point_table = _build_lookup_table(thresholds, levels, np.inf)
            margin = max(min((thresholds - levels[:-1]).min(), (levels[1:] - thresholds).min()), 0)
            increments = np.pad(2 * np.diff(levels) * slopes, (1, 0))
            metrics[cells, 0] = np.cumsum(increments)
            metrics[cells, 2] = -np.cumsum(increments * np.pad(thresholds, (1, 0)))
        self._metric_coefficients = metrics.astype(np.float32)
        self.dispersion_constant = float(constellation.compute_mean(np.abs(points) ** 4))
        radii = np.unique(np.round(np.abs(points), _RADIUS_DECIMALS))
        axes, squared_radius = (corner.real, max_column, corner.imag, max_row), _DECISION_RADIUS_MARGIN * margin**2
        grid = tuple(np.array([spacing, 1 / spacing, *axes, self.dispersion_constant, squared_radius], np.float32))
        ring_table = _build_lookup_table(((radii[1:] + radii[:-1]) / 2) ** 2, radii**2, np.inf)
        self.tables = points.astype(self.dtype), grid, cells.astype(np.int32), ring_table, point_table
        # The decision MSE of outputs that are uniformly distributed between the points.
        self.closed_eye_mse = self.component_count * spacing**2 / 12

    def allocate_output_rows(self, count: int) -> Array:
        """Return uninitialized output rows for `count` symbols, followed by zero padding."""
        rows = np.empty((self.component_count, count + UNROLL_LENGTH), np.float32)
        rows[:, count:] = 0
        return rows

    def to_output_rows(self, values: Array) -> Array:
        """Return real or complex `values` as padded output rows."""
        rows = self.allocate_output_rows(len(values))
        rows[:, : len(values)] = [values.real, values.imag][: self.component_count]
        return rows

    def from_output_rows(self, rows: Array) -> Array:
        """Return output `rows` as a vector of `dtype`."""
        values: Array = np.ascontiguousarray(rows.T).view(self.dtype)[:, 0]
        return values

    def decide_symbols(self, values: Array) -> Array:
        """Return the hard decision on each of `values`, as a symbol index."""
        symbol_indices, scratch = np.empty(len(values), np.int32), allocate_aligned(_SCRATCH_VECTOR_COUNT * LANES)
        slicing.slice_outputs(self.to_output_rows(values), 0, self.tables, scratch, symbol_indices)
        return symbol_indices

    def compute_decision_mse(self, values: Array) -> float:
        """Return the mean of |value - decided point|²."""
        return float(np.mean(np.abs(values - self.constellation.points[self.decide_symbols(values)]) ** 2))

    @cached_property
    def noise_only_mse(self) -> float:
        """The lowest decision MSE to expect from an input that is not the signal."""
        return min(self.compute_decision_mse(self._unit_noise), _CLOSED_EYE_MARGIN * self.closed_eye_mse)

    def estimate_noise_variance(self, decision_mse: Array | float) -> Array:
        """Return the noise variance that gives `decision_mse`, which underestimates it because of decision errors."""
        return np.asarray(np.interp(decision_mse, *get_slicer(self.constellation)._calibration_curve))

    def compute_posteriors(self, rows: Array, count: int, segment_statistics: Array) -> PosteriorBuffer:
        """Return the posteriors of `count` outputs in `rows`.

        `segment_statistics` has a row per segment: the LLR scale, the noise variance, and |b|² for each feedback tap.
        """
        statistics = segment_statistics.astype(np.float32, order="C")
        buffer = PosteriorBuffer(len(self.constellation), count)
        statistics[:, 0] *= self.component_count / (2 * math.log(2))
        scratch = allocate_aligned((len(self.constellation) + 1) * LANES + statistics.shape[1] + SEGMENT_LENGTH)
        slicing.compute_posteriors(rows, statistics, self._metric_coefficients, self.tables, scratch, buffer.rows)
        apply_priors(buffer.posterior, self.constellation)
        return buffer

    @cached_property
    def _unit_noise(self) -> Array:
        """Evenly spaced quantiles of unit-power Gaussian noise. Complex ones advance by the golden angle."""
        indices = np.arange(_QUANTILE_COUNT)
        probabilities = (indices + 0.5) / _QUANTILE_COUNT
        if self.component_count == 1:
            return np.asarray(ndtri(probabilities))
        return np.asarray(np.sqrt(-np.log(probabilities)) * np.exp(1j * indices * math.pi * (3 - math.sqrt(5))))

    @cached_property
    def _calibration_curve(self) -> tuple[Array, Array]:
        """The decision MSE at each of a range of noise variances, and those variances."""
        min_variance = self.constellation.spacing**2 / _CURVE_SPACING_RATIO
        variances = np.append(MIN_RELATIVE_MSE, np.geomspace(min_variance, _CURVE_MAX_VARIANCE, _CURVE_POINT_COUNT))
        tx_symbols = np.resize(self.constellation.points, _QUANTILE_COUNT)
        if self.constellation.is_shaped:  # A sequence of low discrepancy, independent of the noise's.
            quantiles = np.arange(_QUANTILE_COUNT) * math.sqrt(2) % 1
            tx_symbols = self.constellation.points[
                np.searchsorted(self.constellation.probabilities.cumsum(), quantiles)
            ]
        mse = [self.compute_decision_mse(tx_symbols + math.sqrt(variance) * self._unit_noise) for variance in variances]
        return np.maximum.accumulate(mse), variances


get_slicer = lru_cache(maxsize=16)(Slicer)
