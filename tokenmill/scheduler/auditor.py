"""Have workers audit the results of an earlier arithmetic version, and record their verdicts."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from tokenmill.io.output.manifest import Verdict
from tokenmill.io.output.read_back import NotResultsError, results_by_shard
from tokenmill.scheduler import retries
from tokenmill.scheduler.plan import Plan
from tokenmill.scheduler.planner import Planner
from tokenmill.scheduler.upgrade import OutdatedError
from tokenmill.workers.calls import AuditShard
from tokenmill.workers.shard import Shard
from tokenmill.workers.worker import Target

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 10  # a kill loses no more of an audit than this
_COST_OF_AUDIT = 0.1  # as a fraction of computing the shard


class Auditor:
    def __init__(self, planner: Planner, plan: Plan, target: Target, has_output: bool) -> None:
        self._planner = planner
        self._plan = plan
        self._target = target
        self._has_output = has_output
        self._older = plan.manifest.older_parts

    def audit_parts(self) -> None:
        """Those with a fault then count as missing, and stay until new ones replace them."""
        indices = [index for index in self._unaudited() if self._older[index].shard]
        shards = [self._plan.shard(index) for index in indices]
        self._run(shards, map(self._call, shards))

    def audit_single_file(self, schema: pa.Schema, tokens: int) -> None:
        """Its parts are gone, so it stands or falls whole. `tokens` is from its summary."""
        shards = [self._plan.shard(index) for index in self._unaudited()]
        if not self._older:
            return
        self._run(shards, self._calls_on_file(shards, schema))
        tokens_today = 0
        for older in self._older.values():
            assert older.verdict
            if older.verdict.fault:
                raise OutdatedError(older.verdict.fault)
            tokens_today += older.verdict.tokens
        # A .npy file has no count for each row.
        if len(self._older) == len(self._plan) and tokens_today != tokens:
            raise OutdatedError("its rows now have other tokens")

    def _unaudited(self) -> list[int]:
        return sorted(index for index, older in self._older.items() if older.verdict is None)

    def _call(self, shard: Shard, stored: pa.Table | None = None) -> AuditShard:
        version = self._older[shard.index].arithmetic_version
        # In the worst case it computes every row.
        return AuditShard(
            shard, self._target, version, stored, nominal_seconds=shard.nominal_seconds
        )

    def _calls_on_file(self, shards: Sequence[Shard], schema: pa.Schema) -> Iterator[AuditShard]:
        wanted = {shard.index: shard for shard in shards}
        bounds = map(self._plan.manifest.bounds, range(len(self._plan)))
        sizes = [stop - start for start, stop in bounds]
        matrix = self._planner.job.settings.npy_matrix
        npy_column = matrix.column if matrix else ""
        try:
            tables = results_by_shard(self._target.store.output, schema, npy_column, sizes)
            for index, stored in enumerate(tables):
                if index in wanted:
                    yield self._call(wanted[index], stored)
        except NotResultsError:
            raise OutdatedError("the file is damaged, or has been edited") from None

    def _run(self, shards: Sequence[Shard], calls: Iterable[AuditShard]) -> None:
        if not shards:
            return
        executor = self._planner.executor
        progress = self._planner.progress
        self._planner.restage_for(self._plan.manifest, shards)
        nominal_seconds = _COST_OF_AUDIT * sum(shard.nominal_seconds for shard in shards)
        on_ray = executor.wants_ray(nominal_seconds, self._has_output)
        progress.begin("Checking an earlier release's results", len(shards), "shards")
        works = (retries.keyed(call.shard.index, retries.audit_shard(call)) for call in calls)
        last_save = time.monotonic()
        try:
            for index, verdict in executor.run(works, len(shards), on_ray):
                self._record(index, verdict)
                progress.advance(1)
                if time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES:
                    self._save()
                    last_save = time.monotonic()
            self._distrust_all_if_tokenized_otherwise()
        finally:
            self._save()

    def _record(self, index: int, verdict: Verdict) -> None:
        self._older[index].verdict = verdict
        logger.info("Audited shard %d: %s", index, verdict.fault or "it agrees")

    def _distrust_all_if_tokenized_otherwise(self) -> None:
        """Other rows may then have other ids at an equal count, which a sample can miss."""
        verdicts = [older.verdict for older in self._older.values() if older.verdict]
        if not any(verdict.token_counts_differ for verdict in verdicts):
            return
        logger.info("The job's rows are now tokenized otherwise, so no older shard is kept")
        for verdict in verdicts:
            verdict.fault = verdict.fault or "its rows may now have other tokens"

    def _save(self) -> None:
        store = self._target.store
        if store.is_owner(self._target.owner):
            store.write_manifest(self._plan.manifest)
