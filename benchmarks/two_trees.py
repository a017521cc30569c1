"""Time the embed job of two source trees, in rounds that alternate between them.

python benchmarks/two_trees.py DATA BEFORE AFTER [--rounds 7] [--threads 2]

BEFORE and AFTER are folders that hold a `tokenmill/`. With MiniLM it takes about four minutes.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from measuring import MINILM, paragraphs, sentences

PRECISIONS = ("auto", "fast")


def use_tree(tree: Path) -> None:
    sys.path.insert(0, str(tree.resolve()))
    import tokenmill

    assert Path(tokenmill.__file__).is_relative_to(tree.resolve()), f"{tree} has no tokenmill/"


def tokens_a_second(corpus: Path, model: str, precision: str, threads: int) -> float:
    """Of a whole job in this process, with its reading, tokenizing and writing."""
    import tokenmill

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        summary = tokenmill.embed(
            corpus, model, Path(folder) / "out", precision=precision, workers=0, threads=threads
        )
        return summary.tokens / (time.perf_counter() - start)


def compare(trees: list[ProcessPoolExecutor], rounds: int, *job: object) -> str:
    for tree in trees:  # compiles the kernels and packs the weights
        tree.submit(tokens_a_second, *job).result()
    before: list[float] = []
    after: list[float] = []
    turns = list(zip(trees, (before, after), strict=True))
    for _ in range(rounds):
        for tree, rates in turns:
            rates.append(tree.submit(tokens_a_second, *job).result())
        turns.reverse()
    ratios = [new / old for old, new in zip(before, after, strict=True)]
    return (
        f"{statistics.median(before):,.0f} | {statistics.median(after):,.0f} "
        f"| {statistics.median(ratios):.3f} | {min(ratios):.3f} to {max(ratios):.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("trees", type=Path, nargs=2)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    corpora = {"STS-B": sentences(options.data), "WikiText": paragraphs(options.data)[::8]}
    fresh = multiprocessing.get_context("spawn")
    trees = [ProcessPoolExecutor(1, fresh, use_tree, (tree,)) for tree in options.trees]
    print("| Corpus | Precision | Tokens/s before | After | Median ratio | Range |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, trees[0], trees[1]:
        for name, texts in corpora.items():
            corpus = Path(folder) / f"{name}.parquet"
            pq.write_table(pa.table({"text": texts}), corpus)
            for precision in PRECISIONS:
                job = (corpus, options.model, precision, options.threads)
                print(f"| {name} | {precision} | {compare(trees, options.rounds, *job)} |")


if __name__ == "__main__":
    main()
