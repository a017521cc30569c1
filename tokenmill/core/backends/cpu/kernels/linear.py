"""The product of rounded rows and packed weights, with its fused epilogues."""

from tokenmill.core.backends.cpu.kernels.compiler import inline, kernel
from tokenmill.core.backends.cpu.kernels.elementary import (
    FINE_EXP2,
    LOG2_E,
    LOWEST,
    TANH,
    activate,
    exp2,
    gate,
)
from tokenmill.core.backends.cpu.kernels.memory import (
    Array,
    Pointer,
    as_words,
    at,
    load,
    per_word,
    prefetch,
    row,
    stack_floats,
    stack_sums,
    store,
)
from tokenmill.core.backends.cpu.kernels.quantize import BIAS, OFFSET, STEP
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
from tokenmill.core.shapes import BLOCK

# What becomes of the activated product.
STORE, ADD, GATE, LOGITS, LOG_SUM_EXP = range(5)

# Codes and row terms must have room for this many rows past the last, whose sums are ignored.
SPARE_ROWS = max(tile.rows for tile in LINEAR_TILES.values())
_TILE_SUMS = SPARE_ROWS * BLOCK
_MOST_ROWS = 768  # for one pass over the weights; smaller blocks cost more than they save
_MOST_PREFETCHES = 12  # at once; more would stall the tile's own loads

# Under LOG_SUM_EXP a row of `out` holds a maximum and a sum for each lane, the logit of
# its target, and the target itself as an int32.
MAXIMA, SUMS, TARGET_LOGIT, TARGET = 0, LANES, 2 * LANES, 2 * LANES + 1
_BLOCK_OF_TARGET = -BLOCK


@inline
def _fold(state: Pointer, logits: Floats, column: int, spill: Pointer) -> None:
    target = as_words(state)[TARGET]
    if target & _BLOCK_OF_TARGET == column:
        store(spill, 0, logits)
        state[TARGET_LOGIT] = spill[target - column]
    left, right = halves(logits)
    a, b = halves(left)
    c, d = halves(right)
    before = load(state, MAXIMA, LANES)
    top = maximum(maximum(maximum(a, b), maximum(c, d)), before)
    sums = load(state, SUMS, LANES) * exp2((before - top) * LOG2_E, FINE_EXP2)
    sums += exp2((a - top) * LOG2_E, FINE_EXP2) + exp2((b - top) * LOG2_E, FINE_EXP2)
    sums += exp2((c - top) * LOG2_E, FINE_EXP2) + exp2((d - top) * LOG2_E, FINE_EXP2)
    store(state, MAXIMA, top)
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
    sink: int,
    out: Array,
) -> None:
    """out <- sink(activation(codes x panels + bias)), for the rows of `out`.

    `panels` [block, word] and `column_terms` [block, term, 64] hold the outputs from
    `first_column` on. Under LOG_SUM_EXP and LOGITS the results are capped if `softcap` is
    not 0, and those past `vocabulary` count as minus infinity.
    """
    rows, columns = len(out), len(column_terms) * BLOCK
    steps, height, across = codes.shape[1] // per_word(codes), tile_rows(codes), panel_width(codes)
    rough = per_word(codes) == 4
    sums, spill = stack_sums(_TILE_SUMS, codes), stack_floats(BLOCK)
    row_steps, row_offsets = row(row_terms, STEP), as_words(row(row_terms, OFFSET))

    row_blocks = -(-rows // _MOST_ROWS)
    tiles = -(-rows // (row_blocks * height))
    lines_ahead = min(-(-steps * BLOCK // (LANES * tiles)), _MOST_PREFETCHES) if tiles > 2 else 0
    for top in range(0, rows, tiles * height):
        for column in range(0, columns, BLOCK):
            block, terms = row(panels, column // BLOCK), row(column_terms, column // BLOCK)
            upcoming, offsets = at(block, BLOCK * steps), as_words(at(terms, OFFSET * BLOCK))
            for i in range(top, min(top + tiles * height, rows), height):
                for _ in range(lines_ahead):  # each tile asks for some of the next block
                    prefetch(upcoming, 2)
                    upcoming = at(upcoming, LANES)
                for j in range(0, BLOCK, across):
                    x, panel, starts = row(codes, i), at(block, j * steps), at(row_offsets, i)
                    if rows - i > height // 2:
                        linear_tile(at(sums, j), x, panel, steps, at(offsets, j), starts)
                    else:
                        half_tile(at(sums, j), x, panel, steps, at(offsets, j), starts)

                column_steps = load(terms, STEP * BLOCK, BLOCK)
                bias, place = load(terms, BIAS * BLOCK, BLOCK), first_column + column
                for r in range(min(height, rows - i)):
                    y = to_floats(load(sums, r * BLOCK, BLOCK))
                    y = fma(y, column_steps * row_steps[i + r], bias)
                    result = row(out, i + r)
                    if sink == GATE:
                        store(result, place // 2, gate(y, activation, rough))
                    elif sink == ADD:
                        store(result, place, load(result, place, BLOCK) + y)
                    elif sink == STORE:
                        store(result, place, activate(y, activation, rough))
                    else:
                        if softcap:
                            y = activate(y * (1 / softcap), TANH, False) * softcap
                        if place + BLOCK > vocabulary:
                            y = where(lane_numbers(BLOCK) < vocabulary - place, y, LOWEST)
                        if sink == LOGITS:
                            store(result, place % out.shape[1], y)
                        else:
                            _fold(result, y, place, spill)
