"""Markdown and source code are read whole, and no long one is cut unless the user says so."""

import json
import shutil

import numpy as np
import pytest
from support import BERT, FIXTURES, TINY, texts, vectors

import tokenmill
from tokenmill import RequestError
from tokenmill.io.location import Location
from tokenmill.io.output.store import Store
from tokenmill.job.request import make_request
from tokenmill.progress import Progress
from tokenmill.tasks.registry import check_options

LONG = "\n".join(texts(40))


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "a.md").write_text("# Title\n\nbody")
    (folder / "b.txt").write_text("one\ntwo\n")
    (folder / "c.jsonl").write_text('{"text": "three"}\n')
    (folder / "d.py").write_text('{"a": 1,\n "b": 2}')
    return folder


def embed(source, output=None, **options):
    return tokenmill.embed(source, BERT, output, precision="high", **options)


def asked(source, output, **options):
    """The fingerprint that a run would compare with the output's."""
    options = check_options("embed", options | {"precision": "high"})
    store = Store(Location.parse(output))
    return make_request("embed", source, [BERT], store, options, Progress()).job.fingerprint(
        options
    )


def test_each_file_has_its_own_unit_unless_one_is_given(corpus):
    def rows(**options):
        return embed(corpus, **options).table["text"].to_pylist()

    assert rows(include="*") == ["# Title\n\nbody", "one", "two", "three", '{"a": 1,\n "b": 2}']
    assert rows(text_unit="line") == ["# Title", "", "body", "one", "two", "three"]
    assert rows(text_unit="paragraph") == ["# Title", "body", "one\ntwo", "three"]
    assert "chunk" not in embed(corpus, text_unit="line").table.column_names


def test_no_long_document_is_cut_unasked(tmp_path):
    (path := tmp_path / "a.md").write_text(LONG)
    chunks = embed(path).table
    assert len(chunks) > 2
    assert "".join("".join(chunks["text"].to_pylist()).split()) == "".join(LONG.split())
    assert embed(path, pooling="none").truncated_rows == 0
    assert embed(path, long="truncate").truncated_rows == 1
    assert tokenmill.compare(path, [BERT, TINY / "bert.gguf"]).truncated_rows == 0
    embed(path, tmp_path / "a.npy")
    average = vectors(embed([LONG], long="average").table)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), average)


@pytest.mark.parametrize("options", [{}, {"text_unit": "line"}])
def test_an_output_keeps_its_settings_when_the_only_document_comes_or_goes(
    corpus, tmp_path, options
):
    plain = corpus / "b.txt"
    for number, (first, then) in enumerate([(corpus, plain), (plain, corpus)]):
        output = tmp_path / str(number)
        began = asked(first, output, **options)
        embed(first, output, **options)
        assert asked(then, output, **options) == began


def test_another_unit_for_documents_is_refused(corpus, tmp_path):
    embed(corpus, tmp_path / "lines", text_unit="line")
    with pytest.raises(RequestError, match="pass --text-unit line"):
        embed(corpus, tmp_path / "lines")
    embed(corpus, tmp_path / "whole")
    with pytest.raises(RequestError, match="leave out --text-unit"):
        embed(corpus, tmp_path / "whole", text_unit="line")


def test_format_1_read_its_documents_by_line(corpus, tmp_path):
    output = shutil.copytree(FIXTURES / "format-1-jobs/folder", tmp_path / "out")
    assert "documents_by_line" not in asked(corpus, output)
    manifest = json.loads((output / "_manifest.json").read_text())
    manifest["inputs"][0]["name"] = str(corpus / "a.md")
    (output / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(RequestError, match="pass --text-unit line"):
        asked(corpus, output)
    assert asked(corpus, output, text_unit="line")["documents_by_line"]
