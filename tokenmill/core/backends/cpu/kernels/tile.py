"""The register tile under every product.

A step takes one word from each row, broadcasts it, and multiplies it into a row of a panel.

Where the CPU has spare adders, two steps can become one, by Winograd's identity

    x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1.

The last two terms, the pair products, belong to a row and to a column alone, so `offsets.py`
computes them once. Sums wrap modulo 2**32, so the result is exact, but the additions need a spare
bit in each code.

- int16 codes have one. Two words in three are paired, which keeps every pipe busy.
- Bytes have none. Narrow codes make one in half of their words, by counting those in twos. That
  costs 1.6 times the error, and a second set of sums.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.kernels.codegen import (
    F32,
    I32,
    I64,
    address,
    broadcast,
    emit,
    filled,
    shuffle,
)
from tokenmill.core.backends.cpu.kernels.dot import DOTS, WORDS, add_codes
from tokenmill.core.backends.cpu.kernels.formats import (
    NARROW_PAIR_UNIT,
    NARROW_PERIOD,
    by_format,
    code_bytes,
)
from tokenmill.core.backends.cpu.kernels.target import LANES, LINEAR_TILES, NATIVE_LANES, Tile
from tokenmill.core.shapes import BLOCK

PAIRS_INT16 = target.SPARE_ADDERS
INT16_PERIOD = 3  # words: a pair, and a plain one
INT16_GROUP = INT16_PERIOD * LANES  # in a linear layer, pairs cover whole groups of this many words
_FEWEST_WORTH_PAIRING = 12  # words, where a tile has to find its own pair products

# A slot is the place of one register of sums. LLVM keeps them all in registers.
Slots = list[ir.Value]


class _Operands(NamedTuple):
    """sums[r, c] += x[r * x_row_stride + k * x_stride] . w[k * w_stride + c], for k < depth."""

    x: ir.Value
    x_row_stride: ir.Value
    x_stride: ir.Value
    w: ir.Value
    w_stride: ir.Value
    depth: ir.Value


class _TileWriter:
    """Writes the code of one tile. Strides and positions count words."""

    def __init__(self, b: ir.IRBuilder, tile: Tile, size: int, operands: _Operands) -> None:
        self.b = b
        self.size = size  # of a code, in bytes
        self.operands = operands
        self.x = b.bitcast(operands.x, I32.as_pointer())
        self.w = b.bitcast(operands.w, I32.as_pointer())
        self.sum_type = ir.VectorType(F32 if size == 4 else I32, NATIVE_LANES)
        self.columns = range(0, tile.vectors * LANES, NATIVE_LANES)  # where each register begins
        self.sums = [self.new_slots() for _ in range(tile.rows)]
        self.narrow_pair_sums = [self.new_slots() for _ in range(tile.rows)]

    def new_slots(self) -> Slots:
        """A row of sums, at zero."""
        return [cgutils.alloca_once_value(self.b, self.sum_type(None)) for _ in self.columns]

    @contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, period: int) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.b, start, stop, I64(period)) as (k, _):
            yield k

    def round_down(self, count: ir.Value, multiple: int) -> ir.Value:
        return self.b.sub(count, self.b.urem(count, I64(multiple)))

    def load_words(self, base: ir.Value, offset: ir.Value) -> ir.Value:
        return self.b.load(address(self.b, base, offset, WORDS), align=4)

    def row_word(self, r: int, k: ir.Value) -> ir.Value:
        """Word k of row r, in every lane."""
        b = self.b
        row_start = b.mul(I64(r), self.operands.x_row_stride)
        offset = b.add(row_start, b.mul(k, self.operands.x_stride))
        return broadcast(b, b.load(b.gep(self.x, [offset])), NATIVE_LANES)

    def panel_row(self, k: ir.Value) -> list[ir.Value]:
        """Word k of every column."""
        b = self.b
        registers = []
        for column in self.columns:
            offset = b.add(b.mul(k, self.operands.w_stride), I64(column))
            registers.append(self.load_words(self.w, offset))
        return registers

    def add_product(self, slot: ir.Value, x: ir.Value, w: ir.Value) -> None:
        dot = DOTS[self.size]
        self.b.store(dot(self.b, self.b.load(slot), x, w), slot)

    def plain_step(self, k: ir.Value) -> None:
        weights = self.panel_row(k)
        for r, slots in enumerate(self.sums):
            x = self.row_word(r, k)
            for slot, w in zip(slots, weights, strict=True):
                self.add_product(slot, x, w)

    def paired_steps(self, k: ir.Value, period: int, pair_sums: list[Slots]) -> None:
        """Words k and k + 1 in one step, and the rest of the period plainly."""
        b = self.b
        next_k = b.add(k, I64(1))
        first_weights = self.panel_row(k)
        second_weights = self.panel_row(next_k)
        for r, slots in enumerate(pair_sums):
            x0 = self.row_word(r, k)
            x1 = self.row_word(r, next_k)
            for slot, w0, w1 in zip(slots, first_weights, second_weights, strict=True):
                left = add_codes(b, x0, w1, self.size)
                right = add_codes(b, x1, w0, self.size)
                self.add_product(slot, left, right)
        for plain in range(2, period):
            self.plain_step(b.add(k, I64(plain)))

    def start_at_column_offsets(self, offsets: ir.Value) -> None:
        starts = [self.load_words(offsets, I64(column)) for column in self.columns]
        for slots in self.sums:
            for slot, start in zip(slots, starts, strict=True):
                self.b.store(start, slot)

    def add_row_offsets(self, offsets: ir.Value, sums: list[Slots]) -> None:
        b = self.b
        for r, slots in enumerate(sums):
            offset = broadcast(b, b.load(b.gep(offsets, [I64(r)])), NATIVE_LANES)
            for slot in slots:
                b.store(b.add(b.load(slot), offset), slot)

    def plain_loop(self, start: ir.Value) -> None:
        with self.loop(start, self.operands.depth, 1) as k:
            self.plain_step(k)

    def narrow_loop(self) -> None:
        b = self.b
        with self.loop(I64(0), self.operands.depth, NARROW_PERIOD) as k:
            self.paired_steps(k, NARROW_PERIOD, self.narrow_pair_sums)
        unit = filled(WORDS, NARROW_PAIR_UNIT)
        for slots, pair_slots in zip(self.sums, self.narrow_pair_sums, strict=True):
            for slot, pair_slot in zip(slots, pair_slots, strict=True):
                b.store(b.add(b.load(slot), b.mul(b.load(pair_slot), unit)), slot)

    def paired_int16_loop(self) -> None:
        """For sums whose offsets take out the pair products."""
        paired_depth = self.round_down(self.operands.depth, INT16_GROUP)
        with self.loop(I64(0), paired_depth, INT16_PERIOD) as k:
            self.paired_steps(k, INT16_PERIOD, self.sums)
        self.plain_loop(paired_depth)

    def corrected_int16_loop(self) -> None:
        """Finds the pair products and takes them out. The rows of x must lie side by side."""
        b = self.b
        depth = self.operands.depth
        worth_pairing = b.icmp_signed(">=", depth, I64(_FEWEST_WORTH_PAIRING))
        paired_depth = b.select(worth_pairing, self.round_down(depth, INT16_PERIOD), I64(0))
        with b.if_then(worth_pairing):
            of_columns = self.new_slots()
            of_rows = self.new_slots()[0]  # a lane for each row
            with self.loop(I64(0), paired_depth, INT16_PERIOD) as k:
                self.add_pair_products(k, of_rows, of_columns)
                self.paired_steps(k, INT16_PERIOD, self.sums)
            self.subtract_pair_products(of_rows, of_columns)
        self.plain_loop(paired_depth)

    def add_pair_products(self, k: ir.Value, of_rows: ir.Value, of_columns: Slots) -> None:
        b = self.b
        next_k = b.add(k, I64(1))
        x0 = self.load_words(self.x, b.mul(k, self.operands.x_stride))
        x1 = self.load_words(self.x, b.mul(next_k, self.operands.x_stride))
        self.add_product(of_rows, x0, x1)
        for slot, w0, w1 in zip(of_columns, self.panel_row(k), self.panel_row(next_k), strict=True):
            self.add_product(slot, w0, w1)

    def subtract_pair_products(self, of_rows: ir.Value, of_columns: Slots) -> None:
        b = self.b
        rows = b.load(of_rows)
        for r, slots in enumerate(self.sums):
            for slot, of_column in zip(slots, of_columns, strict=True):
                sums = b.sub(b.load(slot), b.load(of_column))
                of_row = shuffle(b, rows, rows, [r] * NATIVE_LANES)
                b.store(b.sub(sums, of_row), slot)

    def store(self, out: ir.Value, out_stride: ir.Value) -> None:
        b = self.b
        for r, slots in enumerate(self.sums):
            for column, slot in zip(self.columns, slots, strict=True):
                offset = b.add(b.mul(I64(r), out_stride), I64(column))
                b.store(b.load(slot), address(b, out, offset, self.sum_type), align=4)


def _linear_product(row_divisor: int) -> Any:
    @intrinsic
    def product(
        _: Any, out: Any, x: Any, panel: Any, depth: Any, column_offsets: Any, row_offsets: Any
    ) -> Any:
        """out [row, 64] = x [row, depth] . panel [depth, column], in words, with the offsets."""
        format = x.dtype.name
        size = code_bytes(x)
        whole_tile = LINEAR_TILES[format]
        tile = Tile(whole_tile.rows // row_divisor, whole_tile.vectors)

        def body(b: ir.IRBuilder, *values: ir.Value) -> None:
            out, x, panel, depth, column_offsets, row_offsets = values
            operands = _Operands(x, depth, I64(1), panel, I64(tile.vectors * LANES), depth)
            writer = _TileWriter(b, tile, size, operands)
            if format == "int8":
                writer.start_at_column_offsets(column_offsets)
                writer.add_row_offsets(row_offsets, writer.narrow_pair_sums)
                writer.narrow_loop()
            elif format == "int16" and PAIRS_INT16:
                writer.start_at_column_offsets(column_offsets)
                writer.add_row_offsets(row_offsets, writer.sums)
                writer.paired_int16_loop()
            elif format == "uint8":
                writer.start_at_column_offsets(column_offsets)
                writer.plain_loop(I64(0))
            else:
                writer.plain_loop(I64(0))
            writer.store(out, I64(BLOCK))

        return emit(types.none, (out, x, panel, types.int64, column_offsets, row_offsets), body)

    return product


def _strided_product(tile: Tile, pair_int16: bool) -> Any:
    @intrinsic
    def product(
        _: Any, out: Any, out_stride: Any, x: Any, x_row_stride: Any, x_stride: Any, w: Any,
        w_stride: Any, depth: Any,
    ) -> Any:  # fmt: skip
        """out[r * out_stride + c] = the sums that `_Operands` describes. Strides count words."""

        def body(b: ir.IRBuilder, out: ir.Value, out_stride: ir.Value, *values: ir.Value) -> None:
            writer = _TileWriter(b, tile, code_bytes(x), _Operands(*values))
            if pair_int16 and x.dtype == types.int16:
                writer.corrected_int16_loop()
            else:
                writer.plain_loop(I64(0))
            writer.store(out, out_stride)

        index = types.int64
        return emit(types.none, (out, index, x, index, index, w, index, index), body)

    return product


linear_tile = _linear_product(row_divisor=1)
half_tile = _linear_product(row_divisor=2)
score_tile = _strided_product(target.SCORE_TILE, pair_int16=False)
mix_tile = _strided_product(target.MIX_TILE, pair_int16=PAIRS_INT16)

tile_rows = by_format(**{name: tile.rows for name, tile in LINEAR_TILES.items()})
panel_width = by_format(**{name: tile.vectors * LANES for name, tile in LINEAR_TILES.items()})
