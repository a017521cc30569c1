"""Triton's interpreter, which fails a kernel for what only a GPU would punish."""

import threading
from dataclasses import replace

import numpy as np
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

from tokenmill.core.backends.cuda.compiler import ALIGNED_TYPES
from tokenmill.core.backends.cuda.interpreter import Interpreter
from tokenmill.core.backends.cuda.runtime import triton_type


def _dot_in_float64(builder, a, b, sums, *options):
    """In float32, NumPy would round a row by its place in the tile."""
    total = np.matmul(a.data, b.data, dtype=np.float64) + sums.data
    return TensorHandle(total.astype(sums.data.dtype), sums.dtype.scalar)


class CheckedInterpreter(Interpreter):
    """Accesses stay inside one argument, and are aligned. No place is written twice, no array is
    both read and written, and new memory holds junk."""

    def __init__(self, monkeypatch):
        super().__init__()
        self._launching = threading.Lock()
        load = InterpreterBuilder.create_masked_load
        store = InterpreterBuilder.create_masked_store

        def checked_load(builder, pointers, mask, *rest):
            self._access(pointers, mask, self._read)
            return load(builder, pointers, mask, *rest)

        def checked_store(builder, pointers, value, mask, *rest):
            self._written_places.append(self._access(pointers, mask, self._written))
            return store(builder, pointers, value, mask, *rest)

        patch_language = interpreter._patch_lang

        def patch_language_once(function):
            """Triton does it at each call of a helper, though it lasts until the launch ends."""
            if function.__module__ in self._patched_modules:
                return None
            self._patched_modules.add(function.__module__)
            return patch_language(function)

        monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
        # Its slow check of each integer operation asserts nothing unless debugging.
        options = replace(interpreter_builder.options, sanitize_overflow=False)
        monkeypatch.setattr(interpreter_builder, "options", options)
        monkeypatch.setattr(InterpreterBuilder, "create_dot", _dot_in_float64)
        monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
        monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)

    def empty(self, shape, dtype):
        is_float = np.dtype(dtype).kind == "f"
        return np.full(shape, np.nan if is_float else -99, dtype)

    def launch(self, kernel, grid, *arguments, **constants):
        arrays = [value for value in arguments if isinstance(value, np.ndarray)]
        for array in arrays:
            assert array.flags.c_contiguous
            assert triton_type(array) not in ALIGNED_TYPES or array.ctypes.data % 16 == 0
        with self._launching:
            self._extents = [(array.ctypes.data, array.nbytes) for array in arrays]
            self._patched_modules = set()
            self._read = set()
            self._written = set()
            self._written_places = [np.zeros(0, np.uint64)]
            super().launch(kernel, grid, *arguments, **constants)
            assert not self._read & self._written
            places = np.sort(np.concatenate(self._written_places))
            assert (places[1:] != places[:-1]).all()

    def _access(self, pointers, mask, arrays_used):
        places = pointers.data[mask.data.astype(bool)]
        if len(places):
            size = pointers.get_element_ty().primitive_bitwidth // 8
            assert not (places % size).any()
            low = int(places.min())
            high = int(places.max()) + size
            owners = [
                start for start, length in self._extents if start <= low < high <= start + length
            ]
            assert owners, "out of bounds"
            arrays_used.add(owners[0])
        return places
