"""Read any corpus file as a stream of pieces: Arrow tables of a few megabytes."""

import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import RequestError, TokenmillError
from tokenmill.io.source.formats import columnar, delimited, json_values, plain_text
from tokenmill.io.source.formats.decoding import ZstdError, open_text
from tokenmill.io.source.formats.read_ahead import ReadAhead
from tokenmill.io.source.inputs import InputFile, kind_of
from tokenmill.io.source.loose_rows import as_text, table_of_columns
from tokenmill.io.source.nested import struct_path, values_inside
from tokenmill.io.source.reading import UNREADABLE, AmbiguousError, Reading, match_column
from tokenmill.io.source.schemas import marked_if_extreme
from tokenmill.options import TEXT_FORMATS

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
    except AmbiguousError as error:
        raise AmbiguousError(f"Cannot read {file.name}: {error}.") from None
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
        for number, (table, fraction) in enumerate(_untidy_pieces(file, reading, row_groups)):
            if number == 0:
                _refuse_unreadable(file, table)
            table = tidied(_with_partition(table, file), reading)
            if file.location and reading.keep is not None:
                table = _wanted_columns(table, reading)
            yield table, fraction


def _untidy_pieces(
    file: InputFile, reading: Reading, row_groups: range | None
) -> Iterator[tuple[pa.Table, float]]:
    if file.location is None:
        yield from columnar.read_table(file.table)
        return
    format = format_of(file, reading)
    _, compression = kind_of(file.name)
    with file.location.open() as raw:
        if raw.size() == 0 and (compression or format not in TEXT_FORMATS):
            raise EOFError(f"it is empty, which no {compression or format} file is")
        if format == "parquet":
            yield from columnar.read_parquet(raw, reading, row_groups)
            return
        stream = pa.PythonFile(ReadAhead(raw, reading.piece_bytes), mode="r")
        if format == "arrow":
            tables = columnar.read_arrow(stream, reading)
        else:
            tables = _read_text_format(stream, file.name, format, reading)
        for table in tables:
            yield table, min(1.0, raw.tell() / max(1, file.size))


def _read_text_format(
    stream: pa.NativeFile, name: str, format: str | None, reading: Reading
) -> Iterator[pa.Table]:
    if format == "text":
        text = open_text(stream, name, format, reading)
        return plain_text.read_text(text, reading.unit_of(name), reading)
    if format in ("csv", "tsv"):
        text = open_text(stream, name, format, reading)
        return delimited.read_delimited(text, reading, tabs=format == "tsv")
    return json_values.read_json(open_text(stream, name, "json", reading), reading)


def _refuse_unreadable(file: InputFile, table: pa.Table) -> None:
    if table.column_names == [UNREADABLE] and len(table) and not table[UNREADABLE].null_count:
        first_error = table[UNREADABLE][0].as_py()
        raise RequestError(f"No row of {file.name} can be read; in the first, {first_error}.")


def _wanted_columns(table: pa.Table, reading: Reading) -> pa.Table:
    """Without those that were read only for a field inside them."""
    unwanted = [name for name in table.column_names if not reading.wants(name)]
    return table.drop_columns([name for name in unwanted if name != UNREADABLE])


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
    if not is_checked:
        table = _with_nested_fields(table, reading)
    errors = table[UNREADABLE]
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
        tidy_field = pa.field(name, column.type, metadata=field.metadata)
        fields.append(marked_if_extreme(tidy_field, column))
        columns.append(column)
    fields.append(pa.field(UNREADABLE, pa.string()))
    schema = pa.schema(fields, table.schema.metadata)
    return pa.table([*columns, errors], schema=schema)


def _with_nested_fields(table: pa.Table, reading: Reading) -> pa.Table:
    """An Arrow file's table without its metadata, and with the fields in use and UNREADABLE."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    errors: list[str | None] = [None] * len(table)
    loose_columns = {}
    for name in reading.dotted_names:
        path = struct_path(name, table.schema)
        if path is None or match_column(name, table.column_names):
            continue
        column = table[path.keys[0]]
        for key in path.keys[1:]:
            column = pc.struct_field(column, [key])
        if not path.rest:
            columns[name] = column
            continue
        values = values_inside(_as_python(column), path.rest, errors)
        if values is not None:
            loose_columns[name] = values
    result = table_of_columns(loose_columns, errors, reading)
    fields = [pa.field(name, column.type) for name, column in columns.items()]
    schema = pa.schema([*fields, *result.schema])
    return pa.table([*columns.values(), *result.columns], schema=schema)


def _as_python(column: pa.ChunkedArray) -> list[Any]:
    column = _plain(column)
    if column.type in _STRINGS:  # which may not be UTF-8
        column = column.cast(pa.large_binary())
    return column.to_pylist(maps_as_pydicts="lossy")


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
