"""What `status` says of jobs that run, wait, fail and end."""

import errno
import gzip
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import BERT, texts, write_lines

import tokenmill
from tokenmill.errors import JobError, RequestError
from tokenmill.io.output import lock
from tokenmill.io.output.store import Store
from tokenmill.reports.terminal import summary_lines
from tokenmill.scheduler.attempt import Attempt
from tokenmill.scheduler.inventory import Inventory
from tokenmill.scheduler.status import read_status


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "2")


@pytest.fixture
def corpus(tmp_path):
    return write_lines(tmp_path / "a.txt", [f"owl {number:03}" for number in range(120)])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def shown(status):
    return "\n".join(summary_lines(status))


def log_of(out):
    return "".join(path.read_text() for path in sorted(out.glob("_log/*")))


@contextmanager
def held(monkeypatch, owner, name, call, job):
    """Run the job in a thread, which waits before that call of a method until the block ends."""
    real = getattr(owner, name)
    calls = []
    arrived = threading.Event()
    released = threading.Event()

    def method(*arguments):
        calls.append(name)
        if len(calls) == call:
            arrived.set()
            released.wait(60)
        return real(*arguments)

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(owner, name, method)
        future = pool.submit(job)
        try:
            assert arrived.wait(60)
            time.sleep(0.5)  # for a heartbeat
            yield
        finally:
            released.set()
        future.result()


@contextmanager
def opening_no_part(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Inventory, "of", None)
        yield


def test_a_running_job_is_known_by_its_heartbeat_alone(corpus, out, monkeypatch):
    monkeypatch.setattr(lock, "is_locked", lambda folder: None)
    corpus.write_bytes(corpus.read_bytes().replace(b"owl 007", b"owl \xff07"))

    def job():
        tokenmill.embed(corpus, BERT, out, shard_rows=10)

    with held(monkeypatch, Store, "commit_part", 4, job), opening_no_part(monkeypatch):
        time.sleep(1)  # so that a heartbeat which had stopped would be lost
        status = read_status(out)
    assert (status["state"], status["rows"], status["shards_done"]) == ("running", 30, 3)
    assert status["rows_total"] == pytest.approx(120, abs=2)
    assert (status["workers"], status["errors"]) == (1, {"invalid encoding": 1})
    assert status["seconds_left"] == pytest.approx(90 / status["rows_per_second"], rel=0.05)
    assert status["processes"][0]["pid"] == os.getpid()
    assert "30 of about 1" in shown(status)
    assert "tokens/s, 1 worker, about" in shown(status)
    assert read_status(out)["state"] == "done"


def test_a_job_runs_before_it_has_a_plan_and_when_it_looks_at_a_finished_output(
    corpus, out, monkeypatch
):
    def job():
        tokenmill.embed(corpus, BERT, out)

    for rows in (0, 120):
        with held(monkeypatch, Attempt, "run", 1, job), opening_no_part(monkeypatch):
            status = read_status(out)
        assert (status["state"], status["rows"]) == ("running", rows)
        assert "Preparing the model" in shown(status)


def test_retries_add_up_over_restarts_and_a_stop_has_its_reason(corpus, out, monkeypatch):
    commit = Store.commit_part
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    flaky = OSError(errno.EIO, os.strerror(errno.EIO))
    faults = [None, flaky, None, MemoryError(), full, flaky, KeyboardInterrupt()]

    def failing(*arguments):
        fault = faults.pop(0) if faults else None
        if fault:
            raise fault
        return commit(*arguments)

    monkeypatch.setattr(Store, "commit_part", failing)
    for error, words in [(JobError, "No space left"), (KeyboardInterrupt, "interrupted")]:
        with pytest.raises(error):
            tokenmill.embed(corpus, BERT, out, shard_rows=10)
        status = read_status(out)
        assert (status["state"], status["rows"], status["workers"]) == ("stopped", 20, 0)
        assert words in status["stopped_because"]
        assert words in shown(status)
    tokenmill.embed(corpus, BERT, out)
    status = read_status(out)
    assert (status["state"], status["stopped_because"]) == ("done", None)
    assert status["retries"] == {"storage": 2, "out of memory": 1}
    assert "Computed 100 rows, and reused 20." in shown(status)


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("out", ["1 2", "secret"], {"max_errors": 0}),
        ("out", ["secret"], {}),
        ("out.npy", ["1 2", "secret"], {}),
    ],
)
def test_a_failures_reason_is_kept_without_its_rows_text(tmp_path, name, rows, options):
    with pytest.raises(JobError, match="secret"):
        tokenmill.embed(rows, BERT, tmp_path / name, input_type="ids", **options)
    status = read_status(tmp_path / name)
    assert (status["state"], status["errors"]) == ("stopped", {"invalid token id": 1})
    (folder,) = tmp_path.iterdir()
    assert f"Failed: {status['stopped_because']}" in log_of(folder)
    assert "secret" not in log_of(folder) + shown(status)


