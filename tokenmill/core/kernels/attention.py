"""Tiled attention with a running softmax, over sequences packed end to end.

Sixteen queries lie across the lanes, so the softmax needs no sum across lanes. Keys come in
blocks, counted from the start of their own sequence.

With int16 codes, the broadcast side of each product (keys, probabilities) is scaled by its
largest value and the panel side (queries, values) by each column's L1 norm, so that no sum
overflows.
"""

import numpy as np

from tokenmill.core.kernels.compiler import inline, kernel
from tokenmill.core.kernels.elementary import LOG2_E, LOWEST, exp2
from tokenmill.core.kernels.memory import (
    Array,
    Pointer,
    at,
    load,
    per_word,
    row,
    stack_codes,
    stack_floats,
    stack_sums,
    store,
    store_codes,
    store_pair,
    transpose,
)
from tokenmill.core.kernels.rounding import SMALLEST_STEP
from tokenmill.core.kernels.target import LANES, MIX_TILE, SCORE_TILE
from tokenmill.core.kernels.tile import mix_tile, score_tile
from tokenmill.core.kernels.vector import (
    Floats,
    bits,
    fma,
    lane_numbers,
    magnitude,
    maximum,
    peak,
    splat,
    to_floats,
    where,
)

KEY_BLOCK = 128
HEAD_UNIT = 32  # heads are padded to a multiple of this
MAX_HEAD = 512
_LARGEST_CODE = np.float32(16383)
_LARGEST_L1 = 130000.0  # (130000 + MAX_HEAD / 2) * 16383 * 1.001 < 2**31
_HEAD_TILE, _KEY_TILE = MAX_HEAD * LANES, KEY_BLOCK * LANES
_SCORE_ROWS, _MIX_ROWS, _MIX_WIDTH = SCORE_TILE.rows, MIX_TILE.rows, MIX_TILE.vectors * LANES
_MIX_SUMS = _MIX_ROWS * _MIX_WIDTH


@inline
def _pack_columns(x: Pointer, stride: int, rows: int, panel: Pointer, width: int, j: int) -> Floats:
    """Round 16 columns of `x`, from column j, into a panel. Returns their steps."""
    steps = splat(1.0, LANES)
    if per_word(panel) == 2:
        norm = largest = splat(0.0, LANES)
        for i in range(rows):
            size = magnitude(load(x, i * stride + j, LANES))
            norm, largest = norm + size, maximum(size, largest)
        steps = maximum(largest * (1 / 32767), norm * (1 / _LARGEST_L1)) + SMALLEST_STEP
    factors = 1.0 / steps
    for i in range(0, rows, 2):
        second = load(x, (i + 1) * stride + j, LANES) if i + 1 < rows else splat(0.0, LANES)
        store_pair(at(panel, i * width), width, j, load(x, i * stride + j, LANES), second, factors)
    return steps


@inline
def _pack_keys(x: Pointer, stride: int, rows: int, codes: Pointer, width: int) -> np.float32:
    step = np.float32(1)
    if per_word(codes) == 2:
        largest = bits(splat(0.0, HEAD_UNIT))
        for j in range(0, width, HEAD_UNIT):
            for i in range(rows):
                largest = maximum(largest, bits(magnitude(load(x, i * stride + j, HEAD_UNIT))))
        step = peak(largest) / _LARGEST_CODE + SMALLEST_STEP
    factor = np.float32(1) / step
    for j in range(0, width, HEAD_UNIT):
        for i in range(rows):
            store_codes(codes, i * width + j, load(x, i * stride + j, HEAD_UNIT), factor)
    return step


@inline
def _weigh(scores: Pointer, begin: int, end: int, top: Floats, weights: Pointer) -> Floats:
    """Store 2**(score - top) as codes [key, query], and return each query's sum."""
    rough, sums = per_word(weights) == 2, splat(0.0, LANES)
    for k in range(begin, end, 2):
        first = exp2(load(scores, k * LANES, LANES) - top, rough)
        second = exp2(load(scores, (k + 1) * LANES, LANES) - top, rough)
        sums += first + second
        store_pair(at(weights, k * LANES), LANES, 0, first, second, _LARGEST_CODE)
    return sums


