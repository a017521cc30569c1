"""The dispatcher, on a cluster of pretend workers that die and hang on cue."""

import itertools
import random
import threading
import time
from collections import deque
from concurrent.futures import Future

import pytest

from tokenmill import JobError, events
from tokenmill.progress import Progress
from tokenmill.scheduler.dispatcher import Dispatcher
from tokenmill.scheduler.retries import BugError, run_shard
from tokenmill.workers.calls import ComputeShard, Ping, StageShard, TryRows
from tokenmill.workers.reader import ShardRef


class Pretend:
    """`behave(worker, call)` returns a result, raises to die, or returns ... to hang."""

    def __init__(self, behave, size=3):
        self.behave, self.size, self.names, self.killed = behave, size, itertools.count(), []

    def capacity(self):
        return self.size

    def spawn(self):
        (started := Future()).set_result(None)
        return next(self.names), started

    def continue_start(self, worker, reply):
        return None

    def submit(self, worker, call):
        future = Future()
        try:
            if (result := self.behave(worker, call)) is not ...:
                future.set_result(result)
        except ProcessLookupError as death:
            future.set_exception(death)
        return future

    def kill(self, worker):
        self.killed.append(worker)


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr("tokenmill.scheduler.dispatcher._TICK_SECONDS", 0.001)
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "1")


def run(cluster, count, calls_at_once=1):
    shards = [ShardRef("a", number, rows=50, nominal_seconds=0.001) for number in range(count)]
    works = deque(run_shard(ComputeShard(shard, None, nominal_seconds=0.001)) for shard in shards)
    return sorted(Dispatcher(cluster, Progress(), calls_at_once).run(works))


def receipt(call):
    if isinstance(call, ComputeShard):
        return call.shard.number, sorted(call.shard.poison_rows)
    return call.shard if isinstance(call, StageShard) else None


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("calls_at_once", [1, 4])
def test_random_deaths_lose_and_double_nothing(seed, calls_at_once):
    chance = random.Random(seed)

    def behave(worker, call):
        if chance.random() < 0.1:
            raise ProcessLookupError
        return receipt(call)

    assert run(Pretend(behave), 200, calls_at_once) == [(index, []) for index in range(200)]


def test_each_lost_worker_is_counted_by_its_cause():
    fates = ["dies", "hangs", "dies"]

    def behave(worker, call):
        fate = fates.pop() if fates and not isinstance(call, Ping) else None
        if fate == "dies":
            raise ProcessLookupError
        return ... if fate else receipt(call)

    journal = events.Journal()
    with events.recording(journal):
        run(Pretend(behave, size=1), 3)
    assert journal.retries == {"worker died": 2, "worker hung": 1}


def test_poison_rows_are_found():
    def behave(worker, call):
        if isinstance(call, Ping | StageShard) or call.shard.number != 1:
            return receipt(call)
        rows = range(call.start, call.stop) if isinstance(call, TryRows) else range(50)
        if set(rows) & ({7, 31} - call.shard.poison_rows.keys()):
            raise ProcessLookupError
        return receipt(call)

    assert run(Pretend(behave), 3) == [(0, []), (1, [7, 31]), (2, [])]


class Sharing(Pretend):
    """A worker answers only when it is given a turn, and a death ends all its calls."""

    def __init__(self, behave, size):
        super().__init__(behave, size)
        self.calls = {}
        self.most_at_once = 0

    def submit(self, worker, call):
        assert worker not in self.killed
        future = Future()
        self.calls.setdefault(worker, []).append((call, future))
        self.most_at_once = max(self.most_at_once, len(self.calls[worker]))
        return future

    def capacity(self):
        """The dispatcher asks at each tick."""
        for worker, calls in self.calls.items():
            try:
                results = [self.behave(worker, call) for call, _ in calls]
            except ProcessLookupError as death:
                for _, future in calls:
                    future.set_exception(death)
                calls.clear()
            if calls:
                calls.pop(0)[1].set_result(results[0])
        return self.size


@pytest.mark.parametrize("size", [1, 3])
def test_shards_that_share_a_worker_with_a_poison_row_are_not_blamed(size):
    searched = set()

    def behave(worker, call):
        if isinstance(call, Ping | StageShard):
            return receipt(call)
        rows = range(50)
        if isinstance(call, TryRows):
            searched.add(call.shard.number)
            rows = range(call.start, call.stop)
        if call.shard.number == 5 and 7 in rows and 7 not in call.shard.poison_rows:
            raise ProcessLookupError
        return receipt(call)

    cluster = Sharing(behave, size)
    found = run(cluster, 40, calls_at_once=4)
    assert found == [(index, [7] if index == 5 else []) for index in range(40)]
    assert (searched, cluster.most_at_once) == ({5}, 4)


def test_workers_that_died_while_idle_do_not_convict_a_row():
    def behave(worker, call):
        if worker < 30:
            raise ProcessLookupError
        return receipt(call)

    assert run(Pretend(behave, size=30), 1) == [(0, [])]


def test_retries_are_bounded():
    def behave(worker, call):
        if not isinstance(call, Ping):
            raise ProcessLookupError

    with pytest.raises(JobError, match="keeps failing"):
        run(cluster := Pretend(behave), 1)
    assert len(cluster.killed) < 20


@pytest.mark.parametrize("size", [1, 2])
def test_a_hung_worker_does_not_hold_the_job(size):
    cluster = Pretend(lambda worker, call: receipt(call) if worker else ..., size)
    assert run(cluster, 5) == [(index, []) for index in range(5)]
    assert cluster.killed == [0]


@pytest.mark.parametrize("error", [JobError("no space"), BugError("trace")])
def test_a_copy_that_fails_does_not_beat_its_healthy_twin(error):
    slow = Future()

    def submit(worker, call):
        if worker == 0:
            return slow
        if isinstance(call, ComputeShard):
            threading.Timer(0.02, lambda: slow.done() or slow.set_result((0, []))).start()
        return Pretend(lambda *_: error if isinstance(call, ComputeShard) else None).submit(
            worker, call
        )

    cluster = Pretend(None, size=2)
    cluster.submit = submit
    assert run(cluster, 1) == [(0, [])]


def test_a_bug_on_a_worker_stops_the_job_at_once():
    calls = []

    def behave(worker, call):
        calls.append(type(call))
        return BugError("trace")

    with pytest.raises(BugError, match="trace"):
        run(Pretend(behave), 1)
    assert calls == [ComputeShard]


def test_late_workers_get_work():
    used = set()

    def behave(worker, call):
        used.add(worker)
        cluster.size = 4
        time.sleep(0.002)
        return receipt(call)

    run(cluster := Pretend(behave, size=1), 50)
    assert used == {0, 1, 2, 3}


def test_a_cluster_with_no_room_is_reported(monkeypatch):
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "0.01")
    cluster = Pretend(None)
    cluster.spawn = lambda: (0, Future())
    with pytest.raises(JobError, match="No worker became ready"):
        run(cluster, 1)


def test_a_stream_stays_with_its_worker():
    workers_of = {"a": set(), "b": set()}

    def behave(worker, call):
        workers_of[call.shard.stream].add(worker)
        return receipt(call)

    def read(stream):
        for number in range(20):
            yield ComputeShard(ShardRef(stream, number), None)

    list(Dispatcher(Pretend(behave), Progress()).run(deque(map(read, workers_of))))
    assert [len(workers) for workers in workers_of.values()] == [1, 1]
