"""SIMD vectors for use inside kernels: 16 float32 lanes, or 8 float64 lanes that support arithmetic only.

LLVM maps a vector to one AVX-512 register, two AVX2 registers or four NEON registers. A scalar passed in place of a
vector is broadcast to all lanes. Array indices are flat and are not bounds-checked.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types import containers
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, models, register_model

from unsmear.core.arrays import Array

LANES = 16  # float32 values in 512 bits.
WIDE_LANES = 8  # float64 values in 512 bits.
_CACHE_LINE_BYTES = 64  # Also the size of one vector.
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # IEEE 754 float32.
type Vector = Any

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)


def round_up_size(size: int, multiple: int = LANES) -> int:
    return size + -size % multiple


def allocate_aligned(*shape: int, dtype: type = np.float32) -> Array:
    """Return an uninitialized array aligned to a cache line, so that no vector load crosses two."""
    size = math.prod(shape)
    padded: Array = np.empty(size + LANES, dtype)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(padded.data)) % _CACHE_LINE_BYTES // padded.itemsize
    return padded[offset : offset + size].reshape(shape)


def allocate_aligned_zeros(*shape: int, dtype: type = np.float32) -> Array:
    scratch = allocate_aligned(*shape, dtype=dtype)
    scratch[...] = 0
    return scratch


class _VectorType(types.Type):
    pass


_VECTOR, _WIDE_VECTOR = _VectorType("float32x16"), _VectorType("float64x8")
_ELEMENT_TYPES = {_VECTOR: types.float32, _WIDE_VECTOR: types.float64}
_LLVM_TYPES = {_VECTOR: _FLOATS, _WIDE_VECTOR: ir.VectorType(ir.DoubleType(), WIDE_LANES)}
register_model(_VectorType)(
    lambda manager, value_type: models.PrimitiveModel(manager, value_type, _LLVM_TYPES[value_type])
)


def _resolve_vector_type(argument_types: Any) -> Any:
    return _WIDE_VECTOR if _WIDE_VECTOR in argument_types else _VECTOR


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: Any) -> Any:
    if value_type == vector_type:
        return value
    element = context.cast(builder, value, value_type, _ELEMENT_TYPES[vector_type])
    single = builder.insert_element(_LLVM_TYPES[vector_type](None), element, _INT(0))
    return _emit_shuffle(builder, single, single, [0] * single.type.count)


def _make_lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type, pairs = _resolve_vector_type(signature.args), zip(arguments, signature.args, strict=True)
        return emit(builder, *(_emit_broadcast(context, builder, *pair, vector_type) for pair in pairs))

    return generate_code


def _define_lanewise(
    emit: Callable[..., Any], get_return_type: Callable[[Any], Any] = lambda vector_type: vector_type
) -> Any:
    """Return a Numba intrinsic for `emit(builder, *vectors)`, which emits LLVM instructions."""

    def resolve_signature(*argument_types: Any) -> Any:
        return get_return_type(_resolve_vector_type(argument_types))(*argument_types), _make_lowering(emit)

    definitions_by_arity = [
        lambda typing_context, a: resolve_signature(a),
        lambda typing_context, a, b: resolve_signature(a, b),
        lambda typing_context, a, b, c: resolve_signature(a, b, c),
        lambda typing_context, a, b, c, d: resolve_signature(a, b, c, d),
    ]
    return intrinsic(definitions_by_arity[emit.__code__.co_argcount - 2])


class _ArithmeticTemplate(templates.AbstractTemplate):  # type: ignore[misc]
    def generic(self, argument_types: Any, keywords: Any) -> Any:
        return (
            _resolve_vector_type(argument_types)(*argument_types)
            if _resolve_vector_type(argument_types) in argument_types
            else None
        )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, "i" + _name)):
        templates.infer_global(_operator)(_ArithmeticTemplate)
        for _argument_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(_operator, *_argument_types)(_make_lowering(getattr(ir.IRBuilder, _instruction)))


def _emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    value_type = ir.FunctionType(a.type, [a.type] * 3)
    name = f"llvm.fmuladd.v{a.type.count}{a.type.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), [a, b, c])


def _emit_select_less(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), if_true, if_false)


def _emit_has_positive_lane(builder: Any, a: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered(">", a, _FLOATS(None)), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


def _emit_count_less(builder: Any, a: Any, b: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(LANES))
    return builder.zext(builder.ctpop(mask), ir.IntType(64))


def _split_halves(builder: Any, a: Any) -> list[Any]:
    half = a.type.count // 2
    return [_emit_shuffle(builder, a, a, list(range(start, start + half))) for start in (0, half)]


def _emit_reduction(builder: Any, a: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while a.type.count > 1:
        a = combine(*_split_halves(builder, a))
    return builder.extract_element(a, _INT(0))


def _define_reduce_sum_pair(typing_context: Any, a: Any, b: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = arguments[0].type.count
        lanes = [lane if lane % 2 == 0 else count + lane - 1 for lane in range(count)]  # a0, b0, a2, b2, ...
        pair_sums = builder.fadd(
            *(_emit_shuffle(builder, arguments[0], arguments[1], [n + parity for n in lanes]) for parity in (0, 1))
        )
        while pair_sums.type.count > 2:
            pair_sums = builder.fadd(*_split_halves(builder, pair_sums))
        sums = [builder.extract_element(pair_sums, _INT(n)) for n in (0, 1)]
        return context.make_tuple(builder, signature.return_type, sums)

    return containers.UniTuple(_ELEMENT_TYPES[a], 2)(a, b), generate_code


def _emit_scale_by_low_bits(builder: Any, a: Any, b: Any) -> Any:
    exponent = builder.shl(builder.bitcast(b, _INTS), _INTS([_MANTISSA_BITS] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(a, _INTS), exponent), _FLOATS)


def _emit_exponent(builder: Any, a: Any) -> Any:
    biased = builder.lshr(builder.bitcast(a, _INTS), _INTS([_MANTISSA_BITS] * LANES))
    return builder.sitofp(builder.sub(biased, _INTS([_EXPONENT_BIAS] * LANES)), _FLOATS)


splat = _define_lanewise(lambda builder, a: a)
fma = _define_lanewise(_emit_fma)  # a * b + c
select_less = _define_lanewise(_emit_select_less)  # select_less(a, b, x, y): x where a < b, else y
minimum = _define_lanewise(lambda builder, a, b: _emit_select_less(builder, a, b, a, b))
maximum = _define_lanewise(lambda builder, a, b: _emit_select_less(builder, b, a, a, b))
has_positive_lane = _define_lanewise(_emit_has_positive_lane, lambda vector_type: types.boolean)
count_less = _define_lanewise(_emit_count_less, lambda vector_type: types.uint64)  # The number of lanes where a < b
reduce_sum = _define_lanewise(lambda builder, a: _emit_reduction(builder, a, builder.fadd), _ELEMENT_TYPES.get)
reduce_sum_pair = intrinsic(_define_reduce_sum_pair)  # Two horizontal sums for little more than the cost of one
reduce_max = _define_lanewise(
    lambda builder, a: _emit_reduction(builder, a, lambda b, c: _emit_select_less(builder, c, b, b, c)),
    _ELEMENT_TYPES.get,
)
extract_exponent = _define_lanewise(_emit_exponent)  # floor(log2 a), for a > 0
scale_by_low_bits = _define_lanewise(_emit_scale_by_low_bits)  # a * 2^n, where n is the integer in b's lowest bits
# Each lane takes the value of the lane below (above) it; the first (last) lane is unchanged.
shift_lanes_up = _define_lanewise(lambda builder, a: _emit_shuffle(builder, a, a, [0, *range(LANES - 1)]))
shift_lanes_down = _define_lanewise(lambda builder, a: _emit_shuffle(builder, a, a, [*range(1, LANES), LANES - 1]))


def _get_vector_type(array: Any) -> Any:
    if array.dtype not in _ELEMENT_TYPES.values() or array.layout != "C":
        raise TypeError(f"array must be a C-contiguous float32 or float64 array, not {array}")
    return _WIDE_VECTOR if array.dtype == types.float64 else _VECTOR


def _emit_address(context: Any, builder: Any, value_type: Any, array: Any, index: Any) -> Any:
    element = builder.gep(context.make_array(value_type)(context, builder, array).data, [index])
    return builder.bitcast(element, _LLVM_TYPES[_get_vector_type(value_type)].as_pointer())


def _define_load(typing_context: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _emit_address(context, builder, array, *arguments), align=4, typ=_LLVM_TYPES[_get_vector_type(array)]
        )

    return _get_vector_type(array)(array, types.intp), generate_code


def _define_store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target = _emit_address(context, builder, array, *arguments[:2])
        builder.store(_emit_broadcast(context, builder, arguments[2], value, _get_vector_type(array)), target, align=4)

    return types.void(array, types.intp, value), generate_code


def _define_transpose(
    typing_context: Any, source: Any, start: Any, stride: Any, target: Any, target_start: Any, target_stride: Any
) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def emit_addresses(value_type: Any, array: Any, row_start: Any, row_stride: Any) -> list[Any]:
            indices = (builder.add(row_start, builder.mul(row_stride, row_stride.type(row))) for row in range(LANES))
            return [_emit_address(context, builder, value_type, array, index) for index in indices]

        rows = [builder.load(address, align=4, typ=_FLOATS) for address in emit_addresses(source, *arguments[:3])]
        interleavings = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, LANES // 2)]
        for _ in range(4):  # Four perfect shuffles exchange the row and lane indices.
            rows = [
                _emit_shuffle(builder, rows[row], rows[row + 8], lanes) for row in range(8) for lanes in interleavings
            ]
        for row, address in zip(rows, emit_addresses(target, *arguments[3:]), strict=True):
            builder.store(row, address, align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), generate_code


load = intrinsic(_define_load)  # load(array, index)
store = intrinsic(_define_store)  # store(array, index, value)
# transpose(source, start, stride, target, target_start, target_stride) copies a transposed 16 × 16 tile.
transpose = intrinsic(_define_transpose)
