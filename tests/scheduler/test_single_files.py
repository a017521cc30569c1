"""A finished single file gives its results to a refresh, with their bits."""

import datetime
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from stops import stopped_at_each_write
from support import BERT, LLAMA, texts

import tokenmill
from tokenmill.io.location import Location
from tokenmill.io.output import read_back, single_file
from tokenmill.io.output.read_back import FileReader, NotResultsError
from tokenmill.scheduler.status import read_status
from tokenmill.tasks.embed.task import EmbedTask

CHUNKS = {"long": "chunk", "max_tokens": 12, "overlap": 2}
CASES = {
    "chunks.parquet": ("embed", BERT, CHUNKS),
    "chunks.jsonl": ("embed", BERT, CHUNKS | {"keep": ["id"], "dtype": "float16"}),
    "tokens.jsonl": ("embed", BERT, {"pooling": "none", "dtype": "int8"}),
    "floats.npy": ("embed", BERT, {"fill": 0}),
    "bytes.npy": ("embed", BERT, {"dtype": "int8", "fill": 0}),
    "scores.jsonl": ("perplexity", LLAMA, {"per_token": True, "group_by": "day"}),
}
ROWS = [*texts(9), None, *texts(4, seed=1)]
EDITED = ["A new first row.", *ROWS[:3], *ROWS[4:], ROWS[0]]


def write_corpus(path, rows):
    """With columns that JSON does not give back."""
    sizes = [len(row or "") for row in rows]
    columns = {
        "id": sizes,
        "text": rows,
        "day": [datetime.date(2020, 1, 1 + size % 3) for size in sizes],
        "blob": [bytes([size % 256]) for size in sizes],
        "weight": [float("nan")] * len(rows),
    }
    pq.write_table(pa.table(columns), path)


def run(folder, name, output=None, **changes):
    task, model, options = CASES[name]
    options = {"shard_rows": 4, "precision": "exact"} | options | changes
    return getattr(tokenmill, task)(
        folder / "in.parquet", model, output or folder / name, **options
    )


def remainders(folder):
    return list(folder.glob("*.tokenmill/_remainders-*"))


@pytest.mark.parametrize("name", CASES)
def test_a_refresh_computes_only_new_rows_and_writes_a_fresh_jobs_bytes(tmp_path, name):
    write_corpus(tmp_path / "in.parquet", ROWS)
    run(tmp_path, name)
    write_corpus(tmp_path / "in.parquet", EDITED)
    summary = run(tmp_path, name, refresh=True)
    assert (summary.rows_computed, summary.rows_reused) == (1, len(EDITED) - 1)
    assert (summary.rows_added, summary.rows_removed) == (2, 1)
    assert len(remainders(tmp_path)) == 1
    assert not list(tmp_path.glob("*/_changed-*")) + list(tmp_path.glob("*/_pending*"))

    right = run(tmp_path, name, output=tmp_path / f"fresh-{name}")
    assert (tmp_path / name).read_bytes() == (tmp_path / f"fresh-{name}").read_bytes()
    for key in ("tokens", "failed_rows", "dropped_share", "nll", "stderr", "groups"):
        assert summary.get(key) == right.get(key)


@pytest.mark.parametrize("name", ["chunks.parquet", "floats.npy"])
def test_only_failed_rows_are_retried(tmp_path, monkeypatch, name):
    write_corpus(tmp_path / "in.parquet", ROWS[:8])
    real_run = EmbedTask.run

    def overflowing(task, prepared):
        (pooled,) = real_run(task, prepared)
        pooled[prepared.rows == 1] = np.inf
        return [pooled]

    with monkeypatch.context() as patch:
        patch.setattr(EmbedTask, "run", overflowing)
        assert run(tmp_path, name).failed_rows == 2
    summary = run(tmp_path, name, retry_failed=True)
    assert (summary.failed_rows, summary.rows_computed) == (0, 2)
    run(tmp_path, name, output=tmp_path / f"fresh-{name}")
    assert (tmp_path / name).read_bytes() == (tmp_path / f"fresh-{name}").read_bytes()


