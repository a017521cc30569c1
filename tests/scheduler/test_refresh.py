"""A refresh computes only new content, and ends with what a fresh job would write."""

import random
import shutil
from functools import partial

import numpy as np
import pytest
from stops import stopped
from support import BERT, LLAMA, TINY, parts_of, read, texts, write_rows

import tokenmill
from tokenmill import JobError, RequestError
from tokenmill.io.output import donor_index
from tokenmill.io.output.store import Store
from tokenmill.scheduler import publish
from tokenmill.scheduler.driver import Driver
from tokenmill.tasks.embed.task import EmbedTask
from tokenmill.workers import part, reuse

ROWS = texts(60)
OF_THE_RUN = ("seconds", "tokens_per_second", "output", "rows_computed", "rows_reused")
OF_THE_RUN += ("shards_reused", "rows_added", "rows_removed", "changes", "revision")
JOBS = {
    "embed": ("embed", BERT, {}),
    "chunks": ("embed", BERT, {"long": "chunk", "max_tokens": 12}),
    "template": ("embed", BERT, {"long": "chunk", "max_tokens": 12, "template": "{q} {text}"}),
    "tokens": ("embed", BERT, {"pooling": "none", "dtype": "int8", "keep": "q"}),
    "perplexity": ("perplexity", LLAMA, {"group_by": "q", "per_token": True}),
    "joined": ("perplexity", LLAMA, {"protocol": "hf", "context": 32}),
    "rerank": ("rerank", TINY / "bert-reranker", {"query_column": "q"}),
    "vectors": ("compare", [BERT, TINY / "bert.gguf"], {}),
    "scores": ("compare", [LLAMA, TINY / "llama.gguf"], {}),
}


@pytest.fixture
def corpus(tmp_path):
    for number, name in enumerate(("a.jsonl", "b.jsonl.gz", "sub/c.jsonl")):
        write_rows(tmp_path / "corpus" / name, ROWS[20 * number : 20 * number + 20])
    return tmp_path / "corpus"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def figures(summary):
    return {name: value for name, value in summary.items() if name not in OF_THE_RUN}


def change_at_random(files, chance, new_texts):
    name = chance.choice(sorted(files))
    rows = files[name]
    place = chance.randrange(len(rows) + 1)
    row = {"text": chance.choice([next(new_texts), None, ROWS[0]]), "q": chance.choice("xy")}
    match chance.choice(["insert", "edit", "delete", "rename", "shuffle", "copy"]):
        case "insert":
            rows.insert(place, row)
        case "edit":
            rows[place : place + 1] = [row]
        case "delete":
            del rows[1:place]
        case "rename":
            files[f"{chance.randrange(99)}.jsonl"] = files.pop(name)
        case "shuffle":
            chance.shuffle(rows)
        case "copy":
            files[f"{chance.randrange(99)}.jsonl"] = [*rows[:place], row]


@pytest.mark.parametrize("name", JOBS)
def test_any_changes_end_as_a_fresh_job(tmp_path, out, monkeypatch, request, name):
    task, model, options = JOBS[name]
    chance = random.Random(name)
    if chance.random() < 0.5:
        request.getfixturevalue("a_unit_for_each_file")
    monkeypatch.setattr(part, "_ROW_GROUP_BYTES", 1)
    monkeypatch.setattr("tokenmill.workers.rows._SLICE_ROWS", 3)
    monkeypatch.setattr("tokenmill.workers.rows._TOKENS_IN_SHORT_ROW", 1 << 30)
    monkeypatch.setattr(donor_index, "_ROWS_SORTED_AT_ONCE", 7)
    records = [{"text": text, "q": chance.choice("xy")} for text in ROWS[:24]]
    files = {"a.jsonl": records[:12], "b.jsonl": records[12:]}
    new_texts = iter(texts(99, seed=1))
    corpus = tmp_path / "corpus"

    def run(output):
        return getattr(tokenmill, task)(
            corpus, model, output, shard_rows=8, refresh=True, **options
        )

    for day in range(3):
        shutil.rmtree(corpus, ignore_errors=True)
        for file, rows in files.items():
            write_rows(corpus / file, rows)
        refreshed = run(out)
        fresh = run(tmp_path / f"fresh{day}")
        assert refreshed.table == fresh.table
        assert figures(refreshed) == figures(fresh)
        assert parts_of(out).keys() == parts_of(tmp_path / f"fresh{day}").keys()
        for _ in range(3):
            change_at_random(files, chance, new_texts)


def test_only_new_content_is_computed(corpus, out, computed):
    tokenmill.embed(corpus, BERT, out, shard_rows=7)
    computed.clear()
    write_rows(corpus / "a.jsonl", ["first", *ROWS[:5], "edited", *ROWS[6:15]])
    write_rows(corpus / "0.jsonl", [ROWS[59], ROWS[19], "added"])
    (corpus / "b.jsonl.gz").rename(corpus / "z.jsonl.gz")
    summary = tokenmill.embed(corpus, BERT, out, refresh=True)
    assert sorted(computed) == ["added", "edited", "first"]
    assert (summary.rows, summary.rows_computed, summary.rows_reused) == (59, 3, 56)
    assert summary.table == tokenmill.embed(corpus, BERT).table
    assert tokenmill.embed(corpus, BERT, out).rows_computed == 0


