"""Regressors of the samples around a symbol (delayed samples and Volterra products), and FIR filters on them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.invariants import require_array, require_valid
from unsmear.dsp.numerics import EPSILON
from unsmear.kernels import filtering
from unsmear.kernels.vector import allocate_aligned, round_up_size
from unsmear.modulation.constellation import Constellation
from unsmear.stream.buffer import StreamBuffer
from unsmear.stream.normalization import Normalization

MAX_DEGREE = 3  # Factors in a Volterra product: the kernels and the saved format have this many columns.
_TILE_LENGTH = 1024  # Symbols filtered at a time, so that the regressor rows stay in cache.
_MAX_LAG = 2**15  # Symbols. Far above any fitted lag: it bounds the allocations that a loaded file can cause.
_MAX_SCRATCH_SIZE = 2**25  # Array elements, for the same purpose.


def count_sample_parts(constellation: Constellation, samples: Array) -> int:
    """Return `Regressors.part_count` for `samples`: 2 if they are complex and `constellation` is real, else 1."""
    return 2 if np.iscomplexobj(samples) and not constellation.is_complex else 1


@dataclass(frozen=True)
class Regressors:
    """Regressor f of symbol n is the product over j of y[n sps + lags[f, j]], for up to three factors.

    `factor_types[f, j]` is 1 for an unconjugated factor, 2 for a conjugated one and 0 for none. Regressors that differ
    only by a whole number of symbols are shifts of one *regressor row*, which is computed once.

    With `part_count` = 2, y is the interleaved real and imaginary parts of complex samples, and `sps` counts both.
    That is the widely linear form, which a real constellation on a complex channel requires.
    """

    sps: int
    lags: Array
    factor_types: Array
    part_count: int = 1

    @classmethod
    def from_products(
        cls, sps: int, base_lags: Array, offsets: tuple[int, ...] = (0,), conjugate_count: int = 0
    ) -> Regressors:
        """Return Π y[lag + offset] over `offsets` for each of `base_lags`, conjugating the last `conjugate_count`."""
        unused_count = MAX_DEGREE - len(offsets)
        factor_types = (
            [filtering.UNCONJUGATED] * (len(offsets) - conjugate_count)
            + [filtering.CONJUGATED] * conjugate_count
            + [0] * unused_count
        )
        lags = np.add.outer(base_lags, [*offsets, *[offsets[0]] * unused_count]).astype(np.int64)
        return cls(sps, lags, np.tile(np.array(factor_types, np.int64), (len(lags), 1)))

    @classmethod
    def from_lags(cls, constellation: Constellation, sps: int, samples: Array, lags: Array) -> Regressors:
        """Return the linear regressors at `lags`, in widely linear form if `constellation` and `samples` require it."""
        part_count = count_sample_parts(constellation, samples)
        return replace(
            cls.from_products(sps * part_count, np.add.outer(lags * part_count, np.arange(part_count)).ravel()),
            part_count=part_count,
        )

    @classmethod
    def from_groups(cls, groups: list[Regressors], part_count: int = 1) -> Regressors:
        """Return the concatenation of `groups`."""
        return cls(
            groups[0].sps, np.vstack([g.lags for g in groups]), np.vstack([g.factor_types for g in groups]), part_count
        )

    def check_saved(self) -> None:
        """Raise `InputError` unless the loaded fields satisfy the kernels' assumptions."""
        require_valid(
            self.part_count in (1, 2) and 0 < self.sps < _MAX_LAG and not self.sps % self.part_count, "tap spacing"
        )
        require_array(self.lags, "regressor lags", (None, MAX_DEGREE), "q", -_MAX_LAG * self.sps, _MAX_LAG * self.sps)
        require_array(self.factor_types, "regressor factor types", self.lags.shape, "q", 0, filtering.CONJUGATED)
        require_valid(len(self) and self.factor_types[:, 0].all(), "regressor factor types")
        row_length = self.extent[1] - self.extent[0] + _TILE_LENGTH
        require_valid(max(len(self.layout[0]), self.sps) * row_length <= _MAX_SCRATCH_SIZE, "regressor lags")

    def __len__(self) -> int:
        return len(self.lags)

    def subset(self, indices: Array) -> Regressors:
        """Return the regressors at `indices`."""
        return replace(self, lags=self.lags[indices], factor_types=self.factor_types[indices])

    @property
    def degrees(self) -> Array:
        """The number of factors in each regressor."""
        degrees: Array = np.count_nonzero(self.factor_types, axis=1)
        return degrees

    @property
    def has_products(self) -> bool:
        return bool(self.factor_types[:, 1].any())

    @property
    def tap_count(self) -> int:
        """The number of first-degree regressors. The two parts of a sample count as one."""
        return int(np.count_nonzero(self.degrees == 1)) // self.part_count

    @property
    def symbol_period(self) -> int:
        """Samples per symbol. The two parts of a sample count as one."""
        return self.sps // self.part_count

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The minimum and maximum lag, both inclusive, in symbol periods."""
        return int(self.lags.min()) // self.sps, int(self.lags.max()) // self.sps

    @cached_property
    def layout(self) -> tuple[Array, Array, Array, Array]:
        """The rows' lags and factor types; each regressor's row index, and its shift in symbols from `extent[0]`."""
        shifts = self.lags.min(axis=1) // self.sps
        keys = np.hstack([self.lags - shifts[:, None] * self.sps, self.factor_types])
        rows, row_indices = np.unique(keys, axis=0, return_inverse=True)
        return rows[:, :MAX_DEGREE].copy(), rows[:, MAX_DEGREE:].copy(), row_indices.ravel(), shifts - self.extent[0]

    def read_window(self, samples: StreamBuffer, scale: Normalization, first_symbol: int, symbol_count: int) -> Array:
        """Return the normalized samples for `symbol_count` symbols from `first_symbol`; zero outside the stream."""
        lags, _, _, shifts = self.layout
        period = self.symbol_period
        start = (first_symbol + self.extent[0]) * period
        stop = start + (symbol_count - 1 + int(shifts.max())) * period + int(lags.max()) // self.part_count + 1
        data_start, data_stop = min(max(start, 0), stop), max(min(stop, samples.end), start)
        window = np.empty(stop - start, np.complex64 if samples.data.dtype.kind == "c" else np.float32)
        window[: data_start - start] = window[data_stop - start :] = 0
        if data_start < data_stop:
            scale.apply(samples.read(data_start, data_stop), window[data_start - start : data_stop - start], data_start)
        return window.view(np.float32) if self.part_count == 2 else window

    def compute_rows(
        self, window: Array, symbol_count: int, extra_rows: int = 0, extra_columns: int = 0
    ) -> tuple[Array, Array]:
        """Return the float32 regressor rows, and each real input's flat offset: real parts, then any imaginary parts.

        `extra_rows` more rows, and more than `extra_columns` columns after the last symbol, are zero.
        """
        lags, factor_types, row_indices, shifts = self.layout
        part_count, length = 2 if np.iscomplexobj(window) else 1, symbol_count + int(shifts.max())
        rows = np.zeros(
            (len(lags) * part_count + extra_rows, length + extra_columns + filtering.UNROLL_LENGTH), np.float32
        )
        rows_by_part = rows[: len(lags) * part_count].reshape(len(lags), part_count, -1)
        filtering.fill_regressor_rows(window, self.sps, lags, factor_types, length, rows_by_part)
        return rows, ((row_indices * part_count + np.arange(part_count)[:, None]) * rows.shape[1] + shifts).ravel()

    def compute_double_rows(self, samples: Array, start: int, symbol_count: int) -> tuple[Array, Array]:
        """Return flat double-precision rows and offsets: regressor f of symbol n is rows[offsets[f] + n - start]."""
        lags, factor_types, row_indices, shifts = self.layout
        window = self.read_window(StreamBuffer(samples), Normalization(), start, symbol_count)
        length, is_complex = symbol_count + int(shifts.max()), np.iscomplexobj(window)
        rows = np.empty((len(lags), 1 + is_complex, length), np.float32)
        filtering.fill_regressor_rows(window, self.sps, lags, factor_types, length, rows)
        real_rows = rows[:, 0].astype(np.float64)
        return (real_rows + 1j * rows[:, 1] if is_complex else real_rows).ravel(), row_indices * length + shifts

    def build_design_matrix(self, samples: Array, positions: Array) -> Array:
        """Return the double-precision design matrix, with a row for each of the ascending symbol `positions`."""
        rows, offsets = self.compute_double_rows(samples, 0, int(positions[-1]) + 1)
        design: Array = rows[offsets + positions[:, None]]
        return design


@dataclass(frozen=True)
class Filter:
    """z[n] = `bias` + `weights` @ (the F regressors `features` of symbol n), with d outputs: `weights` is (d, F)."""

    features: Regressors
    weights: Array
    bias: Array

    @classmethod
    def from_sample_lags(cls, sps: int, lags: Array, is_complex: bool) -> Filter:
        """Return the identity filter, whose outputs are the samples at `lags`."""
        identity = np.eye(len(lags), dtype=complex if is_complex else float)
        return cls(Regressors.from_products(sps, lags), identity, np.zeros(len(lags), identity.dtype))

    def check_saved(self) -> None:
        """Raise `InputError` unless the loaded fields satisfy the kernels' assumptions."""
        require_array(self.weights, "filter weights", (None, len(self.features)), "dD")
        require_array(self.bias, "filter bias", (len(self.weights),), self.weights.dtype.char)
        require_valid(len(self.weights), "filter size")

    def validate_input_format(self, sps: int, is_complex: bool) -> None:
        """Raise `InputError` unless this loaded filter takes samples with this `sps` and `is_complex`."""
        part_count = self.features.part_count
        require_valid(self.features.sps == sps * part_count and (is_complex or part_count == 1), "tap spacing")
        require_valid(np.iscomplexobj(self.weights) == (is_complex and part_count == 1), "dtype of filter weights")

    def advance_output(self, shift: int) -> Filter:
        """Return the filter whose output n is this filter's output n + `shift`."""
        return replace(self, features=replace(self.features, lags=self.features.lags + shift * self.features.sps))

    @property
    def coordinate_count(self) -> int:
        """Real values per output vector."""
        return len(self.weights) * (2 if np.iscomplexobj(self.weights) else 1)

    @property
    def real_weights(self) -> Array:
        """A row for each real output coordinate, and a column for each real input of `Regressors.compute_rows`."""
        weights = self.weights
        if not np.iscomplexobj(weights):
            return weights
        real, imaginary = np.hstack([weights.real, -weights.imag]), np.hstack([weights.imag, weights.real])
        return np.stack([real, imaginary], axis=1).reshape(self.coordinate_count, -1)

    def compute_unnormalized_taps(self, scale: Normalization) -> tuple[Array, int, complex]:
        """Return the linear part of the first output, in the units of the raw samples: taps, max_lag and offset.

        Output n is offset + Σ taps[i] samples[n sps + max_lag - i], or its real part in the widely linear form.
        """
        regressors, part_count = self.features, self.features.part_count
        is_linear = (regressors.degrees == 1) & (regressors.factor_types[:, 0] == filtering.UNCONJUGATED)
        lags, weights = regressors.lags[is_linear, 0], self.weights[0, is_linear] * scale.gain
        max_lag = int(lags.max()) // part_count
        taps = np.zeros(max_lag - int(lags.min()) // part_count + 1, complex if part_count == 2 else weights.dtype)
        np.add.at(taps, max_lag - lags // part_count, weights * (-1j) ** (lags % 2) if part_count == 2 else weights)
        offset = (self.bias[0] - taps.sum() * scale.offset).item()
        if scale.phase:
            taps = taps * np.exp(-2j * np.pi * scale.phase)
        return taps, max_lag, offset.real if part_count == 2 else offset

    @cached_property
    def _kernel_arguments(self) -> tuple[int, Array, Array, Array]:
        """The maximum shift, the inputs' offsets in a tile, and the real float32 weights and bias."""
        _, _, row_indices, shifts = self.features.layout
        max_shift, weights = int(shifts.max()), self.real_weights
        if np.iscomplexobj(self.weights):
            row_indices, shifts = np.concatenate([2 * row_indices, 2 * row_indices + 1]), np.tile(shifts, 2)
        bias = np.ascontiguousarray(self.bias).view(np.float64)
        offsets = row_indices * (_TILE_LENGTH + max_shift) + shifts
        return max_shift, offsets, weights.astype(np.float32, order="C"), bias.astype(np.float32)

    def write_outputs(self, window: Array, count: int, out: Array) -> None:
        """Write `count` outputs to `out`: a row per real coordinate, padded to a multiple of `UNROLL_LENGTH`."""
        lags, factor_types, _, _ = self.features.layout
        max_shift, offsets, weights, bias = self._kernel_arguments
        scratch = allocate_aligned(len(lags), 2 if np.iscomplexobj(window) else 1, _TILE_LENGTH + max_shift)
        filtering.apply_filter(
            window, self.features.sps, lags, factor_types, max_shift, scratch, offsets, weights, bias, count, out
        )

    def read_outputs(self, samples: StreamBuffer, scale: Normalization, start: int, count: int) -> Array:
        """Return the (`count`, d) outputs from symbol `start` on."""
        rows = allocate_aligned(self.coordinate_count, round_up_size(count, filtering.UNROLL_LENGTH))
        if count:
            self.write_outputs(self.features.read_window(samples, scale, start, count), count, rows)
        outputs = np.ascontiguousarray(rows[:, :count].T)
        return outputs.view(np.complex64) if np.iscomplexobj(self.weights) else outputs

    def compute_outputs(self, normalized_samples: Array, count: int) -> Array:
        """Return the first (`count`, d) outputs for a block of `normalized_samples`."""
        return self.read_outputs(StreamBuffer(normalized_samples), Normalization(), 0, count)

    def compute_missing_fraction(self, start: int, count: int, sample_count: int) -> Array | None:
        """Return each output's fraction of tap energy on samples outside range(`sample_count`); None if all are 0."""
        (min_lag, max_lag), sps = self.features.extent, self.features.sps
        stop = sample_count * self.features.part_count
        if start + min_lag >= 0 and (start + count + max_lag) * sps <= stop:
            return None
        positions = np.arange(start, start + count) * sps
        is_edge = (positions + min_lag * sps < 0) | (positions + (max_lag + 1) * sps > stop)
        lags, edge_positions = self.features.lags, positions[is_edge, None]
        energy = (np.abs(self.weights) ** 2).sum(axis=0) + EPSILON
        is_present = (edge_positions + lags.min(axis=1) >= 0) & (edge_positions + lags.max(axis=1) < stop)
        fraction = np.zeros(count)
        fraction[is_edge] = np.where(
            is_present.any(axis=1), np.minimum((~is_present * energy).sum(axis=1) / energy.sum(), 1), 1
        )
        return fraction
