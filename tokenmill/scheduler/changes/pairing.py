"""Pair the equal rows of two outputs. The work is on disk, so memory does not grow with them."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path

import numpy as np

from tokenmill.scheduler.changes.value_hashes import mixed

RECORD = np.dtype(
    [
        ("signature", "u8"),  # a hash of all that makes two rows equal
        ("check", "u8"),  # more bits of it
        ("file", "u4"),  # a number for its `_file`
        ("row", "i8"),
        ("index", "i8"),  # among its side's records
    ]
)
# What became of a record, and where a new one's partner was.
OUTCOME = np.dtype([("fate", "u1"), ("file", "u4"), ("row", "i8")])
_RECORDS_IN_A_BUCKET = 1 << 17
# A bucket with more has very many copies of one row. It is paired a slice at a time, so some of
# its rows that have a partner may be left without.
_MOST_RECORDS_AT_ONCE = 1 << 20


class Fate(IntEnum):
    UNPAIRED = 0
    STAYED = 1
    MOVED = 2


class Side:
    """One output's records, in files. Equal rows share a bucket, and keep their order."""

    def __init__(self, folder: Path, records_of_larger_side: int) -> None:
        folder.mkdir()
        self.buckets = records_of_larger_side // _RECORDS_IN_A_BUCKET + 1
        self._folder = folder
        self._count = 0
        self._written = 0
        self._waiting: list[np.ndarray] = []

    def add(self, records: np.ndarray) -> None:
        records["index"] = np.arange(self._count, self._count + len(records))
        self._count += len(records)
        self._waiting.append(records)
        if self._count - self._written >= _RECORDS_IN_A_BUCKET:
            self._write_waiting()

    def finish(self) -> np.ndarray:
        """[record] of OUTCOME, all unpaired, and mapped from a file."""
        self._write_waiting()
        if not self._count:
            return np.zeros(0, OUTCOME)
        return np.memmap(self._folder / "outcomes", OUTCOME)

    def read(self, bucket: int) -> Iterator[np.ndarray]:
        with (self._folder / str(bucket)).open("rb") as file:
            while data := file.read(_MOST_RECORDS_AT_ONCE * RECORD.itemsize):
                yield np.frombuffer(data, RECORD)

    def _write_waiting(self) -> None:
        records = np.concatenate([np.zeros(0, RECORD), *self._waiting])
        buckets = records["signature"] % self.buckets
        order = np.argsort(buckets, kind="stable")
        starts = np.searchsorted(buckets[order], np.arange(1, self.buckets, dtype=np.uint64))
        for bucket, some in enumerate(np.split(records[order], starts)):
            self._append(str(bucket), some)
        # Written in full, since a full disk kills a process that writes to a mapped file's holes.
        self._append("outcomes", np.zeros(len(records), OUTCOME))
        self._written = self._count
        self._waiting = []

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(values.tobytes())


def pair_up(before: Side, after: Side) -> tuple[np.ndarray, np.ndarray]:
    """Each side's outcomes. Of several equal rows, those that kept their place are paired first."""
    of_before = before.finish()
    of_after = after.finish()
    for bucket in range(before.buckets):
        for old, new in zip(before.read(bucket), after.read(bucket), strict=False):
            for fate, key in ((Fate.STAYED, _signature_and_place), (Fate.MOVED, _signature)):
                old_rows, new_rows = _pair_by(key, old, new)
                partners = old[old_rows]
                paired = new["index"][new_rows]
                of_before["fate"][partners["index"]] = fate
                of_after["fate"][paired] = fate
                of_after["file"][paired] = partners["file"]
                of_after["row"][paired] = partners["row"]
                old = np.delete(old, old_rows)
                new = np.delete(new, new_rows)
    return of_before, of_after


def _signature(records: np.ndarray) -> np.ndarray:
    return records["signature"]


def _signature_and_place(records: np.ndarray) -> np.ndarray:
    place = mixed(records["file"]) + records["row"].astype(np.uint64)
    return records["signature"] + mixed(place)


def _pair_by(
    key: Callable[[np.ndarray], np.ndarray], old: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Indices into each. The nth old record with some key is paired with the nth new one."""
    old_keys = key(old)
    new_keys = key(new)
    old_order = np.argsort(old_keys, kind="stable")
    new_order = np.argsort(new_keys, kind="stable")
    old_keys = old_keys[old_order]
    new_keys = new_keys[new_order]

    nth = np.arange(len(new)) - np.searchsorted(new_keys, new_keys)  # [new], in sorted order
    partners = np.searchsorted(old_keys, new_keys) + nth
    has_partner = partners < np.searchsorted(old_keys, new_keys, side="right")
    old_rows = old_order[partners[has_partner]]
    new_rows = new_order[has_partner]
    agree = old["check"][old_rows] == new["check"][new_rows]
    return old_rows[agree], new_rows[agree]
