"""The records of batches, and the folder of each that has not ended.

After a batch is created, only the holder of its lock changes its record. A cancellation, which any
server may receive, is therefore a file of its own.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from tokenmill.server.batches.files import Files
from tokenmill.server.batches.folder import Folder, Ids, read_record, try_lock, write_record
from tokenmill.server.batches.objects import ENDED, Batch, Expiry
from tokenmill.server.config import ServerConfig
from tokenmill.server.errors import HttpError
from tokenmill.server.models import ServedModels

BATCH_IDS = Ids("batch_")


class Origin(Struct):
    """The server that accepted a batch. Whichever server runs the batch, these decide its bits."""

    config: ServerConfig
    working_folder: str  # for the config's relative paths
    models: list[dict[str, Any]]  # as `describe_models` gives them


def describe_models(models: ServedModels) -> list[dict[str, Any]]:
    """What may change behind a config's names: a model's file, and a served job's settings."""
    described = []
    for model in models.all:
        described.append({"sha256": model.file.sha256, "options": model.job_options()})
    return described


class Order(Struct):
    """What running a batch needs, and clients are not shown."""

    origin: Origin
    output_expiry: Expiry | None
    # Chosen before the files are added, so that a second attempt replaces the first one's.
    output_file_id: str | None = None
    error_file_id: str | None = None


class Work:
    """The folder of a batch that has not ended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.order = path / "order.json"
        self.input = path / "input.jsonl"
        self.lock = path / "lock"
        self.cancel = path / "cancel"

    def cancelling_at(self) -> int | None:
        try:
            return int(self.cancel.stat().st_mtime)
        except FileNotFoundError:
            return None


class Store:
    def __init__(self, path: str, quota_gb: int) -> None:
        self.folder = Folder(path, quota_gb << 30)
        self.files = Files(self.folder)

    def work(self, batch_id: str) -> Work:
        return Work(self.folder.work / batch_id)

    def _record(self, batch_id: str) -> Path:
        return self.folder.batches / f"{batch_id}.json"

    def ids(self) -> list[str]:
        return BATCH_IDS.among(self.folder.batches, ".json")

    def unfinished_ids(self) -> list[str]:
        return BATCH_IDS.among(self.folder.work)

    def read(self, batch_id: str) -> Batch | None:
        if not BATCH_IDS.is_valid(batch_id):
            return None
        batch = read_record(self._record(batch_id), Batch)
        if batch and batch.status not in ENDED:
            batch.cancelling_at = self.work(batch_id).cancelling_at()
            if batch.cancelling_at:
                batch.status = "cancelling"
        return batch

    def get(self, batch_id: str) -> Batch:
        batch = self.read(batch_id)
        if batch is None:
            raise HttpError(404, f"There is no batch {batch_id[:100]!r}; /v1/batches lists them.")
        return batch

    def has_ended(self, batch_id: str) -> bool:
        """One without a record counts too."""
        batch = self.read(batch_id)
        return batch is None or batch.status in ENDED

    def save(self, batch: Batch) -> None:
        write_record(self._record(batch.id), batch, scratch=self.work(batch.id).path)

    def create(self, batch: Batch, order: Order) -> None:
        if self.files.get(batch.input_file_id).purpose != "batch":
            message = "That file holds a batch's results; name one that was uploaded."
            raise HttpError(422, message, "input_file_id")
        work = self.work(batch.id)
        with self.folder.locked():
            if self.folder.room() <= 0:
                raise HttpError(413, self.folder.full_message, code="storage_full")
            work.path.mkdir()
            work.lock.touch()
            # A link, so that the client may delete its file at once.
            os.link(self.files.content(batch.input_file_id), work.input)
            write_record(work.order, order)
            self.save(batch)

    def cancel(self, batch_id: str) -> Batch:
        status = self.get(batch_id).status
        if status in ("finalizing", "completed", "failed"):
            raise HttpError(400, f"The batch is {status}, and so cannot be cancelled.")
        work = self.work(batch_id)
        with suppress(FileNotFoundError, FileExistsError):  # it is ended, or cancelling
            work.cancel.touch(exist_ok=False)
        lock = try_lock(work.lock)
        if lock:
            with lock:
                self._cancel_if_waiting(self.get(batch_id))
        return self.get(batch_id)

    def _cancel_if_waiting(self, batch: Batch) -> None:
        """One that has not begun has no results to save, and need not wait for its turn."""
        if batch.status == "cancelling" and batch.in_progress_at is None:
            batch.move_to("cancelled")
            self.save(batch)
            shutil.rmtree(self.work(batch.id).path, ignore_errors=True)

    def sweep(self) -> None:
        """Remove expired files, ended batches' work, and what a killed server left."""
        if not self.folder.is_in_use():
            return
        self.files.sweep()
        with self.folder.locked():
            ended = list(filter(self.has_ended, self.unfinished_ids()))
        for batch_id in ended:
            shutil.rmtree(self.work(batch_id).path, ignore_errors=True)
