"""Measure each matrix's input channels, to centre and balance them before rounding to 8 bits.

A few channels of a transformer are far larger than the rest, or far from zero. Moving their mean
into the bias, and half of their size (in logarithm) into the weights, leaves the product as it
was and both sides easier to round.
"""

from collections.abc import Callable, Mapping

import numpy as np

from tokenmill.core.backends.cpu.keys import model_key
from tokenmill.core.backends.cpu.ops import CpuOps
from tokenmill.core.backends.cpu.packing import (
    Conditioning,
    PackedMatrix,
    Quantized,
    sample_weights,
)
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.checkpoint.samples import sample_tokens
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.parts import Matrix
from tokenmill.system import cache

_FEWEST_TOKENS = 64  # an expert that saw fewer is left as it is
_FLOOR = 0.3  # of the typical size: a channel that is quiet here may not be in the corpus


def visit_inputs(
    model: ModelFile,
    packed: Mapping[Matrix, PackedMatrix],
    samples: Sequences,
    visit: Callable[[Matrix, np.ndarray], None],
) -> None:
    """Run the samples, and show `visit` the inputs of each matrix that got enough to measure."""

    class Watched(CpuOps):
        def quantize(self, x: np.ndarray, packed: PackedMatrix) -> Quantized:
            if not packed.matrix.exact and len(x) >= _FEWEST_TOKENS and np.isfinite(x).all():
                visit(packed.matrix, x)
            return super().quantize(x, packed)

    ops = Watched(packed, np.int16)
    with np.errstate(all="ignore"):
        hidden = model.transformer.forward(ops, Batch(samples))
        if model.transformer.output:
            ops.quantize(hidden, packed[model.transformer.output])


def conditioning(
    model: ModelFile, at_high: Callable[[], Mapping[Matrix, PackedMatrix]]
) -> dict[Matrix, Conditioning]:
    """`at_high()` gives the model's matrices at 16 bits. It is called only on a cache miss."""
    matrices = [matrix for matrix in model.transformer.matrices if not matrix.exact]

    def measure() -> bytes:
        found = {}
        for matrix in matrices:  # no mean and a gain of 1, unless it is visited
            found[matrix] = np.array([np.zeros(matrix.inputs), np.ones(matrix.inputs)])

        def visit(matrix: Matrix, inputs: np.ndarray) -> None:
            found[matrix] = _balance(matrix, inputs)

        samples = sample_tokens(model, held_out=False)[::3]  # enough for a mean and a spread
        visit_inputs(model, at_high(), samples, visit)
        model.check_unchanged()
        return np.concatenate(list(found.values()), axis=1, dtype=np.float32).tobytes()

    stored = cache.fetch_bytes("calibration", model_key(model), model.label, measure)
    means, gains = np.frombuffer(stored, np.float32).reshape(2, -1)
    result = {}
    start = 0
    for matrix in matrices:
        stop = start + matrix.inputs
        result[matrix] = Conditioning(means[start:stop].copy(), gains[start:stop].copy())
        start = stop
    return result


def _balance(matrix: Matrix, x: np.ndarray) -> np.ndarray:
    """[(mean, gain), channel]"""
    # Tokens count equally, as each has its own scale: one huge first token must not decide all.
    squares = np.square(x, dtype=np.float64)
    energy = squares.sum(axis=1)
    token_weights = 1 / np.maximum(energy, np.median(energy) + 1e-30)
    mean = np.average(x, axis=0, weights=token_weights)
    input_variance = np.average(squares, axis=0, weights=token_weights) - mean**2

    weights = sample_weights(matrix)
    weight_variance = weights.var(axis=0) if matrix.logits else np.square(weights).mean(axis=0)
    gain = np.sqrt(np.sqrt(_relative(weight_variance) / _relative(input_variance)))
    # Channels that rise together would pile up in one output of the Hadamard transform, but for
    # these pseudo-random signs.
    signs = np.where(np.arange(len(mean)) ** 2 % 131 % 2, -1, 1)
    return np.array([mean, signs * gain])


def _relative(variances: np.ndarray) -> np.ndarray:
    sizes = np.abs(variances)
    return sizes / (sizes.mean() + 1e-60) + _FLOOR**2
