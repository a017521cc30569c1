"""Time the host path of two source trees on one core: all of a job but the model's arithmetic.

python benchmarks/host.py DATA BEFORE AFTER [--rounds 3] [--only embed]

BEFORE and AFTER are folders that hold a `tokenmill/`. Each job goes from a corpus of distinct
texts to its written parts, and starts with no word known. The models have real vocabularies and
write vectors of 384 floats, but their layers are one look-up, and every token's NLL is 1.
It takes about six minutes.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import read_corpora, verdict

TARGET = 3
WIDTH = 64
VECTOR_WIDTH = 384
CONTEXT = 512
WARM_UP_ROWS = 500
VOCABULARIES = {"WordPiece": "bert-bge", "byte-level BPE": "gpt-2", "SentencePiece": "llama-spm"}


class Case(NamedTuple):
    task: str
    vocabulary: str
    corpus: str
    suffix: str = "parquet"


CASES = [
    Case("embed", "WordPiece", "sentences"),
    Case("embed", "byte-level BPE", "sentences"),
    Case("embed", "SentencePiece", "sentences"),
    Case("embed", "WordPiece", "sentences", "jsonl"),
    Case("embed", "WordPiece", "sentences", "txt"),
    Case("embed", "WordPiece", "paragraphs"),
    Case("embed", "byte-level BPE", "paragraphs"),
    Case("perplexity", "byte-level BPE", "sentences"),
    Case("perplexity", "SentencePiece", "sentences"),
    Case("perplexity", "byte-level BPE", "paragraphs"),
    Case("rerank", "WordPiece", "sentences"),
]


def write_corpus(case: Case, texts: list[str], folder: Path) -> Path:
    path = folder / f"corpus.{case.suffix}"
    if case.suffix == "txt":
        path.write_text("\n".join(texts), "utf-8")
    elif case.suffix == "jsonl":
        path.write_text("\n".join(json.dumps({"text": text}) for text in texts), "utf-8")
    elif case.task == "rerank":  # ten documents for each query
        queries = [texts[row // 10 * 10] for row in range(len(texts))]
        pq.write_table(pa.table({"text": texts, "query": queries}), path)
    else:
        pq.write_table(pa.table({"text": texts}), path)
    return path


def tensor_shapes(task: str, vocabulary_size: int) -> dict[str, tuple[int, ...]]:
    """One layer, which a valid file needs and which is never run."""
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"]
    shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": (vocabulary_size, WIDTH)}
    if task == "perplexity":
        matrices.append("ffn_gate")
        for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
            shapes[f"{name}.weight"] = (WIDTH,)
    else:
        shapes["position_embd.weight"] = (CONTEXT, WIDTH)
        shapes["token_types.weight"] = (2, WIDTH)
        for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
            shapes[f"{name}.weight"] = (WIDTH,)
            shapes[f"{name}.bias"] = (WIDTH,)
    if task == "embed":
        shapes["dense_2.weight"] = (VECTOR_WIDTH, WIDTH)
    if task == "rerank":
        shapes["cls.weight"] = (WIDTH, WIDTH)
        shapes["cls.output.weight"] = (1, WIDTH)
    return shapes | {f"blk.0.{name}.weight": (WIDTH, WIDTH) for name in matrices}


def write_model(case: Case, data: Path, folder: Path) -> Path:
    path = folder / f"{case.task}-{VOCABULARIES[case.vocabulary]}.gguf"
    if path.exists():
        return path
    architecture = "llama" if case.task == "perplexity" else "bert"
    writer = gguf.GGUFWriter(path, architecture)
    source = gguf.GGUFReader(data / f"vocab/ggml-vocab-{VOCABULARIES[case.vocabulary]}.gguf")
    for key, field in source.fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0])
    writer.add_context_length(CONTEXT)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-6)
    writer.add_layer_norm_rms_eps(1e-6)
    random = np.random.default_rng(0)
    vocabulary_size = len(source.fields["tokenizer.ggml.tokens"].data)
    for name, shape in tensor_shapes(case.task, vocabulary_size).items():
        writer.add_tensor(name, random.standard_normal(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def wanted_ids(batch: Any) -> np.ndarray:
    return batch.ids if batch.wanted is None else batch.ids[batch.wanted]


def look_up(model: Any, ops: Any, batch: Any) -> Any:
    return ops.lookup([model.tokens], [wanted_ids(batch)])


def look_up_in_220bf2a(model: Any, ops: Any, batch: Any) -> Any:
    return ops.lookup(model.tokens, wanted_ids(batch))


def ones(*arguments: Any) -> np.ndarray:
    targets = arguments[-1]
    return np.ones(len(targets))


def use_tree(tree: Path, cache: Path) -> None:
    """In a process of its own, on one core, with the arithmetic taken out of its models."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ["TOKENMILL_CACHE"] = str(cache)
    sys.path.insert(0, str(tree.resolve()))
    import tokenmill
    from tokenmill.core.models.bert import Bert
    from tokenmill.core.models.llama import Llama

    assert Path(tokenmill.__file__).is_relative_to(tree.resolve()), f"{tree} has no tokenmill/"
    if (tree / "tokenmill/core/scoring.py").exists():  # as commit 220bf2a is laid out
        from tokenmill.core import scoring

        scoring.surprise = ones
        forward = look_up_in_220bf2a
    else:
        from tokenmill.core.backends.cpu.ops import CpuOps

        CpuOps.nll = ones
        forward = look_up
    Bert.forward = forward
    Llama.forward = forward


