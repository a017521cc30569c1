"""Outputs of an earlier release are kept where they are right, and computed again where not."""

import json
import logging
import os
import shutil
import sys

import format_1
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from stops import stop_at, stopped_at_each_write
from support import BERT, FIXTURES, TINY, cli, cli_json, cosines, read, vectors, write_lines

import tokenmill
from tokenmill import RequestError
from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.io import location
from tokenmill.io.output.format_1 import OldPlan
from tokenmill.io.stored_json import from_json
from tokenmill.scheduler.driver import Driver
from tokenmill.scheduler.status import read_status
from tokenmill.tasks.embed.task import EmbedTask
from tokenmill.workers.audit import Audit
from tokenmill.workers.older_rows import StagedRows

OLD = "2"
NEW = str(ARITHMETIC_VERSION)
MENDED = ("tools", "calls", "bytes", "cut", "prompted", "compared-scores")
STILL_RIGHT = [name for name in format_1.CASES if name not in MENDED and "stopped" not in name]


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """What fixtures/make_format_1.py made. The inputs go by the names that it gave them."""
    monkeypatch.setattr(location, "_local_name", lambda path: as_fixture(path, tmp_path))
    jobs = shutil.copytree(FIXTURES / "format-1-jobs", tmp_path / "format-1-jobs")
    for path in jobs.glob("*/_manifest.json"):
        manifest = json.loads(path.read_text())
        for model in manifest["models"]:
            model["source"] = model["source"].replace("/fixtures", str(FIXTURES))
        path.write_text(json.dumps(manifest))
    for path in jobs.glob("*.tokenmill"):  # each single file is older than its job's end
        os.utime(path.with_suffix(""), (0, 0))
    return jobs


def as_fixture(path, tmp_path):
    return path.replace(f"{tmp_path}/format-1-jobs/inputs", "/fixtures/format-1-jobs/inputs")


@pytest.fixture
def audits(monkeypatch):
    """The numbers of the parts that have been audited."""
    audited = []
    records = Audit._records

    def recorded(audit):
        audited.append(audit._part.receipt.number)
        return records(audit)

    monkeypatch.setattr(Audit, "_records", recorded)
    return audited


def run(jobs, name, **changes):
    return format_1.run(tokenmill, name, jobs, **changes)


def fresh(jobs, name, **changes):
    """The same job, from nothing."""
    return run(jobs, name, output=jobs / f"fresh-{name}", overwrite=True, **changes)


def stored_bytes(output):
    paths = [output] if output.is_file() else sorted(output.glob("part-*"))
    return [path.read_bytes() for path in paths]


def rows_of(output):
    if output.suffix == ".npy":
        return [{"embedding": vector} for vector in np.load(output).tolist()]
    if output.suffix == ".jsonl":
        return list(map(json.loads, output.read_text().splitlines()))
    return read(output).to_pylist()


def without(names, rows):
    return [{key: row[key] for key in row if key not in names} for row in rows]


def assert_same_results(found, right, ignored=()):
    """But for the error of the earlier release's arithmetic."""
    floats = ("embedding", "perplexity", "nll", "bits_per_byte", "score", "cosine")
    assert without([*floats, *ignored], found) == without([*floats, *ignored], right)
    for ours, theirs in zip(found, right, strict=True):
        for name in set(floats) & set(theirs):
            if ours[name] != theirs[name]:
                assert ours[name] == pytest.approx(theirs[name], rel=1e-2, abs=1e-2)


def edit_part(path, column, change):
    """As if the earlier release had stored something else there."""
    part = pq.ParquetFile(path)
    table = part.read()
    values = pa.array(change(table[column].to_pylist()), table[column].type)
    table = table.set_column(table.column_names.index(column), column, values)
    receipt = part.metadata.metadata[b"tokenmill"]
    pq.write_table(table.replace_schema_metadata({"tokenmill": receipt}), path)


