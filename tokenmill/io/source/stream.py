"""Read a unit's files in turn. One that cannot be read does not stop the next."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from tokenmill.errors import RequestError
from tokenmill.io.source.columns import check_columns
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.pieces import read_pieces, reading_errors
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.schemas import unify
from tokenmill.io.source.units import Span, Stream
from tokenmill.system.overlap import overlapped

# Small files on an object store are fetched ahead, since each costs several round trips.
_SMALL_FILE = 1 << 18
_FILES_AHEAD = 16


class Slice(NamedTuple):
    """Consecutive rows of one file."""

    span: int  # its number in the unit
    file: str | None  # as in `_file`, which is null for rows in memory
    start: int  # its first row in that file
    table: pa.Table
    size: float  # about how many of the file's bytes it stands for

    def cut(self, start: int, stop: int) -> "Slice":
        table = self.table.slice(start, stop - start)
        size = self.size * len(table) / max(1, len(self.table))
        return Slice(self.span, self.file, self.start + start, table, size)


class BadFile(NamedTuple):
    name: str
    reason: str


def read_stream(stream: Stream, reading: Reading) -> Iterator[Slice | BadFile]:
    if stream.limit is None:
        return _read_files(stream, reading)
    return _first_rows(_read_files(stream, reading), stream.limit)


def _read_files(stream: Stream, reading: Reading) -> Iterator[Slice | BadFile]:
    def begin(number: int) -> Iterable[Slice | BadFile]:
        file = stream.files[number]
        slices = _read_file(number, stream.unit.spans[number], file, reading)
        return list(slices) if _is_fetched_ahead(file) else slices

    threads = _FILES_AHEAD if any(map(_is_fetched_ahead, stream.files)) else 0
    for slices in overlapped(begin, range(len(stream.files)), threads):
        yield from slices


def _is_fetched_ahead(file: InputFile) -> bool:
    return file.location is not None and not file.location.is_local and file.size <= _SMALL_FILE


def _read_file(
    number: int, span: Span, file: InputFile, reading: Reading
) -> Iterator[Slice | BadFile]:
    try:
        yield from _slices(number, span, file, reading)
    except RequestError as error:
        yield BadFile(span.name, str(error))


def _slices(number: int, span: Span, file: InputFile, reading: Reading) -> Iterator[Slice]:
    name = span.name if file.location else None
    row = 0
    row_groups = None
    if span.row_groups:
        row = span.row_groups.first_row
        row_groups = range(span.row_groups.start, span.row_groups.stop)
    content = Reading(reading.column, input_type=reading.input_type)
    schema = pa.schema([])
    fraction_before = 0.0
    status_changed = _status_changed(file)
    for table, fraction in read_pieces(file, reading, row_groups):
        _check_unchanged(file, status_changed)
        if content.column in table.column_names:
            check_columns(file, table.schema, content)
        schema = unify([schema, table.schema])
        yield Slice(number, name, row, table, span.size * (fraction - fraction_before))
        row += len(table)
        fraction_before = fraction
    if row:
        check_columns(file, schema, reading)
    else:  # it may have been emptied
        _check_unchanged(file, status_changed)


def _status_changed(file: InputFile) -> int:
    """It shows a write whose time was put back. Nodes may not agree on it, so each asks anew."""
    if file.location is None or not file.location.is_local:
        return 0
    with reading_errors(file):
        return os.stat(file.location.path).st_ctime_ns


def _check_unchanged(file: InputFile, status_changed: int) -> None:
    if file.location is None:
        return
    with reading_errors(file):
        info = file.location.info()
    # S3 gives an object's time in whole seconds, though a listing may give it more finely.
    tick = 1 if file.location.is_local else 10**9
    is_as_listed = info.size == file.size and (info.mtime_ns or 0) // tick == file.modified // tick
    if not is_as_listed or _status_changed(file) != status_changed:
        raise RequestError(f"{file.name} changed, or went, while the job ran.")


def _first_rows(found: Iterable[Slice | BadFile], limit: int) -> Iterator[Slice | BadFile]:
    for item in found:
        if isinstance(item, BadFile):
            yield item
            continue
        yield item.cut(0, limit)
        limit -= len(item.table)
        if limit <= 0:
            return
