"""Measure how much sequences of tokens repeat themselves."""

from tokenmill.core.backends.cpu.kernels.compiler import kernel
from tokenmill.core.backends.cpu.kernels.memory import Array
from tokenmill.core.machine_code import inline


@inline
def _fraction_of_equal_pairs(ids: Array, start: int, length: int, counts: Array) -> float:
    equal_pairs = 0
    for i in range(start, start + length):
        equal_pairs += counts[ids[i]]
        counts[ids[i]] += 1
    for i in range(start, start + length):
        counts[ids[i]] = 0
    pairs = length * (length - 1) // 2
    return equal_pairs / max(pairs, 1)


@kernel
def measure_repetition(ids: Array, lengths: Array, opening: int, counts: Array, out: Array) -> None:
    """out[s] = the fraction of equal pairs among sequence s's tokens, and its first `opening`.

    The sequences lie end to end in `ids`. `counts` holds a zero for every id, and is left so.
    """
    start = 0
    for s in range(len(lengths)):
        out[s, 0] = _fraction_of_equal_pairs(ids, start, lengths[s], counts)
        out[s, 1] = _fraction_of_equal_pairs(ids, start, min(lengths[s], opening), counts)
        start += lengths[s]
