"""Cut a corpus into shards. The plan depends on the job and the inputs, never on the workers."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenmill.io.output.manifest import Manifest
from tokenmill.io.source.corpus import LongRow, Piece, Slice, Source, digest
from tokenmill.io.source.inputs import InputFile
from tokenmill.job.job import Job
from tokenmill.workers.shard import Shard

# A shard's nominal time is between these, and a small job is cut into about that many shards.
_LONGEST_SECONDS = 60.0
_SHORTEST_SECONDS = 2.0
_SHARDS_IN_SMALL_JOB = 64
_SHARD_BYTES = 32 << 20  # of input, which a worker holds whole
# A GPU is done with that much in a fraction of a second, and then waits for its next shard.
_GPU_SHARD_BYTES = 64 << 20
_LONGEST_GPU_SECONDS = 20.0  # which is already hours, for a core that takes the job over
# What even an empty row costs.
_TOKENS_PER_ROW = 4
_BYTES_PER_ROW = 256


def nominal_seconds(job: Job, sources: Sequence[Source]) -> float:
    """That one core, or one GPU, needs for them."""
    tokens = sum(piece.tokens + _TOKENS_PER_ROW * piece.rows for piece in _pieces(sources))
    return tokens * job.seconds_per_token


def extend_plan(
    manifest: Manifest, job: Job, new: Sequence[Source], shard_rows: int | None
) -> None:
    """Add shards for `new`, the last of the manifest's sources."""
    longest_seconds = _LONGEST_GPU_SECONDS if job.on_gpu else _LONGEST_SECONDS
    shard_bytes = _GPU_SHARD_BYTES if job.on_gpu else _SHARD_BYTES
    shard_seconds = nominal_seconds(job, new) / _SHARDS_IN_SMALL_JOB
    shard_seconds = min(max(shard_seconds, _SHORTEST_SECONDS), longest_seconds)
    shard_tokens = shard_seconds / job.seconds_per_token
    window_tokens = job.settings.window_tokens
    if window_tokens and not manifest.section_tokens:
        manifest.section_tokens = max(int(shard_tokens), 2 * window_tokens)
        if shard_rows:
            manifest.section_tokens = min(manifest.section_tokens, shard_rows * window_tokens)

    start = manifest.rows
    end = start + sum(source.rows for source in new)
    if shard_rows:
        manifest.shard_rows = shard_rows
        manifest.shard_ends += range(start + shard_rows, end, shard_rows)
    else:
        cuts = _cuts_by_cost(_pieces(new), start, shard_tokens, shard_bytes)
        manifest.shard_ends += [row for row in cuts if row < end]
    # An empty corpus still gets a part, which holds the schema.
    if end > start or not manifest.shard_ends:
        manifest.shard_ends.append(end)


def _pieces(sources: Sequence[Source]) -> Iterator[Piece]:
    for source in sources:
        yield from (piece for piece in source.pieces if piece.rows)


def _cuts_by_cost(
    pieces: Iterable[Piece], position: int, shard_tokens: float, shard_bytes: int
) -> Iterator[int]:
    """The rows at which a shard is full, of tokens or of bytes."""
    filled = 0.0  # the fraction of the open shard that is taken
    for piece in pieces:
        by_tokens = (piece.tokens / piece.rows + _TOKENS_PER_ROW) / shard_tokens
        by_bytes = (piece.bytes / piece.rows + _BYTES_PER_ROW) / shard_bytes
        fraction_per_row = max(by_tokens, by_bytes)
        rows_left = piece.rows
        while rows_left:
            taken = min(rows_left, math.ceil((1 - filled) / fraction_per_row))
            position += taken
            rows_left -= taken
            filled += taken * fraction_per_row
            if filled >= 1 - 1e-9:
                yield position
                filled = 0.0


class Span(NamedTuple):
    """A slice of a source, with its cost."""

    source: Source
    slice: Slice
    tokens_per_row: float  # estimated


class Layout:
    """Where each of a job's rows lies."""

    def __init__(self, sources: Sequence[Source], files: Mapping[str, InputFile]) -> None:
        self.rows = 0
        self._pieces: list[Span] = []
        self._starts: list[int] = []  # each piece's first row in the job
        self._long_rows: list[LongRow] = []  # in order, and counted in the job
        for source in sources:
            self._add(source, replace(files[source.name], table=None))  # without rows in memory

    def _add(self, source: Source, file: InputFile) -> None:
        for tokens, row in sorted(source.long_rows, key=_row_of):
            self._long_rows.append(LongRow(tokens, self.rows + row))
        origin = 0
        for index, piece in enumerate(source.pieces):
            if not piece.rows:
                continue
            stop = origin + piece.rows
            whole = Slice(file, source.storage, source.stage, index, origin, origin, stop)
            self._pieces.append(Span(source, whole, piece.tokens / piece.rows + _TOKENS_PER_ROW))
            self._starts.append(self.rows)
            self.rows += piece.rows
            origin = stop

    def cover(self, start: int, stop: int) -> list[Span]:
        """The spans that hold those rows of the job."""
        if start == stop:
            return []
        spans = []
        for index in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            source, whole, tokens_per_row = self._pieces[index]
            shift = whole.origin - self._starts[index]  # from a row in the job to one in the file
            part = whole._replace(
                start=max(whole.start, start + shift), stop=min(whole.stop, stop + shift)
            )
            spans.append(Span(source, part, tokens_per_row))
        return spans

    def slices(self, start: int, stop: int) -> tuple[Slice, ...]:
        return tuple(span.slice for span in self.cover(start, stop))

    def long_rows(self, start: int, stop: int) -> list[LongRow]:
        first = bisect_left(self._long_rows, start, key=_row_of)
        last = bisect_left(self._long_rows, stop, key=_row_of)
        return self._long_rows[first:last]


def _row_of(long_row: LongRow) -> int:
    return long_row.row


def shard_identity(manifest: Manifest, start: int, spans: Iterable[Span]) -> str:
    rows = [(source.name, source.sha256, part.start, part.stop) for source, part, _ in spans]
    return digest([manifest.identity, start, rows])


class Plan:
    def __init__(self, manifest: Manifest, job: Job, files: Mapping[str, InputFile]) -> None:
        self.manifest = manifest
        self.layout = Layout(manifest.sources, files)
        self._job = job

    def __len__(self) -> int:
        return len(self.manifest.shard_ends)

    def shard(self, index: int) -> Shard:
        start, stop = self.manifest.bounds(index)
        spans = self.layout.cover(start, stop)
        tokens = sum(span.tokens_per_row * span.slice.rows for span in spans)
        split_rows = {}
        for long_row in self.layout.long_rows(start, stop):
            tokens = max(tokens, long_row.tokens)
            sections = long_row.tokens // self.manifest.section_tokens
            if sections > 1:
                split_rows[long_row.row - start] = sections
        return Shard(
            index=index,
            identity=shard_identity(self.manifest, start, spans),
            first_row=start,
            slices=tuple(span.slice for span in spans),
            nominal_seconds=tokens * self._job.seconds_per_token,
            split_rows=split_rows,
        )
