"""How a job grows with its corpus, and how many workers one driver can feed.

python benchmarks/scale.py DATA WORK
"""

import shutil
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from contenders import tokenmill
from measuring import MemoryWatch, sentences, verdict

from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.io.location import Location
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.source.corpus import Source
from tokenmill.io.source.inputs import InputFile
from tokenmill.io.source.reading import Reading
from tokenmill.job.job import make_job
from tokenmill.options import Options
from tokenmill.scheduler.dispatcher import Dispatcher
from tokenmill.scheduler.plan import Plan, extend_plan
from tokenmill.scheduler.ray_private import ray_session
from tokenmill.scheduler.retries import run_shard
from tokenmill.tasks.totals import Totals
from tokenmill.workers.worker import Target

DATA, WORK = (Path(argument).absolute() for argument in sys.argv[1:3])
# A tiny model, so that what grows with the corpus is not hidden behind the products.
MODEL = Path(__file__).parent.parent / "tests/fixtures/tiny/bert"
SHARDS = 100_000


def growth() -> None:
    texts, found = sentences(DATA), []
    for rows in (100_000, 1_000_000):
        corpus = WORK / "rows.parquet"
        pq.write_table(
            pa.table({"text": [f"{i} {texts[i % len(texts)]}" for i in range(rows)]}),
            corpus,
            row_group_size=rows,
        )
        shutil.rmtree(WORK / "rows", ignore_errors=True)
        with MemoryWatch() as memory:
            summary = tokenmill(
                "embed",
                corpus,
                "-m",
                MODEL,
                "-o",
                WORK / "rows",
                "--workers",
                2,
                "--precision",
                "high",
            )
        found.append(
            (
                summary["seconds"],
                memory.by_name[sys.executable.partition(".")[0]],
                memory.by_name["ray::Host"],
            )
        )
        print(
            f"{rows:>9,} rows: {found[-1][0]:.1f} s, driver {found[-1][1]:.0f} MB, worker "
            f"{found[-1][2]:.0f} MB, {summary['shards']} shards"
        )
    seconds, driver, worker = (large / small for small, large in zip(*found, strict=True))
    print(
        f"Ten times the rows: time x {seconds:.1f}, driver {driver - 1:+.0%}, worker "
        f"{worker - 1:+.0%} (limit +20%)"
    )


class Idle:
    def call(self, method: str, arguments: tuple) -> dict:
        return {
            "counts": {"rows": arguments[0].rows, "tokens": 1} if arguments else {},
            "worst": [],
        }


class Silent:
    """10,000 workers with no Ray, which answer at once: the dispatcher's own cost at that size."""

    def capacity(self) -> int:
        return 10_000

    def spawn(self) -> tuple[object, Future]:
        return Idle(), self._done(None)

    def submit(self, worker: Idle, call) -> Future:
        return self._done(worker.call(call.method, call.arguments))

    def continue_start(self, worker: object, reply: object) -> None:
        pass

    def kill(self, worker: object) -> None:
        pass

    def _done(self, result: object) -> Future:
        (future := Future()).set_result(result)
        return future


def feed(cluster: object, label: str) -> None:
    job, _ = make_job("embed", [open_model(MODEL)], Options(), Reading("text", input_type="text"))
    files = {f"/corpus/{n}": InputFile(Location.parse(f"/corpus/{n}"), 0, 0) for n in range(1000)}
    sources = [
        Source(name, 0, 0, "", "row groups", pieces=[[10_000, 10**6, 10**6]] * 100)
        for name in files
    ]
    began, totals = time.perf_counter(), Totals()
    manifest = Manifest({}, [], inputs=sources)
    extend_plan(manifest, job, sources, 10**9 // SHARDS)
    plan, target = (
        Plan(manifest, job, files),
        Target("", pa.schema({"text": pa.string()}), 1, job.fingerprint(Options())),
    )
    size, planned = len(manifest.to_json()), time.perf_counter()
    for receipt in Dispatcher(cluster, print).run(
        (run_shard(plan.shard(i), target) for i in range(len(plan))), len(plan)
    ):
        totals.add(Totals(receipt["counts"]))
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
                self._workers = 4

            def spawn(self) -> tuple[object, Future]:
                actor = ray.remote(enable_task_events=False)(Idle).remote()
                return actor, actor.call.remote("ping", ()).future()

            def continue_start(self, worker: object, reply: object) -> None:
                pass

        feed(IdleActors(), "4 Ray actors")


WORK.mkdir(parents=True, exist_ok=True)
growth()
dispatch()
