"""An unnormalised Walsh-Hadamard transform of 64 lanes, with its outputs in a fixed shuffle.

Its six stages come in two functions, for two loops. In one loop, the long chain of waits would
stall the CPU.
"""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from tokenmill.core.backends.cpu.kernels.codegen import emit, join, shuffle, split

# Shuffles of two vectors of 16 lanes into two others. Each trades one bit of the lane number with
# the choice between the vectors: a bit within each group of four lanes, or a bit of the group.
_Shuffle = tuple[list[int], list[int]]
_WITHIN_FOURS = (
    [0, 2, 16, 18, 4, 6, 20, 22, 8, 10, 24, 26, 12, 14, 28, 30],
    [1, 3, 17, 19, 5, 7, 21, 23, 9, 11, 25, 27, 13, 15, 29, 31],
)
_BETWEEN_FOURS = (
    [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27],
    [4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23, 28, 29, 30, 31],
)


def _butterfly(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return join(b, b.fadd(x, y), b.fsub(x, y))


def _stage(b: ir.IRBuilder, value: ir.Value, orders: _Shuffle | None) -> ir.Value:
    """In each half of the lanes, shuffle its two quarters, then add and subtract them."""
    pairs = [split(b, half) for half in split(b, value)]
    if orders:
        for pair in pairs:
            pair[:] = [shuffle(b, pair[0], pair[1], order) for order in orders]
    low = _butterfly(b, *pairs[0])
    high = _butterfly(b, *pairs[1])
    return join(b, low, high)


@intrinsic
def begin_hadamard(_: Any, x: Any) -> Any:
    def body(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
        value = _stage(b, value, None)
        value = _stage(b, value, _WITHIN_FOURS)
        return _stage(b, value, _WITHIN_FOURS)

    return emit(x, (x,), body)


@intrinsic
def end_hadamard(_: Any, x: Any) -> Any:
    def body(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
        value = _stage(b, value, _BETWEEN_FOURS)
        value = _stage(b, value, _BETWEEN_FOURS)
        return _butterfly(b, *split(b, value))

    return emit(x, (x,), body)
