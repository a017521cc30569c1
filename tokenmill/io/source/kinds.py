"""What a column or a value holds: text, ids, chat, other nested data, or nothing yet (empty)."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

CONTENT_KINDS = {"text": "text", "ids": "a list of token ids", "chat": "a list of chat messages"}
# In a field's metadata: the kind of its values, where they are stored as JSON text.
JSON_OF = b"tokenmill.json_of"
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_list(type: pa.DataType) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_message(keys: Iterable[str]) -> bool:
    """In the form of OpenAI and transformers, or of ShareGPT."""
    names = set(keys)
    if "role" in names:
        return "content" in names or "tool_calls" in names
    return "from" in names and "value" in names


def kind_of_type(type: pa.DataType) -> str:
    if type in _TEXT_TYPES:
        return "text"
    if pa.types.is_null(type):
        return "empty"
    if not is_list(type):
        return "nested" if pa.types.is_nested(type) else "scalar"
    item = type.value_type
    if pa.types.is_null(item):
        return "empty"
    if pa.types.is_integer(item):
        return "ids"
    if pa.types.is_floating(item):
        return "vector"
    if pa.types.is_struct(item) and is_message(field.name for field in item):
        return "chat"
    return "chat" if isinstance(item, pa.JsonType) else "nested"


def kind_of_field(field: pa.Field) -> str:
    stored = (field.metadata or {}).get(JSON_OF)
    return stored.decode() if stored else kind_of_type(field.type)


def kind_of_value(value: Any) -> str:
    if isinstance(value, str | bytes):
        return "text"
    if isinstance(value, dict):
        return "nested"
    if not isinstance(value, list | tuple):
        return "empty" if value is None else "scalar"
    if not value:
        return "empty"
    if isinstance(value[0], dict) and is_message(value[0]):
        return "chat"
    item_types = set(map(type, value))
    if bool not in item_types and all(hasattr(item, "__index__") for item in item_types):
        return "ids"
    return "vector" if item_types <= {int, float} else "nested"
