"""The dot step of each number format on each instruction set: sums += x . w, within each word."""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.kernels.codegen import (
    I32,
    call,
    call_lanewise,
    emit,
    filled,
    for_each_register,
    shuffle,
)
from tokenmill.core.backends.cpu.kernels.formats import code_bytes
from tokenmill.core.backends.cpu.kernels.target import NATIVE_LANES

_REGISTER_BITS = 32 * NATIVE_LANES
WORDS = ir.VectorType(I32, NATIVE_LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * NATIVE_LANES)


def _dot_shorts(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    if target.VNNI:
        name = f"llvm.x86.avx512.vpdpwssd.{_REGISTER_BITS}"
        return call(b, name, WORDS, sums, b.bitcast(x, WORDS), b.bitcast(w, WORDS))
    x = b.bitcast(x, _SHORTS)
    w = b.bitcast(w, _SHORTS)
    if target.AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if target.AVX512 else "llvm.x86.avx2.pmadd.wd"
        return b.add(sums, call(b, name, WORDS, x, w))
    wide = ir.VectorType(I32, _SHORTS.count)
    products = b.mul(b.sext(x, wide), b.sext(w, wide))
    even = shuffle(b, products, products, range(0, wide.count, 2))
    odd = shuffle(b, products, products, range(1, wide.count, 2))
    return b.add(sums, b.add(even, odd))


def _dot_bytes(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    """Unsigned `x` by signed `w`."""
    if target.VNNI:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{_REGISTER_BITS}", WORDS, sums, x, w)
    # vpmaddubsw would saturate, so widen the even and the odd bytes instead.
    x = b.bitcast(x, _SHORTS)
    w = b.bitcast(w, _SHORTS)
    eight = filled(_SHORTS, 8)
    even_x = b.lshr(b.shl(x, eight), eight)
    even_w = b.ashr(b.shl(w, eight), eight)
    sums = _dot_shorts(b, sums, even_x, even_w)
    odd_x = b.lshr(x, eight)
    odd_w = b.ashr(w, eight)
    return _dot_shorts(b, sums, odd_x, odd_w)


def _dot_floats(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    return call_lanewise(b, "fmuladd", b.bitcast(x, sums.type), b.bitcast(w, sums.type), sums)


DOTS = {4: _dot_floats, 2: _dot_shorts, 1: _dot_bytes}  # by the bytes in a code


def add_codes(b: ir.IRBuilder, x: ir.Value, y: ir.Value, size: int) -> ir.Value:
    """Add two registers of words code by code, where a code has `size` bytes."""
    codes = ir.VectorType(ir.IntType(8 * size), _REGISTER_BITS // (8 * size))
    return b.bitcast(b.add(b.bitcast(x, codes), b.bitcast(y, codes)), WORDS)


@intrinsic
def dot_step(_: Any, sums: Any, x: Any, w: Any, codes: Any) -> Any:
    """One dot step on 16 words in the integer format of `codes`."""
    # A kernel's branches for integers are compiled for floats too, before LLVM drops them.
    dot = DOTS[min(code_bytes(codes), 2)]

    def body(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value, _: Any) -> ir.Value:
        return for_each_register(b, dot, sums, x, w)

    return emit(sums, (sums, x, w, codes), body)
