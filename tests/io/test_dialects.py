"""A file is read in the one way that is possible, or refused with the option that settles it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile

import pyarrow as pa
import pytest
from support import BERT, LLAMA, cli

import tokenmill
from tokenmill import RequestError
from tokenmill.io.source.formats import json_values
from tokenmill.io.source.formats.decoding import zstd


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        summary = tokenmill.embed(path, BERT, precision="high", **options)
        assert summary.failed_rows == 0
        return [row[summary.column] for row in summary.table.to_pylist()]

    return read


MANY = "".join(f"{number}\trow {number}\n" for number in range(300))
MANY_ROWS = [f"row {number}" for number in range(300)]
JSON_LINES = '{"text": "a"}\n{"text": "b"}\n'
GERMAN = ["Hallo, Welt", "Tschüss, du"]


@pytest.mark.parametrize(
    ("name", "content", "options", "rows"),
    [
        (
            "a.tsv",
            'id\ttext\n1\t"I go.\n2\tI stay.\n3\tDone."\n',
            {},
            ['"I go.', "I stay.", 'Done."'],
        ),
        ("a.tsv", 'id\ttext\t\n1\t"I go.\t\n2\tDone."\t\n', {}, ['"I go.', 'Done."']),
        ("a.tsv", f'id\ttext\n{MANY}9\t"Stop," he said.\n', {}, [*MANY_ROWS, '"Stop," he said.']),
        ("a.tsv", f'id\ttext\n{MANY}9\t"two\nlines"\n', {}, [*MANY_ROWS, "two\nlines"]),
        ("a.tsv", 'id\ttext\n1\t"say ""no"""\n', {}, ['say "no"']),
        ("a.tsv", '"id"\t"text"\n"1"\t"Hello."\n', {}, ["Hello."]),
        ("a.tsv", 'id\ttext\n1\t"Hello."\n', {"quote": "none"}, ['"Hello."']),
        ("a.tsv", 'id\ttext\n1\t"Hello."\n', {"quote": '"'}, ["Hello."]),
        ("a.csv", "id,text\n1,'a, b'\n", {"quote": "'"}, ["a, b"]),
        ("a.csv", 'id,text\n1,"Dear Ann\nthanks, bye"\n', {}, ["Dear Ann\nthanks, bye"]),
        ("a.csv", ",body\n0,hello\n1,bye\n", {}, ["hello", "bye"]),
        ("a.csv", ",type\n0,text\n1,image\n", {}, ["text", "image"]),
        ("a.csv", "type\nimage\ntext\nvideo\n", {}, ["image", "text", "video"]),
        ("a.csv", "id,type\n1,text\n2,image\n", {}, ["text", "image"]),
        ("a.csv", "Survey export\n\ntext\nhello\n", {}, ["hello"]),
        ("a.csv", "Survey\nbody\nhello\n", {"column": "body"}, ["hello"]),
        ("a.csv", "", {}, []),
        ("a.csv", "Survey, March\n\nid;body\n1;a\n2;b\n", {}, ["a", "b"]),
        ("a.csv", "Exported:,today\nid,text,label\n1,a,x\n", {}, ["a"]),
        ("a.csv", "id,body,\n1,hello,\n2,bye,\n", {}, ["hello", "bye"]),
        ("a.csv", "id,body\n1,hello,\n2,bye,\n", {}, ["hello", "bye"]),
        ("a.csv", "body;\nhello;\nbye;\n", {}, ["hello", "bye"]),
        ("a.csv", 'id, text\n1, "a, b"\n', {}, ["a, b"]),
        ("a.csv", "id;body\n1;Hallo, Welt\n2;Tschüss, du\n", {}, GERMAN),
        ("a.csv", "text\nHallo, Welt\nTschüss, du\n", {}, GERMAN),
        ("a.csv", "id:text\n1:a\n", {"delimiter": ":"}, ["a"]),
        ("a.csv", "1;Hallo, Welt\n", {"header": False, "delimiter": ";"}, ["Hallo, Welt"]),
        ("a.csv", "It costs 1,000\n", {"header": False, "delimiter": "none"}, ["It costs 1,000"]),
        ("a.tsv", "It costs 1,000\n", {"header": False}, ["It costs 1,000"]),
        ("a.csv", "hello,1\nbye,0\n", {"header": False}, ["hello", "bye"]),
        ("a.csv", "text\nMüller\n".encode("cp1252"), {"encoding": "cp1252"}, ["Müller"]),
        ("a.csv", "id\ttext\r\n1\t雪\r\n".encode("utf-16"), {"encoding": "UTF16"}, ["雪"]),
        ("a.txt", "\ufeffa\n", {"encoding": "UTF8"}, ["a"]),
        ("a.jsonl", JSON_LINES.encode("utf-16-be"), {"encoding": "utf-16-be"}, ["a", "b"]),
        ("a.jsonlines", JSON_LINES, {}, ["a", "b"]),
        ("a.jl", JSON_LINES, {}, ["a", "b"]),
        ("a.jsonl.1", JSON_LINES, {}, ["a", "b"]),
        ("a.jsonl.2.gz", gzip.compress(JSON_LINES.encode()), {}, ["a", "b"]),
        ("a.tab", "id\ttext\n1\ta\n", {}, ["a"]),
        ("a.log", JSON_LINES, {"format": "jsonl"}, ["a", "b"]),
        ("a.jsonl", JSON_LINES, {"format": "text"}, JSON_LINES.splitlines()),
        ("train.en", "One, two.\nThree, four.\n", {}, ["One, two.", "Three, four."]),
        ("a.json", '[{"text": "a"}, {"text": "b"}]', {}, ["a", "b"]),
        ("a.json", '[{"role": "cook", "text": "a"}]', {}, ["a"]),
        ("a.json", '[{"role": "cook", "content": "a"}]', {"column": "content"}, ["a"]),
        ("a.json", '\n[\n "a",\n "b"\n]\n', {}, ["a", "b"]),
        ("a.json", '{\n "text": "a"\n}\n{\n "text": "b"\n}', {}, ["a", "b"]),
        ("a.jsonl", "[5, 6]\n[7]\n", {}, [[5, 6], [7]]),
        ("a.json", "[[5, 6], [7]]", {}, [[5, 6], [7]]),
        (
            "a.txt.xz",
            lzma.compress(b"a\n") + bytes(1 << 17) + lzma.compress(b"b\n"),
            {},
            ["a", "b"],
        ),
        ("a.txt.gz", gzip.compress(b"a\n") + gzip.compress(b"b\n"), {}, ["a", "b"]),
        ("a.txt.bz2", bz2.compress(b"a\n") + bz2.compress(b"b\n"), {}, ["a", "b"]),
        ("a.txt.zst", zstd.compress(b"a\n") + zstd.compress(b"b\n"), {}, ["a", "b"]),
        ("a.txt.lz4", pa.compress(b"a\n", "lz4", asbytes=True) * 2, {}, ["a", "a"]),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_one_reading_is_possible(read, name, content, options, rows):
    assert read(name, content, **options) == rows


