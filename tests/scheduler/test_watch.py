"""The log and the heartbeat that a run keeps in its output."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from datetime import datetime

import pytest
from pyarrow import fs

from tokenmill import events
from tokenmill.errors import JobError, RequestError
from tokenmill.events import Event, EventLogger
from tokenmill.io.location import Location
from tokenmill.io.output.log import RunLog, is_log_folder
from tokenmill.progress import Progress
from tokenmill.scheduler.heartbeat import read_runs
from tokenmill.scheduler.watch import watching

logger = EventLogger("tokenmill.test")


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "0.6")


def log_of(out):
    return "".join(path.read_text() for path in sorted(out.glob("_log/*.log")))


def runs_of(out):
    return read_runs(Location.parse(out)).later


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def test_jobs_in_threads_keep_their_events_apart_and_print_none(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    caplog.handler.setLevel(logging.NOTSET)
    together = threading.Barrier(2)

    def job(name):
        (tmp_path / name).mkdir()
        with watching(Location.parse(tmp_path / name), Progress()), events.thread_pool(1) as pool:
            together.wait()
            logger.info("%s itself", name)
            pool.submit(logger.info, f"{name} in a pool").result()
            together.wait()

    began = time.time()
    threads = [threading.Thread(target=job, args=[name]) for name in ("owl", "elk")]
    for thread in threads:
        thread.start()
    logger.info("nobody's")
    for thread in threads:
        thread.join()
    for name in ("owl", "elk"):
        lines = [line.split(" ", 1) for line in log_of(tmp_path / name).splitlines()]
        assert [text for _, text in lines[1:]] == [f"{name} itself", f"{name} in a pool"]
        for stamp, _ in lines:
            assert began - 0.001 <= datetime.fromisoformat(stamp).timestamp() <= time.time()
        assert is_log_folder(Location.parse(tmp_path / name / "_log"))
    assert not caplog.records


@pytest.mark.parametrize(
    ("error", "state", "words"),
    [
        (JobError("9 rows failed (secret row).").quoting("secret row"), "failed", "9 rows failed"),
        (JobError("No s3://key:secret/x@b/k?token=secret here."), "failed", "No s3://b/k here."),
        (KeyError("secret"), "failed", "An unexpected KeyError at"),
        (KeyboardInterrupt(), "interrupted", "Interrupted"),
    ],
)
def test_a_run_says_why_it_stopped_and_keeps_no_secret(tmp_path, error, state, words):
    with pytest.raises(type(error)), watching(Location.parse(tmp_path), Progress()):
        raise error
    assert [run.state for run in runs_of(tmp_path)] == [state]
    assert words in log_of(tmp_path)
    assert not [path for path in tmp_path.glob("_log/*") if "secret" in path.read_text()]
    with watching(Location.parse(tmp_path), Progress()):
        pass
    assert runs_of(tmp_path) == []


def test_a_refusal_takes_back_what_was_written(tmp_path):
    def refused_late():
        with watching(Location.parse(tmp_path), Progress()):
            wait_for(lambda: runs_of(tmp_path))
            raise RequestError("No.")

    with pytest.raises(RequestError):
        refused_late()
    assert not list(tmp_path.iterdir())


def test_a_log_that_cannot_be_written_stops_nothing_and_catches_up(tmp_path):
    (tmp_path / "_log").write_text("in the way")
    with watching(Location.parse(tmp_path), Progress()):
        logger.info("early")
        time.sleep(0.15)
        (tmp_path / "_log").unlink()
    assert log_of(tmp_path).count("early") == 1


def test_a_killed_run_is_lost_at_once_here_and_after_its_silence_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "120")
    script = (
        "import sys, time; from tokenmill.scheduler.watch import Location, Progress, watching\n"
        "with watching(Location.parse(sys.argv[1]), Progress(), (2, 5)): time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as process:
        try:
            (run,) = wait_for(lambda: runs_of(tmp_path))
        finally:
            process.kill()
        assert (run.state, run.pid, run.share, run.shares) == ("running", process.pid, 2, 5)
        if sys.platform == "linux":
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            assert runs_of(tmp_path)[0].state == "lost"
    assert runs_of(tmp_path)[0].state == "lost"
    assert "share 2 of 5" in log_of(tmp_path)

    (file,) = tmp_path.glob("_log/*.json")
    elsewhere = json.loads(file.read_text()) | {"pid_space": "another host"}
    for silence, state in [(40, "running"), (70, "lost")]:
        file.write_text(json.dumps(elsewhere | {"time": time.time() - silence}))
        assert runs_of(tmp_path)[0].state == state


def test_an_object_stores_log_costs_no_more_as_it_grows(tmp_path, monkeypatch):
    store = Location("mock://out", "out", fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()))
    objects = {}
    sizes = []

    def write(location, data):
        objects[location.name] = data
        sizes.append(len(data))

    monkeypatch.setattr(Location, "write", write)
    log = RunLog(store, time.time(), None)
    texts = [f"Committed shard {number}" for number in range(20_000)]
    for start in range(0, len(texts), 100):
        log.add_events(Event(0, text) for text in texts[start : start + 100])
        log.add_events([])
    lines = b"".join(data for _, data in sorted(objects.items())).decode().splitlines()
    assert lines == [f"1970-01-01T00:00:00.000Z {text}" for text in texts]
    assert len(sizes) == 200
    assert max(sizes) < 140_000
    assert len(objects) < 10
