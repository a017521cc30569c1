"""Build Arrow tables from loose rows, such as JSON's, without losing or reinterpreting a value.

A column that no one Arrow type holds exactly is stored as JSON text.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.io.source.kinds import CONTENT_KINDS, JSON_OF, kind_of_value
from tokenmill.io.source.nested import first_step, values_inside
from tokenmill.io.source.reading import UNREADABLE, Reading, folded, match_column

MAX_COLUMNS = 10_000
# Past these, a nested value is kept as JSON text.
_MAX_DEPTH = 24
_MAX_FIELDS = 1000
# Any surrogate but those that stand for undecodable bytes.
_HALF_OF_A_PAIR = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")


def as_text(value: Any) -> str | None:
    """Text as it is, and other values as JSON. What is not Unicode is escaped, not lost."""
    if value is None:
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict | list | tuple | bool | float):
        value = json.dumps(value, ensure_ascii=False, default=as_text)
    text = str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _has_one_type(values: Sequence[Any], depth: int = 0) -> bool:
    """Arrow would read True as 1.0 among floats, and text as its characters among lists."""
    types = set(map(type, values)) - {type(None)}
    if depth >= _MAX_DEPTH:
        return False
    if types == {dict}:
        fields = defaultdict(list)
        for record in filter(None, values):
            for name, item in record.items():
                fields[name].append(item)
        if not 0 < len(fields) <= _MAX_FIELDS:
            return False
        return all(_has_one_type(items, depth + 1) for items in fields.values())
    if types and types <= {list, tuple}:
        items = [item for row in filter(None, values) for item in row]
        return _has_one_type(items, depth + 1)
    return len(types) <= 1 or types == {int, float}


def _is_unchanged_by_neighbours(values: Sequence[Any]) -> bool:
    """One type for a column would turn 3 into 3.0, and add and reorder the keys of records."""
    types = set(map(type, values)) - {type(None)}
    if not types <= {list, tuple}:
        return len(types) == 1 and dict not in types
    items = [item for row in filter(None, values) for item in row]
    item_types = set(map(type, items))
    if item_types == {dict}:  # plain messages
        same_keys = len(set(map(tuple, items))) == 1
        return same_keys and all(isinstance(v, str) for item in items for v in item.values())
    return len(item_types) <= 1 and list not in item_types


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {as_text(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return as_text(value) if isinstance(value, str) else value


def _invalid_rows(values: Sequence[Any]) -> list[int]:
    """Undecodable bytes, and JSON's halves of surrogate pairs, arrive as lone surrogates."""
    rows = []
    for row, value in enumerate(values):
        try:
            json.dumps(value, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            rows.append(row)
    return rows


def _fits_an_array(values: Sequence[Any], exact: bool) -> bool:
    if set(map(type, values)) == {str}:  # the usual case, in one pass
        return True
    return _has_one_type(values) and (not exact or _is_unchanged_by_neighbours(values))


class _Column(NamedTuple):
    array: pa.Array
    is_json: bool  # whether its values are stored as JSON text
    invalid_rows: list[int]  # those that are not Unicode


def _column(values: Sequence[Any], exact: bool) -> _Column:
    """With `exact`, each value must come back from the array just as it went in."""
    if _fits_an_array(values, exact):
        try:
            return _Column(pa.array(values), is_json=False, invalid_rows=[])
        except UnicodeEncodeError:
            escaped = _column([_escaped(value) for value in values], exact)
            return escaped._replace(invalid_rows=_invalid_rows(values))
        except (pa.ArrowException, OverflowError, TypeError):
            pass  # such as an integer of over 64 bits, or one that no float beside it can hold
    texts = [as_text(value) for value in values]
    may_be_escaped = any(text and "\\ud" in text for text in texts)
    invalid_rows = _invalid_rows(values) if may_be_escaped else []
    return _Column(pa.array(texts, pa.string()), is_json=True, invalid_rows=invalid_rows)


def _commonest_kind(values: Sequence[Any]) -> str:
    counts = Counter(map(kind_of_value, values))
    del counts["empty"]
    # One row of content makes a column of content; the other rows then get errors.
    content = [kind for kind in counts if kind in CONTENT_KINDS]
    return max(content or counts, key=counts.__getitem__, default="empty")


def _blame_other_kinds(values: Sequence[Any], expected: str, errors: list[str | None]) -> None:
    """Text is always acceptable, since it may spell out ids or a chat."""
    for row, value in enumerate(values):
        kind = kind_of_value(value)
        fits = kind in (expected, "text") or (kind == "empty" and expected != "text")
        if value is not None and not fits:
            errors[row] = errors[row] or f"the value is not {CONTENT_KINDS[expected]}"


def table_of_rows(
    rows: Sequence[Any], errors: list[str | None], reading: Reading, all_columns: bool = False
) -> pa.Table:
    """A row is a dict of its columns, or the bare value to compute on."""
    column = reading.column or "text"
    records = [row if isinstance(row, dict) else {column: row} for row in rows]
    names = list(dict.fromkeys(chain.from_iterable(records)))
    if not all_columns:
        names = [name for name in names if reading.wants(name)]
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"it has more than {MAX_COLUMNS:,} columns")
    columns = {name: [record.get(name) for record in records] for name in names}
    for name in reading.dotted_names:
        values = values_inside(records, name, errors)
        if values is not None:
            columns[match_column(name, map(str, names)) or name] = values
    return table_of_columns(columns, errors, reading)


def nested_columns(
    columns: Mapping[str, list[Any]], errors: list[str | None], reading: Reading
) -> dict[str, list[Any]]:
    """The fields in use that lie inside these columns."""
    found = {}
    for name in reading.dotted_names:
        step = first_step(name, columns)
        values = None
        if step and step.rest:
            values = values_inside(columns[step.key], step.rest, errors)
        if values is not None:
            found[name] = values
    return found


def table_of_columns(
    columns: dict[str, list[Any]], errors: list[str | None], reading: Reading
) -> pa.Table:
    """Adds to `errors`: a bad value spoils its own row, and no other."""
    content = [folded(name) for name in (reading.column, reading.second_column) if name]
    fields = [pa.field(UNREADABLE, pa.string())]
    arrays = []
    for key, values in columns.items():
        name = as_text(str(key)) or ""
        array, is_json, invalid_rows = _column(values, exact=reading.computes_on(name))
        if reading.uses(name):
            for row in invalid_rows:
                errors[row] = errors[row] or _not_unicode(name, values[row], reading)
        is_plain_text = array.type == pa.string() and not is_json
        if folded(name) in content and reading.input_type and not is_plain_text:
            _blame_other_kinds(values, reading.input_type, errors)
        metadata = {JSON_OF: _commonest_kind(values)} if is_json else None
        fields.append(pa.field(name, array.type, metadata=metadata))
        arrays.append(array)
    return pa.table([pa.array(errors, pa.string()), *arrays], schema=pa.schema(fields))


def _not_unicode(column: str, value: Any, reading: Reading) -> str:
    half = _HALF_OF_A_PAIR.search(json.dumps(value, ensure_ascii=False, default=str))
    if half:
        return f"the column {column!r} holds {as_text(half[0])}, which is only half of a character"
    encoding = reading.encoding or "UTF-8"
    return (
        f"the column {column!r} is not valid {encoding}; "
        "if the file has another encoding, give it with --encoding"
    )
