"""Each file is read once, and each that is left out is counted."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BERT

import tokenmill
from tokenmill import RequestError
from tokenmill.io.source.discovery import find_inputs


def write(root, *names):
    """Each file holds its own name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(ascii(name).strip("'") + "\n")


def embed(source, output=None, **options):
    return tokenmill.embed(source, BERT, output, precision="high", **options)


def found(root, source, **options):
    summary = embed(source, **options)
    skipped = [os.path.relpath(entry["file"], root) for entry in summary.skipped]
    assert summary.skipped_files == len(skipped)
    return summary.table["text"].to_pylist(), skipped


def test_whatever_is_left_out_is_listed(tmp_path):
    write(tmp_path, "a.md", "_index.md", "README.md", "b.png", ".git/config", "sub/README.md")
    (tmp_path / "gone.md").symlink_to("nowhere")
    (tmp_path / "self.md").symlink_to("self.md")
    os.mkfifo(tmp_path / "pipe.txt")
    by_glob = ["README.md", "_index.md", "gone.md", "self.md"]
    assert found(tmp_path, f"{tmp_path}/*.md") == (["a.md"], by_glob)
    others = [".git/config", "b.png", "pipe.txt", "sub/README.md"]
    assert found(tmp_path, tmp_path) == (["a.md"], sorted(by_glob + others))
    assert found(tmp_path, f"{tmp_path}/**/README.md") == (["README.md", "sub/README.md"], [])
    assert found(tmp_path, tmp_path, format="text")[0] == ["a.md", "b.png"]
    with pytest.raises(RequestError, match=r"README.md was left out"):
        embed(tmp_path / "sub")


@pytest.mark.parametrize("pattern", ["", "/**/*.txt", "/*"])
def test_links_neither_double_a_file_nor_loop(tmp_path, pattern):
    root = tmp_path / "corpus"
    write(tmp_path, "corpus/v2/a.txt", "elsewhere/b.txt", "beside.txt")
    (root / "latest").symlink_to("v2")
    (root / "more").symlink_to("../elsewhere")
    (root / "v2/loop").symlink_to(".")
    (root / "v2/up").symlink_to("../..")
    (tmp_path / "elsewhere/back").symlink_to(root)
    summary = embed(f"{root}{pattern}")
    assert summary.table["_file"].to_pylist() == [f"{root}/more/b.txt", f"{root}/v2/a.txt"]
    reasons = {entry["file"]: entry["reason"] for entry in summary.skipped}
    assert reasons[f"{root}/latest/a.txt"] == f"another name for {root}/v2/a.txt"


@pytest.mark.parametrize("first", ["v1", "v1.parquet", "v1.jsonl"])
def test_an_earlier_output_among_the_inputs_is_not_read(tmp_path, first):
    write(tmp_path, "a.txt", "b.txt", "c.txt")
    embed(tmp_path, tmp_path / first)
    assert embed(tmp_path, tmp_path / "v2").rows == 3
    assert embed(f"{tmp_path}/**/*").rows == 3
    assert embed(tmp_path / first).rows == 3  # it is a corpus for whoever names it


def test_partition_columns_are_kept(tmp_path):
    table = pa.table({"body": ["a", "b", "c"], "lang": ["de/AT", "en", None], "month": ["01"] * 3})
    pq.write_to_dataset(table, tmp_path, ["lang", "month"])
    for source in (tmp_path, sorted(tmp_path.glob("*/*/*"))):
        assert embed(source).table.select(range(3)).sort_by("body") == table


def test_odd_names(tmp_path):
    write(tmp_path, "set [1]/a.txt", os.fsdecode(b"set [1]/caf\xe9.txt"), "set 1/b.txt")
    rows = ["set [1]/a.txt", "set [1]/caf\\udce9.txt"]
    assert found(tmp_path, f"{tmp_path}/set [1]/*.txt") == (rows, [])
    assert found(tmp_path, tmp_path / "set [1]") == (rows, [])


def test_each_argument_has_the_folder_that_it_searches(tmp_path):
    write(tmp_path, "a/x.txt", "b/c/y.txt", "d/e/z.txt")
    inputs = find_inputs([tmp_path / "a/x.txt", tmp_path / "b", f"{tmp_path}/d/*/z*"], [])
    assert inputs.folders == [f"{tmp_path}/{name}" for name in "abd"]
    assert inputs.files[0].status_changed == (tmp_path / "a/x.txt").stat().st_ctime_ns
