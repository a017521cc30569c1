"""Run a job from its frozen plan to its last part, doing only what its output lacks."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow.compute as pc

from tokenmill.errors import NULL, JobError
from tokenmill.io.checksum import read_checked
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.output.store import OVERWRITE, Store
from tokenmill.io.source.corpus import decode_schema
from tokenmill.job.fingerprint import with_defaults
from tokenmill.job.stored import first_device
from tokenmill.options import DEFAULT_DEVICE, Options
from tokenmill.scheduler import retries
from tokenmill.scheduler.auditor import Auditor
from tokenmill.scheduler.committed import committed_parts
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.tasks.totals import Totals
from tokenmill.workers.shard import Shard
from tokenmill.workers.worker import Target, section_location

logger = logging.getLogger(__name__)


class _Section(NamedTuple):
    """The piece of a long row's work that one worker does."""

    shard: Shard
    row: int
    number: int


class Driver:
    def __init__(self, planner: Planner, plan: Plan, store: Store, has_output: bool) -> None:
        self.planner = planner
        self.plan = plan
        self.store = store
        self.has_output = has_output
        self.executor = planner.executor
        self.options = planner.options
        self.progress = planner.progress
        self.job = planner.job
        self.target = self._target()
        self.auditor = Auditor(planner, plan, self.target, has_output)
        self.totals = Totals()
        self.shards_by_device: Counter[str] = Counter()
        self.shards_reused = 0
        self.shards_outdated = 0  # an audit found their older results wrong
        self.tokens_per_second = 0.0
        self._failing_parts: list[int] = []  # those with a failed row that is not null

    def compute(self) -> None:
        manifest = self.plan.manifest
        if manifest.older_parts:
            self.store.write_manifest(manifest)
            self.auditor.audit_parts()
        missing = self._count_committed_parts()
        was_finished = not missing and self.store.succeeded()
        if missing:
            self.store.mark_unfinished(missing[0])
        self._forget_older_parts(missing)
        self.store.write_manifest(manifest)
        self.store.remove_parts(len(self.plan))
        # A finished job stays finished under whatever limit it was given.
        if not was_finished or self.options.max_errors is not None:
            self._check_errors()
        if missing:
            self._note_other_device()
            self._compute_shards([self.plan.shard(index) for index in missing])
            self.store.check_owner(self.target.owner)
            self._check_parts()

    def _target(self) -> Target:
        manifest = self.plan.manifest
        kept = decode_schema(manifest.kept)
        owner = manifest.owner()
        settings = with_defaults(manifest.fingerprint) | {"device": self.job.device}
        return Target(self.store, owner, kept, manifest.sample_every, settings)

    def _count_committed_parts(self) -> list[int]:
        """Returns the shards that have no whole part."""
        self.progress.begin("Checking what is done")
        missing = set(range(len(self.plan)))
        for part in committed_parts(self.store, self.plan.manifest, verify=True):
            missing.remove(part.number)
            self._count(part.number, part.receipt)
        self.shards_reused = len(self.plan) - len(missing)
        logger.info("%d of %d shards are already done", self.shards_reused, len(self.plan))
        return sorted(missing)

    def _forget_older_parts(self, missing: Sequence[int]) -> None:
        """The files stay until new ones replace them, but match no shard of the plan."""
        older_parts = self.plan.manifest.older_parts
        outdated = 0
        for index in missing:
            older = older_parts.pop(index, None)
            if older and older.is_outdated:
                outdated += 1
        if outdated:
            self.progress.note(f"{outdated:,} shards of an earlier release are computed again.")
        self.shards_outdated += outdated

    def _note_other_device(self) -> None:
        manifest = self.plan.manifest
        began_on = first_device(manifest)
        if self.job.device != began_on:
            precision = self.job.models[0].arithmetic.precision
            self.progress.note(
                f"The job began on {began_on} at {manifest.models[0].precision} precision, and "
                f"goes on with {self.job.device} at {precision}."
            )

    def _compute_shards(self, shards: Sequence[Shard]) -> None:
        self.planner.restage_for(self.plan.manifest, shards)
        nominal_seconds = sum(shard.nominal_seconds for shard in shards)
        on_ray = self.executor.wants_ray(nominal_seconds, self.has_output)
        if not on_ray:
            self.executor.local.warm_up()
        began = time.monotonic()
        tokens_reused = self.totals.counts["tokens"]
        poison_rows = self._compute_sections(shards, on_ray)

        def work(shard: Shard) -> retries.Work[tuple[int, Receipt]]:
            shard = replace(shard, poison_rows=poison_rows.get(shard.index, {}))
            return retries.keyed(shard.index, retries.run_shard(shard, self.target))

        self.progress.begin("Computing", self.plan.manifest.rows, done=self.totals.counts["rows"])
        self.executor.local.advance = self.progress.advance
        for index, receipt in self.executor.run_shards(map(work, shards), len(shards), on_ray):
            rows = receipt.counts.get("rows", 0)
            tokens = receipt.counts.get("tokens", 0)
            logger.info("Committed shard %d: %d rows, %d tokens", index, rows, tokens)
            self._count(index, receipt)
            if on_ray:  # the local worker reports as it goes
                self.progress.advance(rows, tokens)
            self._check_errors()
        new_tokens = self.totals.counts["tokens"] - tokens_reused
        self.tokens_per_second = new_tokens / self.executor.seconds_since(began)

    def _compute_sections(self, shards: Sequence[Shard], on_ray: bool) -> dict[int, dict[int, str]]:
        """Spread long rows over the workers. Returns the poison rows, by shard."""
        sections = []
        for shard in shards:
            for row, count in shard.split_rows.items():
                sections += [_Section(shard, row, number) for number in range(count)]
        missing = self._missing_sections(sections)
        self.progress.begin(
            "Computing long rows", len(sections), "parts", len(sections) - len(missing)
        )
        works = (retries.keyed(section, retries.run_section(*section)) for section in missing)
        poison_rows: dict[int, dict[int, str]] = {}
        for section, error in self.executor.run(works, len(missing), on_ray):
            if error:
                poison_rows.setdefault(section.shard.index, {})[section.row] = error
            self.progress.advance(1)
        return poison_rows

    def _missing_sections(self, sections: Sequence[_Section]) -> list[_Section]:
        if not sections:
            return []
        staged = set(self.store.staging.names())
        missing = []
        for section in sections:
            location = section_location(self.store, *section)
            if location.base_name not in staged or read_checked(location) is None:
                missing.append(section)
        return missing

    def _check_parts(self) -> None:
        """A part may have been removed meanwhile or, without a lock, replaced by another job."""
        # Every byte is checked where these parts, or an earlier job's, are about to be deleted.
        verify = self.store.single_file is not None or self.store.kind == OVERWRITE
        found = sum(1 for _ in committed_parts(self.store, self.plan.manifest, verify))
        if found < len(self.plan):
            raise JobError(
                f"A part of {self.store.output} changed while the job ran; run the same command "
                "to mend it."
            )

    def _count(self, index: int, receipt: Receipt) -> None:
        counts = Counter(receipt.counts)
        self.totals.add(Totals(counts, receipt.worst))
        self.shards_by_device[receipt.settings.get("device", DEFAULT_DEVICE)] += 1
        if counts["failed_rows"] > counts["null_rows"]:
            self._failing_parts.append(index)

    def _check_errors(self) -> None:
        rows = self.plan.manifest.rows
        counts = self.totals.counts
        failed = counts["failed_rows"] - counts["null_rows"]
        if failed > self.options.allowed_errors(rows):
            raise too_many_errors(failed, rows, self.options, self._first_error())
        if rows and counts["failed_rows"] == rows:
            raise JobError(f"No row could be computed ({self._first_error()}).")

    def _first_error(self) -> str:
        if not self._failing_parts:
            return NULL
        columns = ["_file", "_row", "_error"]
        for table in self.store.tables_of_part(min(self._failing_parts), columns):
            for row in table.filter(pc.not_equal(table["_error"], NULL)).to_pylist():
                return f"row {row['_row']} of {row['_file'] or 'the input'}: {row['_error']}"
        return NULL


def too_many_errors(failed: int, rows: int, options: Options, detail: str) -> JobError:
    return JobError(
        f"{failed:,} rows failed, more than the {options.allowed_errors(rows):,} allowed "
        f"({detail}); raise --max-errors to resume."
    )
