"""Jobs on the private Ray that a command starts for itself."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from support import BERT, COMMAND, LLAMA, cli_json, read, texts, write_lines

import tokenmill


class Running:
    """A command, and every process that it starts."""

    def __init__(self, *arguments, command=COMMAND):
        self.seen = set()
        self.process = psutil.Popen(
            [*command, *map(str, arguments)],
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def family(self):
        with suppress(psutil.Error):
            self.seen.update(self.process.children(recursive=True))
        alive = []
        for process in self.seen:
            with suppress(psutil.Error):
                alive += (
                    [process]
                    if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
                    else []
                )
        return alive

    def wait_for(self, condition, pause=0.2):
        """Each look walks all of the machine's processes, which takes a core from the job."""
        deadline = time.monotonic() + 240
        while not (self.family(), condition())[1]:
            assert time.monotonic() < deadline
            time.sleep(pause)

    def ended(self):
        return self.process.poll() is not None


def test_the_same_bits_from_any_workers_and_shards(tmp_path):
    corpus = write_lines(tmp_path / "a.txt", [*texts(200), " ".join(texts(200))])
    for task, model, options in (
        ("embed", BERT, []),
        ("perplexity", LLAMA, ["--text-unit", "line", "--context", 32]),
    ):
        found = []
        for workers, shard_rows in ((0, 1000), (1, 17), (2, 5)):
            out = tmp_path / f"{task}{workers}"
            summary = cli_json(
                task,
                corpus,
                "-m",
                model,
                "-o",
                out,
                "--workers",
                workers,
                "--shard-rows",
                shard_rows,
                *options,
            )
            assert bool(summary["workers"]) == bool(workers)
            found.append(
                (read(out), summary.get("perplexity"), summary.get("stderr"), summary["tokens"])
            )
        assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_job_stays_on_loopback_and_leaves_no_process_when_stopped(tmp_path, stop):
    corpus, out, addresses = write_lines(tmp_path / "a.txt", texts(4000)), tmp_path / "out", set()
    job = Running("embed", corpus, "-m", BERT, "-o", out, "--workers", 2, "--shard-rows", 5)

    def has_parts():
        for process in [job.process, *job.family()]:
            with suppress(psutil.Error):
                addresses.update(
                    end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end
                )
        return job.ended() or len(list(out.glob("part*"))) > 5

    job.wait_for(has_parts, pause=0.02)
    (os.killpg if stop == signal.SIGINT else os.kill)(
        job.process.pid, stop
    )  # Ctrl-C reaches the group
    job.wait_for(job.ended)
    if stop == signal.SIGKILL:  # two idle agents of Ray's take a minute to notice
        job.wait_for(lambda: len(job.family()) <= 2)
        for agent in job.family():
            assert "Agent" in agent.cmdline()[0]
            agent.kill()
    else:
        assert job.family() == []
        message = job.process.stderr.read()
        assert (job.process.returncode, "resumes" in message, "Traceback" in message) == (
            1,
            True,
            False,
        )
    assert addresses
    assert all(
        ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses
    )
    assert 5 < tokenmill.embed(corpus, BERT, out).shards_reused < 800
    assert read(out) == tokenmill.embed(corpus, BERT).table


def test_a_row_that_kills_its_worker_is_isolated(tmp_path):
    """The caller imports Ray first, and runs two jobs. Its tokenizer runs on the workers."""
    script = f"""
import os, ray, tokenmill
from ray._private import ray_constants
def tokenize(text):
    return os._exit(9) if text == "poison" else [8 + len(text) % 300]
before = dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER
for rows in (["a", "b", "poison", "c"], ["d"]):
    summary = tokenmill.embed(rows, {BERT!r}, tokenizer=tokenize, workers=2)
    assert [bool(e) for e in summary.table["_error"].to_pylist()] == [r == "poison" for r in rows]
assert not ray.is_initialized() and before == (dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER)
"""
    job = Running("-c", script, command=[sys.executable])
    job.wait_for(job.ended)
    assert (job.process.returncode, job.family()) == (0, []), job.process.stderr.read()


def test_parts_keep_the_inputs_order_when_the_first_shard_is_the_slowest():
    script = f"""
import time, tokenmill
def tokenize(text):
    time.sleep(3 * (text == "slow"))
    return [8 + len(text) % 300]
rows = ["slow", *["same", "text"] * 5, "end"]
table = tokenmill.embed(rows, {BERT!r}, tokenizer=tokenize, workers=2, shard_rows=1).table
assert (table["text"].to_pylist(), table["_row"].to_pylist()) == (rows, list(range(12)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_frozen_worker_does_not_hold_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "20")
    corpus, out = write_lines(tmp_path / "a.txt", texts(2000)), tmp_path / "out"
    job = Running("embed", corpus, "-m", BERT, "-o", out, "--workers", 2, "--shard-rows", 5)
    job.wait_for(lambda: job.ended() or list(out.glob("part*")), pause=0.02)

    def froze_a_busy_worker():  # a worker has this title only during a call
        for process in job.family():
            with suppress(psutil.Error, IndexError):
                if process.cmdline()[0].startswith("ray::Host.call"):
                    process.suspend()
                    return True
        assert not job.ended()
        return False

    job.wait_for(froze_a_busy_worker, pause=0.02)
    job.wait_for(job.ended)
    assert (job.process.returncode, job.family()) == (0, [])
    assert read(out) == tokenmill.embed(corpus, BERT).table
