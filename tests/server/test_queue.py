"""The queue, with steps that only record their rows."""

import asyncio
import threading

import numpy as np
import pytest

from tokenmill.server.errors import HttpError
from tokenmill.server.metrics import Metrics
from tokenmill.server.queue import Queue


class Recorder:
    """A step that gives its rows back, once it is opened."""

    def __init__(self):
        self.passes = []
        self.opened = threading.Event()

    def __call__(self, rows):
        self.passes.append(rows)
        assert self.opened.wait(60)
        if "poison" in rows:
            raise ValueError("poison")
        return rows


def make_queue(max_requests=1000, max_tokens=10_000):
    return Queue(100, max_requests, max_tokens, Metrics())


async def submit(queue, step, rows, tokens):
    """The request's task, once it is in the queue."""
    task = asyncio.create_task(queue.run(step, rows, [tokens] * len(rows)))
    await asyncio.sleep(0)
    return task


def test_a_request_starts_at_once_and_those_behind_it_share_a_pass():
    async def run():
        queue, step = make_queue(), Recorder()
        tasks = [await submit(queue, step, [name], 5) for name in "abcd"]
        assert queue.tokens == 15
        step.opened.set()
        assert await asyncio.gather(*tasks) == [[["a"]], [["b"]], [["c"]], [["d"]]]
        assert [sorted(rows) for rows in step.passes] == [["a"], ["b", "c", "d"]]

    asyncio.run(run())


def test_a_short_request_overtakes_long_ones():
    async def run():
        queue, step = make_queue(), Recorder()
        tasks = [await submit(queue, step, ["long"] * 100, 50) for _ in range(5)]
        tasks.append(await submit(queue, step, ["short"], 5))
        step.opened.set()
        await asyncio.gather(*tasks)
        assert any("short" in rows for rows in step.passes[:4])

    asyncio.run(run())


def test_endless_short_requests_do_not_starve_a_long_one():
    async def run():
        queue, step = make_queue(), Recorder()
        step.opened.set()

        async def pester():
            while True:
                await queue.run(step, ["short"], [10])

        pests = [asyncio.create_task(pester()) for _ in range(40)]
        await asyncio.wait_for(queue.run(step, ["long"] * 10, [50] * 10), 60)
        for pest in pests:
            pest.cancel()
        assert sum(rows.count("long") for rows in step.passes) == 10

    asyncio.run(run())


def test_a_row_over_the_budget_does_not_hold_up_a_short_one():
    async def run():
        queue, step = make_queue(), Recorder()
        huge = await submit(queue, step, ["huge"], 10_000)
        assert await queue.call(lambda: "quick", 1) == "quick"
        step.opened.set()
        await huge

    asyncio.run(run())


def test_a_cancelled_request_costs_no_more_passes():
    async def run():
        queue, step = make_queue(), Recorder()
        left = await submit(queue, step, ["left"] * 50, 100)
        stayed = await submit(queue, step, ["stayed"], 100)
        left.cancel()
        await asyncio.sleep(0)
        assert (queue.requests, queue.tokens) == (1, 100)
        step.opened.set()
        await stayed
        assert sorted(step.passes) == [["left"], ["left"], ["stayed"]]

    asyncio.run(run())


def test_a_row_that_raises_fails_only_its_own_request():
    async def run():
        queue, step = make_queue(), Recorder()
        tasks = [await submit(queue, step, [row], 5) for row in ("a", "b", "poison", "c")]
        step.opened.set()
        a, b, poison, c = await asyncio.gather(*tasks, return_exceptions=True)
        assert (a, b, c) == ([["a"]], [["b"]], [["c"]])
        assert isinstance(poison, ValueError)
        assert len(step.passes[1]) == 3

    asyncio.run(run())


def test_a_queue_full_of_tokens_still_admits_short_requests_up_to_its_length():
    async def run():
        queue, step = make_queue(max_requests=2, max_tokens=300), Recorder()
        tasks = [await submit(queue, step, ["long"] * 10, 100)]
        with pytest.raises(HttpError, match="full"):
            queue.admit(151)
        queue.admit(150)
        tasks.append(await submit(queue, step, ["short"], 5))
        with pytest.raises(HttpError, match="full"):
            queue.admit(5)
        step.opened.set()
        await asyncio.gather(*tasks)
        queue.admit(10_000)

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(5))
def test_every_request_gets_its_own_rows_in_order_from_passes_within_the_budget(seed):
    random = np.random.default_rng(seed)
    queue, steps = make_queue(), [Recorder(), Recorder()]

    async def client(number):
        await asyncio.sleep(random.random() / 50)
        tokens = random.integers(1, 130, random.integers(1, 12)).tolist()
        rows = [(number, index, own) for index, own in enumerate(tokens)]
        slices = await queue.run(steps[number % 2], rows, tokens)
        assert [row for part in slices for row in part] == rows

    async def run():
        await asyncio.gather(*map(client, range(60)))

    for step in steps:
        step.opened.set()
    asyncio.run(run())
    assert (queue.requests, queue.tokens) == (0, 0)
    for parity, step in enumerate(steps):
        for rows in step.passes:
            assert {number % 2 for number, _, _ in rows} == {parity}
            assert len(rows) == 1 or sum(tokens for _, _, tokens in rows) <= 100
