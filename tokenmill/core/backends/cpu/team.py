"""The thread that runs a batch, and any idle threads that help with its larger operations."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tokenmill.core.backends.cpu.scratch import Scratch

WORTH_SPLITTING = 10**8  # multiplications: about five times the cost of waking a thread


class Team:
    def __init__(self) -> None:
        self.scratch = Scratch()  # of the thread that runs the batch
        self._pool: ThreadPoolExecutor | None = None
        self._helper_scratches: list[Scratch] = []

    def with_helpers(self, pool: ThreadPoolExecutor, count: int) -> "Team":
        team = Team()
        team.scratch = self.scratch
        team._pool = pool
        team._helper_scratches = [Scratch() for _ in range(count)]
        return team

    def split(
        self, count: int, multiplications: int, run: Callable[[int, int, Scratch], None]
    ) -> None:
        """Call `run` on ranges that cover `count` independent items."""
        if self._pool is None or multiplications < WORTH_SPLITTING:
            run(0, count, self.scratch)
            return
        ranges = min(len(self._helper_scratches) + 1, count, 2 * multiplications // WORTH_SPLITTING)
        edges = [count * index // ranges for index in range(ranges + 1)]
        futures = [
            self._pool.submit(run, start, stop, scratch)
            for start, stop, scratch in zip(
                edges[1:], edges[2:], self._helper_scratches, strict=False
            )
        ]
        try:
            run(0, edges[1], self.scratch)
        finally:
            for future in futures:
                future.result()
