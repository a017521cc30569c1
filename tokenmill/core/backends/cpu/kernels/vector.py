"""Vectors of float32 or int32 as numba values, with operators and lane-wise functions.

A vector has 16, 32 or 64 lanes on every CPU; LLVM splits it over the registers there are.
Scalars are broadcast where they meet a vector. Nothing is reassociated, so a result depends
only on the order written in the kernel.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tokenmill.core.backends.cpu.kernels.codegen import (
    BOOL,
    F32,
    I32,
    Emitter,
    broadcast,
    call,
    call_lanewise,
    emit,
    filled,
    for_each_register,
    shuffle,
    split,
)
from tokenmill.core.backends.cpu.kernels.target import AVX2, AVX512, LANES, NATIVE_LANES

Floats: TypeAlias = Any
Ints: TypeAlias = Any

# Adding this to a float leaves its nearest integer in the low bits.
ROUNDER = 1.5 * 2**23
_MANTISSA_BITS = 23
_ELEMENTS = {types.float32: F32, types.int32: I32, types.boolean: BOOL}


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        self.llvm = ir.VectorType(_ELEMENTS[dtype], lanes)
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _lanewise(arguments: Sequence[types.Type], body: Emitter, dtype: types.Type = None) -> Any:
    """As `emit`, with every scalar cast and broadcast to the type of the last vector."""
    vectors = [argument for argument in arguments if isinstance(argument, Vector)]
    vector = vectors[-1]

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        operands = []
        for kind, value in zip(arguments, values, strict=True):
            if isinstance(kind, Vector):
                operands.append(value)
            else:
                scalar = context.cast(b, value, kind, vector.dtype)
                operands.append(broadcast(b, scalar, vector.lanes))
        return body(b, *operands)

    result = Vector(dtype or vector.dtype, vector.lanes)
    return result(*arguments), generate


def _less(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    compare = b.fcmp_ordered if x.type.element == F32 else b.icmp_signed
    return compare("<", x, y)


def _instruction(for_floats: Emitter, for_ints: Emitter) -> Emitter:
    def body(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        instruction = for_floats if x.type.element == F32 else for_ints
        return instruction(b, x, y)

    return body


def _define_operator(symbol: Any, body: Emitter, dtype: types.Type = None) -> None:
    @type_callable(symbol)
    def _result_type(_: Any) -> Any:
        def typer(x, y):  # type: ignore[no-untyped-def]  # numba compares bare signatures
            if not isinstance(x, Vector) and not isinstance(y, Vector):
                return None
            signature, _ = _lanewise((x, y), body, dtype)
            return signature.return_type

        return typer

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        _, generate = _lanewise(signature.args, body, dtype)
        return generate(context, b, signature, values)

    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(symbol, *operands)(lower)


_add = _instruction(ir.IRBuilder.fadd, ir.IRBuilder.add)
_subtract = _instruction(ir.IRBuilder.fsub, ir.IRBuilder.sub)
_multiply = _instruction(ir.IRBuilder.fmul, ir.IRBuilder.mul)

_define_operator(operator.add, _add)
_define_operator(operator.iadd, _add)
_define_operator(operator.sub, _subtract)
_define_operator(operator.isub, _subtract)
_define_operator(operator.mul, _multiply)
_define_operator(operator.imul, _multiply)
_define_operator(operator.truediv, _instruction(ir.IRBuilder.fdiv, ir.IRBuilder.sdiv))
_define_operator(operator.mod, _instruction(ir.IRBuilder.frem, ir.IRBuilder.urem))
_define_operator(operator.and_, ir.IRBuilder.and_)
_define_operator(operator.xor, ir.IRBuilder.xor)
_define_operator(operator.or_, ir.IRBuilder.or_)
_define_operator(operator.lshift, ir.IRBuilder.shl)
_define_operator(operator.rshift, ir.IRBuilder.lshr)
_define_operator(operator.lt, _less, types.boolean)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """A vector of floats that all equal `value`."""
    vector = Vector(types.float32, lanes.literal_value)
    return emit(vector, (types.float32, lanes), lambda b, x, _: broadcast(b, x, vector.lanes))


@intrinsic(prefer_literal=True)
def int_zeros(_: Any, lanes: Any) -> Any:
    vector = Vector(types.int32, lanes.literal_value)
    return emit(vector, (lanes,), lambda *_: filled(vector.llvm, 0))


@intrinsic(prefer_literal=True)
def lane_numbers(_: Any, lanes: Any) -> Any:
    vector = Vector(types.int32, lanes.literal_value)
    return emit(vector, (lanes,), lambda *_: filled(vector.llvm, *range(vector.lanes)))


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z, rounded once where the CPU can."""
    return _lanewise((x, y, z), lambda b, *values: call_lanewise(b, "fmuladd", *values))


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    """The larger value, or `y` if either is NaN."""
    return _lanewise((x, y), lambda b, x, y: b.select(_less(b, y, x), x, y))


@intrinsic
def minimum(_: Any, x: Any, y: Any) -> Any:
    """The smaller value, or `y` if either is NaN."""
    return _lanewise((x, y), lambda b, x, y: b.select(_less(b, x, y), x, y))


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return _lanewise((x,), lambda b, x: call_lanewise(b, "fabs", x))


@intrinsic
def where(_: Any, mask: Any, x: Any, y: Any) -> Any:
    return _lanewise((mask, x, y), ir.IRBuilder.select)


