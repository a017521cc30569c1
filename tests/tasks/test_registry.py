"""One line of the registry gives a task its function, its command and its job file."""

import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BERT, read, write_lines

import tokenmill
from tokenmill import RequestError
from tokenmill.tasks.registry import TASKS, check_options

TEXTS = ["fig", "an owl", "who mends shoes?", "a big star dies", "seven"]
WITH_TOY = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from tokenmill.tasks.registry import TASKS
TASKS["norm"] = "toy:NORM"
from tokenmill.cli.commands import main
main()
"""


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setitem(TASKS, "norm", "toy:NORM")


@pytest.fixture(scope="module")
def norms():
    vectors = tokenmill.load(BERT, precision="high").embed(TEXTS, pooling="mean", normalize=False)
    return np.linalg.norm(vectors, axis=1)


def toy_cli(*arguments):
    command = [sys.executable, "-c", WITH_TOY, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_new_task_has_a_function(registered, norms, tmp_path):
    out = tmp_path / "out"
    summary = tokenmill.norm([*TEXTS, None], BERT, out, factor=3, shard_rows=4)
    assert summary.table["norm"].to_pylist() == [*map(pytest.approx, 3 * norms), None]
    assert summary.total_norm == pytest.approx(3 * norms.sum())
    assert "Total norm" in str(summary)
    assert tokenmill.norm.__doc__ == "Measure the vectors of `data`."

    assert tokenmill.norm([*TEXTS, None], BERT, out, factor=3).shards_reused == 2
    with pytest.raises(RequestError, match="its --factor was 3, not 1"):
        tokenmill.norm([*TEXTS, None], BERT, out)
    assert tokenmill.norm(TEXTS, BERT, dry_run=True).rows == len(TEXTS)


def test_a_new_task_owns_its_options(registered):
    with pytest.raises(RequestError, match="--factor must be a whole number from 1, not 0"):
        tokenmill.norm(TEXTS, BERT, factor=0)
    with pytest.raises(RequestError, match="--pooling does not apply to norm"):
        tokenmill.norm(TEXTS, BERT, pooling="cls")
    with pytest.raises(RequestError, match="--factor does not apply to embed"):
        tokenmill.embed(TEXTS, BERT, factor=2)


def test_a_new_task_has_a_command_and_a_job_file(norms, tmp_path):
    corpus = write_lines(tmp_path / "corpus.txt", TEXTS)
    assert "Multiply each length by this." in toy_cli("norm", "--help")
    summary = json.loads(toy_cli("norm", corpus, "-m", BERT, "--factor", 2, "--json"))
    assert summary["total_norm"] == pytest.approx(2 * norms.sum())

    settings = ['task = "norm"', 'input = "corpus.txt"', 'output = "out"', "factor = 5"]
    toy_cli("run", write_lines(tmp_path / "job.toml", settings), "-m", BERT)
    assert read(tmp_path / "out")["norm"].to_pylist() == pytest.approx(5 * norms)
    assert f"{5 * norms.sum():.2f}" in toy_cli("status", tmp_path / "out")


def test_an_unknown_task_is_an_error():
    assert not hasattr(tokenmill, "norm")
    with pytest.raises(RequestError, match="There is no task norm"):
        check_options("norm", {})


@pytest.mark.parametrize("name", ["embed", "perplexity", "rerank", "compare"])
def test_the_functions_have_their_documented_form(name):
    function = getattr(tokenmill, name)
    model = "models" if name == "compare" else "model"
    parameters = list(inspect.signature(function).parameters)
    assert parameters == ["data", model, "output", "progress", "options"]
    assert function.__name__ == name
    assert function.__doc__
    assert name in dir(tokenmill)
    assert pickle.loads(pickle.dumps(function)) is function
