"""A shard: its rows, read once and computed a slice at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.errors import RowError
from tokenmill.io.source.corpus import Corpus, Slice
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.values import column_values, estimate_tokens, row_values
from tokenmill.tasks.base import Rows, Task
from tokenmill.tasks.results import PARENT

_SLICE_ROWS, _BYTES_WORTH_A_SLICE = 4096, 32 << 10


@dataclass(frozen=True)
class Shard:
    index: int
    identity: str  # of the job and these rows; a part with another is not this shard's
    first_row: int  # in the whole job
    slices: tuple[Slice, ...]
    seconds: float  # nominal
    shared_rows: dict[int, int] = field(default_factory=dict)  # long row -> its number of shares
    failed_rows: dict[int, str] = field(default_factory=dict)  # rows that kill their worker

    @property
    def rows(self) -> int:
        return sum(part.stop - part.start for part in self.slices)


class ShardRows:
    """A shard's input, read whole. Its results are made a slice at a time."""

    def __init__(self, shard: Shard, tables: list[pa.Table], reading: Reading) -> None:
        self.shard, self.tables = shard, tables
        self.values = [value for table in self.tables for value in row_values(table, reading)]
        for row, reason in shard.failed_rows.items():
            self.values[row] = RowError(reason)
        self.tokens = np.concatenate(
            [[], *(estimate_tokens(table, reading) for table in self.tables)]
        )

        def column(name: str | None) -> list[Any] | None:
            return (
                [value for table in self.tables for value in column_values(table, name)]
                if name
                else None
            )

        self.seconds, self.groups = column(reading.second_column), column(reading.group_column)
        for row, value in enumerate(self.values):
            if self.seconds and isinstance(value, RowError):  # or its null query would be blamed
                self.seconds[row] = value

    @staticmethod
    def read(shard: Shard, corpus: Corpus) -> "ShardRows":
        return ShardRows(shard, [corpus.read(part) for part in shard.slices], corpus.reading)

    def rows(self, indices: list[int], measured: Callable[[int], np.ndarray] | None = None) -> Rows:
        seconds = self.seconds and [self.seconds[index] for index in indices]
        shared = [
            (place, index) for place, index in enumerate(indices) if index in self.shard.shared_rows
        ]
        known = {
            place: measured(index)
            for place, index in shared
            if measured and index not in self.shard.failed_rows
        }
        return Rows([self.values[index] for index in indices], seconds, known)

    def slices(self, task: Task, start: int, stop: int) -> Iterator[range]:
        costs = self.tokens.clip(max=task.settings.sizing.most_tokens).cumsum()
        while start < stop:
            end = int(np.searchsorted(costs, costs[start] + task.slice_tokens))
            yield range(start, end := min(max(end, start + 1), start + _SLICE_ROWS, stop))
            start = end

    def results(
        self, task: Task, measured: Callable[[int], np.ndarray] | None
    ) -> Iterator[pa.Table]:
        """Each row's results, in order. A repeated text is computed once."""
        seen: dict[object, int] = {}
        pairs = zip(self.values, self.seconds or [None] * len(self.values), strict=True)
        # For each row, the first that is the same, and for each of those the last that needs it.
        firsts = np.array(
            [
                seen.setdefault(pair, i) if all(isinstance(x, str | None) for x in pair) else i
                for i, pair in enumerate(pairs)
            ],
            int,
        )
        lasts = np.zeros_like(firsts)
        lasts[firsts] = np.arange(len(firsts))
        held, origins = None, np.zeros(0, int)
        for rows in self.slices(task, 0, len(firsts)):
            fresh = [row for row in rows if firsts[row] == row]
            new = task.compute(self.rows(fresh, measured))
            held = new if held is None or not len(held) else pa.concat_tables([held, new])
            origins = np.append(origins, np.array(fresh, int)[new[PARENT].to_pylist()])
            begins, ends = (
                np.searchsorted(origins, firsts[rows], side) for side in ("left", "right")
            )
            counts = ends - begins
            picks = np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts)
            yield _take(held, picks).set_column(0, PARENT, pa.array(np.repeat(rows, counts)))
            needed = lasts[origins] >= rows.stop
            held, origins = held.filter(needed), origins[needed]


def _take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Runs of rows need no copy, and Arrow copies nested lists slowly."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    if table.nbytes < len(runs) * _BYTES_WORTH_A_SLICE:
        return table.take(rows)
    return pa.concat_tables(table.slice(run[0], len(run)) for run in runs)
