"""An output's lists of changes: one for each revision that followed another.

A list is written before its revision is published, and waits among the pending parts.
"""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenmill.io.location import Location
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.part_file import Part
from tokenmill.io.output.store import OVERWRITE, UPDATE, Store
from tokenmill.io.stored_schema import decode_schema
from tokenmill.scheduler.changes.listing import read_counts, write_changes
from tokenmill.scheduler.driver import Driver

_FOLDER = "_changes"
_NAME = re.compile(r"\d{10}\.parquet")


class ChangesSummary(msgspec.Struct):
    revision: int
    rows_added: int = 0
    rows_removed: int = 0
    changes: str | None = None  # the list that this run published


def _name(revision: int) -> str:
    return f"{revision:010}.parquet"


def _waiting(store: Store, revision: int) -> Location:
    return store.pending(UPDATE).home / _name(revision)


def list_changes(driver: Driver, earlier: Manifest, adopted: Sequence[Part]) -> None:
    """If the earlier plan was ever finished. `adopted` stand for results that were not parts."""
    store = driver.store
    target = _waiting(store, driver.plan.manifest.revision)
    # Format 1 shows only by _SUCCESS that it was finished, and a stopped run may have removed that.
    if not (earlier.is_published or store.succeeded() or target.exists()):
        return
    before = adopted or _published_parts(driver, earlier)
    summary = store.read_summary()
    if not before or (summary and summary["rows"] != sum(part.receipt.rows for part in before)):
        target.delete()  # a gap tells its readers more than a list that lacks some rows
        driver.progress.note(
            "Some earlier results were damaged or missing, so the changes cannot be listed; "
            "rebuild any index of this output."
        )
        return
    driver.progress.begin("Listing the changes")
    shows_kept_columns = not store.output.name.lower().endswith(".npy")
    write_changes(before, driver.parts(), shows_kept_columns, target)


def _published_parts(driver: Driver, earlier: Manifest) -> list[Part]:
    """None of them, if any is missing."""
    by_shard: dict[tuple[str, int], Part] = {}
    kept = decode_schema(earlier.kept)
    for part in driver.inventory.all_parts:
        if not part.receipt.keeps(kept):
            continue
        shard = (part.receipt.unit, part.receipt.number)
        # A pending part was written again, unless a stopped run has left no other.
        if shard not in by_shard or part.location.parent == driver.store.folder:
            by_shard[shard] = part
    shards = []
    for unit_id in earlier.unit_ids:
        shards += [(unit_id, number) for number in range(len(earlier.parts[unit_id]))]
    if any(shard not in by_shard for shard in shards):
        return []
    return [by_shard[shard] for shard in shards]


def describe(store: Store, revision: int) -> dict[str, Any]:
    """For the summary, just before that revision is published."""
    waiting = _waiting(store, revision)
    summary = ChangesSummary(revision)
    if store.kind != OVERWRITE and waiting.exists():
        counts = read_counts(waiting)
        published = store.folder / _FOLDER / _name(revision)
        summary = ChangesSummary(revision, counts.rows_added, counts.rows_removed, published.name)
    return msgspec.structs.asdict(summary)


def publish_lists(store: Store, revision: int) -> None:
    """An earlier one still waits if its publishing was stopped. A later one is of a dead plan."""
    home = store.pending(UPDATE).home
    for name in sorted(home.names()):
        if _NAME.fullmatch(name) and name <= _name(revision):
            (home / name).move(store.folder / _FOLDER / name)


def delete_lists(store: Store) -> None:
    """By name, since the user may have put files of their own among them."""
    for folder in (store.folder / _FOLDER, store.pending(UPDATE).home):
        store.delete_all([folder / name for name in folder.names() if _NAME.fullmatch(name)])
