"""The life of a batch: validate it, run its jobs, and write a reply for each line.

A kill may come at any moment. The next process then takes every step again, and only the jobs'
committed parts carry over, since the other steps take seconds.
"""

import os
import time
from contextlib import suppress
from typing import IO, Any

import msgspec
from msgspec import Struct

from tokenmill.errors import JobError, RequestError
from tokenmill.progress import Progress
from tokenmill.server.batches.files import FILE_IDS
from tokenmill.server.batches.folder import write_record
from tokenmill.server.batches.jobs import Jobs
from tokenmill.server.batches.lines import InputFile, InvalidBatchError, Line
from tokenmill.server.batches.objects import Batch, BatchError, BatchUsage, RequestCounts
from tokenmill.server.batches.store import Order, Store, describe_models
from tokenmill.server.batches.supervisor import GAVE_UP
from tokenmill.server.endpoint import total_tokens
from tokenmill.server.errors import HttpError, as_http_error
from tokenmill.server.models import ServedModels

_CANCELLED = BatchError("batch_cancelled", "The batch was cancelled before this request ran.")
_MODEL_CHANGED = BatchError(
    "model_changed",
    "A served model or job has changed since the server loaded it; restart the server, and "
    "create the batch again.",
)
_SECONDS_BETWEEN_COUNTS = 1.0


class _Response(Struct):
    status_code: int
    request_id: str
    body: Any


class _OutputLine(Struct):
    id: str
    custom_id: str
    response: _Response | None  # None if the request never ran
    error: BatchError | None


class Runner:
    def __init__(self, store: Store, batch_id: str) -> None:
        self._store = store
        self._batch = store.get(batch_id)
        self._work = store.work(batch_id)
        self._order = msgspec.json.decode(self._work.order.read_bytes(), type=Order)
        self._jobs = Jobs(self._work.path)
        self._tokens = 0

    def compute(self, address: str | None) -> None:
        batch = self._batch
        try:
            file = self._open_input()
            self._prepare(file)
        except InvalidBatchError as invalid:
            batch.fail(invalid.errors)
            self._store.save(batch)
            return
        earlier_requests = 0
        for job in self._jobs:
            job.run(address, _Counter(self._store, batch, earlier_requests, job.requests))
            earlier_requests += job.requests
        batch.move_to("finalizing")
        self._store.save(batch)
        self._write_results(file, unanswered=None)
        batch.move_to("completed")
        self._store.save(batch)

    def give_up(self) -> None:
        """End a batch that was cancelled or keeps stopping, with the replies that are computed."""
        batch = self._batch
        is_cancelled = batch.status == "cancelling"
        if batch.in_progress_at:
            self._write_results(self._open_input(), _CANCELLED if is_cancelled else GAVE_UP)
        if is_cancelled:
            batch.move_to("cancelled")
        else:
            batch.fail([GAVE_UP])
        self._store.save(batch)

    def _open_input(self) -> InputFile:
        origin = self._order.origin
        with suppress(FileNotFoundError):  # a hub id or an absolute path does not need it
            os.chdir(origin.working_folder)
        models = ServedModels(origin.config)
        if describe_models(models) != origin.models:
            raise InvalidBatchError(_MODEL_CHANGED)
        return InputFile(self._work.input, self._batch.endpoint, models)

    def _prepare(self, file: InputFile) -> None:
        batch = self._batch
        is_new = batch.in_progress_at is None
        if is_new and self._store.folder.room() <= 0:
            raise InvalidBatchError(BatchError("storage_full", self._store.folder.full_message))
        total = file.validate()
        self._jobs.write_inputs(file.lines())
        if is_new:
            refused = total - sum(job.requests for job in self._jobs)
            batch.request_counts = RequestCounts(total, failed=refused)
            batch.move_to("in_progress")
            self._store.save(batch)

    def _write_results(self, file: InputFile, unanswered: BatchError | None) -> None:
        """Lines without results are told `unanswered`. If that is None, there must be none."""
        batch = self._batch
        counts = RequestCounts(batch.request_counts.total)
        with (
            (self._work.path / "output.jsonl").open("wb") as output,
            (self._work.path / "errors.jsonl").open("wb") as errors,
        ):
            for line in file.lines():
                line_id = f"{batch.id}_line_{line.number}"
                response = self._respond(line, line_id, file)
                if response is None and unanswered is None:
                    raise JobError(f"A part of {self._work.path} is damaged; it is computed again.")
                error = unanswered if response is None else None
                text = msgspec.json.encode(_OutputLine(line_id, line.custom_id, response, error))
                if response and response.status_code == 200:
                    counts.completed += 1
                    output.write(text + b"\n")
                else:
                    counts.failed += 1
                    errors.write(text + b"\n")
            self._choose_file_ids()
            batch.output_file_id = self._publish(output, self._order.output_file_id, "output")
            batch.error_file_id = self._publish(errors, self._order.error_file_id, "error")
        batch.request_counts = counts
        batch.usage = BatchUsage(input_tokens=self._tokens, total_tokens=self._tokens)

    def _respond(self, line: Line, line_id: str, file: InputFile) -> _Response | None:
        """What the server would answer. None if the request's rows were not all computed."""
        request = line.request
        if isinstance(request, HttpError):
            return _Response(request.status, line_id, file.endpoint.errors(request))
        results = self._jobs.of(request).take_results(len(request.rows.values))
        if results is None:
            return None
        try:
            reply = request.reply(results)
        except (HttpError, RequestError) as error:
            refusal = as_http_error(error)
            return _Response(refusal.status, line_id, file.endpoint.errors(refusal))
        self._tokens += total_tokens(results)
        return _Response(200, line_id, reply)

    def _choose_file_ids(self) -> None:
        if self._order.output_file_id is None:
            self._order.output_file_id = FILE_IDS.new()
            self._order.error_file_id = FILE_IDS.new()
            write_record(self._work.order, self._order)

    def _publish(self, written: IO[bytes], file_id: str | None, kind: str) -> str | None:
        """The file's id, or None if it would be empty."""
        assert file_id
        if written.tell() == 0:
            return None
        filename = f"{self._batch.id}_{kind}.jsonl"
        self._store.files.add(written, file_id, filename, "batch_output", self._order.output_expiry)
        return file_id


class _Counter(Progress):
    """Estimates a batch's completed requests from the rows that one of its jobs has computed."""

    def __init__(self, store: Store, batch: Batch, earlier_requests: int, requests: int) -> None:
        super().__init__()
        self._store = store
        self._batch = batch
        self._earlier_requests = earlier_requests
        self._requests = requests
        self._next_save = 0.0

    def advance(self, count: int, tokens: int = 0) -> None:
        super().advance(count, tokens)
        if self.unit != "rows" or not self.total or time.monotonic() < self._next_save:
            return
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_COUNTS
        completed = self._earlier_requests + self._requests * self.done // self.total
        counts = self._batch.request_counts
        counts.completed = max(counts.completed, completed)  # a resumed shard starts again
        self._store.save(self._batch)
