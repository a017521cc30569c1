"""Flash attention over packed rows, with windows, position biases and sinks."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from tokenmill.core import shapes
from tokenmill.core.backends.cuda.kernels.common import LOG2_E, LOWEST, Scaled
from tokenmill.core.backends.cuda.runtime import Array, Grid, Runtime
from tokenmill.core.models.parts import UNLIMITED, Heads

_SHORT_ROW = 32  # tokens
_HEAD_UNIT = tl.constexpr(shapes.HEAD_UNIT)
# Odds are kept this many powers of two above 1, so that float16 holds the small ones too.
_HEADROOM = tl.constexpr(7.0)
# A row of the plan, which has one for each tile of queries.
_START = tl.constexpr(0)  # the first token of its sequence
_LENGTH = tl.constexpr(1)
_FIRST_QUERY = tl.constexpr(2)
_END_OF_QUERIES = tl.constexpr(3)  # of all that its sequence wants
_FIRST_RESULT = tl.constexpr(4)
_PLAN_FIELDS = tl.constexpr(5)


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Plan(NamedTuple):
    tile: Tile
    table: Array  # [tile of queries, field]


def choose_tile(head_width: int, dtype: np.dtype, is_short: bool) -> Tile:
    head_bytes = head_width * dtype.itemsize
    if head_bytes > 512:
        return Tile(queries=16, keys=16, warps=8, stages=1)
    if head_bytes > 256 or dtype == np.float32:
        return Tile(queries=32, keys=32, warps=8, stages=1)
    if is_short:
        return Tile(queries=32, keys=32, warps=2, stages=1)
    return Tile(queries=64, keys=64, warps=4, stages=2)


def plan_tiles(runtime: Runtime, spans: np.ndarray, head_width: int, dtype: np.dtype) -> list[Plan]:
    """`spans` is a batch's. A sequence's tile depends on its own length only."""
    starts, lengths, firsts, lasts = spans.T
    wanted = lasts - firsts
    first_results = wanted.cumsum() - wanted
    by_sequence = np.stack([starts, lengths, firsts, lasts, first_results], axis=1)
    plans = []
    for is_short in (True, False):
        tile = choose_tile(head_width, dtype, is_short)
        is_included = (lengths <= _SHORT_ROW) == is_short
        counts = (wanted[is_included] + tile.queries - 1) // tile.queries
        table = by_sequence[is_included].repeat(counts, axis=0)
        index_in_sequence = np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts)
        table[:, _FIRST_QUERY.value] += index_in_sequence * tile.queries
        table[:, _FIRST_RESULT.value] += index_in_sequence * tile.queries
        if len(table):
            plans.append(Plan(tile, runtime.upload(table.astype(np.int32))))
    return plans


@triton.jit
def _attend(
    plan: tl.tensor, qk: tl.tensor, qk_units: tl.tensor, qkv: tl.tensor, qkv_units: tl.tensor,
    out: tl.tensor, out_units: tl.tensor, heads: tl.tensor, kv_heads: tl.tensor, scale: tl.tensor,
    behind: tl.tensor, ahead: tl.tensor, bias: tl.tensor, reach: tl.tensor, sinks: tl.tensor,
    WIDTH: tl.constexpr, SLOTS: tl.constexpr, WINDOWED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of queries and one head. SLOTS is the head's WIDTH, rounded up to a power of 2."""
    plan += tl.program_id(0) // heads * _PLAN_FIELDS
    head = tl.program_id(0) % heads
    kv_head = head // (heads // kv_heads)
    start = tl.load(plan + _START).to(tl.int64)
    length = tl.load(plan + _LENGTH)
    first_query = tl.load(plan + _FIRST_QUERY)
    end_of_queries = tl.minimum(tl.load(plan + _END_OF_QUERIES), first_query + QUERIES)

    slot = tl.arange(0, SLOTS)[None, :]
    query = first_query + tl.arange(0, QUERIES)[:, None]
    query_mask = (query < end_of_queries) & (slot < WIDTH)
    qk_stride = qk_units * _HEAD_UNIT
    qkv_stride = qkv_units * _HEAD_UNIT
    queries = tl.load(qk + (start + query) * qk_stride + head * WIDTH + slot, query_mask, 0.0)
    keys_of_head = qk + (heads + kv_head) * WIDTH + slot
    values_of_head = qkv + (heads + kv_heads + kv_head) * WIDTH + slot

    # A running softmax, in powers of two.
    top = tl.full((QUERIES,), LOWEST, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, SLOTS), tl.float32)
    if sinks is not None:
        top = total + tl.load(sinks + head) * LOG2_E - _HEADROOM
        total += 2.0**_HEADROOM

    first_key = tl.maximum(first_query - behind, 0) // KEYS * KEYS
    end_of_keys = tl.minimum(end_of_queries + ahead, length)
    for first in range(first_key, end_of_keys, KEYS):
        key = first + tl.arange(0, KEYS)
        key_mask = (key[:, None] < end_of_keys) & (slot < WIDTH)
        token = start + key[:, None]
        keys = tl.load(keys_of_head + token * qk_stride, key_mask, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)

        distance = query - key[None, :]
        if bias is not None:
            clipped = tl.minimum(tl.maximum(distance, -reach), reach)
            scores += tl.load(bias + head * (2 * reach + 1) + reach + clipped) * LOG2_E
        is_seen = key[None, :] < length
        if WINDOWED:
            is_seen = is_seen & (distance <= behind) & (distance >= -ahead)
        scores = tl.where(is_seen, scores, LOWEST)

        new_top = tl.maximum(top, tl.max(scores, 1) - _HEADROOM)
        fade = tl.exp2(top - new_top)
        odds = tl.exp2(scores - new_top[:, None])
        top = new_top
        total = total * fade + tl.sum(odds, 1)
        values = tl.load(values_of_head + token * qkv_stride, key_mask, 0.0)
        mixed = tl.dot(odds.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")

    result = tl.load(plan + _FIRST_RESULT).to(tl.int64) + tl.arange(0, QUERIES)[:, None]
    place = result * (out_units * _HEAD_UNIT) + head * WIDTH + slot
    tl.store(out + place, mixed * (1 / total)[:, None], query_mask)


def attend(
    runtime: Runtime,
    plan: Plan,
    qk: Scaled,
    qkv: Array,
    heads: Heads,
    bias: Array | None,
    sinks: Array | None,
    out: Array,
) -> None:
    """Queries and keys come from `qk`, and values from `qkv`. `out` gets the values' scale."""
    tile = plan.tile
    unit = shapes.HEAD_UNIT
    reach = 0 if bias is None else bias.shape[1] // 2
    runtime.launch(
        _attend, Grid(len(plan.table) * heads.count, tile.warps, tile.stages),
        plan.table, qk.values, qk.values.shape[1] // unit, qkv, qkv.shape[1] // unit,
        out, out.shape[1] // unit, heads.count, heads.kv_count, heads.scale * qk.scale**2,
        heads.behind, heads.ahead, bias, reach, sinks,
        WIDTH=heads.width, SLOTS=triton.next_power_of_2(heads.width),
        WINDOWED=min(heads.behind, heads.ahead) < UNLIMITED, QUERIES=tile.queries, KEYS=tile.keys,
    )  # fmt: skip