def edit_documents(jobs):
    """The second of the first file's three rows goes, and a new one comes before them."""
    path = jobs / "inputs/docs/a.jsonl"
    first, _, third = path.read_text().splitlines()
    new = json.dumps(format_1.document(9, "A fox ran over the ice, and then back again."))
    write_lines(path, [new, first, third])


def pretend_to_be_the_next_release(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("tokenmill.") and "ARITHMETIC_VERSION" in vars(module):
            monkeypatch.setattr(module, "ARITHMETIC_VERSION", ARITHMETIC_VERSION + 1)


# Opening


def test_the_fixtures_name_no_real_path():
    for path in FIXTURES.glob("format-1*/**/_*.json"):
        stored = json.loads(path.read_text())
        names = [model["label"] for model in stored.get("models", [])]
        names += [source["name"] for source in stored.get("inputs", [])]
        assert all(name.startswith(("/fixtures/", "(memory)")) for name in names)


def test_each_kind_of_output_opens_and_is_not_changed(jobs):
    before = {path: path.read_bytes() for path in jobs.rglob("*") if path.is_file()}
    for name in (*STILL_RIGHT, *MENDED):
        status = read_status(jobs / name)
        assert status["state"] == "done"
        assert (status["rows_total"], status["shards_done"]) == (status["rows"], status["shards"])
    stopped = read_status(jobs / "stopped")
    assert (stopped["state"], stopped["rows"], stopped["rows_total"]) == ("stopped", 6, 7)
    assert stopped["settings"]["arithmetic_version"] == 2
    tokenmill.load(jobs / "file.npy").embed("fig")
    assert {path: path.read_bytes() for path in jobs.rglob("*") if path.is_file()} == before
    (jobs / "folder/part-0000000000.parquet").unlink()
    assert read_status(jobs / "folder")["state"] == "damaged"


@pytest.mark.parametrize("name", ["folder", "converted"])
def test_its_model_loads_before_and_after_a_rerun(jobs, name):
    table = read(jobs / name)
    for _ in range(2):
        found = tokenmill.load(jobs / name).embed(table["text"].to_pylist())
        assert cosines(found, vectors(table)).min() > 0.9999
        run(jobs, name)


def test_the_first_releases_output_opens_and_a_later_format_does_not(tmp_path):
    """fixtures/format-1 embeds the rows "fig" and None with the tiny bert.gguf, at exact."""
    stored = shutil.copytree(FIXTURES / "format-1", tmp_path / "out")
    status = cli_json("status", stored)
    assert (status["state"], status["rows"], status["failed_rows"]) == ("done", 2, 1)
    assert vectors(read(stored)[:1])[0] == pytest.approx(
        tokenmill.load(BERT, precision="exact").embed("fig"), abs=1e-5
    )
    summary = tokenmill.embed(["fig", None], TINY / "bert.gguf", stored, precision="exact")
    assert summary.arithmetic_versions == {"1": 1}
    manifest = stored / "_manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "upgrade" in cli("status", stored).stderr


# A plain rerun


@pytest.mark.parametrize("name", STILL_RIGHT)
def test_a_finished_output_is_audited_once_and_keeps_its_rows_and_summary(jobs, audits, name):
    before = rows_of(jobs / name)
    old = read_status(jobs / name)
    old_summary = json.loads(next(jobs.glob(f"{name}*/_summary.json")).read_text())
    for _ in range(2):
        summary = run(jobs, name)
        assert audits == list(range(old["shards"]))
        assert (summary.rows_computed, summary.shards_outdated) == (0, 0)
        assert summary.shards_reused == summary.shards == old["shards"]
        assert summary.rows_added == summary.rows_removed == 0 or name == "partitioned"
        assert summary.arithmetic_versions == {OLD: old["shards"]}
        assert without(["lang"], rows_of(jobs / name)) == before
        assert read_status(jobs / name)["state"] == "done"
    for key in ("rows", "tokens", "failed_rows", "truncated_rows", "dropped_share", "chunks"):
        assert summary.get(key) == old_summary.get(key)
    for key in ("nll", "n_scored", "bits_per_byte", "quantiles", "histogram", "worst_rows"):
        assert summary.get(key) == old_summary.get(key)
    assert summary.get("stderr", 0) == pytest.approx(old_summary.get("stderr", 0), rel=1e-9)
    for group, figures in old_summary.get("groups", {}).items():
        assert summary.groups[group] == pytest.approx(figures, rel=1e-9)
    assert not list(jobs.glob("*/_pending*")) + list(jobs.glob("*/_changed-*"))


def test_a_stopped_job_resumes_and_the_summary_names_both_versions(jobs):
    before = rows_of(jobs / "stopped")
    summary = run(jobs, "stopped")
    assert (summary.rows_computed, summary.arithmetic_versions) == (1, {OLD: 3, NEW: 1})
    assert "3 of version 2" in str(summary)
    found = rows_of(jobs / "stopped")
    assert found[:6] == before
    assert_same_results(found, fresh(jobs, "stopped").table.to_pylist(), ignored=["_file"])


def test_a_stopped_joined_job_resumes_despite_its_old_staged_pieces(jobs):
    manifest = json.loads((jobs / "stopped-joined/_manifest.json").read_text())
    staging = jobs / "stopped-joined/_staging"
    staging.mkdir()
    stage = manifest["windows"]["stage"]
    (staging / f"{stage}.json").write_text(json.dumps(manifest["windows"]))
    (staging / f"{stage}-0.arrows").write_bytes(b"no checksum")
    summary = run(jobs, "stopped-joined")
    assert summary.shards_reused == summary.shards - 1
    assert summary.nll == pytest.approx(read_status(jobs / "joined")["nll"], rel=1e-4)
    assert not staging.exists()


@pytest.mark.parametrize(
    ("name", "added"), [("converted", "0.txt"), ("partitioned", "split/lang=de/b.txt")]
)
def test_new_files_follow_the_older_rows_whatever_their_names(jobs, name, added):
    before = rows_of(jobs / name)
    path = jobs / "inputs" / added
    path.parent.mkdir(exist_ok=True)
    write_lines(path, ["added"])
    data = jobs / "inputs" / ("split" if name == "partitioned" else "*.txt")
    for computed in (1, 0):
        summary = run(jobs, name, data=data)
        assert (summary.rows_computed, summary.arithmetic_versions) == (computed, {OLD: 3, NEW: 1})
    *older, new = without(["lang"], rows_of(jobs / name))
    assert older == before
    assert (new["text"], new["_file"]) == ("added", f"/fixtures/format-1-jobs/inputs/{added}")


def test_shards_keep_their_size_if_it_was_given(jobs):
    assert run(jobs, "ids-only", shard_rows=None).shards == 3
    assert run(jobs, "converted", shard_rows=6).shards == 1


@pytest.mark.parametrize(
    ("shard_ends", "given"),
    [
        ([1000, 2000, 3000, 4000], 1000),
        ([700, 1400, 2000, 2700, 3400, 4000], 700),  # the second file was added later
        ([2000, 4000], 2000),
        ([1841, 3682, 4000], None),  # two nominal seconds each
        ([500, 1200, 4000], None),
        ([4000], None),
    ],
)
def test_a_given_shard_size_shows_in_the_cuts(jobs, shard_ends, given):
    plan = from_json((jobs / "ids-only/_manifest.json").read_bytes(), OldPlan)
    plan.shard_ends = shard_ends
    for source in plan.inputs:
        source.pieces = [source.pieces[0]._replace(rows=2000, tokens=50_140, bytes=250_000)]
    assert plan.given_shard_rows(products_per_token=10_616_832) == given


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("folder", {"prompt": "query: "}, "--prompt was 'doc: '"),
        ("folder", {"data": ["fig", "an owl", "two elf"]}, "rows in memory"),
        ("stopped", {"keep": ["id"]}, "keeps the columns id,text"),
        ("stopped", {"encoding": "latin-1"}, "--encoding was None"),
        ("instructed", {"prompt": "Find trees"}, "was .*Find birds.*, not"),
        ("instructed", {"prompt": None}, "was .*Find birds.*, not"),
    ],
)
def test_another_job_is_refused_and_changes_nothing(jobs, name, change, named):
    manifest = (jobs / name / "_manifest.json").read_bytes()
    with pytest.raises(RequestError, match=named):
        run(jobs, name, **change)
    assert (jobs / name / "_manifest.json").read_bytes() == manifest