def test_bad_files_are_listed(corpus, out, tmp_path):
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress("\n".join(texts(9)).encode())[:-20])
    (tmp_path / "c.csv").write_text("secret,words\na,b\n")
    for number in range(20):  # or it would be refused at the start
        write_lines(tmp_path / f"b{number}.txt", ["elk"])
    with pytest.raises(JobError, match="secret"):
        tokenmill.embed(tmp_path, BERT, out)
    status = read_status(out)
    assert [file["file"] for file in status["bad_files"]] == ["b.txt.gz", "c.csv"]
    assert "has no column" in shown(status)
    assert "c.csv" in log_of(out)
    assert "secret" not in log_of(out)


def test_a_refresh_that_stopped_and_one_that_ended(corpus, out, tmp_path):
    inputs = str(tmp_path / "*.txt*")
    for number in range(20):
        write_lines(tmp_path / f"b{number}.txt", ["elk"])
    tokenmill.embed(inputs, BERT, out)
    bad = tmp_path / "c.txt.gz"
    bad.write_bytes(b"cut")
    with pytest.raises(JobError):
        tokenmill.embed(inputs, BERT, out, refresh=True)
    status = read_status(out)
    assert (status["state"], status["pending"]["state"]) == ("done", "stopped")
    assert str(bad) in shown(status)
    bad.write_bytes(gzip.compress(b"yak\n"))
    summary = tokenmill.embed(inputs, BERT, out, refresh=True)
    assert f"added 1 row and removed 0; {summary.changes} lists" in str(summary)


def test_each_share_of_an_array(corpus, out, monkeypatch):
    def share(index):
        return tokenmill.embed(corpus, BERT, out, shard_rows=4, array=f"{index}/5")

    first = share(3)
    assert "Share 3 of 5 is done" in str(first)
    status = read_status(out)
    assert (status["state"], status["shares"], status["rows"]) == ("waiting", 5, first.rows)
    assert "Still to run: 0-2,4" in shown(status)

    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Store, "commit_part", full)
        with pytest.raises(JobError):
            share(4)
    assert read_status(out)["stopped_because"].startswith("Share 4: ")

    with held(monkeypatch, Store, "commit_part", 3, lambda: share(0)), opening_no_part(monkeypatch):
        status = read_status(out)
    states = [process["state"] for process in status["processes"]]
    assert states == ["running", "not started", "not started", "done", "failed"]
    assert (status["state"], status["rows"]) == ("running", first.rows + 8)
    for index in (1, 2, 4):
        share(index)
    assert read_status(out)["state"] == "done"


def test_an_array_that_takes_a_job_over_counts_its_earlier_parts(corpus, out, monkeypatch):
    tokenmill.embed(corpus, BERT, out, shard_rows=10)
    for name in ("_SUCCESS", "part-0000000000.parquet"):
        (out / name).unlink()

    def share():
        tokenmill.embed(corpus, BERT, out, array="0/3")

    with held(monkeypatch, Store, "commit_part", 1, share):
        status = read_status(out)
    assert (status["state"], status["rows"]) == ("running", 110)


def test_a_refusal_leaves_no_log_however_late_it_comes(corpus, out, monkeypatch):
    run = Attempt.run

    def slow(attempt):
        time.sleep(0.4)
        return run(attempt)

    tokenmill.embed(corpus, BERT, out)
    before = log_of(out)
    monkeypatch.setattr(Attempt, "run", slow)
    with pytest.raises(RequestError):
        tokenmill.embed(corpus, BERT, out, pooling="cls")
    assert log_of(out) == before


def test_a_log_alone_is_a_jobs_own_and_a_users_folder_of_that_name_is_not(corpus, out, tmp_path):
    tokenmill.embed(corpus, BERT, tmp_path / "earlier")
    out.mkdir()
    (tmp_path / "earlier/_log").rename(out / "_log")
    theirs = write_lines(out / "_log/notes.log", ["mine"])
    with pytest.raises(RequestError, match="other files"):
        tokenmill.embed(corpus, BERT, out)
    theirs.unlink()
    assert tokenmill.embed(corpus, BERT, out).rows == 120
