"""Accept the objects that Python callers hold their data in, without importing their libraries."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tokenmill.errors import RequestError
from tokenmill.io.source.inputs import InputFile, is_document, kind_of
from tokenmill.io.source.loose_rows import nested_columns, table_of_columns, table_of_rows
from tokenmill.io.source.peek import settle_reading
from tokenmill.io.source.reading import UNREADABLE, Reading


class Paths(tuple[str, ...]):
    """Strings that are known to be paths, however they are named."""


def as_paths(data: Any) -> list[str | os.PathLike[str]] | None:
    """Strings in a list are texts, unless each one is named like a corpus file."""
    if isinstance(data, str | os.PathLike):
        return [data]
    if not isinstance(data, list | tuple) or not data:
        return None
    if isinstance(data, Paths) or all(map(_names_a_file, data)):
        return list(data)
    return None


def _names_a_file(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    has_spaces = any(map(str.isspace, item))
    if has_spaces and not os.path.exists(item):
        return False
    format, _ = kind_of(item.partition("?")[0])  # a URL may end in a query
    return format is not None or (is_document(item) and "." in item and os.path.isfile(item))


def read_memory(data: Any, reading: Reading) -> tuple[pa.Table, Reading]:
    """The data as a table, and `reading` with its column and type filled in."""
    if isinstance(data, Iterator):
        data = list(data)
    # A field that is only kept must not be taken for the column to compute on.
    table = _as_table(data, replace(reading, keep=None))
    settled = settle_reading([InputFile(None, 0, 0, table)], reading)
    if UNREADABLE in table.column_names:
        # Loose rows are checked against the column's type, which is known only now.
        table = _as_table(data, settled)
    return table, settled


def _as_table(data: Any, reading: Reading) -> pa.Table:
    if hasattr(data, "with_format") and hasattr(data, "num_rows") and not isinstance(data, Mapping):
        data = data.with_format("arrow")[:]  # a `datasets` object, with its selection applied
    column = reading.column or "text"
    try:
        if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
            return pa.table(data).replace_schema_metadata()
        if hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
            values = pa.chunked_array(data)
            if pa.types.is_struct(values.type):
                return pa.Table.from_struct_array(values)
            return pa.table({column: values})
        if isinstance(data, Mapping):
            columns = {str(name): _as_list(values) for name, values in data.items()}
            row_count = max(map(len, columns.values()), default=0)
            errors: list[str | None] = [None] * row_count
            columns |= nested_columns(columns, errors, reading)
            return table_of_columns(columns, errors, reading)
        rows = _as_list(data)
        return table_of_rows(rows, [None] * len(rows), reading, all_columns=True)
    except (pa.ArrowException, TypeError, ValueError, IndexError) as error:
        raise RequestError(f"Cannot read this {type(data).__name__} as a table: {error}.") from None


def _as_list(values: Iterable[Any]) -> list[Any]:
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]
