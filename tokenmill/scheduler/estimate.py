"""A dry run: read or sample the corpus, time a little of the work, and scale up."""

import io
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.core.backends.cuda.devices import has_gpu
from tokenmill.io.output.parquet import parquet_writer
from tokenmill.io.source.corpus import Piece, Slice, Source, encode_schema
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.pieces import read_pieces
from tokenmill.io.source.reading import UNREADABLE
from tokenmill.io.source.schemas import conform, unify
from tokenmill.io.source.values import estimate_tokens
from tokenmill.job.job import Job
from tokenmill.job.request import Request
from tokenmill.options import DEFAULT_DEVICE
from tokenmill.scheduler.resume import kept_schema
from tokenmill.scheduler.roles import gpus_to_use
from tokenmill.system import machine
from tokenmill.tasks.base import Task
from tokenmill.workers.part import PartBuilder
from tokenmill.workers.shard import Shard, ShardRows

_FILES_READ = 32
_BYTES_READ = 256 << 20
_ROWS_FROM_PIECE = 512
_ROWS_FROM_PIECE_FOR_GPU = 32_768  # it shows its rate only on many rows at once
_SECONDS_TIMED = 2.0
_ONLY_THE_FIRST_ROW = 1 << 62  # as `sample_every`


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
    cores: int
    gpus: int


@dataclass
class _PieceSample:
    """Some rows of a piece, with the rows and the cost in the corpus that they stand for."""

    table: pa.Table
    rows: float
    cost: float


@dataclass
class _Trial:
    """What computing some of the sample took and gave."""

    rows: int = 0
    cost: int = 0
    seconds: float = 0.0
    output_bytes: int = 0
    counts: Counter[str] = field(default_factory=Counter)


def estimate(request: Request) -> dict[str, Any]:
    sample, rows, cost = _sample_corpus(request)
    estimation = request.job.settings.estimation()
    is_nominal = _has_remote_gpus(request)
    job = replace(_job_to_try(request, is_nominal), settings=estimation.settings)
    source = Source("", 0, 0, "", "", schema=encode_schema(sample.schema))
    source.pieces.append(Piece(len(sample), 0, 0))
    kept = kept_schema(job, [source], request.options.keep)
    if estimation.longest_text:
        sample = _with_cut_texts(sample, job, estimation.longest_text)
    task = job.make_task(request.models, request.threads)
    trial = _time_sample(task, sample, kept, request.files[0])

    scale = cost / max(1, trial.cost) * estimation.reads_per_token
    if estimation.most_tokens:
        scale = min(scale, estimation.most_tokens / max(1, trial.counts["tokens"]))
    rows_tried = max(1, trial.rows)
    output_scale = scale if job.chunked else rows / rows_tried
    cores_here = min(request.threads, machine.cpus())
    cores = cores_here
    gpus = 0
    seconds = trial.seconds * scale
    if is_nominal:
        gpus = request.options.workers or 1
        on_gpu = replace(job, device=request.job.device)
        tokens = trial.counts["tokens"] * scale / estimation.reads_per_token
        seconds = tokens * on_gpu.seconds_per_token / gpus
    elif job.on_gpu:
        gpus = gpus_to_use(request.options)
        seconds /= gpus
    elif request.options.address and request.options.workers:
        cores = request.options.workers * (request.options.threads or 1)
        seconds *= cores_here / cores
    figures = Estimate(
        dry_run=True,
        task=job.task,
        model=job.models[0].label,
        precision=job.models[0].arithmetic.precision,
        rows=round(rows),
        sampled_rows=trial.rows,
        tokens=round(trial.counts["tokens"] * scale),
        truncated_share=trial.counts["truncated_rows"] / rows_tried,
        failed_share=trial.counts["failed_rows"] / rows_tried,
        output_bytes=round(trial.output_bytes * output_scale),
        expected_seconds=seconds,
        time_is_nominal=is_nominal,
        cores=cores,
        gpus=gpus,
    )
    return msgspec.structs.asdict(figures) | request.describe_input([source])


def _has_remote_gpus(request: Request) -> bool:
    if not request.job.on_gpu:
        return False
    return bool(request.options.cluster_address()) or not has_gpu()


def _job_to_try(request: Request, has_remote_gpus: bool) -> Job:
    """A CPU counts tokens and bytes as well as a GPU does, but cannot choose its 8-bit formats."""
    if not has_remote_gpus:
        return request.with_chosen_arithmetic()
    on_cpu = replace(request.job, device=DEFAULT_DEVICE)
    if on_cpu.has_choice_of_arithmetic(request.options):
        return on_cpu  # at `high`
    return on_cpu.with_chosen_arithmetic(request.models, request.options, request.threads)


