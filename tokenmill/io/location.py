"""A file or folder on a local disk or an object store. Errors that may pass are retried here."""

import errno
import io
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from tokenmill.errors import RequestError
from tokenmill.io.retry import with_retries
from tokenmill.io.uri import parse_uri, split_bucket

T = TypeVar("T")
TEMPORARY_NAME = re.compile(r"_writing-[0-9a-f]{16}")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")  # how Python holds such bytes of a name
_UPLOAD_BYTES = 60 << 20  # a whole number of the parts in which Arrow sends to S3
_LARGEST_COPY = 5 << 30  # that S3 makes of an object
_LOCAL = fs.LocalFileSystem()


@dataclass(frozen=True)
class Location:
    name: str  # absolute, Unicode, and free of credentials: the only form that is stored or shown
    path: str = field(repr=False)
    filesystem: fs.FileSystem = field(repr=False, compare=False)

    @staticmethod
    def parse(text: str | os.PathLike[str]) -> "Location":
        text = os.fspath(text)
        if text.startswith("file://"):
            text = unquote(text.removeprefix("file://"), errors="surrogateescape")
        if "://" not in text:
            path = os.path.abspath(os.path.expanduser(text))
            return Location(_local_name(path), path, _LOCAL)
        if _NOT_UTF8.search(text):
            raise RequestError("A URI must be UTF-8 text; check the inputs and the output.")
        uri = parse_uri(text)
        try:
            with _as_os_errors():
                filesystem, path = fs.FileSystem.from_uri(uri.encoded)
        except OSError:  # its message repeats the URI, secrets and all
            raise RequestError(
                f"Cannot open {uri.name}; check its scheme, bucket and options, and the network."
            ) from None
        return Location(uri.name, path.rstrip("/"), filesystem)

    @staticmethod
    def parse_all(texts: Iterable[str | os.PathLike[str]]) -> list["Location"]:
        """Those in one bucket share its client, which is slow to make."""
        parse_once = cache(Location.parse)
        locations = []
        for given in texts:
            text = os.fspath(given)
            if text.startswith(("s3://", "gs://")) and not _NOT_UTF8.search(text):
                bucket, key = split_bucket(text)
                locations.append(parse_once(bucket) / key if key else parse_once(bucket))
            else:
                locations.append(Location.parse(text))
        return locations

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> "Location":
        return self._at(f"{self.name.rstrip('/')}/{child}", f"{self.path.rstrip('/')}/{child}")

    def plus(self, suffix: str) -> "Location":
        return self._at(self.name + suffix, self.path + suffix)

    @property
    def parent(self) -> "Location":
        return self._at(self.name.rpartition("/")[0] or "/", self.path.rpartition("/")[0] or "/")

    @property
    def base_name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def info(self) -> fs.FileInfo:
        """Its type, size and time. Its `path` fails for a name that is not UTF-8."""
        return self._retried(lambda: self.filesystem.get_file_info([self._arrow_path])[0])

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def names(self) -> list[str]:
        """Of what lies directly in this folder. There are none if it does not exist."""
        if not self.is_local:
            return list(self.children())
        try:
            return self._retried(lambda: os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def children(self, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """By path relative to this folder. Arrow can list only names that are UTF-8."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        found = self._retried(lambda: self.filesystem.get_file_info(selector))
        return {info.path[len(self.path) :].lstrip("/"): info for info in found}

    def open(self) -> pa.NativeFile:
        return pa.PythonFile(_RetryingFile(self), mode="r")

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def write(self, data: bytes) -> None:
        def attempt() -> None:
            with self.committing() as file:
                file.write(data)

        with_retries(attempt, self.name)

    def delete(self) -> None:
        """Delete a file, or a folder with all that it holds."""
        kind = self.info().type
        with suppress(FileNotFoundError):
            if kind == fs.FileType.Directory:
                self._retried(lambda: self.filesystem.delete_dir(self._arrow_path))
            elif kind != fs.FileType.NotFound:
                self._retried(lambda: self.filesystem.delete_file(self._arrow_path))

    def move(self, target: "Location") -> None:
        """Put this file in the place of `target`, on the same storage."""
        if self.is_local:
            os.makedirs(target.parent.path, exist_ok=True)
            self._retried(lambda: os.replace(self.path, target.path))
            self._retried(target.parent._sync)
        else:
            self._retried(lambda: self.filesystem.copy_file(self.path, target.path))
            self.delete()

    @contextmanager
    def committing(self, scratch: "Location | None" = None) -> Iterator[IO[bytes]]:
        """A file that appears here whole, and durably, only if the block succeeds.

        Until then, what was here stays. The new file waits in the folder `scratch`, or else
        beside its final place.
        """
        waiting = (scratch or self.parent) / f"_writing-{secrets.token_hex(8)}"
        if not self.is_local:
            # Closing a stream publishes it even after an error, so finish the file first.
            with tempfile.NamedTemporaryFile(prefix="tokenmill-") as finished:
                yield finished
                finished.flush()
                self._publish(finished.name, waiting)
            return
        temporary = Path(waiting.path)
        temporary.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb+") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path)
        finally:
            temporary.unlink(missing_ok=True)
        self.parent._sync()

    def _publish(self, finished: str, waiting: "Location") -> None:
        # Some stores empty an object when an upload to it starts, so one is replaced by a copy.
        # What is too large for that relies on S3 and GCS publishing only a whole upload.
        if self.exists() and os.path.getsize(finished) <= _LARGEST_COPY:
            waiting._upload(finished)
            waiting.move(self)
        else:
            self._upload(finished)

    def _upload(self, finished: str) -> None:
        def attempt() -> None:
            with (
                open(finished, "rb") as file,
                self.filesystem.open_output_stream(self.path, compression=None) as upload,
            ):
                while block := file.read(_UPLOAD_BYTES):
                    upload.write(block)
                    upload.flush()  # or all that is not yet sent waits in memory

        # Ctrl-C would close the stream, and so publish half a file. It cannot reach a thread.
        with ThreadPoolExecutor(1) as thread:
            self._retried(lambda: thread.submit(attempt).result())

    def _sync(self) -> None:
        folder = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _at(self, name: str, path: str) -> "Location":
        return Location(_local_name(path) if self.is_local else name, path, self.filesystem)

    @property
    def _arrow_path(self) -> str | bytes:
        return os.fsencode(self.path) if self.is_local else self.path

    def _retried(self, action: Callable[[], T]) -> T:
        return with_retries(_as_os_errors()(action), self.name)


def _local_name(path: str) -> str:
    """A path that is not UTF-8 is known by its `file://` URI, which no other file's name can be."""
    return Path(path).as_uri() if _NOT_UTF8.search(path) else path


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """A file system written in Python, such as the hub's, raises its HTTP library's errors."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except (ValueError, NotImplementedError) as error:
        raise OSError(errno.EINVAL, str(error)) from error
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


class _RetryingFile(io.RawIOBase):
    """A file that is opened anew after a failed read, and goes on from where it was."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._file: pa.NativeFile | None = None
        self._position = 0
        self._size: int = location._retried(lambda: self._opened().size())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        count = left if size < 0 else min(size, left)
        if count == 0:
            return b""
        data = self._location._retried(lambda: self._read_once(count))
        self._position += len(data)
        return data

    def close(self) -> None:
        self._file = None  # Arrow closes a file that is dropped
        super().close()

    def _opened(self) -> pa.NativeFile:
        if self._file is None:
            self._file = self._location.filesystem.open_input_file(self._location._arrow_path)
        return self._file

    def _read_once(self, count: int) -> bytes:
        try:
            return self._opened().read_at(count, self._position)
        except Exception:
            self._file = None
            raise
