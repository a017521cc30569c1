"""Round rows of activations or weights to float16 or int8, with one scale for each row.

- A float16 row's scale is a power of two, so weights of 16 bits lose nothing.
- An int8 row first gets a 64-point Hadamard transform, which spreads outliers over a block.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import DTypeLike

from tokenmill.core.backends.cuda.kernels.common import (
    BLOCK,
    Scaled,
    count_blocks,
    count_tiles,
    load_floats,
)
from tokenmill.core.backends.cuda.kernels.linear import Operand
from tokenmill.core.backends.cuda.runtime import Array, Grid, Runtime

_ROWS = 32
_SMALLEST_SIZE = tl.constexpr(1e-30)
_EXPONENT_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _hadamard_matrix() -> tl.tensor:
    """An entry is -1 where its row and its column share an odd number of bits."""
    index = tl.arange(0, BLOCK)
    bits = index[:, None] & index[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    return tl.where((bits & 1) == 1, -1.0, 1.0)


@triton.jit
def _conditioned_block(
    rows_of_x: tl.tensor, scale: tl.tensor, mask: tl.tensor, channels: tl.tensor, width: tl.tensor,
    column: tl.tensor, ROTATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    y = load_floats(rows_of_x + column, mask) * scale
    if channels is not None:
        y = tl.fma(y, tl.load(channels + column), tl.load(channels + width + column))
    if ROTATED:
        y = tl.dot(y, _hadamard_matrix(), input_precision="tf32")  # 11 bits, of which 8 are kept
    return y


@triton.jit
def _quantize_rows(
    x: tl.tensor, scale: tl.tensor, channels: tl.tensor, codes: tl.tensor, row_scales: tl.tensor,
    rows: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    to_bytes: tl.constexpr = codes.dtype.element_ty == tl.int8
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    mask = row < rows
    width = blocks * BLOCK

    sizes = tl.full((ROWS, BLOCK), _SMALLEST_SIZE, tl.float32)
    for block in range(blocks):
        column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        y = _conditioned_block(x + row * width, scale, mask, channels, width, column, to_bytes)
        sizes = tl.maximum(sizes, tl.abs(y), propagate_nan=tl.PropagateNan.ALL)
    largest = tl.max(sizes, 1)[:, None]
    if to_bytes:
        row_scale = largest / 127
    else:
        exponent = largest.to(tl.int32, bitcast=True) & _EXPONENT_BITS
        row_scale = exponent.to(tl.float32, bitcast=True) * 2.0**-14
    # Bytes cannot hold a NaN, so the scale carries it.
    tl.store(row_scales + row, row_scale + tl.sum(sizes * 0, 1)[:, None], mask)

    factor = tl.math.div_rn(tl.full((ROWS, 1), 1.0, tl.float32), row_scale)
    for block in range(blocks):
        column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        y = _conditioned_block(x + row * width, scale, mask, channels, width, column, to_bytes)
        y *= factor
        if to_bytes:
            y = tl.floor(y + 0.5)
        tl.store(codes + row * width + column, y, mask)


def quantize_rows(runtime: Runtime, x: Scaled, channels: Array | None, dtype: DTypeLike) -> Operand:
    """`channels` [(gain, shift), input] are applied first."""
    rows = len(x.values)
    codes = runtime.empty(x.values.shape, dtype)
    row_scales = runtime.empty((rows,), np.float32)
    runtime.launch(
        _quantize_rows, Grid(count_tiles(rows, _ROWS)),
        *x, channels, codes, row_scales, rows, count_blocks(codes), ROWS=_ROWS,
    )  # fmt: skip
    return Operand(codes, row_scales)
