"""How a job grows with its corpus, and how many workers one driver can feed.

python benchmarks/scale.py DATA WORK
"""

import itertools
import shutil
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from contenders import tokenmill
from measuring import MemoryWatch, sentences, verdict

from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.io.location import Location
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.part_file import Part
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.output.store import Store, part_name
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.units import Span
from tokenmill.job.job import make_job
from tokenmill.progress import Progress
from tokenmill.scheduler.computation import Computation, Wanted
from tokenmill.scheduler.dispatcher import Dispatcher
from tokenmill.scheduler.executor import Executor
from tokenmill.scheduler.inventory import Inventory, Tally
from tokenmill.scheduler.plan import Plan, make_units
from tokenmill.scheduler.ray_private import ray_session
from tokenmill.scheduler.roles import Role
from tokenmill.tasks.registry import check_options
from tokenmill.workers.calls import Call, ComputeShard, Ping
from tokenmill.workers.worker import Committed, Target, Worker

DATA, WORK = (Path(argument).absolute() for argument in sys.argv[1:3])
# A tiny model, so that what grows with the corpus is not hidden behind the products.
MODEL = Path(__file__).parent.parent / "tests/fixtures/tiny/bert"
FILES = 10_000
FILE_BYTES = 1 << 30
SHARDS_IN_A_FILE = 10
ROWS_IN_A_SHARD = 10_000


class Footprint(NamedTuple):
    seconds: float
    driver_mb: float
    worker_mb: float


def embed_corpus(texts: list[str], rows: int) -> Footprint:
    corpus = WORK / "rows.parquet"
    table = pa.table({"text": [f"{row} {texts[row % len(texts)]}" for row in range(rows)]})
    pq.write_table(table, corpus, row_group_size=rows)
    shutil.rmtree(WORK / "rows", ignore_errors=True)
    options = ["-m", MODEL, "-o", WORK / "rows", "--workers", 2, "--precision", "high"]
    with MemoryWatch() as memory:
        summary = tokenmill("embed", corpus, *options)
    driver_mb = memory.by_name[sys.executable.partition(".")[0]]
    worker_mb = memory.by_name["ray::Host"]
    print(
        f"{rows:>9,} rows: {summary['seconds']:.1f} s, driver {driver_mb:.0f} MB, worker "
        f"{worker_mb:.0f} MB, {summary['shards']} shards"
    )
    return Footprint(summary["seconds"], driver_mb, worker_mb)


def growth() -> None:
    texts = sentences(DATA)
    small = embed_corpus(texts, 100_000)
    large = embed_corpus(texts, 1_000_000)
    print(
        f"Ten times the rows: time x {large.seconds / small.seconds:.1f}, "
        f"driver {large.driver_mb / small.driver_mb - 1:+.0%}, "
        f"worker {large.worker_mb / small.worker_mb - 1:+.0%} (limit +20%)"
    )


class Idle:
    def call(self, call: Call) -> Committed | None:
        if not isinstance(call, ComputeShard):
            return None
        stream = call.shard.stream
        number = call.shard.number
        receipt = Receipt(call.target.identity, stream.unit.id, number, {"rows": ROWS_IN_A_SHARD})
        if number + 1 < SHARDS_IN_A_FILE:
            receipt.end = (0, (number + 1) * ROWS_IN_A_SHARD)
        location = call.target.store.folder / part_name(stream.index, number)
        return Committed(Part(location, receipt), ROWS_IN_A_SHARD, 1, call.nominal_seconds)


class Silent:
    """10,000 workers with no Ray, which answer at once: the dispatcher's own cost at that size."""

    def capacity(self) -> int:
        return 10_000

    def spawn(self) -> tuple[object, Future]:
        return Idle(), self._done(None)

    def submit(self, worker: Idle, call: Call) -> Future:
        return self._done(worker.call(call))

    def continue_start(self, worker: object, reply: object) -> None:
        pass

    def kill(self, worker: object) -> None:
        pass

    def _done(self, result: object) -> Future:
        future = Future()
        future.set_result(result)
        return future


def feed(cluster: object, label: str) -> None:
    class OnCluster(Executor):
        def _start_workers(self, role: Role) -> Dispatcher:
            return Dispatcher(cluster, Progress())

    options = check_options("embed", {})
    models = [open_model(MODEL)]
    job, _ = make_job("embed", models, options, Reading("text", input_type="text"))
    store = Store(Location.parse(WORK / "unwritten"))
    executor = OnCluster(Worker(job, store, models, 1), options, [], Progress())
    names = [f"{number}.txt" for number in range(FILES)]
    files = {name: InputFile(Location.parse(WORK / name), FILE_BYTES, 0) for name in names}
    plan = Plan(Manifest({}, [], ARITHMETIC_VERSION), files)
    plan.manifest.units = make_units(job, plan, [Span(name, FILE_BYTES, "") for name in names])
    target = Target(store, "", "", 1, job.fingerprint(options), "")
    inventory = Inventory()
    tally = Tally(plan.manifest)

    def count(committed: Committed) -> None:
        inventory.add(committed.part)
        tally.add(committed.part)

    began = time.perf_counter()
    wanted = [Wanted(stream, itertools.count()) for stream in plan.streams]
    Computation(executor, True, lambda: target, count).run(wanted)
    rate = tally.shards / (time.perf_counter() - began)
    assert tally.counts["rows"] == FILES * SHARDS_IN_A_FILE * ROWS_IN_A_SHARD
    print(f"{label}: {rate:,.0f} shards a second")
    print(verdict(f"{label}: workers fed with one-minute shards", 60 * rate, 10_000))


def dispatch() -> None:
    feed(Silent(), "10,000 pretend workers")
    with ray_session(None, 4):
        import ray

        class IdleActors(Silent):
            def capacity(self) -> int:
                return 4

            def spawn(self) -> tuple[object, Future]:
                actor = ray.remote(enable_task_events=False)(Idle).remote()
                return actor, actor.call.remote(Ping()).future()

            def submit(self, worker: Any, call: Call) -> Future:
                return worker.call.remote(call).future()

        feed(IdleActors(), "4 Ray actors")


WORK.mkdir(parents=True, exist_ok=True)
growth()
dispatch()
