"""Run the GPU's kernels on NumPy arrays, with TRITON_INTERPRET=1. It is very slow, for tests."""

import threading
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import DTypeLike
from triton.runtime.interpreter import TensorHandle

from tokenmill.core.backends.cuda.runtime import Array, Grid, Kernel, Runtime, triton_type
from tokenmill.system import machine

_RUNNING = threading.Lock()  # the interpreter keeps its state in globals


class Interpreter(Runtime):
    def __init__(self) -> None:
        super().__init__(capability=80)

    def free_bytes(self) -> int:
        return machine.memory()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.zeros(shape, dtype)

    def upload(self, values: np.ndarray) -> Array:
        return values.copy()

    def download(self, array: Array) -> np.ndarray:
        self._wait(lambda: None)  # as a GPU would
        return array.copy()

    def launch(self, kernel: Kernel, grid: Grid, *arguments: Any, **constants: Any) -> None:
        values = [_as_triton_value(argument) for argument in arguments]
        with _RUNNING, np.errstate(all="ignore"):
            kernel[(grid.programs,)](*values, **constants)


def _as_triton_value(argument: Any) -> Any:
    if argument is None or isinstance(argument, int):
        return argument
    if isinstance(argument, float):
        value = np.array([argument], np.float32)
    else:
        value = np.array([argument.ctypes.data], np.uint64)
    kind = tl.str_to_ty(triton_type(argument), None)
    return tl.tensor(TensorHandle(value, kind), kind)
