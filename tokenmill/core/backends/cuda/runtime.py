"""What holds arrays and starts kernels: a GPU, or Triton's interpreter."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

# Contiguous, in the runtime's memory. Only a kernel may read it. `reshape`, and a slice of its
# first axis, give views.
Array = Any
Kernel = Any  # a function under `triton.jit`

_POINTER_TYPES = {
    np.dtype(np.float32): "*fp32",
    np.dtype(np.float16): "*fp16",
    np.dtype(np.int32): "*i32",
    np.dtype(np.int8): "*i8",
    np.dtype(np.uint8): "*u8",
}


class Grid(NamedTuple):
    programs: int
    warps: int = 4  # in each program
    stages: int = 2  # how many steps of a loop have their loads in flight


def triton_type(argument: Array | int | float) -> str:
    if isinstance(argument, int):
        return "i32"
    if isinstance(argument, float):
        return "fp32"
    return _POINTER_TYPES[argument.dtype]


class Runtime(ABC):
    """Work runs in the order that it was given, from any thread.

    Running out of memory raises MemoryError.
    """

    def __init__(self, capability: int) -> None:
        self.capability = capability  # 90 for sm_90
        self._turn = threading.Lock()
        self._thread_in_turn: int | None = None

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Threads take turns to give work, and each passes its turn on while it waits for results.

        Two batches whose kernels alternated would end together, and leave the GPU idle.
        """
        with self._turn:
            self._thread_in_turn = threading.get_ident()
            try:
                yield
            finally:
                self._thread_in_turn = None

    def _wait(self, wait: Callable[[], object]) -> None:
        if self._thread_in_turn != threading.get_ident():
            wait()
            return
        self._thread_in_turn = None
        self._turn.release()
        try:
            wait()
        finally:
            self._turn.acquire()
            self._thread_in_turn = threading.get_ident()

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...

    @abstractmethod
    def upload(self, values: np.ndarray) -> Array: ...

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """This waits for the kernels that make the array."""

    @abstractmethod
    def launch(self, kernel: Kernel, grid: Grid, *arguments: Any, **constants: Any) -> None:
        """`arguments` are arrays, ints, floats or None. `constants` are compiled in."""
