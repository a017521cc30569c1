"""Typed records, as the JSON that an output stores.

The text goes through the standard library, since msgspec's own JSON has no NaN and no infinity.
"""

import hashlib
import json
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def to_json(record: object) -> bytes:
    return json.dumps(msgspec.to_builtins(record)).encode()


def from_json(data: bytes, kind: type[T]) -> T:
    """Raises ValueError if the text is not such a record."""
    return from_values(json.loads(data), kind)


def from_values(values: Any, kind: type[T]) -> T:
    return msgspec.convert(values, kind, str_keys=True)


def digest(value: object) -> str:
    text = json.dumps(msgspec.to_builtins(value), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
