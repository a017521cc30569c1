"""A job's output folder. A part is known by its receipt, wherever it lies and whatever its name.

A run that would change an earlier plan, or overwrite its job, is pending: its manifest and new
parts lie in a subfolder until all of them are there.
"""

import copy
import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from tokenmill.errors import MismatchError, RequestError, TakenOverError
from tokenmill.events import thread_pool
from tokenmill.io.location import TEMPORARY_NAME, Location
from tokenmill.io.output import lock, log
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.output.ledger import Ledger
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.part_file import Part, write_part
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.stored_json import to_json
from tokenmill.system import machine

T = TypeVar("T")
R = TypeVar("R")
SINGLE_FILES = (".parquet", ".jsonl", ".npy")
OVERWRITE = "overwrite"
UPDATE = "update"
_MANIFEST = "_manifest.json"
_OWNER = "_owner"
_STAGING = "_staging"
_SHARES = "_shares"
_SUMMARY = "_summary.json"
_FILE_RECORD = "_file"
_SUCCESS = "_SUCCESS"
_PART = re.compile(r"part-(?:u(\d{9})-|[0-9a-f]{32}-)?(\d{10})\.parquet")
_STAGED = re.compile(
    r"[0-9a-f]{32}[-\dof]*\.(arrows|index|json|npy|shard)|shared-[0-9a-f]{16}"
    f"|{TEMPORARY_NAME.pattern}"
)
_REMAINDERS = re.compile(r"_remainders-[0-9a-f]{16}\.zip")
_OWNER_TOKEN = re.compile(rb"[0-9a-f]{32}")
_THREADS_FOR_OBJECT_STORE = 64
_MOST_LOCAL_THREADS = 8
_FILES_AT_ONCE = 512


def part_name(unit_index: int, number: int) -> str:
    """These sort in input order, though a unit's count of shards is known only at its end."""
    if unit_index == 0:
        return f"part-{number:010}.parquet"
    return f"part-u{unit_index:09}-{number:010}.parquet"


def place_of(name: str) -> tuple[int, int]:
    """What `part_name` was given."""
    match = _PART.fullmatch(name)
    assert match
    return int(match[1] or 0), int(match[2])


