"""Which input columns a job copies to its output."""

import io

import pyarrow as pa

from tokenmill.errors import RequestError
from tokenmill.io.output.parquet import parquet_writer
from tokenmill.io.source.reading import match_column
from tokenmill.job.job import Job


def kept_schema(job: Job, found: pa.Schema) -> pa.Schema:
    """Of the columns that have been found so far."""
    fields = [found.field(name).remove_metadata() for name in _kept_names(job, found.names)]
    return pa.schema(fields)


def _kept_names(job: Job, found: list[str]) -> list[str]:
    reading = job.reading
    if job.joined:
        return [name for name in found if name == "first_token"]
    if reading.keep is not None:
        matches = [match_column(name, found) for name in reading.keep]
        return [name for name in dict.fromkeys(matches) if name]
    # A chunk carries its own text. Whatever else holds its whole document would only repeat.
    replaced = reading.column and reading.input_type == "text"
    skipped = reading.content_columns if job.chunked and not replaced else []
    return [name for name in found if name not in skipped]


def check_storable(kept: pa.Schema) -> None:
    for field in kept:
        try:
            parquet_writer(io.BytesIO(), pa.schema([field])).close()
        except pa.ArrowNotImplementedError:
            raise RequestError(
                f"The column {field.name!r} holds {field.type}, which Parquet cannot store; name "
                "the other columns with --keep."
            ) from None
