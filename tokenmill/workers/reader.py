"""Find a shard: by reading on in its unit's stream, or in the copy that another worker staged."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tokenmill.errors import RequestError, RowError
from tokenmill.io.checksum import read_checked, write_checked
from tokenmill.io.location import Location
from tokenmill.io.source.shards import Shard, cut_into_shards
from tokenmill.io.source.stream import BadFile, Slice, read_stream
from tokenmill.io.source.units import Stream
from tokenmill.io.source.values import row_values
from tokenmill.tasks.base import Task

_MOST_OPEN_STREAMS = 8


@dataclass(frozen=True)
class ShardRef:
    """Names a shard. More is known of it once a worker has read and staged it."""

    stream: Stream
    number: int
    rows: int | None = None
    is_last: bool = False
    nominal_seconds: float = 0  # that it takes one core, or one GPU
    # Rows so long that several workers compute them, each with the names of its sections.
    split_rows: Mapping[int, list[str]] = field(default_factory=dict)
    poison_rows: Mapping[int, str] = field(default_factory=dict)  # each with its error

    @property
    def is_staged(self) -> bool:
        return self.rows is not None

    @property
    def staged_name(self) -> str:
        return f"{self.stream.unit.id}-{self.number}.shard"

    def __str__(self) -> str:
        return f"shard {self.number} of {self.stream}"


class PastTheEnd(NamedTuple):
    """The unit has no such shard."""

    bad_files: dict[str, str]  # that were met on the way
    is_last: bool = True


class _Cursor:
    def __init__(self, shards: Iterator[Shard]) -> None:
        self._shards = shards
        self.next_number = 0

    def read(self, number: int) -> Shard | PastTheEnd:
        """A bad file on the way may have shifted the later cuts, so the shard reports it too."""
        bad_files: dict[str, str] = {}
        for shard in self._shards:
            self.next_number = shard.number + 1
            bad_files |= shard.bad_files
            if shard.number == number:
                return replace(shard, bad_files=bad_files)
        return PastTheEnd(bad_files)


class ShardReader:
    """Several threads may use it at once."""

    def __init__(self, task: Task, staging: Location) -> None:
        self._task = task
        self._staging = staging
        self._cursors: dict[str, _Cursor] = {}  # by unit. One that is in use is taken out
        self._lock = threading.Lock()

    def read(self, ref: ShardRef) -> Shard | PastTheEnd:
        staged = read_checked(self._staging / ref.staged_name) if ref.is_staged else None
        if staged:
            return Shard.from_bytes(staged)
        unit = ref.stream.unit
        with self._lock:
            cursor = self._cursors.pop(unit.id, None)
        if cursor is None or cursor.next_number > ref.number:
            cursor = _Cursor(self.shards(ref.stream))
        shard = cursor.read(ref.number)
        if isinstance(shard, Shard) and not shard.is_last:
            self._keep(unit.id, cursor)
        return shard

    def _keep(self, unit_id: str, cursor: _Cursor) -> None:
        with self._lock:
            self._cursors[unit_id] = cursor
            if len(self._cursors) > _MOST_OPEN_STREAMS:
                del self._cursors[next(iter(self._cursors))]

    def stage(self, ref: ShardRef, shard: Shard) -> None:
        write_checked(self._staging / ref.staged_name, shard.as_bytes())

    def shards(self, stream: Stream) -> Iterator[Shard]:
        task = self._task
        found: Iterable[Slice | BadFile] = read_stream(stream, task.reading)
        if task.settings.joined:
            found = self._joined(stream, found)
        size = stream.unit.shard_size
        return cut_into_shards(found, size, task.shard_reading, task.settings.sizing)

    def _joined(self, stream: Stream, found: Iterable[Slice | BadFile]) -> Iterator[Slice]:
        """The rows that the task makes of the whole corpus. They go by the first file's name."""
        name = stream.unit.spans[0].name if stream.files[0].location else None
        row = 0
        fraction_before = 0.0
        for table, fraction in self._task.join(self._values(found)):
            yield Slice(0, name, row, table, stream.unit.size * (fraction - fraction_before))
            row += len(table)
            fraction_before = fraction

    def _values(self, found: Iterable[Slice | BadFile]) -> Iterator[object]:
        rows = 0
        for item in found:
            if isinstance(item, BadFile):  # every later window would be wrong
                raise RequestError(item.reason)
            rows += len(item.table)
            for row, value in enumerate(row_values(item.table, self._task.reading), item.start):
                if isinstance(value, RowError):
                    name = item.file or "the input"
                    raise RequestError(
                        f"Row {row} of {name} cannot be joined to the rest: {value}."
                    ).quoting(str(value))
                if value is not None:
                    yield value
        if not rows:
            raise RequestError("The input has no rows to join.")
