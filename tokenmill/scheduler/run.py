"""The life of a job: check it, lock its output, plan, compute, and finish."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from tokenmill.core.settings import EmbedSettings
from tokenmill.io import single_file
from tokenmill.io.corpus import decode_schema
from tokenmill.io.location import Location
from tokenmill.io.store import Store
from tokenmill.options import Options
from tokenmill.progress import Progress
from tokenmill.scheduler import resume
from tokenmill.scheduler.crew import Crew
from tokenmill.scheduler.driver import Driver
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.scheduler.request import Request, make_request
from tokenmill.scheduler.work import stopped_by
from tokenmill.workers.part import output_schema
from tokenmill.workers.tasks.compare import NEIGHBOUR_SAMPLE, SAMPLED_VECTORS, CompareEmbeddings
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
        request = make_request(task, data, models, store, options, progress)
        progress.begin("Preparing the model")
        if options.dry_run:
            from tokenmill.scheduler.estimate import estimate

            return estimate(request), None
        try:
            stack.enter_context(store.locked())
            summary, schema = _run(request, store, progress, output is not None, started)
            table = (
                pa.concat_tables([schema.empty_table(), *store.tables()])
                if want_table and output is None
                else None
            )
        except OSError as error:
            raise stopped_by(error) from None
        return summary, table


def _run(
    request: Request, store: Store, progress: Progress, kept_output: bool, started: float
) -> tuple[dict[str, Any], pa.Schema]:
    options, fingerprint = request.options, request.job.fingerprint(request.options)
    if earlier := None if options.overwrite else store.read_manifest():
        resume.check_settings(earlier, fingerprint, request.job)
    job = (
        request.job.with_arithmetic(resume.stored_arithmetic(earlier))
        if earlier
        else request.with_chosen_arithmetic()
    )
    worker = Worker(job, store, request.models, request.threads)

    with Crew(worker, options, request.files, progress) as crew:
        planner = Planner(crew, request.files, options, progress)
        plan, driver = planner.plan(earlier, fingerprint), Driver(planner, kept_output)
        schema = output_schema(worker.task, decode_schema(plan.manifest.kept))
        # The parts of a finished single file are gone, so only its summary can be given again.
        finished = (
            earlier and store.single_file and store.succeeded() and store.single_file.exists()
        )
        if finished and (summary := store.read_summary()):
            summary["shards_reused"] = len(plan)
            summary |= request.describe_input()
            store.write_manifest(plan.manifest)
        else:
            if not earlier:
                store.remove_results()
            driver.compute(plan)
            summary = _summarize(request, driver, plan) | {
                "output": store.output.name if kept_output else None
            }
            if store.single_file:
                progress.begin(f"Writing {store.output.base_name}")
                _assemble(request, store, schema, plan.manifest.rows)
        if options.report:
            from tokenmill.scheduler.report import write_report

            write_report(options.report, summary, driver, plan)
    summary["seconds"] = time.monotonic() - started
    summary["tokens_per_second"] = driver.tokens_per_second
    store.write_summary(summary)
    store.finish()
    return summary, schema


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
    summary |= request.describe_input()
    arithmetic = job.models[0].arithmetic
    summary |= {"precision": arithmetic.precision, "accuracy": arithmetic.accuracy}
    summary |= {
        "shards": len(plan),
        "shards_reused": driver.shards_reused,
        "workers": driver.crew.workers,
    }
    summary |= task.summarize(totals)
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
    if isinstance(task, CompareEmbeddings):
        columns = [table[0].drop_null() for table in driver.store.tables([SAMPLED_VECTORS])]
        sampled = pa.chunked_array(
            [chunk for c in columns for chunk in c.chunks], task.fields()[SAMPLED_VECTORS]
        )
        for candidate, agreement in zip(
            summary["candidates"], task.neighbour_agreement(sampled[:NEIGHBOUR_SAMPLE]), strict=True
        ):
            candidate["neighbour_agreement"] = agreement
    return summary


def _assemble(request: Request, store: Store, schema: pa.Schema, rows: int) -> None:
    settings, ending = request.job.settings, store.output.name.lower().rpartition(".")[2]
    with store.output.committing(scratch=store.folder) as file:
        if ending == "parquet":
            single_file.write_parquet(store, file, schema)
        elif ending == "jsonl":
            single_file.write_json_lines(store, file)
        else:
            assert isinstance(settings, EmbedSettings)
            width = (
                -(-settings.dimensions // 8) if settings.dtype == "binary" else settings.dimensions
            )
            single_file.write_npy(store, file, (rows, width), settings.dtype, request.options.fill)
