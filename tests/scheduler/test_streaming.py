"""Computing starts at once, an input is read once, and it is copied only to be spread."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from stops import stopped
from support import BERT, LLAMA, cli_json, read, texts, write_rows

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.io.output.store import Store
from tokenmill.io.source import hashes
from tokenmill.io.source.names import common_root
from tokenmill.io.source.reading import Reading
from tokenmill.io.source.shards import Shard, cut_into_shards
from tokenmill.io.source.stream import Slice
from tokenmill.io.source.units import ShardSize, Sizing, Span
from tokenmill.scheduler import plan
from tokenmill.workers.reader import ShardReader

ROWS = texts(100)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr("tokenmill.io.source.formats.decoding.PIECE_ROWS", 10)


def test_a_file_is_read_once_never_copied_and_resumed_in_its_middle(
    tmp_path, monkeypatch, opened, computed
):
    path = write_rows(tmp_path / "a.jsonl.gz", ROWS)
    monkeypatch.setattr(ShardReader, "stage", None)

    def job():
        return tokenmill.embed(path, BERT, tmp_path / "out", shard_rows=7)

    assert stopped(monkeypatch, job, [(Store, "commit_part")], 6)
    assert job().table["text"].to_pylist() == ROWS
    assert (opened, computed) == (["a.jsonl.gz"] * 2, ROWS)


def test_one_file_is_spread_over_workers(tmp_path):
    rows = texts(600)
    path = write_rows(tmp_path / "a.jsonl.gz", rows)
    out = tmp_path / "out"
    summary = cli_json("embed", path, "-m", BERT, "-o", out, "--workers", 2, "--shard-rows", 5)
    assert (summary["workers"], summary["rows_computed"]) == (2, 600)
    assert read(out) == tokenmill.embed(path, BERT).table
    assert not (out / "_staging").exists()


def test_long_rows_are_staged_one_shard_at_a_time(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [" ".join(ROWS[row : row + 20]) for row in range(3)])
    out = tmp_path / "out"
    staged = []
    stage = ShardReader.stage

    def counted(*arguments):
        stage(*arguments)
        staged.append(len(list(out.glob("_staging/*.shard"))))

    monkeypatch.setattr(ShardReader, "stage", counted)
    table = tokenmill.perplexity(path, LLAMA, out, context=16, shard_rows=1).table
    assert staged == [1, 1, 1]
    assert table == tokenmill.perplexity(path, LLAMA, context=16).table


def test_a_huge_parquet_file_is_divided_by_its_footer(tmp_path, monkeypatch, opened):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": ROWS}), path, row_group_size=10)
    right = tokenmill.embed(path, BERT).table
    monkeypatch.setattr(plan, "_ROW_GROUPS_BYTES", path.stat().st_size // 4)
    opened.clear()
    summary = tokenmill.embed(path, BERT, tmp_path / "out")
    assert (summary.shards, len(opened), summary.table) == (4, 4, right)


LATE = {
    "a column": ({"id": 1}, {"id": 2, "lang": "en"}),
    "a float": ({"id": 1}, {"id": 2.5}),
    "text": ({"id": 1}, {"id": "two"}),
    "a value": ({"id": None}, {"id": [1]}),
    "a field": ({"meta": {"a": 1}}, {"meta": {"b": "c"}}),
}


@pytest.mark.parametrize("what", LATE)
def test_what_comes_late_reaches_every_part_and_goes_again(tmp_path, monkeypatch, computed, what):
    early, late = LATE[what]
    rows = [{"text": text} | (late if row >= 90 else early) for row, text in enumerate(ROWS)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    out = tmp_path / "out"

    def job():
        return tokenmill.embed(path, BERT, out, shard_rows=20, refresh=True)

    assert stopped(monkeypatch, job, [(Store, "commit_part")], 8)  # among those written again
    assert not (out / "_SUCCESS").exists()
    table = job().table
    assert computed == ROWS
    assert len({pq.read_schema(part).remove_metadata() for part in out.glob("part-*")}) == 1
    assert table == tokenmill.embed(path, BERT).table

    write_rows(path, rows[:90])
    assert job().table == tokenmill.embed(path, BERT).table


def test_an_added_file_may_bring_a_column(tmp_path, computed):
    write_rows(tmp_path / "in/a.jsonl", ["fig"])
    tokenmill.embed(tmp_path / "in", BERT, tmp_path / "out")
    write_rows(tmp_path / "in/b.jsonl", [{"text": "owl", "id": 7}])
    table = tokenmill.embed(tmp_path / "in", BERT, tmp_path / "out").table
    assert (table["id"].to_pylist(), computed) == ([None, 7], ["fig", "owl"])


def test_a_kept_column_that_never_comes_costs_no_work(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(RequestError, match="'txet', which no row has"):
        tokenmill.embed(path, BERT, tmp_path / "out", keep="txet")
    summary = tokenmill.embed(path, BERT, tmp_path / "out", keep="text", refresh=True)
    assert (summary.rows_computed, summary.table["text"].to_pylist()) == (0, ROWS)


@pytest.mark.parametrize(("failing", "stops"), [(range(25), False), (range(3000), True)])
def test_failed_rows_stop_a_job_early_only_if_they_must_be_too_many(
    tmp_path, computed, failing, stops
):
    rows = [f"{row} owl " * (20 if row in failing else 1) for row in range(3000)]
    path = write_rows(tmp_path / "a.jsonl", rows)
    if stops:
        with pytest.raises(JobError, match="rows failed"):
            tokenmill.embed(path, BERT, shard_rows=50, long="error")
    else:
        assert tokenmill.embed(path, BERT, shard_rows=50, long="error").failed_rows == 25
    assert (len(computed) < 1500) == stops


@pytest.mark.parametrize("seed", range(10))
def test_shards_hold_each_row_once_however_the_pieces_fall(seed):
    chance = random.Random(seed)
    table = pa.table({"text": ["x" * chance.randrange(200) for _ in range(300)]})
    size = ShardSize(chance.randint(1, 900), 1 << 30, chance.randint(1, 50))

    def cut(ends):
        bounds = zip([0, *ends], [*ends, 300], strict=True)
        pieces = [Slice(0, "a", start, table[start:stop], 0) for start, stop in bounds]
        return list(cut_into_shards(pieces, size, Reading("text"), Sizing(40, 40)))

    shards = cut(sorted(chance.choices(range(300), k=20)))
    assert [shard.end for shard in shards] == [shard.end for shard in cut([])]
    assert [shard.start for shard in shards[1:]] + [None] == [shard.end for shard in shards]
    staged = [Shard.from_bytes(shard.as_bytes()) for shard in shards]
    assert pa.concat_tables(part.table for shard in staged for part in shard.slices) == table


def test_a_new_file_changes_only_the_pack_that_it_joins():
    spans = [Span(f"docs/{number}.md", 4000, "") for number in range(2000)]
    before = set(map(tuple, plan._packs(spans, 50_000)))
    spans.insert(900, Span("docs/new.md", 4000, ""))
    assert 30 < len(before) < 80
    assert len(before - set(map(tuple, plan._packs(spans, 50_000)))) <= 1


def test_a_rows_hash_is_the_one_that_outputs_have_stored():
    """The first half of BLAKE2s, whose value for "abc" is in RFC 7693."""
    values = ["abc", "", None, "é"]
    of_texts = hashes.hash_texts(pa.array(values, pa.large_string()))
    assert of_texts[0].tobytes().hex() == "508c5e8c327c14e2e1a72ba34eeb452f"
    assert (of_texts == hashes.hash_values(values)).all()
    others = hashes.hash_values(["[1]", [1], "None"])
    pairs = [hashes.hash_pairs(others, others[::-1]), hashes.hash_pairs(others[:1], others[:1])]
    assert len(np.unique(np.concatenate([of_texts, others, *pairs]))) == 11


@pytest.mark.parametrize(
    ("folders", "root"),
    [
        (["/a/b", "/a/bc"], "/a"),
        (["/a", "/b"], "/"),
        (["s3://x/a/b", "s3://x/a"], "s3://x/a"),
        (["s3://x", "s3://x/a"], "s3://x/"),
        (["s3://x/a", "s3://y/a"], ""),
        (["s3://x/a", "/a"], ""),
    ],
)
def test_the_root_of_names(folders, root):
    assert common_root(folders) == root
