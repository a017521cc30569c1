"""A kept value keeps its value, and costs no more than its size."""

import datetime
import decimal
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BERT, LLAMA, texts, vectors, write_lines

import tokenmill

LARGE = 2**53 + 1


def embed(source, output=None, **options):
    return tokenmill.embed(source, BERT, output, precision="high", **options).table


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        (datetime.date(2031, 1, 2), "soon", ["2031-01-02", "soon"]),
        (decimal.Decimal("1.10"), "free", ["1.10", "free"]),
        (decimal.Decimal("0.1"), 0.5, ["0.1", "0.5"]),
        (decimal.Decimal("0.1"), 12345, ["0.1", "12345"]),
        (LARGE, 0.5, [str(LARGE), "0.5"]),
        ({"id": LARGE}, {"id": 0.5}, [f'{{"id": {LARGE}}}', '{"id": 0.5}']),
        ({"id": LARGE}, {"n": 1}, [{"id": LARGE, "n": None}, {"id": None, "n": 1}]),
        ([{"a": 1, "b": 2}], [{"b": 3, "a": 4}], [[{"a": 1, "b": 2}], [{"a": 4, "b": 3}]]),
        (np.uint64(2**63), -1, [str(2**63), "-1"]),
        (np.int32(1), LARGE, [1, LARGE]),
        (3, 0.5, [3.0, 0.5]),
        (True, 0.5, ["true", "0.5"]),
        (b"ab", "é", ["ab", "é"]),
        (np.datetime64(1, "ns"), "soon", ["1970-01-01 00:00:00.000000001", "soon"]),
        (
            np.datetime64(1, "ns"),
            datetime.datetime(9999, 1, 1),
            ["1970-01-01 00:00:00.000000001", "9999-01-01 00:00:00"],
        ),
    ],
)
def test_files_whose_types_differ(tmp_path, first, second, kept):
    for name, value in (("1", first), ("2", second)):
        pq.write_table(pa.table({"text": ["a"], "value": [value]}), tmp_path / f"{name}.parquet")
    assert embed(tmp_path)["value"].to_pylist() == kept


@pytest.mark.parametrize(
    "values",
    [
        [{"ok": 0.5}, {"ok": True}],
        [[0.5], [True]],
        [{"tags": ["a"]}, {"tags": "bc"}],
        [LARGE, 0.5],
        [2**70, 1],
    ],
)
def test_rows_whose_types_differ_are_kept_as_json(tmp_path, values):
    lines = [json.dumps({"text": "a", "value": value}) for value in values]
    kept = embed(write_lines(tmp_path / "a.jsonl", lines))["value"].to_pylist()
    assert kept == [json.dumps(value) for value in values]


def test_a_template_gets_each_value_as_its_own_row_has_it():
    day = datetime.date(2031, 1, 2)
    rows = [{"day": day, "n": 3, "m": {"a": 1}}, {"day": day, "n": 0.5, "m": {"b": 2}}]
    right = ['2031-01-02 3 {"a": 1}', '2031-01-02 0.5 {"b": 2}']
    found = embed(rows, template="{day} {n} {m}")
    np.testing.assert_array_equal(vectors(found), vectors(embed(right)))


def test_another_encoding_in_a_kept_column(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes("name,text\nMüller,a\nMöller,b\nMiller,c\n".encode("cp1252"))
    table = embed(path)
    assert ["--encoding" in (error or "") for error in table["_error"].to_pylist()] == [1, 1, 0]
    assert len(set(table["name"].to_pylist())) == 3
    assert embed(path, encoding="cp1252")["name"].to_pylist() == ["Müller", "Möller", "Miller"]
    assert embed(path, keep="text")["_error"].null_count == 3


def test_invalid_bytes_in_two_needed_columns(tmp_path):
    def strings(*values):
        return pa.array(values).view(pa.string())

    table = pa.table({"a": strings(b"\xff", b"x", b"x"), "b": strings(b"y", b"\xfe", b"y")})
    pq.write_table(table, tmp_path / "a.parquet")
    errors = embed(tmp_path / "a.parquet", template="{a} {b}")["_error"].to_pylist()
    assert errors == [
        "the column 'a' is not valid UTF-8",
        "the column 'b' is not valid UTF-8",
        None,
    ]


def test_a_large_value_is_not_copied_to_every_chunk(tmp_path):
    text = " ".join(texts(600))
    page = np.random.default_rng(0).bytes(50_000).hex()
    rows = {"text": [text, "short"], "page": [page, page], "title": ["one", "two"]}
    table = embed(rows, tmp_path / "out", long="chunk")
    chunks = len(table) - 1
    assert chunks > 100
    assert table["page"].to_pylist() == [page, *[None] * (chunks - 1), page]
    assert table["title"].to_pylist() == ["one"] * chunks + ["two"]


PEAK = """
import sys, pyarrow, tokenmill
tokenmill.embed(sys.argv[1], sys.argv[2], sys.argv[3], precision="high", workers=0)
print(pyarrow.default_memory_pool().max_memory())
"""


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_value_that_many_rows_share_is_not_decoded_for_all_at_once(tmp_path, name):
    """Decoded, the column takes 600 MB."""
    shared = pa.DictionaryArray.from_arrays([0] * 3000, ["boilerplate " * 16_667])
    table = pa.table({"text": texts(3000), "page": shared})
    if name == "a.parquet":
        pq.write_table(table, tmp_path / name, store_schema=False)
    else:
        with pa.ipc.new_file(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    command = [sys.executable, "-c", PEAK, tmp_path / name, BERT, tmp_path / "out"]
    assert int(subprocess.check_output(command)) < 250e6
    assert len(pq.read_table(tmp_path / "out", columns=["_row"])) == 3000


def test_a_report_shows_control_characters_and_obeys_none(tmp_path):
    rows = {"text": ["one \u202etwo \x1b[2J three"], "group": ["a\u2066b"]}
    tokenmill.perplexity(rows, LLAMA, group_by="group", report=tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert not {"\u202e", "\u2066", "\x1b"} & set(page)
    assert "\\u202e" in page
