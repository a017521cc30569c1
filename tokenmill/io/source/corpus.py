"""Survey each input once, so that any range of its rows can then be read on its own.

A small file is read whole, and Parquet by row group. Anything else is staged: copied in pieces
to Arrow files, which are deleted when the job ends.
"""

import base64
import hashlib
import heapq
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.errors import JobError
from tokenmill.io.checksum import read_checked, write_checked
from tokenmill.io.location import Location
from tokenmill.io.python_values import python_values
from tokenmill.io.source.columns import check_columns
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.pieces import (
    has_small_row_groups,
    is_small,
    read_pieces,
    read_row_groups,
    reading_errors,
)
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.schemas import unify
from tokenmill.io.source.values import estimate_tokens
from tokenmill.io.stored_json import from_json, to_json

_LARGEST_HASHED_IN_TRIAL = 16 << 20
_LONG_ROWS_NOTED = 64  # in one file; with more than that, whole rows spread well enough


class Sizing(NamedTuple):
    most_tokens: int  # that a row costs, if it is truncated
    long_tokens: int  # a row with more can be split between workers


class Piece(NamedTuple):
    """Rows of a file that are read together."""

    rows: int
    tokens: int  # estimated
    bytes: int


class LongRow(NamedTuple):
    tokens: int  # estimated
    row: int


class Source(msgspec.Struct):
    """What a survey found in one input."""

    name: str
    size: int
    modified: int
    sha256: str
    storage: str  # whole, row groups, or staged
    stage: str = ""  # the name of its staged pieces
    schema: str = ""
    pieces: list[Piece] = []
    long_rows: list[LongRow] = []

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


class Slice(NamedTuple):
    """The rows from `start` up to `stop` of a file, all in one piece, which begins at `origin`."""

    file: InputFile
    storage: str
    stage: str
    piece: int
    origin: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def content_hash(file: InputFile, reading: Reading) -> str:
    total = hashlib.sha256()
    with reading_errors(file):
        if file.location is None:
            for table, _ in read_pieces(file, reading):
                total.update(_as_bytes(table))
        else:
            with file.location.open() as raw:
                while block := raw.read_buffer(1 << 20):
                    total.update(block)
    return total.hexdigest()


def format_1_hash(file: InputFile, reading: Reading) -> str:
    """Of rows in memory, as a manifest of format 1 knows them."""
    total = hashlib.sha256()
    for table, _ in read_pieces(file, reading):
        total.update(repr(table.to_pydict()).encode())
    return total.hexdigest()


def _as_bytes(table: pa.Table) -> bytes:
    """Row by row, so that it does not matter where one piece ends and the next begins."""
    batches = table.to_batches()
    rows = (row for batch in batches for row in python_values(batch.to_struct_array()))
    return "".join(map(repr, rows)).encode()


def changed_input(name: str) -> JobError:
    return JobError(
        f"The input {name} changed, or went, while the job ran; run the same command once "
        "nothing is writing to it."
    )


def _check_size_and_time(file: InputFile) -> None:
    if file.location is None:
        return
    info = file.location.info()
    # S3 gives an object's time in whole seconds, though a listing may give it more finely.
    tick = 1 if file.location.is_local else 10**9
    if info.size != file.size or (info.mtime_ns or 0) // tick != file.modified // tick:
        raise changed_input(file.name)