@intrinsic
def polynomial(_: Any, x: Any, coefficients: Any) -> Any:
    """Horner's rule over a tuple of coefficients, the constant first."""

    def body(b: ir.IRBuilder, value: ir.Value, doubles: ir.Value) -> ir.Value:
        terms = []
        for double in cgutils.unpack_tuple(b, doubles):
            terms.append(broadcast(b, b.fptrunc(double, F32), x.lanes))
        result = terms.pop()
        for term in reversed(terms):
            result = call_lanewise(b, "fmuladd", result, value, term)
        return result

    return emit(x, (x, coefficients), body)


@intrinsic
def to_floats(_: Any, x: Any) -> Any:
    """The values of `x` as floats."""
    floats = Vector(types.float32, x.lanes)
    if x == floats:
        return emit(floats, (x,), lambda _, value: value)
    return emit(floats, (x,), lambda b, value: b.sitofp(value, floats.llvm))


@intrinsic
def bits(_: Any, x: Any) -> Any:
    ints = Vector(types.int32, x.lanes)
    return emit(ints, (x,), lambda b, value: b.bitcast(value, ints.llvm))


@intrinsic
def from_bits(_: Any, x: Any) -> Any:
    floats = Vector(types.float32, x.lanes)
    return emit(floats, (x,), lambda b, value: b.bitcast(value, floats.llvm))


@intrinsic
def halves(_: Any, x: Any) -> Any:
    pair = types.UniTuple(Vector(x.dtype, x.lanes // 2), 2)
    return emit(pair, (x,), lambda b, value: cgutils.pack_array(b, split(b, value)))


@intrinsic
def swap_neighbours(_: Any, x: Any) -> Any:
    """`x` with lanes 0 and 1 swapped, 2 and 3, and so on."""
    order = [lane ^ 1 for lane in range(x.lanes)]
    return emit(x, (x,), lambda b, value: shuffle(b, value, value, order))


def _reduction(x: Vector, combine: Emitter, dtype: types.Type) -> Any:
    def body(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
        while value.type.count > 1:
            value = combine(b, *split(b, value))
        return b.bitcast(b.extract_element(value, I32(0)), _ELEMENTS[dtype])

    return emit(dtype, (x,), body)


@intrinsic
def sum_of_lanes(_: Any, x: Any) -> Any:
    """Adds by halves."""
    return _reduction(x, _add, x.dtype)


@intrinsic
def max_of_bits(_: Any, x: Any) -> Any:
    """The largest of non-negative floats given as `bits`. In that order NaN wins, and is kept."""
    return _reduction(x, lambda b, low, high: call_lanewise(b, "smax", low, high), types.float32)


@intrinsic
def rint(_: Any, x: Any) -> Any:
    """The nearest whole numbers to floats below 2**22."""

    def body(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
        if AVX512:
            return call_lanewise(b, "roundeven", value)
        rounder = filled(value.type, ROUNDER)
        return b.fsub(b.fadd(value, rounder), rounder)

    return emit(x, (x,), body)


def _ldexp_avx512(b: ir.IRBuilder, value: ir.Value, power: ir.Value) -> ir.Value:
    name = "llvm.x86.avx512.mask.scalef.ps.512"
    all_lanes = ir.IntType(16)(-1)
    current_rounding = I32(4)
    return call(b, name, value.type, value, power, value, all_lanes, current_rounding)


def _ldexp_portable(b: ir.IRBuilder, value: ir.Value, power: ir.Value) -> ir.Value:
    """Add the power to the float's exponent field."""
    ints = ir.VectorType(I32, value.type.count)
    in_low_bits = b.bitcast(b.fadd(power, filled(value.type, ROUNDER)), ints)
    in_exponent = b.shl(in_low_bits, filled(ints, _MANTISSA_BITS))
    return b.bitcast(b.add(b.bitcast(value, ints), in_exponent), value.type)


@intrinsic
def ldexp(_: Any, x: Any, power: Any) -> Any:
    """x * 2**power, for whole powers that leave it a normal number."""

    def body(b: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        if AVX512:
            return for_each_register(b, _ldexp_avx512, *values)
        return _ldexp_portable(b, *values)

    return emit(x, (x, power), body)


def _look_up_register(b: ir.IRBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    register = ir.VectorType(F32, NATIVE_LANES)
    if AVX512:
        return call(b, "llvm.x86.avx512.permvar.sf.512", register, table, indices)
    if AVX2:
        # A register holds half of the table. An index's fourth bit, as its sign, picks the half.
        low, high = split(b, table)
        from_low = call(b, "llvm.x86.avx2.permps", register, low, indices)
        from_high = call(b, "llvm.x86.avx2.permps", register, high, indices)
        signs = b.shl(indices, filled(indices.type, 28))
        return b.select(_less(b, signs, indices.type(None)), from_high, from_low)
    result = register(None)
    for lane in range(NATIVE_LANES):
        index = b.and_(b.extract_element(indices, I32(lane)), I32(LANES - 1))
        result = b.insert_element(result, b.extract_element(table, index), I32(lane))
    return result


@intrinsic
def look_up(_: Any, table: Any, indices: Any) -> Any:
    """Entries of a tuple of 16 floats, by the low four bits of each index."""

    def body(b: ir.IRBuilder, doubles: ir.Value, wanted: ir.Value) -> ir.Value:
        entries = ir.VectorType(F32, LANES)(None)
        for lane, double in enumerate(cgutils.unpack_tuple(b, doubles)):
            entries = b.insert_element(entries, b.fptrunc(double, F32), I32(lane))
        return for_each_register(b, lambda b, part: _look_up_register(b, entries, part), wanted)

    return emit(Vector(types.float32, indices.lanes), (table, indices), body)
