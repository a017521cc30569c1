"""Vectors of float32 or int32 as numba values, with operators and lane-wise functions.

A vector has 16, 32 or 64 lanes on every CPU; LLVM splits it over the registers there are.
Scalars are broadcast where they meet a vector. Nothing is reassociated, so a result depends
only on the order written in the kernel.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tokenmill.core.backends.cpu.kernels.target import AVX2, AVX512, LANES, NATIVE_LANES

Floats: TypeAlias = Any
Ints: TypeAlias = Any
Emitter: TypeAlias = Callable[..., ir.Value]

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
# Adding this to a float leaves its nearest integer in the low bits.
ROUNDER = 1.5 * 2**23
_ELEMENTS = {types.float32: F32, types.int32: I32, types.boolean: ir.IntType(1)}


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.llvm = ir.VectorType(_ELEMENTS[dtype], lanes)
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def emit(result: types.Type, arguments: Sequence[types.Type], body: Emitter) -> Any:
    """What an `@intrinsic` returns, for a `body(builder, *values)` that writes LLVM code."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        value = body(builder, *values)
        return context.get_dummy_value() if result is types.none else value

    return result(*arguments), generate


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def call_lanewise(builder: ir.IRBuilder, name: str, *values: ir.Value) -> ir.Value:
    kind = values[0].type
    suffix = f"v{kind.count}{'f32' if kind.element == F32 else 'i32'}"
    return call(builder, f"llvm.{name}.{suffix}", kind, *values)


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def _lanewise(arguments: Sequence[types.Type], body: Emitter, dtype: types.Type = None) -> Any:
    """As `emit`, with every scalar cast and broadcast to the type of the last vector."""
    vector = [argument for argument in arguments if isinstance(argument, Vector)][-1]

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        operands = [
            value
            if isinstance(kind, Vector)
            else broadcast(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
            for kind, value in zip(arguments, values, strict=True)
        ]
        return body(builder, *operands)

    return Vector(dtype or vector.dtype, vector.lanes)(*arguments), generate


def _less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    compare = builder.fcmp_ordered if a.type.element == F32 else builder.icmp_signed
    return compare("<", a, b)


def _instruction(for_floats: str, for_ints: str) -> Emitter:
    return lambda b, x, y: getattr(b, for_floats if x.type.element == F32 else for_ints)(x, y)


def _define_operator(symbol: Any, body: Emitter, dtype: types.Type = None) -> None:
    @type_callable(symbol)
    def _result_type(_: Any) -> Any:
        def typer(a, b):  # type: ignore[no-untyped-def]  # numba compares bare signatures
            if isinstance(a, Vector) or isinstance(b, Vector):
                return _lanewise((a, b), body, dtype)[0].return_type
            return None

        return typer

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return _lanewise(signature.args, body, dtype)[1](context, builder, signature, values)

    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(symbol, *operands)(lower)


for _symbols, _body in {
    (operator.add, operator.iadd): _instruction("fadd", "add"),
    (operator.sub, operator.isub): _instruction("fsub", "sub"),
    (operator.mul, operator.imul): _instruction("fmul", "mul"),
    (operator.truediv,): _instruction("fdiv", "sdiv"),
    (operator.mod,): _instruction("frem", "urem"),
    (operator.and_,): ir.IRBuilder.and_,
    (operator.xor,): ir.IRBuilder.xor,
    (operator.or_,): ir.IRBuilder.or_,
    (operator.lshift,): ir.IRBuilder.shl,
    (operator.rshift,): ir.IRBuilder.lshr,
}.items():
    for _symbol in _symbols:
        _define_operator(_symbol, _body)
_define_operator(operator.lt, _less, types.boolean)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """A vector of floats that all equal `value`."""
    vector = Vector(types.float32, lanes.literal_value)
    return emit(vector, (types.float32, lanes), lambda b, x, _: broadcast(b, x, vector.lanes))


@intrinsic(prefer_literal=True)
def lane_numbers(_: Any, lanes: Any) -> Any:
    vector = Vector(types.int32, lanes.literal_value)
    return emit(vector, (lanes,), lambda *_: vector.llvm(list(range(vector.lanes))))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once where the CPU can."""
    return _lanewise((a, b, c), lambda builder, *x: call_lanewise(builder, "fmuladd", *x))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger value, or `b` if either is NaN."""
    return _lanewise((a, b), lambda builder, x, y: builder.select(_less(builder, y, x), x, y))


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """The smaller value, or `b` if either is NaN."""
    return _lanewise((a, b), lambda builder, x, y: builder.select(_less(builder, x, y), x, y))


@intrinsic
def magnitude(_: Any, x: Any) -> Any:
    return _lanewise((x,), lambda builder, x: call_lanewise(builder, "fabs", x))


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    return _lanewise((mask, a, b), ir.IRBuilder.select)


@intrinsic
def polynomial(_: Any, x: Any, coefficients: Any) -> Any:
    """Horner's rule over a tuple of coefficients, the constant first."""

    def body(builder: ir.IRBuilder, value: ir.Value, terms: ir.Value) -> ir.Value:
        *rest, total = (
            broadcast(builder, builder.fptrunc(term, F32), x.lanes)
            for term in cgutils.unpack_tuple(builder, terms)
        )
        for term in reversed(rest):
            total = call_lanewise(builder, "fmuladd", total, value, term)
        return total

    return emit(x, (x, coefficients), body)


@intrinsic
def to_floats(_: Any, x: Any) -> Any:
    """The values of `x` as floats."""
    floats = Vector(types.float32, x.lanes)
    return emit(floats, (x,), lambda b, v: v if x == floats else b.sitofp(v, floats.llvm))


@intrinsic
def bits(_: Any, x: Any) -> Any:
    ints = Vector(types.int32, x.lanes)
    return emit(ints, (x,), lambda builder, value: builder.bitcast(value, ints.llvm))


@intrinsic
def from_bits(_: Any, x: Any) -> Any:
    floats = Vector(types.float32, x.lanes)
    return emit(floats, (x,), lambda builder, value: builder.bitcast(value, floats.llvm))


def split(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    half = value.type.count // 2
    return [shuffle(builder, value, value, range(start, start + half)) for start in (0, half)]


def joined(builder: ir.IRBuilder, pair: Sequence[ir.Value]) -> ir.Value:
    return shuffle(builder, pair[0], pair[1], range(2 * pair[0].type.count))


@intrinsic
def halves(_: Any, x: Any) -> Any:
    pair = types.UniTuple(Vector(x.dtype, x.lanes // 2), 2)
    return emit(pair, (x,), lambda builder, v: cgutils.pack_array(builder, split(builder, v)))


@intrinsic
def neighbours(_: Any, x: Any) -> Any:
    """`x` with lanes 0 and 1 swapped, 2 and 3, and so on."""
    return emit(x, (x,), lambda b, v: shuffle(b, v, v, [lane ^ 1 for lane in range(x.lanes)]))


def _reduction(x: Vector, combine: Emitter, dtype: types.Type) -> Any:
    def body(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        while value.type.count > 1:
            value = combine(builder, *split(builder, value))
        return builder.bitcast(builder.extract_element(value, I32(0)), _ELEMENTS[dtype])

    return emit(dtype, (x,), body)


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes, by halves."""
    return _reduction(x, _instruction("fadd", "add"), x.dtype)


@intrinsic
def peak(_: Any, x: Any) -> Any:
    """The largest of non-negative floats given as `bits`. In that order NaN wins, and is kept."""
    return _reduction(x, lambda builder, a, b: call_lanewise(builder, "smax", a, b), types.float32)


def _butterflies(*stages: list[list[int]] | None, across: bool) -> Any:
    """Half of a Hadamard transform of 64 lanes. A stage shuffles, then adds and subtracts."""

    def butterfly(builder: ir.IRBuilder, pair: Sequence[ir.Value]) -> ir.Value:
        return joined(builder, [builder.fadd(*pair), builder.fsub(*pair)])

    def body(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        for patterns in stages:
            pairs = [split(builder, half) for half in split(builder, value)]
            if patterns:
                pairs = [[shuffle(builder, a, b, p) for p in patterns] for a, b in pairs]
            value = joined(builder, [butterfly(builder, pair) for pair in pairs])
        return butterfly(builder, split(builder, value)) if across else value

    @intrinsic
    def transform(_: Any, x: Any) -> Any:
        return emit(x, (x,), body)

    return transform


# Each pair of patterns trades one bit of the lane number with the choice between two vectors.
_PICKS = ((0, 2), (1, 3))
_IN_QUADS = [[4 * q + i + LANES * s for q in range(4) for s in (0, 1) for i in p] for p in _PICKS]
_OF_QUADS = [[4 * q + i + LANES * s for s in (0, 1) for q in p for i in range(4)] for p in _PICKS]
# Together, an unnormalised Walsh-Hadamard transform, with its outputs in a fixed shuffle. In one
# loop, its long chain of waits would stall the CPU.
begin_hadamard = _butterflies(None, _IN_QUADS, _IN_QUADS, across=False)
end_hadamard = _butterflies(_OF_QUADS, _OF_QUADS, across=True)


@intrinsic
def nearest(_: Any, x: Any) -> Any:
    """The nearest whole numbers to floats below 2**22."""

    def body(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        if AVX512:
            return call_lanewise(builder, "roundeven", value)
        rounder = value.type([ROUNDER] * x.lanes)
        return builder.fsub(builder.fadd(value, rounder), rounder)

    return emit(x, (x,), body)


@intrinsic
def times_two_to(_: Any, x: Any, power: Any) -> Any:
    """x * 2**power, for whole powers that leave it a normal number."""

    def body(b: ir.IRBuilder, value: ir.Value, exponent: ir.Value) -> ir.Value:
        kind = value.type
        if not AVX512:
            ints = ir.VectorType(I32, kind.count)
            low_bits = b.bitcast(b.fadd(exponent, kind([ROUNDER] * kind.count)), ints)
            shifted = b.shl(low_bits, ints([23] * kind.count))
            return b.bitcast(b.add(b.bitcast(value, ints), shifted), kind)
        if kind.count > LANES:
            halves = zip(split(b, value), split(b, exponent), strict=True)
            return joined(b, [body(b, *half) for half in halves])
        all_lanes, current_rounding = ir.IntType(16)(-1), I32(4)
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return call(b, name, kind, value, exponent, value, all_lanes, current_rounding)

    return emit(x, (x, power), body)


@intrinsic
def look_up(_: Any, table: Any, indices: Any) -> Any:
    """Entries of a tuple of 16 floats, by the low four bits of each index."""
    floats, native = Vector(types.float32, indices.lanes), ir.VectorType(F32, NATIVE_LANES)

    def body(b: ir.IRBuilder, entries: ir.Value, index: ir.Value) -> ir.Value:
        values = ir.VectorType(F32, LANES)(None)
        for lane, entry in enumerate(cgutils.unpack_tuple(b, entries)):
            values = b.insert_element(values, b.fptrunc(entry, F32), I32(lane))
        return pick(b, values, index)

    def pick(b: ir.IRBuilder, values: ir.Value, index: ir.Value) -> ir.Value:
        lanes = index.type.count
        if lanes > NATIVE_LANES:
            return joined(b, [pick(b, values, half) for half in split(b, index)])
        if AVX512:
            return call(b, "llvm.x86.avx512.permvar.sf.512", native, values, index)
        if AVX2:
            low, high = (
                call(b, "llvm.x86.avx2.permps", native, half, index) for half in split(b, values)
            )
            return b.select(
                _less(b, b.shl(index, index.type([28] * lanes)), index.type(None)), high, low
            )
        picked = native(None)
        for lane in map(I32, range(lanes)):
            entry = b.extract_element(
                values, b.and_(b.extract_element(index, lane), I32(LANES - 1))
            )
            picked = b.insert_element(picked, entry, lane)
        return picked

    return emit(floats, (table, indices), body)
