"""Nothing is deleted or replaced until what replaces it is whole, and never the user's own."""

import itertools
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from stops import stopped
from support import BERT, LLAMA, read, write_lines

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.io.location import Location
from tokenmill.io.output.store import Store
from tokenmill.progress import Progress
from tokenmill.scheduler.status import read_status

OLD = [f"old {number}" for number in range(9)]
NEW = [f"new {number}" for number in range(6)]


def rows_of(out):
    parts = [out] if out.is_file() else sorted(out.glob("*.parquet"))
    return [text for part in parts for text in pq.read_table(part)["text"].to_pylist()]


@pytest.mark.parametrize("earlier", [None, OLD, NEW])
@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_a_stopped_overwrite_keeps_the_old_output_and_resumes(tmp_path, monkeypatch, name, earlier):
    out = tmp_path / name

    def job():
        return tokenmill.embed(NEW, BERT, out, shard_rows=2, overwrite=True)

    if earlier:
        old = tokenmill.embed(earlier, BERT, out, shard_rows=2).table
    assert stopped(monkeypatch, job, [(Store, "commit_part")], 3)
    if earlier:
        assert read(out) == old
        status = read_status(out)
        assert (status["state"], status["rows"]) == ("done", len(earlier))
        assert (status["pending"]["kind"], status["pending"]["rows"]) == ("overwrite", 4)
    assert job().shards_reused == 2
    assert read(out) == tokenmill.embed(NEW, BERT).table
    assert job().shards_reused == 0
    assert not list(tmp_path.glob("*/_pending*"))


@pytest.mark.parametrize(
    ("name", "overwrite"), [("out", True), ("out.parquet", True), ("out", False)]
)
def test_a_stop_at_any_write_loses_and_mixes_nothing(tmp_path, monkeypatch, name, overwrite):
    first = write_lines(tmp_path / "a.txt", OLD)
    second = write_lines(tmp_path / "b.txt", NEW)
    inputs = [second] if overwrite else [first, second]
    right = NEW if overwrite else OLD + NEW
    tokenmill.embed(first, BERT, tmp_path / "old" / name, shard_rows=3)
    steps = [(Location, step) for step in ("committing", "delete", "move")]
    for count in itertools.count(1):
        out = shutil.copytree(tmp_path / "old", tmp_path / str(count)) / name

        def job(out=out):
            return tokenmill.embed(inputs, BERT, out, shard_rows=3, overwrite=overwrite)

        if not stopped(monkeypatch, job, steps, count):
            break
        found = rows_of(out)
        assert set(found) <= set(OLD) or set(found) <= set(right)
        if read_status(out)["state"] == "done":
            assert found in (OLD, right)
        summary = job()
        assert rows_of(out) == right
        if found not in (OLD, right):  # the new parts were all there before an old one went
            assert summary.shards_reused == summary.shards
        assert read_status(out)["state"] == "done"
    assert count > 10


def test_an_overwrite_that_fails_leaves_the_old_output(tmp_path):
    old = tokenmill.embed(OLD, BERT, tmp_path).table
    with pytest.raises(JobError):
        tokenmill.embed(["owl " * 200], BERT, tmp_path, long="error", overwrite=True)
    assert read(tmp_path) == old
    assert tokenmill.embed(OLD, BERT, tmp_path).shards_reused == 1
    tokenmill.embed(NEW, BERT, tmp_path, overwrite=True)
    assert rows_of(tmp_path) == NEW


@pytest.mark.parametrize("mended", [NEW, []])
def test_a_bad_addition_leaves_the_job_finished_and_can_be_mended_or_removed(tmp_path, mended):
    out = tmp_path / "out"

    def job():
        return tokenmill.embed(str(tmp_path / "*.txt"), BERT, out, long="error", max_errors=0)

    write_lines(tmp_path / "a.txt", OLD)
    old = job().table
    bad = write_lines(tmp_path / "b.txt", ["owl " * 200])
    with pytest.raises(JobError, match=r"b\.txt"):
        job()
    assert read(out) == old
    assert (out / "_SUCCESS").exists()
    bad.unlink()
    if mended:
        write_lines(bad, mended)
    assert job().shards_reused == 1
    assert rows_of(out) == OLD + mended
    assert "pending" not in read_status(out)