def test_an_unchanged_file_is_not_read_nor_its_parts_written(
    corpus, out, opened, a_unit_for_each_file
):
    tokenmill.embed(corpus, BERT, out, shard_rows=10)
    before = list(parts_of(out).values())
    opened.clear()
    write_rows(corpus / "b.jsonl.gz", ROWS[20:25])
    tokenmill.embed(corpus, BERT, out, refresh=True)
    after = list(parts_of(out).values())
    assert opened == ["b.jsonl.gz"]
    assert (after[:2], after[3:]) == (before[:2], before[4:])
    assert list(parts_of(out)) == [f"part-{number:010}.parquet" for number in range(5)]


@pytest.mark.parametrize("refresh", [None, True])
@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_corpus_can_move(tmp_path, corpus, out, how, refresh):
    table = tokenmill.embed(corpus, BERT, out, shard_rows=7).table
    before = parts_of(out)
    how(corpus, tmp_path / "elsewhere")
    assert tokenmill.embed(tmp_path / "elsewhere", BERT, out, refresh=refresh).table == table
    assert parts_of(out) == before
    assert set(table["_file"].to_pylist()) == {"a.jsonl", "b.jsonl.gz", "sub/c.jsonl"}


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path, out):
    first = write_rows(tmp_path / "x/a.jsonl", ["fig"])
    second = write_rows(tmp_path / "y/a.jsonl", ["owl"])

    def names(inputs, **options):
        return tokenmill.embed(inputs, BERT, out, **options).table["_file"].to_pylist()

    assert names([first]) == ["a.jsonl"]
    assert names([first, second]) == ["a.jsonl", "../y/a.jsonl"]
    assert names([first, second], refresh=True) == ["x/a.jsonl", "y/a.jsonl"]


def test_an_edit_with_the_same_size_and_time_is_seen(corpus, out):
    tokenmill.embed(corpus, BERT, out)
    source = corpus / "a.jsonl"
    twin = shutil.copy2(source, corpus.parent / "twin")
    source.write_bytes(source.read_bytes().replace(b'"10 ', b'"01 '))
    shutil.copystat(twin, source)
    with pytest.raises(RequestError, match=r"a\.jsonl has been edited; pass --refresh"):
        tokenmill.embed(corpus, BERT, out)
    assert tokenmill.embed(corpus, BERT, out, refresh=True).rows_computed == 1


def test_a_stopped_refresh_keeps_the_old_output_and_its_own_work(
    corpus, out, monkeypatch, computed
):
    old = tokenmill.embed(corpus, BERT, out, shard_rows=5).table
    new = texts(20, seed=1)
    write_rows(corpus / "a.jsonl", new)

    def job():
        return tokenmill.embed(corpus, BERT, out, refresh=True)

    assert stopped(monkeypatch, job, [(Store, "commit_part")], 3)
    assert (read(out), (out / "_SUCCESS").exists()) == (old, True)
    write_rows(corpus / "a.jsonl", ["and again", *new])
    computed.clear()
    table = job().table
    assert computed == ["and again", *new[10:]]
    assert table == tokenmill.embed(corpus, BERT).table


def test_a_damaged_part_gives_no_results(corpus, out):
    tokenmill.embed(corpus, BERT, out, shard_rows=20)
    path = out / "part-0000000001.parquet"
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    write_rows(corpus / "a.jsonl", ROWS[1:20])
    summary = tokenmill.embed(corpus, BERT, out, refresh=True)
    assert (summary.rows_computed, summary.table) == (20, tokenmill.embed(corpus, BERT).table)


def test_rows_in_memory_and_other_kept_columns(out):
    tokenmill.embed({"text": ROWS, "id": range(60)}, BERT, out)
    data = {"text": ["new", *ROWS], "id": range(61)}
    summary = tokenmill.embed(data, BERT, out, refresh=True, keep="id")
    assert summary.rows_computed == 1
    assert summary.table == tokenmill.embed(data, BERT, keep="id").table


def test_rows_too_scattered_to_read_are_computed(out, monkeypatch):
    tokenmill.embed(ROWS, BERT, out, shard_rows=2)
    monkeypatch.setattr(reuse, "_LEAST_BYTES_ALLOWED", 5000)
    monkeypatch.setattr(reuse, "_BYTES_READ_IN_A_SECOND", 0)
    summary = tokenmill.embed(ROWS[::-1], BERT, out, refresh=True, shard_rows=60)
    assert 0 < summary.rows_computed < 60
    assert summary.table == tokenmill.embed(ROWS[::-1], BERT).table


