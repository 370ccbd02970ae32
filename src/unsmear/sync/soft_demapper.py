"""Soft decisions on a constellation in Gaussian noise, by table look-up."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from unsmear.core.arrays import Array
from unsmear.modulation.constellation import Constellation

_NEIGHBOR_COUNT = 16  # Points that enter each table entry. Farther ones matter only at SNRs where nothing locks.
_STEPS_PER_OCTAVE = 8  # Variances are rounded to these steps, 0.4 dB apart, so that tables can be reused.
_REAL_CELL_COUNT = 2048
_COMPLEX_CELL_COUNTS = 96, 256  # On each axis: the limits on 8 cells between neighbouring points.


@dataclass(frozen=True)
class SoftDemapper:
    """`table` covers ±`limit` on the real axis and, for a complex constellation, on the imaginary axis.

    An entry holds Re and Im of E[x | z], -ln p(z) - |z - E[x | z]|² / (2 `variance`), and the variance of x given z.
    `variance` is the noise's, in one real dimension. `log_normalizer` is -ln of the noise density's peak.
    """

    table: Array
    limit: float
    variance: float
    log_normalizer: float

    def compute_costs(self, outputs: Array) -> Array:
        """Return -ln p(z) for each of `outputs`. For a real constellation, z is the real part."""
        row_count, column_count, _ = self.table.shape
        rows, columns = (
            np.clip((part + self.limit) * (row_count / (2 * self.limit)), 0, count - 1).astype(np.intp)
            for part, count in ((outputs.real, row_count), (outputs.imag, column_count))
        )
        entries = self.table[rows, columns]
        distances = (outputs.real - entries[:, 0]) ** 2 + (column_count > 1) * (outputs.imag - entries[:, 1]) ** 2
        return np.asarray(entries[:, 2] + distances / (2 * self.variance))


def get_soft_demapper(constellation: Constellation, variance: float) -> SoftDemapper:
    """Return the demapper for about this noise `variance` per real dimension."""
    return _build_demapper(constellation, round(_STEPS_PER_OCTAVE * math.log2(variance)))


@lru_cache(maxsize=64)
def _build_demapper(constellation: Constellation, variance_index: int) -> SoftDemapper:
    centers, indices, distances, limit = _find_neighbors(constellation)
    neighbors = constellation.points.astype(np.complex64)[indices]
    variance = 2.0 ** (variance_index / _STEPS_PER_OCTAVE)
    log_normalizer = (1 + constellation.is_complex) / 2 * math.log(2 * math.pi * variance)
    masses = np.exp(np.maximum((distances[0] - distances) / np.float32(2 * variance), -60))
    masses *= (len(constellation) * constellation.probabilities).astype(np.float32)[indices]
    total = masses.sum(axis=0)
    means = (masses * neighbors).sum(axis=0) / total
    variances = (masses * distances).sum(axis=0) / total - (squared_errors := np.abs(centers - means) ** 2)
    costs = (distances[0] - squared_errors) / (2 * variance) - np.log(total / len(constellation)) + log_normalizer
    table = np.stack([means.real, means.imag, costs, np.maximum(variances, 0)], axis=-1).astype(np.float32)
    return SoftDemapper(table, limit, variance, log_normalizer)


@lru_cache(maxsize=8)
def _find_neighbors(constellation: Constellation) -> tuple[Array, Array, Array, float]:
    """Return the cells' centres; the indices and squared distances of their nearest points, in order; the limit."""
    points, spacing = constellation.points.astype(np.complex64), constellation.spacing
    limit = float(np.abs(points).max()) + 1.5 * min(spacing, 1.0)
    count = int(np.clip(16 * limit / spacing, *_COMPLEX_CELL_COUNTS)) if constellation.is_complex else _REAL_CELL_COUNT
    axis = (np.arange(count) + 0.5) * 2 * limit / count - limit
    centers = (axis[:, None] + 1j * (axis if constellation.is_complex else np.zeros(1))).astype(np.complex64)
    kept = min(_NEIGHBOR_COUNT, len(points))
    nearest = [np.argpartition(np.abs(row[:, None] - points), kept - 1)[:, :kept] for row in centers]
    indices = np.array(nearest, np.int16).transpose(2, 0, 1)
    indices = np.take_along_axis(indices, np.abs(points[indices] - centers).argsort(axis=0), axis=0)
    return centers, indices, np.abs(points[indices] - centers) ** 2, limit
