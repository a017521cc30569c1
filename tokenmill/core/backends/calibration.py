"""Measure each matrix's input channels, to centre and balance them before rounding to 8 bits.

A few channels of a transformer are far larger than the rest, or far from zero. Moving their mean
into the bias, and half of their size (in logarithm) into the weights, leaves the product as it
was and both sides easier to round.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.checkpoint.samples import sample_tokens
from tokenmill.core.models.batch import Sequences
from tokenmill.core.models.parts import Matrix
from tokenmill.core.shapes import BLOCK
from tokenmill.system import cache

Visit = Callable[[Matrix, np.ndarray], None]  # it gets a matrix, and its inputs [token, input]

_FEWEST_TOKENS = 64  # an expert that saw fewer is left as it is
_FLOOR = 0.3  # of the typical size: a channel that is quiet here may not be in the corpus
_SAMPLE_ROWS = 1024


class Conditioning(NamedTuple):
    """For int8: inputs become (x - mean) * gain, and the weights and bias make up for it."""

    mean: np.ndarray
    gain: np.ndarray


def is_measurable(matrix: Matrix, inputs: np.ndarray) -> bool:
    return not matrix.exact and len(inputs) >= _FEWEST_TOKENS and bool(np.isfinite(inputs).all())


def conditioning(
    model: ModelFile, key: object, visit_inputs: Callable[[Sequences, Visit], None]
) -> dict[Matrix, Conditioning]:
    """`visit_inputs` runs samples at 16 bits. It is called only if the cache lacks `key`."""
    matrices = [matrix for matrix in model.transformer.matrices if not matrix.exact]

    def measure() -> bytes:
        found = {}
        for matrix in matrices:  # no mean and a gain of 1, unless it is visited
            found[matrix] = np.array([np.zeros(matrix.inputs), np.ones(matrix.inputs)])

        def visit(matrix: Matrix, inputs: np.ndarray) -> None:
            found[matrix] = _balance(matrix, inputs)

        samples = sample_tokens(model, held_out=False)[::3]  # enough for a mean and a spread
        visit_inputs(samples, visit)
        model.check_unchanged()
        return np.concatenate(list(found.values()), axis=1, dtype=np.float32).tobytes()

    stored = cache.fetch_bytes("calibration", key, model.label, measure)
    means, gains = np.frombuffer(stored, np.float32).reshape(2, -1)
    result = {}
    start = 0
    for matrix in matrices:
        stop = start + matrix.inputs
        result[matrix] = Conditioning(means[start:stop].copy(), gains[start:stop].copy())
        start = stop
    return result


def mean_row(matrix: Matrix) -> np.ndarray:
    """A softmax ignores what all rows have in common, and codes are finer without it."""
    if matrix.logits:
        return _sample_weights(matrix).mean(axis=0).astype(np.float32)
    return np.zeros(matrix.inputs, np.float32)


def _sample_weights(matrix: Matrix) -> np.ndarray:
    """Rows from all over the matrix, as float64 [row, input]."""
    rows = matrix.rows[matrix.rows >= 0]
    rows = rows[:: math.ceil(len(rows) / _SAMPLE_ROWS)]
    width = matrix.tensors[0].shape[-1]
    weights = np.zeros((len(rows), width + BLOCK))  # the index -1 finds zeros
    for tensor, sources in zip(matrix.tensors, matrix.rows_by_tensor(rows), strict=True):
        if (sources >= 0).any():
            weights[sources >= 0, :width] = tensor.floats(sources[sources >= 0])
    columns = np.arange(matrix.inputs) if matrix.columns is None else matrix.columns
    return weights.take(columns, axis=1)


def _balance(matrix: Matrix, x: np.ndarray) -> np.ndarray:
    """[(mean, gain), channel]"""
    # Tokens count equally, as each has its own scale: one huge first token must not decide all.
    squares = np.square(x, dtype=np.float64)
    energy = squares.sum(axis=1)
    token_weights = 1 / np.maximum(energy, np.median(energy) + 1e-30)
    mean = np.average(x, axis=0, weights=token_weights)
    input_variance = np.average(squares, axis=0, weights=token_weights) - mean**2

    weights = _sample_weights(matrix)
    weight_variance = weights.var(axis=0) if matrix.logits else np.square(weights).mean(axis=0)
    gain = np.sqrt(np.sqrt(_relative(weight_variance) / _relative(input_variance)))
    # Channels that rise together would pile up in one output of the Hadamard transform, but for
    # these pseudo-random signs.
    signs = np.where(np.arange(len(mean)) ** 2 % 131 % 2, -1, 1)
    return np.array([mean, signs * gain])


def _relative(variances: np.ndarray) -> np.ndarray:
    sizes = np.abs(variances)
    return sizes / (sizes.mean() + 1e-60) + _FLOOR**2
