"""What every task promises the scheduler: `prepare` without a model, and `agree`."""

import pickle
import subprocess
import sys
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from support import BERT, LLAMA, TINY, texts

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.io.source.reading import Reading
from tokenmill.job.job import make_job
from tokenmill.tasks.base import Rows
from tokenmill.tasks.registry import check_options
from tokenmill.tasks.results import PARENT
from tokenmill.tasks.totals import Totals

VALUES = ["An owl sat on a fence.", *texts(5), None, " ".join(texts(12, seed=1))]
ROWS = Rows(VALUES)
CASES = {
    "embed": ("embed", [BERT], {}),
    "chunks": ("embed", [BERT], {"long": "chunk", "overlap": 4}),
    "average": ("embed", [BERT], {"long": "average", "dtype": "float16"}),
    "tokens": ("embed", [BERT], {"pooling": "none", "long": "error"}),
    "int8": ("embed", [BERT], {"dtype": "int8"}),
    "binary": ("embed", [BERT], {"dtype": "binary"}),
    "perplexity": ("perplexity", [LLAMA], {"context": 16, "per_token": True}),
    "rerank": ("rerank", [TINY / "bert-reranker"], {}),
    "compare vectors": ("compare", [BERT, TINY / "bert.gguf"], {}),
    "compare scores": ("compare", [LLAMA, TINY / "llama.gguf"], {}),
}


def make(case, precision="exact"):
    name, paths, given = CASES[case]
    models = [open_model(path) for path in paths]
    job, _ = make_job(name, models, check_options(name, given), Reading("text", input_type="text"))
    job = job.with_arithmetic([Arithmetic(precision)] * len(models))
    rows = Rows(VALUES, ["who?"] * len(VALUES)) if name == "rerank" else ROWS
    return job, job.make_task(models, 1), rows


def replaced(table, name, values):
    column = pa.array(values, table[name].type)
    return table.set_column(table.column_names.index(name), name, column)


@pytest.mark.parametrize("case", CASES)
def test_prepare_tells_each_rows_tokens_and_error(case):
    _, task, rows = make(case)
    prepared = task.prepare(rows)
    assert "backend" not in vars(task)
    tokens = [0] * len(VALUES)
    errors = {}
    for result in task.compute(rows).to_pylist():
        tokens[result[PARENT]] += result["n_tokens"] or 0
        if result["_error"]:
            errors[result[PARENT]] = result["_error"]
    assert prepared.n_tokens.tolist() == tokens
    assert prepared.errors == errors
    assert errors[6] == "the value is null"


@pytest.mark.parametrize("case", CASES)
def test_an_outline_has_the_results_whole_numbers_and_hidden_columns(case):
    _, task, rows = make(case)
    outline = task.outline(task.prepare(rows))
    assert "backend" not in vars(task)
    results = task.compute(rows)
    for field in results.schema:
        if field.name.startswith("\0"):
            assert outline.schema.field(field.name) == field
        if pa.types.is_integer(field.type) or field.name == "_error":
            assert outline[field.name] == results[field.name]


@pytest.mark.parametrize("groups", [None, list("aabbbcde")])
def test_estimates_from_a_summary_give_that_summary_again(groups):
    _, task, rows = make("perplexity")
    task.reading = replace(task.reading, group_column=groups and "group")

    def summary_of(results):
        totals = Totals()
        task.count(results, totals, groups)
        return msgspec.to_builtins(task.summarize(totals, None))

    results = task.compute(rows)
    before = summary_of(results)
    blank = replaced(results, "\0squares", [0] * len(results))
    after = summary_of(task.with_estimates(blank, task.totals_behind(before), groups))
    assert after["stderr"] == pytest.approx(before["stderr"], rel=1e-9)
    for name, group in before.get("groups", {}).items():
        error = after["groups"][name]["stderr"] or 0
        assert error == pytest.approx(group["stderr"] or 0, rel=1e-9)


def test_prepare_loads_no_kernels():
    script = """
import pickle, sys
for job, rows in pickle.load(sys.stdin.buffer):
    job.make_task([model.open() for model in job.models], 1).prepare(rows)
assert "numba" not in sys.modules
"""
    jobs = [(job, rows) for job, _, rows in map(make, CASES)]
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(jobs), check=True)


@pytest.mark.parametrize("case", CASES)
def test_results_agree_across_precisions_but_not_with_other_counts_or_errors(case):
    _, task, rows = make(case)
    exact = task.compute(rows)
    high = make(case, "high")[1].compute(rows)
    stored = high.select(["_error", "n_tokens", *task.fields()])
    assert task.agree(stored, exact, "high")
    assert task.agree(stored[:0], exact[:0], "exact")
    assert not task.agree(stored[1:], exact, "fast")

    first_tokens, *other_tokens = exact["n_tokens"].to_pylist()
    assert not task.agree(
        replaced(exact, "n_tokens", [first_tokens + 1, *other_tokens]), exact, "fast"
    )
    other_errors = exact["_error"].to_pylist()[1:]
    assert not task.agree(replaced(exact, "_error", ["failed", *other_errors]), exact, "fast")


def turned(vector, cosine):
    vector = np.array(vector, np.float64)
    across = np.roll(vector, 1)
    across -= vector * (across @ vector) / (vector @ vector)
    across *= np.linalg.norm(vector) / np.linalg.norm(across)
    return (cosine * vector + np.sqrt(1 - cosine**2) * across).tolist()


@pytest.mark.parametrize(
    ("precision", "inside", "outside"),
    [("exact", 0.999991, 0.999989), ("high", 0.99991, 0.99989), ("fast", 0.991, 0.989)],
)
def test_vectors_agree_down_to_the_precisions_cosine(precision, inside, outside):
    _, task, rows = make("embed")
    table = task.compute(rows)
    first, *others = table["embedding"].to_pylist()
    near = replaced(table, "embedding", [turned(first, inside), *others])
    far = replaced(table, "embedding", [turned(first, outside), *others])
    assert task.agree(table, near, precision)
    assert not task.agree(table, far, precision)


@pytest.mark.parametrize(
    ("case", "column", "change"),
    [
        ("embed", "embedding", lambda row: [1.1 * x for x in row["embedding"]]),
        ("int8", "embedding_scale", lambda row: 1.1 * row["embedding_scale"]),
        ("binary", "embedding", lambda row: [row["embedding"][0] ^ 3, *row["embedding"][1:]]),
        ("perplexity", "nll", lambda row: row["nll"] + 0.05 * row["n_scored"]),
        ("rerank", "score", lambda row: row["score"] + 0.3),
        ("compare vectors", "cosine", lambda row: [0.99]),
        ("compare scores", "kl", lambda row: [0.05]),
    ],
)
def test_one_changed_row_is_too_far_for_high_and_not_for_fast(case, column, change):
    _, task, rows = make(case)
    table = task.compute(rows)
    first = table.to_pylist()[0]
    changed = replaced(table, column, [change(first), *table[column].to_pylist()[1:]])
    assert not task.agree(table, changed, "high")
    assert task.agree(table, changed, "fast")


@pytest.mark.parametrize("case", ["chunks", "perplexity", "rerank"])
def test_a_repetitive_row_is_fragile_at_8_bits(case):
    values = ["The quick brown fox jumps over a lazy dog.", "a " * 40]
    rows = Rows(values, ["who?"] * 2 if case == "rerank" else None)
    task = make(case, "fast")[1]
    assert 1 in task.fragile_rows(task.prepare(rows))
    task = make(case, "exact")[1]
    assert task.fragile_rows(task.prepare(rows)) == []
