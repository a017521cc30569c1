"""A shard of rows, and how it becomes the tables of its part."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import NULL, RowError
from tokenmill.io.columns import column_values, conform, estimate_tokens, row_values
from tokenmill.io.corpus import Corpus, Slice
from tokenmill.io.reading import Reading
from tokenmill.io.records import as_text
from tokenmill.workers.tasks.base import PARENT, Rows, Task, numbers
from tokenmill.workers.tasks.compare import SAMPLED_VECTORS
from tokenmill.workers.tasks.embed import CHUNK_TEXT
from tokenmill.workers.totals import Totals

_COMMON_FIELDS = {
    "_file": pa.string(),
    "_row": pa.int64(),
    "_error": pa.string(),
    "n_tokens": pa.int64(),
}
_SLICE_ROWS, _ROW_GROUP_BYTES = 4096, 4 << 20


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


def output_schema(task: Task, kept: pa.Schema) -> pa.Schema:
    fields = _COMMON_FIELDS | task.fields()
    names: list[str] = []
    for original in kept.names:
        name = original
        while name in fields or name in names or (name != original and name in kept.names):
            name += "_input"
        names.append(name)
    return pa.schema([*zip(names, kept.types, strict=True), *fields.items()])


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
        costs = self.tokens.clip(max=task.job.sizing.most_tokens).cumsum()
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
            table = held if np.array_equal(picks, np.arange(len(held))) else held.take(picks)
            yield table.set_column(0, PARENT, pa.array(np.repeat(rows, counts)))
            needed = lasts[origins] >= rows.stop
            held, origins = held.filter(needed), origins[needed]


class PartBuilder:
    """Joins results to their input columns, and counts them."""

    def __init__(self, task: Task, source: ShardRows, kept: pa.Schema, sample_every: int) -> None:
        self.task, self.source, self.kept, self.sample_every = task, source, kept, sample_every
        self.schema, self.totals = output_schema(task, kept), Totals()
        slices = source.shard.slices
        sizes = [part.stop - part.start for part in slices]
        self._names = pa.array(
            [part.file.location and part.file.name for part in slices], pa.string()
        )
        self._name_of_row = np.repeat(np.arange(len(slices)), sizes)
        self._numbers = np.concatenate(
            [np.zeros(0, int), *(np.arange(part.start, part.stop) for part in slices)]
        )
        self._inputs = pa.concat_tables(
            [conform(table, kept) for table in source.tables or [pa.table({})]]
        ).combine_chunks()

    def tables(
        self, results: Iterator[pa.Table], advance: Callable[[int, int], None]
    ) -> Iterator[pa.Table]:
        waiting: list[pa.Table] = []
        for table in results:
            rows = np.array(table[PARENT].to_pylist(), int)
            advance(*self._count(table, rows))
            waiting.append(self._joined(table, rows))
            if sum(table.nbytes for table in waiting) > _ROW_GROUP_BYTES:
                yield pa.concat_tables(waiting)
                waiting = []
        if waiting:
            yield pa.concat_tables(waiting)

    def _joined(self, table: pa.Table, rows: np.ndarray) -> pa.Table:
        kept = [self._kept_column(name, table, rows) for name in self.kept.names]
        own = {
            "_file": self._names.take(self._name_of_row[rows]),
            "_row": pa.array(self._numbers[rows]),
        }
        if SAMPLED_VECTORS in table.column_names:
            skipped = (rows + self.source.shard.first_row) % self.sample_every != 0
            own[SAMPLED_VECTORS] = table[SAMPLED_VECTORS].take(
                pa.array(np.arange(len(rows)), mask=skipped)
            )
        names = self.schema.names[len(kept) :]
        return pa.Table.from_arrays(
            [*kept, *(own[n] if n in own else table[n] for n in names)], schema=self.schema
        )

    def _kept_column(self, name: str, table: pa.Table, rows: np.ndarray) -> pa.ChunkedArray:
        job, column = self.task.job, self._inputs[name]
        if not (job.chunked and name == job.reading.column and job.reading.input_type == "text"):
            return column.take(rows)
        # Only a row without chunk text keeps its own: a copy for each chunk would be quadratic.
        chunks = table[CHUNK_TEXT].cast(pa.large_string())
        whole = column.take(pa.array(rows, mask=chunks.is_valid().to_numpy()))
        return (
            whole
            if chunks.null_count == len(rows)
            else pc.coalesce(chunks.cast(column.type), whole)
        )

    def _count(self, table: pa.Table, rows: np.ndarray) -> tuple[int, int]:
        errors, counts = table["_error"].drop_null().to_pylist(), self.totals.counts
        row_count, tokens = int(rows[-1] - rows[0] + 1), int(np.nansum(numbers(table["n_tokens"])))
        counts.update(
            rows=row_count,
            results=len(table),
            tokens=tokens,
            failed_rows=len(errors),
            null_rows=errors.count(NULL),
        )
        if "truncated" in table.column_names:
            counts["truncated_rows"] += table["truncated"].to_pylist().count(True)
        groups = self.source.groups and [as_text(self.source.groups[row]) or "" for row in rows]
        if (badness := self.task.count(table, self.totals, groups)) is not None:
            places = rows + self.source.shard.first_row
            ranked = [
                [bad, -place]
                for bad, place in zip(badness.tolist(), places.tolist(), strict=True)
                if not np.isnan(bad)
            ]
            self.totals.add(Totals(worst=ranked))
        return row_count, tokens
