"""Unpack rows of GGUF tensors on the GPU, to the same floats as `gguf.quants`.

Each type's function takes pointers to blocks, and the index `j` of a value in its block.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from tokenmill.core.backends.cuda.kernels.common import (
    BLOCK,
    block_of_rows,
    count_blocks,
    count_tiles,
    load_floats,
)
from tokenmill.core.backends.cuda.runtime import Array, Grid, Runtime

TYPES = (
    "F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1",
    "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4",
)  # fmt: skip
_ROWS = 16
_IQ4_VALUES = tl.constexpr(
    (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)


class RawTensor(NamedTuple):
    data: Array  # uint8 [row, byte]
    type: GGMLQuantizationType
    width: int


@triton.jit
def _float16(place: tl.tensor) -> tl.tensor:
    return tl.load(place.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _signed_byte(place: tl.tensor) -> tl.tensor:
    return tl.load(place).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _field(place: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """One of the byte's fields of that many bits, counted from the lowest."""
    return (tl.load(place).to(tl.int32) >> (index * BITS)) & (2**BITS - 1)


@triton.jit
def _nibble(place: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Of 32 in 16 bytes. The low nibbles come first."""
    return _field(place + j % 16, j // 16, 4)


@triton.jit
def _five_bits(place: tl.tensor, j: tl.tensor) -> tl.tensor:
    """32 top bits, and then the nibbles."""
    return _nibble(place + 4, j) + 16 * _field(place + j // 8, j % 8, 1)


@triton.jit
def _two_bits(place: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Of 256 in 64 bytes."""
    return _field(place + j // 128 * 32 + j % 32, j % 128 // 32, 2)


@triton.jit
def _iq4_value(code: tl.tensor) -> tl.tensor:
    value = tl.zeros(code.shape, tl.float32)
    for index in tl.static_range(16):
        value = tl.where(code == index, _IQ4_VALUES[index], value)
    return value


@triton.jit
def _q2_k(block: tl.tensor, j: tl.tensor) -> tl.tensor:
    scale = _float16(block + 80) * _field(block + j // 16, 0, 4)
    minimum = _float16(block + 82) * _field(block + j // 16, 1, 4)
    return scale * _two_bits(block + 16, j) - minimum


@triton.jit
def _q3_k(block: tl.tensor, j: tl.tensor) -> tl.tensor:
    group = j // 16
    low_scale = _field(block + 96 + group % 8, group // 8, 4)
    high_scale = _field(block + 104 + group % 4, group // 4, 2)
    scale = _float16(block + 108) * (low_scale + 16 * high_scale - 32)
    return scale * (_two_bits(block + 32, j) + 4 * _field(block + j % 32, j // 32, 1) - 4)


@triton.jit
def _six_bit_term(place: tl.tensor, group: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """A group's scale (0) or minimum (1), among 12 bytes."""
    byte = place + 4 * WHICH + group % 4
    late = _field(place + 8 + group % 4, WHICH, 4) + 16 * _field(byte, 3, 2)
    return tl.where(group < 4, _field(byte, 0, 6), late)


@triton.jit
def _q4_or_q5_k(block: tl.tensor, j: tl.tensor, HAS_FIFTH_BITS: tl.constexpr) -> tl.tensor:
    group = j // 32
    scale = _float16(block) * _six_bit_term(block + 4, group, 0)
    minimum = _float16(block + 2) * _six_bit_term(block + 4, group, 1)
    nibbles = block + (48 if HAS_FIFTH_BITS else 16)
    code = _field(nibbles + group // 2 * 32 + j % 32, group % 2, 4)
    if HAS_FIFTH_BITS:
        code += 16 * _field(block + 16 + j % 32, group, 1)
    return scale * code - minimum


@triton.jit
def _q6_k(block: tl.tensor, j: tl.tensor) -> tl.tensor:
    scale = _float16(block + 208) * _signed_byte(block + 192 + j // 16)
    low_bits = _field(block + j // 128 * 64 + j % 64, j % 128 // 64, 4)
    return scale * (low_bits + 16 * _two_bits(block + 128, j) - 32)


@triton.jit
def _iq4_xs(block: tl.tensor, j: tl.tensor) -> tl.tensor:
    group = j // 32
    low_scale = _field(block + 4 + group // 2, group % 2, 4)
    high_scale = _field(block + 2 + group // 4, group % 4, 2)
    scale = _float16(block) * (low_scale + 16 * high_scale - 32)
    return scale * _iq4_value(_nibble(block + 8 + 16 * group, j % 32))


@triton.jit
def _mxfp4(block: tl.tensor, j: tl.tensor) -> tl.tensor:
    exponent = _field(block, 0, 8)
    # The bits of half the scale, which is denormal for the lowest two exponents.
    half_scale = tl.where(exponent < 2, 0x200000 * (exponent + 1), (exponent - 1) << 23)
    code = _nibble(block + 1, j)
    size = code % 8
    doubled = tl.where(size < 5, size, 2 * size - 4)
    doubled = tl.where(size == 7, 12, doubled)  # 0 1 2 3 4 6 8 12
    return half_scale.to(tl.float32, bitcast=True) * tl.where(code < 8, doubled, -doubled)


@triton.jit
def _value(block: tl.tensor, j: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == "F32":
        value = tl.load(block.to(tl.pointer_type(tl.float32)))
    elif TYPE == "F16":
        value = _float16(block)
    elif TYPE == "BF16":
        top_bits = tl.load(block.to(tl.pointer_type(tl.int16))).to(tl.int32)
        value = (top_bits << 16).to(tl.float32, bitcast=True)
    elif TYPE == "Q8_0":
        value = _float16(block) * _signed_byte(block + 2 + j)
    elif TYPE == "Q4_0":
        value = _float16(block) * (_nibble(block + 2, j) - 8)
    elif TYPE == "Q4_1":
        value = _float16(block) * _nibble(block + 4, j) + _float16(block + 2)
    elif TYPE == "Q5_0":
        value = _float16(block) * (_five_bits(block + 2, j) - 16)
    elif TYPE == "Q5_1":
        value = _float16(block) * _five_bits(block + 4, j) + _float16(block + 2)
    elif TYPE == "Q2_K":
        value = _q2_k(block, j)
    elif TYPE == "Q3_K":
        value = _q3_k(block, j)
    elif TYPE == "Q4_K":
        value = _q4_or_q5_k(block, j, False)
    elif TYPE == "Q5_K":
        value = _q4_or_q5_k(block, j, True)
    elif TYPE == "Q6_K":
        value = _q6_k(block, j)
    elif TYPE == "IQ4_NL":
        value = _float16(block) * _iq4_value(_nibble(block + 2, j))
    elif TYPE == "IQ4_XS":
        value = _iq4_xs(block, j)
    else:
        tl.static_assert(TYPE == "MXFP4")
        value = _mxfp4(block, j)
    return value


@triton.jit
def _unpack_rows(
    data: tl.tensor, row_bytes: tl.tensor, width: tl.tensor, sources: tl.tensor, columns: tl.tensor,
    scale: tl.tensor, addend: tl.tensor, out: tl.tensor, rows: tl.tensor, blocks: tl.tensor,
    TYPE: tl.constexpr, VALUES: tl.constexpr, BYTES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A block of the type has that many VALUES, in that many BYTES."""
    row, column = block_of_rows(blocks, ROWS)
    source = tl.load(sources + row, row < rows, -1).to(tl.int64)
    source_column = column
    if columns is not None:
        source_column = tl.load(columns + column)
    is_value = (source_column >= 0) & (source_column < width)
    source_column = tl.where(is_value, source_column, 0)  # so that the loads need no masks
    block = data + tl.maximum(source, 0) * row_bytes + source_column // VALUES * BYTES
    y = tl.where(is_value, _value(block, source_column % VALUES, TYPE) * scale, 0.0)

    place = row * (blocks * BLOCK) + column
    if addend is not None:
        y += load_floats(addend + place, source >= 0)
    tl.store(out + place, y, source >= 0)


def unpack_rows(
    runtime: Runtime,
    tensor: RawTensor,
    sources: Array,
    out: Array,
    columns: Array | None = None,
    scale: float = 1.0,
    addend: Array | None = None,
) -> None:
    """out[i] = tensor[sources[i], columns] * scale + addend[i], padded with zeros.

    A source of -1 leaves its row of `out` alone. A column of -1 stands for zeros.
    """
    values, size = GGML_QUANT_SIZES[tensor.type]
    blocks = count_blocks(out)
    runtime.launch(
        _unpack_rows, Grid(count_tiles(len(out), _ROWS) * blocks),
        tensor.data, tensor.data.shape[1], tensor.width, sources, columns,
        scale, addend, out, len(out), blocks,
        TYPE=tensor.type.name, VALUES=values, BYTES=size, ROWS=_ROWS,
    )  # fmt: skip
