"""Check that a job is the one that its output began, so that results are never mixed."""

import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tokenmill.core.arithmetic import ARITHMETIC_VERSION, Arithmetic
from tokenmill.errors import MismatchError, RequestError
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.output.manifest import FORMAT_VERSION, Manifest, StoredModel
from tokenmill.io.output.parquet import parquet_writer
from tokenmill.io.source.corpus import Source, decode_schema
from tokenmill.io.source.reading import match_column
from tokenmill.io.source.schemas import common_type, unify
from tokenmill.job.fingerprint import with_defaults
from tokenmill.job.job import Job, ModelRef
from tokenmill.job.request import Request
from tokenmill.job.stored import carried_over, check_not_from_later_release, first_device
from tokenmill.options import flag

_NAMES = {
    "second_column": "query or prompt column",
    "group_column": "--group-by",
    "verbatim": "--protocol",
    "pool_prompt": "pooling of the prompt",
}
_CHANGES_NAMED = 4


def mismatch(what: str) -> MismatchError:
    return MismatchError(
        f"The output holds a job that differs: {what}; use another output, or pass --overwrite."
    )


def needs_upgrade(manifest: Manifest) -> bool:
    return manifest.format < FORMAT_VERSION or manifest.arithmetic_version < ARITHMETIC_VERSION


def check_settings(earlier: Manifest, request: Request) -> None:
    """A setting that either side leaves out counts as its default."""
    check_not_from_later_release(earlier)
    stored = with_defaults(earlier.fingerprint)
    asked = with_defaults(request.job.fingerprint(request.options))
    if stored["task"] != asked["task"]:
        raise mismatch(f"its command was {stored['task']!r}, not {asked['task']!r}")
    changes = []
    if not _has_same_models(earlier, request):
        names = _model_names(earlier.models)
        changes.append(f"its --model was {names!r}, not {_model_names(request.job.models)!r}")
    for key, now in asked.items():
        before = stored.get(key)
        if key in ("model", "device") or before == now:
            continue
        if key == "precision" and now == earlier.models[0].precision:
            continue  # it is what `auto` chose
        is_from_model = needs_upgrade(earlier) and getattr(request.options, key, "") is None
        if is_from_model and before is None and key not in earlier.fingerprint:
            continue  # that release did not follow it, and the audit tells what that changed
        change = f"its {_NAMES.get(key) or flag(key)} was {before!r}, not {now!r}"
        if is_from_model and key in request.origins:
            change += f" (from {request.origins[key]})"
        changes.append(change)
    if changes:
        raise mismatch(", and ".join(changes[:_CHANGES_NAMED]))


def _has_same_models(earlier: Manifest, request: Request) -> bool:
    if len(earlier.models) != len(request.models):
        return False
    pairs = zip(request.models, earlier.models, strict=True)
    return all(model.is_same_as(stored.as_dict()) for model, stored in pairs)


def _model_names(models: Sequence[StoredModel | ModelRef]) -> str:
    return ", ".join(f"{model.label} ({model.sha256[:8]})" for model in models)


def resumed_job(earlier: Manifest, request: Request) -> Job:
    """With the arithmetic that the job began with, as far as that holds on this run's device."""
    stored = [Arithmetic.from_dict(model.arithmetic) for model in earlier.models]
    began_on = first_device(earlier)
    device = request.job.device
    if needs_upgrade(earlier) and stored[0].uses_bytes:
        if device != began_on:
            raise MismatchError(
                f"The output's 8-bit results are an earlier release's, and can be audited only "
                f"with --device {began_on}; run that once, and then go on with {device}."
            )
        # Today's choice also knows which rows need more bits.
        today = request.with_chosen_arithmetic()
        if today.models[0].arithmetic.precision == stored[0].precision:
            return today
    return request.job.with_arithmetic([carried_over(each, began_on, device) for each in stored])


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


def listed(schema: pa.Schema) -> str:
    return ",".join(schema.names) or "(none)"


def check_kept_names(before: pa.Schema, now: pa.Schema) -> None:
    if before.names != now.names:
        raise mismatch(
            f"it keeps the columns {listed(before)}, not {listed(now)} (--keep chooses them)"
        )


def check_kept(before: pa.Schema, now: pa.Schema) -> None:
    """All parts have one schema, so added inputs must fit the first parts'."""
    check_kept_names(before, now)
    for old, new in zip(before, now, strict=True):
        if common_type(old.type, new.type) != old.type:
            raise mismatch(
                f"its column {old.name} is {old.type}, which cannot hold the added "
                f"input's {new.type}"
            )
