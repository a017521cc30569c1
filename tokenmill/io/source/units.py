"""A unit: input that is read from start to end as one stream, and cut into shards on the way."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from tokenmill.io.source.inputs import InputFile

Position = tuple[int, int]  # a span of a unit, and a row of its file


class Sizing(NamedTuple):
    most_tokens: int  # that a row costs, if it is truncated
    long_tokens: int  # a row with more can be split between workers


class RowGroups(msgspec.Struct, frozen=True, array_like=True):
    """A range of a Parquet file."""

    start: int
    stop: int
    first_row: int
    size: int


class Span(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A file as it was when the job was planned, or some of its row groups."""

    name: str  # as in `_file`
    file_size: int
    stamp: str  # changes whenever the file may have
    row_groups: RowGroups | None = None

    @property
    def size(self) -> int:
        return self.row_groups.size if self.row_groups else self.file_size


class ShardSize(msgspec.Struct, frozen=True, array_like=True):
    """A shard ends with the row that reaches its tokens or its bytes."""

    tokens: int  # estimated
    bytes: int  # of input, which a worker holds whole
    first_tokens: int  # of the first shard. Each next one has four times as many, up to `tokens`
    rows: int | None = None  # in place of all those, if the user gave it

    def tokens_of(self, number: int) -> int:
        return min(self.tokens, self.first_tokens << 2 * min(number, 16))


class Unit(msgspec.Struct, frozen=True):
    id: str  # parts with this id and the same number hold the same rows
    spans: tuple[Span, ...]
    shard_size: ShardSize

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


@dataclass(frozen=True)
class Stream:
    """All that a worker needs to read a unit."""

    unit: Unit
    index: int  # of the unit, in the plan
    files: tuple[InputFile, ...]  # one for each span
    limit: int | None = None  # on its rows

    def __str__(self) -> str:
        first, *others = self.unit.spans
        return f"{first.name} and {len(others):,} more files" if others else first.name
