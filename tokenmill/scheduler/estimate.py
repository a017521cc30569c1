"""A dry run: read or sample the corpus, time a little of the work, and scale up."""

import io
import time
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.io.output.store import parquet_writer
from tokenmill.io.source.corpus import Slice, Source, encode_schema
from tokenmill.io.source.readers import read_pieces
from tokenmill.io.source.reading import UNREADABLE
from tokenmill.io.source.schemas import conform, unify
from tokenmill.io.source.values import estimate_tokens
from tokenmill.job.request import Request
from tokenmill.scheduler.resume import kept_schema
from tokenmill.system import machine
from tokenmill.workers.part import PartBuilder
from tokenmill.workers.shard import Shard, ShardRows

_FILES, _BYTES_READ, _ROWS_FROM_PIECE = 32, 256 << 20, 512
_SECONDS_TIMED = 2.0


def _sample(request: Request) -> tuple[pa.Table, float, float]:
    """Shuffled rows from all over the corpus, and estimates of its rows and its tokens."""
    files, job, limit, random = (
        request.files,
        request.job,
        request.options.limit,
        np.random.default_rng(0),
    )
    chosen = files if limit else files[:: -(-len(files) // _FILES)]
    samples, weights, rows, tokens = [], [], 0.0, 0.0
    for file in chosen:
        found: list[tuple[pa.Table, int, int]] = []  # a sample, and its piece's rows and tokens
        size, share = 0, 1.0
        for table, read in read_pieces(file, job.reading):
            table = table.slice(
                0, limit and max(0, int(limit - rows - sum(count for _, count, _ in found)))
            )
            costs = estimate_tokens(table, job.reading).clip(max=job.sizing.most_tokens) + 1
            found.append(
                (
                    table.take(random.permutation(len(table))[:_ROWS_FROM_PIECE]),
                    len(table),
                    int(costs.sum()),
                )
            )
            if (size := size + table.nbytes) > _BYTES_READ // len(chosen) and not limit:
                share = read
            if share < 1 or (limit and not len(table)):
                break
        for sample, count, cost in found:
            samples.append(sample)
            weights += [count / share / max(1, len(sample))] * len(sample)
            rows, tokens = rows + count / share, tokens + cost / share
    scale = (
        1 if limit else sum(file.size for file in files) / max(1, sum(file.size for file in chosen))
    )
    schema = unify(sample.schema for sample in samples).append(pa.field(UNREADABLE, pa.string()))
    table = pa.concat_tables(
        [conform(sample, schema).select(range(len(schema))) for sample in samples or [pa.table({})]]
    ).replace_schema_metadata(schema.metadata)
    return (
        table.take(np.argsort(random.exponential(size=len(table)) / weights)),
        rows * scale,
        tokens * scale,
    )


def estimate(request: Request) -> dict[str, Any]:
    sample, rows, corpus_cost = _sample(request)
    estimation = request.job.settings.estimation()
    job = replace(request.with_chosen_arithmetic(), settings=estimation.settings)
    task, column = job.make_task(request.models, request.threads), job.reading.column
    schema = encode_schema(sample.schema)
    source_of_sample = Source("", 0, 0, "", "", schema=schema, pieces=[[len(sample)]])
    kept = kept_schema(job, [source_of_sample], request.options.keep)
    if estimation.longest_text and column and job.reading.input_type == "text" and len(sample):
        heads = [text and text[: estimation.longest_text] for text in sample[column].to_pylist()]
        sample = sample.set_column(
            sample.column_names.index(column), column, pa.array(heads, sample[column].type)
        )

    done, count, cost, size, seconds, counts = (
        0,
        1,
        0,
        0,
        0.0,
        {"tokens": 0, "truncated_rows": 0, "failed_rows": 0},
    )
    while done < len(sample) and seconds < _SECONDS_TIMED:
        table = sample.slice(done, count)
        source = ShardRows(
            Shard(0, "", 0, (Slice(request.files[0], "", "", 0, 0, 0, len(table)),), 0),
            [table],
            job.reading,
        )
        if not done:  # loading and compiling are not part of the rate
            task.compute(source.rows([0]))
        builder, file, began = (
            PartBuilder(task, source, kept, 1 << 62),
            io.BytesIO(),
            time.monotonic(),
        )
        with parquet_writer(file, builder.schema) as writer:
            for result in builder.tables(source.results(task, None), lambda *_: None):
                writer.write_table(result)
            size += file.tell()
        seconds, done, count = seconds + time.monotonic() - began, done + len(table), 2 * count
        cost += int((source.tokens.clip(max=job.sizing.most_tokens) + 1).sum())
        counts = {name: total + builder.totals.counts[name] for name, total in counts.items()}

    scale = corpus_cost / max(1, cost) * estimation.reads_per_token
    if estimation.most_tokens:
        scale = min(scale, estimation.most_tokens / max(1, counts["tokens"]))
    cores = (
        (request.options.workers or 0) * (request.options.threads or 1)
        if request.options.address
        else 0
    )
    cores = cores or min(request.threads, machine.cpus())
    return {
        "dry_run": True,
        "task": job.task,
        "model": job.models[0].label,
        "precision": job.models[0].arithmetic.precision,
        **request.describe_input([source_of_sample]),
        "rows": round(rows),
        "sampled_rows": done,
        "tokens": round(counts["tokens"] * scale),
        "truncated_share": counts["truncated_rows"] / max(1, done),
        "failed_share": counts["failed_rows"] / max(1, done),
        "output_bytes": round(size * (scale if job.chunked else rows / max(1, done))),
        "expected_seconds": seconds * scale * min(request.threads, machine.cpus()) / cores,
        "cores": cores,
    }
