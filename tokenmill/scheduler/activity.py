"""What a job's processes are doing, or why they stopped, from their heartbeats."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from tokenmill.io.output.log import LOG, timestamp
from tokenmill.io.output.manifest import Manifest
from tokenmill.scheduler import heartbeat
from tokenmill.scheduler.heartbeat import Committed, Heartbeat
from tokenmill.scheduler.inventory import Tally

NOT_STARTED = "not started"
_SHARE_DONE = "done"


class Process(msgspec.Struct, omit_defaults=True):
    state: str  # running, done, failed, interrupted, lost, or not started
    share: int | None = None
    host: str | None = None
    pid: int | None = None
    started: str | None = None
    last_heard: str | None = None
    stage: str | None = None
    rows: int | None = None
    stopped_because: str | None = None
    log: str | None = None  # a pattern, within the output's folder


class Activity:
    def __init__(self, runs: Sequence[Heartbeat], manifest: Manifest | None) -> None:
        """Of the `runs` that have not finished the output. The last to start is first."""
        self._manifest = manifest
        self._plan = heartbeat.plan_of(manifest) if manifest else None
        self.runs = [run for run in runs if run.state == heartbeat.RUNNING or self._is_of_plan(run)]
        # A live run comes before one that started later and has ended.
        self.runs.sort(key=lambda run: run.state != heartbeat.RUNNING)
        self.shares = self.runs[0].shares if self.runs else None
        self._by_share: dict[int | None, Heartbeat] = {}
        for run in self.runs:
            if run.shares == self.shares:
                self._by_share.setdefault(run.share, run)
        self.live = [run for run in self._by_share.values() if run.state == heartbeat.RUNNING]

    def _is_of_plan(self, run: Heartbeat) -> bool:
        return run.committed is None or run.committed.plan == self._plan

    def _committed_by(self, run: Heartbeat) -> Committed | None:
        return run.committed if self._is_of_plan(run) else None

    @property
    def has_absent_shares(self) -> bool:
        return self.shares is not None and len(self._by_share) < self.shares

    @property
    def is_waiting(self) -> bool:
        """Whether every share that has started has done its work."""
        states = {run.state for run in self._by_share.values()}
        return states == {heartbeat.WAITING} and self.has_absent_shares

    @property
    def last_beat(self) -> float:
        """Of a run that worked on the plan."""
        return max((run.time for run in self.runs if self._committed_by(run)), default=0.0)

    @property
    def stage(self) -> str | None:
        """The one that most live processes are in."""
        stages = Counter(run.stage for run in self.live)
        return max(stages, key=stages.__getitem__, default=None)

    @property
    def workers(self) -> int:
        """A process that computes by itself is one."""
        return sum(1 if run.workers is None else run.workers for run in self.live)

    @property
    def rows_per_second(self) -> float:
        return sum(run.rows_per_second for run in self.live)

    @property
    def tokens_per_second(self) -> float:
        return sum(run.tokens_per_second for run in self.live)

    def seconds_left(self, rows_left: int) -> float | None:
        """Shares that have yet to run are taken to follow at the rate of those that do."""
        known = [run.seconds_left for run in self.live if run.seconds_left is not None]
        if self.shares and self.rows_per_second and rows_left:
            known.append(rows_left / self.rows_per_second)
        return max(known, default=None)

    def stopped_because(self) -> str | None:
        for run in self._by_share.values():
            reason = _reason(run)
            if reason:
                return f"Share {run.share}: {reason}" if self.shares else reason
        if self.shares and not self.has_absent_shares:
            return "Every share has ended, but none finished the output; run any share again."
        return None

    def processes(self) -> list[Process]:
        if not self.shares:
            return [_process(run) for run in self._by_share.values()]
        processes = []
        for share in range(self.shares):
            run = self._by_share.get(share)
            processes.append(_process(run) if run else Process(NOT_STARTED, share))
        return processes

    def tally(self) -> Tally | None:
        """As the processes last gave it. None if none of them has come so far."""
        by_share: dict[int | None, Committed] = {}
        for run in self.runs:
            committed = self._committed_by(run)
            if committed and run.shares == self.shares:
                by_share.setdefault(run.share if committed.is_share else None, committed)
        if not by_share or not self._manifest:
            return None
        tally = Tally(self._manifest)
        for committed in [by_share[None]] if None in by_share else by_share.values():
            tally.counts.update(committed.counts)
            tally.shards += committed.shards
            tally.size += committed.size
            tally.bad_files |= dict.fromkeys(committed.bad_files, "")
        return tally


def retries_of(runs: Sequence[Heartbeat]) -> dict[str, int]:
    retries: Counter[str] = Counter()
    for run in runs:
        retries.update(run.retries)
    return dict(retries.most_common())


def _process(run: Heartbeat) -> Process:
    return Process(
        state=_SHARE_DONE if run.state == heartbeat.WAITING else run.state,
        share=run.share,
        host=run.host,
        pid=run.pid,
        started=timestamp(run.started),
        last_heard=timestamp(run.time),
        stage=run.stage,
        rows=run.committed.counts.get("rows", 0) if run.committed else None,
        stopped_because=_reason(run),
        log=f"{LOG}/{run.run}.*.log",
    )


def _reason(run: Heartbeat) -> str | None:
    if run.state == heartbeat.INTERRUPTED:
        return "It was interrupted, by Ctrl-C or a signal such as a scheduler's SIGTERM."
    if run.state == heartbeat.LOST:
        return (
            "Its process is gone or silent, and gave no reason. It may have been killed, run out "
            "of memory, or lost its host."
        )
    return run.error
