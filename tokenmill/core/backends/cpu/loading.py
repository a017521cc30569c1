"""Give a model's matrices their number formats, and keep them packed where there is room.

Packed weights live in mapped cache files, which all workers on a node share.
"""

import gc
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache as memoize
from pathlib import Path

import numpy as np

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends.cpu.calibration import conditioning, visit_inputs
from tokenmill.core.backends.cpu.gptq import Compensation
from tokenmill.core.backends.cpu.input_embedding import (
    is_worth_storing,
    lay_out_products,
    product_bytes,
)
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.backends.cpu.keys import model_key
from tokenmill.core.backends.cpu.packing import Format, PackedMatrix
from tokenmill.core.backends.cpu.scratch import Scratch, aligned_zeros
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.core.checkpoint.samples import sample_tokens
from tokenmill.core.models.parts import Matrix
from tokenmill.system import cache, machine

Packed = dict[Matrix, PackedMatrix]
Pieces = Callable[[], Iterable[bytes]]

_PACKED_GIB = 3.0  # larger models stay in their GGUF
# Weights, and second moments of inputs. A larger model would take minutes to prepare.
_MOST_COMPENSATED, _WIDEST_COMPENSATED = 200_000_000, 4096


def load_weights(model: ModelFile, arithmetic: Arithmetic) -> Packed:
    if arithmetic.precision in ("exact", "high"):
        packed = _rounded_to_nearest(
            model, np.int16 if arithmetic.precision == "high" else np.float32
        )
    else:
        packed, *narrow = _as_bytes(model)
        if narrow:  # otherwise this CPU is faster with all 8 bits
            packed |= {m: p for m, p in narrow[0].items() if m.name in arithmetic.narrowed}
        if arithmetic.kept_high:
            high = _rounded_to_nearest(model, np.int16)
            packed |= {m: p for m, p in high.items() if m.name in arithmetic.kept_high}
    for matrix in model.transformer.matrices:
        if matrix.exact:
            packed[matrix] = PackedMatrix(matrix, np.float32, None)
            _reside([packed[matrix]], _in_memory(list(packed[matrix].packed_bytes())))
    return packed


def can_narrow(model: ModelFile) -> bool:
    return target.NARROW_IS_FASTER and _is_compensated(model)


def _is_compensated(model: ModelFile) -> bool:
    matrices = model.transformer.matrices
    weights, moments = sum(m.size for m in matrices), sum(m.inputs**2 for m in matrices)
    widest = max(matrix.inputs for matrix in matrices)
    return max(weights, moments) <= _MOST_COMPENSATED and widest <= _WIDEST_COMPENSATED


def _rounded_to_nearest(model: ModelFile, format: Format) -> Packed:
    packed = {m: PackedMatrix(m, format, None) for m in model.transformer.matrices if not m.exact}
    _reside_if_room(model, list(packed.values()))
    return packed


def _as_bytes(model: ModelFile) -> list[Packed]:
    """The matrices in 8-bit codes, and then in narrow ones if those are faster."""
    at_high = memoize(lambda: load_weights(model, Arithmetic("high")))
    conditions = conditioning(model, at_high)
    formats: list[Format] = [np.uint8, np.int8] if can_narrow(model) else [np.uint8]
    versions = [{m: PackedMatrix(m, f, c) for m, c in conditions.items()} for f in formats]
    matrices = [packed for version in versions for packed in version.values()]
    for packed in matrices:
        packed.wide = versions[0][packed.matrix]

    def compensated() -> list[bytes]:
        found, scratch = dict[PackedMatrix, bytes](), Scratch()

        def pack(matrix: Matrix, inputs: np.ndarray) -> None:
            compensation = Compensation(inputs, versions[0][matrix].input_channels, scratch)
            for packed in (version[matrix] for version in versions):
                found[packed] = b"".join(packed.packed_bytes(compensation.round_rows))

        visit_inputs(model, at_high(), sample_tokens(model, held_out=False), pack)
        return [found.get(packed) or b"".join(packed.packed_bytes()) for packed in matrices]

    if _is_compensated(model):
        _reside(matrices, _stored(model, _contents(matrices), "8 bits, compensated", compensated))
    else:
        _reside_if_room(model, matrices)
    if (entrance := model.transformer.entrance) and is_worth_storing(entrance):
        memory = _stored(model, (), "first products", lambda: product_bytes(entrance))
        for version in versions:
            version[entrance.matrix].products = lay_out_products(entrance, memory)
    return versions


def _contents(matrices: Sequence[PackedMatrix]) -> object:
    return [(packed.matrix.name, packed.format.__name__) for packed in matrices]


def _reside_if_room(model: ModelFile, matrices: Sequence[PackedMatrix]) -> None:
    """Without room in memory or on the disk, they are packed for each batch."""

    def pieces() -> Iterator[bytes]:
        return (piece for matrix in matrices for piece in matrix.packed_bytes())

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
            return _in_memory(list(pieces()))


def _mapped(model: ModelFile, contents: object, label: str, pieces: Pieces) -> np.ndarray:
    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(pieces())
        model.check_unchanged()  # or new weights would be kept under the old file's hash
        gc.collect()  # calibration leaves hundreds of MB in cycles, which a worker would freeze

    key = model_key(model, label, contents)
    with cache.fetch("weights", key, f"{model.label}, {label}", write).open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)


def _in_memory(pieces: Sequence[bytes]) -> np.ndarray:
    memory = aligned_zeros(sum(map(len, pieces)))
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=memory)


def _reside(matrices: Sequence[PackedMatrix], memory: np.ndarray) -> None:
    for matrix in matrices:
        matrix.reside_in(memory[: matrix.nbytes])
        memory = memory[matrix.nbytes :]
