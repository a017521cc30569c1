"""Tiled attention with a running softmax, over sequences packed end to end.

Sixteen queries lie across the lanes, so the softmax needs no sum across lanes. Keys come in
blocks, counted from the start of their own sequence. Scores are in base 2.

With int16 codes, the broadcast side of each product (keys, probabilities) is scaled by its
largest value and the panel side (queries, values) by each column's L1 norm, so that no sum
overflows. Without sinks, queries and centred keys may be bytes instead, each scaled by its
block's largest value. That suits encoders. In a decoder it adds 0.1 to 0.4% to the perplexity, and
more in long contexts.

Prefetching makes none of this faster.
"""

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import kernel
from tokenmill.core.backends.cpu.kernels.dot import dot_step
from tokenmill.core.backends.cpu.kernels.elementary import (
    COARSE_EXP2,
    FINE_EXP2,
    LOG2_E,
    LOWEST,
    ROUGH_EXP2,
    exp2,
)
from tokenmill.core.backends.cpu.kernels.formats import (
    by_format,
    is_bytes,
    is_float,
    is_int16,
    per_word,
    store_codes,
    store_pair,
    zero_codes,
)
from tokenmill.core.backends.cpu.kernels.memory import (
    Array,
    Pointer,
    as_words,
    at,
    load,
    row,
    stack_codes,
    stack_floats,
    stack_sums,
    store,
    transpose,
)
from tokenmill.core.backends.cpu.kernels.quantize import SMALLEST_SCALE
from tokenmill.core.backends.cpu.kernels.target import LANES, MIX_TILE, SCORE_TILE
from tokenmill.core.backends.cpu.kernels.tile import mix_tile, score_tile
from tokenmill.core.backends.cpu.kernels.vector import (
    Floats,
    absolute,
    bits,
    fma,
    halves,
    int_zeros,
    lane_numbers,
    max_of_bits,
    maximum,
    splat,
    to_floats,
    where,
)
from tokenmill.core.machine_code import inline
from tokenmill.core.shapes import BLOCK, HEAD_UNIT, MAX_HEAD

# Keys in a block. With more, the values' codes would be coarser, which matters little beside bytes.
KEY_BLOCK = 128
_key_block = by_format(float32=KEY_BLOCK, int16=KEY_BLOCK, uint8=2 * KEY_BLOCK)

# Probabilities and values are never bytes. Simulated, that adds 0.0003 to a long row's error, which
# fails the check of `auto`.
_LARGEST_INT16 = np.float32(16383)
_LARGEST_BYTE = np.float32(127)
_LARGEST_VALUE = 16300  # its sum with a probability, which may be slightly over 1, fits an int16
_LARGEST_L1 = 130000.0  # (130000 + MAX_HEAD / 2) * 16383 * 1.001 < 2**31
_KEYS_IN_CENTRE = 8

_SCORE_ROWS = SCORE_TILE.rows
_MIX_ROWS = MIX_TILE.rows
_MIX_WIDTH = MIX_TILE.vectors * LANES

# Sizes of buffers on the stack.
_HEAD_BY_QUERIES = MAX_HEAD * LANES
_KEYS_BY_QUERIES = (2 * KEY_BLOCK + 4) * LANES
_TWO_BY_QUERIES = 2 * LANES
_MIX_SUMS = _MIX_ROWS * _MIX_WIDTH


@inline
def _quantize_columns(
    x: Pointer, stride: int, rows: int, panel: Pointer, width: int, j: int
) -> Floats:
    """Quantize 16 columns of `x`, from column j, into a panel. Returns their scales."""
    x = at(x, j)
    scales = splat(1.0, LANES)
    if is_int16(panel):
        # Rows go in pairs. Start with the one that is left over, or else with zeros.
        l1_norm = absolute(load(x, (rows - 1) * stride, LANES)) * (rows & 1)
        largest = l1_norm
        for i in range(0, rows - 1, 2):
            first = absolute(load(x, i * stride, LANES))
            second = absolute(load(x, (i + 1) * stride, LANES))
            l1_norm += first + second
            largest = maximum(maximum(first, second), largest)
        by_max = largest * (1 / _LARGEST_VALUE)
        by_norm = l1_norm * (1 / _LARGEST_L1)
        scales = maximum(by_max, by_norm) + SMALLEST_SCALE

    factors = 1.0 / scales
    for i in range(0, rows - 1, 2):
        first = load(x, i * stride, LANES)
        second = load(x, (i + 1) * stride, LANES)
        store_pair(at(panel, i * width), width, j, first, second, factors)
    if rows & 1:
        last = load(x, (rows - 1) * stride, LANES)
        store_pair(at(panel, (rows - 1) * width), width, j, last, splat(0.0, LANES), factors)
    return scales