def test_changed_inputs_need_a_refresh(jobs):
    docs = jobs / "inputs/docs"
    shutil.copy(docs / "b.jsonl", docs / "c.jsonl")
    with pytest.raises(RequestError, match=r"one finished file, so .*c.jsonl cannot.*--refresh"):
        run(jobs, "docs.npy")
    (docs / "b.jsonl").write_text((docs / "b.jsonl").read_text().replace("heron", "crane"))
    with pytest.raises(RequestError, match=r"b.jsonl has been edited.*--refresh"):
        run(jobs, "chunked")
    (docs / "b.jsonl").unlink()
    with pytest.raises(RequestError, match=r"b.jsonl is missing now.*--refresh"):
        run(jobs, "chunked")


def test_another_model_is_refused(jobs):
    with pytest.raises(RequestError, match="--model was"):
        tokenmill.embed(jobs / "inputs/a.txt", TINY / "xlm-roberta", jobs / "converted")


@pytest.mark.parametrize("name", ["folder", "stopped", "file.parquet"])
def test_it_can_be_overwritten(jobs, name):
    with pytest.raises(RequestError, match="--overwrite"):
        tokenmill.embed(["new"], BERT, jobs / name)
    tokenmill.embed(["new"], BERT, jobs / name, overwrite=True)
    assert read(jobs / name)["text"].to_pylist() == ["new"]
    assert read_status(jobs / name)["state"] == "done"