@kernel
def attend(
    qkv: Array,
    spans: Array,
    heads: int,
    kv_heads: int,
    first_kv_head: int,
    last_kv_head: int,
    scale: float,
    behind: int,
    ahead: int,
    bias: Array,
    sinks: Array,
    keys: Array,
    values: Array,
    steps: Array,
    out: Array,
) -> None:
    """qkv [tokens, (heads + 2 kv_heads) * width] -> out [tokens, heads * width].

    A row of `spans` is a sequence's start and length, and the range of its positions that need
    a result. A query sees the keys from `behind` before it to `ahead` after it. `bias`
    [heads, 2 * reach + 1] is indexed by reach + query - key, and `sinks` [heads] joins the
    softmax's sum; both are in bits, and may be empty. `keys` and `values` [longest, width] and
    `steps` [blocks, width + 16] are scratch.
    """
    stride, width, codes_in_word = qkv.strides[0] // 4, keys.shape[1], per_word(keys)
    words, group, lanes = width // codes_in_word, heads // kv_heads, lane_numbers(LANES)
    transposed, mixed = stack_floats(_HEAD_TILE), stack_floats(_HEAD_TILE)
    queries, weights = stack_codes(_HEAD_TILE, keys), stack_codes(_KEY_TILE, keys)
    products, scores = stack_sums(_KEY_TILE, keys), stack_floats(_KEY_TILE)
    sums, kept, added = stack_sums(_MIX_SUMS, keys), stack_floats(LANES), stack_floats(LANES)

    for sequence in range(len(spans)):
        start, length = spans[sequence, 0], spans[sequence, 1]
        wanted, wanted_end = spans[sequence, 2], spans[sequence, 3]
        for head in range(first_kv_head * group, last_kv_head * group):
            if head % group == 0:
                for block in range(0, length, KEY_BLOCK):
                    count, block_steps = (
                        min(KEY_BLOCK, length - block),
                        row(steps, block // KEY_BLOCK),
                    )
                    k = at(row(qkv, start + block), (heads + head // group) * width)
                    v = at(k, kv_heads * width)
                    block_steps[width] = _pack_keys(k, stride, count, row(keys, block), width)
                    for j in range(0, width, LANES):
                        store(
                            block_steps,
                            j,
                            _pack_columns(v, stride, count, row(values, block), width, j),
                        )

            for query in range(wanted - wanted % LANES, wanted_end, LANES):
                live = min(LANES, length - query)
                q = at(row(qkv, start + query), head * width)
                for j in range(0, width, LANES):
                    transpose(at(q, j), stride, live, at(transposed, j * LANES), LANES)
                to_bits = _pack_columns(transposed, LANES, width, queries, LANES, 0) * (
                    scale * LOG2_E
                )
                top = splat(sinks[head] if len(sinks) else LOWEST, LANES)
                mass = splat(1.0 if len(sinks) else 0.0, LANES)

                first_key, key_end = max(0, query - behind), min(length, query + live + ahead)
                first_block = first_key - first_key % KEY_BLOCK
                for block in range(first_block, key_end, KEY_BLOCK):
                    block_steps = row(steps, block // KEY_BLOCK)
                    begin = max(0, first_key - block) // LANES * LANES
                    end = min(KEY_BLOCK, key_end - block)
                    for key in range(begin, end, _SCORE_ROWS):
                        tile = at(products, key * LANES)
                        score_tile(
                            tile, LANES, row(keys, block + key), words, 1, queries, LANES, words
                        )

                    # Keys in [clear, clear_end) are seen by all 16 queries, and need no mask.
                    clear, clear_end = query + LANES - 1 - behind - block, query + ahead + 1 - block
                    factor, block_top = to_bits * block_steps[width], splat(LOWEST, LANES)
                    for key in range(begin, end):
                        score = to_floats(load(products, key * LANES, LANES)) * factor
                        if len(bias):
                            score += load(
                                row(bias, head), bias.shape[1] // 2 + query - block - key, LANES
                            )
                        if not clear <= key < clear_end:
                            distance = lanes + (query - block - key)
                            score = where(
                                (distance < behind + 1) & (-ahead - 1 < distance), score, LOWEST
                            )
                        store(scores, key * LANES, score)
                        block_top = maximum(score, block_top)
                    if end % 2:
                        store(scores, end * LANES, splat(LOWEST, LANES))
                    block_mass = _weigh(scores, begin, end, block_top, weights)

                    old_share, new_share = splat(0.0, LANES), splat(1.0, LANES)
                    if block > first_block or len(sinks):
                        new_top = maximum(top, block_top)
                        old_share, new_share = (
                            exp2(top - new_top, False),
                            exp2(block_top - new_top, False),
                        )
                        top = new_top
                    else:
                        top = block_top
                    mass = fma(mass, old_share, fma(factor, 0.0, block_mass * new_share))
                    last = block + KEY_BLOCK >= key_end
                    if last:
                        old_share, new_share = old_share / mass, new_share / mass
                    store(kept, 0, old_share)
                    store(added, 0, new_share * (1 / _LARGEST_CODE))

                    pairs = (end - begin + codes_in_word - 1) // codes_in_word
                    for i in range(0, live, _MIX_ROWS):
                        p = at(weights, begin * LANES + i * codes_in_word)
                        for j in range(0, width, _MIX_WIDTH):
                            panel = at(row(values, block + begin), j * codes_in_word)
                            mix_tile(sums, _MIX_WIDTH, p, 1, LANES, panel, width, pairs)
                            value_steps = load(block_steps, j, _MIX_WIDTH)
                            for r in range(i, min(i + _MIX_ROWS, live)):
                                y = to_floats(load(sums, (r - i) * _MIX_WIDTH, _MIX_WIDTH))
                                y *= value_steps * added[r]
                                if block > first_block:
                                    y = fma(load(mixed, r * width + j, _MIX_WIDTH), kept[r], y)
                                if last:
                                    store(row(out, start + query + r), head * width + j, y)
                                else:
                                    store(mixed, r * width + j, y)
