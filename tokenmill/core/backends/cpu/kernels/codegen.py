"""Helpers for writing LLVM code, which is what numba's `@intrinsic` functions do.

An intrinsic is called with the types of its arguments, at compile time. It returns a signature
and a function that writes the code. Throughout, `b` is the builder that takes the instructions.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenmill.core.backends.cpu.kernels.target import NATIVE_LANES

Emitter: TypeAlias = Callable[..., ir.Value]

BOOL = ir.IntType(1)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()


def emit(result: types.Type, arguments: Sequence[types.Type], body: Emitter) -> Any:
    """What an `@intrinsic` returns, for a `body(b, *values)` that writes LLVM code."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        value = body(b, *values)
        return context.get_dummy_value() if result is types.none else value

    return result(*arguments), generate


def call(b: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(b.module, signature, name)
    return b.call(function, values)


def call_lanewise(b: ir.IRBuilder, name: str, *values: ir.Value) -> ir.Value:
    """Call one of LLVM's functions that take and give vectors of one type."""
    kind = values[0].type
    element = "f32" if kind.element == F32 else "i32"
    return call(b, f"llvm.{name}.v{kind.count}{element}", kind, *values)


def address(b: ir.IRBuilder, base: ir.Value, offset: ir.Value, kind: ir.Type) -> ir.Value:
    """`base + offset`, as a pointer to `kind`."""
    return b.bitcast(b.gep(base, [offset]), kind.as_pointer())


def read(b: ir.IRBuilder, base: ir.Value, offset: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(address(b, base, offset, kind), align=1)


def write(b: ir.IRBuilder, base: ir.Value, offset: ir.Value, value: ir.Value) -> None:
    b.store(value, address(b, base, offset, value.type), align=1)


def filled(kind: ir.VectorType, *pattern: float) -> ir.Value:
    """A constant vector that repeats `pattern`."""
    return kind(list(pattern) * (kind.count // len(pattern)))


def shuffle(b: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Pick lanes by number. Those of `second` are numbered after those of `first`."""
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def broadcast(b: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    empty = ir.VectorType(scalar.type, lanes)(None)
    in_first_lane = b.insert_element(empty, scalar, I32(0))
    return shuffle(b, in_first_lane, in_first_lane, [0] * lanes)


def split(b: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    """The low half of the lanes, and the high half."""
    lanes = value.type.count
    low = shuffle(b, value, value, range(lanes // 2))
    high = shuffle(b, value, value, range(lanes // 2, lanes))
    return [low, high]


def join(b: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    return shuffle(b, low, high, range(2 * low.type.count))


def for_each_register(b: ir.IRBuilder, body: Emitter, *values: ir.Value) -> ir.Value:
    """Apply `body` to vectors of any width, one native register at a time.

    LLVM does this itself for its own operations, but not for those of one instruction set.
    """
    if values[0].type.count == NATIVE_LANES:
        return body(b, *values)
    lows, highs = zip(*[split(b, value) for value in values], strict=True)
    low = for_each_register(b, body, *lows)
    high = for_each_register(b, body, *highs)
    return join(b, low, high)