def zipped():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", "text\na\n")
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "options", "named"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hello."\n', {}, "line 2.*--quote"),
        ("a.tsv", f'id\ttext\n{MANY}9\t"Hello."\n', {}, "line 302.*--quote"),
        ("a.tsv", 'text\n"I go.\nDone."\n', {}, "--quote"),
        ("a.tsv", 'id\ttext\tnote\n1\t"I go.\n2\tDone."\tx\n', {}, "--quote"),
        ("a.csv", 'id,text\n1,"Stop" he said\n', {}, "line 2.*--quote none"),
        ("a.csv", "1;Hallo, Welt\n", {"header": False}, "--delimiter"),
        ("a.csv", "It costs 1,000\n", {"header": False, "column": 0}, "--delimiter"),
        ("a.csv", "One, two\nThree, four\n", {"header": False, "column": 0}, "--delimiter"),
        ("a.csv", "Survey export\ntext\nhello\n", {}, "--column"),
        ("a.csv", "Survey\n\nbody\nhello\n", {}, "--column"),
        ("a.csv", "text,Größe\na,1\n".encode("cp1252"), {}, "--encoding"),
        ("a.csv", "text\na\n".encode("utf-16"), {}, "--encoding utf-16"),
        ("a.csv", b"text\nab\n", {"encoding": "utf-16"}, "--encoding"),
        ("a.csv", "text\na\n", {"encoding": "base64"}, "--encoding must be"),
        ("a.csv", "text\na\n", {"delimiter": "::"}, "--delimiter must be"),
        ("a.pdf", "%PDF-1.7\n1 0 obj\n", {}, "is a PDF"),
        ("a.xlsx", zipped(), {}, "Excel workbook.*CSV"),
        ("a.csv.zip", zipped(), {}, "zip archive.*unpack"),
        ("a.txt", gzip.compress(b"a\n"), {}, "compressed"),
        ("a.log", JSON_LINES, {}, "looks like JSON.*--format"),
        ("a.dat", "id\ttext\n1\ta\n2\tb\n", {}, "looks like a table.*--format"),
        ("a.csv.bak", "id,text\n1,a\n", {}, "looks like a table.*--format"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', {}, "more follows"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', {}, "line 2 is not valid JSON"),
        ("a.json", "[" * 100_000, {}, "too deeply"),
        ("a.txt.xz", lzma.compress(b"a\n" * 99)[:-9], {}, "middle of an xz stream"),
        ("a.txt.zst", zstd.compress(b"ab\n" * 99)[:-3], {}, "Cannot read"),
        ("a.jsonl", '{"version": "v2.0", "data": [{"q": "a"}]}', {}, "'version', 'data'.*--column"),
        ("a.jsonl", '{"title": "a b", "input_ids": [5]}', {}, "'title', 'input_ids'.*--column"),
        ("a.jsonl", '{"id": "doc-1", "score": 1}', {}, "'id', 'score'.*--column"),
        ("a.jsonl", '{"en": "a cat", "id": "seekor kucing"}', {}, "--column"),
        ("a.jsonl", '{"text": {"a": "b"}}', {}, "holds"),
        ("a.jsonl", JSON_LINES, {"template": "{text:>9}"}, "cannot format"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_anything_else_is_refused_with_its_mend(read, name, content, options, named):
    with pytest.raises(RequestError, match=named):
        read(name, content, **options)


def test_a_long_zstd_window(read):
    """A stream of unknown length declares the whole window, as `zstd --long=31` does."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    frame = compressor.compress(JSON_LINES.encode()) + compressor.flush()
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.decompress(frame)
    assert read("a.jsonl.zst", frame) == ["a", "b"]


@pytest.mark.parametrize(
    ("record", "column", "input_type"),
    [
        ({"id": "doc-1", "input_ids": [5, 6, 7]}, "input_ids", "ids"),
        ({"id": "a1", "conversations": [{"from": "human", "value": "a"}]}, "conversations", "chat"),
        ({"doc_id": "a1", "body": "a b", "vector": [0.5], "label": None}, "body", "text"),
    ],
)
def test_the_content_is_scored_and_not_its_id(record, column, input_type):
    summary = tokenmill.perplexity([record], LLAMA)
    assert (summary.column, summary.input_type) == (column, input_type)
    assert summary.perplexity == tokenmill.perplexity([record[column]], LLAMA).perplexity


def test_the_command_says_what_it_read(tmp_path):
    (tmp_path / "a.tsv").write_text(f'id\tbody\n{MANY * 60}9\t"two\nlines"\n')
    (tmp_path / "README.md").write_text("About")
    done = cli("embed", tmp_path, "-m", BERT, "-o", tmp_path / "out", "--precision", "high")
    assert """Read the column 'body' as text; delimiter '\\t', quote '"'.""" in done.stdout
    assert f"{tmp_path / 'README.md'} (a README or licence)" in done.stdout


@pytest.mark.parametrize("seed", range(20))
def test_any_table_that_a_csv_writer_saves_comes_back(read, seed):
    chance = random.Random(seed)

    def cell():
        return "x" + "".join(chance.choices('ab ,;|\t"\n', k=chance.randrange(6)))

    rows = [[cell(), cell(), cell()] for _ in range(chance.randrange(1, 30))]
    header = chance.sample(["text", "a", "b"], 3)
    delimiter = chance.choice(",;|\t")
    out = io.StringIO()
    out.write(chance.choice(["", "Export\r\n", "Export, 2031\r\n\r\n"]))
    csv.writer(out, delimiter=delimiter).writerows([header, *rows])
    assert read("a.csv", out.getvalue()) == [row[header.index("text")] for row in rows]


@pytest.mark.parametrize("block", [1, 2, 3, 7, 50])
def test_a_json_array_is_read_wherever_its_blocks_end(read, monkeypatch, block):
    monkeypatch.setattr(json_values, "_BLOCK", block)
    records = [{"text": f'é🍐"]{n}' * n, "n": [-1.5e-7 * n, None, True]} for n in range(1, 20)]
    for indent in (None, 2):
        content = json.dumps(records, indent=indent)
        assert read("a.json", content) == [record["text"] for record in records]


def test_a_file_without_one_readable_row_says_what_is_wrong_with_it(read):
    with pytest.raises(RequestError, match=r"No row of .*a.json.*not valid JSON"):
        read("a.json", '// exported\n{\n"text": 1,\n"b": 2\n}\n')
