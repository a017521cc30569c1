"""A finished job's summary: what every job reports, and then what its task does."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.ragged import offsets_of
from tokenmill.errors import JobError
from tokenmill.io.output.ledger import first_results
from tokenmill.io.output.part_file import Part, read_part
from tokenmill.io.source.inputs import IN_MEMORY
from tokenmill.job.request import Request
from tokenmill.options import DEFAULT_DEVICE
from tokenmill.scheduler.driver import Driver
from tokenmill.tasks.base import SAMPLE_ROWS, Task
from tokenmill.tasks.error_causes import errors_by_cause
from tokenmill.tasks.totals import Totals


class WorstRow(msgspec.Struct):
    index: int  # in the whole job
    file: str
    row: int


class JobSummary(msgspec.Struct, omit_defaults=True):
    task: str
    model: str
    model_sha256: str
    rows: int
    rows_computed: int  # in this run
    rows_reused: int
    failed_rows: int
    null_rows: int
    errors: dict[str, int]  # the failed rows, by cause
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


class Sums(NamedTuple):
    """Of all a job's receipts."""

    totals: Totals
    shards_by_device: Counter[str]


def add_up(driver: Driver, verify: bool) -> Sums:
    """A part may have been removed meanwhile or, without a lock, replaced by another job."""
    sums = Sums(Totals(), Counter())
    parts = driver.parts()
    locations = [part.location for part in parts]
    stored = driver.store.map(partial(read_part, verify=verify), locations)
    for part, found in zip(parts, stored, strict=True):
        if found is None or not found.receipt.is_of_same_shard(part.receipt):
            raise JobError(
                f"A part of {driver.store.output} changed while the job ran; run the same command "
                "to mend it."
            )
        receipt = found.receipt
        first_row = sums.totals.counts["rows"]
        worst = [[badness, place - first_row] for badness, place in receipt.worst]
        sums.totals.add(Totals(Counter(receipt.counts), worst))
        sums.shards_by_device[receipt.settings.get("device", DEFAULT_DEVICE)] += 1
    return sums


def summarize(request: Request, driver: Driver, sums: Sums, shards_outdated: int) -> dict[str, Any]:
    """Flat, as `--json` prints it."""
    model = driver.job.models[0]
    task = driver.executor.local.task
    parts = driver.parts()
    # As the job began. Shards on another device have the same precision, or a higher one.
    arithmetic = Arithmetic.from_dict(driver.plan.manifest.models[0].arithmetic)
    counts = sums.totals.counts
    versions = Counter(part.receipt.arithmetic_version for part in parts)
    of_job = JobSummary(
        task=driver.job.task,
        model=model.label,
        model_sha256=model.sha256,
        rows=counts["rows"],
        rows_computed=driver.rows_computed,
        rows_reused=max(0, counts["rows"] - driver.rows_computed),
        failed_rows=counts["failed_rows"],
        null_rows=counts["null_rows"],
        errors=errors_by_cause(sums.totals),
        truncated_rows=counts["truncated_rows"],
        tokens=counts["tokens"],
        precision=arithmetic.precision,
        accuracy=arithmetic.accuracy,
        shards=len(parts),
        shards_reused=max(0, len(parts) - driver.shards_computed),
        shards_outdated=shards_outdated,
        arithmetic_versions={str(version): count for version, count in sorted(versions.items())},
        devices=dict(sorted(sums.shards_by_device.items())),
        workers=driver.executor.workers,
        max_tokens_from=request.origins.get("max_tokens"),
        worst_rows=[_worst_row(parts, -int(place)) for _, place in sums.totals.worst],
    )
    of_input = request.describe_input(driver.columns.schemas())
    of_task = task.summarize(sums.totals, _read_sample(task, parts))
    return dict(msgspec.to_builtins(of_job) | of_input | msgspec.to_builtins(of_task))


def summarize_again(request: Request, stored: dict[str, Any]) -> dict[str, Any]:
    """For a job that had nothing to do."""
    of_input = request.describe_input() | {"dialects": stored["dialects"]}
    of_this_run = {
        "rows_computed": 0,
        "rows_reused": stored["rows"],
        "shards_reused": stored["shards"],
        "shards_outdated": 0,
    }
    return stored | of_input | of_this_run


def _read_sample(task: Task, parts: Sequence[Part]) -> pa.ChunkedArray | None:
    if task.sampled_column is None:
        return None
    sample = pa.array([], task.fields()[task.sampled_column])
    step = 1  # it doubles whenever too many are held, as after a corpus has grown
    for part in parts:
        for table in part.tables([task.sampled_column]):
            found = table[0].drop_null().combine_chunks().cast(sample.type)
            sample = pa.concat_arrays([sample, found[::step]])
            if len(sample) > 2 * SAMPLE_ROWS:
                sample = sample[::2]
                step *= 2
    if len(sample) <= SAMPLE_ROWS:
        return pa.chunked_array([sample])
    spread = np.linspace(0, len(sample) - 1, SAMPLE_ROWS).astype(int)
    return pa.chunked_array([sample.take(spread)])


def _worst_row(parts: Sequence[Part], index: int) -> WorstRow:
    starts = offsets_of([part.receipt.rows for part in parts])
    place = int(np.searchsorted(starts, index, "right")) - 1
    part = parts[place]
    row = index - starts[place]
    names = pa.concat_tables(part.tables(["_file", "_row"]))
    result = first_results(part.lines())[row]
    file = names["_file"][result].as_py() or IN_MEMORY
    return WorstRow(index, file, names["_row"][result].as_py())
