"""Read the state of a running or ended job from its output alone."""

import os
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.io.manifest import Manifest
from tokenmill.io.store import Store
from tokenmill.workers.totals import Totals


def open_output(output: str | os.PathLike[str]) -> tuple[Store, Manifest]:
    store = Store(Location.parse(output))
    try:
        manifest = store.read_manifest()
    except OSError as error:
        raise RequestError(f"Cannot read {store.output}: {error}") from None
    if manifest is None:
        problem = "is still reading its inputs" if store.is_running() else "holds no tokenmill job"
        raise RequestError(f"{store.output} {problem}.")
    return store, manifest


def read_status(output: str | os.PathLike[str]) -> dict[str, Any]:
    store, manifest = open_output(output)
    shards = len(manifest.shard_ends)
    status = {"rows_total": manifest.rows, "shards": shards, "settings": manifest.fingerprint}
    if store.succeeded() and (summary := store.read_summary()):
        return summary | status | {"state": "done", "shards_done": shards}
    totals, done = Totals(), 0
    for _, receipt in store.receipts():
        if receipt:
            totals.add(Totals(receipt["counts"]))
            done += 1
    return status | {
        "state": {True: "running", False: "stopped", None: "unfinished"}[store.is_running()],
        "task": manifest.fingerprint["task"],
        "model": manifest.models[0]["label"],
        "precision": manifest.models[0]["arithmetic"]["precision"],
        "shards_done": done,
        **{
            name: totals.counts[name]
            for name in ("rows", "failed_rows", "truncated_rows", "tokens")
        },
    }
