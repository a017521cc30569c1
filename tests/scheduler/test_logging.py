"""A job tells the standard library's logging what it does, and nothing of its rows."""

import errno
import logging
import os

from support import BERT, cli, write_lines

import tokenmill
from tokenmill.io.output.store import Store

ROWS = ["a secret owl", "a secret elk", None]


def test_the_log_tells_a_jobs_story_without_its_text(tmp_path, monkeypatch, caplog):
    tokenmill.embed(ROWS, BERT, tmp_path, shard_rows=1)
    (tmp_path / "part-0000000001.parquet").write_bytes(b"cut")
    commit = Store.commit_part
    failures = [OSError(errno.EIO, os.strerror(errno.EIO)), MemoryError()]

    def failing_twice(*arguments):
        if failures:
            raise failures.pop()
        return commit(*arguments)

    monkeypatch.setattr(Store, "commit_part", failing_twice)
    with caplog.at_level(logging.INFO, "tokenmill"):
        tokenmill.embed(ROWS, BERT, tmp_path)
    events = [
        "Passing over part-0000000001.parquet, which is damaged",
        "Planned 1 units of 1 inputs",
        "Retrying computing shard 1 of (memory), since its worker was lost: it ran out of memory",
        "since reading or writing failed",
        "Committed part-0000000001",
        "Finished",
    ]
    places = [caplog.text.index(event) for event in events]
    assert places == sorted(places)
    assert "secret" not in caplog.text
    assert {record.levelno for record in caplog.records} == {logging.INFO}


def test_nothing_is_logged_unasked(tmp_path):
    done = cli("embed", write_lines(tmp_path / "a.txt", ["fig"]), "-m", BERT, "-o", tmp_path / "o")
    assert done.returncode == 0
    assert "Planned" not in done.stderr + done.stdout
