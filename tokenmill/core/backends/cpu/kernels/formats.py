"""The number formats of products, and the stores that quantize floats to them.

A value is a code times a scale. The type that a pointer or an array holds is its format, so numba
compiles a kernel once for each. Products work on words of 32 bits.

    float32   1 code in a word   the values themselves
    int16     2
    uint8     4                  bytes, with a zero point of 128
    int8      4                  narrow bytes, laid out as NARROW_LAYOUT says
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenmill.core.backends.cpu.kernels.codegen import (
    BOOL,
    I32,
    I64,
    broadcast,
    call_lanewise,
    emit,
    filled,
    shuffle,
    split,
    write,
)
from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.kernels.vector import ROUNDER, Vector

# The dot instruction multiplies unsigned bytes by signed ones.
_ZERO_POINT = 128


class _NarrowWord(NamedTuple):
    unit: int  # the multiple of the row's scale that its codes count in
    zero_point: int


# A row of narrow codes repeats these words. The first two are the pair that Winograd's identity
# multiplies in one step (see `tile.py`). They count in twos, which frees the bit that its additions
# need, and the second is signed because it is added to the instruction's signed side.
# Narrowing two codes in three, at one scale, gives a tile that is 10% faster, but a simulated mean
# cosine near 0.9993, which fails the check of `auto`.
NARROW_LAYOUT = (
    _NarrowWord(unit=2, zero_point=_ZERO_POINT),
    _NarrowWord(unit=2, zero_point=0),
    _NarrowWord(unit=1, zero_point=_ZERO_POINT),
    _NarrowWord(unit=1, zero_point=_ZERO_POINT),
)
NARROW_PERIOD = len(NARROW_LAYOUT)
NARROW_UNITS = tuple(word.unit for word in NARROW_LAYOUT)
NARROW_PAIR_UNIT = NARROW_LAYOUT[0].unit ** 2  # what a product of a pair's codes counts in


def _zero_points(format: types.Type) -> list[int]:
    """The code for 0 in successive words. The list repeats along a row."""
    if format == types.int8:
        return [word.zero_point for word in NARROW_LAYOUT]
    if format == types.uint8:
        return [_ZERO_POINT]
    return [0]


def code_bytes(codes: types.Type) -> int:
    return int(codes.dtype.bitwidth) // 8


def by_format(**values: int) -> Any:
    """A function of a pointer or array that gives its format's value, as a constant."""

    @intrinsic
    def select(_: Any, codes: Any) -> Any:
        value = I64(values[codes.dtype.name])
        return emit(types.int64, (codes,), lambda *_: value)

    return select


def format_in(*names: str) -> Any:
    """A function of a pointer or array: whether it has one of these formats, as a constant."""

    @intrinsic
    def test(_: Any, codes: Any) -> Any:
        answer = BOOL(codes.dtype.name in names)
        return emit(types.boolean, (codes,), lambda *_: answer)

    return test


per_word = by_format(float32=1, int16=2, uint8=4, int8=4)
is_float = format_in("float32")
is_int16 = format_in("int16")
is_bytes = format_in("uint8", "int8")
is_narrow = format_in("int8")


@intrinsic
def zero_codes(_: Any, codes: Any) -> Any:
    """The 16 words that stand for a block of zeros, in a byte format."""
    words = Vector(types.int32, LANES)
    pattern = [zero * 0x01010101 for zero in _zero_points(codes.dtype)]
    return emit(words, (codes,), lambda *_: filled(words.llvm, *pattern))


def _quantize(b: ir.IRBuilder, x: ir.Value, factor: ir.Value, format: types.Type) -> ir.Value:
    """x * factor as floats, or as floats whose low bits are the codes."""
    if factor.type != x.type:
        factor = broadcast(b, factor, x.type.count)
    if format == types.float32:
        return b.fmul(x, factor)
    if format == types.int8:
        per_unit = [1 / unit for unit in NARROW_UNITS]
        factor = b.fmul(factor, filled(x.type, *per_unit))
    rounders = [ROUNDER + zero for zero in _zero_points(format)]
    return call_lanewise(b, "fmuladd", x, factor, filled(x.type, *rounders))


def _interleave(b: ir.IRBuilder, first: ir.Value, second: ir.Value, bits: int) -> ir.Value:
    """Fill each lane with the low `bits` of one vector's lane and of the other's, in turn."""
    lanes = first.type.count
    parts_in_lane = 32 // bits
    parts = ir.VectorType(ir.IntType(bits), lanes * parts_in_lane)
    order = []
    for lowest in range(0, parts.count, parts_in_lane):
        order += [lowest, parts.count + lowest] * (parts_in_lane // 2)
    interleaved = shuffle(b, b.bitcast(first, parts), b.bitcast(second, parts), order)
    return b.bitcast(interleaved, ir.VectorType(I32, lanes))


def _factor_type(factor: types.Type) -> types.Type:
    return factor if isinstance(factor, Vector) else types.float32


@intrinsic
def store_codes(_: Any, codes: Any, offset: Any, x: Any, factor: Any) -> Any:
    """Store `x * factor`, quantized to the format of `codes`. It must be in range.

    The order of bytes depends on the lanes in `x`, so both sides of a product need the same.
    """
    size = code_bytes(codes)

    def body(b: ir.IRBuilder, base: Any, index: Any, value: Any, factor: Any) -> None:
        value = _quantize(b, value, factor, codes.dtype)
        if size == 1 and x.lanes == 4 * LANES:  # a word takes a lane from each quarter
            low, high = split(b, value)
            first, second = split(b, low)
            low = _interleave(b, first, second, bits=8)
            third, fourth = split(b, high)
            high = _interleave(b, third, fourth, bits=8)
            value = _interleave(b, low, high, bits=16)
        elif size < 4:
            value = b.bitcast(value, ir.VectorType(I32, x.lanes))
            value = b.trunc(value, ir.VectorType(ir.IntType(8 * size), x.lanes))
        write(b, base, index, value)

    return emit(types.none, (codes, types.int64, x, _factor_type(factor)), body)


@intrinsic
def store_pair(_: Any, codes: Any, width: Any, column: Any, x: Any, y: Any, factor: Any) -> Any:
    """Store two consecutive rows of a panel that is `width` wide, as `store_codes` does.

    Floats make two rows of words. Two int16 rows are interleaved into one.
    """

    def body(b: ir.IRBuilder, *values: ir.Value) -> None:
        base, width, column, first, second, factor = values
        first = _quantize(b, first, factor, codes.dtype)
        second = _quantize(b, second, factor, codes.dtype)
        if codes.dtype == types.float32:
            write(b, base, column, first)
            write(b, base, b.add(column, width), second)
        else:
            write(b, base, b.add(column, column), _interleave(b, first, second, bits=16))

    return emit(types.none, (codes, types.int64, types.int64, x, y, _factor_type(factor)), body)
