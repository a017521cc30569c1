"""Files are read in part: some row groups, and the columns in use."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BERT

import tokenmill
from tokenmill.io import location
from tokenmill.io.source.discovery import find_inputs
from tokenmill.io.source.pieces import read_pieces
from tokenmill.io.source.reading import UNREADABLE, Reading


def pieces(path, reading, row_groups=None):
    (file,) = find_inputs([path], []).files
    return list(read_pieces(file, reading, row_groups))


def column(found, name):
    return [value for table, _ in found for value in table[name].to_pylist()]


def noise(rows, size):
    random = np.random.default_rng(0)
    return [random.bytes(size // 2).hex() for _ in range(rows)]


@pytest.fixture
def reads(monkeypatch):
    """The size of each read, which on an object store is a request."""
    sizes = []
    read_once = location._RetryingFile._read_once

    def counted(self, count):
        sizes.append(count)
        return read_once(self, count)

    monkeypatch.setattr(location._RetryingFile, "_read_once", counted)
    return sizes


def test_a_range_of_row_groups(tmp_path):
    pq.write_table(pa.table({"text": list("abcdefg")}), tmp_path / "a.parquet", row_group_size=2)
    ((table, fraction),) = pieces(tmp_path, Reading("text"), range(1, 3))
    assert table["text"].to_pylist() == list("cdef")
    assert fraction == 1


@pytest.mark.parametrize("row_group_size", [100, 1000])
def test_parquet_fetches_only_the_columns_in_use(tmp_path, reads, row_group_size):
    texts = noise(1000, 100)
    pages = noise(1000, 4000)
    meta = pa.StructArray.from_arrays([pages, texts], ["page", "text"])
    table = pa.table({"page": pages, "meta": meta, "id": range(1000)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size, write_statistics=False)
    found = pieces(tmp_path, Reading("meta.text", keep=("ID",)))
    assert found[0][0].column_names == ["id", "meta.text", UNREADABLE]
    assert column(found, "meta.text") == texts
    assert sum(reads) < 200_000  # of 8 MB. The texts take half, and a look at the footer 64 KiB


def test_a_npy_output_needs_no_other_column(tmp_path, reads):
    pq.write_table(
        pa.table({"text": ["a"] * 500, "page": noise(500, 8000)}), tmp_path / "a.parquet"
    )
    for _ in range(2):
        tokenmill.embed(tmp_path / "a.parquet", BERT, tmp_path / "a.npy", precision="high")
    assert len(np.load(tmp_path / "a.npy")) == 500
    assert sum(reads) < 2_000_000


def test_neighbouring_columns_and_row_groups_are_fetched_together(tmp_path, reads):
    table = pa.table(dict.fromkeys(["text", *"abcdefghi"], noise(1000, 100)))
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=20)
    assert column(pieces(tmp_path, Reading("text")), "i") == table["i"].to_pylist()
    assert len(reads) <= 3


@pytest.mark.parametrize("name", ["a.parquet", "a.txt", "a.txt.gz"])
def test_a_large_file_streams_in_few_requests(tmp_path, reads, name):
    texts = noise(5000, 4000)
    if name == "a.parquet":
        pq.write_table(pa.table({"text": texts}), tmp_path / name, write_batch_size=100)
    else:
        with pa.output_stream(tmp_path / name) as file:
            file.write("\n".join(texts).encode())
    assert column(pieces(tmp_path, Reading("text")), "text") == texts
    assert len(reads) <= 8
    assert max(reads) <= 5 << 20


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", '{"id": 1, "text": "a", "page": "b"}'), ("a.csv", "id,text,page\n1,a,b")],
)
def test_other_keys_get_no_array(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    ((table, _),) = pieces(tmp_path, Reading("text", keep=("id",)))
    assert table.column_names == ["id", "text", UNREADABLE]


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_the_fraction_follows_the_rows_and_not_what_was_fetched(tmp_path, name):
    with pa.output_stream(tmp_path / name) as file:
        file.write("\n".join(noise(50_000, 60)).encode())
    table, fraction = pieces(tmp_path, Reading("text"))[0]
    assert fraction == pytest.approx(len(table) / 50_000, abs=0.06)
