"""Arrow values as Python's, also those that Python's own types cannot hold."""

from itertools import pairwise
from typing import Any

import pyarrow as pa

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


def python_values(array: pa.Array) -> list[Any]:
    """As `to_pylist`, but with dates, times and durations as text, at any depth.

    Python's have no nanoseconds, and no years after 9999.
    """
    type = array.type
    if pa.types.is_dictionary(type):
        return python_values(array.dictionary_decode())
    if pa.types.is_duration(type):
        ticks = array.cast(pa.int64()).to_pylist()
        return [None if count is None else _duration(count, type.unit) for count in ticks]
    if pa.types.is_timestamp(type) or pa.types.is_time(type) or pa.types.is_date(type):
        return array.cast(pa.string()).to_pylist()
    if pa.types.is_struct(type):
        fields = [python_values(field) for field in array.flatten()]
        rows = zip(*fields, strict=True) if fields else [()] * len(array)
        return _with_nulls(array, [dict(zip(type.names, row, strict=True)) for row in rows])
    if pa.types.is_map(type):
        entry = pa.struct([type.key_field, type.item_field])
        rows = python_values(array.view(pa.list_(pa.field("entries", entry, nullable=False))))
        return [_as_pairs(row) for row in rows]
    if pa.types.is_nested(type) and not pa.types.is_union(type):  # a list of some kind
        items = python_values(array.flatten())
        lengths = array.value_lengths().fill_null(0)
        ends = lengths.to_numpy().cumsum().tolist()
        return _with_nulls(array, [items[start:end] for start, end in pairwise([0, *ends])])
    return array.to_pylist()


def _as_pairs(entries: list[dict[str, Any]] | None) -> list[tuple[Any, ...]] | None:
    if entries is None:
        return None
    return [tuple(entry.values()) for entry in entries]


def _with_nulls(array: pa.Array, values: list[Any]) -> list[Any]:
    valid = array.is_valid().to_pylist()
    return [value if is_valid else None for value, is_valid in zip(values, valid, strict=True)]


def _duration(ticks: int, unit: str) -> str:
    """As Python prints a timedelta, with nine decimals where six are too few."""
    seconds, nanoseconds = divmod(ticks * 10 ** (9 - _DIGITS[unit]), 10**9)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    text = f"{hours}:{minutes:02}:{seconds:02}"
    if nanoseconds:
        text += f".{nanoseconds:09}".removesuffix("000")
    if days:
        text = f"{days} {'day' if abs(days) == 1 else 'days'}, {text}"
    return text
