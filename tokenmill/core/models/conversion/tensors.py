"""A tensor as a folder holds it, and as the GGUF will."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.errors import RequestError


class StoredTensor(NamedTuple):
    """A tensor mapped from a safetensors file. NumPy lacks bfloat16, so that is held as bits."""

    values: np.ndarray
    dtype: str  # as safetensors names it

    def floats(self) -> np.ndarray:
        if self.dtype == "BF16":
            return (self.values.astype(np.uint32) << 16).view(np.float32)
        return self.values.astype(np.float32)


class PlannedTensor(NamedTuple):
    """A tensor of the GGUF. It is read only when it is written, so one at a time is in memory."""

    name: str
    shape: tuple[int, ...]  # for MXFP4, of the raw bytes
    dtype: str
    read: Callable[[], np.ndarray]


def planned(name: str, values: np.ndarray, dtype: str = "F32") -> PlannedTensor:
    """For values that are small, or a view of a mapped tensor."""
    return PlannedTensor(name, values.shape, dtype, lambda: values)


def unimplemented_tensor(name: str) -> RequestError:
    return RequestError(f"The model has the tensor {name}, which is not implemented.")
