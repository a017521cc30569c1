"""Unpack rows of the common GGUF tensor types, to the same bits as `gguf.quants`.

Large models are unpacked again for every batch, which NumPy is too slow for.
"""

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import inline, kernel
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
    splat,
    to_floats,
    where,
)

F32, F16, Q4_0, Q8_0, Q4_K, Q5_K, Q6_K, BF16, MXFP4 = TYPES = 0, 1, 2, 8, 12, 13, 14, 30, 39
UNIT = 32  # rows must be a multiple of this long


@inline
def _from_halves(half: Ints) -> Floats:
    size = half & 0x7FFF
    tiny = bits(to_floats(size) * 2.0**-24)
    normal = (size << 13) + where(size < 0x7C00, size * 0 + (112 << 23), 224 << 23)
    return from_bits(where(size < 0x400, tiny, normal) | (half & 0x8000) << 16)


@inline
def _scale(block: Pointer) -> Floats:
    """The float16 at `block`, in every lane."""
    return _from_halves(bits(splat(0.0, 16)) + as_shorts(block)[0])


@inline
def _signed(byte: Ints) -> Ints:
    return byte - ((byte & 128) << 1)


@inline
def _q4_or_q5_k(block: Pointer, out: Pointer, fifth_bits: bool) -> None:
    scale, floor, packed = _scale(block), _scale(at(block, 2)), at(block, 4)
    nibbles = at(block, 48 if fifth_bits else 16)
    for i in range(8):
        if i < 4:
            step, low = packed[i] & 63, packed[i + 4] & 63
        else:
            step = packed[i + 4] & 15 | packed[i - 4] >> 6 << 4
            low = packed[i + 4] >> 4 | packed[i] >> 6 << 4
        steps, lows = scale * np.int32(step), floor * np.int32(low)
        for j in range(0, 32, 16):
            codes = load(nibbles, i // 2 * 32 + j, 16) >> i % 2 * 4 & 15
            if fifth_bits:
                codes = codes | (load(block, 16 + j, 16) >> i & 1) << 4
            store(out, 32 * i + j, steps * to_floats(codes) - lows)


@inline
def _q6_k(block: Pointer, out: Pointer) -> None:
    scale = _scale(at(block, 208))
    for i in range(16):
        half, quarter, j = i // 8, i % 8 // 2, i % 2 * 16
        low = load(block, 64 * half + quarter % 2 * 32 + j, 16) >> quarter // 2 * 4 & 15
        high = load(block, 128 + 32 * half + j, 16) >> 2 * quarter & 3
        store(out, 16 * i, scale * np.int8(block[192 + i]) * to_floats((low | high << 4) - 32))


@inline
def _mxfp4(block: Pointer, out: Pointer) -> None:
    exponent = np.int32(block[0])
    half_scale = 0x200000 << exponent if exponent < 2 else exponent - 1 << 23
    for side in range(2):
        codes = load(block, 1, 16) >> 4 * side
        size = codes & 7
        doubled = where(size < 5, size, where(size < 7, size * 2 - 4, 12))  # 0 1 2 3 4 6 8 12
        values = to_floats(where(codes & 8 < 8, doubled, 0 - doubled))
        store(out, 16 * side, values * from_bits(codes * 0 + half_scale))


@kernel
def unpack_rows(
    data: Array, kind: int, width: int, sources: Array, places: Array, out: Array
) -> None:
    """out[places[i], :width] = row sources[i] of the raw tensor `data`."""
    for i in range(len(sources)):
        raw, result = row(data, sources[i]), row(out, places[i])
        if kind == F32:
            for j in range(0, width, 16):
                store(result, j, from_bits(load(as_words(raw), j, 16)))
        elif kind == F16:
            for j in range(0, width, 16):
                store(result, j, _from_halves(load(as_shorts(raw), j, 16)))
        elif kind == BF16:
            for j in range(0, width, 16):
                store(result, j, from_bits(load(as_shorts(raw), j, 16) << 16))
        elif kind == Q8_0:
            for j in range(0, width, 16):
                block = at(raw, j // 32 * 34)
                store(result, j, _scale(block) * to_floats(_signed(load(block, 2 + j % 32, 16))))
        elif kind == Q4_0:
            for j in range(0, width, 16):
                block = at(raw, j // 32 * 18)
                store(
                    result,
                    j,
                    _scale(block) * to_floats((load(block, 2, 16) >> j % 32 // 4 & 15) - 8),
                )
        elif kind == MXFP4:
            for b in range(width // 32):
                _mxfp4(at(raw, b * 17), at(result, b * 32))
        elif kind == Q6_K:
            for b in range(width // 256):
                _q6_k(at(raw, b * 210), at(result, b * 256))
        else:
            for b in range(width // 256):
                _q4_or_q5_k(
                    at(raw, b * (176 if kind == Q5_K else 144)), at(result, b * 256), kind == Q5_K
                )
