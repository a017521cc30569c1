"""Keep float16 activations from overflowing, whatever the input.

A norm's result has a bounded length. That bounds its products with a matrix, and so all that
follows up to the residual stream, which is float32. Each such array is stored divided by a power of
two that brings its bound within float16's range. Bounds come from the weights alone, so they cost
nothing while a model runs, and no row affects another.
"""

import math

import numpy as np

from tokenmill.core.models.parts import Heads, Matrix, Norm

_LARGEST_STORED = 2.0**15  # half of float16's range; the rest is for rounding errors


def scale_for(bound: float) -> float:
    """What values up to that size are divided by."""
    _, exponent = math.frexp(bound / _LARGEST_STORED)
    return 2.0**exponent


def norm_bound(norm: Norm) -> float:
    """Before its weights, a norm's result has a length of at most sqrt(width)."""
    weight, bias = np.abs(norm.affine)
    return math.sqrt(norm.width) * float(weight.max()) + float(bias.max())


def product_bound(norm: Norm, matrix: Matrix, largest_weights: np.ndarray) -> float:
    """Of the matrix's results on the norm's, by Cauchy-Schwarz.

    `largest_weights` is [1, input], or [(gates, values), input] for a gated matrix.
    """
    weight, bias = np.abs(norm.affine, dtype=np.float64)
    bounds = math.sqrt(norm.width) * np.linalg.norm(largest_weights * weight, axis=1)
    bounds += largest_weights @ bias + np.abs(matrix.bias).max()
    # No activation function makes a value larger, but a clamped SiLU adds 1 to what it gates.
    if matrix.gated:
        return float(bounds[0] * (bounds[1] + 1))
    return float(bounds[0])


def rotated_bound(bound: float, heads: Heads, table: np.ndarray, norm: Norm | None) -> float:
    """Of queries and keys that had `bound`, after their norm and RoPE."""
    if norm:
        bound = math.sqrt(heads.size) * float(np.abs(norm.affine).max())
    # The first row is for position 0, where each cosine is the table's amplitude.
    return bound * math.sqrt(2) * float(np.abs(table[0]).max())
