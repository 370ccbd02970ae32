"""Inner products of long, overlapping rows, in double precision."""

from unsmear.core.arrays import Array
from unsmear.kernels.compile import kernel
from unsmear.kernels.vector import WIDE_LANES, fma, load, reduce_sum

_TILE_LENGTH = 512  # Columns per pass, so that the rows are reused from the cache.


@kernel
def accumulate_inner_products(left: Array, regressor_rows: Array, row_offsets: Array, out: Array) -> None:
    """Accumulate out[i, j] += Σ over n of left[i, n] regressor_rows[row_offsets[j] + n].

    The partial sums s00 to s13 cover a 2 × 4 block of `out`. So `left` needs an even row count and a width that is a
    multiple of `WIDE_LANES`, and len(row_offsets) must be a multiple of 4.
    """
    width = left.shape[1]
    for start in range(0, width, _TILE_LENGTH):
        for j in range(0, len(row_offsets), 4):
            offset0 = row_offsets[j]
            offset1 = row_offsets[j + 1]
            offset2 = row_offsets[j + 2]
            offset3 = row_offsets[j + 3]
            for i in range(0, len(left), 2):
                s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = load(left, 0) * 0
                for n in range(start, min(start + _TILE_LENGTH, width), WIDE_LANES):
                    left0, left1 = load(left, i * width + n), load(left, (i + 1) * width + n)
                    right0 = load(regressor_rows, offset0 + n)
                    right1 = load(regressor_rows, offset1 + n)
                    right2 = load(regressor_rows, offset2 + n)
                    right3 = load(regressor_rows, offset3 + n)
                    s00 = fma(left0, right0, s00)
                    s01 = fma(left0, right1, s01)
                    s02 = fma(left0, right2, s02)
                    s03 = fma(left0, right3, s03)
                    s10 = fma(left1, right0, s10)
                    s11 = fma(left1, right1, s11)
                    s12 = fma(left1, right2, s12)
                    s13 = fma(left1, right3, s13)
                for column, (first_row_sum, second_row_sum) in enumerate(
                    ((s00, s10), (s01, s11), (s02, s12), (s03, s13))
                ):
                    out[i, j + column] += reduce_sum(first_row_sum)
                    out[i + 1, j + column] += reduce_sum(second_row_sum)
