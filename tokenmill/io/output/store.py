"""A job's output folder. A committed part marks its shard as done, and holds its receipt.

A job that would change an earlier one, by overwriting it or by adding inputs, is pending: its
manifest and parts lie in a subfolder, and move up only when all of them are there.
"""

import copy
import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from tokenmill.errors import JobError, RequestError
from tokenmill.io import checksum
from tokenmill.io.location import TEMPORARY_NAME, Location
from tokenmill.io.output import lock
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.parquet import parquet_writer, write_tables
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.stored_json import from_json, to_json

SINGLE_FILES = (".parquet", ".jsonl", ".npy")
OVERWRITE = "overwrite"
ADDITION = "addition"
_MANIFEST = "_manifest.json"
_OWNER = "_owner"
_STAGING = "_staging"
_SUMMARY = "_summary.json"
_FILE_RECORD = "_file"
_SUCCESS = "_SUCCESS"
_PART = re.compile(r"part-(\d{10})\.parquet")
_STAGED = re.compile(
    rf"[0-9a-f]{{32}}[-\dof]*\.(arrows|json|npy)|shared-[0-9a-f]{{16}}|{TEMPORARY_NAME.pattern}"
)
_OWNER_TOKEN = re.compile(rb"[0-9a-f]{32}")
_RECEIPT_KEY = b"tokenmill"
_PARTS_AT_ONCE = 256


class FoundPart(NamedTuple):
    number: int
    receipt: Receipt | None  # None if the part is damaged
    crc32: int | None = None  # if every byte was read, and the part has no checksum of its own


