"""Corpus files as people save them give the clean file's rows, or a message with the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BERT, GPT2, LLAMA, SAMPLE, cli, texts, vectors, write_lines

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.io.source import stream

ROWS = ["plain", 'a, "quoted"; one', "caf\u00e9 \u2028 雪", "tab-free | bar", "007"]
TABLE = pa.table({"id": ["007", "2", "3", "4", "5"], "text": ROWS})


def embed(source, **options):
    return tokenmill.embed(source, BERT, precision="high", **options).table


def as_csv(rows=None, before="", **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(
        rows or [("id", "text"), *zip(*TABLE.to_pydict().values(), strict=True)]
    )
    return (before + out.getvalue()).encode()


def as_arrow(new, table=TABLE):
    with new(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return out.getvalue()


def as_parquet(table):
    pq.write_table(table, out := io.BytesIO(), row_group_size=2)
    return out.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TABLE.to_pylist()).encode()
LINES = "".join(row + "\n" for row in ROWS).encode()
BOM = b"\xef\xbb\xbf"
FILES = {
    "a.parquet": as_parquet(TABLE),
    "large.parquet": as_parquet(
        TABLE.cast(pa.schema({"id": pa.string(), "text": pa.large_string()}))
    ),
    "dictionary.parquet": as_parquet(
        TABLE.set_column(1, "text", TABLE["text"].dictionary_encode())
    ),
    "binary.parquet": as_parquet(TABLE.set_column(1, "Text", TABLE["text"].cast(pa.binary()))),
    "file.arrow": as_arrow(pa.ipc.new_file),
    "stream.arrow": as_arrow(pa.ipc.new_stream),
    "view.feather": as_arrow(
        pa.ipc.new_file, TABLE.set_column(1, "text", TABLE["text"].cast(pa.string_view()))
    ),
    "a.jsonl": JSONL,
    "windows.JSONL": BOM + b"\r\n" + JSONL.replace(b"\n", b"\r\n\r\n"),
    "a.json.gz": gzip.compress(JSONL),
    "a.jsonl.zst": pa.compress(JSONL, "zstd", asbytes=True),
    "a.csv.bz2": bz2.compress(as_csv()),
    "a.txt.xz": lzma.compress(LINES),
    "a.txt": LINES,
    "no-ending": LINES[:-1],
    "windows.txt": BOM + LINES.replace(b"\n", b"\r\n"),
    "a.csv": as_csv(),
    "a.tsv": as_csv(delimiter="\t"),
    "unquoted.tsv": b"id\ttext\n"
    + "".join(f'"{i}" x\t{row}\n' for i, row in enumerate(ROWS)).encode(),
    "excel.CSV": BOM + as_csv(delimiter=";"),
    "hint.csv": as_csv(before="sep=|\r\n", delimiter="|"),
    "title.csv": as_csv(before="Survey export\r\n\r\n"),
    "padded-title.csv": as_csv(before="Survey export,\r\n,\r\n") + b",\r\n\r\n",
    "header-case.csv": as_csv().replace(b"id,text", b"ID, Text "),
    "other-name.csv": as_csv(quoting=csv.QUOTE_ALL).replace(b"text", b"sentence", 1),
    "one-column.csv": as_csv([("text",), *zip(ROWS)]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(tmp_path, name):
    (path := tmp_path / name).write_bytes(FILES[name])
    table = embed(path, shard_rows=3)
    np.testing.assert_array_equal(vectors(table), vectors(embed(ROWS)))
    assert table["_row"].to_pylist() == [0, 1, 2, 3, 4]
    assert set(table["_file"].to_pylist()) == {name}
    if "id" in table.column_names and "unquoted" not in name:
        assert table["id"][0].as_py() == "007"


def test_a_headerless_csv_takes_a_position_and_loses_no_first_row(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(as_csv([(text, "4.5") for text in SAMPLE[:3]]))
    assert embed(path, header=False, column=0)["0"].to_pylist() == SAMPLE[:3]
    with pytest.raises(RequestError, match="--no-header"):
        embed(path)


def test_text_units(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"one\r\ntwo\r\n \r\n\r\nthree")
    found = {
        unit: embed(path, text_unit=unit)["text"].to_pylist()
        for unit in ("line", "paragraph", "file")
    }
    assert found == {
        "line": ["one", "two", " ", "", "three"],
        "paragraph": ["one\ntwo", "three"],
        "file": ["one\ntwo\n \n\nthree"],
    }


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.parquet", as_parquet(TABLE)[:-20], "Cannot read"),
        ("a.jsonl.gz", gzip.compress(JSONL)[:-12], "Cannot read"),
        ("a.txt", LINES.decode().encode("utf-16"), "UTF-16"),
        ("a.json", json.dumps(TABLE.to_pylist(), indent=1).encode()[:-9], "line 20"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "quote"),
        ("a.csv", b"title,body\na,b\n", "'title', 'body'.*--column"),
        ("a.parquet", as_parquet(pa.table({"text": [1.5]})), "holds double"),
        ("a.bin", as_parquet(TABLE), "--format parquet"),
    ],
)
def test_an_unusable_file_is_named_and_leaves_nothing_behind(tmp_path, name, content, named):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(RequestError, match=named) as raised:
        tokenmill.embed(path, BERT, tmp_path / "out")
    assert name in str(raised.value)
    assert not (tmp_path / "out").exists()


def test_folders_globs_and_an_output_inside_the_input(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/data-00000-of-00001.arrow").write_bytes(as_arrow(pa.ipc.new_stream))
    for name in ("set/state.json", "set/dataset_info.json", "README.md", ".hidden.txt"):
        (tmp_path / name).write_text("{\n}")
    write_lines(tmp_path / "a.txt", ["first"])
    for source in (tmp_path, tmp_path, str(tmp_path / "**/*")):
        summary = tokenmill.embed(source, BERT, tmp_path / "out")
        assert summary.table["text"].to_pylist() == ["first", *ROWS]


def test_files_whose_other_columns_differ(tmp_path):
    pq.write_table(
        pa.table({"text": ["a"], "id": [1], "meta": [{"x": 1}], "embedding": [0.5]}),
        tmp_path / "1.parquet",
    )
    records = [
        {"text": "b", "id": "two", "meta": {"y": [1.5]}, "day": "2031-01-02", "odd": {}},
        {"text": "c", "odd": True},
    ]
    write_lines(tmp_path / "2.jsonl", map(json.dumps, records))
    assert embed(tmp_path, shard_rows=1).select(range(6)).to_pydict() == {
        "text": ["a", "b", "c"],
        "id": ["1", "two", None],
        "meta": [{"x": 1, "y": None}, {"x": None, "y": [1.5]}, None],
        "embedding_input": [0.5, None, None],
        "day": [None, "2031-01-02", None],
        "odd": [None, "{}", "true"],
    }
    assert embed(tmp_path, keep="day,ID").column_names[:3] == ["day", "id", "_file"]
    assert embed(tmp_path, keep=[]).column_names[0] == "_file"


def test_odd_rows_each_get_a_result_or_an_error(tmp_path):
    good = [json.dumps({"text": text}).encode() for text in texts(100)]
    fine = [
        json.dumps({"text": text}).encode()
        for text in ("q" * 10**6, "\n" * 200_000, "word " * 4_000_000, "", " \t\n", "\0")
    ]
    bad = [
        b'{"text": "caf\xe9"}',
        b'{"text": "broken',
        b'{"text": 5}',
        b'{"text": "\\ud800"}',
        b"[" * 100_000,
        b'{"text": null}',
    ]
    (path := tmp_path / "a.jsonl").write_bytes(b"\n".join(good[:50] + fine + bad + good[50:]))
    table = embed(path, keep=[])
    assert [i for i, error in enumerate(table["_error"].to_pylist()) if error] == list(
        range(56, 62)
    )
    assert table["embedding"].null_count == 6
    with pytest.raises(JobError, match=r"5 rows failed.*row 56.*UTF-8.*--max-errors"):
        embed(path, max_errors="4%")


def test_bad_ids_chats_and_bytes_spoil_only_their_rows(tmp_path):
    def failed(table):
        return [bool(error) for error in table["_error"].to_pylist()]

    assert failed(embed([[5, 6], [5, 352], [-1], [], [5, None], "words"])) == [
        False,
        True,
        True,
        True,
        True,
        True,
    ]
    assert failed(embed(["5 6", "5,x", "9" * 30], input_type="ids")) == [False, True, True]
    chats = [
        [{"role": "user", "content": "a"}],
        [{"role": "user", "content": ["a"]}],
        [{"role": "cat", "content": "a"}],
    ]
    path = write_lines(tmp_path / "a.jsonl", [json.dumps({"messages": chat}) for chat in chats])
    assert failed(tokenmill.perplexity(path, LLAMA).table) == [False, True, True]
    pq.write_table(
        pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())}), tmp_path / "a.parquet"
    )
    assert failed(embed(tmp_path / "a.parquet")) == [False, True]
    assert failed(embed(write_lines(tmp_path / "a.csv", ["id,text", "1,a", "2,a,b", "3,c"]))) == [
        False,
        True,
        False,
    ]


def test_long_odd_rows_are_scored_whole():
    table = tokenmill.perplexity(["q" * 200_000, "\n" * 200_000], GPT2, keep=[]).table
    assert table["n_scored"].to_pylist() == [199_999, 199_999]


def test_a_job_with_no_good_row_fails(tmp_path):
    done = cli(
        "embed",
        write_lines(tmp_path / "a.jsonl", ['{"text": null}']),
        "-m",
        BERT,
        "-o",
        tmp_path / "out",
    )
    assert (done.returncode, "No row could be computed" in done.stderr) == (1, True)
    assert not (tmp_path / "out/_SUCCESS").exists()


def test_a_huge_row_group_is_read_once(tmp_path, monkeypatch):
    rows, reads, read_pieces = texts(3000), [], stream.read_pieces
    pq.write_table(pa.table({"text": rows}), tmp_path / "a.parquet")
    monkeypatch.setattr(stream, "read_pieces", lambda *a: (reads.append(a), read_pieces(*a))[1])
    summary = tokenmill.embed(tmp_path / "a.parquet", BERT, tmp_path / "out", shard_rows=100)
    assert (summary.shards, len(reads), summary.table["text"].to_pylist()) == (30, 1, rows)
    assert not (tmp_path / "out/_staging").exists()
