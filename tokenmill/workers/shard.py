"""A shard: its rows, read once and computed a slice at a time."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.ragged import ranges, runs_within
from tokenmill.errors import RowError
from tokenmill.io.source.corpus import Corpus, Slice
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.schemas import conform
from tokenmill.io.source.values import (
    column_texts,
    column_values,
    estimate_tokens,
    row_errors,
    row_texts,
    row_values,
)
from tokenmill.system.overlap import overlapped
from tokenmill.tasks.base import Prepared, Rows, Task
from tokenmill.tasks.results import PARENT
from tokenmill.workers.columns import Column, codes_of, read_column

# A slice holds at most this many rows, or as many short ones as fill it.
_SLICE_ROWS = 4096
_TOKENS_IN_SHORT_ROW = 16
_MOST_HOST_THREADS = 4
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
        estimates = [estimate_tokens(table, reading) for table in tables]
        self.tokens = np.concatenate([np.zeros(0, np.int64), *estimates])
        self._errors: dict[int, RowError] = {}
        first_row = 0
        for table in tables:
            self._errors |= {first_row + row: error for row, error in row_errors(table).items()}
            first_row += len(table)
        self._errors |= {row: RowError(error) for row, error in shard.poison_rows.items()}
        self._values = read_column(tables, row_texts, row_values, reading)
        self._second_values = self._column(reading.second_column)
        self.groups = self._column(reading.group_column)

    def __len__(self) -> int:
        return len(self.tokens)

    @staticmethod
    def read(shard: Shard, corpus: Corpus) -> "ShardRows":
        return ShardRows(shard, [corpus.read(part) for part in shard.slices], corpus.reading)

    def _column(self, name: str | None) -> Column | None:
        return read_column(self.tables, column_texts, column_values, name) if name else None

    def row_numbers(self) -> np.ndarray:
        """Each row's number in its file."""
        numbers = [np.arange(part.start, part.stop) for part in self.shard.slices]
        return np.concatenate([np.zeros(0, np.int64), *numbers])

    def kept_columns(self, kept: pa.Schema) -> pa.Table:
        tables = self.tables or [pa.table({})]
        return pa.concat_tables([conform(table, kept) for table in tables]).combine_chunks()

    def rows(
        self, indices: Sequence[int] | np.ndarray, read_sections: ReadSections | None = None
    ) -> Rows:
        wanted = np.asarray(indices, np.int64)
        values = self._take(self._values, wanted)
        second_values = None
        if self._second_values is not None:
            second_values = self._take(self._second_values, wanted)
        precomputed = {}
        if read_sections and self.shard.split_rows:
            for place, index in enumerate(wanted.tolist()):
                if index in self.shard.split_rows and index not in self.shard.poison_rows:
                    precomputed[place] = read_sections(index)
        return Rows(values, second_values, precomputed)

    def _take(self, column: Column, rows: np.ndarray) -> Sequence[Any]:
        """A row's error stands in both its columns, or its null query would be blamed."""
        values = column.take(rows)
        if not self._errors or self._errors.keys().isdisjoint(rows.tolist()):
            return values
        pairs = zip(rows.tolist(), values, strict=True)
        return [self._errors.get(row, value) for row, value in pairs]

    def slices(self, task: Task, start: int, stop: int) -> Iterator[range]:
        """Those rows, in runs that the task can compute at once."""
        costs = self.tokens[start:stop].clip(max=task.settings.sizing.most_tokens)
        most_rows = max(_SLICE_ROWS, task.slice_tokens // _TOKENS_IN_SHORT_ROW)
        for run in runs_within(costs, task.slice_tokens, most_rows):
            yield range(start + run.start, start + run.stop)

    def results(
        self, task: Task, read_sections: ReadSections | None
    ) -> Generator[pa.Table, None, None]:
        """Each row's results, in order. A repeated text is computed once."""
        originals = self._originals()
        slices = [np.arange(rows.start, rows.stop) for rows in self.slices(task, 0, len(self))]
        fresh = [rows[originals[rows] == rows] for rows in slices]
        copies = _Copies(originals)
        with closing(self._computed(task, fresh, read_sections)) as tables:
            for rows, computed, table in zip(slices, fresh, tables, strict=True):
                yield copies.results_of(rows, computed, table)

    def _computed(
        self, task: Task, slices: list[np.ndarray], read_sections: ReadSections | None
    ) -> Generator[pa.Table, None, None]:
        """The back end runs on this thread, where an interrupt can stop it."""

        def prepare(rows: np.ndarray) -> Prepared:
            return task.prepare(self.rows(rows, read_sections))

        def finish(done: tuple[Prepared, Any]) -> pa.Table:
            return task.finish(*done)

        threads = _host_threads(task)
        with closing(overlapped(prepare, slices, threads)) as ready:
            done = ((prepared, task.run(prepared)) for prepared in ready)
            yield from overlapped(finish, done, min(threads, 1))

    def _originals(self) -> np.ndarray:
        """For each row, the first that has the same texts."""
        codes = self._values.codes()
        if self._second_values is not None:
            codes = codes_of(pa.array(codes * len(self) + self._second_values.codes()))
        failed = np.array(list(self._errors), np.int64)
        codes[failed] = len(self) + failed  # each has an error of its own
        firsts = np.full(2 * len(self), len(self))
        np.minimum.at(firsts, codes, np.arange(len(self)))
        return firsts[codes]


def _host_threads(task: Task) -> int:
    """Those that tokenize the next slices, one each, while the back end runs this one."""
    if task.threads == 1:
        return 0
    return min(math.ceil(task.threads / 4), _MOST_HOST_THREADS)


class _Copies:
    """Holds each result until the last row that repeats its text has had it."""

    def __init__(self, originals: np.ndarray) -> None:
        self._originals = originals
        self._last_copies = np.zeros_like(originals)  # for an original: the last row that needs it
        np.maximum.at(self._last_copies, originals, np.arange(len(originals)))
        self._held = pa.table({})
        self._held_rows = np.zeros(0, np.int64)  # the original that each belongs to, in order

    def results_of(self, rows: np.ndarray, computed: np.ndarray, new: pa.Table) -> pa.Table:
        """Of the next slice's `rows`, given the `new` results of those that were `computed`."""
        held = pa.concat_tables([self._held, new]) if len(self._held) else new
        held_rows = np.append(self._held_rows, computed[new[PARENT].to_numpy()])
        begins = np.searchsorted(held_rows, self._originals[rows], "left")
        counts = np.searchsorted(held_rows, self._originals[rows], "right") - begins

        still_needed = self._last_copies[held_rows] > rows[-1]
        self._held = held.filter(still_needed)
        self._held_rows = held_rows[still_needed]
        parents = pa.array(rows.repeat(counts))
        return _take(held, ranges(begins, counts)).set_column(0, PARENT, parents)


def _take(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Runs of rows need no copy, and Arrow copies nested lists slowly."""
    breaks = np.flatnonzero(np.diff(rows) != 1) + 1
    if table.nbytes < len(breaks) * _BYTES_WORTH_A_SLICE:
        return table.take(rows)
    return pa.concat_tables(table.slice(run[0], len(run)) for run in np.split(rows, breaks))
