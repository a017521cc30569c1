"""Read any corpus file as a stream of pieces: Arrow tables of a few megabytes."""

import lzma
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import RequestError, TokenmillError
from tokenmill.io.source.formats import columnar, delimited, json_values, plain_text
from tokenmill.io.source.formats.decoding import ZstdError, open_text
from tokenmill.io.source.inputs import InputFile, kind_of
from tokenmill.io.source.loose_rows import as_text
from tokenmill.io.source.reading import UNREADABLE, Reading, match_column
from tokenmill.io.source.schemas import marked_if_extreme
from tokenmill.options import TEXT_FORMATS

_SMALL_FILE = 1 << 18
_PLAIN_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_STRINGS = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary())
_READ_ERRORS = (
    pa.ArrowException,
    OSError,
    ValueError,
    EOFError,
    lzma.LZMAError,
    ZstdError,
    RecursionError,  # from a value that was just shallow enough to parse
)


def format_of(file: InputFile, reading: Reading) -> str | None:
    """None for rows in memory. A file that nothing names is taken for text, and checked."""
    if file.location is None:
        return None
    named_format, _ = kind_of(file.name)
    return reading.format or named_format or "text"


@contextmanager
def reading_errors(file: InputFile) -> Iterator[None]:
    try:
        yield
    except TokenmillError:
        raise
    except UnicodeError as error:
        raise RequestError(
            f"Cannot read {file.name}: {error}; give its encoding with --encoding."
        ) from None
    except _READ_ERRORS as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or repr(error)
        raise RequestError(f"Cannot read {file.name}: {reason}.") from None


def read_pieces(
    file: InputFile, reading: Reading, row_groups: range | None = None
) -> Iterator[tuple[pa.Table, float]]:
    """Each piece, with the fraction that has been read so far.

    Of a Parquet file, `row_groups` reads only those, and the fraction is then of them.
    """
    with reading_errors(file):
        for table, fraction in _untidy_pieces(file, reading, row_groups):
            yield tidied(_with_partition(table, file), reading), fraction


def _untidy_pieces(
    file: InputFile, reading: Reading, row_groups: range | None
) -> Iterator[tuple[pa.Table, float]]:
    if file.location is None:
        yield from columnar.read_table(file.table)
        return
    format = format_of(file, reading)
    with file.location.open() as raw:
        if format == "parquet":
            yield from columnar.read_parquet(raw, row_groups)
            return
        if format == "arrow":
            tables = columnar.read_arrow(raw)
        elif format == "text":
            tables = plain_text.read_text(open_text(raw, file.name, format, reading), reading)
        elif format in ("csv", "tsv"):
            text = open_text(raw, file.name, format, reading)
            tables = delimited.read_delimited(text, reading, tabs=format == "tsv")
        else:
            tables = json_values.read_json(open_text(raw, file.name, "json", reading), reading)
        for table in tables:
            fraction = 1.0 if raw.closed else raw.tell() / max(1, file.size)
            yield table, fraction


def is_small(file: InputFile, reading: Reading) -> bool:
    """Whether the file is cheap to read whole, again for each shard that covers it."""
    _, compression = kind_of(file.name)
    if compression or format_of(file, reading) not in TEXT_FORMATS:
        return False  # its size on disk says little
    return file.size <= _SMALL_FILE


def has_small_row_groups(file: InputFile, reading: Reading) -> bool:
    """Whether the file is Parquet, and each row group can serve as a piece."""
    if file.location is None or format_of(file, reading) != "parquet":
        return False
    with reading_errors(file), file.location.open() as raw:
        return columnar.has_small_row_groups(raw)


def read_row_groups(file: InputFile, reading: Reading, first: int = 0) -> Iterator[pa.Table]:
    assert file.location
    with reading_errors(file), file.location.open() as raw:
        for table in columnar.read_row_groups(raw, first):
            yield tidied(_with_partition(table, file), reading)


def _with_partition(table: pa.Table, file: InputFile) -> pa.Table:
    for name, value in file.partition:
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
    return table


def tidied(table: pa.Table, reading: Reading) -> pa.Table:
    """Plain column types, the needed columns under their agreed names, and UNREADABLE."""
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError("two of its columns have the same name")
    # Arrow does not check the strings of a file. Loose rows come checked, with their errors.
    is_checked = UNREADABLE in table.column_names
    errors = table[UNREADABLE] if is_checked else pa.nulls(len(table), pa.string())
    agreed_names = {match_column(name, table.column_names): name for name in reading.needed}
    fields = []
    columns = []
    for field, column in zip(table.schema, table.columns, strict=True):
        if field.name == UNREADABLE:
            continue
        name = agreed_names.get(field.name, field.name)
        column = _plain(column)
        is_text = column.type in _STRINGS and not is_checked
        if is_text or (column.type in _BYTES and reading.computes_on(name)):
            column, invalid = _as_unicode(column)
            if invalid and reading.uses(name):
                reason = f"the column {name!r} is not valid UTF-8"
                errors = pc.if_else(pa.array(invalid), reason, errors)
        metadata = field.metadata if is_checked else None
        fields.append(marked_if_extreme(pa.field(name, column.type, metadata=metadata), column))
        columns.append(column)
    fields.append(pa.field(UNREADABLE, pa.string()))
    schema = pa.schema(fields, table.schema.metadata if is_checked else None)
    return pa.table([*columns, errors], schema=schema)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type in _PLAIN_TYPES:
        column = column.cast(_PLAIN_TYPES[column.type])
    return column


def _as_unicode(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, list[bool]]:
    """The column as text and, if any row is not UTF-8, which."""
    try:
        column.validate(full=True)
        if column.type in _STRINGS:
            return column, []
        return column.cast(pa.large_string()), []
    except pa.ArrowInvalid:
        cells = column.cast(pa.large_binary()).to_pylist()
    texts = [as_text(cell) for cell in cells]
    invalid = [
        text is not None and text.encode() != cell for text, cell in zip(texts, cells, strict=True)
    ]
    return pa.chunked_array([texts], pa.large_string()), invalid