@pytest.mark.parametrize("harm", ["file", "remainders", "no remainders"])
def test_an_edited_file_or_damaged_remainders_donate_nothing(tmp_path, harm):
    name = "floats.npy"
    write_corpus(tmp_path / "in.parquet", ROWS)
    run(tmp_path, name)
    path = tmp_path / name if harm == "file" else remainders(tmp_path)[0]
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 64] = bytes(64)
    path.write_bytes(data)
    if harm == "no remainders":
        path.unlink()
    write_corpus(tmp_path / "in.parquet", EDITED)
    assert run(tmp_path, name, refresh=True).rows_reused == 0
    run(tmp_path, name, output=tmp_path / "fresh.npy")
    assert (tmp_path / name).read_bytes() == (tmp_path / "fresh.npy").read_bytes()
    set_aside = [path.read_bytes() for path in tmp_path.glob("*/_changed-*")]
    assert set_aside == ([data] if harm == "file" else [])


def test_a_stop_at_any_write_of_a_refresh_loses_nothing(tmp_path, monkeypatch):
    name = "chunks.jsonl"
    first = tmp_path / "first"
    work = tmp_path / "work"
    write_corpus(tmp_path / "in.parquet", ROWS[:6])
    run(tmp_path, name, output=first / name)
    write_corpus(tmp_path / "in.parquet", EDITED[:6])
    run(tmp_path, name)
    before = (first / name).read_bytes()
    after = (tmp_path / name).read_bytes()

    def reset():
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(first, work)

    def job():
        return run(tmp_path, name, output=work / name, refresh=True)

    for _ in stopped_at_each_write(monkeypatch, reset, job):
        assert (work / name).read_bytes() in (before, after)
        assert read_status(work / name)["state"] in ("done", "stopped")
        assert job().rows_computed <= 1
        assert (work / name).read_bytes() == after
        assert len(remainders(work)) == 1
    write_corpus(tmp_path / "in.parquet", EDITED[:7])
    assert job().rows_computed == 1


def test_remainders_take_tens_of_bytes_a_row(tmp_path):
    rows = texts(500)
    tokenmill.embed(rows, BERT, tmp_path / "out.npy", precision="exact")
    assert remainders(tmp_path)[0].stat().st_size < 30 * len(rows)


@pytest.mark.parametrize("kind", [np.float16, np.float32])
def test_json_gives_back_every_bit_of_a_vector(tmp_path, kind):
    """7.038531e-26 is the float32 whose shortest form is rounded wrongly by way of a float64."""
    values = np.frombuffer(np.random.default_rng(0).bytes(80_000), kind)
    hard = np.array([0x15AE43FD, 0x15AE43FE, 0x80000000], np.uint32).view(np.float32)
    values = np.append(values[np.isfinite(values)], hard.astype(kind))
    table = pa.table({"embedding": pa.ListArray.from_arrays([0, len(values)], values)})
    with (tmp_path / "a.jsonl").open("wb") as file:
        single_file.write_json_lines([table], file)
    (found,) = FileReader(Location.parse(tmp_path / "a.jsonl"), table.schema).take(1)
    assert found["embedding"].chunk(0).values.to_numpy().tobytes() == values.tobytes()


@pytest.mark.parametrize("seed", range(5))
def test_a_rows_chunks_stay_together_wherever_the_file_is_cut(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(read_back, "_BYTES_AT_ONCE", int(random.integers(1, 200)))
    numbers = np.arange(30).repeat(random.integers(1, 6, 30)).tolist()
    lines = [json.dumps({"_file": None, "_row": number}) + "\n" for number in numbers]
    (tmp_path / "a.jsonl").write_text("".join(lines))
    schema = pa.schema({"_file": pa.string(), "_row": pa.int64()})
    reader = FileReader(Location.parse(tmp_path / "a.jsonl"), schema)
    for start, stop in [(0, 7), (7, 7), (7, 8), (8, 30)]:
        tables = [table["_row"].to_pylist() for table in reader.take(stop - start)]
        assert sum(map(len, map(set, tables))) == stop - start
        assert [n for table in tables for n in table] == [n for n in numbers if start <= n < stop]
    reader.check_end()
    with pytest.raises(NotResultsError):
        list(reader.take(1))
