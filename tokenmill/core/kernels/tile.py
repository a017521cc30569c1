"""The register tile under every product, and the dot step: all that depends on the CPU.

A step takes one word from each row, broadcasts it, and multiplies it into a row of a panel.

Where the CPU has spare adders, two steps can become one, by Winograd's identity

    x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1.

The last two terms belong to a row and to a column alone, so `pair_products` computes them once.
Sums wrap modulo 2**32, so the result is exact, but the additions need a spare bit in each code.

- int16 codes have one. Two words in three are paired, which keeps every pipe busy.
- Bytes have none. Narrow codes make one in two words of every four, by rounding those in double
  steps. That costs 1.6 times the error, and a second set of sums, which count fourfold.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenmill.core.kernels import target
from tokenmill.core.kernels.compiler import inline
from tokenmill.core.kernels.memory import (
    Pointer,
    address,
    as_words,
    by_format,
    code_bytes,
    is_narrow,
    load,
    store,
    zero_codes,
)
from tokenmill.core.kernels.target import LANES, LINEAR_TILES, NATIVE_LANES, Tile
from tokenmill.core.kernels.vector import (
    F32,
    I32,
    I64,
    broadcast,
    call,
    call_lanewise,
    emit,
    joined,
    lane_numbers,
    shuffle,
    split,
    total,
    where,
)

_TRIPLES = 3 * LANES  # Winograd's steps cover whole groups of this many words
_REGISTER_BITS = 32 * NATIVE_LANES
_WORDS = ir.VectorType(I32, NATIVE_LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * NATIVE_LANES)


def _dot_shorts(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    if target.VNNI:
        x, w = b.bitcast(x, _WORDS), b.bitcast(w, _WORDS)
        return call(b, f"llvm.x86.avx512.vpdpwssd.{_REGISTER_BITS}", _WORDS, sums, x, w)
    x, w = b.bitcast(x, _SHORTS), b.bitcast(w, _SHORTS)
    if target.AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if target.AVX512 else "llvm.x86.avx2.pmadd.wd"
        return b.add(sums, call(b, name, _WORDS, x, w))
    wide = ir.VectorType(I32, _SHORTS.count)
    products = b.mul(b.sext(x, wide), b.sext(w, wide))
    even, odd = (shuffle(b, products, products, range(i, wide.count, 2)) for i in (0, 1))
    return b.add(sums, b.add(even, odd))


def _dot_bytes(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    """Unsigned `x` by signed `w`."""
    if target.VNNI:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{_REGISTER_BITS}", _WORDS, sums, x, w)
    # vpmaddubsw would saturate, so widen the even and the odd bytes instead.
    x, w, eight = b.bitcast(x, _SHORTS), b.bitcast(w, _SHORTS), _SHORTS([8] * _SHORTS.count)
    sums = _dot_shorts(b, sums, b.lshr(b.shl(x, eight), eight), b.ashr(b.shl(w, eight), eight))
    return _dot_shorts(b, sums, b.lshr(x, eight), b.ashr(w, eight))


def _dot_floats(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, w: ir.Value) -> ir.Value:
    x, w = b.bitcast(x, sums.type), b.bitcast(w, sums.type)
    return call_lanewise(b, "fmuladd", x, w, sums)


_DOTS = {4: _dot_floats, 2: _dot_shorts, 1: _dot_bytes}


def _add_codes(b: ir.IRBuilder, x: ir.Value, y: ir.Value, size: int) -> ir.Value:
    codes = ir.VectorType(ir.IntType(8 * size), 4 * NATIVE_LANES // size)
    return b.bitcast(b.add(b.bitcast(x, codes), b.bitcast(y, codes)), _WORDS)


def _whole_triples(b: ir.IRBuilder, steps: ir.Value) -> ir.Value:
    return b.sub(steps, b.urem(steps, I64(_TRIPLES)))


def _tile_product(tile_for: Callable[[str], Tile], winograd: bool = False) -> Any:
    @intrinsic
    def product(
        _: Any, out: Any, out_width: Any, x: Any, x_row: Any, x_step: Any, w: Any, w_step: Any,
        steps: Any,
    ) -> Any:  # fmt: skip
        """out[r * out_width + c] = sum over k of x[r * x_row + k * x_step] . w[k * w_step + c]

        All strides count words.
        """
        size, narrow = code_bytes(x), x.dtype == types.int8
        tile, dot = tile_for(x.dtype.name), _DOTS[size]
        kind = ir.VectorType(F32 if size == 4 else I32, NATIVE_LANES)
        columns = range(0, tile.vectors * LANES, NATIVE_LANES)

        def body(b: ir.IRBuilder, *values: ir.Value) -> None:
            out, out_width, x, x_row, x_step, w, w_step, steps = values
            x, w = b.bitcast(x, I32.as_pointer()), b.bitcast(w, I32.as_pointer())

            def zeros() -> list[list[ir.Value]]:
                return [
                    [cgutils.alloca_once_value(b, kind(None)) for _ in columns]
                    for _ in range(tile.rows)
                ]

            sums = zeros()
            paired_sums = zeros() if narrow else sums

            def word(r: int, k: ir.Value) -> ir.Value:
                offset = b.add(b.mul(I64(r), x_row), b.mul(k, x_step))
                return broadcast(b, b.load(b.gep(x, [offset])), NATIVE_LANES)

            def panel_row(k: ir.Value) -> list[ir.Value]:
                start = b.gep(w, [b.mul(k, w_step)])
                return [b.load(address(b, start, I64(c), _WORDS), align=4) for c in columns]

            def step(k: ir.Value) -> None:
                weights = panel_row(k)
                for r, row_sums in enumerate(sums):
                    x0 = word(r, k)
                    for slot, w0 in zip(row_sums, weights, strict=True):
                        b.store(dot(b, b.load(slot), x0, w0), slot)

            def double_step(k0: ir.Value, k1: ir.Value) -> None:
                first, second = panel_row(k0), panel_row(k1)
                for r, row_sums in enumerate(paired_sums):
                    x0, x1 = word(r, k0), word(r, k1)
                    for slot, w0, w1 in zip(row_sums, first, second, strict=True):
                        left, right = _add_codes(b, x0, w1, size), _add_codes(b, x1, w0, size)
                        b.store(dot(b, b.load(slot), left, right), slot)

            done = I64(0)
            if narrow or (winograd and size == 2):
                done, period = (steps, 4) if narrow else (_whole_triples(b, steps), 3)
                with cgutils.for_range_slice(b, I64(0), done, I64(period)) as (k, _):
                    double_step(k, b.add(k, I64(1)))
                    for plain in range(2, period):
                        step(b.add(k, I64(plain)))
            with cgutils.for_range_slice(b, done, steps, I64(1)) as (k, _):
                step(k)
            for r in range(tile.rows):
                for c, slot, paired_slot in zip(columns, sums[r], paired_sums[r], strict=True):
                    value, offset = b.load(slot), b.add(b.mul(I64(r), out_width), I64(c))
                    if narrow:
                        value = b.add(value, b.mul(b.load(paired_slot), kind([4] * kind.count)))
                    b.store(value, address(b, out, offset, kind), align=4)

        index = types.int64
        return emit(types.none, (out, index, x, index, index, w, index, index), body)

    return product


linear_tile = _tile_product(LINEAR_TILES.__getitem__, winograd=target.SPARE_ADDERS)
half_tile = _tile_product(
    lambda name: LINEAR_TILES[name]._replace(rows=LINEAR_TILES[name].rows // 2), target.SPARE_ADDERS
)
score_tile = _tile_product(lambda _: target.SCORE_TILE)
mix_tile = _tile_product(lambda _: target.MIX_TILE)

tile_rows = by_format(**{name: tile.rows for name, tile in LINEAR_TILES.items()})
panel_width = by_format(**{name: tile.vectors * LANES for name, tile in LINEAR_TILES.items()})
uses_pairs = by_format(float32=0, int16=int(target.SPARE_ADDERS), uint8=0, int8=1)


@intrinsic
def _add_products(_: Any, sums: Any, x: Any, y: Any, codes: Any) -> Any:
    """One dot step on 16 words in the format of `codes`."""

    def body(b: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        if values[0].type.count == NATIVE_LANES:
            return (_dot_bytes if code_bytes(codes) == 1 else _dot_shorts)(b, *values[:3])
        halves = zip(*(split(b, value) for value in values[:3]), strict=True)
        return joined(b, [body(b, *half) for half in halves])

    return emit(sums, (sums, x, y, codes), body)


@inline
def pair_products(codes: Pointer, steps: int) -> int:
    """What Winograd's steps add to every sum of this row of codes. Reads one word past them."""
    words, lanes = as_words(codes), lane_numbers(LANES)
    sums = lanes * 0
    if is_narrow(codes):
        for k in range(0, steps, LANES):
            sums = _add_products(sums, load(words, k, LANES), load(words, k + 1, LANES), codes)
        return 4 * total(where(lanes % 4 < 1, sums, 0))
    for group in range(0, steps - steps % _TRIPLES, _TRIPLES):
        for start in range(0, _TRIPLES, LANES):
            firsts = where((lanes + start) % 3 < 1, load(words, group + start, LANES), 0)
            sums = _add_products(sums, firsts, load(words, group + start + 1, LANES), codes)
    return total(sums)


@inline
def sign_bytes(codes: Pointer, steps: int) -> int:
    """Make a row of weights signed. Returns its sum with zeros, which is in all of its sums."""
    words, lanes, zeros = as_words(codes), lane_numbers(LANES), zero_codes(codes)
    sums, paired = lanes * 0, lanes * 0
    for k in range(0, steps, LANES):
        store(words, k, load(words, k, LANES) ^ zeros)
    for k in range(0, steps, LANES):
        sums = _add_products(sums, zeros, load(words, k, LANES), codes)
        if is_narrow(codes):
            unsigned = load(words, k + 1, LANES) ^ zeros
            paired = _add_products(paired, unsigned, load(words, k, LANES), codes)
    return total(where(lanes % 4 < 1, paired * 4, sums) if is_narrow(codes) else sums)
