"""Look at the start of some files, so that a wrong request is refused before any work.

A cut or corrupt file is passed over. The job reports it once the others are done.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import pyarrow as pa

from tokenmill.errors import RequestError
from tokenmill.io.source.columns import check_columns, choose_column, with_unused_columns
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.kinds import CONTENT_KINDS, kind_of_field
from tokenmill.io.source.nested import struct_path
from tokenmill.io.source.pieces import format_of, read_pieces
from tokenmill.io.source.reading import AmbiguousError, Reading, match_column
from tokenmill.io.source.schemas import unify
from tokenmill.system.overlap import overlapped

_FILES_CHECKED = 16
_MOST_FILES = 256  # that are opened in search of a readable one, or of a column
# How far JSON is read in search of a key that its first rows lack.
_PIECES_FOR_NEEDED = 256
_PIECES_FOR_VALUES = 16
_PIECES_FOR_KEPT = 4


class _Start:
    """What has been read of one file."""

    def __init__(self, file: InputFile, reading: Reading) -> None:
        self.file = file
        self._fields: dict[str, pa.Field] = {}  # each as the first piece with its values has it
        self.damage: RequestError | None = None
        self._reading = reading
        self._pieces = read_pieces(file, reading)
        self._is_at_end = False
        self.first_piece = self._next_piece()

    def _next_piece(self) -> pa.Table:
        try:
            table, _ = next(self._pieces)
        except StopIteration:
            self._is_at_end = True
        except AmbiguousError:
            raise
        except RequestError as error:
            self.damage = error
        else:
            for field in table.schema:
                if field.name not in self._fields or self.is_empty(field.name):
                    self._fields[field.name] = field
            return table
        return pa.table({})

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._fields.values())

    def is_empty(self, name: str | None) -> bool:
        return name in self._fields and kind_of_field(self._fields[name]) == "empty"

    def search_values(self, name: str | None) -> None:
        """Read on until the column shows what it holds."""
        for _ in range(_PIECES_FOR_VALUES):
            if self.damage or self._is_at_end or not self.is_empty(name):
                return
            self._next_piece()

    def search(self, names: Sequence[str], most_pieces: int) -> None:
        """Read on while more of these columns may come."""
        for _ in range(most_pieces):
            lacking = _lacking(names, self.schema)
            if self.damage or all(map(self.rules_out, lacking)):
                return
            self._next_piece()

    def rules_out(self, name: str) -> bool:
        """Whether a column that has not been seen cannot come later in the file."""
        if self.damage:
            return False
        if self._is_at_end:
            return True
        if format_of(self.file, self._reading) in ("jsonl", "json"):
            return False
        if "." not in name:
            return True
        # In a fixed schema, only JSON text, a map or a list holds keys that the schema lacks.
        return struct_path(name, self.all_columns) is None

    @cached_property
    def all_columns(self) -> pa.Schema:
        return with_unused_columns(self.file, self.schema, self._reading)


def _lacking(names: Sequence[str], schema: pa.Schema) -> list[str]:
    return [name for name in names if match_column(name, schema.names) is None]


def _starts(files: Sequence[InputFile], reading: Reading) -> Iterator[_Start]:
    is_remote = any(file.location and not file.location.is_local for file in files)
    begin = partial(_Start, reading=replace(reading, is_peek=True))
    return overlapped(begin, files, _FILES_CHECKED if is_remote else 0)


def settle_reading(files: Sequence[InputFile], reading: Reading) -> Reading:
    """Fill in the column and its type from the first files, and check that they have it."""
    if not reading.has_column:
        reading = replace(reading, column=_first_choice(files, reading))
    damages = []
    readable = 0
    for start in _starts(files[:_MOST_FILES], reading):
        start.search(reading.needed, _PIECES_FOR_NEEDED)
        if not reading.input_type:
            start.search_values(reading.column)
        if start.damage:
            damages.append(start.damage)
            continue
        if len(start.first_piece):
            reading = _checked(start, reading)
        readable += 1
        if readable + len(damages) >= _FILES_CHECKED:
            break
    if not readable:
        raise damages[0]
    return replace(reading, input_type=reading.input_type or "text")


def _first_choice(files: Sequence[InputFile], reading: Reading) -> str:
    reading = replace(reading, keep=None)
    for file in files[:_MOST_FILES]:
        peeking = replace(reading, is_peek=True)
        if format_of(file, reading) == "parquet":  # whose other columns need not be fetched
            peeking = replace(peeking, column="text", keep=())
        start = _Start(file, peeking)
        if match_column("text", start.schema.names):
            break
        if len(start.first_piece):  # a choice deserves a piece of the full size
            whole = _Start(file, reading)
            if not whole.damage:
                return choose_column(file, whole.first_piece, reading)
    return "text"


def _checked(start: _Start, reading: Reading) -> Reading:
    """With the type that the file's column shows, if that was not yet known."""
    schema = start.schema
    check_columns(start.file, schema, reading)
    if reading.column is None or reading.input_type:
        return reading
    kind = kind_of_field(schema.field(match_column(reading.column, schema.names)))
    return replace(reading, input_type=kind) if kind in CONTENT_KINDS else reading


def unseen_kept_columns(files: Sequence[InputFile], reading: Reading) -> list[str]:
    """Those of --keep that can only come later in the input. One that cannot is refused."""
    unseen = list(reading.keep or ())
    if not unseen:
        return []
    count = min(len(files), _MOST_FILES)
    spread = [files[index * (len(files) - 1) // max(1, count - 1)] for index in range(count)]
    ruled_out = set(unseen) if count == len(files) else set()
    example = None
    for number, start in enumerate(_starts(spread, reading)):
        start.search(unseen, _PIECES_FOR_KEPT if number < _FILES_CHECKED else 1)
        unseen = _lacking(unseen, start.schema)
        if not unseen:
            return []
        ruled_out = set(filter(start.rules_out, ruled_out))
        if example is None and len(start.first_piece):
            example = start
    for name in unseen:
        if name in ruled_out and example:
            columns = ", ".join(unify([example.all_columns]).names)
            raise RequestError(f"--keep names {name!r}, but the columns are {columns}.")
    return unseen
