"""Round rows of activations or weights to codes, with one step size for each row.

- float32 codes are the values themselves.
- int16 codes have a bounded L2 norm, so by Cauchy-Schwarz no sum of products overflows.
- Byte codes are taken after a gain and shift for each channel and a 64-point Hadamard
  transform, which spreads outliers over a block.
"""

import math

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import inline, kernel
from tokenmill.core.backends.cpu.kernels.memory import (
    Array,
    Pointer,
    as_words,
    at,
    is_narrow,
    load,
    per_word,
    prefetch,
    row,
    stack_floats,
    store,
    store_codes,
    transpose,
)
from tokenmill.core.backends.cpu.kernels.target import GROUP_FLOATS, LANES
from tokenmill.core.backends.cpu.kernels.tile import (
    add_narrow_pairs,
    narrow_offset,
    panel_width,
    short_offset,
    sign_bytes,
    uses_pairs,
)
from tokenmill.core.backends.cpu.kernels.vector import (
    begin_hadamard,
    bits,
    end_hadamard,
    fma,
    magnitude,
    maximum,
    peak,
    splat,
    total,
)
from tokenmill.core.shapes import BLOCK, MAX_WIDTH

# Rounding adds at most sqrt(MAX_WIDTH) / 2 to the norm, and 46128**2 < 2**31.
_PER_NORM = np.float32(1 / 46000)
SMALLEST_STEP = np.float32(1e-30)
_PER_SHORT = np.float32(1 / 16383)
_PER_BYTE = np.float32(1 / 126.9)  # half of that rounds to 63

# Rows of `terms`, which has a column for each row of codes. An offset is the int32 at which
# that row's sums start.
STEP, OFFSET, BIAS = range(3)
# Rows of `channels`, which has a column for each input channel.
GAIN, SHIFT = range(2)


@inline
def _rotate(x: Pointer, width: int, channels: Array, rotated: Pointer) -> np.float32:
    """Returns the step for bytes."""
    gain, shift, largest = row(channels, GAIN), row(channels, SHIFT), bits(splat(0.0, BLOCK))
    for j in range(0, width, BLOCK):
        v = fma(load(x, j, BLOCK), load(gain, j, BLOCK), load(shift, j, BLOCK))
        store(rotated, j, begin_hadamard(v))
    for j in range(0, width, BLOCK):
        v = end_hadamard(load(rotated, j, BLOCK))
        largest = maximum(largest, bits(magnitude(v)))
        store(rotated, j, v)
    return peak(largest) * _PER_BYTE + SMALLEST_STEP


@inline
def _step_by_norm(x: Pointer, width: int) -> np.float32:
    squares = splat(0.0, BLOCK)
    largest = bits(squares)
    for j in range(0, width, BLOCK):
        v = load(x, j, BLOCK)
        squares, largest = fma(v, v, squares), maximum(largest, bits(magnitude(v)))
    by_peak, by_norm = peak(largest) * _PER_SHORT, math.sqrt(total(squares)) * _PER_NORM
    return by_norm if by_norm > by_peak else by_peak


@kernel
def round_rows(x: Array, channels: Array, codes: Array, terms: Array) -> None:
    """x [rows, width] -> codes [rows, width], and each row's step and offset."""
    rows, width = x.shape
    rotated, offsets = stack_floats(MAX_WIDTH), as_words(row(terms, OFFSET))
    steps, group = row(terms, STEP), max(1, GROUP_FLOATS // width)
    for first in range(0, rows, group):
        for i in range(first, min(first + group, rows)):
            if per_word(codes) == 4:
                steps[i] = _rotate(row(x, i), width, channels, at(rotated, (i - first) * width))
            elif per_word(codes) == 2:
                steps[i] = _step_by_norm(row(x, i), width) + SMALLEST_STEP
            else:
                steps[i] = 1
        for i in range(first, min(first + group, rows)):
            values = at(rotated, (i - first) * width) if per_word(codes) == 4 else row(x, i)
            factor, pairs = np.float32(1) / steps[i], bits(splat(0.0, LANES))
            for j in range(0, width, BLOCK):
                store_codes(row(codes, i), j, load(values, j, BLOCK), factor)
                if is_narrow(codes):
                    pairs = add_narrow_pairs(pairs, at(row(codes, i), j))
                for line in range(j, j + BLOCK, LANES):
                    prefetch(at(row(x, i + group), line), 1)
            if is_narrow(codes):
                offsets[i] = narrow_offset(pairs)
    if uses_pairs(codes) and not is_narrow(codes):
        for i in range(rows):
            offsets[i] = short_offset(row(codes, i), width // 2)


@kernel
def rotate_rows(x: Array, channels: Array, terms: Array) -> None:
    """Do in place what `round_rows` does before it rounds to bytes."""
    for i in range(len(x)):
        terms[STEP, i] = _rotate(row(x, i), x.shape[1], channels, row(x, i))


@kernel
def store_rows(x: Array, codes: Array) -> None:
    """Store values that are already counted in steps."""
    for i in range(len(x)):
        for j in range(0, x.shape[1], BLOCK):
            store_codes(row(codes, i), j, load(row(x, i), j, BLOCK), 1.0)


@kernel
def arrange_panels(codes: Array, terms: Array, panels: Array) -> None:
    """Lay out rounded weights [outputs, width] as a run of panels [word, output].

    Byte codes become signed, and their offset takes out the activations' zero point.
    """
    outputs, width = codes.shape
    steps, across = width // per_word(codes), panel_width(codes)
    offsets = as_words(row(terms, OFFSET))
    if per_word(codes) == 4:
        for i in range(outputs):
            offsets[i] = sign_bytes(row(codes, i), steps)
    for i in range(0, outputs, LANES):
        panel = at(row(panels, 0), (i - i % across) * steps + i % across)
        for k in range(0, steps, LANES):
            transpose(at(as_words(row(codes, i)), k), steps, LANES, at(panel, k * across), across)


@kernel
def centre_rows(weights: Array, mean_row: Array, mean_input: Array, terms: Array) -> None:
    """Subtract `mean_row` from weights, and add their product with `mean_input` to the bias."""
    for i in range(len(weights)):
        values, sums = row(weights, i), splat(0.0, BLOCK)
        for j in range(0, weights.shape[1], BLOCK):
            v = load(values, j, BLOCK) - load(row(mean_row, 0), j, BLOCK)
            sums = fma(v, load(row(mean_input, 0), j, BLOCK), sums)
            store(values, j, v)
        terms[BIAS, i] += total(sums)