@inline
def _find_centre(keys: Pointer, stride: int, length: int, width: int, centre: Pointer) -> None:
    """The mean of a few keys. A softmax ignores it, and it can be far larger than the rest."""
    for j in range(0, width, HEAD_UNIT):
        sums = splat(0.0, HEAD_UNIT)
        for i in range(1, 2 * _KEYS_IN_CENTRE, 2):
            key = i * length // (2 * _KEYS_IN_CENTRE)  # the middle of each eighth
            sums += load(keys, key * stride + j, HEAD_UNIT)
        store(centre, j, sums * (1 / _KEYS_IN_CENTRE))


@inline
def _quantize_block(
    x: Pointer, stride: int, rows: int, width: int, centred: bool, centre: Pointer, codes: Pointer
) -> np.float32:
    """Quantize rows of one head with one scale, and return it."""
    scale = np.float32(1)
    if not is_float(codes):
        largest = int_zeros(HEAD_UNIT)
        for j in range(0, width, HEAD_UNIT):
            origin = load(centre, j, HEAD_UNIT) if centred else splat(0.0, HEAD_UNIT)
            for i in range(rows):
                values = load(x, i * stride + j, HEAD_UNIT) - origin
                largest = maximum(largest, bits(absolute(values)))
        largest_code = _LARGEST_INT16 if is_int16(codes) else _LARGEST_BYTE
        scale = max_of_bits(largest) * (np.float32(1) / largest_code) + SMALLEST_SCALE

    factor = np.float32(1) / scale
    for j in range(0, width, HEAD_UNIT):
        origin = load(centre, j, HEAD_UNIT) if centred else splat(0.0, HEAD_UNIT)
        for i in range(rows):
            place = i * width + j
            values = load(x, i * stride + j, HEAD_UNIT) - origin
            store_codes(codes, place, values, factor)
    return scale


@inline
def _quantize_queries(
    q: Pointer, stride: int, count: int, width: int, panel: Pointer
) -> tuple[Floats, Floats]:
    """Fill a panel [word, query]. Returns each query's scale, and its product with a key of 0."""
    if not is_bytes(panel):
        columns = stack_floats(_HEAD_BY_QUERIES)
        for j in range(0, width, LANES):
            transpose(at(q, j), stride, count, at(columns, j * LANES), LANES)
        scales = _quantize_columns(columns, LANES, width, panel, LANES, 0)
        return scales, splat(0.0, LANES)

    rows = stack_codes(_HEAD_BY_QUERIES, panel)
    words = as_words(panel)
    scale = _quantize_block(q, stride, count, width, False, q, rows)
    depth = width // per_word(panel)
    for k in range(0, depth, LANES):
        transpose(at(as_words(rows), k), depth, count, at(words, k * LANES), LANES)
    zeros = zero_codes(panel)
    with_zeros = int_zeros(LANES)
    for k in range(0, depth * LANES, LANES):
        signed = load(words, k, LANES) ^ zeros
        store(words, k, signed)
        with_zeros = dot_step(with_zeros, zeros, signed, panel)
    return splat(scale, LANES), to_floats(with_zeros)


@inline
def _exp2_of_score(x: Floats, keys: Array) -> Floats:
    """2**x, a little more exactly than scores from such keys are known."""
    if is_bytes(keys):
        return exp2(x, COARSE_EXP2)
    if is_int16(keys):
        return exp2(x, ROUGH_EXP2)
    return exp2(x, FINE_EXP2)


