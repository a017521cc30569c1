"""Run one step of a pipeline on other threads, so that the steps beside it need not wait."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import TypeVar

from tokenmill.events import thread_pool

T = TypeVar("T")
R = TypeVar("R")


def overlapped(
    step: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """As `map`, but that many threads work on the next items while the caller has this one.

    Items are drawn on the caller's thread, and a step's error is raised there, in its turn.
    Closing the iterator waits for the steps that have begun.
    """
    if not threads:
        yield from map(step, items)
        return
    with thread_pool(threads, "tokenmill-host") as pool:
        begun: deque[Future[R]] = deque()
        for item in items:
            begun.append(pool.submit(step, item))
            if len(begun) > threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
