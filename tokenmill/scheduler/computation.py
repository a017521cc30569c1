"""Have workers read units and commit their shards.

A worker keeps to one unit, and so reads it once and copies nothing. Only while other workers would
stand idle does it stage the unit's next shards for them.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from tokenmill.io.checksum import read_checked
from tokenmill.io.output.part_file import Part
from tokenmill.io.source.units import Stream
from tokenmill.scheduler import retries
from tokenmill.scheduler.executor import Executor
from tokenmill.scheduler.retries import Work
from tokenmill.workers.calls import ComputeShard, StageShard
from tokenmill.workers.reader import PastTheEnd, ShardRef
from tokenmill.workers.worker import Committed, Target

_SHARDS_STAGED_AHEAD = 2  # for each worker
# A shard that would take this many times the last one's time is sent again with a later deadline.
_SURPRISING_FACTOR = 4
_MOST_SECONDS_HERE = 2


class Wanted(NamedTuple):
    stream: Stream
    numbers: Iterable[int]  # of its shards, in order. There is at least one, and may be no end


class Computation:
    def __init__(
        self,
        executor: Executor,
        on_ray: bool,
        target: Callable[[], Target],
        on_commit: Callable[[Committed], None],
    ) -> None:
        self.bad_files: dict[str, str] = {}  # in shards that others commit
        self._executor = executor
        self._progress = executor.progress
        self._on_ray = on_ray
        self._target = target
        self._on_commit = on_commit
        self._staging = executor.local.store.staging
        self._queue: deque[Work[None]] = deque()
        self._units = 0
        self._open_streams = 0  # being read, or waiting to be
        self._last_seconds = 0.0  # nominal ones, of the last shard

    def run(self, wanted: Sequence[Wanted]) -> float:
        """Returns the seconds that it took, from when a worker was ready."""
        if not self._on_ray:
            self._executor.local.warm_up()
        began = time.monotonic()
        self._units = len(wanted)
        for stream, numbers in wanted:
            if self._on_ray and stream.files[0].location is None:
                self._stage_from_memory(stream, numbers)
            else:
                self._open_streams += 1
                self._queue.append(self._read_unit(stream, numbers))
        for _ in self._executor.run_shards(self._queue, self._on_ray):
            pass
        return self._executor.seconds_since(began)

    def compute_first_here(self, stream: Stream) -> None:
        """A job's very first shard is small, and need not wait for Ray to start."""
        call = ComputeShard(ShardRef(stream, 0), self._target(), most_seconds=_MOST_SECONDS_HERE)
        outcome = self._executor.run_here(retries.run_shard(call))
        if isinstance(outcome, Committed):
            self._on_commit(outcome)

    def _stage_from_memory(self, stream: Stream, numbers: Iterable[int]) -> None:
        """Or the whole table would travel with each call."""
        without_rows = replace(stream, files=(replace(stream.files[0], table=pa.table({})),))
        for number in numbers:
            staged = self._executor.run_here(retries.retried(StageShard(ShardRef(stream, number))))
            if isinstance(staged, PastTheEnd):
                return
            self._queue.append(self._compute_staged(replace(staged, stream=without_rows)))
            if staged.is_last:
                return

    def _read_unit(self, stream: Stream, numbers: Iterable[int]) -> Work[None]:
        for number in numbers:
            call = self._next_call(ShardRef(stream, number))
            outcome = yield from retries.run_shard(call)
            if not isinstance(outcome, ShardRef):
                self._settle(outcome)
            elif call.is_spread:
                self._queue.extend(self._works_for(outcome))
            else:
                yield from self._do_or_hand_over(self._works_for(outcome))
            if outcome.is_last:
                break
        self._open_streams -= 1

    def _do_or_hand_over(self, works: deque[Work[None]]) -> Work[None]:
        """Reading on while nobody is free for them would stage the whole unit."""
        while works and not self._has_idle_workers():
            yield from works.popleft()
        self._queue.extend(works)

    def _next_call(self, shard: ShardRef) -> ComputeShard:
        job = self._executor.local.job
        size = shard.stream.unit.shard_size
        seconds = max(size.tokens * job.seconds_per_token, self._last_seconds)
        return ComputeShard(
            shard,
            self._target(),
            is_spread=self._has_idle_workers(),
            most_seconds=_SURPRISING_FACTOR * seconds if self._on_ray else math.inf,
            nominal_seconds=seconds,
            seconds_to_reach=retries.seconds_to_reach(job, shard),
        )

    def _has_idle_workers(self) -> bool:
        lanes = self._executor.lanes(self._on_ray)
        return self._open_streams < lanes and len(self._queue) < _SHARDS_STAGED_AHEAD * lanes

    def _settle(self, outcome: Committed | PastTheEnd) -> None:
        if isinstance(outcome, PastTheEnd):
            self.bad_files |= outcome.bad_files
            return
        self._last_seconds = outcome.nominal_seconds
        # Each location that comes from a worker has its own client of the object store.
        location = self._target().store.home / outcome.part.location.base_name
        self._on_commit(outcome._replace(part=Part(location, outcome.part.receipt)))

    def _works_for(self, shard: ShardRef) -> deque[Work[None]]:
        """Those of a staged shard. If it has long rows, the last section to end commits it."""
        missing = self._missing_sections(shard)
        if not missing:
            return deque([self._compute_staged(shard)])
        poison_rows = dict(shard.poison_rows)
        is_whole_job = self._units == 1 and shard.number == 0 and shard.is_last
        if is_whole_job:  # whose rows would say nothing of its progress
            self._progress.begin("Computing long rows", len(missing), "sections")

        def compute_section(row: int, section: int) -> Work[None]:
            error = yield from retries.run_section(shard, row, section)
            if error:
                poison_rows[row] = error
            if is_whole_job:
                self._progress.advance(1)
            missing.remove((row, section))
            if not missing:
                yield from self._compute_staged(replace(shard, poison_rows=poison_rows))

        return deque(compute_section(row, section) for row, section in sorted(missing))

    def _missing_sections(self, shard: ShardRef) -> set[tuple[int, int]]:
        missing = set()
        for row, names in shard.split_rows.items():
            for section, name in enumerate(names):
                if read_checked(self._staging / name) is None:
                    missing.add((row, section))
        return missing

    def _compute_staged(self, shard: ShardRef) -> Work[None]:
        call = ComputeShard(shard, self._target(), nominal_seconds=shard.nominal_seconds)
        outcome = yield from retries.run_shard(call)
        if isinstance(outcome, ShardRef):  # it has long rows
            yield from self._do_or_hand_over(self._works_for(outcome))
            return
        self._settle(outcome)
        (self._staging / shard.staged_name).delete()
