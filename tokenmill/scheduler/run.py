"""The life of a job: check it, lock its output, plan, compute, and finish."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from tokenmill.errors import MismatchError, RequestError, StorageError
from tokenmill.io.location import Location
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import OVERWRITE, Store
from tokenmill.io.retry import reason_of, with_retries
from tokenmill.io.source.corpus import decode_schema
from tokenmill.job.destinations import check_output_name, check_report
from tokenmill.job.request import Request, make_request
from tokenmill.options import Options
from tokenmill.progress import Progress, printable
from tokenmill.scheduler import resume
from tokenmill.scheduler.assemble import assemble
from tokenmill.scheduler.driver import Driver, too_many_errors
from tokenmill.scheduler.executor import Crew
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.scheduler.retries import stopped_by
from tokenmill.tasks.base import SAMPLE_ROWS, Rows
from tokenmill.workers.part import output_schema
from tokenmill.workers.shard import Shard, ShardRows
from tokenmill.workers.worker import Worker

PathLike = str | os.PathLike[str]


def run_job(
    task: str,
    data: Any,
    models: Sequence[PathLike],
    output: PathLike | None,
    options: Options,
    progress: Progress,
    want_table: bool = False,
) -> tuple[dict[str, Any], pa.Table | None]:
    """The summary and, if they are wanted and there is no `output` to hold them, the results."""
    started = time.monotonic()
    with ExitStack() as stack:
        stack.callback(progress.close)
        folder = (
            stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenmill-"))
            if output is None
            else output
        )
        store = Store(Location.parse(folder))
        try:
            check_output_name(store)
            request = make_request(task, data, models, store, options, progress)
            if options.report:
                check_report(options.report, request.files)
        except StorageError as error:  # nothing has started, so there is nothing to resume
            raise RequestError(str(error)) from None
        except OSError as error:
            raise RequestError(f"Cannot start: {reason_of(error)}.") from None
        progress.begin("Preparing the model")
        if options.dry_run:
            from tokenmill.scheduler.estimate import estimate

            return estimate(request), None
        try:
            stack.enter_context(store.locked())
            summary, schema = _Run(request, store, progress, output is not None, started).run()
            table = None
            if want_table and output is None:
                tables = [part.cast(schema) for part in store.tables()]
                table = pa.concat_tables([pa.Table.from_batches([], schema), *tables])
        except OSError as error:
            raise stopped_by(error) from None
        return summary, table


@dataclass
class _Run:
    request: Request
    store: Store
    progress: Progress
    kept_output: bool
    started: float

    def run(self) -> tuple[dict[str, Any], pa.Schema]:
        """Go on with a job that the output holds, or else start one."""
        store = self.store
        overwrite = self.request.options.overwrite
        replacement = store.pending(OVERWRITE)
        was_replaced = replacement.succeeded()
        if was_replaced:  # it was stopped while its parts were moving
            replacement.move_up()
        if overwrite:
            with suppress(MismatchError):
                if earlier := replacement.read_manifest():
                    return self._run_in(replacement, earlier)
        if overwrite and store.succeeded() and not was_replaced:
            return self._run_in(replacement, None)
        try:
            return self._resume()
        except MismatchError:
            if not overwrite:
                raise
        return self._run_in(replacement, None)

    def _resume(self) -> tuple[dict[str, Any], pa.Schema]:
        earlier = self.store.read_manifest()
        if earlier is None:
            return self._run_in(self.store, None)
        addition = self.store.addition_to(earlier)
        if addition.succeeded():
            addition.move_up()
            return self._resume()
        with suppress(MismatchError):  # an added input may have been mended or removed since
            if extended := addition.read_manifest():
                return self._run_in(addition, extended)
        return self._run_in(self.store, earlier)

    def _run_in(self, store: Store, earlier: Manifest | None) -> tuple[dict[str, Any], pa.Schema]:
        """A MismatchError comes before anything of the output has changed."""
        request = self.request
        options = request.options
        fingerprint = request.job.fingerprint(options)
        if earlier:
            resume.check_settings(earlier, fingerprint, request.job)
            job = request.job.with_arithmetic(resume.stored_arithmetic(earlier))
        else:
            job = request.with_chosen_arithmetic()
        worker = Worker(job, self.store, request.models, request.threads)

        with Crew(worker, options, request.files, self.progress) as crew:
            planner = Planner(crew, request.files, options, self.progress)
            is_finished_file = store.single_file is not None and store.succeeded()
            plan = planner.plan(earlier, fingerprint, is_finished_file)
            if earlier and not store.kind and len(plan.manifest.inputs) > len(earlier.inputs):
                store = store.addition_to(earlier)
            driver = Driver(planner, store, self.kept_output)
            schema = output_schema(worker.task, decode_schema(plan.manifest.kept))
            summary = self._of_finished_file(store, plan) or self._compute(driver, plan, schema)
            summary["output"] = store.output.name if self.kept_output else None
            if options.report:
                from tokenmill.reports.html import write_report

                check_report(options.report, request.files)  # hours may have passed
                worst_rows = _read_worst_rows(summary, driver, plan)
                write_report(options.report, summary, worker.task, worst_rows)
        summary["seconds"] = time.monotonic() - self.started
        summary["tokens_per_second"] = driver.tokens_per_second
        store.finish(summary)
        return summary, schema

    def _of_finished_file(self, store: Store, plan: Plan) -> dict[str, Any] | None:
        """The parts of a finished single file are gone, so only its summary can be given again."""
        record = store.finished_file()
        if record is None:
            return None
        options = self.request.options
        resume.check_fill(record, options.fill)
        rows = plan.manifest.rows
        failed = record.summary["failed_rows"] - record.summary["null_rows"]
        if options.max_errors is not None and failed > options.allowed_errors(rows):
            raise too_many_errors(failed, rows, options, f"{store.output} is already written")
        store.write_manifest(plan.manifest)
        described = self.request.describe_input(plan.manifest.inputs)
        return record.summary | described | {"shards_reused": len(plan)}

    def _compute(self, driver: Driver, plan: Plan, schema: pa.Schema) -> dict[str, Any]:
        driver.compute(plan)
        summary = _summarize(self.request, driver, plan)
        output = driver.store.single_file
        if output:
            self.progress.begin(f"Writing {printable(output.base_name)}")
            with_retries(lambda: assemble(driver, schema, summary), output.name)
        return summary


def _summarize(request: Request, driver: Driver, plan: Plan) -> dict[str, Any]:
    job, totals, task = driver.job, driver.totals, driver.crew.local.task
    summary: dict[str, Any] = {
        "task": job.task,
        "model": job.models[0].label,
        "model_sha256": job.models[0].sha256,
    }
    summary |= {
        name: totals.counts[name]
        for name in ("rows", "failed_rows", "null_rows", "truncated_rows", "tokens")
    }
    summary |= request.describe_input(plan.manifest.inputs)
    arithmetic = job.models[0].arithmetic
    summary |= {"precision": arithmetic.precision, "accuracy": arithmetic.accuracy}
    summary |= {
        "shards": len(plan),
        "shards_reused": driver.shards_reused,
        "workers": driver.crew.workers,
    }
    summary |= msgspec.to_builtins(task.summarize(totals, _read_sample(driver)))
    if "max_tokens" in request.origins:
        summary["max_tokens_from"] = request.origins["max_tokens"]
    if totals.worst:
        places = [
            (-int(place), next(plan.layout.cover(-int(place), 1 - int(place)))[1])
            for _, place in totals.worst
        ]
        summary["worst_rows"] = [
            {"index": index, "file": part.file.name, "row": part.start} for index, part in places
        ]
    return summary


def _read_sample(driver: Driver) -> pa.ChunkedArray | None:
    task = driver.crew.local.task
    if task.sampled_column is None:
        return None
    chunks = []
    for table in driver.store.tables([task.sampled_column]):
        chunks += table[0].drop_null().chunks
    return pa.chunked_array(chunks, task.fields()[task.sampled_column])[:SAMPLE_ROWS]


def _read_worst_rows(summary: dict[str, Any], driver: Driver, plan: Plan) -> list[Rows]:
    worst = summary.get("worst_rows", [])
    driver.planner.restage(plan.manifest, {row["file"] for row in worst})
    found = []
    for row in worst:
        index = row["index"]
        slices = tuple(part for _, part, _ in plan.layout.cover(index, index + 1))
        shard = Shard(0, "", index, slices, 0)
        found.append(ShardRows.read(shard, driver.crew.local.corpus).rows([0]))
    return found
