"""Exponentials and activations, from minimax polynomials.

`rough` selects cheaper activations, good to 6e-4, where coarser rounding follows anyway.
"""

import math
from collections.abc import Callable
from typing import Any

from tokenmill.core.backends.cpu.kernels.compiler import inline
from tokenmill.core.backends.cpu.kernels.vector import (
    ROUNDER,
    Floats,
    bits,
    fma,
    halves,
    look_up,
    magnitude,
    maximum,
    minimum,
    nearest,
    polynomial,
    times_two_to,
)

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # stands for minus infinity, and can be subtracted from itself

ACTIVATIONS = ("identity", "gelu", "gelu_tanh", "silu", "relu", "tanh", "clamped_silu")
IDENTITY, GELU, GELU_TANH, SILU, RELU, TANH, CLAMPED_SILU = range(len(ACTIVATIONS))

# 2**x on [-1/2, 1/2]. Relative errors: 9e-8, 1e-4 and 2e-3.
FINE_EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352)
ROUGH_EXP2 = (1.0, 0.693282966, 0.242211129, 0.0550087441)
COARSE_EXP2 = (1.0, 0.702943546, 0.239863040)
# log2 of the normal distribution's tail beyond x >= 0. GELU's absolute error: 5e-7.
_TAIL = (-1.0, -1.15100054, -0.459595844, -0.052146632, 0.00719871847, -0.000488102137)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi) * LOG2_E


@inline
def exp2(x: Floats, coefficients: tuple[float, ...]) -> Floats:
    """2**x for x < 127. It stops at 2**-100, far from the slow denormal numbers."""
    x = maximum(-100.0, x)
    whole = nearest(x)
    return times_two_to(polynomial(x - whole, coefficients), whole)


def _parabolas(function: Callable[[float], float], spacing: float) -> tuple[tuple[float, ...], ...]:
    """Coefficients for 16 pieces of `function(x) - x`, around multiples of `spacing`.

    Each piece passes through three Chebyshev points, and the last is 0.
    """
    pieces = []
    for piece in range(15):
        low, high = max(0, piece - 0.5) * spacing, (piece + 0.5) * spacing
        a, b, c = (low + (high - low) * share for share in (0.067, 0.5, 0.933))
        slope = (function(b) - function(a)) / (b - a)
        bend = ((function(c) - function(b)) / (c - b) - slope) / (c - a)
        pieces.append((function(a) - slope * a + bend * a * b, slope - bend * (a + b) - 1, bend))
    return tuple(zip(*pieces, (0.0, 0.0, 0.0), strict=True))


_GELU_PIECES = _parabolas(lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2, 0.25)
_GELU_TANH_PIECES = _parabolas(
    lambda x: x / (1 + 2 ** (-_TANH_SLOPE * (x + 0.044715 * x**3))), 0.25
)


@inline
def _rough_gelu(x: Floats, pieces: Any) -> Floats:
    """GELU differs from ReLU by a bump that depends on |x| alone, and is under 6e-4 past 3.6."""
    size = minimum(3.75, magnitude(x))
    piece = bits(size + ROUNDER / 4)
    slope = fma(look_up(pieces[2], piece), size, look_up(pieces[1], piece))
    return fma(slope, size, look_up(pieces[0], piece)) + maximum(0.0, x)


@inline
def activate(x: Floats, kind: int, rough: bool) -> Floats:
    if rough and kind == GELU:
        return _rough_gelu(x, _GELU_PIECES)
    if rough and kind == GELU_TANH:
        return _rough_gelu(x, _GELU_TANH_PIECES)
    if kind == GELU:
        size = magnitude(x)
        return fma(size * -1.0, exp2(polynomial(size, _TAIL), FINE_EXP2), maximum(0.0, x))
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
    exponent = minimum(80.0, exponent)
    power = exp2(exponent, ROUGH_EXP2) if rough else exp2(exponent, FINE_EXP2)
    return (fma(x, 0.0, 1.0 - power) if kind == TANH else x) / (power + 1.0)


@inline
def gate(x: Floats, kind: int, rough: bool) -> Floats:
    """The activation of the first half of `x`, times its second half."""
    gates, values = halves(x)
    if kind == CLAMPED_SILU:
        values = maximum(-7.0, minimum(7.0, values)) + 1.0
    return activate(gates, kind, rough) * values
