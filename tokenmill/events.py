"""What happens in a job: its events, and its retries by cause.

Several jobs may run in one process, so a context variable says whose event it is. A handler on the
`tokenmill` logger could not gather them: it would need the level INFO, and the caller's own
handlers would then print what they never asked for.
"""

import contextvars
import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

# The causes of retries.
WORKER_DIED = "worker died"
WORKER_HUNG = "worker hung"
WORKER_DID_NOT_START = "worker did not start"
OUT_OF_MEMORY = "out of memory"
SLOW_WORKER = "slow worker"
STORAGE = "storage"

_MOST_WAITING = 100_000


class Event(NamedTuple):
    time: float  # since the epoch
    text: str


class Journal:
    """Of one run of a job. Any of its threads may add to it."""

    def __init__(self) -> None:
        self.retries: Counter[str] = Counter()
        self._waiting: deque[Event] = deque(maxlen=_MOST_WAITING)

    def add(self, text: str) -> None:
        self._waiting.append(Event(time.time(), text))

    def take_events(self) -> list[Event]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]


_journal: contextvars.ContextVar[Journal | None] = contextvars.ContextVar("journal", default=None)


@contextmanager
def recording(journal: Journal) -> Iterator[None]:
    """The events of this thread, and of the `thread_pool`s that it makes, go to the journal."""
    token = _journal.set(journal)
    try:
        yield
    finally:
        _journal.reset(token)


def thread_pool(threads: int, name: str = "") -> ThreadPoolExecutor:
    """Its threads belong to the job that makes it."""
    return ThreadPoolExecutor(threads, name, initializer=_journal.set, initargs=(_journal.get(),))


class EventLogger:
    """Tells the job's journal and the standard library's logger. Never give it a row's text."""

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)

    def info(self, message: str, *values: object) -> None:
        self._logger.info(message, *values, stacklevel=2)
        journal = _journal.get()
        if journal:
            journal.add(message % values if values else message)


def count_retry(cause: str) -> None:
    journal = _journal.get()
    if journal:
        journal.retries[cause] += 1
