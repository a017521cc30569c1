"""Put models on the GPU, and give their matrices number formats."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import triton

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.calibration import Conditioning, Visit, conditioning, is_measurable
from tokenmill.core.backends.cuda.devices import usable_gpus
from tokenmill.core.backends.cuda.kernels.linear import Operand
from tokenmill.core.backends.cuda.memory import Copies, bytes_on_gpu
from tokenmill.core.backends.cuda.ops import CudaOps, DeviceRows
from tokenmill.core.backends.cuda.packing import Format, MatrixSource, PackedMatrix
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.gguf_file import Tensor
from tokenmill.core.models.batch import Batch, Sequences
from tokenmill.core.models.parts import Matrix
from tokenmill.errors import RequestError
from tokenmill.system.code_hash import MODEL_SOURCES, source_hash

Packed = dict[Matrix, PackedMatrix]


def model_key(model: ModelFile) -> object:
    """The cache key of all that is computed from a model's weights."""
    return model.sha256, usable_gpus()[0], source_hash(MODEL_SOURCES), triton.__version__


def does_not_fit(models: Sequence[ModelFile], free_bytes: int) -> RequestError:
    labels = " and ".join(model.label for model in models)
    return RequestError(
        f"The GPU has {free_bytes / 2**30:.1f} GiB free, too little to run {labels} with "
        f"{weight_bytes(models) / 2**30:.1f} GiB of weights; use a smaller quantisation, a GPU "
        "with more free memory, or --device cpu."
    )


def weight_bytes(models: Sequence[ModelFile]) -> int:
    return bytes_on_gpu(tensor for model in models for tensor in _large_tensors(model))


def _large_tensors(model: ModelFile) -> Iterator[Tensor]:
    yield model.transformer.tokens
    for matrix in model.transformer.matrices:
        yield from matrix.tensors


class ModelWeights:
    """A model's matrices in each number format. A format is made when it is first asked for."""

    def __init__(self, model: ModelFile, copies: Copies) -> None:
        self._model = model
        self._copies = copies
        for tensor in _large_tensors(model):
            copies.of_tensor(tensor)
        self._sources = [MatrixSource(matrix, copies) for matrix in model.transformer.matrices]
        self._packed: dict[tuple[Matrix, Format], PackedMatrix] = {}
        model.check_unchanged()

    def load(self, arithmetic: Arithmetic) -> Packed:
        packed = {}
        for source in self._sources:
            matrix = source.matrix
            format = _format_of(matrix, arithmetic)
            if (matrix, format) not in self._packed:
                channels = self._conditioning[matrix] if format is np.int8 else None
                self._packed[matrix, format] = PackedMatrix(source, format, channels)
            packed[matrix] = self._packed[matrix, format]
        return packed

    @cached_property
    def _conditioning(self) -> dict[Matrix, Conditioning]:
        return conditioning(self._model, model_key(self._model), self._visit_inputs)

    def _visit_inputs(self, samples: Sequences, visit: Visit) -> None:
        class Watched(CudaOps):
            def operand(self, x: DeviceRows, packed: PackedMatrix) -> Operand:
                inputs = self.to_host(x, packed.matrix.inputs)
                if is_measurable(packed.matrix, inputs):
                    visit(packed.matrix, inputs)
                return super().operand(x, packed)

        transformer = self._model.transformer
        packed = self.load(Arithmetic("high"))
        ops = Watched(self._copies, packed, is_exact=False)
        hidden = transformer.forward(ops, Batch(samples))
        if transformer.output:
            ops.operand(hidden, packed[transformer.output])


def _format_of(matrix: Matrix, arithmetic: Arithmetic) -> Format:
    if matrix.exact or arithmetic.precision == "exact":
        return np.float32
    if arithmetic.precision == "high" or matrix.name in arithmetic.kept_high:
        return np.float16
    return np.int8
