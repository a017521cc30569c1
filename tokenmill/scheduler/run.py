"""The life of a job: check the request, lock its output, and make an attempt at it."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends import GPU
from tokenmill.core.backends.cuda import devices
from tokenmill.errors import JobError, RequestError, StorageError
from tokenmill.io.location import Location
from tokenmill.io.output.parquet import read_parquet
from tokenmill.io.output.store import Store
from tokenmill.io.retry import reason_of
from tokenmill.job.destinations import check_output_name, check_report
from tokenmill.job.request import make_request
from tokenmill.options import Options, flag
from tokenmill.progress import Progress
from tokenmill.scheduler import roles
from tokenmill.scheduler.array import run_share
from tokenmill.scheduler.attempt import Attempt
from tokenmill.scheduler.executor import joins_cluster
from tokenmill.scheduler.ray_private import can_start_private_ray
from tokenmill.scheduler.retries import stopped_by
from tokenmill.scheduler.watch import watching
from tokenmill.system import machine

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
        if output is None:
            _check_without_output(options)
        if options.array and not options.dry_run:
            options = replace(options, workers=0)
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
        attempt = Attempt(request, store, progress, output is not None, started, arithmetic)
        try:
            if not options.array:  # a share takes its own locks
                stack.enter_context(store.locked())
            if output is not None:
                attempt.watch = stack.enter_context(watching(store.folder, progress, options.array))
                stack.enter_context(_reporting_gpu_faults())  # before the log is closed
            if options.array:
                return run_share(attempt, options.array), None
            summary, driver = attempt.run()
            assert summary
            if want_table and output is None and driver:
                return summary, _read_results(store, driver.schema())
            return summary, None
        except OSError as error:
            raise stopped_by(error) from None


def _read_results(store: Store, schema: pa.Schema) -> pa.Table:
    """The cast undoes Parquet's turning of seconds into milliseconds."""
    return pa.concat_tables(read_parquet(part).cast(schema) for part in store.part_locations())


def _check_without_output(options: Options) -> None:
    for name in ("refresh", "retry_failed", "array"):
        if getattr(options, name) and not options.dry_run:
            raise RequestError(f"{flag(name)} works on a stored output; give one (-o).")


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
