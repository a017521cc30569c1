"""An output's lists of changes keep an index up to date."""

import datetime
import decimal
import json
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import ChangingCorpus, changes_in, check_by_place, place, rows_of
from support import BERT, ROOT, read, write_lines

import tokenmill
from tokenmill.scheduler.changes import pairing
from tokenmill.scheduler.changes.pairing import RECORD, Fate, Side, pair_up
from tokenmill.scheduler.changes.value_hashes import hash_columns
from tokenmill.tasks.embed.task import EmbedTask

OPTIONS = {"workers": 0, "threads": 1, "precision": "high"}
MANUAL = ROOT / "docs/refresh.md"
CHUNKS = {"long": "chunk", "max_tokens": 32}


def embed(source, output, **options):
    return tokenmill.embed(source, BERT, output, **OPTIONS | options)


def write_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))


def by_id(rows):
    index = {}
    for row in rows:
        values = {name: value for name, value in row.items() if name not in ("_file", "_row")}
        index[row["id"], row.get("chunk")] = values
    return index


def check_by_id(old_rows, changes, new_rows):
    """The list names exactly the ids whose rows differ."""
    old = by_id(old_rows)
    new = by_id(new_rows)
    removed = by_id(line["before"] for line in changes if line["change"] == "removed")
    added = by_id(line["after"] for line in changes if line["change"] == "added")
    assert {id for id, _ in removed} == {key[0] for key in old if old[key] != new.get(key)}
    assert {id for id, _ in added} == {key[0] for key in new if new[key] != old.get(key)}
    return len({id for id, _ in added}), len({id for id, _ in removed})


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (1, CHUNKS), (2, {"keep": "label"}), (3, {"keep": "text"} | CHUNKS)],
)
def test_changes_turn_the_old_rows_into_the_new(tmp_path, monkeypatch, seed, options):
    monkeypatch.setattr(pairing, "_RECORDS_IN_A_BUCKET", 8)
    corpus = ChangingCorpus(tmp_path / "in", seed)
    output = tmp_path / "out"
    assert embed(corpus.folder, output, shard_rows=7, **options).changes is None
    for _ in range(4):
        old_rows = rows_of(output)
        corpus.change()
        summary = embed(corpus.folder, output, shard_rows=7, refresh=True, **options)
        changes = changes_in(summary.changes)
        check_by_place(old_rows, [summary.changes], rows_of(output))
        old_count = len({place(row)[:2] for row in old_rows})
        assert summary.rows == old_count + summary.rows_added - summary.rows_removed
        if "keep" not in options:
            counts = check_by_id(old_rows, changes, rows_of(output))
            assert counts == (summary.rows_added, summary.rows_removed)


def test_the_manual_updates_indexes_that_missed_refreshes(tmp_path):
    manual = {}
    exec("\n".join(re.findall(r"```python(.*?)```", MANUAL.read_text(), re.DOTALL)), manual)
    corpus = ChangingCorpus(tmp_path / "in", seed=4)
    output = tmp_path / "out"

    def indexes():
        rows = read(output).to_pylist()
        of_ids = {row["id"]: row["embedding"] for row in rows}
        return of_ids, {(row["_file"], row["_row"]): row["embedding"] for row in rows}

    seen = embed(corpus.folder, output).revision
    of_ids, of_places = indexes()
    for _ in range(3):
        corpus.change(times=4)
        embed(corpus.folder, output, refresh=True)
    assert manual["update_by_id"](of_ids, output, seen) == 4
    assert manual["update_by_place"](of_places, output, seen) == 4
    assert (of_ids, of_places) == indexes()


def lines_of(path):
    """Each as its change, and its places before and after."""
    lines = []
    for line in changes_in(path):
        places = [place(line[side])[:2] for side in ("before", "after") if side in line]
        lines.append((line["change"], *places))
    return lines


