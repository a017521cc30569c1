"""One loaded model, used from many threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BERT, LLAMA, texts

import tokenmill
from tokenmill.core.backends import open_backend

CALLS = {
    BERT: [
        ("embed", {"precision": "high"}),
        ("embed", {"precision": "high", "pooling": "cls", "dimensions": 8}),
        ("embed", {"precision": "exact", "prompt": "search: ", "dtype": "int8"}),
        ("embed", {"precision": "high", "long": "average", "max_tokens": 12}),
        ("embed_query", {"precision": "exact", "normalize": False}),
        ("embed", {"precision": "fast"}),
    ],
    LLAMA: [
        ("perplexity", {}),
        ("perplexity", {"context": 8, "stride": 4}),
        ("perplexity", {"protocol": "lm-eval", "precision": "exact"}),
        ("embed", {"pooling": "mean", "precision": "high"}),
    ],
}
THREADS = 12
ROUNDS = 3


@pytest.mark.parametrize("path", CALLS, ids=["encoder", "decoder"])
def test_threads_with_different_options_get_the_bits_that_each_gets_alone(path, monkeypatch):
    calls = CALLS[path]

    def call(model, thread):
        method, options = calls[thread % len(calls)]
        return getattr(model, method)(texts(20, seed=thread), **options)

    alone = [call(tokenmill.load(path, threads=2), thread) for thread in range(THREADS)]
    opened = []

    def counting(device, models, arithmetic, threads):
        opened.append(arithmetic[0].precision)
        return open_backend(device, models, arithmetic, threads)

    monkeypatch.setattr("tokenmill.tasks.base.open_backend", counting)
    model = tokenmill.load(path, threads=2)
    start = threading.Barrier(THREADS)

    def call_with_the_others(thread):
        start.wait()
        return [call(model, thread) for _ in range(ROUNDS)]

    with ThreadPoolExecutor(THREADS) as threads:
        together = list(threads.map(call_with_the_others, range(THREADS)))
    for right, found in zip(alone, together, strict=True):
        for result in found:
            np.testing.assert_array_equal(result, right)
    assert len(opened) == len(set(opened))  # each precision's weights were loaded once
