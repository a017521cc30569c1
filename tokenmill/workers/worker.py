"""A worker: a plain class that Ray can host, or the driver can call in its own process."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.errors import JobError, RequestError, RowError
from tokenmill.io.checksum import read_checked, write_checked
from tokenmill.io.location import Location
from tokenmill.io.output.manifest import FORMAT_VERSION, Verdict
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.output.store import Store
from tokenmill.io.source.corpus import Corpus, Slice, Source, content_hash
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.values import row_values
from tokenmill.job.job import Job
from tokenmill.tasks.base import Prepared
from tokenmill.version import __version__
from tokenmill.workers.audit import Audit
from tokenmill.workers.part import PartBuilder
from tokenmill.workers.shard import Shard, ShardRows


class Target(NamedTuple):
    """What all of a job's parts have in common."""

    store: Store
    owner: str
    kept: pa.Schema
    sample_every: int
    settings: dict[str, Any]  # for their receipts


class Worker:
    def __init__(self, job: Job, store: Store, models: Sequence[ModelFile], threads: int) -> None:
        self.job = job
        self.store = store
        self.task = job.make_task(models, threads)
        self.inputs = Corpus(job.reading, store.staging, ARITHMETIC_VERSION)
        self.corpus = self.inputs  # what shards cover
        if job.joined:
            self.corpus = Corpus(self.task.shard_reading, store.staging, ARITHMETIC_VERSION)
        self.advance: Callable[[int, int], None] = lambda rows, tokens: None
        # The last split row, by its shard and its number there: its sections often come together.
        self._prepared: dict[tuple[str, int], Prepared] = {}

    def warm_up(self) -> None:
        """Load the weights, the kernels and the tokenizer, so that faults show at the start."""
        self.task.warm_up()

    def hash(self, file: InputFile) -> str:
        return content_hash(file, self.job.reading)

    def survey(self, file: InputFile, limit: int | None, stage: str | None) -> Source:
        return self.inputs.survey(file, self.job.sizing, limit, stage)

    def is_staged(self, source: Source) -> bool:
        return self.inputs.staged(source.stage) is not None

    def join(self, source: Source, slices: Sequence[Slice]) -> Source:
        """Tokenize the inputs as one text, and stage its windows as rows."""
        return self.corpus.stage(source, self.task.join(self._values(slices)), self.job.sizing)

    def _values(self, slices: Sequence[Slice]) -> Iterator[object]:
        for part in slices:
            values = row_values(self.inputs.read(part), self.job.reading)
            for row, value in enumerate(values, part.start):
                if isinstance(value, RowError):
                    raise RequestError(
                        f"Row {row} of {part.file.name} cannot be joined to the rest: {value}."
                    )
                if value is not None:
                    yield value

    def run(self, shard: Shard, target: Target) -> Receipt:
        """Compute a shard and commit its part. Several threads may call this at once."""
        source = ShardRows.read(shard, self.corpus)
        builder = PartBuilder(self.task, source, target.kept, target.sample_every)
        results = source.results(self.task, partial(self._read_sections, shard))
        tables = builder.tables(results, self.advance)

        def receipt() -> Receipt:
            return Receipt(
                shard=shard.identity,
                counts=dict(builder.totals.counts),
                worst=builder.totals.worst,
                version=__version__,
                settings=target.settings,
                precision=self.job.models[0].arithmetic.precision,
                arithmetic_version=ARITHMETIC_VERSION,
                format=FORMAT_VERSION,
            )

        overlap = self.task.threads > 1
        with closing(results):  # which stops its threads, if the part cannot be written
            target.store.commit_part(
                shard.index, target.owner, builder.schema, tables, receipt, overlap
            )
        return receipt()

    def try_rows(self, shard: Shard, start: int, stop: int) -> None:
        """Compute some rows and keep nothing, to learn whether they kill a worker."""
        source = ShardRows.read(shard, self.corpus)
        for rows in source.slices(self.task, start, stop):
            self.task.compute(source.rows([row for row in rows if row not in shard.split_rows]))

    def audit(
        self, shard: Shard, target: Target, arithmetic_version: int, stored: pa.Table | None
    ) -> Verdict:
        """Of the results in `stored`, or else of the shard's part."""

        def read_stored() -> Iterable[pa.Table]:
            if stored is None:
                return target.store.tables_of_part(shard.index, None)
            return [stored]

        source = ShardRows.read(shard, self.corpus)
        return Audit(self.task, source, target.kept, read_stored).verdict(arithmetic_version)

    def run_section(self, shard: Shard, row: int, section: int) -> None:
        """Compute one section of a split row, and stage its outputs for the shard's own call."""
        key = (shard.identity, row)
        if key not in self._prepared:
            rows = ShardRows.read(shard, self.corpus).rows([row])
            self._prepared = {key: self.task.prepare(rows)}
        outputs = self.task.run_section(self._prepared[key], section, shard.split_rows[row])
        file = io.BytesIO()
        np.save(file, outputs)
        write_checked(section_location(self.store, shard, row, section), file.getvalue())

    def _read_sections(self, shard: Shard, row: int) -> np.ndarray:
        sections = []
        for section in range(shard.split_rows[row]):
            location = section_location(self.store, shard, row, section)
            data = read_checked(location)
            if data is None:
                raise JobError(
                    f"{location} was damaged while the job ran; run the same command to mend it."
                )
            sections.append(np.load(io.BytesIO(data)))
        return np.concatenate(sections)


def section_location(store: Store, shard: Shard, row: int, section: int) -> Location:
    return store.staging / f"{shard.identity}-{row}-{section}of{shard.split_rows[row]}.npy"
