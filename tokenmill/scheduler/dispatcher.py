"""Feed calls to remote workers, one each at a time, and replace the workers that die or hang."""

import math
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from tokenmill.errors import JobError, TokenmillError
from tokenmill.io.retry import patience_seconds
from tokenmill.scheduler.retries import BugError, Call, LostCallError, Work, ends_the_job

T = TypeVar("T")
_TICK_SECONDS = 0.5
_COPY_AFTER, _KILL_AFTER = 3, 20  # times the time that a call should take
_MOST_COPIES, _FAILED_STARTS = 3, 8
_PING = Call("ping", (), 0)


class Cluster(Protocol):
    """A future's exception means that its worker is gone. Other failures come as results."""

    def capacity(self) -> int: ...

    def spawn(self) -> tuple[Any, Future[Any]]:
        """A worker, and the future of its start."""

    def continue_start(self, worker: Any, reply: Any) -> Future[Any] | None:
        """The next step of a start that gave this reply, or None if the worker is ready."""

    def submit(self, worker: Any, call: Call) -> Future[Any]: ...

    def kill(self, worker: Any) -> None: ...


@dataclass(eq=False)
class _Item:
    work: Work[Any]
    call: Call
    timeouts: int = 0
    failed_copies: int = 0
    suspect: bool = False  # it has been lost before, so the next loss must be surely its own
    attempts: list["_Attempt"] = field(default_factory=list)


@dataclass(eq=False)
class _Attempt:
    worker: Any
    item: _Item | None  # None while the worker starts
    pinging: bool = False
    began: float = field(default_factory=time.monotonic)


