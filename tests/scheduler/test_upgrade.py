"""Outputs of an earlier release are kept where they are right, and computed again where not."""

import json
import logging
import shutil
import sys

import format_1
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BERT, FIXTURES, TINY, cli, cli_json, cosines, read, vectors, write_lines

import tokenmill
from tokenmill import RequestError
from tokenmill.core.arithmetic import ARITHMETIC_VERSION
from tokenmill.io import checksum
from tokenmill.io.output.store import Store
from tokenmill.io.source.inputs import InputFile
from tokenmill.scheduler.status import read_status
from tokenmill.workers.worker import Worker

OLD = "2"
NEW = str(ARITHMETIC_VERSION)
MENDED = ("tools", "calls", "bytes", "cut", "prompted")
STILL_RIGHT = [name for name in format_1.CASES if name not in MENDED and "stopped" not in name]


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """What fixtures/make_format_1.py made. The inputs go by the names that it gave them."""
    jobs = shutil.copytree(FIXTURES / "format-1-jobs", tmp_path / "format-1-jobs")
    for path in jobs.glob("*/_manifest.json"):
        manifest = json.loads(path.read_text())
        for model in manifest["models"]:
            model["source"] = model["source"].replace("/fixtures", str(FIXTURES))
        path.write_text(json.dumps(manifest))
    real_name = InputFile.name.fget
    name = property(lambda file: real_name(file).replace(str(tmp_path), "/fixtures"))
    monkeypatch.setattr(InputFile, "name", name)
    return jobs


@pytest.fixture
def audits(monkeypatch):
    """The shards that have been audited."""
    audited = []
    audit = Worker.audit

    def recorded(worker, shard, *rest):
        audited.append(shard.index)
        return audit(worker, shard, *rest)

    monkeypatch.setattr(Worker, "audit", recorded)
    return audited


def run(jobs, name, **changes):
    return format_1.run(tokenmill, name, jobs, **changes)


def fresh(jobs, name, **changes):
    """The results of the same job, from nothing."""
    return run(jobs, name, output=jobs / "fresh", overwrite=True, **changes).table


def stored_bytes(output):
    paths = [output] if output.is_file() else sorted(output.glob("part-*"))
    return [path.read_bytes() for path in paths]


def edit_part(path, column, change):
    """As if the earlier release had stored something else there."""
    part = pq.ParquetFile(path)
    table = part.read()
    values = pa.array(change(table[column].to_pylist()), table[column].type)
    table = table.set_column(table.column_names.index(column), column, values)
    receipt = part.metadata.metadata[b"tokenmill"]
    pq.write_table(table.replace_schema_metadata({"tokenmill": receipt}), path)


def stop_at(monkeypatch, owner, step, job, passes=0):
    real = getattr(owner, step)
    calls = []

    def stopping(*arguments):
        if len(calls) == passes:
            raise KeyboardInterrupt
        calls.append(step)
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, stopping)
        with pytest.raises(KeyboardInterrupt):
            job()


def test_the_fixtures_name_no_real_path():
    for path in FIXTURES.glob("format-1*/**/_*.json"):
        stored = json.loads(path.read_text())
        names = [model["label"] for model in stored.get("models", [])]
        names += [source["name"] for source in stored.get("inputs", [])]
        assert all(name.startswith(("/fixtures/", "(memory)")) for name in names)


def test_each_kind_of_output_opens(jobs):
    for name in (*STILL_RIGHT, *MENDED):
        assert read_status(jobs / name)["state"] == "done"
    stopped = read_status(jobs / "stopped")
    assert (stopped["state"], stopped["rows"], stopped["rows_total"]) == ("stopped", 6, 7)
    assert stopped["settings"]["arithmetic_version"] == 2
    (jobs / "folder/part-0000000000.parquet").unlink()
    assert read_status(jobs / "folder")["state"] == "damaged"


@pytest.mark.parametrize("name", ["folder", "converted"])
def test_its_model_loads_before_and_after_a_rerun(jobs, name):
    table = read(jobs / name)
    for _ in range(2):
        found = tokenmill.load(jobs / name).embed(table["text"].to_pylist())
        assert cosines(found, vectors(table)).min() > 0.9999
        run(jobs, name)


