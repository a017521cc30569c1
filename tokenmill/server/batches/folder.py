"""The private folder that holds files and batches. Several servers may share it.

    lock                    held while anything is added or deleted
    uploads/HEX             a file that is arriving, locked by its server
    files/ID.jsonl, ID.json a file's content, and its record
    batches/ID.json         a batch's record
    work/ID/                what a batch needs until it has ended

A record is written last and deleted first, each in one step. So a kill at any moment leaves only
things without a record, which a sweep removes.
"""

import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from tokenmill.errors import RequestError
from tokenmill.io.location import Location
from tokenmill.progress import file_size

Record = TypeVar("Record")


class Ids:
    """Ids of one kind. They sort by time, so a list can go on after one that has been deleted."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._pattern = re.compile(prefix + "[0-9a-f]{32}")

    def new(self) -> str:
        return f"{self._prefix}{time.time_ns():016x}{secrets.token_hex(8)}"

    def is_valid(self, text: str) -> bool:
        """Only such an id may become part of a path."""
        return self._pattern.fullmatch(text) is not None

    def among(self, folder: Path, suffix: str = "") -> list[str]:
        """Those that name something in the folder, oldest first."""
        names = [path.name.removesuffix(suffix) for path in folder.glob(f"*{suffix}")]
        return sorted(filter(self.is_valid, names))


class Folder:
    def __init__(self, path: str, quota_bytes: int) -> None:
        self.path = Path(path).expanduser().absolute()
        if "://" in path or os.path.isfile(self.path):
            raise RequestError("--batch-folder must name a folder on a local or mounted disk.")
        self.uploads = self.path / "uploads"
        self.files = self.path / "files"
        self.batches = self.path / "batches"
        self.work = self.path / "work"
        self._own_folders = (self.uploads, self.files, self.batches, self.work)
        self._quota_bytes = quota_bytes

    def is_in_use(self) -> bool:
        """It is made at the first upload, so that a server without batches needs no disk."""
        return self.uploads.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        for folder in (self.path, *self._own_folders):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.path / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def room(self) -> int:
        """The bytes that the quota has left."""
        sizes = {}  # by inode, since a batch links to its input
        for folder in self._own_folders:
            for parent, _, names in os.walk(folder):
                for name in names:
                    with suppress(FileNotFoundError):
                        found = os.stat(os.path.join(parent, name))
                        sizes[found.st_ino] = found.st_size
        return self._quota_bytes - sum(sizes.values())

    @property
    def full_message(self) -> str:
        return (
            f"The server's {file_size(self._quota_bytes)} for files and batches would be "
            "exceeded; delete some files, or start it with a larger --batch-quota-gb."
        )


def try_lock(path: Path) -> IO[bytes] | None:
    """The file, locked until it is closed or its process ends. None if it is locked, or gone."""
    try:
        file = path.open("rb+")
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """None if it is missing or damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def write_record(path: Path, record: object, scratch: Path | None = None) -> None:
    """Whole and durably. It waits in `scratch`, or else beside its place."""
    waiting_folder = Location.parse(scratch or path.parent)
    with Location.parse(path).committing(waiting_folder) as file:
        file.write(msgspec.json.encode(record))
