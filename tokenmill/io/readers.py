"""Read any corpus file as a stream of pieces: Arrow tables of a few megabytes."""

import io
import lzma
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.errors import RequestError, TokenmillError
from tokenmill.io import text_formats
from tokenmill.io.inputs import InputFile, kind_of
from tokenmill.io.reading import PIECE_BYTES, PIECE_ROWS, UNREADABLE, Reading, match_column
from tokenmill.io.records import NOT_UTF8

_SMALL_FILE = 1 << 18
_LARGEST_ROW_GROUP = 16 << 20
_PLAIN_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


@contextmanager
def reading_errors(file: InputFile) -> Iterator[None]:
    try:
        yield
    except TokenmillError:
        raise
    except (pa.ArrowException, OSError, ValueError, EOFError, lzma.LZMAError) as error:
        reason = (
            str(error).strip().splitlines()[0].rstrip(".") if str(error).strip() else repr(error)
        )
        raise RequestError(f"Cannot read {file.name}: {reason}.") from None


def read_pieces(file: InputFile, reading: Reading) -> Iterator[tuple[pa.Table, float]]:
    """Each piece, with the share of the file that has been read so far."""
    with reading_errors(file):
        if file.location is None:
            assert file.table is not None
            done = 0
            for table in _resized([file.table], file.table.schema):
                done += len(table)
                yield tidied(table, reading), done / max(1, len(file.table))
            return
        with file.location.open() as raw:
            format, compression = kind_of(file.name)
            if format == "parquet":
                parquet = pq.ParquetFile(raw, buffer_size=PIECE_BYTES, pre_buffer=False)
                rows, done = max(1, parquet.metadata.num_rows), 0
                batches = parquet.iter_batches(_batch_rows(parquet.metadata), use_threads=False)
                for table in _resized(map(pa.table, batches), parquet.schema_arrow):
                    done += len(table)
                    yield tidied(table, reading), done / rows
                return
            tables = (
                _read_arrow(raw)
                if format == "arrow"
                else _read_lines(raw, file.name, format, compression, reading)
            )
            for table in tables:
                yield tidied(table, reading), 1.0 if raw.closed else raw.tell() / max(1, file.size)


def is_small(file: InputFile, reading: Reading) -> bool:
    """Whether the file is cheap to read whole, again for each shard that covers it."""
    format, compression = kind_of(file.name)
    return format != "parquet" and file.size <= _SMALL_FILE and not compression


def has_small_row_groups(file: InputFile, reading: Reading) -> bool:
    """Whether the file is Parquet, and each row group can serve as a piece."""
    if file.location is None or kind_of(file.name)[0] != "parquet":
        return False
    with reading_errors(file), file.location.open() as raw:
        sizes = row_group_bytes(pq.read_metadata(raw))
    if not sizes or max(sizes) > _LARGEST_ROW_GROUP:
        return False
    # Many groups of a few rows would make the plan, and each read of the footer, large.
    return len(sizes) < 256 or sum(sizes) > len(sizes) * _SMALL_FILE


def read_row_groups(file: InputFile, reading: Reading, first: int = 0) -> Iterator[pa.Table]:
    assert file.location
    with reading_errors(file), file.location.open() as raw:
        parquet = pq.ParquetFile(raw)
        for index in range(first, parquet.num_row_groups):
            yield tidied(parquet.read_row_group(index, use_threads=False), reading)


def row_group_bytes(metadata: pq.FileMetaData) -> list[int]:
    return [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]


def _batch_rows(metadata: pq.FileMetaData) -> int:
    return int(
        min(max(1, PIECE_BYTES * metadata.num_rows // (sum(row_group_bytes(metadata)) + 1)), 1024)
    )


def _resized(tables: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
    held, rows, size = [schema.empty_table()], 0, 0
    for table in tables:
        step = min(PIECE_ROWS, max(1, PIECE_BYTES * len(table) // (table.nbytes + 1)))
        for start in range(0, len(table), step):
            if rows >= PIECE_ROWS or size >= PIECE_BYTES:
                yield pa.concat_tables(held)
                held, rows, size = [], 0, 0
            held.append(table.slice(start, step))
            rows, size = rows + len(held[-1]), size + held[-1].nbytes
    yield pa.concat_tables(held)


def _read_arrow(raw: pa.NativeFile) -> Iterator[pa.Table]:
    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    reader = pa.ipc.open_file(raw) if is_file else pa.ipc.open_stream(raw)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    return _resized(map(pa.table, batches), reader.schema)


def _read_lines(
    raw: Any, name: str, format: str | None, compression: str | None, reading: Reading
) -> Iterator[pa.Table]:
    if compression:
        raw = (
            lzma.LZMAFile(raw)  # noqa: SIM115
            if compression == "xz"
            else pa.CompressedInputStream(raw, compression)
        )
    stream = io.BufferedReader(raw, 1 << 16)
    head = stream.peek(4096)[:4096]
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or head.count(0) > max(8, len(head) // 4):
        raise ValueError("it is UTF-16 or binary; save it as UTF-8")
    if format is None and b"\0" in head:
        raise ValueError(
            "it is not text, and its name gives no other format; end the name in .parquet or .arrow"
        )
    verbatim = reading.verbatim and format in ("text", None)
    newline = "" if format == "csv" else "\n" if verbatim else None
    text = io.TextIOWrapper(
        stream, "utf-8" if verbatim else "utf-8-sig", "surrogateescape", newline
    )
    if format == "csv":
        return text_formats.read_csv(text, reading, tabs=".tsv" in name.lower())
    return (text_formats.read_json_lines if format == "jsonl" else text_formats.read_text)(
        text, reading
    )


def tidied(table: pa.Table, reading: Reading) -> pa.Table:
    """Plain column types, the needed columns under their agreed names, and UNREADABLE."""
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError("two of its columns have the same name")
    renamed = {match_column(name, table.column_names): name for name in reading.needed}
    columns = {renamed.get(name, name): table[name] for name in table.column_names}
    errors = columns.pop(UNREADABLE, None)
    for name, column in columns.items():
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        column = column.cast(_PLAIN_TYPES[column.type]) if column.type in _PLAIN_TYPES else column
        if errors is None or name in reading.needed:
            column, invalid = _as_unicode(column, name in reading.content_columns)
            if invalid and name in reading.needed:
                errors = pa.array([NOT_UTF8 if bad else None for bad in invalid], pa.string())
        columns[name] = column
    return pa.table(
        columns | {UNREADABLE: pa.nulls(len(table), pa.string()) if errors is None else errors}
    )


def _as_unicode(column: pa.ChunkedArray, bytes_too: bool) -> tuple[pa.ChunkedArray, list[bool]]:
    """Parquet and Arrow files do not guarantee that their strings are UTF-8."""
    if column.type not in (
        pa.string(),
        pa.large_string(),
        *((pa.binary(), pa.large_binary()) if bytes_too else ()),
    ):
        return column, []
    try:
        column.validate(full=True)
        return column.cast(pa.large_string()) if column.type in (
            pa.binary(),
            pa.large_binary(),
        ) else column, []
    except pa.ArrowInvalid:
        raw = column.cast(pa.large_binary()).to_pylist()
        texts = [value if value is None else value.decode(errors="replace") for value in raw]
        invalid = [
            text is not None and text.encode() != value
            for text, value in zip(texts, raw, strict=True)
        ]
        return pa.chunked_array([texts], pa.large_string()), invalid
