"""Read Parquet and Arrow. Their sizes mislead: one stored value may stand in thousands of rows."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenmill.io.source.formats.read_ahead import ReadAhead
from tokenmill.io.source.kinds import kind_of_type
from tokenmill.io.source.nested import struct_path
from tokenmill.io.source.reading import PIECE_BYTES, PIECE_ROWS, Reading

_ALL_BUFFERS = 128 << 20
_MOST_ROWS_DECODED = 128  # at once, before their real size is known


def read_table(table: pa.Table) -> Iterator[tuple[pa.Table, float]]:
    return _with_fractions(_resized([table], table.schema, PIECE_BYTES), len(table))


def read_arrow(raw: pa.NativeFile, reading: Reading) -> Iterator[pa.Table]:
    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    batches: Iterator[pa.RecordBatch]
    if is_file:
        reader = pa.ipc.open_file(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = pa.ipc.open_stream(raw)
        batches = _whole_stream(reader, raw)
    names = reader.schema.names
    used = {keys[0] for keys in _paths_in_use(reader.schema, reading)}
    indices = [index for index, name in enumerate(names) if name in used]
    selected = (_validated(batch.select(indices)) for batch in batches)
    schema = pa.schema([reader.schema[index] for index in indices])
    return _resized(_as_tables(selected), schema, reading.piece_bytes)


def _whole_stream(reader: pa.RecordBatchReader, raw: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    """Arrow ends without a word where a stream is cut between batches, or goes on in zeros."""
    end = raw.tell()
    for batch in reader:
        end = raw.tell()
        yield batch
    if raw.tell() == end:
        raise EOFError("it ends before its Arrow stream does")
    if raw.read(1):
        raise ValueError("more follows the end of its Arrow stream")


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow trusts a file's offsets, and a wrong one would crash the process."""
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # which spoils only its own row
                raise
    return batch


def _paths_in_use(schema: pa.Schema, reading: Reading) -> list[list[str]]:
    """Each is a column, and then any fields of structs inside it."""
    paths = [[name] for name in schema.names if reading.wants(name)]
    for name in reading.dotted_names:
        path = struct_path(name, schema)
        if path:
            paths.append(path.keys)
    # Arrow loses count of the rows of a table without columns.
    return paths or [[name] for name in schema.names[:1]]


def read_parquet(
    raw: pa.NativeFile, reading: Reading, row_groups: range | None
) -> Iterator[tuple[pa.Table, float]]:
    file = ReadAhead(raw, block_bytes=0)
    footer = pq.ParquetFile(file)
    if row_groups is None:
        row_groups = range(footer.num_row_groups)
    groups = [footer.metadata.row_group(index) for index in row_groups]
    columns = [".".join(keys) for keys in _paths_in_use(footer.schema_arrow, reading)]
    leaves = _count_leaves(footer.schema, columns)

    # Each column is streamed through a buffer of its own.
    buffer_bytes = min(reading.piece_bytes, _ALL_BUFFERS // max(1, leaves))
    if leaves == len(footer.schema):  # so whatever follows a column is wanted too
        file.block_bytes = buffer_bytes
    parquet = pq.ParquetFile(
        file,
        metadata=footer.metadata,
        buffer_size=buffer_bytes,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    rows = sum(group.num_rows for group in groups)
    stored_bytes = sum(group.total_byte_size for group in groups)
    batch_rows = min(PIECE_BYTES * rows // (stored_bytes + 1), _MOST_ROWS_DECODED)
    batches = parquet.iter_batches(max(1, batch_rows), row_groups, columns, use_threads=False)
    schema = parquet.read_row_groups([], columns, use_threads=False).schema
    pieces = _resized(_as_tables(_all_rows(batches, rows)), schema, reading.piece_bytes)
    return _with_fractions(pieces, rows)


def _count_leaves(schema: pq.ParquetSchema, columns: list[str]) -> int:
    """Parquet stores each field of a nested column as a column of its own."""
    prefixes = tuple(name + "." for name in columns)
    paths = [schema.column(index).path + "." for index in range(len(schema))]
    return len([path for path in paths if path.startswith(prefixes)])


def _all_rows(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Arrow ends without a word at some damaged pages."""
    found = 0
    for batch in batches:
        found += len(batch)
        yield batch
    if found != rows:
        raise ValueError(f"it holds {found:,} rows where its footer counts {rows:,}")


def _as_tables(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    return (pa.Table.from_batches([batch]) for batch in batches)


def _decoded_bytes(table: pa.Table) -> int:
    size = table.nbytes
    for field in table.schema:
        if pa.types.is_dictionary(field.type) and kind_of_type(field.type.value_type) == "text":
            for chunk in table[field.name].chunks:
                lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
                size += pc.sum(lengths, min_count=0).as_py() - chunk.dictionary.nbytes
    return size


def _resized(tables: Iterable[pa.Table], schema: pa.Schema, piece_bytes: int) -> Iterator[pa.Table]:
    """The same rows, in pieces."""
    held = [pa.Table.from_batches([], schema)]
    rows = 0
    size = 0.0
    for table in tables:
        row_bytes = _decoded_bytes(table) / max(1, len(table))
        step = int(min(PIECE_ROWS, piece_bytes / (row_bytes + 1) + 1))
        for start in range(0, len(table), step):
            if rows >= PIECE_ROWS or size >= piece_bytes:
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
