"""Run sample texts on the CPU, and look at the inputs of each matrix."""

from collections.abc import Mapping

import numpy as np

from tokenmill.core.backends.calibration import Visit, is_measurable
from tokenmill.core.backends.cpu.ops import CpuOps
from tokenmill.core.backends.cpu.packing import PackedMatrix, Quantized
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.parts import Matrix


def visit_inputs(
    model: ModelFile, packed: Mapping[Matrix, PackedMatrix], samples: Sequences, visit: Visit
) -> None:
    class Watched(CpuOps):
        def quantize(self, x: np.ndarray, packed: PackedMatrix) -> Quantized:
            if is_measurable(packed.matrix, x):
                visit(packed.matrix, x)
            return super().quantize(x, packed)

    ops = Watched(packed, np.int16)
    with np.errstate(all="ignore"):
        hidden = model.transformer.forward(ops, Batch(samples))
        if model.transformer.output:
            ops.quantize(hidden, packed[model.transformer.output])
