"""Embedding options, output formats, and the Python API."""

import json
import pickle

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import (
    BERT,
    LLAMA,
    SAMPLE,
    TINY,
    cli_json,
    read,
    texts,
    vectors,
    write_lines,
)

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.tasks.embed.task import EmbedTask

LONG = " ".join(SAMPLE[:10]) + " 明天下午可能会下雨，出门记得带伞。ok👩🏽‍🚀ok 😂😂😂 " + SAMPLE[11]


@pytest.mark.parametrize("precision", ["exact", "high", "fast"])
@pytest.mark.parametrize("name", ["bert", "gpt-oss", "phi3"])
def test_bits_do_not_depend_on_the_batch_or_the_threads(monkeypatch, name, precision):
    monkeypatch.setattr("tokenmill.core.backends.cpu.team.WORTH_SPLITTING", 1)
    options = {"precision": precision, "pooling": "mean"}
    one, three = (tokenmill.load(TINY / name, threads=n, **options) for n in (1, 3))
    alone = one.embed("owl")
    for company in ([], ["elk"], [LONG], texts(300)):
        np.testing.assert_array_equal(one.embed([*company, "owl"])[-1], alone)
        np.testing.assert_array_equal(three.embed(["owl", *company])[0], alone)
    np.testing.assert_array_equal(
        vectors(tokenmill.embed(["elk", "owl"], TINY / name, **options).table)[1], alone
    )
    if name != "bert":
        assert one.perplexity(LONG) == three.perplexity(LONG)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "gemma-embedding"])
@pytest.mark.parametrize("overlap", [0, 5])
def test_chunks_cover_every_token_and_their_spans_hold_their_text(name, overlap):
    model = tokenmill.load(TINY / name, precision="high")
    options = {"long": "chunk", "max_tokens": 24, "overlap": overlap, "precision": "high"}
    first, *chunks = tokenmill.embed(
        {"text": ["fig", LONG], "id": [1, 2]}, TINY / name, **options
    ).table.to_pylist()
    assert (first["text"], first["chunk"], first["chunk_start"], first["chunk_end"]) == (
        "fig",
        0,
        0,
        3,
    )
    assert [(c["chunk"], c["id"], c["_row"], c["truncated"]) for c in chunks] == [
        (i, 2, 1, False) for i in range(len(chunks))
    ]
    assert all(
        c["text"] == LONG[c["chunk_start"] : c["chunk_end"]] and c["n_tokens"] <= 24 for c in chunks
    )
    spare = sum(c["n_tokens"] - 2 for c in chunks) - len(model.tokenize(LONG, special=False))
    if overlap:
        assert spare >= overlap * (len(chunks) - 1)
    else:
        assert (spare, "".join(c["text"] for c in chunks)) == (0, LONG)
    # The first chunks are English, so they are cut between words and stand on their own.
    np.testing.assert_array_equal(
        model.embed([c["text"] for c in chunks[:4]]),
        np.float32([c["embedding"] for c in chunks[:4]]),
    )


def test_every_chunk_gets_the_prompt_and_the_average_weighs_tokens():
    options = {"prompt_name": "query", "precision": "high"}
    chunks = tokenmill.embed([SAMPLE[4] * 2], BERT, long="chunk", **options).table
    np.testing.assert_array_equal(
        tokenmill.load(BERT, **options).embed(chunks["text"]), vectors(chunks)
    )
    average = tokenmill.embed([SAMPLE[4] * 2], BERT, long="average", **options).table
    right = np.array(chunks["n_tokens"].to_pylist()) @ vectors(chunks)
    np.testing.assert_allclose(vectors(average)[0], right / np.linalg.norm(right), atol=1e-6)


def test_truncation_is_counted_or_refused():
    summary = tokenmill.embed(["fig", " ".join(["fig"] * 60)], BERT)
    assert (summary.truncated_rows, summary.dropped_share) == (1, pytest.approx(30 / 65))
    assert "1 rows were truncated" in str(summary)
    assert (
        "more than 32 tokens"
        in tokenmill.embed(["fig", LONG], BERT, long="error").table["_error"][1].as_py()
    )


def test_a_template_joins_columns():
    data = {"title": ["Owls", None], "Body": ["hunt {at} night", "elk"], "n": [1, 2]}
    table = tokenmill.embed(data, BERT, template="{title}: {body} {{{n}}}").table
    np.testing.assert_array_equal(
        vectors(table), tokenmill.load(BERT).embed(["Owls: hunt {at} night {1}", ": elk {2}"])
    )
    with pytest.raises(RequestError, match=r"no column 'title\.__class__'"):
        tokenmill.embed(data, BERT, template="{title.__class__}")


