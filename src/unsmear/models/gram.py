"""Fast computation of the Gram matrix of regressors that are mostly time shifts of each other."""

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.products import accumulate_inner_products
from unsmear.kernels.vector import WIDE_LANES, allocate_aligned, round_up_size
from unsmear.models.least_squares import compute_gram
from unsmear.models.regressors import Regressors
from unsmear.stream.buffer import StreamBuffer

_TILE_LENGTH = 4096  # Symbols per kernel call, so that its operands stay in cache.
_BLOCK_LENGTH = 2**18  # Symbols whose regressor rows are in memory at once.
_KERNEL_COLUMNS = 4  # `accumulate_inner_products` computes this many columns, of two rows, at a time.


def compute_regressor_gram(
    regressors: Regressors, samples: Array, extra_columns: list[tuple[Array, int]], mask: Array
) -> Array:
    """Return the Gram matrix of `regressors`, a constant, and values[n - lag] for each of `extra_columns`.

    The sums are over the symbols n in `mask`. Shifting two columns by one symbol changes their inner product only at
    the ends of each run of `mask`. So one row per regressor row is computed in full, and the rest recursively:
    O(N F), not O(N F²).
    """
    starts = range(0, len(mask) - int(mask[::-1].argmax()), _BLOCK_LENGTH)
    return np.asarray(
        sum(
            _compute_block_gram(start, regressors, samples, extra_columns, mask[start:][:_BLOCK_LENGTH])
            for start in starts
        )
    )


def _compute_block_gram(
    start: int, regressors: Regressors, samples: Array, extra_columns: list[tuple[Array, int]], mask: Array
) -> Array:
    """Return the Gram matrix of one block, whose `mask` begins at symbol `start`."""
    length = len(mask) - int(mask[::-1].argmax())
    mask, margin = mask[:length], 1 + max(lag for _, lag in extra_columns)
    regressor_rows, offsets = regressors.compute_double_rows(samples, start - 1, length + 1)
    sequences = {id(values): StreamBuffer(values).read(start - margin, start + length) for values, _ in extra_columns}
    segments = [regressor_rows, np.ones(margin + length), *sequences.values(), np.zeros(WIDE_LANES)]
    data, (bias_offset, *sequence_offsets, _) = (
        np.concatenate(segments),
        np.cumsum([len(segment) for segment in segments[:-1]]) + margin,
    )
    offset_by_id = dict(zip(sequences, sequence_offsets, strict=True))
    offsets = np.concatenate(
        [offsets + 1, [bias_offset], [offset_by_id[id(values)] - lag for values, lag in extra_columns]]
    )

    # A column is "shifted" if another column, its predecessor, is the same sequence one symbol earlier.
    column_by_offset = {int(offset): column for column, offset in enumerate(offsets)}
    predecessors = np.array([column_by_offset.get(int(offset) - 1, -1) for offset in offsets])
    direct, shifted = np.flatnonzero(predecessors < 0), np.flatnonzero(predecessors >= 0)
    gram = np.zeros((len(offsets),) * 2, data.dtype)
    direct_rows = _compute_inner_products(data, offsets[direct], offsets, mask)
    gram[direct], gram[:, direct] = direct_rows, direct_rows.conj().T

    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    removed, added = (data[np.add.outer(bounds - 1, offsets[shifted])] for bounds in (edges[::2], edges[1::2]))
    correction, sources = compute_gram(added) - compute_gram(removed), predecessors[shifted]
    for row in np.argsort(offsets[shifted]):
        gram[shifted[row]][shifted] = gram[sources[row]][sources] + correction[row]
    return gram


def _compute_inner_products(data: Array, row_offsets: Array, column_offsets: Array, mask: Array) -> Array:
    """Return G[i, j] = Σ over n in `mask` of conj(data[row_offsets[i] + n]) data[column_offsets[j] + n]."""
    if is_complex := np.iscomplexobj(data):
        row_offsets, column_offsets = (
            np.concatenate([offsets, offsets + len(data)]) for offsets in (row_offsets, column_offsets)
        )
        data = np.concatenate([data.real, data.imag])
    padded_offsets = np.pad(column_offsets, (0, -len(column_offsets) % _KERNEL_COLUMNS))
    sums = np.zeros((round_up_size(len(row_offsets), 2), len(padded_offsets)))
    for start in range(0, len(mask), _TILE_LENGTH):
        if (tile_mask := mask[start : start + _TILE_LENGTH].astype(float)).any():
            masked_rows = allocate_aligned(len(sums), round_up_size(len(tile_mask), WIDE_LANES), dtype=float)
            masked_rows[:, len(tile_mask) :] = masked_rows[len(row_offsets) :] = 0
            for row, offset in zip(masked_rows, row_offsets + start, strict=False):
                np.multiply(data[offset : offset + len(tile_mask)], tile_mask, out=row[: len(tile_mask)])
            accumulate_inner_products(masked_rows, data, padded_offsets + start, sums)
    sums = sums[: len(row_offsets), : len(column_offsets)]
    if not is_complex:
        return sums
    # Each part of the rows, times the (real, imaginary) parts of the columns.
    real, imaginary = (np.hsplit(half, 2) for half in np.vsplit(sums, 2))
    return np.asarray(real[0] + imaginary[1] + 1j * (real[1] - imaginary[0]))