def test_an_overwrite_of_a_finished_job_keeps_nothing(jobs):
    assert run(jobs, "converted", overwrite=True).arithmetic_versions == {NEW: 3}


# A refresh


@pytest.mark.parametrize(
    "name", ["chunked", "templated", "templated-chunks", "renamed", "chats", "grouped.jsonl"]
)
def test_kept_columns_let_an_edited_corpus_reuse_its_rows(jobs, monkeypatch, name):
    monkeypatch.delattr(StagedRows, "stage")  # no input is read for the audit
    before = rows_of(jobs / name)
    edit_documents(jobs)
    summary = run(jobs, name, refresh=True)
    assert (summary.rows_computed, summary.rows_reused, summary.shards_outdated) == (1, 5, 0)
    assert (summary.rows_added, summary.rows_removed) == (1, 1)
    found = rows_of(jobs / name)
    assert without(["_file"], found[-3:]) == without(["_file"], before[-3:])
    right = fresh(jobs, name, precision=summary.precision)
    assert_same_results(found, rows_of(jobs / f"fresh-{name}"))
    assert summary.get("stderr", 0) == pytest.approx(right.get("stderr", 0), rel=0.3)


@pytest.mark.parametrize("name", ["ids-only", "docs.npy"])
def test_without_them_the_rows_of_unchanged_files_are_reused_even_if_moved(jobs, name):
    before = rows_of(jobs / name)
    edit_documents(jobs)
    moved = (jobs / "inputs/docs").rename(jobs / "inputs/moved")
    summary = run(jobs, name, data=moved, refresh=True)
    assert (summary.rows_computed, summary.rows_reused, summary.shards_outdated) == (3, 3, 0)
    assert (summary.rows_added, summary.rows_removed) == (3, 3)
    found = rows_of(jobs / name)
    assert without(["_file"], found[3:]) == without(["_file"], before[3:])
    fresh(jobs, name, data=moved, precision=summary.precision)
    assert found[:3] == rows_of(jobs / f"fresh-{name}")[:3]


