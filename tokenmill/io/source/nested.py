"""Follow a name such as meta.text into a column. A key that has the dot in its own name wins."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.io.source.reading import match_column

_ABSENT = object()
_EMPTY_PARENT = object()


class Step(NamedTuple):
    key: str
    rest: str  # of the name; empty if the key is all of it


def first_step(name: str, keys: Iterable[str]) -> Step | None:
    """The key that the longest start of the name matches."""
    return _first_step(name, tuple(keys))


@lru_cache(maxsize=256)  # most rows have the same keys
def _first_step(name: str, keys: tuple[Any, ...]) -> Step | None:
    texts = [key for key in keys if isinstance(key, str)]
    parts = name.split(".")
    for count in range(len(parts), 0, -1):
        key = match_column(".".join(parts[:count]), texts)
        if key is not None:
            return Step(key, ".".join(parts[count:]))
    return None


class StructPath(NamedTuple):
    keys: list[str]  # a column, and then fields of structs
    rest: str  # of the name, which leads on into JSON text, a map or a list


def struct_path(name: str, schema: pa.Schema) -> StructPath | None:
    """As far as the schema knows the way. None if it has no such column or field."""
    keys = []
    fields = {field.name: field.type for field in schema}
    while True:
        step = first_step(name, fields)
        if step is None:
            return None
        keys.append(step.key)
        name = step.rest
        type = fields[step.key]
        if not name or not pa.types.is_struct(type):
            return StructPath(keys, name)
        fields = {field.name: field.type for field in type}


def values_inside(parents: Sequence[Any], name: str, errors: list[str | None]) -> list[Any] | None:
    """Each parent's value of that name, or None if the name seems wrong for all of them.

    Adds to `errors`: broken JSON spoils its row.
    """
    values: list[Any] = [None] * len(parents)
    is_found = False
    is_refuted = False  # by a parent that holds other things. A null says nothing of the name
    for row, parent in enumerate(parents):
        try:
            value = _value_inside(parent, name)
        except (ValueError, RecursionError) as error:
            errors[row] = errors[row] or f"the text that holds {name!r} is not valid JSON ({error})"
            value = _ABSENT
        if value is _ABSENT:
            is_refuted = True
        elif value is not _EMPTY_PARENT:
            is_found = True
            values[row] = value
    return values if is_found or not is_refuted else None


def _value_inside(value: Any, name: str) -> Any:
    while name:
        if value is None or (isinstance(value, str | bytes) and not value):
            return _EMPTY_PARENT
        if isinstance(value, str | bytes) and value.lstrip()[:1] in ("{", "[", b"{", b"["):
            value = json.loads(value)
        step = first_step(name, value) if isinstance(value, dict) else None
        if step:
            value = value[step.key]
            name = step.rest
            continue
        index, _, name = name.partition(".")
        if not (isinstance(value, list) and index.isdecimal() and int(index) < len(value)):
            return _ABSENT
        value = value[int(index)]
    return value
