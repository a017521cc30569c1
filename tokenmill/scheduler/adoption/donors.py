"""Turn an earlier release's results, or a finished single file, into donors.

They lie in the pending update's folder, and go with it. The older results are only read.
"""

import random
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from tokenmill.events import EventLogger
from tokenmill.io.checksum import read_checked, write_checked
from tokenmill.io.location import Location
from tokenmill.io.output import format_1
from tokenmill.io.output.file_record import FileRecord
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.part_file import Part, read_part
from tokenmill.io.output.store import UPDATE
from tokenmill.io.stored_json import digest, from_json, to_json
from tokenmill.io.stored_schema import decode_schema
from tokenmill.scheduler import resume, retries
from tokenmill.scheduler.adoption import inputs
from tokenmill.scheduler.adoption.unpack import Unpacker
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.tasks.totals import Totals
from tokenmill.workers import audit
from tokenmill.workers.audit import Adoption
from tokenmill.workers.calls import AuditPart
from tokenmill.workers.older_rows import KeptRows, StagedRows

logger = EventLogger(__name__)

_VERDICT = "verdict"
_COST_OF_AUDIT = 0.1  # as a fraction of computing the rows
_LONGEST_SAMPLED_SECONDS = 120  # nominal, for one row


class Adopted(NamedTuple):
    parts: list[Part]  # all that the output showed, in order
    donors: list[Part]
    shards_outdated: int = 0


class _Verdict(msgspec.Struct):
    """The record of an adoption that is complete. The older results may have gone since."""

    names: list[str]  # of its parts
    shards_outdated: int = 0
    fault: str | None = None  # why none of them is a donor


def adopt(earlier: Manifest, plan: Plan, planner: Planner, owner: str) -> Adopted:
    if not resume.needs_upgrade(earlier) and not planner.store.single_file:
        return Adopted([], [])
    return _Adopter(earlier, plan, planner, owner).adopt()


