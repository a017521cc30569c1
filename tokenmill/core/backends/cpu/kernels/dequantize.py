"""Unpack rows of the common GGUF tensor types, to the same bits as `gguf.quants`.

Large models are unpacked again for every batch, which NumPy is too slow for.
"""

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import kernel
from tokenmill.core.backends.cpu.kernels.memory import (
    Array,
    Pointer,
    as_shorts,
    as_words,
    at,
    load,
    row,
    store,
)
from tokenmill.core.backends.cpu.kernels.vector import (
    Floats,
    Ints,
    bits,
    from_bits,
    int_zeros,
    to_floats,
    where,
)
from tokenmill.core.machine_code import inline

# GGUF's numbers for them.
F32 = 0
F16 = 1
Q4_0 = 2
Q8_0 = 8
Q4_K = 12
Q5_K = 13
Q6_K = 14
BF16 = 30
MXFP4 = 39
TYPES = (F32, F16, Q4_0, Q8_0, Q4_K, Q5_K, Q6_K, BF16, MXFP4)

UNIT = 32  # the values in a block; rows must be a multiple of this long
_K_UNIT = 256  # the values in a block of a K type
# The bytes in a block.
_Q4_0_BYTES = 18
_Q8_0_BYTES = 34
_MXFP4_BYTES = 17
_Q4_K_BYTES = 144
_Q5_K_BYTES = 176
_Q6_K_BYTES = 210


@inline
def _from_float16(half: Ints) -> Floats:
    size = half & 0x7FFF
    denormal = bits(to_floats(size) * 2.0**-24)
    widened = size << 13
    # The exponents' biases differ by 112. Infinity and NaN need twice that, to stay all ones.
    is_finite = size < 0x7C00
    normal = widened + where(is_finite, int_zeros(16) + (112 << 23), 224 << 23)
    unsigned = where(size < 0x400, denormal, normal)
    sign = (half & 0x8000) << 16
    return from_bits(unsigned | sign)


@inline
def _float16_at(place: Pointer) -> Floats:
    """In every lane."""
    return _from_float16(int_zeros(16) + as_shorts(place)[0])


@inline
def _signed(byte: Ints) -> Ints:
    return byte - ((byte & 128) << 1)


@inline
def _q4_or_q5_k(block: Pointer, out: Pointer, has_fifth_bits: bool) -> None:
    """Eight groups of 32 codes, each with a 6-bit scale and a 6-bit minimum."""
    block_scale = _float16_at(block)
    block_minimum = _float16_at(at(block, 2))
    packed = at(block, 4)
    nibbles = at(block, 48 if has_fifth_bits else 16)
    for group in range(8):
        if group < 4:
            scale_code = packed[group] & 63
            minimum_code = packed[group + 4] & 63
        else:
            scale_code = (packed[group + 4] & 15) | ((packed[group - 4] >> 6) << 4)
            minimum_code = (packed[group + 4] >> 4) | ((packed[group] >> 6) << 4)
        scale = block_scale * np.int32(scale_code)
        minimum = block_minimum * np.int32(minimum_code)
        for j in range(0, 32, 16):
            two_groups = load(nibbles, group // 2 * 32 + j, 16)
            codes = (two_groups >> (group % 2 * 4)) & 15
            if has_fifth_bits:
                fifth_bits = (load(block, 16 + j, 16) >> group) & 1
                codes = codes | (fifth_bits << 4)
            store(out, 32 * group + j, scale * to_floats(codes) - minimum)


@inline
def _q6_k(block: Pointer, out: Pointer) -> None:
    """Sixteen groups of 16 codes, each with an 8-bit scale."""
    block_scale = _float16_at(at(block, 208))
    for group in range(16):
        half = group // 8
        quarter = group % 8 // 2  # of that half
        j = group % 2 * 16
        nibbles = load(block, 64 * half + quarter % 2 * 32 + j, 16)
        low_bits = (nibbles >> (quarter // 2 * 4)) & 15
        high_bits = (load(block, 128 + 32 * half + j, 16) >> (2 * quarter)) & 3
        scale = block_scale * np.int8(block[192 + group])
        codes = low_bits | (high_bits << 4)
        store(out, 16 * group, scale * to_floats(codes - 32))


@inline
def _mxfp4(block: Pointer, out: Pointer) -> None:
    """A power of two, and 32 floats of 4 bits."""
    exponent = np.int32(block[0])
    # The bits of half the scale, which is denormal for the lowest two exponents.
    half_scale = (0x200000 << exponent) if exponent < 2 else ((exponent - 1) << 23)
    for side in range(2):
        codes = load(block, 1, 16) >> (4 * side)
        size = codes & 7
        doubled = where(size < 5, size, where(size < 7, size * 2 - 4, 12))  # 0 1 2 3 4 6 8 12
        is_positive = (codes & 8) < 8
        values = to_floats(where(is_positive, doubled, 0 - doubled))
        store(out, 16 * side, values * from_bits(int_zeros(16) + half_scale))


@kernel
def unpack_rows(
    data: Array, kind: int, width: int, sources: Array, places: Array, out: Array
) -> None:
    """out[places[i], :width] = row sources[i] of the raw tensor `data`."""
    for i in range(len(sources)):
        raw = row(data, sources[i])
        result = row(out, places[i])
        if kind == F32:
            for j in range(0, width, 16):
                store(result, j, from_bits(load(as_words(raw), j, 16)))
        elif kind == F16:
            for j in range(0, width, 16):
                store(result, j, _from_float16(load(as_shorts(raw), j, 16)))
        elif kind == BF16:
            for j in range(0, width, 16):
                store(result, j, from_bits(load(as_shorts(raw), j, 16) << 16))
        elif kind == Q8_0:
            for j in range(0, width, 16):
                block = at(raw, j // UNIT * _Q8_0_BYTES)
                scale = _float16_at(block)
                codes = _signed(load(block, 2 + j % UNIT, 16))
                store(result, j, scale * to_floats(codes))
        elif kind == Q4_0:
            for j in range(0, width, 16):
                block = at(raw, j // UNIT * _Q4_0_BYTES)
                scale = _float16_at(block)
                # The low nibbles hold the first 16 codes, and the high ones the rest.
                codes = (load(block, 2, 16) >> (j % UNIT // 4)) & 15
                store(result, j, scale * to_floats(codes - 8))
        elif kind == MXFP4:
            for n in range(width // UNIT):
                _mxfp4(at(raw, n * _MXFP4_BYTES), at(result, n * UNIT))
        elif kind == Q6_K:
            for n in range(width // _K_UNIT):
                _q6_k(at(raw, n * _Q6_K_BYTES), at(result, n * _K_UNIT))
        else:
            for n in range(width // _K_UNIT):
                block_bytes = _Q5_K_BYTES if kind == Q5_K else _Q4_K_BYTES
                _q4_or_q5_k(at(raw, n * block_bytes), at(result, n * _K_UNIT), kind == Q5_K)
