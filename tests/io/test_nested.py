"""A name such as meta.text reads the same values from every format."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BERT, LLAMA, TINY, vectors, write_lines

import tokenmill
from tokenmill import RequestError

TEXTS = ["green door", None, "old shoes"]
METAS = [{"text": TEXTS[0], "by": {"name": "Ann"}}, None, {"text": TEXTS[2], "by": None}]
AS_TEXT = [meta and json.dumps(meta) for meta in METAS]
FORMS = ["parquet", "parquet text", "arrow", "jsonl", "jsonl text", "json", "csv"]
FORMS += ["table", "dict", "rows"]


def embed(source, **options):
    return tokenmill.embed(source, BERT, precision="high", **options).table


def saved(tmp_path, form):
    columns = {"id": [1, 2, 3], "meta": AS_TEXT if "text" in form else METAS}
    table = pa.table(columns)
    rows = [{"id": row["id"]} if row["meta"] is None else row for row in table.to_pylist()]
    path = tmp_path / f"a.{form.split()[0]}"
    if form.startswith("parquet"):
        pq.write_table(table, path)
    elif form == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    elif form.startswith("jsonl"):
        write_lines(path, map(json.dumps, rows))
    elif form == "json":
        path.write_text(json.dumps(rows))
    elif form == "csv":
        with path.open("w") as file:
            csv.writer(file).writerows([["id", "meta"], *zip("123", AS_TEXT, strict=True)])
    else:
        return {"table": table, "dict": columns, "rows": rows}[form]
    return path


@pytest.mark.parametrize("form", FORMS)
def test_every_format(tmp_path, form):
    data = saved(tmp_path, form)
    table = embed(data, column="Meta.text", keep="meta.by.name")
    assert table.column_names[:2] == ["meta.by.name", "_file"]
    assert table["meta.by.name"].to_pylist() == ["Ann", None, None]
    assert table["embedding"] == embed({"text": TEXTS})["embedding"]
    filled = embed(data, template="{meta.by.name}: {meta.text}")
    right = embed({"text": ["Ann: green door", None, ": old shoes"]})
    assert filled["embedding"] == right["embedding"]
    with pytest.raises(RequestError, match=r"no column 'meta\.txt'; its columns are 'id', 'meta'"):
        embed(data, column="meta.txt", keep=[])
    with pytest.raises(RequestError, match=r"--keep names 'meta\.txt'.* are id, meta"):
        embed(data, column="meta.text", keep="meta.txt")


def test_every_option_that_names_a_column():
    flat = {"q": ["who", "why"], "a": ["an owl", "the tide"], "g": ["x", "y"]}
    nested = {"m": pa.table(flat).to_pylist()}
    ours = tokenmill.perplexity(nested, LLAMA, column="m.a", prompt_column="m.q", group_by="m.g")
    right = tokenmill.perplexity(flat, LLAMA, column="a", prompt_column="q", group_by="g")
    assert ours.groups == right.groups
    loaded = tokenmill.load(LLAMA).perplexity(pa.table(nested), column="m.a", prompt_column="m.q")
    assert loaded.tolist() == right.table["perplexity"].to_pylist()
    model = TINY / "bert-reranker"
    ours = tokenmill.rerank(nested, model, column="m.a", query_column="m.q")
    right = tokenmill.rerank(flat, model, column="a", query_column="q")
    assert ours.table["score"] == right.table["score"]
    found = tokenmill.load(BERT, precision="high").embed(nested, column="m.a")
    np.testing.assert_array_equal(found, vectors(embed(flat["a"])))


@pytest.mark.parametrize("convert", [list, pa.Table.from_pylist])
def test_a_key_with_a_dot_wins_and_lists_are_numbered(convert):
    row = {"a.b": "real", "a": {"b": "nested", "c.d": "inner", "e": [{"f": "0"}, {"f": "1"}]}}
    table = embed(convert([row]), column="a.b", keep="a.b,a.c.d,a.e.1.f")
    assert list(table.to_pylist()[0].values())[:3] == ["real", "inner", "1"]


def test_a_kept_field_is_not_a_column_to_choose():
    table = embed([{"body": [5, 6], "meta": '{"ids": [7]}'}], input_type="ids", keep="meta.ids")
    assert table["n_tokens"].to_pylist() == [2]


def test_a_map(tmp_path):
    meta = pa.array([[("text", "a")], [("other", "b")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"meta": meta}), tmp_path / "a.parquet")
    table = embed(tmp_path, column="meta.text", keep="meta.text")
    assert table["meta.text"].to_pylist() == ["a", None]


@pytest.mark.parametrize("first", ['{"id": 1}', '{"meta": null}', '{"meta": {"id": 1}}'])
def test_a_field_that_the_first_pieces_lack(tmp_path, monkeypatch, first):
    monkeypatch.setattr("tokenmill.io.source.formats.decoding.PIECE_ROWS", 2)
    path = write_lines(tmp_path / "a.jsonl", [*[first] * 5, '{"meta": {"ids": [5, 6]}}'])
    assert embed(path, column="meta.ids")["n_tokens"].to_pylist()[4:] == [None, 2]


def test_a_bad_value_inside_json_text_spoils_only_its_row():
    metas = ['{"text": "a"}', '{"text": "cut', '{"text": 5}']
    good, cut, number = embed(pa.table({"meta": metas}), column="meta.text")["_error"].to_pylist()
    assert (good, number) == (None, "the value is not text")
    assert "not valid JSON" in cut
