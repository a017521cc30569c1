"""Survey and stage a job's inputs, and freeze or extend its plan."""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import TypeVar

import pyarrow as pa

from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.errors import RequestError
from tokenmill.io.output.manifest import Manifest, StoredModel
from tokenmill.io.source.corpus import (
    Source,
    changed_input,
    decode_schema,
    digest,
    encode_schema,
    format_1_hash,
)
from tokenmill.io.source.inputs import InputFile
from tokenmill.options import Options
from tokenmill.progress import Progress
from tokenmill.scheduler import resume
from tokenmill.scheduler.executor import Executor
from tokenmill.scheduler.plan import Layout, Plan, extend_plan
from tokenmill.scheduler.retries import keyed, retried
from tokenmill.scheduler.roles import Role
from tokenmill.tasks.base import SAMPLE_ROWS
from tokenmill.workers.calls import Call, CheckStaged, HashInput, JoinCorpus, SurveyInput
from tokenmill.workers.shard import Shard

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SURVEYED_HERE_BYTES = 64 << 20
# Nominal speeds, in bytes a second.
_SURVEY_SPEED = 10e6
_JOIN_SPEED = 1e6


class Planner:
    def __init__(
        self, executor: Executor, files: Sequence[InputFile], options: Options, progress: Progress
    ) -> None:
        self.executor = executor
        self.options = options
        self.progress = progress
        self.job = executor.local.job
        self.files = {file.name: file for file in files}
        self._whole_stages: set[str] = set()  # written or checked in this run

    def new_manifest(self) -> Manifest:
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
        return Manifest(self.job.fingerprint(self.options), models, ARITHMETIC_VERSION)

    def plan(self, earlier: Manifest | None, is_finished_file: bool) -> Plan:
        """A new plan, or the earlier one with shards for any added inputs."""
        manifest = copy.deepcopy(earlier) if earlier else self.new_manifest()
        if self.options.query_prompt is not None:
            manifest.query_prompt = self.options.query_prompt
        self.check_unchanged(manifest)
        added = self._added_files(manifest)
        if earlier and added and (self.job.joined or is_finished_file):
            kind = "joins its corpus" if self.job.joined else "is one finished file"
            raise resume.mismatch(f"it {kind}, so {added[0].name} cannot be added")
        if not added:
            resume.check_shard_rows(manifest, self.options.shard_rows)

        new = self.survey(added, rows_before=sum(source.rows for source in manifest.inputs))
        manifest.inputs += new
        if self.job.joined and not earlier:
            manifest.windows = self.join(manifest.inputs)
            new = [manifest.windows]
        kept = self.kept_schema(manifest)
        resume.check_storable(kept)
        if manifest.rows:
            resume.check_kept(decode_schema(manifest.kept), kept)
            if new:
                extend_plan(manifest, self.job, new, self.options.shard_rows)
        elif new or not earlier:
            self._cut_first_shards(manifest, new, kept)
        logger.info(
            "Planned %d shards for %d rows of %d inputs, of which %d are new",
            len(manifest.shard_ends),
            manifest.rows,
            len(manifest.inputs),
            len(added),
        )
        return Plan(manifest, self.job, self.files)

    def _added_files(self, manifest: Manifest) -> list[InputFile]:
        if sum(source.rows for source in manifest.inputs) == self.options.limit:
            return []
        known = {source.name for source in manifest.inputs}
        return [file for file in self.files.values() if file.name not in known]

    def _cut_first_shards(self, manifest: Manifest, new: Sequence[Source], kept: pa.Schema) -> None:
        """The one part of a corpus that was empty gives way to these."""
        manifest.kept = encode_schema(kept)
        manifest.shard_ends = []
        manifest.older_parts = {}
        extend_plan(manifest, self.job, new, self.options.shard_rows)
        manifest.sample_every = max(1, math.ceil(manifest.rows / SAMPLE_ROWS))
        manifest.set_identity()

    def kept_schema(self, manifest: Manifest) -> pa.Schema:
        """The columns that its inputs give to copy."""
        kept = resume.kept_schema(self.job, manifest.sources, self.options.keep)
        if manifest.keeps_partitions or self.options.keep:
            return kept
        left_out: set[str] = set()
        for file in self.files.values():
            left_out.update(name for name, _ in file.partition)
        left_out.difference_update(decode_schema(manifest.kept).names)
        return pa.schema([field for field in kept if field.name not in left_out])

    # Reading inputs

    def check_unchanged(self, manifest: Manifest) -> None:
        """A file with a new date may be a fresh copy of the same bytes."""
        touched = []
        for source in manifest.inputs:
            file = self.files.get(source.name)
            if file is None:
                raise resume.mismatch(f"its input {source.name} is missing now")
            if file.location and file.size != source.size:
                raise resume.mismatch(f"its input {source.name} has been edited")
            if not file.location and manifest.format == 1:
                self._check_memory_of_format_1(file, source)
            elif not file.location or file.modified != source.modified:
                touched.append(source)
        files = [self.files[source.name] for source in touched]
        calls = [HashInput(file, nominal_seconds=_time_to_read(file)) for file in files]
        hashes = self._read_inputs(files, calls)
        for source, file, sha256 in zip(touched, files, hashes, strict=True):
            if sha256 != source.sha256:
                raise resume.mismatch(f"its input {source.name} has been edited")
            source.modified = file.modified

    def _check_memory_of_format_1(self, file: InputFile, source: Source) -> None:
        if format_1_hash(file, self.job.reading) != source.sha256:
            raise resume.mismatch(
                "its rows in memory are not these, or this release reads them as other values"
            )

    def survey(
        self, files: Sequence[InputFile], rows_before: int = 0, stages: dict[str, str] | None = None
    ) -> list[Source]:
        """`stages` has the names that a plan has given to the files' staged pieces."""
        stage_of = (stages or {}).get
        if self.options.limit is None:
            calls = [
                SurveyInput(file, None, stage_of(file.name), nominal_seconds=_time_to_read(file))
                for file in files
            ]
            sources = self._read_inputs(files, calls)
        else:
            sources = []
            rows_left = self.options.limit - rows_before
            for file in files:
                if rows_left <= 0:
                    break
                call = SurveyInput(file, rows_left, stage_of(file.name))
                sources.append(self.executor.run_here(retried(call)))
                rows_left -= sources[-1].rows
        self._whole_stages.update(source.stage for source in sources)
        return sources

    def join(self, inputs: Sequence[Source], planned: Source | None = None) -> Source:
        """Stage the windows of the joined inputs: as `planned`, if a plan has them already."""
        self.progress.begin("Tokenizing the corpus")
        layout = Layout(inputs, self.files)
        if not layout.rows:
            raise RequestError("The input has no rows to join.")
        stage = planned.stage if planned else self._name_of_windows(inputs)
        call = JoinCorpus(
            Source(inputs[0].name, 0, 0, sha256=stage, storage="staged", stage=stage),
            layout.slices(0, layout.rows),
            nominal_seconds=sum(source.size for source in inputs) / _JOIN_SPEED,
        )
        on_ray = self.executor.workers > 0
        (windows,) = self.executor.run(iter([retried(call)]), 1, on_ray, Role.READ)
        self._whole_stages.add(stage)
        return windows

    def _name_of_windows(self, inputs: Sequence[Source]) -> str:
        settings = self.job.fingerprint(self.options) | {"precision": None}
        return digest([settings, ARITHMETIC_VERSION, [source.sha256 for source in inputs]])

    def _read_inputs(self, files: Sequence[InputFile], calls: Sequence[Call[T]]) -> list[T]:
        """The result of each file's call, in order."""
        size = sum(file.size for file in files if file.location)
        on_ray = size > _SURVEYED_HERE_BYTES and self.options.workers != 0
        self.progress.begin("Reading inputs", len(files), "files")
        works = (keyed(number, retried(call)) for number, call in enumerate(calls))
        results = {}
        for number, result in self.executor.run(works, len(calls), on_ray, Role.READ):
            results[number] = result
            self.progress.advance(1)
        return [results[number] for number in range(len(calls))]

    # Staging again

    def restage_for(self, manifest: Manifest, shards: Sequence[Shard]) -> None:
        needed: set[str] = set()
        for shard in shards:
            needed.update(part.file.name for part in shard.slices)
        self.restage(manifest, needed)

    def restage(self, manifest: Manifest, needed: set[str]) -> None:
        """Stage again the named sources whose pieces have been cleared away or damaged."""
        if manifest.windows is None:
            sources = [source for source in manifest.inputs if source.name in needed]
            self._stage_again(self._not_whole(sources), manifest)
        elif self._not_whole([manifest.windows]):
            self._stage_again(self._not_whole(manifest.inputs), manifest)
            self.join(manifest.inputs, manifest.windows)

    def _not_whole(self, sources: Sequence[Source]) -> list[Source]:
        staged = [source for source in sources if source.storage == "staged"]
        unchecked = [source for source in staged if source.stage not in self._whole_stages]
        files = [self.files[source.name] for source in unchecked]
        calls = [CheckStaged(source, nominal_seconds=_time_to_read(source)) for source in unchecked]
        lost = []
        for source, is_whole in zip(unchecked, self._read_inputs(files, calls), strict=True):
            if is_whole:
                self._whole_stages.add(source.stage)
            else:
                lost.append(source)
        return lost

    def _stage_again(self, lost: Sequence[Source], manifest: Manifest) -> None:
        if lost and self.options.limit:  # what is left of it for a file depends on those before
            lost = manifest.inputs
        files = [self.files[source.name] for source in lost]
        stages = {source.name: source.stage for source in lost}
        for before, now in zip(lost, self.survey(files, stages=stages), strict=True):
            if now.sha256 != before.sha256:
                raise changed_input(before.name)


def _time_to_read(file: InputFile | Source) -> float:
    return file.size / _SURVEY_SPEED
