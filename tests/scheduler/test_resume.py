"""Nothing that a job finished is lost, doubled or mixed."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest
from support import (
    BERT,
    LLAMA,
    TINY,
    cli,
    cli_json,
    cosines,
    read,
    texts,
    vectors,
    write_lines,
)

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.io.location import Location
from tokenmill.io.output.store import Store
from tokenmill.options import flag
from tokenmill.tasks.embed.task import EmbedTask


@pytest.fixture
def corpus(tmp_path):
    return write_lines(tmp_path / "b.txt", texts(60))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def stamps(out):
    return {path.name: path.stat().st_mtime_ns for path in out.glob("part-*")}


def test_only_missing_and_damaged_parts_are_redone(corpus, out):
    first = tokenmill.perplexity(corpus, LLAMA, out, text_unit="line", shard_rows=5)
    table, before = read(out), stamps(out)
    (out / "part-0000000003.parquet").unlink()
    (out / "part-0000000007.parquet").write_bytes(b"PAR1 cut short")
    shutil.copy(out / "part-0000000000.parquet", out / "part-0000000001.parquet")
    again = tokenmill.perplexity(corpus, LLAMA, out, text_unit="line")
    assert (read(out), again.shards_reused, again.nll) == (table, 9, first.nll)
    assert sum(stamps(out)[name] == stamp for name, stamp in before.items()) == 9


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": TINY / "xlm-roberta"}, "--model was"),
        ({"prompt": "q: "}, "--prompt was '', not 'q: '"),
        ({"pooling": "cls"}, "--pooling was 'mean'"),
        ({"precision": "exact"}, "--precision was 'auto'"),
        ({"keep": []}, "keeps all columns, not no column"),
        ({"limit": 5}, "--limit"),
    ],
)
def test_another_job_is_refused_by_what_changed(corpus, out, change, named):
    tokenmill.embed(corpus, BERT, out)
    before, options = stamps(out), {"model": BERT, "output": out} | change
    with pytest.raises(RequestError, match=named):
        tokenmill.embed(corpus, **options)
    assert stamps(out) == before
    (out / "notes.md").write_text("mine")
    assert tokenmill.embed(corpus, overwrite=True, **options).shards_reused == 0
    assert (out / "notes.md").read_text() == "mine"


def test_a_part_records_its_settings_and_its_arithmetic(corpus, out):
    tokenmill.embed(corpus, BERT, out)
    receipt = json.loads(pq.read_metadata(out / "part-0000000000.parquet").metadata[b"tokenmill"])
    assert (len(receipt["settings"]["model"][0]), receipt["settings"]["pooling"]) == (64, "mean")
    assert receipt["arithmetic_version"] == ARITHMETIC_VERSION


def test_queries_can_be_embedded_for_an_output_of_older_arithmetic(corpus, out):
    tokenmill.embed(corpus, BERT, out, prompt="search: ")
    manifest = json.loads((out / "_manifest.json").read_text())
    manifest["arithmetic_version"] = 1
    del manifest["models"][0]["arithmetic"]["narrowed"]
    (out / "_manifest.json").write_text(json.dumps(manifest))
    table = read(out)
    found = tokenmill.load(out).embed(table["text"].to_pylist())
    assert cosines(found, vectors(table)).min() > 0.998

    manifest["arithmetic_version"] = 99
    (out / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(RequestError, match="upgrade"):
        tokenmill.load(out)


def test_a_resume_keeps_the_precision_that_auto_chose(corpus, out, monkeypatch):
    chosen, table = tokenmill.embed(corpus, BERT, out).precision, read(out)
    (out / "part-0000000000.parquet").unlink()
    monkeypatch.setattr("tokenmill.core.precision.ladder.choose_arithmetic", None)
    assert (tokenmill.embed(corpus, BERT, out).precision, read(out)) == (chosen, table)


def test_an_edited_input_is_refused_and_a_fresh_copy_is_not(corpus, out):
    tokenmill.embed(corpus, BERT, out)
    os.utime(corpus, (1, 1))
    assert tokenmill.embed(corpus, BERT, out).shards_reused == 1
    corpus.write_bytes(corpus.read_bytes().replace(b"\n30 ", b"\n03 "))
    with pytest.raises(RequestError, match=r"b\.txt has been edited"):
        tokenmill.embed(corpus, BERT, out)


def test_added_files_follow_the_existing_parts(tmp_path, corpus, out):
    tokenmill.embed(str(tmp_path / "*.txt"), BERT, out, shard_rows=25)
    before = stamps(out)
    write_lines(tmp_path / "a.txt", ["added"])
    summary = tokenmill.embed(str(tmp_path / "*.txt"), BERT, out)
    assert (summary.shards, summary.shards_reused) == (4, 3)
    assert read(out)["text"].to_pylist() == [*texts(60), "added"]
    assert before.items() <= stamps(out).items()
    with pytest.raises(RequestError, match=r"a\.txt is missing"):
        tokenmill.embed(corpus, BERT, out)


def test_a_joined_job_resumes_and_cannot_be_extended(tmp_path, corpus, out):
    options = {"protocol": "hf", "context": 64, "shard_rows": 4}
    first = tokenmill.perplexity(corpus, LLAMA, out, **options)
    (out / "part-0000000001.parquet").unlink()
    again = tokenmill.perplexity(corpus, LLAMA, out, **options)
    assert (again.nll, again.shards_reused) == (first.nll, first.shards - 1)
    with pytest.raises(RequestError, match="joins its corpus"):
        tokenmill.perplexity(
            [corpus, write_lines(tmp_path / "c.txt", ["more"])], LLAMA, out, **options
        )


@pytest.mark.parametrize(
    "name", ["out/part-0000000000.parquet", "out/thesis.docx", "out.parquet", "out"]
)
def test_other_peoples_files_are_never_overwritten(tmp_path, corpus, name):
    (theirs := tmp_path / name).parent.mkdir(exist_ok=True)
    theirs.write_text("theirs")
    with pytest.raises(RequestError):
        tokenmill.embed(corpus, BERT, tmp_path / name.split("/")[0], overwrite=True)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {corpus, theirs}
    assert theirs.read_text() == "theirs"


def test_a_second_driver_is_kept_out(corpus, out):
    tokenmill.embed(corpus, BERT, out)
    (out / "_SUCCESS").unlink()
    with Store(Location.parse(out)).locked():
        done = cli("embed", corpus, "-m", BERT, "-o", out, "--overwrite")
        assert (done.returncode, "Another job" in done.stderr) == (2, True)
        assert cli_json("status", out)["state"] == "running"


def test_a_full_disk_stops_cleanly_and_the_job_resumes(corpus, out, monkeypatch):
    fsync = os.fsync

    def full(file):
        if len(stamps(out)) == 3 and list(out.glob("_writing*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(file)

    with monkeypatch.context() as patch, pytest.raises(JobError, match=r"No space.*resume"):  # noqa: PT012
        patch.setattr(os, "fsync", full)
        tokenmill.embed(corpus, BERT, out, shard_rows=10)
    assert (len(read(out)), list(out.glob("_writing*"))) == (30, [])
    status = cli_json("status", out)
    assert (status["state"], status["rows"], status["rows_total"], status["shards_done"]) == (
        "stopped",
        30,
        60,
        3,
    )
    assert tokenmill.embed(corpus, BERT, out).shards_reused == 3
    assert read(out) == tokenmill.embed(corpus, BERT).table
    assert cli_json("status", out)["state"] == "done"


def test_a_bug_stops_the_job_and_a_row_that_exhausts_memory_does_not(corpus, out, monkeypatch):
    embed = EmbedTask.prepare
    raised = ZeroDivisionError

    def fails_on_one_row(self, batch):
        if texts(60)[17] in batch.values:
            raise raised
        return embed(self, batch)

    monkeypatch.setattr(EmbedTask, "prepare", fails_on_one_row)
    with pytest.raises(ZeroDivisionError):
        tokenmill.embed(corpus, BERT, out, shard_rows=10)
    assert read(out)["_error"].to_pylist() == [None] * 10
    raised = MemoryError
    errors = tokenmill.embed(corpus, BERT, out).table["_error"].to_pylist()
    assert [i for i, error in enumerate(errors) if error] == [17]
    assert "out of memory" in errors[17]


def test_a_passing_error_in_writing_is_retried_after_a_pause(corpus, out, monkeypatch):
    fsync = os.fsync
    failures = []

    def failing_for_a_while(file):
        if len(stamps(out)) == 1 and (not failures or time.monotonic() < failures[0] + 0.5):
            failures.append(time.monotonic())
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(file)

    monkeypatch.setattr(os, "fsync", failing_for_a_while)
    assert tokenmill.embed(corpus, BERT, out, shard_rows=20).table["text"].to_pylist() == texts(60)
    assert 1 < len(failures) < 12


def test_storage_that_goes_on_failing_stops_the_job(corpus, out, monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "0.1")
    monkeypatch.setattr(Store, "commit_part", failing)
    with pytest.raises(JobError, match=r"Input/output error.*resume"):
        tokenmill.embed(corpus, BERT, out)


@pytest.mark.parametrize("name", ["out", "out.npy"])
def test_options_of_a_rerun_take_effect_or_are_refused(tmp_path, name):
    rows = [None, "fig", "owl " * 200, "elk"]
    options = {"model": BERT, "output": tmp_path / name, "long": "error"}
    if name == "out.npy":
        options["fill"] = float("nan")
    tokenmill.embed(rows, shard_rows=1, query_prompt="find: ", **options)
    store = Store(Location.parse(tmp_path / name))
    for change in ({"shard_rows": 2}, {"limit": 2}, {"fill": 1}, {"address": "a", "workers": 0}):
        with pytest.raises(RequestError, match=flag(next(iter(change)))):
            tokenmill.embed(rows, **options | change)
    with pytest.raises(JobError, match="1 rows failed, more than the 0"):
        tokenmill.embed(rows, max_errors=0, **options)
    assert store.succeeded()
    again = tokenmill.embed(rows, shard_rows=1, **options)
    assert (again.shards_reused, again.column) == (4, "text")
    assert store.read_manifest().query_prompt == "find: "
    assert tokenmill.embed(rows, query_prompt="", **options).shards_reused == 4
    assert store.read_manifest().query_prompt == ""


@pytest.mark.parametrize("shard_rows", [1, 3])
def test_the_limit_on_errors_blames_no_null_row(shard_rows):
    rows = [None, "fig", "owl " * 200]
    with pytest.raises(JobError, match="row 2 of the input"):
        tokenmill.embed(rows, BERT, long="error", max_errors=0, shard_rows=shard_rows)


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        ("pq.ParquetWriter.__init__", 2),
        ("pq.ParquetWriter.close", 2),
        ("Path.replace", 2),
        ("Tally.add", 3),
    ],
)
def test_a_kill_before_during_or_after_a_write(corpus, out, step, kept):
    script = f"""
import glob, os, tokenmill, pyarrow.parquet as pq
from pathlib import Path
from tokenmill.scheduler.inventory import Tally
original = {step}
def killing(*arguments, **options):
    if len(glob.glob({str(out / "part*")!r})) == {kept}:
        os._exit(9)
    return original(*arguments, **options)
{step} = killing
tokenmill.embed({str(corpus)!r}, {BERT!r}, {str(out)!r}, shard_rows=5)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert len(read(out)) == 5 * kept
    assert tokenmill.embed(corpus, BERT, out).shards_reused == kept
    assert read(out) == tokenmill.embed(corpus, BERT).table
    assert not list(out.glob("_writing*"))


def test_a_trial_on_several_files_runs_again(tmp_path, corpus):
    inputs = [corpus, write_lines(tmp_path / "c.txt", ["more"])]
    for reused in (0, 1):
        assert tokenmill.embed(inputs, BERT, tmp_path / "v.npy", limit=9).shards_reused == reused
