"""What several kernels share."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tokenmill.core import shapes
from tokenmill.core.backends.cuda.runtime import Array

BLOCK = tl.constexpr(shapes.BLOCK)
LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # stands for minus infinity, and can be subtracted from itself


class Scaled(NamedTuple):
    """Rows [row, width] that stand for `values * scale`."""

    values: Array
    scale: float = 1.0


def count_blocks(array: Array) -> int:
    """In each of its rows."""
    return array.shape[1] // shapes.BLOCK


def count_tiles(size: int, tile: int) -> int:
    return (size + tile - 1) // tile


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, and 0 where the mask is false."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def block_of_rows(blocks: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1] and columns [1, 64], where a row has that many blocks."""
    program = tl.program_id(0)
    row = program // blocks * ROWS + tl.arange(0, ROWS)
    column = program % blocks * BLOCK + tl.arange(0, BLOCK)
    return row.to(tl.int64)[:, None], column[None, :]
