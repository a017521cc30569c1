"""Read the state of a running or ended job from its output alone."""

import os
from collections import Counter
from typing import Any, NamedTuple

import msgspec

from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.io.output import format_1
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import OVERWRITE, UPDATE, Store
from tokenmill.io.retry import reason_of
from tokenmill.job.fingerprint import with_defaults
from tokenmill.scheduler.inventory import Inventory, Tally

_STATES_BY_LOCK = {True: "running", False: "stopped", None: "unfinished"}


class Status(msgspec.Struct, omit_defaults=True):
    state: str  # done, damaged, running, stopped, or unfinished where no lock can tell
    task: str
    model: str
    precision: str
    settings: dict[str, Any]
    rows_total: int
    shards: int
    shards_done: int
    rows: int
    failed_rows: int
    truncated_rows: int
    tokens: int
    kind: str | None = None  # of a pending job: overwrite or update
    pending: "Status | None" = None  # a stopped job that would change this one
    summary: dict[str, Any] | None = None  # of a job that is done

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints: the summary's keys stand beside the others."""
        values: dict[str, Any] = msgspec.to_builtins(self)
        summary = values.pop("summary", {})
        return values | summary


def read_status(output: str | os.PathLike[str]) -> dict[str, Any]:
    store = Store(Location.parse(output))
    try:
        return _with_pending_job(store).as_dict()
    except OSError as error:
        raise RequestError(f"Cannot read {store.output}: {reason_of(error)}.") from None


def _with_pending_job(store: Store) -> Status:
    manifest = store.read_manifest()
    if manifest is None:
        problem = "is still reading its inputs" if store.is_running() else "holds no tokenmill job"
        raise RequestError(f"{store.output} {problem}.")
    pending = None
    for pending_store in (store.pending(UPDATE), store.pending(OVERWRITE)):
        planned = pending_store.read_manifest()
        if planned is None:
            continue
        pending = _progress(pending_store, planned, verify=False)
        if store.is_running() or not store.succeeded():
            return pending
    status = _of_job(store, manifest)
    status.pending = pending
    return status


def _of_job(store: Store, manifest: Manifest) -> Status:
    """A job is done only if every byte of its results is as it was written."""
    if not store.succeeded():
        return _progress(store, manifest, verify=False)
    status = _progress(store, manifest, verify=True)
    if store.single_file:
        is_whole = store.is_file_as_written() or store.holds_unrecorded_file()
    else:
        is_whole = status.shards_done == status.shards
    summary = store.read_summary()
    if not is_whole or summary is None:
        status.state = "damaged"
        return status
    status.state = "done"
    status.shards_done = status.shards
    status.summary = summary
    return status


class _Done(NamedTuple):
    counts: Counter[str]
    shards_done: int
    rows_total: int
    shards: int


def _done(store: Store, manifest: Manifest, verify: bool) -> _Done:
    if manifest.format == 1:
        old = format_1.read_plan(store)
        tally = Tally(manifest, format_1.committed_parts(store, old))
        return _Done(tally.counts, tally.shards, old.rows, len(old.shard_ends))
    inventory = Inventory.of(store, manifest.identity, verify)
    tally = Tally(manifest, inventory.parts_of(manifest))
    counts = tally.counts
    rows_total = counts["rows"]
    shards = sum(map(len, manifest.parts.values())) if not store.kind else 0
    if not inventory.is_whole(manifest):
        rows_total = tally.estimated_rows or 0
        shards = shards or max(
            tally.shards + 1, rows_total * tally.shards // max(1, counts["rows"])
        )
    return _Done(counts, tally.shards, rows_total, shards or tally.shards)


def _progress(store: Store, manifest: Manifest, verify: bool) -> Status:
    counts, shards_done, rows_total, shards = _done(store, manifest, verify)
    model = manifest.models[0]
    settings = with_defaults(manifest.fingerprint)
    return Status(
        state=_STATES_BY_LOCK[store.is_running()],
        task=manifest.fingerprint["task"],
        model=model.label,
        precision=model.precision,
        settings=settings | {"arithmetic_version": manifest.arithmetic_version},
        rows_total=rows_total,
        shards=shards,
        shards_done=shards_done,
        rows=counts["rows"],
        failed_rows=counts["failed_rows"],
        truncated_rows=counts["truncated_rows"],
        tokens=counts["tokens"],
        kind=store.kind,
    )
