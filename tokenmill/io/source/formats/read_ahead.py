"""Fetch a file in large blocks, since each read may be a request."""

import io
import os
from collections import deque

import pyarrow as pa

_BLOCKS_HELD = 4  # Parquet's reader goes back and forth between columns


class ReadAhead(io.RawIOBase):
    def __init__(self, raw: pa.NativeFile, block_bytes: int) -> None:
        self.block_bytes = block_bytes  # the least that is fetched
        self._raw = raw
        self._size = raw.size()
        self._held: deque[tuple[int, bytes]] = deque(maxlen=_BLOCKS_HELD)  # each with its start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._raw.seek(offset, whence)

    def tell(self) -> int:
        return self._raw.tell()

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        stop = self._size if size < 0 else min(start + size, self._size)
        if start >= stop:
            return b""
        origin, block = self._block_with(start, stop)
        self.seek(stop)
        return block[start - origin : stop - origin]

    def _block_with(self, start: int, stop: int) -> tuple[int, bytes]:
        for origin, block in self._held:
            if origin <= start and stop <= origin + len(block):
                return origin, block
        block = self._raw.read(max(stop - start, self.block_bytes))
        self._held.append((start, block))
        return start, block
