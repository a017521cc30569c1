"""Round weights so that their errors cancel on likely inputs (GPTQ; Frantar et al., 2022).

If the inputs' second moments are R^T R, with R upper triangular, then errors e in a row of weights
cost |R e|^2. Rounding from the last weight to the first, each can take up those after it.

These are kernels, not LAPACK calls, so that every node gets the same bits whatever its threads.
Arrays hold 64 columns at a time: [block of columns, row, 64].
"""

import math

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import inline, kernel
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
from tokenmill.core.backends.cpu.kernels.vector import fma, maximum, minimum, nearest
from tokenmill.core.shapes import BLOCK

_ROWS, _ACROSS = MIX_TILE.rows, MIX_TILE.vectors * LANES
_SUMS = _ROWS * BLOCK


@inline
def _combine(out: Pointer, x: Pointer, x_row: int, x_step: int, rows: Pointer, count: int) -> None:
    """out[r] = the sum over k < count of x[r * x_row + k * x_step] * rows[k]."""
    for j in range(0, BLOCK, _ACROSS):
        mix_tile(at(out, j), BLOCK, x, x_row, x_step, at(rows, j), BLOCK, count)


@kernel
def factor_moments(samples: Array, damping: float, factor: Array) -> None:
    """factor = R, where R^T R = samples^T samples + damping I. Only its upper triangle is valid."""
    moments, taken = stack_floats(_SUMS), stack_floats(_SUMS)
    for block in range(len(factor)):
        own = row(factor, block)
        for first in range(0, (block + 1) * BLOCK, _ROWS):
            # Channel k is column k % 64 of block k // 64.
            inputs = at(row(samples, first // BLOCK), first % BLOCK)
            above = at(row(factor, first // BLOCK), first % BLOCK)
            _combine(moments, inputs, 1, BLOCK, row(samples, block), samples.shape[1])
            _combine(taken, above, 1, BLOCK, own, first)
            for r in range(_ROWS):
                k = first + r
                rest = load(moments, r * BLOCK, BLOCK) - load(taken, r * BLOCK, BLOCK)
                for j in range(first, k):
                    rest = fma(load(own, j * BLOCK, BLOCK), -above[j * BLOCK + r], rest)
                if k // BLOCK == block:
                    store(own, k * BLOCK, rest)
                    pivot = math.sqrt(above[k * BLOCK + r] + np.float32(damping))
                    store(own, k * BLOCK, rest / pivot)
                    above[k * BLOCK + r] = pivot
                else:
                    store(own, k * BLOCK, rest / above[k * BLOCK + r])


@kernel
def round_compensated(weights: Array, shares: Array, units: Array, errors: Array) -> None:
    """Round weights [block, input, 64] in place, to multiples of `units` [input] up to 127.

    `shares` is R with each row divided by its diagonal entry. `errors` [input, 64] is scratch.
    """
    inputs, later, made = len(units), stack_floats(_SUMS), row(errors, 0)
    for block in range(len(weights)):
        own = row(weights, block)
        for end in range(inputs, 0, -_ROWS):
            first = end - _ROWS
            _combine(later, at(row(shares, first), end), inputs, 1, row(errors, end), inputs - end)
            for k in range(end - 1, first - 1, -1):
                exact = load(own, k * BLOCK, BLOCK)
                wanted = exact + load(later, (k - first) * BLOCK, BLOCK)
                for j in range(k + 1, end):
                    wanted = fma(load(made, j * BLOCK, BLOCK), shares[k, j], wanted)
                most = 127 // units[k]
                count = maximum(-most, minimum(most, wanted / units[k]))
                rounded = nearest(count) * units[k]
                store(own, k * BLOCK, rounded)
                store(made, k * BLOCK, exact - rounded)
