"""The product of quantized rows and packed weights, with its fused epilogues."""

from tokenmill.core.backends.cpu.kernels.compiler import kernel
from tokenmill.core.backends.cpu.kernels.elementary import LOWEST, TANH, activate, exp, gate
from tokenmill.core.backends.cpu.kernels.formats import is_bytes, per_word
from tokenmill.core.backends.cpu.kernels.memory import (
    Array,
    Pointer,
    as_words,
    at,
    load,
    prefetch,
    row,
    stack_floats,
    stack_sums,
    store,
)
from tokenmill.core.backends.cpu.kernels.quantize import BIAS, OFFSET, SCALE
from tokenmill.core.backends.cpu.kernels.target import LANES, LINEAR_TILES
from tokenmill.core.backends.cpu.kernels.tile import half_tile, linear_tile, panel_width, tile_rows
from tokenmill.core.backends.cpu.kernels.vector import (
    Floats,
    fma,
    halves,
    lane_numbers,
    maximum,
    to_floats,
    where,
)
from tokenmill.core.machine_code import inline
from tokenmill.core.shapes import BLOCK

# Epilogues: what becomes of the product.
STORE, ADD, GATE, LOGITS, LOG_SUM_EXP = range(5)

# Codes and row terms must have room for this many rows past the last, whose sums are ignored.
SPARE_ROWS = max(tile.rows for tile in LINEAR_TILES.values())
_TILE_SUMS = SPARE_ROWS * BLOCK
_MOST_ROWS = 768  # for one pass over the weights; smaller passes cost more than they save
# At once; more would stall the tile's own loads. Huge pages are no faster.
_MOST_PREFETCHES = 12

# Under LOG_SUM_EXP, the fields of a row of `out`.
MAXIMA = 0  # for each lane
SUMS = LANES  # for each lane, of exp(logit - maximum)
TARGET_LOGIT = 2 * LANES
TARGET = 2 * LANES + 1  # an int32


@inline
def _update_log_sum_exp(state: Pointer, logits: Floats, column: int, spill: Pointer) -> None:
    """Take in the block of logits that begins at `column`."""
    target = as_words(state)[TARGET]
    target_block = target & -BLOCK
    if target_block == column:
        store(spill, 0, logits)
        state[TARGET_LOGIT] = spill[target - column]
    left, right = halves(logits)
    a, b = halves(left)
    c, d = halves(right)
    old_max = load(state, MAXIMA, LANES)
    new_max = maximum(maximum(maximum(a, b), maximum(c, d)), old_max)
    sums = load(state, SUMS, LANES) * exp(old_max - new_max)
    sums += exp(a - new_max) + exp(b - new_max)
    sums += exp(c - new_max) + exp(d - new_max)
    store(state, MAXIMA, new_max)
    store(state, SUMS, fma(a + b + c + d, 0.0, sums))  # a NaN must not be lost


@kernel
def multiply(
    codes: Array,
    row_terms: Array,
    panels: Array,
    column_terms: Array,
    first_column: int,
    activation: int,
    softcap: float,
    vocabulary: int,
    epilogue: int,
    out: Array,
) -> None:
    """out <- epilogue(activation(codes x panels + bias)), for the rows of `out`.

    `panels` [block, word] and `column_terms` [block, term, 64] hold the outputs from
    `first_column` on. Under LOG_SUM_EXP and LOGITS the results are capped if `softcap` is
    not 0, and those past `vocabulary` count as minus infinity.
    """
    rows = len(out)
    columns = len(column_terms) * BLOCK
    depth = codes.shape[1] // per_word(codes)
    tile_height = tile_rows(codes)
    tile_width = panel_width(codes)
    rough = is_bytes(codes)
    sums = stack_sums(_TILE_SUMS, codes)  # [row of the tile, 64]
    spill = stack_floats(BLOCK)
    row_scales = row(row_terms, SCALE)
    row_offsets = as_words(row(row_terms, OFFSET))

    # -(-a // b) is a / b, rounded up.
    passes = -(-rows // _MOST_ROWS)
    tiles = -(-rows // (passes * tile_height))  # in one pass
    # Each tile asks for its part of the next block's cache lines.
    prefetches = min(-(-depth * BLOCK // (LANES * tiles)), _MOST_PREFETCHES) if tiles > 2 else 0

    for first_row in range(0, rows, tiles * tile_height):
        for column in range(0, columns, BLOCK):
            block = row(panels, column // BLOCK)
            terms = row(column_terms, column // BLOCK)
            upcoming = at(block, BLOCK * depth)
            column_offsets = as_words(at(terms, OFFSET * BLOCK))
            for i in range(first_row, min(first_row + tiles * tile_height, rows), tile_height):
                for _ in range(prefetches):
                    prefetch(upcoming, 2)
                    upcoming = at(upcoming, LANES)

                for j in range(0, BLOCK, tile_width):
                    x = row(codes, i)
                    panel = at(block, j * depth)
                    x_offsets = at(row_offsets, i)
                    if rows - i > tile_height // 2:
                        linear_tile(at(sums, j), x, panel, depth, at(column_offsets, j), x_offsets)
                    else:
                        half_tile(at(sums, j), x, panel, depth, at(column_offsets, j), x_offsets)

                column_scales = load(terms, SCALE * BLOCK, BLOCK)
                bias = load(terms, BIAS * BLOCK, BLOCK)
                place = first_column + column
                for r in range(min(tile_height, rows - i)):
                    y = to_floats(load(sums, r * BLOCK, BLOCK))
                    y = fma(y, column_scales * row_scales[i + r], bias)
                    result = row(out, i + r)
                    if epilogue == GATE:
                        store(result, place // 2, gate(y, activation, rough))
                    elif epilogue == ADD:
                        store(result, place, load(result, place, BLOCK) + y)
                    elif epilogue == STORE:
                        store(result, place, activate(y, activation, rough))
                    else:
                        if softcap:
                            y = activate(y * (1 / softcap), TANH, False) * softcap
                        if place + BLOCK > vocabulary:
                            y = where(lane_numbers(BLOCK) < vocabulary - place, y, LOWEST)
                        if epilogue == LOGITS:
                            store(result, place % out.shape[1], y)
                        else:
                            _update_log_sum_exp(result, y, place, spill)
