"""Measure the errors of single rows beside those of the corpus.

python benchmarks/row_errors.py DATA WORK [--cpu zen5] [--models ...] [--every 4]

The references are kept in WORK. Every number format runs on every CPU, so `--cpu` can show the
errors of another CPU's choices, though not their speed.
"""

import argparse
import hashlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from degenerate import degenerate_texts
from measuring import GPT2, MINILM, SMOLLM, sentences

import tokenmill
from tokenmill.core.arithmetic import Bits
from tokenmill.core.backends.cpu.backend import CpuBackend
from tokenmill.core.backends.cpu.kernels import target
from tokenmill.core.inference.pooling import cosines
from tokenmill.core.models.batch import Sequences

ENCODERS = (MINILM, "sentence-transformers/all-mpnet-base-v2", "google-bert/bert-base-uncased")
DECODERS = (SMOLLM, GPT2)
TOKENS_COMPUTED: Counter[Bits] = Counter()


def wikitext_rows(data: Path) -> list[str]:
    """Every distinct row, with the headings and the short ones."""
    table = pq.read_table(data / "wikitext-2-test.parquet")
    return list(dict.fromkeys(table["text"].to_pylist()))


def count_tokens_computed() -> None:
    uncounted = CpuBackend.map

    def counted(
        backend: CpuBackend, sequences: Sequences, work: Any, bits: Bits = Bits.CHOSEN
    ) -> Any:
        TOKENS_COMPUTED[bits] += len(sequences.ids)
        return uncounted(backend, sequences, work, bits)

    CpuBackend.map = counted


def kept(work: Path, key: object, compute: Callable[..., np.ndarray], *arguments: Any) -> Any:
    path = work / f"{hashlib.sha256(repr((key, arguments)).encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        np.save(path, compute(*arguments))
    return np.load(path)


def embedding_errors(name: str, corpora: dict[str, list[str]], options: Any) -> None:
    settings = {"pooling": options.pooling, "dimensions": options.dimensions}
    high = tokenmill.load(name, precision="high", threads=options.threads, **settings)
    default = tokenmill.load(name, threads=options.threads, **settings)
    default.embed("The check runs before tokens are counted.")
    limit = tokenmill.embed(["word " * 9000], name, precision="high", **settings).tokens
    for corpus, texts in corpora.items():
        expected = kept(options.work, (name, settings), high.embed, texts)
        TOKENS_COMPUTED.clear()
        found = cosines(default.embed(texts), expected)
        tokens = sum(min(len(default.tokenize(text)), limit) for text in texts)
        at_sixteen = TOKENS_COMPUTED[Bits.SIXTEEN] / tokens
        twice = TOKENS_COMPUTED.total() / tokens - 1
        print(
            f"| {name} | {corpus} | {len(texts):,} | {found.mean():.5f} | {found.min():.5f} "
            f"| {at_sixteen:.2%} | {twice:.2%} |",
            flush=True,
        )


def perplexity_errors(name: str, corpora: dict[str, list[str]], options: Any) -> None:
    model = tokenmill.load(name, threads=options.threads)
    model.perplexity("The check runs before tokens are counted.", precision="fast")

    def mean_nlls(texts: list[str], precision: str) -> np.ndarray:
        return np.log(model.perplexity(texts, precision=precision))

    for corpus, every_text in corpora.items():
        texts = [text for text in every_text if len(model.tokenize(text)) > 1]
        scored = [len(model.tokenize(text)) - 1 for text in texts]
        expected = kept(options.work, name, mean_nlls, texts, "exact")
        for precision in ("high", "fast"):
            TOKENS_COMPUTED.clear()
            differences = mean_nlls(texts, precision) - expected
            of_corpus = abs(np.expm1(np.average(differences, weights=scored)))
            of_rows = np.abs(np.expm1(differences))
            at_sixteen = TOKENS_COMPUTED[Bits.SIXTEEN] / TOKENS_COMPUTED.total()
            print(
                f"| {name} | {corpus} | {len(texts):,} | {precision} | {of_corpus:.3%} "
                f"| {np.median(of_rows):.2%} | {of_rows.max():.2%} | {at_sixteen:.2%} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cpu", choices=("zen5", "vnni"), help="choose formats as this one does")
    parser.add_argument("--models", nargs="+", default=[*ENCODERS, *DECODERS])
    parser.add_argument("--corpora", nargs="+", default=["STS-B", "WikiText", "Degenerate"])
    parser.add_argument("--every", type=int, default=1, help="use one row in so many")
    parser.add_argument("--seed", type=int, default=0, help="of the degenerate texts")
    parser.add_argument("--pooling", default="mean")
    parser.add_argument("--dimensions", type=int)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if options.cpu:
        target.BYTES_ARE_FASTER = True
        target.NARROW_IS_FASTER = options.cpu == "zen5"
    count_tokens_computed()

    texts = {
        "STS-B": sentences(options.data),
        "WikiText": wikitext_rows(options.data),
        "Degenerate": degenerate_texts(options.seed),
    }
    corpora = {name: texts[name][:: options.every] for name in options.corpora}
    print("| Model | Corpus | Rows | Mean cosine | Worst | Tokens at 16 bits | Computed twice |")
    for name in options.models:
        if name not in DECODERS:
            embedding_errors(name, corpora, options)
    print("| Model | Corpus | Rows | Precision | Corpus error | Median row | Worst | Rerouted |")
    for name in options.models:
        if name in DECODERS:
            perplexity_errors(name, corpora, options)


if __name__ == "__main__":
    main()
