"""A finished job's summary: what every job reports, and then what its task does."""

from collections import Counter
from typing import Any

import msgspec
import pyarrow as pa

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.io.output.manifest import Manifest
from tokenmill.job.request import Request
from tokenmill.scheduler.driver import Driver
from tokenmill.scheduler.plan import Layout
from tokenmill.tasks.base import SAMPLE_ROWS


class WorstRow(msgspec.Struct):
    index: int  # in the whole job
    file: str
    row: int


class JobSummary(msgspec.Struct, omit_defaults=True):
    task: str
    model: str
    model_sha256: str
    rows: int
    failed_rows: int
    null_rows: int
    truncated_rows: int
    tokens: int
    precision: str
    accuracy: dict[str, float] | None
    shards: int
    shards_reused: int
    shards_outdated: int  # computed again in this run, since a release changed their results
    arithmetic_versions: dict[str, int]  # how many shards each has computed
    devices: dict[str, int]  # how many shards each has computed
    workers: int
    max_tokens_from: str | None = None
    worst_rows: list[WorstRow] = []


def summarize(request: Request, driver: Driver) -> dict[str, Any]:
    """Flat, as `--json` prints it."""
    plan = driver.plan
    model = driver.job.models[0]
    # As the job began. Shards on another device have the same precision, or a higher one.
    arithmetic = Arithmetic.from_dict(plan.manifest.models[0].arithmetic)
    counts = driver.totals.counts
    of_job = JobSummary(
        task=driver.job.task,
        model=model.label,
        model_sha256=model.sha256,
        rows=counts["rows"],
        failed_rows=counts["failed_rows"],
        null_rows=counts["null_rows"],
        truncated_rows=counts["truncated_rows"],
        tokens=counts["tokens"],
        precision=arithmetic.precision,
        accuracy=arithmetic.accuracy,
        shards=len(plan),
        shards_reused=driver.shards_reused,
        shards_outdated=driver.shards_outdated,
        arithmetic_versions=_shards_by_version(plan.manifest),
        devices=dict(sorted(driver.shards_by_device.items())),
        workers=driver.executor.workers,
        max_tokens_from=request.origins.get("max_tokens"),
        worst_rows=[_worst_row(plan.layout, -int(place)) for _, place in driver.totals.worst],
    )
    of_input = request.describe_input(plan.manifest.inputs)
    of_task = driver.executor.local.task.summarize(driver.totals, _read_sample(driver))
    return dict(msgspec.to_builtins(of_job) | of_input | msgspec.to_builtins(of_task))


def summarize_again(request: Request, manifest: Manifest, stored: dict[str, Any]) -> dict[str, Any]:
    """For a job that had nothing to do, and has no parts to count."""
    of_this_run = {
        "shards_reused": len(manifest.shard_ends),
        "shards_outdated": 0,
        "arithmetic_versions": _shards_by_version(manifest),
    }
    return stored | request.describe_input(manifest.inputs) | of_this_run


def _shards_by_version(manifest: Manifest) -> dict[str, int]:
    versions = Counter(older.arithmetic_version for older in manifest.older_parts.values())
    versions[manifest.arithmetic_version] += len(manifest.shard_ends) - len(manifest.older_parts)
    return {str(version): count for version, count in sorted(versions.items()) if count}


def _read_sample(driver: Driver) -> pa.ChunkedArray | None:
    task = driver.executor.local.task
    if task.sampled_column is None:
        return None
    chunks = []
    for table in driver.store.tables([task.sampled_column]):
        chunks += table[0].drop_null().chunks
    return pa.chunked_array(chunks, task.fields()[task.sampled_column])[:SAMPLE_ROWS]


def _worst_row(layout: Layout, index: int) -> WorstRow:
    (part,) = layout.slices(index, index + 1)
    return WorstRow(index, part.file.name, part.start)
