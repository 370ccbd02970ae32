"""Polynomial approximations of exp2 and log for SIMD vectors."""

import math

import numpy as np

from unsmear.kernels.compile import inline_kernel
from unsmear.kernels.vector import Vector, extract_exponent, fma, scale_by_low_bits

# Adding this to a float32 rounds it to an integer, which is left in the low bits of the mantissa.
ROUNDING_BIAS = np.float32(1.5 * 2**23)


@inline_kernel
def exp2(x: Vector) -> Vector:
    """Return 2^x = 2^n p(x - n) with n = round(x), for |x| < 125. The relative error is below 4e-6."""
    rounded = x + ROUNDING_BIAS
    fraction = x - (rounded - ROUNDING_BIAS)
    polynomial = fma(
        fma(fma(fma(0.00960041, fraction, 0.05591698), fraction, 0.24023719), fraction, 0.69312198), fraction, 1.0
    )
    return scale_by_low_bits(polynomial, rounded)


@inline_kernel
def log(x: Vector) -> Vector:
    """Return ln x = n ln 2 + 2 atanh(s), with x = 2^n m and s = (m - 1) / (m + 1), for normal x > 0."""
    n = extract_exponent(x * math.sqrt(2.0))
    m = scale_by_low_bits(x, ROUNDING_BIAS - n)
    s = (m - 1.0) / (m + 1.0)
    square = s * s
    return fma(n, math.log(2.0), s * fma(fma(fma(2 / 7, square, 2 / 5), square, 2 / 3), square, 2.0))
