"""What a single file lacks of the parts that it was made from, so that they can be made again.

The remainders are a zip archive, which has a checksum for each member.
"""

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.io.arrow_bytes import table_as_bytes, table_from_bytes
from tokenmill.io.location import Location
from tokenmill.io.output.ledger import LINE, Ledger
from tokenmill.io.output.part_file import Part
from tokenmill.io.output.read_back import NotResultsError, given_back

_MEMBERS = ("lines", "hidden", "columns")  # of each part


class Remainder(NamedTuple):
    ledger: Ledger
    columns: pa.Table  # [result]: those that the file does not give back


def lacking_columns(output: Location, schema: pa.Schema) -> pa.Schema:
    """JSON has no NaN, which no result is and a kept float may be."""
    in_file = given_back(output, schema).names
    is_json = output.name.lower().endswith(".jsonl")
    kept = schema.names[: schema.names.index("_file")]
    lacking = []
    for field in schema:
        may_be_nan = is_json and field.name in kept and pa.types.is_floating(field.type)
        if may_be_nan or field.name not in in_file:
            lacking.append(field)
    return pa.schema(lacking)


def write_remainders(
    location: Location, output: Location, parts: Sequence[Part], schema: pa.Schema
) -> None:
    if output.name.lower().endswith(".npy"):  # it shows no kept column, and they can be large
        schema = pa.schema(list(schema)[schema.names.index("_file") :])
    lacking = lacking_columns(output, schema)
    with (
        location.committing() as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr("schema", schema.serialize().to_pybytes())
        for number, part in enumerate(parts):
            ledger = part.ledger()
            tables = [lacking.empty_table()]
            if lacking.names:
                tables += [table.cast(lacking) for table in part.tables(lacking.names)]
            archive.writestr(f"{number}.lines", ledger.lines.tobytes())
            archive.writestr(f"{number}.hidden", table_as_bytes(ledger.hidden, None))
            archive.writestr(f"{number}.columns", table_as_bytes(pa.concat_tables(tables), None))


def read_schema(location: Location) -> pa.Schema:
    """Of the parts."""
    (data,) = _read_members(location, ["schema"])
    return pa.ipc.read_schema(pa.py_buffer(data))


def read_remainders(location: Location, parts: int) -> Iterator[Remainder]:
    names = (f"{number}.{member}" for number in range(parts) for member in _MEMBERS)
    members = _read_members(location, names)
    for _ in range(parts):
        lines = np.frombuffer(next(members), LINE)
        hidden = table_from_bytes(next(members))
        columns = table_from_bytes(next(members))
        yield Remainder(Ledger(lines, hidden), columns)


def _read_members(location: Location, names: Iterable[str]) -> Iterator[bytes]:
    try:
        with location.open() as file, zipfile.ZipFile(file) as archive:
            yield from map(archive.read, names)
    # Damage to an archive's directory shows as any of these.
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        KeyError,
        RuntimeError,
        ValueError,
    ) as error:
        raise NotResultsError from error
