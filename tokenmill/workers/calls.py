"""Everything that a driver can ask of a worker. Each record is one call, with its arguments."""

from typing import ClassVar, Generic, TypeVar

import msgspec
import pyarrow as pa

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.io.output.manifest import Verdict
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.source.corpus import Slice, Source
from tokenmill.io.source.inputs import InputFile
from tokenmill.options import Options
from tokenmill.tasks.presentation import Excerpt
from tokenmill.workers.shard import Shard, ShardRows
from tokenmill.workers.worker import Target, Worker

T = TypeVar("T")


class Call(msgspec.Struct, Generic[T], frozen=True, kw_only=True):
    nominal_seconds: float = 0  # that it takes one core, or one GPU
    pause: float = 0  # seconds that the worker waits first
    # Whether its time says how fast the workers compute.
    shows_speed: ClassVar[bool] = False
    # Whether a worker can run several such calls at once.
    may_overlap: ClassVar[bool] = False

    def run(self, worker: Worker) -> T:
        raise NotImplementedError

    def __str__(self) -> str:
        """For logs and messages, so it holds no row's text."""
        raise NotImplementedError


class Ping(Call[None], frozen=True):
    def run(self, worker: Worker) -> None:
        pass

    def __str__(self) -> str:
        return "pinging a worker"


class ChooseArithmetic(Call[Arithmetic], frozen=True):
    options: Options

    def run(self, worker: Worker) -> Arithmetic:
        task = worker.task
        job = worker.job.with_chosen_arithmetic(task.models, self.options, task.threads)
        return job.models[0].arithmetic

    def __str__(self) -> str:
        return "choosing the number formats"


class HashInput(Call[str], frozen=True):
    file: InputFile

    def run(self, worker: Worker) -> str:
        return worker.hash(self.file)

    def __str__(self) -> str:
        return f"hashing {self.file.name}"


class SurveyInput(Call[Source], frozen=True):
    file: InputFile
    limit: int | None = None
    stage: str | None = None  # the name of its staged pieces, if a plan has one already

    def run(self, worker: Worker) -> Source:
        return worker.survey(self.file, self.limit, self.stage)

    def __str__(self) -> str:
        return f"reading {self.file.name}"


class CheckStaged(Call[bool], frozen=True):
    source: Source

    def run(self, worker: Worker) -> bool:
        return worker.is_staged(self.source)

    def __str__(self) -> str:
        return f"checking the staged copy of {self.source.name}"


class JoinCorpus(Call[Source], frozen=True):
    windows: Source
    slices: tuple[Slice, ...]

    def run(self, worker: Worker) -> Source:
        return worker.join(self.windows, self.slices)

    def __str__(self) -> str:
        return "joining the corpus"


class ComputeShard(Call[Receipt], frozen=True):
    shard: Shard
    target: Target
    shows_speed: ClassVar[bool] = True
    may_overlap: ClassVar[bool] = True

    def run(self, worker: Worker) -> Receipt:
        return worker.run(self.shard, self.target)

    def __str__(self) -> str:
        return f"computing shard {self.shard.index}"


class ComputeSection(Call[None], frozen=True):
    shard: Shard
    row: int
    section: int
    shows_speed: ClassVar[bool] = True

    def run(self, worker: Worker) -> None:
        worker.run_section(self.shard, self.row, self.section)

    def __str__(self) -> str:
        return f"computing section {self.section} of row {self.row} of shard {self.shard.index}"


class TryRows(Call[None], frozen=True):
    shard: Shard
    start: int
    stop: int

    def run(self, worker: Worker) -> None:
        worker.try_rows(self.shard, self.start, self.stop)

    def __str__(self) -> str:
        return f"trying rows {self.start} to {self.stop} of shard {self.shard.index}"


class ExcerptRow(Call[Excerpt], frozen=True):
    shard: Shard  # of one row

    def run(self, worker: Worker) -> Excerpt:
        return worker.task.excerpt(ShardRows.read(self.shard, worker.corpus).rows([0]))

    def __str__(self) -> str:
        return "making an excerpt for the report"


class AuditShard(Call[Verdict], frozen=True):
    shard: Shard
    target: Target
    arithmetic_version: int  # of its stored results
    stored: pa.Table | None = None  # those results, if they are in a single file and not a part

    def run(self, worker: Worker) -> Verdict:
        return worker.audit(self.shard, self.target, self.arithmetic_version, self.stored)

    def __str__(self) -> str:
        return f"auditing shard {self.shard.index}"