class Store:
    def __init__(self, output: Location) -> None:
        self.output = output
        self.single_file = output if output.name.lower().endswith(SINGLE_FILES) else None
        self.folder = output.plus(".tokenmill") if self.single_file else output
        self.staging = self.folder / _STAGING
        # These differ for a pending job.
        self.kind: str | None = None
        self.home = self.folder  # of the manifest, the summary and the job's own parts
        self.first_part = 0  # earlier parts belong to the job that is being added to

    def pending(self, kind: str) -> "Store":
        pending = copy.copy(self)
        pending.kind = kind
        pending.home = self.folder / f"_pending-{kind}"
        return pending

    def addition_to(self, earlier: Manifest) -> "Store":
        pending = self.pending(ADDITION)
        # The one part of an empty corpus gives way to the first part with rows.
        pending.first_part = len(earlier.shard_ends) if earlier.rows else 0
        return pending

    def part(self, index: int) -> Location:
        folder = self.folder if index < self.first_part else self.home
        return folder / f"part-{index:010}.parquet"

    def part_numbers(self) -> list[int]:
        numbers = [number for number in _part_numbers(self.home) if number >= self.first_part]
        if self.first_part:
            numbers += [n for n in _part_numbers(self.folder) if n < self.first_part]
        return sorted(numbers)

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
            main = Store(self.output)
            if main.succeeded() and main.read_file_record() is None:  # format 1 kept no record
                return
        raise RequestError(
            f"{self.single_file} exists and is not an earlier job's; remove it, or choose "
            "another name."
        )

    def set_aside_changed_file(self) -> Location | None:
        """Keep a single file that is not as it was written: it may have been edited on purpose."""
        if not self.single_file or not self.single_file.exists():
            return None
        if any(record.matches(self.single_file) for record in self._file_records()):
            return None
        aside = self.folder / f"_changed-{secrets.token_hex(4)}"
        self.single_file.move(aside)
        return aside

    def _file_records(self) -> list[FileRecord]:
        stores = [Store(self.output), self.pending(OVERWRITE), self.pending(ADDITION)]
        records = [store.read_file_record() for store in stores]
        return [record for record in records if record]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second driver out. Where there are no locks, `check_owner` stops one of them."""
        is_new = self.folder.is_local and not self.folder.exists()
        with lock.locked(self.folder):
            try:
                yield
            except RequestError:
                if is_new and not self.part_numbers():
                    self._remove_unused_folder()
                raise

    def _remove_unused_folder(self) -> None:
        self._remove_scratch()
        for name in (_MANIFEST, _OWNER, lock.LOCK):
            (self.folder / name).delete()
        if not self.folder.names():
            self.folder.delete()

    def is_running(self) -> bool | None:
        return lock.is_locked(self.folder)

    def is_owner(self, owner: str) -> bool:
        return _read(self.folder / _OWNER) == owner.encode()

    def check_owner(self, owner: str) -> None:
        if not self.is_owner(owner):
            raise JobError(f"Another job has taken over {self.output}, so this one has stopped.")

    # What a job has recorded

    def holds_job(self) -> bool:
        return (self.home / _MANIFEST).exists()

    def read_manifest(self) -> Manifest | None:
        location = self.home / _MANIFEST
        data = _read(location)
        return None if data is None else Manifest.from_json(data, location.name)

    def write_manifest(self, manifest: Manifest) -> None:
        """Record the plan, and make its `owner()` the token that workers must find to commit."""
        _write_if_changed(self.folder / _OWNER, manifest.owner().encode())
        _write_if_changed(self.home / _MANIFEST, to_json(manifest))

    def read_summary(self) -> dict[str, Any] | None:
        """None if it is missing or damaged."""
        try:
            summary = json.loads(_read(self.home / _SUMMARY) or b"")
        except ValueError:
            return None
        return summary if isinstance(summary, dict) and "rows" in summary else None

    def read_file_record(self) -> FileRecord | None:
        return FileRecord.read(self.home / _FILE_RECORD)

    def write_file_record(self, record: FileRecord) -> None:
        record.write(self.home / _FILE_RECORD)

    def finished_file(self) -> FileRecord | None:
        """The record of the single file, if the job is finished and the file is whole."""
        if not self.holds_finished_file():
            return None
        record = self.read_file_record()
        return record if record and record.matches(self.output) else None

    def holds_finished_file(self) -> bool:
        """Then the job's parts are gone."""
        return self.single_file is not None and self.succeeded()

    def holds_unrecorded_file(self, manifest: Manifest) -> bool:
        """Format 1 kept no record of a single file. One is written once an audit has passed it."""
        is_older = manifest.format == 1 or bool(manifest.older_parts)
        if not is_older or not self.holds_finished_file():
            return False
        return self.output.exists() and self.read_file_record() is None

    def succeeded(self) -> bool:
        return (self.home / _SUCCESS).exists()

    # Parts

    def find_parts(self, verify: bool) -> Iterator[FoundPart]:
        """Every part there is, in order. `verify` reads every byte, and not only the footers."""
        numbers = self.part_numbers()
        read = partial(self._find_part, verify=verify)
        with _thread_pool(self.folder) as pool:
            for start in range(0, len(numbers), _PARTS_AT_ONCE):
                yield from pool.map(read, numbers[start : start + _PARTS_AT_ONCE])

    def _find_part(self, index: int, verify: bool) -> FoundPart:
        try:
            file = self.part(index).open()
        except FileNotFoundError:  # a running job has just moved it
            return FoundPart(index, None)
        with file:
            is_intact = verify and checksum.is_sealed(file)
            receipt = _read_receipt(file)
            if is_intact or not verify:
                return FoundPart(index, receipt)
            if receipt is None or receipt.is_sealed:
                return FoundPart(index, None)
            return FoundPart(index, receipt, checksum.crc32_of_file(file))

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """All results in order, a row group at a time."""
        for index in self.part_numbers():
            yield from self.tables_of_part(index, columns)

    def tables_of_part(self, index: int, columns: list[str] | None) -> Iterator[pa.Table]:
        with self.part(index).open() as file:
            part = pq.ParquetFile(file, pre_buffer=False)
            for group in range(part.num_row_groups):
                table = part.read_row_group(group, columns, use_threads=False)
                yield table.replace_schema_metadata()

    def commit_part(
        self,
        index: int,
        owner: str,
        schema: pa.Schema,
        tables: Iterable[pa.Table],
        receipt: Callable[[], Receipt],
        overlap: bool = False,
    ) -> None:
        """With `overlap`, another thread writes each table while the next is made."""
        with self.part(index).committing() as file:
            with parquet_writer(file, schema) as writer:
                write_tables(writer, tables, file if self.folder.is_local else None, overlap)
                writer.add_key_value_metadata(
                    {_RECEIPT_KEY: to_json(receipt()), checksum.PARQUET_KEY: checksum.BLANK}
                )
            checksum.seal_parquet(file)
            self.check_owner(owner)

    def remove_parts(self, first: int = 0) -> None:
        for index in self.part_numbers():
            if index >= first:
                self.part(index).delete()

    # Beginning and ending

    def mark_unfinished(self, first_missing: int) -> None:
        folder = self.folder if first_missing < self.first_part else self.home
        (folder / _SUCCESS).delete()
        (folder / _SUMMARY).delete()

    def finish(self, summary: dict[str, Any]) -> None:
        self._remove_scratch()
        (self.home / _SUMMARY).write(json.dumps(summary, indent=2).encode())
        _write_if_changed(self.home / _SUCCESS, b"")
        if self.single_file:
            self.remove_parts()
        if self.kind:
            self.move_up()
        else:  # the added inputs have been taken away again
            self.pending(ADDITION).home.delete()

    def move_up(self) -> None:
        """Put a finished pending job in the earlier one's place. If stopped, it can run again."""
        (self.folder / _SUCCESS).delete()
        # The manifest moves after the old parts have gone and before the new ones come, so its
        # place tells whose the parts are. A reader never sees both.
        if self.holds_job():
            if self.kind == OVERWRITE:
                self.pending(ADDITION).home.delete()
            Store(self.output).remove_parts(self.first_part)
            (self.home / _MANIFEST).move(self.folder / _MANIFEST)
        for name in sorted(self.home.names()):
            if _PART.fullmatch(name) or name in (_SUMMARY, _FILE_RECORD):
                (self.home / name).move(self.folder / name)
        (self.home / _SUCCESS).move(self.folder / _SUCCESS)
        self.home.delete()

    def _remove_scratch(self) -> None:
        """By name, since the user may have put files of their own among them."""
        _remove_matching(self.folder, TEMPORARY_NAME)
        _remove_matching(self.staging, _STAGED)
        if not self.staging.names():
            self.staging.delete()


def _read_receipt(file: pa.NativeFile) -> Receipt | None:
    try:
        return from_json(pq.read_metadata(file).metadata[_RECEIPT_KEY], Receipt)
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        return None  # Arrow raises OSError for a footer that it cannot parse


def _thread_pool(folder: Location) -> ThreadPoolExecutor:
    """Threads hide an object store's latency."""
    return ThreadPoolExecutor(1 if folder.is_local else 32)


def _part_numbers(folder: Location) -> list[int]:
    matches = map(_PART.fullmatch, folder.names())
    return [int(match[1]) for match in matches if match]


def _remove_matching(folder: Location, pattern: re.Pattern[str]) -> None:
    matching = [folder / name for name in folder.names() if pattern.fullmatch(name)]
    with _thread_pool(folder) as pool:
        list(pool.map(Location.delete, matching))


def _read(location: Location) -> bytes | None:
    return location.read() if location.exists() else None


def _write_if_changed(location: Location, data: bytes) -> None:
    if _read(location) != data:
        location.write(data)
