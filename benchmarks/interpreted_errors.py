"""The errors of the GPU's number formats on real models, measured without a GPU.

    python benchmarks/interpreted_errors.py DATA MODEL [--precision high fast] [--tokens 1000]

It runs the GPU's kernels in Triton's interpreter, with tiles large enough for NumPy to be quick,
against the CPU's `exact`. The roundings are the GPU's, and the order of sums is not.
"""

import argparse
import csv
import math
import os
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np

from tokenmill.core.arithmetic import Arithmetic
from tokenmill.core.backends import open_backend
from tokenmill.core.backends.cuda.kernels import (
    attention,
    dequantize,
    linear,
    logits,
    quantize,
    rows,
)
from tokenmill.core.backends.cuda.ops import CudaOps
from tokenmill.core.checkpoint.model_file import ModelFile, open_model
from tokenmill.core.inference.pooling import cosines, pool, pooled_positions
from tokenmill.core.inference.scoring import measure_windows
from tokenmill.core.models.batch import Sequences
from tokenmill.core.text.special import special_from_gguf

LONGEST = 256


def use_large_tiles() -> None:
    dequantize._ROWS = 512
    quantize._ROWS = 512
    rows._ROWS = 512
    rows._NORMED_VALUES = 1 << 18
    logits._FOLDED_VALUES = 1 << 18
    linear.choose_tile = logits.choose_tile = lambda *_: linear.Tile(1024, 512, 64, 4, 1)
    attention.choose_tile = lambda width, dtype, is_short: attention.Tile(
        32 if is_short else LONGEST, 32 if is_short else LONGEST, 4, 1
    )


def watch_stored_sizes() -> list[float]:
    """Collects the root mean square of each product's float16 results, as they are stored."""
    sizes = []
    original = CudaOps.linear

    def linear(*arguments, **options):
        result = original(*arguments, **options)
        if result.bound is not None:
            row_sizes = np.sqrt(np.square(result.values, dtype=np.float32).mean(axis=1))
            sizes.append(float(row_sizes.min()))
        return result

    CudaOps.linear = linear
    return sizes


def read_rows(data: Path, model: ModelFile, tokens: int) -> Sequences:
    """Eight sentences of STS-B, and then paragraphs of WikiText."""
    with (data / "stsb-en-test.csv").open(newline="") as file:
        sentences = [row[0] for row in csv.reader(file)][::170][:8]
    lines = (data / "wiki.test.raw").read_text().splitlines()
    paragraphs = [line for line in lines if len(line) > 400][::50]
    special = special_from_gguf(model.file)
    chosen = []
    for body in model.splitter.split(sentences + paragraphs).rows():
        if sum(map(len, chosen)) < tokens:
            chosen.append(special.frame(body).ids(LONGEST))
    return Sequences.of(chosen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("--precision", nargs="+", default=["high"])
    parser.add_argument("--tokens", type=int, default=800)
    arguments = parser.parse_args()
    use_large_tiles()
    sizes = watch_stored_sizes()
    model = open_model(arguments.model)
    transformer = model.transformer
    sequences = read_rows(arguments.data, model, arguments.tokens)
    print(f"{model.label}: {len(sequences)} rows, {len(sequences.ids)} tokens")

    def run(backend):
        if transformer.output:
            return measure_windows(backend, sequences.tokens, sequences.lengths - 1).ravel()
        return pool(backend, transformer, pooled_positions(sequences, "mean"), "mean", [])

    right = run(open_backend("cpu", [model], [Arithmetic("exact")], 1))
    backend = open_backend("cuda", [model], [Arithmetic("high")], 1)
    for precision in arguments.precision:
        backend.use([Arithmetic(precision)])
        found = run(backend)
        if transformer.output:
            by_row = np.split(found - right, np.cumsum(sequences.lengths - 1)[:-1])
            worst = max(abs(math.expm1(errors.mean())) for errors in by_row)
            whole = abs(math.expm1((found - right).mean()))
            print(
                f"{precision}: perplexity off by {whole:.4%}, and by {worst:.3%} in the worst row"
            )
        else:
            print(f"{precision}: worst cosine {cosines(found, right).min():.7f}")
    print(f"smallest stored row: {min(sizes):.2g}; float16 loses bits below 6.1e-05")


if __name__ == "__main__":
    main()
