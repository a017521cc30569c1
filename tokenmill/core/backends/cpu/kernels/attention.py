"""Tiled attention with a running softmax, over sequences packed end to end.

Sixteen queries lie across the lanes, so the softmax needs no sum across lanes. Keys come in
blocks, counted from the start of their own sequence.

With int16 codes, the broadcast side of each product (keys, probabilities) is scaled by its
largest value and the panel side (queries, values) by each column's L1 norm, so that no sum
overflows. Without sinks, queries and centred keys may be bytes instead, each scaled by its
block's largest value.
"""

import numpy as np

from tokenmill.core.backends.cpu.kernels.compiler import inline, kernel
from tokenmill.core.backends.cpu.kernels.dot import dot_step
from tokenmill.core.backends.cpu.kernels.elementary import (
    COARSE_EXP2,
    FINE_EXP2,
    LOG2_E,
    LOWEST,
    ROUGH_EXP2,
    exp2,
)
from tokenmill.core.backends.cpu.kernels.memory import (
    Array,
    Pointer,
    as_words,
    at,
    by_format,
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
    zero_codes,
)
from tokenmill.core.backends.cpu.kernels.quantize import SMALLEST_STEP
from tokenmill.core.backends.cpu.kernels.target import LANES, MIX_TILE, SCORE_TILE
from tokenmill.core.backends.cpu.kernels.tile import mix_tile, score_tile
from tokenmill.core.backends.cpu.kernels.vector import (
    Floats,
    bits,
    fma,
    halves,
    lane_numbers,
    magnitude,
    maximum,
    peak,
    splat,
    to_floats,
    where,
)
from tokenmill.core.shapes import BLOCK, HEAD_UNIT, MAX_HEAD

# Keys in a block. With more, the values' codes would be coarser, which matters little beside bytes.
KEY_BLOCK = 128
_key_block = by_format(float32=KEY_BLOCK, int16=KEY_BLOCK, uint8=2 * KEY_BLOCK)
_LARGEST_CODE = np.float32(16383)
_LARGEST_VALUE = 16300  # its sum with a probability, which may be slightly over 1, fits an int16
_LARGEST_L1 = 130000.0  # (130000 + MAX_HEAD / 2) * 16383 * 1.001 < 2**31
_HEAD_TILE, _KEY_TILE = MAX_HEAD * LANES, (2 * KEY_BLOCK + 4) * LANES
_SHARES, _CENTRE_KEYS = 2 * LANES, 8
_SCORE_ROWS, _MIX_ROWS, _MIX_WIDTH = SCORE_TILE.rows, MIX_TILE.rows, MIX_TILE.vectors * LANES
_MIX_SUMS = _MIX_ROWS * _MIX_WIDTH


@inline
def _pack_columns(x: Pointer, stride: int, rows: int, panel: Pointer, width: int, j: int) -> Floats:
    """Round 16 columns of `x`, from column j, into a panel. Returns their steps."""
    steps, x = splat(1.0, LANES), at(x, j)
    if per_word(panel) == 2:
        norm = largest = magnitude(load(x, (rows - 1) * stride, LANES)) * (rows & 1)
        for i in range(0, rows - 1, 2):
            a, b = (
                magnitude(load(x, i * stride, LANES)),
                magnitude(load(x, (i + 1) * stride, LANES)),
            )
            norm, largest = norm + (a + b), maximum(maximum(a, b), largest)
        steps = maximum(largest * (1 / _LARGEST_VALUE), norm * (1 / _LARGEST_L1)) + SMALLEST_STEP
    factors = 1.0 / steps
    for i in range(0, rows - 1, 2):
        a, b = load(x, i * stride, LANES), load(x, (i + 1) * stride, LANES)
        store_pair(at(panel, i * width), width, j, a, b, factors)
    if rows & 1:
        a = load(x, (rows - 1) * stride, LANES)
        store_pair(at(panel, (rows - 1) * width), width, j, a, splat(0.0, LANES), factors)
    return steps


