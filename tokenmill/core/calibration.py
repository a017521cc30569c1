"""Measure each matrix's input channels, to centre and balance them before rounding to 8 bits.

A few channels of a transformer are far larger than the rest, or far from zero. Moving their mean
into the bias, and half of their size (in logarithm) into the weights, leaves the product as it
was and both sides easier to round.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenmill.core import cache
from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.core.batch import Batch
from tokenmill.core.cpu import CpuOps, Rounded
from tokenmill.core.kernels.compiler import build_identity
from tokenmill.core.model_file import ModelFile
from tokenmill.core.models.parts import Matrix
from tokenmill.core.packing import Conditioning, PackedMatrix, sample_weights
from tokenmill.core.samples import sample_tokens

_FEWEST_TOKENS = 64  # an expert that saw fewer is left as it is
_FLOOR = 0.3  # of the typical size: a channel that is quiet here may not be in the corpus


class _Recorder(CpuOps):
    def __init__(self, packed: Mapping[Matrix, PackedMatrix]) -> None:
        super().__init__(packed, np.int16)
        self.inputs: dict[Matrix, Any] = {}  # count, sums, sums of squares

    def round(self, x: np.ndarray, packed: PackedMatrix) -> Rounded:
        self.record(x, packed.matrix)
        return super().round(x, packed)

    def record(self, x: np.ndarray, matrix: Matrix) -> None:
        # Rows count equally, as each has its own step: one huge first token must not decide all.
        x = x.astype(np.float64)
        energy = np.square(x).sum(axis=1, keepdims=True)
        weights = 1 / np.maximum(energy, np.median(energy) + 1e-30)
        moments = np.array([(weights * x**power).sum(axis=0) for power in range(3)])
        count, before = self.inputs.get(matrix, (0, 0))
        self.inputs[matrix] = count + len(x), before + moments


def conditioning(model: ModelFile, at_high: Any) -> dict[Matrix, Conditioning]:
    """`at_high()` gives the model's matrices at 16 bits. It is called only on a cache miss."""
    matrices = [matrix for matrix in model.transformer.matrices if not matrix.exact]

    def measure() -> bytes:
        ops, samples = _Recorder(at_high()), sample_tokens(model, held_out=False)
        for start in range(0, len(samples), 16):
            hidden = model.transformer.forward(ops, Batch(samples[start : start + 16]))
            if model.transformer.output:
                ops.record(hidden, model.transformer.output)
        return np.concatenate(
            [_balance(m, *ops.inputs.get(m, (0, 0))) for m in matrices], axis=1
        ).tobytes()

    stored = cache.fetch_bytes(
        "calibration", (model.sha256, ARITHMETIC_VERSION, build_identity()), model.label, measure
    )
    values = np.frombuffer(stored, np.float32).reshape(2, -1)
    parts = np.split(values, np.cumsum([matrix.inputs for matrix in matrices])[:-1], axis=1)
    return {
        matrix: Conditioning(*part.copy()) for matrix, part in zip(matrices, parts, strict=True)
    }


def _balance(matrix: Matrix, count: int, moments: np.ndarray) -> np.ndarray:
    if count < _FEWEST_TOKENS or not np.isfinite(moments).all():
        return np.array([np.zeros(matrix.inputs), np.ones(matrix.inputs)], np.float32)
    mean = moments[1] / moments[0]
    weights = sample_weights(matrix)
    sizes = [
        moments[2] / moments[0] - mean**2,
        weights.var(axis=0) if matrix.logits else np.square(weights).mean(axis=0),
    ]
    inputs, columns = (np.abs(v) / (np.abs(v).mean() + 1e-60) + _FLOOR**2 for v in sizes)
    return np.array([mean, np.sqrt(np.sqrt(columns / inputs))], np.float32)
