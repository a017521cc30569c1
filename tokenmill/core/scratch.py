"""Aligned buffers that one thread reuses from batch to batch, so that they stay in cache."""

import numpy as np
from numpy.typing import DTypeLike

_LINE = 64


def aligned_zeros(size: int) -> np.ndarray:
    """Bytes that start on a cache line, with at least one more line readable after them."""
    raw = np.zeros(size + 2 * _LINE, np.uint8)
    start = -raw.ctypes.data % _LINE
    return raw[start : start + size]


class Scratch:
    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}
        self._views: dict[tuple[str, int, DTypeLike], np.ndarray] = {}

    def get(self, role: str, rows: int, width: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """An array [rows, width] with stale contents. All arrays of one role share memory."""
        view = self._views.get((role, width, dtype))
        if view is None or len(view) < rows:
            row_bytes = width * np.dtype(dtype).itemsize
            buffer = self._buffers.get(role)
            if buffer is None or len(buffer) < rows * row_bytes:
                buffer = self._buffers[role] = aligned_zeros((rows + rows // 8) * row_bytes)
                self._views = {key: old for key, old in self._views.items() if key[0] != role}
            view = buffer[: len(buffer) // row_bytes * row_bytes].view(dtype).reshape(-1, width)
            self._views[role, width, dtype] = view
        return view[:rows]