@pytest.mark.parametrize("name", ["ids-only", "docs.npy"])
def test_a_stopped_refresh_from_the_wrong_inputs_loses_no_row(jobs, monkeypatch, name):
    wrong = write_lines(jobs / "wrong.jsonl", [json.dumps(format_1.document(9, "wrong"))])
    stop_at(monkeypatch, Driver, "compute", lambda: run(jobs, name, data=wrong, refresh=True))
    assert run(jobs, name, refresh=True).rows_computed == 0


@pytest.mark.parametrize("name", ["ids-only", "docs.npy"])
def test_the_shares_of_an_array_upgrade_an_output_once(jobs, audits, name):
    before = rows_of(jobs / name)
    assert run(jobs, name, array="1/2").state == "waiting"
    assert run(jobs, name, array="0/2").arithmetic_versions == {OLD: 3}
    assert sorted(audits) == [0, 1, 2]
    assert rows_of(jobs / name) == before


def test_an_edit_that_keeps_the_size_gives_no_row_another_rows_result(jobs):
    path = jobs / "inputs/docs/b.jsonl"
    write_lines(path, path.read_text().splitlines()[::-1])
    summary = run(jobs, "ids-only", refresh=True)
    assert summary.rows_computed == 3
    assert_same_results(summary.table.to_pylist(), fresh(jobs, "ids-only").table.to_pylist())


# The audit


@pytest.mark.parametrize(
    ("name", "row", "outdated"), [("tools", 2, 1), ("calls", 1, 1), ("bytes", 3, 0)]
)
def test_only_a_row_that_a_mend_changed_is_computed(jobs, monkeypatch, name, row, outdated):
    before = stored_bytes(jobs / name)
    stop_at(monkeypatch, Driver, "compute", lambda: run(jobs, name))
    assert stored_bytes(jobs / name) == before
    assert read_status(jobs / name)["state"] == "done"

    summary = run(jobs, name)
    assert (summary.rows_computed, summary.shards_outdated) == (1, outdated)
    right = fresh(jobs, name, precision=summary.precision).table.drop_columns("_file")
    assert summary.table.drop_columns("_file").take([row]) == right.take([row])
    assert_same_results(summary.table.to_pylist(), right.to_pylist(), ignored=["_file"])


@pytest.mark.parametrize(
    ("name", "cause"), [("prompted", "other tokens"), ("compared-scores", "summary needs")]
)
def test_an_output_that_cannot_be_kept_is_computed_again_whole(jobs, caplog, name, cause):
    with caplog.at_level(logging.INFO, "tokenmill"):
        summary = run(jobs, name)
    assert cause in caplog.text
    assert (summary.shards_outdated, summary.arithmetic_versions) == (3, {NEW: 3})
    assert summary.table.drop_columns("_file") == fresh(jobs, name).table.drop_columns("_file")
    assert run(jobs, name).shards_reused == 3


def test_vectors_that_were_normalised_after_a_truncate_dim_need_the_option(jobs):
    with pytest.raises(RequestError, match=r"--normalize was True, not False \(from the model"):
        run(jobs, "cut")
    assert run(jobs, "cut", normalize=True).arithmetic_versions == {OLD: 3}


def test_an_input_with_other_rows_today_gives_no_content(jobs):
    path = jobs / "docs.npy.tokenmill/_manifest.json"
    manifest = json.loads(path.read_text())
    manifest["inputs"][0]["pieces"][0][0] = 2
    manifest["inputs"][1]["pieces"][0][0] = 4
    path.write_text(json.dumps(manifest))
    assert run(jobs, "docs.npy").rows_computed == 6


