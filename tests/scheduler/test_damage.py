"""Damage to anything that a job has stored is found, and a rerun mends it."""

import gzip
import io
import os
import random
import time

import numpy as np
import pytest
from stops import stop_at
from support import BERT, LLAMA, read, texts, write_lines

import tokenmill
from tokenmill import JobError
from tokenmill.io.checksum import is_sealed
from tokenmill.io.output.store import Store
from tokenmill.io.source import stream
from tokenmill.scheduler import finish
from tokenmill.scheduler.status import read_status

ROWS = texts(120)
DAMAGES = {
    "zeros": lambda data: data[:300] + bytes(len(data[300:4396])) + data[4396:],
    "zeros at the start": lambda data: bytes(len(data[:4096])) + data[4096:],
    "footer": lambda data: data[:-900] + b"\xff" * 800 + data[-100:],
    "cut": lambda data: data[:100],
    "empty": lambda data: b"",
    "gone": None,
}


def damage(path, how):
    if how == "gone":
        path.unlink()
    else:
        path.write_bytes(DAMAGES[how](path.read_bytes()))


def test_any_changed_bit_of_a_part_is_seen(tmp_path):
    tokenmill.embed(ROWS[:3], BERT, tmp_path)
    data = (tmp_path / "part-0000000000.parquet").read_bytes()
    assert is_sealed(io.BytesIO(data))
    chance = random.Random(0)
    for place in range(len(data)):
        changed = bytearray(data)
        changed[place] ^= 1 << chance.randrange(8)
        assert not is_sealed(io.BytesIO(changed))
        assert not is_sealed(io.BytesIO(data[:place]))


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_part_is_not_done_and_is_computed_again(tmp_path, how):
    right = tokenmill.embed(ROWS, BERT, tmp_path, shard_rows=40).table
    damage(tmp_path / "part-0000000001.parquet", how)
    status = read_status(tmp_path)
    assert (status["state"], status["shards_done"]) == ("damaged", 2)
    assert tokenmill.embed(ROWS, BERT, tmp_path).shards_reused == 2
    assert read(tmp_path) == right
    assert read_status(tmp_path)["state"] == "done"


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("name", ["v.npy", "v.parquet", "v.jsonl"])
def test_a_damaged_single_file_is_written_again_and_not_thrown_away(tmp_path, name, how):
    out = tmp_path / name
    tokenmill.embed(ROWS, BERT, out)
    right = out.read_bytes()
    damage(out, how)
    damaged = [out.read_bytes()] if out.exists() else []
    assert read_status(out)["state"] == "damaged"
    assert tokenmill.embed(ROWS, BERT, out).shards_reused == 0
    assert out.read_bytes() == right
    assert read_status(out)["state"] == "done"
    assert [path.read_bytes() for path in tmp_path.glob("*/_changed-*")] == damaged


@pytest.mark.parametrize("name", ["out", "out.npy"])
def test_a_cut_summary_is_written_again_without_computing(tmp_path, name):
    first = tokenmill.embed(ROWS, BERT, tmp_path / name)
    damage(next(tmp_path.glob("*/_summary.json")), "cut")
    assert read_status(tmp_path / name)["state"] == "damaged"
    assert tokenmill.embed(ROWS, BERT, tmp_path / name).shards_reused == first.shards
    assert read_status(tmp_path / name)["tokens"] == first.tokens


@pytest.mark.parametrize("how", ["zeros", "gone"])
@pytest.mark.parametrize("pattern", ["*.shard", "*.npy"])
def test_what_was_staged_and_is_lost_is_staged_again(tmp_path, monkeypatch, pattern, how):
    source = tmp_path / "a.txt.gz"
    source.write_bytes(gzip.compress(" ".join(ROWS[:30]).encode()))

    def job(out=tmp_path / "out"):
        return tokenmill.perplexity(source, LLAMA, out, context=32, shard_rows=1)

    stop_at(monkeypatch, Store, "commit_part", job)
    staged = list((tmp_path / "out/_staging").glob(pattern))
    assert staged
    for path in staged:
        damage(path, how)
    assert job().nll == job(None).nll
    assert not (tmp_path / "out/_staging").exists()


@pytest.mark.parametrize("time_is_put_back", [False, True])
def test_an_input_that_is_rewritten_as_it_is_read(tmp_path, monkeypatch, time_is_put_back):
    source = write_lines(tmp_path / "a.txt", ["old"] * 3)
    before = source.stat()
    read_pieces = stream.read_pieces

    def rewrite(rows):
        write_lines(source, rows)
        if time_is_put_back:
            os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))

    def rewritten_first(*arguments):
        time.sleep(0.02)  # a file system's clock is coarse
        rewrite(["old", "new", "new"])
        return read_pieces(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(stream, "read_pieces", rewritten_first)
        with pytest.raises(JobError, match="changed"):
            tokenmill.embed(source, BERT, tmp_path / "out", limit=3)
    rewrite(["old"] * 3)
    table = tokenmill.embed(source, BERT, tmp_path / "out", limit=3).table
    assert table["text"].to_pylist() == ["old"] * 3


@pytest.mark.parametrize(("step", "how"), [("add_up", "zeros"), ("assemble", "gone")])
def test_a_single_file_is_never_made_of_damaged_parts(tmp_path, monkeypatch, step, how):
    out = tmp_path / "v.npy"
    real = getattr(finish, step)

    def damaged_first(*arguments, **options):
        damage(tmp_path / "v.npy.tokenmill/part-0000000001.parquet", how)
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(finish, step, damaged_first)
        with pytest.raises(JobError, match="same command"):
            tokenmill.embed(ROWS, BERT, out, shard_rows=40)
    assert not out.exists()
    assert tokenmill.embed(ROWS, BERT, out).shards_reused == 2
    assert (np.load(out) == tokenmill.load(BERT).embed(ROWS)).all()
