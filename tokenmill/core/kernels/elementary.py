"""Exponentials and activations, from minimax polynomials.

`rough` selects shorter polynomials, good to 1e-4, where coarser rounding follows anyway.
"""

import math

from tokenmill.core.kernels.compiler import inline
from tokenmill.core.kernels.memory import ROUNDER
from tokenmill.core.kernels.vector import (
    Floats,
    bits,
    fma,
    from_bits,
    halves,
    magnitude,
    maximum,
    minimum,
    polynomial,
)

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # stands for minus infinity, and can be subtracted from itself

ACTIVATIONS = ("identity", "gelu", "gelu_tanh", "silu", "relu", "tanh", "clamped_silu")
IDENTITY, GELU, GELU_TANH, SILU, RELU, TANH, CLAMPED_SILU = range(len(ACTIVATIONS))

# 2**x on [-1/2, 1/2]. Relative errors: 9e-8 and 1e-4.
_EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352)
_ROUGH_EXP2 = (1.0, 0.693282966, 0.242211129, 0.0550087441)
# log2 of the normal distribution's tail beyond x >= 0. GELU's absolute errors: 5e-7 and 9e-5.
_TAIL = (-1.0, -1.15100054, -0.459595844, -0.052146632, 0.00719871847, -0.000488102137)
_ROUGH_TAIL = (-1.0, -1.14091646, -0.488260486, -0.0276291415)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi) * LOG2_E


@inline
def exp2(x: Floats, rough: bool) -> Floats:
    """2**x for x < 127. It stops at 2**-100, far from the slow denormal numbers."""
    x = maximum(-100.0, x)
    shifted = x + ROUNDER
    fraction = x - (shifted - ROUNDER)
    mantissa = polynomial(fraction, _ROUGH_EXP2) if rough else polynomial(fraction, _EXP2)
    return from_bits(bits(mantissa) + (bits(shifted) << 23))


@inline
def activate(x: Floats, kind: int, rough: bool) -> Floats:
    if kind == GELU:
        size = magnitude(x)
        tail = polynomial(size, _ROUGH_TAIL) if rough else polynomial(size, _TAIL)
        return fma(size * -1.0, exp2(tail, rough), maximum(0.0, x))
    if kind == RELU:
        return maximum(0.0, x)
    if kind == IDENTITY:
        return x
    # The others are built on a sigmoid, 1 / (1 + 2**exponent).
    if kind == GELU_TANH:
        exponent = x * fma(x * x, -0.044715 * _TANH_SLOPE, -_TANH_SLOPE)
    elif kind == SILU:
        exponent = x * -LOG2_E
    elif kind == TANH:
        exponent = x * (-2 * LOG2_E)
    else:
        x = minimum(7.0, x)
        exponent = x * (-1.702 * LOG2_E)
    power = exp2(minimum(80.0, exponent), rough)
    return (fma(x, 0.0, 1.0 - power) if kind == TANH else x) / (power + 1.0)


@inline
def gate(x: Floats, kind: int, rough: bool) -> Floats:
    """The activation of the first half of `x`, times its second half."""
    gates, values = halves(x)
    if kind == CLAMPED_SILU:
        values = maximum(-7.0, minimum(7.0, values)) + 1.0
    return activate(gates, kind, rough) * values