@pytest.mark.parametrize(
    ("column", "change", "computed", "outdated"),
    [
        ("embedding", lambda rows: [rows[0], rows[0]], 2, 1),
        ("text", lambda rows: [rows[0], "another"], 6, 3),
        ("_error", lambda rows: [None, "it failed then"], 1, 0),
        ("_row", lambda rows: [rows[0], rows[0]], 2, 1),
        ("n_tokens", lambda rows: [rows[0], rows[1] + 1], 6, 3),
    ],
)
def test_the_audit_finds_each_kind_of_difference(jobs, column, change, computed, outdated):
    edit_part(jobs / "converted/part-0000000001.parquet", column, change)
    summary = run(jobs, "converted")
    assert (summary.rows_computed, summary.shards_outdated) == (computed, outdated)
    assert ("of an earlier release were computed again" in str(summary)) == (outdated > 0)
    right = fresh(jobs, "converted", precision=summary.precision).table
    assert summary.table.drop_columns("_file")[3:4] == right.drop_columns("_file")[3:4]


def test_damage_is_found_by_the_audit_and_then_by_a_checksum(jobs):
    first, second, _ = sorted((jobs / "converted").glob("part-*"))
    data = first.read_bytes()
    first.write_bytes(data[:4] + bytes(400) + data[404:])
    assert run(jobs, "converted").shards_reused == 2

    data = bytearray(second.read_bytes())
    data[500] ^= 1
    second.write_bytes(data)
    assert read_status(jobs / "converted")["state"] == "damaged"
    assert run(jobs, "converted").arithmetic_versions == {OLD: 1, NEW: 2}


def test_workers_on_ray_audit_parts(jobs):
    summary = run(jobs, "docs.npy", workers=1)
    assert (summary.workers, summary.arithmetic_versions) == (1, {OLD: 3})


@pytest.mark.parametrize(("wrong", "outdated"), [(5, 1), (6, 0), (23, 1)])
def test_the_sample_has_both_ends_and_every_fragile_row(tmp_path, monkeypatch, wrong, outdated):
    rows = [f"{line} {number}" for number in range(4) for line in format_1.LINES]
    rows[5] = "owl " * 12
    real_run = EmbedTask.run

    def wrongly(task, prepared):
        (pooled,) = real_run(task, prepared)
        pooled[wrong : wrong + 1] *= -1
        return [pooled]

    with monkeypatch.context() as patch:
        patch.setattr(EmbedTask, "run", wrongly)
        tokenmill.embed(rows, BERT, tmp_path, precision="fast")
    pretend_to_be_the_next_release(monkeypatch)
    summary = tokenmill.embed(rows, BERT, tmp_path, precision="fast")
    assert (summary.shards_outdated, summary.rows_computed) == (outdated, 24 * outdated)


# Single files, which format 1 kept no checksum of


@pytest.mark.parametrize("how", ["wrong", "cut"])
def test_a_single_file_that_differs_is_replaced_by_a_whole_one(jobs, monkeypatch, how):
    out = jobs / "file.npy"
    stored = np.load(out)
    np.save(out, stored[::-1] if how == "wrong" else stored[:3])
    before = out.read_bytes()
    stop_at(monkeypatch, Driver, "check_whole", lambda: run(jobs, "file.npy"))
    assert out.read_bytes() == before
    summary = run(jobs, "file.npy")
    assert (summary.shards_outdated, summary.arithmetic_versions) == (4, {NEW: 4})
    assert cosines(np.load(out)[:6], stored[:6]).min() > 0.999
    assert [path.read_bytes() for path in jobs.glob("*/_changed-*")] == [before]
    assert read_status(out)["state"] == "done"


def test_an_edit_that_no_audit_sees_is_not_lost(jobs):
    out = jobs / "file.jsonl"
    out.write_text(out.read_text().replace('{"id":1,', '{"id":1,"label":"elk",'))
    edited = out.read_bytes()
    assert run(jobs, "file.jsonl").rows_computed == 0
    assert [path.read_bytes() for path in jobs.glob("*/_changed-*")] == [edited]


