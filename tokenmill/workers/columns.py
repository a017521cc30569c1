"""The values that a shard computes on. Texts stay in Arrow, with no Python object for each."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from tokenmill.core.ragged import Ragged
from tokenmill.core.text.texts import Texts
from tokenmill.io.source.hashes import hash_texts, hash_values

Which = TypeVar("Which")


class Column(Protocol):
    def take(self, rows: np.ndarray) -> Sequence[Any]: ...

    def hashes(self) -> np.ndarray: ...


class TextColumn:
    def __init__(self, texts: pa.LargeStringArray) -> None:
        self._texts = texts

    def take(self, rows: np.ndarray) -> Sequence[Any]:
        texts = self._texts.take(rows)
        if texts.null_count or not len(texts):
            return texts.to_pylist()
        _, offsets, data = texts.buffers()
        starts = np.frombuffer(offsets, np.int64, len(texts) + 1)
        return Texts(Ragged(np.frombuffer(data, np.uint8, starts[-1]), starts))

    def hashes(self) -> np.ndarray:
        return hash_texts(self._texts)


class ObjectColumn:
    """Of token ids, chats or anything else."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values

    def take(self, rows: np.ndarray) -> Sequence[Any]:
        return [self._values[row] for row in rows.tolist()]

    def hashes(self) -> np.ndarray:
        return hash_values(self._values)


def read_column(
    tables: Sequence[pa.Table],
    texts_of: Callable[[pa.Table, Which], pa.ChunkedArray | None],
    values_of: Callable[[pa.Table, Which], list[Any]],
    which: Which,
) -> Column:
    """Of all the tables: by `texts_of` if each has texts there, or else by `values_of`."""
    chunks = []
    for table in tables:
        texts = texts_of(table, which)
        if texts is None:
            return ObjectColumn([value for table in tables for value in values_of(table, which)])
        chunks += texts.chunks
    return TextColumn(pa.chunked_array(chunks, pa.large_string()).combine_chunks())
