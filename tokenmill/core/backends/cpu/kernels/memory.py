"""Pointers, and the loads and stores that move vectors. Offsets count elements, unchecked."""

from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenmill.core.backends.cpu.kernels.codegen import (
    I32,
    I64,
    address,
    call,
    emit,
    read,
    shuffle,
    write,
)
from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.kernels.vector import Vector

Pointer: TypeAlias = Any
Array: TypeAlias = np.ndarray[Any, Any]

_CACHE_LINE = 64


@intrinsic
def row(_: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]`, whose own elements must be contiguous."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        view = context.make_array(array)(context, b, values[0])
        byte_offset = b.mul(values[1], b.extract_value(view.strides, 0))
        start = b.bitcast(view.data, cgutils.voidptr_t)
        return address(b, start, byte_offset, context.get_data_type(array.dtype))

    return types.CPointer(array.dtype)(array, types.int64), generate


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """`pointer + offset`"""
    return emit(pointer, (pointer, types.int64), lambda b, base, index: b.gep(base, [index]))


def _pointer_cast(dtype: types.Integer) -> Any:
    @intrinsic
    def cast(_: Any, pointer: Any) -> Any:
        kind = ir.IntType(dtype.bitwidth).as_pointer()
        return emit(types.CPointer(dtype), (pointer,), lambda b, base: b.bitcast(base, kind))

    return cast


as_words = _pointer_cast(types.int32)
as_shorts = _pointer_cast(types.uint16)


def _stack(dtype: types.Type, count: types.IntegerLiteral, *arguments: types.Type) -> Any:
    def generate(context: Any, b: ir.IRBuilder, *_: Any) -> ir.Value:
        memory = cgutils.alloca_once(b, context.get_data_type(dtype), count.literal_value)
        memory.align = _CACHE_LINE
        return memory

    return types.CPointer(dtype)(count, *arguments), generate


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, count: Any) -> Any:
    """Room on the stack. `count` must be a literal or a global, here and below."""
    return _stack(types.float32, count)


@intrinsic(prefer_literal=True)
def stack_codes(_: Any, count: Any, like: Any) -> Any:
    return _stack(like.dtype, count, like)


@intrinsic(prefer_literal=True)
def stack_sums(_: Any, count: Any, codes: Any) -> Any:
    """Room for the sums of products of `codes`."""
    return _stack(_lane_type(codes.dtype), count, codes)


def _lane_type(dtype: types.Type) -> types.Type:
    return types.float32 if dtype == types.float32 else types.int32


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, offset: Any, lanes: Any) -> Any:
    """Floats as they are, and integers widened to int32."""
    dtype = pointer.dtype
    vector = Vector(_lane_type(dtype), lanes.literal_value)

    def body(b: ir.IRBuilder, base: ir.Value, index: ir.Value, _: Any) -> ir.Value:
        if dtype == vector.dtype:
            return read(b, base, index, vector.llvm)
        stored = ir.VectorType(ir.IntType(dtype.bitwidth), vector.lanes)
        widen = b.sext if dtype.signed else b.zext
        return widen(read(b, base, index, stored), vector.llvm)

    return emit(vector, (pointer, types.int64, lanes), body)


@intrinsic
def store(_: Any, pointer: Any, offset: Any, x: Any) -> Any:
    if pointer.dtype != x.dtype:
        return None  # numba reports a typing error
    return emit(types.none, (pointer, types.int64, x), write)


def _perfect_shuffle(b: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Interleave the lanes of the first 8 rows with those of the last 8."""
    half = LANES // 2
    low_lanes = []
    for lane in range(half):
        low_lanes += [lane, LANES + lane]
    high_lanes = [lane + half for lane in low_lanes]

    shuffled = []
    for first, second in zip(rows[:half], rows[half:], strict=True):
        shuffled.append(shuffle(b, first, second, low_lanes))
        shuffled.append(shuffle(b, first, second, high_lanes))
    return shuffled


@intrinsic
def transpose(_: Any, source: Any, stride: Any, rows: Any, out: Any, out_stride: Any) -> Any:
    """Transpose 16 x 16 words. The last of `rows` rows stands in for any that are missing."""

    def body(b: ir.IRBuilder, *values: ir.Value) -> None:
        source, stride, rows, out, out_stride = values
        words = ir.VectorType(I32, LANES)
        last = b.sub(rows, I64(1))
        indices = [call(b, "llvm.smin.i64", I64, I64(i), last) for i in range(LANES)]
        vectors = [read(b, source, b.mul(i, stride), words) for i in indices]
        for _ in range(4):  # four perfect shuffles are a transposition
            vectors = _perfect_shuffle(b, vectors)
        for i, vector in enumerate(vectors):
            write(b, out, b.mul(I64(i), out_stride), vector)

    return emit(types.none, (source, types.int64, types.int64, out, types.int64), body)


@intrinsic(prefer_literal=True)
def prefetch(_: Any, pointer: Any, level: Any) -> Any:
    """Ask for a line to be brought into the cache of that level. Any address is safe."""

    def body(b: ir.IRBuilder, place: ir.Value, _: Any) -> None:
        line = b.bitcast(place, cgutils.voidptr_t)
        for_reading = I32(0)
        locality = I32(4 - level.literal_value)
        data_cache = I32(1)
        call(b, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, locality, data_cache)

    return emit(types.none, (pointer, level), body)
