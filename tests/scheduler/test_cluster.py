"""Jobs on a Ray cluster of several nodes, all on this machine's loopback.

TOKENMILL_TEST_FAULTS sets how many faults the seeded fault test injects. `.ci/other_ray`
runs this file with another version of Ray.
"""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress

import psutil
import pytest
from support import BERT, COMMAND, TINY, cli, cli_json, read, texts, write_lines

import tokenmill
from tokenmill.scheduler.ray_private import can_start_private_ray, loopback_only

# An older driver attaches to any of its machine's nodes, and would be lost with that one.
VICTIMS = ("worker", "node" if can_start_private_ray() else "worker", "driver")


def confined():
    """Any other Ray has nothing to keep it on loopback, unless that is the only interface."""
    if can_start_private_ray():
        return loopback_only()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("this Ray may start only in a network namespace")
    return nullcontext()


@pytest.fixture(scope="module")
def cluster():
    with confined():
        from ray.cluster_utils import Cluster

        class SmallNodes(Cluster):
            def add(self, cpus=1):
                return self.add_node(
                    num_cpus=cpus,
                    num_gpus=0,
                    resources={"TPU": 0},
                    object_store_memory=80 << 20,
                    include_dashboard=False,
                )

        nodes = SmallNodes()
        try:
            nodes.add(cpus=0)
            nodes.add()
            nodes.add()
            yield nodes
        finally:
            nodes.shutdown()


def workers():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, IndexError):
            found += [process] if process.cmdline()[0].startswith("ray::Host") else []
    return found


def test_killing_workers_nodes_and_the_driver_changes_no_bit(tmp_path, cluster):
    chance, faults = random.Random(0), int(os.environ.get("TOKENMILL_TEST_FAULTS", 6))
    corpus = write_lines(tmp_path / "a.txt", texts(6000))
    right, injected = tokenmill.embed(corpus, BERT, workers=0).table, 0

    def start(out):
        count = chance.choice([[], ["--workers", "1"], ["--workers", "2"]])
        arguments = [
            "embed",
            corpus,
            "-m",
            BERT,
            "-o",
            out,
            "--shard-rows",
            "10",
            "--address",
            cluster.address,
            *count,
        ]
        return subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)

    while injected < faults:
        out = tmp_path / f"out{injected}"
        driver, stamps = start(out), {}
        while injected < faults and driver.poll() is None:
            # Mostly while parts are being written, and sometimes while the job starts.
            goal = len(stamps) + chance.randint(1, 80) if chance.random() < 0.8 else 0
            time.sleep(0 if goal else chance.uniform(0, 4))
            while len(list(out.glob("part*"))) < goal and driver.poll() is None:
                time.sleep(chance.uniform(0, 0.02))
            if driver.poll() is not None:
                break
            victim = VICTIMS[injected % 3]
            if victim == "driver":
                driver.kill()
                driver.communicate()
                driver = start(out)
            elif victim == "node":
                cluster.remove_node(
                    chance.choice(sorted(cluster.worker_nodes, key=id)), allow_graceful=False
                )
                cluster.add()
            elif alive := workers():
                with suppress(psutil.Error):
                    chance.choice(alive).kill()
            else:
                continue
            injected += 1
            stamps = {path.name for path in out.glob("part*")}
            assert not stamps or len(read(sorted(out / name for name in stamps))) == 10 * len(
                stamps
            )
        assert driver.wait(300) == 0, driver.stderr.read()
        assert read(out) == right


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def endless_job(cluster, out, **options):
    """Its rows take no CPU, and it has more of them than any test waits for."""
    options |= {"output": str(out), "address": cluster.address, "shard_rows": 1}
    script = f"""
import os, time, tokenmill
driver = os.getpid()
def tokenize(text):
    if os.getpid() != driver:
        time.sleep(0.2)
    return [8]
tokenmill.embed(list(map(str, range(3000))), {BERT!r}, tokenizer=tokenize, **{options!r})
"""
    with subprocess.Popen([sys.executable, "-c", script]) as job:
        try:
            yield
        finally:
            job.send_signal(signal.SIGINT)
    wait_until(lambda: not workers_asked_for())


@pytest.fixture
def other_job(cluster):
    """This process as a second job, which holds one of the cluster's two CPUs."""
    import ray

    @ray.remote(num_cpus=1)
    class Tenant:
        pass

    ray.init(address=cluster.address, log_to_driver=False)
    try:
        tenant = Tenant.remote()
        ray.get(tenant.__ray_ready__.remote())
        yield tenant
    finally:
        ray.shutdown()


