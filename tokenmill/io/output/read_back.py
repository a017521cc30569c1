"""Read a finished single file again, so many input rows at a time."""

import io
import math
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from tokenmill.io.location import Location

_BYTES_AT_ONCE = 4 << 20
# Arrow raises OSError for a page that it cannot parse.
READ_ERRORS = (pa.ArrowException, OSError, ValueError, KeyError, TypeError)


class NotResultsError(Exception):
    """The file does not hold the results that its job wrote."""


def given_back(location: Location, schema: pa.Schema) -> pa.Schema:
    """Of the columns that the file was written from, those that can be read from it."""
    name = location.name.lower()
    if name.endswith(".parquet"):
        return schema
    if name.endswith(".jsonl"):
        return pa.schema([field for field in schema if _type_in_json(field.type)])
    results = list(schema)[schema.names.index("_file") :]
    return pa.schema([field for field in results if pa.types.is_list(field.type)])  # its vectors


def without_failed(vectors: pa.ChunkedArray, errors: pa.ChunkedArray) -> pa.ChunkedArray:
    """With nulls where a .npy file has the value of --fill."""
    if errors.null_count == len(errors):
        return vectors
    return vectors.take(pa.array(np.arange(len(errors)), mask=errors.is_valid().to_numpy()))


class FileReader:
    def __init__(self, location: Location, schema: pa.Schema) -> None:
        """`schema` has columns that are `given_back`."""
        self._tables = _with_whole_rows(_read(location, schema))
        self._held = schema.empty_table()

    def take(self, rows: int) -> Iterator[pa.Table]:
        """The results of the next input rows. No row's chunks lie in two tables."""
        while rows:
            if not self._read_on():
                raise NotResultsError
            starts = row_starts(self._held)
            stop = starts[rows] if rows < len(starts) else len(self._held)
            table = self._held.slice(0, stop)
            self._held = self._held.slice(stop)
            rows -= min(rows, len(starts))
            yield table

    def check_end(self) -> None:
        if self._read_on():
            raise NotResultsError

    def _read_on(self) -> bool:
        """Whether there are results left."""
        if not len(self._held):
            self._held = next(self._tables, self._held)
        return len(self._held) > 0


def row_starts(table: pa.Table) -> np.ndarray:
    """Where each input row's results begin."""
    if "_row" not in table.column_names:
        return np.arange(len(table))
    numbers = table["_row"].to_numpy()
    files = pc.fill_null(table["_file"], "").combine_chunks()
    is_other_file = pc.not_equal(files[1:], files[:-1]).to_numpy(zero_copy_only=False)
    begins = np.ones(len(table), bool)
    begins[1:] = (numbers[1:] != numbers[:-1]) | is_other_file
    return np.flatnonzero(begins)


def _with_whole_rows(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """A table's last row waits for the next table, where its chunks may go on."""
    last_row = None
    for table in filter(len, tables):
        joined = table if last_row is None else pa.concat_tables([last_row, table])
        cut = row_starts(joined)[-1]
        last_row = joined.slice(cut)
        if cut:
            yield joined.slice(0, cut)
    if last_row is not None:
        yield last_row


def _read(location: Location, schema: pa.Schema) -> Iterator[pa.Table]:
    name = location.name.lower()
    with location.open() as file:
        if name.endswith(".parquet"):
            tables = _read_parquet(file)
        elif name.endswith(".jsonl"):
            tables = _read_json_lines(file, schema)
        else:
            tables = _read_npy(file, schema.names[0])
        try:
            for table in tables:
                # Parquet gives seconds back as milliseconds.
                yield table.select(schema.names).cast(schema)
        except READ_ERRORS as error:
            raise NotResultsError from error


def _read_parquet(file: pa.NativeFile) -> Iterator[pa.Table]:
    parquet = pq.ParquetFile(file, pre_buffer=False)
    for group in range(parquet.num_row_groups):
        yield parquet.read_row_group(group, use_threads=False).replace_schema_metadata()


def _read_json_lines(file: pa.NativeFile, schema: pa.Schema) -> Iterator[pa.Table]:
    """Arrow parses a float32 in one step. By way of a float64, one would be rounded wrongly."""
    in_json = pa.schema([(field.name, _type_in_json(field.type)) for field in schema])
    parsing = pyarrow.json.ParseOptions(in_json, unexpected_field_behavior="ignore")
    lines = io.BufferedReader(file)
    while block := lines.read(_BYTES_AT_ONCE) + lines.readline():
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block))
        yield pyarrow.json.read_json(pa.BufferReader(block), reading, parsing)


def _type_in_json(kind: pa.DataType) -> pa.DataType | None:
    """The type to parse such values as, or None if JSON does not give them back."""
    if pa.types.is_list(kind):
        item = _type_in_json(kind.value_type)
        return pa.list_(item) if item else None
    if pa.types.is_struct(kind):
        members = {field.name: _type_in_json(field.type) for field in kind}
        return pa.struct(members) if all(members.values()) else None
    if kind == pa.float16():
        return pa.float32()
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    if is_number or kind in (pa.string(), pa.large_string(), pa.bool_(), pa.null()):
        return kind
    return None


def _read_npy(file: pa.NativeFile, name: str) -> Iterator[pa.Table]:
    np.lib.format.read_magic(file)
    (_, width), _, element = np.lib.format.read_array_header_1_0(file)
    row_bytes = width * element.itemsize
    while data := file.read(math.ceil(_BYTES_AT_ONCE / row_bytes) * row_bytes):
        vectors = np.frombuffer(data, element).reshape(-1, width)
        offsets = np.arange(len(vectors) + 1, dtype=np.int32) * width
        yield pa.table({name: pa.ListArray.from_arrays(offsets, vectors.ravel())})
