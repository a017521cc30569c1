"""Check that a job is the one that its output began, so that results are never mixed."""

from collections.abc import Sequence

import numpy as np

from tokenmill.core.arithmetic import ARITHMETIC_VERSION, Arithmetic
from tokenmill.errors import MismatchError
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.output.manifest import Manifest, StoredModel
from tokenmill.io.output.receipt import FORMAT_VERSION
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


def changed_inputs(what: str) -> MismatchError:
    return MismatchError(
        f"The output holds a job that differs: {what}; pass --refresh to bring it up to date, or "
        "use another output."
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
    if shard_rows not in (None, manifest.shard_rows):
        raise MismatchError(
            f"The output's shards are already cut, and not by --shard-rows {shard_rows}; leave "
            "that out, or pass --refresh."
        )


def check_fill(record: FileRecord, fill: float | None) -> None:
    if fill is None or record.fill is None or not record.summary["failed_rows"]:
        return
    if not np.array_equal(fill, record.fill, equal_nan=True):
        raise mismatch(f"its --fill was {record.fill:g}, not {fill:g}")


def check_can_add(name: str, job: Job, is_finished_file: bool) -> None:
    if job.joined or is_finished_file:
        kind = "joins its corpus" if job.joined else "is one finished file"
        raise changed_inputs(f"it {kind}, so {name} cannot be added")


def check_keep(manifest: Manifest, keep: tuple[str, ...] | None) -> None:
    if keep != manifest.keep:
        raise changed_inputs(f"it keeps {_listed(manifest.keep)}, not {_listed(keep)}")


def _listed(keep: tuple[str, ...] | None) -> str:
    if keep is None:
        return "all columns"
    return f"the columns {','.join(keep)}" if keep else "no column"