def test_equal_rows_keep_their_places_and_a_renamed_file_only_moves(tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    write_lines(source / "a.txt", ["same", "same", "same"])
    write_lines(source / "b.txt", ["other"])
    embed(source, tmp_path / "out")
    write_lines(source / "a.txt", ["new", "same", "same"])
    (source / "b.txt").rename(source / "c.txt")
    assert lines_of(embed(source, tmp_path / "out", refresh=True).changes) == [
        ("removed", ("a.txt", 0)),
        ("moved", ("b.txt", 0), ("c.txt", 0)),
        ("added", ("a.txt", 0)),
    ]
    again = embed(source, tmp_path / "out", refresh=True)
    assert (again.revision, again.rows_added, again.changes) == (2, 0, None)


def test_an_id_that_becomes_text_is_listed_in_both_types(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [{"id": 1, "text": "a"}])
    embed(source, tmp_path / "out")
    write_rows(source, [{"id": 1, "text": "a"}, {"id": "x", "text": "b"}])
    removed, *added = changes_in(embed(source, tmp_path / "out", refresh=True).changes)
    assert removed["before"]["id"] == 1
    assert [line["after"]["id"] for line in added] == ["1", "x"]


def test_views_nested_in_a_kept_column_are_listed(tmp_path):
    tags = pa.list_(pa.struct({"name": pa.string_view()}))
    for name in ("old", "new"):
        table = pa.table({"text": ["a", "b"], "tags": pa.array([None, [{"name": name}]], tags)})
        pq.write_table(table, tmp_path / "a.parquet")
        summary = embed(tmp_path / "a.parquet", tmp_path / "out", refresh=True)
    removed, added = changes_in(summary.changes)
    assert removed["before"]["tags"] == [{"name": "old"}]
    assert added["after"]["tags"] == [{"name": "new"}]


@pytest.mark.parametrize("name", ["out.jsonl", "out.npy"])
def test_a_single_file_has_its_lists_beside_it(tmp_path, name):
    source = write_lines(tmp_path / "a.txt", ["one", "two"])
    embed(source, tmp_path / name)
    write_lines(source, ["two", "three"])
    summary = embed(source, tmp_path / name, refresh=True)
    assert summary.changes == str(tmp_path / f"{name}.tokenmill/_changes/0000000002.parquet")
    assert lines_of(summary.changes) == [
        ("removed", ("a.txt", 0)),
        ("moved", ("a.txt", 1), ("a.txt", 0)),
        ("added", ("a.txt", 1)),
    ]


def test_a_revision_that_cannot_be_listed_leaves_a_gap(tmp_path):
    source = write_lines(tmp_path / "a.txt", ["one", "two"])
    output = tmp_path / "out"
    embed(source, output, shard_rows=1)
    (output / "part-0000000000.parquet").write_bytes(b"damaged")
    write_lines(source, ["two"])
    damaged = embed(source, output, refresh=True)
    assert (damaged.revision, damaged.changes) == (2, None)

    write_lines(source, ["three"])
    embed(source, output, refresh=True)
    assert [path.name for path in output.glob("_changes/*")] == ["0000000003.parquet"]

    (output / "_changes/notes.txt").write_text("The user's own.")
    overwritten = embed(source, output, overwrite=True)
    assert (overwritten.revision, overwritten.changes) == (4, None)
    assert [path.name for path in output.glob("_changes/*")] == ["notes.txt"]


def test_a_retried_row_is_removed_and_added(tmp_path, monkeypatch):
    source = write_lines(tmp_path / "a.txt", ["one", "two"])
    run = EmbedTask.run

    def with_first_vector_spoiled(task, prepared):
        outputs = run(task, prepared)
        outputs[0][0] = np.nan
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(EmbedTask, "run", with_first_vector_spoiled)
        assert embed(source, tmp_path / "out").failed_rows == 1
    removed, added = changes_in(embed(source, tmp_path / "out", retry_failed=True).changes)
    assert removed["before"].pop("_error")
    assert removed["before"] == added["after"]


def paired(folder, old, new):
    """The outcomes of records with those signatures. Every pair must be equal."""
    sides = []
    for name, signatures in (("before", old), ("after", new)):
        records = np.zeros(len(signatures), RECORD)
        records["signature"] = signatures
        records["row"] = np.arange(len(signatures))
        sides.append(Side(folder / name, max(len(old), len(new))))
        for some in np.array_split(records, 9):
            sides[-1].add(some)
    of_old, of_new = pair_up(*sides)
    is_paired = of_new["fate"] != Fate.UNPAIRED
    partners = of_new["row"][is_paired]
    assert np.array_equal(old[partners], new[is_paired])
    assert np.array_equal(np.sort(partners), np.flatnonzero(of_old["fate"] != Fate.UNPAIRED))
    return of_old, of_new


def test_records_are_paired_as_multisets(tmp_path, monkeypatch):
    monkeypatch.setattr(pairing, "_RECORDS_IN_A_BUCKET", 50)
    old, new = np.split(np.random.default_rng(0).zipf(1.3, 1600), [700])
    of_old, of_new = paired(tmp_path, old, new)
    assert Counter(old[of_old["fate"] == Fate.UNPAIRED]) == Counter(old) - Counter(new)
    assert Counter(new[of_new["fate"] == Fate.UNPAIRED]) == Counter(new) - Counter(old)
    stayed = np.flatnonzero(of_new["fate"] == Fate.STAYED)
    assert np.array_equal(stayed, np.flatnonzero(old == new[:700]))


def test_a_bucket_that_is_too_large_is_paired_in_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(pairing, "_MOST_RECORDS_AT_ONCE", 100)
    old = np.random.default_rng(0).zipf(2, 700)
    of_old, _ = paired(tmp_path, old, np.insert(old, 3, 0))
    assert np.count_nonzero(of_old["fate"] == Fate.UNPAIRED) <= 7  # the last of each slice


def hashes(*values, kind=None):
    return hash_columns([("a", pa.array([None, *values], kind).slice(1))], len(values)).tolist()


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([None, 0, 1, -1, 2**63 - 1, 2**63 - 2], None),
        ([0.0, 0.5, 1e300, 2e300, float("inf"), float("nan")], None),
        ([None, "", "a", "ab", "\u6261"], None),
        ([None, True, False], None),
        ([None, [], [None], [0], [0, 0], [1, 2], [2, 1], [1, None], [None, 1]], None),
        ([[[1], [2]], [[1, 2]], [[1, 2], []], [[], [1, 2]]], None),
        ([None, {"a": None}, {"a": 1}, {"b": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 1}], None),
        ([[], [("a", 1)], [("a", 2)], [("b", 1)]], pa.map_(pa.string(), pa.int8())),
        ([[1, 2], [2, 1], None], pa.list_(pa.int8(), 2)),
        ([1, 2], pa.timestamp("ns", "UTC")),
        ([1, 2], pa.duration("s")),
        ([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)], None),
        ([decimal.Decimal("1.5"), decimal.Decimal("1.25")], None),
        ([b"a" * 16, b"\xff" * 16], pa.uuid()),
    ],
)
def test_other_values_have_other_hashes(values, kind):
    found = hashes(*values, kind=kind)
    assert len(set(found)) == len(values)
    assert hashes(*reversed(values), kind=kind) == found[::-1]


def test_a_wider_type_changes_no_hash_unless_it_makes_text():
    assert hashes(1, kind=pa.int8()) == hashes(1) == hashes(1.0) != hashes("1")
    assert hashes("a") == hashes("a", kind=pa.large_string())
    assert hashes({"a": [1]}) == hashes({"b": None, "a": [1.0]})
