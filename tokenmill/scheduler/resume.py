"""Check that a job is the one that its output began, so that results are never mixed."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.errors import MismatchError, RequestError
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import parquet_writer
from tokenmill.io.source.corpus import Source, decode_schema
from tokenmill.io.source.reading import match_column
from tokenmill.io.source.schemas import common_type, unify
from tokenmill.job.fingerprint import with_defaults
from tokenmill.job.job import Job

_NAMES = {
    "task": "command",
    "second_column": "query or prompt column",
    "group_column": "--group-by",
    "verbatim": "--protocol",
    "pool_prompt": "pooling of the prompt",
}


def mismatch(what: str) -> MismatchError:
    return MismatchError(
        f"The output holds a job that differs: {what}; use another output, or pass --overwrite."
    )


def stored_arithmetic(manifest: Manifest) -> list[Arithmetic]:
    return [Arithmetic.from_dict(model["arithmetic"]) for model in manifest.models]


def check_settings(manifest: Manifest, fingerprint: dict[str, Any], job: Job) -> None:
    if manifest.fingerprint["arithmetic_version"] != fingerprint["arithmetic_version"]:
        raise mismatch("it ran on a version of tokenmill with other arithmetic")
    changes = []
    stored = with_defaults(manifest.fingerprint)
    for key, now in with_defaults(fingerprint).items():
        before = stored.get(key)
        if before == now or (
            key == "precision" and now == stored_arithmetic(manifest)[0].precision
        ):
            continue
        if key == "model":
            before = ", ".join(f"{m['label']} ({m['sha256'][:8]})" for m in manifest.models)
            now = ", ".join(f"{m.label} ({m.sha256[:8]})" for m in job.models)
        changes.append(
            f"its {_NAMES.get(key, '--' + key.replace('_', '-'))} was {before!r}, not {now!r}"
        )
        if key == "task":
            break
    if changes:
        raise mismatch(", and ".join(changes[:4]))


def check_shard_rows(manifest: Manifest, shard_rows: int | None) -> None:
    if manifest.rows and shard_rows not in (None, manifest.shard_rows):
        raise MismatchError(
            f"The output's shards are already cut, and not by --shard-rows {shard_rows}; leave "
            "that out, or pass --overwrite."
        )


def check_fill(record: FileRecord, fill: float | None) -> None:
    if fill is None or record.fill is None or not record.summary["failed_rows"]:
        return
    if not np.array_equal(fill, record.fill, equal_nan=True):
        raise mismatch(f"its --fill was {record.fill:g}, not {fill:g}")


def kept_schema(job: Job, sources: Sequence[Source], keep: Sequence[str] | None) -> pa.Schema:
    found = unify(decode_schema(source.schema) for source in sources)
    if job.joined:
        if keep:
            raise RequestError(
                "--keep does not apply when the corpus is joined, since a result is a window and "
                "not a row; leave it out, or use --protocol document."
            )
        return pa.schema([found.field("first_token")])
    if keep is None:
        # A chunk carries its own text. Whatever else holds its whole document would only repeat.
        replaced = job.reading.column and job.reading.input_type == "text"
        skipped = job.reading.content_columns if job.chunked and not replaced else []
        return pa.schema([field for field in found if field.name not in skipped])
    names = [match_column(name, found.names) for name in keep]
    if None in names and any(source.rows for source in sources):
        raise RequestError(
            f"--keep names {keep[names.index(None)]!r}, but the columns are "
            f"{', '.join(found.names)}."
        )
    return pa.schema([found.field(name) for name in dict.fromkeys(names) if name])


def check_storable(kept: pa.Schema) -> None:
    for field in kept:
        try:
            parquet_writer(io.BytesIO(), pa.schema([field])).close()
        except pa.ArrowNotImplementedError:
            raise RequestError(
                f"The column {field.name!r} holds {field.type}, which Parquet cannot store; name "
                "the other columns with --keep."
            ) from None


def check_kept(before: pa.Schema, now: pa.Schema) -> None:
    """All parts have one schema, so added inputs must fit the first parts'."""
    if before.names != now.names:
        raise mismatch(
            f"it keeps the columns {','.join(before.names) or '(none)'}, not "
            f"{','.join(now.names) or '(none)'} (--keep chooses them)"
        )
    for old, new in zip(before, now, strict=True):
        if common_type(old.type, new.type) != old.type:
            raise mismatch(
                f"its column {old.name} is {old.type}, which cannot hold the added "
                f"input's {new.type}"
            )
