"""A dry run's estimates, against the jobs that they describe."""

import gzip
import json

import numpy as np
import pytest
from support import BERT, LLAMA, texts, write_lines

import tokenmill
from tokenmill.scheduler.dry_run import trial
from tokenmill.system import machine


def size_of(out):
    files = [out] if out.is_file() else out.glob("part-*")
    return sum(file.stat().st_size for file in files)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rows = [
        json.dumps({"text": text, "url": f"https://example.org/{number:09}", "year": number % 30})
        for number, text in enumerate(texts(1500))
    ]
    return write_lines(tmp_path_factory.mktemp("corpus") / "a.jsonl", rows)


@pytest.mark.parametrize(
    ("task", "model", "name", "options", "error"),
    [
        ("embed", BERT, "o.npy", {"dtype": "float16"}, 0),
        ("embed", BERT, "o.jsonl", {}, 0.03),
        ("embed", BERT, "o.parquet", {"keep": ["url"]}, 0.05),
        ("embed", BERT, "o", {"long": "chunk", "max_tokens": 16}, 0.1),
        ("perplexity", LLAMA, "o", {}, 0.1),
        ("perplexity", LLAMA, "o.jsonl", {"per_token": True}, 0.1),
    ],
)
def test_the_outputs_size(corpus, tmp_path, monkeypatch, task, model, name, options, error):
    monkeypatch.setattr(trial, "_is_enough", lambda tried: tried.rows > 250)
    run = getattr(tokenmill, task)
    estimate = run(corpus, model, tmp_path / name, dry_run=True, **options)
    assert not list(tmp_path.iterdir())
    run(corpus, model, tmp_path / name, **options)
    assert estimate.output_bytes == pytest.approx(size_of(tmp_path / name), rel=error)


def test_a_crowd_of_tiny_files_and_a_few_large_ones_both_count(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "_is_enough", lambda tried: tried.rows > 10)
    lines = np.random.default_rng(3).lognormal(1, 2, 1000).astype(int) + 1
    for number, count in enumerate(lines):
        write_lines(tmp_path / f"{number}.txt", ["an owl"] * count)
    assert tokenmill.embed(tmp_path, BERT, dry_run=True).rows == pytest.approx(
        lines.sum(), rel=0.03
    )
    documents = tokenmill.embed(tmp_path, BERT, dry_run=True, text_unit="file")
    assert documents.rows == pytest.approx(1000, rel=0.03)


@pytest.mark.parametrize(
    ("options", "cores"),
    [
        ({}, 2),
        ({"threads": 1}, 2),
        ({"workers": 0, "threads": 1}, 1),
        ({"workers": 0, "threads": 64}, 64),
        ({"workers": 1}, 2),
        ({"workers": 1, "address": "unused:1"}, 1),
        ({"workers": 5000}, 5000),
        ({"array": "3/8"}, 16),
        ({"array": "0/100", "threads": 4}, 400),
        ({"workers": 10, "threads": 4, "address": "unused:1"}, 40),
    ],
)
def test_the_time_is_for_the_workers_that_were_asked_for(monkeypatch, options, cores):
    run_trial = trial.run_trial

    def of_100_core_seconds(job, task, *rest):
        tried = run_trial(job, task, *rest)
        tried.seconds = 100 / task.threads
        return tried

    monkeypatch.setattr(machine, "cpus", lambda: 2)
    monkeypatch.setattr("tokenmill.scheduler.dry_run.estimate.run_trial", of_100_core_seconds)
    estimate = tokenmill.embed(texts(20), BERT, dry_run=True, **options)
    assert estimate.cores == cores
    assert estimate.expected_seconds == pytest.approx(100 / cores, rel=0.02)
    assert ("like this machine's" in str(estimate)) == (cores > 2)


def test_a_refresh_is_estimated_as_a_whole_job_and_says_so(tmp_path):
    tokenmill.embed(texts(5), BERT, tmp_path)
    before = sorted(tmp_path.rglob("*"))
    estimate = tokenmill.embed(texts(6), BERT, tmp_path, refresh=True, dry_run=True)
    assert (estimate.rows, estimate.time_is_upper_bound) == (6, True)
    assert "computing every row" in str(estimate)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_bad_file_is_named_and_the_others_are_estimated(tmp_path):
    for number in range(20):
        (tmp_path / f"{number:02}.txt.gz").write_bytes(gzip.compress(b"an owl\n" * 5))
    (tmp_path / "19.txt.gz").write_bytes(gzip.compress(b"an owl\n")[:-12])
    estimate = tokenmill.embed(tmp_path, BERT, dry_run=True)
    assert estimate.rows == 95
    assert [file["file"][-9:] for file in estimate.bad_files] == ["19.txt.gz"]
    assert "19.txt.gz" in str(estimate)
