"""Read the state of a running or ended job from its output alone."""

import os
from typing import Any, NamedTuple

import msgspec

from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.io.output import format_1
from tokenmill.io.output.log import LOG
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import OVERWRITE, UPDATE, Store
from tokenmill.io.retry import reason_of
from tokenmill.job.fingerprint import with_defaults
from tokenmill.scheduler.activity import Activity, Process, retries_of
from tokenmill.scheduler.heartbeat import DONE, RUNNING, WAITING, Runs, read_runs
from tokenmill.scheduler.inventory import Inventory, Tally
from tokenmill.tasks.error_causes import errors_by_cause
from tokenmill.tasks.totals import Totals

_STOPPED = "stopped"
_DAMAGED = "damaged"
_UNFINISHED = "unfinished"  # where neither a heartbeat nor a lock can tell more
_FEW_PARTS = 2000


class BadFile(msgspec.Struct):
    file: str
    reason: str | None  # which only a part's receipt has


class Status(msgspec.Struct, kw_only=True):
    state: str
    # These four are known once the job has a plan.
    task: str | None = None
    model: str | None = None
    precision: str | None = None
    settings: dict[str, Any] = {}
    # Of the committed parts.
    rows: int = 0
    rows_total: int = 0
    shards_done: int = 0
    shards: int = 0
    total_is_estimate: bool = True
    failed_rows: int = 0
    errors: dict[str, int] = {}
    truncated_rows: int = 0
    tokens: int = 0
    bad_files: list[BadFile] = []
    # Of the processes.
    stage: str | None
    rows_per_second: float
    tokens_per_second: float
    seconds_left: float | None
    workers: int
    retries: dict[str, int]
    stopped_because: str | None
    shares: int | None
    processes: list[Process]
    log: str
    kind: str | msgspec.UnsetType = msgspec.UNSET  # of a pending job: overwrite or update
    pending: "Status | msgspec.UnsetType" = msgspec.UNSET  # a stopped job that would change this


class _Done(NamedTuple):
    tally: Tally
    rows_total: int
    shards: int
    is_estimate: bool


def read_status(output: str | os.PathLike[str]) -> dict[str, Any]:
    """What `--json` prints. A finished job's summary stands beside the other keys."""
    store = Store(Location.parse(output))
    try:
        return _read(store, read_runs(store.folder))
    except OSError as error:
        raise RequestError(f"Cannot read {store.output}: {reason_of(error)}.") from None


def _read(store: Store, runs: Runs) -> dict[str, Any]:
    manifest = store.read_manifest()
    if manifest is None and not runs.later and not store.is_running():
        raise RequestError(f"{store.output} holds no tokenmill job.")
    pending = _pending_job(store, runs)
    if pending and (pending.state == RUNNING or not store.succeeded()):
        return dict(msgspec.to_builtins(pending))
    if manifest is None or not store.succeeded() or _is_running_again(store, runs):
        return dict(msgspec.to_builtins(_unfinished(store, manifest, runs)))
    return _finished(store, manifest, runs, pending)


def _pending_job(store: Store, runs: Runs) -> Status | None:
    """Of two, the one that the last run worked on."""
    planned = []
    for pending in (store.pending(OVERWRITE), store.pending(UPDATE)):
        manifest = pending.read_manifest()
        if manifest:
            planned.append((pending, manifest))
    if not planned:
        return None
    pending, manifest = max(planned, key=lambda pair: Activity(runs.later, pair[1]).last_beat)
    return _unfinished(pending, manifest, runs)


def _is_running_again(store: Store, runs: Runs) -> bool:
    """A run that began before the summary was written is only about to end."""
    starts = [run.started for run in runs.later if run.state == RUNNING]
    return bool(starts) and max(starts) > store.finished_at()


def _unfinished(store: Store, manifest: Manifest | None, runs: Runs) -> Status:
    activity = Activity(runs.later, manifest)
    state = _state(store, activity)
    if manifest is None:
        return _status(store, state, activity, rows_left=0)
    tally = _reported_tally(store, activity) if state == RUNNING else None
    if tally:
        done = _estimated(tally)
    elif state == RUNNING and not store.kind and store.succeeded():
        done = _from_summary(store, manifest)
    else:
        done = _from_parts(store, manifest, verify=False)
    status = _status(store, state, activity, done.rows_total - done.tally.counts["rows"])
    return _with_job(status, store, manifest, done)


