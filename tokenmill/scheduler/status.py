"""Read the state of a running or ended job from its output alone."""

import os
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import OVERWRITE, Store
from tokenmill.io.retry import reason_of
from tokenmill.job.fingerprint import with_defaults
from tokenmill.scheduler.plan import valid_receipts
from tokenmill.tasks.totals import Totals

Status = dict[str, Any]


def read_status(output: str | os.PathLike[str]) -> Status:
    store = Store(Location.parse(output))
    try:
        return _with_pending_job(store)
    except OSError as error:
        raise RequestError(f"Cannot read {store.output}: {reason_of(error)}.") from None


def _with_pending_job(store: Store) -> Status:
    manifest = store.read_manifest()
    if manifest is None:
        problem = "is still reading its inputs" if store.is_running() else "holds no tokenmill job"
        raise RequestError(f"{store.output} {problem}.")
    beside = {}
    for pending in (store.addition_to(manifest), store.pending(OVERWRITE)):
        if planned := pending.read_manifest():
            progress = _progress(pending, planned, verify=False) | {"kind": pending.kind}
            ran_last = store.is_owner(planned.owner())
            if ran_last and (store.is_running() or not store.succeeded()):
                return progress
            beside = {"pending": progress}
    return _of_job(store, manifest) | beside


def _of_job(store: Store, manifest: Manifest) -> Status:
    """A job is done only if every byte of its results is as it was written."""
    if not store.succeeded():
        return _progress(store, manifest, verify=False)
    status = _progress(store, manifest, verify=True)
    if not store.single_file:
        whole = status["shards_done"] == status["shards"]
    elif manifest.has_checksums:
        whole = store.finished_file() is not None
    else:
        whole = store.single_file.exists()
    summary = store.read_summary()
    if not whole or summary is None:
        return status | {"state": "damaged"}
    return status | summary | {"state": "done", "shards_done": status["shards"]}


def _progress(store: Store, manifest: Manifest, verify: bool) -> Status:
    totals = Totals()
    shards_done = 0
    for _, receipt in valid_receipts(store, manifest, verify):
        totals.add(Totals(receipt["counts"]))
        shards_done += 1
    counted = ("rows", "failed_rows", "truncated_rows", "tokens")
    return {
        "state": {True: "running", False: "stopped", None: "unfinished"}[store.is_running()],
        "task": manifest.fingerprint["task"],
        "model": manifest.models[0]["label"],
        "precision": manifest.models[0]["arithmetic"]["precision"],
        "settings": with_defaults(manifest.fingerprint),
        "rows_total": manifest.rows,
        "shards": len(manifest.shard_ends),
        "shards_done": shards_done,
        **{name: totals.counts[name] for name in counted},
    }
