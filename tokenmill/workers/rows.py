"""A shard's rows, as a task takes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.ragged import runs_within
from tokenmill.errors import RowError
from tokenmill.io.source.hashes import hash_pairs, hash_values
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.schemas import conform
from tokenmill.io.source.shards import Shard
from tokenmill.io.source.values import (
    column_texts,
    column_values,
    estimate_tokens,
    row_errors,
    row_texts,
    row_values,
)
from tokenmill.tasks.base import Rows, Task
from tokenmill.workers.columns import Column, read_column

# A slice holds at most this many rows, or as many short ones as fill it.
_SLICE_ROWS = 4096
_TOKENS_IN_SHORT_ROW = 16

# By row: a function that reads a long row's outputs, which other calls have computed.
Sections = Mapping[int, Callable[[], np.ndarray]]


class ShardRows:
    def __init__(
        self, shard: Shard, reading: Reading, poison_rows: Mapping[int, str] | None = None
    ) -> None:
        self.shard = shard
        self.tables = [part.table for part in shard.slices if len(part.table)]
        estimates = [estimate_tokens(table, reading) for table in self.tables]
        self.tokens = np.concatenate([np.zeros(0, np.int64), *estimates])
        self._unreadable: dict[int, RowError] = {}
        first_row = 0
        for table in self.tables:
            errors = row_errors(table)
            self._unreadable |= {first_row + row: error for row, error in errors.items()}
            first_row += len(table)
        poisoned = {row: RowError(error) for row, error in (poison_rows or {}).items()}
        self._errors = self._unreadable | poisoned
        self._values = read_column(self.tables, row_texts, row_values, reading)
        self._second_values = self._column(reading.second_column)
        self.groups = self._column(reading.group_column)

    def __len__(self) -> int:
        return len(self.tokens)

    def _column(self, name: str | None) -> Column | None:
        return read_column(self.tables, column_texts, column_values, name) if name else None

    @cached_property
    def hashes(self) -> np.ndarray:
        """[row]. Rows with the same hash have the same results."""
        hashes = self._values.hashes()
        if self._second_values is not None:
            hashes = hash_pairs(hashes, self._second_values.hashes())
        hashes[list(self._unreadable)] = hash_values(list(self._unreadable.values()))
        return hashes

    def row_numbers(self) -> np.ndarray:
        """Each row's number in its file."""
        numbers = [part.start + np.arange(len(part.table)) for part in self.shard.slices]
        return np.concatenate([np.zeros(0, np.int64), *numbers])

    def kept_columns(self, kept: pa.Schema) -> pa.Table:
        tables = self.tables or [pa.table({})]
        return pa.concat_tables([conform(table, kept) for table in tables]).combine_chunks()

    def rows(self, indices: Sequence[int] | np.ndarray, sections: Sections | None = None) -> Rows:
        wanted = np.asarray(indices, np.int64)
        values = self._take(self._values, wanted)
        second_values = None
        if self._second_values is not None:
            second_values = self._take(self._second_values, wanted)
        precomputed = {}
        if sections:
            for place, row in enumerate(wanted.tolist()):
                if row in sections and row not in self._errors:
                    precomputed[place] = sections[row]()
        return Rows(values, second_values, precomputed)

    def _take(self, column: Column, rows: np.ndarray) -> Sequence[Any]:
        """A row's error stands in both its columns, or its null query would be blamed."""
        values = column.take(rows)
        if not self._errors or self._errors.keys().isdisjoint(rows.tolist()):
            return values
        pairs = zip(rows.tolist(), values, strict=True)
        return [self._errors.get(row, value) for row, value in pairs]

    def costs(self, task: Task) -> np.ndarray:
        """[row]: about how many tokens the task computes for it."""
        return self.tokens.clip(max=task.settings.sizing.most_tokens)

    def slices(self, task: Task, start: int, stop: int) -> Iterator[range]:
        """Those rows, in runs that the task can compute at once."""
        most_rows = max(_SLICE_ROWS, task.slice_tokens // _TOKENS_IN_SHORT_ROW)
        for run in runs_within(self.costs(task)[start:stop], task.slice_tokens, most_rows):
            yield range(start + run.start, start + run.stop)
