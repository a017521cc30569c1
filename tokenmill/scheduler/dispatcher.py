"""Feed calls to remote workers, and replace the workers that die or hang."""

import math
import queue
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol, TypeVar

from tokenmill import events
from tokenmill.errors import JobError, TokenmillError
from tokenmill.io.retry import patience_seconds
from tokenmill.progress import Progress
from tokenmill.scheduler.retries import BugError, LostCallError, Work, next_call
from tokenmill.workers.calls import Call, Ping

logger = events.EventLogger(__name__)

T = TypeVar("T")
_TICK_SECONDS = 0.5
# These two are multiples of the time that a call should take.
_COPY_AFTER = 3
_KILL_AFTER = 20
_MOST_COPIES = 3
_MOST_FAILED_STARTS = 8


class Cluster(Protocol):
    """A future's exception means that its worker is gone. Other failures come as results."""

    def capacity(self) -> int: ...

    def spawn(self) -> tuple[Any, Future[Any]]:
        """A worker, and the future of its start."""

    def continue_start(self, worker: Any, reply: Any) -> Future[Any] | None:
        """The next step of a start that gave this reply, or None if the worker is ready."""

    def submit(self, worker: Any, call: Call[Any]) -> Future[Any]: ...

    def kill(self, worker: Any) -> None: ...


@dataclass(eq=False)
class _Item:
    """A work, with the call that it is waiting for."""

    work: Work[Any]
    call: Call[Any]
    timeouts: int = 0
    failed_copies: int = 0
    # Then it gets a worker to itself, which is pinged first, so that a next loss is surely its own.
    was_lost: bool = False
    attempts: list["_Attempt"] = field(default_factory=list)

    @property
    def may_share_worker(self) -> bool:
        return self.call.may_overlap and not self.was_lost


@dataclass(eq=False)
class _Start:
    worker: Any


@dataclass(eq=False)
class _Attempt:
    worker: Any
    item: _Item
    is_ping: bool
    began: float = field(default_factory=time.monotonic)


