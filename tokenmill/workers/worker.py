"""A worker: a plain class that Ray can host, or the driver can call in its own process."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.errors import JobError
from tokenmill.io.checksum import read_checked, write_checked
from tokenmill.io.output.donor_index import DonorIndex, OpenIndex
from tokenmill.io.output.ledger import Ledger
from tokenmill.io.output.part_file import Part
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.output.store import Store
from tokenmill.io.source.inputs import IN_MEMORY
from tokenmill.io.source.schemas import unify
from tokenmill.io.source.shards import TOKENS_PER_ROW, Shard
from tokenmill.io.source.units import Stream
from tokenmill.io.stored_json import digest
from tokenmill.io.stored_schema import decode_schema, encode_schema
from tokenmill.job.job import Job
from tokenmill.tasks.base import Prepared
from tokenmill.tasks.presentation import Excerpt
from tokenmill.version import __version__
from tokenmill.workers.kept import check_storable, kept_schema
from tokenmill.workers.part import PartBuilder
from tokenmill.workers.reader import PastTheEnd, ShardReader, ShardRef
from tokenmill.workers.results import ShardResults
from tokenmill.workers.rows import ShardRows

RowName = tuple[str, int]  # its file, and its number there


class Target(NamedTuple):
    """What all of a job's parts have in common."""

    store: Store
    owner: str
    identity: str
    sample_every: int
    settings: dict[str, Any]  # for their receipts
    found: str  # the input's columns, as far as the driver knows them
    donors: DonorIndex | None = None


class Committed(NamedTuple):
    part: Part
    rows_computed: int  # and not taken from a donor
    tokens_computed: int
    nominal_seconds: float

    @property
    def is_last(self) -> bool:
        return self.part.receipt.is_last


