"""A worker: a plain class that Ray can host, or the driver can call in its own process."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.checkpoint.model_file import ModelFile
from tokenmill.errors import JobError, RequestError, RowError
from tokenmill.io.checksum import read_checked, write_checked
from tokenmill.io.location import Location
from tokenmill.io.output.store import Receipt, Store
from tokenmill.io.source.corpus import Corpus, Slice, Source, content_hash
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.values import row_values
from tokenmill.job.job import Job
from tokenmill.tasks.base import Prepared
from tokenmill.workers.part import PartBuilder
from tokenmill.workers.shard import Shard, ShardRows


class Target(NamedTuple):
    """What all of a job's parts have in common."""

    store: Store
    owner: str
    kept: pa.Schema
    sample_every: int
    provenance: dict[str, object]


class Worker:
    def __init__(self, job: Job, store: Store, models: Sequence[ModelFile], threads: int) -> None:
        self.job, self.store = job, store
        self.task = job.make_task(models, threads)
        self.inputs = Corpus(job.reading, store.staging)
        self.corpus = self.inputs  # what shards cover
        if job.joined:
            self.corpus = Corpus(self.task.shard_reading, store.staging)
        self.advance: Callable[[int, int], None] = lambda rows, tokens: None
        self._long_row: tuple[object, Prepared] | None = None

    def warm_up(self) -> None:
        """Load the weights, the kernels and the tokenizer, so that faults show at the start."""
        self.task.warm_up()

    def ping(self) -> None:
        pass

    def hash(self, file: InputFile) -> str:
        return content_hash(file, self.job.reading)

    def survey(self, file: InputFile, limit: int | None = None) -> Source:
        return self.inputs.survey(file, self.job.sizing, limit)

    def is_staged(self, source: Source) -> bool:
        return self.inputs.staged(source.stage) is not None

    def join(self, source: Source, slices: Sequence[Slice]) -> Source:
        """Tokenize the inputs as one text, and stage its windows as rows."""

        def values() -> Iterator[object]:
            for part in slices:
                for row, value in enumerate(
                    row_values(self.inputs.read(part), self.job.reading), part.start
                ):
                    if isinstance(value, RowError):
                        raise RequestError(
                            f"Row {row} of {part.file.name} cannot be joined to the rest: {value}."
                        )
                    if value is not None:
                        yield value

        return self.corpus.stage(source, self.task.join(values()), self.job.sizing)

    def run(self, shard: Shard, target: Target) -> Receipt:
        source = ShardRows.read(shard, self.corpus)
        builder = PartBuilder(self.task, source, target.kept, target.sample_every)

        def measured(row: int) -> np.ndarray:
            shares = (
                share_location(self.store, shard, row, share)
                for share in range(shard.shared_rows[row])
            )
            return np.concatenate([_read_share(share) for share in shares])

        def receipt() -> Receipt:
            return {
                "index": shard.index,
                "shard": shard.identity,
                "counts": builder.totals.counts,
                "worst": builder.totals.worst,
            }

        tables = builder.tables(source.results(self.task, measured), self.advance)
        target.store.commit_part(
            shard.index, target.owner, builder.schema, tables, lambda: receipt() | target.provenance
        )
        return receipt()

    def try_rows(self, shard: Shard, start: int, stop: int) -> None:
        """Compute some rows and keep nothing, to learn whether they kill a worker."""
        source = ShardRows.read(shard, self.corpus)
        for rows in source.slices(self.task, start, stop):
            self.task.compute(source.rows([row for row in rows if row not in shard.shared_rows]))

    def run_share(self, shard: Shard, row: int, share: int) -> None:
        """Decode some of the windows of one long row."""
        if self._long_row is None or self._long_row[0] != (shard.identity, row):
            self._long_row = (
                (shard.identity, row),
                self.task.prepare(ShardRows.read(shard, self.corpus).rows([row])),
            )
        measures = self.task.run_section(self._long_row[1], share, shard.shared_rows[row])
        file = io.BytesIO()
        np.save(file, measures)
        write_checked(share_location(self.store, shard, row, share), file.getvalue())


def _read_share(location: Location) -> np.ndarray:
    data = read_checked(location)
    if data is None:
        raise JobError(
            f"{location} was damaged while the job ran; run the same command to mend it."
        )
    return np.load(io.BytesIO(data))


def share_location(store: Store, shard: Shard, row: int, share: int) -> Location:
    return store.staging / f"{shard.identity}-{row}-{share}of{shard.shared_rows[row]}.npy"
