"""Read a little of the corpus, and say how large all of it is."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tokenmill.errors import RequestError
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.pieces import format_of
from tokenmill.io.source.reading import UNREADABLE
from tokenmill.io.source.schemas import conform, unify
from tokenmill.io.source.stream import BadFile, Slice, read_stream
from tokenmill.io.source.units import ShardSize, Span, Stream, Unit
from tokenmill.io.source.values import estimate_tokens
from tokenmill.job.job import Job

_BYTES_READ = 256 << 20
_LARGE_FILES_READ = 16
_SMALL_FILES_READ = 256
_ROWS_FROM_PIECE = 4096
_ROWS_FROM_PIECE_FOR_GPU = 32_768  # it shows its rate only on many rows at once
_RUN_BYTES = 128 << 10


@dataclass
class _Piece:
    """What is kept of a piece that was read."""

    random_rows: pa.Table
    first_rows: pa.Table
    rows: int
    cost: int
    column_bytes: dict[str, int]
    seconds: float  # to read it
    weight: float = 1.0  # how many such pieces the corpus has


@dataclass
class Sample:
    """Its figures are estimates for the whole corpus."""

    shuffled: pa.Table  # its first rows, however many, are a fair sample
    runs: pa.Table  # of consecutive rows, which compress as the output's will
    rows: float
    cost: float
    column_bytes: dict[str, float]  # in memory
    seconds_to_read: float
    longest_stream: float  # seconds to read the largest file that only one worker can read
    bad_files: dict[str, str]  # among those that were read, with the reason


def cost_of(tokens: np.ndarray, job: Job) -> int:
    """In estimated tokens. Even an empty row has one."""
    return int((tokens.clip(max=job.sizing.most_tokens) + 1).sum())


def sample_corpus(files: Mapping[str, InputFile], job: Job, limit: int | None) -> Sample:
    """`files` are by their names in `_file`."""
    reader = _Reader(job)
    if limit:
        rows_left = limit
        for name, file in files.items():
            rows_left -= sum(piece.rows for piece in reader.read(name, file, most_rows=rows_left))
            if not rows_left:
                break
        return reader.sample()
    names = list(files)
    weights = _choose_files([file.size for file in files.values()])
    bytes_left = _BYTES_READ
    for number, (index, weight) in enumerate(weights.items()):
        allowed = bytes_left / (len(weights) - number)
        for piece in reader.read(names[index], files[names[index]], most_bytes=allowed):
            piece.weight *= weight
            bytes_left -= sum(piece.column_bytes.values())
    return reader.sample()


def _choose_files(file_sizes: Sequence[int]) -> dict[int, float]:
    """By index and smallest first, each with the number of files that it stands for.

    Half of a file's chance is by its size, and half is equal for all. So neither a few huge files
    nor a crowd of tiny ones is missed. The draws are evenly spaced over the files in order of size.
    """
    sizes = np.array(file_sizes, np.float64) + 1
    order = np.argsort(sizes, kind="stable")
    draws = int(np.clip(_BYTES_READ / 8 / sizes.mean(), _LARGE_FILES_READ, _SMALL_FILES_READ))
    if len(sizes) <= draws:
        return dict.fromkeys(order.tolist(), 1.0)
    chances = (sizes / sizes.sum() + 1 / len(sizes)) / 2
    places = (np.arange(draws) + 0.5) / draws
    drawn = order[np.searchsorted(chances[order].cumsum(), places)]
    weights = {}
    for index, times in Counter(drawn.tolist()).items():
        weights[index] = float(times / (draws * chances[index]))
    return weights


@dataclass
class _Reader:
    job: Job
    pieces: list[_Piece] = field(default_factory=list)
    bad_files: dict[str, str] = field(default_factory=dict)
    longest_stream: float = 0.0
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def read(
        self, name: str, file: InputFile, most_rows: int | None = None, most_bytes: float = math.inf
    ) -> list[_Piece]:
        """Their weights make up for what is left unread."""
        pieces = []
        bytes_held = 0
        size_read = 0.0
        share_read = 1.0
        began = time.monotonic()
        for rows in self._slices(name, file, most_rows):
            pieces.append(self._piece(rows.table, time.monotonic() - began))
            bytes_held += rows.table.nbytes
            size_read += rows.size
            if bytes_held > most_bytes and 0 < size_read < file.size:
                share_read = size_read / file.size
                break
            began = time.monotonic()
        for piece in pieces:
            piece.weight = 1 / share_read
        self.pieces += pieces
        if format_of(file, self.job.reading) not in ("parquet", None):
            seconds = sum(piece.seconds for piece in pieces) / share_read
            self.longest_stream = max(self.longest_stream, seconds)
        return pieces

    def _slices(self, name: str, file: InputFile, most_rows: int | None) -> Iterator[Slice]:
        unit = Unit("", (Span(name, file.size, stamp=""),), ShardSize(0, 0, 0))
        for item in read_stream(Stream(unit, 0, (file,), most_rows), self.job.reading):
            if isinstance(item, BadFile):
                self.bad_files[item.name] = item.reason
            elif len(item.table):
                yield item

    def _piece(self, table: pa.Table, seconds: float) -> _Piece:
        wanted = _ROWS_FROM_PIECE_FOR_GPU if self.job.on_gpu else _ROWS_FROM_PIECE
        in_run = min(len(table), math.ceil(len(table) * _RUN_BYTES / max(1, table.nbytes)))
        return _Piece(
            random_rows=table.take(self.random.permutation(len(table))[:wanted]),
            first_rows=table.take(np.arange(in_run)),  # a copy, so that the piece can be freed
            rows=len(table),
            cost=cost_of(estimate_tokens(table, self.job.reading), self.job),
            column_bytes={name: table[name].nbytes for name in table.column_names},
            seconds=seconds,
        )

    def sample(self) -> Sample:
        pieces = self.pieces
        if self.bad_files and not pieces:
            raise RequestError(min(self.bad_files.values()))
        column_bytes: dict[str, float] = {}
        for piece in pieces:
            for name, size in piece.column_bytes.items():
                column_bytes[name] = column_bytes.get(name, 0) + size * piece.weight
        return Sample(
            shuffled=self._shuffled(),
            runs=_joined([piece.first_rows for piece in pieces]),
            rows=sum(piece.rows * piece.weight for piece in pieces),
            cost=sum(piece.cost * piece.weight for piece in pieces),
            column_bytes=column_bytes,
            seconds_to_read=sum(piece.seconds * piece.weight for piece in pieces),
            longest_stream=self.longest_stream,
            bad_files=self.bad_files,
        )

    def _shuffled(self) -> pa.Table:
        """A row that stands for more of the corpus tends to come earlier."""
        weights: list[float] = []
        for piece in self.pieces:
            count = len(piece.random_rows)
            weights += [piece.weight * piece.rows / count] * count
        table = _joined([piece.random_rows for piece in self.pieces])
        return table.take(np.argsort(self.random.exponential(size=len(table)) / weights))


def _joined(tables: list[pa.Table]) -> pa.Table:
    tables = tables or [pa.table({})]
    schema = unify(table.schema for table in tables).append(pa.field(UNREADABLE, pa.string()))
    conformed = [conform(table, schema).select(range(len(schema))) for table in tables]
    return pa.concat_tables(conformed).replace_schema_metadata(schema.metadata)
