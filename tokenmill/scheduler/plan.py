"""Divide a corpus into units. The plan depends on the job and the listing, never on the workers."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import pyarrow.parquet as pq

from tokenmill.errors import RequestError
from tokenmill.events import thread_pool
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.source.inputs import InputFile, kind_of
from tokenmill.io.source.pieces import format_of, reading_errors
from tokenmill.io.source.units import RowGroups, ShardSize, Span, Stream, Unit
from tokenmill.io.source.values import BYTES_PER_TOKEN
from tokenmill.io.stored_json import digest
from tokenmill.job.job import Job

# A shard's nominal time is between these, and a small job is cut into at least that many shards.
_LONGEST_SECONDS = 60.0
_SHORTEST_SECONDS = 2.0
_SHARDS_IN_SMALL_JOB = 64
_FIRST_SECONDS = 0.5  # of a longer job's very first shard, so that a part comes at once
_SHARD_BYTES = 32 << 20
# A GPU is done with that much in a fraction of a second, and then waits for its next shard.
_GPU_SHARD_BYTES = 64 << 20
_LONGEST_GPU_SECONDS = 20.0  # which is already hours, for a core that takes the job over
_SHARDS_IN_UNIT = 4  # on average, where small files are packed together
_TOKENS_PER_FILE = 256  # what opening one costs
_TOKENS_IN_LONG_ROW = 1024  # a guess, for a trial of so many rows
_ROW_GROUPS_BYTES = 256 << 20  # a Parquet file of several times this is divided by its footer
_FOOTERS_AT_ONCE = 64


@dataclass
class Plan:
    manifest: Manifest
    files: Mapping[str, InputFile]  # by their names in the manifest

    @cached_property
    def streams(self) -> list[Stream]:
        return [self.stream_of(unit, index) for index, unit in enumerate(self.manifest.units)]

    def seconds_left(self, job: Job, sizes_done: Mapping[str, float]) -> float:
        """Nominal ones. `sizes_done` has the bytes that parts cover, by each unit's id."""
        seconds = 0.0
        for unit in self.manifest.units:
            fraction_left = 1 - min(1, sizes_done.get(unit.id, 0) / max(1, unit.size))
            seconds += fraction_left * nominal_seconds(job, unit.spans, self.manifest.limit)
        return seconds

    def stream_of(self, unit: Unit, index: int = 0) -> Stream:
        files = tuple(self.files[span.name] for span in unit.spans)
        return Stream(unit, index, files, self.manifest.limit)


def estimated_tokens(spans: Iterable[Span]) -> int:
    """From sizes alone, so it can be several times too high or too low."""
    size = 0
    for span in spans:
        format, compression = kind_of(span.name)
        if compression:
            size += 4 * span.size
        elif format == "parquet":
            size += 2 * span.size
        else:
            size += span.size
    return size // BYTES_PER_TOKEN


def nominal_seconds(job: Job, spans: Iterable[Span], limit: int | None) -> float:
    """That one core, or one GPU, needs for them."""
    tokens = estimated_tokens(spans)
    if limit:
        tokens = min(tokens, limit * min(job.sizing.most_tokens, _TOKENS_IN_LONG_ROW))
    most_tokens = job.settings.estimation().most_tokens
    return min(tokens, most_tokens or tokens) * job.seconds_per_token


def make_units(job: Job, plan: Plan, spans: Sequence[Span], is_at_start: bool = True) -> list[Unit]:
    """For those whole files of the plan."""
    manifest = plan.manifest
    seconds = _shard_seconds(job, nominal_seconds(job, spans, manifest.limit))
    tokens = max(1, int(seconds / job.seconds_per_token))
    shard_bytes = _GPU_SHARD_BYTES if job.on_gpu else _SHARD_BYTES
    usual_size = ShardSize(tokens, shard_bytes, tokens, manifest.shard_rows)
    first_size = usual_size
    if is_at_start and seconds > _SHORTEST_SECONDS:
        first_tokens = max(1, int(_FIRST_SECONDS / job.seconds_per_token))
        first_size = msgspec.structs.replace(usual_size, first_tokens=first_tokens)

    packs = [list(spans)]  # where a row depends on all the rows before it
    if not job.joined and not manifest.limit:
        unit_tokens = _SHARDS_IN_UNIT * min(tokens, shard_bytes // BYTES_PER_TOKEN)
        packs = list(_packs(_divided(job, plan, spans), unit_tokens))
    units: list[Unit] = []
    for pack in packs:
        size = usual_size if units else first_size
        units.append(new_unit(manifest, pack, size))
    return units


def new_unit(manifest: Manifest, spans: Sequence[Span], size: ShardSize) -> Unit:
    return Unit(digest([manifest.identity, manifest.keep, spans, size]), tuple(spans), size)


def _shard_seconds(job: Job, job_seconds: float) -> float:
    """It grows in wide steps, so that a corpus that has changed a little is cut as before."""
    longest = _LONGEST_GPU_SECONDS if job.on_gpu else _LONGEST_SECONDS
    seconds = _SHORTEST_SECONDS
    while seconds < longest and 4 * seconds * _SHARDS_IN_SMALL_JOB <= job_seconds:
        seconds *= 4
    return min(seconds, longest)


def _packs(spans: Iterable[Span], unit_tokens: int) -> Iterator[list[Span]]:
    """A file's own name and size say whether a pack ends with it, so a new file changes one."""
    pack: list[Span] = []
    for span in spans:
        fraction = (estimated_tokens([span]) + _TOKENS_PER_FILE) / unit_tokens
        stands_alone = fraction >= 1 or span.row_groups is not None
        if stands_alone and pack:
            yield pack
            pack = []
        pack.append(span)
        if stands_alone or _chance(span.name) < fraction:
            yield pack
            pack = []
    if pack:
        yield pack


def _chance(name: str) -> float:
    """From 0 up to 1. The product mixes the checksums of names that are alike."""
    return zlib.crc32(name.encode()) * 2654435761 % 2**32 / 2**32


def _divided(job: Job, plan: Plan, spans: Sequence[Span]) -> Iterator[Span]:
    """Huge Parquet files become ranges of row groups, which need no staging to be spread."""
    huge = []
    for span in spans:
        is_large = span.size >= 2 * _ROW_GROUPS_BYTES
        if is_large and format_of(plan.files[span.name], job.reading) == "parquet":
            huge.append(span.name)
    with thread_pool(_FOOTERS_AT_ONCE) as pool:
        ranges = pool.map(_ranges_of_row_groups, [plan.files[name] for name in huge])
        ranges_by_name = dict(zip(huge, ranges, strict=True))
    for span in spans:
        if not ranges_by_name.get(span.name):
            yield span
            continue
        for row_groups in ranges_by_name[span.name]:
            yield msgspec.structs.replace(span, row_groups=row_groups)


def _ranges_of_row_groups(file: InputFile) -> list[RowGroups]:
    """There are none if the footer is damaged, which the worker that reads the file will report."""
    assert file.location
    try:
        with reading_errors(file), file.location.open() as raw:
            footer = pq.read_metadata(raw)
    except RequestError:
        return []
    ranges = []
    start = 0
    first_row = 0
    rows = 0
    for number in range(footer.num_row_groups):
        rows += footer.row_group(number).num_rows
        size = file.size * rows // max(1, footer.num_rows)
        if size >= _ROW_GROUPS_BYTES or number == footer.num_row_groups - 1:
            ranges.append(RowGroups(start, number + 1, first_row, size))
            start = number + 1
            first_row += rows
            rows = 0
    return ranges
