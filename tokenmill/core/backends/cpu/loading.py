"""Give a model's matrices their number formats, and keep them packed where there is room.

Packed weights live in mapped cache files, which all workers on a node share.
"""

import gc
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.calibration import Visit, conditioning
from tokenmill.core.backends.cpu import input_embedding
from tokenmill.core.backends.cpu.gptq import Gptq
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.keys import model_key
from tokenmill.core.backends.cpu.packing import Format, PackedMatrix
from tokenmill.core.backends.cpu.scratch import Scratch, aligned_zeros
from tokenmill.core.backends.cpu.watching import visit_inputs
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.checkpoint.samples import sample_tokens
from tokenmill.core.models.batch import Sequences
from tokenmill.core.models.parts import Matrix
from tokenmill.system import cache, machine

Packed = dict[Matrix, PackedMatrix]
Pieces = Callable[[], Iterable[bytes]]

_PACKED_GIB = 3.0  # larger models stay in their GGUF
# GPTQ would take minutes with more weights or second moments of inputs, or with wider inputs.
_MOST_FOR_GPTQ = 200_000_000
_WIDEST_FOR_GPTQ = 4096


def can_narrow(model: ModelFile) -> bool:
    return target.NARROW_IS_FASTER and _gets_gptq(model)


def _gets_gptq(model: ModelFile) -> bool:
    matrices = model.transformer.matrices
    weights = sum(matrix.size for matrix in matrices)
    moments = sum(matrix.inputs**2 for matrix in matrices)
    widest = max(matrix.inputs for matrix in matrices)
    return max(weights, moments) <= _MOST_FOR_GPTQ and widest <= _WIDEST_FOR_GPTQ


class ModelWeights:
    """A model's matrices in each number format. A format is loaded when it is first asked for."""

    def __init__(self, model: ModelFile) -> None:
        self._model = model

    def load(self, arithmetic: Arithmetic) -> Packed:
        if arithmetic.precision == "exact":
            return self._float32 | self._always_float32
        if arithmetic.precision == "high":
            return self._int16 | self._always_float32
        wide, narrow = self._bytes
        packed = wide | _named(narrow, arithmetic.narrowed)
        if arithmetic.kept_high:
            packed |= _named(self._int16, arithmetic.kept_high)
        return packed | self._always_float32

    @cached_property
    def _always_float32(self) -> Packed:
        packed = {}
        for matrix in self._model.transformer.matrices:
            if matrix.exact:
                packed[matrix] = PackedMatrix(matrix, np.float32, None)
                packed[matrix].reside_in(_in_memory(packed[matrix].packed_bytes()))
        return packed

    @cached_property
    def _float32(self) -> Packed:
        return self._rounded_to_nearest(np.float32)

    @cached_property
    def _int16(self) -> Packed:
        return self._rounded_to_nearest(np.int16)

    def _rounded_to_nearest(self, format: Format) -> Packed:
        matrices = [matrix for matrix in self._model.transformer.matrices if not matrix.exact]
        packed = {matrix: PackedMatrix(matrix, format, None) for matrix in matrices}
        _reside_if_room(self._model, list(packed.values()))
        return packed

    @cached_property
    def _bytes(self) -> tuple[Packed, Packed]:
        """In 8-bit codes, and in narrow ones. There are none of those where they are no faster."""
        model = self._model
        narrows = can_narrow(model)
        wide: Packed = {}
        narrow: Packed = {}
        for matrix, channels in conditioning(model, model_key(model), self._visit_inputs).items():
            wide[matrix] = PackedMatrix(matrix, np.uint8, channels)
            if narrows:
                narrow[matrix] = PackedMatrix(matrix, np.int8, channels)
                narrow[matrix].wide = wide[matrix]

        every = [*wide.values(), *narrow.values()]
        if _gets_gptq(model):
            memory = _stored(model, _contents(every), "8 bits, GPTQ", lambda: self._gptq(every))
            _reside(every, memory)
        else:
            _reside_if_room(model, every)
        self._add_stored_products(every)
        return wide, narrow

    def _visit_inputs(self, samples: Sequences, visit: Visit) -> None:
        """These weights are not kept, since the job itself may never need 16 bits."""
        packed = self._rounded_to_nearest(np.int16) | self._always_float32
        visit_inputs(self._model, packed, samples, visit)

    def _gptq(self, every: Sequence[PackedMatrix]) -> list[bytes]:
        found: dict[PackedMatrix, bytes] = {}
        scratch = Scratch()

        def pack(matrix: Matrix, inputs: np.ndarray) -> None:
            formats = [packed for packed in every if packed.matrix is matrix]
            gptq = Gptq(inputs, formats[0].input_channels, scratch)
            for packed in formats:
                found[packed] = b"".join(packed.packed_bytes(gptq.quantize_rows))

        self._visit_inputs(sample_tokens(self._model, held_out=False), pack)
        # A matrix that the samples did not reach, such as a rare expert's, is rounded to nearest.
        return [found.get(packed) or b"".join(packed.packed_bytes()) for packed in every]

    def _add_stored_products(self, every: Sequence[PackedMatrix]) -> None:
        embedding = self._model.transformer.input_embedding
        if embedding is None or not input_embedding.is_worth_storing(embedding):
            return
        memory = _stored(
            self._model, (), "first products", lambda: input_embedding.product_bytes(embedding)
        )
        for packed in every:
            if packed.matrix is embedding.matrix:
                packed.products = input_embedding.lay_out_products(embedding, memory)


def _named(packed: Packed, names: Sequence[str]) -> Packed:
    return {matrix: value for matrix, value in packed.items() if matrix.name in names}


def _contents(matrices: Sequence[PackedMatrix]) -> object:
    return [(packed.matrix.name, packed.format.__name__) for packed in matrices]


def _reside_if_room(model: ModelFile, matrices: Sequence[PackedMatrix]) -> None:
    """Without room in memory or on the disk, they are packed for each batch."""

    def pieces() -> Iterator[bytes]:
        for matrix in matrices:
            yield from matrix.packed_bytes()

    limit = float(os.environ.get("TOKENMILL_PACKED_GIB", _PACKED_GIB)) * 2**30
    if sum(matrix.nbytes for matrix in matrices) <= min(limit, machine.memory() / 3):
        label = f"{8 * matrices[0].format().itemsize} bits"
        with suppress(OSError):
            _reside(matrices, _mapped(model, _contents(matrices), label, pieces))


def _stored(model: ModelFile, contents: object, label: str, pieces: Pieces) -> np.ndarray:
    """For what the results depend on: if the disk has no room, it is kept in memory."""
    with np.errstate(all="ignore"):  # values that overflow are reported with the rows they spoil
        try:
            return _mapped(model, contents, label, pieces)
        except OSError:
            return _in_memory(pieces())


def _mapped(model: ModelFile, contents: object, label: str, pieces: Pieces) -> np.ndarray:
    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(pieces())
        model.check_unchanged()  # or new weights would be kept under the old file's hash
        gc.collect()  # calibration leaves hundreds of MB in cycles, which a worker would freeze

    key = model_key(model, label, contents)
    with cache.fetch("weights", key, f"{model.label}, {label}", write).open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


def _in_memory(pieces: Iterable[bytes]) -> np.ndarray:
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces]
    return np.concatenate(arrays, out=aligned_zeros(sum(map(len, arrays))))


def _reside(matrices: Sequence[PackedMatrix], memory: np.ndarray) -> None:
    for matrix in matrices:
        matrix.reside_in(memory[: matrix.nbytes])
        memory = memory[matrix.nbytes :]
