"""Compare two models' logits, a slice of the vocabulary at a time."""

from tokenmill.core.backends.cpu.kernels.compiler import kernel
from tokenmill.core.backends.cpu.kernels.elementary import FINE_EXP2, LOG2_E, exp2
from tokenmill.core.backends.cpu.kernels.memory import Array, Pointer, at, load, row, store
from tokenmill.core.backends.cpu.kernels.target import LANES
from tokenmill.core.backends.cpu.kernels.vector import Floats, fma, maximum, splat, where
from tokenmill.core.machine_code import inline

# A row's state is [model, field, lane]. Each lane follows the columns that fall to it.
FIELDS = 4
MAX = 0  # the largest logit
ARGMAX = LANES  # its column
SUM = 2 * LANES  # of exp(logit - max)
DIFFERENCE = 3 * LANES  # for the base model, the sum of exp(base - max) * (base - other)
_OTHER_MODEL = FIELDS * LANES


@inline
def _update_max(logits: Pointer, count: int, first_column: int, state: Pointer) -> Floats:
    """Track the largest logit, and return the factor that brings old sums to it."""
    old_max = load(state, MAX, LANES)
    new_max = old_max
    argmax = load(state, ARGMAX, LANES)
    for j in range(0, count, LANES):
        v = load(logits, j, LANES)
        argmax = where(new_max < v, splat(first_column + j, LANES), argmax)
        new_max = maximum(v, new_max)
    store(state, MAX, new_max)
    store(state, ARGMAX, argmax)
    return exp2((old_max - new_max) * LOG2_E, FINE_EXP2)


@kernel
def fold_logits(base: Array, other: Array, first_column: int, states: Array) -> None:
    """Add a slice to the sums of exp(base), exp(other) and exp(base) * (base - other)."""
    for i in range(len(base)):
        base_logits = row(base, i)
        other_logits = row(other, i)
        count = base.shape[1]
        base_state = row(states, i)
        other_state = at(base_state, _OTHER_MODEL)
        base_rescale = _update_max(base_logits, count, first_column, base_state)
        other_rescale = _update_max(other_logits, count, first_column, other_state)
        base_max = load(base_state, MAX, LANES)
        other_max = load(other_state, MAX, LANES)

        base_sum = splat(0.0, LANES)
        other_sum = splat(0.0, LANES)
        difference = splat(0.0, LANES)
        for j in range(0, count, LANES):
            base_logit = load(base_logits, j, LANES)
            other_logit = load(other_logits, j, LANES)
            weight = exp2((base_logit - base_max) * LOG2_E, FINE_EXP2)
            base_sum += weight
            difference = fma(weight, base_logit - other_logit, difference)
            other_sum += exp2((other_logit - other_max) * LOG2_E, FINE_EXP2)

        base_sum = fma(load(base_state, SUM, LANES), base_rescale, base_sum)
        store(base_state, SUM, base_sum)
        difference = fma(load(base_state, DIFFERENCE, LANES), base_rescale, difference)
        store(base_state, DIFFERENCE, difference)
        other_sum = fma(load(other_state, SUM, LANES), other_rescale, other_sum)
        store(other_state, SUM, other_sum)