def test_smaller_vectors():
    rows, right = SAMPLE[:5], tokenmill.load(BERT).embed(SAMPLE[:5])
    half, small = (tokenmill.embed(rows, BERT, dtype=dtype).table for dtype in ("float16", "int8"))
    assert half["embedding"].type == pa.list_(pa.float16())
    np.testing.assert_array_equal(vectors(half), right.astype(np.float16))
    scales = np.float32(small["embedding_scale"].to_pylist())[:, None]
    assert (np.abs(vectors(small)).max(axis=1) == 127).all()
    assert (np.abs(vectors(small) * scales - right) <= scales * 0.5001).all()
    assert (
        tokenmill.embed(rows[:1], BERT, dtype="int8").table["embedding"][0] == small["embedding"][0]
    )


def test_per_token_vectors():
    table = tokenmill.embed(
        ["fig", None, SAMPLE[1]], BERT, pooling="none", normalize=False, precision="exact"
    ).table
    tokens = table["embedding"].to_pylist()
    assert [row and len(row) for row in tokens] == table["n_tokens"].to_pylist()
    np.testing.assert_allclose(
        np.mean(tokens[2], axis=0),
        tokenmill.load(BERT, normalize=False, precision="exact").embed(SAMPLE[1]),
        atol=1e-5,
    )


@pytest.mark.parametrize("long", ["truncate", "chunk"])
def test_repeated_texts_are_computed_once(monkeypatch, long):
    distinct, computed, embed = [*texts(50), None, LONG], [], EmbedTask.prepare
    rows = [distinct[i] for i in np.random.default_rng(0).integers(0, 52, 9000)]
    monkeypatch.setattr(
        EmbedTask,
        "prepare",
        lambda self, batch: (computed.extend(batch.values), embed(self, batch))[1],
    )
    table = tokenmill.embed(rows, BERT, shard_rows=9000, long=long).table
    assert [computed.count(text) for text in distinct] == [1] * 52
    once = tokenmill.embed(distinct, BERT, long=long).table.to_pylist()
    right = [
        (i, r["embedding"])
        for i, row in enumerate(rows)
        for r in once
        if r["_row"] == distinct.index(row)
    ]
    assert (
        list(zip(table["_row"].to_pylist(), table["embedding"].to_pylist(), strict=True)) == right
    )


def test_single_files(tmp_path):
    rows = [*texts(30), None, "雪"]
    right = tokenmill.embed(rows, BERT).table
    for _ in range(2):  # the second run finds it finished
        summary = tokenmill.embed(rows, BERT, tmp_path / "v.parquet", shard_rows=7)
        assert read(tmp_path / "v.parquet") == summary.table == right
    assert summary.shards_reused == 5
    assert not list((tmp_path / "v.parquet.tokenmill").glob("part*"))
    tokenmill.embed(rows, BERT, tmp_path / "v.jsonl", shard_rows=7)
    lines = (tmp_path / "v.jsonl").read_text("utf-8").splitlines()
    assert pa.Table.from_pylist([json.loads(line) for line in lines], right.schema) == right

    with pytest.raises(JobError, match=r"Row 30.*--fill"):
        tokenmill.embed(rows, BERT, tmp_path / "v.npy", shard_rows=7)
    assert not (tmp_path / "v.npy").exists()
    assert tokenmill.embed(rows, BERT, tmp_path / "v.npy", fill=0).shards_reused == 5
    np.testing.assert_array_equal(
        np.load(tmp_path / "v.npy"),
        np.insert(vectors(right.filter(right["_error"].is_null())), 30, 0, axis=0),
    )
    with pytest.raises(RequestError, match="one vector for each row"):
        tokenmill.embed(rows, BERT, tmp_path / "c.npy", long="chunk")


@pytest.mark.parametrize("rows", [["a", None, "b", None, None, None, "c"], []])
def test_other_engines_read_the_output(tmp_path, rows):
    pq.write_table(pa.table({"text": pa.array(rows, pa.string())}), tmp_path / "in.parquet")
    tokenmill.embed(tmp_path / "in.parquet", BERT, tmp_path / "out", shard_rows=3)
    parts, present = str(tmp_path / "out/*.parquet"), [row is not None for row in rows]
    assert (
        len({pq.read_schema(part).remove_metadata() for part in (tmp_path / "out").glob("part*")})
        == 1
    )
    assert read(tmp_path / "out")["embedding"].is_valid().to_pylist() == present
    assert pl.read_parquet(parts)["embedding"].is_not_null().to_list() == present
    assert [
        row[0]
        for row in duckdb.execute(
            "select embedding is not null from read_parquet(?)", [parts]
        ).fetchall()
    ] == present