def _cost(tokens: np.ndarray, most_tokens: int) -> int:
    """In estimated tokens. Even an empty row has one."""
    return int((tokens.clip(max=most_tokens) + 1).sum())


def _sample_corpus(request: Request) -> tuple[pa.Table, float, float]:
    """Shuffled rows from all over the corpus, and estimates of its rows and its cost."""
    random = np.random.default_rng(0)
    files = request.files
    limit = request.options.limit
    pieces: list[_PieceSample] = []
    if limit:
        scale = 1.0
        for file in files:
            rows_left = limit - round(sum(piece.rows for piece in pieces))
            pieces += _sample_file(file, request.job, random, most_rows=rows_left)
    else:
        chosen = files[:: math.ceil(len(files) / _FILES_READ)]
        scale = sum(file.size for file in files) / max(1, sum(file.size for file in chosen))
        for file in chosen:
            pieces += _sample_file(file, request.job, random, most_bytes=_BYTES_READ // len(chosen))
    rows = scale * sum(piece.rows for piece in pieces)
    cost = scale * sum(piece.cost for piece in pieces)
    return _shuffled(pieces, random), rows, cost


def _sample_file(
    file: InputFile,
    job: Job,
    random: np.random.Generator,
    most_rows: int | None = None,
    most_bytes: float = math.inf,
) -> list[_PieceSample]:
    pieces = []
    bytes_read = 0
    rows_from_piece = _ROWS_FROM_PIECE_FOR_GPU if job.on_gpu else _ROWS_FROM_PIECE
    for table, fraction_read in read_pieces(file, job.reading):
        if most_rows is not None:
            table = table.slice(0, most_rows)
            most_rows -= len(table)
        cost = _cost(estimate_tokens(table, job.reading), job.sizing.most_tokens)
        some_rows = table.take(random.permutation(len(table))[:rows_from_piece])
        pieces.append(_PieceSample(some_rows, len(table), cost))
        bytes_read += table.nbytes
        if most_rows == 0:
            break
        if bytes_read > most_bytes and fraction_read < 1:
            for piece in pieces:  # they stand for the rest of the file too
                piece.rows /= fraction_read
                piece.cost /= fraction_read
            break
    return pieces


def _shuffled(pieces: list[_PieceSample], random: np.random.Generator) -> pa.Table:
    """In such an order that its first rows, however many, are a fair sample of the corpus."""
    tables = [piece.table for piece in pieces] or [pa.table({})]
    schema = unify(table.schema for table in tables).append(pa.field(UNREADABLE, pa.string()))
    conformed = [conform(table, schema).select(range(len(schema))) for table in tables]
    sample = pa.concat_tables(conformed).replace_schema_metadata(schema.metadata)
    weights: list[float] = []
    for piece in pieces:
        weight = piece.rows / max(1, len(piece.table))
        weights += [weight] * len(piece.table)
    return sample.take(np.argsort(random.exponential(size=len(sample)) / weights))


def _with_cut_texts(sample: pa.Table, job: Job, longest: int) -> pa.Table:
    name = job.reading.column
    if not name or job.reading.input_type != "text" or not len(sample):
        return sample
    texts = [text and text[:longest] for text in sample[name].to_pylist()]
    column = pa.array(texts, sample[name].type)
    return sample.set_column(sample.column_names.index(name), name, column)


def _time_sample(task: Task, sample: pa.Table, kept: pa.Schema, file: InputFile) -> _Trial:
    """Compute ever larger runs of its rows, until they have taken long enough to give a rate."""
    trial = _Trial()
    count = 1
    while trial.rows < len(sample) and trial.seconds < _SECONDS_TIMED:
        table = sample.slice(trial.rows, count)
        part = Slice(file, storage="", stage="", piece=0, origin=0, start=0, stop=len(table))
        source = ShardRows(Shard.of_slices((part,)), [table], task.reading)
        if not trial.rows:  # loading and compiling are not part of the rate
            task.compute(source.rows([0]))
        builder = PartBuilder(task, source, kept, _ONLY_THE_FIRST_ROW)
        output = io.BytesIO()
        began = time.monotonic()
        with parquet_writer(output, builder.schema) as writer:
            for result in builder.tables(source.results(task, None), lambda *_: None):
                writer.write_table(result)
            trial.output_bytes += output.tell()
        trial.seconds += time.monotonic() - began
        trial.rows += len(table)
        trial.cost += _cost(source.tokens, task.settings.sizing.most_tokens)
        trial.counts.update(builder.totals.counts)
        count *= 2
    return trial
