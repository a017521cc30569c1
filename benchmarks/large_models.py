"""Larger shapes and `compare` against llama.cpp, and the memory of long windows.

python benchmarks/large_models.py DATA WORK LLAMA_CPP_BIN [qwen3 nomic llama3 long compare]
"""

import subprocess
import sys
import time
from pathlib import Path

import random_models
from contenders import (
    LAYOUTS,
    STEADY_SECONDS,
    Workload,
    llama_perplexity_rate,
    quantized,
    run_llama_cpp,
    run_tokenmill,
    tokenmill,
)
from measuring import SMOLLM, MemoryWatch, paragraphs, verdict

DATA, WORK, TOOLS = (Path(argument).absolute() for argument in sys.argv[1:4])
WIKI = DATA / "wiki.test.raw"


def against_llama_cpp(work: Workload) -> None:
    work.seconds = 1 / run_tokenmill(work, "high", 0, 2).tokens_per_second * work.tokens
    peer = run_llama_cpp(TOOLS, work)
    print(f"{work.name}: llama.cpp {peer.tokens_per_second:,.0f} tokens/s ({peer.layout})")
    for precision, target in (("fast", 2.5), ("high", 1.5)):
        rate = run_tokenmill(work, precision, 2, 1, STEADY_SECONDS).tokens_per_second
        print(
            verdict(
                f"{work.name}: {precision} {rate:,.0f} tokens/s, ratio",
                rate / peer.tokens_per_second,
                target,
            )
        )


def qwen3() -> None:
    model = random_models.write(random_models.QWEN3, WORK / "qwen3/whole.gguf", DATA)
    against_llama_cpp(
        Workload(
            "Qwen3-0.6B", "perplexity", str(model), [WIKI.read_text("utf-8")[:19_000]], model.parent
        )
    )


def nomic() -> None:
    model = random_models.write(random_models.NOMIC, WORK / "nomic/whole.gguf", DATA)
    against_llama_cpp(
        Workload("nomic-embed-text", "embed", str(model), paragraphs(DATA)[:100], model.parent)
    )


def llama3() -> None:
    model = random_models.write(random_models.LLAMA3, WORK / "llama3/Q4_K_M.gguf", DATA)
    with MemoryWatch() as memory:
        summary = tokenmill(
            "perplexity", "-m", model, "-f", WIKI, "--chunks", 4, "--workers", 2, "--shard-rows", 2
        )
    print(
        f"Llama-3-8B: a file of {model.stat().st_size / 2**30:.2f} GiB, "
        f"{memory.total * 1e6 / 2**30:.2f} GiB in use (limit 8)"
    )
    rate, peer = (
        summary["tokens_per_second"],
        max(llama_perplexity_rate(TOOLS, model, WIKI, 2, count) for count, _ in LAYOUTS),
    )
    print(verdict(f"Llama-3-8B: {rate:.1f} tokens/s against {peer:.1f}, ratio", rate / peer, 1))


def long() -> None:
    model = random_models.write(random_models.QWEN3, WORK / "qwen3/whole.gguf", DATA)
    with MemoryWatch() as memory:
        summary = tokenmill(
            "perplexity",
            WIKI,
            "-m",
            model,
            "--protocol",
            "hf",
            "--context",
            8192,
            "--chunks",
            1,
            "--workers",
            0,
        )
    print(
        f"8,192 tokens, 151,936 words: {memory.private:,.0f} MB besides the weights (limit "
        f"1,000), {summary['tokens_per_second']:,.0f} tokens/s"
    )


def compare() -> None:
    folder = WORK / "smol"
    folder.mkdir(parents=True, exist_ok=True)
    others = {
        quantized(TOOLS, SMOLLM, folder, kind): right
        for kind, right in (("Q8_0", 22.753), ("Q4_K_M", 23.817), ("Q4_0", 28.525))
    }
    base, text = quantized(TOOLS, SMOLLM, folder, "BF16"), ["-f", WIKI, "--chunks"]
    summary = tokenmill(
        "compare",
        *text,
        16,
        *(part for model in (base, *others) for part in ("-m", model)),
        "--report",
        folder / "report.html",
    )
    for found, right in zip(summary["candidates"], others.values(), strict=True):
        print(
            f"{Path(found['model']).stem}: perplexity {found['perplexity']:.3f}, right {right}; "
            f"mean KL {found['mean_kl']:.4f}"
        )

    began, candidate = time.perf_counter(), next(iter(others))
    tokenmill("compare", *text, 32, "-m", base, "-m", candidate)
    own, began = time.perf_counter() - began, time.perf_counter()
    for options in (["-m", base], ["-m", candidate, "--kl-divergence"]):
        command = [
            TOOLS / "llama-perplexity",
            *text,
            32,
            "-t",
            2,
            "-b",
            512,
            "--kl-divergence-base",
            folder / "logits",
            *options,
        ]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    peer = time.perf_counter() - began
    (folder / "logits").unlink()
    print(
        verdict(f"compare, whole commands: {own:.1f} s against {peer:.1f} s, ratio", peer / own, 2)
    )


for part in (qwen3, nomic, llama3, long, compare):
    if part.__name__ in sys.argv[4:] or not sys.argv[4:]:
        part()
