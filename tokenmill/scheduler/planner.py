"""Plan a job from its inputs' listing: anew, or so that an earlier plan's parts still count."""

import copy
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import msgspec

from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.events import EventLogger
from tokenmill.io.output.manifest import Manifest, StoredModel
from tokenmill.io.source.hashes import hash_table
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.names import by_name, common_root
from tokenmill.io.source.stream import Slice, read_stream
from tokenmill.io.source.units import Span, Unit
from tokenmill.io.stored_json import digest
from tokenmill.job.request import Request
from tokenmill.progress import Progress
from tokenmill.scheduler import resume
from tokenmill.scheduler.executor import Executor
from tokenmill.scheduler.inventory import Inventory
from tokenmill.scheduler.plan import Plan, make_units, new_unit
from tokenmill.scheduler.retries import keyed, retried, seconds_to_reach_end
from tokenmill.scheduler.roles import Role
from tokenmill.tasks.base import SAMPLE_ROWS
from tokenmill.workers.calls import CheckUnit

logger = EventLogger(__name__)

_CHECKED_HERE_BYTES = 256 << 20


class Planner:
    def __init__(
        self, request: Request, executor: Executor, progress: Progress, has_output: bool
    ) -> None:
        self.request = request
        self.executor = executor
        self.progress = progress
        self.has_output = has_output
        self.options = request.options
        self.job = executor.local.job
        self.store = executor.local.store
        self._inventories: dict[str, Inventory] = {}

    @property
    def takes_inputs_as_they_are(self) -> bool:
        """Or else an earlier plan's files must be as they were, and keep their names and order."""
        return bool(self.options.refresh or self.options.overwrite)

    def inventory(self, manifest: Manifest) -> Inventory:
        """Taken once, when it is first needed, since that reads every byte of the parts."""
        if manifest.identity not in self._inventories:
            self.progress.begin("Checking what is done")
            inventory = Inventory.of(self.store, manifest.identity, verify=True)
            self._inventories[manifest.identity] = inventory
        return self._inventories[manifest.identity]

    def first_plan(self, generation: int = 0) -> Plan:
        manifest = self.new_manifest(generation)
        plan = self.with_inputs(manifest, common_root(self.request.folders))
        manifest.units = make_units(self.job, plan, self.spans(plan))
        return plan

    def new_manifest(self, generation: int = 0) -> Manifest:
        """Of this job, with no inputs yet."""
        models = []
        for model in self.job.models:
            stored = StoredModel(
                label=model.label,
                source=model.source,
                paths=model.paths,
                sha256=model.sha256,
                size=model.size,
                arithmetic=asdict(model.arithmetic),
                source_sha256=model.source_sha256,
            )
            models.append(stored)
        manifest = Manifest(self.job.fingerprint(self.options), models, ARITHMETIC_VERSION)
        manifest.generation = generation
        if self.job.task_class.sampled_column:
            manifest.sample_every = max(1, math.ceil(self._guess_rows() / SAMPLE_ROWS))
        manifest.set_identity()
        return manifest

    def _guess_rows(self) -> float:
        """From the first rows that can be read."""
        plan = self.with_inputs(Manifest({}, [], ARITHMETIC_VERSION), root="")
        units = make_units(self.job, plan, self.spans(plan))
        total_size = sum(unit.size for unit in units)
        for unit in units:
            for item in read_stream(plan.stream_of(unit), self.job.reading):
                if isinstance(item, Slice) and len(item.table) and item.size:
                    rows = len(item.table) * total_size / item.size
                    return min(rows, self.options.limit or rows)
        return 0

    def with_inputs(self, manifest: Manifest, root: str) -> Plan:
        """Give the manifest this run's options and files. It gets no units here."""
        manifest.root = root
        manifest.keep = self.job.reading.keep
        manifest.shard_rows = self.options.shard_rows or manifest.shard_rows
        if self.options.query_prompt is not None:
            manifest.query_prompt = self.options.query_prompt
        return Plan(manifest, by_name(self.request.files, root))

    def spans(self, plan: Plan) -> list[Span]:
        """One for each of its files, as they are now."""
        return [Span(name, file.size, self._stamp(file)) for name, file in plan.files.items()]

    def _stamp(self, file: InputFile) -> str:
        if file.table is not None:
            return hash_table(file.table) if self.has_output else ""
        stamp = f"{file.size}-{file.modified:x}-{file.status_changed:x}"
        return f"{stamp}-{digest(file.partition)[:8]}" if file.partition else stamp

    def refreshed(self, earlier: Manifest) -> Plan:
        """The plan of a new job, in which a unit that has not changed keeps its id and parts."""
        plan = self.with_inputs(copy.copy(earlier), common_root(self.request.folders))
        units = make_units(self.job, plan, self.spans(plan))
        if plan.manifest.keep == earlier.keep:
            by_shape = {_shape(unit): unit for unit in earlier.units}
            twins = {unit: by_shape[_shape(unit)] for unit in units if _shape(unit) in by_shape}
            unchanged = self._unchanged(twins, plan, earlier)
            for index, unit in enumerate(units):
                if unit in unchanged:
                    units[index] = _with_id(unit, twins[unit].id)
        plan.manifest.units = units
        return plan

    def resumed(self, earlier: Manifest, is_finished_file: bool) -> Plan:
        """The earlier plan, with bad files taken up again and added ones at its end."""
        resume.check_keep(earlier, self.job.reading.keep)
        plan = self.with_inputs(copy.copy(earlier), self._root_for(earlier))
        now = {span.name: span for span in self.spans(plan)}
        before = {span.name: span for unit in earlier.units for span in unit.spans}
        added = [span for name, span in now.items() if name not in before]
        changed = {name for name in before if name not in now or _differ(before[name], now[name])}
        mended = changed & self.inventory(earlier).bad_files() if changed else set()

        if earlier.limit and (added or changed) and self._trial_is_same(plan, earlier, now):
            return plan
        if added:
            resume.check_can_add(added[0].name, self.job, is_finished_file)
        if not added and not mended:
            resume.check_shard_rows(earlier, self.options.shard_rows)
        self._refuse_edits(plan, earlier, now, changed - mended, mended)
        if earlier.limit and added:
            kept = [now[name] for name in before if name in now]
            plan.manifest.units = make_units(self.job, plan, kept + added)
            return plan
        units = self._with_mended_files(plan, earlier, now, mended)
        if added:
            units += make_units(self.job, plan, added, is_at_start=False)
        plan.manifest.units = units
        return plan

    def _root_for(self, earlier: Manifest) -> str:
        """The earlier one, unless the corpus has moved."""
        names = {span.name for unit in earlier.units for span in unit.spans}
        roots = [earlier.root, common_root(self.request.folders)]
        if roots[0] == roots[1]:
            return earlier.root
        return max(roots, key=lambda root: len(names & by_name(self.request.files, root).keys()))

    def _trial_is_same(self, plan: Plan, earlier: Manifest, now: Mapping[str, Span]) -> bool:
        """Files that a finished --limit never reached do not matter."""
        (unit,) = earlier.units
        names = [span.name for span in unit.spans if span.name in now] + list(now)
        spans = tuple(now[name] for name in dict.fromkeys(names))
        today = Unit(unit.id, spans, unit.shard_size)
        plan.manifest.units = [today]
        if not self._is_whole(unit, earlier):
            return False
        return today in self._give_same_shards([today], plan, earlier)

    def _refuse_edits(
        self,
        plan: Plan,
        earlier: Manifest,
        now: Mapping[str, Span],
        changed: set[str],
        mended: set[str],
    ) -> None:
        touched = {}  # today's units, each with the name of a file that has a new date
        for unit in earlier.units:
            names = {span.name for span in unit.spans}
            for span in unit.spans:
                if span.name not in changed:
                    continue
                if span.name not in now:
                    raise resume.changed_inputs(f"its input {span.name} is missing now")
                if span.file_size != now[span.name].file_size:
                    raise resume.changed_inputs(f"its input {span.name} has been edited")
            if names & changed and not names & mended:
                touched[_restamped(unit, now)] = sorted(names & changed)
        same = self._give_same_shards(list(touched), plan, earlier)
        for unit, (name, *others) in touched.items():
            if unit not in same:
                which = f"{name}, or one of the files after it," if others else name
                raise resume.changed_inputs(f"its input {which} has been edited")

    def _with_mended_files(
        self, plan: Plan, earlier: Manifest, now: Mapping[str, Span], mended: set[str]
    ) -> list[Unit]:
        """A unit with a bad file that has been mended, or has gone, is planned again."""
        units: list[Unit] = []
        placed: set[str] = set()  # a huge file has several units
        for unit in earlier.units:
            names = [span.name for span in unit.spans]
            if mended.isdisjoint(names):
                today = _restamped(unit, now)
                if today != unit and not self._is_whole(unit, earlier):
                    today = new_unit(earlier, today.spans, unit.shard_size)
                units.append(today)
                continue
            spans = [now[name] for name in names if name in now and name not in placed]
            placed.update(names)
            if spans:
                units += make_units(self.job, plan, spans, is_at_start=not units)
        return units

    def renew_spoiled_units(self, plan: Plan) -> None:
        """A unit with a new id is read again. Its earlier parts become donors."""
        inventory = self.inventory(plan.manifest)
        units = []
        for unit in plan.manifest.units:
            unit_id = unit.id
            while inventory.unit(unit_id).is_spoiled:
                unit_id = digest(unit_id)
            units.append(_with_id(unit, unit_id))
        plan.manifest.units = units

    # Files with a new date, which may be fresh copies of the same bytes

    def _unchanged(self, twins: Mapping[Unit, Unit], plan: Plan, earlier: Manifest) -> set[Unit]:
        """Of today's units, each given with the earlier one that has the same files and sizes."""
        untouched = {unit for unit, twin in twins.items() if unit.spans == twin.spans}
        touched = {}
        for unit, twin in twins.items():
            if unit not in untouched and self._is_whole(twin, earlier):
                touched[_with_id(unit, twin.id)] = unit
        same = self._give_same_shards(list(touched), plan, earlier)
        return untouched | {touched[unit] for unit in same}

    def _is_whole(self, unit: Unit, earlier: Manifest) -> bool:
        """Only then can all its content be checked, and its id pass to files with other dates."""
        return unit.id in earlier.parts or self.inventory(earlier).unit(unit.id).is_whole

    def _give_same_shards(self, units: Sequence[Unit], plan: Plan, earlier: Manifest) -> set[Unit]:
        """Those that still give the shards that parts with their id were made from."""
        calls = {}
        for unit in units:
            hashes = self._content_hashes(unit, earlier)
            if hashes:
                seconds = seconds_to_reach_end(self.job, unit)
                calls[unit] = CheckUnit(plan.stream_of(unit), hashes, seconds_to_reach=seconds)
        if not calls:
            return set(units)
        is_large = sum(unit.size for unit in calls) > _CHECKED_HERE_BYTES
        on_ray = is_large and len(calls) > 1 and self.options.workers != 0
        self.progress.begin("Checking inputs that have a new date", len(calls), "units")
        works = deque(keyed(unit, retried(call)) for unit, call in calls.items())
        same = set(units)
        for unit, is_same in self.executor.run(works, on_ray, Role.READ):
            if not is_same:
                same.remove(unit)
            self.progress.advance(1)
        return same

    def _content_hashes(self, unit: Unit, earlier: Manifest) -> dict[int, str]:
        if unit.id in earlier.parts:
            return dict(enumerate(earlier.parts[unit.id]))
        parts = self.inventory(earlier).unit(unit.id).parts
        return {number: part.receipt.content_hash for number, part in parts.items()}


def _differ(before: Span, now: Span) -> bool:
    return before.stamp != now.stamp


def _shape(unit: Unit) -> Unit:
    """All but its id and its files' dates."""
    spans = tuple(msgspec.structs.replace(span, stamp="") for span in unit.spans)
    return Unit("", spans, unit.shard_size)


def _with_id(unit: Unit, unit_id: str) -> Unit:
    return msgspec.structs.replace(unit, id=unit_id)


def _restamped(unit: Unit, now: Mapping[str, Span]) -> Unit:
    spans = [msgspec.structs.replace(span, stamp=now[span.name].stamp) for span in unit.spans]
    return Unit(unit.id, tuple(spans), unit.shard_size)
