"""Find the input rows behind older results: in their own kept columns, or else in the input."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.io.arrow_bytes import table_as_bytes, table_from_bytes
from tokenmill.io.checksum import read_checked, write_checked
from tokenmill.io.location import Location
from tokenmill.io.source.reading import UNREADABLE, Reading
from tokenmill.io.source.shards import Shard
from tokenmill.io.source.stream import Slice
from tokenmill.io.stored_json import digest, from_json, to_json
from tokenmill.tasks.base import Task
from tokenmill.tasks.results import CHUNK_TEXT
from tokenmill.workers.part import output_schema
from tokenmill.workers.rows import ShardRows

UNKNOWN = "the row's content is no longer known"  # as its error


class KeptRows:
    """For results whose kept columns hold their rows' content."""

    @staticmethod
    def are_enough(task: Task, kept: pa.Schema, found: pa.Schema) -> bool:
        """`found` has the input's columns."""
        reading = _reading_of_kept(task)
        kinds = {field.name: field.type for field in _input_fields(task, kept).values()}
        needed = reading.needed + [name for name in found.names if reading.computes_on(name)]
        if task.settings.joined or any(name not in kinds for name in needed):
            return False
        if reading.template is None:
            return True
        return all(_keeps_its_spelling(kinds[name]) for name in reading.content_columns)

    def read(self, task: Task, kept: pa.Schema, stored: pa.Table, starts: np.ndarray) -> ShardRows:
        """`starts` says where each row's results begin."""
        reading = _reading_of_kept(task)
        columns = {UNREADABLE: pa.nulls(len(starts), pa.string())}
        for stored_name, field in _input_fields(task, kept).items():
            if not reading.computes_on(field.name):
                continue
            column = stored[stored_name]
            is_text = field.name == reading.column and reading.input_type == "text"
            if is_text and task.settings.chunked:
                columns[field.name] = _whole_texts(column, stored["chunk_start"], starts)
            else:  # a large value may stand only beside its row's first chunk
                columns[field.name] = column.take(starts)
        return ShardRows(Shard.of_table(pa.table(columns)), reading)


def _input_fields(task: Task, kept: pa.Schema) -> dict[str, pa.Field]:
    """By the names that they have among the results."""
    if _has_chunks_of_template(task):
        return {CHUNK_TEXT: pa.field(CHUNK_TEXT, pa.string())}
    return dict(zip(output_schema(task, kept).names, kept, strict=False))


def _has_chunks_of_template(task: Task) -> bool:
    reading = task.reading
    return task.settings.chunked and bool(reading.template) and reading.input_type == "text"


def _reading_of_kept(task: Task) -> Reading:
    if _has_chunks_of_template(task):  # its chunks have the filled template
        return replace(task.reading, template=None, column=CHUNK_TEXT)
    return task.reading


def _keeps_its_spelling(kind: pa.DataType) -> bool:
    """A kept column may have been widened, and a template would then show 1 as 1.0."""
    plain = (pa.string(), pa.large_string(), pa.bool_(), pa.null())
    return kind in plain or pa.types.is_integer(kind)


def _whole_texts(
    chunks: pa.ChunkedArray, chunk_starts: pa.ChunkedArray, starts: np.ndarray
) -> pa.Array:
    """A row's chunks meet or overlap. A row that failed has one result, with no start."""
    texts = chunks.to_pylist()
    offsets = chunk_starts.fill_null(0).to_pylist()
    stops = np.append(starts[1:], len(texts))
    wholes: list[str | None] = []
    for first, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        if None in texts[first:stop]:
            wholes.append(None)
            continue
        pieces = []
        for chunk in range(first, stop - 1):
            pieces.append(texts[chunk][: offsets[chunk + 1] - offsets[chunk]])
        wholes.append("".join(pieces) + texts[stop - 1])
    return pa.array(wholes, pa.large_string())


class StagedRows(NamedTuple):
    """Copies of the inputs' content columns, in pieces that any worker can read."""

    staging: Location
    key: str  # of the adoption

    def stage(
        self, task: Task, name: str | None, shards: Iterator[Shard], rows: int | None
    ) -> None:
        """`name` is the results' `_file`. Nothing counts unless all `rows` are read as before."""
        if read_checked(self._record(name)):
            return
        ends = [0]
        for shard in shards:
            if shard.bad_files:
                return
            for part in shard.slices:
                content = _content(part.table, task.shard_reading)
                write_checked(self._piece(name, len(ends) - 1), table_as_bytes(content))
                ends.append(ends[-1] + len(content))
        if rows in (None, ends[-1]):
            write_checked(self._record(name), to_json(ends))

    def read(self, task: Task, kept: pa.Schema, stored: pa.Table, starts: np.ndarray) -> ShardRows:
        """A row that has no copy has the error UNKNOWN."""
        names = stored["_file"].take(starts).to_pylist()
        numbers = stored["_row"].take(starts).to_pylist()
        slices = []
        first = 0
        for stop in range(1, len(starts) + 1):
            is_last = stop == len(starts)
            if is_last or names[stop] != names[first] or numbers[stop] != numbers[stop - 1] + 1:
                for table in self._rows(names[first], numbers[first], stop - first):
                    slices.append(Slice(span=0, file=None, start=0, table=table, size=0))
                first = stop
        return ShardRows(Shard(slices=slices), task.shard_reading)

    def _rows(self, name: str | None, start: int, count: int) -> Iterator[pa.Table]:
        record = read_checked(self._record(name))
        ends = from_json(record, list[int]) if record else [0]
        while count and 0 <= start < ends[-1]:
            number = int(np.searchsorted(ends, start, "right")) - 1
            piece = _read_piece(self._piece(name, number))
            if piece is None:
                break
            table = piece.slice(start - ends[number], count)
            yield table
            start += len(table)
            count -= len(table)
        if count:
            yield pa.table({UNREADABLE: pa.repeat(UNKNOWN, count)})

    def _record(self, name: str | None) -> Location:
        return self.staging / f"{digest([self.key, name])}.json"

    def _piece(self, name: str | None, number: int) -> Location:
        return self.staging / f"{digest([self.key, name])}-{number}.arrows"


def _content(table: pa.Table, reading: Reading) -> pa.Table:
    names = [name for name in table.column_names if reading.computes_on(name)]
    return table.select([*names, UNREADABLE])


def _read_piece(location: Location) -> pa.Table | None:
    data = read_checked(location)
    return None if data is None else table_from_bytes(data)
