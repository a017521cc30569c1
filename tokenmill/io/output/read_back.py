"""Read a finished single file again, a shard's results at a time, so that they can be audited."""

import io
import json
import math
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenmill.io.location import Location

_LINES_AT_ONCE = 1024
_BYTES_AT_ONCE = 4 << 20


class NotResultsError(Exception):
    """The file does not hold the results that its job planned."""


def results_by_shard(
    location: Location, schema: pa.Schema, npy_column: str, shard_rows: Iterable[int]
) -> Iterator[pa.Table]:
    """The results of that many input rows at a time, in the columns that the format gives back."""
    name = location.name.lower()
    with location.open() as file:
        if name.endswith(".parquet"):
            tables = _read_parquet(file)
        elif name.endswith(".jsonl"):
            tables = _read_json_lines(file, schema)
        else:
            tables = _read_npy(file, npy_column)
        try:
            yield from _regroup(tables, shard_rows)
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise NotResultsError from error


def _regroup(tables: Iterator[pa.Table], shard_rows: Iterable[int]) -> Iterator[pa.Table]:
    held = next(tables, pa.table({}))
    starts = first_results(held)
    for rows in shard_rows:
        # The last row's chunks may go on in the next table, so read until another row begins.
        while len(starts) <= rows:
            table = next(tables, None)
            if table is None:
                break
            held = pa.concat_tables([held, table])
            starts = first_results(held)
        if len(starts) < rows:
            raise NotResultsError
        end = starts[rows] if rows < len(starts) else len(held)
        yield held.take(np.arange(end))  # a slice would be pickled with all of its table
        held = held.slice(end)
        starts = starts[rows:] - end
    if len(held):
        raise NotResultsError


def first_results(table: pa.Table) -> np.ndarray:
    """Where each input row's results begin."""
    if "_row" not in table.column_names:
        return np.arange(len(table))
    numbers = table["_row"].to_numpy()
    files = pc.fill_null(table["_file"], "").to_numpy()
    begins = np.ones(len(table), bool)
    begins[1:] = (numbers[1:] != numbers[:-1]) | (files[1:] != files[:-1])
    return np.flatnonzero(begins)


def _read_parquet(file: pa.NativeFile) -> Iterator[pa.Table]:
    parquet = pq.ParquetFile(file, pre_buffer=False)
    for group in range(parquet.num_row_groups):
        yield parquet.read_row_group(group, use_threads=False).replace_schema_metadata()


def _read_json_lines(file: pa.NativeFile, schema: pa.Schema) -> Iterator[pa.Table]:
    fields = [field for field in schema if _type_in_json(field.type)]
    in_json = pa.schema([(field.name, _type_in_json(field.type)) for field in fields])
    lines = io.BufferedReader(file, _BYTES_AT_ONCE)
    while some := list(islice(lines, _LINES_AT_ONCE)):
        table = pa.Table.from_pylist([json.loads(line) for line in some], in_json)
        yield table.cast(pa.schema(fields))


def _type_in_json(kind: pa.DataType) -> pa.DataType | None:
    """The type to parse such values as, or None if JSON does not give them back."""
    if pa.types.is_list(kind):
        item = _type_in_json(kind.value_type)
        return pa.list_(item) if item else None
    if pa.types.is_floating(kind):
        return pa.float64()
    is_text = kind in (pa.string(), pa.large_string())
    if is_text or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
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
