"""The columns of a part, and how a shard's results become its tables."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import NULL
from tokenmill.io.output.ledger import LINE, Ledger
from tokenmill.io.source.loose_rows import as_text
from tokenmill.tasks.base import Task
from tokenmill.tasks.error_causes import count_errors
from tokenmill.tasks.results import CHUNK_TEXT, PARENT, hidden_columns, numbers
from tokenmill.tasks.totals import Totals
from tokenmill.workers.rows import ShardRows

_COMMON_FIELDS = {
    "_file": pa.string(),
    "_row": pa.int64(),
    "_error": pa.string(),
    "n_tokens": pa.int64(),
}
_ROW_GROUP_BYTES = 4 << 20
# A kept value past both limits is not copied to every chunk, which would be quadratic.
_LARGE_VALUE_BYTES = 4 << 10
_MOST_BYTES_IN_COPIES = 1 << 20


def output_schema(task: Task, kept: pa.Schema) -> pa.Schema:
    fields = _COMMON_FIELDS | task.fields()
    names: list[str] = []
    for original in kept.names:
        name = original
        while name in fields or name in names or (name != original and name in kept.names):
            name += "_input"
        names.append(name)
    return pa.schema([*zip(names, kept.types, strict=True), *fields.items()])


def is_sampled(hashes: np.ndarray, sample_every: int) -> np.ndarray:
    """Whether each row keeps its task's `sampled_column`."""
    return np.asarray(hashes["key"] % sample_every == 0)


class PartBuilder:
    """Joins results to their input columns, and counts them."""

    def __init__(self, task: Task, source: ShardRows, kept: pa.Schema, sample_every: int) -> None:
        self.task = task
        self.source = source
        self.kept = kept
        self.sample_every = sample_every
        self.schema = output_schema(task, kept)
        self.totals = Totals()
        slices = source.shard.slices
        self._file_names = pa.array([part.file for part in slices], pa.string())
        lengths = [len(part.table) for part in slices]
        self._slice_of_row = np.repeat(np.arange(len(slices)), np.array(lengths, np.int64))
        self._row_numbers = source.row_numbers()
        self._inputs = source.kept_columns(kept)
        self.tokens = np.zeros(len(source), np.int64)  # [row]
        self._lines = np.zeros(len(source), LINE)
        self._hidden: list[pa.Table] = []

    def tables(
        self, results: Iterator[pa.Table], advance: Callable[[int, int], None]
    ) -> Iterator[pa.Table]:
        waiting: list[pa.Table] = []
        for table in results:
            rows = table[PARENT].to_numpy()
            row_count, tokens = self._count(table, rows)
            self._note_in_ledger(table, rows)
            advance(row_count, tokens)
            waiting.append(self._joined(table, rows))
            if sum(table.nbytes for table in waiting) > _ROW_GROUP_BYTES:
                yield pa.concat_tables(waiting)
                waiting = []
        if waiting:
            yield pa.concat_tables(waiting)

    def ledger(self, arithmetic_versions: np.ndarray) -> Ledger:
        """Once all its tables are made."""
        self._lines["hash"] = self.source.hashes
        self._lines["arithmetic_version"] = arithmetic_versions
        return Ledger(self._lines, pa.concat_tables(self._hidden or [pa.table({})]))

    def _note_in_ledger(self, table: pa.Table, rows: np.ndarray) -> None:
        self._lines["results"][rows[0] : rows[-1] + 1] = np.bincount(rows - rows[0])
        self._lines["failed"][rows] = table["_error"].is_valid().to_numpy()
        self._hidden.append(table.select(hidden_columns(table)).combine_chunks())

    def _joined(self, table: pa.Table, rows: np.ndarray) -> pa.Table:
        own = {
            "_file": self._file_names.take(self._slice_of_row[rows]),
            "_row": pa.array(self._row_numbers[rows]),
        }
        sampled = self.task.sampled_column
        if sampled:
            skipped = ~is_sampled(self.source.hashes[rows], self.sample_every)
            own[sampled] = table[sampled].take(pa.array(np.arange(len(rows)), mask=skipped))
        columns = [self._kept_column(name, table, rows) for name in self.kept.names]
        for name in self.schema.names[len(self.kept) :]:
            columns.append(own[name] if name in own else table[name])
        return pa.Table.from_arrays(columns, schema=self.schema)

    def _kept_column(self, name: str, table: pa.Table, rows: np.ndarray) -> pa.Array:
        reading = self.task.reading
        column = self._inputs[name]
        if not self.task.settings.chunked:  # one result for each row, so no copy is needed
            return column.slice(rows[0], len(rows))
        if name != reading.column or reading.input_type != "text":
            return _beside_chunks(column, rows)
        # Only a row without chunk text keeps its own: a copy for each chunk would be quadratic.
        chunks = table[CHUNK_TEXT].combine_chunks()
        missing = chunks.is_null()
        whole = column.take(rows[missing.to_numpy(zero_copy_only=False)]).combine_chunks()
        if len(whole) == len(rows):
            return whole
        return pc.replace_with_mask(chunks.cast(column.type), missing, whole)

    def _count(self, table: pa.Table, rows: np.ndarray) -> tuple[int, int]:
        """Add the results to the totals. Returns their rows and their tokens."""
        errors = table["_error"].drop_null().to_pylist()
        row_count = int(rows[-1] - rows[0] + 1)
        n_tokens = np.nan_to_num(numbers(table["n_tokens"]))
        self.tokens[rows[0] : rows[-1] + 1] = np.bincount(rows - rows[0], n_tokens)
        tokens = int(n_tokens.sum())
        counts = self.totals.counts
        counts.update(
            rows=row_count,
            results=len(table),
            tokens=tokens,
            failed_rows=len(errors),
            null_rows=errors.count(NULL),
        )
        count_errors(errors, self.totals)
        if "truncated" in table.column_names:
            counts["truncated_rows"] += pc.sum(table["truncated"], min_count=0).as_py()
        groups = None
        if self.source.groups is not None:
            groups = [as_text(group) or "" for group in self.source.groups.take(rows)]
        badness = self.task.count(table, self.totals, groups)
        if badness is not None:
            self.totals.note_worst(badness, rows)
        return row_count, tokens


def _beside_chunks(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """Each chunk's value. A large one stands only beside its row's first chunk."""
    left_out = np.zeros(len(rows), bool)
    _, firsts, counts = np.unique(rows, return_index=True, return_counts=True)
    for first, count in zip(firsts[counts > 1], counts[counts > 1], strict=True):
        size = column.slice(rows[first], 1).nbytes
        if size > _LARGE_VALUE_BYTES and size * count > _MOST_BYTES_IN_COPIES:
            left_out[first + 1 : first + count] = True
    return column.take(pa.array(rows, mask=left_out))