@inline
def _block_softmax(
    scores: Pointer, begin: int, end: int, factor: Floats, keys: Array, probabilities: Pointer
) -> tuple[Floats, Floats]:
    """Store 2**(score * factor - max) as codes [key, query]. Returns each query's max and sum."""
    for key in range(end, end + 3):  # the search for the maximum reads four keys at a time
        store(scores, key * LANES, load(scores, (end - 1) * LANES, LANES))
    four_maxima = load(scores, begin * LANES, BLOCK)
    for key in range(begin + 4, end, 4):
        four_maxima = maximum(load(scores, key * LANES, BLOCK), four_maxima)
    left, right = halves(four_maxima)
    left, right = halves(maximum(left, right))
    block_max = to_floats(maximum(left, right)) * factor

    shift = 0.0 - block_max
    sums = splat(0.0, LANES)
    for key in range(begin, end, 2):
        first = to_floats(load(scores, key * LANES, LANES))
        first = _exp2_of_score(fma(first, factor, shift), keys)
        second = to_floats(load(scores, (key + 1) * LANES, LANES))
        second = _exp2_of_score(fma(second, factor, shift), keys)
        if key + 1 == end:
            second = splat(0.0, LANES)
        sums += first + second
        store_pair(at(probabilities, key * LANES), LANES, 0, first, second, _LARGEST_INT16)
    return block_max, sums


@inline
def _mix_values(
    probabilities: Pointer, values: Pointer, value_scales: Pointer, keys: int, queries: int,
    width: int, factors: Pointer, earlier: Pointer, out: Pointer, out_stride: int, is_first: bool,
) -> None:  # fmt: skip
    """out = probabilities x values * factors[0] + earlier * factors[1], for each query."""
    sums = stack_sums(_MIX_SUMS, values)
    depth = (keys + per_word(values) - 1) // per_word(values)
    for i in range(0, queries, _MIX_ROWS):
        for j in range(0, width, _MIX_WIDTH):
            rows = at(probabilities, i * per_word(values))
            panel = at(values, j * per_word(values))
            mix_tile(sums, _MIX_WIDTH, rows, 1, LANES, panel, width, depth)
            scales = load(value_scales, j, _MIX_WIDTH)
            for query in range(i, min(i + _MIX_ROWS, queries)):
                y = to_floats(load(sums, (query - i) * _MIX_WIDTH, _MIX_WIDTH))
                y *= scales * factors[query]
                if not is_first:
                    y = fma(load(earlier, query * width + j, _MIX_WIDTH), factors[LANES + query], y)
                store(out, query * out_stride + j, y)


