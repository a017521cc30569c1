"""Survey and stage a job's inputs, and freeze or extend its plan."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import compress
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.source.corpus import Source, changed_input, decode_schema, digest, encode_schema
from tokenmill.io.source.inputs import InputFile
from tokenmill.options import Options
from tokenmill.progress import Progress
from tokenmill.scheduler import resume, retries
from tokenmill.scheduler.executor import Crew
from tokenmill.scheduler.plan import Layout, Plan, extend_plan
from tokenmill.scheduler.retries import Call, retried
from tokenmill.tasks.base import SAMPLE_ROWS

_SURVEYED_HERE_BYTES, _SURVEY_BYTES_A_SECOND = 64 << 20, 10e6


class Planner:
    def __init__(
        self, crew: Crew, files: Sequence[InputFile], options: Options, progress: Progress
    ) -> None:
        self.crew, self.options, self.progress = crew, options, progress
        self.job = crew.local.job
        self.files = {file.name: file for file in files}
        self._whole_stages: set[str] = set()  # written or checked in this run

    def plan(
        self, earlier: Manifest | None, fingerprint: dict[str, Any], finished_file: bool
    ) -> Plan:
        """A new plan, or the earlier one with shards for any added inputs."""
        models = [asdict(model) for model in self.job.models]
        manifest = copy.deepcopy(earlier) if earlier else Manifest(fingerprint, models)
        if self.options.query_prompt is not None:
            manifest.query_prompt = self.options.query_prompt
        self._check_unchanged(manifest.inputs)
        known = {source.name for source in manifest.inputs}
        added = [file for name, file in self.files.items() if name not in known]
        rows_before = sum(source.rows for source in manifest.inputs)
        if rows_before == self.options.limit:
            added = []
        if earlier and added and (self.job.joined or finished_file):
            kind = "joins its corpus" if self.job.joined else "is one finished file"
            raise resume.mismatch(f"it {kind}, so {added[0].name} cannot be added")
        if not added:
            resume.check_shard_rows(manifest, self.options.shard_rows)
        new = self._survey(added, rows_before)
        self._whole_stages.update(source.stage for source in new)
        manifest.inputs += new
        if self.job.joined and not earlier:
            new = [self._join(manifest.inputs)]
            manifest.windows = new[0]
        kept = resume.kept_schema(self.job, manifest.sources, self.options.keep)
        resume.check_storable(kept)
        if earlier and manifest.rows:
            resume.check_kept(decode_schema(manifest.kept), kept)
        else:
            manifest.kept, manifest.shard_ends = encode_schema(kept), []
        if new or not manifest.shard_ends:
            first = not manifest.shard_ends
            extend_plan(manifest, self.job, new, self.options.shard_rows)
            if first:
                manifest.sample_every = max(1, math.ceil(manifest.rows / SAMPLE_ROWS))
        return Plan(manifest, self.job, self.files)

    def _on_files(self, method: str, files: Sequence[InputFile] | Sequence[Source]) -> list[Any]:
        """What a worker's `method` gives for each of them, in order."""

        def numbered(number: int) -> retries.Work[tuple[int, Any]]:
            file = files[number]
            result = yield from retried(Call(method, (file,), file.size / _SURVEY_BYTES_A_SECOND))
            return number, result

        size = sum(file.size for file in files if self.files[file.name].location)
        on_ray = size > _SURVEYED_HERE_BYTES and self.options.workers != 0
        self.progress.begin("Reading inputs", len(files), "files")
        found = {}
        for number, result in self.crew.run(map(numbered, range(len(files))), len(files), on_ray):
            found[number] = result
            self.progress.advance(1)
        return [found[number] for number in range(len(files))]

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
        self._whole_stages.add(identity)
        return windows

    def restage(self, manifest: Manifest, needed: set[str]) -> None:
        """Stage again the named sources whose pieces have been cleared away or damaged."""
        if manifest.windows:
            if self._not_whole([manifest.windows]):
                self._stage_again(self._not_whole(manifest.inputs), manifest)
                self._join(manifest.inputs)
        else:
            sources = [source for source in manifest.inputs if source.name in needed]
            self._stage_again(self._not_whole(sources), manifest)

    def _not_whole(self, sources: Sequence[Source]) -> list[Source]:
        doubtful = [
            source
            for source in sources
            if source.storage == "staged" and source.stage not in self._whole_stages
        ]
        whole = self._on_files("is_staged", doubtful)
        self._whole_stages.update(source.stage for source in compress(doubtful, whole))
        return [source for source in doubtful if source.stage not in self._whole_stages]

    def _stage_again(self, lost: Sequence[Source], manifest: Manifest) -> None:
        if lost and self.options.limit:  # what is left of it for a file depends on those before
            lost = manifest.inputs
        again = self._survey([self.files[source.name] for source in lost], 0)
        for before, now in zip(lost, again, strict=True):
            if now.sha256 != before.sha256:
                raise changed_input(before.name)
            self._whole_stages.add(now.stage)