class Store:
    def __init__(self, output: Location) -> None:
        self.output = output
        self.single_file = output if output.name.lower().endswith(SINGLE_FILES) else None
        self.folder = output.plus(".tokenmill") if self.single_file else output
        self.staging = self.folder / _STAGING
        self.shares = self.folder / _SHARES
        # These differ for a pending job.
        self.kind: str | None = None
        self.home = self.folder  # of the manifest and new parts

    def pending(self, kind: str) -> "Store":
        pending = copy.copy(self)
        pending.kind = kind
        pending.home = self.folder / f"_pending-{kind}"
        return pending

    @property
    def main(self) -> "Store":
        """The one that is not pending."""
        return Store(self.output)

    def all_homes(self) -> list["Store"]:
        return [self.main, self.pending(OVERWRITE), self.pending(UPDATE)]

    def map(self, action: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """In order. Threads hide an object store's latency, and share out local checksums."""
        threads = _THREADS_FOR_OBJECT_STORE
        if self.folder.is_local:
            threads = min(machine.cpus(), _MOST_LOCAL_THREADS)
        with thread_pool(threads) as pool:
            for start in range(0, len(items), _FILES_AT_ONCE):
                yield from pool.map(action, items[start : start + _FILES_AT_ONCE])

    def delete_all(self, locations: Sequence[Location]) -> None:
        list(self.map(Location.delete, locations))

    # Whose files these are

    def check_ownership(self) -> None:
        """Refuse an output that holds anything but an earlier job's files."""
        try:
            if self.folder.info().type == fs.FileType.File:
                raise RequestError(
                    f"The output {self.folder} is a file; name a folder, or a new .parquet, "
                    ".jsonl or .npy."
                )
            self.check_single_file()
            names = self.folder.names()
            if _MANIFEST in names and _OWNER in names:
                return
            foreign = [name for name in names if not self._is_left_by_a_start(name)]
        except OSError as error:
            raise RequestError(f"Cannot use the output {self.output}: {error}") from None
        if foreign:
            raise RequestError(
                f"The output {self.folder} holds other files, such as {min(foreign)}; choose a "
                "new or empty folder."
            )

    def _is_left_by_a_start(self, name: str) -> bool:
        """Whether a folder may hold this before it holds a manifest."""
        location = self.folder / name
        if name == _STAGING:
            return not location.info().is_file and all(map(_STAGED.fullmatch, location.names()))
        if name == log.LOG:
            return log.is_log_folder(location)
        if name == _OWNER:
            return location.info().is_file and bool(_OWNER_TOKEN.fullmatch(location.read()))
        if name in (lock.LOCK, "lost+found"):
            return True
        return name.startswith(".") or bool(TEMPORARY_NAME.fullmatch(name))

    def check_single_file(self) -> None:
        """Refuse a file at the output's name, unless a job here wrote it."""
        if not self.single_file or not self.single_file.exists():
            return
        if self.single_file.info().is_file:
            if any(record.resembles(self.single_file) for record in self._file_records()):
                return
            if self.succeeded() and self.main.read_file_record() is None:  # format 1 kept none
                return
        raise RequestError(
            f"{self.single_file} exists and is not an earlier job's; remove it, or choose "
            "another name."
        )

    def set_aside_changed_file(self) -> Location | None:
        """Keep a single file that is not as it was written: it may have been edited on purpose."""
        if not self.single_file or not self.single_file.exists():
            return None
        if self.is_file_as_written():
            return None
        aside = self.folder / f"_changed-{secrets.token_hex(4)}"
        self.single_file.move(aside)
        return aside

    def is_file_as_written(self) -> bool:
        """By the finished job, or by a pending one that was stopped just after."""
        return any(record.matches(self.output) for record in self._file_records())

    def _file_records(self) -> list[FileRecord]:
        records = [store.read_file_record() for store in self.all_homes()]
        return [record for record in records if record]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second driver out. Where there are no locks, `check_owner` stops one of them."""
        is_new = self.folder.is_local and not self.folder.exists()
        with lock.locked(self.folder):
            try:
                yield
            except RequestError:
                if is_new and not self.part_locations():
                    self._remove_unused_folder()
                raise

    def _remove_unused_folder(self) -> None:
        self.remove_scratch()
        for name in (_MANIFEST, _OWNER, log.LOG, lock.LOCK):
            (self.folder / name).delete()
        if not self.folder.names():
            self.folder.delete()

    def is_running(self) -> bool | None:
        return lock.is_locked(self.folder)

    def take_over(self, owner: str) -> None:
        """Make this the token that workers must find to commit."""
        _write_if_changed(self.folder / _OWNER, owner.encode())

    def is_owner(self, owner: str) -> bool:
        return _read(self.folder / _OWNER) == owner.encode()

    def check_owner(self, owner: str) -> None:
        if not self.is_owner(owner):
            raise TakenOverError(f"Another job has taken over {self.output}, so this one stopped.")

    # What a job has recorded

    @property
    def manifest_location(self) -> Location:
        return self.home / _MANIFEST

    def holds_job(self) -> bool:
        return self.manifest_location.exists()

    def read_manifest(self) -> Manifest | None:
        location = self.manifest_location
        data = _read(location)
        return None if data is None else Manifest.from_json(data, location.name)

    def manifest_if_readable(self) -> Manifest | None:
        try:
            return self.read_manifest()
        except MismatchError:
            return None

    def write_manifest(self, manifest: Manifest) -> None:
        _write_if_changed(self.manifest_location, to_json(manifest))

    def read_summary(self) -> dict[str, Any] | None:
        """None if it is missing or damaged."""
        try:
            summary = json.loads(_read(self.folder / _SUMMARY) or b"")
        except ValueError:
            return None
        return summary if isinstance(summary, dict) and "rows" in summary else None

    def read_file_record(self) -> FileRecord | None:
        return FileRecord.read(self.home / _FILE_RECORD)

    def write_file_record(self, record: FileRecord) -> None:
        record.write(self.home / _FILE_RECORD)

    def move_file_record_up(self) -> None:
        if self.kind:
            (self.home / _FILE_RECORD).move(self.folder / _FILE_RECORD)

    def finished_file(self) -> FileRecord | None:
        """The record of the single file, if the job is finished and the file is whole."""
        if not self.holds_finished_file():
            return None
        record = self.main.read_file_record()
        return record if record and record.matches(self.output) else None

    def holds_finished_file(self) -> bool:
        """Then the job's parts are gone."""
        return self.single_file is not None and self.succeeded()

    def holds_unrecorded_file(self) -> bool:
        """Format 1 kept no record of a single file."""
        if not self.holds_finished_file() or not self.output.exists():
            return False
        manifest = self.main.read_manifest()
        return manifest is not None and manifest.format == 1 and not self.main.read_file_record()

    def is_file_newer_than_its_job(self) -> bool:
        return bool(self.output.info().mtime_ns > (self.folder / _SUCCESS).info().mtime_ns)

    def new_remainders(self) -> Location:
        """The file's record names those that count."""
        return self.folder / f"_remainders-{secrets.token_hex(8)}.zip"

    def remove_other_remainders(self) -> None:
        record = self.main.read_file_record()
        for name in self.folder.names():
            if record and _REMAINDERS.fullmatch(name) and name != record.remainders:
                (self.folder / name).delete()

    def succeeded(self) -> bool:
        return (self.folder / _SUCCESS).exists()

    def finished_at(self) -> float:
        """When a run last finished the output, by the storage's clock."""
        return float((self.folder / _SUMMARY).info().mtime_ns or 0) / 1e9

    # Parts

    def part_locations(self) -> list[Location]:
        """Those in its home, by name. For a finished folder, that is its results in order."""
        return [self.home / name for name in sorted(self.home.names()) if _PART.fullmatch(name)]

    def new_part(self, unit_index: int, label: str, number: int) -> Location:
        """A pending part goes by a `label`, so as not to replace one that may be a donor."""
        if self.kind:
            return self.home / f"part-{label}-{number:010}.parquet"
        return self.home / part_name(unit_index, number)

    def commit_part(
        self,
        location: Location,
        owner: str,
        schema: pa.Schema,
        tables: Iterable[pa.Table],
        records: Callable[[], tuple[Receipt, Ledger]],
        overlap: bool = False,
    ) -> Part:
        """With `overlap`, another thread writes each table while the next is made."""
        with location.committing() as file:
            receipt = write_part(file, schema, tables, records, location.is_local, overlap)
            self.check_owner(owner)
        return Part(location, receipt)

    # Beginning and ending

    def mark_unfinished(self) -> None:
        (self.folder / _SUCCESS).delete()
        (self.folder / _SUMMARY).delete()

    def mark_finished(self, summary: dict[str, Any]) -> None:
        (self.folder / _SUMMARY).write(json.dumps(summary, indent=2).encode())
        _write_if_changed(self.folder / _SUCCESS, b"")

    def remove_scratch(self) -> None:
        """By name, since the user may have put files of their own among them."""
        self.shares.delete()
        self._remove_matching(self.folder, TEMPORARY_NAME)
        self._remove_matching(self.staging, _STAGED)
        if not self.staging.names():
            self.staging.delete()

    def _remove_matching(self, folder: Location, pattern: re.Pattern[str]) -> None:
        self.delete_all([folder / name for name in folder.names() if pattern.fullmatch(name)])


def _read(location: Location) -> bytes | None:
    return location.read() if location.exists() else None


def _write_if_changed(location: Location, data: bytes) -> None:
    if _read(location) != data:
        location.write(data)
