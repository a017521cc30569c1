"""Join a job's parts into one Parquet, JSON Lines or NumPy file, a row group at a time."""

import base64
import json
import math
import operator
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import JobError
from tokenmill.io.output.parquet import parquet_writer
from tokenmill.io.python_values import python_values


def write_parquet(tables: Iterable[pa.Table], file: IO[bytes], schema: pa.Schema) -> None:
    with parquet_writer(file, schema) as writer:
        for table in tables:
            writer.write_table(table.cast(schema))  # Parquet gives seconds back as milliseconds


def write_json_lines(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    for table in tables:
        for batch in table.to_batches(256):
            columns = [_json_values(column) for column in batch.columns]
            keys = [json.dumps(name, ensure_ascii=False) + ":" for name in batch.schema.names]
            lines = []
            for values in zip(*columns, strict=True):
                members = map(operator.add, keys, values)
                lines.append("{" + ",".join(members) + "}\n")
            file.write("".join(lines).encode())


def _json_values(column: pa.Array) -> Iterator[str] | list[str]:
    if pa.types.is_list(column.type) and column.type.value_type in (pa.float32(), pa.float16()):
        # Arrow prints floats ten times as fast as `json` does, and in their shortest form.
        numbers = column.cast(pa.list_(pa.float32()))
        if numbers.values.null_count == 0 and pc.all(pc.is_finite(numbers.values)).as_py():
            joined = pc.binary_join(numbers.cast(pa.list_(pa.string())), ",").to_pylist()
            return ["null" if row is None else f"[{row}]" for row in joined]
    return (
        json.dumps(_plain(value), ensure_ascii=False, default=str)
        for value in python_values(column)
    )


def _plain(value: Any) -> Any:
    """JSON has no NaN and no bytes."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_npy(
    tables: Iterable[pa.Table],
    file: IO[bytes],
    name: str,
    shape: tuple[int, int],
    dtype: str,
    fill: float | None,
) -> None:
    element = np.dtype(dtype)
    width = shape[1]
    header = {"descr": element.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for table in tables:
        column = table[name].combine_chunks()
        vectors = column.flatten().to_numpy().reshape(-1, width)
        if column.null_count:
            if fill is None:
                raise _needs_fill(table, name)
            filled = np.full((len(column), width), fill, element)
            filled[column.is_valid().to_pylist()] = vectors
            vectors = filled
        file.write(vectors.tobytes())


def _needs_fill(table: pa.Table, name: str) -> JobError:
    failed = table.select(["_file", "_row", "_error"]).filter(table[name].is_null())
    row = failed.slice(0, 1).to_pylist()[0]
    return JobError(
        f"Row {row['_row']} of {row['_file'] or 'the input'} failed ({row['_error']}), and a "
        ".npy file has no nulls; run again with --fill VALUE, which reuses all that was computed."
    ).quoting(row["_error"])
