"""Quantize rows of activations or weights to codes, with one scale for each row.

- float32 codes are the values themselves.
- int16 codes have a bounded L2 norm, so by Cauchy-Schwarz no sum of products overflows.
- Byte codes are taken after a gain and shift for each channel and a 64-point Hadamard
  transform, which spreads outliers over a block.
"""

import math

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import kernel
from tokenmill.core.backends.cpu.kernels.formats import (
    is_bytes,
    is_int16,
    is_narrow,
    per_word,
    store_codes,
)
from tokenmill.core.backends.cpu.kernels.hadamard import begin_hadamard, end_hadamard
from tokenmill.core.backends.cpu.kernels.memory import (
    Array,
    Pointer,
    as_words,
    at,
    load,
    prefetch,
    row,
    stack_floats,
    store,
    transpose,
)
from tokenmill.core.backends.cpu.kernels.offsets import (
    add_narrow_pairs,
    int16_offset,
    make_weights_signed,
    narrow_offset,
)
from tokenmill.core.backends.cpu.kernels.target import GROUP_FLOATS, LANES
from tokenmill.core.backends.cpu.kernels.tile import PAIRS_INT16, panel_width
from tokenmill.core.backends.cpu.kernels.vector import (
    absolute,
    bits,
    fma,
    int_zeros,
    max_of_bits,
    maximum,
    splat,
    sum_of_lanes,
)
from tokenmill.core.machine_code import inline
from tokenmill.core.shapes import BLOCK, MAX_WIDTH

SMALLEST_SCALE = np.float32(1e-30)
# Rounding adds at most sqrt(MAX_WIDTH) / 2 to the norm, and 46128**2 < 2**31.
_INT16_SCALE_PER_NORM = np.float32(1 / 46000)
_INT16_SCALE_PER_MAX = np.float32(1 / 16383)  # which leaves Winograd's identity its spare bit
_BYTE_SCALE_PER_MAX = np.float32(1 / 126.9)  # half of that rounds to 63, for narrow codes

# Rows of `terms`, which has a column for each row of codes. An offset is the int32 at which
# that row's sums start.
SCALE, OFFSET, BIAS = range(3)
# Rows of `channels`, which has a column for each input channel.
GAIN, SHIFT = range(2)


@inline
def _hadamard_row(x: Pointer, width: int, channels: Array, out: Pointer) -> np.float32:
    """out = the Hadamard transform of x * gain + shift. Returns its scale as bytes."""
    gain = row(channels, GAIN)
    shift = row(channels, SHIFT)
    for j in range(0, width, BLOCK):
        v = fma(load(x, j, BLOCK), load(gain, j, BLOCK), load(shift, j, BLOCK))
        store(out, j, begin_hadamard(v))
    largest = int_zeros(BLOCK)
    for j in range(0, width, BLOCK):
        v = end_hadamard(load(out, j, BLOCK))
        largest = maximum(largest, bits(absolute(v)))
        store(out, j, v)
    return max_of_bits(largest) * _BYTE_SCALE_PER_MAX + SMALLEST_SCALE


@inline
def _int16_scale(x: Pointer, width: int) -> np.float32:
    squares = splat(0.0, BLOCK)
    largest = int_zeros(BLOCK)
    for j in range(0, width, BLOCK):
        v = load(x, j, BLOCK)
        squares = fma(v, v, squares)
        largest = maximum(largest, bits(absolute(v)))
    by_max = max_of_bits(largest) * _INT16_SCALE_PER_MAX
    by_norm = math.sqrt(sum_of_lanes(squares)) * _INT16_SCALE_PER_NORM
    return by_norm if by_norm > by_max else by_max


@kernel
def quantize_rows(x: Array, channels: Array, codes: Array, terms: Array) -> None:
    """x [rows, width] -> codes [rows, width], and each row's scale and offset."""
    rows, width = x.shape
    transformed = stack_floats(MAX_WIDTH)  # [row of the group, width], for bytes
    offsets = as_words(row(terms, OFFSET))
    scales = row(terms, SCALE)
    group = max(1, GROUP_FLOATS // width)
    for first in range(0, rows, group):
        for i in range(first, min(first + group, rows)):
            if is_bytes(codes):
                source = row(x, i)
                place = at(transformed, (i - first) * width)
                scales[i] = _hadamard_row(source, width, channels, place)
            elif is_int16(codes):
                scales[i] = _int16_scale(row(x, i), width) + SMALLEST_SCALE
            else:
                scales[i] = 1

        for i in range(first, min(first + group, rows)):
            values = at(transformed, (i - first) * width) if is_bytes(codes) else row(x, i)
            factor = np.float32(1) / scales[i]
            pair_products = int_zeros(LANES)
            for j in range(0, width, BLOCK):
                store_codes(row(codes, i), j, load(values, j, BLOCK), factor)
                if is_narrow(codes):
                    pair_products = add_narrow_pairs(pair_products, at(row(codes, i), j))
                for line in range(j, j + BLOCK, LANES):
                    prefetch(at(row(x, i + group), line), 1)
            if is_narrow(codes):
                offsets[i] = narrow_offset(pair_products)

    if PAIRS_INT16 and is_int16(codes):
        for i in range(rows):
            offsets[i] = int16_offset(row(codes, i), width // per_word(codes))


@kernel
def hadamard_rows(x: Array, channels: Array, terms: Array) -> None:
    """Do in place what `quantize_rows` does before it rounds to bytes, and give the scales."""
    for i in range(len(x)):
        terms[SCALE, i] = _hadamard_row(row(x, i), x.shape[1], channels, row(x, i))


@kernel
def store_rows(x: Array, codes: Array) -> None:
    """Store values that are already divided by their scales."""
    for i in range(len(x)):
        for j in range(0, x.shape[1], BLOCK):
            store_codes(row(codes, i), j, load(row(x, i), j, BLOCK), 1.0)


@kernel
def arrange_panels(codes: Array, terms: Array, panels: Array) -> None:
    """Lay out quantized weights [outputs, width] as a run of panels [word, output].

    Byte codes become signed, and their offset takes out the activations' zero point.
    """
    outputs, width = codes.shape
    depth = width // per_word(codes)
    stride = panel_width(codes)
    offsets = as_words(row(terms, OFFSET))
    if is_bytes(codes):
        for i in range(outputs):
            offsets[i] = make_weights_signed(row(codes, i), depth)
    for i in range(0, outputs, LANES):
        column = i % stride  # within its panel
        place = at(row(panels, 0), (i - column) * depth + column)
        for k in range(0, depth, LANES):
            words = at(as_words(row(codes, i)), k)
            transpose(words, depth, LANES, at(place, k * stride), stride)


@kernel
def centre_rows(weights: Array, mean_row: Array, mean_input: Array, terms: Array) -> None:
    """Subtract `mean_row` from weights, and add their product with `mean_input` to the bias."""
    for i in range(len(weights)):
        values = row(weights, i)
        sums = splat(0.0, BLOCK)
        for j in range(0, weights.shape[1], BLOCK):
            centred = load(values, j, BLOCK) - load(row(mean_row, 0), j, BLOCK)
            sums = fma(centred, load(row(mean_input, 0), j, BLOCK), sums)
            store(values, j, centred)
        terms[BIAS, i] += sum_of_lanes(sums)
