"""Choose the column to compute on where no other could be meant, and check that files have it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from tokenmill.errors import RequestError
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.kinds import CONTENT_KINDS, kind_of_field
from tokenmill.io.source.pieces import format_of, read_pieces
from tokenmill.io.source.reading import TOOLS, UNREADABLE, Reading, folded, match_column
from tokenmill.io.source.schemas import unify

_NAMES_LISTED = 20
_NUMBER = re.compile(r"[-+\d\s.,:/%eE]*")  # or a date
_COLUMN_NAME = re.compile(r"[^\W\d][\w-]*( \w+)?|0")
_IDENTIFIER_NAME = re.compile(r"(.*[_ -])?(id|uid|uuid|guid)")


def with_unused_columns(file: InputFile, schema: pa.Schema, reading: Reading) -> pa.Schema:
    """For a message: the schema, and the columns that --keep spared the reader."""
    if reading.keep is not None:
        with suppress(RequestError):
            for table, _ in read_pieces(file, replace(reading, keep=None, is_peek=True)):
                return unify([table.schema, schema])
    return schema


def _nested_names(fields: pa.Schema | pa.StructType) -> Iterator[str]:
    for field in fields:
        if pa.types.is_struct(field.type):
            for name in (*field.type.names, *_nested_names(field.type)):
                yield f"{field.name}.{name}"


def _listing(schema: pa.Schema) -> str:
    names = dict.fromkeys([*schema.names, *_nested_names(schema)])
    shown = [repr(name[:40]) for name in names if name != UNREADABLE]
    if not shown:
        return "it has no other columns"
    if len(shown) > _NAMES_LISTED:
        shown[_NAMES_LISTED:] = ["..."]
    return f"its columns are {', '.join(shown)}"


def choose_column(file: InputFile, table: pa.Table, reading: Reading) -> str:
    if match_column("text", table.column_names):
        return "text"
    is_csv = format_of(file, reading) in ("csv", "tsv")
    taken = [UNREADABLE, *reading.needed, *dict(file.partition)]
    kinds = {field.name: kind_of_field(field) for field in table.schema if field.name not in taken}
    names = _candidates(table, kinds, reading.input_type)
    if is_csv and len(names) > 1 and reading.input_type != "ids":
        names = [name for name in names if not _holds_numbers(table[name])]

    mend = "--column"
    header_is_doubtful = False
    if is_csv and reading.header:
        mend = "--column, or --no-header if the first row is data"
        # A first row that reads like data must not be lost as a header.
        telling_names = [name for name in kinds if name in names or len(name) > 1]
        header_is_doubtful = not all(map(_COLUMN_NAME.fullmatch, telling_names))
    if len(names) != 1 or kinds[names[0]] not in CONTENT_KINDS or header_is_doubtful:
        raise RequestError(
            f"{file.name} has no column named text, and {_listing(table.schema)}; "
            f"choose one with {mend}."
        )
    return names[0]


def _candidates(table: pa.Table, kinds: dict[str, str], input_type: str | None) -> list[str]:
    """The columns that could be meant. A nested one cannot be read, but may hold the content."""
    wanted = [*CONTENT_KINDS, "nested"]
    if input_type:
        wanted = [input_type] if input_type in kinds.values() else ["text"]
    may_be_chat = input_type == "chat" or "chat" in kinds.values()
    names = []
    for name, kind in kinds.items():
        if may_be_chat and folded(name) == TOOLS:
            continue
        if kind == "text" and _is_identifier(name, table[name]):
            continue
        if kind in wanted:
            names.append(name)
    return names


def _is_identifier(name: str, column: pa.ChunkedArray) -> bool:
    """The name is not enough: `id` is also the code of a language."""
    if not _IDENTIFIER_NAME.fullmatch(folded(name)):
        return False
    return all(len(cell.split()) <= 1 for cell in column.drop_null().to_pylist())


def _holds_numbers(column: pa.ChunkedArray) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in column.drop_null().to_pylist())


def check_columns(file: InputFile, schema: pa.Schema, reading: Reading) -> None:
    for name in reading.needed:
        if match_column(name, schema.names) is None:
            listing = _listing(with_unused_columns(file, schema, reading))
            raise RequestError(f"{file.name} has no column {name!r}; {listing}.")
    if reading.column is None:
        return
    field = schema.field(match_column(reading.column, schema.names))
    kind = kind_of_field(field)
    # Text is always acceptable, since it may spell out ids or a chat.
    accepted = ["text", "empty"]
    accepted += [reading.input_type] if reading.input_type else list(CONTENT_KINDS)
    is_json_text = field.type == pa.string() and reading.input_type is not None
    if kind not in accepted and not is_json_text:
        held = "other JSON values" if field.type == pa.string() else field.type
        wanted = reading.input_type or "text, token ids or chat messages"
        raise RequestError(
            f"The column {reading.column!r} of {file.name} holds {held}, not {wanted}."
        )
