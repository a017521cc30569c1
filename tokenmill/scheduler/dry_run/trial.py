"""Compute some of a sample's rows as a worker would, and time them."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.io.source.shards import Shard
from tokenmill.job.job import Job
from tokenmill.scheduler.dry_run.sample import cost_of
from tokenmill.tasks.base import Task
from tokenmill.workers.part import PartBuilder, output_schema
from tokenmill.workers.results import ShardResults
from tokenmill.workers.rows import ShardRows

_SECONDS_TIMED = 2.0
_MOST_RESULT_BYTES = 128 << 20
_NO_ROW = 1 << 62  # as `sample_every`


@dataclass
class Trial:
    results: pa.Table  # as a part would hold them
    hidden: list[pa.Table] = field(default_factory=list)  # the columns that its ledger would
    rows: int = 0
    cost: int = 0
    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)


class _Run(NamedTuple):
    tokens: int  # and one for each row, so never none
    seconds: float


def run_trial(job: Job, task: Task, sample: pa.Table, kept: pa.Schema, file: str | None) -> Trial:
    """On ever more of its rows, until they have taken long enough to give a rate."""
    trial = Trial(output_schema(task, kept).empty_table())
    runs: list[_Run] = []
    count = 1
    while trial.rows < len(sample) and not _is_enough(trial):
        table = sample.slice(trial.rows, count)
        source = ShardRows(Shard.of_table(table, file), task.reading)
        if not trial.rows:  # loading and compiling are not part of the rate
            task.warm_up()
        builder = PartBuilder(task, source, kept, _NO_ROW)
        began = time.monotonic()
        results = list(builder.tables(ShardResults(task, source).tables(), lambda *_: None))
        seconds = time.monotonic() - began
        trial.seconds += seconds
        runs.append(_Run(builder.totals.counts["tokens"] + len(table), seconds))
        trial.results = pa.concat_tables([trial.results, *results])
        trial.hidden.append(builder.ledger(np.zeros(len(table))).hidden)
        trial.rows += len(table)
        trial.cost += cost_of(source.tokens, job)
        trial.counts.update(builder.totals.counts)
        count *= 2
    if runs:  # only the largest is as efficient as a worker's full batches
        largest = max(runs)
        trial.seconds = largest.seconds * sum(run.tokens for run in runs) / largest.tokens
    return trial


def _is_enough(trial: Trial) -> bool:
    return trial.seconds > _SECONDS_TIMED or trial.results.nbytes > _MOST_RESULT_BYTES


def with_cut_texts(sample: pa.Table, job: Job, longest: int) -> pa.Table:
    name = job.reading.column
    if not name or job.reading.input_type != "text" or not len(sample):
        return sample
    texts = [text and text[:longest] for text in sample[name].to_pylist()]
    column = pa.array(texts, sample[name].type)
    return sample.set_column(sample.column_names.index(name), name, column)