@pytest.mark.parametrize("shard_rows", [4, 100])
def test_failed_rows_are_tried_again_only_when_asked(out, monkeypatch, computed, shard_rows):
    run = EmbedTask.run

    def overflowing(task, prepared):
        (vectors,) = run(task, prepared)
        vectors[[prepared.values[row] in ROWS[9:11] for row in prepared.rows]] = np.nan
        return [vectors]

    with monkeypatch.context() as patch:
        patch.setattr(EmbedTask, "run", overflowing)
        assert tokenmill.embed(ROWS, BERT, out, shard_rows=shard_rows).failed_rows == 2
    assert tokenmill.embed(ROWS[1:], BERT, out, refresh=True).failed_rows == 2
    computed.clear()
    summary = tokenmill.embed(ROWS[1:], BERT, out, retry_failed=True)
    assert (computed, summary.rows_computed, summary.failed_rows) == (ROWS[9:11], 2, 0)
    assert summary.table == tokenmill.embed(ROWS[1:], BERT).table
    before = parts_of(out)
    assert tokenmill.embed(ROWS[1:], BERT, out, retry_failed=True).rows_computed == 0
    assert parts_of(out) == before


@pytest.mark.parametrize("options", [{"refresh": True}, {"retry_failed": True}, {"array": "0/2"}])
def test_they_need_an_output(options):
    with pytest.raises(RequestError, match="stored output"):
        tokenmill.embed(ROWS, BERT, **options)


@pytest.mark.parametrize("refresh", [None, True])
def test_a_part_of_a_twin_with_other_rows_is_never_taken(
    tmp_path, out, monkeypatch, a_unit_for_each_file, refresh
):
    for folder, text in (("v1", "good day"), ("v2", "evil eye")):
        write_rows(tmp_path / folder / "a.jsonl", ["fig"])
        write_rows(tmp_path / folder / "b.jsonl", [text])
    write_rows(tmp_path / "v2/c.jsonl", ["owl"])
    for folder in ("v1", "v2"):
        job = partial(tokenmill.embed, tmp_path / folder, BERT, out, refresh=refresh)
        assert stopped(monkeypatch, job, [(Store, "commit_part")], 2)
    table = tokenmill.embed(tmp_path / "v1", BERT, out, refresh=refresh).table
    assert table["text"].to_pylist() == ["fig", "good day"]


def test_the_inputs_change_again_while_a_new_column_is_half_published(
    corpus, out, monkeypatch, a_unit_for_each_file
):
    job = partial(tokenmill.embed, corpus, BERT, out, refresh=True)
    job()
    write_rows(corpus / "0.jsonl", [{"text": "new", "id": 1}])
    assert stopped(monkeypatch, job, [(publish, "_while_owner")], 1)
    write_rows(corpus / "a.jsonl", ROWS[:19])
    summary = job()
    assert (summary.rows_added, summary.rows_removed) == (0, 1)
    assert summary.table == tokenmill.embed(corpus, BERT).table


def test_a_driver_that_is_overtaken_as_it_publishes_deletes_nothing(corpus, out, monkeypatch):
    job = partial(tokenmill.embed, corpus, BERT, out, refresh=True, shard_rows=7)
    job()
    write_rows(corpus / "a.jsonl", ROWS[:10])
    replace_manifest = publish._replace_manifest

    def overtaken(*arguments):
        replace_manifest(*arguments)
        monkeypatch.setattr(publish, "_replace_manifest", replace_manifest)
        job()

    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # as on an object store
    monkeypatch.setattr(publish, "_replace_manifest", overtaken)
    with pytest.raises(JobError, match="taken over"):
        job()
    assert read(out) == tokenmill.embed(corpus, BERT).table


def test_an_overwrite_of_a_stopped_job_has_a_fresh_jobs_order(corpus, out, monkeypatch):
    job = partial(tokenmill.embed, corpus, BERT, out, shard_rows=10)
    assert stopped(monkeypatch, job, [(Store, "commit_part")], 3)
    write_rows(corpus / "0.jsonl", ["first"])
    assert job(overwrite=True).table["text"].to_pylist() == ["first", *ROWS]


def test_a_plain_run_publishes_a_stopped_retry_as_a_revision(out, monkeypatch):
    prepare = EmbedTask.prepare

    def exhausting(task, rows):
        if ROWS[1] in list(rows.values):
            raise MemoryError
        return prepare(task, rows)

    job = partial(tokenmill.embed, ROWS[:4], BERT, out)
    with monkeypatch.context() as patch:
        patch.setattr(EmbedTask, "prepare", exhausting)
        assert job().failed_rows == 1
    assert stopped(monkeypatch, partial(job, retry_failed=True), [(Driver, "check_whole")], 1)
    summary = job()
    assert (summary.failed_rows, summary.revision, summary.rows_added) == (0, 2, 1)
