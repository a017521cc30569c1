"""On one GPU, with no network: run the GPU tests, then check the targets beside the peers.

    python benchmarks/gpu.py DATA WORK --peers-python PYTHON [--only PART ...]

docs/benchmarks.md says what each part measures. `--device cpu --tiny` tries the script anywhere.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from measuring import paragraphs, sentences, verdict

import tokenmill
from tokenmill.core.arithmetic import Arithmetic, Bits
from tokenmill.core.backends import open_backend
from tokenmill.core.backends.cuda import devices
from tokenmill.core.checkpoint.model_file import open_model
from tokenmill.core.inference.pooling import Pooler, cosines
from tokenmill.core.models.batch import Sequences
from tokenmill.system import machine

HERE = Path(__file__).absolute().parent
BERT = {
    "model_type": "bert",
    "vocab_size": 30_522,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
}
MINILM = BERT | {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536}
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "tie_word_embeddings": True,
}
SHAPES = {"minilm": MINILM, "bert": BERT, "qwen3": QWEN3}
TINY = {"vocab_size": 2000, "num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 128}
TINY_DIVISOR = 2000  # of every count of rows

ROWS = {"sentences": 1_000_000, "paragraphs": 100_000, "documents": 10_000}
ROWS_FOR_ACCURACY = {"sentences": 2000, "paragraphs": 200, "documents": 64}
PARAGRAPHS_IN_DOCUMENT = 4
PEER_BATCHES = {
    "sentences": [128, 256, 512, 1024, 2048, 4096],
    "paragraphs": [32, 64, 128, 256, 512, 1024],
    "documents": [4, 8, 16, 32, 64],
}
LAYER_LENGTHS = (16, 128, 512)
LAYER_BATCH_TOKENS = (1 << 14, 1 << 16, 1 << 18)
LAYER_TOKENS = 1 << 22


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    peers_python: str
    device: str
    tiny: bool
    compile_mode: str
    real_models: list[str]

    def scaled(self, count: int) -> int:
        return max(2, count // TINY_DIVISOR) if self.tiny else count

    def peer(self, function: str, **arguments: Any) -> dict[str, Any]:
        devices.release_memory()
        script = HERE / "gpu_peer.py"
        command = [self.peers_python, script, function, json.dumps(arguments, default=str)]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    def time_peer(self, task: str, model: Path, kind: str) -> dict[str, Any]:
        return self.peer(
            task,
            folder=model,
            device=self.device,
            corpus=self.corpus(kind, ROWS[kind]),
            output=self.work / "peer.npy",
            batches=sorted(set(map(self.scaled, PEER_BATCHES[kind]))),
        )

    def model(self, name: str) -> Path:
        """A Hugging Face folder, which both sides read."""
        folder = self.work / name
        if not folder.exists():
            texts = self.work / "vocabulary.txt"
            texts.write_text("\n".join(sentences(self.data) + paragraphs(self.data)), "utf-8")
            config = SHAPES[name] | TINY if self.tiny else SHAPES[name]
            unfinished = folder.with_suffix(".partial")
            self.peer("write_model", folder=unfinished, config=config, texts=texts)
            unfinished.rename(folder)
        return folder

    def corpus(self, kind: str, rows: int) -> Path:
        """Real texts with their words shuffled: all differ, since a repeat is computed once."""
        rows = self.scaled(rows)
        path = self.work / f"{kind}-{rows}.txt"
        if path.exists():
            return path
        texts = sentences(self.data) if kind == "sentences" else paragraphs(self.data)
        texts_in_row = PARAGRAPHS_IN_DOCUMENT if kind == "documents" else 1
        chance = random.Random(0)
        lines: dict[str, None] = {}
        while len(lines) < rows:
            words = " ".join(chance.sample(texts, texts_in_row)).split()
            chance.shuffle(words)
            lines[" ".join(words) + "\n"] = None
        path.write_text("".join(lines), "utf-8")
        return path

    def time_job(self, task: str, model: Path, kind: str, **options: Any) -> Any:
        """Its summary. A short job first fills the cache with kernels and checks."""
        run = partial(getattr(tokenmill, task), device=self.device, text_unit="line", **options)
        run(self.corpus(kind, ROWS_FOR_ACCURACY[kind]), model)
        output = self.work / "output"
        shutil.rmtree(output, ignore_errors=True)
        return run(self.corpus(kind, ROWS[kind]), model, output)


def run_tests(bench: Bench) -> None:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--numprocesses", "0", "--quiet"]
    sys.exit(subprocess.call(command, cwd=HERE.parent))


def report(label: str, peer_name: str, peer: dict[str, Any], summary: Any) -> None:
    peer_rate = summary.tokens / peer["seconds"]
    own_rate = summary.tokens / summary.seconds
    print(f"{label}, {peer_name}, batches of {peer['batch']}: {peer_rate:,.0f} tokens/s")
    print(
        f"{label}, tokenmill at {summary.precision}: {own_rate:,.0f} tokens/s "
        f"({summary.tokens_per_second:,.0f} while computing)"
    )
    print(verdict(f"{label}, against {peer_name}", own_rate / peer_rate, 2))


def time_embedding(name: str, bench: Bench) -> None:
    model = bench.model(name)
    for kind in ("sentences", "paragraphs"):
        peer = bench.time_peer("embed", model, kind)
        summary = bench.time_job("embed", model, kind)
        report(f"{name} {kind}", "sentence-transformers fp16", peer, summary)
        first_part = min((bench.work / "output").glob("part-*"))
        vectors = np.stack(pq.read_table(first_part)["embedding"].to_numpy())
        peer_vectors = np.load(bench.work / "peer.npy")[: len(vectors)]
        print(f"{name} {kind}, worst cosine of the two: {cosines(vectors, peer_vectors).min():.5f}")


def time_perplexity(bench: Bench) -> None:
    model = bench.model("qwen3")
    peer = bench.time_peer("perplexity", model, "documents")
    summary = bench.time_job("perplexity", model, "documents")
    report("qwen3 perplexity", "transformers bf16", peer, summary)
    peer_nll = np.load(bench.work / "peer.npy").sum(dtype=np.float64)
    nll = pq.read_table(bench.work / "output")["nll"].to_numpy().sum()
    print(f"qwen3 perplexity, the two total NLLs differ by {abs(nll / peer_nll - 1):.3%}")


def time_layers(name: str, bench: Bench) -> None:
    folder = bench.model(name)
    for length in LAYER_LENGTHS:
        batches = sorted({bench.scaled(tokens // length) for tokens in LAYER_BATCH_TOKENS})
        peer = bench.peer(
            "layers",
            folder=folder,
            device=bench.device,
            length=length,
            batches=batches,
            mode=bench.compile_mode,
        )
        label = f"{name} layers, {length} tokens"
        peer_rate = peer["tokens_per_second"]
        print(f"{label}, torch.compile, batches of {peer['batch']}: {peer_rate:,.0f} tokens/s")
        for precision, target in (("high", 1), ("fast", 1.5)):
            rate = rate_of_layers(bench, folder, precision, length)
            print(f"{label}, tokenmill at {precision}: {rate:,.0f} tokens/s")
            print(verdict(f"{label}, {precision} against torch.compile", rate / peer_rate, target))


def rate_of_layers(bench: Bench, folder: Path, precision: str, length: int) -> float:
    """From ids to mean-pooled vectors, both on the host."""
    model = open_model(folder)
    backend = open_backend(bench.device, [model], [Arithmetic(precision)], machine.cpus())
    pooler = Pooler(backend, model.transformer, "mean", head=[], measures_noise=False)
    shape = (bench.scaled(LAYER_TOKENS // length), length)
    ids = np.random.default_rng(0).integers(model.vocabulary_size, size=shape)
    sequences = Sequences.of(list(ids))
    pooler.run(sequences, Bits.CHOSEN)  # compiles
    began = time.perf_counter()
    pooler.run(sequences, Bits.CHOSEN)
    return ids.size / (time.perf_counter() - began)


def check_accuracy(bench: Bench) -> None:
    """`high` on the device, against `exact` on the CPU."""
    for model in [*map(bench.model, SHAPES), *bench.real_models]:
        label = Path(model).name
        if open_model(model).transformer.output is not None:
            found, right = both_ways(bench, tokenmill.perplexity, model, "documents")
            error = abs(found.perplexity / right.perplexity - 1)
            print(outcome(f"{label}, perplexity off by {error:.4%} (target 0.05%)", error <= 5e-4))
            continue
        for kind in ("sentences", "paragraphs"):
            summaries = both_ways(bench, tokenmill.embed, model, kind)
            vectors = [np.stack(each.table["embedding"].to_numpy()) for each in summaries]
            worst = cosines(*vectors).min()
            line = f"{label} {kind}, worst cosine {worst:.6f} (target 0.9999)"
            print(outcome(line, worst >= 0.9999))


def both_ways(bench: Bench, task: Callable[..., Any], model: Path | str, kind: str) -> list[Any]:
    corpus = bench.corpus(kind, ROWS_FOR_ACCURACY[kind])
    run = partial(task, corpus, model, text_unit="line", workers=0)
    return [run(device=bench.device, precision="high"), run(device="cpu", precision="exact")]


def outcome(line: str, is_met: bool) -> str:
    return f"{line} {'met' if is_met else 'MISSED'}"


PARTS: dict[str, Callable[[Bench], None]] = {
    "tests": run_tests,
    "accuracy": check_accuracy,
    "embed-minilm": partial(time_embedding, "minilm"),
    "embed-bert": partial(time_embedding, "bert"),
    "perplexity": time_perplexity,
    "layers-minilm": partial(time_layers, "minilm"),
    "layers-bert": partial(time_layers, "bert"),
}


def run_parts(bench: Bench, names: Sequence[str]) -> list[str]:
    """Each in its own process, so that a fault on the GPU spoils one. Returns those that broke."""
    broken = []
    for name in names:
        print(f"\n== {name}", flush=True)
        began = time.monotonic()
        process = multiprocessing.get_context("spawn").Process(target=PARTS[name], args=[bench])
        process.start()
        process.join()
        print(f"{name} took {time.monotonic() - began:.0f} s", flush=True)
        if process.exitcode:
            broken.append(name)
    return broken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--peers-python", required=True, help="with torch for this device")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the corpora")
    parser.add_argument("--compile-mode", default="default", help="such as max-autotune")
    parser.add_argument("--real-models", nargs="+", default=[], help="more, for accuracy")
    options = parser.parse_args()

    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=first_gpu, HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.pop("RAY_ADDRESS", None)
    if options.device == "cuda":
        try:
            print(f"{devices.usable_gpus()[0].name}, with {machine.cpus()} CPUs")
        except tokenmill.RequestError as error:
            parser.error(str(error))
    work = options.work.absolute() / ("tiny" if options.tiny else "full")
    work.mkdir(parents=True, exist_ok=True)
    bench = Bench(
        data=options.data,
        work=work,
        peers_python=options.peers_python,
        device=options.device,
        tiny=options.tiny,
        compile_mode=options.compile_mode,
        real_models=options.real_models,
    )
    broken = run_parts(bench, options.only)
    if broken:
        sys.exit(f"These parts did not finish: {', '.join(broken)}.")


if __name__ == "__main__":
    main()
