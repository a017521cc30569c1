"""Give the kept columns of all inputs one schema, without changing a value."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from tokenmill.io.source.kinds import is_list
from tokenmill.io.source.loose_rows import as_text
from tokenmill.io.source.reading import UNREADABLE

# In a field's metadata: it holds an integer that no float does, or a time that nanoseconds cannot.
_EXTREME = b"tokenmill.extreme"
_STRINGS = (pa.string(), pa.large_string())
_Path = tuple[str, ...]


def _leaves(array: pa.Array, path: _Path = ()) -> Iterator[tuple[_Path, pa.Array]]:
    if pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(child, (*path, field.name))
    elif pa.types.is_map(array.type):
        yield from _leaves(array.values, path)
    elif is_list(array.type):
        yield from _leaves(array.flatten(), path)
    else:
        yield path, array


def _leaf_types(type: pa.DataType) -> dict[_Path, pa.DataType]:
    return {path: leaf.type for path, leaf in _leaves(pa.nulls(0, type))}


def marked_if_extreme(field: pa.Field, column: pa.ChunkedArray) -> pa.Field:
    """Types are unified from schemas alone, so a schema must say which values cannot widen."""
    try:
        for chunk in column.chunks:
            for _, leaf in _leaves(chunk):
                if pa.types.is_integer(leaf.type) and leaf.type.bit_width == 64:
                    leaf.cast(pa.float64())
                elif pa.types.is_timestamp(leaf.type):
                    leaf.cast(pa.timestamp("ns", leaf.type.tz))
    except pa.ArrowInvalid:
        return field.with_metadata((field.metadata or {}) | {_EXTREME: b""})
    return field


def _is_extreme(field: pa.Field) -> bool:
    return _EXTREME in (field.metadata or {})


def _holds(wide: pa.DataType, field: pa.Field) -> bool:
    """Arrow also promotes decimals to floats, and text to bytes."""
    wide_leaves = _leaf_types(wide)
    for path, before in _leaf_types(field.type).items():
        after = wide_leaves.get(path)
        if after == before or pa.types.is_null(before):
            continue
        if before in _STRINGS:
            if after not in _STRINGS:
                return False
        elif pa.types.is_decimal(before):
            if not pa.types.is_decimal(after):
                return False
        elif (pa.types.is_integer(before) and pa.types.is_decimal(after)) or _is_extreme(field):
            return False
    return True


def _common_field(a: pa.Field, b: pa.Field) -> pa.Field:
    metadata = {_EXTREME: b""} if _is_extreme(a) or _is_extreme(b) else None
    if a.type == b.type:
        return pa.field(a.name, a.type, metadata=metadata)
    try:
        both = pa.unify_schemas([pa.schema([a]), pa.schema([b])], promote_options="permissive")
        if _holds(both[0].type, a) and _holds(both[0].type, b):
            return pa.field(a.name, both[0].type, metadata=metadata)
    except pa.ArrowException:
        pass  # they have nothing in common
    is_large = pa.large_string() in (a.type, b.type)
    return pa.field(a.name, pa.large_string() if is_large else pa.string())


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    return _common_field(pa.field("", a), pa.field("", b)).type


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column of every schema. One that no type holds exactly becomes text."""
    fields: dict[str, pa.Field] = {}
    metadata: dict[bytes, bytes] = {}
    for schema in schemas:
        metadata |= schema.metadata or {}
        for field in schema:
            if field.name != UNREADABLE:
                fields[field.name] = _common_field(fields.get(field.name, field), field)
    return pa.schema(fields.values(), metadata or None)


def as_texts(column: pa.ChunkedArray) -> list[str | None]:
    if pa.types.is_timestamp(column.type) and column.type.unit == "ns":
        column = column.cast(pa.string())  # Python's own types have no nanoseconds
    return [as_text(value) for value in column.to_pylist()]


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
        elif field.type in _STRINGS and table[field.name].type not in _STRINGS:
            columns.append(pa.array(as_texts(table[field.name]), field.type))
        else:
            columns.append(table[field.name].cast(field.type))
    # The extra column keeps the count of rows when none is kept.
    return pa.Table.from_arrays([*columns, pa.nulls(len(table))], [*schema.names, UNREADABLE])