@pytest.mark.parametrize("name", STILL_RIGHT)
def test_a_finished_output_is_audited_once_and_is_already_done(jobs, audits, name):
    before = stored_bytes(jobs / name)
    old = read_status(jobs / name)
    for _ in range(2):
        summary = run(jobs, name)
        assert audits == list(range(old["shards"]))
        assert (summary.shards_reused, summary.shards_outdated) == (old["shards"], 0)
        assert summary.arithmetic_versions == {OLD: old["shards"]}
        assert (summary.tokens, summary.get("nll")) == (old["tokens"], old.get("nll"))
        assert stored_bytes(jobs / name) == before
        assert read_status(jobs / name)["state"] == "done"


def test_a_stopped_job_resumes_and_the_summary_names_both_versions(jobs):
    before = stored_bytes(jobs / "stopped")
    summary = run(jobs, "stopped")
    assert summary.arithmetic_versions == {OLD: 3, NEW: 1}
    assert "3 of version 2" in str(summary)
    assert stored_bytes(jobs / "stopped")[:3] == before
    right = fresh(jobs, "stopped")
    assert summary.table.drop_columns("embedding") == right.drop_columns("embedding")
    assert cosines(vectors(summary.table[:6]), vectors(right[:6])).min() > 0.9999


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
    ("name", "added"), [("converted", "b.txt"), ("partitioned", "split/lang=fr/b.txt")]
)
def test_new_files_follow_the_older_parts(jobs, name, added):
    before = stored_bytes(jobs / name)
    path = jobs / "inputs" / added
    path.parent.mkdir(exist_ok=True)
    write_lines(path, ["added"])
    data = jobs / "inputs" / ("split" if name == "partitioned" else "*.txt")
    for reused in (3, 4):
        summary = run(jobs, name, data=data)
        assert (summary.shards_reused, summary.arithmetic_versions) == (reused, {OLD: 3, NEW: 1})
    assert stored_bytes(jobs / name)[:3] == before
    assert summary.table["text"].to_pylist() == [*format_1.LINES, "added"]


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


@pytest.mark.parametrize("name", ["tools", "bytes"])
def test_only_the_part_that_a_mend_changed_is_computed_again(jobs, monkeypatch, name):
    before = stored_bytes(jobs / name)
    stop_at(monkeypatch, Store, "commit_part", lambda: run(jobs, name))
    assert stored_bytes(jobs / name) == before
    assert read_status(jobs / name)["shards_done"] == len(before) - 1

    summary = run(jobs, name)
    assert summary.arithmetic_versions == {OLD: len(before) - 1, NEW: 1}
    assert stored_bytes(jobs / name)[0] == before[0]
    assert summary.table[2:4] == fresh(jobs, name, precision=summary.precision)[2:4]


def test_a_default_prompt_that_was_ignored_is_followed_now(jobs):
    summary = run(jobs, "prompted")
    assert (summary.shards_outdated, summary.arithmetic_versions) == (3, {NEW: 3})
    assert summary.table == fresh(jobs, "prompted")
    assert run(jobs, "prompted").shards_reused == 3


def test_vectors_that_were_normalised_after_a_truncate_dim_need_the_option(jobs):
    with pytest.raises(RequestError, match=r"--normalize was True, not False \(from the model"):
        run(jobs, "cut")
    assert run(jobs, "cut", normalize=True).arithmetic_versions == {OLD: 3}


def test_an_input_with_other_columns_today_is_computed_again_whole(jobs, monkeypatch, caplog):
    before = stored_bytes(jobs / "calls")
    stop_at(monkeypatch, Store, "commit_part", lambda: run(jobs, "calls"))
    assert stored_bytes(jobs / "calls") == before
    assert read_status(jobs / "calls")["state"] == "done"
    with caplog.at_level(logging.INFO, "tokenmill"):
        summary = run(jobs, "calls")
    assert "the column messages is now kept as string" in caplog.text
    assert (summary.shards_outdated, summary.arithmetic_versions) == (1, {NEW: 1})
    assert summary.table == fresh(jobs, "calls")


def test_an_input_with_other_rows_today_is_computed_again_whole(jobs):
    path = jobs / "converted/_manifest.json"
    manifest = json.loads(path.read_text())
    manifest["inputs"][0]["pieces"][0][0] = manifest["shard_ends"][-1] = 5
    path.write_text(json.dumps(manifest))
    assert run(jobs, "converted").table == fresh(jobs, "converted")


