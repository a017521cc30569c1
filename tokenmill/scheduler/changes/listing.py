"""Write the Parquet file that lists the rows which an update removed, added and moved."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.io.location import Location
from tokenmill.io.output.part_file import Part
from tokenmill.io.stored_json import from_json, to_json
from tokenmill.scheduler.changes.pairing import Fate, Side, pair_up
from tokenmill.scheduler.changes.revision import Batch, FileNumbers, Revision

_COUNTS_KEY = b"tokenmill.changes"
_ROW_GROUP_BYTES = 16 << 20
_ROW_NUMBERS = ("before._row", "after._row")


class Counts(msgspec.Struct):
    """Of input rows, however many chunks each has."""

    rows_added: int = 0
    rows_removed: int = 0


def write_changes(
    before: Sequence[Part], after: Sequence[Part], with_kept_columns: bool, target: Location
) -> None:
    """`before` and `after` are all of the output's parts, in order."""
    old = Revision(before, after, with_kept_columns)
    new = Revision(after, before, with_kept_columns)
    files = FileNumbers()
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
        sides = []
        for name, revision in (("before", old), ("after", new)):
            side = Side(Path(folder, name), max(old.results, new.results))
            for records in revision.records(files):
                side.add(records)
            sides.append(side)
        of_old, of_new = pair_up(*sides)

        changes = _Changes(old, new, files.names())
        with target.committing() as file, _writer(file, changes.schema) as writer:
            _write_in_groups(writer, map(changes.removed, old.batches(of_old)))
            _write_in_groups(writer, map(changes.added_or_moved, new.batches(of_new)))
            writer.add_key_value_metadata({_COUNTS_KEY: to_json(changes.counts)})


def read_counts(location: Location) -> Counts:
    with location.open() as file:
        return from_json(pq.read_metadata(file).metadata[_COUNTS_KEY], Counts)


class _Changes:
    """Makes the lines of the list, and counts them. Each side of a line has its own columns."""

    def __init__(self, old: Revision, new: Revision, file_names: pa.Array) -> None:
        self.schema = pa.schema(
            {"change": pa.string(), "before": old.row_type, "after": new.row_type}
        )
        self.counts = Counts()
        self._old = old
        self._new = new
        self._file_names = file_names

    def removed(self, batch: Batch) -> pa.Table:
        rows = batch.rows.filter(batch.outcomes["fate"] == Fate.UNPAIRED)
        self.counts.rows_removed += self._old.count_input_rows(rows)
        nothing = pa.nulls(len(rows), self._new.row_type)
        return self._lines("removed", rows.to_struct_array(), nothing)

    def added_or_moved(self, batch: Batch) -> pa.Table:
        return pa.concat_tables([self._moved(batch), self._added(batch)])

    def _added(self, batch: Batch) -> pa.Table:
        rows = batch.rows.filter(batch.outcomes["fate"] == Fate.UNPAIRED)
        self.counts.rows_added += self._new.count_input_rows(rows)
        nothing = pa.nulls(len(rows), self._old.row_type)
        return self._lines("added", nothing, rows.to_struct_array())

    def _moved(self, batch: Batch) -> pa.Table:
        """Only their places are given, since one inserted line moves all that follow it."""
        is_moved = batch.outcomes["fate"] == Fate.MOVED
        outcomes = batch.outcomes[is_moved]
        places = batch.rows.select(self._new.place_columns).filter(is_moved)
        now = dict(zip(places.column_names, places.columns, strict=True))
        earlier = {
            "_file": self._file_names.take(np.ascontiguousarray(outcomes["file"])),
            "_row": pa.array(np.ascontiguousarray(outcomes["row"])),
        }
        before = _struct_of(now | earlier, self._old.row_type)
        return self._lines("moved", before, _struct_of(now, self._new.row_type))

    def _lines(self, change: str, before: pa.Array, after: pa.Array) -> pa.Table:
        return pa.table([pa.repeat(change, len(before)), before, after], schema=self.schema)


def _struct_of(columns: dict[str, pa.Array], row_type: pa.StructType) -> pa.StructArray:
    """With nulls in the other fields."""
    rows = len(columns["_row"])
    arrays = []
    for field in row_type:
        arrays.append(columns[field.name] if field.name in columns else pa.nulls(rows, field.type))
    return pa.StructArray.from_arrays(arrays, fields=list(row_type))


def _writer(file: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        file,
        schema,
        use_dictionary=["change", "before._file", "after._file"],
        column_encoding=dict.fromkeys(_ROW_NUMBERS, "DELTA_BINARY_PACKED"),
        write_statistics=["change"],
    )


def _write_in_groups(writer: pq.ParquetWriter, tables: Iterator[pa.Table]) -> None:
    waiting = []
    size = 0
    for table in filter(len, tables):
        waiting.append(table)
        size += table.nbytes
        if size > _ROW_GROUP_BYTES:
            writer.write_table(pa.concat_tables(waiting))
            waiting = []
            size = 0
    if waiting:
        writer.write_table(pa.concat_tables(waiting))
