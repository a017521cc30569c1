"""Turn a batch's requests into ordinary jobs: one for all the rows that have the same settings."""

import filecmp
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.errors import JobError
from tokenmill.io.location import Location
from tokenmill.io.output.store import Store
from tokenmill.io.stored_json import digest
from tokenmill.progress import Progress
from tokenmill.scheduler.inventory import Inventory
from tokenmill.scheduler.run import run_job
from tokenmill.scheduler.status import read_status
from tokenmill.server.batches.lines import Line, invalid
from tokenmill.server.workload import Workload
from tokenmill.system.code_hash import build_name
from tokenmill.tasks.registry import check_options, options_of

MOST_INPUTS = 1_000_000
MOST_JOBS = 64
# A reranking query is written again beside each document, so rows can outgrow their file.
_MOST_ROW_BYTES = 2 << 30
_SECOND_COLUMN_OPTIONS = ("query_column", "prompt_column")


class Job:
    def __init__(self, folder: Path, name: str, example: Workload) -> None:
        self.rows_file = folder / f"{name}.jsonl"
        self.new_rows_file = folder / f"{name}.new"
        self.requests = 0
        self._output = folder / name
        self._model = example.model
        self._options = _options(example)
        self._unread = self._committed_tables()
        self._held: pa.Table | None = None  # results that are read, and not yet taken
        self._next_row = 0

    def take_new_rows(self) -> None:
        """An equal file keeps its date, so that a stopped job goes on where its parts lie."""
        if self.rows_file.exists() and filecmp.cmp(
            self.rows_file, self.new_rows_file, shallow=False
        ):
            self.new_rows_file.unlink()
        else:
            self.new_rows_file.replace(self.rows_file)

    def run(self, address: str | None, progress: Progress) -> None:
        """Compute what its output lacks."""
        model = self._model
        where: dict[str, Any] = {"workers": 0, "threads": model.base.threads}
        if address:  # the server's count of threads says nothing about the cluster's workers
            where = {"address": address, "threads": None}
        options = check_options(model.task_name, self._options | where)
        try:
            run_job(
                model.task_name,
                self.rows_file,
                [model.file.label],
                self._output,
                options,
                progress,
                arithmetic=model.arithmetic,
            )
        except JobError:
            if not self._has_only_failed_rows():
                raise

    def _has_only_failed_rows(self) -> bool:
        """Such a job ends with an error, but its parts say what each request must be told."""
        if not self._store.holds_job():
            return False
        status = read_status(self._output)
        return bool(status["failed_rows"] == status["rows_total"])

    @property
    def _store(self) -> Store:
        return Store(Location.parse(self._output))

    def take_results(self, count: int) -> pa.Table | None:
        """Those of the next rows. None unless all of them have been computed."""
        start = self._next_row
        self._next_row += count
        pieces = []
        while True:
            if not self._held:
                self._held = next(self._unread, None)
            if self._held is None:
                break
            end = int(np.searchsorted(self._held["_row"].to_numpy(), self._next_row))
            if end == 0:
                break
            pieces.append(self._held.slice(0, end))
            self._held = self._held.slice(end)
        if sum(map(len, pieces)) < self._next_row - start:
            return None
        return pa.concat_tables(pieces)

    def _committed_tables(self) -> Iterator[pa.Table]:
        """In order. A job that was stopped may have gaps."""
        store = self._store
        manifest = store.read_manifest()
        if manifest is None:
            return
        for part in Inventory.of(store, manifest.identity, verify=True).parts_of(manifest):
            yield from part.tables()


def _options(workload: Workload) -> dict[str, Any]:
    """Those of a job that reads what `_write_rows` writes."""
    model = workload.model
    options = model.job_options(workload.input_type, **workload.options) | {
        "column": "value",
        "input_type": workload.input_type,
        "keep": [],
        "max_errors": "100%",  # a row that fails fails only its own request
    }
    if workload.rows.second_values is not None:
        for name in _SECOND_COLUMN_OPTIONS:
            if name in options_of(model.task_name):
                options[name] = "second"
    return options


class Jobs:
    """The same file always gives the same jobs and rows, and so a job that was stopped resumes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_name: dict[str, Job] = {}

    def __iter__(self) -> Iterator[Job]:
        return iter(self._by_name.values())

    def of(self, workload: Workload) -> Job:
        settings = [workload.model.name, workload.input_type, workload.options]
        has_second = workload.rows.second_values is not None
        # Another build might parse a line into other rows, so it starts its own jobs.
        name = f"job-{digest([build_name(), settings, has_second])}"
        if name not in self._by_name:
            self._by_name[name] = Job(self._folder, name, workload)
        return self._by_name[name]

    def write_inputs(self, lines: Iterable[Line]) -> None:
        files: dict[Job, IO[bytes]] = {}
        inputs = 0
        size = 0
        with ExitStack() as stack:
            for line in lines:
                if not isinstance(line.request, Workload):
                    continue
                job = self.of(line.request)
                if job not in files:
                    files[job] = stack.enter_context(job.new_rows_file.open("wb"))
                job.requests += 1
                inputs += len(line.request.rows.values)
                size += _write_rows(line.request, files[job])
                _check_limits(len(files), inputs, size, line.number)
        for job in files:
            job.take_new_rows()


def _write_rows(workload: Workload, file: IO[bytes]) -> int:
    """Returns the bytes written."""
    rows = workload.rows
    size = 0
    for index, value in enumerate(rows.values):
        if workload.input_type == "chat":  # as text, it keeps its keys and their order
            value = msgspec.json.encode(value).decode()
        row = {"value": value}
        if rows.second_values is not None:
            row["second"] = rows.second_values[index]
        size += file.write(msgspec.json.encode(row) + b"\n")
    return size


def _check_limits(jobs: int, inputs: int, size: int, line: int) -> None:
    if jobs > MOST_JOBS:
        problem = f"is past the limit of {MOST_JOBS} different models and settings; split the file"
        raise invalid("too_many_settings", problem, line)
    if inputs > MOST_INPUTS or size > _MOST_ROW_BYTES:
        limit = f"{MOST_INPUTS:,} inputs, or {_MOST_ROW_BYTES >> 30} GiB of them"
        raise invalid("too_many_inputs", f"is past the limit of {limit}; split the file", line)