def _reported_tally(store: Store, activity: Activity) -> Tally | None:
    """A running job may have a million parts, and its processes have counted them already.

    But nobody reports the earlier parts of a share that has not started. A few can be opened.
    """
    tally = activity.tally()
    if tally and activity.has_absent_shares and tally.shards <= _FEW_PARTS:
        parts = sum(len(home.part_locations()) for home in store.all_homes())
        if tally.shards < parts <= _FEW_PARTS:
            return None
    return tally


def _state(store: Store, activity: Activity) -> str:
    is_locked = store.is_running()
    if activity.live or is_locked:
        return RUNNING
    if activity.is_waiting:
        return WAITING
    return _UNFINISHED if is_locked is None and not activity.runs else _STOPPED


def _finished(
    store: Store, manifest: Manifest, runs: Runs, pending: Status | None
) -> dict[str, Any]:
    """A job is done only if every byte of its results is as it was written."""
    done = _from_parts(store, manifest, verify=True)
    status = _with_job(_status(store, DONE, Activity([], manifest), 0), store, manifest, done)
    status.retries = retries_of(runs.finishing)
    status.pending = pending or msgspec.UNSET
    if store.single_file:
        is_whole = store.is_file_as_written() or store.holds_unrecorded_file()
    else:
        is_whole = status.shards_done == status.shards
    summary = store.read_summary()
    if not is_whole or summary is None:
        status.state = _DAMAGED
        return dict(msgspec.to_builtins(status))
    status.shards_done = summary["shards"]
    status.rows_total = summary["rows"]
    status.total_is_estimate = False
    return dict(msgspec.to_builtins(status)) | summary


def _from_parts(store: Store, manifest: Manifest, verify: bool) -> _Done:
    if manifest.format == 1:
        old = format_1.read_plan(store)
        tally = Tally(manifest, format_1.committed_parts(store, old))
        return _Done(tally, old.rows, len(old.shard_ends), is_estimate=False)
    inventory = Inventory.of(store, manifest.identity, verify)
    tally = Tally(manifest, inventory.parts_of(manifest))
    if inventory.is_whole(manifest):
        return _Done(tally, tally.counts["rows"], tally.shards, bool(tally.bad_files))
    done = _estimated(tally)
    if manifest.is_published and not store.kind:
        return done._replace(shards=manifest.part_count)
    return done


def _from_summary(store: Store, manifest: Manifest) -> _Done:
    summary = store.read_summary() or {}
    tally = Tally(manifest)
    for name in ("rows", "failed_rows", "truncated_rows", "tokens"):
        tally.counts[name] = summary.get(name, 0)
    tally.shards = summary.get("shards", 0)
    return _Done(tally, tally.counts["rows"], tally.shards, is_estimate=True)


def _estimated(tally: Tally) -> _Done:
    rows_total = tally.estimated_rows or 0
    shards = rows_total * tally.shards // max(1, tally.counts["rows"])
    return _Done(tally, rows_total, max(shards, tally.shards + 1), is_estimate=True)


def _status(store: Store, state: str, activity: Activity, rows_left: int) -> Status:
    return Status(
        state=state,
        stage=activity.stage,
        rows_per_second=activity.rows_per_second,
        tokens_per_second=activity.tokens_per_second,
        seconds_left=activity.seconds_left(rows_left),
        workers=activity.workers,
        retries=retries_of(activity.runs),
        stopped_because=activity.stopped_because() if state == _STOPPED else None,
        shares=activity.shares,
        processes=activity.processes(),
        log=(store.folder / LOG).name,
    )


def _with_job(status: Status, store: Store, manifest: Manifest, done: _Done) -> Status:
    model = manifest.models[0]
    settings = with_defaults(manifest.fingerprint)
    counts = done.tally.counts
    bad_files = sorted(done.tally.bad_files.items())
    return msgspec.structs.replace(
        status,
        task=manifest.fingerprint["task"],
        model=model.label,
        precision=model.precision,
        settings=settings | {"arithmetic_version": manifest.arithmetic_version},
        rows=counts["rows"],
        rows_total=done.rows_total,
        shards_done=done.tally.shards,
        shards=done.shards,
        total_is_estimate=done.is_estimate,
        failed_rows=counts["failed_rows"],
        errors=errors_by_cause(Totals(counts)),
        truncated_rows=counts["truncated_rows"],
        tokens=counts["tokens"],
        bad_files=[BadFile(name, reason or None) for name, reason in bad_files],
        kind=store.kind or msgspec.UNSET,
    )
