"""Shares start in any order, at any time, or twice, and the last to end finishes the output."""

import random
import subprocess

import pytest
from support import BERT, COMMAND, parts_of, read, texts, write_rows

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.io.output.manifest import Manifest
from tokenmill.io.source.units import ShardSize, Span, Unit
from tokenmill.scheduler.shares import Share

ROWS = texts(120)


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "2")


@pytest.fixture(params=["one unit", "a unit each"])
def corpus(tmp_path, request):
    if request.param == "a unit each":
        request.getfixturevalue("a_unit_for_each_file")
    for number in range(4):
        write_rows(tmp_path / f"corpus/{number}.jsonl.gz", ROWS[30 * number : 30 * number + 30])
    return tmp_path / "corpus"


def share(corpus, out, index, count=3, **options):
    return tokenmill.embed(corpus, BERT, out, array=f"{index}/{count}", shard_rows=5, **options)


@pytest.mark.parametrize("seed", range(20))
def test_each_shard_has_one_share_and_the_shares_are_even(seed):
    chance = random.Random(seed)
    shards = [int(10 ** chance.uniform(0, 3)) for _ in range(chance.choice([1, 3, 40]))]
    count = chance.choice([1, 2, 7, 64])
    units = [Unit("", (Span("", 1000 * n, ""),), ShardSize(1, 1, 1)) for n in shards]
    owned = []
    for index in range(count):
        own = Share(index, count, Manifest({}, [], 0, units=units))
        found = [(u, n) for u, last in enumerate(shards) for n in own.own_numbers(u, range(last))]
        assert abs(len(found) - sum(shards) / count) <= 5
        owned += found
    assert sorted(owned) == [(u, n) for u, last in enumerate(shards) for n in range(last)]


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_any_order_and_twice(tmp_path, corpus, computed, name):
    out = tmp_path / name
    for index, ended in ((2, 1), (0, 2), (2, 2)):
        summary = share(corpus, out, index)
        assert (summary.state, summary.shares_ended) == ("waiting", ended)
        assert not list(tmp_path.glob("*/_SUCCESS"))
    assert 60 < len(computed) < 100
    last = share(corpus, out, 1)
    again = share(corpus, out, 0)
    assert (last.rows, again.rows, again.rows_computed) == (120, 120, 0)
    assert sorted(computed) == sorted(ROWS)
    assert read(out) == tokenmill.embed(corpus, BERT).table
    assert not list(tmp_path.glob("*/_shares"))


def test_more_shares_than_shards(tmp_path):
    for index in range(4):
        assert not (tmp_path / "_SUCCESS").exists()
        summary = tokenmill.embed(["fig"], BERT, tmp_path, array=(index, 4))
    assert summary.table["text"].to_pylist() == ["fig"]


def test_a_plain_run_finishes_what_shares_began(tmp_path, corpus):
    begun = share(corpus, tmp_path / "out", 1)
    assert tokenmill.embed(corpus, BERT, tmp_path / "out").rows_computed == 120 - begun.rows


@pytest.mark.parametrize("option", ["refresh", "overwrite"])
def test_shares_change_a_finished_output_only_at_their_end(tmp_path, corpus, computed, option):
    out = tmp_path / "out"
    old = tokenmill.embed(corpus, BERT, out, shard_rows=5).table
    write_rows(corpus / "1.jsonl.gz", ["new", *ROWS[30:50]])
    computed.clear()
    for index in (1, 2, 0):
        assert read(out) == old
        share(corpus, out, index, **{option: True})
    assert len(computed) == (1 if option == "refresh" else 111)
    assert read(out) == tokenmill.embed(corpus, BERT).table


def test_after_a_bad_file_one_share_is_run_again(tmp_path, corpus):
    out = tmp_path / "out"
    path = corpus / "0.jsonl.gz"
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    for index in (0, 1, 2):
        try:
            share(corpus, out, index)
        except JobError as error:
            message = str(error)
    assert "0.jsonl.gz" in message
    path.write_bytes(whole)
    share(corpus, out, 0)
    assert read(out) == tokenmill.embed(corpus, BERT).table


def test_shares_that_run_at_once(tmp_path):
    corpus = write_rows(tmp_path / "a.jsonl.gz", ROWS)
    arguments = [*COMMAND, "embed", corpus, "-m", BERT, "-o", tmp_path / "out", "--shard-rows", "3"]
    running = [subprocess.Popen([*arguments, "--array", f"{i}/3"]) for i in (0, 1, 1, 2)]
    assert [process.wait(120) for process in running] == [0] * 4
    assert (tmp_path / "out/_SUCCESS").exists()
    assert read(tmp_path / "out") == tokenmill.embed(corpus, BERT).table
    assert len(parts_of(tmp_path / "out")) == 40


@pytest.mark.parametrize(
    "options", [{"array": "3/3"}, {"array": "1"}, {"array": "-1/2"}, {"array": "0/2", "workers": 2}]
)
def test_a_wrong_share_is_refused(tmp_path, options):
    with pytest.raises(RequestError, match="--array"):
        tokenmill.embed(ROWS, BERT, tmp_path, **options)


def test_shares_of_an_earlier_plan_do_not_leave_much_to_one(
    tmp_path, monkeypatch, a_unit_for_each_file
):
    monkeypatch.setattr("tokenmill.scheduler.array._SECONDS_LEFT_TO_ONE_SHARE", 0)
    corpus = write_rows(tmp_path / "corpus/0.jsonl", ROWS[:10]).parent
    out = tmp_path / "out"
    for index in (1, 2):
        share(corpus, out, index)
    write_rows(corpus / "1.jsonl", ROWS)
    summaries = [share(corpus, out, index) for index in range(3)]
    assert (summaries[0].state, summaries[0].shares_ended) == ("waiting", 1)
    assert read(out) == tokenmill.embed(corpus, BERT).table


def test_shares_mend_a_missing_part(tmp_path, corpus):
    out = tmp_path / "out"
    table = tokenmill.embed(corpus, BERT, out, shard_rows=5).table
    (out / "part-0000000009.parquet").unlink()
    assert sum(share(corpus, out, index).rows_computed for index in range(3)) == 5
    assert (read(out), (out / "_SUCCESS").exists()) == (table, True)
