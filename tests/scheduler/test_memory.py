"""Memory follows the batch in hand: not the context, the vocabulary or the corpus."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from support import BERT, edited, write_lines

import tokenmill


def peak_megabytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("length", "limit"), [(5, 2), (8193, 50)])
def test_a_long_context_and_a_large_vocabulary(tmp_path, length, limit):
    """The logits of the long row would take 5 GB."""
    random = np.random.default_rng(0)
    tensors = {"token_embd.weight": random.normal(0, 0.2, (152_000, 32))}
    path = edited(tmp_path / "m.gguf", "qwen3", {"qwen3.context_length": 32768}, tensors)
    options = {"context": 32768, "input_type": "ids", "threads": 1}
    model = tokenmill.load(path, **options)
    model.perplexity([[1, 2]])  # packs the weights
    row = random.integers(0, 152_000, length)
    assert peak_megabytes(lambda: model.perplexity([row])) < limit


def test_a_hundred_times_the_rows(tmp_path):
    script = (
        "import sys, psutil, threading, time, tokenmill\n"
        "options = dict(model=sys.argv[1], precision='high', workers=0, threads=2)\n"
        "options['shard_rows'] = 10_000  # the same in both, so that only the corpus grows\n"
        "job = threading.Thread(target=tokenmill.embed, args=[sys.argv[2]], "
        "kwargs=options | {'output': sys.argv[3]})\n"
        "job.start(); peak = 0\n"
        "while job.is_alive():\n"
        "    peak = max(peak, psutil.Process().memory_info().rss); time.sleep(0.05)\n"
        "print(peak)"
    )
    tokenmill.embed(["compiles the kernels"], BERT, precision="high")
    peaks = []
    for rows in (10_000, 1_000_000):
        corpus, out = write_lines(tmp_path / "a.txt", map(str, range(rows))), tmp_path / str(rows)
        peaks.append(
            int(subprocess.check_output([sys.executable, "-c", script, BERT, corpus, out]))
        )
        assert (out / "_SUCCESS").exists()
    assert peaks[1] - peaks[0] < 120e6  # the vectors alone are 128 MB, and the rows' objects more
