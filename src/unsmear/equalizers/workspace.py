"""The scratch arrays of the filter kernels, laid out for one set of regressors."""

from functools import cached_property

import numpy as np

from unsmear.core.arrays import Array
from unsmear.detectors.slicer import Slicer
from unsmear.kernels import adaptation
from unsmear.kernels.filtering import UNROLL_LENGTH
from unsmear.kernels.lock_detector import SEGMENT_LENGTH
from unsmear.kernels.updates import UPDATE_DELAY
from unsmear.kernels.vector import LANES, WIDE_LANES, allocate_aligned_zeros, round_up_size
from unsmear.models.regressors import Regressors

_TILE_LENGTH = 1024  # Symbols whose regressor rows are computed at once: few enough to stay in the cache.
# By degree. Products are numerous and heavy-tailed, and at full scale they would dominate the gradient.
_REGRESSOR_SCALES = np.array([0, 1, 1 / 2, 1 / 8])
# Elements. At a multiple of this stride, P's columns share a few cache sets, and RLS takes up to ten times as long.
_CRITICAL_STRIDE = 64
_RLS_VECTOR_COUNT = 4  # Scratch vectors that the RLS kernel unpacks.


class Workspace:
    """Buffers documented in `kernels.adaptation` and `kernels.updates`. Not thread-safe."""

    def __init__(
        self, features: Regressors, feedback: int, slicer: Slicer, adapts_constant: bool, is_textbook: bool
    ) -> None:
        self.features, self._feedback, self.slicer = features, feedback, slicer
        lags, kinds, row_indices, shifts = features.layout
        part_count, span = slicer.component_count, int(shifts.max())
        width = round_up_size(span + _TILE_LENGTH + UNROLL_LENGTH) + LANES
        # The rows: padding for negative offsets, the regressors, ones, and zeros.
        rows = allocate_aligned_zeros(1 + len(lags) + 2, part_count, width)
        rows[-2, 0] = adapts_constant
        starts = np.full(round_up_size(len(features) + 1), (len(rows) - 1) * part_count * width + LANES)
        starts[: len(features)] = (1 + row_indices) * part_count * width + shifts
        starts[len(features)] -= part_count * width
        addresses = starts + width * np.arange(part_count)[:, None]
        computed, flat = rows[1:-2], rows.reshape(-1)
        self.layout: adaptation.RegressorLayout = features.sps, lags, kinds, span, computed, flat, addresses
        self.regressor_scales = np.ones(len(starts), np.float32)
        self.regressor_scales[: len(features)] = 1 if is_textbook else _REGRESSOR_SCALES[features.degrees]
        self.frozen_filter: adaptation.FixedFilter = (
            allocate_aligned_zeros(part_count, part_count * len(features)),
            addresses[:, : len(features)].flatten(),
            allocate_aligned_zeros(part_count),
            np.zeros(feedback, slicer.dtype),
            allocate_aligned_zeros(part_count, feedback + SEGMENT_LENGTH + LANES),
            allocate_aligned_zeros(_TILE_LENGTH),
        )

    @cached_property
    def gradient_buffers(self) -> tuple[Array, ...]:
        part_count, width = self.slicer.component_count, len(self.regressor_scales)
        tile = allocate_aligned_zeros(part_count, LANES, LANES)
        rows = allocate_aligned_zeros(SEGMENT_LENGTH + 2 * (UPDATE_DELAY + 1), part_count, width)
        inner_products = allocate_aligned_zeros((UPDATE_DELAY + 1) * 2 * SEGMENT_LENGTH)
        weights = allocate_aligned_zeros(part_count, width)
        return tile, rows, inner_products, weights, np.zeros(self._feedback, self.slicer.dtype), self.regressor_scales

    def clear_diverged_weights(self) -> bool:
        """Zero the LMS kernel's copy of the weights if it is not finite, and return whether it was not.

        The kernel rolls back diverged weights, but never rewrites this copy's SIMD padding, which enters every output.
        """
        _, _, _, weights, _, _ = self.gradient_buffers
        if has_diverged := not np.isfinite(weights).all():
            weights[:] = 0
        return has_diverged

    @cached_property
    def rls_buffers(self) -> tuple[Array, ...]:
        part_count, width = (
            self.slicer.component_count,
            round_up_size(len(self.features) + 1 + self._feedback, WIDE_LANES),
        )
        if width % _CRITICAL_STRIDE == 0:
            width += WIDE_LANES
        vectors = (allocate_aligned_zeros(part_count, width, dtype=float) for _ in range(_RLS_VECTOR_COUNT))
        return allocate_aligned_zeros(part_count, width, width, dtype=float), *vectors
