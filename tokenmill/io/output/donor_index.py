"""Which earlier part holds the results for a row's hash.

The index is a sorted file that workers map, so nobody holds it in memory.
"""

import secrets
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from tokenmill.io.location import Location
from tokenmill.io.output.part_file import Part
from tokenmill.io.output.store import Store
from tokenmill.io.stored_json import from_json, to_json

_ENTRY = np.dtype([("key", "<u8"), ("part", "<u8")])
_ROWS_SORTED_AT_ONCE = 1 << 22
_MOST_BUCKETS = 256  # each is an open file
_PARTS_AT_ONCE = 64
NEVER_DONATED = 0  # as a row's arithmetic version


class DonorIndex(NamedTuple):
    """What a worker is told."""

    name: str  # of its files in the staging folder
    with_failed_rows: bool  # whether a row's error is kept, or the row is tried again


def write_donor_index(store: Store, donors: Sequence[Part], with_failed_rows: bool) -> DonorIndex:
    index = DonorIndex(secrets.token_hex(16), with_failed_rows)
    paths = [part.location.path.removeprefix(store.folder.path + "/") for part in donors]
    (store.staging / f"{index.name}.json").write(to_json(paths))
    rows = sum(part.receipt.rows for part in donors)
    count = min(rows // _ROWS_SORTED_AT_ONCE + 1, _MOST_BUCKETS)
    with ExitStack() as stack:
        buckets = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count)]
        read_keys = partial(_keys_of, with_failed_rows=with_failed_rows)
        for first in range(0, len(donors), _PARTS_AT_ONCE):
            some = donors[first : first + _PARTS_AT_ONCE]
            for number, keys in enumerate(store.map(read_keys, some), first):
                _scatter(keys, number, buckets)
        with (store.staging / f"{index.name}.index").committing() as file:
            for bucket in buckets:
                file.write(_sorted(bucket).tobytes())
    return index


def is_donated(lines: np.ndarray, with_failed_rows: bool) -> np.ndarray:
    """For each line of a ledger."""
    is_trusted = lines["arithmetic_version"] != NEVER_DONATED
    return is_trusted if with_failed_rows else is_trusted & ~lines["failed"]


def _keys_of(part: Part, with_failed_rows: bool) -> np.ndarray:
    lines = part.lines()
    return np.sort(lines["hash"]["key"][is_donated(lines, with_failed_rows)])


def _scatter(keys: np.ndarray, part: int, buckets: Sequence[IO[bytes]]) -> None:
    """Each bucket takes an equal range of the sorted keys."""
    entries = np.empty(len(keys), _ENTRY)
    entries["key"] = keys
    entries["part"] = part
    bounds = [number * 2**64 // len(buckets) for number in range(1, len(buckets))]
    cuts = np.searchsorted(keys, np.array(bounds, np.uint64))
    for bucket, some in zip(buckets, np.split(entries, cuts), strict=True):
        bucket.write(some.tobytes())


def _sorted(bucket: IO[bytes]) -> np.ndarray:
    bucket.seek(0)
    entries = np.frombuffer(bucket.read(), _ENTRY)
    _, firsts = np.unique(entries["key"], return_index=True)
    return entries[firsts]


class OpenIndex:
    def __init__(self, store: Store, index: DonorIndex) -> None:
        self.with_failed_rows = index.with_failed_rows
        self._folder = store.folder
        self._paths = from_json((store.staging / f"{index.name}.json").read(), list[str])
        self._entries = _mapped(store.staging / f"{index.name}.index")

    def parts_holding(self, hashes: np.ndarray) -> np.ndarray:
        """For each hash, the number of a part that very likely holds it, or -1."""
        if not len(self._entries):
            return np.full(len(hashes), -1)
        order = np.argsort(hashes["key"])  # so that the file is read from start to end
        places = np.empty_like(order)
        places[order] = np.searchsorted(self._entries["key"], hashes["key"][order])
        entries = self._entries[places.clip(max=len(self._entries) - 1)]
        return np.where(entries["key"] == hashes["key"], entries["part"].astype(np.int64), -1)

    def location(self, part: int) -> Location:
        return self._folder / self._paths[part]


def _mapped(location: Location) -> np.ndarray:
    if not location.info().size:
        return np.zeros(0, _ENTRY)
    if location.is_local:
        return np.memmap(location.path, _ENTRY, "r")
    with tempfile.TemporaryFile() as copy, location.open() as file:
        shutil.copyfileobj(file, copy, 16 << 20)
        copy.flush()
        return np.memmap(copy, _ENTRY, "r")