class Corpus:
    def __init__(self, reading: Reading, staging: Location, version: int) -> None:
        """Pieces that another `version` staged are not used, since its readers may differ."""
        self.reading = reading
        self.staging = staging
        self.version = version
        # Neighbouring shards often share a piece, so the last one is kept.
        self._last_piece: dict[tuple[str, int], pa.Table] = {}

    def survey(
        self, file: InputFile, sizing: Sizing, limit: int | None = None, stage: str | None = None
    ) -> Source:
        """Hash and measure a file, and stage it if need be: under the name `stage`, if given."""
        # A trial on the first rows of a huge file should not wait for the hash of all of it.
        is_trial = limit is not None and file.location and file.size > _LARGEST_HASHED_IN_TRIAL
        sha256 = f"{file.size}-{file.modified}" if is_trial else content_hash(file, self.reading)
        if stage is None:
            how = [asdict(self.reading), sizing, limit, self.version]
            stage = digest([file.name, sha256, how])
        storage = self._storage(file, limit)

        def tables() -> Iterator[pa.Table]:
            if storage == "row groups":
                yield from read_row_groups(file, self.reading)
            else:
                pieces = (table for table, _ in read_pieces(file, self.reading))
                yield from _first_rows(pieces, limit)
            _check_size_and_time(file)
            # Staged rows are never compared with the file again, and its time can be put back.
            hashed_and_staged = file.location and not is_trial and storage == "staged"
            if hashed_and_staged and content_hash(file, self.reading) != sha256:
                raise changed_input(file.name)

        source = Source(file.name, file.size, file.modified, sha256, storage, stage)
        measured = self.stage(source, tables(), sizing, file)
        return msgspec.structs.replace(measured, size=file.size, modified=file.modified)

    def stage(
        self,
        source: Source,
        tables: Iterable[pa.Table],
        sizing: Sizing,
        file: InputFile | None = None,
    ) -> Source:
        """Measure the pieces and, if `source` is staged, write them and then their record."""
        is_staged = source.storage == "staged"
        if is_staged:
            earlier = self.staged(source.stage)
            if earlier and earlier.sha256 == source.sha256:
                return earlier
            self._record(source.stage).delete()
        content = Reading(self.reading.column, input_type=self.reading.input_type)
        schema = pa.schema([])
        rows = 0
        for index, table in enumerate(tables):
            if is_staged:
                write_checked(self._piece(source.stage, index), _as_arrow_stream(table))
            tokens = estimate_tokens(table, self.reading)
            long_rows = source.long_rows + _long_rows(tokens, sizing, rows)
            source.long_rows = heapq.nlargest(_LONG_ROWS_NOTED, long_rows)
            cost = int(tokens.clip(max=sizing.most_tokens).sum())
            source.pieces.append(Piece(len(table), cost, table.nbytes))
            if file and content.column in table.column_names:
                check_columns(file, table.schema, content)
            schema = unify([schema, table.schema])
            rows += len(table)
        if file and rows:
            check_columns(file, schema, self.reading)
        source.schema = encode_schema(schema)
        if is_staged:
            write_checked(self._record(source.stage), to_json(source))
        return source

    def staged(self, stage: str) -> Source | None:
        """What was staged under that name, if all its pieces are there and whole."""
        record = read_checked(self._record(stage))
        if record is None:
            return None
        source = from_json(record, Source)
        pieces = (self._piece(stage, index) for index in range(len(source.pieces)))
        return source if all(map(read_checked, pieces)) else None

    def read(self, part: Slice) -> pa.Table:
        """Several threads may call this at once."""
        key = (part.stage, part.piece)
        piece = self._last_piece.get(key)
        if piece is None:
            piece = self._read_piece(part)
            self._last_piece = {key: piece}
        return piece.slice(part.start - part.origin, part.rows)

    def _read_piece(self, part: Slice) -> pa.Table:
        if part.storage == "staged":
            data = read_checked(self._piece(part.stage, part.piece))
            if data is None:
                raise JobError(
                    f"The staged copy of {part.file.name} was damaged while the job ran; run the "
                    "same command to mend it."
                )
            return pa.ipc.open_stream(data).read_all()
        try:
            if part.storage == "row groups":
                return next(read_row_groups(part.file, self.reading, part.piece))
            return [table for table, _ in read_pieces(part.file, self.reading)][part.piece]
        finally:  # a change explains a failure to read, and spoils what was read
            _check_size_and_time(part.file)

    def _record(self, stage: str) -> Location:
        return self.staging / f"{stage}.json"

    def _piece(self, stage: str, index: int) -> Location:
        return self.staging / f"{stage}-{index}.arrows"

    def _storage(self, file: InputFile, limit: int | None) -> str:
        if file.location is None or limit is not None:
            return "staged"
        if has_small_row_groups(file, self.reading):
            return "row groups"
        return "whole" if is_small(file, self.reading) else "staged"


def _long_rows(tokens: np.ndarray, sizing: Sizing, first_row: int) -> list[LongRow]:
    rows = np.flatnonzero(tokens > sizing.long_tokens).tolist()
    return [LongRow(int(tokens[row]), first_row + row) for row in rows]


def _as_arrow_stream(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table.combine_chunks())
    return sink.getvalue().to_pybytes()


def _first_rows(tables: Iterable[pa.Table], limit: int | None) -> Iterator[pa.Table]:
    if limit is None:
        yield from tables
        return
    for table in tables:
        yield table.slice(0, limit)
        limit -= len(table)
        if limit <= 0:
            return
