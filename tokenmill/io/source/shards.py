"""Cut a stream of rows into shards. The cuts depend on the input, and never on who reads it."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.io.arrow_bytes import table_as_bytes, table_from_bytes
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.schemas import unify
from tokenmill.io.source.stream import BadFile, Slice
from tokenmill.io.source.units import Position, ShardSize, Sizing
from tokenmill.io.source.values import estimate_tokens

# What even an empty row costs.
TOKENS_PER_ROW = 4
_BYTES_PER_ROW = 256


@dataclass
class Shard:
    number: int = 0  # in its unit
    start: Position = (0, 0)
    end: Position | None = None  # where the next shard starts. The unit's last has none
    slices: list[Slice] = field(default_factory=list)
    bad_files: dict[str, str] = field(default_factory=dict)  # the reason, by name

    @staticmethod
    def of_table(table: pa.Table, file: str | None = None) -> "Shard":
        """Rows that are computed outside any plan."""
        return Shard(slices=[Slice(span=0, file=file, start=0, table=table, size=0)])

    @property
    def is_last(self) -> bool:
        return self.end is None

    @property
    def rows(self) -> int:
        return sum(len(part.table) for part in self.slices)

    @property
    def size(self) -> int:
        return round(sum(part.size for part in self.slices))

    def schema(self) -> pa.Schema:
        return unify(part.table.schema for part in self.slices)

    def content_hash(self) -> str:
        """It tells whether a file with a new date still gives the same shard."""
        total = hashlib.sha256(repr((self.is_last, sorted(self.bad_files))).encode())
        for part in self.slices:
            total.update(repr((part.file, part.start)).encode())
            total.update(table_as_bytes(part.table, compression=None))
        return total.hexdigest()[:32]

    def as_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=table_as_bytes)

    @staticmethod
    def from_bytes(data: bytes) -> "Shard":
        return msgspec.msgpack.decode(data, type=Shard, dec_hook=_decode_table)


def _decode_table(kind: type, data: Any) -> pa.Table:
    return table_from_bytes(data)


class _Room:
    """What is left of a shard."""

    def __init__(self, size: ShardSize, number: int) -> None:
        self._rows = size.rows
        self._tokens = size.tokens_of(number)
        self._bytes = size.bytes

    @property
    def is_full(self) -> bool:
        if self._rows is not None:
            return self._rows == 0
        return self._tokens <= 0 or self._bytes <= 0

    def take(self, tokens_before: np.ndarray, row_bytes: int) -> int:
        """How many of the next rows it takes. `tokens_before` is [row + 1], a running sum."""
        taken = len(tokens_before) - 1
        if self._rows is not None:
            taken = min(taken, self._rows)
            self._rows -= taken
            return taken
        by_tokens = int(np.searchsorted(tokens_before, tokens_before[0] + self._tokens))
        by_bytes = math.ceil(self._bytes / row_bytes)
        taken = min(taken, by_tokens, by_bytes)
        self._tokens -= int(tokens_before[taken] - tokens_before[0])
        self._bytes -= taken * row_bytes
        return taken


def cut_into_shards(
    found: Iterable[Slice | BadFile], size: ShardSize, reading: Reading, sizing: Sizing
) -> Iterator[Shard]:
    """A full shard is held until the next row is seen, so that it knows whether it is the last."""
    shard = Shard()
    room = _Room(size, shard.number)
    for item in found:
        if isinstance(item, BadFile):
            shard.bad_files[item.name] = item.reason
            continue
        rows = len(item.table)
        if not rows:  # it may still have columns
            shard.slices.append(item)
            continue
        tokens = estimate_tokens(item.table, reading).clip(max=sizing.most_tokens) + TOKENS_PER_ROW
        tokens_before = np.append(0, tokens.cumsum())
        row_bytes = item.table.nbytes // rows + _BYTES_PER_ROW
        row = 0
        while row < rows:
            if room.is_full:
                shard.end = (item.span, item.start + row)
                yield shard
                shard = Shard(shard.number + 1, start=shard.end)
                room = _Room(size, shard.number)
            taken = room.take(tokens_before[row:], row_bytes)
            shard.slices.append(item.cut(row, row + taken))
            row += taken
    yield shard
