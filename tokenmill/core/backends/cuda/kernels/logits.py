"""Reduce the vocabulary's logits a panel at a time, so that memory does not grow with it."""

import numpy as np
import triton
import triton.language as tl

from tokenmill.core import shapes
from tokenmill.core.backends.cuda.kernels.common import (
    BLOCK,
    LOWEST,
    count_blocks,
    count_tiles,
    load_floats,
)
from tokenmill.core.backends.cuda.kernels.linear import (
    Operand,
    Panel,
    choose_tile,
    place_of_tile,
    scale_and_bias,
    sum_products,
)
from tokenmill.core.backends.cuda.kernels.nonlinear import activate
from tokenmill.core.backends.cuda.runtime import Array, Grid, Runtime

# A running softmax has these fields for each row: the largest logit, its column, and the sums of
# exp(logit - largest), plain and weighted by each logit's excess over another model's.
FIELDS = 4
TOP, TOP_COLUMN, TOTAL, EXCESS = range(FIELDS)
_FIELDS = tl.constexpr(FIELDS)
_TOP = tl.constexpr(TOP)
_TOP_COLUMN = tl.constexpr(TOP_COLUMN)
_TOTAL = tl.constexpr(TOTAL)
_EXCESS = tl.constexpr(EXCESS)
_FOLDED_VALUES = 4096  # by one program


@triton.jit
def _logits(
    x: tl.tensor, x_scales: tl.tensor, x_scale: tl.tensor,
    weights: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor,
    rows: tl.tensor, input_blocks: tl.tensor, output_blocks: tl.tensor, first: tl.tensor,
    vocabulary: tl.tensor, softcap: tl.tensor, targets: tl.tensor, target_logits: tl.tensor,
    out: tl.tensor, REDUCED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = place_of_tile(output_blocks, ROWS, COLUMNS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    outputs = output_blocks * BLOCK
    sums = sum_products(x, weights, rows, input_blocks * BLOCK, outputs, row, column, STEP)
    y = scale_and_bias(sums, x_scales, x_scale, weight_scales, bias, rows, outputs, row, column)
    if softcap is not None:
        y = softcap * activate(y / softcap, "tanh")
    y = tl.where(column[None, :] < tl.minimum(vocabulary - first, outputs), y, LOWEST)

    target = tl.load(targets + row, row < rows, -1) - first
    has_target = (target >= tile * COLUMNS) & (target < tl.minimum((tile + 1) * COLUMNS, outputs))
    target_logit = tl.sum(tl.where(column[None, :] == target[:, None], y, 0.0), 1)
    tl.store(target_logits + row, target_logit, has_target)

    if REDUCED:
        top = tl.max(y, 1)
        log_total = top + tl.log(tl.sum(tl.exp(y - top[:, None]), 1))
        tl.store(out + row * tl.cdiv(outputs, COLUMNS) + tile, log_total, row < rows)
    else:
        mask = (row[:, None] < rows) & (column[None, :] < outputs)
        tl.store(out + row[:, None] * outputs + column[None, :], y, mask)


def compute_logits(
    runtime: Runtime,
    x: Operand,
    panel: Panel,
    vocabulary: int,
    softcap: float,
    targets: Array,
    target_logits: Array,
    reduced: bool,
) -> Array:
    """[row, output]; or, if `reduced`, only the log-sum-exp of each tile of those.

    It also fills in `target_logits` for the rows whose target is in this panel.
    """
    tile = choose_tile(runtime, panel)
    outputs = len(panel.codes)
    width = count_tiles(outputs, tile.columns) if reduced else outputs
    out = runtime.empty((len(x.codes), width), np.float32)
    runtime.launch(
        _logits, tile.grid(x, panel),
        *x, panel.codes, panel.row_scales, panel.bias,
        len(x.codes), count_blocks(x.codes), outputs // shapes.BLOCK, panel.first,
        vocabulary, float(softcap) or None, targets, target_logits, out,
        REDUCED=reduced, ROWS=tile.rows, COLUMNS=tile.columns, STEP=tile.step,
    )  # fmt: skip
    return out


@triton.jit
def _fold_logits(
    logits: tl.tensor, others: tl.tensor, before: tl.tensor, after: tl.tensor,
    rows: tl.tensor, width: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    is_row = row < rows
    mask = is_row[:, None] & (column < width)
    place = row[:, None] * width + column
    y = tl.load(logits + place, mask, LOWEST)
    own_top = tl.max(y, 1)
    own_top_column = first + tl.min(tl.where(y == own_top[:, None], column, width), 1)

    state = row * _FIELDS
    old_top = load_floats(before + state + _TOP, is_row)
    old_top_column = load_floats(before + state + _TOP_COLUMN, is_row)
    old_total = load_floats(before + state + _TOTAL, is_row)
    old_top = tl.where(old_total == 0, LOWEST, old_top)
    top = tl.maximum(old_top, own_top)
    fade = tl.exp(old_top - top)
    odds = tl.exp(y - top[:, None])
    top_column = tl.where(own_top > old_top, own_top_column.to(tl.float32), old_top_column)
    excess = load_floats(before + state + _EXCESS, is_row) * fade
    if others is not None:
        excess += tl.sum(odds * (y - tl.load(others + place, mask, LOWEST)), 1)

    tl.store(after + state + _TOP, top, is_row)
    tl.store(after + state + _TOP_COLUMN, top_column, is_row)
    tl.store(after + state + _TOTAL, old_total * fade + tl.sum(odds, 1), is_row)
    tl.store(after + state + _EXCESS, excess, is_row)


def fold_logits(
    runtime: Runtime, state: Array, logits: Array, first: int, others: Array | None = None
) -> Array:
    """The running softmax [row, field] after the columns from `first`. It starts as zeros."""
    rows, width = logits.shape
    columns = max(shapes.BLOCK, triton.next_power_of_2(width))
    tile_rows = min(16, max(1, _FOLDED_VALUES // columns))
    after = runtime.empty(state.shape, np.float32)
    runtime.launch(
        _fold_logits, Grid(count_tiles(rows, tile_rows)),
        logits, others, state, after, rows, width, first, ROWS=tile_rows, COLUMNS=columns,
    )  # fmt: skip
    return after
