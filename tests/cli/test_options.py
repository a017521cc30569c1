"""No option is accepted and ignored. A newly declared one fails here until it has a case."""

import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from support import BERT, LLAMA, TINY, cli, edited, vectors

import tokenmill
from tokenmill import RequestError, TokenmillError
from tokenmill.core.backends.cpu.backend import CpuBackend
from tokenmill.options import flag
from tokenmill.scheduler.executor import Executor
from tokenmill.tasks.registry import all_options, tasks_with

LONG = "the cobbler mends old shoes by the river every day " * 3
CHAT = [{"role": "user", "content": "who"}, {"role": "assistant", "content": "me"}]
ROWS = {
    "text": [f"a [SEP] </s> {LONG}", "tides", "Green door"],
    "body": ["one", "two", "three"],
    "query": ["who", "why", "how"],
    "ids": ["5 6 7", "8 9", "10 11"],
    "chat": [CHAT] * 3,
}
# Each kind of work: its task, its models, and what it always needs.
WORK = {
    "embed": ("embed", BERT, {}),
    "perplexity": ("perplexity", LLAMA, {}),
    "rerank": ("rerank", None, {"query_column": "query"}),
    "compare vectors": ("compare", [BERT, TINY / "bert.gguf"], {}),
    "compare scores": ("compare", [LLAMA, TINY / "llama.gguf"], {}),
}


@dataclass
class Case:
    """A value that is not the default, and the circumstances in which it matters."""

    value: object
    beside: dict = field(default_factory=dict)
    file: tuple[str, bytes] | None = None
    output: str = "out"
    reranker: str = "bert-reranker"


TABLE = b"text,query\n'a b',c\n"
NULL_ROW = b'{"text": "a b", "query": "c"}\n{"text": null}\n'
CASES = {
    "column": Case("body"),
    "template": Case("{body} {query}"),
    "input_type": Case("ids", {"column": "ids"}),
    "include": Case("b.csv", file=("in/a.csv", TABLE)),
    "exclude": Case("b.csv", file=("in/a.csv", TABLE)),
    "format": Case("csv", file=("a.txt", TABLE)),
    "encoding": Case("cp1252", file=("a.csv", "text,query\né b,c\n".encode())),
    "delimiter": Case(":", file=("a.csv", TABLE.replace(b",", b":"))),
    "quote": Case("'", file=("a.csv", TABLE)),
    "text_unit": Case("paragraph", file=("a.txt", b"a b\nc\n\nd e\n")),
    "header": Case(False, {"column": 0, "query_column": 1}, file=("a.csv", TABLE)),
    "keep": Case("body"),
    "query_column": Case("body"),
    "prompt_column": Case("query"),
    "group_by": Case("query"),
    "limit": Case(2),
    "tokenizer": Case("swapped.json"),
    "add_bos": Case(False),
    "add_eos": Case(False),
    "parse_special": Case(True),
    "pooling": Case("last"),
    "normalize": Case(False),
    "max_tokens": Case(12),
    "long": Case("average", {"max_tokens": 12}),
    "overlap": Case(3, {"max_tokens": 12, "long": "average"}),
    "prompt": Case("find: ", reranker="qwen3-reranker.gguf"),
    "prompt_name": Case("query"),
    "query_prompt": Case("find: "),
    "rerank_style": Case("qwen3", reranker="qwen3-reranker"),
    "dimensions": Case(8),
    "dtype": Case("float16"),
    "fill": Case(1.5, file=("a.jsonl", b'{"text": "a"}\n{"text": null}\n'), output="out.npy"),
    "protocol": Case("lm-eval"),
    "context": Case(8),
    "stride": Case(3, {"context": 8}),
    "chunks": Case(1, {"context": 8, "protocol": "hf"}),
    "per_token": Case(True),
    "chat_turns": Case("assistant", {"column": "chat"}),
    "report": Case("report.html"),
    "precision": Case("exact"),
    "device": Case("tpu"),
    "workers": Case(1),
    "threads": Case(3),
    "address": Case("auto"),
    "shard_rows": Case(1),
    "max_errors": Case(0, file=("a.jsonl", b'{"text": "a b", "query": "c"}\n{"text": 5}\n')),
    "overwrite": Case(True),
    "refresh": Case(True),
    "retry_failed": Case(True, file=("a.jsonl", NULL_ROW)),
    "array": Case("0/2"),
    "dry_run": Case(True),
}


def test_every_option_has_a_case():
    assert CASES.keys() == all_options().keys()


