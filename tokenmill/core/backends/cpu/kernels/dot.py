"""The dot step of each number format on each instruction set: sums += x . w, within each word."""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.kernels.memory import code_bytes
from tokenmill.core.backends.cpu.kernels.target import NATIVE_LANES
from tokenmill.core.backends.cpu.kernels.vector import (
    I32,
    call,
    call_lanewise,
    emit,
    joined,
    shuffle,
    split,
)

_REGISTER_BITS = 32 * NATIVE_LANES
WORDS = ir.VectorType(I32, NATIVE_LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * NATIVE_LANES)


def _dot_shorts(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    if target.VNNI:
        x, w = b.bitcast(x, WORDS), b.bitcast(w, WORDS)
        return call(b, f"llvm.x86.avx512.vpdpwssd.{_REGISTER_BITS}", WORDS, sums, x, w)
    x, w = b.bitcast(x, _SHORTS), b.bitcast(w, _SHORTS)
    if target.AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if target.AVX512 else "llvm.x86.avx2.pmadd.wd"
        return b.add(sums, call(b, name, WORDS, x, w))
    wide = ir.VectorType(I32, _SHORTS.count)
    products = b.mul(b.sext(x, wide), b.sext(w, wide))
    even, odd = (shuffle(b, products, products, range(i, wide.count, 2)) for i in (0, 1))
    return b.add(sums, b.add(even, odd))


def _dot_bytes(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    """Unsigned `x` by signed `w`."""
    if target.VNNI:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{_REGISTER_BITS}", WORDS, sums, x, w)
    # vpmaddubsw would saturate, so widen the even and the odd bytes instead.
    x, w, eight = b.bitcast(x, _SHORTS), b.bitcast(w, _SHORTS), _SHORTS([8] * _SHORTS.count)
    sums = _dot_shorts(b, sums, b.lshr(b.shl(x, eight), eight), b.ashr(b.shl(w, eight), eight))
    return _dot_shorts(b, sums, b.lshr(x, eight), b.ashr(w, eight))


def _dot_floats(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    x, w = b.bitcast(x, sums.type), b.bitcast(w, sums.type)
    return call_lanewise(b, "fmuladd", x, w, sums)


DOTS = {4: _dot_floats, 2: _dot_shorts, 1: _dot_bytes}  # by the bytes in a code


def add_codes(b: ir.IRBuilder, x: ir.Value, y: ir.Value, size: int) -> ir.Value:
    codes = ir.VectorType(ir.IntType(8 * size), 4 * NATIVE_LANES // size)
    return b.bitcast(b.add(b.bitcast(x, codes), b.bitcast(y, codes)), WORDS)


@intrinsic
def dot_step(_: Any, sums: Any, x: Any, y: Any, codes: Any) -> Any:
    """One dot step on 16 words in the integer format of `codes`."""

    def body(b: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        if values[0].type.count == NATIVE_LANES:
            return (_dot_bytes if code_bytes(codes) == 1 else _dot_shorts)(b, *values[:3])
        halves = zip(*(split(b, value) for value in values[:3]), strict=True)
        return joined(b, [body(b, *half) for half in halves])

    return emit(sums, (sums, x, y, codes), body)
