"""A bad file stops no other, and is taken up when it is mended or excluded."""

import errno
import gzip

import pytest
from support import BERT, LLAMA, cli, read, texts, write_rows

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.io.location import Location
from tokenmill.io.source import stream

ROWS = texts(90)


@pytest.fixture(params=["one unit", "a unit each"])
def corpus(tmp_path, request):
    if request.param == "a unit each":
        request.getfixturevalue("a_unit_for_each_file")
    for number, name in enumerate("abc"):
        write_rows(tmp_path / f"corpus/{name}.jsonl.gz", ROWS[30 * number : 30 * number + 30])
    return tmp_path / "corpus"


def cut(path):
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    return whole


@pytest.mark.parametrize("bad", "abc")
@pytest.mark.parametrize("mend", ["mended", "excluded", "deleted"])
def test_a_cut_file(tmp_path, corpus, computed, bad, mend):
    out = tmp_path / "out"
    path = corpus / f"{bad}.jsonl.gz"
    whole = cut(path)
    for _ in range(2):
        with pytest.raises(JobError, match=rf"1 input file is bad.*{bad}\.jsonl\.gz"):
            tokenmill.embed(corpus, BERT, out, shard_rows=8)
        assert (len(computed), len(read(out)), (out / "_SUCCESS").exists()) == (60, 60, False)
    options = {}
    if mend == "mended":
        path.write_bytes(whole)
    elif mend == "deleted":
        path.unlink()
    else:
        options["exclude"] = path.name
    summary = tokenmill.embed(corpus, BERT, out, shard_rows=8, **options)
    assert summary.rows_computed == (30 if mend == "mended" else 0)
    assert summary.table == tokenmill.embed(corpus, BERT, **options).table
    assert not list(out.glob("_pending*"))


def test_the_rows_before_the_cut_are_not_computed_twice(tmp_path, monkeypatch, computed):
    monkeypatch.setattr("tokenmill.io.source.formats.decoding.PIECE_ROWS", 500)
    rows = texts(6000)
    path = write_rows(tmp_path / "a.jsonl.gz", rows)
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    with pytest.raises(JobError, match="is bad"):
        tokenmill.embed(path, BERT, tmp_path / "out")
    path.write_bytes(whole)
    assert 0 < tokenmill.embed(path, BERT, tmp_path / "out").rows_reused < 6000
    assert computed == rows


def test_the_command_names_each_and_ends_with_status_1(tmp_path):
    write_rows(tmp_path / "in/a.jsonl", ROWS)
    (tmp_path / "in/b.parquet").write_bytes(b"PAR1 and no more")
    (tmp_path / "in/c.jsonl.zst").write_bytes(bytes(100))
    done = cli("embed", tmp_path / "in", "-m", BERT, "-o", tmp_path / "out")
    last_line = done.stderr.splitlines()[-1]
    assert (done.returncode, "b.parquet" in last_line, "c.jsonl.zst" in last_line) == (
        1,
        True,
        True,
    )
    assert read(tmp_path / "out")["text"].to_pylist() == ROWS


def test_a_bad_file_leaves_the_output_of_a_refresh_as_it_was(tmp_path, corpus, computed):
    out = tmp_path / "out"
    old = tokenmill.embed(corpus, BERT, out).table
    write_rows(corpus / "a.jsonl.gz", ["new"])
    whole = cut(corpus / "b.jsonl.gz")
    with pytest.raises(JobError, match=r"b\.jsonl\.gz"):
        tokenmill.embed(corpus, BERT, out, refresh=True)
    assert (read(out), (out / "_SUCCESS").exists()) == (old, True)
    (corpus / "b.jsonl.gz").write_bytes(whole)
    summary = tokenmill.embed(corpus, BERT, out, refresh=True)
    assert summary.table["text"].to_pylist() == computed[-1:] + ROWS[30:]
    assert len(computed) == 91


@pytest.mark.parametrize("first_run_is_stopped", [False, True])
def test_a_file_that_could_not_be_opened_for_a_while(
    tmp_path, corpus, monkeypatch, first_run_is_stopped
):
    """If it was good at first, the later shards of its unit are cut at other rows."""
    out = tmp_path / "out"
    read_pieces = stream.read_pieces
    commit = Location.committing

    def denied(file, *rest):
        if file.name.endswith("a.jsonl.gz"):
            raise RequestError(f"Cannot read {file.name}: Permission denied.")
        return read_pieces(file, *rest)

    def full(location, *rest):
        if location.base_name == "part-0000000002.parquet":
            raise OSError(errno.ENOSPC, "No space")
        return commit(location, *rest)

    if first_run_is_stopped:
        with monkeypatch.context() as patch, pytest.raises(JobError, match="No space"):  # noqa: PT012
            patch.setattr(Location, "committing", full)
            tokenmill.embed(corpus, BERT, out, shard_rows=10)
    with monkeypatch.context() as patch, pytest.raises(JobError, match=r"a\.jsonl\.gz"):  # noqa: PT012
        patch.setattr(stream, "read_pieces", denied)
        tokenmill.embed(corpus, BERT, out, shard_rows=10)
    assert tokenmill.embed(corpus, BERT, out).table == tokenmill.embed(corpus, BERT).table


def test_a_joined_corpus_cannot_go_round_one(corpus):
    cut(corpus / "b.jsonl.gz")
    with pytest.raises(RequestError, match=r"b\.jsonl\.gz"):
        tokenmill.perplexity(corpus, LLAMA, protocol="hf", context=32)


def test_rows_that_a_corrupt_file_garbles_do_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.io.source.formats.decoding.PIECE_ROWS", 500)
    lines = ['{"text": "fig"}', *[f"garbled {'x' * 2000}"] * 4000]
    data = bytearray(gzip.compress("\n".join(lines).encode()))
    data[-6] ^= 1  # in its checksum
    write_rows(tmp_path / "in/b.jsonl", ROWS)
    (tmp_path / "in/a.jsonl.gz").write_bytes(data)
    arguments = (tmp_path / "in", BERT, tmp_path / "out")
    with pytest.raises(JobError, match=r"1 input file is bad.*a\.jsonl\.gz"):
        tokenmill.embed(*arguments, shard_rows=500)
    summary = tokenmill.embed(*arguments, exclude="a.jsonl.gz")
    assert (summary.rows, summary.rows_computed) == (90, 0)
