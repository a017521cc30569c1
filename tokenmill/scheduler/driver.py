"""Run a job from its frozen plan to its summary, doing only what its output lacks."""

import time
from collections.abc import Sequence
from dataclasses import replace

import pyarrow.compute as pc

from tokenmill.errors import NULL, JobError
from tokenmill.io.checksum import read_checked
from tokenmill.io.output.store import OVERWRITE, Receipt, Store
from tokenmill.io.source.corpus import decode_schema
from tokenmill.job.fingerprint import with_defaults
from tokenmill.options import Options
from tokenmill.scheduler import retries
from tokenmill.scheduler.plan import Plan, seconds_of, valid_receipts
from tokenmill.scheduler.planner import Planner
from tokenmill.tasks.totals import Totals
from tokenmill.version import __version__
from tokenmill.workers.shard import Shard
from tokenmill.workers.worker import Target, share_location


class Driver:
    def __init__(self, planner: Planner, store: Store, kept_output: bool) -> None:
        self.planner = planner
        self.store = store
        self.kept_output = kept_output
        self.crew = planner.crew
        self.options = planner.options
        self.progress = planner.progress
        self.job = planner.job
        self.totals = Totals()
        self.shards_reused = 0
        self.tokens_per_second = 0.0
        self._failing_parts: list[int] = []  # those with a failed row that is not null

    def compute(self, plan: Plan) -> None:
        manifest = plan.manifest
        missing = self._count_committed_parts(plan)
        finished = not missing and self.store.succeeded()
        if missing:
            self.store.mark_unfinished(missing[0])
        self.store.write_manifest(manifest)
        self.store.remove_parts(len(plan))
        # A finished job stays finished under whatever limit it was given.
        if not finished or self.options.max_errors is not None:
            self._check_errors(manifest.rows)
        if missing:
            self._compute_shards(plan, missing)
            self.store.check_owner(manifest.owner())
            self._check_parts(plan)

    def _count_committed_parts(self, plan: Plan) -> list[int]:
        """Returns the shards that have no whole part."""
        self.progress.begin("Checking what is done")
        missing = dict.fromkeys(range(len(plan)))
        for index, receipt in valid_receipts(self.store, plan.manifest, verify=True):
            del missing[index]
            self._count(index, receipt)
        self.shards_reused = len(plan) - len(missing)
        return list(missing)

    def _compute_shards(self, plan: Plan, missing: Sequence[int]) -> None:
        manifest = plan.manifest
        needed: set[str] = set()
        shared = []
        for shard in map(plan.shard, missing):
            needed.update(part.file.name for part in shard.slices)
            if shard.shared_rows:
                shared.append(shard)
        self.planner.restage(manifest, needed)
        core_seconds = seconds_of(self.job, manifest.sources) * len(missing) / len(plan)
        on_ray = self.crew.wants_ray(core_seconds, self.kept_output)
        if not on_ray:
            self.crew.local.warm_up()
        began = time.monotonic()
        tokens_reused = self.totals.counts["tokens"]
        failed = self._run_shares(shared, on_ray)

        self.progress.begin("Computing", manifest.rows, done=self.totals.counts["rows"])
        self.crew.local.advance = self.progress.advance
        target = self._target(plan)
        works = (
            retries.run_shard(replace(plan.shard(index), failed_rows=failed.get(index, {})), target)
            for index in missing
        )
        for receipt in self.crew.run(works, len(missing), on_ray):
            self._count(receipt["index"], receipt)
            if on_ray:
                counts = receipt["counts"]
                self.progress.advance(counts.get("rows", 0), counts.get("tokens", 0))
            self._check_errors(manifest.rows)
        new_tokens = self.totals.counts["tokens"] - tokens_reused
        self.tokens_per_second = new_tokens / self.crew.seconds_since(began)

    def _target(self, plan: Plan) -> Target:
        manifest = plan.manifest
        provenance: dict[str, object] = {
            "version": __version__,
            "settings": with_defaults(manifest.fingerprint),
            "precision": self.job.models[0].arithmetic.precision,
        }
        kept = decode_schema(manifest.kept)
        return Target(self.store, manifest.owner(), kept, manifest.sample_every, provenance)

    def _check_parts(self, plan: Plan) -> None:
        """A part may have been removed meanwhile or, without a lock, replaced by another job."""
        # Every byte is checked where these parts, or an earlier job's, are about to be deleted.
        verify = self.store.single_file is not None or self.store.kind == OVERWRITE
        if sum(1 for _ in valid_receipts(self.store, plan.manifest, verify)) < len(plan):
            raise JobError(
                f"A part of {self.store.output} changed while the job ran; run the same command "
                "to mend it."
            )

    def _count(self, index: int, receipt: Receipt) -> None:
        counts = receipt["counts"]
        self.totals.add(Totals(counts, receipt["worst"]))
        if counts.get("failed_rows", 0) > counts.get("null_rows", 0):
            self._failing_parts.append(index)

    def _run_shares(self, shards: Sequence[Shard], on_ray: bool) -> dict[int, dict[int, str]]:
        """Spread long rows over the workers. Returns the rows that failed, by shard."""
        every = [
            (shard, row, share)
            for shard in shards
            for row, count in shard.shared_rows.items()
            for share in range(count)
        ]
        there = set(self.store.staging.names()) if every else set()
        missing = []
        for share in every:
            location = share_location(self.store, *share)
            if location.base_name not in there or read_checked(location) is None:
                missing.append(share)
        self.progress.begin("Computing long rows", len(every), "parts", len(every) - len(missing))
        failed: dict[int, dict[int, str]] = {}
        for index, row, reason in self.crew.run(
            (retries.run_share(*share) for share in missing), len(missing), on_ray
        ):
            if reason:
                failed.setdefault(index, {})[row] = reason
            self.progress.advance(1)
        return failed

    def _check_errors(self, rows: int) -> None:
        counts = self.totals.counts
        failed = counts["failed_rows"] - counts["null_rows"]
        if failed > self.options.allowed_errors(rows):
            raise too_many_errors(failed, rows, self.options, self._first_error())
        if rows and counts["failed_rows"] == rows:
            raise JobError(f"No row could be computed ({self._first_error()}).")

    def _first_error(self) -> str:
        if not self._failing_parts:
            return NULL
        tables = self.store.tables_of_part(min(self._failing_parts), ["_file", "_row", "_error"])
        failures = (table.filter(pc.not_equal(table["_error"], NULL)) for table in tables)
        row = next(row for table in failures for row in table.to_pylist())
        return f"row {row['_row']} of {row['_file'] or 'the input'}: {row['_error']}"


def too_many_errors(failed: int, rows: int, options: Options, detail: str) -> JobError:
    return JobError(
        f"{failed:,} rows failed, more than the {options.allowed_errors(rows):,} allowed "
        f"({detail}); raise --max-errors to resume."
    )
