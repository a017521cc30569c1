"""The one queue. It packs the rows of concurrent requests into passes of a budget of tokens.

A request is cut into slices that fit a pass. Slices are served by self-clocked fair queuing: each
is stamped with the clock plus its request's tokens up to its own end, the lowest stamp goes first,
and the clock moves to it. So a short request overtakes a long one, and a long one still advances.

Everything here runs on the event loop, except the steps.
"""

import asyncio
import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tokenmill.core.ragged import runs_within
from tokenmill.server.errors import HttpError
from tokenmill.server.metrics import Metrics

# Computes rows, and returns a list or a table with a result for each. Equal steps share a pass.
Step = Callable[[list[Any]], Any]
Result = TypeVar("Result")

# One pass's tokenizing, and the idle threads at its end, overlap with the other's arithmetic.
_PASSES_AT_ONCE = 2
_LEAST_SECOND_PASS = 0.25  # of the budget


@dataclass(eq=False)
class _Request:
    step: Step
    done: asyncio.Future[None]
    results: dict[int, Any] = field(default_factory=dict)  # by slice
    slices: int = 0


@dataclass(order=True)
class _Slice:
    stamp: int
    request: _Request = field(compare=False)
    index: int = field(compare=False)
    rows: Sequence[Any] = field(compare=False)
    tokens: int = field(compare=False)


class Queue:
    def __init__(
        self, pass_tokens: int, max_requests: int, max_tokens: int, metrics: Metrics
    ) -> None:
        self.pass_tokens = pass_tokens
        self.requests = 0  # that are waiting or running
        self.tokens = 0  # that are waiting
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._metrics = metrics
        self._waiting: dict[Step, list[_Slice]] = {}  # heaps, none of them empty
        self._clock = 0
        self._running: list[int] = []  # the tokens of each pass
        self._threads = ThreadPoolExecutor(_PASSES_AT_ONCE, "tokenmill-pass")

    def admit(self, tokens: int) -> None:
        """Refuse a new request if the queue is full. Long requests cannot shut short ones out.

        A short one is within an equal share of the tokens, so short ones at most double them.
        """
        is_long = tokens * self._max_requests > self._max_tokens
        if self.requests >= self._max_requests or (is_long and self.tokens >= self._max_tokens):
            raise HttpError(429, "The server's queue is full; try again shortly.")

    async def run(self, step: Step, rows: Sequence[Any], tokens: Sequence[int]) -> list[Any]:
        """The step's results for consecutive slices of the rows, given the `tokens` of each row.

        If the caller is cancelled, the rows that have not started are dropped.
        """
        request = _Request(step, asyncio.get_running_loop().create_future())
        heap = self._waiting.setdefault(step, [])
        stamp = self._clock
        parts = list(runs_within(np.array(tokens), self.pass_tokens))
        for part in parts or [slice(0, 0)]:  # without rows, the step still gives its empty result
            own_tokens = sum(tokens[part])
            stamp += own_tokens
            heapq.heappush(heap, _Slice(stamp, request, request.slices, rows[part], own_tokens))
            request.slices += 1
            self.tokens += own_tokens
        self.requests += 1
        try:
            self._start_passes()
            await request.done
        finally:
            self.requests -= 1
            if len(request.results) < request.slices:
                self._drop(request)
        return [request.results[index] for index in range(request.slices)]

    async def call(self, function: Callable[[], Result], tokens: int) -> Result:
        """Run work that is not rows, such as tokenizing, as a pass of its own."""
        slices = await self.run(lambda _: [function()], [None], [tokens])
        return slices[0][0]

    def close(self) -> None:
        self._threads.shutdown()

    def _drop(self, request: _Request) -> None:
        kept = []
        for waiting in self._waiting.pop(request.step, []):
            if waiting.request is request:
                self.tokens -= waiting.tokens
            else:
                kept.append(waiting)
        if kept:
            heapq.heapify(kept)
            self._waiting[request.step] = kept

    def _start_passes(self) -> None:
        """A pass takes what is waiting now, and never waits for more."""
        loop = asyncio.get_running_loop()
        while self._waiting and self._may_start_pass():
            slices = self._take_pass()
            self._running.append(_tokens_of(slices))
            self._threads.submit(self._run_pass, loop, slices)

    def _may_start_pass(self) -> bool:
        """Each pass reads all the weights, so a few rows beside a running pass would slow both."""
        if not self._running:
            return True
        if len(self._running) == _PASSES_AT_ONCE:
            return False
        is_overlong = self._running[0] > self.pass_tokens  # a row that could not be cut
        return is_overlong or self.tokens >= self.pass_tokens * _LEAST_SECOND_PASS

    def _take_pass(self) -> list[_Slice]:
        step = min(self._waiting, key=lambda step: self._waiting[step][0].stamp)
        heap = self._waiting[step]
        self._clock = max(self._clock, heap[0].stamp)
        slices = [heapq.heappop(heap)]
        tokens = slices[0].tokens
        while heap and tokens + heap[0].tokens <= self.pass_tokens:
            tokens += heap[0].tokens
            slices.append(heapq.heappop(heap))
        if not heap:
            del self._waiting[step]
        self.tokens -= tokens
        return slices

    def _run_pass(self, loop: asyncio.AbstractEventLoop, slices: list[_Slice]) -> None:
        loop.call_soon_threadsafe(self._end_pass, slices, _outcomes(slices))

    def _end_pass(self, slices: list[_Slice], outcomes: list[Any]) -> None:
        tokens = _tokens_of(slices)
        self._running.remove(tokens)
        self._start_passes()
        self._metrics.pass_tokens.observe(tokens)
        for part, outcome in zip(slices, outcomes, strict=True):
            request = part.request
            if request.done.done():  # its client left, or another of its slices failed
                continue
            if isinstance(outcome, Exception):
                request.done.set_exception(outcome)
                continue
            request.results[part.index] = outcome
            if len(request.results) == request.slices:
                request.done.set_result(None)


def _tokens_of(slices: list[_Slice]) -> int:
    return sum(part.tokens for part in slices)


def _outcomes(slices: list[_Slice]) -> list[Any]:
    """Each slice's results, or the exception that its own rows raise."""
    step = slices[0].request.step
    try:
        results = step([row for part in slices for row in part.rows])
    except BaseException as error:  # a panic in the tokenizer library is no Exception
        if len(slices) > 1:
            return [_outcomes([part])[0] for part in slices]
        if isinstance(error, Exception):
            return [error]
        return [RuntimeError().with_traceback(error.__traceback__)]
    outcomes = []
    start = 0
    for part in slices:
        outcomes.append(results[start : start + len(part.rows)])
        start += len(part.rows)
    return outcomes