def test_limit_and_dry_run(tmp_path):
    corpus = write_lines(tmp_path / "a.txt", rows := texts(3000))
    estimate = cli_json("embed", corpus, "-m", BERT, "-o", tmp_path / "out", "--dry-run")
    assert not (tmp_path / "out").exists()
    real = tokenmill.embed(corpus, BERT, tmp_path / "out")
    assert estimate["rows"] == 3000
    assert estimate["tokens"] == pytest.approx(real.tokens, rel=0.05)
    assert estimate["truncated_share"] == pytest.approx(real.truncated_rows / 3000, abs=0.06)
    assert estimate["output_bytes"] == pytest.approx(
        sum(p.stat().st_size for p in (tmp_path / "out").glob("part*")), rel=0.2
    )
    assert tokenmill.embed(corpus, BERT, limit=7).table["text"].to_pylist() == rows[:7]
    assert "Tokens" in str(
        tokenmill.perplexity(corpus, LLAMA, protocol="hf", chunks=3, dry_run=True)
    )


def test_python_objects():
    rows, model = SAMPLE[:4], tokenmill.load(BERT)
    columns = {"n": [1, 2, 3, 4], "body": rows}
    table = pa.table(columns)
    for data in (
        tuple(rows),
        np.array(rows),
        columns,
        table,
        table.to_pylist(),
        table["body"],
        pd.DataFrame(columns),
        pd.Series(rows),
        pl.DataFrame(columns),
        pl.Series(rows),
    ):
        np.testing.assert_array_equal(vectors(tokenmill.embed(data, BERT).table), model.embed(rows))
        np.testing.assert_array_equal(model.embed(data), model.embed(rows))
    assert model.embed([]).shape == (0, 32)
    with pytest.raises(RequestError, match="Row 1"):
        model.embed(["a", None])
    with pytest.raises(RequestError, match="did you mean pooling"):
        model.embed(["a"], poolin="cls")


def test_a_model_maps_batches_and_can_be_pickled():
    model = pickle.loads(pickle.dumps(tokenmill.load(BERT, dimensions=8)))
    batch = {"text": np.array(SAMPLE[:3], object), "n": np.arange(3)}
    right = tokenmill.load(BERT).embed(SAMPLE[:3], dimensions=8)
    for shaped in (batch, pa.table(batch), pd.DataFrame(batch)):
        np.testing.assert_array_equal(
            vectors(pa.table({"embedding": list(np.asarray(model(shaped)["embedding"]))})), right
        )


def test_load_rebuilds_a_jobs_settings(tmp_path, monkeypatch):
    options = {
        "pooling": "max",
        "dimensions": 16,
        "prompt": "doc: ",
        "precision": "fast",
        "long": "chunk",
        "overlap": 2,
        "dtype": "float16",
    }
    monkeypatch.chdir(TINY)
    table = tokenmill.embed(["fig", "owl"], "bert", tmp_path / "out", **options).table
    monkeypatch.chdir(tmp_path)
    model = tokenmill.load(tmp_path / "out")
    np.testing.assert_array_equal(model.embed(["fig", "owl"]), vectors(table))
    np.testing.assert_array_equal(
        model.embed("fig", prompt_name="query"), model.embed("search: fig", prompt="")
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"prompt_name": "passage"}, "no prompt named passage"),
        ({"dimensions": 33}, "more than the model's 32"),
        ({"max_tokens": 67}, "limit of 66"),
        ({"max_tokens": 2}, "no room"),
        ({"overlap": 4}, "--overlap needs"),
        ({"workers": -1}, "--workers must be"),
        ({"protocol": "hf"}, "does not apply"),
        ({"keep": "nothing"}, "--keep names 'nothing'"),
    ],
)
def test_wrong_options_are_named(options, named):
    with pytest.raises(RequestError, match=named):
        tokenmill.embed(["a"], BERT, **options)


def test_chunking_a_huge_document_takes_memory_in_proportion():
    document = " ".join(texts(30_000))
    table = tokenmill.embed([document, None], BERT, long="chunk").table
    assert "".join(table["text"].to_pylist()[:-1]) == document
    assert pa.default_memory_pool().max_memory() < 2**30 < len(table) * len(document)
