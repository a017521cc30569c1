"""How large the output will be: write some of it in its own format, and scale up."""

import io
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.io.output import single_file
from tokenmill.io.output.store import Store
from tokenmill.io.source.schemas import conform
from tokenmill.job.job import Job
from tokenmill.scheduler.dry_run.sample import Sample

_NPY_HEADER_BYTES = 128
_MOST_BYTES_WRITTEN = 8 << 20


class Growth(NamedTuple):
    """How many times the trial's the whole job has."""

    results: float
    tokens: float


def output_bytes(
    job: Job, store: Store, sample: Sample, kept: pa.Schema, results: pa.Table, growth: Growth
) -> float:
    """`results` are the trial's, which begin with the `kept` columns."""
    name = store.output.name.lower()
    matrix = job.settings.npy_matrix
    if matrix and name.endswith(".npy"):
        row_bytes = matrix.width * np.dtype(matrix.dtype).itemsize
        return _NPY_HEADER_BYTES + round(sample.rows) * row_bytes
    as_json = name.endswith(".jsonl")
    size = float(_written(results.slice(0, 0), as_json))
    if not job.chunked:
        size += _kept_bytes(sample, kept, as_json)
        results = results.select(range(len(kept), results.num_columns))
    by_token = [name for name in results.column_names if _grows_with_tokens(job, results, name)]
    size += _body_bytes(results.select(by_token), as_json) * growth.tokens
    size += _body_bytes(results.drop_columns(by_token), as_json) * growth.results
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
    headers = _written(_row_of_nulls(table.schema), as_json) if not as_json else 0
    return max(0, _written(some, as_json) - headers) * table.nbytes / max(1, some.nbytes)


def _row_of_nulls(schema: pa.Schema) -> pa.Table:
    return pa.table([pa.nulls(1, field.type) for field in schema], schema.names)


def _written(table: pa.Table, as_json: bool) -> int:
    file = io.BytesIO()
    if as_json:
        single_file.write_json_lines([table], file)
    else:
        single_file.write_parquet([table], file, table.schema)
    return len(file.getvalue())