@pytest.fixture
def choices(tmp_path, monkeypatch):
    """The choices that leave no trace in a result. No Ray is started or joined."""
    monkeypatch.chdir(tmp_path)
    seen = set()
    make_engine, wants_ray = CpuBackend.__init__, Executor.wants_ray

    def record_threads(self, models, arithmetic, threads):
        seen.add(("threads", threads))
        make_engine(self, models, arithmetic, threads)

    def record_ray(self, *arguments):
        seen.add(("ray", wants_ray(self, *arguments)))
        return False

    monkeypatch.setattr(CpuBackend, "__init__", record_threads)
    monkeypatch.setattr(Executor, "wants_ray", record_ray)
    return seen


def prepare(tmp_path, work, name):
    """The task, its model, its data, and its options without the one that is tested."""
    task, model, needs = WORK[work]
    case = CASES[name]
    model = model or TINY / case.reranker
    folder = LLAMA if work in ("perplexity", "compare scores") else BERT
    spec = json.loads(Path(folder, "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "swapped.json").write_text(json.dumps(spec))
    data = ROWS
    if case.file:
        data = tmp_path / case.file[0]
        data.parent.mkdir(exist_ok=True)
        data.write_bytes(case.file[1])
    if name in ("include", "exclude"):
        data = shutil.copy(data, data.with_name("b.csv")).parent
    beside = {key: v for key, v in case.beside.items() if task in tasks_with(key)}
    return task, model, data, needs | beside


def run(task, data, model, output, options):
    try:
        return getattr(tokenmill, task)(data, model, output, **options)
    except TokenmillError as error:
        return error


def traces(summary, folder, choices):
    """All that a user could notice of a job, but for its timing and its record of the options."""
    if isinstance(summary, Exception):
        return str(summary)
    noticed = {"choices": set(choices), "files": sorted(path.name for path in folder.iterdir())}
    noticed |= {key: summary.get(key) for key in ("shards", "shards_reused", "groups", "dry_run")}
    if (folder / "out/_SUCCESS").exists():
        noticed["table"] = summary.table.drop_columns("_file").to_pylist()
        noticed["query"] = json.loads((folder / "out/_manifest.json").read_text())["query_prompt"]
    return noticed


def applies(work, name):
    tasks = tasks_with(name)
    if work == "compare vectors":
        return "compare" in tasks and ("embed" in tasks or name == "report")
    if work == "compare scores":
        return "compare" in tasks and "perplexity" in tasks
    return work in tasks and (work, name) not in (("rerank", "input_type"), ("rerank", "text_unit"))


def names(error, name):
    return re.search(f"{flag(name)}|{name}|{flag('no_' + name)}", str(error))


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("name", CASES)
def test_a_job_acts_on_an_option_or_refuses_it(tmp_path, choices, work, name):
    task, model, data, options = prepare(tmp_path, work, name)
    output = tmp_path / CASES[name].output
    given = options | {name: CASES[name].value}
    if not applies(work, name):
        assert isinstance(run(task, data, model, output, given), RequestError)
        return
    outcomes = []
    for each in (options, given):
        shutil.rmtree(output, ignore_errors=True)
        if name in ("overwrite", "retry_failed"):
            run(task, data, model, output, options)
        if name == "refresh":
            run(task, data | {"body": ["a", "b", "c"]}, model, output, options)
        choices.clear()
        outcomes.append(traces(run(task, data, model, output, each), tmp_path, choices))
    without, with_option = outcomes
    assert with_option != without
    if name not in ("max_errors", "device"):  # whose effect is to stop the job
        assert not isinstance(with_option, str)


def call(model, task, options):
    if task == "rerank":
        return model.rerank(ROWS["query"], ROWS, **options)
    return getattr(model, task)(ROWS, **options)


def results(summary):
    if summary.task == "embed":
        return vectors(summary.table)
    return summary.table["score" if summary.task == "rerank" else "perplexity"].to_pylist()


@pytest.mark.parametrize("work", ["embed", "perplexity", "rerank"])
@pytest.mark.parametrize("name", [name for name in CASES if name != "query_prompt"])
def test_a_loaded_model_gives_what_the_job_does_or_refuses(tmp_path, choices, work, name):
    task, model, data, options = prepare(tmp_path, work, name)
    option = {name: CASES[name].value}
    beside = {key: value for key, value in options.items() if key != "query_column"}
    if not all_options()[name].loaded:
        with pytest.raises(RequestError, match=name):
            tokenmill.load(model, **option)
    if not all_options()[name].loaded or task not in tasks_with(name):
        with pytest.raises(RequestError) as raised:
            call(tokenmill.load(model), task, option)
        assert names(raised.value, name)
        return

    job = run(task, data, model, tmp_path / "out", options | option)
    # A stored job restores all but where its rows were, and a tokenizer that it only hashed.
    again = ("column", "template", "input_type", "prompt_column", "tokenizer", "threads")
    repeated = {key: value for key, value in (beside | option).items() if key in again}
    ways = [
        lambda: call(tokenmill.load(model, **beside, **option), task, {}),
        lambda: call(tokenmill.load(model), task, beside | option),
        lambda: call(tokenmill.load(tmp_path / "out", **repeated), task, {}),
    ]
    for way in ways[:2] if isinstance(job, Exception) else ways:
        choices.clear()
        if isinstance(job, Exception):
            with pytest.raises(RequestError, match=re.escape(str(job))):
                way()
        else:
            np.testing.assert_array_equal(way(), results(job))
            assert name != "threads" or ("threads", 3) in choices


@pytest.mark.parametrize("name", [name for name in CASES if all_options()[name].formats])
def test_an_option_about_files_needs_such_a_file(name):
    with pytest.raises(RequestError, match=f"{name.replace('_', '-')} is for"):
        tokenmill.embed(ROWS, BERT, **{name: CASES[name].value})


def test_options_that_could_do_nothing_are_refused(tmp_path):
    with pytest.raises(RequestError, match="context is for perplexity"):
        tokenmill.load(BERT, context=8)
    with pytest.raises(RequestError, match="has no columns"):
        tokenmill.load(BERT).embed(["a"], template="{body}")
    with pytest.raises(RequestError, match="prompt cannot be added to ids"):
        tokenmill.load(BERT).embed([[5, 6]], prompt="find: ")
    with pytest.raises(RequestError, match="embed_query"):
        tokenmill.load(BERT).embed(["a"], query_prompt="find: ")
    with pytest.raises(RequestError, match="give an output"):
        tokenmill.embed(["a"], BERT, query_prompt="find: ")
    with pytest.raises(RequestError, match="--keep"):
        tokenmill.embed(ROWS, BERT, tmp_path / "a.npy", keep="body")
    (tmp_path / "a.txt").write_text("a b\n")
    done = cli("perplexity", tmp_path / "a.txt", "-m", LLAMA, "--per-token")
    assert (done.returncode, "--per-token" in done.stderr) == (2, True)


def test_a_stored_joined_protocol_is_not_swapped_for_another(tmp_path):
    tokenmill.perplexity(ROWS, LLAMA, tmp_path / "out", protocol="hf", context=8)
    with pytest.raises(RequestError, match="protocol='document'"):
        tokenmill.load(tmp_path / "out").perplexity("a b")
    found = tokenmill.load(tmp_path / "out", protocol="document").perplexity(LONG)
    assert found == tokenmill.load(LLAMA, context=8).perplexity(LONG)


def test_a_stored_rerankers_instruction_is_restored(tmp_path):
    model = TINY / "qwen3-reranker.gguf"
    job = tokenmill.rerank(ROWS, model, tmp_path / "out", query_column="query", prompt="Find shoes")
    found = call(tokenmill.load(tmp_path / "out"), "rerank", {})
    np.testing.assert_array_equal(found, results(job))
    assert (found != call(tokenmill.load(model), "rerank", {})).all()


def test_a_query_gets_the_query_prompt(tmp_path):
    plain = edited(tmp_path / "plain.gguf", "bert")
    stored = {"tokenmill.prompts": json.dumps({"query": "ask: ", "document": "doc: "})}
    with_prompts = edited(tmp_path / "prompts.gguf", "bert", stored)

    def prompt_of_a_query(model, **options):
        tokenmill.embed(["a"], model, tmp_path / "out", overwrite=True, precision="high", **options)
        found = tokenmill.load(tmp_path / "out").embed_query("who")
        reference = tokenmill.load(plain, precision="high")
        prompts = ("", "ask: ", "doc: ", "query: ", "passage: ")
        return [prompt for prompt in prompts if (reference.embed(prompt + "who") == found).all()]

    assert prompt_of_a_query(plain) == [""]
    assert prompt_of_a_query(plain, prompt="passage: ", query_prompt="query: ") == ["query: "]
    assert prompt_of_a_query(plain, prompt="passage: ", query_prompt="") == [""]
    assert prompt_of_a_query(with_prompts, prompt_name="document") == ["ask: "]
    assert prompt_of_a_query(with_prompts, query_prompt="query: ") == ["query: "]
    with pytest.raises(RequestError, match=r"'passage: '.*query_prompt="):
        prompt_of_a_query(plain, prompt="passage: ")
