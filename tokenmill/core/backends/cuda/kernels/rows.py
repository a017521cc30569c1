"""Kernels that make one pass over rows: copy, add, norm, rotate, pool and measure."""

import numpy as np
import triton
import triton.language as tl

from tokenmill.core.backends.cuda.kernels.common import (
    BLOCK,
    Scaled,
    block_of_rows,
    count_blocks,
    count_tiles,
    load_floats,
)
from tokenmill.core.backends.cuda.runtime import Array, Grid, Runtime
from tokenmill.core.models.parts import Heads, Norm

_ROWS = 32  # that a program takes one block of
_NORMED_VALUES = 4096  # by one program, unless a row has more


@triton.jit
def _copy_rows(
    x: tl.tensor, scale: tl.tensor, sources: tl.tensor, addend: tl.tensor, addend_scale: tl.tensor,
    out: tl.tensor, rows: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = block_of_rows(blocks, ROWS)
    mask = row < rows
    width = blocks * BLOCK
    source = row
    if sources is not None:
        source = tl.load(sources + row, mask, 0).to(tl.int64)
    y = load_floats(x + source * width + column, mask) * scale
    if addend is not None:
        y += load_floats(addend + row * width + column, mask) * addend_scale
    tl.store(out + row * width + column, y, mask)


def _copy(runtime: Runtime, x: Scaled, sources: Array | None, addend: Scaled, out: Array) -> Array:
    blocks = count_blocks(out)
    grid = Grid(count_tiles(len(out), _ROWS) * blocks)
    runtime.launch(_copy_rows, grid, *x, sources, *addend, out, len(out), blocks, ROWS=_ROWS)
    return out


def take(runtime: Runtime, x: Array, sources: Array) -> Array:
    out = runtime.empty((len(sources), x.shape[1]), x.dtype)
    return _copy(runtime, Scaled(x), sources, Scaled(None), out)


def add(runtime: Runtime, x: Scaled, addend: Scaled) -> Array:
    return _copy(runtime, x, None, addend, runtime.empty(x.values.shape, np.float32))


def to_float32(runtime: Runtime, x: Scaled) -> Array:
    if x.values.dtype == np.float32 and x.scale == 1:
        return x.values
    return add(runtime, x, Scaled(None))


@triton.jit
def _normalize(
    x: tl.tensor, scale: tl.tensor, affine: tl.tensor, out: tl.tensor, out_factor: tl.tensor,
    rows: tl.tensor, blocks: tl.tensor, width: tl.tensor, epsilon: tl.tensor,
    CENTRE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    padded_width = blocks * BLOCK
    is_column = column < padded_width
    mask = (row < rows) & is_column
    place = row * padded_width + column

    y = tl.where(column < width, load_floats(x + place, mask) * scale, 0.0)
    if CENTRE:
        y = tl.where(column < width, y - tl.sum(y, 1)[:, None] / width, 0.0)
    variance = tl.sum(y * y, 1)[:, None] / width
    # Squares that overflow must give NaN, and not a row of zeros.
    factor = tl.rsqrt(variance + epsilon) + variance * 0
    weight = load_floats(affine + column, is_column)
    bias = load_floats(affine + padded_width + column, is_column)
    tl.store(out + place, tl.fma(y * factor, weight, bias) * out_factor, mask)


def normalize(runtime: Runtime, x: Scaled, norm: Norm, affine: Array, out: Scaled) -> None:
    rows, padded_width = x.values.shape
    columns = triton.next_power_of_2(padded_width)
    tile_rows = max(1, _NORMED_VALUES // columns)
    warps = 4 if columns <= _NORMED_VALUES else 16
    runtime.launch(
        _normalize, Grid(count_tiles(rows, tile_rows), warps),
        *x, affine, out.values, 1 / out.scale,
        rows, count_blocks(x.values), norm.width, norm.epsilon,
        CENTRE=norm.centre, ROWS=tile_rows, COLUMNS=columns,
    )  # fmt: skip


@triton.jit
def _rotate(
    qkv: tl.tensor, scale: tl.tensor, blocks: tl.tensor, table: tl.tensor, table_rows: tl.tensor,
    weights: tl.tensor, size: tl.tensor, epsilon: tl.tensor, out: tl.tensor, out_factor: tl.tensor,
    rows: tl.tensor, heads: tl.tensor, HALF: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Some rows of one head. PAIRS is HALF its width, rounded up to a power of 2."""
    row = (tl.program_id(0) // heads * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    column = tl.program_id(0) % heads * (2 * HALF) + pair
    mask = (row < rows) & (pair < HALF)
    source = qkv + row * (blocks * BLOCK) + column
    first = load_floats(source, mask) * scale
    second = load_floats(source + HALF, mask) * scale
    if weights is not None:
        variance = tl.sum(first * first + second * second, 1)[:, None] / size
        factor = tl.rsqrt(variance + epsilon)
        first *= factor * load_floats(weights + column, pair < HALF)
        second *= factor * load_floats(weights + column + HALF, pair < HALF)

    table_row = tl.load(table_rows + row, row < rows, 0).to(tl.int64)
    cos = load_floats(table + table_row * (2 * HALF) + pair, mask)
    sin = load_floats(table + table_row * (2 * HALF) + HALF + pair, mask)
    place = out + row * (heads * 2 * HALF) + column
    tl.store(place, (first * cos - second * sin) * out_factor, mask)
    tl.store(place + HALF, (first * sin + second * cos) * out_factor, mask)


def rotate(
    runtime: Runtime,
    qkv: Scaled,
    heads: Heads,
    table: Array,
    table_rows: Array,
    norm_weights: Array | None,
    epsilon: float,
    out: Scaled,
) -> None:
    """`out` [token, (query heads, key heads)] gets each head after its norm and its RoPE."""
    rows = len(qkv.values)
    count = heads.count + heads.kv_count
    half = heads.width // 2
    pairs = triton.next_power_of_2(half)
    tile_rows = 1024 // pairs
    runtime.launch(
        _rotate, Grid(count_tiles(rows, tile_rows) * count),
        *qkv, count_blocks(qkv.values), table, table_rows, norm_weights, heads.size, epsilon,
        out.values, 1 / out.scale, rows, count, HALF=half, PAIRS=pairs, ROWS=tile_rows,
    )  # fmt: skip


@triton.jit
def _reduce_rows(
    x: tl.tensor, scale: tl.tensor, bounds: tl.tensor, out: tl.tensor, blocks: tl.tensor,
    REDUCTION: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    width = blocks * BLOCK
    start = tl.load(bounds + 2 * sequence)
    stop = tl.load(bounds + 2 * sequence + 1)

    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    maxima = tl.full((ROWS, BLOCK), float("-inf"), tl.float32)
    for first in range(start, stop, ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        y = load_floats(x + row * width + column[None, :], row < stop) * scale
        if REDUCTION == "mean square":
            y = y * y
        sums += y
        maxima = tl.where((row < stop) & (y > maxima), y, maxima)

    result = tl.sum(sums, 0) / (stop - start)
    if REDUCTION == "max":
        result = tl.max(maxima, 0) + result * 0  # a maximum alone would pass over a NaN
    tl.store(out + sequence * width + column, result)


def reduce_rows(runtime: Runtime, x: Scaled, bounds: Array, reduction: str) -> Array:
    """Each column's "mean", "mean square" or "max", for each (start, stop) of rows."""
    blocks = count_blocks(x.values)
    out = runtime.empty((len(bounds), x.values.shape[1]), np.float32)
    grid = Grid(len(bounds) * blocks)
    runtime.launch(_reduce_rows, grid, *x, bounds, out, blocks, REDUCTION=reduction, ROWS=_ROWS)
    return out


@triton.jit
def _measure_rows(
    x: tl.tensor, channels: tl.tensor, out: tl.tensor, rows: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    width = blocks * BLOCK
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    products = tl.zeros((ROWS, BLOCK), tl.float32)
    for block in range(blocks):
        column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        y = load_floats(x + row[:, None] * width + column, row[:, None] < rows)
        weighted = y * tl.load(channels + column)
        squares += weighted * weighted
        products += y * tl.load(channels + width + column)
    tl.store(out + row, tl.sqrt(tl.sum(squares, 1)), row < rows)
    tl.store(out + rows + row, tl.sum(products, 1), row < rows)


def measure_rows(runtime: Runtime, x: Array, channels: Array) -> Array:
    """[2, row]: the length of each row times channels[0], and its product with channels[1]."""
    rows = len(x)
    out = runtime.empty((2, rows), np.float32)
    grid = Grid(count_tiles(rows, _ROWS))
    runtime.launch(_measure_rows, grid, x, channels, out, rows, count_blocks(x), ROWS=_ROWS)
    return out
