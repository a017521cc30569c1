"""How large the output will be: write some of it in its own format, and scale up."""

import io
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.io.arrow_bytes import table_as_bytes
from tokenmill.io.output import single_file
from tokenmill.io.output.ledger import LINE
from tokenmill.io.output.store import Store
from tokenmill.io.source.schemas import conform
from tokenmill.io.stored_json import to_json
from tokenmill.job.job import Job
from tokenmill.scheduler.dry_run.sample import Sample
from tokenmill.scheduler.dry_run.trial import Trial

_NPY_HEADER_BYTES = 128
_RECEIPT_BYTES = 3000  # besides its counts: the settings and two schemas, each stored twice
_MOST_BYTES_WRITTEN = 8 << 20


class Growth(NamedTuple):
    """From the trial to the whole job."""

    results: float  # times as many
    tokens: float
    rows: float  # of the job, of which each has a line in a ledger
    parts: int


def output_bytes(
    job: Job, store: Store, sample: Sample, kept: pa.Schema, trial: Trial, growth: Growth
) -> float:
    name = store.output.name.lower()
    matrix = job.settings.npy_matrix
    if matrix and name.endswith(".npy"):
        row_bytes = matrix.width * np.dtype(matrix.dtype).itemsize
        return _NPY_HEADER_BYTES + round(sample.rows) * row_bytes
    as_json = name.endswith(".jsonl")
    results = trial.results
    size = 0.0 if store.single_file else _bytes_of_records(job, trial, growth)
    if not job.chunked:
        size += _kept_bytes(sample, kept, as_json)
        results = results.select(range(len(kept), results.num_columns))
    by_token = [name for name in results.column_names if _grows_with_tokens(job, results, name)]
    size += _body_bytes(results.select(by_token), as_json) * growth.tokens
    size += _body_bytes(results.drop_columns(by_token), as_json) * growth.results
    return size if as_json else size + growth.parts * _header_bytes(trial.results)


def _bytes_of_records(job: Job, trial: Trial, growth: Growth) -> float:
    """The ledgers and the receipts of a folder's parts."""
    size = growth.rows * LINE.itemsize
    size += growth.parts * (_RECEIPT_BYTES + len(to_json(dict(trial.counts))))
    hidden = pa.concat_tables(trial.hidden or [pa.table({})]).combine_chunks()
    for name in hidden.column_names:
        column = hidden.select([name])
        body = len(table_as_bytes(column)) - len(table_as_bytes(column.slice(0, 0)))
        times = growth.tokens if _grows_with_tokens(job, hidden, name) else growth.results
        size += times * min(body, column.nbytes)  # compressing a few rows only adds to them
    return size


def _kept_bytes(sample: Sample, kept: pa.Schema, as_json: bool) -> float:
    """These need no computing, so far more rows are at hand than the trial's."""
    runs = conform(sample.runs, kept).select(kept.names)
    in_corpus = sum(sample.column_bytes.get(name, 0) for name in kept.names)
    return _body_bytes(runs, as_json) * in_corpus / max(1, runs.nbytes)


def _grows_with_tokens(job: Job, results: pa.Table, name: str) -> bool:
    """A list that has a value for each token does. A vector has one length in every row."""
    if job.chunked or not pa.types.is_list(results[name].type):
        return False
    lengths = pc.list_value_length(results[name]).drop_null()
    return len(lengths.unique()) > 1


def _body_bytes(table: pa.Table, as_json: bool) -> float:
    """Without the headers and the footer, which do not grow with the rows."""
    if not len(table) or not table.num_columns:
        return 0
    step = 1 + table.nbytes // _MOST_BYTES_WRITTEN
    some = table.slice(0, max(1, len(table) // step)).combine_chunks()
    headers = 0 if as_json else _header_bytes(table)
    return max(0, _written(some, as_json) - headers) * table.nbytes / max(1, some.nbytes)


def _header_bytes(table: pa.Table) -> int:
    """Of a Parquet file of it, with the footer and each column's minimum and maximum."""
    first_row = []
    numbers_bytes = 0
    for name, column in zip(table.column_names, table.slice(0, 1).columns, strict=True):
        if pa.types.is_primitive(column.type):
            numbers_bytes += column.nbytes
        elif name != "_file":
            column = pa.nulls(len(column), column.type)
        first_row.append(column)
    return _written(pa.table(first_row, table.column_names), as_json=False) - numbers_bytes


def _written(table: pa.Table, as_json: bool) -> int:
    file = io.BytesIO()
    if as_json:
        single_file.write_json_lines([table], file)
    else:
        single_file.write_parquet([table], file, table.schema)
    return len(file.getvalue())
