"""Uploaded files, and the results of batches."""

import fcntl
import os
from pathlib import Path
from typing import IO

from tokenmill.io.location import TEMPORARY_NAME
from tokenmill.server.batches.folder import Folder, Ids, read_record, try_lock, write_record
from tokenmill.server.batches.objects import Expiry, FileObject, Purpose, now
from tokenmill.server.errors import HttpError

FILE_IDS = Ids("file-")


class Files:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def content(self, file_id: str) -> Path:
        return self._folder.files / f"{file_id}.jsonl"

    def _record(self, file_id: str) -> Path:
        return self._folder.files / f"{file_id}.json"

    def ids(self) -> list[str]:
        return FILE_IDS.among(self._folder.files, ".json")

    def read(self, file_id: str) -> FileObject | None:
        if not FILE_IDS.is_valid(file_id):
            return None
        file = read_record(self._record(file_id), FileObject)
        if file is None or file.has_expired:
            return None
        return file

    def get(self, file_id: str) -> FileObject:
        file = self.read(file_id)
        if file is None:
            raise HttpError(404, f"There is no file {file_id[:100]!r}; /v1/files lists them.")
        return file

    def open(self, file_id: str) -> IO[bytes]:
        return self.content(file_id).open("rb")

    def reserve(self, size: int) -> IO[bytes]:
        """A locked file for an upload. It starts at its largest size, which the quota counts."""
        with self._folder.locked():
            if size > self._folder.room():
                raise HttpError(413, self._folder.full_message, "file", "storage_full")
            upload = (self._folder.uploads / FILE_IDS.new()).open("xb")
            fcntl.flock(upload, fcntl.LOCK_EX)
            upload.truncate(size)
        return upload

    def add(
        self,
        written: IO[bytes],
        file_id: str,
        filename: str,
        purpose: Purpose,
        expiry: Expiry | None,
    ) -> FileObject:
        """Move a file in, from elsewhere in the folder. It ends where it was last written."""
        size = written.truncate()
        written.flush()
        os.fsync(written.fileno())
        created_at = now()
        file = FileObject(
            id=file_id,
            bytes=size,
            created_at=created_at,
            expires_at=created_at + expiry.seconds if expiry else None,
            filename=filename,
            purpose=purpose,
        )
        with self._folder.locked():
            os.replace(written.name, self.content(file_id))
            write_record(self._record(file_id), file)
        return file

    def delete(self, file_id: str) -> None:
        self.get(file_id)
        with self._folder.locked():
            self._remove(file_id)

    def _remove(self, file_id: str) -> None:
        self._record(file_id).unlink(missing_ok=True)
        self.content(file_id).unlink(missing_ok=True)

    def sweep(self) -> None:
        """Remove expired files, and what a killed server left."""
        folder = self._folder
        with folder.locked():
            for upload_id in FILE_IDS.among(folder.uploads):
                abandoned = try_lock(folder.uploads / upload_id)
                if abandoned:
                    discard(abandoned)
            for file_id in FILE_IDS.among(folder.files, ".jsonl"):
                file = read_record(self._record(file_id), FileObject)
                has_expired = file is not None and file.has_expired
                if has_expired or not self._record(file_id).exists():
                    self._remove(file_id)
            for path in folder.files.iterdir():
                if TEMPORARY_NAME.fullmatch(path.name):
                    path.unlink()


def discard(upload: IO[bytes]) -> None:
    """Close an upload, and delete it unless it has been added."""
    Path(upload.name).unlink(missing_ok=True)
    upload.close()
