"""Keep float16 activations from overflowing, whatever the input.

A norm's result has a bounded length. That bounds its products with a matrix, and so all that
follows up to the next residual sum, which is float32. Each such array is stored divided by a power
of two that brings its bound within float16's range. Bounds come from the weights alone, so they
cost nothing while a model runs, and no row affects another.
"""

import math

import numpy as np

from tokenmill.core.models.parts import Heads, Norm

_LARGEST_STORED = 2.0**15  # half of float16's range; the rest is for rounding errors


def scale_for(bound: float) -> float:
    """What values up to that size are divided by."""
    _, exponent = math.frexp(bound / _LARGEST_STORED)
    return 2.0**exponent


def norm_bound(norm: Norm) -> float:
    """Before its weights, a norm's result has a length of at most sqrt(width)."""
    weight, bias = np.abs(norm.affine)
    return math.sqrt(norm.width) * float(weight.max()) + float(bias.max())


def product_bound(norm: Norm, lengths: np.ndarray, offsets: np.ndarray, gated: bool) -> float:
    """Of a matrix's results on the norm's, by Cauchy-Schwarz.

    For each output, `lengths` is that of its weights times the norm's, and `offsets` is its result
    on the norm's bias. Gates and their values alternate.
    """
    bounds = math.sqrt(norm.width) * lengths.astype(np.float64) + np.abs(offsets)
    # No activation function makes a value larger, but a clamped SiLU adds 1 to what it gates.
    if gated:
        bounds = bounds[0::2] * (bounds[1::2] + 1)
    return float(bounds.max())


def rotated_bound(bound: float, heads: Heads, table: np.ndarray, norm: Norm | None) -> float:
    """Of queries and keys that had `bound`, after their norm and RoPE."""
    if norm:
        bound = math.sqrt(heads.size) * float(np.abs(norm.affine).max())
    # The first row is for position 0, where each cosine is the table's amplitude.
    return bound * math.sqrt(2) * float(np.abs(table[0]).max())
