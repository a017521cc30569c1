"""Find an earlier job's inputs among today's, and stage their content for the audit."""

import posixpath
from collections import deque
from collections.abc import Mapping, Sequence

from tokenmill.io.output.format_1 import Input, OldPlan
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.names import by_name
from tokenmill.io.source.units import ShardSize, Span, Stream, Unit
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.scheduler.retries import Work, keyed, retried, seconds_to_reach_end
from tokenmill.scheduler.roles import Role
from tokenmill.tasks.settings import NO_LIMIT
from tokenmill.workers.calls import HashInput, StageContent
from tokenmill.workers.older_rows import StagedRows

_READ_HERE_BYTES = 256 << 20
_HASHING_SPEED = 10e6  # nominal, in bytes a second
_STAGED_SHARD = ShardSize(tokens=NO_LIMIT, bytes=32 << 20, first_tokens=NO_LIMIT)


def unchanged_inputs(old: OldPlan, planner: Planner) -> dict[str, InputFile]:
    """By their earlier names. A file with a new date or place may have the same bytes."""
    by_name = {file.name: file for file in planner.request.files}
    by_look = {_look(file.name, file.size): file for file in planner.request.files}
    unchanged = {}
    doubtful = []
    for source in old.inputs:
        file = by_name.get(source.name) or by_look.get(_look(source.name, source.size))
        if file is None or not has_same_size(source, file):
            continue
        if file.location and (file.name, file.modified) == (source.name, source.modified):
            unchanged[source.name] = file
        else:
            doubtful.append((source, file))
    hashes = _hash_all([file for _, file in doubtful], planner)
    for (source, file), sha256 in zip(doubtful, hashes, strict=True):
        if sha256 == source.sha256:
            unchanged[source.name] = file
    return unchanged


def _look(name: str, size: int) -> tuple[str, int]:
    return posixpath.basename(name), size


def has_same_size(source: Input, file: InputFile) -> bool:
    """The size of rows in memory depends on how they are held."""
    return file.location is None or file.size == source.size


def _hash_all(files: list[InputFile], planner: Planner) -> list[str]:
    if not files:
        return []
    planner.progress.begin("Checking inputs that have a new date", len(files), "files")
    works: deque[Work[tuple[int, str]]] = deque()
    for number, file in enumerate(files):
        call = HashInput(file, seconds_to_reach=file.size / _HASHING_SPEED)
        works.append(keyed(number, retried(call)))
    hashes = [""] * len(files)
    for number, sha256 in planner.executor.run(works, _is_read_on_ray(files, planner), Role.READ):
        hashes[number] = sha256
        planner.progress.advance(1)
    return hashes


def _is_read_on_ray(files: list[InputFile], planner: Planner) -> bool:
    size = sum(file.size for file in files if file.location)
    return size > _READ_HERE_BYTES and len(files) > 1 and planner.options.workers != 0


def stage_inputs_of_format_1(old: OldPlan, staged: StagedRows, planner: Planner) -> None:
    names = [source.name for source in old.inputs]
    rows = {source.name: source.rows for source in old.sources}
    _stage(names, unchanged_inputs(old, planner), rows, staged, planner)


def stage_inputs(earlier: Manifest, plan: Plan, staged: StagedRows, planner: Planner) -> None:
    """Edited ones too, since the ledgers' hashes tell which rows are as they were."""
    names = [span.name for unit in earlier.units for span in unit.spans]
    files = dict(plan.files) | by_name(planner.request.files, earlier.root)
    _stage(list(dict.fromkeys(names)), files, {}, staged, planner)


def _stage(
    names: Sequence[str],
    files: Mapping[str, InputFile],
    rows: Mapping[str, int],
    staged: StagedRows,
    planner: Planner,
) -> None:
    """The named inputs that are among the files. `rows` has what each gave, if that is known."""
    job = planner.job
    groups = [names] if job.joined else [[name] for name in names]
    works: deque[Work[None]] = deque()
    for group in groups:
        if any(name not in files for name in group):
            continue
        rows_before = rows.get(group[0])
        limit = planner.options.limit
        if limit and rows_before and not job.joined:  # what was left of it for this file
            limit = rows_before
        spans = tuple(Span(name, files[name].size, stamp="") for name in group)
        unit = Unit("", spans, _STAGED_SHARD)
        stream = Stream(unit, 0, tuple(files[name] for name in group), limit)
        seconds = seconds_to_reach_end(job, unit)
        works.append(retried(StageContent(stream, staged, rows_before, seconds_to_reach=seconds)))
    on_ray = _is_read_on_ray([files[name] for name in names if name in files], planner)
    planner.progress.begin("Reading the earlier inputs", len(works), "files")
    for _ in planner.executor.run(works, on_ray, Role.READ):
        planner.progress.advance(1)
