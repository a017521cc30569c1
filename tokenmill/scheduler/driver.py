"""Bring a plan to its last part, doing only what the output lacks."""

import itertools
from collections.abc import Sequence

import pyarrow as pa

from tokenmill.errors import RequestError
from tokenmill.events import EventLogger
from tokenmill.io.output.donor_index import write_donor_index
from tokenmill.io.output.part_file import Part
from tokenmill.io.output.store import UPDATE, Store
from tokenmill.io.source.inputs import kind_of
from tokenmill.io.source.reading import match_column
from tokenmill.io.source.stream import BadFile, read_stream
from tokenmill.io.stored_schema import decode_schema
from tokenmill.job.fingerprint import with_defaults
from tokenmill.job.stored import first_device
from tokenmill.scheduler import failures
from tokenmill.scheduler.computation import Computation, Wanted
from tokenmill.scheduler.found_columns import FoundColumns
from tokenmill.scheduler.inventory import Inventory, Tally
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.scheduler.shares import Share
from tokenmill.system import machine
from tokenmill.workers.kept import kept_schema
from tokenmill.workers.part import output_schema
from tokenmill.workers.worker import Committed, Target

logger = EventLogger(__name__)

_COST_OF_REUSE = 0.05  # as a fraction of computing the rows


class Driver:
    def __init__(
        self,
        planner: Planner,
        plan: Plan,
        inventory: Inventory,
        store: Store,
        owner: str,
        share: Share | None,
    ) -> None:
        """New parts go to the home of `store`. With a `share`, it commits and counts only those."""
        self.share = share
        self.plan = plan
        self.inventory = inventory
        self.store = store
        self.executor = planner.executor
        self.options = planner.options
        self.progress = planner.progress
        self.job = planner.job
        self.has_output = planner.has_output
        manifest = plan.manifest
        settings = with_defaults(manifest.fingerprint) | {"device": self.job.device}
        self.target = Target(store, owner, manifest.identity, manifest.sample_every, settings, "")
        self.tally = Tally(manifest, self._own_parts())
        self.columns = FoundColumns(plan, self.parts())
        # Of this run.
        self.rows_computed = 0
        self.shards_computed = 0  # those that were not all taken from donors
        self.tokens_per_second = 0.0
        self._tokens_computed = 0

    def parts(self) -> list[Part]:
        return self.inventory.parts_of(self.plan.manifest)

    def _own_parts(self) -> list[Part]:
        parts = []
        for index, unit in enumerate(self.plan.manifest.units):
            for number, part in self.inventory.unit(unit.id).parts.items():
                if self.share is None or self.share.owns(index, number):
                    parts.append(part)
        return parts

    @property
    def is_whole(self) -> bool:
        return self.inventory.is_whole(self.plan.manifest)

    def compute(self, donors: Sequence[Part]) -> None:
        if self.tally.shards:
            logger.info("%d shards are already done", self.tally.shards)
        wanted = self._missing()
        if not wanted:
            return
        self._stop_if_too_many_fail()
        self._note_other_device()
        seconds = self.plan.seconds_left(self.job, self.inventory.sizes_done())
        if donors:
            self._index(donors, with_failed_rows=not self.options.retry_failed)
            seconds *= _COST_OF_REUSE * machine.cpus()  # one process reuses on only one core
        on_ray = self.executor.wants_ray(seconds, self.has_output)

        def on_commit(committed: Committed) -> None:
            self._count(committed)
            if on_ray:  # the local worker reports as it goes
                self.progress.advance(committed.part.receipt.rows, committed.tokens_computed)
            self._estimate_total()
            self._stop_if_too_many_fail()

        self.progress.begin("Computing", done=self.tally.counts["rows"])
        self._estimate_total()
        computation = Computation(self.executor, on_ray, self._next_target, on_commit)
        if not on_ray:
            self.executor.local.advance = self.progress.advance
        elif self._starts_here():
            computation.compute_first_here(self.plan.streams[0])
            wanted = self._missing()
            self._tokens_computed = 0
        seconds_taken = computation.run(wanted)
        self.tokens_per_second = self._tokens_computed / seconds_taken
        self.tally.bad_files |= computation.bad_files

    def _starts_here(self) -> bool:
        """Whether a new job chose a Ray of this machine's cores, which takes seconds to start."""
        is_new = not self.tally.shards and not self.options.shard_rows
        return is_new and self.options.workers is None and self.executor.is_on_own_cores

    def _missing(self) -> list[Wanted]:
        wanted = []
        for stream in self.plan.streams:
            numbers = self.inventory.unit(stream.unit.id).missing()
            if self.share:
                numbers = self.share.own_numbers(stream.index, numbers)
            first = next(numbers, None)
            if first is not None:
                wanted.append(Wanted(stream, itertools.chain([first], numbers)))
        return wanted

    def _index(self, donors: Sequence[Part], with_failed_rows: bool) -> None:
        self.progress.begin("Indexing earlier results")
        index = write_donor_index(self.store, donors, with_failed_rows)
        self.target = self.target._replace(donors=index)

    def _next_target(self) -> Target:
        """With the columns found so far, so that few parts need them added later."""
        return self.target._replace(found=self.columns.found)

    def _estimate_total(self) -> None:
        rows = self.tally.estimated_rows
        if rows and self.share:
            rows //= self.share.count
        self.progress.total = rows

    def _count(self, committed: Committed) -> None:
        part = committed.part
        logger.info(
            "Committed %s: %d rows, of which %d were computed",
            part.location.base_name,
            part.receipt.rows,
            committed.rows_computed,
        )
        for name, reason in part.receipt.bad_files.items():
            logger.info("The file %s is bad", name)
            self.progress.note(f"{reason} The job goes on with the other files.")
        self.inventory.add(part)
        self.tally.add(part)
        self.columns.add(part)
        self.rows_computed += committed.rows_computed
        self._tokens_computed += committed.tokens_computed
        if committed.rows_computed or not part.receipt.rows:
            self.shards_computed += 1

    def add_work_of(self, other: "Driver") -> None:
        """Of a driver that this process ran before."""
        self.rows_computed += other.rows_computed
        self.shards_computed += other.shards_computed
        self.tokens_per_second = other.tokens_per_second or self.tokens_per_second

    def _note_other_device(self) -> None:
        manifest = self.plan.manifest
        began_on = first_device(manifest)
        if self.job.device != began_on:
            precision = self.job.models[0].arithmetic.precision
            self.progress.note(
                f"The job began on {began_on} at {manifest.models[0].precision} precision, and "
                f"goes on with {self.job.device} at {precision}."
            )

    def _stop_if_too_many_fail(self) -> None:
        while failures.must_be_too_many(self.tally, self.options):
            by_failures = [unit for unit, _ in self.tally.failed_by_unit.most_common()]
            worst = next(unit for unit in by_failures if unit not in self.tally.bad_units)
            if not self._turns_out_bad(worst):
                rows = self.tally.estimated_rows or 0
                raise failures.too_many_of(self.tally, rows, self.parts(), self.options)
            self.tally.bad_units.add(worst)

    def _turns_out_bad(self, unit_id: str) -> bool:
        """A corrupt compressed file gives garbled rows long before its checksum says so."""
        (stream,) = [stream for stream in self.plan.streams if stream.unit.id == unit_id]
        is_compressed = any(kind_of(span.name)[1] for span in stream.unit.spans)
        if not is_compressed or self.inventory.unit(unit_id).is_whole:
            return False
        self.progress.note(f"Many rows of {stream} fail; reading on to see whether it is corrupt.")
        return any(isinstance(item, BadFile) for item in read_stream(stream, self.job.reading))

    def check_errors(self) -> None:
        failures.check_failed_rows(self.tally, self.parts(), self.options)

    def check_whole(self) -> None:
        if self.tally.bad_files:
            raise failures.bad_files(self.tally.bad_files)
        units = [self.inventory.unit(unit.id) for unit in self.plan.manifest.units]
        if not self.is_whole or any(unit.is_spoiled for unit in units):
            raise failures.read_differently()

    # One schema for all parts

    def schema(self) -> pa.Schema:
        return output_schema(self.executor.local.task, self._kept_schema())

    def _kept_schema(self) -> pa.Schema:
        found = decode_schema(self.columns.found)
        for name in self.job.reading.keep or ():
            if self.tally.counts["rows"] and match_column(name, found.names) is None:
                raise RequestError(
                    f"--keep names {name!r}, which no row has; run again without it and with "
                    "--refresh, which computes nothing again."
                )
        return kept_schema(self.job, found)

    def unify_schemas(self) -> None:
        """Write again the parts that came before a column or a wider type did.

        Their kept values are read from the input again, since widening twice can change a value.
        """
        kept = self._kept_schema()
        self._prefer_parts_with(kept)
        unfit = [part for part in self.parts() if not part.receipt.keeps(kept)]
        if not unfit:
            return
        numbers: dict[str, list[int]] = {}
        for part in unfit:
            numbers.setdefault(part.receipt.unit, []).append(part.receipt.number)
        streams = [stream for stream in self.plan.streams if stream.unit.id in numbers]
        wanted = [Wanted(stream, numbers[stream.unit.id]) for stream in streams]
        self._index(unfit, with_failed_rows=True)
        target = self._next_target()._replace(store=self.store.pending(UPDATE))

        def on_commit(committed: Committed) -> None:
            if committed.part.receipt.bad_files:
                committed.part.location.delete()  # the part that it would replace is good
                raise failures.bad_files(committed.part.receipt.bad_files)
            self.inventory.add(committed.part)
            self.progress.advance(1)

        self.progress.begin("Giving earlier parts the later columns", len(unfit), "parts")
        self.executor.local.advance = lambda rows, tokens: None
        on_ray = self.executor.wants_ray(0, self.has_output)
        computation = Computation(self.executor, on_ray, lambda: target, on_commit)
        computation.run(wanted)
        self.tally.bad_files |= computation.bad_files
        self.check_whole()
        if not all(part.receipt.keeps(kept) for part in self.parts()):
            raise failures.read_differently()

    def _prefer_parts_with(self, kept: pa.Schema) -> None:
        """A run that was stopped may have written some again already."""
        pending = self.store.pending(UPDATE).home
        for part in self.inventory.all_parts:
            if part.location.parent == pending and part.receipt.keeps(kept):
                self.inventory.unit(part.receipt.unit).add(part)
