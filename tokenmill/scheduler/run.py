"""The life of a job: check it, lock its output, plan, compute, and finish."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends import GPU
from tokenmill.core.backends.cuda import devices
from tokenmill.errors import JobError, MismatchError, RequestError, StorageError
from tokenmill.io.location import Location
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import OVERWRITE, Store
from tokenmill.io.retry import reason_of, with_retries
from tokenmill.io.source.corpus import decode_schema
from tokenmill.job.destinations import check_output_name, check_report
from tokenmill.job.request import Request, make_request
from tokenmill.options import Options
from tokenmill.progress import Progress, printable
from tokenmill.scheduler import resume, roles
from tokenmill.scheduler.assemble import assemble
from tokenmill.scheduler.driver import Driver, too_many_errors
from tokenmill.scheduler.executor import Executor, joins_cluster
from tokenmill.scheduler.planner import Planner
from tokenmill.scheduler.ray_private import can_start_private_ray
from tokenmill.scheduler.retries import keyed, retried, stopped_by
from tokenmill.scheduler.summary import summarize, summarize_again
from tokenmill.scheduler.upgrade import OutdatedError, upgrade
from tokenmill.system import machine
from tokenmill.workers.calls import ExcerptRow
from tokenmill.workers.part import output_schema
from tokenmill.workers.shard import Shard
from tokenmill.workers.worker import Worker

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def run_job(
    task: str,
    data: Any,
    models: Sequence[PathLike],
    output: PathLike | None,
    options: Options,
    progress: Progress,
    want_table: bool = False,
    arithmetic: Arithmetic | None = None,
) -> tuple[dict[str, Any], pa.Table | None]:
    """The summary and, if they are wanted and there is no `output` to hold them, the results.

    A new job computes in `arithmetic`, if the caller has already chosen one for its device.
    """
    started = time.monotonic()
    with ExitStack() as stack:
        stack.callback(progress.close)
        stack.enter_context(_reporting_gpu_faults())
        if not joins_cluster(options) and not can_start_private_ray():
            options = roles.without_private_ray(options, progress.note)
        _check_gpus(options)
        folder = output
        if folder is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenmill-"))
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
        _mention_idle_gpu(options, progress)
        progress.begin("Preparing the model")
        if options.dry_run:
            from tokenmill.scheduler.dry_run.estimate import estimate

            return estimate(request, store), None
        try:
            stack.enter_context(store.locked())
            run = _Run(request, store, progress, output is not None, started, arithmetic)
            summary, schema = run.run()
            table = None
            if want_table and output is None:
                tables = [part.cast(schema) for part in store.tables()]
                table = pa.concat_tables([pa.Table.from_batches([], schema), *tables])
        except OSError as error:
            raise stopped_by(error) from None
        return summary, table


def _check_gpus(options: Options) -> None:
    """A cluster's GPUs are checked by its workers, since its driver needs none."""
    if options.device != GPU or options.dry_run:
        return
    if options.workers == 0 or not joins_cluster(options):
        machine.check_gpu_workers_fit(roles.gpus_to_use(options))


def _mention_idle_gpu(options: Options, progress: Progress) -> None:
    if options.device is None and progress.is_shown and not devices.is_interpreted():
        with suppress(RequestError):
            name = devices.usable_gpus()[0].name
            progress.note(f"This runs on CPUs; pass --device cuda to use the {name}.")


@contextmanager
def _reporting_gpu_faults() -> Iterator[None]:
    """Of this process's own GPU. Unlike a worker, it cannot be replaced."""
    try:
        yield
    except RuntimeError as error:
        if not devices.is_gpu_fault(error):
            raise
        raise JobError(
            f"The GPU faulted ({error}); run the same command in a new process to resume."
        ) from None


class _Finished(NamedTuple):
    summary: dict[str, Any]
    schema: pa.Schema


