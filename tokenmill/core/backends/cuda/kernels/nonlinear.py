"""Activation functions, on float32 tiles. Each keeps a NaN."""

import math

import triton
import triton.language as tl

from tokenmill.core.backends import gelu
from tokenmill.core.backends.cuda.kernels.common import LOG2_E

_LOG2_TAIL = tl.constexpr(gelu.LOG2_TAIL)
_TAIL_DEGREE = tl.constexpr(len(gelu.LOG2_TAIL) - 1)
_TANH_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def _at_most(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.where(x > limit, limit, x)


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """It takes a third of the instructions that `erf` would."""
    size = tl.abs(x)
    log_tail = tl.full(x.shape, _LOG2_TAIL[_TAIL_DEGREE], tl.float32)
    for power in tl.static_range(_TAIL_DEGREE - 1, -1, -1):
        log_tail = tl.fma(log_tail, size, _LOG2_TAIL[power])
    return tl.fma(-size, tl.exp2(log_tail), _relu(x))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "gelu":
        x = _gelu(x)
    elif NAME == "gelu_tanh":
        x = x * _sigmoid((x + 0.044715 * x * x * x) * _TANH_SLOPE)
    elif NAME == "silu":
        x = x * _sigmoid(x)
    elif NAME == "clamped_silu":
        x = _at_most(x, 7.0)
        x = x * _sigmoid(1.702 * x)
    elif NAME == "relu":
        x = _relu(x)
    elif NAME == "tanh":
        x = 2 * _sigmoid(2 * x) - 1
    else:
        tl.static_assert(NAME == "identity")
    return x


@triton.jit
def gate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The columns of `x` alternate: a gate, and then its value."""
    gates, values = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    if NAME == "clamped_silu":
        values = 1 - _at_most(-_at_most(values, 7.0), 7.0)
    return activate(gates, NAME) * values
