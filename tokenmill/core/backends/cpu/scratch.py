"""Aligned buffers that one thread reuses from batch to batch, so that they stay in cache."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

_LINE = 64


def aligned_zeros(size: int) -> np.ndarray:
    """Bytes that start on a cache line, with at least one more line readable after them."""
    raw = np.zeros(size + 2 * _LINE, np.uint8)
    start = -raw.ctypes.data % _LINE
    return raw[start : start + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


class Scratch:
    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}
        # A forward pass asks for the same few arrays in every layer.
        self._remembered = lru_cache(maxsize=64)(self._view)
        self.get: Callable[..., np.ndarray] = self._remembered

    def _view(self, role: str, rows: int, width: int, dtype: type = np.float32) -> np.ndarray:
        """An array [rows, width] with stale contents. All arrays of one role share memory."""
        size = rows * width * np.dtype(dtype).itemsize
        if role not in self._buffers or len(self._buffers[role]) < size:
            self._buffers[role] = aligned_zeros(size + size // 8)
            self._remembered.cache_clear()
        return self._buffers[role][:size].view(dtype).reshape(rows, width)