class Dispatcher:
    def __init__(self, cluster: Cluster, progress: Progress, calls_at_once: int = 1) -> None:
        """A worker gets up to `calls_at_once` of the calls that may overlap."""
        self.cluster = cluster
        self.calls_at_once = calls_at_once
        self.progress = progress
        self.patience = patience_seconds()
        self.most_workers = 0
        self.first_ready = math.inf
        self._events: queue.SimpleQueue[tuple[_Start | _Attempt, Future[Any]]] = queue.SimpleQueue()
        self._idle: deque[Any] = deque()
        self._starting: set[_Start] = set()
        self._busy: dict[Any, list[_Attempt]] = {}  # by worker
        self._waiting: deque[_Item] = deque()
        self._begun = 0  # works that have left the queue, and are not finished
        self._capacity = cluster.capacity()
        self._slowness = 1.0  # real seconds for a nominal one
        self._failed_starts = 0
        self._last_had_workers = time.monotonic()

    def run(self, works: deque[Work[T]]) -> Iterator[T]:
        """Yield their results, as they finish. A work may add others to the queue."""
        self._last_had_workers = time.monotonic()
        next_tick = time.monotonic()
        while works or self._begun:
            self._feed_idle_workers(works)
            self._feed_busy_workers(works)
            now = time.monotonic()
            if now >= next_tick:
                self._add_workers(len(works) + self._begun, now)
                self._check_stragglers(now)
                next_tick = now + _TICK_SECONDS
            try:
                self._handle_next_event()
            except StopIteration as finished:
                self._begun -= 1
                yield finished.value

    def close(self) -> None:
        workers = list(self._idle)
        workers += list(self._busy)
        workers += [start.worker for start in self._starting]
        for worker in workers:
            self.cluster.kill(worker)

    @property
    def lanes(self) -> int:
        """How many calls could run at once, if there were work for them."""
        return self._capacity * self.calls_at_once

    @property
    def _ready_workers(self) -> int:
        return len(self._idle) + len(self._busy)

    def _watch(self, subject: _Start | _Attempt, future: Future[Any]) -> None:
        future.add_done_callback(lambda done: self._events.put((subject, done)))

    def _handle_next_event(self) -> None:
        """Raises StopIteration if it finishes a work."""
        try:
            subject, future = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return
        if isinstance(subject, _Start):
            self._on_start_reply(subject, future.exception() or future.result())
        elif subject not in subject.item.attempts:
            return  # it has timed out, or a copy has won
        elif error := future.exception():
            self._on_loss(subject, error)
        else:
            self._on_outcome(subject, future.result())

    # Starting workers

    def _add_workers(self, unfinished: int, now: float) -> None:
        self._capacity = self.cluster.capacity()
        # Twice the work that is left, so that a slow call can be copied.
        wanted = min(self._capacity, 2 * unfinished)
        for _ in range(wanted - self._ready_workers - len(self._starting)):
            worker, future = self.cluster.spawn()
            self._await_start(_Start(worker), future)
        self.progress.set_workers(self._ready_workers)
        longest_wait = 15 * self.patience
        if self._ready_workers:
            self._last_had_workers = now
        elif now - self._last_had_workers > longest_wait:
            raise JobError(
                f"No worker became ready in {longest_wait:.0f} seconds; check that the "
                "cluster has free CPUs, and GPUs for --device cuda, then run the same command."
            )

    def _await_start(self, start: _Start, future: Future[Any]) -> None:
        self._starting.add(start)
        self._watch(start, future)

    def _on_start_reply(self, start: _Start, reply: object) -> None:
        self._starting.remove(start)
        if isinstance(reply, TokenmillError | BugError):
            raise reply
        if isinstance(reply, BaseException):
            self._on_failed_start(start, reply)
            return
        next_step = self.cluster.continue_start(start.worker, reply)
        if next_step:
            self._await_start(start, next_step)
            return
        self._idle.append(start.worker)
        self._failed_starts = 0
        self.first_ready = min(self.first_ready, time.monotonic())
        self.most_workers = max(self.most_workers, self._ready_workers)
        logger.info("A worker started; %d are ready", self._ready_workers)

    def _on_failed_start(self, start: _Start, error: BaseException) -> None:
        logger.info("A worker failed to start (%s)", type(error).__name__)
        events.count_retry(events.WORKER_DID_NOT_START)
        self.cluster.kill(start.worker)
        self._failed_starts += 1
        too_many = self._failed_starts > _MOST_FAILED_STARTS + self.most_workers
        if too_many and not self._ready_workers:
            reason = str(error).strip().splitlines()[-1]
            raise JobError(
                f"Workers fail to start ({reason}); check that each node has this tokenmill."
            )

    # Calls

    def _feed_idle_workers(self, works: deque[Work[Any]]) -> None:
        while self._idle:
            item = self._next_item(works)
            if item is None:
                return
            self._assign(self._idle.popleft(), item, ping=item.was_lost)

    def _feed_busy_workers(self, works: deque[Work[Any]]) -> None:
        """The least busy first. None gets more while a call waits for a worker to itself."""
        while self.calls_at_once > 1 and not self._waiting:
            with_room = [worker for worker in self._busy if self._has_room(worker)]
            item = self._next_item(works) if with_room else None
            if item is None:
                return
            if item.may_share_worker:
                least_busy = min(with_room, key=lambda worker: len(self._busy[worker]))
                self._assign(least_busy, item, ping=False)
            else:
                self._waiting.append(item)

    def _has_room(self, worker: Any) -> bool:
        attempts = self._busy[worker]
        all_share = all(attempt.item.may_share_worker for attempt in attempts)
        return all_share and len(attempts) < self.calls_at_once

    def _next_item(self, works: deque[Work[Any]]) -> _Item | None:
        if self._waiting:
            return self._waiting.popleft()
        if not works:
            return None
        work = works.popleft()
        self._begun += 1
        return _Item(work, next(work))

    def _assign(self, worker: Any, item: _Item, ping: bool) -> None:
        attempt = _Attempt(worker, item, ping)
        item.attempts.append(attempt)
        self._busy.setdefault(worker, []).append(attempt)
        call = Ping() if ping else item.call
        self._watch(attempt, self.cluster.submit(worker, call))

    def _release(self, attempt: _Attempt) -> None:
        attempt.item.attempts.remove(attempt)
        self._busy[attempt.worker].remove(attempt)
        if not self._busy[attempt.worker]:
            del self._busy[attempt.worker]

    def _kill(self, attempt: _Attempt) -> None:
        """With its worker, whose other calls start again elsewhere."""
        self._release(attempt)
        self.cluster.kill(attempt.worker)
        for other in list(self._busy.get(attempt.worker, [])):
            self._release(other)
            if not other.item.attempts:
                self._waiting.append(other.item)

    def _on_outcome(self, attempt: _Attempt, outcome: object) -> None:
        item = attempt.item
        self._release(attempt)
        if attempt.is_ping:
            self._assign(attempt.worker, item, ping=False)
            return
        if attempt.worker not in self._busy:
            self._idle.append(attempt.worker)
        if isinstance(outcome, Exception) and item.attempts:
            item.failed_copies += 1  # its twin may be on a healthier node
            return
        for slower in list(item.attempts):
            self._kill(slower)
        self._update_slowness(attempt, item.call.seconds_computed(outcome))
        item.call = next_call(item.work, outcome)
        if isinstance(outcome, Exception):
            self._waiting.append(item)
        else:
            self._go_on(attempt.worker, item)

    def _go_on(self, worker: Any, item: _Item) -> None:
        """A work keeps its worker, which has its place in the input."""
        item.was_lost = False
        item.timeouts = 0
        item.failed_copies = 0
        if worker in self._idle:
            self._idle.remove(worker)
        self._assign(worker, item, ping=False)

    def _on_loss(self, attempt: _Attempt, error: BaseException) -> None:
        item = attempt.item
        cause = type(error).__name__
        logger.info("A worker was lost (%s) while %s", cause, item.call)
        has_hung = isinstance(error, TimeoutError)
        events.count_retry(events.WORKER_HUNG if has_hung else events.WORKER_DIED)
        self.progress.note(f"A worker was lost ({cause}), and its work is retried.")
        suspects = [each.item for each in self._busy[attempt.worker]]
        for suspect in suspects:
            suspect.was_lost = True
        self._kill(attempt)
        if item.attempts:
            return  # a copy is still running
        if attempt.is_ping or len(suspects) > 1:  # it may not be to blame
            self._waiting.append(item)
            return
        reason = "it hung" if has_hung else "it died"
        item.call = next_call(item.work, LostCallError(reason))
        self._waiting.append(item)

    # Stragglers

    def _update_slowness(self, attempt: _Attempt, nominal_seconds: float) -> None:
        """A moving average, which one outlier cannot move far."""
        if not nominal_seconds:
            return
        taken = time.monotonic() - attempt.began
        slowness = taken / max(nominal_seconds, 0.1)
        slowness = min(slowness, 4 * self._slowness)
        self._slowness += (slowness - self._slowness) / 4

    def _check_stragglers(self, now: float) -> None:
        for attempt in list(chain.from_iterable(self._busy.values())):
            item = attempt.item
            expected = item.call.nominal_seconds * max(self._slowness, 0.25)
            expected *= len(self._busy[attempt.worker])  # they take turns
            taken = now - attempt.began - item.call.pause - item.call.seconds_to_reach
            kill_after = (self.patience + _KILL_AFTER * expected) * 2 ** min(item.timeouts, 3)
            copy_after = self.patience / 24 + _COPY_AFTER * expected
            if taken > kill_after:
                self._time_out(attempt, now)
            elif taken > copy_after and self._can_copy(attempt):
                logger.info("Giving a second worker the slow call of %s", item.call)
                events.count_retry(events.SLOW_WORKER)
                self._assign(self._idle.popleft(), item, ping=True)

    def _can_copy(self, attempt: _Attempt) -> bool:
        item = attempt.item
        copies = len(item.attempts) + item.failed_copies
        return bool(self._idle) and attempt is item.attempts[-1] and copies < _MOST_COPIES

    def _time_out(self, attempt: _Attempt, now: float) -> None:
        """As an event, so that the work can finish where `run` expects it to."""
        attempt.item.timeouts += 1
        attempt.began = now
        timeout: Future[Any] = Future()
        timeout.set_exception(TimeoutError())
        self._events.put((attempt, timeout))
