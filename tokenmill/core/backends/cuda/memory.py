"""Copies on the GPU of what a model keeps on the host: its GGUF tensors, and small arrays."""

import weakref
from collections.abc import Iterable

import numpy as np
from gguf.constants import GGMLQuantizationType

from tokenmill.core.backends.cuda.kernels import dequantize
from tokenmill.core.backends.cuda.kernels.dequantize import RawTensor
from tokenmill.core.backends.cuda.runtime import Array, Runtime
from tokenmill.core.gguf_file import Tensor

_Place = tuple[int, int]  # of a tensor in its mapped file. Tied tensors have the same


class Copies:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._tensors: dict[_Place, RawTensor] = {}
        self._arrays: dict[int, Array] = {}

    def of_tensor(self, tensor: Tensor) -> RawTensor:
        """As the file has it. A type that no kernel unpacks becomes float32."""
        place = _place(tensor)
        if place not in self._tensors:
            data = tensor.data
            kind = tensor.type
            if kind.name not in dequantize.TYPES:
                data = tensor.floats().view(np.uint8)
                kind = GGMLQuantizationType.F32
            self._tensors[place] = RawTensor(self.runtime.upload(data), kind, tensor.shape[-1])
        return self._tensors[place]

    def of_array(self, values: np.ndarray) -> Array:
        """In 32 bits. The copy lasts as long as `values`, which must not change."""
        key = id(values)
        if key not in self._arrays:
            dtype = np.int32 if values.dtype.kind == "i" else np.float32
            self._arrays[key] = self.runtime.upload(values.astype(dtype))
            weakref.finalize(values, _forget, weakref.ref(self), key)
        return self._arrays[key]

    def of_optional(self, values: np.ndarray | None) -> Array | None:
        return None if values is None else self.of_array(values)


def _forget(copies: "weakref.ref[Copies]", key: int) -> None:
    """The reference is weak, or a model that stays open would keep its back end's memory."""
    if alive := copies():
        alive._arrays.pop(key, None)


def bytes_on_gpu(tensors: Iterable[Tensor]) -> int:
    sizes = {}
    for tensor in tensors:
        size = tensor.data.nbytes
        if tensor.type.name not in dequantize.TYPES:
            size = 4 * len(tensor.data) * tensor.shape[-1]
        sizes[_place(tensor)] = size
    return sum(sizes.values())


def _place(tensor: Tensor) -> _Place:
    return tensor.data.ctypes.data, tensor.data.nbytes
