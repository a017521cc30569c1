"""The register tile under every product.

A step takes one word from each row, broadcasts it, and multiplies it into a row of a panel.

Where the CPU has spare adders, two steps can become one, by Winograd's identity

    x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1.

The last two terms belong to a row and to a column alone, so they are computed once.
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

from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.kernels.compiler import inline
from tokenmill.core.backends.cpu.kernels.dot import DOTS, WORDS, add_codes, dot_step
from tokenmill.core.backends.cpu.kernels.memory import (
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
from tokenmill.core.backends.cpu.kernels.target import LANES, LINEAR_TILES, NATIVE_LANES, Tile
from tokenmill.core.backends.cpu.kernels.vector import (
    F32,
    I32,
    I64,
    Ints,
    broadcast,
    emit,
    lane_numbers,
    neighbours,
    shuffle,
    total,
    where,
)
from tokenmill.core.shapes import BLOCK

_TRIPLES = 3 * LANES  # in a linear layer, int16 pairs cover whole groups of this many words
_FEWEST_WORTH_PAIRING = 12  # words, where a tile has to find its own pair products

_PAIRED = {"float32": 0, "int16": int(target.SPARE_ADDERS), "uint8": 0, "int8": 1}

Slots = list[list[ir.Value]]  # a sum's place, for each row and each vector of columns


class _Writer:
    """Writes the code of one tile."""

    def __init__(self, b: ir.IRBuilder, tile: Tile, size: int, *operands: ir.Value) -> None:
        self.b, self.tile, self.size = b, tile, size
        x, self.x_row, self.x_step, w, self.w_step, self.steps = operands
        self.x, self.w = b.bitcast(x, I32.as_pointer()), b.bitcast(w, I32.as_pointer())
        self.kind = ir.VectorType(F32 if size == 4 else I32, NATIVE_LANES)
        self.columns = range(0, tile.vectors * LANES, NATIVE_LANES)
        self.sums, self.coarse = self.zeros(tile.rows), self.zeros(tile.rows)

    def zeros(self, rows: int) -> Slots:
        return [
            [cgutils.alloca_once_value(self.b, self.kind(None)) for _ in self.columns]
            for _ in range(rows)
        ]

    def word(self, r: int, k: ir.Value) -> ir.Value:
        b = self.b
        offset = b.add(b.mul(I64(r), self.x_row), b.mul(k, self.x_step))
        return broadcast(b, b.load(b.gep(self.x, [offset])), NATIVE_LANES)

    def vector(self, base: ir.Value, step: ir.Value, k: ir.Value, first: int) -> ir.Value:
        b = self.b
        return b.load(address(b, base, b.add(b.mul(k, step), I64(first)), WORDS), align=4)

    def panel_row(self, k: ir.Value) -> list[ir.Value]:
        return [self.vector(self.w, self.w_step, k, c) for c in self.columns]

    def add_product(self, slot: ir.Value, x: ir.Value, w: ir.Value) -> None:
        self.b.store(DOTS[self.size](self.b, self.b.load(slot), x, w), slot)

    def step(self, k: ir.Value) -> None:
        weights = self.panel_row(k)
        for r, row_sums in enumerate(self.sums):
            x0 = self.word(r, k)
            for slot, w0 in zip(row_sums, weights, strict=True):
                self.add_product(slot, x0, w0)

    def paired_steps(self, k: ir.Value, period: int, paired_sums: Slots) -> None:
        """Words k and k + 1 in one step, and the rest of the period plainly."""
        b, following = self.b, self.b.add(k, I64(1))
        first, second = self.panel_row(k), self.panel_row(following)
        for r, row_sums in enumerate(paired_sums):
            x0, x1 = self.word(r, k), self.word(r, following)
            for slot, w0, w1 in zip(row_sums, first, second, strict=True):
                left, right = add_codes(b, x0, w1, self.size), add_codes(b, x1, w0, self.size)
                self.add_product(slot, left, right)
        for plain in range(2, period):
            self.step(b.add(k, I64(plain)))

    def adjust(self, change: Callable[[ir.Value, int, int], ir.Value]) -> None:
        for r, row_sums in enumerate(self.sums):
            for c, slot in enumerate(row_sums):
                self.b.store(change(self.b.load(slot), r, c), slot)

    def begin_at(self, column_offsets: ir.Value, row_offsets: ir.Value, format: str) -> None:
        """Start the sums at what takes out the zero point and the pair products."""
        b, zero = self.b, I64(0)
        if format == "uint8" or _PAIRED[format]:
            starts = [self.vector(column_offsets, zero, zero, c) for c in self.columns]
            self.adjust(lambda _, r, c: starts[c])
        for r in range(self.tile.rows if _PAIRED[format] else 0):
            start = broadcast(b, b.load(b.gep(row_offsets, [I64(r)])), NATIVE_LANES)
            for slot in (self.coarse if format == "int8" else self.sums)[r]:
                b.store(b.add(b.load(slot), start), slot)

    def plain(self, start: ir.Value) -> None:
        with cgutils.for_range_slice(self.b, start, self.steps, I64(1)) as (k, _):
            self.step(k)

    def narrow(self) -> None:
        b, coarse, four = self.b, self.coarse, WORDS([4] * NATIVE_LANES)
        with cgutils.for_range_slice(b, I64(0), self.steps, I64(4)) as (k, _):
            self.paired_steps(k, 4, coarse)
        self.adjust(lambda value, r, c: b.add(value, b.mul(b.load(coarse[r][c]), four)))

    def triples(self) -> None:
        b = self.b
        paired = b.sub(self.steps, b.urem(self.steps, I64(_TRIPLES)))
        with cgutils.for_range_slice(b, I64(0), paired, I64(3)) as (k, _):
            self.paired_steps(k, 3, self.sums)
        self.plain(paired)

    def corrected_triples(self) -> None:
        """Finds the pair products and takes them out. The rows of x must lie side by side."""
        b = self.b
        worth_it = b.icmp_signed(">=", self.steps, I64(_FEWEST_WORTH_PAIRING))
        paired = b.select(worth_it, b.sub(self.steps, b.urem(self.steps, I64(3))), I64(0))
        with b.if_then(worth_it):
            of_columns, (of_rows, *_) = self.zeros(2)
            with cgutils.for_range_slice(b, I64(0), paired, I64(3)) as (k, _):
                pair = k, b.add(k, I64(1))
                self.add_product(of_rows, *(self.vector(self.x, self.x_step, i, 0) for i in pair))
                for slot, *weights in zip(of_columns, *map(self.panel_row, pair), strict=True):
                    self.add_product(slot, *weights)
                self.paired_steps(k, 3, self.sums)
            rows = b.load(of_rows)
            self.adjust(
                lambda value, r, c: b.sub(
                    b.sub(value, b.load(of_columns[c])), shuffle(b, rows, rows, [r] * NATIVE_LANES)
                )
            )
        self.plain(paired)

    def store(self, out: ir.Value, out_width: ir.Value) -> None:
        b = self.b
        for r, row_sums in enumerate(self.sums):
            for c, slot in zip(self.columns, row_sums, strict=True):
                offset = b.add(b.mul(I64(r), out_width), I64(c))
                b.store(b.load(slot), address(b, out, offset, self.kind), align=4)


def _linear_product(divisor: int) -> Any:
    @intrinsic
    def product(
        _: Any, out: Any, x: Any, panel: Any, steps: Any, column_offsets: Any, row_offsets: Any
    ) -> Any:
        """out [row, 64] = x [row, steps] . panel [steps, column], in words, with the offsets."""
        format = x.dtype.name
        tile = Tile(LINEAR_TILES[format].rows // divisor, LINEAR_TILES[format].vectors)

        def body(b: ir.IRBuilder, *values: ir.Value) -> None:
            place, rows, columns, count, *offsets = values
            across = I64(tile.vectors * LANES)
            writer = _Writer(b, tile, code_bytes(x), rows, count, I64(1), columns, across, count)
            writer.begin_at(offsets[0], offsets[1], format)
            if format == "int8":
                writer.narrow()
            elif _PAIRED[format]:
                writer.triples()
            else:
                writer.plain(I64(0))
            writer.store(place, I64(BLOCK))

        return emit(types.none, (out, x, panel, types.int64, column_offsets, row_offsets), body)

    return product


def _strided_product(tile: Tile, pair_shorts: bool) -> Any:
    @intrinsic
    def product(
        _: Any, out: Any, out_width: Any, x: Any, x_row: Any, x_step: Any, w: Any, w_step: Any,
        steps: Any,
    ) -> Any:  # fmt: skip
        """out[r * out_width + c] = sum over k of x[r * x_row + k * x_step] . w[k * w_step + c]

        All strides count words.
        """

        def body(b: ir.IRBuilder, place: ir.Value, width: ir.Value, *operands: ir.Value) -> None:
            writer = _Writer(b, tile, code_bytes(x), *operands)
            if pair_shorts and x.dtype == types.int16:
                writer.corrected_triples()
            else:
                writer.plain(I64(0))
            writer.store(place, width)

        index = types.int64
        return emit(types.none, (out, index, x, index, index, w, index, index), body)

    return product


linear_tile, half_tile = _linear_product(1), _linear_product(2)
score_tile = _strided_product(target.SCORE_TILE, pair_shorts=False)
mix_tile = _strided_product(target.MIX_TILE, pair_shorts=target.SPARE_ADDERS)

tile_rows = by_format(**{name: tile.rows for name, tile in LINEAR_TILES.items()})
panel_width = by_format(**{name: tile.vectors * LANES for name, tile in LINEAR_TILES.items()})
uses_pairs = by_format(**_PAIRED)


@inline
def short_offset(codes: Pointer, steps: int) -> int:
    """Minus the pair products of a row of int16. Reads one word past it."""
    words, lanes = as_words(codes), lane_numbers(LANES)
    sums = lanes * 0
    for group in range(0, steps - steps % _TRIPLES, _TRIPLES):
        for start in range(0, _TRIPLES, LANES):
            firsts = where((lanes + start) % 3 < 1, load(words, group + start, LANES), 0)
            sums = dot_step(sums, firsts, load(words, group + start + 1, LANES), codes)
    return -total(sums)


@inline
def add_narrow_pairs(sums: Ints, codes: Pointer) -> Ints:
    """Take in a block of narrow codes, for `narrow_offset`."""
    words = load(as_words(codes), 0, LANES)
    return dot_step(sums, words, neighbours(words), codes)


@inline
def narrow_offset(sums: Ints) -> int:
    """Minus the pair products of a row of narrow codes, in double steps."""
    return -total(where(lane_numbers(LANES) % 4 < 1, sums, 0))


@inline
def sign_bytes(codes: Pointer, steps: int) -> int:
    """Make a row of weights signed. Returns minus its sum with a row of zeros."""
    words, lanes, zeros = as_words(codes), lane_numbers(LANES), zero_codes(codes)
    sums, paired = lanes * 0, lanes * 0
    for k in range(0, steps, LANES):
        signed = load(words, k, LANES) ^ zeros
        store(words, k, signed)
        sums = dot_step(sums, zeros, signed, codes)
        if is_narrow(codes):
            paired = dot_step(paired, neighbours(signed) ^ zeros, signed, codes)
    if is_narrow(codes):
        return 4 * narrow_offset(paired) - total(where(lanes % 4 < 1, 0, sums))
    return -total(sums)
