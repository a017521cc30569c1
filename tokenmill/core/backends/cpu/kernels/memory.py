"""Pointers, and the loads and stores that move vectors. Offsets count elements, unchecked.

The type that a pointer points to is its number format: float32, int16, uint8, or int8 for the
narrow bytes that `tile.py` describes. One 32-bit word holds 1, 2 or 4 codes.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.kernels.vector import (
    I32,
    I64,
    ROUNDER,
    Vector,
    broadcast,
    call,
    call_lanewise,
    emit,
    shuffle,
    split,
)

Pointer: TypeAlias = Any
Array: TypeAlias = np.ndarray[Any, Any]

# Of every four words of narrow codes, two count in double steps.
NARROW_STEPS = (2, 2, 1, 1)


def _zeros(format: types.Type) -> tuple[int, ...]:
    """The code for 0 in each of four words.

    The dot instruction wants one side unsigned, and a narrow pair's second word is on the other.
    """
    return {types.uint8: (128, 128, 128, 128), types.int8: (128, 0, 128, 128)}.get(format, (0,) * 4)


def address(builder: ir.IRBuilder, base: ir.Value, offset: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.bitcast(builder.gep(base, [offset]), kind.as_pointer())


def code_bytes(codes: types.Type) -> int:
    return int(codes.dtype.bitwidth) // 8


def by_format(**values: int) -> Any:
    """A function of a pointer or array that gives its format's value, as a constant."""

    @intrinsic
    def select(_: Any, codes: Any) -> Any:
        return emit(types.int64, (codes,), lambda *_: I64(values[codes.dtype.name]))

    return select


per_word = by_format(float32=1, int16=2, uint8=4, int8=4)
is_narrow = by_format(float32=0, int16=0, uint8=0, int8=1)


