"""Run a job from its frozen plan to its summary, doing only what its output lacks."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenmill.errors import JobError
from tokenmill.io.corpus import decode_schema
from tokenmill.io.store import Receipt
from tokenmill.scheduler import work
from tokenmill.scheduler.plan import Plan, seconds_of
from tokenmill.scheduler.planner import Planner
from tokenmill.version import __version__
from tokenmill.workers.shard import Shard
from tokenmill.workers.totals import Totals
from tokenmill.workers.worker import Target, share_location


class Driver:
    def __init__(self, planner: Planner, kept_output: bool) -> None:
        self.planner, self.kept_output = planner, kept_output
        self.crew, self.options, self.progress = planner.crew, planner.options, planner.progress
        self.job, self.store = planner.job, planner.store
        self.totals, self.shards_reused, self.tokens_per_second = Totals(), 0, 0.0

    def compute(self, plan: Plan) -> None:
        manifest, store = plan.manifest, self.store
        pending = dict.fromkeys(range(len(plan)))
        for index, receipt in self._valid_receipts(plan):
            del pending[index]
            self._count(receipt)
        self.shards_reused, tokens_reused = (
            len(plan) - len(pending),
            self.totals.counts["tokens"],
        )
        provenance: dict[str, object] = {
            "version": __version__,
            "settings": manifest.fingerprint,
            "precision": self.job.models[0].arithmetic.precision,
        }
        target = Target(
            store.begin(manifest), decode_schema(manifest.kept), manifest.sample_every, provenance
        )
        store.remove_parts(len(plan))
        self.check_errors(manifest.rows)
        if not pending:
            return

        needed: set[str] = set()
        shared = []
        for shard in map(plan.shard, pending):
            needed.update(part.file.name for part in shard.slices)
            shared += [shard] if shard.shared_rows else []
        self.planner.restage(manifest, needed)
        on_ray = self.crew.wants_ray(
            seconds_of(self.job, manifest.sources) * len(pending) / len(plan), self.kept_output
        )
        if not on_ray:
            self.crew.local.warm_up()
        began = time.monotonic()
        failed = self._run_shares(shared, on_ray)

        self.progress.begin("Computing", manifest.rows, done=self.totals.counts["rows"])
        self.crew.local.advance = self.progress.advance
        shards = (
            replace(plan.shard(index), failed_rows=failed.get(index, {})) for index in pending
        )
        for receipt in self.crew.run(
            (work.run_shard(shard, target) for shard in shards), len(pending), on_ray
        ):
            self._count(receipt)
            if on_ray:
                self.progress.advance(
                    receipt["counts"].get("rows", 0), receipt["counts"].get("tokens", 0)
                )
            self.check_errors(manifest.rows)

        new_tokens = self.totals.counts["tokens"] - tokens_reused
        self.tokens_per_second = new_tokens / self.crew.seconds_since(began)
        store.check_owner(target.owner)
        # Without a lock, another driver's worker may have replaced a part.
        if not store.folder.is_local and sum(1 for _ in self._valid_receipts(plan)) < len(plan):
            raise JobError(
                f"Another job wrote to {store.output} meanwhile; run the same command to mend it."
            )

    def _valid_receipts(self, plan: Plan) -> Iterator[tuple[int, Receipt]]:
        for index, receipt in self.store.receipts():
            if receipt and index < len(plan) and receipt["shard"] == plan.shard(index).identity:
                yield index, receipt

    def _count(self, receipt: Receipt) -> None:
        self.totals.add(Totals(receipt["counts"], receipt["worst"]))

    def _run_shares(self, shards: Sequence[Shard], on_ray: bool) -> dict[int, dict[int, str]]:
        """Spread long rows over the workers. Returns the rows that failed, by shard."""
        every = [
            (shard, row, share)
            for shard in shards
            for row, count in shard.shared_rows.items()
            for share in range(count)
        ]
        there = self.store.staging.names() if every else []
        missing = [
            share for share in every if share_location(self.store, *share).base_name not in there
        ]
        self.progress.begin("Computing long rows", len(every), "parts", len(every) - len(missing))
        failed: dict[int, dict[int, str]] = {}
        for index, row, reason in self.crew.run(
            (work.run_share(*share) for share in missing), len(missing), on_ray
        ):
            if reason:
                failed.setdefault(index, {})[row] = reason
            self.progress.advance(1)
        return failed

    def check_errors(self, rows: int) -> None:
        counts, allowed = self.totals.counts, self.options.allowed_errors(rows)
        failed = counts["failed_rows"] - counts["null_rows"]
        if failed > allowed:
            raise JobError(
                f"{failed:,} rows failed, more than the {allowed:,} allowed "
                f"({self._first_error()}); raise --max-errors to resume."
            )
        if rows and counts["failed_rows"] == rows:
            raise JobError(f"No row could be computed ({self._first_error()}).")

    def _first_error(self) -> str:
        rows = (
            row
            for table in self.store.tables(["_file", "_row", "_error"])
            for row in table.filter(table["_error"].is_valid()).to_pylist()
        )
        row = next(rows)
        return f"row {row['_row']} of {row['_file'] or 'the input'}: {row['_error']}"
