"""Cut a corpus into shards. The plan depends on the job and the inputs, never on the workers."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import Receipt, Store
from tokenmill.io.source.corpus import Slice, Source, digest
from tokenmill.io.source.inputs import InputFile
from tokenmill.job.job import Job
from tokenmill.workers.shard import Shard

_LONGEST_SECONDS, _SHORTEST_SECONDS, _SHARDS_IN_SMALL_JOB = 60.0, 2.0, 64
_SHARD_BYTES = 32 << 20  # of input, which a worker holds whole
_TOKENS_PER_ROW, _BYTES_PER_ROW = 4, 256  # what even an empty row costs


def seconds_of(job: Job, sources: Sequence[Source]) -> float:
    """Nominal seconds of one core."""
    pieces = (piece for source in sources for piece in source.pieces)
    return (
        sum(tokens + _TOKENS_PER_ROW * rows for rows, tokens, _ in pieces) * job.seconds_per_token
    )


def extend_plan(
    manifest: Manifest, job: Job, new: Sequence[Source], shard_rows: int | None
) -> None:
    """Add shards for `new`, the last of the manifest's sources."""
    seconds = min(
        max(seconds_of(job, new) / _SHARDS_IN_SMALL_JOB, _SHORTEST_SECONDS), _LONGEST_SECONDS
    )
    budget, start = seconds / job.seconds_per_token, manifest.rows
    end, ends = start + sum(source.rows for source in new), []
    window_tokens = job.settings.window_tokens
    if window_tokens and not manifest.share_tokens:
        manifest.share_tokens = max(int(budget), 2 * window_tokens)
        if shard_rows:
            manifest.share_tokens = min(manifest.share_tokens, shard_rows * window_tokens)
    if shard_rows:
        manifest.shard_rows = shard_rows
        ends = list(range(start + shard_rows, end, shard_rows))
    else:
        position, filled = start, 0.0  # the share of the open shard that is taken
        for rows, tokens, size in (piece for source in new for piece in source.pieces if piece[0]):
            each = max(
                (tokens / rows + _TOKENS_PER_ROW) / budget,
                (size / rows + _BYTES_PER_ROW) / _SHARD_BYTES,
            )
            while rows:
                taken = min(rows, math.ceil((1 - filled) / each))
                position, rows, filled = position + taken, rows - taken, filled + taken * each
                if filled >= 1 - 1e-9:
                    ends.append(position)
                    filled = 0.0
    # An empty corpus still gets a part, which holds the schema.
    manifest.shard_ends += [row for row in ends if row < end] + (
        [end] if end > start or not manifest.shard_ends else []
    )


class Layout:
    """Where each of a job's rows lies."""

    def __init__(self, sources: Sequence[Source], files: Mapping[str, InputFile]) -> None:
        self._pieces: list[tuple[Source, Slice, float]] = []  # with its tokens for each row
        self.long_rows: list[tuple[int, int]] = []  # row in the job, tokens
        first = 0
        for source in sources:
            file = replace(files[source.name], table=None)  # without rows held in memory
            origin = 0
            for index, (rows, tokens, _) in enumerate(source.pieces):
                if rows:
                    whole = Slice(
                        file, source.storage, source.stage, index, origin, origin, origin + rows
                    )
                    self._pieces.append((source, whole, tokens / rows + _TOKENS_PER_ROW))
                origin += rows
            self.long_rows += sorted((first + row, tokens) for tokens, row in source.long_rows)
            first += origin
        self._starts = [0, *accumulate(part.stop - part.start for _, part, _ in self._pieces)]
        self.rows = first

    def cover(self, start: int, stop: int) -> Iterator[tuple[Source, Slice, float]]:
        """The slices of those rows, each with its source and its estimated tokens."""
        for index in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            source, whole, each = self._pieces[index]
            shift = whole.origin - self._starts[index]
            part = whole._replace(
                start=max(whole.start, start + shift), stop=min(whole.stop, stop + shift)
            )
            yield source, part, each * (part.stop - part.start)


def _shard_identity(job: str, start: int, covered: Iterable[tuple[Source, Slice, float]]) -> str:
    rows = [(source.name, source.sha256, part.start, part.stop) for source, part, _ in covered]
    return digest([job, start, rows])


def valid_receipts(store: Store, manifest: Manifest, verify: bool) -> Iterator[tuple[int, Receipt]]:
    """Of the parts that hold what the manifest plans for them. `verify` reads every byte."""
    job = manifest.identity()
    unopened = {source.name: InputFile(None, 0, 0) for source in manifest.sources}
    layout = Layout(manifest.sources, unopened)
    bounds = [0, *manifest.shard_ends]
    for index, receipt in store.receipts(verify and manifest.has_checksums):
        if receipt and index < len(manifest.shard_ends):
            covered = layout.cover(bounds[index], bounds[index + 1])
            if receipt.get("shard") == _shard_identity(job, bounds[index], covered):
                yield index, receipt


class Plan:
    def __init__(self, manifest: Manifest, job: Job, files: Mapping[str, InputFile]) -> None:
        self.manifest, self._job, self._identity = manifest, job, manifest.identity()
        self.layout = Layout(manifest.sources, files)

    def __len__(self) -> int:
        return len(self.manifest.shard_ends)

    def bounds(self, index: int) -> tuple[int, int]:
        return self.manifest.shard_ends[index - 1] if index else 0, self.manifest.shard_ends[index]

    def shard(self, index: int) -> Shard:
        start, stop = self.bounds(index)
        covered, long_rows = list(self.layout.cover(start, stop)), self.layout.long_rows
        identity = _shard_identity(self._identity, start, covered)
        inside = long_rows[bisect_left(long_rows, (start, 0)) : bisect_left(long_rows, (stop, 0))]
        shares = {row - start: tokens // self.manifest.share_tokens for row, tokens in inside}
        tokens = max([sum(tokens for _, _, tokens in covered), *(tokens for _, tokens in inside)])
        slices = tuple(part for _, part, _ in covered)
        return Shard(
            index,
            identity,
            start,
            slices,
            tokens * self._job.seconds_per_token,
            {r: n for r, n in shares.items() if n > 1},
        )
