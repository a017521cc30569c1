"""Choose the column to compute on, get its values, and give kept columns one schema."""

import json
import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import RequestError, RowError
from tokenmill.io.inputs import InputFile, kind_of
from tokenmill.io.readers import read_pieces
from tokenmill.io.reading import UNREADABLE, Reading, kind_of_column, match_column
from tokenmill.io.records import as_text

BYTES_PER_TOKEN = 4  # a guess, good enough to size shards
_FILES_PEEKED = 16
_NUMBER = re.compile(r"[-+\d\s.,:/%eE]*")


def names_of(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if name != UNREADABLE]


def settle_reading(files: Sequence[InputFile], reading: Reading) -> Reading:
    """Fill in the column and its type from the first files, and check that they have it."""
    for file in files[:_FILES_PEEKED]:
        table = next(read_pieces(file, reading), (pa.table({}),))[0]
        if len(table) and reading.column is None and reading.template is None:
            reading = replace(reading, column=_choose_column(file, table, reading))
            table = next(read_pieces(file, reading))[0]
        if len(table):
            check_columns(file, table.schema, reading)
            kind = kind_of_column(table[reading.column].type) if reading.column else "text"
            reading = replace(
                reading, input_type=reading.input_type or (None if kind == "empty" else kind)
            )
    column = reading.column or (None if reading.template else "text")
    return replace(reading, column=column, input_type=reading.input_type or "text")


def _listing(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:20])
    return (
        f"its columns are {shown}{', ...' * (len(names) > 20)}"
        if names
        else "it has no readable rows"
    )


def _choose_column(file: InputFile, table: pa.Table, reading: Reading) -> str:
    names, is_csv = names_of(table.schema), kind_of(file.name)[0] == "csv"
    if match_column("text", names):
        return "text"
    taken = {match_column(name, names) for name in reading.needed}
    usable = [
        n for n in names if n not in taken and kind_of_column(table[n].type) not in (None, "empty")
    ]
    if len(usable) > 1 and is_csv and reading.input_type != "ids":
        usable = [
            n
            for n in usable
            if not all(_NUMBER.fullmatch(cell or "") for cell in table[n].to_pylist())
        ]
    if len(usable) > 1:  # as datasets that are stored with their token ids
        usable = [
            n
            for n in usable
            if (kind_of_column(table[n].type) == "ids") == (reading.input_type == "ids")
        ] or usable
    # A first row that reads like data must not be lost as a header.
    doubtful = (
        is_csv
        and reading.header
        and not all(re.fullmatch(r"[^\W\d][\w-]*( \w+)?|0", n) for n in names)
    )
    if len(usable) != 1 or doubtful:
        mend = (
            "--column, or --no-header if the first row is data"
            if is_csv and reading.header
            else "--column"
        )
        raise RequestError(
            f"{file.name} has no column named text, and {_listing(names)}; choose one with {mend}."
        )
    return usable[0]


def check_columns(file: InputFile, schema: pa.Schema, reading: Reading) -> None:
    names = names_of(schema)
    for name in reading.needed:
        if name not in names:
            raise RequestError(f"{file.name} has no column {name!r}; {_listing(names)}.")
    if reading.column:
        type = schema.field(reading.column).type
        kind = kind_of_column(type)
        if kind is None or (
            reading.input_type and kind not in (reading.input_type, "text", "empty")
        ):
            wanted = reading.input_type or "text, token ids or chat messages"
            raise RequestError(
                f"The column {reading.column!r} of {file.name} holds {type}, not {wanted}."
            )


def row_values(table: pa.Table, reading: Reading) -> list[Any]:
    """What to compute on, for each row; a RowError for one that could not be read."""
    if reading.template is None:
        values = column_values(table, reading.column)
        if reading.input_type == "chat":
            values = [parse_chat(value) if isinstance(value, str) else value for value in values]
    else:
        parts = list(string.Formatter().parse(reading.template))
        rows = zip(*(column_values(table, name) for _, name, _, _ in parts), strict=True)
        values = [
            "".join(
                part[0] + (as_text(cell) or "") for part, cell in zip(parts, cells, strict=True)
            )
            if any(cell is not None for cell in cells)
            else None
            for cells in rows
        ]
    errors = table[UNREADABLE]
    if errors.null_count < len(table):
        return [
            RowError(error) if error else value
            for value, error in zip(values, errors.to_pylist(), strict=True)
        ]
    return values


def column_values(table: pa.Table, name: str | None) -> list[Any]:
    return list(table[name].to_pylist()) if name in table.column_names else [None] * len(table)


def parse_chat(text: str) -> Any:
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError):
        messages = None
    valid = isinstance(messages, list) and messages and isinstance(messages[0], dict)
    return messages if valid else RowError("the value is not a list of chat messages")


def estimate_tokens(table: pa.Table, reading: Reading) -> np.ndarray:
    tokens = np.zeros(len(table), np.int64)
    for name in {*reading.content_columns, reading.second_column} & set(table.column_names):
        column, kind = table[name], kind_of_column(table[name].type)
        if kind == "text":
            tokens += pc.binary_length(column).fill_null(0).to_numpy() // BYTES_PER_TOKEN
        elif kind == "ids":
            tokens += pc.list_value_length(column).fill_null(0).to_numpy()
        else:
            tokens += column.nbytes // BYTES_PER_TOKEN // max(1, len(table))
    return tokens


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column of every schema. One whose types have nothing in common becomes text."""
    types: dict[str, pa.DataType] = {}
    for schema in schemas:
        for field in schema:
            if field.name != UNREADABLE:
                types[field.name] = common_type(types.get(field.name, field.type), field.type)
    return pa.schema(types)


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if a == b:
        return a
    try:
        return (
            pa.unify_schemas([pa.schema({"": a}), pa.schema({"": b})], promote_options="permissive")
            .field(0)
            .type
        )
    except pa.ArrowException:
        return pa.large_string() if pa.large_string() in (a, b) else pa.string()


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = []
    for field in schema:
        column = (
            table[field.name]
            if field.name in table.column_names
            else pa.nulls(len(table), field.type)
        )
        if column.type != field.type:
            if kind_of_column(field.type) == "text" and kind_of_column(column.type) != "text":
                column = pa.array(map(as_text, column.to_pylist()), field.type)
            elif pa.types.is_nested(field.type):  # a cast cannot add or reorder a struct's fields
                column = pa.array(column.to_pylist(), field.type)
            else:
                column = column.cast(field.type)
        columns.append(column)
    # The extra column keeps the count of rows when none is kept.
    return pa.Table.from_arrays([*columns, pa.nulls(len(table))], [*schema.names, UNREADABLE])