@inline
def _attend_sixteen(
    q: Pointer, stride: int, query: int, length: int, score_scale: float, behind: int, ahead: int,
    bias: Pointer, has_bias: bool, sink: float, keys: Array, values: Array, scales: Array,
    width: int, out: Pointer, out_stride: int,
) -> None:  # fmt: skip
    """One head's result for the queries from position `query`. `bias` points to distance 0."""
    count = min(LANES, length - query)
    block_size = _key_block(keys)
    queries = stack_codes(_HEAD_BY_QUERIES, keys)  # [word, query]
    probabilities = stack_codes(_KEYS_BY_QUERIES, values)  # [key, query], as are the next two
    products = stack_sums(_KEYS_BY_QUERIES, keys)
    scores = stack_floats(_KEYS_BY_QUERIES)
    mixed = stack_floats(_HEAD_BY_QUERIES)  # [query, width], of the blocks so far
    mix_factors = stack_floats(_TWO_BY_QUERIES)
    depth = width // per_word(keys)
    query_scales, zero_product = _quantize_queries(q, stride, count, width, queries)
    query_factor = query_scales * (score_scale * LOG2_E)

    running_max = splat(sink, LANES)
    running_sum = splat(1.0, LANES)
    first_key = max(0, query - behind)
    key_end = min(length, query + count + ahead)
    first_block = first_key & -block_size
    for block in range(first_block, key_end, block_size):
        # Keys are counted from the start of the block.
        begin = max(0, first_key - block) & -LANES
        end = min(block_size, key_end - block)
        for key in range(begin, end, _SCORE_ROWS):
            tile = at(products, key * LANES)
            score_tile(tile, LANES, row(keys, block + key), depth, 1, queries, LANES, depth)
        block_scales = row(scales, block // block_size)
        position = query - block
        factor = query_factor * block_scales[width]

        # Most blocks need no bias and no mask, and go straight to the softmax.
        if has_bias or position + count - 1 - begin > behind or end - 1 - position > ahead:
            for key in range(begin, end):
                score = to_floats(load(products, key * LANES, LANES)) * factor
                if has_bias:
                    score += load(bias, position - key, LANES)
                distance = lane_numbers(LANES) + (position - key)
                visible = (distance < behind + 1) & (0 - distance < ahead + 1)
                store(scores, key * LANES, where(visible, score, LOWEST))
            ones = splat(1.0, LANES)
            block_max, block_sum = _block_softmax(scores, begin, end, ones, keys, probabilities)
        else:
            block_max, block_sum = _block_softmax(products, begin, end, factor, keys, probabilities)
        if is_bytes(keys):
            block_max -= zero_product * factor

        # Bring this block and those before it to one maximum.
        old_weight = splat(0.0, LANES)
        new_weight = splat(1.0, LANES)
        if block > first_block or sink > LOWEST:
            new_max = maximum(running_max, block_max)
            old_weight = exp2(running_max - new_max, FINE_EXP2)
            new_weight = exp2(block_max - new_max, FINE_EXP2)
            block_max = new_max
        running_max = block_max
        block_sum = fma(factor, 0.0, block_sum * new_weight)  # factor * 0 keeps a NaN
        running_sum = fma(running_sum, old_weight, block_sum)

        is_last = block + block_size >= key_end
        if is_last:
            old_weight = old_weight / running_sum
            new_weight = new_weight / running_sum
        store(mix_factors, 0, new_weight * (1 / _LARGEST_INT16))
        store(mix_factors, LANES, old_weight)
        _mix_values(
            at(probabilities, begin * LANES),
            row(values, block + begin),
            block_scales,
            end - begin,
            count,
            width,
            mix_factors,
            mixed,
            out if is_last else mixed,
            out_stride if is_last else width,
            block == first_block,
        )


@kernel
def attend(
    qkv: Array, spans: Array, heads: int, kv_heads: int, first_kv_head: int, last_kv_head: int,
    units: tuple[int, ...], score_scale: float, behind: int, ahead: int, bias: Array, sinks: Array,
    keys: Array, values: Array, scales: Array, out: Array,
) -> None:  # fmt: skip
    """qkv [tokens, (heads + 2 kv_heads) * width] -> out [tokens, heads * width].

    A row of `spans` is a sequence's start and length, and the range of its positions that need
    a result. A query sees the keys from `behind` before it to `ahead` after it. `bias`
    [heads, 2 * reach + 1] is indexed by reach + query - key, and `sinks` [heads] joins the
    softmax's sum; both are in base 2, and may be empty. `keys` and `values` [longest, width] and
    `scales` [blocks, width + 16] are scratch: a block's values' scales, and then its keys'.

    `units` has an entry for each 32 of the width. A tuple's length is part of its type, so each
    width gets its own machine code, with constant strides.
    """
    stride = qkv.shape[1]
    width = len(units) * HEAD_UNIT
    group = heads // kv_heads
    centred = is_bytes(keys)
    block_size = _key_block(keys)
    centre = stack_floats(MAX_HEAD)
    for sequence in range(len(spans)):
        start = spans[sequence, 0]
        length = spans[sequence, 1]
        for kv_head in range(first_kv_head, last_kv_head):
            first_key = at(row(qkv, start), (heads + kv_head) * width)
            if centred:
                _find_centre(first_key, stride, length, width, centre)

            for block in range(0, length, block_size):
                k = at(first_key, block * stride)
                rows = min(block_size, length - block)
                own_scales = row(scales, block // block_size)
                codes = row(keys, block)
                own_scales[width] = _quantize_block(k, stride, rows, width, centred, centre, codes)
                for j in range(0, width, LANES):
                    v = at(k, kv_heads * width)
                    panel = row(values, block)
                    store(own_scales, j, _quantize_columns(v, stride, rows, panel, width, j))

            for head in range(kv_head * group, (kv_head + 1) * group):
                first_query = spans[sequence, 2] & -LANES
                query_end = spans[sequence, 3]
                for query in range(first_query, query_end, LANES):
                    q = at(row(qkv, start + query), head * width)
                    head_bias = at(row(bias, head), bias.shape[1] // 2)
                    has_bias = len(bias) > 0
                    sink = sinks[head] if len(sinks) else LOWEST
                    result = at(row(out, start + query), head * width)
                    _attend_sixteen(
                        q, stride, query, length, score_scale, behind, ahead, head_bias, has_bias,
                        sink, keys, values, scales, width, result, out.shape[1],
                    )  # fmt: skip