def test_a_matrix_must_have_as_many_tokens_as_its_summary_says(jobs):
    path = jobs / "docs.npy.tokenmill/_summary.json"
    summary = json.loads(path.read_text())
    path.write_text(json.dumps(summary | {"tokens": summary["tokens"] + 1}))
    assert run(jobs, "docs.npy").rows_computed == 6


def test_the_value_of_fill_is_never_taken_for_a_vector(jobs):
    out = jobs / "docs.npy"
    right = np.load(out)
    filled = right.copy()
    filled[4] = 0
    np.save(out, filled)
    edit_documents(jobs)
    assert run(jobs, "docs.npy", refresh=True).rows_computed == 4
    assert cosines(np.load(out)[4], right[4]) > 0.9999


# Stops


@pytest.mark.parametrize("name", ["converted", "file.parquet"])
def test_a_stopped_audit_goes_on_where_it_was(jobs, monkeypatch, audits, name):
    stop_at(monkeypatch, Audit, "commit", lambda: run(jobs, name), passes=2)
    assert read_status(jobs / name)["state"] == "done"
    summary = run(jobs, name)
    assert audits == list(range(summary.shards))
    assert summary.shards_reused == summary.shards


@pytest.mark.parametrize(
    ("name", "refresh"), [("stopped", False), ("ids-only", True), ("docs.npy", True)]
)
def test_a_stop_at_any_write_loses_nothing(jobs, tmp_path, monkeypatch, name, refresh):
    edit_documents(jobs)
    work = tmp_path / "work"
    out = work / name
    before = rows_of(jobs / name)

    def reset():
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        for path in jobs.glob(f"{name}*"):
            if path.name in (name, f"{name}.tokenmill"):
                copy = shutil.copytree if path.is_dir() else shutil.copy2
                copy(path, work / path.name)

    def job():
        return run(jobs, name, output=out, refresh=refresh, shard_rows=4)

    def names_besides_logs():
        return sorted(path.name[:12] for path in work.rglob("*") if path.parent.name != "_log")

    reset()
    versions = job().arithmetic_versions
    right = stored_bytes(out)
    after = rows_of(out)
    names = names_besides_logs()
    for _ in stopped_at_each_write(monkeypatch, reset, job):
        if out.is_file() or (out / "_SUCCESS").exists():
            assert rows_of(out) in (before, after)
        assert read_status(out)["state"] in ("done", "stopped")
        assert job().arithmetic_versions == versions
        assert stored_bytes(out) == right
        assert names_besides_logs() == names


# Format 2, with an earlier arithmetic version


@pytest.mark.parametrize("name", ["stopped", "ids-only", "joined", "file.jsonl", "file.npy"])
def test_a_second_upgrade_audits_again_and_cannot_be_undone(jobs, monkeypatch, audits, name):
    first = run(jobs, name)
    before = rows_of(jobs / name)
    audits.clear()
    with monkeypatch.context() as patch:
        pretend_to_be_the_next_release(patch)
        second = run(jobs, name)
    assert (second.rows_computed, second.arithmetic_versions) == (0, first.arithmetic_versions)
    assert second.get("stderr") == first.get("stderr")
    assert len(audits) == first.shards
    assert rows_of(jobs / name) == before
    with pytest.raises(RequestError, match="later tokenmill"):
        run(jobs, name)
    with pytest.raises(RequestError, match="later tokenmill"):
        tokenmill.load(jobs / name)


@pytest.mark.parametrize(("name", "computed"), [("chunked", 1), ("ids-only", 2)])
def test_a_later_release_refreshes_this_ones_output(jobs, monkeypatch, name, computed):
    out = jobs / f"fresh-{name}"
    fresh(jobs, name)
    edit_documents(jobs)
    pretend_to_be_the_next_release(monkeypatch)
    with pytest.raises(RequestError, match="--refresh"):
        run(jobs, name, output=out)
    summary = run(jobs, name, output=out, refresh=True)
    assert summary.rows_computed == computed
    assert summary.table == run(jobs, name, output=jobs / "right").table
