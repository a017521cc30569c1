"""Kernels that work on one row, or one sequence of rows, at a time."""

import math

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import kernel
from tokenmill.core.backends.cpu.kernels.memory import (
    Array,
    at,
    load,
    prefetch,
    row,
    stack_floats,
    store,
)
from tokenmill.core.backends.cpu.kernels.target import GROUP_FLOATS, LANES
from tokenmill.core.backends.cpu.kernels.vector import (
    fma,
    lane_numbers,
    maximum,
    splat,
    sum_of_lanes,
    to_floats,
    where,
)
from tokenmill.core.shapes import BLOCK

# Rows of a norm's `affine`.
WEIGHT, BIAS = range(2)
_MOST_IN_GROUP = GROUP_FLOATS // BLOCK
_ZERO = np.float32(0)
_ONE = np.float32(1)


@kernel
def normalize(
    x: Array, affine: Array, width: int, epsilon: float, centre: bool, out: Array, scales: Array
) -> None:
    """LayerNorm, or RMSNorm without `centre`, over the first `width` columns. The rest are 0.

    `scales` [1, row] gets what each row was multiplied by.
    """
    padded = x.shape[1]
    count = np.float32(width)
    weight = row(affine, WEIGHT)
    bias = row(affine, BIAS)
    in_last_block = lane_numbers(BLOCK) < width - (padded - BLOCK)
    means = stack_floats(_MOST_IN_GROUP)
    group = max(1, GROUP_FLOATS // padded)
    for first in range(0, len(x), group):
        rows = min(group, len(x) - first)
        factors = at(row(scales, 0), first)
        for r in range(rows):
            sums = splat(0.0, BLOCK)
            for j in range(0, padded if centre else 0, BLOCK):
                sums += load(row(x, first + r), j, BLOCK)
            means[r] = sum_of_lanes(sums) / count

        for r in range(rows):
            values = row(x, first + r)
            deviation = where(in_last_block, load(values, padded - BLOCK, BLOCK) - means[r], 0.0)
            squares = deviation * deviation
            for j in range(0, padded - BLOCK, BLOCK):
                deviation = load(values, j, BLOCK) - means[r]
                squares = fma(deviation, deviation, squares)
            variance = sum_of_lanes(squares) / count
            # Multiplying by 0 turns an overflow into NaN, which is reported, instead of zeros.
            factors[r] = _ONE / math.sqrt(variance + np.float32(epsilon)) + variance * _ZERO

        for r in range(rows):
            values = row(x, first + r)
            result = row(out, first + r)
            mean = means[r]
            factor = factors[r]
            for j in range(0, padded, BLOCK):
                scaled = (load(values, j, BLOCK) - mean) * factor
                store(result, j, fma(scaled, load(weight, j, BLOCK), load(bias, j, BLOCK)))
                for line in range(j, j + BLOCK, LANES):
                    prefetch(at(values, group * padded + line), 1)


@kernel
def add_rows(table: Array, rows: Array, scales: Array, affine: Array, out: Array) -> None:
    """out[i] = (the sum of the int16 rows table[rows[:, i]]) * scales[0, i] * weight + bias"""
    for i in range(len(out)):
        upcoming = row(table, rows[0, min(i + 2, len(out) - 1)])  # the others stay in cache
        for j in range(0, out.shape[1], BLOCK):
            prefetch(at(upcoming, j), 1)
            prefetch(at(upcoming, j + BLOCK // 2), 1)
            sums = load(row(table, rows[0, i]), j, BLOCK)
            for k in range(1, len(rows)):
                sums += load(row(table, rows[k, i]), j, BLOCK)
            weight = load(row(affine, WEIGHT), j, BLOCK) * scales[0, i]
            result = row(out, i)
            values = to_floats(sums)
            bias = load(row(affine, BIAS), j, BLOCK)
            store(result, j, fma(values, weight, bias))


@kernel
def apply_rope(
    qkv: Array, heads: int, positions: Array, table: Array, norms: Array, size: int, epsilon: float
) -> None:
    """Apply RoPE in place to the first `heads` heads, whose pairs lie half a head apart.

    `table` [position, width] holds cosines, then sines. If `norms` [heads, width] is not empty,
    each head first gets an RMSNorm over its `size` real channels.
    """
    width = table.shape[1]
    half = width // 2
    for i in range(len(qkv)):
        cos_and_sin = row(table, positions[i])
        for head in range(heads):
            x = at(row(qkv, i), head * width)
            if len(norms):
                squares = splat(0.0, LANES)
                for j in range(0, width, LANES):
                    v = load(x, j, LANES)
                    squares = fma(v, v, squares)
                variance = sum_of_lanes(squares) / np.float32(size)
                factor = _ONE / math.sqrt(variance + np.float32(epsilon))
                for j in range(0, width, LANES):
                    store(x, j, load(x, j, LANES) * factor * load(row(norms, head), j, LANES))

            for j in range(0, half, LANES):
                first = load(x, j, LANES)
                second = load(x, half + j, LANES)
                cos = load(cos_and_sin, j, LANES)
                sin = load(cos_and_sin, half + j, LANES)
                store(x, j, fma(second * -1.0, sin, first * cos))
                store(x, half + j, fma(first, sin, second * cos))


@kernel
def reduce_rows(x: Array, bounds: Array, largest: bool, out: Array) -> None:
    """out[s] = the mean, or the maximum, of the rows from bounds[s, 0] up to bounds[s, 1]."""
    for s in range(len(bounds)):
        start = bounds[s, 0]
        stop = bounds[s, 1]
        for j in range(0, x.shape[1], BLOCK):
            result = load(row(x, start), j, BLOCK)
            for i in range(start + 1, stop):
                v = load(row(x, i), j, BLOCK)
                # v * 0 keeps a NaN, which a maximum could drop.
                result = fma(v, 0.0, maximum(v, result)) if largest else result + v
            store(row(out, s), j, result if largest else result / (stop - start))


@kernel
def mean_squares(x: Array, bounds: Array, out: Array) -> None:
    """out[s] = the mean squared length of the rows from bounds[s, 0] up to bounds[s, 1]."""
    for s in range(len(bounds)):
        squares = splat(0.0, BLOCK)
        for i in range(bounds[s, 0], bounds[s, 1]):
            for j in range(0, x.shape[1], BLOCK):
                v = load(row(x, i), j, BLOCK)
                squares = fma(v, v, squares)
        out[s] = sum_of_lanes(squares) / (bounds[s, 1] - bounds[s, 0])