class Dispatcher:
    def __init__(self, cluster: Cluster, note: Callable[[str], None]) -> None:
        self.cluster, self.note = cluster, note
        self.patience = patience_seconds()
        self.most_workers = 0
        self.first_ready = math.inf
        self._events: queue.SimpleQueue[tuple[_Attempt, Future[Any]]] = queue.SimpleQueue()
        self._idle: deque[Any] = deque()
        self._starting: set[_Attempt] = set()
        self._busy: set[_Attempt] = set()
        self._waiting: deque[_Item] = deque()
        self._slowness, self._failed_starts = 1.0, 0  # real seconds for a nominal one
        self._last_served = time.monotonic()

    def run(self, works: Iterator[Work[T]], count: int) -> Iterator[T]:
        """Yield the results of `count` works, as they finish."""
        next_tick = self._last_served = time.monotonic()
        while count:
            while self._idle and (item := self._next_item(works)):
                self._assign(self._idle.popleft(), item, item.suspect)
            if (now := time.monotonic()) >= next_tick:
                self._tend(count, now)
                next_tick = now + _TICK_SECONDS
            try:
                attempt, future = self._events.get(timeout=_TICK_SECONDS)
                self._hear(attempt, future)
            except queue.Empty:
                pass
            except StopIteration as finished:
                count -= 1
                yield finished.value

    def close(self) -> None:
        for worker in [*self._idle, *(attempt.worker for attempt in self._busy | self._starting)]:
            self.cluster.kill(worker)

    def _next_item(self, works: Iterator[Work[Any]]) -> _Item | None:
        if self._waiting:
            return self._waiting.popleft()
        work = next(works, None)
        return None if work is None else _Item(work, next(work))

    def _watch(self, attempt: _Attempt, future: Future[Any]) -> None:
        (self._busy if attempt.item else self._starting).add(attempt)
        future.add_done_callback(lambda done: self._events.put((attempt, done)))

    def _assign(self, worker: Any, item: _Item, ping: bool) -> None:
        item.attempts.append(attempt := _Attempt(worker, item, ping))
        self._watch(attempt, self.cluster.submit(worker, _PING if ping else item.call))

    def _hear(self, attempt: _Attempt, future: Future[Any]) -> None:
        if attempt in self._starting:
            self._started(attempt, future)
        elif attempt in self._busy and future.exception():
            self.note(
                f"A worker was lost ({type(future.exception()).__name__}), and its work is retried."
            )
            self._abandon(
                attempt, "it hung" if isinstance(future.exception(), TimeoutError) else "it died"
            )
        elif attempt in self._busy and (item := attempt.item):
            self._release(attempt)
            if attempt.pinging:
                return self._assign(attempt.worker, item, ping=False)
            self._idle.append(attempt.worker)
            if isinstance(future.result(), Exception) and item.attempts:
                item.failed_copies += 1  # its twin may be on a healthier node
                return None
            for slower in list(item.attempts):
                self._release(slower)
                self.cluster.kill(slower.worker)
            if item.call.method in ("run", "run_share"):
                ratio = (time.monotonic() - attempt.began) / max(item.call.seconds, 0.1)
                self._slowness += (min(ratio, 4 * self._slowness) - self._slowness) / 4
            self._resume(item, future.result())
        return None

    def _started(self, attempt: _Attempt, future: Future[Any]) -> None:
        self._starting.remove(attempt)
        reply = future.exception() or future.result()
        if isinstance(reply, TokenmillError | BugError):
            raise reply
        if isinstance(reply, BaseException):
            self.cluster.kill(attempt.worker)
            self._failed_starts += 1
            if self._failed_starts > _FAILED_STARTS + self.most_workers and not (
                self._idle or self._busy
            ):
                raise JobError(
                    f"Workers fail to start ({str(reply).strip().splitlines()[-1]}); check that "
                    "each node has this tokenmill."
                )
        elif following := self.cluster.continue_start(attempt.worker, reply):
            self._watch(attempt, following)
        else:
            self._idle.append(attempt.worker)
            self.first_ready = min(self.first_ready, time.monotonic())
            self._failed_starts, self.most_workers = (
                0,
                max(self.most_workers, len(self._idle) + len(self._busy)),
            )

    def _release(self, attempt: _Attempt) -> None:
        assert attempt.item
        self._busy.remove(attempt)
        attempt.item.attempts.remove(attempt)

    def _abandon(self, attempt: _Attempt, reason: str) -> None:
        item = attempt.item
        assert item
        self._release(attempt)
        self.cluster.kill(attempt.worker)
        item.suspect = True
        if not item.attempts and attempt.pinging:
            self._waiting.append(item)
        elif not item.attempts:
            self._resume(item, LostCallError(reason))

    def _resume(self, item: _Item, outcome: Any) -> None:
        """Raises StopIteration when the work is finished."""
        if ends_the_job(outcome):
            raise outcome
        item.call = (
            item.work.throw(outcome) if isinstance(outcome, Exception) else item.work.send(outcome)
        )
        self._waiting.append(item)

    def _tend(self, unfinished: int, now: float) -> None:
        # Twice the work that is left, so that a slow call can be copied.
        present = len(self._idle) + len(self._busy) + len(self._starting)
        for _ in range(min(self.cluster.capacity(), 2 * unfinished) - present):
            worker, start = self.cluster.spawn()
            self._watch(_Attempt(worker, None), start)
        if self._idle or self._busy:
            self._last_served = now
        elif now - self._last_served > 15 * self.patience:
            raise JobError(
                f"No worker became ready in {15 * self.patience:.0f} seconds; check that the "
                "cluster has free CPUs, then run the same command."
            )
        for attempt in list(self._busy):
            item = attempt.item
            assert item
            expected = item.call.seconds * max(self._slowness, 0.25)
            taken = now - attempt.began - item.call.pause
            if taken > (self.patience + _KILL_AFTER * expected) * 2 ** min(item.timeouts, 3):
                # As an event, so that the work can finish where `run` expects it to.
                item.timeouts, attempt.began = item.timeouts + 1, now
                timeout: Future[Any] = Future()
                timeout.set_exception(TimeoutError())
                self._events.put((attempt, timeout))
            elif (
                self._idle
                and attempt is item.attempts[-1]
                and len(item.attempts) + item.failed_copies < _MOST_COPIES
                and taken > self.patience / 24 + _COPY_AFTER * expected
            ):
                self._assign(self._idle.popleft(), item, ping=True)
