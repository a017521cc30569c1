"""The process's first visible GPU, through CuPy.

CuPy only holds memory and starts kernels. Its own arithmetic would need the CUDA toolkit.
All threads use the default stream, which keeps their work and the reuse of memory in order.
"""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np
from numpy.typing import DTypeLike

from tokenmill.core.backends.cuda.compiler import WARP_THREADS, Variant, machine_code
from tokenmill.core.backends.cuda.runtime import Array, Grid, Kernel, Runtime, triton_type

# Small copies go through pinned memory and do not wait. CuPy would keep a large one's for good.
_MOST_PINNED_BYTES = 64 << 20
# Triton gives every kernel two more parameters, for scratch memory that these do not use.
_NO_SCRATCH = (np.uint64(0), np.uint64(0))
_OUT_OF_MEMORY = 2  # as a status of the runtime, and of the driver


class _Loaded(NamedTuple):
    function: Any
    shared_bytes: int


@contextmanager
def _on_first_gpu() -> Iterator[None]:
    """Whatever device and stream the calling program has chosen for this thread."""
    with cupy.cuda.Device(0), cupy.cuda.Stream.null:
        try:
            yield
        except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            # The driver itself needs some, as when it loads a kernel, and the pool may hold it all.
            cupy.get_default_memory_pool().free_all_blocks()
            raise MemoryError(str(error)) from None


class CupyRuntime(Runtime):
    def __init__(self) -> None:
        super().__init__(int(cupy.cuda.Device(0).compute_capability))
        self._loaded: dict[tuple[str, Variant], _Loaded] = {}
        self._loading = threading.Lock()

    @_on_first_gpu()
    def free_bytes(self) -> int:
        unallocated, _ = cupy.cuda.Device().mem_info
        return unallocated + cupy.get_default_memory_pool().free_bytes()

    @_on_first_gpu()
    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return cupy.empty(shape, dtype)

    @_on_first_gpu()
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return cupy.zeros(shape, dtype)

    @_on_first_gpu()
    def upload(self, values: np.ndarray) -> Array:
        if values.nbytes <= _MOST_PINNED_BYTES:
            return cupy.asarray(values, order="C")
        array = cupy.empty(values.shape, values.dtype)
        array.set(values)
        return array

    @_on_first_gpu()
    def download(self, array: Array) -> np.ndarray:
        if array.nbytes > _MOST_PINNED_BYTES:
            return array.get()
        values = array.get(out=cupyx.empty_pinned(array.shape, array.dtype), blocking=False)
        copied = cupy.cuda.Stream.null.record()
        self._wait(copied.synchronize)  # and not for what other threads add meanwhile
        return values

    @_on_first_gpu()
    def launch(self, kernel: Kernel, grid: Grid, *arguments: Any, **constants: Any) -> None:
        if grid.programs == 0:
            return
        types: list[str | None] = []
        values = []
        for argument in arguments:
            if argument is None:
                types.append(None)
            else:
                types.append(triton_type(argument))
                values.append(_as_parameter(argument))
        settings = tuple(constants.items())
        variant = Variant(self.capability, tuple(types), settings, grid.warps, grid.stages)
        function, shared_bytes = self._load(kernel, variant)
        threads = grid.warps * WARP_THREADS
        function((grid.programs,), (threads,), (*values, *_NO_SCRATCH), shared_mem=shared_bytes)

    def _load(self, kernel: Kernel, variant: Variant) -> _Loaded:
        name = kernel.__name__
        with self._loading:
            if (name, variant) not in self._loaded:
                code = machine_code(kernel, variant)
                with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                    file.write(code.cubin)
                    file.flush()
                    function = cupy.RawModule(path=file.name).get_function(name)
                    function.max_dynamic_shared_size_bytes = code.shared_bytes
                self._loaded[name, variant] = _Loaded(function, code.shared_bytes)
            return self._loaded[name, variant]


def _as_parameter(argument: Any) -> Any:
    """CuPy would pass Python's numbers in 64 bits."""
    if isinstance(argument, int):
        return np.int32(argument)
    if isinstance(argument, float):
        return np.float32(argument)
    return argument
