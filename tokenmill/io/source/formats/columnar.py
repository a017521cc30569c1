"""Read Parquet and Arrow. Their sizes mislead: one stored value may stand in thousands of rows."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenmill.io.source.kinds import kind_of_type
from tokenmill.io.source.reading import PIECE_BYTES, PIECE_ROWS

_LARGEST_ROW_GROUP = 16 << 20  # as stored
_LARGEST_DECODED_ROW_GROUP = 64 << 20
_MANY_ROW_GROUPS = 256
_TINY_ROW_GROUP = 1 << 18
_MOST_ROWS_DECODED = 128  # at once, before their real size is known


def read_table(table: pa.Table) -> Iterator[tuple[pa.Table, float]]:
    return _with_fractions(_resized([table], table.schema), len(table))


def read_arrow(raw: pa.NativeFile) -> Iterator[pa.Table]:
    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    if is_file:
        reader = pa.ipc.open_file(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = pa.ipc.open_stream(raw)
        batches = iter(reader)
    return _resized(_as_tables(batches), reader.schema)


def read_parquet(raw: pa.NativeFile, row_groups: range | None) -> Iterator[tuple[pa.Table, float]]:
    parquet = pq.ParquetFile(raw, buffer_size=PIECE_BYTES, pre_buffer=False)
    if row_groups is None:
        row_groups = range(parquet.num_row_groups)
    groups = [parquet.metadata.row_group(index) for index in row_groups]
    rows = sum(group.num_rows for group in groups)
    stored_bytes = sum(group.total_byte_size for group in groups)
    batch_rows = min(PIECE_BYTES * rows // (stored_bytes + 1), _MOST_ROWS_DECODED)
    batches = parquet.iter_batches(max(1, batch_rows), row_groups, use_threads=False)
    return _with_fractions(_resized(_as_tables(batches), parquet.schema_arrow), rows)


def has_small_row_groups(raw: pa.NativeFile) -> bool:
    parquet = pq.ParquetFile(raw)
    sizes = _row_group_bytes(parquet)
    if not sizes or max(sizes) > _LARGEST_ROW_GROUP:
        return False
    # Many groups of a few rows would make the plan, and each read of the footer, large.
    if len(sizes) >= _MANY_ROW_GROUPS and sum(sizes) <= len(sizes) * _TINY_ROW_GROUP:
        return False
    return all(_stays_small(parquet, index) for index in range(len(sizes)))


def _stays_small(parquet: pq.ParquetFile, row_group: int) -> bool:
    size = 0
    batches = parquet.iter_batches(_MOST_ROWS_DECODED, [row_group], use_threads=False)
    for table in _as_tables(batches):
        size += _decoded_bytes(table)
        if size > _LARGEST_DECODED_ROW_GROUP:
            return False
    return True


def read_row_groups(raw: pa.NativeFile, first: int) -> Iterator[pa.Table]:
    parquet = pq.ParquetFile(raw)
    for index in range(first, parquet.num_row_groups):
        yield parquet.read_row_group(index, use_threads=False)


def _as_tables(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    return (pa.Table.from_batches([batch]) for batch in batches)


def _row_group_bytes(parquet: pq.ParquetFile) -> list[int]:
    metadata = parquet.metadata
    return [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]


def _decoded_bytes(table: pa.Table) -> int:
    size = table.nbytes
    for field in table.schema:
        if pa.types.is_dictionary(field.type) and kind_of_type(field.type.value_type) == "text":
            for chunk in table[field.name].chunks:
                lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
                size += pc.sum(lengths, min_count=0).as_py() - chunk.dictionary.nbytes
    return size


def _resized(tables: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
    """The same rows, in pieces."""
    held = [pa.Table.from_batches([], schema)]
    rows = 0
    size = 0.0
    for table in tables:
        row_bytes = _decoded_bytes(table) / max(1, len(table))
        step = int(min(PIECE_ROWS, PIECE_BYTES / (row_bytes + 1) + 1))
        for start in range(0, len(table), step):
            if rows >= PIECE_ROWS or size >= PIECE_BYTES:
                yield pa.concat_tables(held)
                held = []
                rows = 0
                size = 0
            held.append(table.slice(start, step))
            rows += len(held[-1])
            size += len(held[-1]) * row_bytes
    yield pa.concat_tables(held)


def _with_fractions(tables: Iterable[pa.Table], rows: int) -> Iterator[tuple[pa.Table, float]]:
    done = 0
    for table in tables:
        done += len(table)
        yield table, done / max(1, rows)
