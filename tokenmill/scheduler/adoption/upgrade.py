"""Plan the job that takes the place of an earlier release's. Nothing in the output changes here."""

from collections.abc import Mapping

import msgspec

from tokenmill.io.output import format_1
from tokenmill.io.output.format_1 import OldPlan
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.store import UPDATE, Store
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.names import common_root
from tokenmill.io.stored_json import digest
from tokenmill.io.stored_schema import decode_schema
from tokenmill.scheduler import resume
from tokenmill.scheduler.adoption.inputs import has_same_size, unchanged_inputs
from tokenmill.scheduler.plan import Plan, make_units
from tokenmill.scheduler.planner import Planner
from tokenmill.workers.kept import kept_schema


def plan_upgrade(earlier: Manifest, planner: Planner) -> Plan:
    manifest = planner.new_manifest(earlier.generation)
    manifest.fingerprint["precision"] = earlier.fingerprint["precision"]  # such as `auto`
    manifest.query_prompt = earlier.query_prompt
    manifest.revision = earlier.revision
    if earlier.format == 1:
        manifest.set_identity()
        return _after_format_1(manifest, planner)
    manifest.sample_every = earlier.sample_every
    manifest.set_identity()
    return _after_older_arithmetic(manifest, earlier, planner)


def _after_older_arithmetic(manifest: Manifest, earlier: Manifest, planner: Planner) -> Plan:
    """The plan that the same release would make, with ids that no part has yet."""
    if planner.takes_inputs_as_they_are:
        same_release = planner.refreshed(earlier)
    else:
        same_release = planner.resumed(earlier, planner.store.holds_finished_file())
    manifest.shard_rows = earlier.shard_rows
    plan = planner.with_inputs(manifest, same_release.manifest.root)
    for unit in same_release.manifest.units:
        unit_id = digest([manifest.identity, unit.id])
        manifest.units.append(msgspec.structs.replace(unit, id=unit_id))
    return plan


def _after_format_1(manifest: Manifest, planner: Planner) -> Plan:
    old = format_1.read_plan(planner.store)
    manifest.shard_rows = old.given_shard_rows(planner.job.products_per_token)
    manifest.revision = _revision_of_format_1(planner.store)
    if planner.takes_inputs_as_they_are:
        plan = planner.with_inputs(manifest, common_root(planner.request.folders))
        manifest.units = make_units(planner.job, plan, planner.spans(plan))
        return plan

    plan = planner.with_inputs(manifest, root="")  # so that files keep their full names
    places = {source.name: place for place, source in enumerate(old.inputs)}
    _refuse_edits(old, plan.files, planner)
    _refuse_other_columns(old, planner)
    _refuse_additions(old, [name for name in plan.files if name not in places], planner)
    spans = sorted(planner.spans(plan), key=lambda span: places.get(span.name, len(places)))
    manifest.units = make_units(planner.job, plan, spans)
    return plan


def _revision_of_format_1(store: Store) -> int:
    """A finished output is the first. An upgrade that was stopped may have removed its _SUCCESS."""
    if store.succeeded():
        return 1
    planned = store.pending(UPDATE).manifest_if_readable()
    return planned.revision if planned else 0


def _refuse_edits(old: OldPlan, files: Mapping[str, InputFile], planner: Planner) -> None:
    for source in old.inputs:
        file = files.get(source.name)
        if file is None:
            raise resume.changed_inputs(f"its input {source.name} is missing now")
        if not has_same_size(source, file):
            raise resume.changed_inputs(f"its input {source.name} has been edited")
    unchanged = unchanged_inputs(old, planner)
    for source in old.inputs:
        if source.name in unchanged:
            continue
        if files[source.name].location is None:
            raise resume.changed_inputs(
                "its rows in memory are not these, or this release reads them as other values"
            )
        raise resume.changed_inputs(f"its input {source.name} has been edited")


def _refuse_other_columns(old: OldPlan, planner: Planner) -> None:
    """By the columns as they were read then, so that only a change of --keep shows."""
    before = decode_schema(old.kept).names
    now = kept_schema(planner.job, decode_schema(old.found)).names
    if old.rows and before != now:
        raise resume.changed_inputs(
            f"it keeps the columns {','.join(before) or '(none)'}, not "
            f"{','.join(now) or '(none)'} (--keep chooses them)"
        )


def _refuse_additions(old: OldPlan, added: list[str], planner: Planner) -> None:
    has_reached_limit = sum(source.rows for source in old.inputs) == planner.options.limit
    if added and not has_reached_limit:
        resume.check_can_add(added[0], planner.job, planner.store.holds_finished_file())
