"""Run a job from its frozen plan to its summary, doing only what its output lacks."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from tokenmill.errors import JobError, RequestError
from tokenmill.io.corpus import Source, decode_schema, digest, encode_schema
from tokenmill.io.inputs import InputFile
from tokenmill.io.manifest import Manifest
from tokenmill.io.store import Receipt
from tokenmill.options import Options
from tokenmill.progress import Progress
from tokenmill.scheduler import resume, work
from tokenmill.scheduler.crew import Crew
from tokenmill.scheduler.plan import Layout, Plan, extend_plan, seconds_of
from tokenmill.scheduler.work import Call, retried
from tokenmill.version import __version__
from tokenmill.workers.shard import Shard
from tokenmill.workers.tasks.compare import NEIGHBOUR_SAMPLE
from tokenmill.workers.totals import Totals
from tokenmill.workers.worker import Target, share_location

_SURVEYED_HERE_BYTES, _SURVEY_BYTES_A_SECOND = 64 << 20, 10e6


class Driver:
    def __init__(
        self,
        crew: Crew,
        files: Sequence[InputFile],
        options: Options,
        progress: Progress,
        kept_output: bool,
    ) -> None:
        self.crew, self.options, self.progress, self.kept_output = (
            crew,
            options,
            progress,
            kept_output,
        )
        self.job, self.store = crew.local.job, crew.local.store
        self.files = {file.name: file for file in files}
        self.totals, self.shards_reused, self.tokens_per_second = Totals(), 0, 0.0

    def plan(self, earlier: Manifest | None, fingerprint: dict[str, Any]) -> Plan:
        """A new plan, or the earlier one with shards for any added inputs."""
        manifest = earlier or Manifest(fingerprint, [asdict(model) for model in self.job.models])
        self._check_unchanged(manifest.inputs)
        known = {source.name for source in manifest.inputs}
        added = [file for name, file in self.files.items() if name not in known]
        rows_before = sum(source.rows for source in manifest.inputs)
        if rows_before == self.options.limit:
            added = []
        if (
            earlier
            and added
            and (self.job.joined or (self.store.single_file and self.store.succeeded()))
        ):
            kind = "joins its corpus" if self.job.joined else "is one finished file"
            raise resume.mismatch(f"it {kind}, so {added[0].name} cannot be added")
        new = self._survey(added, rows_before)
        manifest.inputs += new
        if self.job.joined and not earlier:
            new = [self._join(manifest.inputs)]
            manifest.windows = new[0]
        kept = resume.kept_schema(self.job, manifest.sources, self.options.keep)
        if earlier and manifest.rows:
            resume.check_kept(decode_schema(manifest.kept), kept)
        else:
            manifest.kept, manifest.shard_ends = encode_schema(kept), []
        if new or not manifest.shard_ends:
            first = not manifest.shard_ends
            extend_plan(manifest, self.job, new, self.options.shard_rows)
            if first:
                manifest.sample_every = max(1, math.ceil(manifest.rows / NEIGHBOUR_SAMPLE))
        return Plan(manifest, self.job, self.files)

    def _on_files(self, method: str, files: Sequence[InputFile]) -> list[Any]:
        def named(file: InputFile) -> work.Work[tuple[str, Any]]:
            return file.name, (
                yield from retried(Call(method, (file,), file.size / _SURVEY_BYTES_A_SECOND))
            )

        large = sum(file.size for file in files if file.location) > _SURVEYED_HERE_BYTES
        self.progress.begin("Reading inputs", len(files), "files")
        found = {}
        for name, result in self.crew.run(
            map(named, files), len(files), large and self.options.workers != 0
        ):
            found[name] = result
            self.progress.advance(1)
        return [found[file.name] for file in files]

    def _check_unchanged(self, sources: Sequence[Source]) -> None:
        """A file with a new date may be a fresh copy of the same bytes."""
        touched = []
        for source in sources:
            if (file := self.files.get(source.name)) is None:
                raise resume.mismatch(f"its input {source.name} is missing now")
            if file.location and file.size != source.size:
                raise resume.mismatch(f"its input {source.name} has been edited")
            if not file.location or file.modified != source.modified:
                touched.append(source)
        for source, found in zip(
            touched, self._on_files("hash", [self.files[s.name] for s in touched]), strict=True
        ):
            if found != source.sha256:
                raise resume.mismatch(f"its input {source.name} has been edited")
            source.modified = self.files[source.name].modified

    def _survey(self, files: Sequence[InputFile], rows_before: int) -> list[Source]:
        if self.options.limit is None:
            return self._on_files("survey", files)
        sources, left = [], self.options.limit - rows_before
        for file in files:
            if left > 0:
                sources.append(self.crew.run_here(retried(Call("survey", (file, left), 0))))
                left -= sources[-1].rows
        return sources

    def _join(self, inputs: Sequence[Source]) -> Source:
        self.progress.begin("Tokenizing the corpus")
        if not inputs or not (layout := Layout(inputs, self.files)).rows:
            raise RequestError("The input has no rows to join.")
        identity = digest(
            [
                self.job.fingerprint(self.options) | {"precision": None},
                [source.sha256 for source in inputs],
            ]
        )
        slices = [part for _, part, _ in layout.cover(0, layout.rows)]
        size = sum(source.size for source in inputs)
        call = Call(
            "join",
            (Source(inputs[0].name, 0, 0, identity, "staged", identity), slices),
            10 * size / _SURVEY_BYTES_A_SECOND,
        )
        (windows,) = self.crew.run(iter([retried(call)]), 1, self.crew.workers > 0)
        return windows

    def restage(self, manifest: Manifest, needed: set[str]) -> None:
        """Stage again the named sources whose pieces have been cleared away."""
        readable = self.crew.local.corpus.is_readable
        if manifest.windows and readable(manifest.windows):
            return
        lost = [
            s for s in manifest.inputs if (s.name in needed or manifest.windows) and not readable(s)
        ]
        if lost:
            self._survey(
                list(self.files.values())
                if self.options.limit
                else [self.files[s.name] for s in lost],
                0,
            )
        if manifest.windows:
            self._join(manifest.inputs)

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
        self.restage(manifest, needed)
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
        there = self.store.staging.children() if every else {}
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
