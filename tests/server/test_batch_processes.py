"""Batches while servers and their children are killed, cancelled or run side by side."""

import base64
import os
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
from batching import as_file, client_of, download, ended, hasten_children, submit
from serving import serve_command, serving, wait_until
from support import BERT, texts

import tokenmill
from tokenmill.scheduler.ray_private import loopback_only
from tokenmill.server.batches.folder import try_lock

CORPUS = texts(800)
BODIES = [
    {"input": CORPUS[start : start + 4], "encoding_format": "base64"}
    for start in range(0, len(CORPUS), 4)
]


@pytest.fixture(scope="module")
def right():
    """[request, input, dimension]"""
    return tokenmill.load(BERT).embed(CORPUS).reshape(len(BODIES), 4, -1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    hasten_children(tmp_path, monkeypatch)
    (tmp_path / "slow").touch()
    return tmp_path / "state"


def parts(folder):
    """Each committed part, with what would change if it were written again."""
    paths = folder.glob("work/*/job-*/part-*.parquet")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def children_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        if child.status() != psutil.STATUS_ZOMBIE and "compute" in child.cmdline():
            found.append(child)
    return found


def check_vectors(lines, right):
    for line in lines:
        data = line["response"]["body"]["data"]
        found = [np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in data]
        assert np.array_equal(found, right[int(line["custom_id"])])


def test_a_batch_survives_kill_9_and_two_other_servers_finish_it_once(tmp_path, folder, right):
    with serve_command("-m", BERT, "--batch-folder", folder, log=tmp_path / "log") as first:
        batch = submit(client_of(first.url), as_file(BODIES))
        wait_until(lambda: len(parts(folder)) >= 3)
        (child,) = children_of(first.pid)
        first.kill()
        wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    wait_until(lambda: is_free(folder / "work" / batch.id / "lock"))
    before = parts(folder)
    assert not list(folder.glob("work/*/job-*/_SUCCESS"))  # it did not compute to the end

    # Neither serves the batch's model as the first did.
    config = {"batch_folder": str(folder), "options": {"dimensions": 4}}
    with serving(BERT, **config) as second, serving(BERT, **config) as third:
        wait_until(lambda: len(parts(folder)) >= len(before) + 3)
        assert len(children_of(os.getpid())) == 1
        assert before.items() <= parts(folder).items()
        (tmp_path / "slow").unlink()
        batch = ended(client_of(second.url), batch)
        lines = download(client_of(third.url), batch.output_file_id)
        assert len(client_of(third.url).files.list().data) == 2
    assert batch.status == "completed"
    assert [line["custom_id"] for line in lines] == [str(index) for index in range(len(BODIES))]
    check_vectors(lines, right)


def is_free(path):
    lock = try_lock(path)
    if lock:
        lock.close()
    return lock is not None


def test_a_killed_child_is_replaced_and_a_cancelled_batch_keeps_its_replies(
    folder, right, monkeypatch
):
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "0.1")
    with serving(BERT, batch_folder=str(folder)) as http:
        client = client_of(http.url)
        batch = submit(client, as_file(BODIES))
        wait_until(lambda: children_of(os.getpid()))
        children_of(os.getpid())[0].kill()
        wait_until(lambda: len(parts(folder)) >= 3)
        assert client.batches.retrieve(batch.id).status == "in_progress"
        assert client.batches.cancel(batch.id).status == "cancelling"
        batch = ended(client, batch)
        answered = download(client, batch.output_file_id)
        unanswered = download(client, batch.error_file_id)
    assert batch.status == "cancelled"
    assert batch.request_counts.completed == len(answered) > 0
    assert batch.request_counts.failed == len(unanswered) == len(BODIES) - len(answered)
    assert {line["error"]["code"] for line in unanswered} == {"batch_cancelled"}
    check_vectors(answered, right)


def test_a_batch_whose_process_always_fails_ends_and_lets_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "0.1")
    monkeypatch.setattr(sys, "executable", "false")
    with serving(BERT, batch_folder=str(tmp_path)) as http:
        client = client_of(http.url)
        for batch in [submit(client, as_file(BODIES[:1])) for _ in range(2)]:
            assert ended(client, batch).errors.data[0].code == "batch_stopped"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no idle priority")
def test_a_child_runs_only_when_nothing_else_wants_to(tmp_path):
    with serving(BERT, batch_folder=str(tmp_path)) as http:
        submit(client_of(http.url), as_file(BODIES))
        wait_until(lambda: children_of(os.getpid()))
        (child,) = children_of(os.getpid())
        wait_until(lambda: os.sched_getscheduler(child.pid) == os.SCHED_IDLE)
    assert not child.is_running()


def test_a_batch_runs_on_the_ray_cluster_that_is_given(folder, right):
    with loopback_only():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            small = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80 << 20}
            cluster.add_node(num_cpus=1, include_dashboard=False, **small)
            with serving(BERT, batch_folder=str(folder), address=cluster.address) as http:
                client = client_of(http.url)
                batch = submit(client, as_file(BODIES[:50]))
                wait_until(has_ray_worker)
                lines = download(client, ended(client, batch).output_file_id)
        finally:
            cluster.shutdown()
    assert len(lines) == 50
    check_vectors(lines, right)


def has_ray_worker():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "ray::Host" in " ".join(process.cmdline()):
                return True
    return False