@pytest.mark.parametrize(
    ("column", "change", "outdated"),
    [
        ("embedding", lambda rows: [rows[0], rows[0]], 1),
        ("text", lambda rows: [rows[0], "another"], 1),
        ("_error", lambda rows: [None, "it failed then"], 1),
        ("_row", lambda rows: [rows[0], 9], 1),
        ("n_tokens", lambda rows: [rows[0], rows[1] + 1], 3),
    ],
)
def test_the_audit_finds_each_kind_of_difference(jobs, column, change, outdated):
    edit_part(jobs / "converted/part-0000000001.parquet", column, change)
    summary = run(jobs, "converted")
    assert (summary.shards_outdated, summary.shards_reused) == (outdated, 3 - outdated)
    assert f"{outdated} shards of an earlier release were computed again" in str(summary)
    assert summary.table[2:4] == fresh(jobs, "converted", precision=summary.precision)[2:4]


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


@pytest.mark.parametrize("name", ["converted", "file.parquet"])
def test_a_stopped_audit_goes_on_where_it_was(jobs, monkeypatch, audits, name):
    stop_at(monkeypatch, Worker, "audit", lambda: run(jobs, name), passes=2)
    assert read_status(jobs / name)["state"] == "done"
    summary = run(jobs, name)
    assert audits == list(range(summary.shards))
    assert summary.shards_reused == summary.shards


@pytest.mark.parametrize("how", ["wrong", "cut"])
def test_a_single_file_that_differs_is_replaced_by_a_whole_one(jobs, monkeypatch, how):
    out = jobs / "file.npy"
    stored = np.load(out)
    np.save(out, stored[::-1] if how == "wrong" else stored[:3])
    before = out.read_bytes()
    stop_at(monkeypatch, Store, "commit_part", lambda: run(jobs, "file.npy"), passes=2)
    assert out.read_bytes() == before
    summary = run(jobs, "file.npy")
    assert (summary.shards_reused, summary.arithmetic_versions) == (2, {NEW: 4})
    assert cosines(np.load(out)[:6], stored[:6]).min() > 0.999
    assert [path.read_bytes() for path in jobs.glob("*/_changed-*")] == [before]
    assert read_status(out)["state"] == "done"


def test_workers_on_ray_audit_parts(jobs):
    summary = run(jobs, "folder", workers=1)
    assert (summary.workers, summary.arithmetic_versions) == (1, {OLD: 2})


def test_a_fragile_row_is_always_in_the_sample(tmp_path, monkeypatch):
    rows = [f"{line} {number}" for number in range(4) for line in format_1.LINES]
    rows[5] = "owl " * 12
    tokenmill.embed(rows, BERT, tmp_path, precision="fast")
    part = tmp_path / "part-0000000000.parquet"
    right = read(part)
    edit_part(part, "embedding", lambda found: [*found[:5], [-x for x in found[5]], *found[6:]])
    with part.open("rb+") as file:
        reseal(file)
    pretend_to_be_the_next_release(monkeypatch)
    assert tokenmill.embed(rows, BERT, tmp_path, precision="fast").shards_outdated == 1
    assert read(tmp_path) == right


def reseal(file):
    table = pq.read_table(file)
    receipt = pq.read_metadata(file).metadata[b"tokenmill"]
    file.seek(0)
    file.truncate()
    with pq.ParquetWriter(file, table.schema.remove_metadata()) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"tokenmill": receipt, checksum.PARQUET_KEY: checksum.BLANK})
    checksum.seal_parquet(file)


def pretend_to_be_the_next_release(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("tokenmill.") and "ARITHMETIC_VERSION" in vars(module):
            monkeypatch.setattr(module, "ARITHMETIC_VERSION", ARITHMETIC_VERSION + 1)


@pytest.mark.parametrize("name", ["stopped", "file.jsonl"])
def test_a_second_upgrade_audits_again_and_cannot_be_undone(jobs, monkeypatch, audits, name):
    first = run(jobs, name)
    audits.clear()
    with monkeypatch.context() as patch:
        pretend_to_be_the_next_release(patch)
        assert run(jobs, name).arithmetic_versions == first.arithmetic_versions
    assert audits == list(range(first.shards))
    with pytest.raises(RequestError, match="later tokenmill"):
        run(jobs, name)
    with pytest.raises(RequestError, match="later tokenmill"):
        tokenmill.load(jobs / name)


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
