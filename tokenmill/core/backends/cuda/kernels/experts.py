"""Pick each token's experts, and mix their results."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from tokenmill.core.backends.cuda.kernels.common import (
    BLOCK,
    LOWEST,
    Scaled,
    block_of_rows,
    count_blocks,
    count_tiles,
    load_floats,
)
from tokenmill.core.backends.cuda.runtime import Array, Grid, Runtime

_ROWS = 32


class Picks(NamedTuple):
    experts: Array  # [token, rank]
    odds: Array  # [token, rank]
    totals: Array  # [token]: what its odds are divided by


@triton.jit
def _pick_experts(
    logits: tl.tensor, blocks: tl.tensor, experts: tl.tensor, odds: tl.tensor, totals: tl.tensor,
    rows: tl.tensor, count: tl.tensor, used: tl.tensor,
    RENORMALIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    is_row = row < rows
    column = tl.arange(0, COLUMNS)[None, :]
    mask = is_row[:, None] & (column < count)
    left = tl.load(logits + row[:, None] * (blocks * BLOCK) + column, mask, LOWEST)
    top = tl.max(left, 1)
    total = tl.sum(tl.exp(left - top[:, None]), 1)
    if RENORMALIZE:
        total *= 0  # which keeps a NaN

    for rank in range(used):
        best = tl.max(left, 1)
        # The first of equals. A row of NaN has none, and must still name an expert.
        expert = tl.min(tl.where(left == best[:, None], column, count - 1), 1)
        left = tl.where(column == expert[:, None], LOWEST, left)
        odds_of_best = tl.exp(best - top)
        if RENORMALIZE:
            total += odds_of_best
        tl.store(experts + row * used + rank, expert, is_row)
        tl.store(odds + row * used + rank, odds_of_best, is_row)
    tl.store(totals + row, total, is_row)


def pick_experts(
    runtime: Runtime, logits: Array, count: int, used: int, renormalize: bool
) -> Picks:
    rows = len(logits)
    picks = Picks(
        experts=runtime.empty((rows, used), np.int32),
        odds=runtime.empty((rows, used), np.float32),
        totals=runtime.empty((rows,), np.float32),
    )
    columns = triton.next_power_of_2(logits.shape[1])
    tile_rows = 2048 // columns
    runtime.launch(
        _pick_experts, Grid(count_tiles(rows, tile_rows)),
        logits, count_blocks(logits), *picks, rows, count, used,
        RENORMALIZE=renormalize, ROWS=tile_rows, COLUMNS=columns,
    )  # fmt: skip
    return picks


@triton.jit
def _mix_experts(
    results: tl.tensor, places: tl.tensor, odds: tl.tensor, totals: tl.tensor, bias: tl.tensor,
    addend: tl.tensor, addend_scale: tl.tensor, out: tl.tensor,
    rows: tl.tensor, blocks: tl.tensor, used: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = block_of_rows(blocks, ROWS)
    mask = row < rows
    width = blocks * BLOCK
    total = tl.load(totals + row, mask, 1.0)
    y = load_floats(addend + row * width + column, mask) * addend_scale
    for rank in range(used):
        place = tl.load(places + row * used + rank, mask, 0).to(tl.int64)
        weight = load_floats(odds + row * used + rank, mask) / total
        y += weight * load_floats(results + place * width + column, mask)
    if bias is not None:
        y += tl.load(bias + column)
    tl.store(out + row * width + column, y, mask)


def mix_experts(
    runtime: Runtime, results: Array, places: Array, picks: Picks, bias: Array | None, to: Scaled
) -> Array:
    """`to`, plus each token's rows of `results`, which `places` [token, rank] names."""
    rows, used = picks.odds.shape
    blocks = count_blocks(results)
    out = runtime.empty(to.values.shape, np.float32)
    runtime.launch(
        _mix_experts, Grid(count_tiles(rows, _ROWS) * blocks),
        results, places, picks.odds, picks.totals, bias, *to, out, rows, blocks, used, ROWS=_ROWS,
    )  # fmt: skip
    return out
