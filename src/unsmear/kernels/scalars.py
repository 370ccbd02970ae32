"""Scalar arithmetic that is generic over real and complex types, so that one kernel serves both at full speed."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from unsmear.kernels.compile import inline_kernel

type Number = Any

ZERO, ONE = np.float32(0), np.float32(1)  # A Python float would promote float32 operands to float64.


def _define_make_scalar(typing_context: Any, like: Any, real: Any, imaginary: Any) -> Any:
    scalar_type = getattr(like, "dtype", like)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not isinstance(scalar_type, types.Complex):
            return context.cast(builder, arguments[1], real, scalar_type)
        number = context.make_complex(builder, scalar_type)
        number.real = context.cast(builder, arguments[1], real, scalar_type.underlying_float)
        number.imag = context.cast(builder, arguments[2], imaginary, scalar_type.underlying_float)
        return number._getvalue()

    return scalar_type(like, real, imaginary), generate_code


def _define_is_complex(typing_context: Any, like: Any) -> Any:
    result = isinstance(getattr(like, "dtype", like), types.Complex)
    return types.boolean(like), lambda context, *_: context.get_constant(types.boolean, result)


def _define_fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar_type = arguments[0].type
        function = builder.module.declare_intrinsic(
            "llvm.fmuladd", [scalar_type], ir.FunctionType(scalar_type, [scalar_type] * 3)
        )
        return builder.call(function, arguments)

    return c(c, c, c), generate_code


_fma = intrinsic(_define_fma)
make_scalar = intrinsic(
    _define_make_scalar
)  # make_scalar(like, real, imaginary) has the type of `like`, or of its elements.
is_complex = intrinsic(_define_is_complex)  # A compile-time constant, so the other branch is eliminated.


@inline_kernel
def multiply_by_real(z: Number, factor: Number) -> Number:
    """Return `z` times the real `factor`."""
    return make_scalar(z, z.real * factor, z.imag * factor)


@inline_kernel
def multiply_scalars(a: Number, b: Number) -> Number:
    if not is_complex(a):
        return make_scalar(a, a.real * b.real, 0)
    return make_scalar(a, _fma(-a.imag, b.imag, a.real * b.real), _fma(a.imag, b.real, a.real * b.imag))


@inline_kernel
def multiply_add(a: Number, b: Number, c: Number) -> Number:
    """Return a b + c. A complex c is added last, since two chained FMAs have a longer latency than one addition."""
    return multiply_scalars(a, b) + c if is_complex(c) else make_scalar(c, _fma(a.real, b.real, c.real), 0)


@inline_kernel
def compute_power(z: Number) -> Number:
    """Return |z|²."""
    return _fma(z.real, z.real, z.imag * z.imag) if is_complex(z) else z.real * z.real


@inline_kernel
def clip_scalar(x: Number, minimum: Number, maximum: Number) -> Number:
    """Return `x` clipped to the range from `minimum` to `maximum`. NaN becomes `minimum`."""
    x = x if x > minimum else minimum
    return x if x < maximum else maximum
