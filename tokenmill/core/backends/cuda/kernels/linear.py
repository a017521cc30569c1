"""The matrix product, in float32, float16 or int8, with its bias, activation and residual."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from tokenmill.core import shapes
from tokenmill.core.backends.cuda.kernels.common import (
    BLOCK,
    Scaled,
    count_blocks,
    count_tiles,
    load_floats,
)
from tokenmill.core.backends.cuda.kernels.nonlinear import activate, gate
from tokenmill.core.backends.cuda.runtime import Array, Grid, Runtime


class Operand(NamedTuple):
    """One side of a product. Row r stands for `codes[r] * row_scales[r] * scale`."""

    codes: Array  # [row, input]
    row_scales: Array | None = None
    scale: float = 1.0


class Panel(NamedTuple):
    """Consecutive outputs of a matrix, from output `first`."""

    first: int
    codes: Array  # [output, input]
    row_scales: Array | None
    bias: Array


class Tile(NamedTuple):
    """What one program computes. `step` is how many inputs it adds at a time."""

    rows: int
    columns: int
    step: int
    warps: int
    stages: int

    def grid(self, x: Operand, panel: Panel) -> Grid:
        down = count_tiles(len(x.codes), self.rows)
        across = count_tiles(len(panel.codes), self.columns)
        return Grid(down * across, self.warps, self.stages)


def choose_tile(runtime: Runtime, panel: Panel) -> Tile:
    """By the weights and the GPU, and never by the batch."""
    outputs, inputs = panel.codes.shape
    if panel.codes.dtype == np.float32:
        return Tile(rows=64, columns=64, step=32, warps=4, stages=2)
    step = 64
    if panel.codes.dtype == np.int8 and inputs % 128 == 0:
        step = 128
    # Hopper has the shared memory for a wide tile. A short sum cannot hide that tile's epilogue.
    if runtime.capability == 90 and outputs % 256 == 0 and inputs >= 1024:
        return Tile(rows=128, columns=256, step=step, warps=8, stages=3)
    if runtime.capability != 90 and panel.codes.dtype == np.int8:
        return Tile(rows=128, columns=128, step=step, warps=8, stages=3)  # 4 would spill registers
    # Two such programs fit a multiprocessor, so one multiplies while the other stores.
    return Tile(rows=128, columns=128, step=step, warps=4, stages=3)


@triton.jit
def place_of_tile(
    output_blocks: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, and which tile of columns it has. Neighbours share rows in L2."""
    across = tl.cdiv(output_blocks * BLOCK, COLUMNS)
    program = tl.program_id(0)
    row = program // across * ROWS + tl.arange(0, ROWS)
    return row.to(tl.int64), program % across


@triton.jit
def sum_products(
    x: tl.tensor, weights: tl.tensor, rows: tl.tensor, inputs: tl.tensor, outputs: tl.tensor,
    row: tl.tensor, column: tl.tensor, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[row, column], of the codes. Places past the ends hold nothing of use."""
    # Reading the last row again spares the loop any masks.
    x_row = tl.minimum(row, rows - 1)
    weight_row = tl.minimum(column, outputs - 1)
    step = tl.arange(0, STEP)
    x_pointers = x + x_row[:, None] * inputs + step[None, :]
    weight_pointers = weights + weight_row[None, :] * inputs + step[:, None]

    sum_type: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((row.shape[0], column.shape[0]), sum_type)
    for _ in range(0, inputs, STEP):
        left = tl.load(x_pointers)
        right = tl.load(weight_pointers)
        # Without "ieee", float32 would be cut to 11 bits.
        sums = tl.dot(left, right, sums, input_precision="ieee", out_dtype=sum_type)
        x_pointers += STEP
        weight_pointers += STEP
    return sums


@triton.jit
def scale_and_bias(
    sums: tl.tensor, x_scales: tl.tensor, x_scale: tl.tensor, weight_scales: tl.tensor,
    bias: tl.tensor, rows: tl.tensor, outputs: tl.tensor, row: tl.tensor, column: tl.tensor,
) -> tl.tensor:  # fmt: skip
    y = sums.to(tl.float32)
    if x_scales is not None:
        y *= load_floats(x_scales + row, row < rows)[:, None]
    scales = tl.full(column.shape, 1.0, tl.float32) * x_scale
    if weight_scales is not None:
        scales *= load_floats(weight_scales + column, column < outputs)
    return tl.fma(y, scales[None, :], load_floats(bias + column, column < outputs)[None, :])


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its left columns, and its right ones."""
    by_half = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
    return tl.split(tl.permute(by_half, (0, 2, 1)))


@triton.jit
def _linear(
    x: tl.tensor, x_scales: tl.tensor, x_scale: tl.tensor,
    weights: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor,
    rows: tl.tensor, input_blocks: tl.tensor, output_blocks: tl.tensor, first_block: tl.tensor,
    addend: tl.tensor, addend_scale: tl.tensor,
    out: tl.tensor, out_factor: tl.tensor, out_blocks: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = place_of_tile(output_blocks, ROWS, COLUMNS)
    outputs = output_blocks * BLOCK
    tile_columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    sums = sum_products(x, weights, rows, input_blocks * BLOCK, outputs, row, tile_columns, STEP)

    # The whole tile's sums, results and addends together would not fit in registers.
    left, right = _halves(sums)
    quarters = _halves(left) + _halves(right)
    results_of_block: tl.constexpr = BLOCK // 2 if GATED else BLOCK
    for index in tl.static_range(4):
        quarter = 4 * tile + index
        column = quarter * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)
        y = scale_and_bias(
            quarters[index], x_scales, x_scale, weight_scales, bias, rows, outputs, row, column
        )
        y = gate(y, ACTIVATION) if GATED else activate(y, ACTIVATION)

        result = quarter * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
        mask = (row[:, None] < rows) & (result < output_blocks * results_of_block)
        place = row[:, None] * (out_blocks * BLOCK) + first_block * results_of_block + result
        if addend is not None:
            y = tl.fma(load_floats(addend + place, mask), addend_scale, y)
        tl.store(out + place, y * out_factor, mask)


def multiply(
    runtime: Runtime,
    x: Operand,
    panel: Panel,
    out: Scaled,
    activation: str = "identity",
    gated: bool = False,
    addend: Scaled | None = None,
) -> None:
    """Fill the panel's columns of `out`. `addend` has the shape of `out`."""
    tile = choose_tile(runtime, panel)
    runtime.launch(
        _linear, tile.grid(x, panel),
        *x, panel.codes, panel.row_scales, panel.bias,
        len(x.codes), count_blocks(x.codes), len(panel.codes) // shapes.BLOCK,
        panel.first // shapes.BLOCK,
        *(addend or Scaled(None)),
        out.values, 1 / out.scale, count_blocks(out.values),
        ACTIVATION=activation, GATED=gated, ROWS=tile.rows, COLUMNS=tile.columns, STEP=tile.step,
    )  # fmt: skip