@dataclass
class _Run:
    request: Request
    store: Store
    progress: Progress
    has_output: bool  # or else the store is a temporary folder
    started: float
    arithmetic: Arithmetic | None  # if the caller has chosen it
    shards_outdated: int = 0  # of an earlier release's output that this run replaces whole

    def run(self) -> _Finished:
        """Go on with a job that the output holds, or else start one."""
        replacement = self.store.pending(OVERWRITE)
        was_replaced = replacement.succeeded()
        if was_replaced:  # it was stopped while its parts were moving
            replacement.move_up()
        if self.request.options.overwrite:
            return self._overwrite(was_replaced)
        try:
            return self._resume()
        except OutdatedError as error:
            cause = str(error)
        return self._replace_outdated(cause)

    def _overwrite(self, was_replaced: bool) -> _Finished:
        """A stopped job is resumed if it is this one."""
        finished = self._resume_replacement()
        if finished:
            return finished
        if was_replaced or not self.store.succeeded():
            with suppress(MismatchError):
                return self._resume()
        return self._run_in(self.store.pending(OVERWRITE), None)

    def _replace_outdated(self, cause: str) -> _Finished:
        earlier = self.store.read_manifest()
        assert earlier
        self.shards_outdated = len(earlier.shard_ends)
        logger.info("No older result can be kept: %s", cause)
        self.progress.note(
            f"An earlier release's results in {self.store.output} cannot be kept ({cause}). They "
            "are computed again, and stay until the new ones are whole."
        )
        return self._resume_replacement() or self._run_in(self.store.pending(OVERWRITE), None)

    def _resume_replacement(self) -> _Finished | None:
        replacement = self.store.pending(OVERWRITE)
        with suppress(MismatchError):
            planned = replacement.read_manifest()
            if planned:
                return self._run_in(replacement, planned)
        return None

    def _resume(self) -> _Finished:
        earlier = self.store.read_manifest()
        if earlier is None:
            return self._run_in(self.store, None)
        addition = self.store.addition_to(earlier)
        if addition.succeeded():
            addition.move_up()
            return self._resume()
        with suppress(MismatchError):  # an added input may have been mended or removed since
            extended = addition.read_manifest()
            if extended:
                return self._run_in(addition, extended)
        return self._run_in(self.store, earlier)

    def _run_in(self, store: Store, earlier: Manifest | None) -> _Finished:
        """A MismatchError comes before any result in the output has changed."""
        request = self.request
        options = request.options
        job = request.job
        if earlier:
            resume.check_settings(earlier, request)
            job = resume.resumed_job(earlier, request)
        elif self.arithmetic:
            job = job.with_arithmetic([self.arithmetic])
        worker = Worker(job, self.store, request.models, request.threads)

        with Executor(worker, options, request.files, self.progress) as executor:
            if not earlier and not self.arithmetic:
                executor.choose_arithmetic(self.has_output)
            planner = Planner(executor, request.files, options, self.progress)
            driver = self._plan(planner, store, earlier)
            schema = output_schema(executor.local.task, decode_schema(driver.plan.manifest.kept))
            summary = self._of_finished_file(driver, schema) or self._compute(driver, schema)
            summary["output"] = store.output.name if self.has_output else None
            if options.report:
                self._write_report(options.report, summary, driver)
        summary["seconds"] = time.monotonic() - self.started
        summary["tokens_per_second"] = driver.tokens_per_second
        driver.store.finish(summary)
        logger.info("Finished %d rows in %.1f s", summary["rows"], summary["seconds"])
        return _Finished(summary, schema)

    def _plan(self, planner: Planner, store: Store, earlier: Manifest | None) -> Driver:
        upgraded = None
        if earlier and resume.needs_upgrade(earlier):
            upgraded = upgrade(earlier, planner, store)
        plan = planner.plan(upgraded or earlier, store.holds_finished_file())
        if upgraded:
            store.write_manifest(upgraded)
        if earlier and not store.kind and len(plan.manifest.inputs) > len(earlier.inputs):
            store = store.addition_to(earlier)
        driver = Driver(planner, plan, store, self.has_output)
        driver.shards_outdated = self.shards_outdated
        return driver

    def _compute(self, driver: Driver, schema: pa.Schema) -> dict[str, Any]:
        driver.compute()
        summary = summarize(self.request, driver)
        output = driver.store.single_file
        if output:
            self.progress.begin(f"Writing {printable(output.base_name)}")
            with_retries(lambda: assemble(driver, schema, summary), output.name)
        return summary

    def _of_finished_file(self, driver: Driver, schema: pa.Schema) -> dict[str, Any] | None:
        """The parts of a finished single file are gone, so only its summary can be given again."""
        store = driver.store
        manifest = driver.plan.manifest
        options = self.request.options
        is_unrecorded = store.holds_unrecorded_file(manifest)
        record = _record_of_format_1(store) if is_unrecorded else store.finished_file()
        if record is None:
            return None
        resume.check_fill(record, options.fill)
        failed = record.summary["failed_rows"] - record.summary["null_rows"]
        if options.max_errors is not None and failed > options.allowed_errors(manifest.rows):
            detail = f"{store.output} is already written"
            raise too_many_errors(failed, manifest.rows, options, detail)
        store.write_manifest(manifest)
        driver.auditor.audit_single_file(schema, record.summary["tokens"])
        if is_unrecorded:
            store.write_file_record(record)
        return summarize_again(self.request, manifest, record.summary)

    def _write_report(self, path: str, summary: dict[str, Any], driver: Driver) -> None:
        from tokenmill.reports.html import write_report

        check_report(path, self.request.files)  # hours may have passed
        executor = driver.executor
        worst = summary.get("worst_rows", [])
        driver.planner.restage(driver.plan.manifest, {row["file"] for row in worst})
        works = []
        for number, row in enumerate(worst):
            shard = Shard.of_slices(driver.plan.layout.slices(row["index"], row["index"] + 1))
            works.append(keyed(number, retried(ExcerptRow(shard))))
        # An excerpt may run the model, and the driver may have no GPU.
        on_ray = driver.job.on_gpu and executor.wants_ray(0, self.has_output)
        by_number = dict(executor.run(iter(works), len(works), on_ray))
        excerpts = [by_number[number] for number in range(len(worst))]
        write_report(path, summary, executor.local.task, excerpts)


def _record_of_format_1(store: Store) -> FileRecord:
    summary = store.read_summary()
    if summary is None:
        raise OutdatedError("its summary is missing or damaged")
    with store.output.open() as file:
        return FileRecord.of(file, None, summary)
