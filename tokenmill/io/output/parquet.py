"""How results are written as Parquet, and read back."""

import os
from collections.abc import Iterable
from contextlib import closing
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.io.location import Location
from tokenmill.system.overlap import overlapped

_BYTES_WORTH_A_SYNC = 4 << 20
_VALUES_WRITTEN_AT_ONCE = 1 << 16  # Arrow's default of 1,024 takes half as long again for vectors


def read_parquet(location: Location) -> pa.Table:
    with location.open() as file:
        table = pq.ParquetFile(file, pre_buffer=False).read(use_threads=False)
    return table.replace_schema_metadata()


def parquet_writer(file: Any, schema: pa.Schema) -> pq.ParquetWriter:
    """Vectors neither repeat nor compress, and trying costs more than all the rest of writing."""
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    # A value is copied several times to find a minimum and a maximum, and a text can be huge.
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    short = [name for name in flat if schema.field(name).type not in texts]
    return pq.ParquetWriter(
        file,
        schema,
        compression=dict.fromkeys(flat, "snappy") or "none",
        use_dictionary=["_file", "_error"],
        write_statistics=[*short, "_file", "_error"],
        write_batch_size=_VALUES_WRITTEN_AT_ONCE,
    )


def write_tables(
    writer: pq.ParquetWriter, tables: Iterable[pa.Table], synced: IO[bytes] | None, overlap: bool
) -> None:
    """The disk takes each large table of `synced` while the next is made, so commits wait less."""

    def write(table: pa.Table) -> int:
        writer.write_table(table)
        return int(table.nbytes)

    def sync(size: int) -> None:
        if synced and size > _BYTES_WORTH_A_SYNC:
            os.fsync(synced.fileno())

    with closing(overlapped(write, tables, threads=1 if overlap else 0)) as sizes:
        for _ in overlapped(sync, sizes, threads=1):
            pass
