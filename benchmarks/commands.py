"""Time every command and API call, the cost of each option, and rows of awkward lengths.

python benchmarks/commands.py DATA WORK [PEERS_PYTHON]
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from contenders import tokenmill as command
from measuring import MINILM, SMOLLM, paragraphs, sentences, verdict

import tokenmill

DATA, WORK = (Path(argument).absolute() for argument in sys.argv[1:3])
RERANKER, OUT = "cross-encoder/ms-marco-MiniLM-L6-v2", WORK / "commands"
SHORT, LONG = sentences(DATA), paragraphs(DATA)


def seconds(call: Callable[[], object], repeat: int = 2) -> float:
    def clear() -> None:
        shutil.rmtree(OUT, ignore_errors=True)
        OUT.mkdir(parents=True)

    return min(timeit.repeat(call, clear, repeat=repeat, number=1))


def corpus(name: str, texts: list[str]) -> Path:
    pq.write_table(
        pa.table({"text": texts, "query": ["who wrote it?"] * len(texts)}), WORK / f"{name}.parquet"
    )
    return WORK / f"{name}.parquet"


def calls() -> None:
    print("| Seconds | 10 rows | Large input |\n|---|--:|--:|")
    other = DATA / "all-MiniLM-L6-v2-Q8_0.gguf"
    for task, models, count, options in (
        ("embed", [MINILM], 1000, {}),
        ("rerank", [RERANKER], 500, {"query_column": "query"}),
        ("perplexity", [SMOLLM], 60, {}),
        ("compare", [MINILM, other], 250, {}),
    ):
        arguments = [part for model in models for part in ("-m", model)] + [
            f"--{k.replace('_', '-')}={v}" for k, v in options.items()
        ]
        loaded, found = tokenmill.load(models[0]), {}
        for texts in (SHORT[:10], LONG[:count]):
            path, repeat = corpus("timed", texts), 3 if len(texts) == 10 else 1
            ways = {
                f"`tokenmill {task}`": lambda: command(task, path, *arguments, "-o", OUT),
                f"`tokenmill.{task}()`": lambda: getattr(tokenmill, task)(
                    path, models if task == "compare" else models[0], OUT, **options
                ),
                f"`model.{task}()`": lambda: getattr(loaded, task)(
                    *["who wrote it?"] * (task == "rerank"), texts
                ),
            }
            for name, call in list(ways.items())[: 2 if task == "compare" else 3]:
                found.setdefault(name, []).append(seconds(call, repeat))
        for name, (small, large) in found.items():
            print(f"| {name} | {small:.3f} | {large:.1f} ({count} paragraphs) |")
    for arguments in (
        ["status", OUT],
        ["inspect", MINILM],
        ["tokenize", "-m", MINILM, "a query"],
        ["cache", "list"],
        ["convert", MINILM, "-o", WORK / "m.gguf", "--overwrite"],
    ):
        taken = timeit.timeit(lambda: command(*arguments), number=1)
        print(f"| `tokenmill {arguments[0]}` | {taken:.3f} | |")
    with tempfile.TemporaryDirectory() as cache:
        cold = seconds(
            lambda: command(
                "embed",
                corpus("timed", SHORT[:10]),
                "-m",
                MINILM,
                "-o",
                OUT,
                environment={"TOKENMILL_CACHE": cache},
            ),
            1,
        )
    print(f"\nFirst embed with an empty cache, the model already downloaded: {cold:.1f} s (aim 30)")


def options() -> None:
    """Seconds for each token computed, against a plain run just before, as the machine drifts."""

    def cost(task: Callable, path: Path, model: str, output: str = "v", **chosen: object) -> float:
        shutil.rmtree(OUT, ignore_errors=True)
        began = time.perf_counter()
        tokens = task(path, model, OUT / output, **chosen).tokens
        return (time.perf_counter() - began) / tokens

    mixed = corpus(
        "mixed",
        SHORT[:600] + LONG[:150] + [" ".join(LONG[i : i + 10]) for i in range(200, 300, 10)],
    )
    embedding = [
        {"long": "chunk"},
        {"long": "chunk", "overlap": 64},
        {"long": "average"},
        {"prompt": "passage: "},
        {"template": "{query}: {text}"},
        {"dimensions": 128},
        {"dtype": "float16"},
        {"dtype": "int8"},
        {"dtype": "binary"},
        {"pooling": "none"},
        {"output": "v.parquet"},
        {"output": "v.npy"},
        {"output": "v.jsonl"},
    ]
    scoring = [{"per_token": True}, {"group_by": "query"}, {"prompt_column": "query"}]
    for task, path, model, choices in (
        (tokenmill.embed, mixed, MINILM, embedding),
        (tokenmill.perplexity, corpus("scored", LONG[:16]), SMOLLM, scoring),
    ):
        for chosen in choices:
            ratio = np.median(
                [cost(task, path, model, **chosen) / cost(task, path, model) for _ in range(5)]
            )
            print(f"{task.__name__} {chosen}: {ratio - 1:+.0%}{' OVER 10%' * bool(ratio > 1.1)}")


def lengths() -> None:
    random = np.random.default_rng(0)
    for task, model, sizes, total in (
        (tokenmill.embed, MINILM, (5, 17, 128, 512), 60_000),
        (tokenmill.perplexity, SMOLLM, (5, 512, 8192), 8192),
    ):
        for size in sizes:
            rows = random.integers(1000, 20000, (max(2, total // size), size)).tolist()
            limit = {"max_tokens": 512} if task is tokenmill.embed else {"context": 8192}
            print(
                f"{task.__name__}, rows of {size} tokens: "
                f"{task(rows, model, **limit).tokens_per_second:,.0f} tokens/s"
            )


def query(python: str) -> None:
    model = tokenmill.load(MINILM)
    own = np.median(timeit.repeat(lambda: model.embed(["a query"]), repeat=300, number=1))
    for peer in ("ONNX Runtime f32", "ONNX Runtime int8"):
        arguments = [
            Path(__file__).with_name("peer.py"),
            peer,
            MINILM,
            WORK / "minilm",
            "embed",
            "2",
        ]
        request = json.dumps(["a query", 0, 1, None])
        theirs = float(
            subprocess.run(
                [python, *arguments], input=request, capture_output=True, text=True, check=True
            ).stdout.split()[1]
        )
        print(
            verdict(
                f"One query: {own * 1e6:.0f} us against {theirs * 1e6:.0f} us for {peer}, ratio",
                theirs / own,
                1,
            )
        )


(WORK / "minilm").mkdir(parents=True, exist_ok=True)
calls()
options()
lengths()
if sys.argv[3:]:
    query(sys.argv[3])
