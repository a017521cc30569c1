"""A shard: its rows, read once and computed a slice at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.errors import RowError
from tokenmill.io.source.corpus import Corpus, Slice
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.schemas import conform
from tokenmill.io.source.values import column_values, estimate_tokens, row_values
from tokenmill.tasks.base import Rows, Task
from tokenmill.tasks.results import PARENT

_SLICE_ROWS = 4096
_BYTES_WORTH_A_SLICE = 32 << 10

ReadSections = Callable[[int], np.ndarray]  # a long row's outputs, which other calls have computed


@dataclass(frozen=True, slots=True)
class Shard:
    index: int
    identity: str  # of the job and these rows; a part with another is not this shard's
    first_row: int  # in the whole job
    slices: tuple[Slice, ...]
    nominal_seconds: float  # that it takes one core
    # Rows so long that several workers compute them, each with its number of sections.
    split_rows: dict[int, int] = field(default_factory=dict)
    poison_rows: dict[int, str] = field(default_factory=dict)  # each with its error

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.slices)

    @staticmethod
    def of_slices(slices: tuple[Slice, ...]) -> "Shard":
        """Rows that are read or computed outside any plan."""
        return Shard(index=0, identity="", first_row=0, slices=slices, nominal_seconds=0)


class ShardRows:
    """A shard's input, read whole. Its results are made a slice at a time."""

    def __init__(self, shard: Shard, tables: list[pa.Table], reading: Reading) -> None:
        self.shard = shard
        self.tables = tables
        self.values: list[Any] = []
        estimates = [np.zeros(0, np.int64)]
        for table in tables:
            self.values += row_values(table, reading)
            estimates.append(estimate_tokens(table, reading))
        self.tokens = np.concatenate(estimates)
        for row, error in shard.poison_rows.items():
            self.values[row] = RowError(error)
        self.groups = self._column(reading.group_column)
        self.second_values = self._column(reading.second_column)
        if self.second_values:
            for row, value in enumerate(self.values):
                if isinstance(value, RowError):  # or its null query would be blamed
                    self.second_values[row] = value

    @staticmethod
    def read(shard: Shard, corpus: Corpus) -> "ShardRows":
        return ShardRows(shard, [corpus.read(part) for part in shard.slices], corpus.reading)

    def _column(self, name: str | None) -> list[Any] | None:
        if not name:
            return None
        values = []
        for table in self.tables:
            values += column_values(table, name)
        return values

    def row_numbers(self) -> np.ndarray:
        """Each row's number in its file."""
        ranges = [np.arange(part.start, part.stop) for part in self.shard.slices]
        return np.concatenate([np.zeros(0, np.int64), *ranges])

    def kept_columns(self, kept: pa.Schema) -> pa.Table:
        tables = self.tables or [pa.table({})]
        return pa.concat_tables([conform(table, kept) for table in tables]).combine_chunks()

    def rows(self, indices: list[int], read_sections: ReadSections | None = None) -> Rows:
        values = [self.values[index] for index in indices]
        second_values = None
        if self.second_values:
            second_values = [self.second_values[index] for index in indices]
        precomputed = {}
        if read_sections and self.shard.split_rows:
            for place, index in enumerate(indices):
                if index in self.shard.split_rows and index not in self.shard.poison_rows:
                    precomputed[place] = read_sections(index)
        return Rows(values, second_values, precomputed)

    def slices(self, task: Task, start: int, stop: int) -> Iterator[range]:
        """Those rows, in runs that the task can compute at once."""
        costs = self.tokens.clip(max=task.settings.sizing.most_tokens).cumsum()
        while start < stop:
            end = int(np.searchsorted(costs, costs[start] + task.slice_tokens))
            end = min(max(end, start + 1), start + _SLICE_ROWS, stop)
            yield range(start, end)
            start = end

    def results(self, task: Task, read_sections: ReadSections | None) -> Iterator[pa.Table]:
        """Each row's results, in order. A repeated text is computed once."""
        originals = self._originals()
        last_copies = np.zeros_like(originals)  # for an original: the last row that needs it
        last_copies[originals] = np.arange(len(originals))
        held = pa.table({})  # the results that this slice or a later one needs
        held_rows = np.zeros(0, int)  # the original that each of them belongs to, in order
        for rows in self.slices(task, 0, len(originals)):
            fresh = [row for row in rows if originals[row] == row]
            new = task.compute(self.rows(fresh, read_sections))
            held = pa.concat_tables([held, new]) if len(held) else new
            held_rows = np.append(held_rows, np.array(fresh, int)[new[PARENT].to_pylist()])

            begins = np.searchsorted(held_rows, originals[rows], "left")
            ends = np.searchsorted(held_rows, originals[rows], "right")
            parents = pa.array(np.repeat(rows, ends - begins))
            yield _take(held, _ranges(begins, ends)).set_column(0, PARENT, parents)

            still_needed = last_copies[held_rows] >= rows.stop
            held = held.filter(still_needed)
            held_rows = held_rows[still_needed]

    def _originals(self) -> np.ndarray:
        """For each row, the first that has the same texts."""
        second_values = self.second_values or [None] * len(self.values)
        first_with: dict[tuple[str | None, str | None], int] = {}
        originals = []
        for row, (value, second) in enumerate(zip(self.values, second_values, strict=True)):
            if isinstance(value, str | None) and isinstance(second, str | None):
                originals.append(first_with.setdefault((value, second), row))
            else:
                originals.append(row)
        return np.array(originals, int)


def _ranges(begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Every number from each begin up to its end, in one array."""
    counts = ends - begins
    shifts = ends - counts.cumsum()
    return np.arange(counts.sum()) + shifts.repeat(counts)


def _take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Runs of rows need no copy, and Arrow copies nested lists slowly."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    if table.nbytes < len(runs) * _BYTES_WORTH_A_SLICE:
        return table.take(rows)
    return pa.concat_tables(table.slice(run[0], len(run)) for run in runs)
