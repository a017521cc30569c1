"""One attempt at a job, in an output that it has locked: plan, compute, and finish."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.errors import MismatchError
from tokenmill.events import EventLogger
from tokenmill.io.location import Location
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.part_file import Part
from tokenmill.io.output.store import OVERWRITE, UPDATE, Store, place_of
from tokenmill.io.stored_json import digest
from tokenmill.job.request import Request
from tokenmill.progress import Progress
from tokenmill.scheduler import resume
from tokenmill.scheduler.adoption.donors import Adopted, adopt
from tokenmill.scheduler.adoption.upgrade import plan_upgrade
from tokenmill.scheduler.changes import history
from tokenmill.scheduler.driver import Driver
from tokenmill.scheduler.executor import Executor
from tokenmill.scheduler.finish import Finisher
from tokenmill.scheduler.inventory import Inventory
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.scheduler.shares import Marks, Share
from tokenmill.scheduler.watch import Watch
from tokenmill.workers.worker import Worker

logger = EventLogger(__name__)


class Outcome(NamedTuple):
    summary: dict[str, Any] | None  # None if only a share has been done
    driver: Driver | None = None  # None if there was nothing to do


class _Start(NamedTuple):
    """What an attempt goes on from."""

    earlier: Manifest | None
    replaces: bool = False  # whether the job will take the place of the output's
    generation: int = 0  # of a new job
    revision: int = 0  # of the job that a new one replaces

    def is_changed_by(self, plan: Plan) -> bool:
        return self.earlier is not None and plan.manifest.unit_ids != self.earlier.unit_ids


@dataclass
class Attempt:
    request: Request
    store: Store
    progress: Progress
    has_output: bool  # or else the store is a temporary folder
    started: float
    arithmetic: Arithmetic | None = None  # if the caller has chosen it
    array: tuple[int, int] | None = None  # then it does only that share, and finishes nothing
    own_share: Driver | None = None  # which this process has just done
    watch: Watch | None = None  # if it has an output

    def run(self) -> Outcome:
        if self.request.options.overwrite:
            return self._overwrite()
        return self._run_from(_Start(self.store.read_manifest()))

    def _overwrite(self) -> Outcome:
        """A stopped job is resumed if it is this one."""
        if not self.store.holds_job():
            return self._run_from(_Start(None))
        current = self.store.manifest_if_readable()
        generation = current.generation + 1 if current else 1
        planned = self.store.pending(OVERWRITE).manifest_if_readable()
        if planned and planned.generation == generation and not resume.needs_upgrade(planned):
            with suppress(MismatchError):
                return self._run_from(_Start(planned, replaces=True))
        if current and not self.store.succeeded():
            with suppress(MismatchError):
                return self._run_from(_Start(current))
        revision = current.revision if current else 0
        return self._run_from(_Start(None, replaces=True, generation=generation, revision=revision))

    def _run_from(self, start: _Start) -> Outcome:
        """A MismatchError comes before anything in the output has changed."""
        request = self.request
        job = request.job
        if start.earlier:
            resume.check_settings(start.earlier, request)
            job = resume.resumed_job(start.earlier, request)
        elif self.arithmetic:
            job = job.with_arithmetic([self.arithmetic])
        worker = Worker(job, self.store, request.models, request.threads)

        with Executor(worker, request.options, request.files, self.progress) as executor:
            if not start.earlier and not self.arithmetic:
                executor.choose_arithmetic(self.has_output)
            planner = Planner(request, executor, self.progress, self.has_output)
            plan = self._plan(planner, start)
            finisher = Finisher(planner, plan, self.started)
            if start.earlier and not start.replaces and not start.is_changed_by(plan):
                summary = self._of_finished_output(finisher, plan.manifest)
                if summary:
                    return Outcome(summary)
            return self._compute(planner, plan, start, finisher)

    # Planning

    def _plan(self, planner: Planner, start: _Start) -> Plan:
        earlier = start.earlier
        if earlier is None:
            plan = planner.first_plan(start.generation)
            plan.manifest.revision = start.revision
        elif resume.needs_upgrade(earlier):
            plan = plan_upgrade(earlier, planner)
        elif planner.takes_inputs_as_they_are:
            plan = planner.refreshed(self._with_pending_shard_rows(earlier))
        else:
            earlier = self._with_pending_shard_rows(earlier)
            plan = planner.resumed(earlier, self.store.holds_finished_file())
        if not self.array:  # a share leaves that to the one that finishes
            planner.renew_spoiled_units(plan)
        logger.info("Planned %d units of %d inputs", len(plan.manifest.units), len(plan.files))
        return plan

    def _with_pending_shard_rows(self, earlier: Manifest) -> Manifest:
        """A stopped update goes on with the --shard-rows that it was given."""
        planned = self.store.pending(UPDATE).manifest_if_readable()
        if planned is None or planned.identity != earlier.identity:
            return earlier
        return msgspec.structs.replace(earlier, shard_rows=planned.shard_rows)

    def _of_finished_output(self, finisher: Finisher, manifest: Manifest) -> dict[str, Any] | None:
        """Its summary again. Only a plain run on a folder goes on, to check the parts."""
        store = self.store
        record = store.finished_file()
        stored = record.summary if record else None
        if self.array and not store.single_file and store.succeeded():
            has_all_parts = len(store.part_locations()) == manifest.part_count
            stored = store.read_summary() if has_all_parts else None
        if stored is None or (self.request.options.retry_failed and stored["failed_rows"]):
            return None
        if record and not self.array:
            return finisher.finish_file_again(record)
        store.write_manifest(manifest)  # so that inputs with new dates are not checked again
        return finisher.repeat(stored)

    # Computing

    def _compute(self, planner: Planner, plan: Plan, start: _Start, finisher: Finisher) -> Outcome:
        manifest = plan.manifest
        options = self.request.options
        share = Share(*self.array, manifest) if self.array else None
        inventory = self._inventory(planner, plan, start, share)
        is_retry = bool(options.retry_failed) and self._forget_parts_with_failures(inventory)
        is_retry = is_retry or self._has_retried_parts(inventory)
        is_changed = is_retry or start.is_changed_by(plan)
        updated = start.earlier if is_changed and not start.replaces else None

        store = self.store
        if start.replaces:
            store = store.pending(OVERWRITE)
        elif updated:
            store = store.pending(UPDATE)
        elif manifest.is_published and not inventory.is_whole(manifest):
            store.mark_unfinished()
        owner = self._take_over(manifest)
        if is_changed or manifest != start.earlier:
            store.write_manifest(manifest)

        adopted = adopt(updated, plan, planner, owner) if updated else Adopted([], [])
        donors = self._donors(inventory, manifest) + adopted.donors
        if donors and not store.kind:  # a new part must not take the place of a donor
            store = store.pending(UPDATE)
        driver = Driver(planner, plan, inventory, store, owner, share)
        if self.watch:
            self.watch.follow(manifest, driver.tally, is_share=share is not None)
        was_finished = driver.is_whole and store.succeeded() and not store.kind
        driver.compute(donors)
        if share:
            return Outcome(None, driver)

        driver.check_whole()
        # A finished job stays finished under whatever limit it was given.
        if not was_finished or options.max_errors is not None:
            driver.check_errors()
        driver.unify_schemas()
        if is_changed or not manifest.is_published:
            manifest.revision += 1
        if updated:
            history.list_changes(driver, updated, adopted.parts)
        if self.own_share:
            driver.add_work_of(self.own_share)
        return Outcome(finisher.finish(driver, adopted.shards_outdated), driver)

    def _take_over(self, manifest: Manifest) -> str:
        """Shares write side by side. Any other driver stops whichever came before it."""
        owner = secrets.token_hex(16)
        if self.array:
            owner = digest([manifest.identity, "shares"])
            Marks(self.store, self.array).begin()
        self.store.take_over(owner)
        return owner

    def _inventory(
        self, planner: Planner, plan: Plan, start: _Start, share: Share | None
    ) -> Inventory:
        """Where it can, a share opens only its own parts."""
        manifest = plan.manifest
        is_first_plan = not (start.replaces or start.is_changed_by(plan) or manifest.revision)
        if share is None or not is_first_plan:
            return planner.inventory(manifest)

        def is_wanted(location: Location) -> bool:
            is_pending = location.parent != self.store.folder
            return is_pending or share.owns(*place_of(location.base_name))

        return Inventory.of(self.store, manifest.identity, True, is_wanted)

    def _forget_parts_with_failures(self, inventory: Inventory) -> bool:
        """Returns whether there is anything to retry. A pending part has been retried already."""
        if self.store.holds_finished_file():
            return True
        has_failures = False
        for part in inventory.all_parts:
            if part.receipt.failed_rows and part.location.parent == self.store.folder:
                has_failures = True
                inventory.unit(part.receipt.unit).forget(part)
        return has_failures

    def _has_retried_parts(self, inventory: Inventory) -> bool:
        """Whether a stopped --retry-failed has mended rows of a finished output."""
        for part in inventory.all_parts:
            receipt = part.receipt
            newest = inventory.unit(receipt.unit).parts.get(receipt.number)
            if newest and newest.receipt.failed_rows < receipt.failed_rows:
                return self.store.succeeded()
        return False

    def _donors(self, inventory: Inventory, manifest: Manifest) -> list[Part]:
        """Parts that the plan has no place for and, in a refresh, all the others too."""
        if self.request.options.refresh:
            return list(inventory.all_parts)
        planned = {part.location for part in inventory.parts_of(manifest)}
        return [part for part in inventory.all_parts if part.location not in planned]