class _Adopter:
    def __init__(self, earlier: Manifest, plan: Plan, planner: Planner, owner: str) -> None:
        self.earlier = earlier
        self.plan = plan
        self.planner = planner
        self.owner = owner
        self.store = planner.store
        self.task = planner.executor.local.task
        self.progress = planner.progress
        self.old = format_1.read_plan(self.store) if earlier.format == 1 else None
        older = self.old or [earlier.identity, earlier.unit_ids, earlier.revision]
        self.key = digest([plan.manifest.identity, older])
        self.listing = digest([unit.spans for unit in plan.manifest.units])
        self.is_file = self.store.holds_finished_file()
        self.is_npy = self.is_file and self.store.output.name.lower().endswith(".npy")
        self.summary = self.store.read_summary()
        self.folder = self.store.pending(UPDATE).home / f"_adopted-{self.key}"

    def adopt(self) -> Adopted:
        parts, verdict = self._recorded() or self._make_parts()
        if parts:
            write_checked(self.folder / _VERDICT, to_json(verdict))
        if verdict.fault:
            logger.info("No older result can be kept: %s", verdict.fault)
            self.progress.note(
                f"An earlier release's results in {self.store.output} cannot be kept "
                f"({verdict.fault}). They are computed again, and stay until the new ones are "
                "whole."
            )
        return Adopted(parts, [] if verdict.fault else parts, verdict.shards_outdated)

    def _recorded(self) -> tuple[list[Part], _Verdict] | None:
        stored = read_checked(self.folder / _VERDICT)
        if stored is None:
            return None
        verdict = from_json(stored, _Verdict)
        parts = self._made_before([self.folder / name for name in verdict.names])
        return (parts, verdict) if len(parts) == len(verdict.names) else None

    def _made_before(self, locations: Sequence[Location]) -> list[Part]:
        """Those that are whole. One that missed its content is made again if the inputs differ."""
        parts = []
        for part in self.store.map(partial(read_part, verify=True), locations):
            if part is None:
                continue
            if part.receipt.counts.get(audit.UNKNOWN_ROWS) and part.receipt.unit != self.listing:
                part.location.delete()
            else:
                parts.append(part)
        return parts

    def _make_parts(self) -> tuple[list[Part], _Verdict]:
        older = self._unpack_file() if self.is_file else self._parts_of_folder()
        if not resume.needs_upgrade(self.earlier):
            return older, _Verdict(_names(older))
        if self.is_file and not older:
            damage = "the file is damaged, or has been edited"
            return [], _Verdict([], self._shards_of_file(), damage)

        parts = self._audit(older)
        counts: Counter[str] = Counter()
        for part in parts:
            counts.update(part.receipt.counts)
        fault = self._fault_of_all(counts)
        if self.is_file and self.old:
            is_whole = len(parts) == len(older)
            fault = fault or self._fault_of_unrecorded_file(counts, is_whole)
            if not fault:
                self._record_file_if_untouched()
        if self.is_file:
            self.store.delete_all([part.location for part in older])
        standing = [part for part in parts if not part.receipt.counts.get(audit.OUTDATED_ROWS)]
        outdated = len(older) if fault else len(older) - len(standing)
        return parts, _Verdict(_names(parts), outdated, fault)

    # The older results, as parts

    def _parts_of_folder(self) -> list[Part]:
        if self.old:
            self.progress.begin("Checking what is done")
            return format_1.committed_parts(self.store, self.old)
        if not resume.needs_upgrade(self.earlier):  # they are donors as they lie
            return []
        return self.planner.inventory(self.earlier).parts_of(self.earlier)

    def _unpack_file(self) -> list[Part]:
        unpacker = Unpacker(self.store, self.owner, self.task, self.folder, self.progress)
        record = self.store.finished_file()
        if self.old and (record or self.store.holds_unrecorded_file()):
            return unpacker.of_format_1(self.old)
        if record:
            return unpacker.with_remainders(record, self.earlier.identity)
        return []

    def _shards_of_file(self) -> int:
        if self.old:
            return len(self.old.shard_ends)
        return self.earlier.part_count

    # The audit

    def _audit(self, older: Sequence[Part]) -> list[Part]:
        """A donor for each part that is not damaged. Those that exist are not made again."""
        locations = list(map(self._location_of_donor, older))
        done = {part.location: part for part in self._made_before(locations)}
        left = [part for part in older if self._location_of_donor(part) not in done]
        if left:
            for part in self._run_audits(left, self._adoption(older)):
                done[part.location] = part
        return [done[location] for location in locations if location in done]

    def _location_of_donor(self, older: Part) -> Location:
        return self.folder / f"audited-{older.receipt.unit}-{older.receipt.number}.parquet"

    def _run_audits(self, older: Sequence[Part], adoption: Adoption) -> list[Part]:
        calls = []
        for part in older:
            # In the worst case it computes every row.
            seconds = self._tokens_of(part) * self.planner.job.seconds_per_token
            location = self._location_of_donor(part)
            calls.append(AuditPart(part, location, adoption, nominal_seconds=seconds))
        if self.planner.options.array:  # so that shares that run at once take different parts
            random.shuffle(calls)
        executor = self.planner.executor
        seconds = _COST_OF_AUDIT * sum(call.nominal_seconds for call in calls)
        on_ray = executor.wants_ray(seconds, self.planner.has_output)
        self.progress.begin("Checking an earlier release's results", len(calls), "parts")
        works = deque(retries.keyed(call.part, retries.audit_part(call)) for call in calls)
        donors = []
        for audited, donor in executor.run(works, on_ray):
            logger.info("Audited %s: %s", audited.location.base_name, _finding(donor))
            self.progress.advance(1)
            if donor:
                donors.append(donor)
        return donors

    def _tokens_of(self, part: Part) -> float:
        if self.is_file and self.summary:
            return self.summary["tokens"] * part.receipt.rows / max(1, self.summary["rows"])
        return part.receipt.counts.get("tokens", 0)

    def _adoption(self, older: Sequence[Part]) -> Adoption:
        job = self.planner.job
        longest = int(_LONGEST_SAMPLED_SECONDS / job.seconds_per_token)
        return Adoption(
            store=self.store,
            owner=self.owner,
            identity=self.plan.manifest.identity,
            listing=self.listing,
            rows=self._older_rows(older),
            totals=self._totals(older),
            sample_every=self.plan.manifest.sample_every,
            longest_sampled=max(longest, job.sizing.long_tokens),
            is_npy=self.is_npy,
        )

    def _older_rows(self, older: Sequence[Part]) -> KeptRows | StagedRows:
        schemas = {(part.receipt.kept, part.receipt.found) for part in older}
        decoded = [(decode_schema(kept), decode_schema(found)) for kept, found in schemas]
        if all(KeptRows.are_enough(self.task, kept, found) for kept, found in decoded):
            return KeptRows()
        staged = StagedRows(self.store.staging, digest([self.key, self.listing]))
        if self.old:
            inputs.stage_inputs_of_format_1(self.old, staged, self.planner)
        else:
            inputs.stage_inputs(self.earlier, self.plan, staged, self.planner)
        return staged

    def _totals(self, older: Sequence[Part]) -> Totals:
        totals = Totals()
        if not self.old:  # the ledgers have each row's
            return totals
        if self.is_file and self.summary:
            return self.task.totals_behind(self.summary)
        for part in older:
            totals.counts.update(part.receipt.counts)
        return totals

    def _fault_of_all(self, counts: Mapping[str, int]) -> str | None:
        if self.old and not self.task.restores_hidden_columns:
            return "they lack what this summary needs of each row"
        # Other rows may have other ids at an equal count, which a sample can miss. A chat's tokens
        # also depend on how its file was read, and not only on the model.
        if counts[audit.RECOUNTED_ROWS] and self.task.reading.input_type != "chat":
            return "its rows now have other tokens"
        return None

    # A single file of format 1 has no checksum, so it stands or falls whole.

    def _fault_of_unrecorded_file(self, counts: Mapping[str, int], is_whole: bool) -> str | None:
        if self.summary is None:
            return "its summary is missing or damaged"
        if not is_whole or counts[audit.DIFFERING_SAMPLES]:
            return "the file differs from today's results, or has been edited"
        has_total = self.is_npy and not counts[audit.UNKNOWN_ROWS]
        if has_total and counts["tokens"] != self.summary["tokens"]:  # it has no count for each row
            return "its rows now have other tokens"
        return None

    def _record_file_if_untouched(self) -> None:
        """Without a record it is set aside, since an edit may be where no audit looks."""
        if self.summary is None or self.store.is_file_newer_than_its_job():
            return
        with self.store.output.open() as file:
            self.store.write_file_record(FileRecord.of(file, None, self.summary))


def _names(parts: Sequence[Part]) -> list[str]:
    return [part.location.base_name for part in parts]


def _finding(part: Part | None) -> str:
    if part is None:
        return "it is damaged, or stopped a worker"
    counts = part.receipt.counts
    if counts.get(audit.RECOUNTED_ROWS):
        return "its rows now have other tokens"
    if counts.get(audit.DIFFERING_SAMPLES):
        return "its results differ from today's by more than the precision's error"
    lost = counts.get(audit.OUTDATED_ROWS, 0) + counts.get(audit.UNKNOWN_ROWS, 0)
    return f"{lost:,} of its rows cannot be kept" if lost else "it agrees"
