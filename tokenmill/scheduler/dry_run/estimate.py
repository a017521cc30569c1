"""A dry run's figures: what a trial took and gave, scaled to the corpus and to the workers."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from tokenmill.core.backends.cuda.devices import has_gpu, usable_gpus
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import Store
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.names import by_name, common_root
from tokenmill.io.source.schemas import unify
from tokenmill.io.source.units import Span
from tokenmill.job.job import Job
from tokenmill.job.request import Request
from tokenmill.options import DEFAULT_DEVICE, Options
from tokenmill.scheduler.dry_run.output_size import Growth, output_bytes
from tokenmill.scheduler.dry_run.sample import Sample, sample_corpus
from tokenmill.scheduler.dry_run.trial import run_trial, with_cut_texts
from tokenmill.scheduler.plan import Plan, make_units
from tokenmill.system import machine
from tokenmill.workers.kept import kept_schema

_LONGEST_CHUNKED_TEXT = 1 << 16  # characters that are timed


class Estimate(msgspec.Struct):
    dry_run: bool
    task: str
    model: str
    precision: str
    rows: int
    sampled_rows: int
    tokens: int
    truncated_share: float
    failed_share: float
    output_bytes: int
    expected_seconds: float
    time_is_nominal: bool  # by a constant rate, since the GPUs are elsewhere
    time_is_scaled: bool  # to more cores or GPUs than were timed
    time_is_reading: bool  # more workers would not shorten it
    time_is_upper_bound: bool  # since the job would use earlier results again
    workers: int
    cores: int
    gpus: int
    shares: int | None  # of an array, which are taken to run at once
    bad_files: list[dict[str, str]]  # among those that were sampled


class _Hardware(NamedTuple):
    """What the time is for."""

    workers: int
    cores: int  # of all the workers together
    gpus: int


def estimate(request: Request, store: Store) -> dict[str, Any]:
    options = request.options
    files = by_name(request.files, common_root(request.folders))
    sample = sample_corpus(files, request.job, options.limit)
    estimation = request.job.settings.estimation()
    is_nominal = _has_remote_gpus(request)
    cores_timed = min(request.threads, machine.cpus())
    job = replace(_job_to_try(request, is_nominal, cores_timed), settings=estimation.settings)

    found = unify([sample.shuffled.schema])
    kept = kept_schema(request.job, found)
    rows = sample.shuffled
    longest_text = _LONGEST_CHUNKED_TEXT if job.chunked else estimation.longest_text
    if longest_text:
        rows = with_cut_texts(rows, job, longest_text)
    task = job.make_task(request.models, cores_timed)
    trial = run_trial(job, task, rows, kept, _usual_name(files))

    scale = sample.cost / max(1, trial.cost) * estimation.reads_per_token
    if estimation.most_tokens:
        scale = min(scale, estimation.most_tokens / max(1, trial.counts["tokens"]))
    tokens = trial.counts["tokens"] * scale
    rows_tried = max(1, trial.rows)
    # Those of a joined corpus are its windows.
    job_rows = tokens / job.settings.window_tokens if request.job.joined else sample.rows
    planned_job = replace(job, device=request.job.device)
    shards = _count_shards(planned_job, options, files, sample, job_rows)
    growth = Growth(
        results=scale if job.chunked else job_rows / rows_tried,
        tokens=scale,
        rows=job_rows,
        parts=1 if store.single_file else shards,
    )

    hardware = _hardware(options, request.job.on_gpu, is_nominal)
    busy_workers = hardware.workers
    if options.shard_rows and not job.settings.window_tokens:  # or else long rows are spread
        busy_workers = min(busy_workers, shards)
    if is_nominal:
        worker_seconds = tokens / estimation.reads_per_token * planned_job.seconds_per_token
    elif job.on_gpu:
        worker_seconds = trial.seconds * scale
    else:
        threads = hardware.cores / hardware.workers
        worker_seconds = trial.seconds * scale * cores_timed / threads + sample.seconds_to_read
    seconds = worker_seconds / busy_workers
    is_reading = not is_nominal and sample.longest_stream > seconds

    bad_files = [{"file": name, "reason": why} for name, why in sorted(sample.bad_files.items())]
    figures = Estimate(
        dry_run=True,
        task=job.task,
        model=job.models[0].label,
        precision=job.models[0].arithmetic.precision,
        rows=round(sample.rows),
        sampled_rows=trial.rows,
        tokens=round(tokens),
        truncated_share=trial.counts["truncated_rows"] / rows_tried,
        failed_share=trial.counts["failed_rows"] / rows_tried,
        output_bytes=round(output_bytes(job, store, sample, kept, trial, growth)),
        expected_seconds=sample.longest_stream if is_reading else seconds,
        time_is_nominal=is_nominal,
        time_is_scaled=hardware.gpus > 1 if hardware.gpus else hardware.cores > machine.cpus(),
        time_is_reading=is_reading,
        time_is_upper_bound=bool(options.refresh or options.retry_failed),
        workers=hardware.workers,
        cores=hardware.cores,
        gpus=hardware.gpus,
        shares=options.array[1] if options.array else None,
        bad_files=bad_files,
    )
    return msgspec.structs.asdict(figures) | request.describe_input([found])


def _usual_name(files: Mapping[str, InputFile]) -> str | None:
    """For `_file`, which takes room in every line of JSON."""
    names = sorted((name for name, file in files.items() if file.location), key=len)
    return names[len(names) // 2] if names else None


def _count_shards(
    job: Job, options: Options, files: Mapping[str, InputFile], sample: Sample, rows: float
) -> int:
    """Plan the job, and give each unit its share of the corpus by its size."""
    manifest = Manifest({"limit": options.limit}, [], 0, shard_rows=options.shard_rows)
    spans = [Span(name, file.size, stamp="") for name, file in files.items()]
    units = make_units(job, Plan(manifest, files), spans)
    total_size = max(1, sum(unit.size for unit in units))
    size = units[0].shard_size
    if size.rows:
        shards = rows / size.rows
    else:
        shards = max(sample.cost / size.tokens, sum(sample.column_bytes.values()) / size.bytes)
    return sum(max(1, math.ceil(shards * unit.size / total_size)) for unit in units)


def _hardware(options: Options, on_gpu: bool, is_nominal: bool) -> _Hardware:
    """More workers than this machine has room for are taken to be on others like it."""
    if options.array:
        _, shares = options.array
        cores = shares * (options.threads or machine.cpus())
        return _Hardware(shares, cores, gpus=shares if on_gpu else 0)
    workers = options.workers or 1
    if on_gpu:
        if options.workers is None and not is_nominal:
            workers = len(usable_gpus())
        return _Hardware(workers, cores=options.threads or machine.cpus(), gpus=workers)
    if options.workers is None:
        threads = options.threads or 1
        workers = max(1, machine.cpus() // threads)
    elif options.cluster_address():
        threads = options.threads or 1
    else:
        threads = options.threads or max(1, machine.cpus() // workers)
    return _Hardware(workers, cores=workers * threads, gpus=0)


def _has_remote_gpus(request: Request) -> bool:
    if not request.job.on_gpu:
        return False
    return bool(request.options.cluster_address()) or not has_gpu()


def _job_to_try(request: Request, has_remote_gpus: bool, threads: int) -> Job:
    """A CPU counts tokens and bytes as well as a GPU does, but cannot choose its 8-bit formats."""
    job = request.job
    if has_remote_gpus:
        job = replace(job, device=DEFAULT_DEVICE)
        if job.has_choice_of_arithmetic(request.options):
            return job  # at `high`
    return job.with_chosen_arithmetic(request.models, request.options, threads)
