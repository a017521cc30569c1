"""A cut or corrupt file never passes for a shorter one, and does not stop a job from starting."""

import bz2
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import texts

from tokenmill import RequestError
from tokenmill.io.source import peek
from tokenmill.io.source.discovery import find_inputs
from tokenmill.io.source.formats.decoding import zstd
from tokenmill.io.source.pieces import read_pieces
from tokenmill.io.source.reading import Reading

ROWS = texts(6)
TABLE = pa.table({"text": ROWS})
JSONL = "".join(json.dumps({"text": row}) + "\n" for row in ROWS).encode()


def written(new):
    with new(out := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, 2)
    return out.getvalue()


FILES = {
    "a.jsonl.gz": gzip.compress(JSONL),
    "a.jsonl.zst": zstd.compress(JSONL, options={zstd.CompressionParameter.checksum_flag: 1}),
    "a.jsonl.bz2": bz2.compress(JSONL),
    "a.jsonl.xz": lzma.compress(JSONL),
    "a.jsonl.lz4": pa.compress(JSONL, "lz4", asbytes=True),
    "a.parquet": written(lambda *to: pq.ParquetWriter(*to, write_page_checksum=True)),
    "a.arrow": written(pa.ipc.new_file),
    "a.arrows": written(pa.ipc.new_stream),
    "a.json": json.dumps(TABLE.to_pylist()).encode(),
}


def rows_or_none(path, content):
    path.write_bytes(content)
    (file,) = find_inputs([path], []).files
    try:
        tables = [table for table, _ in read_pieces(file, Reading("text"))]
    except RequestError as error:
        if path.name not in str(error):
            raise
        return None
    return sum(map(len, tables))


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_anywhere_is_an_error(tmp_path, name):
    content = FILES[name]
    assert rows_or_none(tmp_path / name, content) == 6
    first = 1 if name == "a.json" else 0  # an empty one is JSON Lines with no line
    for size in range(first, len(content), 8 if "arrow" in name else 5):
        assert rows_or_none(tmp_path / name, content[:size]) is None, size
        assert rows_or_none(tmp_path / name, content[:size].ljust(len(content), b"\0")) in (None, 6)


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith("lz4")])
def test_a_wrong_byte_loses_no_row_unseen(tmp_path, name):
    """Arrow writes lz4 without a checksum, so that nothing could tell."""
    random = np.random.default_rng(0)
    for _ in range(60):
        content = bytearray(FILES[name])
        content[random.integers(len(content))] ^= 0x55
        assert rows_or_none(tmp_path / name, content) in (None, 6)


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.csv", "a.jsonl"])
def test_zeros_in_text_are_an_error(tmp_path, name):
    start = b'"text"\n' * 20_000
    for content in (bytes(4), bytes(9000), start + bytes(9000), start + bytes(9000) + start):
        assert rows_or_none(tmp_path / name, content) is None


def folder(tmp_path, contents):
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return find_inputs([tmp_path], []).files


def test_the_peek_passes_over_bad_files(tmp_path):
    noise = np.random.default_rng(0).bytes(5000)
    bad = {f"{number}.jsonl.gz": FILES["a.jsonl.gz"][:50] for number in range(20)}
    bad |= {f"a.{ending}": noise for ending in ("csv", "tsv", "jsonl", "json", "parquet")}
    with pytest.raises(RequestError, match=r"Cannot read .*/0\.jsonl\.gz"):
        peek.settle_reading(folder(tmp_path, bad), Reading())
    files = folder(tmp_path, {"b.jsonl": b'{"tokens": [5, 6]}'})
    assert peek.settle_reading(files, Reading()) == Reading("tokens", input_type="ids")


@pytest.mark.parametrize(
    ("content", "named"),
    [(b"id,body\n1,a\n", "no column 'text'"), (b"a,b;c\n1,2;3\n", "--delimiter")],
)
def test_a_sound_file_that_does_not_fit_is_refused(tmp_path, content, named):
    files = folder(tmp_path, {"a.jsonl": JSONL, "b.jsonl.gz": b"", "c.csv": content})
    with pytest.raises(RequestError, match=named):
        peek.settle_reading(files, Reading(keep=()))


def test_a_kept_name_is_refused_only_if_it_cannot_come_later(tmp_path, monkeypatch):
    reading = Reading("text", keep=("text", "late"))
    files = folder(tmp_path, {f"{number}.parquet": FILES["a.parquet"] for number in range(20)})
    with pytest.raises(RequestError, match="--keep names 'late', but the columns are text"):
        peek.unseen_kept_columns(files, reading)
    files = folder(tmp_path, {"a.jsonl": JSONL * 2000})
    assert peek.unseen_kept_columns(files, reading) == ["late"]
    files = folder(tmp_path, {"b.jsonl": b'{"text": "a", "Late": 1}'})
    assert peek.unseen_kept_columns(files, reading) == []
    monkeypatch.setattr(peek, "_MOST_FILES", 4)
    assert peek.unseen_kept_columns(files[:20], reading) == ["late"]
