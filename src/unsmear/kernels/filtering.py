"""Input normalization, CFO correction, Volterra regressors and fixed FIR filters, vectorized across time."""

import cmath
import math

import numpy as np

from unsmear.core.arrays import Array
from unsmear.kernels.compile import kernel
from unsmear.kernels.vector import LANES, fma, load, splat, store

UNROLL_LENGTH = 4 * LANES  # Outputs per weight load: four independent accumulators hide the FMA latency.
UNCONJUGATED, CONJUGATED = 1, 2  # How a sample enters a product; 0 means that the factor is absent.
_NCO_RESET_INTERVAL = 64  # Samples between exact evaluations of the phasor, which bound its accumulated rounding error.


@kernel
def normalize_samples(samples: Array, offset: complex, gain: float, limit: float, out: Array) -> None:
    """Compute out = (samples - offset) gain in double precision, or 0 where its magnitude exceeds `limit`."""
    for n in range(len(samples)):
        value = (samples[n] - offset) * gain
        out[n] = value if value.real * value.real + value.imag * value.imag <= limit * limit else 0.0


@kernel
def derotate_samples(samples: Array, position: int, frequency: float, phase: float) -> None:
    """Apply samples[n] *= exp(-2πj (phase + frequency (position + n))). Rounding depends only on position + n."""
    phasor_step = cmath.exp(-2j * math.pi * frequency)
    for start in range(-(position % _NCO_RESET_INTERVAL), len(samples), _NCO_RESET_INTERVAL):
        phasor = cmath.exp(-2j * math.pi * ((phase + frequency * (position + start)) % 1))
        for n in range(start, min(start + _NCO_RESET_INTERVAL, len(samples))):
            if n >= 0:
                samples[n] *= phasor
            phasor *= phasor_step


@kernel
def fill_regressor_rows(
    samples: Array, sps: int, lags: Array, factor_types: Array, count: int, regressor_rows: Array
) -> None:
    """Compute regressor_rows[row, :, n] = Π over j of samples[n sps + lags[row, j]].

    factor_types[row, j] says whether factor j is conjugated or absent. The middle axis holds the real part and, if its
    length is 2, the imaginary part.
    """
    for row in range(len(lags)):
        samples0, samples1, samples2 = samples[lags[row, 0] :], samples[lags[row, 1] :], samples[lags[row, 2] :]
        type0, type1, type2 = factor_types[row, 0], factor_types[row, 1], factor_types[row, 2]
        real, imaginary = regressor_rows[row, 0], regressor_rows[row, -1]
        if sps == 1 and type0 == UNCONJUGATED and not type1:  # Fast path that LLVM vectorizes.
            for n in range(count):
                imaginary[n] = samples0[n].imag
                real[n] = samples0[n].real
            continue
        for n in range(count):
            index = np.uintp(n * sps)  # Unsigned, since a check for a negative index would prevent vectorization.
            value = samples0[index] if type0 == UNCONJUGATED else np.conj(samples0[index])
            if type1:
                value *= samples1[index] if type1 == UNCONJUGATED else np.conj(samples1[index])
            if type2:
                value *= samples2[index] if type2 == UNCONJUGATED else np.conj(samples2[index])
            imaginary[n] = value.imag
            real[n] = value.real


@kernel
def apply_weights(
    regressor_rows: Array, row_offsets: Array, weights: Array, bias: Array, count: int, out: Array, offset: int
) -> None:
    """Compute out[row, offset + n] = bias[row] + Σ over f of weights[row, f] regressor_rows[row_offsets[f] + n].

    `count` is rounded up to a multiple of `UNROLL_LENGTH`.
    """
    for row in range(len(weights)):
        for n in range(0, count, UNROLL_LENGTH):
            sum0 = sum1 = sum2 = sum3 = splat(bias[row])
            for f in range(len(row_offsets)):
                weight, source_offset = splat(weights[row, f]), row_offsets[f] + n
                sum0 = fma(weight, load(regressor_rows, source_offset), sum0)
                sum1 = fma(weight, load(regressor_rows, source_offset + LANES), sum1)
                sum2 = fma(weight, load(regressor_rows, source_offset + 2 * LANES), sum2)
                sum3 = fma(weight, load(regressor_rows, source_offset + 3 * LANES), sum3)
            target_offset = row * out.shape[1] + offset + n
            store(out, target_offset, sum0)
            store(out, target_offset + LANES, sum1)
            store(out, target_offset + 2 * LANES, sum2)
            store(out, target_offset + 3 * LANES, sum3)


@kernel
def apply_filter(
    samples: Array,
    sps: int,
    lags: Array,
    factor_types: Array,
    span: int,
    regressor_rows: Array,
    row_offsets: Array,
    weights: Array,
    bias: Array,
    count: int,
    out: Array,
) -> None:
    """Compute out[row, n] = bias[row] + Σ weights[row, f] (regressor f of symbol n), one tile at a time."""
    tile_length = regressor_rows.shape[2] - span  # Small enough to stay in the cache.
    for start in range(0, count, tile_length):
        output_count = min(tile_length, count - start)
        fill_regressor_rows(samples[start * sps :], sps, lags, factor_types, output_count + span, regressor_rows)
        apply_weights(regressor_rows, row_offsets, weights, bias, output_count, out, start)
