"""How a job grows with its corpus, and how many workers one driver can feed.

python benchmarks/scale.py DATA WORK
"""

import shutil
import sys
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from contenders import tokenmill
from measuring import MemoryWatch, sentences, verdict
from tokenmill.io.source.corpus import Piece, Source

from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.io.location import Location
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.output.receipt import Receipt
from tokenmill.io.output.store import Store
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.reading import Reading
from tokenmill.io.stored_json import to_json
from tokenmill.job.job import make_job
from tokenmill.scheduler.dispatcher import Dispatcher
from tokenmill.scheduler.plan import Plan, extend_plan
from tokenmill.scheduler.ray_private import ray_session
from tokenmill.scheduler.retries import run_shard
from tokenmill.scheduler.roles import Staffing
from tokenmill.tasks.registry import check_options
from tokenmill.tasks.totals import Totals
from tokenmill.workers.calls import Call, ComputeShard, Ping
from tokenmill.workers.worker import Target

DATA, WORK = (Path(argument).absolute() for argument in sys.argv[1:3])
# A tiny model, so that what grows with the corpus is not hidden behind the products.
MODEL = Path(__file__).parent.parent / "tests/fixtures/tiny/bert"
SHARDS = 100_000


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
    def call(self, call: Call) -> Receipt | None:
        if isinstance(call, ComputeShard):
            return Receipt(call.shard.identity, {"rows": call.shard.rows, "tokens": 1}, [])
        return None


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
    options = check_options("embed", {})
    job, _ = make_job("embed", [open_model(MODEL)], options, Reading("text", input_type="text"))
    files = {f"/corpus/{n}": InputFile(Location.parse(f"/corpus/{n}"), 0, 0) for n in range(1000)}
    pieces = [Piece(rows=10_000, tokens=10**6, bytes=10**6)] * 100
    sources = [Source(name, 0, 0, "", "row groups", pieces=pieces) for name in files]

    began = time.perf_counter()
    manifest = Manifest({}, [], ARITHMETIC_VERSION, inputs=sources)
    extend_plan(manifest, job, sources, 10**9 // SHARDS)
    plan = Plan(manifest, job, files)
    size = len(to_json(manifest))
    planned = time.perf_counter()

    store = Store(Location.parse(WORK / "unwritten"))
    target = Target(store, "", pa.schema({"text": pa.string()}), 1, job.fingerprint(options))
    works = (run_shard(plan.shard(index), target) for index in range(len(plan)))
    totals = Totals()
    for receipt in Dispatcher(cluster, print).run(works, len(plan)):
        totals.add(Totals(Counter(receipt.counts)))
    assert totals.counts["rows"] == 10**9
    rate = SHARDS / (time.perf_counter() - planned)
    print(
        f"{label}: planned in {planned - began:.1f} s ({size / 1e6:.1f} MB), {rate:,.0f} "
        "shards a second"
    )
    print(verdict(f"{label}: workers fed with one-minute shards", 60 * rate, 10_000))


def dispatch() -> None:
    feed(Silent(), "10,000 pretend workers")
    with ray_session(None, 4):
        import ray

        from tokenmill.scheduler.ray_actors import RayCluster

        class IdleActors(RayCluster):
            def __init__(self) -> None:
                self._staffing = Staffing(workers=4, threads=1, gpus=0)
                self._arrivals = {}

            def spawn(self) -> tuple[object, Future]:
                actor = ray.remote(enable_task_events=False)(Idle).remote()
                return actor, actor.call.remote(Ping()).future()

            def continue_start(self, worker: object, reply: object) -> None:
                pass

        feed(IdleActors(), "4 Ray actors")


WORK.mkdir(parents=True, exist_ok=True)
growth()
dispatch()
