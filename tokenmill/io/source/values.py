"""Get the values that a job computes on out of a table."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.errors import RowError
from tokenmill.io.source.kinds import is_list, kind_of_type, kind_of_value
from tokenmill.io.source.reading import TOOLS, UNREADABLE, Reading, match_column
from tokenmill.io.source.schemas import as_texts

BYTES_PER_TOKEN = 4  # a guess, good enough to size shards


def row_values(table: pa.Table, reading: Reading) -> list[Any]:
    """What to compute on, for each row; a RowError for one that could not be read."""
    if reading.template is not None:
        values: list[Any] = _filled_templates(table, reading).to_pylist()
    elif reading.input_type == "chat":
        messages = _json_values(table, reading.column)
        tools = _json_values(table, match_column(TOOLS, table.column_names))
        values = list(map(as_chat, messages, tools))
    else:
        values = column_values(table, reading.column)
    for row, error in row_errors(table).items():
        values[row] = error
    return values


def row_texts(table: pa.Table, reading: Reading) -> pa.ChunkedArray | None:
    """As `row_values` without its errors, if the values are texts."""
    if reading.template is not None:
        return _filled_templates(table, reading)
    if reading.input_type == "chat":
        return None
    return column_texts(table, reading.column)


def row_errors(table: pa.Table) -> dict[int, RowError]:
    """Of the rows that could not be read."""
    errors = table[UNREADABLE]
    if errors.null_count == len(table):
        return {}
    return {row: RowError(error) for row, error in enumerate(errors.to_pylist()) if error}


def column_texts(table: pa.Table, name: str | None) -> pa.ChunkedArray | None:
    """None if the column holds anything but texts and nulls."""
    if name not in table.column_names:
        return pa.chunked_array([pa.nulls(len(table), pa.large_string())])
    if table[name].type not in (pa.string(), pa.large_string(), pa.null()):
        return None
    return table[name].cast(pa.large_string())


def column_values(table: pa.Table, name: str | None) -> list[Any]:
    return table[name].to_pylist() if name in table.column_names else [None] * len(table)


def _filled_templates(table: pa.Table, reading: Reading) -> pa.ChunkedArray:
    """A null stands for no text, and a row of nothing but nulls is null."""
    cells = {}
    is_filled = np.zeros(len(table), bool)
    for name in reading.content_columns:
        texts = column_texts(table, name)
        if texts is None:
            texts = pa.chunked_array([as_texts(table[name])], pa.large_string())
        is_filled |= texts.is_valid().to_numpy()
        cells[name] = texts.fill_null("")
    parts = []
    for text, column in reading.template_parts:
        parts.append(pa.scalar(text, pa.large_string()))
        if column is not None:
            parts.append(cells[column])
    separator = pa.scalar("", pa.large_string())
    return pc.if_else(is_filled, pc.binary_join_element_wise(*parts, separator), None)


def _json_values(table: pa.Table, name: str | None) -> list[Any]:
    if name not in table.column_names:
        return [None] * len(table)
    column = table[name]
    return [_as_written(value, column.type) for value in column.to_pylist()]


def _as_written(value: Any, type: pa.DataType) -> Any:
    """A value before Arrow stored it, which gave it a null for each key of other rows."""
    if value is None:
        return None
    if pa.types.is_struct(type):
        present = [field for field in type if value[field.name] is not None]
        return {field.name: _as_written(value[field.name], field.type) for field in present}
    if pa.types.is_map(type):
        return {key: _as_written(item, type.item_type) for key, item in value}
    if is_list(type):
        return [_as_written(item, type.value_type) for item in value]
    return _parsed(value) if isinstance(type, pa.JsonType) else value


def _parsed(value: Any) -> Any:
    """The value that a string of JSON spells. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def as_chat(messages: Any, tools: Any = None) -> dict[str, Any] | RowError | None:
    """`messages` and `tools`. Each may be JSON text, and an object may hold both."""
    if messages is None:
        return None
    messages = _parsed(messages)
    if isinstance(messages, dict):
        tools = messages.get(TOOLS, tools)
        messages = messages.get("messages")
    if kind_of_value(messages) != "chat":
        return RowError("the value is not a list of chat messages")
    return {"messages": messages, "tools": None if tools == "" else _parsed(tools)}


def estimate_tokens(table: pa.Table, reading: Reading) -> np.ndarray:
    tokens = np.zeros(len(table), np.int64)
    for name in {*reading.content_columns, reading.second_column} & set(table.column_names):
        column = table[name]
        kind = kind_of_type(column.type)
        if kind == "text":
            tokens += pc.binary_length(column).fill_null(0).to_numpy() // BYTES_PER_TOKEN
        elif kind == "ids":
            tokens += pc.list_value_length(column).fill_null(0).to_numpy()
        else:
            tokens += column.nbytes // BYTES_PER_TOKEN // max(1, len(table))
    return tokens
