"""Names of files and objects, and storage that fails. Nothing here opens a connection."""

import errno
import os
import random
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from support import BERT, texts

import tokenmill
from tokenmill import RequestError
from tokenmill.errors import StorageError
from tokenmill.io import location as location_module
from tokenmill.io.location import Location
from tokenmill.io.uri import parse_uri


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setenv("TOKENMILL_PATIENCE_SECONDS", "1")


@pytest.mark.parametrize(
    ("text", "name", "encoded"),
    [
        ("s3://b/a b[1]?.txt", "s3://b/a b[1]?.txt", "s3://b/a%20b%5B1%5D%3F.txt"),
        ("s3://b/a%20b#c", "s3://b/a b#c", "s3://b/a%20b%23c"),
        ("s3://k:s@b/?.txt?region=x", "s3://b/?.txt", "s3://k:s@b/%3F.txt?region=x"),
        ("s3://k:s/t@b/a@c/", "s3://b/a@c", "s3://k:s%2Ft@b/a%40c/"),
        ("hdfs://host:8020/a@c", "hdfs://host:8020/a@c", "hdfs://host:8020/a%40c"),
        ("abfss://a@acct/x.pq", "abfss://a@acct/x.pq", "abfss://a@acct/x.pq"),
        ("abfss://b:key@acct/x.pq?sig=s", "abfss://b@acct/x.pq", "abfss://b:key@acct/x.pq?sig=s"),
        ("hf://datasets/a/b@v1/*.csv", "hf://datasets/a/b@v1/*.csv", "hf://datasets/a/b@v1/*.csv"),
    ],
)
def test_a_name_tells_objects_apart_and_holds_no_secret(text, name, encoded):
    assert parse_uri(text) == (name, encoded)


def test_names_that_are_not_utf8(tmp_path):
    folder = Location.parse(tmp_path / os.fsdecode(b"d\xe9"))
    names = [os.fsdecode(name) for name in (b"\xfe", b"\xff", b"%FF", b"\\xff", b"\xef\xbf\xbd")]
    files = [parent / name for parent in (folder, folder.parent) for name in names]
    for number, file in enumerate(files):
        file.write(b"x" * number)
    assert len({file.name.encode() for file in files}) == len(files)
    assert sorted(folder.names()) == sorted(names)
    for number, file in enumerate(files):
        assert Location.parse(file.name) == file
        assert file.info().size == number
        assert file.read() == b"x" * number
    folder.delete()
    assert not folder.exists()


class Flaky(fs.SubTreeFileSystem):
    """A folder whose reads fail whenever `fails()` says so."""

    def __init__(self, folder, fails):
        super().__init__(str(folder), fs.LocalFileSystem())
        self.fails = fails

    def open_input_file(self, path):
        file = super().open_input_file(path)

        def read_at(count, position):
            if self.fails():
                raise OSError(errno.EIO, "Input/output error")
            return file.read_at(count, position)

        return SimpleNamespace(size=file.size, read_at=read_at)


def test_a_failed_read_goes_on_from_where_it_was(tmp_path):
    table = pa.table({"text": texts(300)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=20)
    chance = random.Random(0)
    flaky = Flaky(tmp_path, lambda: chance.random() < 0.3)
    with Location("a", "a.parquet", flaky).open() as file:
        assert pq.ParquetFile(file, pre_buffer=False).read(use_threads=False) == table


def test_retries_pause_longer_and_longer_and_then_end(tmp_path, monkeypatch):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr("tokenmill.io.retry.time", clock)
    monkeypatch.delenv("TOKENMILL_PATIENCE_SECONDS")
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "a.parquet")
    broken = Flaky(tmp_path, lambda: True)
    with pytest.raises(FileNotFoundError):
        Location("b", "b.parquet", broken).open()
    assert pauses == []
    with pytest.raises(StorageError, match="Input/output error"):
        pq.read_metadata(Location("a", "a.parquet", broken).open())
    assert 0.1 < pauses[0] < pauses[2] < pauses[-1]
    assert 20 < sum(pauses) < 25


def test_a_hub_that_cannot_be_reached_gives_a_sentence(monkeypatch):
    class ConnectError(Exception):
        """As the HTTP library's, it is no OSError."""

    def unreachable(*_):
        raise ConnectError("Name or service not known")

    hub = SimpleNamespace(get_file_info=unreachable)
    pretend = SimpleNamespace(from_uri=lambda uri: (hub, "datasets/a/b/c.csv"))
    monkeypatch.setattr(
        location_module, "fs", SimpleNamespace(**vars(fs) | {"FileSystem": pretend})
    )
    with pytest.raises((RequestError, StorageError), match=r"hf://datasets/a/b/c\.csv.*not known"):
        tokenmill.embed("hf://datasets/a/b/c.csv", BERT)


@pytest.mark.parametrize("key", ["", "/", "/a b/c#d?.txt", "/a%20b/[0-9]*", "/in/"])
def test_uris_that_share_a_client_are_parsed_as_any_other(key):
    uri = f"s3://key:se/cret@bucket{key}?region=us-east-1&endpoint_override=127.0.0.1:1"
    first, second = Location.parse_all([uri, uri])
    assert first == Location.parse(uri)
    assert first.filesystem is second.filesystem
