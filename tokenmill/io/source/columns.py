"""Settle the column to compute on. One is chosen unasked only where no other could be meant."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from tokenmill.errors import RequestError
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.kinds import CONTENT_KINDS, kind_of_field
from tokenmill.io.source.pieces import format_of, read_pieces
from tokenmill.io.source.reading import TOOLS, UNREADABLE, Reading, folded, match_column

_FILES_PEEKED = 16
_NAMES_LISTED = 20
_NUMBER = re.compile(r"[-+\d\s.,:/%eE]*")  # or a date
_COLUMN_NAME = re.compile(r"[^\W\d][\w-]*( \w+)?|0")
_IDENTIFIER_NAME = re.compile(r"(.*[_ -])?(id|uid|uuid|guid)")


def settle_reading(files: Sequence[InputFile], reading: Reading) -> Reading:
    """Fill in the column and its type from the first files, and check that they have it."""
    for file in files[:_FILES_PEEKED]:
        table = _first_piece(file, reading)
        if not len(table):
            continue
        _refuse_unreadable(file, table)
        if reading.column is None and reading.template is None:
            reading = replace(reading, column=_choose_column(file, table, reading))
        check_columns(file, table.schema, reading)
        if reading.column and not reading.input_type:
            field = table.field(match_column(reading.column, table.column_names))
            if kind_of_field(field) in CONTENT_KINDS:
                reading = replace(reading, input_type=kind_of_field(field))
    if reading.column is None and reading.template is None:
        reading = replace(reading, column="text")
    return replace(reading, input_type=reading.input_type or "text")


def _first_piece(file: InputFile, reading: Reading) -> pa.Table:
    for table, _ in read_pieces(file, reading):
        return table
    return pa.table({})


def _refuse_unreadable(file: InputFile, table: pa.Table) -> None:
    first_error = table[UNREADABLE][0].as_py()
    own_columns = set(table.column_names) - {UNREADABLE, *dict(file.partition)}
    if first_error and not own_columns:
        raise RequestError(f"No row of {file.name} can be read; in the first, {first_error}.")


def _listing(names: Sequence[str]) -> str:
    shown = [repr(name[:40]) for name in names if name != UNREADABLE]
    if not shown:
        return "it has no other columns"
    if len(shown) > _NAMES_LISTED:
        shown[_NAMES_LISTED:] = ["..."]
    return f"its columns are {', '.join(shown)}"


def _choose_column(file: InputFile, table: pa.Table, reading: Reading) -> str:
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
            f"{file.name} has no column named text, and {_listing(table.column_names)}; "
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
            raise RequestError(f"{file.name} has no column {name!r}; {_listing(schema.names)}.")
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
