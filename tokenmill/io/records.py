"""Build Arrow tables from loose rows, such as JSON's, without losing or reinterpreting a value."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from tokenmill.io.reading import UNREADABLE, Reading, folded, kind_of_column

NOT_UTF8 = "the row is not valid UTF-8"
_MAX_DEPTH, _MAX_FIELDS = 24, 1000  # past these, a nested value is kept as JSON text
MAX_COLUMNS = 10_000
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeError, TypeError, RecursionError)
_CHAT = pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))
_NOUNS = {"text": "text", "ids": "a list of token ids", "chat": "a list of chat messages"}


def as_text(value: Any) -> str | None:
    """Text as it is, with U+FFFD for what is not Unicode, and other values as JSON."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_unicode(text: str) -> bool:
    return text.isascii() or as_text(text) == text


def _storable(type: pa.DataType, depth: int = 0) -> bool:
    if pa.types.is_struct(type) and not 0 < type.num_fields <= _MAX_FIELDS:
        return False
    return depth < _MAX_DEPTH and all(
        _storable(type.field(i).type, depth + 1) for i in range(type.num_fields)
    )


def _array(values: Sequence[Any], type: pa.DataType | None = None) -> pa.Array | None:
    try:
        array = pa.array(values, type)
    except _CONVERSION_ERRORS:
        return None
    # Arrow would read True as 1.0 among floats, and text as its characters among lists.
    kinds = {value.__class__ for value in values} - {None.__class__, int}
    return array if len(kinds) <= 1 and _storable(array.type) else None


def _kind_of_value(value: Any) -> str | None:
    if isinstance(value, str):
        return "text"
    if (array := _array([value])) is None:
        return None
    kind = kind_of_column(array.type)
    if kind == "chat" and array.type.value_type["content"].type not in (pa.string(), pa.null()):
        return None
    return kind


def _content(values: list[Any], expected: str | None, errors: list[str | None]) -> pa.Array:
    """A column to compute on. A row of another kind gets an error, and spoils no other row."""
    array = _array(values)
    # Text is always acceptable, since it may spell out ids or a chat.
    if array is not None and (not expected or kind_of_column(array.type) in (expected, "text")):
        return array
    kinds = [_kind_of_value(value) for value in values]
    kind = max(("text", expected) if expected else _NOUNS, key=kinds.count)
    fitting = list(values)
    for index, (value, found) in enumerate(zip(values, kinds, strict=True)):
        if value is not None and found != kind and (found != "empty" or kind == "text"):
            errors[index] = errors[index] or f"the value is not {_NOUNS[expected or kind]}"
            fitting[index] = as_text(value) if kind == "text" else None
        elif found == "text" and not is_unicode(value):
            errors[index], fitting[index] = errors[index] or NOT_UTF8, as_text(value)
    if (array := _array(fitting)) is not None:
        return array
    # Chats whose other fields disagree in type: only JSON text can hold them all.
    return _as_texts(fitting) if expected else pa.nulls(len(values), _CHAT)


def _as_texts(values: list[Any]) -> pa.Array:
    return pa.array([as_text(value) for value in values], pa.string())


def table_of_records(
    records: Sequence[dict[str, Any]], errors: list[str | None], reading: Reading
) -> pa.Table:
    names = list(dict.fromkeys(name for record in records for name in record))
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"it has more than {MAX_COLUMNS:,} columns")
    columns = {name: [record.get(name) for record in records] for name in names}
    return table_of_columns(columns, errors, reading)


def table_of_columns(
    columns: dict[str, list[Any]], errors: list[str | None], reading: Reading
) -> pa.Table:
    """Adds to `errors`. Until `reading` has a column, the table serves only to choose one."""
    content = {folded(name) for name in (*reading.content_columns, reading.second_column) if name}
    arrays = {}
    for name, values in columns.items():
        if reading.template and folded(name) in content:  # any value can be put in a template
            _content([v if isinstance(v, str) else None for v in values], "text", errors)
        if not reading.template and (folded(name) in content or not reading.column):
            array = _content(values, reading.column and reading.input_type, errors)
        else:
            array = _array(values)
        arrays[as_text(name)] = _as_texts(values) if array is None else array
    return pa.table(arrays | {UNREADABLE: pa.array(errors, pa.string())})
