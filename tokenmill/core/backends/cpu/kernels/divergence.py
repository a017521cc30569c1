"""Compare two models' logits, a slice of the vocabulary at a time."""

from tokenmill.core.backends.cpu.kernels.compiler import inline, kernel
from tokenmill.core.backends.cpu.kernels.elementary import FINE_EXP2, LOG2_E, exp2
from tokenmill.core.backends.cpu.kernels.memory import Array, Pointer, at, load, row, store
from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.kernels.vector import Floats, fma, maximum, splat, where

# A row's state is [model, field, lane]. Each lane follows the columns that fall to it.
FIELDS = 4
TOP, TOP_COLUMN, MASS, EXCESS = (field * LANES for field in range(FIELDS))
_SECOND = FIELDS * LANES


@inline
def _raise_top(logits: Pointer, count: int, first_column: int, state: Pointer) -> Floats:
    """Track the largest logit, and return the factor that brings old sums to it."""
    before = top = load(state, TOP, LANES)
    column = load(state, TOP_COLUMN, LANES)
    for j in range(0, count, LANES):
        v = load(logits, j, LANES)
        column, top = where(top < v, splat(first_column + j, LANES), column), maximum(v, top)
    store(state, TOP, top)
    store(state, TOP_COLUMN, column)
    return exp2((before - top) * LOG2_E, FINE_EXP2)


@kernel
def fold_logits(base: Array, other: Array, first_column: int, states: Array) -> None:
    """Add a slice to the sums of exp(base), exp(other) and exp(base) * (base - other)."""
    for i in range(len(base)):
        p, q, count = row(base, i), row(other, i), base.shape[1]
        mine, theirs = row(states, i), at(row(states, i), _SECOND)
        kept, their_kept = (
            _raise_top(p, count, first_column, mine),
            _raise_top(q, count, first_column, theirs),
        )
        top, their_top = load(mine, TOP, LANES), load(theirs, TOP, LANES)
        mass = their_mass = excess = splat(0.0, LANES)
        for j in range(0, count, LANES):
            a, b = load(p, j, LANES), load(q, j, LANES)
            odds = exp2((a - top) * LOG2_E, FINE_EXP2)
            mass, excess = mass + odds, fma(odds, a - b, excess)
            their_mass += exp2((b - their_top) * LOG2_E, FINE_EXP2)
        store(mine, MASS, fma(load(mine, MASS, LANES), kept, mass))
        store(mine, EXCESS, fma(load(mine, EXCESS, LANES), kept, excess))
        store(theirs, MASS, fma(load(theirs, MASS, LANES), their_kept, their_mass))