@inline
def _find_centre(k: Pointer, stride: int, length: int, width: int, centre: Pointer) -> None:
    """The mean of a few keys. A softmax ignores it, and it can be far larger than the rest."""
    for j in range(0, width, HEAD_UNIT):
        sums = splat(0.0, HEAD_UNIT)
        for i in range(1, 2 * _CENTRE_KEYS, 2):
            sums += load(k, i * length // (2 * _CENTRE_KEYS) * stride + j, HEAD_UNIT)
        store(centre, j, sums * (1 / _CENTRE_KEYS))


@inline
def _pack_rows(
    x: Pointer, stride: int, rows: int, width: int, centred: bool, centre: Pointer, codes: Pointer
) -> np.float32:
    """Round rows of one head with one step, and return it."""
    step = np.float32(1)
    if per_word(codes) > 1:
        largest = bits(splat(0.0, HEAD_UNIT))
        for j in range(0, width, HEAD_UNIT):
            shared = load(centre, j, HEAD_UNIT) if centred else splat(0.0, HEAD_UNIT)
            for i in range(rows):
                values = load(x, i * stride + j, HEAD_UNIT) - shared
                largest = maximum(largest, bits(magnitude(values)))
        most = _LARGEST_CODE if per_word(codes) == 2 else np.float32(127)
        step = peak(largest) * (np.float32(1) / most) + SMALLEST_STEP
    factor = np.float32(1) / step
    for j in range(0, width, HEAD_UNIT):
        shared = load(centre, j, HEAD_UNIT) if centred else splat(0.0, HEAD_UNIT)
        for i in range(rows):
            store_codes(codes, i * width + j, load(x, i * stride + j, HEAD_UNIT) - shared, factor)
    return step


@inline
def _pack_queries(
    q: Pointer, stride: int, live: int, width: int, panel: Pointer
) -> tuple[Floats, Floats]:
    """Returns each query's step, and its product with a key of zeros."""
    if per_word(panel) < 4:
        columns = stack_floats(_HEAD_TILE)
        for j in range(0, width, LANES):
            transpose(at(q, j), stride, live, at(columns, j * LANES), LANES)
        return _pack_columns(columns, LANES, width, panel, LANES, 0), splat(0.0, LANES)
    rows, words, zeros = stack_codes(_HEAD_TILE, panel), as_words(panel), zero_codes(panel)
    step, sums = _pack_rows(q, stride, live, width, False, q, rows), zeros * 0
    for k in range(0, width // 4, LANES):
        transpose(at(as_words(rows), k), width // 4, live, at(words, k * LANES), LANES)
    for k in range(0, width // 4 * LANES, LANES):
        signed = load(words, k, LANES) ^ zeros
        store(words, k, signed)
        sums = dot_step(sums, zeros, signed, panel)
    return splat(step, LANES), to_floats(sums)


@inline
def _odds(x: Floats, keys: Array) -> Floats:
    """2**x, a little more exactly than scores from such keys are known."""
    if per_word(keys) == 4:
        return exp2(x, COARSE_EXP2)
    return exp2(x, ROUGH_EXP2) if per_word(keys) == 2 else exp2(x, FINE_EXP2)


@inline
def _weigh(
    scores: Pointer, begin: int, end: int, factor: Floats, keys: Array, weights: Pointer
) -> tuple[Floats, Floats]:
    """Store 2**(score * factor - top) as codes [key, query]. Returns each query's top and sum."""
    for k in range(end, end + 3):  # the search for the top reads four keys at a time
        store(scores, k * LANES, load(scores, (end - 1) * LANES, LANES))
    four = load(scores, begin * LANES, BLOCK)
    for k in range(begin + 4, end, 4):
        four = maximum(load(scores, k * LANES, BLOCK), four)
    left, right = halves(four)
    left, right = halves(maximum(left, right))
    top = to_floats(maximum(left, right)) * factor
    below = 0.0 - top
    sums = splat(0.0, LANES)
    for k in range(begin, end, 2):
        first = _odds(fma(to_floats(load(scores, k * LANES, LANES)), factor, below), keys)
        second = _odds(fma(to_floats(load(scores, (k + 1) * LANES, LANES)), factor, below), keys)
        if k + 1 == end:
            second = splat(0.0, LANES)
        sums += first + second
        store_pair(at(weights, k * LANES), LANES, 0, first, second, _LARGEST_CODE)
    return top, sums


@inline
def _mix(
    weights: Pointer, values: Pointer, value_steps: Pointer, keys: int, queries: int, width: int,
    shares: Pointer, earlier: Pointer, out: Pointer, out_stride: int, first: bool,
) -> None:  # fmt: skip
    """out = weights x values * shares[:16] + earlier * shares[16:], for each query."""
    sums, words = stack_sums(_MIX_SUMS, values), (keys + per_word(values) - 1) // per_word(values)
    for i in range(0, queries, _MIX_ROWS):
        for j in range(0, width, _MIX_WIDTH):
            p, panel = at(weights, i * per_word(values)), at(values, j * per_word(values))
            mix_tile(sums, _MIX_WIDTH, p, 1, LANES, panel, width, words)
            steps = load(value_steps, j, _MIX_WIDTH)
            for r in range(i, min(i + _MIX_ROWS, queries)):
                y = to_floats(load(sums, (r - i) * _MIX_WIDTH, _MIX_WIDTH)) * (steps * shares[r])
                if not first:
                    y = fma(load(earlier, r * width + j, _MIX_WIDTH), shares[LANES + r], y)
                store(out, r * out_stride + j, y)


@inline
def _attend_sixteen(
    q: Pointer, stride: int, query: int, length: int, scale: float, behind: int, ahead: int,
    bias: Pointer, biased: bool, sink: float, keys: Array, values: Array, steps: Array,
    width: int, out: Pointer, out_stride: int,
) -> None:  # fmt: skip
    """One head's result for the queries from position `query`. `bias` points to distance 0."""
    live, lanes, size = min(LANES, length - query), lane_numbers(LANES), _key_block(keys)
    queries, weights = stack_codes(_HEAD_TILE, keys), stack_codes(_KEY_TILE, values)
    products, scores = stack_sums(_KEY_TILE, keys), stack_floats(_KEY_TILE)
    mixed, shares, words = stack_floats(_HEAD_TILE), stack_floats(_SHARES), width // per_word(keys)
    query_steps, zero = _pack_queries(q, stride, live, width, queries)
    to_bits = query_steps * (scale * LOG2_E)

    top, mass = splat(sink, LANES), splat(1.0, LANES)
    first_key, key_end = max(0, query - behind), min(length, query + live + ahead)
    first_block = first_key & -size
    for block in range(first_block, key_end, size):
        begin, end = max(0, first_key - block) & -LANES, min(size, key_end - block)
        for key in range(begin, end, _SCORE_ROWS):
            tile = at(products, key * LANES)
            score_tile(tile, LANES, row(keys, block + key), words, 1, queries, LANES, words)
        block_steps, offset = row(steps, block // size), query - block
        factor = to_bits * block_steps[width]
        if biased or offset + live - 1 - begin > behind or end - 1 - offset > ahead:
            for key in range(begin, end):
                score = to_floats(load(products, key * LANES, LANES)) * factor
                if biased:
                    score += load(bias, offset - key, LANES)
                distance = lanes + (offset - key)
                seen = (distance < behind + 1) & (0 - distance < ahead + 1)
                store(scores, key * LANES, where(seen, score, LOWEST))
            block_top, block_mass = _weigh(scores, begin, end, splat(1.0, LANES), keys, weights)
        else:
            block_top, block_mass = _weigh(products, begin, end, factor, keys, weights)
        if per_word(keys) == 4:
            block_top -= zero * factor

        old_share, new_share = splat(0.0, LANES), splat(1.0, LANES)
        if block > first_block or sink > LOWEST:
            new_top = maximum(top, block_top)
            old_share, new_share = (
                exp2(top - new_top, FINE_EXP2),
                exp2(block_top - new_top, FINE_EXP2),
            )
            block_top = new_top
        top, mass = block_top, fma(mass, old_share, fma(factor, 0.0, block_mass * new_share))
        last = block + size >= key_end
        if last:
            old_share, new_share = old_share / mass, new_share / mass
        store(shares, 0, new_share * (1 / _LARGEST_CODE))
        store(shares, LANES, old_share)
        _mix(
            at(weights, begin * LANES), row(values, block + begin), block_steps, end - begin, live,
            width, shares, mixed, out if last else mixed, out_stride if last else width,
            block == first_block,
        )  # fmt: skip


@kernel
def attend(
    qkv: Array, spans: Array, heads: int, kv_heads: int, first_kv_head: int, last_kv_head: int,
    units: tuple[int, ...], scale: float, behind: int, ahead: int, bias: Array, sinks: Array,
    keys: Array, values: Array, steps: Array, out: Array,
) -> None:  # fmt: skip
    """qkv [tokens, (heads + 2 kv_heads) * width] -> out [tokens, heads * width].

    A row of `spans` is a sequence's start and length, and the range of its positions that need
    a result. A query sees the keys from `behind` before it to `ahead` after it. `bias`
    [heads, 2 * reach + 1] is indexed by reach + query - key, and `sinks` [heads] joins the
    softmax's sum; both are in bits, and may be empty. `keys` and `values` [longest, width] and
    `steps` [blocks, width + 16] are scratch: a block's values' steps, and then its keys'.

    `units` has an entry for each 32 of the width. A tuple's length is part of its type, so each
    width gets its own machine code, with constant strides.
    """
    stride, width, group = qkv.shape[1], len(units) * HEAD_UNIT, heads // kv_heads
    as_bytes, size, centre = per_word(keys) == 4, _key_block(keys), stack_floats(MAX_HEAD)
    for sequence in range(len(spans)):
        start, length = spans[sequence, 0], spans[sequence, 1]
        for kv_head in range(first_kv_head, last_kv_head):
            first_key = at(row(qkv, start), (heads + kv_head) * width)
            if as_bytes:
                _find_centre(first_key, stride, length, width, centre)
            for block in range(0, length, size):
                k, rows = at(first_key, block * stride), min(size, length - block)
                own_steps, codes = row(steps, block // size), row(keys, block)
                own_steps[width] = _pack_rows(k, stride, rows, width, as_bytes, centre, codes)
                for j in range(0, width, LANES):
                    v, panel = at(k, kv_heads * width), row(values, block)
                    store(own_steps, j, _pack_columns(v, stride, rows, panel, width, j))
            for head in range(kv_head * group, (kv_head + 1) * group):
                for query in range(spans[sequence, 2] & -LANES, spans[sequence, 3], LANES):
                    _attend_sixteen(
                        at(row(qkv, start + query), head * width), stride, query, length, scale,
                        behind, ahead, at(row(bias, head), bias.shape[1] // 2), len(bias) > 0,
                        sinks[head] if len(sinks) else LOWEST, keys, values, steps, width,
                        at(row(out, start + query), head * width), out.shape[1],
                    )  # fmt: skip