def run_job(case: Case, corpus: Path, model: Path, limit: int | None = None) -> tuple[int, float]:
    """Its tokens, and its seconds from the call to the last part's commit."""
    import tokenmill

    options: dict[str, Any] = {"precision": "high", "workers": 0, "threads": 1, "limit": limit}
    if case.task == "embed":
        options |= {"pooling": "cls", "normalize": True, "add_bos": True, "add_eos": True}
    if case.task == "rerank":
        options["query_column"] = "query"
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        summary = getattr(tokenmill, case.task)(corpus, model, Path(folder) / "out", **options)
        return summary.tokens, time.perf_counter() - start


def compare(trees: list[ProcessPoolExecutor], rounds: int, *job: object) -> list[list[float]]:
    """Tokens a second, [tree, round]. The trees take turns to go first."""
    for tree in trees:  # compiles the kernels and packs the weights
        tree.submit(run_job, *job, WARM_UP_ROWS).result()
    counts = set()
    rates: list[list[float]] = [[], []]
    turns = list(zip(trees, rates, strict=True))
    for _ in range(rounds):
        for tree, own in turns:
            tokens, seconds = tree.submit(run_job, *job).result()
            counts.add(tokens)
            own.append(tokens / seconds)
        turns.reverse()
    assert len(counts) == 1, f"the trees count different tokens: {counts}"
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("trees", type=Path, nargs=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the names of the cases to run")
    parser.add_argument("--work", type=Path, help="a folder that keeps the models and the caches")
    options = parser.parse_args()

    corpora = read_corpora(options.data)
    verdicts = []
    print("| Task | Vocabulary | Corpus | Tokens/s before | After | Median ratio | Range |")
    print("|---|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.work or Path(temporary)
        folder.mkdir(exist_ok=True)
        fresh = multiprocessing.get_context("spawn")
        trees = []
        for name, tree in zip(("before", "after"), options.trees, strict=True):
            trees.append(ProcessPoolExecutor(1, fresh, use_tree, (tree, folder / name)))
        for case in CASES:
            if not re.search(options.only, " ".join(case)):
                continue
            corpus = write_corpus(case, corpora[case.corpus], folder)
            model = write_model(case, options.data, folder)
            before, after = compare(trees, options.rounds, case, corpus, model)
            ratios = [new / old for old, new in zip(before, after, strict=True)]
            ratio = statistics.median(ratios)
            print(
                f"| {case.task} | {case.vocabulary} | {case.corpus}, .{case.suffix} "
                f"| {statistics.median(before):,.0f} | {statistics.median(after):,.0f} "
                f"| {ratio:.2f} | {min(ratios):.2f} to {max(ratios):.2f} |",
                flush=True,
            )
            if case.corpus == "sentences":
                verdicts.append(verdict(" ".join(case), ratio, TARGET))
    print("\n".join(verdicts))


if __name__ == "__main__":
    main()
