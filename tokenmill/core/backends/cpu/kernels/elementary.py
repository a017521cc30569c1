"""Exponentials and activations, from minimax polynomials.

`rough` selects cheaper activations, good to 6e-4, where coarser quantization follows anyway.
"""

import math
from collections.abc import Callable
from typing import Any

from tokenmill.core.backends.cpu.kernels.vector import (
    ROUNDER,
    Floats,
    absolute,
    bits,
    fma,
    halves,
    ldexp,
    look_up,
    maximum,
    minimum,
    polynomial,
    rint,
)
from tokenmill.core.backends.gelu import LOG2_TAIL
from tokenmill.core.machine_code import inline

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # stands for minus infinity, and can be subtracted from itself

ACTIVATIONS = ("identity", "gelu", "gelu_tanh", "silu", "relu", "tanh", "clamped_silu")
IDENTITY, GELU, GELU_TANH, SILU, RELU, TANH, CLAMPED_SILU = range(len(ACTIVATIONS))

# 2**x on [-1/2, 1/2]. Relative errors: 9e-8, 1e-4 and 2e-3.
FINE_EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352)
ROUGH_EXP2 = (1.0, 0.693282966, 0.242211129, 0.0550087441)
COARSE_EXP2 = (1.0, 0.702943546, 0.239863040)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi) * LOG2_E
_TANH_CUBIC = 0.044715
# gpt-oss's SiLU.
_CLAMP = 7.0
_CLAMPED_SLOPE = 1.702

# A rough GELU is made of parabolas, one around each multiple of the spacing.
_PIECES = 16
_PIECE_SPACING = 0.25
_LAST_PIECE = (_PIECES - 1) * _PIECE_SPACING
_PIECE_ROUNDER = ROUNDER * _PIECE_SPACING


@inline
def exp2(x: Floats, coefficients: tuple[float, ...]) -> Floats:
    """2**x for x < 127. It stops at 2**-100, far from the slow denormal numbers."""
    x = maximum(-100.0, x)
    whole = rint(x)
    return ldexp(polynomial(x - whole, coefficients), whole)


@inline
def exp(x: Floats) -> Floats:
    return exp2(x * LOG2_E, FINE_EXP2)


def _parabolas(function: Callable[[float], float]) -> tuple[tuple[float, ...], ...]:
    """The constant, linear and quadratic coefficients of the pieces of `function(x) - x`.

    Each piece passes through three Chebyshev points, and the last is 0.
    """
    pieces = []
    for piece in range(_PIECES - 1):
        low = max(0, piece - 0.5) * _PIECE_SPACING
        high = (piece + 0.5) * _PIECE_SPACING
        a = low + (high - low) * 0.067
        b = low + (high - low) * 0.5
        c = low + (high - low) * 0.933
        left_slope = (function(b) - function(a)) / (b - a)
        right_slope = (function(c) - function(b)) / (c - b)
        quadratic = (right_slope - left_slope) / (c - a)
        linear = left_slope - quadratic * (a + b) - 1
        constant = function(a) - left_slope * a + quadratic * a * b
        pieces.append((constant, linear, quadratic))
    pieces.append((0.0, 0.0, 0.0))
    return tuple(zip(*pieces, strict=True))


_GELU_PIECES = _parabolas(lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2)
_GELU_TANH_PIECES = _parabolas(lambda x: x / (1 + 2 ** (-_TANH_SLOPE * (x + _TANH_CUBIC * x**3))))


@inline
def _rough_gelu(x: Floats, pieces: Any) -> Floats:
    """GELU differs from ReLU by a bump that depends on |x| alone, and is under 6e-4 past 3.6."""
    constants, linears, quadratics = pieces
    size = minimum(_LAST_PIECE, absolute(x))
    piece = bits(size + _PIECE_ROUNDER)
    slope = fma(look_up(quadratics, piece), size, look_up(linears, piece))
    bump = fma(slope, size, look_up(constants, piece))
    return bump + maximum(0.0, x)


@inline
def activate(x: Floats, kind: int, rough: bool) -> Floats:
    if rough and kind == GELU:
        return _rough_gelu(x, _GELU_PIECES)
    if rough and kind == GELU_TANH:
        return _rough_gelu(x, _GELU_TANH_PIECES)
    if kind == GELU:
        size = absolute(x)
        minus_size = size * -1.0
        tail = exp2(polynomial(size, LOG2_TAIL), FINE_EXP2)
        return fma(minus_size, tail, maximum(0.0, x))
    if kind == RELU:
        return maximum(0.0, x)
    if kind == IDENTITY:
        return x

    # The others are built on a sigmoid, 1 / (1 + 2**exponent).
    if kind == GELU_TANH:
        exponent = x * fma(x * x, -_TANH_CUBIC * _TANH_SLOPE, -_TANH_SLOPE)
    elif kind == SILU:
        exponent = x * -LOG2_E
    elif kind == TANH:
        exponent = x * (-2 * LOG2_E)
    else:
        x = minimum(_CLAMP, x)
        exponent = x * (-_CLAMPED_SLOPE * LOG2_E)
    exponent = minimum(80.0, exponent)
    power = exp2(exponent, ROUGH_EXP2) if rough else exp2(exponent, FINE_EXP2)
    numerator = fma(x, 0.0, 1.0 - power) if kind == TANH else x  # x * 0 keeps a NaN
    return numerator / (power + 1.0)


@inline
def gate(x: Floats, kind: int, rough: bool) -> Floats:
    """The activation of the first half of `x`, times its second half."""
    gates, values = halves(x)
    if kind == CLAMPED_SILU:
        values = maximum(-_CLAMP, minimum(_CLAMP, values)) + 1.0
    return activate(gates, kind, rough) * values
