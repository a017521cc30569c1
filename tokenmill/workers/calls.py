"""Everything that a driver can ask of a worker. Each record is one call, with its arguments."""

import math
from typing import ClassVar, Generic, TypeVar

import msgspec

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.io.location import Location
from tokenmill.io.output import format_1
from tokenmill.io.output.part_file import Part
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.units import Stream
from tokenmill.options import Options
from tokenmill.tasks.presentation import Excerpt
from tokenmill.workers.audit import Adoption, Audit
from tokenmill.workers.older_rows import StagedRows
from tokenmill.workers.reader import PastTheEnd, ShardRef
from tokenmill.workers.worker import Committed, RowName, Target, Worker

T = TypeVar("T")


class Call(msgspec.Struct, Generic[T], frozen=True, kw_only=True):
    nominal_seconds: float = 0  # that it takes one core, or one GPU
    pause: float = 0  # seconds that the worker waits first
    seconds_to_reach: float = 0  # that it may take to read as far as its shard
    # Whether a worker can run several such calls at once.
    may_overlap: ClassVar[bool] = False

    def run(self, worker: Worker) -> T:
        raise NotImplementedError

    def seconds_computed(self, outcome: object) -> float:
        """Nominal ones, if its time says how fast the workers compute. Otherwise 0."""
        return 0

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


class CheckUnit(Call[bool], frozen=True):
    stream: Stream
    content_hashes: dict[int, str]  # by shard

    def run(self, worker: Worker) -> bool:
        return worker.gives_same_shards(self.stream, self.content_hashes)

    def __str__(self) -> str:
        return f"checking {self.stream}"


class ComputeShard(Call[Committed | ShardRef | PastTheEnd], frozen=True):
    """Read a shard, compute it and commit its part.

    It is staged and given back instead if it `is_spread` and not its unit's last, if it would take
    more than `most_seconds`, or if it has long rows that are not yet split.
    """

    shard: ShardRef
    target: Target
    is_spread: bool = False
    most_seconds: float = math.inf
    may_overlap: ClassVar[bool] = True

    def run(self, worker: Worker) -> Committed | ShardRef | PastTheEnd:
        return worker.run(self.shard, self.target, self.is_spread, self.most_seconds)

    def seconds_computed(self, outcome: object) -> float:
        if not isinstance(outcome, Committed) or self.shard.split_rows:
            return 0
        is_all_new = outcome.rows_computed == outcome.part.receipt.rows
        return outcome.nominal_seconds if is_all_new else 0

    def __str__(self) -> str:
        return f"computing {self.shard}"


class StageShard(Call[ShardRef | PastTheEnd], frozen=True):
    shard: ShardRef

    def run(self, worker: Worker) -> ShardRef | PastTheEnd:
        return worker.stage(self.shard)

    def __str__(self) -> str:
        return f"reading {self.shard}"


class ComputeSection(Call[None], frozen=True):
    shard: ShardRef
    row: int
    section: int
    may_overlap: ClassVar[bool] = True

    def run(self, worker: Worker) -> None:
        worker.run_section(self.shard, self.row, self.section)

    def seconds_computed(self, outcome: object) -> float:
        return self.nominal_seconds

    def __str__(self) -> str:
        return f"computing section {self.section} of row {self.row} of {self.shard}"


class TryRows(Call[None], frozen=True):
    shard: ShardRef
    start: int
    stop: int

    def run(self, worker: Worker) -> None:
        worker.try_rows(self.shard, self.start, self.stop)

    def __str__(self) -> str:
        return f"trying rows {self.start} to {self.stop} of {self.shard}"


class ExcerptRows(Call[dict[RowName, Excerpt]], frozen=True):
    stream: Stream
    rows: set[RowName]

    def run(self, worker: Worker) -> dict[RowName, Excerpt]:
        return worker.excerpts(self.stream, self.rows)

    def __str__(self) -> str:
        return "making excerpts for the report"


class HashInput(Call[str], frozen=True):
    """As an output of format 1 knows it."""

    file: InputFile

    def run(self, worker: Worker) -> str:
        return format_1.input_hash(self.file, worker.job.reading)

    def __str__(self) -> str:
        return f"hashing {self.file.name}"


class StageContent(Call[None], frozen=True):
    stream: Stream  # of one file, or of a joined corpus
    staged: StagedRows
    rows: int | None  # that it gave before, if that is known

    def run(self, worker: Worker) -> None:
        name = self.stream.unit.spans[0].name if self.stream.files[0].location else None
        self.staged.stage(worker.task, name, worker.reader.shards(self.stream), self.rows)

    def __str__(self) -> str:
        return f"reading {self.stream}"


class AuditPart(Call[Part | None], frozen=True):
    part: Part
    donor: Location
    adoption: Adoption

    def run(self, worker: Worker) -> Part | None:
        return Audit(worker.task, self.part, self.adoption).commit(self.donor)

    def __str__(self) -> str:
        return f"auditing {self.part.location.base_name}"