@intrinsic
def row(_: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]`, whose own elements must be contiguous."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        view = context.make_array(array)(context, builder, values[0])
        offset = builder.mul(values[1], builder.extract_value(view.strides, 0))
        start = builder.bitcast(view.data, cgutils.voidptr_t)
        return address(builder, start, offset, context.get_data_type(array.dtype))

    return types.CPointer(array.dtype)(array, types.int64), generate


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    return emit(pointer, (pointer, types.int64), lambda builder, p, i: builder.gep(p, [i]))


def _cast(dtype: types.Integer) -> Any:
    @intrinsic
    def cast(_: Any, pointer: Any) -> Any:
        kind = ir.IntType(dtype.bitwidth).as_pointer()
        return emit(types.CPointer(dtype), (pointer,), lambda builder, p: builder.bitcast(p, kind))

    return cast


as_words, as_shorts = _cast(types.int32), _cast(types.uint16)


def _stack(dtype: types.Type, count: types.IntegerLiteral, *arguments: types.Type) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        memory = cgutils.alloca_once(builder, context.get_data_type(dtype), count.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(dtype)(count, *arguments), generate


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, count: Any) -> Any:
    return _stack(types.float32, count)


@intrinsic(prefer_literal=True)
def stack_codes(_: Any, count: Any, like: Any) -> Any:
    return _stack(like.dtype, count, like)


@intrinsic(prefer_literal=True)
def stack_sums(_: Any, count: Any, codes: Any) -> Any:
    """Room for the sums of products of `codes`: floats for floats, else int32."""
    return _stack(types.float32 if codes.dtype == types.float32 else types.int32, count, codes)


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, offset: Any, lanes: Any) -> Any:
    """Floats as they are, and integers widened to int32."""
    dtype = pointer.dtype
    vector = Vector(dtype if dtype == types.float32 else types.int32, lanes.literal_value)

    def body(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, _: Any) -> ir.Value:
        if dtype == vector.dtype:
            return builder.load(address(builder, base, index, vector.llvm), align=1)
        narrow = ir.VectorType(ir.IntType(dtype.bitwidth), vector.lanes)
        value = builder.load(address(builder, base, index, narrow), align=1)
        return (builder.sext if dtype.signed else builder.zext)(value, vector.llvm)

    return emit(vector, (pointer, types.int64, lanes), body)


def _put(builder: ir.IRBuilder, base: ir.Value, offset: ir.Value, value: ir.Value) -> None:
    builder.store(value, address(builder, base, offset, value.type), align=1)


@intrinsic
def store(_: Any, pointer: Any, offset: Any, x: Any) -> Any:
    return emit(types.none, (pointer, types.int64, x), _put) if pointer.dtype == x.dtype else None


def _rounded(builder: ir.IRBuilder, x: ir.Value, factor: ir.Value, format: types.Type) -> ir.Value:
    """Floats, or floats whose low bits are the codes."""
    lanes = x.type.count
    factor = factor if factor.type == x.type else broadcast(builder, factor, lanes)
    if format == types.float32:
        return builder.fmul(x, factor)
    if format == types.int8:
        factor = builder.fmul(factor, x.type([1 / step for step in NARROW_STEPS] * (lanes // 4)))
    rounder = x.type([ROUNDER + zero for zero in _zeros(format)] * (lanes // 4))
    return call_lanewise(builder, "fmuladd", x, factor, rounder)


def _zipped(builder: ir.IRBuilder, pair: Sequence[ir.Value], width: int) -> ir.Value:
    """In each lane, the low `width` bits of one vector and then the other's, repeated."""
    lanes, count = pair[0].type.count, 32 // width
    parts = ir.VectorType(ir.IntType(width), lanes * count)
    order = [lane * count + i % 2 * parts.count for lane in range(lanes) for i in range(count)]
    first, second = (builder.bitcast(value, parts) for value in pair)
    return builder.bitcast(shuffle(builder, first, second, order), ir.VectorType(I32, lanes))


def _factor_type(factor: types.Type) -> types.Type:
    return factor if isinstance(factor, Vector) else types.float32


@intrinsic
def zero_codes(_: Any, codes: Any) -> Any:
    """The 16 words that stand for a block of zeros, in a byte format."""
    words = Vector(types.int32, LANES)
    zeros = [zero * 0x01010101 for zero in _zeros(codes.dtype)]
    return emit(words, (codes,), lambda *_: words.llvm(zeros * 4))


@intrinsic
def store_codes(_: Any, codes: Any, offset: Any, x: Any, factor: Any) -> Any:
    """Store `x * factor`, rounded to the format of `codes`. It must be in range.

    The order of bytes depends on the lanes in `x`, so both sides of a product need the same.
    """
    size = code_bytes(codes)

    def body(builder: ir.IRBuilder, base: Any, index: Any, value: Any, scale: Any) -> None:
        value = _rounded(builder, value, scale, codes.dtype)
        if size == 1 and x.lanes == 4 * LANES:  # a word takes a lane from each quarter
            pairs = [_zipped(builder, split(builder, half), 8) for half in split(builder, value)]
            value = _zipped(builder, pairs, 16)
        elif size < 4:
            value = builder.bitcast(value, ir.VectorType(I32, x.lanes))
            value = builder.trunc(value, ir.VectorType(ir.IntType(8 * size), x.lanes))
        _put(builder, base, index, value)

    return emit(types.none, (codes, types.int64, x, _factor_type(factor)), body)


@intrinsic
def store_pair(_: Any, codes: Any, width: Any, column: Any, a: Any, b: Any, factor: Any) -> Any:
    """Store two consecutive rows of a panel that is `width` wide, rounded as `store_codes` does.

    Floats make two rows of words. Two int16 rows are interleaved into one.
    """
    size = code_bytes(codes)

    def body(builder: ir.IRBuilder, base: Any, width: Any, column: Any, *operands: Any) -> None:
        first, second = (
            _rounded(builder, value, operands[2], codes.dtype) for value in operands[:2]
        )
        if size == 4:
            _put(builder, base, column, first)
            _put(builder, base, builder.add(column, width), second)
        else:
            _put(builder, base, builder.add(column, column), _zipped(builder, (first, second), 16))

    return emit(types.none, (codes, types.int64, types.int64, a, b, _factor_type(factor)), body)


@intrinsic
def transpose(_: Any, source: Any, stride: Any, rows: Any, out: Any, out_stride: Any) -> Any:
    """Transpose 16 x 16 words. The last of `rows` rows stands in for any that are missing."""

    def body(b: ir.IRBuilder, source: Any, stride: Any, rows: Any, out: Any, step: Any) -> None:
        last, kind = b.sub(rows, I64(1)), ir.VectorType(I32, LANES)
        indices = [call(b, "llvm.smin.i64", I64, I64(i), last) for i in range(LANES)]
        vectors = [b.load(address(b, source, b.mul(i, stride), kind), align=1) for i in indices]
        half = LANES // 2
        zipped = [lane + side * LANES for lane in range(half) for side in (0, 1)]
        for _ in range(4):  # four perfect shuffles are a transposition
            vectors = [
                shuffle(b, vectors[i], vectors[i + half], [lane + start for lane in zipped])
                for i in range(half)
                for start in (0, half)
            ]
        for i, vector in enumerate(vectors):
            _put(b, out, b.mul(I64(i), step), vector)

    return emit(types.none, (source, types.int64, types.int64, out, types.int64), body)


@intrinsic(prefer_literal=True)
def prefetch(_: Any, pointer: Any, level: Any) -> Any:
    """Ask for a line to be brought into the cache of that level. Any address is safe."""

    def body(builder: ir.IRBuilder, place: ir.Value, _: Any) -> None:
        line, locality = builder.bitcast(place, cgutils.voidptr_t), I32(4 - level.literal_value)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), locality, I32(1))

    return emit(types.none, (pointer, level), body)