class Worker:
    def __init__(self, job: Job, store: Store, models: Sequence[ModelFile], threads: int) -> None:
        self.job = job
        self.store = store
        self.task = job.make_task(models, threads)
        self.reader = ShardReader(self.task, store.staging)
        self.advance: Callable[[int, int], None] = lambda rows, tokens: None
        self._donors: dict[DonorIndex, OpenIndex] = {}
        # The last split row, by its first section's name: its sections often come together.
        self._prepared: dict[str, Prepared] = {}

    def warm_up(self) -> None:
        """Load the weights, the kernels and the tokenizer, so that faults show at the start."""
        self.task.warm_up()

    def gives_same_shards(self, stream: Stream, content_hashes: Mapping[int, str]) -> bool:
        """Whether the unit still has those shards, which are given by number."""
        for shard in self.reader.shards(stream):
            if shard.number in content_hashes:
                if shard.content_hash() != content_hashes[shard.number]:
                    return False
                if shard.number == max(content_hashes):
                    return True
        return False

    def run(
        self, ref: ShardRef, target: Target, is_spread: bool, most_seconds: float
    ) -> Committed | ShardRef | PastTheEnd:
        """As `ComputeShard` says. Several threads may call this at once."""
        shard = self.reader.read(ref)
        if isinstance(shard, PastTheEnd):
            return shard
        source = ShardRows(shard, self.task.shard_reading, ref.poison_rows)
        if is_spread and not shard.is_last:
            return self._stage(ref, source)
        results = ShardResults(self.task, source)
        if target.donors:
            results.reuse_from(self._open(target.donors), self.job.seconds_per_token)
        new_rows = results.rows_to_compute()
        seconds = self._nominal_seconds(source, new_rows)
        split_rows = self._split_rows(ref, source, new_rows, target.identity)
        if seconds > most_seconds or split_rows.keys() - ref.split_rows.keys():
            return replace(self._stage(ref, source), split_rows=split_rows)
        part, tokens_computed = self._commit(ref, target, source, results)
        return Committed(part, int((~results.is_reused).sum()), tokens_computed, seconds)

    def _open(self, donors: DonorIndex) -> OpenIndex:
        index = self._donors.get(donors) or OpenIndex(self.store, donors)
        self._donors = {donors: index}
        return index

    def _nominal_seconds(self, source: ShardRows, rows: np.ndarray) -> float:
        tokens = source.costs(self.task)[rows].sum() + TOKENS_PER_ROW * len(rows)
        return float(tokens * self.job.seconds_per_token)

    def _commit(
        self, ref: ShardRef, target: Target, source: ShardRows, results: ShardResults
    ) -> tuple[Part, int]:
        """The part, and the tokens that were computed for it."""
        shard = source.shard
        found = shard.schema()
        kept = kept_schema(self.job, unify([decode_schema(target.found), found]))
        check_storable(kept)
        builder = PartBuilder(self.task, source, kept, target.sample_every)

        def records() -> tuple[Receipt, Ledger]:
            versions = results.arithmetic_versions
            receipt = Receipt(
                job=target.identity,
                unit=ref.stream.unit.id,
                number=shard.number,
                counts=dict(builder.totals.counts),
                worst=builder.totals.worst,
                start=shard.start,
                end=shard.end,
                size=shard.size,
                content_hash=shard.content_hash(),
                bad_files=shard.bad_files,
                found=encode_schema(found),
                kept=encode_schema(kept),
                version=__version__,
                settings=target.settings,
                precision=self.job.models[0].arithmetic.precision,
                arithmetic_version=int(versions.min(initial=ARITHMETIC_VERSION)),
            )
            return receipt, builder.ledger(versions)

        sections = {}
        for row, names in ref.split_rows.items():
            sections[row] = partial(self._read_sections, names)
        label = digest([ref.stream.unit.id, target.donors])
        location = target.store.new_part(ref.stream.index, label, shard.number)
        overlap = self.task.threads > 1
        # Closing stops the threads that make them, if the part cannot be written.
        with closing(results.tables(sections)) as made:
            tables = builder.tables(made, self.advance)
            part = target.store.commit_part(
                location, target.owner, builder.schema, tables, records, overlap
            )
        return part, int(builder.tokens[~results.is_reused].sum())

    def stage(self, ref: ShardRef) -> ShardRef | PastTheEnd:
        shard = self.reader.read(ref)
        if isinstance(shard, PastTheEnd):
            return shard
        return self._stage(ref, ShardRows(shard, self.task.shard_reading))

    def _stage(self, ref: ShardRef, source: ShardRows) -> ShardRef:
        if not ref.is_staged:
            self.reader.stage(ref, source.shard)
        seconds = self._nominal_seconds(source, np.arange(len(source)))
        return replace(ref, rows=len(source), is_last=source.shard.is_last, nominal_seconds=seconds)

    def _rows_of(self, ref: ShardRef) -> ShardRows:
        """Of a shard that has been read before."""
        shard = self.reader.read(ref)
        if not isinstance(shard, Shard):
            raise _changed(ref.stream)
        return ShardRows(shard, self.task.shard_reading, ref.poison_rows)

    def try_rows(self, ref: ShardRef, start: int, stop: int) -> None:
        """Compute some rows and keep nothing, to learn whether they kill a worker."""
        source = self._rows_of(ref)
        for rows in source.slices(self.task, start, stop):
            self.task.compute(source.rows([row for row in rows if row not in ref.split_rows]))

    def excerpts(self, stream: Stream, rows: set[RowName]) -> dict[RowName, Excerpt]:
        found = {}
        for shard in self.reader.shards(stream):
            for part in shard.slices:
                for file, row in rows:
                    place = row - part.start
                    if file == (part.file or IN_MEMORY) and 0 <= place < len(part.table):
                        alone = Shard.of_table(part.table.slice(place, 1))
                        source = ShardRows(alone, self.task.shard_reading)
                        found[file, row] = self.task.excerpt(source.rows([0]))
            if len(found) == len(rows):
                return found
        raise _changed(stream)

    # Rows so long that several workers compute them

    def _split_rows(
        self, ref: ShardRef, source: ShardRows, rows: np.ndarray, identity: str
    ) -> dict[int, list[str]]:
        """A section is named by its row's content, so that any later run can use it."""
        settings = self.task.settings
        size = ref.stream.unit.shard_size
        section_tokens = max(size.tokens, 2 * settings.window_tokens)
        if size.rows:
            section_tokens = min(section_tokens, size.rows * settings.window_tokens)
        split_rows = {}
        for row in rows[source.tokens[rows] > settings.sizing.long_tokens].tolist():
            count = int(source.tokens[row]) // section_tokens
            if count > 1:
                name = digest([identity, self.job.device, source.hashes[row].tobytes().hex()])
                split_rows[row] = [f"{name}-{number}of{count}.npy" for number in range(count)]
        return split_rows

    def run_section(self, ref: ShardRef, row: int, section: int) -> None:
        """Compute one section of a split row, and stage its outputs for the shard's own call."""
        names = ref.split_rows[row]
        prepared = self._prepared.get(names[0])
        if prepared is None:
            prepared = self.task.prepare(self._rows_of(ref).rows([row]))
            self._prepared = {names[0]: prepared}
        outputs = self.task.run_section(prepared, section, len(names))
        file = io.BytesIO()
        np.save(file, outputs)
        write_checked(self.store.staging / names[section], file.getvalue())

    def _read_sections(self, names: Sequence[str]) -> np.ndarray:
        sections = []
        for name in names:
            location = self.store.staging / name
            data = read_checked(location)
            if data is None:
                raise JobError(
                    f"{location} was damaged while the job ran; run the same command to mend it."
                )
            sections.append(np.load(io.BytesIO(data)))
        return np.concatenate(sections)


def _changed(stream: Stream) -> JobError:
    return JobError(
        f"The input {stream} changed, or went, while the job ran; run the same command once "
        "nothing is writing to it."
    )
