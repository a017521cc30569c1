"""An output's rows before or after an update, without their results.

Two rows are equal if the same arithmetic computed them from the same content, and they have the
same kept values, chunk and error.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.io.output.part_file import Part
from tokenmill.io.source.kinds import is_list
from tokenmill.scheduler.changes.pairing import RECORD
from tokenmill.scheduler.changes.value_hashes import hash_columns, mixed
from tokenmill.system.overlap import overlapped
from tokenmill.tasks.results import CHUNK

_PARTS_READ_AHEAD = 2


class FileNumbers:
    """A number for each value of `_file`, which is null for rows that came from memory."""

    def __init__(self) -> None:
        self._numbers: dict[str | None, int] = {}

    def of(self, files: pa.Array) -> np.ndarray:
        encoded = files.dictionary_encode(null_encoding="encode")
        numbers = []
        for name in encoded.dictionary.to_pylist():
            numbers.append(self._numbers.setdefault(name, len(self._numbers)))
        return np.array(numbers, np.uint32)[encoded.indices.to_numpy()]

    def names(self) -> pa.Array:
        return pa.array(list(self._numbers), pa.string())


class Batch(NamedTuple):
    rows: pa.RecordBatch
    outcomes: np.ndarray  # [row] of OUTCOME


class Revision:
    """Parts that the `other` revision has too are left out, since nothing in them changed."""

    def __init__(
        self, parts: Sequence[Part], other: Sequence[Part], with_kept_columns: bool
    ) -> None:
        shared = {part.location for part in other}
        self.parts = [part for part in parts if part.receipt.rows and part.location not in shared]
        self.results = sum(part.receipt.counts["results"] for part in self.parts)
        with parts[0].location.open() as file:
            schema = pq.read_schema(file)
        kept_count = schema.names.index("_file")
        kept = schema.names[:kept_count] if with_kept_columns else []
        self.is_chunked = CHUNK in schema.names[kept_count:]
        chunk = [CHUNK] if self.is_chunked else []
        self.place_columns = ["_file", "_row", *chunk]
        self._compared_columns = [*kept, *chunk, "_error"]
        columns = [*kept, *self.place_columns, "_error"]
        self.row_type = _plain_type(pa.struct([schema.field(name) for name in columns]))

    def records(self, files: FileNumbers) -> Iterator[np.ndarray]:
        for batches, lines in overlapped(self._read_with_lines, self.parts, _PARTS_READ_AHEAD):
            start = 0
            for rows in batches:
                yield self._records_of(rows, lines[start : start + len(rows)], files)
                start += len(rows)

    def batches(self, outcomes: np.ndarray) -> Iterator[Batch]:
        """Its rows again, in the order of its records."""
        start = 0
        for batches in overlapped(self._read, self.parts, _PARTS_READ_AHEAD):
            for rows in batches:
                yield Batch(rows, outcomes[start : start + len(rows)])
                start += len(rows)

    def count_input_rows(self, rows: pa.RecordBatch) -> int:
        if not self.is_chunked:
            return len(rows)
        chunks = rows[CHUNK].fill_null(0).to_numpy()  # a row that failed has no chunk
        return int(np.count_nonzero(chunks == 0))

    def _read(self, part: Part) -> list[pa.RecordBatch]:
        columns = self.row_type.names
        tables = [table.select(columns) for table in part.tables(columns)]
        return pa.concat_tables(tables).cast(pa.schema(self.row_type)).combine_chunks().to_batches()

    def _read_with_lines(self, part: Part) -> tuple[list[pa.RecordBatch], np.ndarray]:
        lines = part.lines()
        return self._read(part), np.repeat(lines, lines["results"])

    def _records_of(
        self, rows: pa.RecordBatch, lines: np.ndarray, files: FileNumbers
    ) -> np.ndarray:
        values = hash_columns([(name, rows[name]) for name in self._compared_columns], len(rows))
        computation = mixed(lines["hash"]["key"]) + lines["arithmetic_version"]
        records = np.zeros(len(rows), RECORD)
        records["signature"] = values + mixed(computation)
        records["check"] = lines["hash"]["check"]
        records["file"] = files.of(rows["_file"])
        records["row"] = rows["_row"].to_numpy()
        return records


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """Without the views that Polars nests, which Arrow cannot filter, and with one kind of list."""
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(field.type)) for field in kind])
    if is_list(kind):
        return pa.large_list(_plain_type(kind.value_type))
    return kind