def test_a_stopped_addition_resumes_with_its_own_plan(tmp_path, monkeypatch):
    inputs = [write_lines(tmp_path / "a.txt", OLD), write_lines(tmp_path / "b.txt", NEW)]
    out = tmp_path / "out"
    tokenmill.embed(inputs[0], BERT, out)
    steps = [(Store, "commit_part")]
    assert stopped(monkeypatch, lambda: tokenmill.embed(inputs, BERT, out, shard_rows=2), steps, 3)
    assert tokenmill.embed(inputs, BERT, out).shards_reused == 3
    assert rows_of(out) == OLD + NEW


@pytest.mark.parametrize("name", ["_staging/notes.txt", "_staging", "_owner", "_writing-tips.md"])
def test_the_users_file_with_a_name_like_a_jobs_stays(tmp_path, name):
    theirs = tmp_path / name
    theirs.parent.mkdir(exist_ok=True)
    theirs.write_text("theirs")
    with pytest.raises(RequestError, match="holds other files"):
        tokenmill.embed(OLD, BERT, tmp_path, overwrite=True)
    assert theirs.read_text() == "theirs"


def test_the_users_files_inside_a_job_stay(tmp_path):
    tokenmill.embed(OLD, BERT, tmp_path)
    (tmp_path / "_staging").mkdir()
    theirs = [write_lines(tmp_path / name, ["a"]) for name in ("_staging/a.json", "_writing-tips")]
    tokenmill.embed(NEW, BERT, tmp_path, overwrite=True)
    assert all(path.exists() for path in theirs)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("when", ["stopped", "running", "finished"])
def test_a_foreign_file_at_a_jobs_name_is_not_replaced(tmp_path, monkeypatch, when, overwrite):
    out = tmp_path / "v.npy"
    theirs = np.ones((len(OLD), 32), np.float32)

    def job():
        return tokenmill.embed(OLD, BERT, out, overwrite=overwrite)

    if when == "running":
        monkeypatch.setattr(Store, "check_owner", lambda *_: np.save(out, theirs))
    else:
        stopped(monkeypatch, job, [(Store, "commit_part")], 1 if when == "stopped" else 0)
        np.save(out, theirs)
    with pytest.raises(RequestError, match="not an earlier job's"):
        job()
    assert (np.load(out) == theirs).all()


def test_a_report_replaces_only_an_earlier_report(tmp_path):
    page = tmp_path / "p.html"
    page.write_text("<!doctype html><title>Mine</title>")
    with pytest.raises(RequestError, match="not an earlier report"):
        tokenmill.perplexity(OLD, LLAMA, report=page)
    assert "Mine" in page.read_text()
    page.unlink()
    for rows in (["the first"], ["the second"]):
        tokenmill.perplexity(rows, LLAMA, report=page)
    (tmp_path / "p.txt").symlink_to(page)
    with pytest.raises(RequestError, match="names the input"):
        tokenmill.perplexity(tmp_path / "p.txt", LLAMA, report=page)


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl.gz", "x.JSON", "x.arrow", "x.npz", "x.tsv"])
def test_a_name_of_another_format_is_refused_unless_it_is_a_jobs_folder(tmp_path, name):
    with pytest.raises(RequestError, match=r"\.parquet, \.jsonl or \.npy"):
        tokenmill.embed(OLD, BERT, tmp_path / name)
    assert not list(tmp_path.iterdir())
    tokenmill.embed(OLD, BERT, tmp_path / "bge-v1.5")
    (tmp_path / "bge-v1.5").rename(tmp_path / name)
    assert tokenmill.embed(OLD, BERT, tmp_path / name).shards_reused == 1


def test_an_outputs_name_cannot_command_the_terminal(tmp_path, monkeypatch):
    stages = []
    begin = Progress.begin

    def recorded(self, stage, *arguments, **options):
        stages.append(stage)
        begin(self, stage, *arguments, **options)

    monkeypatch.setattr(Progress, "begin", recorded)
    tokenmill.embed(OLD, BERT, tmp_path / "\x1b[2J\udcff.npy")
    assert "Writing \\x1b[2J\\udcff.npy" in stages
