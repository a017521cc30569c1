"""The jobs in fixtures/format-1-jobs, which both the release that made them and this one run."""

import json
import shutil
from pathlib import Path

TINY = Path(__file__).resolve().parent / "fixtures/tiny"
ROWS = ["fig", "an owl", "two elk"]
LINES = [
    "The owl sat in the old oak.",
    "Two elk crossed the river at dawn, and one came back.",
    "Figs ripen late in the north.",
    "A heron stood in the reeds.",
    "Rain fell on the hills all night.",
    "The mill has not turned for years.",
]
JOINED = {"protocol": "hf", "context": 16}
CHUNKS = {"long": "chunk", "max_tokens": 12, "overlap": 3}
BY_LINE = {"text_unit": "line"}

# By the output's name: the task, its rows or its file in inputs/, its models, and its options.
CASES = {
    "folder": ("embed", ROWS, "bert.gguf", {"prompt": "doc: "}),
    "file.parquet": ("embed", "a.jsonl.gz", "bert.gguf", {"long": "chunk", "max_tokens": 12}),
    "file.jsonl": ("embed", "a.jsonl.gz", "bert.gguf", {"dtype": "float16"}),
    "file.npy": ("embed", "a.jsonl.gz", "bert.gguf", {"dtype": "int8", "fill": 0}),
    "stopped": ("embed", "a.jsonl.gz", "bert.gguf", {}),
    "converted": ("embed", "a.txt", "bert", {}),
    "partitioned": ("embed", "split", "bert.gguf", {}),
    "joined": ("perplexity", "a.txt", "llama.gguf", JOINED),
    "stopped-joined": ("perplexity", "a.txt", "llama.gguf", JOINED),
    "scored": ("perplexity", "a.txt", "llama.gguf", BY_LINE),
    "reranked": ("rerank", "pairs.jsonl", "bert-reranker", {"query_column": "query"}),
    "instructed": (
        "rerank",
        "pairs.jsonl",
        "qwen3-reranker.gguf",
        {"query_column": "query", "prompt": "Find birds"},
    ),
    "compared": ("compare", "a.txt", ["bert.gguf", "bert"], {}),
    "chunked": ("embed", "docs", "bert.gguf", CHUNKS),
    "templated": ("embed", "docs", "bert.gguf", {"template": "{id}: {text}"}),
    "templated-chunks": ("embed", "docs", "bert.gguf", CHUNKS | {"template": "{id}: {text}"}),
    "renamed": ("embed", "docs", "bert.gguf", {"column": "truncated", "shard_rows": None}),
    "ids-only": ("embed", "docs", "bert.gguf", {"keep": ["id"]}),
    "limited": ("embed", "docs", "bert.gguf", {"keep": ["id"], "limit": 4}),
    "docs.npy": ("embed", "docs", "bert.gguf", {}),
    "chats": ("perplexity", "docs", "llama.gguf", {"column": "messages"}),
    "grouped.jsonl": ("perplexity", "docs", "llama.gguf", {"group_by": "even"}),
    # Its summary needs more of each row than format 1 stored.
    "compared-scores": ("compare", "a.txt", ["llama.gguf", "llama"], BY_LINE),
    # A later release mended the results of these.
    "tools": ("perplexity", "tools.jsonl", "llama.gguf", {"column": "messages"}),
    "calls": ("perplexity", "calls.jsonl", "llama.gguf", {"column": "messages"}),
    "cut": ("embed", "a.txt", "cut", {}),
    "prompted": ("rerank", "pairs.jsonl", "prompted", {"query_column": "query"}),
    "bytes": ("embed", "bytes.parquet", "bert.gguf", {}),
}

# Copies of tiny models, with these sentence-transformers settings.
VARIANTS = {
    "cut": ("bert", {"truncate_dim": 16}),
    "prompted": ("bert-reranker", {"prompts": {"query": "find: "}, "default_prompt_name": "query"}),
}


def document(number, text):
    """A row of the files in inputs/docs/. One column has the name of a result."""
    messages = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": text}]
    even = number % 2 == 0
    return {"id": number, "even": even, "text": text, "truncated": text[:20], "messages": messages}


def model_path(name, jobs):
    if name not in VARIANTS:
        return TINY / name
    original, settings = VARIANTS[name]
    folder = jobs / "models" / name
    if not folder.exists():
        shutil.copytree(TINY / original, folder)
        (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
        modules = folder / "modules.json"
        if not modules.exists():
            only = {"path": "", "type": "sentence_transformers.models.Transformer"}
            modules.write_text(json.dumps([only]))
    return folder


def run(tokenmill, name, jobs, output=None, **changes):
    """Run that case on the inputs in the folder `jobs`."""
    task, data, models, options = CASES[name]
    if isinstance(data, str):
        data = jobs / "inputs" / data
    data = changes.pop("data", data)
    if isinstance(models, str):
        models = model_path(models, jobs)
    else:
        models = [model_path(model, jobs) for model in models]
    options = {"shard_rows": 2} | options | changes
    return getattr(tokenmill, task)(data, models, output or jobs / name, **options)