def workers_asked_for():
    """Their states, by Ray's own account. One that is not ALIVE is demand for an autoscaler."""
    from ray._private.state import actors

    ours = [actor for actor in actors().values() if actor["ActorClassName"] == "Host"]
    return sorted(actor["State"] for actor in ours if actor["State"] != "DEAD")


def wait_for_just(count):
    def are_running():
        states = workers_asked_for()
        assert len(states) <= count
        return states == ["ALIVE"] * count

    wait_until(are_running)
    time.sleep(1.5)  # the driver looks at the cluster three more times
    assert are_running()


def test_a_job_takes_only_what_is_free_and_grows_with_it(tmp_path, cluster, other_job):
    import ray

    with endless_job(cluster, tmp_path / "out"):
        wait_for_just(1)
        ray.kill(other_job)
        node = cluster.add()
        wait_for_just(3)
    cluster.remove_node(node)


def test_a_count_of_workers_is_asked_for_even_if_it_does_not_fit(tmp_path, cluster, other_job):
    with endless_job(cluster, tmp_path / "out", workers=3):
        wait_until(lambda: workers_asked_for() == ["ALIVE", *["PENDING_CREATION"] * 2])


def test_a_model_that_only_the_driver_has_is_sent_once(tmp_path, cluster):
    """/proc/self/fd names a file only in the process that holds it open."""
    corpus = write_lines(tmp_path / "a.txt", texts(40))
    shutil.copy(TINY / "xlm-roberta.gguf", tmp_path / "m.gguf")
    with (tmp_path / "m.gguf").open("rb") as file:
        os.dup2(file.fileno(), 200)
    arguments = [
        "embed",
        corpus,
        "-m",
        "/proc/self/fd/200",
        "-o",
        tmp_path / "out",
        "--address",
        cluster.address,
    ]
    try:
        assert cli_json(*arguments, "--shard-rows", 2, pass_fds=[200])["workers"] >= 1
    finally:
        os.close(200)
    assert [entry["kind"] for entry in cli_json("cache", "list")["entries"]].count("copy") == 1
    assert read(tmp_path / "out") == tokenmill.embed(corpus, tmp_path / "m.gguf").table


def test_a_path_that_a_node_cannot_see_is_reported_at_the_start(tmp_path, cluster):
    write_lines(tmp_path / "a.txt", ["a"])
    done = cli(
        "embed",
        "/proc/self/cwd/a.txt",
        "-m",
        BERT,
        "-o",
        tmp_path / "out",
        "--address",
        cluster.address,
        cwd=tmp_path,
    )
    assert done.returncode == 2
    assert "cannot see /proc/self/cwd/a.txt" in done.stderr


def test_a_bug_on_a_node_and_a_node_with_other_code_stop_the_job(tmp_path, cluster):
    script = f"""
import pytest, ray, tokenmill
from tokenmill.scheduler import retries
from tokenmill.scheduler import driver
ray.init(address={cluster.address!r})
real = driver.Driver._next_target
driver.Driver._next_target = lambda *arguments: real(*arguments)._replace(store=None)
with pytest.raises(retries.BugError, match=r"(?s)Traceback.*worker.py.*AttributeError"):
    tokenmill.embed(["fig"], {BERT!r}, {str(tmp_path / "out")!r}, workers=1)
tokenmill.system.code_hash.source_hash = lambda patterns: "edited"
with pytest.raises(tokenmill.RequestError, match="driver has .*build edited"):
    tokenmill.embed(["fig"], {BERT!r}, workers=1)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
    assert not list((tmp_path / "out").glob("part*"))


def test_a_callers_own_ray_and_ray_data(cluster):
    script = f"""
import numpy, ray, tokenmill
ray.init(address={cluster.address!r})
rows = ["fig", "owl", "elk"]
right = tokenmill.load({BERT!r}).embed(rows)
assert tokenmill.embed(rows, {BERT!r}, workers=1).table["embedding"].to_pylist() == right.tolist()
data = ray.data.from_items([{{"text": row}} for row in rows], override_num_blocks=1)
options = dict(batch_size=2, compute=ray.data.ActorPoolStrategy(size=1))
mapped = data.map_batches(tokenmill.Model, fn_constructor_args=[{BERT!r}], **options)
numpy.testing.assert_array_equal([row["embedding"] for row in mapped.take_all()], right)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
