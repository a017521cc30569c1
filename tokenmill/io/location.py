"""A file or folder on a local disk or an object store."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from pyarrow import fs

from tokenmill.errors import RequestError

TEMPORARY_PREFIX = "_writing-"
_UPLOAD_BUFFER = 64 << 20


@dataclass(frozen=True)
class Location:
    name: str  # absolute, and free of credentials: the only form that is stored or shown
    path: str = field(repr=False)
    filesystem: fs.FileSystem = field(repr=False, compare=False)

    @staticmethod
    def parse(text: str | os.PathLike[str]) -> "Location":
        text = os.fspath(text).removeprefix("file://")
        if "://" not in text:
            path = os.path.abspath(os.path.expanduser(text))
            return Location(path, path, fs.LocalFileSystem())
        scheme, _, rest = text.partition("://")
        # What precedes an @ is credentials, unless it reads as a bucket and a path.
        place = re.sub(r"^([^/]*|[^/:]*:.*)@", "", rest.partition("?")[0])
        name = f"{scheme}://{place.rstrip('/')}"
        try:
            filesystem, path = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError):  # its message repeats the URI, secrets and all
            raise RequestError(
                f"Cannot open {name}; check its scheme, bucket and options."
            ) from None
        return Location(name, path.rstrip("/"), filesystem)

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> "Location":
        return Location(
            f"{self.name.rstrip('/')}/{child}", f"{self.path.rstrip('/')}/{child}", self.filesystem
        )

    def plus(self, suffix: str) -> "Location":
        return Location(self.name + suffix, self.path + suffix, self.filesystem)

    @property
    def parent(self) -> "Location":
        return Location(
            self.name.rpartition("/")[0] or "/",
            self.path.rpartition("/")[0] or "/",
            self.filesystem,
        )

    @property
    def base_name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def children(self, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """By path relative to this folder."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return {
            info.path[len(self.path) :].lstrip("/"): info
            for info in self.filesystem.get_file_info(selector)
        }

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def write(self, data: bytes) -> None:
        with self.committing() as file:
            file.write(data)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            if self.info().type == fs.FileType.Directory:
                self.filesystem.delete_dir(self.path)
            elif self.exists():
                self.filesystem.delete_file(self.path)

    @contextmanager
    def committing(self, scratch: "Location | None" = None) -> Iterator[BinaryIO]:
        """A file that appears here whole, and durably, only if the block succeeds.

        On a local disk it is written in the folder `scratch`, or else beside its final place.
        """
        if not self.is_local:
            # Closing a stream publishes it even after an error, so finish the file first.
            with tempfile.TemporaryFile() as file:
                yield file
                file.seek(0)
                upload = self.filesystem.open_output_stream(self.path, compression=None)
                try:
                    with upload:
                        shutil.copyfileobj(file, upload, _UPLOAD_BUFFER)
                except BaseException:
                    with suppress(OSError):
                        self.delete()
                    raise
            return
        temporary = Path((scratch or self.parent).path, TEMPORARY_PREFIX + secrets.token_hex(8))
        temporary.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path)
        finally:
            temporary.unlink(missing_ok=True)
        folder = os.open(self.parent.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
