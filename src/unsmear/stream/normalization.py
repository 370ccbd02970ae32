"""Input normalization: DC offset removal, fixed gain control (AGC), outlier blanking and CFO correction."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.invariants import require_valid
from unsmear.kernels import filtering

OUTLIER_THRESHOLD = 8.0  # Standard deviations. Gaussian noise exceeds it once in 1e15 samples.
# Samples within 3 times the 98th percentile of deviation are inliers. A few outliers cannot move that percentile, and a
# signal that is mostly silence still reaches it.
_INLIER_FACTOR, _INLIER_QUANTILE = 3, 0.98
_MIN_RELATIVE_STD = 1e-15  # Of the peak magnitude. Less is float64 rounding error on a constant signal.
_DEFAULT_LIMIT = 1e12  # Normalized amplitude whose cube is still finite in float32.
_MAX_CYCLES = 1e6  # Bound on a loaded phase or frequency per sample: far above any valid value, and finite.


@dataclass(frozen=True)
class Normalization:
    """y = (sample - offset) gain. A y whose magnitude exceeds `limit` is an outlier, and is replaced by 0.

    Complex samples are then derotated by `phase` + `frequency` × their stream position, in cycles.
    """

    offset: complex = 0.0
    gain: float = 1.0
    limit: float = _DEFAULT_LIMIT
    frequency: float = 0.0
    phase: float = 0.0

    @classmethod
    def from_samples(cls, samples: Array) -> Self:
        """Return the normalization that gives `samples` zero mean and unit variance, excluding outliers."""
        scaled = samples.astype(np.promote_types(samples.dtype, np.float64))
        peak = float(np.abs(scaled).max()) or 1.0  # Prevents overflow in the squares.
        scaled /= peak
        deviation = np.abs(scaled - scaled.mean())
        inliers = scaled[deviation <= _INLIER_FACTOR * np.quantile(deviation, _INLIER_QUANTILE)]
        if not inliers.std():
            inliers = scaled
        standard_deviation = float(inliers.std())
        return cls(
            inliers.mean().item() * peak,
            1 / (peak * standard_deviation) if standard_deviation > _MIN_RELATIVE_STD else 1 / peak,
            OUTLIER_THRESHOLD,
        )

    def check_saved(self) -> None:
        require_valid(
            np.isfinite([self.offset, self.gain, self.limit]).all() and min(self.gain, self.limit) > 0, "scale"
        )
        require_valid(abs(self.frequency) < _MAX_CYCLES and abs(self.phase) < _MAX_CYCLES, "carrier")

    def apply(self, samples: Array, out: Array | None = None, position: int = 0) -> Array:
        """Normalize `samples` from stream `position` in double precision, and round to float32 or complex64."""
        is_complex = samples.dtype.kind == "c"
        if out is None:
            out = np.empty(len(samples), np.complex64 if is_complex else np.float32)
        filtering.normalize_samples(
            samples, complex(self.offset) if is_complex else self.offset, self.gain, self.limit, out
        )
        if is_complex and (self.frequency or self.phase):
            filtering.derotate_samples(out, position, self.frequency, self.phase)
        return out

    def find_outliers(self, samples: Array) -> Array:
        """Return a mask of the `samples` that `apply` replaces by 0."""
        is_outlier: Array = np.abs(samples - np.asarray([self.offset])) > self.limit / self.gain
        return is_outlier
