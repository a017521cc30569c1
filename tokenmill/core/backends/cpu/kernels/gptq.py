"""Quantize weights so that their errors cancel on likely inputs (GPTQ; Frantar et al., 2022).

If the inputs' second moments are R^T R, with R upper triangular, then errors e in a row of weights
cost |R e|^2. Going from the last weight to the first, each can take up those after it.

These are kernels, not LAPACK calls, so that every node gets the same bits whatever its threads.
Arrays hold 64 columns at a time: [block of columns, row, 64].
"""

import math

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import kernel
from tokenmill.core.backends.cpu.kernels.memory import (
    Array,
    Pointer,
    at,
    load,
    row,
    stack_floats,
    store,
)
from tokenmill.core.backends.cpu.kernels.target import LANES, MIX_TILE
from tokenmill.core.backends.cpu.kernels.tile import mix_tile
from tokenmill.core.backends.cpu.kernels.vector import fma, maximum, minimum, rint
from tokenmill.core.machine_code import inline
from tokenmill.core.shapes import BLOCK

_TILE_ROWS = MIX_TILE.rows
_TILE_WIDTH = MIX_TILE.vectors * LANES
_TILE_SUMS = _TILE_ROWS * BLOCK
_LARGEST_BYTE = 127


@inline
def _combine_rows(
    out: Pointer, x: Pointer, x_row_stride: int, x_stride: int, rows: Pointer, count: int
) -> None:
    """out[r] = the sum over k < count of x[r * x_row_stride + k * x_stride] * rows[k]."""
    for j in range(0, BLOCK, _TILE_WIDTH):
        mix_tile(at(out, j), BLOCK, x, x_row_stride, x_stride, at(rows, j), BLOCK, count)


@kernel
def factor_moments(samples: Array, damping: float, factor: Array) -> None:
    """factor = Cholesky's R, where R^T R = samples^T samples + damping I.

    Only its upper triangle is valid.
    """
    moments = stack_floats(_TILE_SUMS)
    explained = stack_floats(_TILE_SUMS)  # by the rows of R above this tile
    for block in range(len(factor)):
        own = row(factor, block)
        for first in range(0, (block + 1) * BLOCK, _TILE_ROWS):
            # Channel k is column k % 64 of block k // 64.
            inputs = at(row(samples, first // BLOCK), first % BLOCK)
            above = at(row(factor, first // BLOCK), first % BLOCK)
            _combine_rows(moments, inputs, 1, BLOCK, row(samples, block), samples.shape[1])
            _combine_rows(explained, above, 1, BLOCK, own, first)
            for r in range(_TILE_ROWS):
                k = first + r
                rest = load(moments, r * BLOCK, BLOCK) - load(explained, r * BLOCK, BLOCK)
                for j in range(first, k):
                    rest = fma(load(own, j * BLOCK, BLOCK), -above[j * BLOCK + r], rest)
                if k // BLOCK == block:  # the diagonal entry is in `rest`
                    store(own, k * BLOCK, rest)
                    pivot = math.sqrt(above[k * BLOCK + r] + np.float32(damping))
                    store(own, k * BLOCK, rest / pivot)
                    above[k * BLOCK + r] = pivot
                else:
                    store(own, k * BLOCK, rest / above[k * BLOCK + r])


@kernel
def quantize_weights(weights: Array, feedback: Array, units: Array, errors: Array) -> None:
    """Round weights [block, input, 64] in place, to multiples of `units` [input] up to 127.

    `feedback` is R with each row divided by its diagonal entry. `errors` [input, 64] is scratch.
    """
    inputs = len(units)
    corrections = stack_floats(_TILE_SUMS)  # for the errors of the inputs after this tile
    error_rows = row(errors, 0)
    for block in range(len(weights)):
        own = row(weights, block)
        for end in range(inputs, 0, -_TILE_ROWS):
            first = end - _TILE_ROWS
            tile_feedback = at(row(feedback, first), end)
            _combine_rows(corrections, tile_feedback, inputs, 1, row(errors, end), inputs - end)
            for k in range(end - 1, first - 1, -1):
                exact = load(own, k * BLOCK, BLOCK)
                wanted = exact + load(corrections, (k - first) * BLOCK, BLOCK)
                for j in range(k + 1, end):
                    wanted = fma(load(error_rows, j * BLOCK, BLOCK), feedback[k, j], wanted)
                limit = _LARGEST_BYTE // units[k]
                code = maximum(-limit, minimum(limit, wanted / units[k]))
                quantized = rint(code) * units[k]
                store(own, k * BLOCK, quantized)
                store(error_rows, k * BLOCK, exact - quantized)
