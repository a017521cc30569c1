"""Each file is read once, and each that is left out is counted."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from support import BERT, cli_json, read

import tokenmill
from tokenmill import RequestError
from tokenmill.io.location import Location
from tokenmill.io.source import listing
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
    return [text.strip() for text in summary.table["text"].to_pylist()], skipped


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
    assert summary.table["_file"].to_pylist() == ["more/b.txt", "v2/a.txt"]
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


REPOSITORY = [
    ".github/ci.yml",
    ".venv/lib/site.py",
    "README.md",
    "_temporary/0.jsonl",
    "data/a.jsonl",
    "data/old/a.jsonl",
    "docs/_posts/b.md",
    "docs/a.md",
    "logo.png",
    "pkg/__init__.py",
    "pkg/docs/README.md",
    "pkg/icon.png",
    "pkg/main.py",
    "web/chart.js/a.md",
    "web/x.js",
]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The test's folder, listed as an object store is."""
    name = "s3://bucket"
    storage = fs.SubTreeFileSystem(str(tmp_path.parent), fs.LocalFileSystem())
    root = Location(name, tmp_path.name, storage)
    parse = Location.parse
    monkeypatch.setattr(Location, "parse", lambda text: root if text == name else parse(text))
    return name


def chosen(root, *arguments, **globs):
    files = find_inputs(arguments or [root], [], **globs).files
    return " ".join(os.path.relpath(file.name, root) for file in files)


@pytest.mark.parametrize(
    ("include", "exclude", "names"),
    [
        ("*.py", "", "pkg/__init__.py pkg/main.py"),
        ("*.md", "web", "README.md docs/_posts/b.md docs/a.md pkg/docs/README.md"),
        ("*.md", "docs/ chart.*", "README.md"),
        ("*.md", "/docs web/**", "README.md pkg/docs/README.md"),
        ("/*.md *.png", "pkg/*", "README.md logo.png"),
        ("docs/*.md", "", "docs/a.md"),
        ("./docs/*.md", "a.md/", "docs/a.md"),
        ("**/docs/*.md", "", "docs/a.md pkg/docs/README.md"),
        ("pkg", "", "pkg/__init__.py pkg/main.py"),
        ("pkg/**", "__init__.py", "pkg/main.py"),
        ("*.jsonl", "", "data/a.jsonl data/old/a.jsonl"),
        ("*.js", "", "web/x.js"),
        (".github/*.yml", "", ".github/ci.yml"),
        ("", "*.md old", "data/a.jsonl"),
    ],
)
def test_include_and_exclude(tmp_path, bucket, include, exclude, names):
    write(tmp_path, *REPOSITORY)
    globs = {"include": include.split(), "exclude": exclude.split()}
    assert chosen(tmp_path, **globs) == names
    remote = find_inputs([bucket], [], **globs).files
    assert " ".join(file.name.removeprefix(f"{bucket}/") for file in remote) == names


def test_many_remote_arguments_are_found_in_their_folders_listing(tmp_path, bucket, monkeypatch):
    names = [f"in/{number}.txt" for number in range(9)]
    write(tmp_path, *names)
    monkeypatch.setattr(listing, "_FEW_ARGUMENTS", 4)
    monkeypatch.delattr(Location, "info")
    uris = [f"{bucket}/{name}" for name in names]
    files = find_inputs(uris, [], exclude=[uris[0]]).files
    assert [(file.name, file.size) for file in files] == [(uri, 9) for uri in uris[1:]]


def test_a_bad_file_is_excluded_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["in/a/1.txt", "in/b/2.txt"]
    write(tmp_path, *names)
    for glob in ("2.txt", "b", "b/2.txt", "in/b/2.txt", "./in/b", "in/b/*", f"{tmp_path}/in/b/2.*"):
        for arguments in (["in"], ["in/*/*.txt"], ["in/a", "in/b"], names):
            assert chosen(tmp_path, *arguments, exclude=[glob]) == names[0], (glob, arguments)


def test_globs_that_choose_nothing_are_pointed_out(tmp_path):
    write(tmp_path, *REPOSITORY)
    inputs = find_inputs([tmp_path / "pkg", tmp_path / "data"], [], include=["*.py"], exclude=["x"])
    assert (len(inputs.files), inputs.idle_globs) == (2, ["--exclude 'x'"])
    with pytest.raises(RequestError, match=r"No file matches --include '\*.py,\*.md'"):
        chosen(tmp_path, include=["*.py,*.md"])
    with pytest.raises(RequestError, match=r"ci.yml was left out \(a name that starts"):
        chosen(tmp_path, include=["*.yml"])
    with pytest.raises(RequestError, match="is named outright"):
        chosen(tmp_path, tmp_path / "README.md", include=["*.py"])


def test_globs_on_the_command_line_and_in_a_job_file(tmp_path):
    write(tmp_path / "in", "a.txt", "b.txt", "c.log", "d.log")
    job = f'task="embed"\ninput="in"\nmodel="{BERT}"\noutput="out"\ninclude=["*.txt", "*.log"]'
    (tmp_path / "job.toml").write_text(job)
    cli_json("run", tmp_path / "job.toml", "--exclude", "b*", "--exclude", "c*")
    assert read(tmp_path / "out")["text"].to_pylist() == ["a.txt", "d.log"]


def test_a_folder_that_cannot_be_listed_stops_the_job_unless_it_is_not_wanted(
    tmp_path, monkeypatch
):
    write(tmp_path, "a.txt", "locked/b.txt", ".locked/c.txt")
    list_names = os.listdir
    entered = []

    def listdir(path):
        entered.append(os.path.basename(path))
        if path.endswith("locked"):
            raise PermissionError
        return list_names(path)

    monkeypatch.setattr(os, "listdir", listdir)
    assert chosen(tmp_path, exclude=["locked"]) == "a.txt"
    assert "locked" not in entered
    for argument in (tmp_path, f"{tmp_path}/*/*.txt", f"{tmp_path}/**/*.txt"):
        with pytest.raises(RequestError, match=r"/locked: permission denied.*--exclude"):
            chosen(tmp_path, argument, include=["*.txt"])


def test_each_argument_has_the_folder_that_it_searches(tmp_path):
    write(tmp_path, "a/x.txt", "b/c/y.txt", "d/e/z.txt")
    inputs = find_inputs([tmp_path / "a/x.txt", tmp_path / "b", f"{tmp_path}/d/*/z*"], [])
    assert inputs.folders == [f"{tmp_path}/{name}" for name in "abd"]
    assert inputs.files[0].status_changed == (tmp_path / "a/x.txt").stat().st_ctime_ns
