"""Rows that go through a job as flat arrays, on several threads, get what each gets alone."""

import random
import threading

import numpy as np
import pyarrow as pa
import pytest
from support import BERT, GPT2, LLAMA, SAMPLE, TINY

import tokenmill
from tokenmill.core.ragged import Ragged
from tokenmill.core.text.tokenizer import Tokenizer
from tokenmill.tasks.embed.task import EmbedTask
from tokenmill.workers import results
from tokenmill.workers import rows as shard_rows

WORDS = [*" ".join(SAMPLE[:20]).split(), "雪", "e\u0301", "\n", "", "</s>"]
JOBS = {
    "embed": ("embed", BERT, {}),
    "prompt": ("embed", TINY / "xlm-roberta", {"prompt": "query: ", "max_tokens": 12}),
    "no edges": ("embed", GPT2, {"pooling": "mean", "add_bos": False, "add_eos": False}),
    "perplexity": ("perplexity", LLAMA, {"context": 16, "stride": 5, "per_token": True}),
    "no bos": ("perplexity", GPT2, {"context": 16}),
    "cross-encoder": ("rerank", TINY / "bert-reranker", {"query_column": "query"}),
    "template": (
        "rerank",
        TINY / "qwen3-reranker",
        {"query_column": "query", "rerank_style": "qwen3"},
    ),
}


def corpus(count=150):
    """With repeats, empty texts, long ones and nulls."""
    choose = random.Random(0)
    lengths = choose.choices([0, 1, 2, 5, 9, 30, 120], [1, 2, 2, 9, 9, 3, 1], k=count)
    texts = [" ".join(choose.choices(WORDS, k=length)) for length in lengths]
    texts[7] = None
    rows = choose.choices(texts, k=count)
    return pa.table({"text": rows, "query": choose.choices(["who?", SAMPLE[0], ""], k=count)})


def run(name, **more):
    task, model, options = JOBS[name]
    job = getattr(tokenmill, task)
    return job(corpus(), model, precision="high", workers=0, max_errors=100, **options, **more)


def figures(summary):
    return summary.table, summary.tokens, getattr(summary, "dropped_share", None)


@pytest.mark.parametrize("name", JOBS)
def test_flat_slices_on_threads_give_what_rows_give_one_by_one(monkeypatch, name):
    monkeypatch.setattr("tokenmill.core.text.splitter._CHARACTERS_BEFORE_WORDS", 0)
    whole = run(name, threads=1)
    monkeypatch.setattr(shard_rows, "_SLICE_ROWS", 17)
    monkeypatch.setattr(shard_rows, "_TOKENS_IN_SHORT_ROW", 1 << 30)
    in_slices = run(name, threads=8)
    monkeypatch.setattr(shard_rows, "_SLICE_ROWS", 1)
    monkeypatch.setattr(Tokenizer, "plain_texts", lambda *_: None)
    monkeypatch.setattr(results, "find_hashes", lambda wanted, _: np.arange(len(wanted)))
    one_by_one = run(name, threads=1)
    assert figures(whole) == figures(one_by_one)
    assert figures(in_slices) == figures(one_by_one)


@pytest.mark.parametrize("step", ["prepare", "run", "finish"])
def test_an_interrupt_in_any_step_ends_the_job_and_its_threads(monkeypatch, tmp_path, step):
    def interrupted(*arguments, original=getattr(EmbedTask, step)):  # noqa: B008
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return original(*arguments)

    calls = []
    monkeypatch.setattr(shard_rows, "_SLICE_ROWS", 9)
    monkeypatch.setattr(shard_rows, "_TOKENS_IN_SHORT_ROW", 1 << 30)
    monkeypatch.setattr(EmbedTask, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        tokenmill.embed(corpus(), BERT, tmp_path / "out", threads=2, workers=0, precision="high")
    assert not list(tmp_path.glob("out/*.parquet"))
    assert not [thread for thread in threading.enumerate() if "tokenmill-host" in thread.name]


def test_each_rows_sum_has_the_bits_of_its_own():
    lengths = [0, 1, 7, 8, 9, 130, 0, 9000, 20_000]
    rows = Ragged.with_lengths(np.random.default_rng(0).random(sum(lengths)), lengths)
    assert rows.sums().tolist() == [row.sum() for row in rows.rows()]
